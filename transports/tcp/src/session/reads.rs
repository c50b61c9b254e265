//! Gets and fetching atomics that await their answers.

use std::collections::VecDeque;

use smallvec::SmallVec;
use ucrux_uct::{
    Error, Result, Span,
    transport::{EndpointId, Operation},
};

use super::{MAX_READS, Shared, flush::Flushes};
use crate::wire::frame::MAX_VALUE;

/// Where an answer goes.
pub(crate) enum Destination {
    /// To the completion, as bytes.
    Bytes,
    /// To the completion, as a number.
    Number,
    /// To the user's memory. Filled pieces are removed; with none, the bytes are dropped.
    Pieces(SmallVec<[Span<'static>; 1]>),
}

pub(super) struct Read {
    endpoint: EndpointId,
    size: usize,
    into: Destination,
    /// `None` once it has failed. Its answer still comes.
    operation: Option<Operation>,
    has_data: bool,
}

impl Read {
    #[inline]
    pub(super) fn new(
        endpoint: EndpointId,
        size: usize,
        into: Destination,
        operation: Option<Operation>,
    ) -> Self {
        Self {
            endpoint,
            size,
            into,
            operation,
            has_data: false,
        }
    }

    fn fail(&mut self, cause: Error, shared: &Shared) {
        self.into = Destination::Pieces(SmallVec::new());
        shared.complete(self.operation.take(), Err(cause));
    }

    /// The memory that has yet to be filled.
    pub(super) fn unfilled(&self) -> &[Span<'static>] {
        match &self.into {
            Destination::Pieces(pieces) => pieces,
            Destination::Bytes | Destination::Number => &[],
        }
    }

    /// Notes that the next `len` bytes were filled.
    pub(super) fn advance(&mut self, mut len: usize) {
        if let Destination::Pieces(pieces) = &mut self.into {
            pieces.retain(|piece| {
                let filled = len.min(piece.len());
                len -= filled;
                *piece = piece.slice(filled..).unwrap_or(*piece);
                !piece.is_empty()
            });
        }
    }

    pub(super) fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        let mut rest = bytes;
        for piece in self.unfilled() {
            let (now, later) = rest.split_at(rest.len().min(piece.len()));
            piece.write(now)?;
            rest = later;
        }
        self.advance(bytes.len());
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Reads {
    /// Oldest first, which is the order of their answers.
    queue: VecDeque<Read>,
    /// Operations wait until the reads are done.
    fenced: bool,
}

impl Reads {
    /// Whether any operation may start.
    #[inline]
    pub(super) fn admits(&self) -> bool {
        self.queue.len() < MAX_READS && !self.fenced
    }

    #[inline]
    pub(super) fn push(&mut self, read: Read) {
        self.queue.push_back(read);
    }

    pub(super) fn oldest(&mut self) -> Option<&mut Read> {
        self.queue.front_mut()
    }

    pub(super) fn fence(&mut self) {
        self.fenced = self.queue.iter().any(|read| read.size > MAX_VALUE);
    }

    /// Fails the reads of one endpoint, or of all.
    pub(super) fn fail(&mut self, endpoint: Option<EndpointId>, cause: Error, shared: &Shared) {
        for read in &mut self.queue {
            if endpoint.is_none_or(|endpoint| endpoint == read.endpoint) {
                read.fail(cause, shared);
            }
        }
    }

    pub(super) fn trim(&mut self) {
        self.queue.shrink_to_fit();
    }

    /// The oldest read, if an answer of `size` bytes may start now.
    fn answerable(&mut self, size: usize) -> Result<&mut Read> {
        let read = self.queue.front_mut();
        (read.filter(|read| read.size == size && !read.has_data)).ok_or(Error::Protocol)
    }

    pub(super) fn on_value(
        &mut self,
        bytes: &[u8],
        flushes: &mut Flushes,
        shared: &Shared,
    ) -> Result<()> {
        let read = self.answerable(bytes.len())?;
        read.fill(bytes)?;
        if let Some(operation) = read.operation.take() {
            match read.into {
                Destination::Bytes => shared.host.complete_with_bytes(operation, bytes),
                Destination::Number => {
                    let mut word = [0; 8];
                    word[..bytes.len()].copy_from_slice(bytes);
                    let old = u64::from_le_bytes(word);
                    shared.host.complete_with_value(operation, old);
                }
                Destination::Pieces(_) => shared.host.complete(operation, Ok(())),
            }
        }
        self.retire(flushes);
        Ok(())
    }

    pub(super) fn on_data(&mut self, size: usize) -> Result<()> {
        if size <= MAX_VALUE {
            return Err(Error::Protocol);
        }
        self.answerable(size)?.has_data = true;
        Ok(())
    }

    /// Ends the oldest read, and tells whose it was.
    pub(super) fn on_done(
        &mut self,
        result: Result<()>,
        flushes: &mut Flushes,
        shared: &Shared,
    ) -> Result<EndpointId> {
        let read = self.queue.front_mut();
        let read = (read.filter(|read| read.has_data || result.is_err())).ok_or(Error::Protocol)?;
        shared.complete(read.operation.take(), result);
        let endpoint = read.endpoint;
        self.retire(flushes);
        Ok(endpoint)
    }

    fn retire(&mut self, flushes: &mut Flushes) {
        self.queue.pop_front();
        if self.queue.is_empty() {
            self.fenced = false;
            flushes.on_all_reads_answered();
        }
    }
}
