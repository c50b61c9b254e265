//! A worker with a progress thread of its own, which any thread can submit to.
//!
//! The worker never leaves that thread. A [`WorkerHandle`] or an [`EndpointHandle`] posts each call
//! to it as a command, and returns an [`Event`](crate::event::Event).

mod endpoint;
mod host;
mod listener;
mod worker;

pub use endpoint::EndpointHandle;
pub use listener::ListenerHandle;
pub use worker::WorkerHandle;
