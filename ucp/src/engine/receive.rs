//! Messages that arrive: matching them, keeping them, and giving them to their receives.

use std::rc::Rc;

use ucrux_uct::{Error, Result};

use super::{
    Engine, Phase,
    lane::Packet,
    peer::Incoming,
    request::{Awaits, Request, Step},
};
use crate::{
    Buffer, Completion, Envelope, MessageInfo, Notify, Operation, PeerId,
    matching::HasContext,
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

impl HasContext for Receive {
    fn context(&self) -> u64 {
        self.notify.context
    }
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
    pub(super) fn carve(&mut self, len: usize) -> Option<Self> {
        let least = **self.multi.as_ref()?;
        (self.buffer.len().saturating_sub(len) >= least).then(|| Self {
            buffer: self.buffer.split_front(len),
            notify: self.notify.clone(),
            multi: self.multi.clone(),
        })
    }
}

impl Engine {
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
        if is_rendezvous {
            self.admit_announcement(index, body.0.len())?;
        }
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
        let is_short = message.len <= INLINE && message.len == payload.len();
        if is_short && !manner.is_rendezvous && !self.peers[index].inflow.is_watched() {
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
        let charge = self.charge(index, (!manner.is_rendezvous).then(|| manner.cost(message)));
        let stash = self.stashes.insert(payload, len, charge);
        // Nothing would redirect an ended peer's fragments once the stash is received.
        if payload.len() < len && !matches!(self.peers[index].phase, Phase::Ended(_)) {
            self.peers[index].incoming = Incoming::Stash(stash);
        }
        Payload::Stash(stash)
    }

    #[inline(always)]
    pub(super) fn accept_arrival(
        &mut self,
        receive: Receive,
        message: MessageInfo,
        arrival: Arrival,
    ) {
        let Arrival { manner, payload } = arrival;
        self.unexpected_bytes -= manner.cost(&message);
        match payload {
            Payload::Inline(bytes) => self.accept(receive, message, manner, &bytes[..message.len]),
            Payload::Stash(stash) => {
                let bytes = self.unstash(stash, message.source);
                self.accept_slowly(receive, message, manner, &bytes);
                self.stashes.recycle(bytes);
            }
        }
    }

    /// Takes out the bytes of a message that no longer counts as unexpected.
    #[inline]
    pub(super) fn unstash(&mut self, stash: usize, source: PeerId) -> Vec<u8> {
        let (bytes, charge) = self.stashes.remove(stash);
        self.discharge(source, charge);
        bytes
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
        let is_whole = manner == Manner::PLAIN && payload.len() == message.len;
        if !is_whole || receive.buffer.is_deferred() {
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
        receive.buffer.fit(message.len);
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
