//! The sending half of a queue pair: turns work requests into packets, and replies into
//! completions.
//!
//! Packets are pipelined and answered in order. After a refusal the responder drops the rest of
//! that epoch, and the requester starts a new one from its oldest unfinished request. Each stream
//! channel of a DCI has a requester of its own, and any other queue pair has one.

use std::collections::VecDeque;
use std::time::Duration;

use ucrux_rdma_core_sys::IBV_ACCESS_LOCAL_WRITE;

use super::Shared;
use super::completion::{Completion, kind, syndrome};
use super::keys::scatter;
use super::packet::{Body, Packet, Reply, Request};
use super::queue_pair::{QueuePair, Transport};
use super::reorder::Finished;
use super::retry::{self, Next, RetryTimer};
use super::wqe::{Control, Decoded, MAX_WQE, Operation, Target, flag, opcode};
use crate::address::NodeId;
use crate::report::{Violation, ensure};

/// Unanswered bytes per queue pair, with a packet counted as no less than `SMALL_PACKET`.
const WINDOW: u32 = 256 << 10;
const SMALL_PACKET: u32 = 4 << 10;
/// No silent target is tried more often, and one that is not yet connected is tried this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(1);
/// Without full retries, a request to a dead target fails at once if it would take longer.
const LONGEST_USUAL_WAIT: Duration = Duration::from_secs(1);
const UNLIMITED_RNR_RETRIES: u8 = 7;

#[derive(Debug)]
struct Work {
    control: Control,
    operation: Operation,
    sequence: u32,
    /// The syndrome that it fails with once everything before it has finished.
    fault: Option<u8>,
    sent: u32,
    answered: u32,
}

#[derive(Debug, Default)]
pub(super) struct Requester {
    works: VecDeque<Work>,
    /// How many of `works` have been sent in full.
    issued: usize,
    epoch: u64,
    /// The target of the unanswered packets. They all have the same one, even on a DCI.
    target: Target,
    unanswered: u32,
    unanswered_fetches: u8,
    rnr_retries: u8,
    pub(super) timer: RetryTimer,
    /// A request has failed, so later ones are flushed.
    is_errored: bool,
}

impl Requester {
    /// Whether it has work for a target that answers.
    pub(super) fn is_working(&self) -> bool {
        !self.works.is_empty() && !self.timer.is_running()
    }
}

impl QueuePair {
    /// Sends as much as ordering and the window allow.
    pub(super) fn issue(&mut self, shared: &mut Shared) {
        // A channel that waits must not hide the requests behind its own.
        while self.requesters.len() > 1 && self.fetch(shared) {}
        for channel in 0..self.requesters.len() {
            self.issue_on(channel, shared);
            if self.requesters[channel].is_errored {
                self.flush_channel(channel, shared);
            }
        }
    }

    fn issue_on(&mut self, channel: usize, shared: &mut Shared) {
        match self.requesters[channel].timer.next(shared.now) {
            Next::Wait => return,
            Next::GiveUp => {
                return self.finish(channel, Some(syndrome::RETRIES_EXHAUSTED), &[], shared);
            }
            Next::Send => {}
        }
        // Datagrams are sent all the same, and lost.
        let is_cut_off = shared.is_port_down && self.spec.transport != Transport::Ud;
        if is_cut_off && self.requesters[channel].unanswered > 0 {
            return self.await_timeout(channel, shared);
        }
        while !self.is_failed()
            && !self.requesters[channel].is_errored
            && (self.requesters[channel].issued < self.requesters[channel].works.len()
                || self.fetch(shared))
        {
            let state = &self.requesters[channel];
            let work = &state.works[state.issued];
            if work.fault.is_some() || work.control.opcode == opcode::NOP {
                if state.unanswered > 0 {
                    return;
                }
                if work.fault.is_none() && work.control.immediate != 0 {
                    shared.place_writes();
                    shared.keys.bind(work.control.immediate);
                }
                self.finish(channel, work.fault, &[], shared);
                continue;
            }
            let target = work.operation.target.unwrap_or(self.peer);
            let is_fenced = work.control.flags & flag::ANY_FENCE != 0 && work.sent == 0;
            let is_strong = is_fenced && work.control.flags & flag::ANY_FENCE == flag::STRONG_ORDER;
            let fetch_limit = self.attr.max_rd_atomic.max(1);
            if state.unanswered >= WINDOW
                || (state.unanswered > 0 && (is_strong || target != state.target))
                || (is_fenced && state.unanswered_fetches > 0)
                || (opcode::fetches(work.control.opcode) && state.unanswered_fetches >= fetch_limit)
            {
                return;
            }
            if is_cut_off {
                return self.await_timeout(channel, shared);
            }
            if let Err(violation) = self.send_packet(channel, target, shared) {
                let state = &mut self.requesters[channel];
                let work = &mut state.works[state.issued];
                work.fault = Some(syndrome::LOCAL_PROTECTION);
                let position = work.control.position;
                self.report_request(position, violation, shared);
            }
        }
    }

    fn channel_of(&self, stream: u16) -> usize {
        usize::from(stream) % self.requesters.len()
    }

    fn report_request(&self, position: u16, violation: Violation, shared: &Shared) {
        shared.report.violation(
            format_args!("{} request {position}", self.spec.name),
            violation,
        );
    }

    fn fetch(&mut self, shared: &Shared) -> bool {
        let mut room = [0; MAX_WQE];
        let Some((control, bytes)) = self.send.fetch(&mut room) else {
            return false;
        };
        let name = self.spec.name;

        let (operation, fault) = match Operation::decode(&control, bytes, &self.spec, &shared.port)
        {
            Ok(operation) => {
                shared.trace(format_args!("{name} wqe {}", Decoded(&control, &operation)));
                (operation, None)
            }
            Err(violation) => {
                self.report_request(control.position, violation, shared);
                (Operation::default(), Some(syndrome::LOCAL_OPERATION))
            }
        };
        let sequence = self.attr.sq_psn;
        self.attr.sq_psn = sequence.wrapping_add((control.opcode != opcode::NOP).into());
        let work = Work {
            control,
            operation,
            sequence,
            fault,
            sent: 0,
            answered: 0,
        };
        let channel = self.channel_of(control.stream);
        self.requesters[channel].works.push_back(work);
        true
    }

    /// Sends the next piece of the first request that has one. Its data is read only now.
    fn send_packet(
        &mut self,
        channel: usize,
        target: Target,
        shared: &mut Shared,
    ) -> Result<(), Violation> {
        let state = &mut self.requesters[channel];
        let Work {
            control,
            operation,
            sequence,
            sent,
            ..
        } = &mut state.works[state.issued];
        let (offset, len) = (*sent, shared.segment.min(operation.len - *sent));
        let fetches = opcode::fetches(control.opcode);
        let resolve = |range, rights| {
            shared
                .keys
                .resolve_list(self.spec.domain, &operation.buffers, range, rights)
        };
        if offset == 0 && (fetches || len < operation.len) {
            resolve(
                (0, u32::MAX),
                if fetches { IBV_ACCESS_LOCAL_WRITE } else { 0 },
            )?;
        }
        let mut payload = Vec::new();
        if !fetches {
            // Inline data is shorter than a packet, so the first one takes all of it.
            if offset == 0 {
                payload.extend_from_slice(&operation.inline);
            }
            let start = offset.saturating_sub(operation.inline.len() as u32);
            for part in resolve((start, len - payload.len() as u32), 0)? {
                part.append_to(&mut payload);
            }
        }
        let request = Request {
            origin: shared.port.origin(self.attr.pkey_index),
            path: target.path,
            target: target.number,
            credential: target.credential,
            sequence: *sequence,
            opcode: control.opcode,
            solicited: control.flags & flag::SOLICITED != 0,
            immediate: control.immediate,
            offset,
            len,
            total: operation.len,
            remote_address: operation.remote_address,
            remote_key: operation.remote_key,
            operands: operation.operands,
        };
        *sent += len;
        state.issued += usize::from(request.is_last());
        state.target = target;
        state.unanswered += len.max(SMALL_PACKET);
        state.unanswered_fetches += u8::from(fetches);
        if !shared.is_port_down {
            self.transmit(channel, Body::Request(request), payload, shared);
        }
        if request.is_datagram() {
            self.take_answer(channel, &[], shared);
        }
        Ok(())
    }

    fn transmit(&self, channel: usize, body: Body, payload: Vec<u8>, shared: &mut Shared) {
        let (from, to) = (
            shared.port.node_id,
            self.requesters[channel].target.path.node_id,
        );
        let (requester, epoch) = (self.spec.name.1, self.requesters[channel].epoch);
        shared.outbox.push(Packet {
            from,
            to,
            requester,
            channel: channel as u8,
            epoch,
            body,
            payload,
        });
    }

    pub(super) fn take_reply(&mut self, reply: Reply, packet: &Packet, shared: &mut Shared) {
        let channel = usize::from(packet.channel);
        let Some(state) = self.requesters.get_mut(channel) else {
            return;
        };
        if packet.epoch != state.epoch || state.unanswered == 0 {
            return;
        }
        match reply {
            Reply::Done => return self.take_answer(channel, &packet.payload, shared),
            Reply::Failed(syndrome) => return self.finish(channel, Some(syndrome), &[], shared),
            Reply::Unreachable => return self.lose_target(channel, shared),
            Reply::ReceiverNotReady(code) => {
                let limit = self.attr.rnr_retry;
                state.rnr_retries = state.rnr_retries.saturating_add(1);
                if limit != UNLIMITED_RNR_RETRIES && state.rnr_retries > limit {
                    return self.finish(
                        channel,
                        Some(syndrome::RNR_RETRIES_EXHAUSTED),
                        &[],
                        shared,
                    );
                }
                state.timer.note_answer();
                state.timer.pause_until(shared.now + retry::rnr_delay(code));
            }
            Reply::NotConnected => {
                (state.timer).note_silence(shared.now, SHORTEST_INTERVAL, &self.attr);
            }
            Reply::PortDown => self.await_timeout(channel, shared),
        }
        shared.trace(format_args!("{} retries after {reply:?}", self.spec.name));
        self.restart(channel, shared);
    }

    fn await_timeout(&mut self, channel: usize, shared: &Shared) {
        let interval = retry::timeout(&self.attr).max(SHORTEST_INTERVAL);
        (self.requesters[channel].timer).note_silence(shared.now, interval, &self.attr);
    }

    /// The target is gone for good, so the retry time passes with nothing sent.
    fn lose_target(&mut self, channel: usize, shared: &mut Shared) {
        if !shared.full_retries && retry::retry_time(&self.attr) > LONGEST_USUAL_WAIT {
            return self.finish(channel, Some(syndrome::RETRIES_EXHAUSTED), &[], shared);
        }
        self.restart(channel, shared);
        (self.requesters[channel].timer).note_silence(shared.now, Duration::MAX, &self.attr);
    }

    /// The oldest packet was accepted, and `data` is what it fetched.
    fn take_answer(&mut self, channel: usize, data: &[u8], shared: &mut Shared) {
        let state = &mut self.requesters[channel];
        let Some(Work {
            control,
            operation,
            answered,
            ..
        }) = state.works.front_mut()
        else {
            return;
        };
        let (offset, len) = (*answered, shared.segment.min(operation.len - *answered));
        let fetches = opcode::fetches(control.opcode);
        *answered += len;
        state.timer = RetryTimer::default();
        state.unanswered -= len.max(SMALL_PACKET);
        state.unanswered_fetches -= u8::from(fetches);
        if data.len() != if fetches { len as usize } else { 0 } {
            return self.finish(channel, Some(syndrome::BAD_RESPONSE), &[], shared);
        }
        let (is_last, position) = (*answered == operation.len, control.position);
        if operation.len <= self.spec.reply_scatter && control.flags & flag::SIGNALLED != 0 {
            return self.finish(channel, None, data, shared);
        }
        if fetches {
            let (domain, rights) = (self.spec.domain, IBV_ACCESS_LOCAL_WRITE);
            match shared
                .keys
                .resolve_list(domain, &operation.buffers, (offset, len), rights)
            {
                // Only a 64-bit atomic's reply, and only in memory, is in the host's byte order.
                Ok(parts) => match data
                    .try_into()
                    .ok()
                    .filter(|_| opcode::is_atomic(control.opcode))
                {
                    Some(word) => scatter(&parts, &u64::from_be_bytes(word).to_ne_bytes()),
                    None => scatter(&parts, data),
                },
                Err(violation) => {
                    self.report_request(position, violation, shared);
                    return self.finish(channel, Some(syndrome::LOCAL_PROTECTION), &[], shared);
                }
            }
        }
        if is_last {
            self.finish(channel, None, &[], shared);
        }
    }

    /// Finishes the channel's oldest request. A failure stops the channel.
    fn finish(&mut self, channel: usize, fault: Option<u8>, scattered: &[u8], shared: &mut Shared) {
        if fault.is_some() {
            self.restart(channel, shared);
            self.requesters[channel].timer = RetryTimer::default();
            self.requesters[channel].is_errored = true;
        }
        let state = &mut self.requesters[channel];
        let Some(work) = state.works.pop_front() else {
            return;
        };
        state.issued = state.issued.saturating_sub(1);
        state.rnr_retries = 0;
        self.finished.add(Finished {
            control: work.control,
            len: work.operation.len,
            fault,
            scattered: scattered.to_vec(),
        });
        self.retire_finished(shared);
    }

    /// Writes the completions that are next in the queue's order. The queue pair fails with the
    /// last errored channel that it tolerates, and whatever lies behind that counts as flushed.
    fn retire_finished(&mut self, shared: &mut Shared) {
        while let Some(done) = self.finished.take(self.send.oldest()) {
            if self.is_failed() {
                self.retire(&done.control, 0, Some(syndrome::FLUSHED), &[], shared);
                continue;
            }
            if done.fault.is_some_and(|it| it != syndrome::FLUSHED) {
                let channel = self.channel_of(done.control.stream);
                self.errored_channels.insert(channel);
                if self.errored_channels.len() >= self.spec.streams.map_or(1, |it| it.errored) {
                    self.enter_error(shared);
                }
            }
            self.retire(&done.control, done.len, done.fault, &done.scattered, shared);
        }
    }

    fn flush_channel(&mut self, channel: usize, shared: &mut Shared) {
        for work in self.requesters[channel].works.drain(..) {
            self.finished.add(Finished {
                control: work.control,
                len: 0,
                fault: Some(syndrome::FLUSHED),
                scattered: Vec::new(),
            });
        }
        self.retire_finished(shared);
    }

    /// Lets an errored channel work again.
    pub(super) fn reset_stream(&mut self, stream: u16) -> Result<(), Violation> {
        let channel = self.channel_of(stream);
        let state = &mut self.requesters[channel];
        ensure!(
            !state.is_errored || (state.works.is_empty() && self.errored_channels.remove(&channel)),
            "stream_id",
            "{stream} is reset before its requests are flushed"
        );
        state.is_errored = false;
        Ok(())
    }

    fn retire(
        &mut self,
        control: &Control,
        len: u32,
        fault: Option<u8>,
        scattered: &[u8],
        shared: &mut Shared,
    ) {
        self.send.retire(control);
        if fault.is_some() || control.flags & flag::SIGNALLED != 0 {
            let completion = Completion {
                kind: if fault.is_some() {
                    kind::SEND_FAILED
                } else {
                    kind::SENT
                },
                queue_pair: self.spec.name.1,
                counter: control.position,
                send_opcode: control.opcode,
                syndrome: fault.unwrap_or(0),
                // Hardware counts bytes only where it fetched them.
                len: if opcode::fetches(control.opcode) {
                    len
                } else {
                    0
                },
                scattered,
                ..Completion::default()
            };
            shared.complete(self.spec.send_cq, self.spec.name, &completion);
        }
    }

    pub(super) fn flush_sends(&mut self, shared: &mut Shared) {
        (0..self.requesters.len()).for_each(|channel| self.flush_channel(channel, shared));
        let mut room = [0; MAX_WQE];
        while let Some((control, _)) = self.send.fetch(&mut room) {
            self.retire(&control, 0, Some(syndrome::FLUSHED), &[], shared);
        }
    }

    /// Forgets everything under way, so that each channel's oldest unfinished request is next.
    pub(super) fn restart_all(&mut self, shared: &mut Shared) {
        (0..self.requesters.len()).for_each(|channel| self.restart(channel, shared));
    }

    fn restart(&mut self, channel: usize, shared: &mut Shared) {
        let state = &self.requesters[channel];
        let is_half_sent = (state.works.get(state.issued)).is_some_and(|work| work.sent > 0);
        if is_half_sent || state.works.front().is_some_and(|work| work.answered > 0) {
            self.transmit(
                channel,
                Body::Abandon {
                    target: state.target.number,
                },
                Vec::new(),
                shared,
            );
        }
        let state = &mut self.requesters[channel];
        for work in &mut state.works {
            (work.sent, work.answered) = (0, 0);
        }
        (state.issued, state.unanswered, state.unanswered_fetches) = (0, 0, 0);
        state.epoch = shared.next_epoch();
    }

    pub(super) fn lose_responder(&mut self, node_id: NodeId, shared: &mut Shared) {
        for channel in 0..self.requesters.len() {
            let state = &self.requesters[channel];
            if state.unanswered > 0 && state.target.path.node_id == node_id {
                self.lose_target(channel, shared);
            }
        }
    }
}
