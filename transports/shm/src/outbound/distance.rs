//! Whether a ring's receiver runs on a core that shares a cache with the sender's.
//!
//! Threads move, and a virtual machine hides where its processors are. So the sender times a cache miss
//! now and then.

use std::time::{Duration, Instant};

/// A miss takes less than half of this within one cache, and about twice this between two.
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
    pub(super) fn time(&mut self, position: u64, read: impl FnOnce() -> bool) -> Option<bool> {
        if position - self.timed_at < INTERVAL {
            return None;
        }
        self.timed_at = position;
        let (before, start) = (Instant::now(), Instant::now());
        let clock_cost = || start - before;
        read().then(|| start.elapsed() < clock_cost() + NEAR)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_due_read_of_a_new_value_counts() {
        let mut distance = Distance::default();
        assert_eq!(distance.time(INTERVAL - 1, || unreachable!()), None);
        assert_eq!(distance.time(INTERVAL, || false), None);
        assert_eq!(distance.time(INTERVAL + 1, || unreachable!()), None);
        assert!(distance.time(2 * INTERVAL, || true).is_some());
    }
}
