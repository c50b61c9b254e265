//! The first bytes in each direction of a connection.

use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U16, U64},
    transmute,
};

use super::{OtherVersion, VERSION};

pub(crate) const LEN: usize = size_of::<WireGreeting>();

const MAGIC: [u8; 4] = *b"ucrx";

const HELLO: u16 = 1;
const WELCOME: u16 = 2;
const REFUSAL: u16 = 3;
const EXHAUSTED: u16 = 4;

/// How the greeting of every version starts.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Preamble {
    magic: [u8; 4],
    version: U16,
}

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct WireGreeting {
    preamble: Preamble,
    kind: U16,
    identity: U64,
    secret: U64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Greeting {
    /// From the side that connected: who it is, and the secret of the interface that it wants.
    Hello { identity: u64, secret: u64 },
    /// The secret was right. The identity, which the hello left out, proves who answers.
    Welcome { identity: u64 },
    /// The secret or the version was wrong.
    Refusal,
    /// The listener has no descriptor for the caller.
    Exhausted,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BadGreeting {
    Malformed,
    Version(OtherVersion),
}

impl Greeting {
    pub(crate) fn encode(self) -> [u8; LEN] {
        let (kind, identity, secret) = match self {
            Self::Hello { identity, secret } => (HELLO, identity, secret),
            Self::Welcome { identity } => (WELCOME, identity, 0),
            Self::Refusal => (REFUSAL, 0, 0),
            Self::Exhausted => (EXHAUSTED, 0, 0),
        };
        transmute!(WireGreeting {
            preamble: Preamble {
                magic: MAGIC,
                version: VERSION.into(),
            },
            kind: kind.into(),
            identity: identity.into(),
            secret: secret.into(),
        })
    }

    /// Reads what has arrived so far, and gives `None` while it may yet become a greeting.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Option<Self>, BadGreeting> {
        if bytes.iter().zip(MAGIC).any(|(&got, wanted)| got != wanted) {
            return Err(BadGreeting::Malformed);
        }
        if let Ok((Preamble { version, .. }, _)) = Preamble::read_from_prefix(bytes)
            && version != VERSION
        {
            return Err(BadGreeting::Version(OtherVersion(version.get())));
        }
        let Ok((wire, _)) = WireGreeting::read_from_prefix(bytes) else {
            return Ok(None);
        };
        let (identity, secret) = (wire.identity.get(), wire.secret.get());
        Ok(Some(match (wire.kind.get(), identity, secret) {
            (HELLO, ..) => Self::Hello { identity, secret },
            (WELCOME, _, 0) => Self::Welcome { identity },
            (REFUSAL, 0, 0) => Self::Refusal,
            (EXHAUSTED, 0, 0) => Self::Exhausted,
            _ => return Err(BadGreeting::Malformed),
        }))
    }
}
