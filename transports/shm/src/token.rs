//! What a descriptor in an interface's poller stands for.

/// No interface's name has this bit.
const PEER: u64 = 1 << 63;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    /// The interface's own pipe.
    Pipe,
    Listener,
    /// A connection that has not said hello.
    Stranger(u32),
    /// The socket of the ring with this key, which a caller brought.
    Ring(u32),
    /// The socket of the endpoint with this index.
    Call(u32),
    /// The pipe of the interface with this name.
    Peer(u64),
}

impl Token {
    pub(crate) fn to_bits(self) -> u64 {
        let (kind, index) = match self {
            Self::Pipe => (0, 0),
            Self::Listener => (1, 0),
            Self::Stranger(serial) => (2, serial),
            Self::Ring(key) => (3, key),
            Self::Call(index) => (4, index),
            Self::Peer(name) => return PEER | name,
        };
        kind << 32 | u64::from(index)
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        let index = bits as u32;
        match bits >> 32 {
            0 => Self::Pipe,
            1 => Self::Listener,
            2 => Self::Stranger(index),
            3 => Self::Ring(index),
            4 => Self::Call(index),
            _ => Self::Peer(bits - PEER),
        }
    }
}
