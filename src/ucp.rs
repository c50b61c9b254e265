//! The protocol layer: connect to a peer and send anything, by the best path.
//!
//! # Objects
//!
//! A [`Context`] opens the transports that the settings and the [`Hints`] allow, and turns memory
//! into a [`Region`] that peers can use. A [`Worker`] is one thread's progress engine. It has a
//! [`WorkerAddress`], receives messages, and connects an [`Endpoint`] to each peer.
//!
//! Endpoints between two workers share one connection, unless they are
//! [separate](EndpointOptions::separate).
//!
//! Contexts, regions, keys, addresses and buffers are `Send + Sync`. The rest stays on its thread.
//!
//! # Operations
//!
//! | Kind | Start with |
//! |---|---|
//! | Tagged messages | [`EndpointRef::send`], [`WorkerRef::recv`] |
//! | Active messages | [`EndpointRef::am_send_with`], [`WorkerRef::set_am_recv_handler`] |
//! | A byte stream | [`EndpointRef::stream_send`], [`EndpointRef::stream_recv`] |
//! | Remote memory | [`EndpointRef::put`], [`EndpointRef::get`], [`EndpointRef::atomic`] |
//!
//! An operation takes a [`Notify`], and its bytes in a [`Buffer`]: contiguous, a list, or packed by
//! a [`Datatype`]. It is either [`Rejected`], which returns the buffer and leaves no trace, or it
//! ends in exactly one [`Completion`], which returns the buffer too. [`Error::NoResource`] always
//! means: progress, read completions, and try again.
//!
//! For a high message rate use [`EndpointRef::send_immediate`]: a send that is over at once gives
//! its buffer back, and has no completion. Calls named `inject` have none either. They copy a slice
//! now or not at all.
//!
//! # Callbacks
//!
//! Callbacks run only inside [`Worker::progress`], while the worker is dropped, or in an
//! [`Endpoint::close`] after that. They may call anything; a nested progress call does nothing.
//! A [`Datatype`]'s methods are no such callbacks, and must not call the worker.
//!
//! # Async and threads
//!
//! A [`WorkerHandle`] offers the operations to any task or thread, as [events](event) that can be
//! awaited. An [`AsyncWorker`] offers them to the tasks of one thread, and takes no lock.

#[cfg(feature = "tokio")]
pub use ucrux_async::Stream;
pub use ucrux_async::{
    AsyncEndpoint, AsyncListener, AsyncWorker, EndpointHandle, Idle, ListenerHandle, Message,
    Request, WorkerHandle,
};
pub use ucrux_ucp::*;

/// What the operations of a [`WorkerHandle`] return, and what runs their callbacks.
pub mod event {
    pub use ucrux_async::event::{Event, EventHandler, State, Trigger};
}
