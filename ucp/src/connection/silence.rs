//! Noticing, while connecting, that a link has gone silent.

use std::task::Poll;

use ucrux_uct::{EndpointRef, EndpointState};

use super::rails::Request;
use crate::PeerId;

/// A look at a lane may take system calls, so there is one for so many ticks of 10 ms.
const TICKS_PER_LOOK: u32 = 10;
/// After so many looks in a row without a sign of the peer's host, another device is tried.
const SILENT_LOOKS: u32 = 4;
/// Once all were silent they are tried again, each for twice as long. After so many rounds, the transports'
/// own time-outs decide.
const MAX_ROUNDS: u32 = 4;

/// For how long the peer's host has not acknowledged the lane of `Hello`.
pub(super) struct Silence {
    ticks: u32,
    silent_looks: u32,
    /// How often every device has been silent.
    rounds: u32,
    request: Request,
}

impl Silence {
    pub(super) fn new(request: Request) -> Self {
        Self {
            ticks: 0,
            silent_looks: 0,
            rounds: 0,
            request,
        }
    }

    pub(super) fn ask_for_tick(&mut self, peer: PeerId) {
        self.request.make(peer);
    }

    /// Lets a tick pass, and tells whether `lane` has now been silent for too long. A lane that answers
    /// is still watched, since its link may fail while the peer computes.
    pub(super) fn tick(&mut self, lane: Option<&EndpointRef>, peer: PeerId) -> bool {
        self.request.is_made = false;
        self.request.make(peer);
        self.ticks = (self.ticks + 1) % TICKS_PER_LOOK;
        if self.ticks > 0 {
            return false;
        }
        self.silent_looks = match lane.is_some_and(is_silent) {
            true => self.silent_looks + 1,
            false => 0,
        };
        let is_too_long = self.silent_looks >= SILENT_LOOKS << self.rounds;
        if is_too_long {
            self.silent_looks = 0;
        }
        is_too_long
    }

    /// Starts another round over the devices, unless that was the last.
    pub(super) fn next_round(&mut self) -> bool {
        let has_more = self.rounds < MAX_ROUNDS;
        self.rounds += u32::from(has_more);
        has_more
    }
}

/// A peer whose host answers may be as busy as it likes.
fn is_silent(lane: &EndpointRef) -> bool {
    match lane.state() {
        EndpointState::Connecting => !lane.is_answered(),
        _ => lane.flush(None) != Ok(Poll::Ready(())) && !lane.is_held_up_by_peer(),
    }
}
