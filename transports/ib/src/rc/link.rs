//! One reliable connection: its queue pair, its window, and the control messages that it owes.

use std::time::Instant;

use ucrux_uct::{AmId, Counters, Error, transport::EndpointId};

use crate::{
    driver::{Permit, Resources},
    queue::{Record, Request, Ring, SendQueue},
    wire::{Notice, Tag},
};

bitflags::bitflags! {
    /// What a link must post as soon as it can, ahead of the user's work and in this order.
    #[derive(Clone, Copy, Default, PartialEq, Eq)]
    pub(crate) struct PendingControl: u8 {
        const GRANT = 1;
        /// An empty write, to see whether the peer is there.
        const PROBE = 2;
        /// Any signalled work request, to learn when the unsignalled ones are over.
        const SIGNAL = 4;
        const GOODBYE = 8;
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum State {
    Unpaired,
    Open,
    /// The error with which its unfinished work requests complete.
    Ended(Error),
}

/// Flow-control events in one direction.
#[derive(Default)]
pub(super) struct FlowCounters {
    pub(super) grant: u64,
    pub(super) pure_grant: u64,
    pub(super) soft_req: u64,
    pub(super) hard_req: u64,
}

/// The send completion queue's room, which all links share. Unsignalled work needs some too, since
/// it reports if it fails.
pub(crate) struct Budget {
    pub(crate) available: i32,
    pub(crate) capacity: i32,
    pub(super) moderation: u16,
}

/// One connection. It outlives its endpoint until its work requests have completed.
pub(crate) struct Link<R> {
    pub(crate) sq: SendQueue<R>,
    pub(crate) window: i16,
    /// Work requests since the last signalled one.
    pub(super) unsignalled: u16,
    /// Whether the next message is to carry a grant.
    pub(super) grant_asked: bool,
    pub(crate) control: PendingControl,
    pub(super) state: State,
    pub(super) endpoint: Option<EndpointId>,
    /// The newest work request, if none of those in flight is the user's.
    pub(super) quiet_at: Option<u16>,
    /// The last probe, while it is in flight.
    pub(super) probe_at: Option<u16>,
    /// The first packet sequence number, which a stranger would have to guess.
    pub(super) psn: u32,
    pub(super) leaves_the_process: bool,
    /// Until the partner is known to have connected too: when probes start all the same.
    pub(super) probes_from: Option<Instant>,
    pub(super) no_cred: u64,
    pub(super) sent: FlowCounters,
    pub(super) received: FlowCounters,
}

impl<R: Ring> Link<R> {
    pub(super) fn new(sq: SendQueue<R>, endpoint: EndpointId, window: i16, psn: u32) -> Self {
        Self {
            sq,
            window,
            unsignalled: 0,
            grant_asked: false,
            control: PendingControl::empty(),
            state: State::Unpaired,
            endpoint: Some(endpoint),
            quiet_at: None,
            probe_at: None,
            psn,
            leaves_the_process: false,
            probes_from: None,
            no_cred: 0,
            sent: FlowCounters::default(),
            received: FlowCounters::default(),
        }
    }

    #[inline(always)]
    pub(super) fn can_post(&self, budget: &Budget) -> bool {
        self.sq.has_room() && budget.available > 0
    }

    /// Whether all of the user's work is over.
    pub(super) fn is_flushed(&self) -> bool {
        self.sq.is_idle() || self.quiet_at == Some(self.sq.newest())
    }

    pub(super) fn is_probing(&self) -> bool {
        self.probe_at == Some(self.sq.newest())
    }

    /// Unsignalled work holds its credits until something signalled follows. So the last work
    /// request that fits is signalled, and so is all of it while half the budget is out.
    #[inline(always)]
    fn must_signal(&self, budget: &Budget) -> bool {
        self.unsignalled + 1 >= budget.moderation
            || self.sq.available <= R::MAX_SLOTS.into()
            || budget.available <= budget.capacity / 2
    }

    #[inline(always)]
    fn post(
        &mut self,
        (resources, budget): (&Resources, &mut Budget),
        request: Request<'_>,
        record: Option<Record>,
        signal: bool,
    ) {
        let before = self.sq.in_flight();
        self.sq.post(resources, None, request, record, signal);
        budget.available -= i32::from(self.sq.in_flight() - before);
        self.unsignalled = if signal { 0 } else { self.unsignalled + 1 };
    }

    /// Posts as many of the pending control messages as there is room for.
    pub(super) fn post_control(&mut self, resources: &Resources, budget: &mut Budget) {
        for message in self.control {
            if message == PendingControl::SIGNAL && self.unsignalled == 0 {
                self.control.remove(message);
                continue;
            }
            if !self.can_post(budget) {
                return;
            }
            let request = match message {
                PendingControl::GRANT => Request::notice(Notice::Grant, &[]),
                PendingControl::PROBE => Request::probe(),
                PendingControl::SIGNAL => Request::Nop,
                _ => Request::notice(Notice::Goodbye, &[]),
            };
            let was_flushed = self.is_flushed();
            self.post((resources, budget), request, None, true);
            self.quiet_at = was_flushed.then_some(self.sq.newest());
            if message == PendingControl::PROBE {
                self.probe_at = Some(self.sq.newest());
            }
            self.sent.pure_grant += u64::from(message == PendingControl::GRANT);
            self.control.remove(message);
        }
    }

    /// The flow-control flags of the message that is about to be sent.
    #[cold]
    fn flags(&mut self, resources: &Resources) -> u32 {
        let (flow, mut flags) = (resources.flow, 0);
        if flow.enabled && self.window == flow.hard {
            self.sent.hard_req += 1;
            flags = Tag::HARD_REQUEST;
        } else if flow.enabled && self.window == flow.soft {
            self.sent.soft_req += 1;
            flags = Tag::SOFT_REQUEST;
        }
        if std::mem::take(&mut self.grant_asked) {
            self.sent.grant += 1;
            flags |= Tag::GRANT;
        }
        flags
    }

    pub(super) fn counters(&self, counters: &mut Counters) {
        let Self { sent, received, .. } = self;
        for (name, value) in [
            ("fc_wnd", self.window.max(0) as u64),
            ("no_cred", self.no_cred),
            ("tx_grant", sent.grant),
            ("tx_pure_grant", sent.pure_grant),
            ("tx_soft_req", sent.soft_req),
            ("tx_hard_req", sent.hard_req),
            ("rx_grant", received.grant),
            ("rx_pure_grant", received.pure_grant),
            ("rx_soft_req", received.soft_req),
            ("rx_hard_req", received.hard_req),
        ] {
            counters.push(name, value);
        }
    }
}

pub(crate) struct LinkPermit<'a, R> {
    pub(super) link: &'a mut Link<R>,
    pub(super) budget: &'a mut Budget,
    pub(super) resources: &'a mut Resources,
}

impl<R: Ring> Permit for LinkPermit<'_, R> {
    #[inline(always)]
    fn resources(&mut self) -> &mut Resources {
        self.resources
    }

    #[inline(always)]
    fn next_tag(&mut self, id: AmId) -> Tag {
        let (link, flow) = (&mut *self.link, &self.resources.flow);
        let is_plain = link.window != flow.soft && link.window != flow.hard && !link.grant_asked;
        let flags = if is_plain {
            0
        } else {
            link.flags(self.resources)
        };
        link.window -= 1;
        Tag::message(id, flags)
    }

    #[inline(always)]
    fn post(self, request: Request<'_>, record: Option<Record>) {
        let signal = record.is_some() || self.link.must_signal(self.budget);
        self.link
            .post((self.resources, self.budget), request, record, signal);
    }
}
