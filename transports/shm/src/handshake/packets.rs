//! The two messages that open a connection.
//!
//! Each is eight little-endian 64-bit words. In every version the first two are the magic number
//! and the version, so that each side can name the other's.

use ucrux_uct::{Error, SetupError};
use zerocopy::{FromBytes, IntoBytes, little_endian::U64, transmute};

use crate::{memory::Owner, ring::Geometry};

const MAGIC: u64 = u64::from_le_bytes(*b"ucruxshm");
const VERSION: u64 = super::VERSION as u64;

const WELCOME: u64 = 0;
const WRONG_SECRET: u64 = 1;
const LIMIT_REACHED: u64 = 2;
const OUT_OF_MEMORY: u64 = 3;
const MALFORMED: u64 = 4;

pub(crate) type Packet = [u8; 64];

#[derive(FromBytes, IntoBytes)]
#[repr(C, packed)]
struct Framed<T> {
    magic: U64,
    version: U64,
    body: T,
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct HelloBody {
    secret: U64,
    sender: U64,
    capacity: U64,
    max_message: U64,
    obeys_barrier: U64,
    hangs_up: U64,
}

#[derive(Default, FromBytes, IntoBytes)]
#[repr(C)]
struct AnswerBody {
    code: U64,
    ring: U64,
    owner: U64,
    unused: [U64; 3],
}

fn framed<T>(body: T) -> Framed<T> {
    Framed {
        magic: MAGIC.into(),
        version: VERSION.into(),
        body,
    }
}

fn decode<T: FromBytes>(packet: &[u8]) -> Result<T, SetupError> {
    let (start, body) = Framed::<()>::read_from_prefix(packet).map_err(|_| malformed())?;
    match (start.magic.get(), start.version.get()) {
        (MAGIC, VERSION) => T::read_from_bytes(body).map_err(|_| malformed()),
        (MAGIC, theirs) => {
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

/// What a caller wants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// To send. The hello carries the file of a ring, in which it may have begun.
    Connect,
    /// To fail the listener's endpoints to it.
    HangUp,
}

/// The caller's message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) secret: u64,
    /// The name of the caller's own interface.
    pub(crate) sender: u64,
    pub(crate) geometry: Geometry,
    pub(crate) obeys_barrier: bool,
    pub(crate) purpose: Purpose,
}

impl Hello {
    pub(crate) fn encode(&self) -> Packet {
        transmute!(framed(HelloBody {
            secret: self.secret.into(),
            sender: self.sender.into(),
            capacity: self.geometry.capacity().into(),
            max_message: (self.geometry.max_message() as u64).into(),
            obeys_barrier: u64::from(self.obeys_barrier).into(),
            hangs_up: u64::from(self.purpose == Purpose::HangUp).into(),
        }))
    }

    pub(crate) fn decode(packet: &[u8], expected_secret: u64) -> Result<Self, SetupError> {
        let hello: HelloBody = decode(packet)?;
        let secret = hello.secret.get();
        if secret != expected_secret {
            let message = "the caller does not know this interface's secret";
            return Err(SetupError::new(Error::InvalidAddress, message));
        }
        let geometry = Geometry::new(
            hello.capacity.get() as usize,
            hello.max_message.get() as usize,
        );
        Ok(Self {
            secret,
            sender: hello.sender.get(),
            geometry: geometry.ok_or_else(malformed)?,
            obeys_barrier: hello.obeys_barrier != 0,
            purpose: if hello.hangs_up == 0 {
                Purpose::Connect
            } else {
                Purpose::HangUp
            },
        })
    }
}

/// An acceptance, which carries the files of the listener's segment, pipe and regions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Welcome {
    /// The key of the ring that the caller brought.
    pub(crate) ring: usize,
    /// What it signs its claims in the segment with.
    pub(crate) owner: Owner,
}

/// The listener's message.
pub(crate) struct Answer;

impl Answer {
    pub(crate) fn welcome(welcome: Welcome) -> Packet {
        transmute!(framed(AnswerBody {
            code: WELCOME.into(),
            ring: (welcome.ring as u64).into(),
            owner: welcome.owner.0.into(),
            ..AnswerBody::default()
        }))
    }

    pub(crate) fn refusal(cause: Error) -> Packet {
        let code = match cause {
            Error::InvalidAddress => WRONG_SECRET,
            Error::LimitReached => LIMIT_REACHED,
            Error::OutOfMemory => OUT_OF_MEMORY,
            _ => MALFORMED,
        };
        transmute!(framed(AnswerBody {
            code: code.into(),
            ..AnswerBody::default()
        }))
    }

    /// A refusal becomes an error that gives the peer's reason.
    pub(crate) fn decode(packet: &[u8]) -> Result<Welcome, SetupError> {
        let answer: AnswerBody = decode(packet)?;
        let (kind, reason) = match answer.code.get() {
            WELCOME if answer.owner != 0 => {
                return Ok(Welcome {
                    ring: answer.ring.get() as usize,
                    owner: Owner(answer.owner.get()),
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
            purpose: Purpose::Connect,
        }
    }

    #[test]
    fn the_bytes_are_as_documented() {
        let words: [u64; 7] = [3, 0x1111, 0x2222, 4096, 64, 1, 0];
        let golden = [b"ucruxshm", words.map(u64::to_le_bytes).as_flattened()].concat();
        assert_eq!(hello().encode()[..], golden);
        assert_eq!(Hello::decode(&golden, 0x1111), Ok(hello()));

        let answer =
            |words: [u64; 7]| [b"ucruxshm", words.map(u64::to_le_bytes).as_flattened()].concat();
        let welcome = Welcome {
            ring: 5,
            owner: Owner(0x3333),
        };
        let golden = answer([3, 0, 5, 0x3333, 0, 0, 0]);
        assert_eq!(Answer::welcome(welcome)[..], golden);
        assert_eq!(Answer::decode(&golden), Ok(welcome));
        let causes = [
            Error::InvalidAddress,
            Error::LimitReached,
            Error::OutOfMemory,
            Error::Protocol,
        ];
        for (code, cause) in (1..).zip(causes) {
            let golden = answer([3, code, 0, 0, 0, 0, 0]);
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
                .contains("version 7, and this side version 3")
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
