//! The two messages that open a connection.
//!
//! Each is eight little-endian 64-bit words. In every version the first two are the magic number
//! and the version, so that each side can name the other's.

use ucrux_uct::{Error, SetupError};

use crate::ring::Geometry;

const MAGIC: u64 = u64::from_le_bytes(*b"ucruxshm");
/// Covers the handshake and the layout of rings, bells and labels.
const VERSION: u64 = 1;

const WELCOME: u64 = 0;
const WRONG_SECRET: u64 = 1;
const LIMIT_REACHED: u64 = 2;
const OUT_OF_MEMORY: u64 = 3;
const MALFORMED: u64 = 4;

pub(crate) type Packet = [u8; 64];

fn encode(fields: [u64; 6]) -> Packet {
    let mut packet = [0; _];
    let words = [MAGIC, VERSION].into_iter().chain(fields);
    for (bytes, word) in packet.as_chunks_mut().0.iter_mut().zip(words) {
        *bytes = word.to_le_bytes();
    }
    packet
}

fn decode(packet: &[u8]) -> Result<[u64; 6], SetupError> {
    let word = |index: usize| {
        packet
            .as_chunks()
            .0
            .get(index)
            .copied()
            .map(u64::from_le_bytes)
    };
    match (word(0), word(1)) {
        (Some(MAGIC), Some(VERSION)) if packet.len() == size_of::<Packet>() => {
            Ok(std::array::from_fn(|field| word(2 + field).unwrap_or(0)))
        }
        (Some(MAGIC), Some(theirs)) if theirs != VERSION => {
            let message = format!(
                "the peer speaks shm version {theirs}, and this side version {VERSION}; \
                 run the same release of ucrux on both sides"
            );
            Err(SetupError::new(Error::VersionMismatch, message))
        }
        _ => Err(malformed()),
    }
}

fn malformed() -> SetupError {
    SetupError::new(Error::Protocol, "the shm handshake is malformed")
}

/// The caller's message, which carries its ring's file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) secret: u64,
    /// The name of the caller's own interface.
    pub(crate) sender: u64,
    pub(crate) geometry: Geometry,
    pub(crate) obeys_barrier: bool,
}

impl Hello {
    pub(crate) fn encode(&self) -> Packet {
        let (capacity, max_message) = (self.geometry.capacity(), self.geometry.max_message());
        let flags = self.obeys_barrier.into();
        encode([
            self.secret,
            self.sender,
            capacity,
            max_message as u64,
            flags,
            0,
        ])
    }

    pub(crate) fn decode(packet: &[u8], expected_secret: u64) -> Result<Self, SetupError> {
        let [secret, sender, capacity, max_message, flags, _] = decode(packet)?;
        if secret != expected_secret {
            let message = "the caller does not know this interface's secret";
            return Err(SetupError::new(Error::InvalidAddress, message));
        }
        let geometry = Geometry::new(capacity as usize, max_message as usize);
        Ok(Self {
            secret,
            sender,
            geometry: geometry.ok_or_else(malformed)?,
            obeys_barrier: flags & 1 != 0,
        })
    }
}

/// An acceptance, which carries the files of the listener's bell and regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Welcome {
    pub(crate) bell_group: u8,
    pub(crate) arena_stamp: u64,
}

/// The listener's message.
pub(crate) struct Answer;

impl Answer {
    pub(crate) fn welcome(welcome: Welcome) -> Packet {
        encode([
            WELCOME,
            welcome.bell_group.into(),
            welcome.arena_stamp,
            0,
            0,
            0,
        ])
    }

    pub(crate) fn refusal(cause: Error) -> Packet {
        let code = match cause {
            Error::InvalidAddress => WRONG_SECRET,
            Error::LimitReached => LIMIT_REACHED,
            Error::OutOfMemory => OUT_OF_MEMORY,
            _ => MALFORMED,
        };
        encode([code, 0, 0, 0, 0, 0])
    }

    /// A refusal becomes an error that gives the peer's reason.
    pub(crate) fn decode(packet: &[u8]) -> Result<Welcome, SetupError> {
        let [code, bell_group, arena_stamp, ..] = decode(packet)?;
        let (kind, reason) = match code {
            WELCOME => {
                let bell_group = bell_group as u8;
                return Ok(Welcome {
                    bell_group,
                    arena_stamp,
                });
            }
            WRONG_SECRET => (Error::InvalidAddress, "its address has another secret"),
            LIMIT_REACHED => (
                Error::LimitReached,
                "it has reached its open-file limit (RLIMIT_NOFILE); raise it with `ulimit -n`",
            ),
            OUT_OF_MEMORY => (Error::OutOfMemory, "it cannot map more memory"),
            _ => (Error::Protocol, "it could not use the handshake"),
        };
        Err(SetupError::new(
            kind,
            format_args!("the peer refused the connection: {reason}"),
        ))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hello() -> Hello {
        Hello {
            secret: 0x1111,
            sender: 0x2222,
            geometry: Geometry::new(4096, 64).unwrap(),
            obeys_barrier: true,
        }
    }

    #[test]
    fn version_one_keeps_its_bytes() {
        let words: [u64; 7] = [1, 0x1111, 0x2222, 4096, 64, 1, 0];
        let golden = [b"ucruxshm", words.map(u64::to_le_bytes).as_flattened()].concat();
        assert_eq!(hello().encode()[..], golden);
        assert_eq!(Hello::decode(&golden, 0x1111), Ok(hello()));

        let answer =
            |words: [u64; 7]| [b"ucruxshm", words.map(u64::to_le_bytes).as_flattened()].concat();
        let welcome = Welcome {
            bell_group: 5,
            arena_stamp: 0x3333,
        };
        let golden = answer([1, 0, 5, 0x3333, 0, 0, 0]);
        assert_eq!(Answer::welcome(welcome)[..], golden);
        assert_eq!(Answer::decode(&golden), Ok(welcome));
        let causes = [
            Error::InvalidAddress,
            Error::LimitReached,
            Error::OutOfMemory,
            Error::Protocol,
        ];
        for (code, cause) in (1..).zip(causes) {
            let golden = answer([1, code, 0, 0, 0, 0, 0]);
            assert_eq!(Answer::refusal(cause)[..], golden);
            assert_eq!(Answer::decode(&golden).unwrap_err().kind(), cause);
        }
    }

    #[test]
    fn another_version_is_named_with_ours() {
        let mut packet = hello().encode();
        packet[8] = 7;
        let error = Answer::decode(&packet[..24]).unwrap_err();
        assert_eq!(error.kind(), Error::VersionMismatch);
        assert!(
            error
                .to_string()
                .contains("version 7, and this side version 1")
        );
    }

    #[test]
    fn bad_hellos_are_refused() {
        let kind = |packet: &[u8], secret| Hello::decode(packet, secret).unwrap_err().kind();
        let mut packet = hello().encode();
        assert_eq!(kind(&packet, 0x1112), Error::InvalidAddress);
        for len in 0..packet.len() {
            assert_eq!(kind(&packet[..len], 0x1111), Error::Protocol);
        }
        packet[42] = 1;
        assert_eq!(
            kind(&packet, 0x1111),
            Error::Protocol,
            "a message longer than the ring"
        );
    }
}
