//! Ending the polling of rings: those that have gone silent, and all of them before a sleep.

use super::{Inbound, InboundRing};
use crate::barrier::HeavyBarrier;

/// How a receiver may sleep.
pub(crate) enum Sleep {
    No,
    /// A welcome must be tried again; or the heavy barrier failed, so a message in the making may
    /// wake nobody.
    Briefly,
    Soundly,
}

fn is_silent(ring: &InboundRing) -> bool {
    ring.swept_at == ring.consumer.position()
}

impl Inbound {
    pub(crate) fn needs_sweep(&self) -> bool {
        // A watch takes messages without a poll.
        self.needs_sweep || (self.to_visit.iter()).any(|&key| !is_silent(&self.rings[key]))
    }

    /// Returns all credit, so that senders can free quiet rings, and stops polling rings that were
    /// silent since the last sweep. One is kept if no other is in use: a lone peer costs no more
    /// than the bell does.
    pub(crate) fn sweep(&mut self) {
        if !self.needs_sweep() {
            return;
        }
        self.needs_sweep = false;
        let polled = || self.rings.iter().filter(|(_, ring)| ring.polled);
        let kept = polled()
            .all(|(_, ring)| is_silent(ring))
            .then(|| polled().next());
        let kept = kept.flatten().map(|(key, _)| key);
        self.stop_polling(|key, ring| is_silent(ring) && Some(key) != kept);
        for (_, ring) in self.rings.iter_mut().filter(|(_, ring)| !is_silent(ring)) {
            ring.swept_at = ring.consumer.position();
            ring.release();
            self.needs_sweep = true;
        }
    }

    /// Makes the chosen polled rings signalled. They stay listed, which gives them their last look.
    fn stop_polling(&mut self, chosen: impl Fn(usize, &InboundRing) -> bool) -> bool {
        let is_chosen = |key, ring: &InboundRing| ring.polled && chosen(key, ring);
        let mut any = false;
        for &key in &self.to_visit {
            if is_chosen(key, &self.rings[key]) {
                self.rings[key].consumer.ask_for_signals();
                any = true;
            }
        }
        if !any {
            return true;
        }
        self.barriers_issued += 1;
        let settled = self.barrier.is_some_and(HeavyBarrier::issue);
        for &key in self.to_visit.iter().filter(|_| settled) {
            let ring = &mut self.rings[key];
            if is_chosen(key, ring) {
                (ring.polled, ring.streak.0) = (false, 0);
            }
        }
        settled
    }

    /// Makes every sender wake this side, and tells whether it is safe to sleep.
    pub(crate) fn arm(&mut self) -> Sleep {
        let has_message = |this: &Self| {
            let mut listed = this.to_visit.iter().map(|&key| &this.rings[key]);
            listed.any(|ring| ring.ending || ring.consumer.has_record())
        };
        if has_message(self) {
            return Sleep::No;
        }
        let settled = self.stop_polling(|_, _| true);
        self.sleeps += 1;
        if !self.bell.fall_asleep(self.sleeps) || has_message(self) {
            Sleep::No
        } else if settled && self.unwelcomed.is_empty() {
            Sleep::Soundly
        } else {
            Sleep::Briefly
        }
    }

    pub(crate) fn wake_up(&self) {
        self.bell.wake_up();
    }
}
