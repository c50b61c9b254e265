//! When to probe which peer.
//!
//! Peers take turns in rounds, and each tick has a budget. So probing costs a send nothing, and
//! with very many peers the rounds get longer instead of the work heavier.

use std::time::{Duration, Instant};

use ucrux_ucs::arbiter::RoundRobin;

use crate::{local_peers::LocalPeers, settings::ReliableSettings};

const PROBES_PER_TICK: u32 = 512;
/// Beyond this many peers on other hosts, a round takes another interval for each as many. The
/// probes of a whole job then grow with its size, not with the square of it.
const REMOTE_PROBES_PER_INTERVAL: u32 = 256;
/// How soon a sleeping worker goes on with an unfinished round.
const RESUME_AFTER: Duration = Duration::from_millis(50);

/// Where a peer is, which decides how often it is probed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Locality {
    ThisHost,
    OtherHost,
}

impl Locality {
    pub(crate) fn new(on_this_host: bool) -> Self {
        if on_this_host {
            Self::ThisHost
        } else {
            Self::OtherHost
        }
    }
}

#[derive(Default)]
struct Round {
    /// `None` turns it off.
    period: Option<Duration>,
    members: RoundRobin,
    count: u32,
    /// How many members have not had their turn.
    left: u32,
    next_start: Option<Instant>,
}

pub(crate) struct Keepalive {
    pub(crate) local_peers: LocalPeers,
    next_check: Option<Instant>,
    rounds: [Round; 2],
    urgent: RoundRobin,
    budget: u32,
}

impl Keepalive {
    pub(crate) fn new(settings: &ReliableSettings) -> Self {
        let periods = [
            settings.local_keepalive_interval,
            settings.keepalive_interval,
        ];
        Self {
            rounds: periods.map(|period| Round {
                period: period.value(),
                ..Round::default()
            }),
            local_peers: LocalPeers::default(),
            next_check: None,
            urgent: RoundRobin::default(),
            budget: 0,
        }
    }

    /// Probes `peer` from now on, as often as suits its `locality`.
    pub(crate) fn watch(&mut self, peer: u32, locality: Locality) {
        if self.rounds[locality as usize].members.contains(peer) {
            return;
        }
        self.leave_rounds(peer);
        let round = &mut self.rounds[locality as usize];
        if round.period.is_some() {
            round.members.push_back(peer);
            round.count += 1;
        }
    }

    pub(crate) fn forget(&mut self, peer: u32) {
        self.leave_rounds(peer);
        self.urgent.remove(peer);
        self.local_peers.forget(peer);
    }

    fn leave_rounds(&mut self, peer: u32) {
        for round in &mut self.rounds {
            if round.members.contains(peer) {
                round.members.remove(peer);
                round.count -= 1;
                round.left = round.left.min(round.count);
            }
        }
    }

    /// Probes `peer` as soon as possible, outside the budget.
    pub(crate) fn probe_now(&mut self, peer: u32) {
        self.urgent.push_back(peer);
    }

    pub(crate) fn tick(&mut self, now: Instant) {
        self.budget = PROBES_PER_TICK;
        for (round, per_interval) in self
            .rounds
            .iter_mut()
            .zip([u32::MAX, REMOTE_PROBES_PER_INTERVAL])
        {
            let Some(period) = round.period.filter(|_| round.count > 0) else {
                round.next_start = None;
                continue;
            };
            match round.next_start {
                Some(start) if now < start || round.left > 0 => continue,
                Some(_) => round.left = round.count,
                None => {}
            }
            round.next_start = Some(match round.count.div_ceil(per_interval) {
                1 => now + period,
                intervals => now + period * intervals,
            });
        }
    }

    /// Whether the process of any peer on this host has exited. It checks twice in each round of
    /// local probes, so that a worker which sleeps between rounds checks in each.
    pub(crate) fn check_local_peers(&mut self, now: Instant) -> bool {
        let period = self.rounds[Locality::ThisHost as usize].period;
        let Some(period) = period.filter(|_| self.next_check.is_none_or(|next| now >= next)) else {
            return false;
        };
        self.next_check = Some(now + period / 2);
        self.local_peers.poll()
    }

    /// The next peer that is due.
    pub(crate) fn next_due(&mut self) -> Option<u32> {
        if let Some(peer) = self.urgent.pop_front() {
            return Some(peer);
        }
        // The rounds alternate, so that a crowded one cannot use up every budget.
        let first = self.budget.checked_sub(1)? as usize % 2;
        let due = [first, 1 - first]
            .into_iter()
            .find(|&i| self.rounds[i].left > 0)?;
        let round = &mut self.rounds[due];
        let peer = round.members.pop_front()?;
        round.members.push_back(peer);
        round.left -= 1;
        self.budget -= 1;
        Some(peer)
    }

    /// When the next tick is needed.
    pub(crate) fn deadline(&self, now: Instant) -> Option<Instant> {
        let active = self.rounds.iter().filter(|round| round.count > 0);
        let due = |round: &Round| match (round.left, round.next_start) {
            (0, Some(start)) => start,
            _ => now + RESUME_AFTER,
        };
        active.map(due).min()
    }
}

#[cfg(test)]
mod tests {
    use ucrux_config::Config;

    use super::*;

    #[test]
    fn remote_probes_stay_bounded_as_peers_grow() {
        for (peers, expected) in [(10, 10 * 120), (256, 256 * 120), (10_240, 256 * 120)] {
            let mut keepalive = Keepalive::new(&Config::default().read().unwrap());
            (0..peers).for_each(|peer| keepalive.watch(peer, Locality::OtherHost));
            let (start, mut probes) = (Instant::now(), 0);
            // Two minutes, and the rest of the last round.
            for tick in 0..121 * 20 {
                keepalive.tick(start + Duration::from_millis(50) * tick);
                probes += std::iter::from_fn(|| keepalive.next_due()).count();
            }
            assert_eq!(probes, expected, "{peers} peers");
        }
    }

    #[test]
    fn a_crowd_is_probed_in_turn_within_the_budget() {
        let mut keepalive = Keepalive::new(&Config::default().read().unwrap());
        let crowd = 10_000;
        (0..crowd).for_each(|peer| keepalive.watch(peer, Locality::ThisHost));
        keepalive.watch(crowd, Locality::OtherHost);
        keepalive.forget(7);

        let start = Instant::now();
        let mut probes = vec![0; crowd as usize + 1];
        for tick in 0..30 {
            keepalive.tick(start + Duration::from_millis(40) * tick);
            let due: Vec<_> = std::iter::from_fn(|| keepalive.next_due()).collect();
            assert!(due.len() <= PROBES_PER_TICK as usize);
            due.iter().for_each(|&peer| probes[peer as usize] += 1);
        }
        assert_eq!((probes.remove(7), probes.pop()), (0, Some(1)));
        assert!(probes.iter().all(|count| (1..=2).contains(count)));
    }
}
