//! Telling a rail that is down from a peer that is busy. Times are counts of the 10 ms reviews.
//!
//! A busy peer is silent on every rail. So a rail is down only if it stays silent although the peer has
//! since answered a probe on another.

use ucrux_uct::Error;

/// After this much silence, the rail is flushed and the other connected rails are probed.
const SUSPECT_AFTER: u32 = 3;
/// After this much, every rail is connected. `tcp` takes ten to finish a flush to a busy peer.
const SEARCH_AFTER: u32 = 15;
/// How long a silent rail has after another's answer. It doubles with each false alarm.
const PATIENCE: std::ops::RangeInclusive<u32> = 4..=32;
/// A rail that answers this soon after it was given up was only slow.
const FALSE_ALARM: u32 = 20;
/// The first pause between two attempts on a rail. It doubles, up to one limit for a rail that is needed
/// or has worked, and another for the rest.
const FIRST_PAUSE: u32 = 20;
const MAX_PAUSE: u32 = 40;
const MAX_IDLE_PAUSE: u32 = 3000;
/// How long a peer that has hung up on one rail has to answer on another.
const HANG_UP_GRACE: u32 = 5;
/// The same, while its last packets may still be arriving.
const TRICKLE_GRACE: u32 = 100;
/// How long all rails are tried again after the last has failed. They may have failed in turn.
const LAST_CHANCE: u32 = 100;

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
    /// For how long since then the peer is known to be answering.
    contradiction: Option<u32>,
    false_alarms: u32,
    /// The mark of the unanswered probe, and its age.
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
        self.probe = self.probe.map(|(mark, age)| (mark, age.saturating_add(1)));
        if has_outstanding || !self.is_up() {
            self.silence = self.silence.saturating_add(1);
            self.contradiction = self.contradiction.map(|it| it.saturating_add(1));
        } else {
            self.note_progress();
        }
    }

    pub(super) fn note_progress(&mut self) {
        if self.is_up() {
            (self.silence, self.contradiction) = (0, None);
        }
    }

    pub(super) fn is_silent(&self) -> bool {
        self.is_up() && self.silence >= SUSPECT_AFTER
    }

    /// Whether it is silent, and nothing tells yet if the peer is too.
    pub(super) fn is_suspect(&self) -> bool {
        self.is_silent() && self.contradiction.is_none()
    }

    pub(super) fn calls_for_search(&self) -> bool {
        self.is_suspect() && self.silence >= SEARCH_AFTER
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
    pub(super) fn note_probe(&mut self, mark: u64) {
        self.owes_probe = false;
        self.probe.get_or_insert((mark, 0));
    }

    /// Takes an echo. If that answers a probe, the rail is up, and this gives the probe's age.
    pub(super) fn take_answer(&mut self, mark: u64) -> Option<u32> {
        let (_, age) = self.probe.take_if(|it| it.0 <= mark)?;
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

/// The time from the failure of a rail that was up until the peer answers on any.
pub(super) struct Outage {
    /// A bit for each rail that has failed in it.
    failed: u32,
    /// A bit for each rail that was reset, which a firewall may have done.
    reset: u32,
    cause: Error,
    /// How long nothing has come since the peer hung up, if it has.
    since_hang_up: Option<u32>,
    /// For how long every rail has failed.
    without_hope: u32,
}

impl Outage {
    pub(super) fn new(cause: Error) -> Self {
        Self {
            failed: 0,
            reset: 0,
            cause,
            since_hang_up: None,
            without_hope: 0,
        }
    }

    /// What the connection ends with, if it does.
    pub(super) fn cause(&self) -> Error {
        self.cause
    }

    pub(super) fn has_failed(&self, rail: usize) -> bool {
        self.failed & 1 << rail != 0
    }

    pub(super) fn note_failure(&mut self, rail: usize, cause: Error) {
        self.failed |= 1 << rail;
        self.note_cause(cause);
    }

    /// Notes that a rail works again, although the peer has yet to answer.
    pub(super) fn note_return(&mut self, rail: usize) {
        self.failed &= !(1 << rail);
        self.reset &= !(1 << rail);
    }

    /// The peer's own word says more than this side's time-out.
    fn note_cause(&mut self, cause: Error) {
        if self.cause != Error::PeerClosed && is_hang_up(cause) {
            self.cause = cause;
        }
    }

    pub(super) fn note_hang_up(&mut self, cause: Error) {
        self.since_hang_up.get_or_insert(0);
        self.note_cause(cause);
    }

    pub(super) fn note_reset(&mut self, rail: usize) {
        self.reset |= 1 << rail;
    }

    pub(super) fn was_reset(&self, rail: usize) -> bool {
        self.reset & 1 << rail != 0
    }

    /// Whether there is a sign that the peer is gone.
    pub(super) fn doubts_peer(&self) -> bool {
        self.since_hang_up.is_some() || self.reset != 0
    }

    pub(super) fn note_arrival(&mut self) {
        self.since_hang_up = self.since_hang_up.map(|_| 0);
    }

    /// Tells whether the peer is gone.
    pub(super) fn tick(&mut self, has_hope: bool, expects_packets: bool) -> bool {
        self.without_hope = if has_hope { 0 } else { self.without_hope + 1 };
        let grace = if expects_packets {
            TRICKLE_GRACE
        } else {
            HANG_UP_GRACE
        };
        self.since_hang_up = self.since_hang_up.map(|it| it + 1);
        self.since_hang_up.is_some_and(|it| it >= grace) || self.without_hope >= LAST_CHANCE
    }
}

pub(super) fn is_hang_up(cause: Error) -> bool {
    matches!(cause, Error::ConnectionReset | Error::PeerClosed)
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
