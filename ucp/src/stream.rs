//! Receiving from a connection's byte stream.

use std::num::NonZeroUsize;

use ucrux_uct::{Error, Result};

use crate::{
    Buffer, EndpointRef, Notify, Operation, Rejected, engine::Engine, protocol::stream::Unit,
    receive::admit,
};

/// The receives of a stream are filled in the order of their calls. Once the peer has closed its
/// endpoint and its bytes are all received, they complete as `PeerClosed`. A completion's `len`
/// counts the bytes that were received, also beside an error.
impl EndpointRef {
    /// Receives the next bytes of the connection's byte stream: one or more, as soon as there are any.
    pub fn stream_recv(&self, buffer: impl Into<Buffer>, notify: Notify) -> Result<(), Rejected> {
        self.receive_stream(buffer.into(), Unit::BYTE, notify)
    }

    /// Like [`stream_recv`](Self::stream_recv), and completes only when the buffer is full.
    pub fn stream_recv_exact(
        &self,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        self.receive_stream(buffer.into(), Unit::ALL, notify)
    }

    /// Like [`stream_recv`](Self::stream_recv), and completes only with a multiple of `unit` bytes, or
    /// a full buffer.
    #[doc(hidden)]
    #[inline]
    pub fn stream_recv_units(
        &self,
        buffer: Buffer,
        unit: NonZeroUsize,
        notify: Notify,
    ) -> Result<(), Rejected> {
        self.receive_stream(buffer, Unit(unit), notify)
    }

    /// Does [`stream_recv_units`](Self::stream_recv_units) within this call, and gives the length; or
    /// changes nothing.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_stream_recv(&self, into: &mut [u8], unit: NonZeroUsize) -> Option<usize> {
        let Engine { peers, shared, .. } = &mut *self.core.engine.borrow_mut();
        let peer = (peers.get_mut(self.peer)).filter(|it| !it.connection.is_closing())?;
        (peer.stream).try_receive(into, Unit(unit), &mut peer.connection, shared)
    }

    /// Whether the stream has bytes that no receive has taken.
    pub fn has_stream_bytes(&self) -> bool {
        let engine = self.core.engine.borrow();
        (engine.peers.get(self.peer)).is_some_and(|it| it.stream.has_bytes())
    }

    /// Whether the peer has said that no more bytes follow, by shutting the stream down or by closing its
    /// endpoint. A worker that is dropped does not.
    #[doc(hidden)]
    pub fn has_stream_ended(&self) -> bool {
        let engine = self.core.engine.borrow();
        (engine.peers.get(self.peer))
            .is_none_or(|it| it.stream.has_ended || it.connection.holds.was_released())
    }

    /// With `eager_streams`, a send shorter than this needs no receive. It is zero until the peer answers.
    #[doc(hidden)]
    pub fn eager_stream_limit(&self) -> usize {
        let engine = self.core.engine.borrow();
        (engine.peers.get(self.peer)).map_or(0, |it| it.connection.thresholds.eager_below)
    }

    fn receive_stream(&self, buffer: Buffer, unit: Unit, notify: Notify) -> Result<(), Rejected> {
        let mut engine = self.core.enter();
        let Engine { peers, shared, .. } = &mut *engine;
        let slot = shared.requests.acquire(Operation::Receive, buffer, notify);
        let peer = (peers.of_endpoint(self.peer)).filter(|it| !it.connection.is_closing());
        match admit(&slot, shared).and(peer.ok_or(Error::Closed)) {
            Ok(peer) => {
                // What an ended peer had sent can still be received.
                let _ = peer.connection.ensure_usable(shared);
                peer.receive_stream(slot, unit, shared);
                Ok(())
            }
            Err(error) => {
                drop(engine);
                Err(self.core.reject(slot, error))
            }
        }
    }
}
