//! Operations as futures, for the tasks of one thread on any executor.
//!
//! An [`AsyncWorker`] and its [`AsyncEndpoint`]s start operations and return [`Request`]s. One task
//! drives the worker, by [`run`](AsyncWorker::run) or [`block_on`](AsyncWorker::block_on), and any
//! task of the same thread can await them.

mod endpoint;
mod listener;
mod request;
mod worker;

pub use endpoint::AsyncEndpoint;
pub use listener::AsyncListener;
pub use request::Request;
pub use worker::AsyncWorker;
