//! Knowing how much the peer has taken in. Both sides count the operations in the stream.

use std::{collections::VecDeque, task::Poll};

use ucrux_uct::{
    Error, Result,
    transport::{EndpointId, Operation, Ticket},
};

use super::{MAX_OPEN_FLUSHES, Shared, output::Output};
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

    /// The peer says that it has taken in `count` operations.
    pub(super) fn settle(
        &mut self,
        count: u64,
        output: &mut Output,
        shared: &Shared,
    ) -> Result<()> {
        if count > self.sent {
            return Err(Error::Protocol);
        }
        output.complete_up_to(0, count, shared);
        self.settled = self.settled.max(count);
        while let Some(waiter) = self.waiters.pop_front_if(|waiter| waiter.count <= count) {
            shared.complete(waiter.operation, Ok(()));
        }
        Ok(())
    }

    pub(super) fn flush(
        &mut self,
        waiter: Option<(EndpointId, Ticket<'_>)>,
        output: &mut Output,
        shared: &mut Shared,
    ) -> Poll<()> {
        if self.settled == self.sent {
            return Poll::Ready(());
        }
        self.wanted = self.sent;
        if let Some((endpoint, ticket)) = waiter.filter(|(_, ticket)| ticket.is_watched()) {
            self.waiters.push_back(Waiter {
                count: self.sent,
                endpoint,
                operation: Some(ticket.accept()),
            });
        }
        self.request_ack_if_wanted(output, shared);
        Poll::Pending
    }

    fn request_ack_if_wanted(&mut self, output: &mut Output, shared: &mut Shared) {
        if self.wanted > self.asked && self.open_flushes < MAX_OPEN_FLUSHES {
            self.request_ack(output, shared);
        }
    }

    fn request_ack(&mut self, output: &mut Output, shared: &mut Shared) {
        self.asked = self.sent;
        self.asked_at = output.is_empty().then(|| output.written());
        self.open_flushes += 1;
        output.push(&mut shared.buffers, Frame::Flush);
    }

    pub(super) fn ask_for_ack(&mut self, output: &mut Output, shared: &mut Shared) {
        if self.open_flushes == 0 {
            self.request_ack(output, shared);
        }
    }

    pub(super) fn is_drained(&self, output: &Output) -> bool {
        let is_recent = |asked_at| output.written() - asked_at <= MAX_CONTROL as u64;
        self.open_flushes == 0 && self.asked_at.is_some_and(is_recent)
    }

    pub(super) fn on_ack(
        &mut self,
        count: u64,
        output: &mut Output,
        shared: &mut Shared,
    ) -> Result<()> {
        self.open_flushes = self.open_flushes.checked_sub(1).ok_or(Error::Protocol)?;
        self.settle(count, output, shared)?;
        self.request_ack_if_wanted(output, shared);
        Ok(())
    }

    pub(super) fn awaits_only_delivery(&self, output: &Output) -> bool {
        (self.last_access..self.wanted).contains(&self.settled) && output.is_empty()
    }

    pub(super) fn on_delivered(&mut self, output: &mut Output, shared: &Shared) {
        let _ = self.settle(self.sent, output, shared);
    }
}
