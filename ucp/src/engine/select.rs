//! Choosing paths, from attributes alone.

use std::time::Duration;

use ucrux_uct::{Capabilities, Error, SetupError};

use super::{Engine, Phase, lane::Lane, transfer};
use crate::{
    Method, Operation, Path, Paths, PeerId, RemoteKey, UnusedPath, WorkerAddress,
    context::Resource,
    key::{Key, Route},
    wire::MESSAGE_COST,
};

/// With this many peers, a transport that pairs endpoints gives way to one on the same device that
/// does not: each pair takes room in the device's cache.
const MANY_PEERS: usize = 64;
/// The sizes from which a round trip and a registration cost less than copying does: usually, and
/// where registering pins pages.
const RENDEZVOUS_FROM: [usize; 2] = [128 << 10, 256 << 10];
const ZCOPY_FROM: [usize; 2] = [16 << 10, 256 << 10];

/// One of our resources that reaches one of the peer's.
#[derive(Clone, Copy)]
pub(super) struct Candidate {
    pub(super) local: usize,
    pub(super) remote: usize,
    /// Whether both sides allow it for more than introductions.
    pub(super) is_allowed: bool,
    cost: Duration,
}

impl Candidate {
    pub(super) fn ends(self) -> (usize, usize) {
        (self.local, self.remote)
    }
}

impl Engine {
    pub(super) fn resource(&self, local: usize) -> &Resource {
        &self.context.0.resources[local]
    }

    /// The resources that reach `address`, best first.
    pub(super) fn candidates(&self, address: &WorkerAddress) -> Vec<Candidate> {
        let candidate = |local: usize| {
            let remote = self.counterpart(local, address).ok()?;
            let attributes = self.resource(local).md.attributes();
            Some(Candidate {
                local,
                remote,
                is_allowed: !self.resource(local).auxiliary && !address.entries[remote].auxiliary,
                cost: attributes.latency + attributes.overhead,
            })
        };
        let mut candidates: Vec<_> = (0..self.ifaces.len()).filter_map(candidate).collect();
        candidates.sort_by_key(|it| it.cost);

        // On each device, the kind of connection that suits the number of peers comes first.
        let prefers_pairs = self.expected_peers() < MANY_PEERS;
        let device = |it: &Candidate| self.resource(it.local).md.device();
        let ranked = candidates.clone();
        candidates.sort_by_key(|it| {
            let best = ranked.iter().position(|other| {
                other.local == it.local
                    || (self.resource(it.local).is_rdma_device() && device(other) == device(it))
            });
            let is_paired = !self.resource(it.local).has(Capabilities::CONNECT_TO_IFACE);
            (best, is_paired != prefers_pairs)
        });
        candidates
    }

    fn expected_peers(&self) -> usize {
        let hinted = self.context.offer().provides.expected_peers;
        let stated = self.context.0.settings.num_eps.value();
        stated.unwrap_or_else(|| hinted.max(self.peers.count()))
    }

    /// The peer's interface that ours should talk to: on a device of the same name, if it can.
    fn counterpart(&self, local: usize, address: &WorkerAddress) -> Result<usize, SetupError> {
        let iface = &self.ifaces[local];
        let (transport, device) = (iface.md().transport(), iface.md().device().name.as_bytes());
        let mut entries: Vec<_> = address.entries.iter().enumerate().collect();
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

    /// Why nothing reaches `address`.
    pub(super) fn unreachable(&self, address: &WorkerAddress) -> SetupError {
        let reason = |local| {
            let error = self
                .counterpart(local, address)
                .err()
                .map(|error| error.to_string());
            let reason = error.unwrap_or_else(|| "it cannot make a connection by itself".into());
            format!("{}: {reason}", self.resource(local))
        };
        let reasons: Vec<_> = (0..self.ifaces.len()).map(reason).collect();
        let message = format!(
            "no transport reaches the peer; check TLS and NET_DEVICES on both sides ({})",
            reasons.join("; ")
        );
        SetupError::new(Error::Unreachable, message)
    }

    /// The length from which messages to a peer with this `window` use a rendezvous.
    pub(super) fn choose_threshold(&self, index: usize, window: usize) -> usize {
        let resource = self.resource(self.peers[index].lanes[0].local);
        let usual = RENDEZVOUS_FROM[usize::from(resource.is_rdma_device())];
        let stated = self
            .context
            .0
            .settings
            .rndv_thresh
            .value()
            .map(|size| size.0);
        (stated.unwrap_or(usual)).min(window / 2 - MESSAGE_COST)
    }

    pub(super) fn zcopy_from(&self, resource: &Resource) -> usize {
        let stated = self
            .context
            .0
            .settings
            .zcopy_thresh
            .value()
            .map(|size| size.0);
        stated.unwrap_or(ZCOPY_FROM[usize::from(resource.is_rdma_device())])
    }

    /// The resources that may access the peer's memory: the one that carries its packets, and any
    /// that is clearly faster without going further afield.
    pub(super) fn accessors(&self, index: usize) -> impl Iterator<Item = Candidate> {
        let peer = &self.peers[index];
        let main = peer.lanes.first().map(|lane| lane.local);
        let wireup = peer.wireup.iter().filter(move |_| main.is_some());
        wireup.flat_map(|it| it.remaining()).filter(move |it| {
            let (main, side) = (self.resource(main.unwrap_or(0)), self.resource(it.local));
            let reach = Capabilities::INTER_PROCESS | Capabilities::INTER_HOST;
            let [ours, theirs] = [main, side].map(|it| it.md.attributes());
            std::ptr::eq(main, side)
                || side.is_for_device()
                || (it.is_allowed
                    && side.has(Capabilities::CONNECT_TO_IFACE)
                    && main.has(theirs.capabilities & reach)
                    && (main.is_rdma_device()
                        || !side.is_rdma_device()
                        || !main.has(Capabilities::ONE_SIDED))
                    && theirs.bandwidth > 1.25 * ours.bandwidth)
        })
    }

    pub(super) fn bandwidth(&self, local: usize) -> u64 {
        self.resource(local).md.attributes().bandwidth as u64
    }

    /// The resource by which the peer can fetch the bytes of a rendezvous.
    pub(super) fn bulk_resource(&self, index: usize) -> Option<usize> {
        let can_serve = |&local: &usize| {
            let resource = self.resource(local);
            let attributes = resource.md.attributes();
            attributes
                .on_registered_memory
                .contains(Capabilities::GET_ZCOPY)
                && resource.md.device().memory_type == ucrux_uct::MemoryType::Host
                && (self.peers[index].use_device_rdma || !resource.is_rdma_device())
        };
        let locals = self.accessors(index).map(|it| it.local);
        locals
            .filter(can_serve)
            .max_by_key(|&local| self.bandwidth(local))
    }

    /// How an open peer's region is reached without emulation, if it can be.
    #[inline]
    pub(super) fn route<'k>(&mut self, index: usize, key: &'k Key) -> Option<&'k Route> {
        let parts = key.parts.iter().map(|(remote, bytes)| (*remote, &**bytes));
        key.route
            .get_or_init(|| self.find_route(index, parts))
            .as_ref()
    }

    /// Picks among the keys that the peer's resources made, and connects a lane if need be.
    pub(super) fn find_route<'a>(
        &mut self,
        index: usize,
        parts: impl Iterator<Item = (usize, &'a [u8])>,
    ) -> Option<Route> {
        let unpack = |(remote, bytes)| {
            let way = self.accessors(index).find(|it| it.remote == remote)?;
            let key = self.resource(way.local).md.unpack_key(bytes).ok()?;
            (!key.capabilities().is_empty()).then_some((way, key))
        };
        let (way, key) = parts
            .filter_map(unpack)
            .max_by_key(|(way, _)| self.bandwidth(way.local))?;
        let lanes = &self.peers[index].lanes;
        let lane = match lanes
            .iter()
            .position(|lane| (lane.local, lane.remote) == way.ends())
        {
            Some(lane) => lane,
            None => {
                let lane = self.connect_lane(index, way).ok()?;
                self.peers[index].lanes.push(lane);
                self.peers[index].lanes.len() - 1
            }
        };
        Some(Route { lane, key })
    }

    pub(super) fn connect_lane(&self, index: usize, way: Candidate) -> Result<Lane, SetupError> {
        let (peer, iface) = (&self.peers[index], &self.ifaces[way.local]);
        let wireup = peer.wireup.as_ref().ok_or(Error::Closed)?;
        let endpoint = iface.connect(&wireup.address.entries[way.remote].address)?;
        endpoint.set_user_data(peer.id.to_bits());
        Ok(Lane::new(
            endpoint.handle(),
            Some(endpoint),
            iface,
            way.ends(),
        ))
    }

    pub(super) fn path(&self, local: usize, method: Method) -> Path {
        let md = &self.resource(local).md;
        Path {
            transport: md.transport(),
            device: md.device().name.clone(),
            method,
            reason: None,
        }
    }

    pub(crate) fn paths(&self, id: PeerId) -> Paths {
        let peer = self
            .peers
            .find(id)
            .ok()
            .map(|index| (index, &self.peers[index]));
        let open = peer.filter(|(_, peer)| peer.phase == Phase::Open);
        let main = open.map(|(_, peer)| peer.lanes[0].local);
        let wireup = peer.and_then(|(_, peer)| peer.wireup.as_deref());
        let reason = |local: usize| {
            let (wireup, resource) = (wireup?, self.resource(local));
            let failure = wireup.failures.iter().find(|(failed, _)| *failed == local);
            let way = wireup.remaining().find(|it| it.local == local);
            Some(match (failure, way) {
                _ if main == Some(local) => return None,
                (Some((_, error)), _) => format!("connecting failed: {error}"),
                (_, None) => self.counterpart(local, &wireup.address).err()?.to_string(),
                _ if !resource.carries_messages() => "it carries no messages".into(),
                (_, Some(way)) if !way.is_allowed => "TLS allows it only for connecting".into(),
                _ if resource.md.device() == self.resource(main?).md.device()
                    && resource.is_rdma_device() =>
                {
                    format!(
                        "another transport of the device suits {} peers better",
                        self.expected_peers()
                    )
                }
                (_, Some(way)) => format!("it is slower, at about {:?} a message", way.cost),
            })
        };
        let unused = |local| {
            let md = &self.resource(local).md;
            reason(local).map(|reason| UnusedPath {
                transport: md.transport(),
                device: md.device().name.clone(),
                reason,
            })
        };
        let direct = open.and_then(|(index, _)| self.bulk_resource(index));
        let single_copy = open.map_or(Ok(false), |(_, peer)| peer.has_single_copy());
        let direct = main.filter(|_| single_copy == Ok(true)).or(direct);
        let messages = main.map(|local| self.path(local, Method::Packets));
        Paths {
            bulk: direct
                .map(|local| self.path(local, Method::Direct))
                .or_else(|| {
                    let reason = single_copy.err();
                    Some(Path {
                        reason,
                        ..messages.clone()?
                    })
                }),
            messages,
            rendezvous_threshold: open.map_or(0, |(_, peer)| peer.rendezvous_from),
            fell_back: wireup.is_some_and(|it| it.fell_back),
            unused: (0..self.ifaces.len()).filter_map(unused).collect(),
        }
    }

    pub(crate) fn path_to(
        &mut self,
        id: PeerId,
        key: &RemoteKey,
        operation: Operation,
    ) -> Option<Path> {
        let index = self.peers.find(id).ok()?;
        if self.peers[index].phase != Phase::Open || key.0.holder != (self.address.worker, id) {
            return None;
        }
        let route = self.route(index, &key.0).filter(|route| match operation {
            Operation::Put => transfer::can_put(route),
            Operation::Get => transfer::can_get(route),
            Operation::Atomic => {
                route.key.capabilities().contains(Capabilities::ADD64)
                    && self.trusts_atomics(index, route)
            }
            _ => false,
        });
        let emulated = match key.0.memory_type {
            ucrux_uct::MemoryType::Host => Method::Packets,
            _ => Method::Staged,
        };
        let (lane, method) = route.map_or((0, emulated), |it| (it.lane, Method::Direct));
        Some(self.path(self.peers[index].lanes[lane].local, method))
    }

    pub(crate) fn compact_address(&self) -> Result<WorkerAddress, SetupError> {
        let mut locals: Vec<_> = (0..self.ifaces.len())
            .filter(|&it| self.resource(it).introduces())
            .collect();
        locals.sort_by_key(|&local| {
            let resource = self.resource(local);
            let lacks = |reach| !resource.has(reach);
            let latency = resource.md.attributes().latency;
            (
                lacks(Capabilities::INTER_HOST),
                lacks(Capabilities::INTER_PROCESS),
                latency,
            )
        });
        let addresses = locals
            .iter()
            .map(|&local| self.ifaces[local].short_address());
        let addresses = addresses.collect::<Result<Vec<_>, _>>()?;
        WorkerAddress::compact(self.address.worker, &addresses).ok_or_else(|| {
            let message = "the address of the transport that reaches furthest does not fit in a \
                           compact address; use the full one, or allow another in TLS";
            SetupError::new(Error::TooLong, message)
        })
    }
}
