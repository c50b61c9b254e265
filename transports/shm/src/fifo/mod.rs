//! A receiver's FIFO: cells that all its senders share, so that its size does not depend on theirs.
//!
//! A sender claims any free cell by writing its own name as the cell's owner, fills it, and pushes it
//! on a stack whose top is in the [`Bell`]. The receiver takes the whole stack at once and reverses
//! it. No cell has a place in line before it is whole, so a sender that is paused or killed in
//! mid-write keeps only that cell, until it goes on or the receiver finds its owner dead.

mod reader;
#[cfg(test)]
mod tests;

use std::sync::atomic::Ordering::Relaxed;

pub(crate) use reader::Reader;
use ucrux_uct::AmId;

use crate::{
    bell::{Bell, Link},
    word::Word,
};

/// What a cell holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Content {
    Message(AmId, usize),
    /// The sender's later messages are in the ring with this key.
    Ring(usize),
    /// The sender gave up after its claim. Only the receiver frees cells, since it alone knows who
    /// waits for one.
    Nothing,
}

/// A cell's first word: a number in the high half, the link to the cell before it, and a kind.
#[derive(Clone, Copy)]
struct Header(u64);

impl Header {
    const RING: u16 = 0x100;
    const NOTHING: u16 = 0x101;

    #[inline]
    fn new(content: Content, link: Link) -> Self {
        let (kind, number) = match content {
            Content::Message(id, len) => (id.get().into(), len),
            Content::Ring(key) => (Self::RING, key),
            Content::Nothing => (Self::NOTHING, 0),
        };
        Self((number as u64) << 32 | u64::from(link) << 16 | u64::from(kind))
    }

    fn link(self) -> Link {
        (self.0 >> 16) as Link
    }

    fn content(self) -> Content {
        match (self.0 as u16, (self.0 >> 32) as usize) {
            (Self::RING, key) => Content::Ring(key),
            (id, len) if id < AmId::COUNT.into() => Content::Message(AmId::new(id as u8), len),
            _ => Content::Nothing,
        }
    }
}

/// A FIFO's storage, and a sender's steps on it.
pub(crate) trait Cells {
    type Word: Word;

    fn bell(&self) -> &Bell<Self::Word>;

    /// For each cell, who has claimed it; zero while it is free.
    fn owners(&self) -> &[Self::Word];

    fn header(&self, cell: usize) -> &Self::Word;

    /// Takes the first free one of `cells`.
    #[inline]
    fn claim(&self, mut cells: impl Iterator<Item = usize>, owner: u64) -> Option<usize> {
        cells.find(|&cell| self.owners()[cell].claim(owner))
    }

    fn has_free(&self, mut cells: impl Iterator<Item = usize>) -> bool {
        cells.any(|cell| self.owners()[cell].load(Relaxed) == 0)
    }

    /// Hands over a claimed cell, whose payload is written.
    #[inline]
    fn publish(&self, cell: usize, content: Content) {
        let link = |link| (self.header(cell)).store(Header::new(content, link).0, Relaxed);
        self.bell().push(cell as Link + 1, link);
    }
}
