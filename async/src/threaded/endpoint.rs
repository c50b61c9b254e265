//! The handle to a connection of a worker that has its own thread.

use ucrux_ucp::{
    AtomicOp, AtomicWord, Buffer, Completion, EndpointRef, Envelope, Level, Notify, Operation,
    Page, PeerId, Rejected, Remote, RemoteKey, SetupError,
};

use super::WorkerHandle;
use crate::event::Event;

/// A connection of a [`WorkerHandle`], which any number of threads can use at once. Dropping it
/// [closes](Self::close) it.
///
/// Each operation does what its namesake on [`EndpointRef`] does, on the progress thread.
#[derive(Debug)]
pub struct EndpointHandle {
    worker: WorkerHandle,
    peer: PeerId,
    /// Where the progress thread keeps the endpoint, if this keeps the connection open.
    owned: Option<usize>,
}

impl EndpointHandle {
    pub(super) fn new(worker: WorkerHandle, peer: PeerId, owned: Option<usize>) -> Self {
        Self {
            worker,
            peer,
            owned,
        }
    }

    /// How the worker knows this peer: the source of its messages.
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// Reads a key that the peer packed. It waits for the progress thread, as
    /// [`connect`](WorkerHandle::connect) does.
    pub fn unpack_key(&self, bytes: &[u8]) -> Result<RemoteKey, SetupError> {
        let (peer, bytes) = (self.peer, bytes.to_vec());
        (self.worker).ask(move |host| host.worker.endpoint(peer).unpack_key(&bytes))
    }

    /// Sends a message of any size.
    pub fn send(
        &self,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
    ) -> Event<Completion> {
        let envelope = envelope.into();
        self.submit(Operation::Send, buffer, move |to, bytes, it| {
            to.send(envelope, bytes, it)
        })
    }

    /// Like [`send`](Self::send), and completes at `level`.
    pub fn send_at(
        &self,
        level: Level,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
    ) -> Event<Completion> {
        let envelope = envelope.into();
        self.submit(Operation::Send, buffer, move |to, bytes, it| {
            to.send(envelope, bytes, it.at(level))
        })
    }

    /// Sends to the peer's handler `id`.
    pub fn am_send(&self, id: u16, header: u64, buffer: impl Into<Buffer>) -> Event<Completion> {
        self.submit(Operation::ActiveMessage, buffer, move |to, bytes, it| {
            to.am_send(id, header, bytes, it)
        })
    }

    /// Writes `buffer` to the peer.
    pub fn put(&self, buffer: impl Into<Buffer>, to: Remote<'_>) -> Event<Completion> {
        let to = to.to_place();
        self.submit(Operation::Put, buffer, move |peer, bytes, it| {
            peer.put(bytes, to.remote(), it)
        })
    }

    /// Fills `buffer` from the peer.
    pub fn get(&self, buffer: impl Into<Buffer>, from: Remote<'_>) -> Event<Completion> {
        let from = from.to_place();
        self.submit(Operation::Get, buffer, move |peer, bytes, it| {
            peer.get(bytes, from.remote(), it)
        })
    }

    /// Writes each of `pages`, and then sends `notice`.
    pub fn put_pages(
        &self,
        buffer: impl Into<Buffer>,
        to: Remote<'_>,
        pages: impl Into<Vec<Page>>,
        notice: Option<Envelope>,
    ) -> Event<Completion> {
        let (to, pages) = (to.to_place(), pages.into());
        self.submit(Operation::Put, buffer, move |peer, bytes, it| {
            peer.put_pages(bytes, to.remote(), pages, notice, it)
        })
    }

    /// Reads each of `pages`, and then sends `notice`.
    pub fn get_pages(
        &self,
        buffer: impl Into<Buffer>,
        from: Remote<'_>,
        pages: impl Into<Vec<Page>>,
        notice: Option<Envelope>,
    ) -> Event<Completion> {
        let (from, pages) = (from.to_place(), pages.into());
        self.submit(Operation::Get, buffer, move |peer, bytes, it| {
            peer.get_pages(bytes, from.remote(), pages, notice, it)
        })
    }

    /// Applies `op` to a word of the peer. The completion's `fetched` is its old value.
    pub fn atomic<T>(&self, op: AtomicOp<T>, at: Remote<'_>) -> Event<Completion>
    where
        T: AtomicWord + Send + 'static,
    {
        let at = at.to_place();
        self.submit(Operation::Atomic, Buffer::default(), move |peer, _, it| {
            Ok(peer.atomic(op, at.remote(), it)?)
        })
    }

    /// Completes once the earlier operations have taken effect.
    pub fn flush(&self) -> Event<Completion> {
        self.submit(Operation::Flush, Buffer::default(), |peer, _, it| {
            Ok(peer.flush(it)?)
        })
    }

    /// Like [`flush`](Self::flush), for the puts, gets and atomics alone. It waits for no receive.
    pub fn flush_memory(&self) -> Event<Completion> {
        self.submit(Operation::Flush, Buffer::default(), |peer, _, it| {
            Ok(peer.flush_memory(it)?)
        })
    }

    /// Gives up the endpoint, as [`Endpoint::close`](ucrux_ucp::Endpoint::close) does. One that does not
    /// keep its connection open only flushes it.
    pub fn close(mut self) -> Event<Completion> {
        let Some(key) = self.owned.take() else {
            return self.flush();
        };
        (self.worker).submit(
            Operation::Close,
            Buffer::default(),
            move |host, _, notify| {
                host.endpoints.remove(key).close(notify);
                Ok(())
            },
        )
    }

    /// Runs `call`, such as `abort`, `fence` or `paths`, as [`WorkerHandle::execute`] does.
    pub fn execute<T: Send + 'static>(
        &self,
        call: impl FnOnce(&EndpointRef) -> T + Send + 'static,
    ) -> Event<T> {
        let peer = self.peer;
        (self.worker).execute(move |worker| call(&worker.endpoint(peer)))
    }

    fn submit(
        &self,
        operation: Operation,
        buffer: impl Into<Buffer>,
        start: impl FnOnce(&EndpointRef, Buffer, Notify) -> Result<(), Rejected> + Send + 'static,
    ) -> Event<Completion> {
        let peer = self.peer;
        (self.worker).submit(operation, buffer.into(), move |host, buffer, notify| {
            start(&host.worker.endpoint(peer), buffer, notify)
        })
    }
}

impl Drop for EndpointHandle {
    fn drop(&mut self) {
        if let Some(key) = self.owned {
            (self.worker).post(move |host| drop(host.endpoints.remove(key)));
        }
    }
}
