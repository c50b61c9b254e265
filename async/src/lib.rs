//! Futures, shared workers and events, over the protocol layer of ucrux.
//!
//! An [`AsyncWorker`] offers a worker's operations to the tasks of one thread, and takes no lock. A
//! [`WorkerHandle`] offers them to any task or thread, as [events](event).
//!
//! Programs reach these items through `ucrux::ucp`.

mod backlog;
pub mod event;
mod idle;
mod local;
mod operations;
mod shared;

pub use idle::Idle;
pub use local::{AsyncEndpoint, AsyncListener, AsyncWorker, Request};
#[cfg(feature = "tokio")]
pub use shared::Stream;
pub use shared::{EndpointHandle, ListenerHandle, Message, WorkerHandle};

use ucrux_ucp::{Context, Error, SetupError, Threading};

/// Checks that the context's hints allow `what`, which involves other threads.
fn allow_threads(context: &Context, what: &str) -> Result<(), SetupError> {
    if context.offer().provides.threading == Threading::Multiple {
        return Ok(());
    }
    let message = format!(
        "{what} needs threads, which the hint threading = Single rules out; ask for Multiple"
    );
    Err(SetupError::new(Error::Unsupported, message))
}
