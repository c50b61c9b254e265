//! Measures ucrux through its public API, for the `ucrux` command.
//!
//! [`perf`] runs one test between a server and a client.

mod affinity;
mod failure;
pub mod perf;

pub use affinity::pin;
pub use failure::{Failure, Result};
