//! Completions on the pool's DCIs, and recovery from failed ones.
//!
//! The first failure breaks a DCI: the device fails everything behind it on the same stream channel,
//! whoever's it is, and other channels finish their work. Each endpoint that loses work fails. Once
//! the DCI is drained, it is reset and used again.

use ucrux_uct::{Error, transport::EndpointId};

use super::{Dc, endpoint::Flags, pool::NO_DCI};
use crate::queue::{Completed, Fault};

impl Dc {
    /// Returns false for the monitor's completions.
    pub(super) fn complete(&mut self, done: Completed) -> bool {
        let index = self.pool.find(done.qpn);
        match index {
            Some(index) => self.complete_on(index, done),
            None => self.on_control_done(done),
        }
        index.is_some() || done.fault.is_some()
    }

    fn complete_on(&mut self, index: u16, done: Completed) {
        let dci = &mut self.pool[index];
        let is_shared = dci.is_shared();
        let sender = if is_shared {
            dci.senders.pop_front().flatten()
        } else {
            dci.owner
        };
        let endpoint = sender.and_then(|id| self.endpoints.get(id));
        let failure = done.fault.map(|fault| match endpoint {
            Some(endpoint) => endpoint.ended.unwrap_or(fault.into()),
            None => Error::Canceled,
        });
        dci.initiator
            .sq
            .retire(done, failure.map_or(Ok(()), Err), &mut self.resources);
        if failure.is_some() || dci.initiator.broken {
            let path = &self.resources.path;
            self.resets += u64::from(dci.initiator.recover(path, path.qp_attributes()));
        }
        if !is_shared && dci.initiator.sq.is_idle() && !dci.initiator.broken {
            self.release(index);
            if index == self.grants.dci {
                // Grants have priority for a DCI, but waiting endpoints get this one before the
                // next grant.
                self.grants.dci = NO_DCI;
                self.assign_dcis();
            }
        }
        if let Some(id) = sender.filter(|_| self.pool.is_overflow(index))
            && self
                .endpoints
                .get(id)
                .is_some_and(|it| it.last == done.index)
        {
            self.leave_overflow(id);
        }
        match (sender, failure) {
            (None, _) => self.on_grant_sent(done.fault),
            (Some(id), Some(cause)) => self.on_work_lost(id, done.fault, cause),
            (Some(_), None) => {}
        }
    }

    fn on_work_lost(&mut self, id: EndpointId, fault: Option<Fault>, cause: Error) {
        match self.endpoints.get(id) {
            Some(endpoint) if fault == Some(Fault::Silence) => {
                self.end_peer(endpoint.route.peer, Fault::Silence.into());
            }
            Some(_) => self.end_endpoint(id, cause),
            None => {}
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
