//! Timers: dialling further routes, flushes that the kernel's acknowledgements settle, and
//! timeouts.
//!
//! The kernel's keep-alive watches an idle connection. Its timeout for a busy one would also end a
//! connection to a peer that is merely paused, so that case is judged here, by whether the peer's
//! kernel still answers.

use std::time::{Duration, Instant};

use ucrux_uct::Error;

use super::Driver;
use crate::net::Health;

const SWEEP_PERIOD: Duration = Duration::from_millis(50);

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

    /// Whether the peer's host has timed out. A silence counts only while an answer is owed.
    fn has_expired(&mut self, health: Health, now: Instant, timeout: Duration) -> bool {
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

impl Driver {
    pub(super) fn next_sweep(&self) -> Option<Instant> {
        self.needs_sweep.then(|| self.last_sweep + SWEEP_PERIOD)
    }

    pub(super) fn sweep_if_due(&mut self, now: Instant) {
        if self.next_sweep().is_none_or(|due| now < due) {
            return;
        }
        (self.last_sweep, self.needs_sweep) = (now, false);
        let mut again = self.sweep_listener(now);
        self.sweep_adopted();
        for key in 0..self.connections.capacity() {
            again |= self.sweep_connection(key, now);
        }
        self.needs_sweep |= again;
    }

    /// Tells whether a later sweep is needed.
    fn sweep_connection(&mut self, key: usize, now: Instant) -> bool {
        if self
            .connections
            .get(key)
            .is_some_and(|it| it.needs_review())
        {
            self.review(key);
        }
        let Some(connection) = self.connections.get_mut(key) else {
            return false;
        };
        let Some(socket) = &connection.socket else {
            return self.sweep_dial(key, now);
        };
        let (session, ack_timer) = (&mut connection.session, &mut connection.ack_timer);
        if session.awaits_only_delivery() && socket.status().unacknowledged() == Some(0) {
            session.on_delivered(&self.shared);
            session
                .endpoints()
                .for_each(|it| self.shared.host.writable(it));
        }
        if ack_timer.is_on && ack_timer.next_check.is_none_or(|due| now >= due) {
            if ack_timer.has_expired(
                socket.status().health(),
                now,
                self.domain.settings.peer_timeout,
            ) {
                // The connection ends when the input that had already arrived has been read.
                connection.broken.get_or_insert(Error::TimedOut);
                socket.shut_down();
            } else if !ack_timer.is_on {
                session.trim();
            }
        }
        ack_timer.is_on || session.awaits_only_delivery()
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
