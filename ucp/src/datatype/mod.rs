//! The seam between packets and buffers. Protocols see only a sequence of bytes, whether a buffer
//! is contiguous, a list or generic, and whether it is in host memory or a device's.

mod pages;
mod pipe;
mod stager;

pub use pages::Page;
pub(crate) use pages::{Cursor, Pages};
use pipe::Pipe;
pub(crate) use stager::{CHUNK, Chunk, Stager, Staging};
use ucrux_uct::{Error, Result, Span, Writer};
use zerocopy::IntoBytes;

use crate::{Buffer, wire};

/// How much of a generic buffer is packed at a time.
const BOUNCE: usize = 64 << 10;
/// One chunk for the device, and one for the processor.
const PIPE_DEPTH: usize = 2;

/// Reads pages of a buffer in order, for packets. Each call takes that same buffer.
pub(crate) struct Pack {
    pages: Pages,
    stage: Stage,
}

enum Stage {
    /// The processor reads the buffer where it is.
    InPlace,
    /// A copy of the next bytes, and how many of those are sent.
    Bounce(Vec<u8>, usize),
    Pipe(Box<Pipe>),
}

impl Pack {
    pub(crate) fn new(buffer: &mut Buffer, pages: Pages, staging: &mut Staging) -> Result<Self> {
        Self::with_depth(buffer, pages, staging, PIPE_DEPTH)
    }

    /// For memory that may be revoked between two calls, so that no device may be at work on it.
    pub(crate) fn without_read_ahead(
        buffer: &mut Buffer,
        pages: Pages,
        staging: &mut Staging,
    ) -> Result<Self> {
        Self::with_depth(buffer, pages, staging, 1)
    }

    fn with_depth(
        buffer: &mut Buffer,
        pages: Pages,
        staging: &mut Staging,
        depth: usize,
    ) -> Result<Self> {
        let stage = if buffer.is_in_place() {
            Stage::InPlace
        } else if let Some(pipe) = Pipe::over(buffer, &pages, staging, depth)? {
            Stage::Pipe(pipe)
        } else {
            staging.count += u64::from(buffer.is_on_device());
            Stage::Bounce(Vec::new(), 0)
        };
        Ok(Self { pages, stage })
    }

    /// For all of an eager message. Whatever can fail does so now, before its length is promised.
    pub(crate) fn eagerly(buffer: &mut Buffer, staging: &mut Staging) -> Result<Self> {
        staging.count += u64::from(buffer.is_on_device());
        let stage = match buffer.is_in_place() {
            true => Stage::InPlace,
            false => Stage::Bounce(buffer.read_start(buffer.len())?, 0),
        };
        let pages = Pages::one(Page::new(0, 0, buffer.len()));
        Ok(Self { pages, stage })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.pages.is_done()
    }

    /// The next bytes, which are at most `most`, and where they belong.
    #[inline]
    fn peek<'a>(&'a mut self, buffer: &'a mut Buffer, most: usize) -> Result<(Page, Span<'a>)> {
        let page = self.pages.peek(most).ok_or(Error::OutOfRange)?;
        let ready = match &mut self.stage {
            Stage::InPlace => buffer.span(page.local, page.len)?,
            Stage::Pipe(pipe) => pipe.peek()?,
            Stage::Bounce(bytes, used) => {
                if *used == bytes.len() {
                    let next = self.pages.peek(BOUNCE).unwrap_or(page);
                    bytes.resize(next.len, 0);
                    *used = bytes.len();
                    let len = buffer.read(next.local, bytes)?;
                    bytes.truncate(len);
                    *used = 0;
                }
                Span::of(&mut bytes[*used..])
            }
        };
        let len = page.len.min(ready.len());
        Ok((Page { len, ..page }, ready.slice(..len)?))
    }

    fn advance(&mut self, len: usize) -> Result<()> {
        self.pages.advance(len);
        match &mut self.stage {
            Stage::InPlace => {}
            Stage::Bounce(_, used) => *used += len,
            Stage::Pipe(pipe) => pipe.consume(len)?,
        }
        Ok(())
    }

    /// Where the next byte is read from, or zero if there is none.
    pub(crate) fn next_address(&mut self, buffer: &mut Buffer) -> Result<usize> {
        match self.is_done() {
            true => Ok(0),
            false => Ok(self.peek(buffer, 1)?.1.as_ptr().addr()),
        }
    }

    /// Appends as many bytes as fit, and returns how many.
    pub(crate) fn write(&mut self, buffer: &mut Buffer, writer: &mut Writer<'_>) -> Result<usize> {
        let room = writer.remaining();
        while !self.is_done() && writer.remaining() > 0 {
            let (page, bytes) = self.peek(buffer, writer.remaining())?;
            writer.put_span(bytes);
            self.advance(page.len)?;
        }
        Ok(room - writer.remaining())
    }

    /// Like [`write`](Self::write), with a [`wire::Piece`] before each run of bytes.
    pub(crate) fn write_pieces(
        &mut self,
        buffer: &mut Buffer,
        writer: &mut Writer<'_>,
    ) -> Result<()> {
        const HEAD: usize = size_of::<wire::Piece>();
        while !self.is_done() && writer.remaining() > HEAD {
            let (page, bytes) = self.peek(buffer, writer.remaining() - HEAD)?;
            writer.put(page.piece().as_bytes());
            writer.put_span(bytes);
            self.advance(page.len)?;
        }
        Ok(())
    }
}

/// Fills pages of a buffer in order, from packets. Each call takes that same buffer.
pub(crate) struct Unpack {
    pages: Pages,
    /// How many bytes it has taken, and has yet to.
    taken: usize,
    missing: usize,
    pipe: Option<Box<Pipe>>,
}

impl Unpack {
    pub(crate) fn new(buffer: &mut Buffer, pages: Pages, staging: &mut Staging) -> Result<Self> {
        Ok(Self {
            pipe: Pipe::over(buffer, &pages, staging, PIPE_DEPTH)?,
            taken: 0,
            missing: pages.total(),
            pages,
        })
    }

    pub(crate) fn is_done(&self) -> bool {
        self.missing == 0
    }

    /// Takes a peer's `bytes`, which must be the next ones, at `offset` of all that are expected.
    pub(crate) fn take(
        &mut self,
        buffer: &mut Buffer,
        offset: u64,
        mut bytes: &[u8],
    ) -> Result<()> {
        if offset != self.taken as u64 || bytes.len() > self.missing {
            return Err(Error::Protocol);
        }
        (self.taken, self.missing) = (self.taken + bytes.len(), self.missing - bytes.len());
        if let Some(pipe) = &mut self.pipe {
            return pipe.push(bytes);
        }
        while let Some(page) = self.pages.take(bytes.len()) {
            buffer.write(page.local, wire::take_bytes(&mut bytes, page.len)?)?;
        }
        Ok(())
    }
}
