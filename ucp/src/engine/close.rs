//! The ends of connections: closing, aborting, and the failure of a peer.

use ucrux_uct::{Error, Result};

use super::{
    Due, Engine, Phase,
    lane::Packet,
    peer::{Incoming, NO_WIRE_ID},
    pump::Turn,
    request::{Request, RequestId, Step},
};
use crate::{Buffer, Completion, Notify, Operation, PeerId, matching::Label, wire};

impl Engine {
    /// Gives up one endpoint's share in a peer. The last one on either side closes the connection,
    /// once everything that was accepted has completed.
    pub(crate) fn close(&mut self, id: PeerId, notify: Notify) {
        let index = self
            .peers
            .find(id)
            .ok()
            .filter(|&it| self.peers[it].owners > 0);
        let is_last = index.filter(|&index| {
            self.peers[index].owners -= 1;
            self.peers[index].owners == 0 && !self.closed
        });
        let Some(index) = is_last else {
            let result = if self.closed {
                Err(Error::Closed)
            } else {
                Ok(())
            };
            let closed = Completion::new(Operation::Close, result, 0, Buffer::default());
            return self.complete(notify, closed);
        };
        let peer = &self.peers[index];
        match peer.holds.by_peer() && peer.ensure_alive().is_ok() {
            true => self.start_release(index, notify),
            false => self.close_for_good(index, notify),
        }
    }

    pub(super) fn close_for_good(&mut self, index: usize, notify: Notify) {
        let peer = &mut self.peers[index];
        peer.closing = true;
        let mut request = Request::new(Operation::Close, Step::Goodbye, Buffer::default(), notify);
        request.barrier = true;
        if matches!(peer.phase, Phase::Wiring | Phase::Open) {
            return self.enqueue(index, request);
        }
        let is_draining = matches!(peer.phase, Phase::Draining(_));
        request.step = Step::Done;
        let slot = self.enter(index, request);
        if !is_draining {
            self.try_finish(slot);
        }
    }

    pub(crate) fn abort(&mut self, id: PeerId) {
        if let Ok(index) = self.peers.find(id) {
            self.cut_off(index, Error::Canceled);
        }
    }

    /// Ends a connection, and takes no further packet from it. After any other end, what the peer
    /// had sent is still welcome.
    #[cold]
    pub(super) fn cut_off(&mut self, index: usize, cause: Error) {
        self.peers[index].wire_id = NO_WIRE_ID;
        self.end(index, cause);
    }

    pub(super) fn say_goodbye(&mut self, slot: usize) -> Result<Turn> {
        let request = &mut self.requests[slot];
        let peer = &mut self.peers[request.peer];
        if peer.holds.by_peer() {
            // Word of its endpoint has come since.
            (peer.closing, request.barrier, request.step) = (false, false, Step::Release);
            self.await_operations(slot);
            return Ok(Turn::Advanced);
        }
        if peer.ordered.len() > 1 {
            // A flush of the worker, or an earlier close, has joined the queue since.
            peer.ordered.rotate_left(1);
            return Ok(Turn::Advanced);
        }
        if peer.requests.len() > 1 || !peer.replies.is_empty() {
            return Ok(Turn::Waits);
        }
        Packet::new(wire::GOODBYE, 0, []).send(&peer.lanes[0], peer.remote_id)?;
        request.step = Step::Flush;
        Ok(Turn::Advanced)
    }

    pub(super) fn has_said_goodbye(&self, index: usize) -> bool {
        let last = self.peers[index].ordered.back();
        let last = last.and_then(|&id| self.slot_of(index, id));
        last.map(|slot| &self.requests[slot])
            .is_some_and(|it| it.is_goodbye() && it.step != Step::Goodbye)
    }

    pub(super) fn on_goodbye(&mut self, index: usize, status: u32) -> Result<()> {
        // There is nobody left to tell.
        self.peers[index].remote_id = 0;
        match status {
            0 => self.end(index, Error::PeerClosed),
            // An abort comes on an endpoint of its own, and may have overtaken messages.
            _ => self.drain(index, Error::ConnectionReset),
        }
        Ok(())
    }

    /// Stops sending to a peer, and ends it once what it sent has been read.
    #[cold]
    pub(super) fn drain(&mut self, index: usize, cause: Error) {
        if self.peers[index].ensure_alive().is_ok() {
            self.forget_address(index);
            self.peers[index].phase = Phase::Draining(cause);
            self.chores.drain(self.peers[index].id);
        }
    }

    /// Ends a peer that was draining. A card reports a failure only after all that it has
    /// acknowledged, so whatever it delivers later was never flushed, and would reach a user who has
    /// already forgotten the peer.
    pub(super) fn finish_drain(&mut self, index: usize, cause: Error) {
        let lane = self.peers[index].lanes.first();
        match lane.is_some_and(|lane| self.resource(lane.local).is_rdma_device()) {
            true => self.cut_off(index, cause),
            false => self.end(index, cause),
        }
    }

    /// From now on, connecting to the peer's worker makes a new connection.
    fn forget_address(&mut self, index: usize) {
        let peer = &self.peers[index];
        if let Some(wireup) = &peer.wireup
            && self.by_worker.get(&wireup.address.worker) == Some(&peer.id)
        {
            self.by_worker.remove(&wireup.address.worker);
        }
    }

    /// Ends a connection now, and fails everything that depends on it.
    #[cold]
    pub(super) fn end(&mut self, index: usize, cause: Error) {
        if matches!(self.peers[index].phase, Phase::Ended(_) | Phase::Vacant) {
            return;
        }
        self.forget_address(index);
        let peer_knows = matches!(
            cause,
            Error::Closed | Error::PeerClosed | Error::ConnectionReset | Error::TimedOut
        );
        if !peer_knows && !self.closed {
            self.send_farewell(index, cause);
        }
        let peer = &mut self.peers[index];
        let id = peer.id;
        peer.phase = Phase::Ended(cause);
        peer.single_copy.close();
        (peer.ordered, peer.notices, peer.replies, peer.control) = Default::default();
        // `missing` stays, so that the remaining fragments are recognized and dropped.
        peer.incoming = Incoming::Nothing;
        for lane in std::mem::take(&mut peer.lanes) {
            if lane.endpoint.counters().get("in_flight") != Some(0) {
                let _ = lane.endpoint.cancel(None);
            }
        }
        if let Some(wireup) = &mut peer.wireup {
            wireup.disconnect();
        }
        while self.withdraw(Label::Source(id), cause) {}
        let place = |&slot: &usize| {
            let request = &self.requests[slot];
            (request.operation == Operation::Close, request.id.0)
        };
        let mut requests: Vec<_> = self.peers[index].requests.iter().map(place).collect();
        requests.sort_unstable();
        for (_, id) in requests {
            // The end of one may have brought about that of a close.
            if let Some(slot) = self.slot_of(index, RequestId(id)) {
                self.fail(slot, cause);
            }
        }
        if !matches!(cause, Error::Closed | Error::Canceled) && !self.peers[index].closing {
            self.due.push_back(Due::Ended(id, cause));
        }
        self.wake(index);
    }

    /// Tells a peer, whose own path may be fine, that the connection is over.
    fn send_farewell(&mut self, index: usize, cause: Error) {
        let peer = &self.peers[index];
        let mut ways = peer.wireup.iter().flat_map(|it| it.remaining());
        if peer.remote_id != 0
            && let Some(way) = ways.find(|it| self.resource(it.local).introduces())
            && let Ok(lane) = self.connect_lane(index, way)
        {
            let packet = Packet::new(wire::GOODBYE, wire::status(Err(cause)), []);
            self.chores.farewell(lane, peer.remote_id, packet);
        }
    }

    /// Lets an ended peer's close complete, and frees its slot once nothing refers to it.
    pub(super) fn tidy_ended(&mut self, index: usize) {
        let peer = &self.peers[index];
        match peer.requests[..] {
            [last] if peer.closing => self.try_finish(last),
            [] if peer.owners == 0 => self.peers.remove(index),
            _ => {}
        }
    }

    /// Cancels everything. Returns the interfaces, to be dropped outside the engine's borrow.
    pub(crate) fn shut_down(&mut self) -> Vec<ucrux_uct::Iface> {
        self.closed = true;
        self.receives.limit = 0;
        self.withdraw_all();
        for index in self
            .peers
            .iter()
            .map(|peer| peer.id.index())
            .collect::<Vec<_>>()
        {
            self.end(index, Error::Canceled);
        }
        self.chores = Default::default();
        std::mem::take(&mut self.ifaces)
    }

    /// Completes what waited for the interfaces to go.
    pub(crate) fn finish_shutdown(&mut self) {
        let mut slots: Vec<_> = self
            .requests
            .iter()
            .map(|(slot, it)| (it.operation == Operation::Close, slot))
            .collect();
        slots.sort_unstable();
        for (_, slot) in slots {
            if self.requests.contains(slot) {
                self.fail(slot, Error::Canceled);
            }
        }
    }
}
