//! The first bytes in each direction of a connection.

use super::{OtherVersion, VERSION};

pub(crate) const LEN: usize = 24;

/// Every version starts with these bytes and then its number.
const MAGIC: [u8; 4] = *b"ucrx";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Greeting {
    /// From the side that connected: who it is, and the secret of the interface that it wants.
    Hello { identity: u64, secret: u64 },
    /// The secret was right. The identity, which the hello left out, proves who answers.
    Welcome { identity: u64 },
    /// The secret or the version was wrong.
    Refusal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum BadGreeting {
    Malformed,
    Version(OtherVersion),
}

impl Greeting {
    pub(crate) fn encode(self) -> [u8; LEN] {
        let (kind, identity, secret): (u16, _, _) = match self {
            Self::Hello { identity, secret } => (1, identity, secret),
            Self::Welcome { identity } => (2, identity, 0),
            Self::Refusal => (3, 0, 0),
        };
        let mut bytes = [0; LEN];
        bytes[..4].copy_from_slice(&MAGIC);
        bytes[4..6].copy_from_slice(&VERSION.to_le_bytes());
        bytes[6..8].copy_from_slice(&kind.to_le_bytes());
        bytes[8..16].copy_from_slice(&identity.to_le_bytes());
        bytes[16..].copy_from_slice(&secret.to_le_bytes());
        bytes
    }

    /// Reads what has arrived so far, and gives `None` while it may yet become a greeting.
    pub(crate) fn decode(bytes: &[u8]) -> Result<Option<Self>, BadGreeting> {
        if bytes.iter().zip(MAGIC).any(|(&got, wanted)| got != wanted) {
            return Err(BadGreeting::Malformed);
        }
        let short = |at: usize| Some(u16::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        let long = |at: usize| Some(u64::from_le_bytes(*bytes.get(at..)?.first_chunk()?));
        if let Some(version) = short(4).filter(|&version| version != VERSION) {
            return Err(BadGreeting::Version(OtherVersion(version)));
        }
        let (Some(kind), Some(identity), Some(secret)) = (short(6), long(8), long(16)) else {
            return Ok(None);
        };
        Ok(Some(match (kind, identity, secret) {
            (1, ..) => Self::Hello { identity, secret },
            (2, _, 0) => Self::Welcome { identity },
            (3, 0, 0) => Self::Refusal,
            _ => return Err(BadGreeting::Malformed),
        }))
    }
}
