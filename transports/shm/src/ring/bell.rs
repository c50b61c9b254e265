//! How the producers of signalled rings get their consumer's attention.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::{medium::Lone, record::Word};

/// One per consumer, shared with all its producers. It starts as zero.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Bell<W> {
    /// A bit for each of 64 groups of rings.
    rung: Lone<W>,
    /// While the consumer sleeps, a number that is new for each sleep; otherwise zero.
    sleep: Lone<W>,
}

impl<W: Word> Bell<W> {
    pub(crate) const GROUPS: usize = u64::BITS as usize;

    /// Rings for `group`, and tells whether to wake the consumer. `last_sleep` is the producer's
    /// own note, so each producer wakes it once per sleep. If one woke it for all, pausing that one
    /// at the wrong moment would silence the others.
    #[must_use]
    pub(crate) fn ring(&self, group: u8, last_sleep: &mut u64) -> bool {
        let bit = 1 << (usize::from(group) % Self::GROUPS);
        self.rung.0.fetch_or(bit, Release);
        W::full_fence();
        let sleep = self.sleep.0.load(Relaxed);
        sleep != 0 && std::mem::replace(last_sleep, sleep) != sleep
    }

    /// The word that is zero unless it is rung.
    pub(crate) fn rung(&self) -> &W {
        &self.rung.0
    }

    #[inline]
    pub(crate) fn is_rung(&self) -> bool {
        self.rung.0.load(Relaxed) != 0
    }

    /// Silences the bell, and returns the groups whose rings to look at.
    pub(crate) fn answer(&self) -> impl Iterator<Item = usize> + use<W> {
        let mut bits = self.rung.0.swap(0, Acquire);
        std::iter::from_fn(move || {
            let group = (bits != 0).then(|| bits.trailing_zeros() as usize)?;
            bits &= bits - 1;
            Some(group)
        })
    }

    /// Announces the consumer's `count`th sleep, from 1. False if the bell has rung meanwhile.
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
