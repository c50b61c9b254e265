//! A worker that any task or thread can use.
//!
//! The worker and what is kept beside it make up a `Host`, behind the lock of an `Access`. A call on a
//! handle takes the lock, and starts its operation on the caller's thread. A driver, which is a tokio
//! task or a thread, calls progress.
//!
//! | A handle's | Runs its closure | And gives |
//! |---|---|---|
//! | `submit` | Now if the lock is free, and else on the driver | An operation's event |
//! | `command` | Likewise | Any other event |
//! | `post` | Likewise | Nothing |
//! | `ask` | Before it returns | The closure's result |

mod access;
mod back_pressure;
mod driver;
mod endpoint;
mod host;
mod listener;
#[cfg(feature = "tokio")]
mod stream;
mod worker;

pub use endpoint::{EndpointHandle, Message};
pub use listener::ListenerHandle;
#[cfg(feature = "tokio")]
pub use stream::Stream;
pub use worker::WorkerHandle;
