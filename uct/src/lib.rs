//! The transport layer of ucrux: one API for active messages, remote memory access and atomics
//! over any transport.
//!
//! # Objects
//!
//! A [`Context`] holds the settings and the transports. It opens an [`Md`] (memory domain) for one
//! transport on one device, which turns [`Memory`] into a [`Region`] that operations and peers can
//! use. A [`Worker`] is one thread's progress engine; it opens an [`Iface`] on a memory domain. An
//! interface has an [`Address`], receives messages, and connects an [`Endpoint`] to each peer.
//!
//! Workers, interfaces and endpoints stay on their thread. Everything else is `Send + Sync`, or a
//! plain value. Dropping an owner closes it, in any order; what survives it returns
//! [`Error::Closed`].
//!
//! # Results
//!
//! | Result | Meaning |
//! |---|---|
//! | `Ok(())`, `Ok(Poll::Ready(_))` | Done for the caller. The completion is untouched. |
//! | `Ok(Poll::Pending)` | Started. Its [`Completion`] finishes exactly once, in a later progress call. |
//! | `Err(Error::NoResource)` | Nothing happened. Progress and retry, or queue a [`Pending`] request. |
//! | Any other error | Nothing happened, and retrying will not help. |
//!
//! # Callbacks
//!
//! Callbacks run only inside [`Worker::progress`]. They may send, flush, queue requests, replace
//! handlers, and close anything, the object they were called for included.
//!
//! To add a transport, see [`transport`].

mod address;
mod atomic;
mod attributes;
mod callback;
mod completion;
mod context;
mod endpoint;
mod iface;
mod loan;
mod md;
mod memory;
mod message;
mod pending;
pub mod transport;
mod worker;

pub use address::Address;
pub use atomic::{AtomicOp, AtomicWord};
pub use attributes::{Attributes, Capabilities, Device, Limits, MAX_GET_SHORT};
pub use completion::{Completion, Finished};
pub use context::{Context, ContextBuilder, Discovery};
#[doc(hidden)]
pub use endpoint::Gathering;
pub use endpoint::{Endpoint, EndpointRef, EndpointState};
pub use iface::{Iface, Routing};
pub use loan::{Loan, LoanKey};
pub use md::Md;
pub use memory::{Access, Iov, Memory, MemoryType, Piece, Region, Remote, RemoteKey, Span};
pub use message::{AmId, Message, OwnedMessage, Writer};
pub use pending::{Pending, Step};
pub use ucrux_ucs::{Counters, Error, Result, SetupError};
#[doc(hidden)]
pub use worker::{Progress, RestHandle};
pub use worker::{WakeHandle, Worker};
