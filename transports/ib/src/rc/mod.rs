//! Reliable connections: each endpoint has a queue pair of its own, on any [`Adapter`].
//!
//! Requests for a grant ride on messages. A soft one is answered on the next message the other
//! way, and a hard one at once.

mod closing;
mod connect;
mod link;

use std::{
    task::Poll,
    time::{Duration, Instant},
};

use ahash::AHashMap;
use closing::Closing;
pub(crate) use connect::read_settings;
pub(crate) use link::{Budget, Link, PendingControl};
use link::{LinkPermit, State};
use slab::Slab;
use ucrux_ucs::{arbiter::RoundRobin, sys::random_secret};
use ucrux_uct::{
    Capabilities, Counters, Error, Result, SetupError,
    transport::{EndpointId, EndpointMap, Reader, Readiness, Ticket},
};

use crate::{
    domain::Shape,
    driver::{Resources, Scheme, Traffic},
    flow::CLOSED_WINDOW,
    flow::Flow,
    path::Path,
    queue::{Adapter, Completed, Fault, Refusal, Ring},
    settings::RcSettings,
    wire::{Notice, Tag},
};

pub(crate) struct Rc<A: Adapter> {
    /// Each endpoint's key among the links.
    endpoints: EndpointMap<u32>,
    pub(crate) links: Slab<Link<A::Ring>>,
    by_qpn: AHashMap<u32, u32>,
    pub(crate) budget: Budget,
    /// Links whose control messages wait for room in the completion queue.
    pub(crate) control_waiters: RoundRobin,
    closing: Closing<A::Ring>,
    /// How many open links have a partner that may not have connected yet.
    unconfirmed: u32,
    /// Tells the interfaces of one port apart.
    identity: u64,
    adapter: A,
    resources: Resources,
}

impl<A: Adapter> Rc<A> {
    #[inline(always)]
    pub(crate) fn link(&self, id: EndpointId) -> &Link<A::Ring> {
        &self.links[self.endpoints[id] as usize]
    }

    #[inline(always)]
    pub(crate) fn link_mut(&mut self, id: EndpointId) -> &mut Link<A::Ring> {
        &mut self.links[self.endpoints[id] as usize]
    }

    /// Adds `control` to the link's pending control messages and posts those that fit. Destroys the
    /// link if it is closed and idle.
    fn update_link(&mut self, key: u32, control: PendingControl) {
        let link = &mut self.links[key as usize];
        link.control |= control;
        link.post_control(&self.resources, &mut self.budget);
        if !link.control.is_empty() {
            // A full ring has a completion coming, which brings the link back here.
            if link.sq.has_room() {
                self.control_waiters.push_back(key);
            }
        } else if link.endpoint.is_none() && link.sq.is_idle() {
            self.by_qpn.remove(&link.sq.ring.qp().number());
            self.control_waiters.remove(key);
            let link = self.links.remove(key as usize);
            if link.state != State::Unpaired {
                self.closing.add(link.sq.ring, &self.resources);
            }
        }
    }

    /// Ends an open link, and reports that to uct unless uct cancelled it.
    fn end(&mut self, key: u32, cause: Error) {
        self.confirm(key);
        let link = &mut self.links[key as usize];
        if link.state != State::Open {
            return;
        }
        (link.state, link.control) = (State::Ended(cause), link.control & PendingControl::SIGNAL);
        self.resources.keepalive.forget(key);
        match (link.endpoint, cause) {
            (None, _) | (_, Error::Canceled) => {}
            (Some(id), Error::PeerClosed) => self.resources.host.peer_closed(id),
            (Some(id), _) => self.resources.host.failed(id, cause),
        }
    }

    /// Moves the link's queue pair to the error state, so that the device fails its work.
    fn flush_work(&mut self, key: u32) {
        self.links[key as usize].sq.ring.qp().flush();
        self.update_link(key, PendingControl::SIGNAL);
    }

    /// Fails the work that the device has refused on a link, once what it did take is over. Returns
    /// whether there was any.
    #[cold]
    fn fail_refused_work(&mut self, key: u32) -> bool {
        let Some(Link { sq, .. }) = self.links.get(key as usize) else {
            return false;
        };
        let is_over = |it: Refusal| it.last_signalled.is_none_or(|index| !sq.is_pending(index));
        if sq.is_idle() || !sq.ring.refusal().is_some_and(is_over) {
            return false;
        }
        self.on_completion(Completed {
            qpn: sq.ring.qp().number(),
            index: sq.newest(),
            fault: Some(Fault::Local),
            inline_reply: None,
        });
        true
    }

    /// Probes the links that are due, except those whose newest work request is a probe in flight.
    /// Behind other work a probe also reveals a lost last packet, which the peer then asks for again
    /// long before the timeout.
    fn probe_due_links(&mut self) {
        while let Some(key) = self.resources.keepalive.next_due() {
            let link = &self.links[key as usize];
            // A partner that has not connected is silent, and one probe would break the link.
            let is_early = link.probes_from.is_some_and(|it| self.resources.now < it);
            if !link.is_probing() && (!is_early || link.sq.next() != 0) {
                self.confirm(key);
                self.update_link(key, PendingControl::PROBE);
            }
        }
    }

    /// Stops holding the link's probes back.
    fn confirm(&mut self, key: u32) {
        let link = &mut self.links[key as usize];
        self.unconfirmed -= u32::from(link.probes_from.take().is_some());
    }
}

impl<A: Adapter> Scheme for Rc<A> {
    type Adapter = A;
    type Settings = RcSettings;
    type Permit<'a> = LinkPermit<'a, A::Ring>;

    const CONNECTS: Capabilities = Capabilities::CONNECT_TO_ENDPOINT;
    const LATENCY: Duration = Duration::from_nanos(600);

    fn shape(path: &Path) -> Shape {
        A::rc_shape(path)
    }

    fn open(mut resources: Resources, settings: &RcSettings) -> Result<Self, SetupError> {
        let soft = Some(settings.fc_soft_thresh);
        let soft = soft.filter(|&soft| soft > resources.path.reliable.fc_hard_thresh);
        resources.flow = Flow::new(&resources.path, soft);
        // The library adds an entry, and then rounds up to a power of two.
        let capacity = (settings.tx_cq_len as i32 - 1).min(resources.path.port.device.max_cqe);
        Ok(Self {
            endpoints: EndpointMap::default(),
            links: Slab::new(),
            by_qpn: AHashMap::new(),
            budget: Budget {
                available: capacity,
                capacity,
                moderation: settings.tx_cq_moderation,
            },
            control_waiters: RoundRobin::default(),
            closing: Closing::default(),
            unconfirmed: 0,
            identity: random_secret()?,
            adapter: A::open(&mut resources, capacity as u32)?,
            resources,
        })
    }

    #[inline(always)]
    fn shared(&self) -> (&Resources, &A) {
        (&self.resources, &self.adapter)
    }

    #[inline(always)]
    fn shared_mut(&mut self) -> (&mut Resources, &mut A) {
        (&mut self.resources, &mut self.adapter)
    }

    fn pack_address(&self, address: &mut Vec<u8>) {
        self.resources.path.address.pack(address);
        address.extend(self.identity.to_le_bytes());
    }

    fn check_reachable(&self, mut peer: Reader<'_>) -> Result<(), SetupError> {
        let port = self.resources.path.unpack_peer(&mut peer)?;
        peer.u64()?;
        peer.finish()?;
        self.resources.path.check_route(&port)
    }

    fn create_endpoint(&mut self, id: EndpointId, address: &mut Vec<u8>) -> Result<(), SetupError> {
        self.create_link(id, address)
    }

    fn pair(&mut self, id: EndpointId, partner: Reader<'_>) -> Result<(), SetupError> {
        self.pair_link(id, partner)
    }

    fn disconnect(&mut self, id: EndpointId) {
        let Some(key) = self.endpoints.remove(id) else {
            return;
        };
        self.resources.keepalive.forget(key);
        self.confirm(key);
        let link = &mut self.links[key as usize];
        (link.endpoint, link.control) = (None, PendingControl::empty());
        match link.state {
            State::Unpaired => self.update_link(key, PendingControl::empty()),
            State::Open => self.update_link(key, PendingControl::GOODBYE),
            State::Ended(_) => self.flush_work(key),
        }
    }

    #[inline(always)]
    fn can_post_now(&self, id: EndpointId, traffic: Traffic) -> bool {
        let link = self.link(id);
        self.resources.may_send()
            && link.can_post(&self.budget)
            && (traffic == Traffic::Memory || link.window > 0)
    }

    fn prepare_post(&mut self, id: EndpointId, traffic: Traffic) -> Result<()> {
        let (flow, link) = (self.resources.flow, self.link_mut(id));
        if traffic == Traffic::Message && !flow.admit(&mut link.window) {
            link.no_cred += 1;
        }
        self.can_post_now(id, traffic)
            .then_some(())
            .ok_or(Error::NoResource)
    }

    #[inline(always)]
    fn permit(&mut self, id: EndpointId) -> Self::Permit<'_> {
        LinkPermit {
            link: &mut self.links[self.endpoints[id] as usize],
            budget: &mut self.budget,
            resources: &mut self.resources,
        }
    }

    fn flush(&mut self, id: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        let link = self.link(id);
        if link.is_flushed() {
            return Ok(Poll::Ready(()));
        }
        if !link.can_post(&self.budget) {
            return Err(Error::NoResource);
        }
        self.update_link(self.endpoints[id], PendingControl::SIGNAL);
        if ticket.is_watched() {
            let sq = &mut self.link_mut(id).sq;
            sq.follow(sq.newest(), ticket.accept());
        }
        Ok(Poll::Pending)
    }

    fn is_flushed(&mut self) -> bool {
        if self.budget.available == self.budget.capacity {
            return true;
        }
        let mut flushed = true;
        for (key, link) in self.links.iter_mut().filter(|(_, link)| !link.is_flushed()) {
            flushed = false;
            link.control |= PendingControl::SIGNAL;
            self.control_waiters.push_back(key as u32);
        }
        self.serve();
        flushed
    }

    fn cancel(&mut self, id: EndpointId, ticket: Ticket<'_>) {
        let key = self.endpoints[id];
        self.end(key, Error::Canceled);
        self.flush_work(key);
        let sq = &mut self.link_mut(id).sq;
        if ticket.is_watched() && !sq.is_idle() {
            sq.follow(sq.newest(), ticket.accept());
        }
    }

    fn fence(&mut self, id: EndpointId) {
        self.links[self.endpoints[id] as usize]
            .sq
            .fence(&self.resources);
    }

    fn explain(&self, id: EndpointId) -> Option<&'static str> {
        let link = self.link(id);
        if !self.resources.flow.is_open(link.window) {
            Some(CLOSED_WINDOW)
        } else {
            (!link.sq.has_room()).then_some("its send queue is full")
        }
    }

    fn check(&mut self, id: EndpointId) {
        self.update_link(self.endpoints[id], PendingControl::PROBE);
    }

    fn readiness(&mut self, id: EndpointId) -> Readiness {
        let link = self.link(id);
        if self.budget.available <= 0 {
            Readiness::IfaceBusy
        } else if link.sq.has_room() && self.resources.flow.is_open(link.window) {
            Readiness::Ready
        } else {
            Readiness::EndpointBusy
        }
    }

    #[inline(always)]
    fn on_arrival(&mut self, qpn: u32) {
        if self.unconfirmed > 0
            && let Some(&key) = self.by_qpn.get(&qpn)
        {
            self.confirm(key);
        }
    }

    fn on_control(&mut self, tag: Tag, qpn: u32, _: &[u8]) {
        let (notice, is_message) = (tag.as_notice(), tag.as_message().is_some());
        if !is_message && !matches!(notice, Some(Notice::Grant | Notice::Goodbye)) {
            self.resources.rx_dropped += 1;
            return;
        }
        let Some(&key) = self.by_qpn.get(&qpn) else {
            return;
        };
        let link = &mut self.links[key as usize];
        if notice == Some(Notice::Goodbye) {
            // If both sides close at once, this side's goodbye may find no receiver, so it is
            // flushed instead of being retried.
            let is_closing = link.endpoint.is_none();
            self.end(key, Error::PeerClosed);
            if is_closing {
                self.flush_work(key);
            }
            return;
        }
        let (Some(id), State::Open) = (link.endpoint, link.state) else {
            return;
        };
        if tag.has(Tag::GRANT) || !is_message {
            link.received.grant += 1;
            link.received.pure_grant += u64::from(!is_message);
            link.window = self.resources.flow.size;
            self.resources.host.writable(id);
        }
        if tag.has(Tag::HARD_REQUEST) {
            link.received.hard_req += 1;
            self.update_link(key, PendingControl::GRANT);
        } else if tag.has(Tag::SOFT_REQUEST) {
            link.received.soft_req += 1;
            link.grant_asked = true;
        }
    }

    #[inline]
    fn on_completion(&mut self, done: Completed) -> bool {
        let Some(&key) = self.by_qpn.get(&done.qpn) else {
            return false;
        };
        let link = &mut self.links[key as usize];
        let is_refused = link.sq.ring.refusal().is_some();
        if is_refused && !link.sq.is_pending(done.index) {
            // Unsignalled work may be flushed after the refused work behind it has failed.
            return false;
        }
        let failure = done.fault.map(|fault| match (link.endpoint, link.state) {
            (None, _) => Error::Canceled,
            (_, State::Ended(cause)) => cause,
            _ => fault.into(),
        });
        let (was_flushed, was_full) = (link.is_flushed(), !link.can_post(&self.budget));
        let before = link.sq.in_flight();
        link.sq
            .retire(done, failure.map_or(Ok(()), Err), &mut self.resources);
        self.budget.available += i32::from(before - link.sq.in_flight());
        link.quiet_at = link.quiet_at.filter(|&index| link.sq.is_pending(index));
        link.probe_at = link.probe_at.filter(|&index| link.sq.is_pending(index));
        if let (true, Some(id)) = (was_full, link.endpoint) {
            self.resources.host.writable(id);
        }
        if let Some(cause) = failure {
            self.end(key, cause);
            self.update_link(key, PendingControl::SIGNAL);
        } else if !link.control.is_empty() || link.endpoint.is_none() {
            self.update_link(key, PendingControl::empty());
        }
        if is_refused {
            self.fail_refused_work(key);
        }
        !was_flushed || was_full
    }

    fn on_death(&mut self, key: u32) {
        self.end(key, Error::ConnectionReset);
        self.flush_work(key);
    }

    #[inline(always)]
    fn serve(&mut self) -> usize {
        while self.budget.available > 0
            && let Some(key) = self.control_waiters.pop_front()
        {
            self.update_link(key, PendingControl::empty());
        }
        if !self.adapter.take_refusal() {
            return 0;
        }
        let keys: Vec<_> = self.links.iter().map(|(key, _)| key as u32).collect();
        keys.into_iter()
            .filter(|&key| self.fail_refused_work(key))
            .count()
    }

    fn tick(&mut self) {
        self.probe_due_links();
        self.closing.sweep(&self.resources);
    }

    fn deadline(&self) -> Option<Instant> {
        self.closing.deadline(&self.resources)
    }

    fn is_delivering(&self) -> bool {
        let mut links = self.links.iter().map(|(_, link)| link);
        links.any(|it| it.leaves_the_process && it.state == State::Open && !it.is_flushed())
    }

    fn advance_close(&mut self, _: bool) -> bool {
        let open: Vec<_> = self.endpoints.iter_mut().map(|(id, _)| id).collect();
        open.into_iter().for_each(|id| self.disconnect(id));
        self.links.is_empty()
    }

    fn abort(&mut self) {
        for (_, link) in &mut self.links {
            link.sq.abort(&mut self.resources);
            (link.state, link.control, link.unsignalled) =
                (State::Unpaired, PendingControl::empty(), 0);
            if let Some(id) = link.endpoint {
                self.resources.host.failed(id, Error::Io);
            }
        }
        self.budget.available = self.budget.capacity;
    }

    fn counters(&self, id: Option<EndpointId>, counters: &mut Counters) {
        match id {
            Some(id) => self.link(id).counters(counters),
            None => counters.push("queue_pairs", self.links.len() as u64),
        }
    }
}
