//! The calls that send messages, and the one path that they all take.

use std::{hint::cold_path, mem::ManuallyDrop, task::Poll};

use ucrux_uct::{Error, Result};

use crate::{
    AmProtocol, Buffer, EndpointRef, Envelope, Level, MAX_AM_HEADER, Notify, Operation, Rejected,
    completion::Outcome,
    engine::Engine,
    protocol::{Protocol, eager::Channel, send::Send},
    request::Slot,
};

/// What became of a send on its way through a lane that may gather.
enum Gathering {
    Sent(Slot),
    /// It completes once it has left the process.
    Waits,
    Unsent(Slot),
}

impl EndpointRef {
    /// Sends a message of any size. A long one, or one at [`Level::Matched`], completes only after a
    /// receive has matched it.
    #[inline(always)]
    pub fn send(
        &self,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let channel = Channel::Matched(envelope.into());
        self.send_message(channel, &[], buffer.into(), notify)
    }

    /// Like [`send`](Self::send), except that a send which is over at once says so: it gives the
    /// buffer back, and `notify` hears nothing.
    #[inline(always)]
    pub fn send_immediate(
        &self,
        envelope: impl Into<Envelope>,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<Poll<Buffer>, Rejected> {
        let channel = Channel::Matched(envelope.into());
        let buffer = buffer.into();
        let mut engine = self.core.enter();
        if let Some(bytes) = buffer.as_slice()
            && notify.level.unwrap_or(engine.shared.default_level) == Level::Local
            && channel.send_now(&[], bytes, self.peer, &mut engine.peers)
        {
            drop(engine);
            return Ok(Poll::Ready(buffer));
        }
        cold_path();
        let slot = (engine.shared.requests).acquire(Operation::Send, buffer, notify);
        drop(engine);
        self.start_immediate(slot, channel.rebuilt())
    }

    /// The part of [`send_immediate`](Self::send_immediate) that needs no [`Notify`]: sends at the
    /// level `Local` now, or returns false.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_send(&self, envelope: impl Into<Envelope>, bytes: &[u8]) -> bool {
        let peers = &mut self.core.engine.borrow_mut().peers;
        Channel::Matched(envelope.into()).send_now(&[], bytes, self.peer, peers)
    }

    /// Sends `header` and a buffer of any size to the peer's handler `id`, which gets it whole. One
    /// above the peer's `AM_MAX_SIZE` completes as `TooLong`.
    #[inline(always)]
    pub fn am_send(
        &self,
        id: u16,
        header: u64,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let channel = Channel::Active {
            handler: id,
            word: header,
            protocol: AmProtocol::Eager,
        };
        self.send_message(channel, &[], buffer.into(), notify)
    }

    /// Like [`am_send`](Self::am_send), with a copy of up to [`MAX_AM_HEADER`] bytes for a header. If
    /// the message may go by rendezvous, the peer must set its handler with
    /// [`set_am_recv_handler`](crate::WorkerRef::set_am_recv_handler).
    #[inline]
    pub fn am_send_with(
        &self,
        id: u16,
        header: &[u8],
        buffer: impl Into<Buffer>,
        protocol: AmProtocol,
        notify: Notify,
    ) -> Result<(), Rejected> {
        self.am_send_with_word(id, 0, header, buffer.into(), protocol, notify)
    }

    /// Like [`am_send_with`](Self::am_send_with), with the word of [`am_send`](Self::am_send) too.
    #[doc(hidden)]
    #[inline]
    pub fn am_send_with_word(
        &self,
        id: u16,
        word: u64,
        header: &[u8],
        buffer: Buffer,
        protocol: AmProtocol,
        notify: Notify,
    ) -> Result<(), Rejected> {
        if header.len() > MAX_AM_HEADER {
            let error = Error::TooLong;
            return Err(Rejected { error, buffer });
        }
        let channel = Channel::Active {
            handler: id,
            word,
            protocol,
        };
        self.send_message(channel, header, buffer, notify)
    }

    /// Appends a buffer of any size to the connection's byte stream. A long one completes only as the
    /// peer [receives](Self::stream_recv) it.
    #[inline]
    pub fn stream_send(&self, buffer: impl Into<Buffer>, notify: Notify) -> Result<(), Rejected> {
        self.send_message(Channel::Stream, &[], buffer.into(), notify)
    }

    /// Ends this side's direction of the stream, and leaves the other open. Once the peer has the earlier
    /// bytes, its stream receives complete as `PeerClosed`.
    pub fn stream_shutdown(&self, notify: Notify) -> Result<()> {
        let slot = (self.core).acquire(Operation::Send, Buffer::default(), notify);
        Ok(self.start_operation(slot, Channel::StreamEnd, &[])?)
    }

    /// Like [`try_send`](Self::try_send), for an active message.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_am_send(&self, id: u16, word: u64, header: &[u8], bytes: &[u8]) -> bool {
        let channel = Channel::Active {
            handler: id,
            word,
            protocol: AmProtocol::Eager,
        };
        let peers = &mut self.core.engine.borrow_mut().peers;
        header.len() <= MAX_AM_HEADER && channel.send_now(header, bytes, self.peer, peers)
    }

    /// Like [`try_send`](Self::try_send), for the stream.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_stream_send(&self, bytes: &[u8]) -> bool {
        let peers = &mut self.core.engine.borrow_mut().peers;
        Channel::Stream.send_now(&[], bytes, self.peer, peers)
    }

    /// Sends a copy of `bytes` now, or not at all. It has no completion, allocates nothing and takes
    /// no lock.
    ///
    /// # Errors
    ///
    /// `TooLong` above [`max_inject`](crate::Context::max_inject). `NoResource` while the endpoint
    /// waits for its peer's answer, earlier operations are waiting, or the peer is behind; [`send`](Self::send)
    /// would queue the message instead.
    #[inline(always)]
    pub fn inject(&self, envelope: impl Into<Envelope>, bytes: &[u8]) -> Result<()> {
        self.inject_message(Channel::Matched(envelope.into()), bytes)
    }

    /// Sends `header` and a copy of `bytes` to the peer's handler `id` now, or not at all, as
    /// [`inject`](Self::inject) does. It is fastest with a header of up to 48 bits.
    #[inline(always)]
    pub fn am_inject(&self, id: u16, header: u64, bytes: &[u8]) -> Result<()> {
        let channel = Channel::Active {
            handler: id,
            word: header,
            protocol: AmProtocol::Eager,
        };
        self.inject_message(channel, bytes)
    }

    #[inline(always)]
    fn inject_message(&self, channel: Channel, bytes: &[u8]) -> Result<()> {
        self.inject_with(bytes.len(), |connection, _| {
            if channel.takes_credit() && !connection.sending.covers(bytes.len()) {
                connection.sending.draw_on_reserve(bytes.len())?;
            }
            channel.send(&[], bytes, connection)
        })
    }

    /// Sends a message now, or else starts an operation for it.
    #[inline(always)]
    fn send_message(
        &self,
        channel: Channel,
        header: &[u8],
        buffer: Buffer,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let operation = match channel {
            Channel::Active { .. } => Operation::ActiveMessage,
            _ => Operation::Send,
        };
        // Code to drop them if the borrow panics would have both built on the stack first.
        let given = ManuallyDrop::new((buffer, notify));
        let mut engine = self.core.engine.borrow_mut();
        let Engine { peers, shared, .. } = &mut *engine;
        let (buffer, notify) = ManuallyDrop::into_inner(given);
        let slot = if buffer.as_slice().is_some()
            && notify.level.unwrap_or(shared.default_level) == Level::Local
            && shared.requests.sends.has_room()
            && notify.has_room()
        {
            // Staging first leaves nothing to keep in registers across the send.
            let calls_back = notify.has_callback() && !notify.errors_only;
            let staged = shared.requests.stage(operation, buffer, notify);
            let bytes = staged.completion.buffer.as_slice().unwrap_or_default();
            if channel.send_now(header, bytes, self.peer, peers) {
                shared.requests.complete_staged_send(calls_back);
                return Ok(());
            }
            cold_path();
            shared.requests.take_staged()
        } else {
            cold_path();
            shared.requests.acquire(operation, buffer, notify)
        };
        drop(engine);
        self.start_send(slot, channel.rebuilt(), header)
    }

    #[cold]
    #[inline(never)]
    fn start_send(&self, slot: Slot, channel: Channel, header: &[u8]) -> Result<(), Rejected> {
        let Some(slot) = self.send_synchronous(slot, channel) else {
            return Ok(());
        };
        match self.gather(slot, channel, header) {
            Gathering::Waits => Ok(()),
            Gathering::Sent(slot) => {
                self.core.engine.borrow_mut().shared.requests.complete(slot);
                Ok(())
            }
            Gathering::Unsent(slot) => self.start_operation(slot, channel, header),
        }
    }

    #[cold]
    #[inline(never)]
    fn start_immediate(&self, slot: Slot, channel: Channel) -> Result<Poll<Buffer>, Rejected> {
        match self.gather(slot, channel, &[]) {
            Gathering::Waits => Ok(Poll::Pending),
            Gathering::Sent(slot) => {
                let (buffer, _sink) = self.core.engine.borrow_mut().shared.requests.withdraw(slot);
                Ok(Poll::Ready(buffer))
            }
            Gathering::Unsent(slot) => {
                (self.start_operation(slot, channel, &[])).map(|()| Poll::Pending)
            }
        }
    }

    /// Sends a short tagged message at the level `Matched` now, or gives `slot` back.
    #[inline(always)]
    fn send_synchronous(&self, slot: Slot, channel: Channel) -> Option<Slot> {
        let Engine { peers, shared, .. } = &mut *self.core.enter();
        if slot.level == Some(Level::Matched)
            && let Channel::Matched(envelope) = channel
            && envelope.flags == Envelope::TAGGED
            && (shared.requests.sends.has_room() && slot.make_room().is_ok())
            && let Some(peer) = peers.get_mut(self.peer)
            && !peer.connection.link.gathers
        {
            return peer.send_synchronous(envelope.tag, slot, shared);
        }
        Some(slot)
    }

    /// Sends a short message if its lane gathers, and nothing waits before it.
    #[inline(always)]
    fn gather(&self, mut slot: Slot, channel: Channel, header: &[u8]) -> Gathering {
        slot.record(Outcome::Sent);
        let Engine { peers, shared, .. } = &mut *self.core.engine.borrow_mut();
        let buffer = &slot.completion.buffer;
        if let Some(peer) = peers.get_mut(self.peer)
            && peer.connection.link.gathers
            && peer.operations.none_waits()
            && let Some(bytes) = buffer.as_slice()
            && slot.level.unwrap_or(shared.default_level) == Level::Local
            && (shared.requests.sends.has_room() && slot.make_room().is_ok())
            && channel.is_short(header.len(), bytes.len(), &peer.connection)
            && let (gathered, connection) = (&mut peer.gathered, &mut peer.connection)
            && let Some(waits) = gathered.send(
                channel,
                header,
                bytes,
                slot.is_awaited(),
                connection,
                shared,
            )
        {
            if !waits {
                return Gathering::Sent(slot);
            }
            gathered.keep(slot, connection, shared);
            return Gathering::Waits;
        }
        Gathering::Unsent(slot)
    }

    fn start_operation(&self, slot: Slot, channel: Channel, header: &[u8]) -> Result<(), Rejected> {
        self.start(slot, |_, shared| {
            shared.make_room_for_header(header.len())?;
            Ok(Protocol::Send(Send::new(channel, header)))
        })
    }
}
