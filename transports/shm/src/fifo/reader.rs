//! The receiving end of a FIFO.

use std::{
    collections::VecDeque,
    sync::atomic::Ordering::{Relaxed, Release},
};

use super::{Cells, Content, Header};
use crate::{bell::News, word::Word};

pub(crate) struct Reader {
    /// Cells that were taken from the bell, oldest first.
    backlog: VecDeque<(u16, Content)>,
    /// Cells that have left the backlog, and whose bytes a handler may still be reading.
    lent: Vec<u16>,
    /// Whether each cell is in either.
    is_held: Box<[bool]>,
    popped: u64,
    /// Whether a sender has asked to hear of free cells, and whether some were freed just now.
    owes_room: bool,
    has_freed: bool,
}

impl Reader {
    pub(crate) fn new(cells: usize) -> Self {
        Self {
            backlog: VecDeque::with_capacity(cells),
            lent: Vec::with_capacity(cells),
            is_held: vec![false; cells].into(),
            popped: 0,
            owes_room: false,
            has_freed: false,
        }
    }

    /// Adds the cells that `news` announce to the backlog. False if their links make no sense.
    #[must_use]
    pub(crate) fn take(&mut self, cells: &impl Cells, news: News) -> bool {
        self.owes_room |= news.wants_room();
        let (first, mut link) = (self.backlog.len(), news.newest_cell());
        while let Some(cell) = link.checked_sub(1)
            && let Some(is_held @ false) = self.is_held.get_mut(usize::from(cell))
        {
            *is_held = true;
            // It is read only once, so a peer cannot change a length after its check.
            let header = Header(cells.header(cell.into()).load(Relaxed));
            self.backlog.push_back((cell, header.content()));
            link = header.link();
        }
        let end = self.backlog.len();
        (0..(end - first) / 2).for_each(|at| self.backlog.swap(first + at, end - 1 - at));
        link == 0
    }

    #[inline]
    pub(crate) fn has_backlog(&self) -> bool {
        !self.backlog.is_empty()
    }

    /// The oldest cell, which stays as it is until [`free_lent`](Self::free_lent).
    #[inline]
    pub(crate) fn pop(&mut self) -> Option<(usize, Content)> {
        let (cell, content) = self.backlog.pop_front()?;
        self.lent.push(cell);
        self.popped += 1;
        Some((cell.into(), content))
    }

    /// How many cells were ever taken.
    pub(crate) fn taken(&self) -> u64 {
        self.popped + self.backlog.len() as u64
    }

    pub(crate) fn popped(&self) -> u64 {
        self.popped
    }

    #[inline]
    pub(crate) fn has_lent(&self) -> bool {
        !self.lent.is_empty()
    }

    /// Whether it holds any cell.
    #[inline]
    pub(crate) fn is_busy(&self) -> bool {
        self.has_backlog() || self.has_lent()
    }

    /// Afterwards answer the bell if it is rung, and then ask [`must_announce_room`](Self::must_announce_room).
    pub(crate) fn free_lent<C: Cells>(&mut self, cells: &C) {
        for cell in self.lent.drain(..).map(usize::from) {
            self.is_held[cell] = false;
            cells.owners()[cell].store(0, Release);
        }
        self.has_freed = true;
        // Either a sender that asks for room sees these cells, or this side sees its wish.
        C::Word::full_fence();
    }

    /// Whether to wake the senders that wait for cells.
    pub(crate) fn must_announce_room(&mut self) -> bool {
        std::mem::take(&mut self.has_freed) && std::mem::take(&mut self.owes_room)
    }

    pub(crate) fn owes_room(&self) -> bool {
        self.owes_room
    }

    /// The cells that senders are writing or have just published, each with its owner.
    pub(crate) fn claimed(&self, cells: &impl Cells) -> impl Iterator<Item = (usize, u64)> {
        let owners = cells.owners().iter().map(|it| it.load(Relaxed)).enumerate();
        owners.filter(|&(cell, owner)| owner != 0 && !self.is_held[cell])
    }

    /// Has a dead sender's cell freed with the lent ones, unless it was published, and tells whether
    /// it will be. The bell must have been answered since the death.
    pub(crate) fn reclaim(&mut self, cell: usize) -> bool {
        let is_unpublished = !std::mem::replace(&mut self.is_held[cell], true);
        self.lent.extend(is_unpublished.then_some(cell as u16));
        is_unpublished
    }
}
