//! An endpoint for tasks.

use std::{fmt, rc::Rc};

use ucrux_ucp::{
    AtomicOp, AtomicWord, Buffer, Endpoint, EndpointRef, Envelope, Level, Notify, Operation, Page,
    PeerId, Rejected, Remote, RemoteKey, SetupError,
};

use super::{Request, request::Tracker};

/// A connection of an [`AsyncWorker`](super::AsyncWorker). Dropping it [closes](Self::close) it.
///
/// Each method starts its operation at once, as its namesake on [`EndpointRef`] does, so operations
/// start in the order of the calls, whenever they are awaited.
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

    /// Sends a message of any size. Dropping the request loses the result and the buffer; the whole
    /// message is still sent.
    pub fn send(&self, envelope: impl Into<Envelope>, buffer: impl Into<Buffer>) -> Request {
        self.start(Operation::Send, |to, it| to.send(envelope, buffer, it))
    }

    /// Like [`send`](Self::send), also when dropped, and completes at `level`.
    pub fn send_at(
        &self,
        level: Level,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
    ) -> Request {
        self.start(Operation::Send, |to, it| {
            to.send(envelope, buffer, it.at(level))
        })
    }

    /// Sends to the peer's handler `id`. Dropping the request loses the result and the buffer; the
    /// whole message is still sent.
    pub fn am_send(&self, id: u16, header: u64, buffer: impl Into<Buffer>) -> Request {
        self.start(Operation::ActiveMessage, |to, it| {
            to.am_send(id, header, buffer, it)
        })
    }

    /// Writes `buffer` to the peer. Dropping the request loses the result and the buffer; the bytes
    /// are still written.
    pub fn put(&self, buffer: impl Into<Buffer>, to: Remote<'_>) -> Request {
        self.start(Operation::Put, |peer, it| peer.put(buffer, to, it))
    }

    /// Fills `buffer` from the peer. Dropping the request loses the result and the buffer, which is
    /// still filled: a region's bytes can change until the next flush completes.
    pub fn get(&self, buffer: impl Into<Buffer>, from: Remote<'_>) -> Request {
        self.start(Operation::Get, |peer, it| peer.get(buffer, from, it))
    }

    /// Writes each of `pages` and then sends `notice`. Dropping the request loses the result and the
    /// buffer; both steps still happen.
    pub fn put_pages(
        &self,
        buffer: impl Into<Buffer>,
        to: Remote<'_>,
        pages: impl Into<Vec<Page>>,
        notice: Option<Envelope>,
    ) -> Request {
        self.start(Operation::Put, |peer, it| {
            peer.put_pages(buffer, to, pages, notice, it)
        })
    }

    /// Reads each of `pages` and then sends `notice`. Dropping the request loses the result and the
    /// buffer; both steps still happen.
    pub fn get_pages(
        &self,
        buffer: impl Into<Buffer>,
        from: Remote<'_>,
        pages: impl Into<Vec<Page>>,
        notice: Option<Envelope>,
    ) -> Request {
        self.start(Operation::Get, |peer, it| {
            peer.get_pages(buffer, from, pages, notice, it)
        })
    }

    /// Applies `op` to a word of the peer. Dropping the request loses the result and the word's old
    /// value; `op` is still applied.
    pub fn atomic<T: AtomicWord>(&self, op: AtomicOp<T>, at: Remote<'_>) -> Request {
        self.start(Operation::Atomic, |peer, it| Ok(peer.atomic(op, at, it)?))
    }

    /// Completes once the earlier operations have taken effect. Dropping the request loses only its
    /// result, which may be the one report of a refused put.
    pub fn flush(&self) -> Request {
        self.start(Operation::Flush, |peer, it| Ok(peer.flush(it)?))
    }

    /// Like [`flush`](Self::flush), for the puts, gets and atomics alone. It waits for no receive.
    pub fn flush_memory(&self) -> Request {
        self.start(Operation::Flush, |peer, it| Ok(peer.flush_memory(it)?))
    }

    /// Gives up the endpoint, as [`Endpoint::close`] does. One that does not keep its connection
    /// open only flushes it. Dropping the request loses only its result.
    pub fn close(mut self) -> Request {
        let Some(owner) = self.owner.take() else {
            return self.flush();
        };
        self.start(Operation::Close, |_, notify| {
            owner.close(notify);
            Ok(())
        })
    }

    /// Ends the connection without waiting. Its requests complete as `Canceled`, with their buffers.
    pub fn abort(&self) {
        self.with(EndpointRef::abort);
        self.tracker.wake_observers();
    }

    /// Lends the endpoint for calls that do not wait, such as `inject`, `fence` and `paths`, as
    /// [`AsyncWorker::with`](super::AsyncWorker::with) lends the worker.
    pub fn with<T>(&self, call: impl FnOnce(&EndpointRef) -> T) -> T {
        let _wake = scopeguard::guard((), |()| self.tracker.wake_driver());
        call(&self.handle)
    }

    fn start(
        &self,
        operation: Operation,
        submit: impl FnOnce(&EndpointRef, Notify) -> Result<(), Rejected>,
    ) -> Request {
        (self.tracker).start(operation, |notify| submit(&self.handle, notify))
    }
}

impl Drop for AsyncEndpoint {
    fn drop(&mut self) {
        if let Some(owner) = self.owner.take() {
            self.with(|_| drop(owner));
        }
    }
}

impl fmt::Debug for AsyncEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncEndpoint").field(&self.handle).finish()
    }
}
