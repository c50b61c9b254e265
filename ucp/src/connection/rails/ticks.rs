//! When connections' rails are next looked at.

use std::{
    cell::RefCell,
    rc::Rc,
    time::{Duration, Instant},
};

use crate::PeerId;

/// The time between two ticks of a connection that has something outstanding.
const PERIOD: Duration = Duration::from_millis(10);
/// A send does not wake a worker that sleeps, so one with rails looks for such sends this often.
const HEARTBEAT: Duration = Duration::from_millis(250);

#[derive(Default)]
pub(crate) struct Ticks {
    peers: Rc<RefCell<Vec<PeerId>>>,
    /// `None` before the first.
    next: Option<Instant>,
}

/// How one connection asks for a tick.
pub(crate) struct Request {
    peers: Rc<RefCell<Vec<PeerId>>>,
    pub(crate) is_made: bool,
}

impl Ticks {
    pub(crate) fn request(&self) -> Request {
        let (peers, is_made) = (Rc::clone(&self.peers), false);
        Request { peers, is_made }
    }

    #[inline(always)]
    pub(crate) fn are_due(&self, now: impl Fn() -> Instant) -> bool {
        !self.peers.borrow().is_empty() && self.next.is_none_or(|next| now() >= next)
    }

    /// The peers to tick now.
    pub(crate) fn take_due(&mut self, now: impl Fn() -> Instant) -> Vec<PeerId> {
        if !self.are_due(&now) {
            return Vec::new();
        }
        self.next = Some(now() + PERIOD);
        // Leaving the list its memory spares the next send an allocation.
        self.peers.borrow_mut().drain(..).collect()
    }

    /// When a worker that goes to sleep at `now` must wake.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        match self.peers.borrow().is_empty() {
            true => (Rc::strong_count(&self.peers) > 1).then(|| now + HEARTBEAT),
            false => Some(self.next.unwrap_or(now)),
        }
    }
}

impl Request {
    #[inline]
    pub(crate) fn make(&mut self, peer: PeerId) {
        if !std::mem::replace(&mut self.is_made, true) {
            self.peers.borrow_mut().push(peer);
        }
    }
}
