//! Ending the polling of lanes: those that have gone silent, and all of them before a sleep.

use super::{Inbound, Lane};
use crate::barrier::HeavyBarrier;

/// How a receiver may sleep.
pub(crate) enum Sleep {
    No,
    /// A welcome must be tried again; or the heavy barrier failed, so a message in the making may
    /// wake nobody.
    Briefly,
    Soundly,
}

impl Inbound {
    pub(crate) fn needs_sweep(&self) -> bool {
        self.needs_sweep
    }

    /// Returns all credit, so that senders can free quiet rings, and stops polling lanes that were
    /// silent since the last sweep. One is kept if no other is in use: a lone peer costs no more
    /// than the bell does.
    pub(crate) fn sweep(&mut self) {
        if !std::mem::take(&mut self.needs_sweep) {
            return;
        }
        let is_silent = |lane: &Lane| lane.swept_at == lane.ring.position();
        let polled = || self.lanes.iter().filter(|(_, lane)| lane.polled);
        let kept = polled()
            .all(|(_, lane)| is_silent(lane))
            .then(|| polled().next());
        let kept = kept.flatten().map(|(key, _)| key);
        self.stop_polling(|key, lane| is_silent(lane) && Some(key) != kept);
        for (_, lane) in self.lanes.iter_mut().filter(|(_, lane)| !is_silent(lane)) {
            lane.swept_at = lane.ring.position();
            lane.release();
            self.needs_sweep = true;
        }
    }

    /// Makes the chosen polled lanes signalled. They stay listed, which gives them their last look.
    fn stop_polling(&mut self, chosen: impl Fn(usize, &Lane) -> bool) -> bool {
        self.vigil = None;
        let is_chosen = |key, lane: &Lane| lane.polled && chosen(key, lane);
        let mut any = false;
        for &key in &self.to_visit {
            if is_chosen(key, &self.lanes[key]) {
                self.lanes[key].ring.ask_for_signals();
                any = true;
            }
        }
        if !any {
            return true;
        }
        self.barriers_issued += 1;
        let settled = self.barrier.is_some_and(HeavyBarrier::issue);
        for &key in self.to_visit.iter().filter(|_| settled) {
            let lane = &mut self.lanes[key];
            if is_chosen(key, lane) {
                (lane.polled, lane.streak.0) = (false, 0);
            }
        }
        settled
    }

    /// Makes every sender wake this side, and tells whether it is safe to sleep.
    pub(crate) fn arm(&mut self) -> Sleep {
        let has_mail = |this: &Self| {
            let mut listed = this.to_visit.iter().map(|&key| &this.lanes[key]);
            listed.any(|lane| lane.ending || lane.ring.has_record())
        };
        if has_mail(self) {
            return Sleep::No;
        }
        let settled = self.stop_polling(|_, _| true);
        self.sleeps += 1;
        if !self.bell.fall_asleep(self.sleeps) || has_mail(self) {
            Sleep::No
        } else if settled && self.guests.is_empty() {
            Sleep::Soundly
        } else {
            Sleep::Briefly
        }
    }

    pub(crate) fn wake_up(&self) {
        self.bell.wake_up();
    }
}
