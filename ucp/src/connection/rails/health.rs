//! Telling a rail that is down from a peer that is busy. Times are counts of the 10 ms ticks.
//!
//! A busy peer is silent on every rail. So a rail is down only if it stays silent although the peer has
//! since answered a probe on another.

use ucrux_uct::Error;

/// After this much silence, the rail is flushed and the other connected rails are probed.
const SUSPECT_AFTER: u32 = 3;
/// After this much, every rail is connected, unless the peer's host has acknowledged all that was sent.
/// Linux may hold bytes back for four, and their acknowledgement for another four.
const SEARCH_AFTER: u32 = 10;
/// How long a silent rail has after another's answer. It doubles with each false alarm.
const PATIENCE: std::ops::RangeInclusive<u32> = 4..=32;
/// A rail that answers this soon after it was given up was only slow.
const FALSE_ALARM: u32 = 20;
/// The first pause between two attempts on a rail. It doubles, up to one limit for a rail that is needed
/// or has worked, and another for the rest.
const FIRST_PAUSE: u32 = 20;
const MAX_PAUSE: u32 = 40;
const MAX_IDLE_PAUSE: u32 = 3000;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Status {
    #[default]
    Unproved,
    Up,
    Down,
}

#[derive(Default)]
pub(super) struct Health {
    pub(super) status: Status,
    /// For how long it has had something outstanding, and finished nothing; or has been down.
    silence: u32,
    /// How much of that has passed since the peer's host was last known to have everything.
    undelivered: u32,
    /// For how much of it the peer is known to be answering.
    contradiction: Option<u32>,
    false_alarms: u32,
    /// The offset of the unanswered probe, and its age.
    probe: Option<(u64, u32)>,
    pub(super) owes_probe: bool,
    /// How many attempts were made since the last answer, and how long ago the last was.
    attempts: u32,
    since_attempt: u32,
}

impl Health {
    pub(super) fn is_up(&self) -> bool {
        self.status == Status::Up
    }

    pub(super) fn is_untried(&self) -> bool {
        self.status == Status::Unproved && self.attempts == 0
    }

    pub(super) fn tick(&mut self, has_outstanding: bool) {
        self.since_attempt = self.since_attempt.saturating_add(1);
        self.probe = self
            .probe
            .map(|(offset, age)| (offset, age.saturating_add(1)));
        if has_outstanding || !self.is_up() {
            self.silence = self.silence.saturating_add(1);
            self.undelivered = self.undelivered.saturating_add(1);
            self.contradiction = self.contradiction.map(|it| it.saturating_add(1));
        } else {
            self.note_progress();
        }
    }

    pub(super) fn note_progress(&mut self) {
        if self.is_up() {
            (self.silence, self.undelivered, self.contradiction) = (0, 0, None);
        }
    }

    /// Notes that the link works, although the peer is silent. Probes go on telling whether it still does.
    pub(super) fn note_delivery(&mut self) {
        self.undelivered = 0;
        self.take_attempt(true);
    }

    pub(super) fn is_silent(&self) -> bool {
        self.is_up() && self.silence >= SUSPECT_AFTER
    }

    /// Whether it is silent, and nothing tells yet if the peer is too.
    pub(super) fn is_suspect(&self) -> bool {
        self.is_silent() && self.contradiction.is_none()
    }

    pub(super) fn calls_for_search(&self) -> bool {
        self.is_suspect() && self.undelivered >= SEARCH_AFTER
    }

    pub(super) fn is_overdue(&self) -> bool {
        let patience = (PATIENCE.start() << self.false_alarms).min(*PATIENCE.end());
        self.is_up() && self.contradiction.is_some_and(|it| it >= patience)
    }

    /// Notes that another rail has answered a probe of this `age`.
    pub(super) fn contradict(&mut self, age: u32) {
        if self.is_up() && age < self.silence {
            self.contradiction.get_or_insert(0);
        }
    }

    /// Forgets the answers on other rails, of which one has failed since.
    pub(super) fn renew_suspicion(&mut self) {
        self.contradiction = None;
    }

    /// Whether a probe is due although the last has no answer.
    pub(super) fn repeats_probe(&self) -> bool {
        self.owes_probe && self.probe.is_some()
    }

    /// Tells whether to connect or probe it now, and counts the attempt.
    pub(super) fn take_attempt(&mut self, is_needed: bool) -> bool {
        let limit = match is_needed || self.status == Status::Down {
            true => MAX_PAUSE,
            false => MAX_IDLE_PAUSE,
        };
        let pause = (self.attempts.checked_sub(1)).map_or(0, |it| FIRST_PAUSE << it.min(8));
        let is_due = self.since_attempt >= pause.min(limit);
        if is_due {
            (self.attempts, self.since_attempt) = (self.attempts.saturating_add(1), 0);
            self.owes_probe = true;
        }
        is_due
    }

    /// Makes the next attempt due, and only its answer count.
    pub(super) fn start_over(&mut self) {
        (self.attempts, self.probe) = (0, None);
    }

    /// An answer to the earlier of two probes is as good.
    pub(super) fn note_probe(&mut self, offset: u64) {
        self.owes_probe = false;
        self.probe.get_or_insert((offset, 0));
    }

    /// Takes an ack. If that answers a probe, the rail is up, and this gives the probe's age.
    pub(super) fn take_answer(&mut self, offset: u64) -> Option<u32> {
        let (_, age) = self.probe.take_if(|it| it.0 <= offset)?;
        if self.status == Status::Down && self.silence < FALSE_ALARM {
            self.false_alarms = (self.false_alarms + 1).min(8);
        }
        (self.status, self.attempts) = (Status::Up, 0);
        self.note_progress();
        Some(age)
    }

    pub(super) fn go_down(&mut self) {
        (self.probe, self.owes_probe) = (None, false);
        if self.is_up() {
            (self.status, self.silence, self.attempts) = (Status::Down, 0, 0);
        }
    }
}

/// Whether `error` may be that of one link or card, so that another rail would do. A refused access is not.
pub(crate) fn is_link_fault(error: Error) -> bool {
    use Error::{
        AccessDenied, InvalidArgument, InvalidKey, Misaligned, OutOfRange, Protocol, Unsupported,
    };
    !matches!(
        error,
        AccessDenied
            | InvalidArgument
            | InvalidKey
            | Misaligned
            | OutOfRange
            | Protocol
            | Unsupported
    )
}
