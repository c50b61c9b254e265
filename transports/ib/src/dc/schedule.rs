//! Who gets a DCI when.
//!
//! An endpoint that cannot send waits in one of three places: in `waiters` for any DCI, parked at
//! its own for credits, or, with an empty window, nowhere but in the table of requests. Freed DCIs
//! go to grants first and then to the longest waiter, before any user code runs. Under
//! `dcs_hybrid`, an endpoint that finds none free stays on the shared DCI until its work there is done.

use ucrux_uct::{
    Error, Result,
    transport::{EndpointId, Readiness},
};
use zerocopy::IntoBytes;

use super::{Dc, endpoint::Flags, pool::NO_DCI};
use crate::{
    driver::{Permit, Scheme, Traffic},
    queue::Request,
    settings::Policy,
    wire::Notice,
};

impl Dc {
    /// Whether the holder of a DCI may post on it.
    pub(super) fn may_use(&self, index: u16) -> bool {
        let dci = &self.pool[index];
        let grants_wait = self.grants.dci == NO_DCI && !self.grants.queue.is_empty();
        let is_contended = match self.pool.policy {
            _ if dci.is_shared() => false,
            Policy::Dcs if index != self.grants.dci => grants_wait,
            _ => grants_wait || !self.waiters.is_empty(),
        };
        let spent = dci.initiator.sq.next().wrapping_sub(dci.taken_at);
        dci.initiator.sq.has_room() && !(is_contended && spent >= self.pool.quota)
    }

    /// Whether the endpoint has a DCI that it may use, or can take one without jumping the queue.
    pub(super) fn can_post(&mut self, id: EndpointId) -> bool {
        if self.endpoints[id].dci == NO_DCI && self.pool.next_free().is_some() {
            self.serve();
        }
        match self.endpoints[id].dci {
            NO_DCI if self.pool.next_free().is_some() => true,
            NO_DCI => {
                self.pool.note_shortage();
                self.waiters.is_empty() && self.pool.overflow().is_some()
            }
            index => self.may_use(index),
        }
    }

    pub(super) fn prepare_endpoint(&mut self, id: EndpointId, traffic: Traffic) -> Result<()> {
        let flow = self.resources.flow;
        let endpoint = &mut self.endpoints[id];
        if self.peers[endpoint.route.peer].greeted {
            endpoint.flags.remove(Flags::GREET);
        }
        let is_open = traffic == Traffic::Memory || flow.admit(&mut endpoint.window);
        endpoint.no_cred = endpoint.no_cred.wrapping_add((!is_open).into());
        let (window, must_greet) = (endpoint.window, endpoint.flags.contains(Flags::GREET));

        if traffic == Traffic::Message && must_greet {
            // DCIs are not ordered among each other. Without this, a peer could take the message
            // and close before the monitor's hello arrived, and so seem to have died.
            self.require_room(id)?;
            self.endpoints[id].flags.remove(Flags::GREET);
            let body = self.greeting();
            self.permit(id)
                .post(Request::notice(Notice::Hello, body.as_bytes()), None);
        }
        let is_low = flow.enabled && (window == flow.hard || window <= 0);
        if traffic == Traffic::Message && is_low && !self.requests.contains(id) {
            self.require_room(id)?;
            self.requests.open(id, &self.resources);
            self.post_request(id);
            // The message is admitted on the credit that covered the request. If it could be
            // refused now, a window of one would be granted again and again and never be used.
            return is_open.then_some(()).ok_or(Error::NoResource);
        }
        if !is_open {
            return Err(Error::NoResource);
        }
        self.require_room(id)
    }

    fn require_room(&mut self, id: EndpointId) -> Result<()> {
        let has_room = self.resources.may_send() && self.can_post(id);
        has_room.then_some(()).ok_or(Error::NoResource)
    }

    /// Whether the endpoint can send, or else queues it for what it lacks. It takes a DCI only if
    /// it has a pending request, which is about to run.
    pub(super) fn ready_or_wait(&mut self, id: EndpointId) -> Readiness {
        if !self.resources.flow.is_open(self.endpoints[id].window) {
            self.stop_waiting(id);
            return Readiness::EndpointBusy;
        }
        if !self.can_post(id) {
            self.wait(id);
            return Readiness::EndpointBusy;
        }
        if self.endpoints[id].dci == NO_DCI && self.resources.host.has_pending(id) {
            self.give_dci(id);
        }
        Readiness::Ready
    }

    fn give_dci(&mut self, id: EndpointId) {
        let index = self.pool.take(Some(id)).or_else(|| self.pool.overflow());
        self.endpoints[id].dci = index.expect("one is free or has room");
    }

    /// Lets an endpoint that is done with the shared DCI of `dcs_hybrid` try for one of its own.
    pub(super) fn leave_overflow(&mut self, id: EndpointId) {
        if !self.endpoints[id].flags.contains(Flags::PARKED) && self.newest_work(id).is_none() {
            self.endpoints[id].dci = NO_DCI;
        }
    }

    /// Puts the endpoint in line for whatever it lacks.
    pub(super) fn wait(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id];
        if endpoint.dci == NO_DCI {
            self.waiters.push_back(id.index());
        } else if !endpoint.flags.contains(Flags::PARKED) {
            endpoint.flags.insert(Flags::PARKED);
            self.pool[endpoint.dci].parked.push_back(id);
        }
        self.backlog = true;
    }

    /// The endpoint has nothing to send now: it leaves the line, and returns an idle DCI.
    pub(super) fn stop_waiting(&mut self, id: EndpointId) {
        let endpoint = &mut self.endpoints[id];
        if !endpoint.flags.contains(Flags::RESEND) {
            self.waiters.remove(id.index());
        }
        let index = endpoint.dci;
        if self.pool.is_overflow(index) {
            self.leave_overflow(id);
        } else if index != NO_DCI && !self.pool[index].is_shared() {
            let queue = &self.pool[index].initiator;
            if queue.sq.is_idle() && !queue.broken {
                self.release(index);
            }
        }
    }

    /// Takes an idle DCI from its holder.
    #[inline(always)]
    pub(super) fn release(&mut self, index: u16) {
        let owner = self.pool[index].owner.take();
        if let Some(endpoint) = owner.and_then(|id| self.endpoints.get_mut(id)) {
            endpoint.dci = NO_DCI;
        }
        self.pool.stack.push(index);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn serve_backlog(&mut self) -> usize {
        let mut work = self.send_grants();
        let mut any_parked = false;
        for index in 0..self.pool.dcis.len() as u16 {
            work += self.unpark(index);
            any_parked |= !self.pool[index].parked.is_empty();
        }
        work += self.assign_dcis();
        if !self.waiters.is_empty() || (self.grants.dci == NO_DCI && !self.grants.queue.is_empty())
        {
            self.pool.note_shortage();
        }
        self.backlog = any_parked || !self.waiters.is_empty() || !self.grants.queue.is_empty();
        work
    }

    /// Wakes no more endpoints than there are credits; the next poll goes on if some sent nothing.
    fn unpark(&mut self, index: u16) -> usize {
        let mut woken = 0;
        while let Some(&id) = self.pool[index].parked.front() {
            let holds_it = self
                .endpoints
                .get(id)
                .is_some_and(|endpoint| endpoint.dci == index);
            if holds_it && !(self.may_use(index) && woken < self.pool[index].initiator.sq.available)
            {
                break;
            }
            self.pool[index].parked.pop_front();
            if let Some(endpoint) = self.endpoints.get_mut(id) {
                endpoint.flags.remove(Flags::PARKED);
                if holds_it {
                    self.resume(id);
                    woken += 1;
                } else if self.wants_to_send(id) {
                    self.wait(id);
                }
            }
        }
        woken as usize
    }

    /// Gives free DCIs to waiters. The shared one goes to one waiter in a call, since that one may
    /// spend all its credits.
    pub(super) fn assign_dcis(&mut self) -> usize {
        let mut served = 0;
        while (self.pool.next_free().is_some() || (served == 0 && self.pool.overflow().is_some()))
            && let Some(index) = self.waiters.pop_front()
        {
            let id = self
                .endpoints
                .id_at(index)
                .expect("closed endpoints do not wait");
            if self.endpoints[id].dci == NO_DCI && self.wants_to_send(id) {
                self.give_dci(id);
                self.resume(id);
                served += 1;
            }
        }
        served
    }

    fn wants_to_send(&self, id: EndpointId) -> bool {
        self.endpoints[id].flags.contains(Flags::RESEND) || self.has_runnable_request(id)
    }

    fn has_runnable_request(&self, id: EndpointId) -> bool {
        let (endpoint, resources) = (&self.endpoints[id], &self.resources);
        endpoint.ended.is_none()
            && resources.flow.is_open(endpoint.window)
            && resources.host.has_pending(id)
    }

    /// The endpoint may use its DCI now.
    fn resume(&mut self, id: EndpointId) {
        if self.endpoints[id].flags.contains(Flags::RESEND) {
            self.endpoints[id].flags.remove(Flags::RESEND);
            self.post_request(id);
        }
        if self.has_runnable_request(id) {
            self.resources.host.writable(id);
        } else {
            self.stop_waiting(id);
        }
    }

    /// Takes back DCIs that have no work in flight. A pending request that stays runnable but posts
    /// nothing would otherwise hold its DCI for ever; it asks for another when it next runs.
    pub(super) fn reclaim_idle_dcis(&mut self) {
        if self.backlog {
            for index in 0..self.pool.dcis.len() as u16 {
                let Some(id) = self.pool[index].owner else {
                    continue;
                };
                if self.endpoints.get(id).is_some() {
                    self.stop_waiting(id);
                }
            }
        }
    }

    /// Posts one probe on each DCI whose newest work request has been in flight since the last check.
    pub(super) fn probe_stalled_dcis(&mut self) {
        if !self.stalls.start_check(self.resources.now) {
            return;
        }
        for index in 0..self.pool.dcis.len() {
            let sq = &self.pool.dcis[index].initiator.sq;
            let newest = (!sq.is_idle()).then(|| sq.newest());
            if self.stalls.needs_probe(index, newest)
                && let Some(probe) = self.probe_on(index)
            {
                self.stalls.note_probe(index, probe);
            }
        }
    }

    /// Probes the peer that a busy DCI waits for, and gives the probe's index.
    fn probe_on(&mut self, index: usize) -> Option<u16> {
        let dci = &self.pool.dcis[index];
        let id = dci.stalled_sender()?;
        if self.endpoints.get(id)?.ended.is_some() || !dci.initiator.sq.has_room() {
            return None;
        }
        self.permit(id).post(Request::probe(), None);
        Some(self.pool.dcis[index].initiator.sq.newest())
    }
}
