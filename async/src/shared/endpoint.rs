//! The handle to a connection of a shared worker.

use std::{
    collections::VecDeque,
    fmt, future,
    net::SocketAddr,
    sync::{Arc, Mutex},
    task::Poll,
};

use slab::Slab;
use ucrux_ucp::{
    Buffer, Completion, Endpoint, EndpointRef, Error, Notify, Operation, Paths, PeerId, Rejected,
    RemoteKey, Result, Selector, SetupError,
};
use ucrux_ucs::lock;

use super::{
    WorkerHandle,
    host::{Host, Started},
};
use crate::{event::Event, operations::endpoint_operations};

/// The longest message that an endpoint's own receives take. It bounds what a peer can have allocated.
const MAX_MESSAGE: usize = 1 << 30;
const MAX_ABANDONED: usize = 16 << 10;

/// A connection of a [`WorkerHandle`], which any number of tasks and threads can use at once. Clones are
/// the same endpoint, and dropping the last [closes](Self::close) it.
#[derive(Clone)]
pub struct EndpointHandle(Arc<Connection>);

struct Connection {
    worker: WorkerHandle,
    peer: PeerId,
    remote_address: Option<SocketAddr>,
    /// Where the host keeps the endpoint, while this keeps the connection open.
    owned: Mutex<Option<usize>>,
    /// The ids of the receives that discard the latest abandoned calls' replies.
    abandoned: Mutex<VecDeque<u64>>,
    #[cfg(feature = "tokio")]
    stream: super::stream::Ends,
}

/// What [`EndpointHandle::recv`] gives.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Message {
    /// The tag that it was sent with.
    pub tag: u64,
    /// All of its bytes.
    pub bytes: Vec<u8>,
}

impl EndpointHandle {
    pub(super) fn new(worker: WorkerHandle, peer: PeerId) -> Self {
        Self(Arc::new(Connection::new(worker, peer)))
    }

    pub(super) fn owning(worker: WorkerHandle, owner: Endpoint, kept: &mut Slab<Endpoint>) -> Self {
        let mut connection = Connection::new(worker, owner.peer());
        connection.remote_address = owner.socket_addresses().map(|(_, remote)| remote);
        connection.owned = Some(kept.insert(owner)).into();
        Self(Arc::new(connection))
    }

    /// How the worker knows this peer: the source of its messages.
    pub fn peer(&self) -> PeerId {
        self.0.peer
    }

    /// The peer's socket address, if the two met at a listener.
    pub fn remote_address(&self) -> Option<SocketAddr> {
        self.0.remote_address
    }

    /// Waits until the peer is reached and, if it is a listener, has accepted. Dropping the future aborts
    /// the connection.
    pub async fn connected(self) -> Result<Self, SetupError> {
        let endpoint = scopeguard::guard(self, |it| it.abort());
        if let Err(cause) = endpoint.flush_memory().await {
            return Err(match (endpoint.remote_address(), cause) {
                (Some(address), Error::Unreachable) => {
                    let fix = "check that a server listens there, and has a transport in common";
                    SetupError::new(cause, format_args!("cannot connect to {address}; {fix}"))
                }
                _ => cause.into(),
            });
        }
        Ok(scopeguard::ScopeGuard::into_inner(endpoint))
    }

    /// Receives the peer's next tagged message, whatever its tag. Dropping the future loses nothing: a
    /// message that it has matched goes to the next receive.
    ///
    /// # Errors
    ///
    /// `PeerClosed` once the peer has closed and its messages are all received, or else the cause of the
    /// connection's end. `Truncated` for a message above 1 GiB; [`WorkerHandle::recv`] takes any size.
    pub async fn recv(&self) -> Result<Message> {
        let completion = self.receive(Selector::masked(0, 0)).await?;
        let tag = completion.message.map_or(0, |it| it.envelope.tag());
        let bytes = completion.into_vec()?;
        Ok(Message { tag, bytes })
    }

    /// Like [`recv`](Self::recv), also when dropped, for the next message with `tag`.
    pub async fn recv_tag(&self, tag: u64) -> Result<Vec<u8>> {
        self.receive(tag.into()).await?.into_vec()
    }

    /// Waits until it is [ready](Self::ready), sends `request`, and gives the peer's next message with the
    /// same tag. Give each call a tag of its own, a retry too.
    ///
    /// Dropping the future abandons the call. If the request has started it is sent whole, and its reply
    /// is discarded when it comes, which releases the sender. That holds for an endpoint's last 16,384
    /// abandoned calls.
    pub async fn call(&self, tag: u64, request: impl Into<Buffer>) -> Result<Vec<u8>> {
        if !self.0.worker.unawaited().leaves_all_ready() {
            self.ready().await?;
        }
        let reply = self.receive(tag.into());
        reply.discard_on_drop();
        let on_drop = scopeguard::guard(reply.id(), |id| self.note_abandoned(id));
        let sent = self.send(tag, request);
        // A peer may answer a long request without receiving it.
        let outcome = future::poll_fn(|context| {
            if sent.result().is_none() {
                let _ = sent.poll_completed(context);
            }
            match (reply.poll_completed(context), sent.result()) {
                (Poll::Pending, Some(Err(cause))) => Poll::Ready(Err(cause)),
                (replied, _) => replied,
            }
        });
        let outcome = outcome.await;
        scopeguard::ScopeGuard::into_inner(on_drop);
        outcome.inspect_err(|_| self.0.worker.cancel(&reply))?;
        reply.take().ok_or(Error::Canceled)?.into_vec()
    }

    /// Discards the peer's next message with `tag`, now or when it comes, and so releases its sender.
    pub fn discard_next(&self, tag: u64) {
        let selector = Selector::tag(tag).source(self.peer());
        (self.0.worker.recv(selector, Buffer::default())).discard_on_drop();
    }

    /// Discards all of the peer's messages that wait for a receive, as
    /// [`discard_from`](ucrux_ucp::WorkerRef::discard_from) does.
    pub fn discard_all(&self) {
        self.post(|it| _ = it.worker().discard_from(it.peer()));
    }

    /// Completes once the connection's unfinished operations whose events were dropped hold less than
    /// 8 MiB. Await it before each send that is not awaited to its end. Dropping the event loses nothing.
    pub fn ready(&self) -> Event<()> {
        let (worker, peer) = (&self.0.worker, self.peer());
        worker.command(&worker.home(), move |host, trigger| {
            host.back_pressure.when_ready(peer, trigger);
        })
    }

    /// The connection's byte stream, with tokio's traits.
    #[cfg(feature = "tokio")]
    pub fn stream(&self) -> super::Stream {
        super::Stream::new(self.clone())
    }

    /// Gives up the endpoint, for all clones, as [`Endpoint::close`] does. One that does not keep its
    /// connection open only flushes it. Dropping the event loses only its result.
    ///
    /// If the two sides met at a listener, the peer's messages that nobody has received are discarded.
    pub fn close(self) -> Event<Completion> {
        self.0.close(true).unwrap_or_else(|| self.flush())
    }

    /// Ends the connection without waiting. Its operations complete as `Canceled`, with their buffers.
    pub fn abort(&self) {
        self.post(EndpointRef::abort);
    }

    /// Does [`EndpointRef::fence`].
    pub fn fence(&self) {
        // It fails only on a connection that has ended, where later operations fail too.
        self.post(|it| _ = it.fence());
    }

    /// Reads a key that the peer packed. It fails also as [`connect`](WorkerHandle::connect) does.
    pub fn unpack_key(&self, bytes: &[u8]) -> Result<RemoteKey, SetupError> {
        let (peer, bytes) = (self.peer(), bytes.to_vec());
        (self.0.worker).ask(move |host| host.worker.endpoint(peer).unpack_key(&bytes))?
    }

    /// Gives [`EndpointRef::paths`]. It fails as [`connect`](WorkerHandle::connect) does.
    pub fn paths(&self) -> Result<Paths, SetupError> {
        let peer = self.peer();
        (self.0.worker).ask(move |host| host.worker.endpoint(peer).paths())
    }

    /// Runs `call` as [`WorkerHandle::execute`] does.
    pub fn execute<T: Send + 'static>(
        &self,
        call: impl FnOnce(&EndpointRef) -> T + Send + 'static,
    ) -> Event<T> {
        let peer = self.peer();
        (self.0.worker).execute(move |worker| call(&worker.endpoint(peer)))
    }

    #[cfg(feature = "tokio")]
    pub(super) fn stream_ends(&self) -> &super::stream::Ends {
        &self.0.stream
    }

    #[cfg(feature = "tokio")]
    pub(super) fn worker(&self) -> &WorkerHandle {
        &self.0.worker
    }

    /// A reply may never come, so only so many receives are left waiting.
    fn note_abandoned(&self, receive: u64) {
        let mut abandoned = lock(&self.0.abandoned);
        abandoned.push_back(receive);
        let oldest = (abandoned.len() > MAX_ABANDONED).then(|| abandoned.pop_front());
        drop(abandoned);
        if let Some(id) = oldest.flatten() {
            self.0
                .worker
                .post(move |host| _ = host.worker.cancel_by_context(id));
        }
    }

    fn receive(&self, selector: Selector) -> Event<Completion> {
        (self.0.worker).recv(selector.source(self.peer()), Buffer::up_to(MAX_MESSAGE))
    }

    fn post(&self, call: impl FnOnce(&EndpointRef) + Send + 'static) {
        let peer = self.peer();
        (self.0.worker).post(move |host| call(&host.worker.endpoint(peer)));
    }

    pub(super) fn start(
        &self,
        operation: Operation,
        buffer: Buffer,
        start: impl FnOnce(&EndpointRef, Buffer, Notify) -> Result<(), Rejected> + Send + 'static,
    ) -> Event<Completion> {
        let (peer, len) = (self.peer(), buffer.len());
        (self.0.worker).submit(operation, buffer, move |host, buffer, notify| {
            start(&host.worker.endpoint(peer), buffer, notify)?;
            Ok(Started::Transfer { peer, len })
        })
    }
}

endpoint_operations!(EndpointHandle => Event<Completion>);

impl Connection {
    fn new(worker: WorkerHandle, peer: PeerId) -> Self {
        Self {
            worker,
            peer,
            remote_address: None,
            owned: Mutex::default(),
            abandoned: Mutex::default(),
            #[cfg(feature = "tokio")]
            stream: Default::default(),
        }
    }

    /// `None` unless it keeps the connection open.
    fn close(&self, keeps_worker: bool) -> Option<Event<Completion>> {
        let key = lock(&self.owned).take()?;
        // Any other connection may have more endpoints.
        let discards = self.remote_address.map(|_| self.peer);
        let worker = keeps_worker.then(|| self.worker.clone());
        let close = move |host: &mut Host, _, notify| {
            discards.inspect(|&peer| _ = host.worker.discard_from(peer));
            host.endpoints.remove(key).close(notify);
            Ok(Started::Close { discards, worker })
        };
        Some((self.worker).submit(Operation::Close, Buffer::default(), close))
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // Dropping the last handle of a thread's worker stops it before that returns.
        self.close(self.worker.is_on_tokio());
    }
}

impl fmt::Debug for EndpointHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointHandle")
            .field("peer", &self.peer())
            .field("remote_address", &self.remote_address())
            .finish()
    }
}
