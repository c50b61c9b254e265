//! Measures ucrux through its public API, for the `ucrux` command.
//!
//! [`perf`] runs one test between a server and a client. [`suite`] runs many, by starting
//! `ucrux perf` or `ucx_perftest` as pairs of processes. [`plot`] draws the results. [`app`] is
//! the traffic of an ordinary application, which the first rows time.

mod affinity;
pub mod app;
mod failure;
pub mod perf;
pub mod plot;
pub mod suite;

pub use affinity::{choose_cpus, pin};
pub use failure::{Failure, Result};
