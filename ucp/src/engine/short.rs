//! The common cases of receiving a short message, done in place: the oldest receive takes it, or
//! there is no receive; and a receive takes the oldest message. The rest is in `receive`.

use std::mem;

use ucrux_uct::Result;

use super::{
    Due, Engine,
    receive::{Arrival, INLINE, Manner, Payload, Receive},
};
use crate::{
    Buffer, Completion, Envelope, MessageInfo, Operation, Selector, buffer::copy_start,
    completion::Sink, wire::MESSAGE_COST,
};

#[inline(always)]
fn received(
    context: u64,
    result: Result<()>,
    message: MessageInfo,
    buffer: &mut Buffer,
) -> Completion {
    Completion {
        context,
        message: Some(message),
        operation: Operation::Receive,
        result,
        len: message.len,
        fetched: 0,
        more: false,
        buffer: mem::take(buffer),
    }
}

impl Engine {
    #[inline(always)]
    pub(crate) fn on_compact(&mut self, packet: &[u8]) {
        if self.arrive_in_order(packet).is_none() {
            self.on_any_compact(packet);
        }
    }

    /// Gives `None` if it has done nothing.
    #[inline(always)]
    fn arrive_in_order(&mut self, packet: &[u8]) -> Option<()> {
        let (header, payload) = packet.split_first_chunk()?;
        let header = u64::from_le_bytes(*header);
        let index = self.peers.by_wire_id(header as u32)?;
        let peer = &mut self.peers[index];
        let (source, len, last) = (peer.id, payload.len(), &peer.received_envelope);
        let (tag, data, flags) = (last.tag >> 32 << 32 | header >> 32, last.data, last.flags);
        let message = MessageInfo {
            envelope: Envelope { tag, data, flags },
            len,
            source,
        };
        let space = usize::from(last.is_tagged());
        let owed = peer.inflow.owed_after(len + MESSAGE_COST)?;
        let posted = self.posted[space].in_order()?;

        let Some(oldest) = posted.front_mut() else {
            peer.inflow.owed = owed;
            if len > INLINE {
                self.stash_whole((index, space), message, payload);
                return Some(());
            }
            self.unexpected_bytes += len + MESSAGE_COST;
            let arrival = self.unexpected[space].push_with(move || {
                let (manner, payload) = (Manner::PLAIN, Payload::Inline([0; INLINE]));
                (message, Arrival { manner, payload })
            });
            if let Payload::Inline(inline) = &mut arrival.payload {
                copy_start(payload, inline);
            }
            return Some(());
        };
        let Receive {
            buffer,
            notify,
            multi,
        } = &mut oldest.receive;
        let is_simple = multi.is_none() && !notify.errors_only && buffer.is_plain();
        (is_simple && len <= buffer.len() && oldest.selector.matches(&message)).then_some(())?;
        let (result, context) = (buffer.write(0, payload), notify.context);
        match mem::take(&mut notify.sink) {
            Sink::Queue(queue) => {
                queue.push_with(move || received(context, result, message, buffer))
            }
            Sink::Callback(callback) => {
                self.due.push_with(move || {
                    Due::Completion(callback, received(context, result, message, buffer))
                });
            }
            Sink::Nowhere => drop(mem::take(buffer)),
        }
        // Its sink and its buffer were all that it owned.
        posted.forget_front();
        self.receives.used -= 1;
        peer.inflow.owed = owed;
        Some(())
    }

    #[inline(never)]
    fn stash_whole(
        &mut self,
        (index, space): (usize, usize),
        message: MessageInfo,
        payload: &[u8],
    ) {
        let cost = payload.len() + MESSAGE_COST;
        let charge = self.charge(index, Some(cost));
        self.unexpected_bytes += cost;
        let stash = self.stashes.insert(payload, payload.len(), charge);
        let (manner, payload) = (Manner::PLAIN, Payload::Stash(stash));
        self.unexpected[space].push_with(move || (message, Arrival { manner, payload }));
    }

    #[inline(always)]
    pub(crate) fn try_receive(
        &mut self,
        selector: Selector,
        into: &mut [u8],
    ) -> Option<MessageInfo> {
        if let Some(unexpected) = self.unexpected[usize::from(selector.tagged)].in_order()
            && let (message, arrival) = unexpected.front_mut()?
            && let Payload::Inline(inline) = &arrival.payload
            && arrival.manner == Manner::PLAIN
            && message.len <= into.len()
            && selector.matches(message)
        {
            let message = *message;
            copy_start(&inline[..message.len.min(INLINE)], into);
            unexpected.drop_front();
            self.unexpected_bytes -= message.len + MESSAGE_COST;
            return Some(message);
        }
        // Sharing one result with the call would have the common case write it to the stack too.
        let message = self.try_receive_any(selector, into)?;
        Some(MessageInfo { ..message })
    }

    #[inline(never)]
    fn try_receive_any(&mut self, selector: Selector, into: &mut [u8]) -> Option<MessageInfo> {
        let unexpected = &mut self.unexpected[usize::from(selector.tagged)];
        if let Some(unexpected) = unexpected.in_order()
            && let Some((message, arrival)) = unexpected.front_mut()
            && let (&Payload::Stash(stash), Manner::PLAIN) = (&arrival.payload, arrival.manner)
            && self.stashes[stash].len() == message.len
            && message.len <= into.len()
            && selector.matches(message)
        {
            let message = *message;
            unexpected.drop_front();
            self.unexpected_bytes -= message.len + MESSAGE_COST;
            let bytes = self.unstash(stash, message.source);
            copy_start(&bytes, into);
            self.stashes.recycle(bytes);
            return Some(message);
        }
        let place = unexpected.find(&selector)?;
        let (message, arrival) = unexpected.get(place);
        let bytes = match &arrival.payload {
            Payload::Inline(inline) => &inline[..],
            Payload::Stash(stash) => &self.stashes[*stash],
        };
        (arrival.manner == Manner::PLAIN).then_some(())?;
        copy_start(bytes.get(..message.len)?, into.get_mut(..message.len)?);
        self.unexpected_bytes -= message.len + MESSAGE_COST;
        if let Payload::Stash(stash) = unexpected.take(place).1.payload {
            self.unstash(stash, message.source);
        }
        Some(message)
    }
}
