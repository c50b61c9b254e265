//! The transport `simulated`. A [`Network`] joins any number of workers in one thread. It makes no
//! system call to move a packet, and a seed decides all of its delays.

mod domain;
mod driver;
mod loans;
mod network;

pub(crate) use network::{Condition, MAX_ROUNDS};
pub use network::{Links, MemoryAccess, Network, Packet, Port, Profile};
