//! Endpoints: connecting, ordering and closing.

use std::{fmt, net::SocketAddr, ops::Deref, rc::Rc};

use ucrux_ucs::sys;
use ucrux_uct::{EndpointState, Error, Result, SetupError};

use crate::{
    Buffer, Notify, Operation, Path, Paths, PeerId, Rejected, WorkerAddress, WorkerRef,
    connection::{Connection, paths},
    dispatch::Core,
    engine::{Engine, Origin, Peer, Shared},
    protocol::{
        Protocol,
        flush::{Covers, Flush},
    },
    request::Slot,
};

/// How an endpoint is connected.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct EndpointOptions {
    /// Sends nothing, and so costs next to nothing, until the endpoint is used or a receive names
    /// its peer.
    pub lazy: bool,
    /// Gives it a connection of its own, with its own [`PeerId`], order and stream, which can be
    /// aborted while other endpoints to the same worker carry on. If the peer makes separate
    /// endpoints back, its first shares with this worker's first, and so on.
    pub separate: bool,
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
            .field("separate", &self.separate)
            .field("use_device_rdma", &self.use_device_rdma)
            .finish_non_exhaustive()
    }
}

/// The owner of a connection to one peer. It dereferences to an [`EndpointRef`], which has the
/// operations. Dropping it [closes](Self::close) it.
///
/// A connection runs both ways. All endpoints between two workers share one, unless they are
/// [separate](EndpointOptions::separate).
pub struct Endpoint {
    handle: EndpointRef,
    /// `None` once closed.
    origin: Option<sys::Origin>,
    pub(crate) socket_addresses: Option<(SocketAddr, SocketAddr)>,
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
        let peer = self.0.enter().connect(address, options)?;
        self.own(peer, options)
    }

    /// The endpoint for a connection that the engine has marked as owned.
    pub(crate) fn own(
        &self,
        peer: PeerId,
        options: &EndpointOptions,
    ) -> Result<Endpoint, SetupError> {
        let endpoint = Endpoint {
            handle: self.endpoint(peer),
            origin: Some(sys::Origin::current()),
            socket_addresses: None,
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

    /// This side's and the peer's, if they met at a listener.
    pub fn socket_addresses(&self) -> Option<(SocketAddr, SocketAddr)> {
        self.socket_addresses
    }

    /// Gives up this endpoint. If this side has others on the connection, `notify` hears at once.
    ///
    /// For the last, `notify` hears once the accepted operations are over and will arrive even if
    /// this process exits. Receives that wait for the stream complete as `Canceled`. The connection
    /// then closes, unless the peer has an endpoint from [`connect`](WorkerRef::connect): then it
    /// lasts until the peer closes that.
    ///
    /// A rendezvous finishes only when the peer receives it; to give up on that, call
    /// [`abort`](EndpointRef::abort). If the worker was dropped, `notify` hears `Closed` within this
    /// call.
    pub fn close(mut self, notify: Notify) {
        self.release(notify);
        if self.core.engine.borrow().shared.is_closed {
            self.core.call_back_last();
        }
    }

    /// Like [`close`](Self::close), but `notify` does not wait for sends that no receive has matched. They
    /// go on for as long as the worker does. The connection must be [separate](EndpointOptions::separate).
    #[doc(hidden)]
    pub fn close_without_unmatched(self, notify: Notify) {
        let engine = self.core.engine.borrow();
        let has_unmatched = engine.peers.get(self.peer).is_some_and(Peer::awaits_match);
        drop(engine);
        if !(has_unmatched && self.start_flush(Covers::Matched, notify.clone()).is_ok()) {
            self.close(notify);
        }
    }

    /// Gives up this endpoint without waiting for the peer. It [aborts](EndpointRef::abort) the connection,
    /// unless nothing is under way and the peer has an endpoint on it, which then goes on working.
    #[doc(hidden)]
    pub fn close_forcibly(self, notify: Notify) {
        let engine = self.core.engine.borrow();
        let spares_peer = engine
            .peers
            .get(self.peer)
            .is_some_and(Peer::is_only_of_use_to_peer);
        drop(engine);
        if !spares_peer {
            self.abort();
            return self.close(notify);
        }
        let slot = (self.core).acquire(Operation::Close, Buffer::default(), notify);
        let core = Rc::clone(&self.core);
        drop(self);
        core.enter().shared.requests.complete(slot);
    }

    fn release(&mut self, notify: Notify) {
        if self.origin.take().is_none_or(sys::Origin::is_inherited) {
            return;
        }
        let Engine { peers, shared, .. } = &mut *self.core.enter();
        let slot = (shared.requests).acquire(Operation::Close, Buffer::default(), notify);
        let refused = match shared.is_closed {
            true => Some(slot),
            false => peers.close(self.peer, slot, shared),
        };
        if let Some(mut slot) = refused {
            slot.completion.result = Err(Error::Closed);
            shared.requests.complete(slot);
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
        (self.inspect(|connection, _| connection.endpoint_state())).unwrap_or(EndpointState::Closed)
    }

    /// If it has failed: who the peer is, which paths were tried, and why each failed.
    pub fn failure(&self) -> Option<SetupError> {
        self.inspect(|connection, shared| match connection.endpoint_state() {
            EndpointState::Failed(cause) => Some(connection.explain_failure(cause, shared)),
            _ => None,
        })?
    }

    /// Logs its [failure](Self::failure), for an error handler that has nobody to tell.
    #[doc(hidden)]
    pub fn warn_of_failure(&self) {
        self.inspect(|connection, shared| {
            if let Some(failure) = &connection.failure {
                shared.warn(format_args!(
                    "an endpoint without an error handler has failed: {failure}"
                ));
            }
        });
    }

    /// The paths that it uses, and why the others lost.
    pub fn paths(&self) -> Paths {
        (self.inspect(|connection, shared| paths::paths(connection, shared))).unwrap_or_default()
    }

    /// The path that its wire-up tries first, or has taken.
    #[doc(hidden)]
    pub fn best_path(&self) -> Option<Path> {
        self.inspect(|connection, shared| paths::best_path(connection, shared))?
    }

    /// How long `len` bytes would take on the best path, by its transport's own figures.
    #[doc(hidden)]
    pub fn estimate_seconds(&self, len: usize) -> Option<f64> {
        self.inspect(|connection, shared| paths::estimate_seconds(len, connection, shared))?
    }

    /// The credit that sends may spend, and the credit that this side owes the peer. At rest, one
    /// side's first and the other's second make a window.
    #[doc(hidden)]
    pub fn credit(&self) -> Option<(usize, usize)> {
        self.inspect(|it, _| (it.sending.available(), it.receiving.owed()))
    }

    /// Completes once the earlier puts, gets and atomics have taken effect, and the earlier messages
    /// will arrive even if this process exits. So it waits for the peer to receive a long message. It
    /// reports an emulated put or atomic that the target refused, unless its own completion did.
    pub fn flush(&self, notify: Notify) -> Result<()> {
        self.start_flush(Covers::Everything, notify)
    }

    /// Like [`flush`](Self::flush), for the puts, gets and atomics alone. It waits for no receive.
    pub fn flush_memory(&self, notify: Notify) -> Result<()> {
        self.start_flush(Covers::Memory, notify)
    }

    /// Does a [`flush_memory`](Self::flush_memory) within this call, or returns false. It overtakes no
    /// callback.
    #[doc(hidden)]
    pub fn try_flush_memory(&self) -> bool {
        let Engine { peers, shared, .. } = &*self.core.engine.borrow();
        !shared.requests.has_due() && peers.get(self.peer).is_some_and(Peer::try_flush)
    }

    fn start_flush(&self, covers: Covers, notify: Notify) -> Result<()> {
        let slot = (self.core).acquire(Operation::Flush, Buffer::default(), notify);
        Ok(self.start(slot, |connection, _| {
            Ok(Protocol::Flush(Flush::new(covers, connection)))
        })?)
    }

    /// Makes operations after this call take effect at the peer after those before it. That covers
    /// notices, and the bytes of each message whose receive was posted. It never waits for a receive.
    pub fn fence(&self) -> Result<()> {
        let Engine { peers, shared, .. } = &mut *self.core.enter();
        peers.usable(self.peer, shared)?.fence(shared)
    }

    /// Holds operations after this call until those before it have completed. Unlike a
    /// [`fence`](Self::fence), it therefore waits for the receive of a long message.
    #[doc(hidden)]
    pub fn barrier(&self) -> Result<()> {
        let Engine { peers, shared, .. } = &mut *self.core.enter();
        peers.usable(self.peer, shared)?.barrier(shared);
        Ok(())
    }

    /// Ends the connection without waiting for the peer, which sees it as broken. Unfinished
    /// operations complete as `Canceled` as soon as their buffers can no longer be touched. Other
    /// connections to the same worker carry on; see [`EndpointOptions::separate`].
    pub fn abort(&self) {
        self.core.enter().abort(self.peer);
    }

    /// Sets whether this worker applies the peer's emulated accesses. It starts out doing so unless it
    /// [guards its memory](crate::WorkerOptions::guards_memory).
    pub fn set_trusted(&self, value: bool) {
        self.inspect(|it, _| it.trust = value.then_some(()).ok_or(Error::AccessDenied));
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
        (self.inspect(|it, _| it.use_device_rdma))
            .unwrap_or_else(|| self.worker().uses_device_rdma())
    }

    /// Lends `action` the connection, unless the worker has forgotten it.
    pub(crate) fn inspect<R>(
        &self,
        action: impl FnOnce(&mut Connection, &Shared) -> R,
    ) -> Option<R> {
        let Engine { peers, shared, .. } = &mut *self.core.engine.borrow_mut();
        (peers.of_endpoint(self.peer)).map(|peer| action(&mut peer.connection, shared))
    }

    /// Has `send` do an operation of `len` bytes now, if nothing waits before it.
    #[inline(always)]
    pub(crate) fn inject_with(
        &self,
        len: usize,
        send: impl FnOnce(&mut Connection, &mut Shared) -> Result<()>,
    ) -> Result<()> {
        let Engine { peers, shared, .. } = &mut *self.core.enter();
        if len > shared.max_inject {
            return Err(Error::TooLong);
        }
        send(&mut peers.clear(self.peer, shared)?.connection, shared)
    }

    /// Starts an operation behind the earlier ones, if the worker and `protocol` accept it.
    pub(crate) fn start(
        &self,
        slot: Slot,
        protocol: impl FnOnce(&Connection, &mut Shared) -> Result<Protocol>,
    ) -> Result<(), Rejected> {
        let mut engine = self.core.enter();
        let Engine { peers, shared, .. } = &mut *engine;
        let admitted = peers.usable(self.peer, shared).and_then(|peer| {
            let protocol = protocol(&peer.connection, shared)?;
            shared.check_memory(slot.completion.operation, &slot.completion.buffer)?;
            shared.requests.sends.make_room()?;
            slot.make_room().map(|()| (peer, protocol))
        });
        match admitted {
            Ok((peer, protocol)) => peer.start(Origin::User, slot, protocol, shared),
            Err(error) => {
                drop(engine);
                return Err(self.core.reject(slot, error));
            }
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
