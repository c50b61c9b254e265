//! Tagged and untagged messages at their receiver: giving each to a receive, or keeping it for one.

use std::mem;

use ucrux_uct::{Error, Result};
use zerocopy::little_endian::U64;

use super::{incoming::Destination, rendezvous::Rts};
use crate::{
    Envelope, MessageInfo, PeerId, Selector,
    buffer::copy_start,
    connection::Connection,
    credit::{AgainstPeer, Charge},
    engine::{Peer, Peers, Shared},
    matching::{Label, Place, PostedQueue, UnexpectedQueue},
    quota::Quota,
    request::{Landing, Request, Requests, Slot},
    wire::{self, MESSAGE_COST},
};

/// Unexpected payloads up to this size need no allocation.
const INLINE: usize = 32;

/// What is kept of a message until it is received.
#[derive(Default)]
pub(crate) struct Unexpected {
    body: Body,
    inline: [u8; INLINE],
    /// The sender's operation, if that waits to hear of the match.
    ack: Option<U64>,
    charge: Charge,
}

#[derive(Default)]
enum Body {
    #[default]
    Inline,
    /// In a vector from the worker's spare ones.
    Bytes(Vec<u8>),
    /// It has fewer bytes than the message had, if a receive that truncated it has put it back.
    Landing(Landing),
    AtSender(Box<Rts>),
}

impl Unexpected {
    fn new(body: Body, ack: Option<U64>, charge: Charge) -> Self {
        Self {
            body,
            ack,
            charge,
            ..Self::default()
        }
    }

    /// For bytes that are charged to no peer.
    pub(crate) fn of_bytes(mut bytes: Vec<u8>, shared: &mut Shared) -> Self {
        bytes.shrink_to_fit();
        Self::of_landing(bytes.len(), Landing::full(bytes), shared)
    }

    /// For a message of `len` bytes that a transfer still fills.
    pub(crate) fn of_landing(len: usize, landing: Landing, shared: &mut Shared) -> Self {
        let body = Body::Landing(landing);
        // The length may be only a peer's word.
        let cost = len.min(u32::MAX as usize) + MESSAGE_COST;
        let against_peer = AgainstPeer::Nothing;
        shared.budget.add(cost);
        Self::new(body, None, Charge { cost, against_peer })
    }

    pub(super) fn of_rts(rts: Rts, from: &mut Connection, shared: &mut Shared) -> Result<Self> {
        let charge = from.receiving.charge_rendezvous(&mut shared.budget)?;
        Ok(Self::new(Body::AtSender(Box::new(rts)), None, charge))
    }

    /// Stops counting it as waiting, and tells a sender that waits for the match.
    #[inline(always)]
    fn settle(&self, source: PeerId, peers: &mut Peers, shared: &mut Shared) {
        let concerns_peer = self.ack.is_some() || self.charge.against_peer != AgainstPeer::Nothing;
        match concerns_peer.then(|| peers.get_mut(source)).flatten() {
            Some(peer) => {
                peer.connection.discharge(self.charge, shared);
                acknowledge(self.ack, &mut peer.connection, shared);
            }
            None => shared.budget.remove(self.charge.cost),
        }
    }

    /// Gives the message to `receive`.
    #[inline(always)]
    pub(crate) fn deliver(
        self,
        message: MessageInfo,
        mut receive: Slot,
        peers: &mut Peers,
        shared: &mut Shared,
    ) {
        self.settle(message.source, peers, shared);
        let moved = match self.body {
            Body::Inline => (receive.buffer()).store(&self.inline[..message.len.min(INLINE)]),
            Body::Bytes(bytes) if receive.buffer().is_unallocated() => {
                receive.buffer().adopt(bytes)
            }
            Body::Bytes(bytes) => {
                let moved = receive.buffer().store(&bytes);
                shared.spare.recycle(bytes);
                moved
            }
            Body::Landing(landing) => {
                receive.completion.message = Some(message);
                return landing.give_to(receive, &mut shared.requests);
            }
            Body::AtSender(rts) => match peers.get_mut(message.source) {
                Some(peer) => return peer.fetch(receive, message, *rts, shared),
                None => Err(Error::ConnectionReset),
            },
        };
        (shared.requests).complete_receive(receive, Some(message), moved);
    }

    /// Discards it. The sender of a rendezvous fails with `error`.
    pub(crate) fn refuse(
        self,
        error: Error,
        source: PeerId,
        peers: &mut Peers,
        shared: &mut Shared,
    ) {
        self.settle(source, peers, shared);
        if let (Body::AtSender(rts), Some(peer)) = (self.body, peers.get_mut(source)) {
            (peer.connection).send_control(wire::Ack::new(rts.operation, Err(error)), shared);
        }
    }
}

/// Tells the sender that a receive has matched the message of its `operation`, if it has asked.
#[inline(always)]
pub(crate) fn acknowledge(
    operation: Option<U64>,
    connection: &mut Connection,
    shared: &mut Shared,
) {
    if let Some(operation) = operation {
        connection.send_control(wire::Ack::new(operation, Ok(())), shared);
    }
}

/// Untagged messages are matched apart from tagged ones.
#[derive(Default)]
struct Queues {
    posted: PostedQueue,
    unexpected: UnexpectedQueue<Unexpected>,
}

/// A worker's posted receives and unexpected messages.
#[derive(Default)]
pub(crate) struct Tags {
    /// Untagged, then tagged.
    queues: [Queues; 2],
    last_receive: u64,
    last_message: u64,
    /// The serial of the last whole message that found no receive.
    last_kept: u64,
}

impl Tags {
    #[inline(always)]
    fn queues(&mut self, is_tagged: bool) -> &mut Queues {
        &mut self.queues[usize::from(is_tagged)]
    }

    pub(crate) fn posted(&self) -> impl Iterator<Item = &Request> + Clone {
        self.queues.iter().flat_map(|it| it.posted.iter())
    }

    pub(crate) fn unexpected(&self) -> impl Iterator<Item = &MessageInfo> + Clone {
        self.queues.iter().flat_map(|it| it.unexpected.iter())
    }

    /// Describes the message that has just arrived.
    #[inline(always)]
    pub(crate) fn arrival(
        &mut self,
        envelope: Envelope,
        len: usize,
        source: PeerId,
    ) -> MessageInfo {
        self.last_message += 1;
        MessageInfo {
            envelope,
            len,
            source,
            serial: self.last_message,
        }
    }

    /// Takes the oldest receive that matches `message` out of the queue; or a part of it, if it is
    /// a multi-receive with room to spare.
    #[inline(always)]
    fn take_receive(&mut self, message: &MessageInfo, requests: &mut Requests) -> Option<Slot> {
        let posted = &mut self.queues(message.envelope.is_tagged()).posted;
        let mut found = posted.find(message.envelope.tag, message.source)?;
        if found.request().receive.multi.is_some()
            && let Some(part) = requests.carve(found.request(), message.len)
        {
            return Some(part);
        }
        Some(found.take())
    }

    /// The usual end of a message that is all in `payload`: a posted receive has plain room for it.
    /// Gives both, to report. Any other case is left to [`on_whole`](Self::on_whole).
    #[inline(always)]
    pub(crate) fn fill_posted(
        &mut self,
        envelope: Envelope,
        payload: &[u8],
        source: PeerId,
        requests: &mut Requests,
    ) -> Option<(Slot, MessageInfo)> {
        let posted = &mut self.queues(envelope.is_tagged()).posted;
        let receive = posted.fill(envelope.tag, source, payload)?;
        requests.receives.give_back();
        Some((receive, self.arrival(envelope, payload.len(), source)))
    }

    /// Takes a message all of whose bytes are `payload`.
    #[inline(always)]
    pub(crate) fn on_whole(
        &mut self,
        message: MessageInfo,
        ack: Option<U64>,
        payload: &[u8],
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        let Some(mut receive) = self.take_receive(&message, &mut shared.requests) else {
            return self.keep(message, ack, payload, from, shared);
        };
        acknowledge(ack, from, shared);
        if receive.fill(payload) {
            shared.requests.complete_filled(receive, message);
            return Ok(());
        }
        let moved = receive.buffer().store(payload);
        (shared.requests).complete_receive(receive, Some(message), moved);
        Ok(())
    }

    #[inline(always)]
    fn keep(
        &mut self,
        message: MessageInfo,
        ack: Option<U64>,
        payload: &[u8],
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Result<()> {
        let is_inline = payload.len() <= INLINE;
        let copy = (!is_inline).then(|| shared.spare.copy_of(payload));
        let copy = copy.transpose()?;
        if mem::replace(&mut self.last_kept, message.serial) + 1 != message.serial {
            // The last message found a receive. The program may be about to post more, and then
            // those behind this one need no copy.
            from.pause_delivery(shared);
        }
        let charge = from.receiving.charge(message.len, &mut shared.budget)?;
        let unexpected = &mut self.queues(message.envelope.is_tagged()).unexpected;
        let kept = unexpected.push(message);
        (kept.ack, kept.charge) = (ack, charge);
        match copy {
            Some(bytes) => kept.body = Body::Bytes(bytes),
            None => copy_start(payload, &mut kept.inline),
        }
        Ok(())
    }

    /// Takes an eager message whose bytes are still to come, and tells where they go.
    pub(super) fn on_start(
        &mut self,
        message: MessageInfo,
        ack: Option<U64>,
        from: &mut Connection,
        shared: &mut Shared,
    ) -> Result<Destination> {
        if let Some(mut receive) = self.take_receive(&message, &mut shared.requests) {
            acknowledge(ack, from, shared);
            receive.completion.message = Some(message);
            let fitted = receive.buffer().fit(message.len);
            return Ok(Destination::Receive(receive, fitted));
        }
        let (bytes, landing) = (shared.spare.with_capacity(message.len)?, Landing::new());
        let body = Body::Landing(landing.clone());
        let charge = from.receiving.charge(message.len, &mut shared.budget)?;
        let unexpected = &mut self.queues(message.envelope.is_tagged()).unexpected;
        *unexpected.push(message) = Unexpected::new(body, ack, charge);
        Ok(Destination::Unexpected(bytes, landing))
    }

    pub(super) fn on_rts(
        &mut self,
        message: MessageInfo,
        rts: Rts,
        from: &mut Peer,
        shared: &mut Shared,
    ) -> Result<()> {
        match self.take_receive(&message, &mut shared.requests) {
            Some(receive) => from.fetch(receive, message, rts, shared),
            None => {
                let kept = Unexpected::of_rts(rts, &mut from.connection, shared)?;
                let unexpected = &mut self.queues(message.envelope.is_tagged()).unexpected;
                *unexpected.push(message) = kept;
            }
        }
        Ok(())
    }

    /// Makes a message matchable again that a receive had taken, ahead of those that came later.
    pub(crate) fn put_back(
        &mut self,
        message: MessageInfo,
        kept: Unexpected,
        peers: &mut Peers,
        shared: &mut Shared,
    ) {
        match self.take_receive(&message, &mut shared.requests) {
            Some(receive) => kept.deliver(message, receive, peers, shared),
            None => (self.queues(message.envelope.is_tagged()).unexpected).insert(message, kept),
        }
    }

    /// Counts a receive, and gives it its serial.
    #[inline(always)]
    pub(crate) fn admit(&mut self, receive: &mut Request, quota: &Quota) -> u64 {
        quota.take();
        self.last_receive += 1;
        receive.receive.serial = self.last_receive;
        self.last_receive
    }

    /// Whether the program has taken an unexpected message since this was last asked, and more wait.
    #[inline(always)]
    pub(crate) fn take_draining(&mut self) -> bool {
        let [untagged, tagged] = &mut self.queues;
        // Both must be asked, so that both forget.
        untagged.unexpected.take_draining() | tagged.unexpected.take_draining()
    }

    /// Whether a receive with `selector` can have no message yet, and is [usual](PostedQueue::is_usual).
    #[inline(always)]
    pub(crate) fn only_waits(&mut self, selector: &Selector) -> bool {
        let Queues { posted, unexpected } = self.queues(selector.tagged);
        unexpected.is_empty() && posted.is_usual(selector)
    }

    /// Admits and queues a receive that [only waits](Self::only_waits), and gives its serial.
    #[inline(always)]
    pub(crate) fn enqueue(&mut self, selector: Selector, mut receive: Slot, quota: &Quota) -> u64 {
        receive.receive.selector = selector;
        let serial = self.admit(&mut receive, quota);
        (self.queues(selector.tagged).posted).push_usual(&selector, receive);
        serial
    }

    /// Gives a receive the oldest message that its selector takes, or else queues it.
    ///
    /// A receive that names a peer which has ended fails with `ended` once that peer's messages
    /// have run out.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        mut receive: Slot,
        ended: Option<Error>,
        peers: &mut Peers,
        shared: &mut Shared,
    ) {
        let queues = self.queues(receive.receive.selector.tagged);
        if let Some(place) = queues.unexpected.find(&receive.receive.selector) {
            if let Some(message) = queues.take_whole(place, |it| receive.fill(it), peers, shared) {
                return shared.requests.complete_filled(receive, message);
            }
            match queues.deliver_unexpected(receive, peers, shared) {
                Some(unfilled) => receive = unfilled,
                None => return,
            }
        }
        match ended {
            Some(cause) => shared.requests.complete_receive(receive, None, Err(cause)),
            None => queues.posted.push(receive),
        }
    }

    /// Copies the message that `selector` takes to `into`, if it is all here, fits, and is not
    /// synchronous.
    #[inline(always)]
    pub(crate) fn try_receive(
        &mut self,
        selector: &Selector,
        into: &mut [u8],
        peers: &mut Peers,
        shared: &mut Shared,
    ) -> Option<MessageInfo> {
        let queues = self.queues(selector.tagged);
        let place = queues.unexpected.find(selector)?;
        let fill = |bytes: &[u8]| {
            let into = into.get_mut(..bytes.len());
            into.map(|into| copy_start(bytes, into)).is_some()
        };
        queues.take_whole(place, fill, peers, shared)
    }

    pub(crate) fn peek(&mut self, selector: &Selector) -> Option<MessageInfo> {
        let unexpected = &mut self.queues(selector.tagged).unexpected;
        let place = unexpected.find(selector)?;
        Some(*unexpected.get(place).0)
    }

    pub(crate) fn claim(&mut self, selector: &Selector) -> Option<(MessageInfo, Unexpected)> {
        let unexpected = &mut self.queues(selector.tagged).unexpected;
        let place = unexpected.find(selector)?;
        Some(unexpected.take(place))
    }

    /// Fails one posted receive that has `label`, and returns whether there was one.
    pub(crate) fn withdraw(&mut self, label: Label, cause: Error, requests: &mut Requests) -> bool {
        let found = self.unpost(label);
        (found.map(|receive| requests.complete_receive(receive, None, Err(cause)))).is_some()
    }

    /// Takes one posted receive that has `label` out of matching.
    pub(crate) fn unpost(&mut self, label: Label) -> Option<Slot> {
        (self.queues.iter_mut()).find_map(|queues| queues.posted.remove(label))
    }

    /// Makes the posted receives that name `old` name `new`, which nothing posted or waiting does.
    pub(crate) fn redirect(&mut self, old: PeerId, new: PeerId) {
        for Queues { posted, .. } in &mut self.queues {
            while let Some(mut receive) = posted.remove(Label::Source(old)) {
                receive.receive.selector.source = Some(new);
                posted.push(receive);
            }
        }
    }

    pub(crate) fn withdraw_all(&mut self, requests: &mut Requests) {
        for queues in &mut self.queues {
            for receive in mem::take(&mut queues.posted).into_receives() {
                requests.complete_receive(receive, None, Err(Error::Canceled));
            }
        }
    }
}

impl Queues {
    /// Takes the unexpected message at `place` if it is all here, is not synchronous, and `fill`
    /// has room for its bytes.
    #[inline(always)]
    fn take_whole(
        &mut self,
        place: Place,
        fill: impl FnOnce(&[u8]) -> bool,
        peers: &mut Peers,
        shared: &mut Shared,
    ) -> Option<MessageInfo> {
        let (message, kept) = self.unexpected.get(place);
        let is_filled = kept.ack.is_none()
            && match &kept.body {
                Body::Inline => fill(&kept.inline[..message.len.min(INLINE)]),
                Body::Bytes(bytes) => fill(bytes),
                Body::Landing(landing) => landing.lend_whole(message.len, fill),
                Body::AtSender(_) => false,
            };
        if !is_filled {
            return None;
        }
        kept.settle(message.source, peers, shared);
        if !matches!(kept.body, Body::Inline)
            && let Body::Bytes(bytes) = mem::take(&mut kept.body)
        {
            shared.spare.recycle(bytes);
        }
        let message = *message;
        self.unexpected.remove(place);
        Some(message)
    }

    /// Gives `receive` the messages that it takes, and gives it back if it wants more.
    #[inline(never)]
    fn deliver_unexpected(
        &mut self,
        mut receive: Slot,
        peers: &mut Peers,
        shared: &mut Shared,
    ) -> Option<Slot> {
        while let Some(place) = self.unexpected.find(&receive.receive.selector) {
            let (message, kept) = self.unexpected.take(place);
            let is_multi = receive.receive.multi.is_some();
            let part = is_multi.then(|| shared.requests.carve(&mut receive, message.len));
            let Some(part) = part.flatten() else {
                kept.deliver(message, receive, peers, shared);
                return None;
            };
            kept.deliver(message, part, peers, shared);
        }
        Some(receive)
    }
}
