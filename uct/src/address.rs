//! Addresses, which users carry from one process to another.

use crate::{
    SetupError,
    transport::envelope::{self, Kind},
};

/// Where an interface, or one endpoint of a pair, can be reached.
///
/// It is an opaque, versioned byte string. It holds a secret that lets its bearer connect, so pass
/// it only to peers.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address(pub(crate) Box<[u8]>);

impl Address {
    /// Reads what [`as_bytes`](Self::as_bytes) gave.
    ///
    /// # Errors
    ///
    /// `InvalidAddress` if the bytes are truncated or are no address.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, SetupError> {
        envelope::open(bytes, &[Kind::Iface, Kind::Endpoint])?;
        Ok(Self(bytes.into()))
    }

    /// The bytes to send to a peer.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0
    }

    /// An interface's address in four bytes less, whose first is not zero. `None` if its parts are
    /// too long for that.
    #[doc(hidden)]
    pub fn to_terse(&self) -> Option<Vec<u8>> {
        envelope::to_terse(&self.0)
    }

    /// Takes what [`to_terse`](Self::to_terse) gave off the front of `bytes`.
    #[doc(hidden)]
    pub fn take_terse(bytes: &mut &[u8]) -> Option<Self> {
        envelope::take_terse(bytes).map(|bytes| Self(bytes.into()))
    }

    /// The name of the transport that made it.
    pub fn transport(&self) -> &str {
        let opened = envelope::open(&self.0, &[Kind::Iface, Kind::Endpoint]);
        opened.expect("checked on construction").transport
    }
}

/// Leaves the secret out.
impl std::fmt::Debug for Address {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Address").field(&self.transport()).finish()
    }
}
