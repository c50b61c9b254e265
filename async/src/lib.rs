//! Futures, shared workers and events, over the protocol layer of ucrux.
//!
//! An [`AsyncWorker`] offers a worker's operations as futures. A [`WorkerHandle`] offers them to any
//! thread, as [events](event), with the worker on a progress thread of its own.
//!
//! Programs reach these items through `ucrux::ucp`.

mod backlog;
pub mod event;
mod future;
mod threaded;

pub use future::{AsyncEndpoint, AsyncListener, AsyncWorker, Idle, Request};
pub use threaded::{EndpointHandle, ListenerHandle, WorkerHandle};

use ucrux_ucp::{Context, Error, SetupError, Threading};

/// Checks that the context's hints allow `what`, which starts a thread.
fn allow_thread(context: &Context, what: &str) -> Result<(), SetupError> {
    if context.offer().provides.threading == Threading::Multiple {
        return Ok(());
    }
    let message = format!(
        "{what} needs a thread, which the hint threading = Single rules out; ask for Multiple"
    );
    Err(SetupError::new(Error::Unsupported, message))
}
