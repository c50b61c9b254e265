//! Writes that are acknowledged while they are still on their way over PCIe.
//!
//! Whatever else arrives at this card pushes them to memory first. Another card's traffic does not.

use std::time::Duration;

use crate::memory::Dma;

/// How long they take otherwise. A real bus needs microseconds, which no test would see.
const DELAY: Duration = Duration::from_millis(50);

#[derive(Debug, Default)]
pub(crate) struct PostedWrites {
    writes: Vec<(Dma, Vec<u8>)>,
    due: Duration,
}

impl PostedWrites {
    pub(super) fn add(&mut self, to: Dma, bytes: &[u8], now: Duration) {
        if self.writes.is_empty() {
            self.due = now + DELAY;
        }
        self.writes.push((to, bytes.to_vec()));
    }

    pub(super) fn place(&mut self) {
        (self.writes.drain(..)).for_each(|(to, bytes)| to.write(&bytes));
    }

    pub(super) fn place_if_due(&mut self, now: Duration) {
        if now >= self.due {
            self.place();
        }
    }
}
