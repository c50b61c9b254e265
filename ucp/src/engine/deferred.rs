//! Work that no packet or transport event brings about, and that progress therefore looks after.
//! It holds every deadline, and is told the time.

use std::{
    collections::VecDeque,
    mem,
    time::{Duration, Instant},
};

use ucrux_uct::{Error, RestHandle, Result, SetupError};

use super::{
    Peers,
    aborts::{Aborts, Retry},
};
use crate::{
    PeerId,
    connection::{Lane, Link, State, rails::Ticks},
    wire::{self, Prefix, WireId},
};

/// How long a worker that is never idle waits for the next packet of a failed peer.
const DRAIN_LIMIT: Duration = Duration::from_millis(20);
/// How often a sleeping worker tries again to take a buffer back.
const REVOKE_RETRY: Duration = Duration::from_millis(1);
/// A worker that notices a deadline later than this was not being driven.
const ABSENCE: Duration = Duration::from_secs(1);

/// A deadline is `None` until a progress call has seen it.
#[derive(Default)]
pub(crate) struct Deferred {
    /// Whether any of the lists has work.
    is_pending: bool,
    /// The transports do not rest meanwhile, since a progress call at rest does not look here.
    rest: Option<RestHandle>,
    /// Whether the worker has sockets, which every progress call looks at.
    has_sockets: bool,
    pub(crate) ticks: Ticks,
    woken: VecDeque<PeerId>,
    /// Peers whose `Hello` found no room. The transport wakes a sleeping worker for them.
    unsent_hellos: Vec<PeerId>,
    unrevoked: Vec<PeerId>,
    throttled: Vec<PeerId>,
    /// Each deadline is for the packet with this prefix.
    draining: Vec<(PeerId, Option<(Prefix, Instant)>)>,
    /// Peers that were greeted, soonest deadline first.
    unanswered: VecDeque<(PeerId, Option<Instant>)>,
    pub(crate) aborts: Aborts,
    /// Ends that the user's handlers have yet to hear of.
    ends: VecDeque<End>,
}

/// The end of a connection.
pub(crate) struct End {
    pub(crate) peer: PeerId,
    pub(crate) cause: Error,
    /// What to log if the user has no handler for it.
    pub(crate) unlogged: Option<SetupError>,
}

impl Deferred {
    pub(super) fn new(rest: RestHandle) -> Self {
        Self {
            rest: Some(rest),
            ..Self::default()
        }
    }

    #[inline(always)]
    pub(crate) fn needs_turn(&self, now: impl Fn() -> Instant) -> bool {
        self.is_pending
            || self.has_sockets
            || self.ticks.are_due(&now)
            || self.aborts.is_retry_due(now)
    }

    fn pending(&mut self) -> &mut Self {
        self.is_pending = true;
        self.rest.iter().for_each(RestHandle::end);
        self
    }

    #[inline(always)]
    pub(super) fn expect_lone_message(&self) {
        self.rest.iter().for_each(RestHandle::expect_lone_message);
    }

    pub(crate) fn poll_sockets(&mut self) {
        self.has_sockets = true;
    }

    pub(crate) fn wake(&mut self, peer: PeerId) {
        self.pending().woken.push_back(peer);
    }

    pub(crate) fn retry_hello(&mut self, peer: PeerId) {
        if self.unsent_hellos.last() != Some(&peer) {
            self.pending().unsent_hellos.push(peer);
        }
    }

    pub(super) fn retry_revoke(&mut self, peer: PeerId) {
        if self.unrevoked.last() != Some(&peer) {
            self.pending().unrevoked.push(peer);
        }
    }

    pub(crate) fn throttle(&mut self, peer: PeerId) {
        // A peer may be throttled any number of times while the worker stays over its budget.
        if self.throttled.len() == self.throttled.capacity() {
            self.throttled.sort_unstable();
            self.throttled.dedup();
            self.throttled.reserve(self.throttled.len());
        }
        self.pending().throttled.push(peer);
    }

    pub(crate) fn drain(&mut self, peer: PeerId) {
        self.pending().draining.push((peer, None));
    }

    pub(crate) fn await_answer(&mut self, peer: PeerId) {
        self.pending().unanswered.push_back((peer, None));
    }

    pub(crate) fn abort(&mut self, lane: Lane, to: WireId, packet: wire::Abort) {
        self.abort_or_retry(lane, to, packet, None);
    }

    /// The same, with what to do if `lane` times out.
    pub(crate) fn abort_or_retry(
        &mut self,
        lane: Lane,
        to: WireId,
        packet: wire::Abort,
        retry: Option<Retry>,
    ) {
        self.pending().aborts.send(lane, to, packet, retry);
    }

    pub(crate) fn abort_later(&mut self, retry: Retry) {
        self.pending().aborts.send_later(retry);
    }

    pub(super) fn report_end(&mut self, end: End) {
        self.pending().ends.push_back(end);
    }

    pub(crate) fn take_end(&mut self) -> Option<End> {
        self.ends.pop_front()
    }

    pub(super) fn woken(&self) -> usize {
        self.woken.len()
    }

    pub(super) fn take_woken(&mut self) -> PeerId {
        self.woken.pop_front().expect("counted before")
    }

    /// The draining peers whose packets have all been read, or have had their time.
    pub(super) fn take_drained(
        &mut self,
        now: impl Fn() -> Instant,
        was_idle: bool,
        peers: &Peers,
    ) -> Vec<PeerId> {
        let drained = self.draining.extract_if(.., |(id, deadline)| {
            let link = peers.get(*id).map(|peer| &peer.connection.link);
            let awaits_packets =
                |it: &&Link| matches!(it.state, State::Draining(it) if it != Error::Closed);
            let Some(next) = link
                .filter(|it| !was_idle && awaits_packets(it))
                .map(Link::next_received)
            else {
                return true;
            };
            deadline.take_if(|it| it.0 != next);
            now() >= deadline.get_or_insert((next, now() + DRAIN_LIMIT)).1
        });
        drained.map(|(id, _)| id).collect()
    }

    /// A peer that has not answered within `timeout`.
    pub(super) fn take_unanswered(
        &mut self,
        now: impl Fn() -> Instant,
        timeout: Duration,
        peers: &Peers,
    ) -> Option<PeerId> {
        self.unanswered.front()?;
        let now = now();
        let Some(later) = now.checked_add(timeout) else {
            self.unanswered.clear();
            return None;
        };
        let unseen = (self.unanswered.iter_mut().rev()).take_while(|(_, it)| it.is_none());
        unseen.for_each(|(_, deadline)| *deadline = Some(later));
        while let Some(&(id, Some(deadline))) = self.unanswered.front() {
            let is_silent = peers
                .get(id)
                .is_some_and(|it| it.connection.is_unanswered());
            if is_silent && now < deadline {
                break;
            }
            self.unanswered.pop_front();
            match is_silent {
                // It is this side that was away, and the peer may have been waiting for it.
                true if now > deadline + ABSENCE => self.unanswered.push_back((id, Some(later))),
                true => return Some(id),
                false => {}
            }
        }
        None
    }

    /// The peers that have something to try again.
    pub(super) fn take_retries(&mut self, is_over_budget: bool) -> Vec<PeerId> {
        let mut peers = mem::take(&mut self.unsent_hellos);
        peers.append(&mut self.unrevoked);
        if !is_over_budget {
            peers.append(&mut self.throttled);
        }
        peers.sort_unstable();
        peers.dedup();
        peers
    }

    /// Ends a progress call's share.
    pub(super) fn finish(&mut self) {
        let lists = [&self.unsent_hellos, &self.unrevoked, &self.throttled];
        self.is_pending = lists.iter().any(|list| !list.is_empty())
            || !(self.woken.is_empty() && self.draining.is_empty() && self.ends.is_empty())
            || !self.unanswered.is_empty()
            || self.aborts.are_sending();
        if self.is_pending {
            self.pending();
        }
    }

    /// When a sleeping worker next has work; `Busy` if it has some now.
    pub(crate) fn next_deadline(
        &self,
        now: Instant,
        is_over_budget: bool,
    ) -> Result<Option<Instant>> {
        let has_work = !(self.woken.is_empty() && self.draining.is_empty() && self.ends.is_empty())
            || (!self.throttled.is_empty() && !is_over_budget)
            || self
                .unanswered
                .back()
                .is_some_and(|(_, deadline)| deadline.is_none());
        if has_work {
            return Err(Error::Busy);
        }
        let retry = (!self.unrevoked.is_empty()).then(|| now + REVOKE_RETRY);
        let answer = self.unanswered.front().and_then(|&(_, deadline)| deadline);
        Ok(retry
            .into_iter()
            .chain(answer)
            .chain(self.ticks.deadline(now))
            .chain(self.aborts.deadline(now))
            .min())
    }
}
