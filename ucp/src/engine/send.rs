//! Sending tagged and untagged messages.

use ucrux_ucs::racy::LINE;
use ucrux_uct::{Error, Result};

use super::{
    Engine,
    peer::Peer,
    pump::Turn,
    request::{Awaits, Request, Step},
};
use crate::{
    Buffer, Completion, Envelope, Level, Notify, Operation, PeerId,
    wire::{self, MESSAGE_COST},
};

impl Peer {
    /// Sends a whole message, for which there is credit, in one packet.
    #[inline(always)]
    fn send_whole(&mut self, envelope: &Envelope, bytes: &[u8]) -> Result<()> {
        let lane = &self.lanes[0];
        if envelope.shares_prefix(&self.sent_envelope) {
            lane.send(wire::COMPACT, self.header(envelope.tag as u32), &[], bytes)?;
        } else {
            let words = [envelope.tag, envelope.data, bytes.len() as u64, 0];
            lane.send(wire::MESSAGE, self.header(envelope.flags), &words, bytes)?;
            self.sent_envelope = *envelope;
        }
        self.outflow.credit -= bytes.len() + MESSAGE_COST;
        Ok(())
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn inject(&mut self, id: PeerId, envelope: &Envelope, bytes: &[u8]) -> Result<()> {
        self.check_inject(bytes)?;
        let index = self.clear(id)?;
        let peer = &mut self.peers[index];
        let cost = bytes.len() + MESSAGE_COST;
        if peer.outflow.credit < cost {
            peer.outflow.draw_on_reserve(cost)?;
        }
        peer.send_whole(envelope, bytes)
    }

    #[inline(always)]
    pub(super) fn check_inject(&self, bytes: &[u8]) -> Result<()> {
        (bytes.len() <= self.max_inject)
            .then_some(())
            .ok_or(Error::TooLong)
    }

    #[inline]
    pub(crate) fn send(
        &mut self,
        index: usize,
        envelope: Envelope,
        buffer: Buffer,
        notify: Notify,
    ) {
        let (peer, len) = (&mut self.peers[index], buffer.len());
        if let Some(bytes) = buffer.as_slice()
            && notify.level.unwrap_or(self.default_level) == Level::Local
            && peer.is_clear()
            && len < peer.rendezvous_from
            && len <= peer.lanes[0].room(4)
            && len + MESSAGE_COST <= peer.outflow.credit
            && peer.send_whole(&envelope, bytes).is_ok()
        {
            return self.complete(
                notify,
                Completion::new(Operation::Send, Ok(()), len, buffer),
            );
        }
        self.send_later(index, envelope, buffer, notify);
    }

    #[inline(never)]
    fn send_later(&mut self, index: usize, envelope: Envelope, buffer: Buffer, notify: Notify) {
        let mut request = Request::new(Operation::Send, Step::Announce, buffer, notify);
        request.envelope = envelope;
        self.start(index, request);
    }

    /// Sends a message's first packet: eagerly if it is short and there is credit.
    pub(super) fn announce(&mut self, slot: usize) -> Result<Turn> {
        let request = &self.requests[slot];
        let peer = &self.peers[request.peer];
        // The notice that follows a list of pages has no bytes.
        let is_notice = request.operation != Operation::Send;
        let len = if is_notice { 0 } else { request.len };
        let has_credit = len + MESSAGE_COST <= peer.outflow.credit;
        let is_long = !is_notice && len >= self.rendezvous_from(request.peer, &request.buffer);
        if is_long || (!has_credit && peer.outflow.tight) {
            let index = request.peer;
            if !self.may_announce(index) {
                return Ok(Turn::Waits);
            }
            self.offer(slot, len)?;
            self.requests[slot].is_announced = true;
            self.peers[index].outflow.announced += 1;
            return Ok(Turn::Advanced);
        }
        if !has_credit {
            return Ok(Turn::Waits);
        }

        let request = &mut self.requests[slot];
        let peer = &mut self.peers[request.peer];
        let (envelope, lane) = (request.envelope, &peer.lanes[0]);
        let is_synchronous = request.level == Level::Matched;
        let first = len.min(lane.room(4));
        let payload = (&request.buffer, 0..first);
        if first < len {
            lane.endpoint.expect_more();
        }
        if first == len && !is_synchronous && envelope.shares_prefix(&peer.sent_envelope) {
            lane.send_from(
                wire::COMPACT,
                peer.header(envelope.tag as u32),
                &[],
                payload,
            )?;
        } else {
            let reply_to = if is_synchronous { request.id.0 } else { 0 };
            let words = [envelope.tag, envelope.data, len as u64, reply_to];
            lane.send_from(wire::MESSAGE, peer.header(envelope.flags), &words, payload)?;
            peer.sent_envelope = envelope;
        }
        peer.outflow.credit -= len + MESSAGE_COST;
        if is_synchronous {
            request.awaits = Awaits::Ack;
        }
        (request.moved, request.step) = (first, Step::More);
        if first == len {
            self.reach_level(slot);
        }
        Ok(Turn::Advanced)
    }

    /// Sends the next fragment of an eager message, an active message or a rendezvous.
    pub(super) fn send_fragment(&mut self, slot: usize) -> Result<()> {
        if self.requests[slot].buffer.is_on_device() {
            return self.stream_from_device(slot);
        }
        let request = &mut self.requests[slot];
        let peer = &self.peers[request.peer];
        let (kind, words) = match request.step {
            Step::Stream => (wire::DATA, &[request.partner][..]),
            _ => (wire::MORE, &[][..]),
        };
        let lane = &peer.lanes[0];
        let end = request
            .len
            .min(request.moved + lane.room(words.len()) / LINE * LINE - LINE);
        lane.send_aligned(
            kind,
            peer.remote_id,
            words,
            (&request.buffer, request.moved..end),
        )?;
        request.moved = end;
        if end == request.len {
            request.len = request.buffer.len();
            // A receive that was quick has acknowledged a synchronous send already.
            if request.level == Level::Matched
                && request.operation == Operation::Send
                && kind == wire::MORE
            {
                request.step = Step::Done;
            } else {
                self.reach_level(slot);
            }
        }
        Ok(())
    }
}
