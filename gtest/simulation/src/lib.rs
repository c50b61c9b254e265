//! A seeded simulation of the protocol layer, and the simulated transport that it and the fuzz
//! targets run on.
//!
//! [`simulate`] draws a scenario from its seed, and has real workers make random calls on a
//! [`Network`]. Each call is in `actions`, beside the checks of its completion. `model` remembers
//! what those checks need, and `run` takes the workers through the phases.

mod actions;
mod buffers;
mod model;
mod run;
mod scenario;
mod transport;
mod world;

pub use run::{Totals, simulate};
pub use transport::{Links, MemoryAccess, Network, Packet, Port, Profile};
