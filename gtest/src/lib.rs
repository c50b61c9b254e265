//! The fixture of ucrux's tests.
//!
//! A *case* is a function of a [`Target`]: one transport on one device, with settings. From the
//! target it gets an [`Entity`], a connected [`Pair`], or a peer in another [`Process`] or
//! [`Thread`]. [`Progress`] has the bounded waits, [`Stream`] and [`payload`] the checkable data,
//! and [`cases!`] turns cases into named tests. Everything here panics instead of returning errors.

mod allocator;
mod data;
mod entity;
mod expected_skips;
mod link;
mod logs;
mod peer;
mod progress;
mod run;
mod sleep;
mod stream;
mod target;

pub use allocator::{allocations, heap_bytes};
pub use data::{Log, contents, payload, sizes};
pub use entity::{Connection, Entity, Pair, Window};
pub use expected_skips::expected_skips;
pub use link::Link;
pub use logs::{logged, logged_from};
pub use peer::{Process, Role, Thread, peer_main};
pub use progress::{Progress, deadline};
pub use run::{skip, skip_absent};
pub use sleep::{EventLoop, Sleeping, assert_stays_asleep, is_readable};
pub use stream::Stream;
pub use target::Target;
