//! Gets and fetching atomics that await their answers.

use smallvec::SmallVec;
use ucrux_uct::{
    Error, Result, Span,
    transport::{EndpointId, Operation},
};

use super::{Session, Shared};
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
    pub(super) endpoint: EndpointId,
    pub(super) size: usize,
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

    pub(super) fn fail(&mut self, cause: Error, shared: &Shared) {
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

impl Session {
    /// The oldest read, if an answer of `size` bytes may start now.
    fn answerable(&mut self, size: usize) -> Result<&mut Read> {
        let read = self.reads.front_mut();
        (read.filter(|read| read.size == size && !read.has_data)).ok_or(Error::Protocol)
    }

    pub(super) fn on_value(&mut self, bytes: &[u8], shared: &Shared) -> Result<()> {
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
        self.retire_read();
        Ok(())
    }

    pub(super) fn on_data(&mut self, size: usize) -> Result<()> {
        if size <= MAX_VALUE {
            return Err(Error::Protocol);
        }
        self.answerable(size)?.has_data = true;
        Ok(())
    }

    pub(super) fn on_done(&mut self, result: Result<()>, shared: &Shared) -> Result<()> {
        let read = self.reads.front_mut();
        let read = (read.filter(|read| read.has_data || result.is_err())).ok_or(Error::Protocol)?;
        shared.complete(read.operation.take(), result);
        let endpoint = read.endpoint;
        self.retire_read();
        if let Err(cause) = result {
            self.fail_endpoint(endpoint, cause, shared);
        }
        Ok(())
    }

    fn retire_read(&mut self) {
        self.reads.pop_front();
        if self.reads.is_empty() {
            self.fenced = false;
            self.flushes.on_all_reads_answered();
        }
    }
}
