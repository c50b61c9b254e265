//! Work that no packet or transport event brings about, and that progress therefore looks after.

use std::{
    collections::VecDeque,
    mem,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_uct::{Error, Result};

use super::{
    Engine, Phase,
    lane::{Lane, Packet},
    request::RequestId,
};
use crate::PeerId;

/// How long a worker that is never idle goes on reading what a failed peer sent.
const DRAIN_LIMIT: Duration = Duration::from_millis(20);
/// How often a sleeping worker tries again to revoke a key.
const REVOKE_RETRY: Duration = Duration::from_millis(1);
/// A worker that notices a deadline later than this was not being driven.
const ABSENCE: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Chores {
    woken: Vec<PeerId>,
    /// The list that `woken` last was, kept for its memory.
    spare: Vec<PeerId>,
    rare: Vec<Chore>,
    throttled: Vec<PeerId>,
    /// Peers that were greeted, and when they must have answered; soonest first.
    unanswered: VecDeque<(PeerId, Instant)>,
}

enum Chore {
    Hello(PeerId),
    Drain(PeerId, Instant),
    /// There is one of each while its list has entries.
    Throttled,
    Unanswered,
    Finish(usize, RequestId),
    /// The packet is `None` once it is sent.
    Farewell(Lane, u32, Option<Packet>),
}

impl Chores {
    pub(super) fn wake(&mut self, peer: PeerId) {
        self.woken.push(peer);
    }

    pub(super) fn retry_hello(&mut self, peer: PeerId) {
        self.rare.push(Chore::Hello(peer));
    }

    pub(super) fn drain(&mut self, peer: PeerId) {
        self.rare
            .push(Chore::Drain(peer, Instant::now() + DRAIN_LIMIT));
    }

    pub(super) fn throttle(&mut self, peer: PeerId) {
        if self.throttled.is_empty() {
            self.rare.push(Chore::Throttled);
        }
        self.throttled.push(peer);
    }

    pub(super) fn await_answer(&mut self, peer: PeerId, deadline: Instant) {
        if self.unanswered.is_empty() {
            self.rare.push(Chore::Unanswered);
        }
        self.unanswered.push_back((peer, deadline));
    }

    pub(super) fn retry_finish(&mut self, peer: usize, request: RequestId) {
        self.rare.push(Chore::Finish(peer, request));
    }

    pub(super) fn farewell(&mut self, lane: Lane, sender: u32, packet: Packet) {
        let mut packet = Some(packet);
        if !say_farewell(&lane, sender, &mut packet) {
            self.rare.push(Chore::Farewell(lane, sender, packet));
        }
    }
}

/// Returns whether it is over, one way or the other.
fn say_farewell(lane: &Lane, sender: u32, packet: &mut Option<Packet>) -> bool {
    let sent = packet.map_or(Ok(()), |packet| packet.send(lane, sender));
    packet.take_if(|_| sent.is_ok());
    !matches!(
        sent.and_then(|()| lane.endpoint.flush(None)),
        Ok(Poll::Pending) | Err(Error::NoResource)
    )
}

impl Engine {
    #[inline]
    pub(crate) fn has_chores(&self) -> bool {
        !self.chores.woken.is_empty() || !self.chores.rare.is_empty()
    }

    /// Does the chores, after a poll that found nothing if `was_idle`. Returns how many got anywhere.
    pub(crate) fn do_chores(&mut self, was_idle: bool) -> usize {
        self.land_puts();
        let mut woken = mem::replace(&mut self.chores.woken, mem::take(&mut self.chores.spare));
        let mut done = woken.len();
        for id in woken.drain(..) {
            let Ok(index) = self.peers.find(id) else {
                continue;
            };
            self.peers[index].woken = false;
            match self.peers[index].phase {
                Phase::Ended(_) => self.tidy_ended(index),
                _ => self.kick(index),
            }
        }
        self.chores.spare = woken;

        if !self.chores.rare.is_empty() {
            let mut rare = mem::take(&mut self.chores.rare);
            let before = rare.len();
            rare.retain_mut(|chore| self.do_chore(chore, was_idle));
            rare.append(&mut self.chores.rare);
            done += before.saturating_sub(rare.len());
            self.chores.rare = rare;
        }
        done
    }

    /// Returns whether the chore remains.
    fn do_chore(&mut self, chore: &mut Chore, was_idle: bool) -> bool {
        match *chore {
            Chore::Hello(id) => (self.peers.find(id).ok()).is_some_and(|index| {
                self.wire_up(index);
                false
            }),
            Chore::Drain(_, limit) if !was_idle && Instant::now() < limit => true,
            Chore::Drain(id, _) => {
                if let Ok(index) = self.peers.find(id)
                    && let Phase::Draining(cause) = self.peers[index].phase
                {
                    self.finish_drain(index, cause);
                }
                false
            }
            Chore::Throttled if self.is_over_budget() => true,
            Chore::Throttled => {
                let peers = mem::take(&mut self.chores.throttled);
                peers.into_iter().for_each(|peer| self.relieve(peer));
                false
            }
            Chore::Unanswered => self.expire_unanswered(),
            Chore::Finish(peer, id) => self.slot_of(peer, id).is_some_and(|slot| {
                self.try_finish(slot);
                false
            }),
            Chore::Farewell(ref lane, sender, ref mut packet) => {
                !say_farewell(lane, sender, packet)
            }
        }
    }

    /// Gives up on the peers that have not answered in time. Returns whether others still may.
    fn expire_unanswered(&mut self) -> bool {
        let now = Instant::now();
        while let Some(&(id, deadline)) = self.chores.unanswered.front() {
            let silent = (self.peers.find(id).ok()).filter(|&index| self.is_silent(index));
            if silent.is_some() && now < deadline {
                return true;
            }
            self.chores.unanswered.pop_front();
            match (silent, self.answer_deadline()) {
                (None, _) => {}
                // It is this side that was away, and the peer may have been waiting for it.
                (Some(_), Some(later)) if now > deadline + ABSENCE => {
                    self.chores.unanswered.push_back((id, later));
                }
                (Some(index), _) => {
                    tracing::warn!(
                        "a peer did not answer within CONNECT_TIMEOUT: it does not call progress, \
                         or has no path back; check TLS and NET_DEVICES there, and its log"
                    );
                    self.cut_off(index, Error::TimedOut);
                }
            }
        }
        false
    }

    /// When a sleeping worker next has a chore; `Busy` if it has work now. Chores that wait for a
    /// transport have no time, since the transport wakes the worker.
    pub(crate) fn next_chore(&self) -> Result<Option<Instant>> {
        let is_draining = self
            .chores
            .rare
            .iter()
            .any(|it| matches!(it, Chore::Drain(..)));
        if is_draining || !self.chores.woken.is_empty() || !self.due.is_empty() {
            return Err(Error::Busy);
        }
        let time = |chore: &Chore| match *chore {
            Chore::Throttled => (!self.is_over_budget()).then(Instant::now),
            Chore::Unanswered => self
                .chores
                .unanswered
                .front()
                .map(|&(_, deadline)| deadline),
            Chore::Finish(..) => Some(Instant::now() + REVOKE_RETRY),
            Chore::Hello(_) | Chore::Drain(..) | Chore::Farewell(..) => None,
        };
        Ok(self.chores.rare.iter().filter_map(time).min())
    }
}
