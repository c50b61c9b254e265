//! The protocol between two peers, over any byte stream.
//!
//! A session always takes in what arrives. It can, because each side limits its requests to as
//! many as the other has room to answer; that is what keeps two peers from deadlocking.
#![allow(unsafe_code)]

mod flush;
mod input;
mod output;
mod reads;
mod send;
mod target;

use std::{
    collections::{BTreeMap, VecDeque},
    ptr,
};

use ucrux_uct::{
    Error, Result, Span,
    transport::{EndpointId, Host, KeyTable, Operation},
};

#[cfg(any(test, feature = "testing"))]
pub(crate) use self::input::Mailbox;
use self::{flush::Flushes, input::Input, output::Output, reads::Read, target::Target};
pub(crate) use self::{reads::Destination, send::total_len};
use crate::{
    buffer::{Buffers, CAPACITY},
    wire::frame::{Frame, MAX_CONTROL, PUT_LEN},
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

#[derive(Default)]
pub(crate) struct Session {
    output: Output,
    input: Input,
    /// Oldest first, which is the order of their answers.
    reads: VecDeque<Read>,
    /// Operations wait until the reads are done.
    fenced: bool,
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
        let reads = self.reads.iter_mut();
        (reads.filter(|read| read.endpoint == endpoint)).for_each(|read| read.fail(cause, shared));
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
        self.input.abandon(&mut shared.buffers);
        (self.reads.iter_mut()).for_each(|read| read.fail(cause, shared));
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
            && self.reads.len() < MAX_READS
            && !self.fenced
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
        self.reads.shrink_to_fit();
        self.flushes.trim();
    }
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
