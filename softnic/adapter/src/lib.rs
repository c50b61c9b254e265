//! A ConnectX adapter in software, behind the ABI of libibverbs and libmlx5.
//!
//! [`VERBS`] and [`MLX5DV`] stand in for the tables that the real libraries fill, and list the
//! devices `softnic0`, `softnic1` and so on, each with one port. The crate has three layers:
//!
//! - `verbs` plays the libraries and the kernel: it creates objects, and offers the ordinary
//!   `ibv_post_send` and `ibv_poll_cq` on top of the same rings that direct verbs expose.
//! - `card` plays the hardware. It learns of work only from doorbells and queue memory, exchanges
//!   packets with other cards, and does no I/O of its own.
//! - A runner supplies time and carries the packets. `threaded` does so from a thread, over Unix
//!   sockets between processes. `stepped` (the `testing` feature) does so when asked, from a seed.
//!
//! Misuse that hardware would fail on obscurely, or not at all, is reported as a *violation*.

mod address;
mod card;
mod device;
mod dma_buf;
#[cfg(feature = "emulator")]
mod emulator;
mod events;
mod layout;
mod locked;
mod memory;
mod model;
mod options;
mod os;
mod pinned;
mod random;
mod report;
#[cfg(feature = "settings")]
mod settings;
#[cfg(feature = "testing")]
mod stepped;
mod threaded;
mod uring;
mod verbs;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use address::LinkLayer;
#[cfg(feature = "testing")]
pub use card::Usage;
#[cfg(feature = "emulator")]
pub use emulator::SOFTNIC;
pub use model::{Model, Models};
#[cfg(feature = "settings")]
#[doc(hidden)]
pub use settings::{Settings, active_ports, configure};
#[cfg(feature = "testing")]
pub use stepped::{Adapter, Chaos, Fabric, Message};
#[doc(hidden)]
pub use threaded::violations;
pub use verbs::{MLX5DV, VERBS, dci_stream_id_reset};

/// What the drop-in libraries need. Not part of the API.
#[doc(hidden)]
pub mod drop_in {
    pub use crate::device::select;
    pub use crate::options::Options;

    /// Where this crate's sources are.
    pub const SOURCE_DIR: Option<&str> = option_env!("CARGO_MANIFEST_DIR");
}

/// Locks even after another thread's panic, which must not cascade into C callers.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
