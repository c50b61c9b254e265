//! The protocol layer of ucrux: connect to a peer and send anything, by the best path.
//!
//! # Objects
//!
//! A [`Context`] opens the transports that the settings and the [`Hints`] allow, and turns memory
//! into a [`Region`] that peers can use. A [`Worker`] is one thread's progress engine. It has a
//! [`WorkerAddress`], receives messages, and connects an [`Endpoint`] to each peer.
//!
//! Contexts, regions, keys, addresses and buffers are `Send + Sync`. The rest stays on its thread.
//!
//! # Operations
//!
//! Calls named `inject` copy their bytes and are over when they return. Every other operation takes
//! a [`Buffer`] and a [`Notify`]. It is either [`Rejected`], which returns the buffer and leaves no
//! trace, or it ends in exactly one [`Completion`], which returns the buffer too.
//! [`Error::NoResource`] always means: progress, read completions, and try again.
//!
//! # Callbacks
//!
//! Callbacks run only inside [`Worker::progress`], while the worker is dropped, or in an
//! [`Endpoint::close`] after that. They may call anything; a nested progress call does nothing.
//!
//! # Async and threads
//!
//! An [`AsyncWorker`] offers the operations as futures. A [`WorkerHandle`] offers them to any
//! thread, as [events](event), with the worker on a progress thread of its own.

mod active;
mod address;
mod buffer;
mod completion;
mod context;
mod dispatch;
mod endpoint;
mod engine;
mod envelope;
mod fifo;
mod future;
mod key;
mod listener;
mod matching;
mod path;
mod query;
mod receive;
mod refusal;
mod region;
mod rma;
mod settings;
mod threaded;
mod wire;
mod worker;

pub use active::ActiveMessage;
pub use address::WorkerAddress;
pub use buffer::{Buffer, Rejected};
pub use completion::{Callback, Completion, CompletionQueue, Level, Notify, Operation};
pub use context::Context;
pub use endpoint::{Endpoint, EndpointOptions, EndpointRef};
pub use envelope::{Envelope, MessageInfo, PeerId, Selector};
pub use future::{AsyncEndpoint, AsyncListener, AsyncWorker, Idle, Request};
pub use key::{Remote, RemoteKey};
pub use listener::{ConnectionRequest, Listener, ListenerOptions};
pub use path::{Method, Path, Paths, UnusedPath};
pub use query::{API_VERSION, Features, Hints, Offer, Threading, query};
pub use receive::{Claim, ReceiveId};
pub use region::{Region, RegionOptions};
pub use rma::Page;
pub use settings::SETTINGS;
pub use threaded::{EndpointHandle, ListenerHandle, WorkerHandle};
pub use ucrux_uct::{
    Access, AtomicOp, AtomicWord, Counters, EndpointState, Error, Memory, MemoryType, Result,
    SetupError, WakeHandle,
};
pub use worker::{Worker, WorkerOptions, WorkerRef};

/// What the operations of a [`WorkerHandle`] return, and what runs their callbacks.
pub mod event {
    pub use ucrux_ucs::event::{Event, EventHandler, State, Trigger};
}
