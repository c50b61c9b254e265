//! Finding work that has stalled, so that a probe can follow it.
//!
//! A target asks again for a lost packet only when a later one arrives. Without one, the initiator
//! waits for its timeout, which is long so that a connection outlasts an outage.

use std::time::{Duration, Instant};

const CHECK_PERIOD: Duration = Duration::from_millis(500);

/// A busy DCI's newest work request.
#[derive(Clone, Copy)]
struct Newest {
    index: u16,
    is_probe: bool,
}

pub(super) struct Stalls {
    next_check: Instant,
    /// For each DCI, as of the last check.
    seen: Box<[Option<Newest>]>,
}

impl Stalls {
    pub(super) fn new(dcis: usize, now: Instant) -> Self {
        Self {
            next_check: now,
            seen: vec![None; dcis].into(),
        }
    }

    /// Starts a check if one is due, and tells whether it did.
    pub(super) fn start_check(&mut self, now: Instant) -> bool {
        let is_due = now >= self.next_check;
        if is_due {
            self.next_check = now + CHECK_PERIOD;
        }
        is_due
    }

    /// Takes the index of a DCI's newest work request, or `None` if it is idle. Tells whether that has
    /// been in flight since the last check, and is no probe.
    pub(super) fn needs_probe(&mut self, dci: usize, newest: Option<u16>) -> bool {
        if let Some(seen) = self.seen[dci].filter(|it| Some(it.index) == newest) {
            return !seen.is_probe;
        }
        let is_probe = false;
        self.seen[dci] = newest.map(|index| Newest { index, is_probe });
        false
    }

    /// Notes that a DCI's newest work request, at `index`, is a probe.
    pub(super) fn note_probe(&mut self, dci: usize, index: u16) {
        let is_probe = true;
        self.seen[dci] = Some(Newest { index, is_probe });
    }
}
