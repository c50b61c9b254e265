//! `-m`: where a test's bytes live.

use std::{fmt, str::FromStr};

use serde::{Deserialize, Serialize};
use ucrux::uct::MemoryType;

/// The memory that operations start from, and the memory that the peer offers them.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
#[non_exhaustive]
pub struct MemoryTypes {
    /// That of a send's source, and of the initiator's side of a put or get.
    pub send: MemoryType,
    /// That of a receive's destination, and of the target of a put or get.
    pub receive: MemoryType,
}

impl MemoryTypes {
    /// The same kind on both sides.
    pub fn both(memory_type: MemoryType) -> Self {
        Self {
            send: memory_type,
            receive: memory_type,
        }
    }
}

impl FromStr for MemoryTypes {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let named = |name: &str| {
            let mut all = [MemoryType::Host, MemoryType::Cuda].into_iter();
            all.find(|kind| kind.to_string() == name)
                .ok_or("give host or cuda, or one of them for each side, as in cuda,host")
        };
        let (send, receive) = text.split_once(',').unwrap_or((text, text));
        Ok(Self {
            send: named(send)?,
            receive: named(receive)?,
        })
    }
}

impl fmt::Display for MemoryTypes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{}", self.send, self.receive)
    }
}

impl TryFrom<String> for MemoryTypes {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl From<MemoryTypes> for String {
    fn from(types: MemoryTypes) -> Self {
        types.to_string()
    }
}
