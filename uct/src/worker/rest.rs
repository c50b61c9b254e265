//! Progress calls that poll no driver.

use std::cell::Cell;

/// A stretch of calls in which each of a worker's interfaces is resting or watched. Counting them once
/// for all makes a quiet interface cost nothing.
#[derive(Default)]
pub(crate) struct Rest {
    /// How many calls it was given, and how many of those are left.
    calls: Cell<i32>,
    left: Cell<i32>,
    /// By how many it may be [extended](Self::extend).
    more: Cell<u32>,
}

impl Rest {
    pub(super) fn start(&self, calls: u32, more: u32) {
        self.calls.set(calls as i32);
        self.left.set(calls as i32);
        self.more.set(more.min(1 << 30));
    }

    #[inline]
    pub(super) fn can_extend(&self, calls: u32) -> bool {
        self.more.get() >= calls
    }

    #[inline]
    pub(super) fn extend(&self, calls: u32) {
        self.more.update(|more| more - calls);
        self.calls.update(|given| given + calls as i32);
        self.left.update(|left| left + calls as i32);
    }

    /// Counts a call, and tells whether the rest covers it. If not, [finish](Self::finish) the rest.
    #[inline(always)]
    pub(super) fn covers_call(&self) -> bool {
        self.left.update(|left| left.wrapping_sub(1));
        self.left.get() >= 0
    }

    /// Makes it cover no more calls.
    #[inline]
    pub(crate) fn end(&self) {
        self.calls.update(|calls| calls - self.left.take());
        self.more.set(0);
    }

    /// Forgets the call that it did not cover, in a worker that never starts one.
    #[inline(always)]
    pub(super) fn forget_call(&self) {
        self.left.set(0);
    }

    /// Ends it, and returns how many calls it has counted, which is at least this one.
    #[inline]
    pub(super) fn finish(&self) -> u32 {
        self.end();
        self.calls.take().max(1) as u32
    }
}
