//! Dynamic connections: one target (DCT) receives from everyone, and a few initiators (DCIs) send
//! to anyone, since each work request names its peer.
//!
//! Two DCIs are not ordered against each other, so an endpoint changes its DCI only when it has
//! nothing in flight.

mod channels;
mod complete;
mod deliveries;
mod drain;
mod endpoint;
mod express;
mod grants;
mod monitor;
mod neighbours;
mod notice;
mod peers;
mod plan;
mod pool;
mod schedule;
mod stack;
mod stalls;

use std::{
    task::Poll,
    time::{Duration, Instant},
};

use deliveries::Deliveries;
use endpoint::{DciPermit, Endpoint, Flags};
use grants::{Grants, Requests};
use monitor::Monitor;
use notice::{Contact, GrantRequest, Greeting, RequestId};
use peers::Peers;
use plan::Plan;
pub(crate) use pool::NO_DCI;
use pool::Pool;
use stalls::Stalls;
use ucrux_ucs::{arbiter::RoundRobin, sys::random_secret};
use ucrux_uct::{
    AmId, Capabilities, Counters, Error, Result, SetupError,
    transport::{EndpointId, EndpointMap, Reader, Readiness, Ticket},
};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned, little_endian::U64};

use crate::{
    domain::Shape,
    driver::{Resources, Scheme, Traffic},
    flow::CLOSED_WINDOW,
    keepalive::Locality,
    mlx5::{self, Mlx5},
    path::{Path, PortAddress},
    queue::{Adapter, Completed},
    settings::DcSettings,
    verbs::Qp,
    wire::{self, Notice, Tag},
};

/// The receive buffers of an interface that has had no traffic. Anyone may send to it at any time.
const EARLY_RECEIVE_BYTES: usize = 512 << 10;

/// What follows the port's address in an interface's.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct TargetAddress {
    /// The number of the DCT, which has 24 bits.
    number: [u8; 3],
    key: U64,
}

pub(crate) struct Dc {
    pub(crate) endpoints: EndpointMap<Endpoint>,
    peers: Peers,
    pub(crate) pool: Pool,
    /// Endpoints that wait for a DCI.
    waiters: RoundRobin,
    /// Whether any endpoint or grant may be waiting, which takes sends off the fast path.
    backlog: bool,
    pub(crate) requests: Requests,
    pub(crate) grants: Grants,
    monitor: Monitor,
    stalls: Stalls,
    deliveries: Deliveries,
    resets: u64,
    contact: Contact,
    _target: Qp,
    adapter: Mlx5,
    pub(crate) resources: Resources,
}

impl Dc {
    fn unpack_address(
        &self,
        mut address: Reader<'_>,
    ) -> Result<(Contact, PortAddress), SetupError> {
        let path = &*self.resources.path;
        let port = path.unpack_peer(&mut address)?;
        let TargetAddress {
            number: [low, middle, high],
            key,
        } = wire::read(&mut address)?;
        let target = u32::from_le_bytes([low, middle, high, 0]);
        address.finish()?;
        if port.has_first_dc != path.address.has_first_dc {
            let message =
                "a ConnectX-4 and a later card have different versions of DC; use rc_mlx5";
            return Err(SetupError::new(Error::Unreachable, message));
        }
        // Unlike a connection, a DCI cannot adapt to each peer.
        if port.mtu != path.address.mtu {
            let (ours, theirs) = (path.address.mtu_bytes(), port.mtu_bytes());
            let message = format!("the peer's MTU is {theirs}, not {ours}; set IB_PATH_MTU alike");
            return Err(SetupError::new(Error::Unreachable, message));
        }
        let contact = Contact::new(port.location, target, key.get());
        Ok((contact, port))
    }

    fn on_notice(&mut self, notice: Notice, body: &[u8]) -> Option<()> {
        match notice {
            Notice::Grant => RequestId::read_from_bytes(body)
                .ok()
                .map(|id| self.on_grant(id)),
            Notice::Request => self.on_request(GrantRequest::parse(body)?),
            Notice::Hello | Notice::Leave | Notice::Goodbye => {
                self.on_greeting(notice, Greeting::parse(body)?)
            }
        }
    }

    /// The body of this interface's hellos and goodbyes.
    fn greeting(&self) -> Greeting {
        Greeting {
            from: self.contact,
            process: self.resources.process,
        }
    }
}

impl Scheme for Dc {
    type Adapter = Mlx5;
    type Settings = DcSettings;
    type Permit<'a> = DciPermit<'a>;

    const CONNECTS: Capabilities = Capabilities::CONNECT_TO_IFACE;
    const LATENCY: Duration = Duration::from_nanos(660);

    fn shape(_: &Path) -> Shape {
        mlx5::shape(true)
    }

    fn open(mut resources: Resources, settings: &DcSettings) -> Result<Self, SetupError> {
        let plan = Plan::new(&resources.path.port, settings);
        let each = Mlx5::dci_completions(resources.path.ib.tx_queue_len);
        let completions = u32::from(plan.max_dcis()) * each + Monitor::completions();
        let mut adapter = Mlx5::open(&mut resources, completions)?;
        let early = (EARLY_RECEIVE_BYTES / resources.buffers.size()).saturating_sub(1);
        let early = early.min(adapter.missing_receive_buffers());
        let early = (0..early).map(|_| resources.buffers.take_permanent());
        adapter.add_receive_buffers(early.collect::<Result<_, _>>()?);
        let (path, key) = (&*resources.path, random_secret()?);
        let target = adapter.create_dct(path, key)?;
        let mut pool = Pool::new(&mut adapter, path, plan, settings)?;
        let contact = Contact::new(path.address.location, target.number(), key);
        Ok(Self {
            deliveries: Deliveries::new(contact),
            monitor: Monitor::new(&mut adapter, path)?,
            stalls: Stalls::new(plan.max_dcis().into(), resources.now),
            endpoints: EndpointMap::default(),
            peers: Peers::default(),
            waiters: RoundRobin::default(),
            backlog: false,
            requests: Requests::new(settings.fc_hard_req_timeout, resources.now),
            grants: Grants::new(pool.assign()),
            pool,
            resets: 0,
            contact,
            _target: target,
            adapter,
            resources,
        })
    }

    #[inline(always)]
    fn shared(&self) -> (&Resources, &Mlx5) {
        (&self.resources, &self.adapter)
    }

    #[inline(always)]
    fn shared_mut(&mut self) -> (&mut Resources, &mut Mlx5) {
        (&mut self.resources, &mut self.adapter)
    }

    fn pack_address(&self, address: &mut Vec<u8>) {
        self.resources.path.address.pack(address);
        let [number @ .., _] = self.contact.target.to_bytes();
        let key = self.contact.key;
        address.extend(TargetAddress { number, key }.as_bytes());
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        let (_, port) = self.unpack_address(peer)?;
        self.resources.path.check_route(&port)
    }

    fn connect(&mut self, id: EndpointId, address: Reader<'_>) -> Result<(), SetupError> {
        let (contact, port) = self.unpack_address(address)?;
        let locality = Locality::new(self.resources.path.is_on_this_host(&port));
        let key = self.peers.find_or_add(contact, &self.resources)?;
        let peer = &mut self.peers[key];
        let endpoint = Endpoint {
            route: peer.route.clone(),
            position: peer.endpoints.len() as u32,
            window: self.resources.flow.size,
            dci: self.pool.assign(),
            last: 0,
            flags: if peer.greeted && !peer.has_control_in_flight {
                Flags::empty()
            } else {
                Flags::GREET
            },
            ended: None,
            no_cred: 0,
            tx_hard_req: 0,
            rx_pure_grant: 0,
        };
        self.endpoints.insert(id, endpoint);
        peer.endpoints.push(id.index());
        peer.locality = locality;
        self.review_peer(key);
        Ok(())
    }

    fn disconnect(&mut self, id: EndpointId) {
        if self.endpoints[id].ended.is_some() {
            // A card would hold the DCI for seconds, retrying a peer that is known to be gone.
            self.cancel_work(id);
        } else if self.newest_work(id).is_some() {
            let peer = self.peers[self.endpoints[id].route.peer].contact;
            self.deliveries.add_closed(id, peer, self.pool.senders());
        }
        self.end_endpoint(id, Error::Closed);
        let endpoint = self.endpoints.remove(id).expect("it was just ended");
        let (peer, position) = (endpoint.route.peer, endpoint.position);
        let siblings = &mut self.peers[peer].endpoints;
        siblings.swap_remove(position as usize);
        if let Some(moved) = siblings
            .get(position as usize)
            .and_then(|&i| self.endpoints.id_at(i))
        {
            self.endpoints[moved].position = position;
        }
        self.review_peer(peer);
    }

    #[inline(always)]
    fn can_post_now(&self, id: EndpointId, traffic: Traffic) -> bool {
        let endpoint = &self.endpoints[id];
        endpoint.flags.is_empty()
            && !self.backlog
            && self.resources.may_send()
            && (traffic == Traffic::Memory || endpoint.window > self.resources.flow.hard)
            && match endpoint.dci {
                NO_DCI => self.pool.next_free().is_some(),
                index => self.pool[index].initiator.sq.has_room(),
            }
    }

    #[inline(always)]
    fn send_at_once<const N: usize>(
        &mut self,
        id: EndpointId,
        am: AmId,
        header: &[u8; N],
        payload: &[u8],
    ) -> bool {
        self.post_small(id, am, header, payload).is_some()
    }

    #[inline(always)]
    fn reap_at_once(&mut self) -> (usize, bool) {
        let (count, has_more) = self.retire_plain();
        if count > 0 {
            self.adapter.hand_back_completions();
        }
        (count, has_more || self.backlog)
    }

    #[inline(always)]
    fn reap_one(&mut self) -> (usize, bool) {
        let Some(entry) = self.adapter.peek_completion() else {
            return (0, self.backlog);
        };
        if self.retire_if_plain(entry).is_none() {
            return (0, true);
        }
        self.adapter.skip_completion(entry);
        self.adapter.hand_back_completions();
        (1, self.backlog || self.adapter.peek_completion().is_some())
    }

    fn prepare_post(&mut self, id: EndpointId, traffic: Traffic) -> Result<()> {
        self.prepare_endpoint(id, traffic)
    }

    #[inline(always)]
    fn permit(&mut self, id: EndpointId) -> DciPermit<'_> {
        let endpoint = &mut self.endpoints[id];
        let index = match endpoint.dci {
            NO_DCI => (self.pool.next_free())
                .or_else(|| self.pool.overflow())
                .expect("the caller has checked for room"),
            index => index,
        };
        DciPermit {
            id,
            index,
            dci: &mut self.pool.dcis[usize::from(index)],
            stack: &mut self.pool.stack,
            endpoint,
            resources: &mut self.resources,
        }
    }

    fn flush(&mut self, id: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        if !self.can_post(id) {
            return Err(Error::NoResource);
        }
        let Some((dci, index)) = self.newest_work(id) else {
            return Ok(Poll::Ready(()));
        };
        if ticket.is_watched() {
            self.pool[dci].initiator.sq.follow(index, ticket.accept());
        }
        Ok(Poll::Pending)
    }

    fn is_flushed(&mut self) -> bool {
        self.pool.is_idle() && self.requests.open.is_empty()
    }

    fn cancel(&mut self, id: EndpointId, ticket: Ticket<'_>) {
        if let Some((dci, index)) = self.newest_work(id).filter(|_| ticket.is_watched()) {
            self.pool[dci].initiator.sq.follow(index, ticket.accept());
        }
        self.cancel_work(id);
    }

    fn fence(&mut self, id: EndpointId) {
        if let Some(dci) = self.pool.dcis.get_mut(usize::from(self.endpoints[id].dci)) {
            dci.fence(id, &self.resources);
        }
    }

    fn explain(&self, id: EndpointId) -> Option<&'static str> {
        let endpoint = &self.endpoints[id];
        if self.peers[endpoint.route.peer].silence.is_some() {
            Some("the peer's card does not answer; a link or the host is down")
        } else if !self.resources.flow.is_open(endpoint.window) {
            Some(CLOSED_WINDOW)
        } else {
            (endpoint.dci == NO_DCI && self.resources.host.has_pending(id))
                .then_some("every DCI is taken; see DC_NUM_DCI")
        }
    }

    fn is_answered(&self, id: EndpointId) -> bool {
        let peer = &self.peers[self.endpoints[id].route.peer];
        peer.greeted && peer.silence.is_none()
    }

    fn check(&mut self, id: EndpointId) {
        self.resources
            .keepalive
            .probe_now(self.endpoints[id].route.peer);
        self.post_control();
    }

    fn readiness(&mut self, id: EndpointId) -> Readiness {
        self.ready_or_wait(id)
    }

    fn pending_drained(&mut self, id: EndpointId) {
        self.stop_waiting(id);
    }

    fn on_control(&mut self, tag: Tag, _: u32, body: &[u8]) {
        let handled = tag
            .as_notice()
            .and_then(|notice| self.on_notice(notice, body));
        self.resources.rx_dropped += u64::from(handled.is_none() && tag.as_message().is_none());
    }

    #[inline(always)]
    fn on_completion(&mut self, done: Completed) -> bool {
        self.complete(done)
    }

    fn on_death(&mut self, peer: u32) {
        self.end_peer(peer, Error::ConnectionReset);
    }

    #[inline(always)]
    fn serve(&mut self) -> usize {
        if self.backlog {
            self.serve_backlog()
        } else {
            0
        }
    }

    fn tick(&mut self) {
        self.reclaim_idle_dcis();
        self.pool.grow(&mut self.adapter, &self.resources.path);
        self.repeat_overdue_requests();
        self.probe_stalled_dcis();
        self.post_control();
    }

    fn deadline(&self) -> Option<Instant> {
        let growth = self.pool.is_short().then_some(self.resources.now);
        growth.or(self.requests.deadline())
    }

    fn is_delivering(&self) -> bool {
        let mut peers = self.pool.senders().filter_map(|id| self.peer_awaiting(id));
        peers.any(|peer| !Deliveries::is_in_this_process(peer))
    }

    fn silent_peers(&self) -> u64 {
        self.monitor.suspected
    }

    fn advance_close(&mut self, hurry: bool) -> bool {
        (hurry || self.monitor.closing || self.pool.is_idle())
            && self.send_goodbyes()
            && self.pool.is_idle()
    }

    fn abort(&mut self) {
        let pool = self.pool.dcis.iter_mut().map(|dci| &mut dci.initiator);
        for queue in pool.chain(self.monitor.initiators()) {
            queue.sq.abort(&mut self.resources);
            queue.mark_broken();
        }
        self.peers
            .keys()
            .into_iter()
            .for_each(|key| self.end_peer(key, Error::Io));
    }

    fn counters(&self, id: Option<EndpointId>, counters: &mut Counters) {
        let values = match id.map(|id| &self.endpoints[id]) {
            Some(endpoint) => &[
                ("fc_wnd", endpoint.window.max(0) as u64),
                ("no_cred", endpoint.no_cred.into()),
                ("tx_hard_req", endpoint.tx_hard_req.into()),
                ("rx_pure_grant", endpoint.rx_pure_grant.into()),
            ][..],
            None => &[
                ("rx_hard_req", self.grants.rx_hard_req),
                ("tx_pure_grant", self.grants.tx_pure_grant),
                ("dcis", self.pool.dcis.len() as u64),
                (
                    "dci_channels",
                    self.pool[0].channels.as_ref().map_or(1, |it| it.len()) as u64,
                ),
                ("dcis_held", self.pool.stack.top as u64),
                ("dci_resets", self.resets),
                ("suspected", self.monitor.suspected),
                ("peers", self.peers.len() as u64),
            ],
        };
        values
            .iter()
            .for_each(|&(name, value)| counters.push(name, value));
    }
}
