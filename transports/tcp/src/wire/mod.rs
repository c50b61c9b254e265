//! What travels between peers. Integers are little-endian, and every parser takes hostile bytes.

pub(crate) mod address;
pub(crate) mod frame;
pub(crate) mod greeting;

/// The version of the greetings and frames. Peers must have the same.
pub(crate) const VERSION: u16 = 2;

/// The wire version of a peer, where it differs from this release's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "the peer speaks version {0} of the tcp wire format, and this release speaks version \
     {VERSION}; run the same release of ucrux on both sides"
)]
pub(crate) struct OtherVersion(pub(crate) u16);
