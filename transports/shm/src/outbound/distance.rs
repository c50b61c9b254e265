//! Whether a ring's receiver runs on a core that shares a cache with the sender's.
//!
//! Threads move, and a virtual machine hides where its processors are. So the sender times a cache miss
//! now and then.

use std::time::{Duration, Instant};

/// On an AMD Zen 5, a hop of two misses takes about 45 ns within one cache, and 180 between two.
const NEAR: Duration = Duration::from_nanos(55);
/// The bytes of records from one timing to the next.
const INTERVAL: u64 = 32 << 10;

#[derive(Default)]
pub(super) struct Distance {
    timed_at: u64,
}

impl Distance {
    /// Tells whether the receiver is near, if a timing is due at `position`. `read` loads a word that
    /// the receiver writes, and tells whether that has changed; otherwise there was no miss to time.
    #[inline]
    pub(super) fn is_near(&mut self, position: u64, read: impl FnOnce() -> bool) -> Option<bool> {
        self.is_near_by(Instant::now, position, read)
    }

    #[inline]
    fn is_near_by(
        &mut self,
        now: impl Fn() -> Instant,
        position: u64,
        read: impl FnOnce() -> bool,
    ) -> Option<bool> {
        if position - self.timed_at < INTERVAL {
            return None;
        }
        self.timed_at = position;
        let (before, start) = (now(), now());
        read().then(|| {
            let (took, clock_cost) = (now() - start, start - before);
            took < clock_cost + NEAR
        })
    }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_due_read_of_a_new_value_is_judged_without_the_clock_s_own_cost() {
        let (mut distance, time) = (Distance::default(), Cell::new(Instant::now()));
        let pass = |nanos| time.replace(time.get() + Duration::from_nanos(nanos));
        let mut judge = |position, nanos, is_new| {
            let read = || {
                pass(nanos);
                is_new
            };
            distance.is_near_by(|| pass(100), position, read)
        };
        assert_eq!(judge(INTERVAL - 1, 25, true), None);
        assert_eq!(judge(INTERVAL, 25, true), Some(true));
        assert_eq!(judge(INTERVAL + 1, 25, true), None);
        assert_eq!(judge(2 * INTERVAL, 90, true), Some(false));
        assert_eq!(judge(3 * INTERVAL, 1, false), None);
    }
}
