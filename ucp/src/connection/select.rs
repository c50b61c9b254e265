//! Choosing the transports to a peer, from their attributes alone.

use std::{
    cell::OnceCell,
    cmp::Reverse,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

use ucrux_uct::{Address, Capabilities, Error, Routing, SetupError};

use super::{link::Lane, rails::plan::one_for_each_device};
use crate::{PeerId, WorkerAddress, context::ResourceId, engine::Shared, settings::AtomicMode};

/// With this many peers, a transport that pairs endpoints gives way to one on the same device that
/// does not: each pair takes room in the device's cache.
const MANY_PEERS: usize = 64;

/// One of our resources, and one of the peer's.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ends {
    pub(crate) local: ResourceId,
    pub(crate) remote: ResourceId,
}

/// Two resources that reach each other.
#[derive(Clone, Copy)]
pub(crate) struct Candidate {
    pub(crate) ends: Ends,
    /// Whether both sides allow it for more than introductions.
    pub(super) is_allowed: bool,
    pub(super) cost: Duration,
}

/// A peer's address, and the ways to it.
pub(crate) struct Candidates {
    pub(crate) address: WorkerAddress,
    /// Best first.
    ranked: Vec<Candidate>,
    /// Our resources that reached the peer in theory only.
    pub(super) failures: Vec<(ResourceId, SetupError)>,
    /// Those among the failures that were only silent, until they are tried again.
    passed_over: Vec<ResourceId>,
    may_pass_over: bool,
    /// The ways that may be rails, best first. They are looked for only if the peer is on another host.
    rails: OnceCell<Vec<Candidate>>,
}

impl Candidates {
    /// Fails unless some way can carry a first packet.
    pub(super) fn new(address: WorkerAddress, shared: &Shared) -> Result<Self, SetupError> {
        let mut candidates = Self {
            address,
            ranked: Vec::new(),
            failures: Vec::new(),
            passed_over: Vec::new(),
            may_pass_over: true,
            rails: OnceCell::new(),
        };
        let firsts = shared
            .resource_ids()
            .filter(|&it| !shared.resource(it).is_further);
        candidates.ranked = candidates.rank(firsts, shared);
        let introduces = |it: &Candidate| shared.resource(it.ends.local).introduces();
        match candidates.ranked.iter().any(introduces) {
            true => Ok(candidates),
            false => Err(candidates.unreachable(shared)),
        }
    }

    fn rank(&self, locals: impl Iterator<Item = ResourceId>, shared: &Shared) -> Vec<Candidate> {
        let mut by_cost = Vec::<Candidate>::new();
        for local in locals {
            let is_taken = |remote| by_cost.iter().any(|it| it.ends.remote == remote);
            let remote = self.counterpart(local, is_taken, shared).ok();
            by_cost
                .extend(remote.and_then(|remote| self.candidate(Ends { local, remote }, shared)));
        }
        // A card's atomics are atomic only with its own, so then every connection takes the first.
        let keeps_order = shared.settings().atomic_mode == AtomicMode::Device;
        let unsorted = by_cost.clone();
        by_cost.sort_by_cached_key(|it| {
            let resource = shared.resource(it.ends.local);
            let is_on_device = |other: &&Candidate| {
                shared.resource(other.ends.local).md.device() == resource.md.device()
            };
            let first_on_device = unsorted.iter().find(is_on_device).unwrap_or(it);
            let merit = || {
                (
                    Reverse((resource.md.device().priority, resource.bandwidth())),
                    resource.distance,
                    self.lot(first_on_device.ends, shared),
                )
            };
            let is_ranked =
                resource.md.device().is_network && !(keeps_order && resource.is_rdma_device());
            (it.cost, is_ranked.then(merit))
        });

        // On each card, the kind of connection that suits the number of peers comes first.
        let prefers_pairs = shared.expected_peers() < MANY_PEERS;
        let resource = |it: &Candidate| shared.resource(it.ends.local);
        let mut ranked = by_cost.clone();
        ranked.sort_by_key(|it| {
            let best = by_cost.iter().position(|other| {
                other.ends == it.ends
                    || (resource(it).is_rdma_device()
                        && resource(other).md.device() == resource(it).md.device())
            });
            let is_paired = !resource(it).has(Capabilities::CONNECT_TO_IFACE);
            (best, is_paired != prefers_pairs)
        });
        ranked
    }

    fn candidate(&self, ends: Ends, shared: &Shared) -> Option<Candidate> {
        let resource = shared.resource(ends.local);
        Some(Candidate {
            ends,
            is_allowed: !resource.auxiliary && !self.address.entry(ends.remote)?.auxiliary,
            cost: resource.cost(),
        })
    }

    /// Decides between equal cards, so that a host's connections spread over them. Both sides draw the same.
    fn lot(&self, ends: Ends, shared: &Shared) -> u64 {
        let entries = [
            shared.address.entry(ends.local),
            self.address.entry(ends.remote),
        ];
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        (entries.iter().flatten()).fold(0, |lot, it| lot ^ hasher.hash_one(it.address.as_bytes()))
    }

    /// The peer's interface that ours should talk to: on a device of the same name if it can, and else
    /// on one that is not `is_taken`.
    pub(super) fn counterpart(
        &self,
        local: ResourceId,
        is_taken: impl Fn(ResourceId) -> bool,
        shared: &Shared,
    ) -> Result<ResourceId, SetupError> {
        let (iface, is_further) = (shared.iface(local)?, shared.resource(local).is_further);
        let (transport, device) = (iface.md().transport(), iface.md().device().name.as_bytes());
        let mut entries: Vec<_> = self.address.entries().collect();
        entries.retain(|(_, entry)| entry.address.transport() == transport);
        entries.sort_by_key(|&(id, it)| {
            (
                it.is_further != is_further,
                *it.device != *device,
                is_taken(id),
            )
        });
        let mut reason = None;
        for (remote, entry) in entries {
            match iface.check_reachable(&entry.address) {
                Ok(()) => return Ok(remote),
                Err(error) => reason = reason.or(Some(error)),
            }
        }
        Err(reason.unwrap_or_else(|| {
            SetupError::new(
                Error::Unreachable,
                "the peer's address does not offer it; see its TLS and NET_DEVICES",
            )
        }))
    }

    /// Why nothing reaches the peer.
    pub(super) fn unreachable(&self, shared: &Shared) -> SetupError {
        if let Some((_, last)) = self.failures.last() {
            let tried: Vec<_> = self.describe_failures(shared).collect();
            return SetupError::new(last.kind(), tried.join("; "));
        }
        let reason = |local| match self.counterpart(local, |_| false, shared) {
            Err(error) => format!("{}: {error}", shared.resource(local)),
            Ok(_) => format!(
                "{}: it cannot make a connection by itself",
                shared.resource(local)
            ),
        };
        let reasons: Vec<_> = (shared
            .resource_ids()
            .filter(|&it| !shared.resource(it).is_further))
        .map(reason)
        .collect();
        let message = format!(
            "no transport reaches the peer, which has {}; check TLS and NET_DEVICES on both sides ({})",
            self.address.devices().join(", "),
            reasons.join("; ")
        );
        SetupError::new(Error::Unreachable, message)
    }

    /// Gives up the ways of `local`. If that leaves none, those that were only silent get their full time.
    pub(super) fn fail(&mut self, local: ResourceId, error: SetupError) {
        self.failures.push((local, error));
        if self.remaining().next().is_none() {
            self.restore_passed_over();
            self.may_pass_over = false;
        }
    }

    /// Makes the ways that were only silent count again.
    pub(super) fn restore_passed_over(&mut self) {
        let passed_over = std::mem::take(&mut self.passed_over);
        self.failures.retain(|it| !passed_over.contains(&it.0));
    }

    /// Gives up the ways on the device of `local` for being silent, if another device has one that can
    /// carry a first packet. Tells whether it did. Either way, every rail is a candidate from now on.
    pub(super) fn pass_over(
        &mut self,
        local: ResourceId,
        error: &SetupError,
        shared: &Shared,
    ) -> bool {
        let is_new = |it: &Candidate| {
            self.ranked
                .iter()
                .all(|known| known.ends.local != it.ends.local)
        };
        let further: Vec<_> = self.rails(shared).iter().copied().filter(is_new).collect();
        self.ranked.extend(further);
        let device = |it| shared.resource(it).md.device();
        let (silent, others): (Vec<_>, Vec<_>) = self
            .remaining()
            .partition(|it| device(it.ends.local) == device(local));
        let is_way = |it: &Candidate| it.is_allowed && self.may_be_rail(it.ends, shared);
        let introduces = |it: &Candidate| {
            shared.resource(it.ends.local).introduces() && self.may_be_rail(it.ends, shared)
        };
        let passes =
            self.may_pass_over && others.iter().any(is_way) && others.iter().any(introduces);
        if passes {
            for it in silent {
                self.passed_over.push(it.ends.local);
                self.failures.push((it.ends.local, error.clone()));
            }
        }
        passes
    }

    /// Each way that has failed, and why.
    pub(super) fn describe_failures(&self, shared: &Shared) -> impl Iterator<Item = String> {
        (self.failures.iter()).map(|(local, error)| format!("{}: {error}", shared.resource(*local)))
    }

    pub(super) fn failure_of(&self, local: ResourceId) -> Option<&SetupError> {
        let failure = self.failures.iter().find(|(failed, _)| *failed == local);
        failure.map(|(_, error)| error)
    }

    /// Those that have not failed, best first.
    pub(super) fn remaining(&self) -> impl Iterator<Item = Candidate> {
        (self.ranked.iter().copied()).filter(|it| self.failure_of(it.ends.local).is_none())
    }

    /// The best way that can carry a first packet.
    pub(super) fn introducer(&self, shared: &Shared) -> Option<Ends> {
        (self.remaining().map(|it| it.ends)).find(|it| shared.resource(it.local).introduces())
    }

    /// A way on each device but that of `first`, if that leads to another host.
    pub(super) fn other_introducers(&self, first: Option<Ends>, shared: &Shared) -> Vec<Ends> {
        let device = |it: &Ends| shared.resource(it.local).md.device();
        let mut ways = Vec::from_iter(first.filter(|&it| self.may_be_rail(it, shared)));
        if ways.is_empty() {
            return ways;
        }
        for &Candidate { ends, .. } in self.rails(shared) {
            let is_new = ways.iter().all(|it| device(it) != device(&ends));
            if is_new && shared.resource(ends.local).introduces() {
                ways.push(ends);
            }
        }
        ways.split_off(1)
    }

    /// The ways on cards that keep no connection to the peer, with its addresses. Only `among` counts, if given.
    pub(super) fn connectionless(
        &self,
        among: Option<Ends>,
        shared: &Shared,
    ) -> Vec<(Ends, Address)> {
        let is_such = |it: &Ends| {
            let resource = shared.resource(it.local);
            resource.is_rdma_device()
                && resource.introduces()
                && among.is_none_or(|only| only == *it)
        };
        let ways = self.ranked.iter().map(|it| it.ends).filter(is_such);
        ways.filter_map(|it| Some((it, self.address.entry(it.remote)?.address.clone())))
            .collect()
    }

    /// Why a way that is better than `chosen` was given up, if one was.
    pub(super) fn fallback_to(&self, chosen: ResourceId) -> Option<&SetupError> {
        let better = self.ranked.iter().take_while(|it| it.ends.local != chosen);
        (better.filter(|it| it.is_allowed)).find_map(|it| self.failure_of(it.ends.local))
    }

    /// Whether `ends` are two interfaces of one transport, whose traffic leaves this host.
    pub(super) fn may_be_rail(&self, ends: Ends, shared: &Shared) -> bool {
        let (Ok(iface), Some(entry)) = (shared.iface(ends.local), self.address.entry(ends.remote))
        else {
            return false;
        };
        let resource = shared.resource(ends.local);
        (resource.carries_messages() && entry.address.transport() == iface.md().transport())
            && (resource.auxiliary
                || entry.auxiliary
                || resource.has(Capabilities::INTER_HOST) && !iface.stays_in_host(&entry.address))
    }

    pub(super) fn rails(&self, shared: &Shared) -> &[Candidate] {
        self.rails.get_or_init(|| {
            let carries = |it: &&Candidate| {
                it.is_allowed && shared.resource(it.ends.local).carries_messages()
            };
            let best = self.ranked.iter().find(carries);
            let is_other = self.address.is_full() && self.address.worker != shared.address.worker;
            if !(is_other && best.is_some_and(|it| self.may_be_rail(it.ends, shared))) {
                return Vec::new();
            }
            let mut rails = self.rank(shared.resource_ids(), shared);
            rails.retain(|it| self.may_be_rail(it.ends, shared));
            rails
        })
    }

    /// On how many of our devices there is a rail. It is zero for a peer on this host.
    pub(super) fn count_rails(&self, shared: &Shared) -> u32 {
        one_for_each_device(self.rails(shared), None, shared).len() as u32
    }

    /// The ways that may access the peer's memory: `main`, which carries its packets, and any that
    /// is clearly faster without going further afield.
    pub(super) fn accessors(
        &self,
        main: ResourceId,
        shared: &Shared,
    ) -> impl Iterator<Item = Ends> {
        let may_access = move |it: &Candidate| {
            let (main_side, side) = (shared.resource(main), shared.resource(it.ends.local));
            let reach = Capabilities::INTER_PROCESS | Capabilities::INTER_HOST;
            let [ours, theirs] = [main_side, side].map(|it| it.md.attributes());
            let leaves_the_host = side.is_rdma_device()
                && !main_side.is_rdma_device()
                && main_side.has(Capabilities::ONE_SIDED);
            it.ends.local == main
                || side.is_for_device()
                || (it.is_allowed
                    && side.has(Capabilities::CONNECT_TO_IFACE)
                    && main_side.has(theirs.capabilities & reach)
                    && !leaves_the_host
                    && theirs.bandwidth > 1.25 * ours.bandwidth)
        };
        self.remaining().filter(may_access).map(|it| it.ends)
    }

    pub(super) fn connect(
        &self,
        ends: Ends,
        peer: PeerId,
        shared: &Shared,
    ) -> Result<Lane, SetupError> {
        self.connect_by(ends, Routing::Any, peer, shared)
    }

    pub(super) fn connect_by(
        &self,
        ends: Ends,
        routing: Routing,
        peer: PeerId,
        shared: &Shared,
    ) -> Result<Lane, SetupError> {
        let lane = self.lane_by(ends, routing, shared)?;
        lane.endpoint.set_user_data(peer.to_bits());
        Ok(lane)
    }

    /// A lane whose end concerns no connection.
    pub(super) fn lane(&self, ends: Ends, shared: &Shared) -> Result<Lane, SetupError> {
        self.lane_by(ends, Routing::Any, shared)
    }

    fn lane_by(&self, ends: Ends, routing: Routing, shared: &Shared) -> Result<Lane, SetupError> {
        let entry = self.address.entry(ends.remote).ok_or(Error::Protocol)?;
        let endpoint = (shared.iface(ends.local)?).connect_by(&entry.address, routing)?;
        Ok(Lane::owning(endpoint, ends))
    }
}
