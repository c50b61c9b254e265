//! Endpoints: connecting, sending messages, ordering and closing.

use std::{fmt, ops::Deref, rc::Rc};

use ucrux_ucs::sys::Origin;
use ucrux_uct::{EndpointState, Result, SetupError};

use crate::{
    Buffer, Envelope, Notify, Paths, PeerId, Rejected, WorkerAddress, WorkerRef, dispatch::Core,
    engine::Engine,
};

/// How an endpoint is connected.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct EndpointOptions {
    /// Sends nothing, and so costs next to nothing, until the endpoint is used or a receive names
    /// its peer.
    pub lazy: bool,
    /// Sets the option `USE_DEVICE_RDMA`. Connecting fails if the environment says otherwise.
    pub use_device_rdma: Option<bool>,
    /// What [`connect_socket`](crate::Worker::connect_socket) shows to a listener that asks for a
    /// token.
    pub token: Vec<u8>,
}

/// Leaves the token out.
impl fmt::Debug for EndpointOptions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointOptions")
            .field("lazy", &self.lazy)
            .field("use_device_rdma", &self.use_device_rdma)
            .finish_non_exhaustive()
    }
}

/// The owner of a connection to one peer. It dereferences to an [`EndpointRef`], which has the
/// operations. Dropping it [closes](Self::close) it.
///
/// A connection runs both ways, and all endpoints that connect to one worker's address share it.
pub struct Endpoint {
    handle: EndpointRef,
    /// `None` once closed.
    origin: Option<Origin>,
}

/// A handle to a connection, which does not keep it open.
///
/// Operations start in the order of their calls, and messages are matched in that order. They may
/// complete in any order. Puts, gets and atomics may overtake each other and messages, unless a
/// [`fence`](Self::fence) or a finished [`flush`](Self::flush) lies between.
#[derive(Clone)]
pub struct EndpointRef {
    pub(crate) core: Rc<Core>,
    pub(crate) peer: PeerId,
}

impl WorkerRef {
    /// Connects to the worker at `address`, which may be this one, without blocking. The endpoint
    /// can be used at once; operations wait until the peer's worker has answered in its progress.
    /// The peer need not connect, and learns of this worker as the source of its messages.
    ///
    /// # Errors
    ///
    /// `Unreachable`, with each transport's reason, if none can reach the address.
    pub fn connect(&self, address: &WorkerAddress) -> Result<Endpoint, SetupError> {
        self.connect_with(address, &EndpointOptions::default())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(
        &self,
        address: &WorkerAddress,
        options: &EndpointOptions,
    ) -> Result<Endpoint, SetupError> {
        let peer = self.0.engine.borrow_mut().connect(address, options.lazy)?;
        self.own(peer, options)
    }

    /// The endpoint for a share in `peer` that the engine has counted.
    pub(crate) fn own(
        &self,
        peer: PeerId,
        options: &EndpointOptions,
    ) -> Result<Endpoint, SetupError> {
        let endpoint = Endpoint {
            handle: self.endpoint(peer),
            origin: Some(Origin::current()),
        };
        (options.use_device_rdma).map_or(Ok(()), |value| endpoint.set_use_device_rdma(value))?;
        Ok(endpoint)
    }

    /// A handle to the connection with `peer`, such as the source of a message.
    #[inline]
    pub fn endpoint(&self, peer: PeerId) -> EndpointRef {
        let core = Rc::clone(&self.0);
        EndpointRef { core, peer }
    }
}

impl Endpoint {
    /// A handle for a callback to keep.
    pub fn handle(&self) -> EndpointRef {
        self.handle.clone()
    }

    /// Gives up this endpoint. If it is this worker's last to the peer, `notify` hears once the
    /// accepted operations are over and will arrive even if this process exits.
    ///
    /// The connection closes with it, unless the peer has an endpoint of its own from
    /// [`connect`](WorkerRef::connect): then it lasts until the peer closes that.
    ///
    /// A rendezvous finishes only when the peer receives it; to give up on that, call
    /// [`abort`](EndpointRef::abort). If the worker was dropped, `notify` hears `Closed` within this
    /// call.
    pub fn close(mut self, notify: Notify) {
        self.release(notify);
        if self.core.engine.borrow().closed {
            self.core.run_last();
        }
    }

    fn release(&mut self, notify: Notify) {
        if self
            .origin
            .take()
            .is_some_and(|origin| !origin.is_inherited())
        {
            self.core.engine.borrow_mut().close(self.peer, notify);
        }
    }
}

impl EndpointRef {
    /// How the worker knows this peer: the source of its messages.
    #[inline]
    pub fn peer(&self) -> PeerId {
        self.peer
    }

    /// A handle to its worker.
    pub fn worker(&self) -> WorkerRef {
        WorkerRef(Rc::clone(&self.core))
    }

    /// Where the connection is in its life.
    pub fn state(&self) -> EndpointState {
        self.core.engine.borrow().state_of(self.peer)
    }

    /// The paths that it uses, and why the others lost.
    pub fn paths(&self) -> Paths {
        self.core.engine.borrow().paths(self.peer)
    }

    /// Sends a copy of `bytes` now, or not at all. It is the fastest way to send: it has no
    /// completion, allocates nothing and takes no lock.
    ///
    /// # Errors
    ///
    /// `TooLong` above [`max_inject`](crate::Context::max_inject). `NoResource` while the endpoint
    /// is connecting, earlier operations are waiting, or the peer is behind; [`send`](Self::send)
    /// would queue the message instead.
    #[inline(always)]
    pub fn inject(&self, envelope: impl Into<Envelope>, bytes: &[u8]) -> Result<()> {
        (self.core.engine.borrow_mut()).inject(self.peer, &envelope.into(), bytes)
    }

    /// Whether an inject that was accepted now would be out of this process after the next progress
    /// call, whatever the peer does.
    #[doc(hidden)]
    pub fn has_headroom(&self) -> bool {
        self.core.engine.borrow().has_headroom(self.peer)
    }

    /// Sends a message of any size. A long one, or one at [`Level::Matched`](crate::Level::Matched),
    /// completes only after a receive has matched it.
    #[inline]
    pub fn send(
        &self,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let envelope = envelope.into();
        self.submit(
            buffer.into(),
            notify,
            |_, _| Ok(()),
            |engine, peer, buffer, notify| {
                engine.send(peer, envelope, buffer, notify);
            },
        )
    }

    /// Completes once the earlier puts, gets and atomics have taken effect, and the earlier messages
    /// will arrive even if this process exits. It does not wait for a rendezvous. It reports an
    /// emulated put or atomic that the target refused, unless its own completion did.
    pub fn flush(&self, notify: Notify) -> Result<()> {
        let start = |engine: &mut Engine, peer, _, notify| engine.flush(peer, notify);
        Ok(self.submit(Buffer::default(), notify, |_, _| Ok(()), start)?)
    }

    /// Makes operations after this call take effect at the peer after those before it. That covers
    /// notices, and the bytes of each message whose receive was posted. It never waits for a receive.
    pub fn fence(&self) -> Result<()> {
        self.core.engine.borrow_mut().fence(self.peer)
    }

    /// Ends the connection without waiting for the peer, which sees it as broken. Unfinished
    /// operations complete as `Canceled` as soon as their buffers can no longer be touched.
    pub fn abort(&self) {
        self.core.engine.borrow_mut().abort(self.peer);
    }

    /// Sets the option `USE_DEVICE_RDMA` for this connection.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the environment says otherwise, which then stands.
    pub fn set_use_device_rdma(&self, value: bool) -> Result<(), SetupError> {
        self.worker().set_device_rdma_of(Some(self.peer), value)
    }

    /// Whether large messages may be fetched with a network device's RDMA read.
    pub fn uses_device_rdma(&self) -> bool {
        self.core.engine.borrow().uses_device_rdma(self.peer)
    }

    /// Starts an operation if `check` and the engine accept it.
    #[inline(always)]
    pub(crate) fn submit(
        &self,
        buffer: Buffer,
        notify: Notify,
        check: impl FnOnce(&Engine, &Buffer) -> Result<()>,
        start: impl FnOnce(&mut Engine, usize, Buffer, Notify),
    ) -> Result<(), Rejected> {
        let mut engine = self.core.engine.borrow_mut();
        match check(&engine, &buffer).and_then(|()| engine.admit(self.peer, &buffer, &notify)) {
            Ok(peer) => start(&mut engine, peer, buffer, notify),
            Err(error) => return Err(Rejected { error, buffer }),
        }
        Ok(())
    }
}

impl Deref for Endpoint {
    type Target = EndpointRef;

    #[inline]
    fn deref(&self) -> &EndpointRef {
        &self.handle
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.release(Notify::none());
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Endpoint").field(&self.handle).finish()
    }
}

impl fmt::Debug for EndpointRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EndpointRef")
            .field("peer", &self.peer)
            .field("state", &self.state())
            .finish()
    }
}
