//! Posting, probing and cancelling receives.

use std::{hint::cold_path, mem::ManuallyDrop};

use ucrux_uct::{Error, Result};

use crate::{
    Buffer, Callback, Claim, Completion, MessageInfo, Notify, Operation, PeerId, Rejected,
    Selector, WorkerRef,
    connection::State,
    engine::{Engine, Peers, Shared},
    matching::Label,
    protocol::tag::Unexpected,
    request::{Request, Slot},
};

/// Names a posted receive, for [`WorkerRef::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveId(u64);

/// Checks that the worker has room for a receive, and can use its buffer.
#[inline(always)]
pub(crate) fn admit(receive: &Request, shared: &Shared) -> Result<()> {
    let room = shared.requests.receives.make_room();
    (room.and_then(|()| receive.make_room())).map_err(|it| match shared.is_closed {
        true => Error::Closed,
        false => it,
    })?;
    shared.check_memory(Operation::Receive, &receive.completion.buffer)
}

#[inline(always)]
fn is_open(source: PeerId, peers: &Peers) -> bool {
    (peers.get(source)).is_some_and(|it| it.connection.link.state == State::Open)
}

/// A free slot for a receive, if it has room and will only wait.
#[inline(always)]
fn slot_to_wait_in(selector: &Selector, engine: &mut Engine) -> Option<Slot> {
    let requests = &mut engine.shared.requests;
    let only_waits = requests.receives.has_room()
        && engine.tags.only_waits(selector)
        && selector
            .source
            .is_none_or(|source| is_open(source, &engine.peers));
    only_waits.then(|| requests.try_take_free())?
}

/// Checks a receive that names a peer whose connection is not open. Gives the cause of the peer's
/// end, if it has left a message for the receive all the same.
#[cold]
fn admit_source(source: PeerId, selector: &Selector, engine: &mut Engine) -> Result<Option<Error>> {
    let state = engine
        .peers
        .of_endpoint(source)
        .map(|it| it.connection.link.state);
    if let Some(State::Draining(_)) = state {
        return Ok(None);
    }
    let peer = engine.peers.of_endpoint(source).ok_or(Error::Closed);
    // This connects to the peer if that was put off, since only then is its death noticed.
    match peer.and_then(|it| it.connection.ensure_started(&mut engine.shared)) {
        Err(cause) if engine.shared.fails_receives(cause) => {
            engine.tags.peek(selector).map(|_| Some(cause)).ok_or(cause)
        }
        _ => Ok(None),
    }
}

impl WorkerRef {
    /// Receives the oldest message that `selector` takes, now or when it comes. Among the receives
    /// that could take a message, the oldest does.
    ///
    /// # Errors
    ///
    /// `NoResource` if the receive queue or the completion queue is full. The cause, if the selector
    /// names a peer that has ended and left no such message.
    #[inline(always)]
    pub fn recv(
        &self,
        selector: impl Into<Selector>,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<ReceiveId, Rejected> {
        let (selector, given) = (selector.into(), ManuallyDrop::new((buffer.into(), notify)));
        let mut engine = self.0.engine.borrow_mut();
        let (buffer, notify) = ManuallyDrop::into_inner(given);
        let is_usual = notify.has_room() && buffer.is_plain();
        let Some(mut receive) = is_usual
            .then(|| slot_to_wait_in(&selector, &mut engine))
            .flatten()
        else {
            cold_path();
            let mut receive = (engine.shared.requests).acquire(Operation::Receive, buffer, notify);
            receive.receive.selector = selector;
            drop(engine);
            return self.post(receive);
        };
        receive.start(Operation::Receive, buffer, notify);
        let Engine { tags, shared, .. } = &mut *engine;
        Ok(ReceiveId(tags.enqueue(
            selector,
            receive,
            &shared.requests.receives,
        )))
    }

    /// The usual case of [`recv`](Self::recv), in which no message waits. In any other it only drops
    /// `buffer`, and returns false. It makes no call, so its caller need save no registers.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_post(
        &self,
        selector: Selector,
        buffer: Buffer,
        to: &Callback,
        context: u64,
    ) -> bool {
        if let Ok(mut engine) = self.0.engine.try_borrow_mut()
            && (to.has_room() && buffer.is_plain())
            && let Some(mut receive) = slot_to_wait_in(&selector, &mut engine)
        {
            receive.start(Operation::Receive, buffer, to.notify(context));
            let Engine { tags, shared, .. } = &mut *engine;
            tags.enqueue(selector, receive, &shared.requests.receives);
            return true;
        }
        false
    }

    /// Receives, now or not at all, the message that [`recv`](Self::recv) would take. It has no
    /// completion, and needs no room in a queue.
    ///
    /// Gives `None`, and changes nothing, unless that message is all here, fits `into`, and is not
    /// synchronous. Then call `recv`.
    #[inline(always)]
    pub fn try_recv(&self, selector: impl Into<Selector>, into: &mut [u8]) -> Option<MessageInfo> {
        let selector = selector.into();
        let Engine {
            peers,
            tags,
            shared,
        } = &mut *self.0.enter();
        tags.try_receive(&selector, into, peers, shared)
    }

    /// Receives messages one after another into `buffer`, until less than `least` bytes are left.
    ///
    /// Each has a completion whose buffer starts at the message. The last of them has `more` unset,
    /// and from then on the whole buffer is free. It counts as one receive, and must be contiguous.
    pub fn recv_multi(
        &self,
        selector: impl Into<Selector>,
        buffer: impl Into<Buffer>,
        least: usize,
        notify: Notify,
    ) -> Result<ReceiveId, Rejected> {
        let buffer = buffer.into();
        if !buffer.is_contiguous() {
            let error = Error::Unsupported;
            return Err(Rejected { error, buffer });
        }
        let selector = selector.into();
        let mut receive = self.0.acquire(Operation::Receive, buffer, notify);
        receive.receive.selector = selector;
        receive.make_multi(least.max(1));
        self.post(receive)
    }

    /// Posts a receive that may be refused, or find its message here already.
    #[inline(never)]
    fn post(&self, mut receive: Slot) -> Result<ReceiveId, Rejected> {
        let mut engine = self.0.enter();
        let selector = &receive.receive.selector;
        let unopened = (selector.source).filter(|&source| !is_open(source, &engine.peers));
        let admitted = admit(&receive, &engine.shared).and_then(|()| match unopened {
            Some(source) => admit_source(source, selector, &mut engine),
            None => Ok(None),
        });
        match admitted {
            Ok(ended) => {
                let Engine {
                    peers,
                    tags,
                    shared,
                } = &mut *engine;
                let serial = tags.admit(&mut receive, &shared.requests.receives);
                tags.post(receive, ended, peers, shared);
                Ok(ReceiveId(serial))
            }
            Err(error) => {
                drop(engine);
                Err(self.0.reject(receive, error))
            }
        }
    }

    /// Completes a receive as `Canceled`, unless a message has matched it. Returns whether it did.
    pub fn cancel(&self, ReceiveId(serial): ReceiveId) -> bool {
        self.withdraw(Label::Serial(serial))
    }

    /// Like [`cancel`](Self::cancel), for one receive whose [`Notify`] has this context.
    pub fn cancel_by_context(&self, context: u64) -> bool {
        self.withdraw(Label::Context(context))
    }

    /// Like [`cancel_by_context`](Self::cancel_by_context), but the receive has no completion, and its
    /// buffer comes back now. It is not for a [`recv_multi`](Self::recv_multi).
    #[doc(hidden)]
    pub fn take_back(&self, context: u64) -> Option<Buffer> {
        let mut engine = self.0.enter();
        let receive = engine.tags.unpost(Label::Context(context))?;
        engine.shared.requests.receives.give_back();
        let (buffer, _sink) = engine.shared.requests.withdraw(receive);
        drop(engine);
        Some(buffer)
    }

    fn withdraw(&self, label: Label) -> bool {
        let Engine { tags, shared, .. } = &mut *self.0.enter();
        tags.withdraw(label, Error::Canceled, &mut shared.requests)
    }

    /// Like [`cancel`](Self::cancel), even if a message has matched the receive and is on its way.
    /// The message then goes to the next receive, ahead of those that came after it, and this one
    /// completes as `Canceled` once its buffer is free.
    ///
    /// It does nothing to a receive that is complete; give that to [`put_back`](Self::put_back).
    pub fn abandon(&self, ReceiveId(serial): ReceiveId) {
        self.0.enter().abandon(serial);
    }

    /// Makes the message of one of this worker's completed receives matchable again, ahead of those
    /// that came after it. One that the receive had truncated stays so. Any other completion is
    /// just dropped.
    ///
    /// # Errors
    ///
    /// If the bytes cannot be read back from the buffer, which loses the message.
    pub fn put_back(&self, completion: Completion) -> Result<()> {
        let has_bytes = matches!(completion.result, Ok(()) | Err(Error::Truncated));
        let message = completion
            .message
            .filter(|it| it.serial != MessageInfo::UNMATCHED);
        if let (true, Some(message)) = (has_bytes, message) {
            let bytes = completion.buffer.into_bytes(completion.len)?;
            let Engine {
                peers,
                tags,
                shared,
            } = &mut *self.0.enter();
            tags.put_back(message, Unexpected::of_bytes(bytes, shared), peers, shared);
        }
        Ok(())
    }

    /// Makes the posted receives that name `old` name `new` instead. No message of `new` may be waiting,
    /// and no receive may name it yet.
    #[doc(hidden)]
    pub fn redirect_receives(&self, old: PeerId, new: PeerId) {
        if old != new {
            self.0.enter().tags.redirect(old, new);
        }
    }

    /// The message that a receive with `selector` would take now. It does not call progress.
    pub fn peek(&self, selector: impl Into<Selector>) -> Option<MessageInfo> {
        let selector = selector.into();
        self.0.engine.borrow_mut().tags.peek(&selector)
    }

    /// Like [`peek`](Self::peek), and takes the message out of matching.
    pub fn claim(&self, selector: impl Into<Selector>) -> Option<Claim> {
        let selector = selector.into();
        let (message, kept) = self.0.engine.borrow_mut().tags.claim(&selector)?;
        Some(Claim::new(self.clone(), message, kept))
    }

    /// Discards the messages of `peer` that wait for a receive, and returns how many there were. Once
    /// the peer has ended, the rest of its stream goes too, and the worker holds nothing more of it.
    pub fn discard_from(&self, peer: PeerId) -> usize {
        self.0.enter().discard_from(peer)
    }

    /// The peers whose streams have bytes that no receive has taken.
    pub fn readable_streams(&self) -> Vec<PeerId> {
        let engine = self.0.engine.borrow();
        let readable = engine.peers.iter().filter(|peer| peer.stream.has_bytes());
        readable.map(|peer| peer.connection.peer()).collect()
    }
}
