//! The traits through which a transport is added, and the parts that transports share.
//!
//! A [`Transport`] finds devices and opens an [`MdDriver`], which opens an [`IfaceDriver`]. The
//! core does the rest once, for all of them: it checks arguments against the attributes, queues
//! pending requests, counts completions, and runs every callback. A driver moves bytes, and tells
//! its [`Host`] what happened. It never runs user code, except through a [`Packer`], so it needs no
//! care about re-entry.
//!
//! The traits grow only by methods that have defaults. Items that the documentation hides are fast
//! paths of the built-in transports, and may change in any release.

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
#[cfg(feature = "testing")]
mod testing;
mod ticket;
mod watch;
mod window;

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
#[cfg(feature = "testing")]
pub use testing::{endpoint_id, with_driver};
pub(crate) use ticket::Holds;
pub use ticket::{Operation, Ticket};
pub(crate) use watch::Watch;
#[doc(hidden)]
pub use watch::{Arrival, LoneMessage, Polled, Take, Watched};
#[doc(hidden)]
pub use window::{Commit, SendWindow};
pub(crate) use window::{SendWindows, Window};

pub use crate::{atomic::Atomic, memory::Allocation};
