//! The importer's side: an interface's peers.
#![allow(unsafe_code)]

use std::{
    collections::{HashMap, hash_map::Entry},
    rc::Rc,
    time::Instant,
};

use ucrux_ucs::sys::ProcessWatch;
use ucrux_uct::{
    Access, Counters, Error, Remote, Result, SetupError,
    transport::{EndpointId, EndpointMap, Host, Reader},
};
use zerocopy::IntoBytes;

use super::{
    IpcDomain,
    address::{IfaceAddress, gone},
    export::Published,
    ledger::{Claim, Ledger, Pass},
    mappings::{Mapped, Mappings},
};
use crate::{
    driver::Runtime,
    peers::{Peers, Reached},
    queue::Place,
};

/// Another memory domain, however many of its interfaces are connected.
struct Peer {
    ledger: Rc<Ledger>,
    /// `None` for this process.
    process: Option<ProcessWatch>,
    endpoints: usize,
}

struct Link {
    peer: u64,
    /// Valid while the peer's interface is open.
    pass: Pass,
}

pub(super) struct Importer {
    runtime: &'static Runtime,
    address: IfaceAddress,
    links: EndpointMap<Link>,
    peers: HashMap<u64, Peer>,
    mappings: Mappings,
    _presence: Published,
}

impl Importer {
    pub(super) fn open(md: &IpcDomain) -> Result<Self, SetupError> {
        let (runtime, settings) = (md.domain.runtime, &md.settings);
        let (address, presence) = md.exports.announce()?;
        let limit = settings.cache_max_regions as usize;
        Ok(Self {
            runtime,
            address,
            links: EndpointMap::default(),
            peers: HashMap::new(),
            mappings: Mappings::new(runtime, limit, settings.cache_linger),
            _presence: presence,
        })
    }

    fn release(&mut self, name: u64) {
        let peer = self.peers.get_mut(&name).expect("a link has a peer");
        peer.endpoints -= 1;
        if peer.endpoints == 0 {
            self.peers.remove(&name);
            self.mappings.forget_peer(name);
        }
    }
}

// SAFETY: the claim keeps the exporter from revoking or freeing, and the mapping stays with it.
unsafe impl Peers for Importer {
    type Hold = (Option<Rc<Mapped>>, Claim);

    fn pack_address(&self, address: &mut Vec<u8>) {
        address.extend(self.address.as_bytes());
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        self.address.unpack_peer(peer).map(drop)
    }

    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<(), SetupError> {
        let address = self.address.unpack_peer(peer)?;
        let (name, pass) = (address.ledger.get(), address.pass.map(u64::from));
        let peer = match self.peers.entry(name) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                // Finding the ledger afterwards proves that this is the right process.
                let process = ProcessWatch::watch(address.pid.get()).ok_or_else(gone)?;
                new.insert(Peer {
                    ledger: Rc::new(address.open_ledger()?),
                    process: (address.pid != self.address.pid).then_some(process),
                    endpoints: 0,
                })
            }
        };
        peer.endpoints += 1;
        if !peer.ledger.is_valid(pass) {
            self.release(name);
            return Err(gone());
        }
        self.links.insert(endpoint, Link { peer: name, pass });
        Ok(())
    }

    fn disconnect(&mut self, endpoint: EndpointId) {
        if let Some(link) = self.links.remove(endpoint) {
            self.release(link.peer);
        }
    }

    fn reach(
        &mut self,
        endpoint: EndpointId,
        remote: Remote<'_>,
        right: Access,
        gpu: Option<usize>,
    ) -> Result<Reached<Self::Hold>> {
        let name = self.links[endpoint].peer;
        let peer = &self.peers[&name];
        let (export, claim) = peer.ledger.open(remote.key_words())?;
        if !export.allows(right) {
            return Err(Error::AccessDenied);
        }
        let offset = remote.offset() as u64;
        let room = export.len.checked_sub(offset).ok_or(Error::OutOfRange)?;
        let gpus = self.runtime.start().or(Err(Error::Unsupported))?;
        let home = gpus.iter().position(|gpu| gpu.uuid == export.gpu_uuid);
        // The driver maps nothing into the process that owns it.
        let (gpu, base, mapped) = if peer.process.is_none() {
            (home.ok_or(Error::Protocol)?, export.base, None)
        } else {
            // Host memory goes with any GPU. The exporter's is nearest, but not worth a new context.
            let is_active = |&home: &usize| self.runtime.is_active(home);
            let active = || home.filter(is_active).or_else(|| self.runtime.active_gpu());
            let gpu = gpu.or_else(active).or(home).unwrap_or(0);
            let mapped = self
                .mappings
                .get((name, &peer.ledger), &export, gpu, remote)?;
            if export.offset.saturating_add(export.len) > mapped.size {
                return Err(Error::Protocol);
            }
            (gpu, mapped.base, Some(mapped))
        };
        Ok(Reached {
            address: base + export.offset + offset,
            room: room as usize,
            place: Place::Gpu(gpu),
            hold: (mapped, claim),
        })
    }

    fn upkeep(&mut self, now: Instant, host: &Host) -> usize {
        // Deaths are looked at first, so that a close just before one is seen as a close.
        let is_dead = |peer: &Peer| peer.process.as_ref().is_some_and(|it| !it.is_running());
        let dead = self.peers.iter().filter(|(_, peer)| is_dead(peer));
        let dead: Vec<u64> = dead.map(|(&name, _)| name).collect();
        let mut ended = Vec::new();
        for (endpoint, link) in self.links.iter_mut() {
            if !self.peers[&link.peer].ledger.is_valid(link.pass) {
                host.peer_closed(endpoint);
            } else if dead.contains(&link.peer) {
                host.failed(endpoint, Error::ConnectionReset);
            } else {
                continue;
            }
            ended.push(endpoint);
        }
        ended.iter().for_each(|&endpoint| self.disconnect(endpoint));
        self.mappings.expire(now);
        ended.len()
    }

    fn needs_upkeep(&self) -> bool {
        !self.peers.is_empty()
    }

    fn counters(&self, counters: &mut Counters) {
        self.mappings.counters(counters);
    }
}
