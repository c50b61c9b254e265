//! Completions on the pool's DCIs, and recovery from failed ones.
//!
//! The first failure breaks a DCI: the device fails everything behind it on the same stream channel,
//! whoever's it is, and other channels finish their work. Once the DCI is drained, it is reset, and
//! the work that never ran is posted again. Each endpoint that loses work fails.

use ucrux_uct::{Error, transport::EndpointId};

use super::{
    Dc,
    drain::Held,
    endpoint::{Endpoint, Flags},
    notice::Contact,
    pool::NO_DCI,
};
use crate::queue::{Completed, Fault};

impl Dc {
    /// Returns false for the monitor's completions.
    pub(super) fn complete(&mut self, done: Completed) -> bool {
        if self.monitor.has_queue(done.qpn) {
            self.on_control_done(done);
            return done.fault.is_some();
        }
        let index = self.pool.find(done.qpn).expect("it is one of the DCIs");
        self.complete_on(index, done);
        true
    }

    fn complete_on(&mut self, index: u16, done: Completed) {
        let dci = &mut self.pool[index];
        if dci.is_shared() && (done.fault.is_some() || dci.initiator.broken) {
            return self.complete_on_broken(index, done);
        }
        let sender = self.retire(index, done);
        if done.fault.is_some() || self.pool[index].initiator.broken {
            self.recover(index);
        }
        let dci = &self.pool[index];
        if !dci.is_shared() && dci.initiator.sq.is_idle() && !dci.initiator.broken {
            self.release(index);
            if index == self.grants.dci {
                // Grants have priority for a DCI, but waiting endpoints get this one before the
                // next grant.
                self.grants.dci = NO_DCI;
                self.assign_dcis();
            }
        }
        self.leave_if_done(index, sender, done);
        self.report(sender, done.fault);
    }

    #[cold]
    fn complete_on_broken(&mut self, index: u16, done: Completed) {
        let dci = &mut self.pool[index];
        dci.initiator.mark_broken();
        let (sq, drain) = (&mut dci.initiator.sq, dci.drain.get_or_insert_default());
        let (done, is_last) = (sq.deliver_reply(done), done.index == sq.newest());
        let never_ran = drain.never_ran(sq.ring.summary(done.index), done.fault);
        let sender = dci.senders[drain.held.len()];
        if never_ran || !drain.held.is_empty() {
            drain.held.push(Held { done, never_ran });
        } else {
            self.retire(index, done);
            self.pool[index].initiator.mark_broken();
            self.leave_if_done(index, sender, done);
        }
        if !never_ran || sender.is_none() {
            self.report(sender, done.fault);
        }
        if is_last {
            self.restart(index);
        }
    }

    /// Resets a shared DCI that is drained, and posts again what never ran and is still wanted.
    fn restart(&mut self, index: u16) {
        let drain = self.pool[index].drain.take().expect("it was draining");
        let (mut withdrawn, mut finished) = (Vec::new(), Vec::new());
        for Held { done, never_ran } in drain.held {
            match self.pool[index].senders[0] {
                Some(id) if never_ran && self.peer_awaiting(id).is_some() => {
                    let dci = &mut self.pool[index];
                    dci.senders.pop_front();
                    withdrawn.push((id, dci.initiator.sq.withdraw(done.index)));
                }
                _ => finished.push((self.retire(index, done), done)),
            }
        }
        let is_reset = self.recover(index);
        for (id, work) in withdrawn {
            if !is_reset {
                work.fail(Error::Io, &mut self.resources);
                self.report(Some(id), Some(Fault::Flushed));
                continue;
            }
            let dci = &mut self.pool[index];
            let last = dci.initiator.sq.post_again(work);
            dci.senders.push_back(Some(id));
            // A fence behind it may have been lost with another endpoint's request.
            dci.fence(id, &self.resources);
            if let Some(endpoint) = self.endpoints.get_mut(id) {
                endpoint.last = last;
            }
        }
        for (sender, done) in finished {
            self.leave_if_done(index, sender, done);
        }
    }

    /// Ends a DCI's oldest work request and its operations, and tells whose it was.
    fn retire(&mut self, index: u16, done: Completed) -> Option<EndpointId> {
        let dci = &mut self.pool[index];
        let sender = if dci.is_shared() {
            dci.senders.pop_front().flatten()
        } else {
            dci.owner
        };
        let endpoint = sender.and_then(|id| self.endpoints.get(id));
        let result = match (done.fault, endpoint) {
            (None, _) => Ok(()),
            (Some(fault), Some(endpoint)) => Err(endpoint.ended.unwrap_or(fault.into())),
            (Some(_), None) => Err(Error::Canceled),
        };
        dci.initiator.sq.retire(done, result, &mut self.resources);
        sender
    }

    /// Resets a broken DCI if it is drained, and tells whether it did.
    fn recover(&mut self, index: u16) -> bool {
        let path = &self.resources.path;
        let is_reset = (self.pool[index].initiator).recover(path, path.qp_attributes());
        self.resets += u64::from(is_reset);
        is_reset
    }

    /// Under `dcs_hybrid`, takes an endpoint off the shared DCI after its newest work request.
    fn leave_if_done(&mut self, index: u16, sender: Option<EndpointId>, done: Completed) {
        let is_newest = |it: &Endpoint| (it.dci, it.last) == (index, done.index);
        if let Some(id) = sender.filter(|_| self.pool.is_overflow(index))
            && self.endpoints.get(id).is_some_and(is_newest)
        {
            self.leave_overflow(id);
        }
    }

    /// Tells the sender of a work request how that ended. `None` stands for the grants.
    fn report(&mut self, sender: Option<EndpointId>, fault: Option<Fault>) {
        match (sender, fault) {
            (None, _) => self.on_grant_sent(fault),
            (Some(id), Some(fault)) => self.on_work_lost(id, fault),
            (Some(_), None) => {}
        }
    }

    fn on_work_lost(&mut self, id: EndpointId, fault: Fault) {
        match (self.endpoints.get(id), fault) {
            (Some(endpoint), Fault::Silence) => self.end_peer(endpoint.route.peer, fault.into()),
            (Some(_), _) => self.end_endpoint(id, fault.into()),
            (None, _) => {
                let silent = self
                    .deliveries
                    .forget(id)
                    .filter(|_| fault == Fault::Silence);
                if let Some(contact) = silent {
                    self.deliveries.give_up(contact);
                    if let Some(key) = self.peers.find(&contact) {
                        self.end_peer(key, fault.into());
                    }
                }
            }
        }
    }

    /// The peer of an endpoint, open or closed, whose work in flight should still arrive.
    pub(super) fn peer_awaiting(&self, id: EndpointId) -> Option<Contact> {
        match self.endpoints.get(id) {
            Some(open) if open.ended.is_none() => Some(self.peers[open.route.peer].contact),
            Some(_) => None,
            None => self.deliveries.peer_of_closed(id),
        }
    }

    /// Ends an endpoint, and reports that to uct unless uct closed or cancelled it.
    pub(super) fn end_endpoint(&mut self, id: EndpointId, cause: Error) {
        let endpoint = &mut self.endpoints[id];
        if endpoint.ended.is_some() {
            return;
        }
        endpoint.ended = Some(cause);
        endpoint.flags.remove(Flags::RESEND);
        self.requests.open.remove(&id);
        self.stop_waiting(id);
        match cause {
            Error::Canceled | Error::Closed => {}
            Error::PeerClosed => self.resources.host.peer_closed(id),
            _ => self.resources.host.failed(id, cause),
        }
    }

    /// The DCI and the index of the endpoint's newest work request, if that is in flight.
    pub(super) fn newest_work(&self, id: EndpointId) -> Option<(u16, u16)> {
        let endpoint = &self.endpoints[id];
        let dci = self.pool.dcis.get(usize::from(endpoint.dci))?;
        let sq = &dci.initiator.sq;
        if !dci.is_shared() {
            return (!sq.is_idle()).then_some((endpoint.dci, sq.newest()));
        }
        // The 16-bit index wraps, so it alone does not show that the request is the endpoint's.
        let is_in_flight =
            sq.is_pending(endpoint.last) && dci.senders.iter().rev().any(|s| *s == Some(id));
        is_in_flight.then_some((endpoint.dci, endpoint.last))
    }

    /// Cancels an endpoint's work. Flushing a DCI fails everything on it, so if other endpoints
    /// have work there, this one's is left to finish.
    pub(super) fn cancel_work(&mut self, id: EndpointId) {
        self.end_endpoint(id, Error::Canceled);
        if let Some((index, _)) = self.newest_work(id) {
            let dci = &mut self.pool[index];
            if dci.senders.iter().flatten().all(|sender| *sender == id) {
                dci.initiator.flush_work();
            }
        }
    }
}
