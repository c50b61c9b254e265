//! What RC and UD queue pairs, a DCI and a DCT have in common.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use ucrux_rdma_core_sys::{
    IBV_EVENT_QP_FATAL, IBV_EVENT_QP_LAST_WQE_REACHED, IBV_QPS_ERR, IBV_QPS_RTS, ibv_qp_attr,
};

use super::receive_queue::ReceiveQueue;
use super::reorder::ReorderBuffer;
use super::requester::Requester;
use super::responder::{Incoming, Source};
use super::retry::RetryTimer;
use super::send_queue::{SendQueue, SendRing};
use super::wqe::Target;
use super::{Owner, Shared};
use crate::events::Notifier;
use crate::report::{Name, Violation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Transport {
    Rc,
    Ud,
    Dci,
    Dct { key: u64 },
}

impl Transport {
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::Rc => "rc",
            Self::Ud => "ud",
            Self::Dci => "dci",
            Self::Dct { .. } => "dct",
        }
    }
}

/// Where a queue pair's receive buffers come from.
#[derive(Debug)]
pub(crate) enum Receives {
    Nowhere,
    Own(ReceiveQueue),
    Shared(u32),
}

/// The stream channels of a DCI.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Streams {
    pub(crate) concurrent: usize,
    /// The DCI fails once so many are in error.
    pub(crate) errored: usize,
}

/// What is fixed when a queue pair is created.
#[derive(Debug)]
pub(crate) struct Spec {
    pub(crate) name: Name,
    pub(crate) transport: Transport,
    pub(crate) streams: Option<Streams>,
    pub(crate) owner: Owner,
    pub(crate) domain: u32,
    pub(crate) send_cq: u32,
    pub(crate) receive_cq: u32,
    /// The longest reply that goes in its completion.
    pub(crate) reply_scatter: u32,
    /// The longest message that goes in its completion.
    pub(crate) receive_scatter: u32,
    pub(crate) events: Notifier,
}

#[derive(Debug)]
pub(crate) struct QueuePair {
    pub(super) spec: Spec,
    /// The state, and every attribute set since the last reset.
    pub(super) attr: ibv_qp_attr,
    /// The other end of an RC connection.
    pub(super) peer: Target,
    pub(super) send: SendQueue,
    /// One for each stream channel.
    pub(super) requesters: Vec<Requester>,
    pub(super) finished: ReorderBuffer,
    /// The channels whose failure has been reported.
    pub(super) errored_channels: BTreeSet<usize>,
    /// The send queue was misused beyond recovery.
    is_broken: bool,
    pub(super) receives: Receives,
    /// Messages of which only a part has come.
    pub(super) incoming: BTreeMap<Source, Incoming>,
    /// It is in the error state, and has yet to flush `incoming`.
    is_draining: bool,
}

impl QueuePair {
    pub(crate) fn new(spec: Spec, ring: SendRing, receives: Receives) -> Self {
        let channels = spec.streams.map_or(1, |it| it.concurrent);
        Self {
            spec,
            attr: ibv_qp_attr::default(),
            peer: Target::default(),
            send: SendQueue::new(ring),
            requesters: (0..channels).map(|_| Requester::default()).collect(),
            finished: ReorderBuffer::default(),
            errored_channels: BTreeSet::new(),
            is_broken: false,
            receives,
            incoming: BTreeMap::new(),
            is_draining: false,
        }
    }

    pub(super) fn is_failed(&self) -> bool {
        self.attr.qp_state == IBV_QPS_ERR
    }

    pub(super) fn is_busy(&self) -> bool {
        !self.send.is_idle() || self.is_draining
    }

    /// Whether it is busy with more than waiting for silent targets.
    pub(super) fn has_work(&self) -> bool {
        let mut channels = self.requesters.iter();
        if !channels.clone().any(|it| it.timer.is_running()) {
            return self.is_busy();
        }
        (channels.len() > 1 && self.send.has_unfetched()) || channels.any(Requester::is_working)
    }

    /// When the first channel that is waiting to retry may do so.
    pub(super) fn next_timer(&self) -> Option<Duration> {
        self.requesters
            .iter()
            .filter_map(|it| it.timer.expiry())
            .min()
    }

    /// Receives posted in error are flushed too, and they ring no doorbell.
    pub(super) fn needs_watching(&self) -> bool {
        self.is_busy() || (self.is_failed() && matches!(self.receives, Receives::Own(_)))
    }

    /// Reads the doorbell record, and returns whether there is anything new to do.
    pub(super) fn read_record(&mut self, shared: &Shared) -> bool {
        let violation = match self.send.read_record() {
            Ok(false) => return false,
            Ok(true) if self.attr.qp_state == IBV_QPS_RTS || self.is_failed() => return true,
            Ok(true) => Violation::new("state", "work was posted before RTS"),
            Err(_) if self.is_broken => return false,
            Err(violation) => violation,
        };
        shared.report.violation(self.spec.name, violation);
        self.is_broken = true;
        true
    }

    pub(super) fn advance(&mut self, shared: &mut Shared) {
        if self.is_broken && !self.is_failed() {
            self.spec.events.raise(IBV_EVENT_QP_FATAL);
            self.enter_error(shared);
        }
        if !self.is_failed() {
            self.issue(shared);
        }
        if self.is_draining {
            self.drain(shared);
        }
        if self.is_failed() {
            self.flush_sends(shared);
            self.flush_receives(shared);
        }
    }

    /// Ends all traffic without completions. As on a card, a shared queue loses the entry of a
    /// message that is half in, unless the error state has returned it.
    pub(super) fn stop(&mut self, shared: &mut Shared) {
        self.restart_all(shared);
        self.incoming.clear();
        self.is_draining = false;
    }

    pub(super) fn enter_error(&mut self, shared: &mut Shared) {
        if self.is_failed() {
            return;
        }
        self.attr.qp_state = IBV_QPS_ERR;
        for requester in &mut self.requesters {
            requester.timer = RetryTimer::default();
        }
        self.restart_all(shared);
        self.is_draining = !self.incoming.is_empty();
        if !self.is_draining {
            self.drain(shared);
        }
    }

    /// As on a card, the entries of messages that are half in come back some time after the error.
    fn drain(&mut self, shared: &mut Shared) {
        self.is_draining = false;
        self.flush_incoming(shared);
        if self.spec.transport == Transport::Rc && matches!(self.receives, Receives::Shared(_)) {
            self.spec.events.raise(IBV_EVENT_QP_LAST_WQE_REACHED);
        }
    }

    pub(super) fn reset(&mut self, shared: &mut Shared) {
        self.stop(shared);
        self.attr = ibv_qp_attr::default();
        self.requesters.fill_with(Requester::default);
        self.finished = ReorderBuffer::default();
        self.errored_channels.clear();
        self.is_broken = false;
        self.send.reset();
        if let Receives::Own(queue) = &mut self.receives {
            queue.reset();
        }
    }
}
