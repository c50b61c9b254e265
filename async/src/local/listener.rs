//! A listener for tasks.

use std::{fmt, net::SocketAddr, rc::Rc};

use ucrux_ucp::{Error, SetupError};

use super::{AsyncEndpoint, request::Tracker};
use crate::backlog::Backlog;

/// Keeps clients waiting until they are accepted. Dropping it turns those away, and leaves connections
/// open.
pub struct AsyncListener {
    pub(super) tracker: Rc<Tracker>,
    pub(super) backlog: Backlog,
}

impl AsyncListener {
    /// Where it listens.
    pub fn address(&self) -> SocketAddr {
        self.backlog.address()
    }

    /// Waits for a client and makes the connection. Dropping the future loses no client.
    ///
    /// # Errors
    ///
    /// `Closed` once the worker is dropped. Any other error concerns only that client.
    pub async fn accept(&self) -> Result<AsyncEndpoint, SetupError> {
        self.accept_if(|_| true).await
    }

    /// Like [`accept`](Self::accept), also when dropped, and rejects the clients whose socket
    /// address `is_welcome` refuses.
    pub async fn accept_if(
        &self,
        mut is_welcome: impl FnMut(SocketAddr) -> bool,
    ) -> Result<AsyncEndpoint, SetupError> {
        let accepted = self.tracker.until(|| {
            if self.tracker.is_closed() {
                return Some(Err(Error::Closed.into()));
            }
            let mut waiting = std::iter::from_fn(|| self.backlog.pop());
            Some(waiting.find(|it| is_welcome(it.client()))?.accept())
        });
        Ok(AsyncEndpoint::owning(&self.tracker, accepted.await?))
    }
}

impl fmt::Debug for AsyncListener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncListener")
            .field(&self.address())
            .finish()
    }
}
