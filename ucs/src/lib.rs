//! Services under ucrux that know nothing of transports.

pub mod arbiter;
pub mod block_pool;
mod copy;
mod counters;
mod defer;
mod error;
pub mod event;
mod lock;
pub mod logging;
pub mod racy;
pub mod record;
pub mod sys;

pub use copy::copy_short;
pub use counters::Counters;
pub use defer::{Deferred, defer};
pub use error::{Error, Result, SetupError};
pub use lock::lock;
