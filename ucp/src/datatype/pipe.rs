//! Device bytes as a stream through pinned host chunks, for transports that cannot reach them.
//!
//! The device fills or drains one chunk while the processor works on the next. It is by far the
//! faster of the two, so a wait for it is short and rare, and is made on the spot.

use std::{collections::VecDeque, rc::Rc};

use ucrux_uct::{Access, Error, Result, Span};

use super::{CHUNK, Chunk, Pages, Stager, Staging, stager::Window};
use crate::Buffer;

/// The bytes of some pages of device memory, in order. It is either read or written.
pub(super) struct Pipe {
    stager: Rc<Stager>,
    window: Window,
    /// Their local offsets are in the window.
    pages: Pages,
    /// Oldest first.
    chunks: VecDeque<Chunk>,
    depth: usize,
}

impl Pipe {
    /// A pipe over `pages` of `buffer`, if there are any and it is one piece of device memory. With a
    /// `depth` of one, the device is never at work between two calls.
    pub(super) fn over(
        buffer: &mut Buffer,
        pages: &Pages,
        staging: &mut Staging,
        depth: usize,
    ) -> Result<Option<Box<Self>>> {
        if !buffer.is_on_device() || !buffer.is_contiguous() || pages.is_done() {
            return Ok(None);
        }
        staging.count += 1;
        let stager = staging.stager(buffer.memory_type())?;
        Ok(Some(Box::new(Self {
            window: stager.window(buffer.share(0..buffer.len()))?,
            stager,
            pages: pages.clone(),
            chunks: VecDeque::new(),
            depth,
        })))
    }

    /// A chunk for the stream's next pages.
    fn plan(&mut self) -> Result<Chunk> {
        let mut chunk = self.stager.chunk()?;
        while chunk.pieces.len() < self.stager.max_pieces()
            && let Some(page) = self.pages.take(CHUNK - chunk.len)
        {
            chunk.add(page.local, page.len);
        }
        Ok(chunk)
    }

    /// The stream's next bytes, of which there must be some.
    pub(super) fn peek(&mut self) -> Result<Span<'_>> {
        while self.chunks.len() < self.depth && !self.pages.is_done() {
            let chunk = self.plan()?;
            self.stager.start(Access::READ, &chunk, &self.window)?;
            self.chunks.push_back(chunk);
        }
        let chunk = self.chunks.front().ok_or(Error::OutOfRange)?;
        self.stager.wait(chunk)?;
        chunk.region.span(chunk.used..chunk.len)
    }

    /// Passes over `len` of the bytes that [`peek`](Self::peek) gave.
    pub(super) fn consume(&mut self, len: usize) -> Result<()> {
        let is_spent = |chunk: &mut Chunk| {
            chunk.used += len;
            chunk.used == chunk.len
        };
        let spent = self.chunks.pop_front_if(is_spent);
        spent.map_or(Ok(()), |chunk| self.stager.recycle(chunk))
    }

    /// Appends to the stream. With its last byte, all of it is on the device.
    pub(super) fn push(&mut self, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            if self
                .chunks
                .back()
                .is_none_or(|chunk| chunk.used == chunk.len)
            {
                self.retire_all_but(self.depth - 1)?;
                let chunk = self.plan()?;
                self.chunks.push_back(chunk);
            }
            let chunk = self.chunks.back_mut().filter(|chunk| chunk.len > 0);
            let chunk = chunk.ok_or(Error::OutOfRange)?;
            let (now, later) = bytes.split_at(bytes.len().min(chunk.len - chunk.used));
            chunk.region.write(chunk.used, now)?;
            (chunk.used, bytes) = (chunk.used + now.len(), later);
            if chunk.used == chunk.len {
                self.stager.start(Access::WRITE, chunk, &self.window)?;
                if self.pages.is_done() {
                    self.retire_all_but(0)?;
                }
            }
        }
        Ok(())
    }

    fn retire_all_but(&mut self, kept: usize) -> Result<()> {
        let retired = self.chunks.drain(..self.chunks.len().saturating_sub(kept));
        let results: Vec<_> = retired.map(|chunk| self.stager.recycle(chunk)).collect();
        results.into_iter().collect()
    }
}

/// The device memory is its owner's again once the pipe is gone.
impl Drop for Pipe {
    fn drop(&mut self) {
        let _ = self.retire_all_but(0);
    }
}
