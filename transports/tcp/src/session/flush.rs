//! Knowing how much the peer has taken in. Both sides count the operations in the stream.

use std::{collections::VecDeque, task::Poll};

use ucrux_uct::{
    Error, Result,
    transport::{EndpointId, Operation, Ticket},
};

use super::{MAX_OPEN_FLUSHES, Session, Shared};
use crate::wire::frame::{Frame, MAX_CONTROL};

struct Waiter {
    /// The flush completes when the peer has acknowledged this many operations.
    count: u64,
    endpoint: EndpointId,
    operation: Option<Operation>,
}

#[derive(Default)]
pub(super) struct Flushes {
    sent: u64,
    /// The value of `sent` after the last put, get or atomic, unless that is known to be over.
    last_access: u64,
    /// Its value after the last read.
    last_read: u64,
    /// Its value at the last call of flush.
    wanted: u64,
    /// Its value at the last flush frame.
    asked: u64,
    /// How many of the operations the peer has acknowledged.
    settled: u64,
    open_flushes: usize,
    /// The position in the output of the last flush frame, if it was first there.
    asked_at: Option<u64>,
    waiters: VecDeque<Waiter>,
}

impl Flushes {
    pub(super) fn sent(&self) -> u64 {
        self.sent
    }

    #[inline]
    pub(super) fn count_message(&mut self) {
        self.sent += 1;
    }

    #[inline]
    pub(super) fn count_access(&mut self) {
        self.sent += 1;
        self.last_access = self.sent;
    }

    /// The last access is one that the peer will answer.
    pub(super) fn note_read(&mut self) {
        self.last_read = self.last_access;
    }

    /// The peer executes frames in order, so the last read's answer covers every access before it.
    pub(super) fn on_all_reads_answered(&mut self) {
        if self.last_access == self.last_read {
            self.last_access = 0;
        }
    }

    /// Fails the flushes of one endpoint, or of all.
    pub(super) fn fail(&mut self, endpoint: Option<EndpointId>, cause: Error, shared: &Shared) {
        for waiter in &mut self.waiters {
            if endpoint.is_none_or(|endpoint| endpoint == waiter.endpoint) {
                shared.complete(waiter.operation.take(), Err(cause));
            }
        }
        self.waiters.retain(|waiter| waiter.operation.is_some());
    }

    pub(super) fn trim(&mut self) {
        self.waiters.shrink_to_fit();
    }
}

impl Session {
    /// The peer says that it has taken in `count` operations.
    pub(super) fn settle(&mut self, count: u64, shared: &Shared) -> Result<()> {
        let flushes = &mut self.flushes;
        if count > flushes.sent {
            return Err(Error::Protocol);
        }
        self.output.complete_up_to(0, count, shared);
        flushes.settled = flushes.settled.max(count);
        while let Some(waiter) = (flushes.waiters).pop_front_if(|waiter| waiter.count <= count) {
            shared.complete(waiter.operation, Ok(()));
        }
        Ok(())
    }

    /// Ready if everything sent is settled. Otherwise it asks the peer, for `waiter` if given.
    pub(crate) fn flush(
        &mut self,
        waiter: Option<(EndpointId, Ticket<'_>)>,
        shared: &mut Shared,
    ) -> Poll<()> {
        let flushes = &mut self.flushes;
        if flushes.settled == flushes.sent {
            return Poll::Ready(());
        }
        flushes.wanted = flushes.sent;
        if let Some((endpoint, ticket)) = waiter.filter(|(_, ticket)| ticket.is_watched()) {
            flushes.waiters.push_back(Waiter {
                count: flushes.sent,
                endpoint,
                operation: Some(ticket.accept()),
            });
        }
        self.request_ack_if_wanted(shared);
        Poll::Pending
    }

    fn request_ack_if_wanted(&mut self, shared: &mut Shared) {
        let flushes = &self.flushes;
        if flushes.wanted > flushes.asked && flushes.open_flushes < MAX_OPEN_FLUSHES {
            self.request_ack(shared);
        }
    }

    fn request_ack(&mut self, shared: &mut Shared) {
        let flushes = &mut self.flushes;
        flushes.asked = flushes.sent;
        flushes.asked_at = self.output.is_empty().then(|| self.output.written());
        flushes.open_flushes += 1;
        self.output.push(&mut shared.buffers, Frame::Flush);
    }

    /// Sees that the peer will send something once it has read what is written.
    pub(crate) fn ask_for_ack(&mut self, shared: &mut Shared) {
        if self.flushes.open_flushes == 0 {
            self.request_ack(shared);
        }
    }

    /// Whether the peer has said that it has read everything but a few control frames.
    pub(crate) fn is_drained(&self) -> bool {
        let is_recent = |asked_at| self.output.written() - asked_at <= MAX_CONTROL as u64;
        self.flushes.open_flushes == 0 && self.flushes.asked_at.is_some_and(is_recent)
    }

    pub(super) fn on_ack(&mut self, count: u64, shared: &mut Shared) -> Result<()> {
        let flushes = &mut self.flushes;
        flushes.open_flushes = flushes.open_flushes.checked_sub(1).ok_or(Error::Protocol)?;
        self.settle(count, shared)?;
        self.request_ack_if_wanted(shared);
        Ok(())
    }

    /// Whether a flush waits only for written messages. For those it is enough that the peer's
    /// kernel has them, so the flush need not depend on the peer calling progress.
    pub(crate) fn awaits_only_delivery(&self) -> bool {
        let flushes = &self.flushes;
        (flushes.last_access..flushes.wanted).contains(&flushes.settled) && !self.has_output()
    }

    /// The peer's kernel has all that was written. Call it only if
    /// [`awaits_only_delivery`](Self::awaits_only_delivery).
    pub(crate) fn on_delivered(&mut self, shared: &Shared) {
        let _ = self.settle(self.flushes.sent, shared);
    }
}
