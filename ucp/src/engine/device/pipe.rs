//! Device bytes as a stream through pinned host chunks, for transports that cannot reach them.
//!
//! The device fills or drains one chunk while the processor works on the next. It is by far the
//! faster of the two, so a wait for it is short and rare, and is made on the spot.

use std::{cell::RefCell, collections::VecDeque, rc::Rc, task::Poll};

use ucrux_uct::{
    self as uct, Access, Error, Md, Memory, MemoryType, Piece, Result, SetupError, Span,
};

use crate::engine::transfer::{Cursor, Pages};

pub(super) const CHUNK: usize = 512 << 10;
/// Idle chunks that stay pinned.
const MAX_SPARE: usize = 8;

/// A worker's copies between host and device. It has a progress engine of its own, so that it can
/// be waited for inside the worker's callbacks.
pub(super) struct Stager {
    endpoint: uct::Endpoint,
    iface: uct::Iface,
    worker: uct::Worker,
    spare: RefCell<Vec<Chunk>>,
}

/// Pinned bytes, and where on the device each piece of them belongs.
pub(super) struct Chunk {
    pub(super) region: uct::Region,
    pub(super) pieces: Vec<Piece>,
    /// How many bytes the pieces have, and how many of those the processor has dealt with.
    pub(super) len: usize,
    used: usize,
    done: uct::Completion,
}

impl Chunk {
    pub(super) fn add(&mut self, remote: usize, len: usize) {
        match self.pieces.last_mut() {
            Some(last) if last.remote + last.len == remote => last.len += len,
            _ => self.pieces.push(Piece {
                local: self.len,
                remote,
                len,
            }),
        }
        self.len += len;
    }
}

/// Device memory that the stager can copy.
pub(super) struct Window {
    key: uct::RemoteKey,
    _region: uct::Region,
}

impl Stager {
    pub(super) fn open(context: &uct::Context, md: &Md) -> Result<Self, SetupError> {
        let worker = uct::Worker::new(context)?;
        let iface = worker.open_iface(md)?;
        Ok(Self {
            endpoint: iface.connect(iface.address())?,
            iface,
            worker,
            spare: RefCell::default(),
        })
    }

    pub(super) fn max_pieces(&self) -> usize {
        self.iface.attributes().max_list
    }

    pub(super) fn window(&self, memory: Memory) -> Result<Window> {
        let md = self.iface.md();
        let region = md
            .register(memory, Access::READ | Access::WRITE)
            .map_err(report)?;
        Ok(Window {
            key: md.unpack_key(&region.pack_key()).map_err(report)?,
            _region: region,
        })
    }

    pub(super) fn chunk(&self) -> Result<Chunk> {
        let new = || {
            let region = self
                .iface
                .md()
                .allocate_as(MemoryType::Host, CHUNK, Access::empty());
            Ok(Chunk {
                region: region.map_err(report)?,
                pieces: Vec::new(),
                len: 0,
                used: 0,
                done: uct::Completion::new(),
            })
        };
        self.spare.borrow_mut().pop().map_or_else(new, Ok)
    }

    /// Starts to copy a chunk's pieces: to the device for `WRITE`, and from it for `READ`.
    pub(super) fn start(&self, right: Access, chunk: &Chunk, window: &Window) -> Result<()> {
        let (near, far, done) = (chunk.region.iov(..)?, window.key.at(0), Some(&chunk.done));
        loop {
            let started = match right {
                Access::WRITE => self.endpoint.put_list(near, far, &chunk.pieces, done),
                _ => self.endpoint.get_list(near, far, &chunk.pieces, done),
            };
            match started {
                Err(Error::NoResource) => self.worker.progress(),
                _ => return started.map(drop),
            };
        }
    }

    fn wait(&self, chunk: &Chunk) -> Result<()> {
        loop {
            match chunk.done.status() {
                Poll::Ready(result) => return result,
                Poll::Pending => self.worker.progress(),
            };
        }
    }

    /// Waits for a chunk's copy, and keeps the chunk for the next.
    pub(super) fn recycle(&self, mut chunk: Chunk) -> Result<()> {
        self.wait(&chunk)?;
        let mut spare = self.spare.borrow_mut();
        if spare.len() < MAX_SPARE {
            chunk.pieces.clear();
            (chunk.len, chunk.used) = (0, 0);
            spare.push(chunk);
        }
        Ok(())
    }
}

pub(super) fn report(error: SetupError) -> Error {
    tracing::warn!("cannot stage device memory: {error}");
    error.kind()
}

/// The bytes of some pages of device memory, in order. It is either read or written.
pub(in crate::engine) struct Pipe {
    stager: Rc<Stager>,
    window: Window,
    /// Their local offsets are in the window.
    pages: Pages,
    next: Cursor,
    /// Oldest first.
    chunks: VecDeque<Chunk>,
    depth: usize,
}

impl Pipe {
    /// With a `depth` of one, the device is never at work between two calls.
    pub(super) fn new(
        stager: Rc<Stager>,
        memory: Memory,
        pages: Pages,
        depth: usize,
    ) -> Result<Self> {
        Ok(Self {
            window: stager.window(memory)?,
            stager,
            pages,
            next: Cursor::default(),
            chunks: VecDeque::new(),
            depth,
        })
    }

    /// A chunk for the stream's next pages.
    fn plan(&mut self) -> Result<Chunk> {
        let mut chunk = self.stager.chunk()?;
        while chunk.pieces.len() < self.stager.max_pieces()
            && let Some(page) = self.next.take(&self.pages, CHUNK - chunk.len)
        {
            chunk.add(page.local, page.len);
        }
        Ok(chunk)
    }

    /// The stream's next bytes, of which there must be some.
    pub(in crate::engine) fn peek(&mut self) -> Result<Span<'_>> {
        while self.chunks.len() < self.depth && !self.next.is_at_end(&self.pages) {
            let chunk = self.plan()?;
            self.stager.start(Access::READ, &chunk, &self.window)?;
            self.chunks.push_back(chunk);
        }
        let chunk = self.chunks.front().ok_or(Error::OutOfRange)?;
        self.stager.wait(chunk)?;
        chunk.region.span(chunk.used..chunk.len)
    }

    /// Passes over `len` of the bytes that [`peek`](Self::peek) gave.
    pub(in crate::engine) fn consume(&mut self, len: usize) -> Result<()> {
        let is_spent = |chunk: &mut Chunk| {
            chunk.used += len;
            chunk.used == chunk.len
        };
        let spent = self.chunks.pop_front_if(is_spent);
        spent.map_or(Ok(()), |chunk| self.stager.recycle(chunk))
    }

    /// Appends to the stream. With its last byte, all of it is on the device.
    pub(in crate::engine) fn push(&mut self, mut bytes: &[u8]) -> Result<()> {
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
                if self.next.is_at_end(&self.pages) {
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
