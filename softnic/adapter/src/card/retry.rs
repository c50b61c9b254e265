//! When a requester that hears nothing sends again, and when it gives up.

use std::time::Duration;

use ucrux_rdma_core_sys::ibv_qp_attr;

/// The wait for one acknowledgement.
pub(super) fn timeout(attr: &ibv_qp_attr) -> Duration {
    Duration::from_nanos(4096 << attr.timeout)
}

/// The wait over all attempts. A timeout of 0 means for ever.
pub(super) fn retry_time(attr: &ibv_qp_attr) -> Duration {
    match attr.timeout {
        0 => Duration::MAX,
        _ => timeout(attr) * (u32::from(attr.retry_cnt) + 1),
    }
}

/// Decodes `min_rnr_timer`: 10, 20, 30, 40, 60, 80, 120 µs and so on, with 0 the longest.
pub(super) fn rnr_delay(code: u8) -> Duration {
    let tens = match code & 31 {
        0 => 1 << 16,
        1 => 1,
        code => (2 + u64::from(code & 1)) << (code / 2 - 1),
    };
    Duration::from_micros(10 * tens)
}

/// What a requester does next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Next {
    Send,
    Wait,
    GiveUp,
}

#[derive(Debug, Default)]
pub(super) struct RetryTimer {
    /// Nothing is sent before this.
    resume_at: Option<Duration>,
    /// The end of the retry time, from the first silence until the next answer.
    deadline: Option<Duration>,
}

impl RetryTimer {
    /// The target has answered.
    pub(super) fn note_answer(&mut self) {
        self.deadline = None;
    }

    /// Sends nothing until `time`.
    pub(super) fn pause_until(&mut self, time: Duration) {
        self.resume_at = Some(time);
    }

    /// An attempt has met silence. The next follows after `interval`, if the retry time allows.
    pub(super) fn note_silence(&mut self, now: Duration, interval: Duration, attr: &ibv_qp_attr) {
        let deadline = now.saturating_add(retry_time(attr));
        let deadline = *self.deadline.get_or_insert(deadline);
        self.pause_until(now.saturating_add(interval).min(deadline));
    }

    pub(super) fn next(&mut self, now: Duration) -> Next {
        match self.resume_at.take_if(|time| *time <= now) {
            Some(time) if self.deadline.is_some_and(|deadline| time >= deadline) => Next::GiveUp,
            None if self.resume_at.is_some() => Next::Wait,
            _ => Next::Send,
        }
    }

    /// When [`next`](Self::next) stops saying to wait, if it ever does.
    pub(super) fn expiry(&self) -> Option<Duration> {
        self.resume_at.filter(|&time| time != Duration::MAX)
    }

    /// Whether the target is silent.
    pub(super) fn is_running(&self) -> bool {
        self.deadline.is_some()
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn rnr_delays_are_those_of_the_manual_page() {
        let micros = [0, 1, 2, 3, 4, 5, 12, 13, 31].map(|code| super::rnr_delay(code).as_micros());
        assert_eq!(micros, [655_360, 10, 20, 30, 40, 60, 640, 960, 491_520]);
    }
}
