//! The pieces of a transfer, and how far it has come.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use crate::wire;

/// One piece of a list that is put or got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Its offset in the buffer.
    pub local: usize,
    /// Its offset from the remote place.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

impl Page {
    /// A page with the given values.
    #[inline]
    pub const fn new(local: usize, remote: u64, len: usize) -> Self {
        Self { local, remote, len }
    }

    pub(crate) fn piece(self) -> wire::Piece {
        wire::Piece {
            offset: self.remote.into(),
            len: (self.len as u64).into(),
        }
    }
}

/// A page, and an offset in it.
pub(crate) type Cursor = (usize, usize);

/// Pages that are not empty, with a cursor.
#[derive(Clone, Default)]
pub(crate) struct Pages {
    list: SmallVec<[Page; 1]>,
    /// The cursor's page, and its offset in that.
    index: usize,
    offset: usize,
}

impl Pages {
    pub(crate) fn new(mut list: SmallVec<[Page; 1]>) -> Self {
        list.retain(|page| page.len > 0);
        let (index, offset) = (0, 0);
        Self {
            list,
            index,
            offset,
        }
    }

    pub(crate) fn one(page: Page) -> Self {
        Self::new(smallvec![page])
    }

    /// Every page, wherever the cursor is.
    pub(crate) fn all(&self) -> &[Page] {
        &self.list
    }

    pub(crate) fn total(&self) -> usize {
        (self.list.iter()).fold(0, |sum, page| sum.saturating_add(page.len))
    }

    /// From the lowest remote offset to the highest.
    pub(crate) fn extent(&self) -> Range<u64> {
        let end = |page: &Page| page.remote.saturating_add(page.len as u64);
        let start = self.list.iter().map(|page| page.remote).min();
        start.unwrap_or(0)..self.list.iter().map(end).max().unwrap_or(0)
    }

    #[inline]
    pub(crate) fn is_done(&self) -> bool {
        self.index == self.list.len()
    }

    /// The rest of the cursor's page, up to `most` bytes.
    #[inline]
    pub(crate) fn peek(&self, most: usize) -> Option<Page> {
        let page = self.list.get(self.index).filter(|_| most > 0)?;
        let (local, remote) = (page.local + self.offset, page.remote + self.offset as u64);
        Some(Page::new(local, remote, most.min(page.len - self.offset)))
    }

    /// Moves the cursor past `len` of the bytes that [`peek`](Self::peek) gave.
    #[inline]
    pub(crate) fn advance(&mut self, len: usize) {
        self.offset += len;
        if self.offset == self.list[self.index].len {
            (self.index, self.offset) = (self.index + 1, 0);
        }
    }

    #[inline]
    pub(crate) fn take(&mut self, most: usize) -> Option<Page> {
        self.peek(most).inspect(|page| self.advance(page.len))
    }

    /// Where the cursor is, for [`rewind`](Self::rewind).
    pub(crate) fn mark(&self) -> Cursor {
        (self.index, self.offset)
    }

    pub(crate) fn rewind(&mut self, mark: Cursor) {
        (self.index, self.offset) = mark;
    }
}
