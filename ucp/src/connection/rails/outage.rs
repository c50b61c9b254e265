//! Telling a peer that is gone from links that have failed. Times are counts of the 10 ms ticks.

use ucrux_uct::Error;

use super::rail::Rail;

/// How long a peer that has hung up on one rail has to answer on another.
const HANG_UP_GRACE: u32 = 5;
/// The same, while its last packets may still be arriving.
const TRICKLE_GRACE: u32 = 100;
/// How long all rails are tried again after the last has failed. They may have failed in turn.
const LAST_CHANCE: u32 = 100;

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

    /// Whether any rail that could take the traffic has not failed in it.
    pub(super) fn has_hope(&self, rails: &[Rail]) -> bool {
        let unfailed = || {
            (0..rails.len())
                .filter(|id| self.failed & 1 << id == 0)
                .map(|id| &rails[id])
        };
        // A pair can be connected only through another rail.
        let has_messenger = unfailed().any(|it| it.pairing.is_none() || it.usable_lane().is_some());
        has_messenger && unfailed().any(|it| !it.is_auxiliary)
    }

    /// Whether the peer has hung up, and no rail is left to say otherwise.
    pub(super) fn is_final(&self, rails: &[Rail]) -> bool {
        is_hang_up(self.cause) && !self.has_hope(rails)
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

fn is_hang_up(cause: Error) -> bool {
    matches!(cause, Error::ConnectionReset | Error::PeerClosed)
}
