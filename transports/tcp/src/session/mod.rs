//! The protocol between two peers, over any byte stream.
//!
//! A session always takes in what arrives. It can, because each side limits its requests to as
//! many as the other has room to answer; that is what keeps two peers from deadlocking.
#![allow(unsafe_code)]

mod flush;
mod input;
mod output;
mod reads;
mod target;

use std::{collections::BTreeMap, ptr, task::Poll};

use ucrux_ucs::copy_short;
use ucrux_uct::{
    AmId, Error, Iov, Result, Span,
    transport::{EndpointId, Host, KeyTable, Operation, Ticket},
};

#[cfg(any(test, feature = "testing"))]
pub(crate) use self::input::Mailbox;
use self::{
    flush::Flushes,
    output::{Output, Source},
    reads::{Read, Reads},
    target::Target,
};
pub(crate) use self::{input::Input, reads::Destination};
use crate::{
    buffer::{Buffers, CAPACITY},
    wire::frame::{Frame, HEADER, MAX_CONTROL, PUT_LEN, Place, message_header},
};

/// A burst is written once it is this long, and operations are refused while this much is buffered.
const GATHER: usize = 32 << 10;
/// The longest message or put that is copied. A power of two would leave no room for a protocol's
/// header, and so give the commonest sizes a short last packet, and often another write.
pub(crate) const MAX_COPIED: usize = 17 << 10;
/// The most that an operation adds to the output if it is over when its call returns.
pub(crate) const MAX_COPIED_FRAME: usize = PUT_LEN + MAX_COPIED + COPY_BELOW;
/// The most pieces in a zero-copy operation.
pub(crate) const MAX_PIECES: usize = 64;
/// Operations are refused while this much of zero-copy operations is unwritten.
const MAX_OWN_PAYLOAD: usize = 4 << 20;
/// Payloads up to this size are cheaper to copy than to send from where they are.
pub(crate) const COPY_BELOW: usize = 2 << 10;
/// The most gets and fetching atomics that may await their answers.
const MAX_READS: usize = 128;
/// The most flush frames that may await their acknowledgement.
const MAX_OPEN_FLUSHES: usize = 16;
/// The most refusals that may wait for a peer to read, beside those that fit in the buffer.
const MAX_REFUSALS: usize = 1 << 16;
/// Replies to the peer may fill the output buffer this far. The rest is for this side's own control
/// frames.
const REPLY_LIMIT: usize = CAPACITY - 1024;

const _: () = assert!(
    GATHER + MAX_COPIED_FRAME + (MAX_READS + MAX_OPEN_FLUSHES + 1) * MAX_CONTROL <= REPLY_LIMIT,
    "replies need room beside a full load of operations"
);

/// One end of a reliable byte stream. Nothing blocks: a count of zero means "not now", and the end
/// of the stream is an error.
pub(crate) trait Stream {
    fn read(&self, into: &mut [u8]) -> Result<usize>;
    fn read_spans(&self, into: &[Span<'_>]) -> Result<usize>;
    fn write(&self, bytes: &[u8]) -> Result<usize>;
    fn write_spans(&self, parts: &[Span<'_>]) -> Result<usize>;
}

/// What the sessions of one interface share.
pub(crate) struct Shared {
    pub(crate) host: Host,
    pub(crate) keys: KeyTable,
    pub(crate) buffers: Buffers,
    /// How many of the peers' accesses were refused.
    pub(crate) refusals: u64,
}

impl Shared {
    #[inline]
    fn complete(&self, operation: Option<Operation>, result: Result<()>) {
        if let Some(operation) = operation {
            self.host.complete(operation, result);
        }
    }
}

/// Its operations may be called only after [`has_room`](Self::has_room). An [`Input`] feeds it.
#[derive(Default)]
pub(crate) struct Session {
    output: Output,
    reads: Reads,
    flushes: Flushes,
    target: Target,
    /// By their indices.
    endpoints: BTreeMap<u32, EndpointId>,
}

impl Session {
    pub(crate) fn attach(&mut self, endpoint: EndpointId) {
        self.endpoints.insert(endpoint.index(), endpoint);
    }

    pub(crate) fn endpoints(&self) -> impl Iterator<Item = EndpointId> {
        self.endpoints.values().copied()
    }

    fn is_attached(&self, endpoint: EndpointId) -> bool {
        self.endpoints.get(&endpoint.index()) == Some(&endpoint)
    }

    /// Fails all of an endpoint's unfinished operations now, and forgets it. What it sent still goes
    /// out.
    pub(crate) fn detach(&mut self, endpoint: EndpointId, cause: Error, shared: &Shared) {
        if !self.is_attached(endpoint) {
            return;
        }
        self.endpoints.remove(&endpoint.index());
        self.output.detach(endpoint, cause, shared);
        self.reads.fail(Some(endpoint), cause, shared);
        self.flushes.fail(Some(endpoint), cause, shared);
    }

    /// The target refused an access, which ends that endpoint alone.
    fn fail_endpoint(&mut self, endpoint: EndpointId, cause: Error, shared: &Shared) {
        if self.is_attached(endpoint) {
            self.detach(endpoint, cause, shared);
            shared.host.failed(endpoint, cause);
        }
    }

    /// Fails what is unfinished, and then ends the endpoints.
    pub(crate) fn end(mut self, cause: Error, shared: &mut Shared) {
        self.output.abandon(cause, shared);
        self.reads.fail(None, cause, shared);
        self.flushes.fail(None, cause, shared);
        for endpoint in self.endpoints.into_values() {
            match cause {
                Error::PeerClosed => shared.host.peer_closed(endpoint),
                _ => shared.host.failed(endpoint, cause),
            }
        }
    }

    /// Whether the output can hold another operation.
    #[inline]
    pub(crate) fn has_room(&self) -> bool {
        self.output.buffered() < GATHER
            && self.output.own_payload() < MAX_OWN_PAYLOAD
            && self.reads.admits()
    }

    #[inline]
    pub(crate) fn has_output(&self) -> bool {
        !self.output.is_empty()
    }

    /// How many bytes were ever written. Positions in the output count the same way.
    #[inline]
    pub(crate) fn written(&self) -> u64 {
        self.output.written()
    }

    /// The position of the output's end, unless it holds a zero-copy payload.
    #[inline]
    pub(crate) fn output_end(&self) -> Option<u64> {
        (self.output.insert_count() == 0).then(|| self.written() + self.output.buffered() as u64)
    }

    /// Whether gathering more would gain nothing.
    #[inline]
    pub(crate) fn has_full_write(&self) -> bool {
        self.output.buffered() + self.output.own_payload() >= GATHER
    }

    #[inline]
    pub(crate) fn transmit(&mut self, stream: &impl Stream, shared: &mut Shared) -> Result<()> {
        self.output.write_to(stream, shared)
    }

    /// Whether zero-copy operations are written, and not yet sure to arrive.
    #[inline]
    pub(crate) fn has_departing(&self) -> bool {
        self.output.has_departing()
    }

    /// The output is sure to arrive up to the position `end`.
    pub(crate) fn complete_up_to(&mut self, end: u64, shared: &Shared) {
        self.output.complete_up_to(end, 0, shared);
    }

    /// Makes sure that there is something to send, for a dead peer's kernel to reject.
    pub(crate) fn ping(&mut self, shared: &mut Shared) {
        if self.output.is_empty() {
            self.output.push(&mut shared.buffers, Frame::Ping);
        }
    }

    /// Queues the last frame. Nothing may be sent or received afterwards.
    pub(crate) fn send_bye(&mut self, shared: &mut Shared) {
        let bye = Frame::Bye(self.target.taken);
        self.output.push(&mut shared.buffers, bye);
    }

    /// Frees what only a busy session needs.
    pub(crate) fn trim(&mut self) {
        self.output.trim();
        self.reads.trim();
        self.flushes.trim();
    }

    #[inline]
    pub(crate) fn message_short(
        &mut self,
        id: AmId,
        header: u64,
        payload: &[u8],
        shared: &mut Shared,
    ) -> Result<()> {
        let len = size_of::<u64>() + payload.len();
        let fill = |body: &mut [u8]| {
            let (first, rest) = body.split_at_mut(size_of::<u64>());
            first.copy_from_slice(&header.to_le_bytes());
            // SAFETY: `rest` is as long as the payload, and exclusively borrowed.
            unsafe { copy_short(payload, rest.as_mut_ptr()) };
            Ok(len)
        };
        self.message(id, len, 0, fill, shared).map(drop)
    }

    /// Sends what `fill` writes to `room` bytes, and announces `following` bytes more.
    #[inline]
    pub(crate) fn message(
        &mut self,
        id: AmId,
        room: usize,
        following: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
        shared: &mut Shared,
    ) -> Result<usize> {
        let mut len = 0;
        (self.output).append(&mut shared.buffers, HEADER + room, |frame| {
            len = fill(&mut frame[HEADER..])?;
            frame[..HEADER].copy_from_slice(&message_header(id, len + following));
            Ok(HEADER + len)
        })?;
        self.flushes.count_message();
        Ok(len)
    }

    /// Puts what `fill` writes to `room` bytes, and announces `place.size` bytes more.
    #[inline]
    pub(crate) fn put(
        &mut self,
        place: Place,
        room: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
        shared: &mut Shared,
    ) -> Result<usize> {
        let mut len = 0;
        (self.output).append(&mut shared.buffers, PUT_LEN + room, |frame| {
            len = fill(&mut frame[PUT_LEN..])?;
            let size = len + place.size;
            Ok(Frame::Put(Place { size, ..place }).encode(frame) + len)
        })?;
        self.flushes.count_access();
        Ok(len)
    }

    /// Appends `pieces`, as the frame before announced.
    pub(crate) fn payload(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        ticket: Ticket<'_>,
        shared: &mut Shared,
    ) -> Result<Poll<()>> {
        let mut left = total_len(pieces);
        let spans = pieces.iter().map(Iov::span).filter(|span| !span.is_empty());
        if left <= COPY_BELOW {
            for span in spans {
                let copy = |room: &mut [u8]| span.read(room).map(|()| span.len());
                self.output.append(&mut shared.buffers, span.len(), copy)?;
            }
            return Ok(Poll::Ready(()));
        }
        let mut operation = Some(ticket.accept());
        for span in spans {
            left -= span.len();
            let source = Source::User {
                // SAFETY: the output completes the operation only when it is done with its pieces.
                bytes: unsafe { until_complete(span) },
                endpoint,
                operation: operation.take_if(|_| left == 0),
                count: self.flushes.sent(),
            };
            self.output.insert(span.len(), source, shared);
        }
        Ok(Poll::Pending)
    }

    /// Sends a get or an atomic.
    #[inline]
    pub(crate) fn request(&mut self, frame: Frame<'_>, shared: &mut Shared) {
        self.output.push(&mut shared.buffers, frame);
        self.flushes.count_access();
    }

    /// Expects `size` bytes in answer to the request before.
    #[inline]
    pub(crate) fn expect(
        &mut self,
        endpoint: EndpointId,
        size: usize,
        into: Destination,
        operation: Option<Operation>,
    ) {
        self.reads.push(Read::new(endpoint, size, into, operation));
        self.flushes.note_read();
    }

    /// Asks the peer to stop getting for a moment, if answers to it are waiting. Otherwise they
    /// could fill the stream for ever. Tells whether it did.
    pub(crate) fn ask_for_pause(&mut self, shared: &mut Shared) -> bool {
        let is_answering = self.output.has_regions();
        if is_answering {
            self.output.push(&mut shared.buffers, Frame::Pause);
        }
        is_answering
    }

    /// Holds later operations back until the long gets have finished. The target applies everything
    /// in order, but reads a long get's bytes only as it sends them.
    pub(crate) fn fence(&mut self) {
        self.reads.fence();
    }

    /// Ready if everything sent is settled. Otherwise it asks the peer, for `waiter` if given.
    pub(crate) fn flush(
        &mut self,
        waiter: Option<(EndpointId, Ticket<'_>)>,
        shared: &mut Shared,
    ) -> Poll<()> {
        self.flushes.flush(waiter, &mut self.output, shared)
    }

    /// Sees that the peer will send something once it has read what is written.
    pub(crate) fn ask_for_ack(&mut self, shared: &mut Shared) {
        self.flushes.ask_for_ack(&mut self.output, shared);
    }

    /// Whether the peer has said that it has read everything but a few control frames.
    pub(crate) fn is_drained(&self) -> bool {
        self.flushes.is_drained(&self.output)
    }

    /// Whether a flush waits only for written messages. For those it is enough that the peer's
    /// kernel has them, so the flush need not depend on the peer calling progress.
    pub(crate) fn awaits_only_delivery(&self) -> bool {
        self.flushes.awaits_only_delivery(&self.output)
    }

    /// The peer's kernel has all that was written. Call it only if
    /// [`awaits_only_delivery`](Self::awaits_only_delivery).
    pub(crate) fn on_delivered(&mut self, shared: &Shared) {
        self.flushes.on_delivered(&mut self.output, shared);
    }

    /// Acts on a frame that has no payload.
    fn on_control(&mut self, frame: Frame<'_>, shared: &mut Shared) -> Result<()> {
        let Self {
            output,
            reads,
            flushes,
            target,
            ..
        } = self;
        match frame {
            Frame::Get(place) => {
                target.taken += 1;
                target.on_get(place, output, shared)?;
            }
            Frame::Atomic {
                place,
                atomic,
                fetch,
            } => {
                target.taken += 1;
                target.on_atomic(place, atomic, fetch, output, shared)?;
            }
            Frame::Value(bytes) => reads.on_value(bytes, flushes, shared)?,
            Frame::Done(result) => {
                let endpoint = reads.on_done(result, flushes, shared)?;
                if let Err(cause) = result {
                    self.fail_endpoint(endpoint, cause, shared);
                }
            }
            Frame::Refused { endpoint, cause } => {
                let endpoint = EndpointId::from_bits(endpoint).ok_or(Error::Protocol)?;
                self.fail_endpoint(endpoint, cause, shared);
            }
            Frame::Flush => target::reply(Frame::Ack(target.taken), output, shared)?,
            Frame::Ack(count) => flushes.on_ack(count, output, shared)?,
            Frame::Bye(count) => {
                flushes.settle(count, output, shared)?;
                return Err(Error::PeerClosed);
            }
            Frame::Pause => reads.fence(),
            Frame::Ping | Frame::Message(..) | Frame::Put(_) | Frame::Data(_) => {}
        }
        Ok(())
    }
}

pub(crate) fn total_len(pieces: &[Iov<'_>]) -> usize {
    pieces.iter().map(|piece| piece.span().len()).sum()
}

/// # Safety
///
/// The span must not outlive `bytes`, nor be written unless they may be.
#[inline]
unsafe fn span_of(bytes: *const [u8]) -> Span<'static> {
    // SAFETY: the caller's.
    unsafe { Span::from_raw(bytes.cast_mut().cast(), bytes.len()) }
}

/// # Safety
///
/// The span must belong to an accepted operation, and not be used once that is complete.
#[inline]
pub(crate) unsafe fn until_complete(span: Span<'_>) -> Span<'static> {
    // SAFETY: the core keeps an operation's memory until it is complete.
    unsafe { span_of(ptr::slice_from_raw_parts(span.as_ptr(), span.len())) }
}
