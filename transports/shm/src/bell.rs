//! How senders get a receiver's attention.

use std::{
    cell::Cell,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use crate::word::{Lone, Word};

/// Rings share the bell's low bits: a ring's is its key's remainder by this.
pub(crate) const GROUPS: usize = 32;
const WANTS_ROOM: u64 = 1 << GROUPS;
const LINK_SHIFT: u32 = 48;

/// One more than the index of a cell of the FIFO, or zero for none.
pub(crate) type Link = u16;

/// One per receiver, shared with all its senders. It starts as zero.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Bell<W> {
    /// All news are in one word, so that a receiver watches only that, and hears them in order.
    news: Lone<W>,
    /// While the receiver sleeps, a number that is new for each sleep; otherwise zero.
    sleep: Lone<W>,
}

/// What has happened since the bell was last answered.
#[derive(Clone, Copy)]
pub(crate) struct News(u64);

impl News {
    /// The groups whose rings to look at.
    pub(crate) fn groups(self) -> impl Iterator<Item = usize> {
        let mut bits = self.0 as u32;
        std::iter::from_fn(move || {
            let group = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some(group)
        })
    }

    /// Whether a sender waits to hear that cells are free.
    pub(crate) fn wants_room(self) -> bool {
        self.0 & WANTS_ROOM != 0
    }

    pub(crate) fn newest_cell(self) -> Link {
        (self.0 >> LINK_SHIFT) as Link
    }
}

/// A sender's note of the last sleep that it ended. Each sender wakes the receiver once per sleep: if
/// one woke it for all, pausing that one at the wrong moment would silence the others.
#[derive(Default)]
pub(crate) struct LastSleep(Cell<u64>);

/// The sender's side. Ask [`must_wake`](Self::must_wake) after each of the others.
impl<W: Word> Bell<W> {
    pub(crate) fn ring(&self, key: usize) {
        self.news.0.fetch_or(1 << (key % GROUPS), Release);
    }

    /// Look for room once more before sleeping.
    pub(crate) fn ask_for_room(&self) {
        self.news.0.fetch_or(WANTS_ROOM, Release);
    }

    /// Makes `cell` the newest, after `link` has recorded in it the one that was.
    #[inline]
    pub(crate) fn push(&self, cell: Link, link: impl Fn(Link)) {
        // Guessing that the receiver has kept up takes its cache line in one step.
        let mut old = 0;
        loop {
            link(News(old).newest_cell());
            let new = old & ((1 << LINK_SHIFT) - 1) | u64::from(cell) << LINK_SHIFT;
            match self.news.0.compare_exchange(old, new, Release) {
                Ok(_) => return,
                Err(found) => old = found,
            }
        }
    }

    #[inline]
    pub(crate) fn must_wake(&self, last: &LastSleep) -> bool {
        W::full_fence();
        let sleep = self.sleep.0.load(Relaxed);
        sleep != 0 && last.0.replace(sleep) != sleep
    }
}

/// The receiver's side.
impl<W: Word> Bell<W> {
    /// The word that is zero unless it is rung.
    pub(crate) fn word(&self) -> &W {
        &self.news.0
    }

    #[inline]
    pub(crate) fn is_rung(&self) -> bool {
        self.news.0.load(Relaxed) != 0
    }

    /// Silences it.
    pub(crate) fn answer(&self) -> News {
        News(self.news.0.swap(0, Acquire))
    }

    /// Announces the receiver's `count`th sleep, from 1. False if the bell has rung meanwhile.
    #[must_use]
    pub(crate) fn fall_asleep(&self, count: u64) -> bool {
        self.sleep.0.store(count, Relaxed);
        W::full_fence();
        !self.is_rung()
    }

    pub(crate) fn wake_up(&self) {
        if self.sleep.0.load(Relaxed) != 0 {
            self.sleep.0.store(0, Relaxed);
        }
    }
}
