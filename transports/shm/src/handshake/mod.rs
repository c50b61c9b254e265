//! How two processes find each other and exchange their memory files.

mod address;
mod listener;
mod packets;
mod patience;
mod process;
mod socket;
mod user;

pub(crate) use address::{IfaceAddress, Locale};
pub(crate) use listener::{Admission, Caller, Listener};
pub(crate) use packets::{Answer, Hello, Welcome};
pub(crate) use patience::Patience;
pub(crate) use process::{peer_process, peer_user, watch_peer_process};
pub(crate) use socket::{Incoming, Socket};
pub(crate) use user::User;

/// What a descriptor in an interface's poller stands for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Token {
    Listener,
    /// A connection that has not said hello.
    Stranger(u32),
    /// The socket of an inbound ring.
    Ring(u32),
    /// The socket of the endpoint with this index.
    Endpoint(u32),
    /// The process behind that endpoint.
    PeerProcess(u32),
}

impl Token {
    pub(crate) fn to_bits(self) -> u64 {
        let (kind, index) = match self {
            Self::Listener => (0, 0),
            Self::Stranger(index) => (1, index),
            Self::Ring(index) => (2, index),
            Self::Endpoint(index) => (3, index),
            Self::PeerProcess(index) => (4, index),
        };
        kind << 32 | u64::from(index)
    }

    pub(crate) fn from_bits(bits: u64) -> Self {
        let index = bits as u32;
        match bits >> 32 {
            1 => Self::Stranger(index),
            2 => Self::Ring(index),
            3 => Self::Endpoint(index),
            4 => Self::PeerProcess(index),
            _ => Self::Listener,
        }
    }
}
