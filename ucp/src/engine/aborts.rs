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

/// How often new lanes are asked whether the peer has answered. The pauses between rounds double from this.
const PERIOD: Duration = Duration::from_secs(1);
/// On RoCE, each look for a dead host holds progress up for a second.
const MAX_PAUSE: Duration = Duration::from_secs(256);
/// After so many rounds, which take an hour, the peer counts as dead.
const MAX_ROUNDS: u32 = 22;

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
    ways: Vec<(Ends, Address)>,
    to: WireId,
    packet: wire::Abort,
    /// Those of this round.
    lanes: Vec<Lane>,
    rounds: u32,
    /// The end of the pause before the next round, once that has begun.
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
            lanes: Vec::new(),
            rounds: 0,
            due: None,
        })
    }

    /// Gives a lane once the peer has answered on it. A packet to a dead peer would hold up others.
    fn advance(&mut self, now: Instant, ifaces: &[Option<Iface>]) -> Option<Lane> {
        if self.lanes.is_empty() && self.due.take_if(|due| now >= *due).is_some() {
            let connect = |(ends, address): &(Ends, Address)| {
                let iface = ifaces[ends.local.index()].as_ref()?;
                Some(Lane::owning(iface.connect(address).ok()?, *ends))
            };
            (self.lanes, self.rounds) = (
                self.ways.iter().filter_map(connect).collect(),
                self.rounds + 1,
            );
        }
        self.lanes.retain(|it| it.endpoint.state().is_alive());
        if let Some(answered) = self.lanes.iter().position(|it| it.endpoint.is_answered()) {
            return self.lanes.drain(..).nth(answered);
        }
        if self.lanes.is_empty() {
            self.due
                .get_or_insert(now + MAX_PAUSE.min(PERIOD * 2u32.pow(self.rounds)));
        }
        None
    }

    fn has_hope(&self) -> bool {
        !self.lanes.is_empty() || self.rounds < MAX_ROUNDS
    }
}

impl Aborts {
    /// Whether every progress call must look at them.
    pub(super) fn are_sending(&self) -> bool {
        !self.sending.is_empty()
    }

    #[inline(always)]
    pub(super) fn is_retry_due(&self, now: impl Fn() -> Instant) -> bool {
        !self.waiting.is_empty() && self.next_look.is_none_or(|it| it <= now())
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
        self.next_look = None;
    }

    pub(super) fn send_later(&mut self, retry: Retry) {
        self.waiting.push(retry);
        self.next_look = None;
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
        self.next_look.take_if(|_| finished > 0);
        if self.is_retry_due(&now) {
            self.retry(now(), ifaces);
        }
        finished
    }

    fn retry(&mut self, now: Instant, ifaces: &[Option<Iface>]) {
        for mut retry in std::mem::take(&mut self.waiting) {
            match retry.advance(now, ifaces) {
                Some(lane) => self.send(lane, retry.to, retry.packet, Some(retry)),
                None if retry.has_hope() => self.waiting.push(retry),
                None => {}
            }
        }
        self.next_look = (self.waiting.iter())
            .map(|it| it.due.unwrap_or(now + PERIOD))
            .min();
    }

    /// When a worker that goes to sleep at `now` must wake.
    pub(super) fn deadline(&self, now: Instant) -> Option<Instant> {
        (!self.waiting.is_empty()).then(|| self.next_look.unwrap_or(now))
    }
}
