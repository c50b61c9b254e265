//! Probing behind work that has stalled.
//!
//! A target asks again for a lost packet only when a later one arrives. Without one, the initiator
//! waits for its timeout, which is long so that a connection outlasts an outage.

use std::time::{Duration, Instant};

use super::Dc;
use crate::{
    driver::{Permit, Scheme},
    queue::Request,
};

const CHECK_PERIOD: Duration = Duration::from_millis(500);

pub(super) struct Stalls {
    next_check: Instant,
    /// For each DCI that was busy at the last check: its newest work request, and whether that is a
    /// probe.
    seen: Box<[Option<(u16, bool)>]>,
}

impl Stalls {
    pub(super) fn new(dcis: usize, now: Instant) -> Self {
        Self {
            next_check: now,
            seen: vec![None; dcis].into(),
        }
    }
}

impl Dc {
    /// Posts one probe on each DCI whose newest work request has been in flight since the last check.
    pub(super) fn probe_stalled_dcis(&mut self) {
        if self.resources.now < self.stalls.next_check {
            return;
        }
        self.stalls.next_check = self.resources.now + CHECK_PERIOD;
        for index in 0..self.pool.dcis.len() {
            let sq = &self.pool.dcis[index].initiator.sq;
            let newest = (!sq.is_idle()).then(|| sq.newest());
            let unchanged = self.stalls.seen[index].filter(|&(seen, _)| Some(seen) == newest);
            self.stalls.seen[index] = match unchanged {
                Some((_, false)) => self.probe_on(index).map(|it| (it, true)).or(unchanged),
                Some((_, true)) => unchanged,
                None => newest.map(|it| (it, false)),
            };
        }
    }

    /// Probes the peer of a busy DCI's newest work request, and gives the probe's index.
    fn probe_on(&mut self, index: usize) -> Option<u16> {
        let dci = &self.pool.dcis[index];
        let id = dci.senders.back().copied().unwrap_or(dci.owner)?;
        if self.endpoints.get(id)?.ended.is_some() || !dci.initiator.sq.has_room() {
            return None;
        }
        self.permit(id).post(Request::probe(), None);
        Some(self.pool.dcis[index].initiator.sq.newest())
    }
}
