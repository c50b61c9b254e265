//! Services under ucrux that know nothing of transports.
//!
//! Programs reach the documented items through the crate `ucrux`. The hidden ones serve ucrux's
//! own crates, and may change in any release.

pub mod block_pool;
mod copy;
mod counters;
mod error;
mod lock;

pub use counters::Counters;
pub use error::{Error, Result, SetupError};

#[doc(hidden)]
pub mod arbiter;
#[doc(hidden)]
pub mod ffi;
#[doc(hidden)]
pub mod logging;
#[doc(hidden)]
pub mod racy;
#[doc(hidden)]
pub mod sys;

#[doc(hidden)]
pub use {
    copy::{copy_end_first, copy_short, join},
    lock::lock,
};
