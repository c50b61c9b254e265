//! Flow control without connections.
//!
//! A sender whose window runs low records a request and sends it as a notice. The receiver answers
//! through an internal endpoint, which competes for DCIs but goes first. A grant counts only if it
//! matches the recorded request, so a late or repeated one changes nothing, and a request that
//! stays unanswered can simply be sent again.

use std::{
    collections::VecDeque,
    time::{Duration, Instant},
};

use ahash::{AHashMap, AHashSet, RandomState};
use ucrux_uct::transport::EndpointId;
use zerocopy::IntoBytes;

use super::{
    Dc,
    endpoint::Flags,
    notice::{GrantRequest, RequestId},
    pool::NO_DCI,
};
use crate::{
    driver::{Permit, Resources, Scheme},
    queue::{Fault, Request},
    wire::Notice,
};

/// Requests beyond this many unanswered ones are dropped, and come again.
const MAX_QUEUED_GRANTS: usize = 1 << 20;

#[derive(Clone, Copy)]
pub(crate) struct OpenRequest {
    sequence: u64,
    pub(crate) sent_at: Instant,
}

/// The requests that await a grant.
pub(crate) struct Requests {
    pub(crate) open: AHashMap<EndpointId, OpenRequest>,
    next_sequence: u64,
    timeout: Duration,
    /// No request is overdue before this.
    next_review: Instant,
}

impl Requests {
    pub(super) fn new(timeout: Duration, now: Instant) -> Self {
        Self {
            // The keys are our own, and a fixed order lets a simulation be replayed.
            open: AHashMap::with_hasher(RandomState::with_seeds(1, 2, 3, 4)),
            next_sequence: 0,
            timeout,
            next_review: now,
        }
    }

    pub(super) fn contains(&self, id: EndpointId) -> bool {
        self.open.contains_key(&id)
    }

    pub(crate) fn open(&mut self, id: EndpointId, resources: &Resources) {
        let (sequence, sent_at) = (self.next_sequence, resources.now);
        self.next_sequence += 1;
        self.open.insert(id, OpenRequest { sequence, sent_at });
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        (!self.open.is_empty()).then_some(self.next_review)
    }

    /// The endpoints whose requests have timed out, and whose timers this restarts. The table is
    /// scanned at most eight times in one timeout.
    fn take_overdue(&mut self, now: Instant) -> Vec<EndpointId> {
        let mut overdue = Vec::new();
        if now >= self.next_review {
            let mut oldest = now;
            for (&id, request) in &mut self.open {
                if now >= request.sent_at + self.timeout {
                    request.sent_at = now;
                    overdue.push(id);
                }
                oldest = oldest.min(request.sent_at);
            }
            self.next_review = (oldest + self.timeout).max(now + self.timeout / 8);
        }
        overdue
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Grant {
    peer: u32,
    request_id: RequestId,
}

/// The internal endpoint that answers requests. It has no window, and a new peer for each grant.
#[derive(Default)]
pub(crate) struct Grants {
    pub(crate) queue: VecDeque<Grant>,
    /// The grants in `queue`, so that a repeated request is not queued twice.
    queued: AHashSet<Grant>,
    /// The grants in flight, oldest first.
    sent: VecDeque<Grant>,
    pub(super) dci: u16,
    pub(super) rx_hard_req: u64,
    pub(super) tx_pure_grant: u64,
}

impl Grants {
    fn dequeue(&mut self) {
        if let Some(grant) = self.queue.pop_front() {
            self.queued.remove(&grant);
        }
    }

    pub(super) fn new(dci: u16) -> Self {
        Self {
            dci,
            ..Self::default()
        }
    }
}

impl Dc {
    /// Sends the endpoint's request for a grant, if one is open. The caller has checked for room.
    pub(super) fn post_request(&mut self, id: EndpointId) {
        let Some(&OpenRequest { sequence, .. }) = self.requests.open.get(&id) else {
            return;
        };
        let body = GrantRequest {
            id: RequestId {
                endpoint: id.to_bits().into(),
                sequence: sequence.into(),
            },
            from: self.contact,
        };
        let endpoint = &mut self.endpoints[id];
        endpoint.tx_hard_req = endpoint.tx_hard_req.wrapping_add(1);
        self.permit(id)
            .post(Request::notice(Notice::Request, body.as_bytes()), None);
    }

    /// Sends timed-out requests again, except for an endpoint with work in flight: its request may
    /// be among that work, held up by a slow peer.
    pub(super) fn repeat_overdue_requests(&mut self) {
        if self.requests.open.is_empty() {
            return;
        }
        for id in self.requests.take_overdue(self.resources.now) {
            if self.newest_work(id).is_none() {
                self.endpoints[id].flags.insert(Flags::RESEND);
                self.wait(id);
            }
        }
    }

    pub(super) fn on_request(&mut self, request: GrantRequest) -> Option<()> {
        if self.grants.queue.len() >= MAX_QUEUED_GRANTS {
            return None;
        }
        let peer = self.add_peer(request.from)?;
        self.grants.rx_hard_req += 1;
        self.queue_grant(Grant {
            peer,
            request_id: request.id,
        });
        Some(())
    }

    fn queue_grant(&mut self, grant: Grant) {
        if self.grants.queued.insert(grant) {
            self.grants.queue.push_back(grant);
            self.peers[grant.peer].grants += 1;
            self.backlog = true;
        }
    }

    pub(super) fn on_grant(&mut self, request_id: RequestId) {
        let is_current = |id: &EndpointId| {
            (self.requests.open.get(id))
                .is_some_and(|open| open.sequence == request_id.sequence.get())
        };
        let Some(id) = EndpointId::from_bits(request_id.endpoint.get()).filter(is_current) else {
            return;
        };
        self.requests.open.remove(&id);
        let endpoint = &mut self.endpoints[id];
        endpoint.window = self.resources.flow.size;
        endpoint.rx_pure_grant = endpoint.rx_pure_grant.wrapping_add(1);
        endpoint.flags.remove(Flags::RESEND);
        self.resources.host.writable(id);
    }

    pub(super) fn send_grants(&mut self) -> usize {
        let mut sent = 0;
        while let Some(&grant) = self.grants.queue.front() {
            if self.peers[grant.peer].ended.is_some() || self.monitor.closing {
                self.grants.dequeue();
                self.forget_grant(grant);
                continue;
            }
            if self.grants.dci == NO_DCI {
                self.grants.dci = self.pool.take(None).unwrap_or(NO_DCI);
            }
            if self.grants.dci == NO_DCI || !self.may_use(self.grants.dci) {
                break;
            }
            let dci = &mut self.pool[self.grants.dci];
            let channel = dci.admit(None, &self.resources);
            let (to, body) = (
                &self.peers[grant.peer].route.destination,
                grant.request_id.as_bytes(),
            );
            let request = Request::notice(Notice::Grant, body);
            dci.initiator
                .sq
                .post_on(channel, &self.resources, Some(to), request, None, true);
            self.grants.dequeue();
            self.grants.sent.push_back(grant);
            self.grants.tx_pure_grant += 1;
            sent += 1;
        }
        sent
    }

    /// The oldest grant in flight has completed. It is queued again if another's failure flushed
    /// it.
    pub(super) fn on_grant_sent(&mut self, fault: Option<Fault>) {
        let grant = self.grants.sent.pop_front().expect("a grant is in flight");
        if fault == Some(Fault::Flushed) {
            self.queue_grant(grant);
        } else if fault == Some(Fault::Silence) {
            self.end_peer(grant.peer, Fault::Silence.into());
        }
        self.forget_grant(grant);
    }

    /// Flushes the grants' DCI if it has a grant for `peer`, which has ended: a card would retry
    /// that for seconds, delaying the others, which are now sent again. A DCI that also has
    /// endpoints' work is left alone.
    pub(super) fn flush_grants_to(&mut self, peer: u32) {
        if self.grants.sent.iter().any(|grant| grant.peer == peer) {
            let dci = &mut self.pool[self.grants.dci];
            if dci.senders.iter().all(Option::is_none) {
                dci.initiator.flush_work();
            }
        }
    }

    fn forget_grant(&mut self, grant: Grant) {
        self.peers[grant.peer].grants -= 1;
        self.review_peer(grant.peer);
    }
}
