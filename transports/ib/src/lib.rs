//! The transports for InfiniBand and RoCE: [`DcMlx5`], [`RcMlx5`] and [`RcVerbs`].
//!
//! They find libibverbs and libmlx5 at run time, and can be handed an [`Emulator`], which the same
//! code drives through another table of functions. From the bottom up:
//!
//! - `verbs` owns the library's objects, and `path` resolves a port's settings and addresses.
//! - `domain` registers memory, and `cache` keeps the registrations of transfers for later ones.
//! - `queue` says what a send queue and a receive queue must do, and keeps the credits and the
//!   work in flight. `mlx5` implements it by writing to the device's rings, and `plain` by
//!   calling libibverbs.
//! - `driver` implements every operation, progress and closing, once, for any *scheme*.
//! - `rc` and `dc` are the schemes: which send queue an endpoint uses, how its window is refilled,
//!   and how a peer's death or close is noticed.

mod cache;
mod dc;
mod domain;
mod driver;
mod emulator;
mod flow;
mod gpu_direct;
mod keepalive;
mod local_peers;
mod mlx5;
mod path;
mod plain;
mod queue;
mod rc;
mod registration;
mod settings;
#[cfg(feature = "testing")]
#[doc(hidden)]
pub mod testing;
mod transports;
mod verbs;
mod wire;

pub use emulator::Emulator;
pub use transports::{DcMlx5, RcMlx5, RcVerbs};
