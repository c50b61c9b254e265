//! Which system call a poll makes, if any.
//!
//! Asking epoll and then reading takes two calls. So a connection that alone has had traffic for a
//! while is *hot*: it leaves the epoll set and is read directly. An interface without traffic skips
//! most polls, so that it does not slow the worker's other transports.

/// This many reads in a row make a connection hot.
const STREAK: u32 = 16;
/// After this many ticks without traffic, an interface starts to skip polls.
const IDLE_TICKS: u32 = 3;
/// After this many polls without traffic, the peers have probably stopped sending.
const LULL: u32 = 64;

#[derive(Default)]
pub(super) struct PollPolicy {
    pub(super) hot: Option<usize>,
    last_read: usize,
    streak: u32,
    /// Zero in a new interface too, which would otherwise slow its worker's first thousands of messages.
    ticks_to_idle: u32,
    quiet_polls: u32,
    polls_to_epoll: u32,
}

impl PollPolicy {
    /// How many polls to skip after one that found nothing. An interface without endpoints skips
    /// more, since its worker has probably chosen a faster transport.
    #[inline]
    pub(super) fn rest(&self, has_endpoints: bool) -> u32 {
        match (self.ticks_to_idle == 0, has_endpoints) {
            (false, _) => 0,
            (true, true) => 255,
            (true, false) => 4095,
        }
    }

    /// Whether this poll should ask epoll.
    #[inline]
    pub(super) fn asks_epoll(&mut self, sockets: usize) -> bool {
        if self.hot.is_some() && self.polls_to_epoll > 0 {
            self.polls_to_epoll -= 1;
            return false;
        }
        // Beside a lone hot connection there is only the listener.
        self.polls_to_epoll = if sockets == 1 { 255 } else { 7 };
        true
    }

    #[inline]
    pub(super) fn note_traffic(&mut self) {
        (self.ticks_to_idle, self.quiet_polls) = (IDLE_TICKS, 0);
    }

    /// Tells whether this poll starts a lull.
    #[inline]
    pub(super) fn note_empty_poll(&mut self) -> bool {
        self.quiet_polls = self.quiet_polls.wrapping_add(1);
        self.quiet_polls == LULL
    }

    /// Notes that a connection had input, and returns the one that should now be hot.
    #[inline]
    pub(super) fn note_read(&mut self, key: usize) -> Option<usize> {
        let streak = if key == self.last_read {
            self.streak
        } else {
            0
        };
        self.quiet_polls = 0;
        (self.last_read, self.streak) = (key, streak.saturating_add(1));
        (self.streak >= STREAK).then_some(key)
    }

    /// Counts a tick, and makes the next poll ask epoll.
    pub(super) fn tick(&mut self) {
        self.ticks_to_idle = self.ticks_to_idle.saturating_sub(1);
        self.polls_to_epoll = 0;
    }

    pub(super) fn break_streak(&mut self) {
        self.streak = 0;
    }

    pub(super) fn forget(&mut self, key: usize) {
        self.hot.take_if(|hot| *hot == key);
        self.break_streak();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_interface_rests_until_it_has_traffic_and_again_some_ticks_later() {
        let mut policy = PollPolicy::default();
        assert!(policy.rest(false) > policy.rest(true) && policy.rest(true) > 0);
        policy.note_traffic();
        for _ in 0..IDLE_TICKS {
            assert_eq!(policy.rest(true), 0);
            policy.tick();
        }
        assert!(policy.rest(true) > 0);
    }
}
