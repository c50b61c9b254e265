//! Completion levels, flushes and fences: learning how far earlier operations have come.

use std::mem;

use ucrux_uct::{Error, Result};

use super::{
    Engine,
    lane::Packet,
    peer::Job,
    pump::Turn,
    request::{Awaits, Request, RequestId, Step},
};
use crate::{
    Buffer, Level, Notify, Operation, PeerId,
    wire::{self, Reader, ping},
};

/// One peer's part.
#[derive(Default)]
pub(super) struct Order {
    /// How many of the emulated packets are known to be applied, and how many a flush has covered.
    applied: u64,
    flushed: u64,
    /// During the step of a put that will ask how it went, what marks its packets; otherwise zero.
    pub(super) put_mark: u32,
    /// Transfers that have started, and will have a notice.
    owed_notices: u32,
    /// The peer's messages that are matched, and not all here.
    pub(super) receiving: u32,
    /// The peer's fence, which waits for those.
    fence: Option<u64>,
}

impl Order {
    /// Takes the answer to a question that was asked after `count` emulated packets.
    pub(super) fn note_settled(&mut self, count: u64, by_flush: bool) {
        self.applied = self.applied.max(count);
        if by_flush {
            self.flushed = self.flushed.max(count);
        }
    }
}

impl Engine {
    /// Goes on from a request's last byte to the level at which it should complete.
    pub(super) fn reach_level(&mut self, slot: usize) {
        let request = &mut self.requests[slot];
        request.step = match request.level {
            _ if request.awaits != Awaits::Nothing => Step::Done,
            _ if request.notice.is_some() => Step::Settle,
            Level::Local => Step::Done,
            Level::Transmitted => Step::Flush,
            _ if request.transfer.is_some() => Step::Settle,
            _ => Step::Ping,
        };
    }

    /// Moves the next piece of a put or get, with what flushes and fences need to know of it.
    pub(super) fn transfer_in_order(&mut self, slot: usize) -> Result<Turn> {
        let request = &mut self.requests[slot];
        let (index, has_notice) = (request.peer, request.notice.is_some());
        let peer = &mut self.peers[index];
        if request.operation == Operation::Get && peer.outflow.gets == wire::MAX_GETS {
            return Ok(Turn::Waits);
        }
        if has_notice && !mem::replace(&mut request.owes_notice, true) {
            peer.order.owed_notices += 1;
        }
        if request.operation == Operation::Put && (has_notice || request.level >= Level::Delivered)
        {
            peer.order.put_mark = request.id.serial();
        }
        let moved = self.transfer(slot);
        self.peers[index].order.put_mark = 0;
        moved.map(|()| Turn::Advanced)
    }

    /// Queues the notice of a transfer that is over, unless it failed. Returns whether it did.
    pub(super) fn queue_notice(&mut self, slot: usize) -> bool {
        let request = &mut self.requests[slot];
        let (index, notice) = (request.peer, request.notice.take());
        let peer = &mut self.peers[index];
        peer.order.owed_notices -= u32::from(mem::take(&mut request.owes_notice));
        let notice = notice.filter(|_| request.result.is_ok());
        if let Some(notice) = notice {
            (request.envelope, request.step, request.transfer) = (notice, Step::Announce, None);
            peer.notices.push_back(request.id);
        }
        self.wake(index);
        notice.is_some()
    }

    pub(super) fn ping(&mut self, slot: usize) -> Result<()> {
        let request = &mut self.requests[slot];
        let peer = &self.peers[request.peer];
        let packet = Packet::new(wire::PING, ping::DELIVERY, [request.id.0]);
        packet.send(&peer.lanes[0], peer.remote_id)?;
        (request.step, request.awaits) = (Step::Done, Awaits::Ack);
        Ok(())
    }

    /// For a fence, a flush or a put: asks the peer about whatever only it can know.
    pub(super) fn settle(&mut self, slot: usize) -> Result<Turn> {
        let request = &mut self.requests[slot];
        let peer = &self.peers[request.peer];
        let is_unapplied = peer.emulated != peer.order.applied;
        let (question, is_open) = match request.operation {
            _ if request.barrier && (peer.order.owed_notices > 0 || !peer.notices.is_empty()) => {
                return Ok(Turn::Waits);
            }
            _ if request.barrier => (ping::FENCE, is_unapplied || peer.outflow.announced > 0),
            Operation::Flush => (ping::FLUSH, peer.emulated != peer.order.flushed),
            _ => (ping::PUT, is_unapplied),
        };
        if is_open {
            let packet = Packet::new(wire::PING, question, [request.id.0]);
            packet.send(&peer.lanes[0], peer.remote_id)?;
            request.awaits = Awaits::Settled(peer.emulated);
        }
        request.step = Step::Flush;
        Ok(Turn::Advanced)
    }

    pub(super) fn on_ping(
        &mut self,
        index: usize,
        question: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let request = body.word()?;
        self.admit_question(index)?;
        self.land_puts();
        let peer = &mut self.peers[index];
        let refusal = match question {
            ping::FENCE if peer.order.receiving > 0 => {
                // A fence holds up the next one.
                let earlier = peer.order.fence.replace(request);
                return earlier.map_or(Ok(()), |_| Err(Error::Protocol));
            }
            ping::DELIVERY | ping::FENCE => None,
            ping::FLUSH => peer.take_any_refusal(),
            ping::PUT => peer.take_refusal_of(RequestId(request).serial()),
            _ => return Err(Error::Protocol),
        };
        let ack = Packet::ack(request, refusal.map_or(Ok(()), Err), 0);
        self.reply(index, Job::Packet(ack));
        Ok(())
    }

    /// Notes the end of a receive that had to wait for its bytes.
    pub(super) fn end_receiving(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        peer.order.receiving -= 1;
        if peer.order.receiving == 0
            && let Some(fence) = peer.order.fence.take()
        {
            let ack = Packet::ack(fence, Ok(()), 0);
            peer.replies.push_back(Job::Packet(ack));
            self.wake(index);
        }
    }

    pub(super) fn flush_lanes(&mut self, slot: usize) -> Result<()> {
        let done = self.native(slot);
        let request = &mut self.requests[slot];
        for (index, lane) in self.peers[request.peer].lanes.iter().enumerate() {
            self.blocked_lane = index;
            // Whether it is over shows in `done`.
            let _ = lane.endpoint.flush(Some(&done))?;
        }
        request.step = Step::Done;
        Ok(())
    }

    pub(crate) fn flush(&mut self, peer: usize, notify: Notify) {
        let mut request = Request::new(Operation::Flush, Step::Settle, Buffer::default(), notify);
        if !self.has_said_goodbye(peer) {
            return self.start(peer, request);
        }
        // No packet may follow the goodbye, and the close waits for this, so it goes first.
        request.step = Step::Flush;
        let slot = self.enter(peer, request);
        self.peers[peer].ordered.push_front(self.requests[slot].id);
        self.kick(peer);
    }

    pub(crate) fn fence(&mut self, id: PeerId) -> Result<()> {
        let index = self.usable(id)?;
        let peer = &self.peers[index];
        let is_all_in_lane = peer.emulated == peer.order.applied
            && (peer.outflow.announced, peer.order.owed_notices) == (0, 0)
            && peer.notices.is_empty();
        if peer.is_clear() && peer.lanes.len() == 1 && is_all_in_lane {
            return peer.lanes[0].endpoint.fence();
        }
        // Fences take no place in the send queue, so a run of them must not pile up.
        let last = (peer.ordered.back()).and_then(|&id| self.slot_of(index, id));
        if last.is_none_or(|slot| !self.requests[slot].barrier) {
            let (buffer, notify) = Default::default();
            let mut request = Request::new(Operation::Flush, Step::Settle, buffer, notify);
            request.barrier = true;
            self.enqueue(index, request);
        }
        Ok(())
    }
}
