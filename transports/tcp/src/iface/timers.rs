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
    /// The last check found an acknowledgement overdue.
    is_suspect: bool,
    next_check: Option<Instant>,
}

impl AckTimer {
    #[inline]
    pub(super) fn note_write(&mut self) {
        self.is_on = true;
    }

    /// Whether the peer's host has timed out. That takes two checks in a row, since the first may
    /// come just after a probe that ends a long, healthy silence.
    fn has_expired(&mut self, health: Health, now: Instant, timeout: Duration) -> bool {
        let is_overdue = matches!(health, Health::Awaited(silence) if silence >= timeout * 3 / 4);
        self.is_on = health != Health::Settled;
        self.next_check = self.is_on.then(|| now + timeout / 20);
        std::mem::replace(&mut self.is_suspect, is_overdue) && is_overdue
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
        for key in 0..self.connections.capacity() {
            again |= self.sweep_connection(key, now);
        }
        self.needs_sweep |= again;
    }

    /// Tells whether a later sweep is needed.
    fn sweep_connection(&mut self, key: usize, now: Instant) -> bool {
        let Some(connection) = self.connections.get_mut(key) else {
            return false;
        };
        let Some(socket) = &connection.socket else {
            let next_attempt = (connection.dial.as_ref()).and_then(|dial| dial.next_attempt());
            if next_attempt.is_some_and(|due| now >= due) {
                self.continue_dial(key);
            }
            return next_attempt.is_some();
        };
        let (session, ack_timer) = (&mut connection.session, &mut connection.ack_timer);
        if session.awaits_only_delivery() && socket.unacknowledged() == 0 {
            session.on_delivered(&self.shared);
            session
                .endpoints()
                .for_each(|it| self.shared.host.writable(it));
        }
        if ack_timer.is_on && ack_timer.next_check.is_none_or(|due| now >= due) {
            if ack_timer.has_expired(socket.health(), now, self.domain.settings.peer_timeout) {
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

    fn verdicts<const N: usize>(looks: [Health; N]) -> [bool; N] {
        let mut ack_timer = AckTimer::default();
        looks.map(|health| ack_timer.has_expired(health, Instant::now(), TIMEOUT))
    }

    #[test]
    fn an_answer_that_stays_overdue_loses_the_peer() {
        let looks = [1, 7, 8, 9].map(|seconds| Health::Awaited(Duration::from_secs(seconds)));
        assert_eq!(verdicts(looks), [false, false, false, true]);
    }

    /// Kernels before 6.15 leave up to two minutes between probes of a full peer.
    #[test]
    fn rare_probes_that_are_answered_do_not() {
        let probing = Health::Awaited(12 * TIMEOUT);
        assert_eq!(verdicts([probing, Health::Full, probing]), [false; 3]);
    }
}
