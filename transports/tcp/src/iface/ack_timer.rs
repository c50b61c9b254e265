//! Noticing that a peer's host has stopped answering.
//!
//! The kernel's keep-alive watches an idle connection. Its timeout for a busy one would also end a
//! connection to a peer that is merely paused, so that case is judged here, by whether the peer's
//! kernel still answers.

use std::time::{Duration, Instant};

use crate::net::Health;

/// The timeout on one connection's unacknowledged bytes.
#[derive(Default)]
pub(super) struct AckTimer {
    is_on: bool,
    /// Since when every check has found an acknowledgement outstanding.
    awaited_since: Option<Instant>,
    next_check: Option<Instant>,
}

impl AckTimer {
    #[inline]
    pub(super) fn note_write(&mut self) {
        self.is_on = true;
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_on
    }

    pub(super) fn is_due(&self, now: Instant) -> bool {
        self.is_on && self.next_check.is_none_or(|due| now >= due)
    }

    /// Whether the peer's host has timed out. A silence counts only while an answer is owed.
    pub(super) fn has_expired(&mut self, health: Health, now: Instant, timeout: Duration) -> bool {
        self.is_on = health != Health::Settled;
        self.next_check = self.is_on.then(|| now + timeout / 80);
        let Health::Awaited(silence) = health else {
            self.awaited_since = None;
            return false;
        };
        let awaited = now - *self.awaited_since.get_or_insert(now);
        silence.min(awaited) >= timeout * 7 / 8
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TIMEOUT: Duration = Duration::from_secs(10);

    /// Each look comes with its time in seconds.
    fn verdicts<const N: usize>(looks: [(u64, Health); N]) -> [bool; N] {
        let (mut ack_timer, start) = (AckTimer::default(), Instant::now());
        looks.map(|(at, it)| ack_timer.has_expired(it, start + Duration::from_secs(at), TIMEOUT))
    }

    #[test]
    fn an_answer_that_stays_overdue_loses_the_peer() {
        let looks = [0, 7, 8, 9].map(|at| (at, Health::Awaited(Duration::from_secs(at))));
        assert_eq!(verdicts(looks), [false, false, false, true]);
    }

    /// Kernels before 6.15 leave up to two minutes between probes of a full peer.
    #[test]
    fn rare_probes_that_are_answered_do_not() {
        let probing = Health::Awaited(12 * TIMEOUT);
        let looks = [
            (0, probing),
            (1, probing),
            (2, Health::Full),
            (120, probing),
        ];
        assert_eq!(verdicts(looks), [false; 4]);
    }

    #[test]
    fn by_default_an_outage_of_a_minute_does_not() {
        let settings: crate::settings::TcpSettings =
            ucrux_config::Config::default().read().unwrap();
        let (mut ack_timer, start) = (AckTimer::default(), Instant::now());
        // Before Linux 6.15, the first retransmission after a minute comes at 103 s.
        for silence in (0..=104).map(Duration::from_secs) {
            let (health, now) = (Health::Awaited(silence), start + silence);
            assert!(!ack_timer.has_expired(health, now, settings.peer_timeout));
        }
    }
}
