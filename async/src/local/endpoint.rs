//! An endpoint for tasks.

use std::{fmt, net::SocketAddr, rc::Rc};

use ucrux_ucp::{
    Buffer, Endpoint, EndpointRef, Notify, Operation, PeerId, Rejected, RemoteKey, SetupError,
};

use super::{Request, request::Tracker};
use crate::operations::endpoint_operations;

/// A connection of an [`AsyncWorker`](super::AsyncWorker). Dropping it [closes](Self::close) it.
pub struct AsyncEndpoint {
    tracker: Rc<Tracker>,
    handle: EndpointRef,
    owner: Option<Endpoint>,
}

impl AsyncEndpoint {
    pub(super) fn new(tracker: &Rc<Tracker>, peer: PeerId) -> Self {
        Self {
            tracker: Rc::clone(tracker),
            handle: tracker.worker.endpoint(peer),
            owner: None,
        }
    }

    pub(super) fn owning(tracker: &Rc<Tracker>, owner: Endpoint) -> Self {
        let mut endpoint = Self::new(tracker, owner.peer());
        endpoint.owner = Some(owner);
        endpoint
    }

    /// How the worker knows this peer: the source of its messages.
    pub fn peer(&self) -> PeerId {
        self.handle.peer()
    }

    /// Reads a key that the peer packed, as [`EndpointRef::unpack_key`] does.
    pub fn unpack_key(&self, bytes: &[u8]) -> Result<RemoteKey, SetupError> {
        self.handle.unpack_key(bytes)
    }

    /// The peer's socket address, if the two met at a listener.
    pub fn remote_address(&self) -> Option<SocketAddr> {
        Some(self.owner.as_ref()?.socket_addresses()?.1)
    }

    /// Gives up the endpoint, as [`Endpoint::close`] does. One that does not keep its connection
    /// open only flushes it. Dropping the request loses only its result.
    pub fn close(mut self) -> Request {
        let Some(owner) = self.owner.take() else {
            return self.flush();
        };
        self.tracker.start(Operation::Close, |notify| {
            owner.close(notify);
            Ok(())
        })
    }

    /// Ends the connection without waiting. Its requests complete as `Canceled`, with their buffers.
    pub fn abort(&self) {
        self.handle.abort();
        self.tracker.wake_observers();
    }

    /// Lends the endpoint for calls that do not wait, such as `inject`, `fence` and `paths`.
    pub fn with<T>(&self, call: impl FnOnce(&EndpointRef) -> T) -> T {
        call(&self.handle)
    }

    fn start(
        &self,
        operation: Operation,
        buffer: Buffer,
        submit: impl FnOnce(&EndpointRef, Buffer, Notify) -> Result<(), Rejected>,
    ) -> Request {
        (self.tracker).start(operation, |notify| submit(&self.handle, buffer, notify))
    }
}

endpoint_operations!(AsyncEndpoint => Request);

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncEndpoint").field(&self.handle).finish()
    }
}
