//! Receiving tagged and untagged messages.

use std::{mem::ManuallyDrop, rc::Rc};

use ucrux_uct::{Error, Result};

use super::{
    Engine, Phase,
    lane::Packet,
    peer::Incoming,
    request::{Awaits, Request, Step},
};
use crate::{
    Buffer, Completion, Envelope, MessageInfo, Notify, Operation, PeerId, Selector,
    matching::Posted,
    wire::{MESSAGE_COST, Reader, flags},
};

/// Unexpected payloads up to this size need no allocation.
pub(super) const INLINE: usize = 32;

pub(crate) struct Receive {
    pub(crate) buffer: Buffer,
    pub(crate) notify: Notify,
    /// For a multi-receive, the least room with which it stays posted. Each of its unfinished parts
    /// holds a reference.
    pub(crate) multi: Option<Rc<usize>>,
}

/// What is kept of a message until it is received.
pub(crate) struct Arrival {
    pub(super) manner: Manner,
    pub(super) payload: Payload,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Manner {
    /// The sender's request, if it waits to hear of the match; otherwise zero.
    reply_to: u64,
    is_rendezvous: bool,
}

pub(super) enum Payload {
    Inline([u8; INLINE]),
    Stash(usize),
}

impl Manner {
    pub(super) const PLAIN: Self = Self {
        reply_to: 0,
        is_rendezvous: false,
    };

    #[inline]
    fn cost(self, message: &MessageInfo) -> usize {
        MESSAGE_COST + if self.is_rendezvous { 0 } else { message.len }
    }
}

impl Receive {
    /// The part of a multi-receive for a message of `len` bytes, if the rest should stay posted.
    #[inline]
    fn carve(&mut self, len: usize) -> Option<Self> {
        let least = **self.multi.as_ref()?;
        (self.buffer.len().saturating_sub(len) >= least).then(|| Self {
            buffer: self.buffer.split_front(len),
            notify: self.notify.clone(),
            multi: self.multi.clone(),
        })
    }
}

impl Engine {
    /// Posts a receive, and returns its serial number. One that is refused is given back.
    ///
    /// It goes straight into the queue, and is taken back if it needs more than that. Passing it to
    /// a call, even one that is rarely made, would have every receive built on the stack first.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        selector: Selector,
        receive: ManuallyDrop<Receive>,
    ) -> Result<u64, (Error, Receive)> {
        let (space, serial) = (usize::from(selector.tagged), self.receive_serial + 1);
        let only_waits = self.receives.used < self.receives.limit
            && receive.buffer.is_plain()
            && receive.notify.ensure_room().is_ok()
            && selector.source.is_none_or(|source| self.is_open(source))
            && self.unexpected[space].is_empty();
        self.receive_serial = serial;
        self.posted[space].push(Posted {
            selector,
            serial,
            receive: ManuallyDrop::into_inner(receive),
        });
        match only_waits {
            true => self.receives.used += 1,
            false => self.review_newest(space)?,
        }
        Ok(serial)
    }

    #[inline(always)]
    fn is_open(&self, peer: PeerId) -> bool {
        (self.peers.find(peer)).is_ok_and(|index| self.peers[index].phase == Phase::Open)
    }

    /// Refuses the receive that was just queued, gives it the messages that wait, or leaves it.
    #[inline(never)]
    fn review_newest(&mut self, space: usize) -> Result<(), (Error, Receive)> {
        let mut posted = self.posted[space].take_back();
        let (selector, receive) = (&posted.selector, &posted.receive);
        if let Err(error) = self.admit_receive(selector, &receive.buffer, &receive.notify) {
            return Err((error, posted.receive));
        }
        self.receives.used += 1;
        while let Some(place) = self.unexpected[space].find(&posted.selector) {
            let (message, arrival) = self.unexpected[space].take(place);
            match posted.receive.carve(message.len) {
                Some(part) => self.accept_part(part, message, arrival),
                None => {
                    self.accept_arrival(posted.receive, message, arrival);
                    return Ok(());
                }
            }
        }
        // A multi-receive may have been admitted for the last messages of a peer that has ended.
        if posted.receive.multi.is_some()
            && let Err(cause) = self.ensure_source(&posted.selector)
        {
            self.complete_receive(posted.receive, None, Err(cause));
            return Ok(());
        }
        self.posted[space].push(posted);
        Ok(())
    }

    /// Checks that a receive can be accepted.
    #[inline]
    fn admit_receive(
        &mut self,
        selector: &Selector,
        buffer: &Buffer,
        notify: &Notify,
    ) -> Result<()> {
        if self.receives.used >= self.receives.limit {
            return Err(if self.closed {
                Error::Closed
            } else {
                Error::NoResource
            });
        }
        self.check_memory(buffer)?;
        notify.ensure_room()?;
        self.ensure_source(selector).or_else(|cause| {
            let left = self.unexpected[usize::from(selector.tagged)].find(selector);
            left.map(drop).ok_or(cause)
        })
    }

    /// Fails if `selector` names a peer from which nothing more will come.
    #[inline]
    pub(crate) fn ensure_source(&mut self, selector: &Selector) -> Result<()> {
        let Some(source) = selector.source else {
            return Ok(());
        };
        match self.peers[self.peers.find(source)?].phase {
            Phase::Open | Phase::Draining(_) => Ok(()),
            _ => self.watch_source(source),
        }
    }

    pub(crate) fn admit_claimed(&self, buffer: &Buffer) -> Result<()> {
        match self.closed {
            true => Err(Error::Closed),
            false => self.check_memory(buffer),
        }
    }

    /// Connects to a peer that a receive names, since only then is its death noticed.
    #[cold]
    fn watch_source(&mut self, source: PeerId) -> Result<()> {
        self.usable(source).map(drop)
    }

    #[inline(never)]
    fn accept_part(&mut self, part: Receive, message: MessageInfo, arrival: Arrival) {
        self.accept_arrival(part, message, arrival);
    }

    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<MessageInfo> {
        let unexpected = &mut self.unexpected[usize::from(selector.tagged)];
        let found = unexpected
            .find(selector)
            .map(|place| unexpected.get(place).0);
        self.chores.probed |= found.is_none();
        found
    }

    pub(crate) fn claim(&mut self, selector: &Selector) -> Option<(MessageInfo, Arrival)> {
        let unexpected = &mut self.unexpected[usize::from(selector.tagged)];
        let found = unexpected
            .find(selector)
            .map(|place| unexpected.take(place));
        self.chores.probed |= found.is_none();
        found
    }

    pub(crate) fn receive_claimed(
        &mut self,
        receive: Receive,
        message: MessageInfo,
        arrival: Arrival,
    ) {
        self.receives.used += 1;
        self.accept_part(receive, message, arrival);
    }

    /// Fails up to `limit` posted receives of each kind that are `wanted`, and returns how many.
    pub(crate) fn withdraw(
        &mut self,
        limit: usize,
        cause: Error,
        wanted: impl Fn(&Posted<Receive>) -> bool,
    ) -> usize {
        let mut count = 0;
        for space in 0..self.posted.len() {
            if count == limit {
                break;
            }
            for receive in self.posted[space].remove(limit - count, &wanted) {
                self.complete_receive(receive, None, Err(cause));
                count += 1;
            }
        }
        count
    }

    #[inline(never)]
    pub(super) fn on_any_compact(&mut self, packet: &[u8]) {
        self.with_sender(packet, |engine, index, tag, Reader(payload)| {
            let peer = &engine.peers[index];
            let mut envelope = peer.received_envelope;
            envelope.tag = envelope.tag >> 32 << 32 | u64::from(tag);
            let message = MessageInfo {
                envelope,
                len: payload.len(),
                source: peer.id,
            };
            engine.arrive(index, message, Manner::PLAIN, payload)
        });
    }

    pub(super) fn on_message(
        &mut self,
        index: usize,
        argument: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let [tag, data, len, reply_to] = body.words()?;
        let is_rendezvous = argument & flags::RENDEZVOUS != 0;
        let (peer, len, flags) = (
            &mut self.peers[index],
            len as usize,
            argument & flags::ENVELOPE,
        );
        let window = self.context.0.settings.eager_window.0;
        if peer.missing > 0 || !(is_rendezvous || (body.0.len()..=window).contains(&len)) {
            return Err(Error::Protocol);
        }
        peer.received_envelope = Envelope { tag, data, flags };
        let message = MessageInfo {
            envelope: peer.received_envelope,
            len,
            source: peer.id,
        };
        if !is_rendezvous {
            peer.missing = len - body.0.len();
        }
        let manner = Manner {
            reply_to,
            is_rendezvous,
        };
        self.arrive(index, message, manner, body.0)
    }

    #[inline(always)]
    fn arrive(
        &mut self,
        index: usize,
        message: MessageInfo,
        manner: Manner,
        payload: &[u8],
    ) -> Result<()> {
        let space = usize::from(message.envelope.is_tagged());
        let posted = &mut self.posted[space];
        match posted.find(&message) {
            Some(place) => {
                let part = posted.get_mut(place).carve(message.len);
                let receive = part.unwrap_or_else(|| posted.take(place));
                self.accept(receive, message, manner, payload);
            }
            None => {
                let payload = self.keep(index, &message, manner, payload);
                self.unexpected_bytes += manner.cost(&message);
                self.unexpected[space].push(message, Arrival { manner, payload });
            }
        }
        match manner.is_rendezvous {
            true => Ok(()),
            false => self.consume_credit(index, manner.cost(&message)),
        }
    }

    #[inline(always)]
    fn keep(
        &mut self,
        index: usize,
        message: &MessageInfo,
        manner: Manner,
        payload: &[u8],
    ) -> Payload {
        if !manner.is_rendezvous && message.len <= INLINE && message.len == payload.len() {
            let mut inline = [0; INLINE];
            crate::buffer::copy_start(payload, &mut inline);
            return Payload::Inline(inline);
        }
        self.stash(index, message, manner, payload)
    }

    #[inline(never)]
    fn stash(
        &mut self,
        index: usize,
        message: &MessageInfo,
        manner: Manner,
        payload: &[u8],
    ) -> Payload {
        let len = if manner.is_rendezvous {
            payload.len()
        } else {
            message.len
        };
        let mut bytes = Vec::with_capacity(len);
        bytes.extend(payload);
        let stash = self.stashes.insert(bytes);
        // Nothing would redirect an ended peer's fragments once the stash is received.
        if payload.len() < len && !matches!(self.peers[index].phase, Phase::Ended(_)) {
            self.peers[index].incoming = Incoming::Stash(stash);
        }
        Payload::Stash(stash)
    }

    #[inline(always)]
    fn accept_arrival(&mut self, receive: Receive, message: MessageInfo, arrival: Arrival) {
        let Arrival { manner, payload } = arrival;
        self.unexpected_bytes -= manner.cost(&message);
        match payload {
            Payload::Inline(bytes) => self.accept(receive, message, manner, &bytes[..message.len]),
            Payload::Stash(stash) => {
                let bytes = self.stashes.remove(stash);
                self.accept_slowly(receive, message, manner, &bytes);
            }
        }
    }

    /// Gives a receive its message, of which `payload` has come so far.
    #[inline(always)]
    fn accept(
        &mut self,
        mut receive: Receive,
        message: MessageInfo,
        manner: Manner,
        payload: &[u8],
    ) {
        if manner.reply_to != 0 || manner.is_rendezvous || payload.len() < message.len {
            return self.accept_slowly(receive, message, manner, payload);
        }
        let result = receive.buffer.write(0, payload);
        self.complete_receive(receive, Some(message), result);
    }

    #[inline(never)]
    fn accept_slowly(
        &mut self,
        mut receive: Receive,
        message: MessageInfo,
        manner: Manner,
        payload: &[u8],
    ) {
        let source = self.peers.find(message.source);
        let source = source.and_then(|index| match self.peers[index].phase {
            Phase::Draining(_) if !manner.is_rendezvous => Ok(index),
            _ => self.peers[index].ensure_alive().map(|()| index),
        });
        let mut result = Ok(());
        if !manner.is_rendezvous {
            if let (Ok(index), 1..) = (source, manner.reply_to) {
                self.tell(index, Packet::ack(manner.reply_to, Ok(()), 0));
            }
            result = receive.buffer.write(0, payload);
            if payload.len() == message.len {
                return self.complete_receive(receive, Some(message), result);
            }
        }
        let index = match source {
            Ok(index) => index,
            // Its slot may be gone, and with it the reason.
            Err(Error::Closed) => {
                return self.complete_receive(receive, Some(message), Err(Error::ConnectionReset));
            }
            Err(cause) => return self.complete_receive(receive, Some(message), Err(cause)),
        };
        let mut request = Request::new(
            Operation::Receive,
            Step::Done,
            receive.buffer,
            receive.notify,
        );
        request.len = request.len.min(message.len);
        (request.message, request.multi) = (Some(message), receive.multi);
        (request.awaits, request.result) = (Awaits::Data, result);
        request.partner = manner.reply_to;
        let slot = self.enter(index, request);
        if manner.is_rendezvous {
            return self.fetch(slot, payload);
        }
        self.requests[slot].moved = payload.len();
        self.peers[index].incoming = Incoming::Request(self.requests[slot].id);
    }

    /// Takes the next fragment of an eager message.
    pub(super) fn continue_message(&mut self, index: usize, fragment: &[u8]) {
        let peer = &mut self.peers[index];
        let is_last = peer.missing == 0;
        match peer.incoming {
            Incoming::Stash(stash) => self.stashes[stash].extend(fragment),
            Incoming::Request(id) => {
                if let Some(slot) = self.slot_of(index, id) {
                    let request = &mut self.requests[slot];
                    let written = request.buffer.write(request.moved, fragment);
                    request.result = request.result.and(written);
                    request.moved += fragment.len();
                    if is_last {
                        request.awaits = Awaits::Nothing;
                        self.try_finish(slot);
                    }
                }
            }
            Incoming::Nothing | Incoming::Active { .. } => {}
        }
        if is_last {
            self.peers[index].incoming = Incoming::Nothing;
        }
    }

    #[inline(always)]
    pub(super) fn complete_receive(
        &mut self,
        receive: Receive,
        message: Option<MessageInfo>,
        mut result: Result<()>,
    ) {
        let Receive {
            buffer,
            notify,
            multi,
        } = receive;
        let mut len = 0;
        if let (Some(message), Ok(())) = (&message, result) {
            len = message.len.min(buffer.len());
            if len < message.len {
                result = Err(Error::Truncated);
            }
        }
        let mut completion = Completion::new(Operation::Receive, result, len, buffer);
        completion.message = message;
        completion.more = multi.is_some_and(|multi| Rc::strong_count(&multi) > 1);
        self.receives.used -= usize::from(!completion.more);
        self.complete(notify, completion);
    }
}
