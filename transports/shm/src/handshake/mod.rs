//! Addresses, and how a sender that cannot open a segment itself asks for it over a socket.

mod address;
mod listener;
mod packets;
mod patience;
mod socket;
mod user;

pub(crate) use address::{IfaceAddress, Locale};
pub(crate) use listener::{Admission, Caller, Listener};
pub(crate) use packets::{Answer, Hello, Purpose, Welcome};
pub(crate) use patience::Patience;
pub(crate) use socket::{Incoming, Received, Socket};

/// Covers addresses, keys, the handshake, and the layout of all that two processes share.
pub(crate) const VERSION: u8 = 3;
