//! How many operations, or unread completions, a queue may have.

use std::cell::Cell;

use ucrux_uct::{Error, Result};

use crate::headroom;

/// The default size of a worker's queues. Few machines have the memory for as many operations.
pub(crate) const MAX_QUEUE: usize = 1 << 28;
/// How many places a queue has before memory is first checked.
const FIRST_PLACES: usize = 1024;
/// More places than any queue has.
const SUSPENSION: isize = 2 * MAX_QUEUE as isize;
/// What the tables that hold an operation may take for each when they double.
pub(crate) const GROWTH_PER_OPERATION: usize = 768;

/// The places of a queue. They are granted in steps, each of which checks that there is memory, so that
/// the usual call needs one comparison.
pub(crate) struct Quota {
    left: Cell<isize>,
    granted: Cell<usize>,
    limit: usize,
}

impl Quota {
    pub(crate) fn new(limit: usize) -> Self {
        let granted = limit.min(FIRST_PLACES);
        Self {
            left: Cell::new(granted as isize),
            granted: Cell::new(granted),
            limit,
        }
    }

    /// If not, [`make_room`](Self::make_room) may still succeed.
    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.left.get() > 0
    }

    pub(crate) fn has_room_for(&self, count: isize) -> bool {
        self.left.get() >= count
    }

    #[inline(always)]
    pub(crate) fn make_room(&self) -> Result<()> {
        match self.has_room() {
            true => Ok(()),
            false => self.grant_more(),
        }
    }

    #[cold]
    fn grant_more(&self) -> Result<()> {
        let used = self.used();
        if used >= self.limit {
            // A program waits for room in a queue that it has sized. It would not expect to at this limit.
            if self.limit == MAX_QUEUE {
                tracing::error!("a worker's queue holds at most {MAX_QUEUE} unfinished operations");
                return Err(Error::LimitReached);
            }
            return Err(Error::NoResource);
        }
        let granted = (used + used / 8).min(self.limit);
        headroom::ensure(granted.saturating_mul(GROWTH_PER_OPERATION))?;
        self.granted.set(granted);
        self.left.set((granted - used) as isize);
        Ok(())
    }

    /// It may go past the limit.
    #[inline(always)]
    pub(crate) fn take(&self) {
        self.left.update(|left| left - 1);
    }

    #[inline(always)]
    pub(crate) fn give_back(&self) {
        self.left.update(|left| left + 1);
    }

    pub(crate) fn used(&self) -> usize {
        self.granted.get().wrapping_sub_signed(self.left.get())
    }

    /// Makes [`has_room`](Self::has_room) false until [`resume`](Self::resume), before which nobody may
    /// make room.
    pub(crate) fn suspend(&self) {
        self.grant(-SUSPENSION);
    }

    pub(crate) fn resume(&self) {
        self.grant(SUSPENSION);
    }

    fn grant(&self, places: isize) {
        self.left.update(|left| left + places);
        (self.granted).update(|granted| granted.wrapping_add_signed(places));
    }

    /// Leaves no room, ever.
    pub(crate) fn close(&mut self) {
        self.left.update(|left| left - self.granted.take() as isize);
        self.limit = 0;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chosen_size_is_exact_and_means_back_pressure() {
        let quota = Quota::new(5000);
        while quota.make_room().is_ok() {
            quota.take();
        }
        assert_eq!(
            (quota.used(), quota.make_room()),
            (5000, Err(Error::NoResource))
        );
        quota.give_back();
        assert_eq!(quota.make_room(), Ok(()));
    }

    #[test]
    fn the_default_size_is_a_limit_and_not_a_wait() {
        let quota = Quota::new(MAX_QUEUE);
        quota.granted.set(MAX_QUEUE);
        quota.left.set(0);
        assert_eq!(quota.make_room(), Err(Error::LimitReached));
    }
}
