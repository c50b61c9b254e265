//! The transport `simulated`. A [`Network`] joins any number of workers in one thread. It makes no
//! system call to move a packet, and a seed decides all of its delays.

mod domain;
mod driver;
mod loans;
mod network;

pub(crate) use network::MAX_ROUNDS;
pub use network::{MemoryAccess, Network, Packet, Port, Profile};
