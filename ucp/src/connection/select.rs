//! Choosing the transports to a peer, from their attributes alone.

use std::time::Duration;

use ucrux_uct::{Capabilities, Error, SetupError};

use super::link::Lane;
use crate::{PeerId, WorkerAddress, context::ResourceId, engine::Shared};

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
}

impl Candidates {
    /// Fails unless some way can carry a first packet.
    pub(super) fn new(address: WorkerAddress, shared: &Shared) -> Result<Self, SetupError> {
        let mut candidates = Self {
            address,
            ranked: Vec::new(),
            failures: Vec::new(),
        };
        candidates.ranked = candidates.rank(shared);
        let introduces = |it: &Candidate| shared.resource(it.ends.local).introduces();
        match candidates.ranked.iter().any(introduces) {
            true => Ok(candidates),
            false => Err(candidates.unreachable(shared)),
        }
    }

    fn rank(&self, shared: &Shared) -> Vec<Candidate> {
        let candidate = |local| {
            let (remote, resource) = (
                self.counterpart(local, shared).ok()?,
                shared.resource(local),
            );
            let attributes = resource.md.attributes();
            Some(Candidate {
                ends: Ends { local, remote },
                is_allowed: !resource.auxiliary && !self.address.entry(remote)?.auxiliary,
                cost: attributes.latency + attributes.overhead,
            })
        };
        let mut by_cost: Vec<_> = shared.resource_ids().filter_map(candidate).collect();
        by_cost.sort_by_key(|it| it.cost);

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

    /// The peer's interface that ours should talk to: on a device of the same name, if it can.
    pub(super) fn counterpart(
        &self,
        local: ResourceId,
        shared: &Shared,
    ) -> Result<ResourceId, SetupError> {
        let iface = shared.iface(local)?;
        let (transport, device) = (iface.md().transport(), iface.md().device().name.as_bytes());
        let mut entries: Vec<_> = self.address.entries().collect();
        entries.retain(|(_, entry)| entry.address.transport() == transport);
        entries.sort_by_key(|(_, entry)| *entry.device != *device);
        let mut reason = None;
        for (remote, entry) in entries {
            match iface.check_reachable(&entry.address) {
                Ok(()) => return Ok(remote),
                Err(error) => reason = reason.or(Some(error)),
            }
        }
        Err(reason.unwrap_or_else(|| {
            SetupError::new(Error::Unreachable, "the peer's address does not offer it")
        }))
    }

    /// Why nothing reaches the peer.
    pub(super) fn unreachable(&self, shared: &Shared) -> SetupError {
        if let Some((_, last)) = self.failures.last() {
            return last.clone();
        }
        let reason = |local| match self.counterpart(local, shared) {
            Err(error) => format!("{}: {error}", shared.resource(local)),
            Ok(_) => format!(
                "{}: it cannot make a connection by itself",
                shared.resource(local)
            ),
        };
        let reasons: Vec<_> = shared.resource_ids().map(reason).collect();
        let message = format!(
            "no transport reaches the peer; check TLS and NET_DEVICES on both sides ({})",
            reasons.join("; ")
        );
        SetupError::new(Error::Unreachable, message)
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

    /// Why a way that is better than `chosen` was given up, if one was.
    pub(super) fn fallback_to(&self, chosen: ResourceId) -> Option<&SetupError> {
        let better = self.ranked.iter().take_while(|it| it.ends.local != chosen);
        (better.filter(|it| it.is_allowed)).find_map(|it| self.failure_of(it.ends.local))
    }

    /// The ways that may access the peer's memory: `main`, which carries its packets, and any that
    /// is clearly faster without going further afield.
    pub(super) fn accessors(
        &self,
        main: ResourceId,
        shared: &Shared,
    ) -> impl Iterator<Item = Ends> {
        let may_access = move |it: &Candidate| {
            let (carrier, side) = (shared.resource(main), shared.resource(it.ends.local));
            let reach = Capabilities::INTER_PROCESS | Capabilities::INTER_HOST;
            let [ours, theirs] = [carrier, side].map(|it| it.md.attributes());
            let leaves_the_host = side.is_rdma_device()
                && !carrier.is_rdma_device()
                && carrier.has(Capabilities::ONE_SIDED);
            it.ends.local == main
                || side.is_for_device()
                || (it.is_allowed
                    && side.has(Capabilities::CONNECT_TO_IFACE)
                    && carrier.has(theirs.capabilities & reach)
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
        let lane = self.lane(ends, shared)?;
        lane.endpoint.set_user_data(peer.to_bits());
        Ok(lane)
    }

    /// A lane whose end concerns no connection.
    pub(super) fn lane(&self, ends: Ends, shared: &Shared) -> Result<Lane, SetupError> {
        let address = &self
            .address
            .entry(ends.remote)
            .ok_or(Error::Protocol)?
            .address;
        Ok(Lane::owning(
            shared.iface(ends.local)?.connect(address)?,
            ends,
        ))
    }
}
