//! The traits through which a transport is added, and the parts that transports share.
//!
//! A [`Transport`] finds devices and opens an [`MdDriver`], which opens an [`IfaceDriver`]. The
//! core does the rest once, for all of them: it checks arguments against the attributes, queues
//! pending requests, counts completions, and runs every callback. A driver moves bytes, and tells
//! its [`Host`] what happened. It never runs user code, except through a [`Packer`], so it needs no
//! care about re-entry.
//!
//! The traits grow only by methods that have defaults. Items that the documentation hides are fast
//! paths and test hooks of the built-in transports, and may change in any release.

mod attached;
mod cross_memory;
mod domain;
mod driver;
mod endpoint_map;
pub(crate) mod envelope;
mod host;
mod inbox;
mod key_table;
mod packer;
mod setup;
mod short;
mod ticket;
mod watch;
mod window;

use std::any::Any;

pub use attached::AttachedRegion;
pub use cross_memory::{CrossMemory, Lent};
pub use domain::{KeyHandle, MdDriver, Registration, Transport};
pub use driver::{IfaceDriver, MappedMemory, MappedRegion, Readiness};
pub use endpoint_map::{EndpointId, EndpointMap};
pub use envelope::Reader;
pub use host::Host;
pub use inbox::Inbox;
pub use key_table::{Grant, KeyTable};
pub use packer::{Packer, gather, gather_short, gather_streaming};
pub(crate) use setup::ContextState;
pub use setup::{Setup, check_ucx_segment};
pub(crate) use short::MAX_JOINED;
#[doc(hidden)]
pub use short::am_short_joined;
pub(crate) use ticket::Holds;
pub use ticket::{Operation, Ticket};
pub(crate) use watch::Watch;
#[doc(hidden)]
pub use watch::{Arrival, LoneMessage, Polled, Take, Watched};
#[doc(hidden)]
pub use window::{Commit, SendWindow};
pub(crate) use window::{SendWindows, Window};

use crate::{EndpointRef, Iface};
pub use crate::{atomic::Atomic, memory::Allocation};

/// Lends an interface's driver to `inspect`, if it is a `D`: the way to a transport's own
/// extensions and test hooks. Gives `None` while the driver is in use or closed.
#[doc(hidden)]
pub fn with_driver<D: IfaceDriver, R>(
    iface: &Iface,
    inspect: impl FnOnce(&mut D) -> R,
) -> Option<R> {
    let _section = iface.core().worker.enter();
    let _block = iface.core().windows.block();
    let mut driver = iface.core().driver().ok()?;
    let driver: &mut dyn Any = &mut *driver;
    driver.downcast_mut().map(inspect)
}

/// The id by which its driver knows `endpoint`.
#[doc(hidden)]
pub fn endpoint_id(endpoint: &EndpointRef) -> EndpointId {
    endpoint.id
}
