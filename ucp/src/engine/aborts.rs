//! The `Abort` packets that are on their way, and those that wait for an outage to end.

use std::{
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_uct::{Address, Error, Iface, Result};

use crate::{
    connection::{Ends, Lane},
    wire::{self, WireId},
};

/// How often a new lane is asked whether the peer has answered. The pauses between lanes grow from this.
const PERIOD: Duration = Duration::from_secs(1);
/// After so many lanes, which take an hour and a half, the peer counts as dead.
const MAX_LANES: u32 = 7;

#[derive(Default)]
pub(crate) struct Aborts {
    sending: Vec<Sending>,
    waiting: Vec<Retry>,
    /// When those that wait are next looked at.
    next_look: Option<Instant>,
}

/// An `Abort` on a lane that lasts until the packet has left.
struct Sending {
    lane: Lane,
    /// `None` once it is sent.
    to: Option<WireId>,
    packet: wire::Abort,
    retry: Option<Retry>,
}

/// An `Abort` for a peer whose transport has no connections, and so would never tell it that this side
/// has given up during an outage.
pub(crate) struct Retry {
    /// They are tried in turn.
    ways: Vec<(Ends, Address)>,
    to: WireId,
    packet: wire::Abort,
    lane: Option<Lane>,
    lanes_tried: u32,
    /// The end of the pause before the next lane, once that has begun.
    due: Option<Instant>,
}

impl Sending {
    fn advance(&mut self) -> Poll<Result<()>> {
        let send = |to: WireId| self.lane.send(to.first_prefix(), self.packet, &[]);
        let sent = self.to.map_or(Ok(()), send);
        self.to.take_if(|_| sent.is_ok());
        match sent.and_then(|()| self.lane.endpoint.flush(None)) {
            Ok(Poll::Pending) | Err(Error::NoResource) => Poll::Pending,
            flushed => Poll::Ready(flushed.map(drop)),
        }
    }
}

impl Retry {
    /// Gives `None` if there are no `ways`.
    pub(crate) fn new(ways: Vec<(Ends, Address)>, to: WireId, packet: wire::Abort) -> Option<Self> {
        (!ways.is_empty()).then_some(Self {
            ways,
            to,
            packet,
            lane: None,
            lanes_tried: 0,
            due: None,
        })
    }

    /// Gives a lane once the peer has answered on it. A packet to a dead peer would hold up others.
    fn advance(&mut self, now: Instant, ifaces: &[Option<Iface>]) -> Option<Lane> {
        let pause = PERIOD * 4u32.pow(self.lanes_tried);
        if now < *self.due.get_or_insert(now + pause) {
            return None;
        }
        let lane = self.lane.take().or_else(|| {
            let (ends, address) = &self.ways[self.lanes_tried as usize % self.ways.len()];
            self.lanes_tried += 1;
            let iface = ifaces[usize::from(ends.local.0)].as_ref()?;
            Some(Lane::owning(iface.connect(address).ok()?, *ends))
        });
        self.lane = lane.filter(|it| it.endpoint.state().is_alive());
        let answered = self.lane.take_if(|it| it.endpoint.is_answered());
        self.due.take_if(|_| self.lane.is_none());
        answered
    }

    fn has_hope(&self) -> bool {
        self.lane.is_some() || self.lanes_tried < MAX_LANES
    }
}

impl Aborts {
    pub(super) fn is_empty(&self) -> bool {
        self.sending.is_empty() && self.waiting.is_empty()
    }

    /// Whether to send one that the peer will ask for again if it gets none.
    pub(crate) fn admits(&self, to: WireId) -> bool {
        const MAX_SENDING: usize = 256;
        self.sending.len() < MAX_SENDING && self.sending.iter().all(|it| it.to != Some(to))
    }

    pub(super) fn send(
        &mut self,
        lane: Lane,
        to: WireId,
        packet: wire::Abort,
        retry: Option<Retry>,
    ) {
        let to = Some(to);
        let mut sending = Sending {
            lane,
            to,
            packet,
            retry,
        };
        if !Self::is_over(&mut sending, &mut self.waiting) {
            self.sending.push(sending);
        }
    }

    pub(super) fn send_later(&mut self, retry: Retry) {
        self.waiting.push(retry);
    }

    fn is_over(sending: &mut Sending, waiting: &mut Vec<Retry>) -> bool {
        let outcome = sending.advance();
        if let Poll::Ready(Err(Error::TimedOut | Error::Unreachable)) = outcome {
            waiting.extend(sending.retry.take().filter(Retry::has_hope));
        }
        outcome.is_ready()
    }

    /// Does what can be done now, and returns how many have left or failed.
    pub(super) fn advance(&mut self, now: impl Fn() -> Instant, ifaces: &[Option<Iface>]) -> usize {
        let before = self.sending.len();
        (self.sending).retain_mut(|it| !Self::is_over(it, &mut self.waiting));
        let finished = before - self.sending.len();
        if !self.waiting.is_empty() && self.next_look.is_none_or(|it| it <= now()) {
            self.retry(now(), ifaces);
        }
        finished
    }

    fn retry(&mut self, now: Instant, ifaces: &[Option<Iface>]) {
        self.next_look = Some(now + PERIOD);
        for mut retry in std::mem::take(&mut self.waiting) {
            match retry.advance(now, ifaces) {
                Some(lane) => self.send(lane, retry.to, retry.packet, Some(retry)),
                None if retry.has_hope() => self.waiting.push(retry),
                None => {}
            }
        }
    }

    /// When a worker that goes to sleep at `now` must wake.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        (!self.waiting.is_empty()).then(|| self.next_look.unwrap_or(now))
    }
}
