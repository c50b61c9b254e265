//! The hardware: a state machine fed with doorbells, packets and time.
//!
//! It reads and writes descriptors by byte offset, and uses none of the structures or encoders
//! that a driver does, so that one mistake cannot hide in both.

pub(crate) mod completion;
pub(crate) mod keys;
mod late_writes;
pub(crate) mod packet;
mod posted_writes;
pub(crate) mod queue_pair;
pub(crate) mod receive_queue;
mod reorder;
pub(crate) mod requester;
mod responder;
mod retry;
pub(crate) mod send_queue;
mod transitions;
pub(crate) mod wqe;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ucrux_rdma_core_sys::{IBV_EVENT_PORT_ACTIVE, IBV_EVENT_PORT_ERR, IBV_QPS_RTS, ibv_qp_attr};

use self::completion::{Completion, CompletionQueue};
use self::keys::Keys;
use self::late_writes::LateWrites;
use self::packet::{Body, Packet, Reply};
use self::posted_writes::PostedWrites;
use self::queue_pair::QueuePair;
use self::receive_queue::ReceiveQueue;
pub(crate) use self::responder::Injected;
use self::wqe::opcode;
use crate::address::{NodeId, Port};
use crate::events::Notifier;
use crate::locked::LockedMemory;
use crate::memory::QueueMemory;
use crate::os::{EINVAL, EOPNOTSUPP, Errno};
use crate::pinned::PinTable;
use crate::random::Random;
use crate::report::{self, Name, Report, Violation};

pub(crate) const MAX_MESSAGE: u32 = 1 << 30;
pub(crate) const MAX_READS: u8 = 16;
/// A doorbell register has two halves of this size, which a driver uses in turn.
pub(crate) const REGISTER_HALF: usize = 256;

/// Identifies the context that made an object.
pub(crate) type Owner = u32;

/// What a program has asked of a card that would be slow on a real one.
#[derive(Clone, Copy, Debug, Default)]
#[cfg_attr(not(feature = "testing"), allow(unreachable_pub))]
#[non_exhaustive]
pub struct Usage {
    /// Calls of `ibv_modify_qp`, each a command to the firmware.
    pub state_changes: u64,
    /// Calls of `ibv_create_ah`, each of which may wait a second for a RoCE neighbour.
    pub resolutions: u64,
}

/// What every queue pair works with.
#[derive(Debug)]
pub(crate) struct Shared {
    pub(crate) port: Port,
    pub(crate) is_port_down: bool,
    /// Whether a dead target is retried for the whole retry time, however long that is.
    pub(crate) full_retries: bool,
    pub(crate) now: Duration,
    /// The most payload in one packet.
    pub(crate) segment: u32,
    pub(crate) trace: bool,
    pub(crate) locked: Arc<Mutex<LockedMemory>>,
    /// Made for the first region that is pinned.
    pins: Option<Arc<Mutex<PinTable>>>,
    pub(crate) usage: Usage,
    pub(crate) report: Arc<Report>,
    pub(crate) random: Random,
    pub(crate) keys: Keys,
    pub(crate) completion_queues: BTreeMap<u32, CompletionQueue>,
    pub(crate) shared_queues: BTreeMap<u32, ReceiveQueue>,
    /// Packets for the runner to carry, in order.
    pub(crate) outbox: Vec<Packet>,
    /// Counts completions and accepted packets, so that a runner can tell work from waiting.
    pub(crate) progress_count: u64,
    late_writes: LateWrites,
    posted_writes: PostedWrites,
    last_epoch: u64,
}

impl Shared {
    fn place_writes(&mut self) {
        self.late_writes.place(&mut self.outbox);
        self.posted_writes.place_if_due(self.now);
    }

    fn place_all_writes(&mut self) {
        self.place_writes();
        self.posted_writes.place();
    }

    pub(crate) fn pin_table(&mut self) -> Result<Arc<Mutex<PinTable>>, Errno> {
        let table = self.pins.take().map_or_else(PinTable::new, Ok)?;
        Ok(self.pins.insert(table).clone())
    }

    /// Once this returns, the card no longer touches the key's memory.
    pub(crate) fn remove_key(&mut self, key: u32) {
        self.place_all_writes();
        self.keys.remove(key);
    }

    fn trace(&self, line: fmt::Arguments<'_>) {
        if self.trace {
            report::print(line);
        }
    }

    fn complete(&mut self, queue: u32, source: Name, completion: &Completion<'_>) {
        self.progress_count += 1;
        self.trace(format_args!("{source} cqe {completion}"));
        if let Some(Err(violation)) = self
            .completion_queues
            .get_mut(&queue)
            .map(|q| q.push(completion))
        {
            self.report.violation(Name("cq", queue), violation);
        }
    }

    fn next_epoch(&mut self) -> u64 {
        self.last_epoch += 1;
        self.last_epoch
    }
}

/// A doorbell register and the send queues that ring it.
#[derive(Debug)]
struct Register {
    memory: Arc<QueueMemory>,
    queues: BTreeSet<u32>,
}

#[derive(Debug)]
pub(crate) struct Card {
    pub(crate) shared: Shared,
    queue_pairs: BTreeMap<u32, QueuePair>,
    registers: Vec<Register>,
    /// The queue pairs that have something to do or to wait for.
    active: BTreeSet<u32>,
    /// For each requester whose last packet was refused, that packet's epoch. Later packets of the
    /// same epoch are dropped.
    refused: BTreeMap<responder::Source, u64>,
    /// Each open context, which hears of the port's changes.
    contexts: BTreeMap<Owner, Notifier>,
    /// Replies that found the port down. A responder would repeat them once it is back.
    missed_replies: Vec<Packet>,
    last_number: u32,
}

impl Card {
    pub(crate) fn new(port: Port, segment: u32, mut random: Random, report: Arc<Report>) -> Self {
        Self {
            // Numbering starts anywhere, so that an earlier process's numbers name nothing here.
            last_number: random.next() as u32,
            shared: Shared {
                port,
                is_port_down: false,
                full_retries: true,
                now: Duration::ZERO,
                segment,
                trace: false,
                locked: Arc::default(),
                pins: None,
                usage: Usage::default(),
                report,
                last_epoch: random.next() >> 1,
                random,
                keys: Keys::default(),
                completion_queues: BTreeMap::new(),
                shared_queues: BTreeMap::new(),
                outbox: Vec::new(),
                progress_count: 0,
                late_writes: LateWrites::default(),
                posted_writes: PostedWrites::default(),
            },
            queue_pairs: BTreeMap::new(),
            registers: Vec::new(),
            active: BTreeSet::new(),
            refused: BTreeMap::new(),
            contexts: BTreeMap::new(),
            missed_replies: Vec::new(),
        }
    }

    /// A 24-bit number that no queue has, and that is reused as late as possible.
    pub(crate) fn next_number(&mut self) -> u32 {
        loop {
            self.last_number = self.last_number.wrapping_add(1) & 0xff_ffff;
            let number = self.last_number;
            if (2..0xff_ffff).contains(&number)
                && !self.queue_pairs.contains_key(&number)
                && !self.shared.completion_queues.contains_key(&number)
                && !self.shared.shared_queues.contains_key(&number)
            {
                return number;
            }
        }
    }

    pub(crate) fn add_queue_pair(&mut self, qp: QueuePair, register: &Arc<QueueMemory>) {
        let number = qp.spec.name.1;
        self.queue_pairs.insert(number, qp);
        match self
            .registers
            .iter_mut()
            .find(|known| Arc::ptr_eq(&known.memory, register))
        {
            Some(known) => _ = known.queues.insert(number),
            None => self.registers.push(Register {
                memory: register.clone(),
                queues: [number].into(),
            }),
        }
    }

    pub(crate) fn attributes(&self, number: u32) -> Result<ibv_qp_attr, Errno> {
        self.queue_pairs
            .get(&number)
            .map(|qp| qp.attr)
            .ok_or(EINVAL)
    }

    pub(crate) fn modify(
        &mut self,
        number: u32,
        attr: &ibv_qp_attr,
        mask: u32,
    ) -> Result<(), Errno> {
        self.shared.usage.state_changes += 1;
        // A doorbell rung before the change must not be taken for one rung after it.
        self.read_send_doorbells();
        let qp = self.queue_pairs.get_mut(&number).ok_or(EINVAL)?;
        self.active.insert(number);
        qp.modify(attr, mask, &mut self.shared)
    }

    pub(crate) fn reset_stream(&mut self, number: u32, stream: u16) -> Result<(), Errno> {
        self.shared.usage.state_changes += 1;
        let qp = self.queue_pairs.get_mut(&number).ok_or(EINVAL)?;
        if !self.shared.port.model.has_streams || qp.attr.qp_state != IBV_QPS_RTS {
            return Err(EOPNOTSUPP);
        }
        qp.spec.streams.ok_or(EINVAL)?;
        qp.reset_stream(stream).map_err(|violation| {
            self.shared.report.violation(qp.spec.name, violation);
            EINVAL
        })
    }

    pub(crate) fn remove_queue_pair(&mut self, number: u32) {
        self.read_send_doorbells();
        if let Some(mut qp) = self.queue_pairs.remove(&number) {
            qp.stop(&mut self.shared);
        }
        self.registers.retain_mut(|register| {
            register.queues.remove(&number);
            !register.queues.is_empty()
        });
    }

    pub(crate) fn add_owner(&mut self, owner: Owner, port_events: Notifier) {
        self.contexts.insert(owner, port_events);
    }

    /// Takes the port down or brings it back. Queue pairs keep their state, as on a card.
    pub(crate) fn set_port_down(&mut self, is_down: bool) {
        if std::mem::replace(&mut self.shared.is_port_down, is_down) == is_down {
            return;
        }
        let event = if is_down {
            IBV_EVENT_PORT_ERR
        } else {
            IBV_EVENT_PORT_ACTIVE
        };
        self.contexts.values().for_each(|it| it.raise(event));
        for reply in std::mem::take(&mut self.missed_replies) {
            self.receive(reply, Injected::Nothing);
        }
    }

    /// Destroys what a closing context left behind, as the kernel does.
    pub(crate) fn remove_owner(&mut self, owner: Owner) {
        let owned = self
            .queue_pairs
            .iter()
            .filter(|(_, qp)| qp.spec.owner == owner);
        for number in owned.map(|(&number, _)| number).collect::<Vec<_>>() {
            self.remove_queue_pair(number);
        }
        self.shared
            .completion_queues
            .retain(|_, queue| queue.owner != owner);
        self.shared
            .shared_queues
            .retain(|_, queue| queue.owner != owner);
        self.shared.place_all_writes();
        self.shared.keys.remove_owner(owner);
        self.contexts.remove(&owner);
    }

    /// Puts a queue pair or DCT in error as a hardware fault would. False if there is none such.
    #[cfg(feature = "testing")]
    pub(crate) fn break_queue_pair(&mut self, number: u32) -> bool {
        let Some(qp) = self.queue_pairs.get_mut(&number) else {
            return false;
        };
        qp.enter_error(&mut self.shared);
        self.active.insert(number);
        true
    }

    /// A register holds only its last write, so any write makes the card read the doorbell record
    /// of every queue that shares it.
    fn read_send_doorbells(&mut self) {
        for register in &self.registers {
            let rings = [0, REGISTER_HALF].map(|half| register.memory.take_ring(half));
            if rings == [None, None] {
                continue;
            }
            for number in &register.queues {
                if self
                    .queue_pairs
                    .get_mut(number)
                    .is_some_and(|qp| qp.read_record(&self.shared))
                {
                    self.active.insert(*number);
                }
            }
            for ring in rings.into_iter().flatten() {
                let number = ring as u32 >> 8;
                let qp = self
                    .queue_pairs
                    .get(&number)
                    .filter(|_| register.queues.contains(&number));
                let unknown = || {
                    Err(Violation::new(
                        "doorbell",
                        "rung on another queue's register",
                    ))
                };
                if let Err(violation) = qp.map_or_else(unknown, |qp| qp.send.check_doorbell(ring)) {
                    let name = qp.map_or(Name("qp", number), |qp| qp.spec.name);
                    self.shared.report.violation(name, violation);
                }
            }
        }
    }

    /// Reads doorbells, and lets each active queue pair work unless `hold_back` says to wait.
    pub(crate) fn advance(&mut self, mut hold_back: impl FnMut() -> bool) {
        self.shared.place_writes();
        self.read_send_doorbells();
        for (&number, queue) in &mut self.shared.completion_queues {
            if let Err(violation) = queue.read_doorbell() {
                self.shared.report.violation(Name("cq", number), violation);
            }
        }
        self.active.retain(|number| {
            self.queue_pairs.get_mut(number).is_some_and(|qp| {
                if !qp.is_busy() || !hold_back() {
                    qp.advance(&mut self.shared);
                }
                qp.needs_watching()
            })
        });
    }

    /// Whether any work request whose doorbell was rung is unfinished, and has a target that answers.
    pub(crate) fn has_work(&mut self) -> bool {
        self.read_send_doorbells();
        let mut active = self.active.iter().flat_map(|it| self.queue_pairs.get(it));
        active.any(QueuePair::has_work)
    }

    /// When the first queue pair that is waiting to retry may do so.
    pub(crate) fn next_timer(&self) -> Option<Duration> {
        let active = self
            .active
            .iter()
            .filter_map(|number| self.queue_pairs.get(number));
        active.filter_map(QueuePair::next_timer).min()
    }

    pub(crate) fn receive(&mut self, packet: Packet, injected: Injected) {
        let source = (packet.from, packet.requester, packet.channel);
        let request = match &packet.body {
            Body::Request(request) => request,
            Body::Reply(_) if self.shared.is_port_down => return self.missed_replies.push(packet),
            &Body::Reply(reply) => {
                if let Some(qp) = self.queue_pairs.get_mut(&packet.requester) {
                    qp.take_reply(reply, &packet, &mut self.shared);
                }
                return;
            }
            Body::Abandon { target } => {
                if let Some(qp) = self.queue_pairs.get_mut(target) {
                    qp.abandon_messages(|from| from == source, &mut self.shared);
                }
                return;
            }
        };
        if self.refused.get(&source) == Some(&packet.epoch) {
            return;
        }
        if request.opcode != opcode::WRITE {
            self.shared.posted_writes.place();
        }
        // A message's completion still follows the writes before it.
        if request.opcode != opcode::WRITE && !opcode::fetches(request.opcode) {
            self.shared.place_writes();
        }
        let addressed = self.shared.port.accepts(&request.path);
        let result = match self
            .queue_pairs
            .get_mut(&request.target)
            .filter(|_| addressed)
        {
            _ if self.shared.is_port_down => Err(Reply::PortDown),
            Some(qp) => {
                let result =
                    qp.respond(source, request, &packet.payload, injected, &mut self.shared);
                if qp.needs_watching() {
                    self.active.insert(request.target);
                }
                result
            }
            None => Err(Reply::Unreachable),
        };
        if request.is_datagram() {
            return;
        }
        let (reply, payload) = match result {
            Ok(payload) => {
                self.refused.remove(&source);
                self.shared.progress_count += 1;
                (Reply::Done, payload)
            }
            Err(reply) => {
                self.refused.insert(source, packet.epoch);
                (reply, Vec::new())
            }
        };
        let (from, to) = (packet.to, packet.from);
        let reply = Packet {
            from,
            to,
            body: Body::Reply(reply),
            payload,
            ..packet
        };
        (self.shared.late_writes).reply(reply, &mut self.shared.outbox);
    }

    /// No reply will come from `node_id`: the requests that wait for one will fail.
    pub(crate) fn lose_responder(&mut self, node_id: NodeId) {
        for number in &self.active {
            if let Some(qp) = self.queue_pairs.get_mut(number) {
                qp.lose_responder(node_id, &mut self.shared);
            }
        }
    }

    /// No request will come from `node_id`: gives up its half-received messages.
    pub(crate) fn lose_requester(&mut self, node_id: NodeId) {
        self.refused.retain(|source, _| source.0 != node_id);
        for qp in self.queue_pairs.values_mut() {
            qp.abandon_messages(|source| source.0 == node_id, &mut self.shared);
        }
    }
}
