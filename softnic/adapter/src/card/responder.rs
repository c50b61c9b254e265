//! The receiving half of a queue pair: checks each request, and carries it out.

use ucrux_rdma_core_sys::*;

use super::Shared;
use super::completion::{Completion, INDEX_MASK, kind, syndrome};
use super::keys::{Buffer, scatter};
use super::packet::{Reply, Request};
use super::queue_pair::{QueuePair, Receives, Transport};
use super::receive_queue::Entry;
use super::wqe::{Credential, opcode};
use crate::address::NodeId;
use crate::memory::Dma;
use crate::report::{Name, Violation};

/// The card, queue pair and stream channel that a request came from.
pub(super) type Source = (NodeId, u32, u8);

/// A fault that the runner attaches to a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "testing"), allow(dead_code))]
pub(crate) enum Injected {
    Nothing,
    /// Act as if no receive were posted.
    NoReceive,
    /// Acknowledge it, and do nothing.
    Loss,
}

/// A message that is arriving.
#[derive(Debug)]
pub(super) struct Incoming {
    entry: Entry,
    received: u32,
}

/// The room before a datagram in its buffer. It is left empty, even if the route was global.
const ROUTE_HEADER: usize = 40;

const INVALID: Reply = Reply::Failed(syndrome::INVALID_REQUEST);
const FORBIDDEN: Reply = Reply::Failed(syndrome::REMOTE_ACCESS);

impl QueuePair {
    /// Returns the data fetched, or the refusal.
    pub(super) fn respond(
        &mut self,
        source: Source,
        request: &Request,
        payload: &[u8],
        injected: Injected,
        shared: &mut Shared,
    ) -> Result<Vec<u8>, Reply> {
        self.admit(source, request, shared)?;
        let result = match request.opcode {
            _ if injected == Injected::Loss => Ok(Vec::new()),
            _ if request.is_datagram() => {
                let payload = [&[0; ROUTE_HEADER], payload].concat();
                let len = payload.len() as u32;
                let request = Request {
                    offset: 0,
                    len,
                    total: len,
                    ..*request
                };
                self.receive_message(source, &request, &payload, injected, shared)
                    .map(|()| Vec::new())
            }
            opcode::SEND | opcode::SEND_IMM => self
                .receive_message(source, request, payload, injected, shared)
                .map(|()| Vec::new()),
            opcode::WRITE | opcode::WRITE_IMM => self
                .write(source, request, payload, injected, shared)
                .map(|()| Vec::new()),
            opcode::READ => self
                .remote_memory(request, IBV_ACCESS_REMOTE_READ, shared)
                .map(|part| {
                    let mut data = Vec::new();
                    part.inspect(|part| part.append_to(&mut data));
                    data
                }),
            atomic if opcode::is_atomic(atomic) => self.apply_atomic(request, shared),
            _ => Err(INVALID),
        };
        match result {
            Ok(_) => self.attr.rq_psn = self.attr.rq_psn.wrapping_add(request.is_last().into()),
            // A bad request ends a connection, but a DCT goes on serving others.
            Err(reply @ Reply::Failed(_)) if self.spec.transport == Transport::Rc => {
                self.spec.events.raise(match reply {
                    FORBIDDEN => IBV_EVENT_QP_ACCESS_ERR,
                    INVALID => IBV_EVENT_QP_REQ_ERR,
                    _ => IBV_EVENT_QP_FATAL,
                });
                self.enter_error(shared);
            }
            Err(_) => {}
        }
        result
    }

    fn admit(&self, source: Source, request: &Request, shared: &Shared) -> Result<(), Reply> {
        let own = shared.port.origin(self.attr.pkey_index);
        let is_dc = matches!(request.credential, Credential::DcKey(_));
        // A queue pair has no partition before INIT.
        if self.attr.qp_state != IBV_QPS_RESET && !request.origin.reaches(&own, is_dc) {
            return Err(Reply::Unreachable);
        }
        match (self.spec.transport, request.credential, self.attr.qp_state) {
            (Transport::Dct { key }, Credential::DcKey(shown), IBV_QPS_RTR) if key == shown => {
                Ok(())
            }
            (Transport::Ud, Credential::QueueKey(shown), IBV_QPS_RTR | IBV_QPS_RTS)
                if shown == self.attr.qkey =>
            {
                Ok(())
            }
            (Transport::Rc, Credential::Connection, IBV_QPS_RESET | IBV_QPS_INIT) => {
                Err(Reply::NotConnected)
            }
            (Transport::Rc, Credential::Connection, IBV_QPS_RTR | IBV_QPS_RTS)
                if source == (self.peer.path.node_id, self.peer.number, 0) =>
            {
                let (ours, theirs) = (self.attr.rq_psn & INDEX_MASK, request.sequence & INDEX_MASK);
                if ours == theirs {
                    return Ok(());
                }
                let rule = format!("is {ours:#x}, but the peer's sq_psn is {theirs:#x}");
                shared
                    .report
                    .violation(self.spec.name, Violation::new("rq_psn", rule));
                Err(Reply::Unreachable)
            }
            _ => Err(Reply::Unreachable),
        }
    }

    /// This packet's part of the range. Each packet checks the whole range, so that a refused
    /// operation changes nothing; an empty range is not checked at all.
    fn remote_memory(
        &self,
        request: &Request,
        right: u32,
        shared: &Shared,
    ) -> Result<Option<Dma>, Reply> {
        let refuse = |violation: Violation| {
            shared.trace(format_args!(
                "{} refuses access: {violation}",
                self.spec.name
            ));
            FORBIDDEN
        };
        if self.attr.qp_access_flags & right == 0 {
            return Err(refuse(Violation::new(
                "qp_access_flags",
                format!("lacks {right:#x}"),
            )));
        }
        if request.total == 0 {
            return Ok(None);
        }
        let (key, address) = (request.remote_key, request.remote_address);
        let whole = Buffer {
            len: request.total,
            key,
            address,
        };
        let whole = shared
            .keys
            .resolve(self.spec.domain, whole, right)
            .map_err(refuse)?;
        Ok(whole.part(request.offset.into(), request.len as usize))
    }

    fn write(
        &mut self,
        source: Source,
        request: &Request,
        payload: &[u8],
        injected: Injected,
        shared: &mut Shared,
    ) -> Result<(), Reply> {
        let part = self.remote_memory(request, IBV_ACCESS_REMOTE_WRITE, shared)?;
        let notifies = request.opcode == opcode::WRITE_IMM && request.is_last();
        let entry = notifies
            .then(|| self.take_entry(injected, shared))
            .transpose()?;
        match part {
            Some(part) if shared.port.model.reorders && request.opcode == opcode::WRITE => {
                shared.late_writes.add(part, payload);
            }
            Some(part) if shared.port.model.posts_writes && request.opcode == opcode::WRITE => {
                shared.posted_writes.add(part, payload, shared.now);
            }
            Some(part) => part.write(payload),
            None => {}
        }
        if let Some(entry) = entry {
            self.complete_receive(&entry, source, request, &[], shared);
        }
        Ok(())
    }

    /// Returns the old value, big-endian.
    fn apply_atomic(&self, request: &Request, shared: &Shared) -> Result<Vec<u8>, Reply> {
        if opcode::is_masked(request.opcode) && !shared.port.model.has_masked_atomics {
            return Err(INVALID);
        }
        let word = self
            .remote_memory(request, IBV_ACCESS_REMOTE_ATOMIC, shared)?
            .ok_or(INVALID)?;
        let old = match request.opcode {
            opcode::COMPARE_SWAP | opcode::MASKED_COMPARE_SWAP => {
                let [swap, compare, swap_mask, compare_mask] = request.operands;
                word.update(|old| match (old ^ compare) & compare_mask {
                    0 => old & !swap_mask | swap & swap_mask,
                    _ => old,
                })
            }
            _ => {
                // No carry leaves a bit that is set in `ends`.
                let [addend, ends, ..] = request.operands;
                word.update(|old| {
                    (old & !ends).wrapping_add(addend & !ends) ^ (old ^ addend) & ends
                })
            }
        };
        Ok(old.ok_or(INVALID)?.to_be_bytes()[8 - word.len()..].to_vec())
    }

    fn receive_message(
        &mut self,
        source: Source,
        request: &Request,
        payload: &[u8],
        injected: Injected,
        shared: &mut Shared,
    ) -> Result<(), Reply> {
        let entry = match self.incoming.remove(&source) {
            None if request.offset == 0 => self.take_entry(injected, shared)?,
            None => return Err(INVALID),
            // After an outage the requester starts the message again.
            Some(Incoming { entry, received }) if [0, received].contains(&request.offset) => entry,
            Some(Incoming { entry, .. }) => {
                self.fail_receive(&entry, syndrome::ABORTED, shared);
                return Err(INVALID);
            }
        };
        if u64::from(request.total) > Buffer::total_len(&entry.buffers) {
            self.fail_receive(&entry, syndrome::LOCAL_LENGTH, shared);
            return Err(INVALID);
        }
        let (range, right) = ((request.offset, request.len), IBV_ACCESS_LOCAL_WRITE);
        let parts = match shared
            .keys
            .resolve_list(entry.domain, &entry.buffers, range, right)
        {
            Ok(parts) => parts,
            Err(violation) => {
                let subject = format_args!("{} entry {}", self.receive_queue_name(), entry.counter);
                shared.report.violation(subject, violation);
                self.fail_receive(&entry, syndrome::LOCAL_PROTECTION, shared);
                return Err(Reply::Failed(syndrome::REMOTE_OPERATION));
            }
        };
        let fits_in_completion = request.total <= self.spec.receive_scatter;
        if !fits_in_completion {
            scatter(&parts, payload);
        }
        if request.is_last() {
            let scattered = if fits_in_completion { payload } else { &[] };
            self.complete_receive(&entry, source, request, scattered, shared);
        } else {
            self.incoming.insert(
                source,
                Incoming {
                    entry,
                    received: request.offset + request.len,
                },
            );
        }
        Ok(())
    }

    fn receive_queue_name(&self) -> Name {
        match self.receives {
            Receives::Shared(number) => Name("srq", number),
            _ => self.spec.name,
        }
    }

    fn take_entry(&mut self, injected: Injected, shared: &mut Shared) -> Result<Entry, Reply> {
        let queue = match &mut self.receives {
            _ if injected == Injected::NoReceive => None,
            Receives::Nowhere => None,
            Receives::Own(queue) => Some(queue),
            Receives::Shared(number) => shared.shared_queues.get_mut(number),
        };
        match queue.map_or(Ok(None), |queue| queue.take()) {
            Ok(entry) => entry.ok_or(Reply::ReceiverNotReady(self.attr.min_rnr_timer)),
            Err(violation) => {
                shared
                    .report
                    .violation(self.receive_queue_name(), violation);
                Err(Reply::Failed(syndrome::REMOTE_OPERATION))
            }
        }
    }

    fn receive_completion(&self, entry: &Entry, kind: u8) -> Completion<'static> {
        let shared_queue = if let Receives::Shared(number) = self.receives {
            number
        } else {
            0
        };
        let (queue_pair, counter) = (self.spec.name.1, entry.counter);
        Completion {
            kind,
            queue_pair,
            counter,
            shared_queue,
            ..Completion::default()
        }
    }

    fn complete_receive(
        &self,
        entry: &Entry,
        (node_id, requester, _): Source,
        request: &Request,
        scattered: &[u8],
        shared: &mut Shared,
    ) {
        let (kind, immediate) = match request.opcode {
            opcode::SEND => (kind::RECEIVED, 0),
            opcode::SEND_IMM => (kind::RECEIVED_WITH_IMMEDIATE, request.immediate),
            _ => (kind::WRITTEN_WITH_IMMEDIATE, request.immediate),
        };
        let route =
            u32::from(request.path.gid != 0) << 4 | u32::from(request.path.service_level & 15);
        let completion = Completion {
            len: request.total,
            immediate,
            solicited: request.solicited,
            source_lid: if shared.port.is_ethernet() {
                0
            } else {
                node_id
            },
            source_word: route << 24 | requester & INDEX_MASK,
            scattered,
            ..self.receive_completion(entry, kind)
        };
        shared.complete(self.spec.receive_cq, self.spec.name, &completion);
    }

    fn fail_receive(&self, entry: &Entry, syndrome: u8, shared: &mut Shared) {
        let completion = Completion {
            syndrome,
            ..self.receive_completion(entry, kind::RECEIVE_FAILED)
        };
        shared.complete(self.spec.receive_cq, self.spec.name, &completion);
    }

    /// A DCT returns the entries of messages that will never finish. A connection keeps its one
    /// until it fails.
    pub(super) fn abandon_messages(
        &mut self,
        is_gone: impl Fn(Source) -> bool,
        shared: &mut Shared,
    ) {
        if self.spec.transport != Transport::Rc {
            let gone: Vec<_> = self
                .incoming
                .extract_if(.., |&source, _| is_gone(source))
                .collect();
            for (_, incoming) in gone {
                self.fail_receive(&incoming.entry, syndrome::ABORTED, shared);
            }
        }
    }

    pub(super) fn flush_incoming(&mut self, shared: &mut Shared) {
        while let Some((_, incoming)) = self.incoming.pop_first() {
            self.fail_receive(&incoming.entry, syndrome::FLUSHED, shared);
        }
    }

    /// A shared queue's entries stay where they are, for its other users.
    pub(super) fn flush_receives(&mut self, shared: &mut Shared) {
        while let Receives::Own(queue) = &mut self.receives
            && let Ok(Some(entry)) = queue.take()
        {
            self.fail_receive(&entry, syndrome::FLUSHED, shared);
        }
    }
}
