//! What a session has yet to write: copied bytes in one buffer, and large payloads left in place.
#![allow(unsafe_code)]

use std::collections::VecDeque;

use smallvec::SmallVec;
use ucrux_uct::{
    Access, Error, Memory, Result, Span,
    transport::{EndpointId, Grant, Operation},
};

use super::{Shared, Stream, span_of};
use crate::{
    buffer::{Buffer, Buffers, CAPACITY},
    wire::frame::{Frame, HEADER, MAX_CONTROL},
};

/// The most pieces in one write.
const PARTS: usize = 62;

/// The most payload in one write, so that neither progress nor a revocation waits for long.
const WRITE_LIMIT: usize = 4 << 20;

/// Where the first frame starts in a fresh buffer. Its body then is aligned, yet not just past a
/// page's start, where some processors copy from page-aligned memory many times slower.
const FIRST_FRAME: usize = 1024 - HEADER;

type Parts = SmallVec<[Span<'static>; PARTS + 2]>;

/// Where a payload's bytes come from.
pub(super) enum Source {
    /// A piece of a zero-copy operation. Its last piece carries the operation.
    User {
        bytes: Span<'static>,
        endpoint: EndpointId,
        operation: Option<Operation>,
        /// How many operations the session had sent, with this one.
        count: u64,
    },
    /// A copy of what was unwritten of a `User` piece when its endpoint closed, or a frame that did
    /// not fit in the buffer.
    Copy(Memory),
    /// Stands for a `Copy` that could not be allocated. The stream cannot go on.
    Lost,
    /// The answer to a get. A [`Frame::Done`] must be the next thing in the buffer.
    Region { grant: Grant, offset: usize },
    /// Stands in for a region that was revoked after its length was announced.
    Padding,
}

/// A payload that goes out before the buffer's byte `at`.
struct Insert {
    at: usize,
    written: usize,
    len: usize,
    source: Source,
}

impl Insert {
    fn left(&self) -> usize {
        self.len - self.written
    }

    fn is_own(&self) -> bool {
        matches!(
            self.source,
            Source::User { .. } | Source::Copy(_) | Source::Lost
        )
    }
}

/// A zero-copy operation that is written, and completes once the peer is sure to get it.
struct Departing {
    /// The position of its end.
    end: u64,
    count: u64,
    endpoint: EndpointId,
    operation: Option<Operation>,
}

#[derive(Default)]
pub(super) struct Output {
    buffer: Option<Buffer>,
    start: usize,
    end: usize,
    inserts: VecDeque<Insert>,
    /// The unwritten bytes of this side's zero-copy operations.
    own_payload: usize,
    /// How many bytes were ever written.
    written: u64,
    departing: VecDeque<Departing>,
    /// There was no memory for a part of the stream, which so cannot go on.
    is_lost: bool,
}

impl Output {
    #[inline]
    pub(super) fn buffered(&self) -> usize {
        self.end - self.start
    }

    #[inline]
    pub(super) fn own_payload(&self) -> usize {
        self.own_payload
    }

    #[inline]
    pub(super) fn written(&self) -> u64 {
        self.written
    }

    #[inline]
    pub(super) fn has_departing(&self) -> bool {
        !self.departing.is_empty()
    }

    pub(super) fn has_regions(&self) -> bool {
        self.inserts.iter().any(|insert| !insert.is_own())
    }

    #[inline]
    pub(super) fn insert_count(&self) -> usize {
        self.inserts.len()
    }

    #[inline]
    pub(super) fn is_empty(&self) -> bool {
        self.buffered() == 0 && self.inserts.is_empty() && !self.is_lost
    }

    /// Appends what `fill` writes to `room` bytes, which the caller knows to be free.
    #[inline]
    pub(super) fn append(
        &mut self,
        buffers: &mut Buffers,
        room: usize,
        fill: impl FnOnce(&mut [u8]) -> Result<usize>,
    ) -> Result<()> {
        if self.buffer.is_none() {
            (self.start, self.end) = (FIRST_FRAME, FIRST_FRAME);
        } else if self.end + room > CAPACITY {
            self.compact();
        }
        let buffer = match &mut self.buffer {
            Some(buffer) => buffer,
            none => none.insert(buffers.take()?),
        };
        self.end += fill(&mut buffer[self.end..self.end + room])?;
        Ok(())
    }

    /// Appends a frame that is not a message.
    #[inline]
    pub(super) fn push(&mut self, buffers: &mut Buffers, frame: Frame<'_>) {
        let appended = self.append(buffers, MAX_CONTROL, |room| Ok(frame.encode(room)));
        self.is_lost |= appended.is_err();
    }

    /// Appends `len` bytes without copying them. There must be some.
    pub(super) fn insert(&mut self, len: usize, source: Source, shared: &Shared) {
        let insert = Insert {
            at: self.end,
            written: 0,
            len,
            source,
        };
        // Any insert may come to depart, and that must not fail.
        let departures = self.inserts.len() + 1;
        if self.inserts.try_reserve(1).is_err() || self.departing.try_reserve(departures).is_err() {
            self.is_lost = true;
            if let Source::User { operation, .. } = insert.source {
                shared.complete(operation, Err(Error::OutOfMemory));
            }
            return;
        }
        self.own_payload += if insert.is_own() { len } else { 0 };
        self.inserts.push_back(insert);
    }

    #[cold]
    fn compact(&mut self) {
        if let Some(buffer) = &mut self.buffer {
            buffer.copy_within(self.start..self.end, 0);
        }
        self.inserts.iter_mut().for_each(|it| it.at -= self.start);
        (self.start, self.end) = (0, self.buffered());
    }

    /// Writes until all is gone, the stream is full, or others deserve a turn.
    #[inline]
    pub(super) fn write_to(&mut self, stream: &impl Stream, shared: &mut Shared) -> Result<()> {
        if self.is_lost {
            return Err(Error::OutOfMemory);
        } else if !self.inserts.is_empty() {
            self.write_with_inserts(stream)?;
        } else if let Some(buffer) = self.buffer.as_ref().filter(|_| self.buffered() > 0) {
            let written = stream.write(&buffer[self.start..self.end])?;
            self.start += written;
            self.written += written as u64;
        }
        if self.is_empty() {
            self.release(&mut shared.buffers);
        }
        Ok(())
    }

    fn write_with_inserts(&mut self, stream: &impl Stream) -> Result<()> {
        let mut total = 0;
        while !self.is_empty() && total < WRITE_LIMIT {
            let mut parts = Parts::new();
            match self.gather(0, self.start, WRITE_LIMIT, &mut parts, stream) {
                Ok(written) => {
                    let written = written?;
                    self.advance(written);
                    if written < parts.iter().map(|part| part.len()).sum() {
                        break;
                    }
                    total += written;
                }
                Err(revoked) => self.pad(revoked),
            }
        }
        Ok(())
    }

    /// Adds to `parts` the buffer from `from` and the inserts from `index`, and writes them. It
    /// recurses, since a region is only lent to a closure. The error is a revoked region's index.
    fn gather(
        &self,
        index: usize,
        from: usize,
        budget: usize,
        parts: &mut Parts,
        stream: &impl Stream,
    ) -> Result<Result<usize>, usize> {
        static ZEROS: [u8; 4096] = [0; 4096];
        let insert = self.inserts.get(index);
        let to = insert.map_or(self.end, |insert| insert.at);
        if let Some(buffer) = self.buffer.as_ref().filter(|_| from < to) {
            // SAFETY: the part is only read, and only before this call returns.
            parts.push(unsafe { span_of(&raw const buffer[from..to]) });
        }
        let Some(insert) = insert.filter(|_| parts.len() < PARTS && budget > 0) else {
            return Ok(stream.write_spans(parts));
        };
        let mut proceed = |start: *const u8, available: usize| {
            let len = available.min(insert.left()).min(budget);
            // SAFETY: each caller has that many bytes, which are only read, before it returns.
            parts.push(unsafe { Span::from_raw(start.cast_mut(), len) });
            if len < insert.left() {
                return Ok(stream.write_spans(parts));
            }
            self.gather(index + 1, to, budget - len, parts, stream)
        };
        let (written, left) = (insert.written, insert.left());
        match &insert.source {
            Source::User { bytes, .. } => proceed(bytes.as_ptr().wrapping_add(written), left),
            Source::Copy(bytes) => proceed(bytes.as_ptr().wrapping_add(written), left),
            Source::Lost => Ok(Err(Error::OutOfMemory)),
            Source::Padding => proceed(ZEROS.as_ptr(), ZEROS.len()),
            Source::Region { grant, offset } => {
                let lent = grant.with(Access::READ, |region| {
                    let rest = region.slice(offset + written..)?;
                    Ok(proceed(rest.as_ptr(), rest.len()))
                });
                lent.unwrap_or(Err(index))
            }
        }
    }

    /// Keeps the stream in step without a revoked region, and makes its get fail.
    #[cold]
    fn pad(&mut self, index: usize) {
        let insert = &mut self.inserts[index];
        insert.source = Source::Padding;
        if let Some(buffer) = &mut self.buffer {
            Frame::Done(Err(Error::InvalidKey)).encode(&mut buffer[insert.at..]);
        }
    }

    fn advance(&mut self, mut written: usize) {
        self.written += written as u64;
        while let Some(insert) = self.inserts.front_mut() {
            let buffered = written.min(insert.at - self.start);
            let inserted = (written - buffered).min(insert.left());
            self.start += buffered;
            insert.written += inserted;
            written -= buffered + inserted;
            self.own_payload -= if insert.is_own() { inserted } else { 0 };
            if insert.left() > 0 {
                return;
            }
            if let Some(Source::User {
                endpoint,
                operation: operation @ Some(_),
                count,
                ..
            }) = self.inserts.pop_front().map(|insert| insert.source)
            {
                let end = self.written - written as u64;
                self.departing.push_back(Departing {
                    end,
                    count,
                    endpoint,
                    operation,
                });
            }
        }
        self.start += written;
    }

    /// Completes the operations that end by the position `end`, or are among the first `count`.
    pub(super) fn complete_up_to(&mut self, end: u64, count: u64, shared: &Shared) {
        let is_sure = |it: &mut Departing| it.end <= end || it.count <= count;
        while let Some(departed) = self.departing.pop_front_if(is_sure) {
            shared.complete(departed.operation, Ok(()));
        }
    }

    /// Copies what is left of an endpoint's zero-copy operations, and fails them. Other endpoints
    /// share the stream, so a frame that was begun has to be finished.
    pub(super) fn detach(&mut self, owner: EndpointId, cause: Error, shared: &Shared) {
        for departing in self.departing.iter_mut().filter(|it| it.endpoint == owner) {
            shared.complete(departing.operation.take(), Err(cause));
        }
        for insert in &mut self.inserts {
            let left = insert.left();
            if let Source::User {
                bytes,
                endpoint,
                operation,
                ..
            } = &mut insert.source
                && *endpoint == owner
            {
                let copy = bytes.slice(insert.written..).and_then(copy_of);
                shared.complete(operation.take(), Err(cause));
                (insert.written, insert.len) = (0, left);
                insert.source = copy.map_or(Source::Lost, Source::Copy);
            }
        }
    }

    /// Drops everything, and fails the operations that are not complete.
    pub(super) fn abandon(mut self, cause: Error, shared: &mut Shared) {
        for departing in self.departing.drain(..) {
            shared.complete(departing.operation, Err(cause));
        }
        for insert in self.inserts.drain(..) {
            if let Source::User { operation, .. } = insert.source {
                shared.complete(operation, Err(cause));
            }
        }
        self.release(&mut shared.buffers);
    }

    #[inline]
    fn release(&mut self, buffers: &mut Buffers) {
        if let Some(buffer) = self.buffer.take() {
            buffers.give_back(buffer);
        }
    }

    pub(super) fn trim(&mut self) {
        if self.inserts.is_empty() {
            self.inserts.shrink_to_fit();
            self.departing.shrink_to_fit();
        }
    }
}

fn copy_of(bytes: Span<'_>) -> Result<Memory> {
    let copy = Memory::new(bytes.len()).map_err(|error| error.kind())?;
    copy.span(..)?.copy_from(bytes)?;
    Ok(copy)
}
