//! One connection's operations that outlive their calls, and the queues in which they take turns.

use std::collections::{BTreeSet, VecDeque};

use slab::Slab;
use ucrux_uct::Result;

use super::Transfers;
use crate::{
    protocol::{Protocol, send::Send},
    request::{Request, Slot},
};

/// An operation's slot, under a serial number that exposes a stale id. It is never zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct OperationId(u64);

impl OperationId {
    pub(crate) fn from_bits(bits: u64) -> Self {
        Self(bits)
    }

    pub(crate) fn to_bits(self) -> u64 {
        self.0
    }

    fn slot(self) -> usize {
        self.0 as u32 as usize
    }

    fn of(number: u64, slot: usize) -> Self {
        Self(u64::from((number as u32).max(1)) << 32 | slot as u64)
    }
}

/// Marks the slot in the id of a [`Synchronous`] send. The table never has as many.
const SYNCHRONOUS: usize = 1 << 31;

/// A short send that has left, and waits to hear of its match. It takes no turns, so it is kept apart from
/// the far larger [`Operation`]s.
struct Synchronous {
    number: u64,
    request: Slot,
}

/// Who has started an operation.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// The user, who has a place in the send queue for it.
    User,
    /// This side, without such a place.
    Worker,
    Peer,
}

/// The queues take turns, so none can hold up another.
#[derive(Clone, Copy)]
pub(super) enum Queue {
    /// What the peer has asked for, and operations that go on after its answer.
    Replies,
    /// Puts and gets that go on after a wait, and the notices of those that are over. A fence in `Ordered`
    /// waits for them.
    Notices,
    /// This side's operations, which start in the order of their calls.
    Ordered,
    /// Flushes that wait for earlier messages.
    Flushes,
}

impl Queue {
    pub(super) const ALL: [Self; 4] = [Self::Replies, Self::Notices, Self::Ordered, Self::Flushes];
}

pub(super) struct Operation {
    id: OperationId,
    /// Rises in the order of starting.
    number: u64,
    pub(super) origin: Origin,
    /// Whether it is in a queue or among the watchers, and so gets turns by itself.
    pub(super) gets_turns: bool,
    /// `Some` once it takes no more turns or packets.
    pub(super) result: Option<Result<()>>,
    /// For a close, how many operations of this side that started before it are unfinished.
    earlier: usize,
    pub(super) request: Slot,
    pub(super) protocol: Protocol,
    pub(super) transfers: Transfers,
}

/// What a report tells of an operation.
#[derive(Clone, Copy)]
pub(crate) struct Unfinished<'a> {
    pub(crate) request: &'a Request,
    /// `None` for a short synchronous send.
    pub(crate) protocol: Option<&'a Protocol>,
    pub(crate) gets_turns: bool,
    pub(crate) is_in_transport: bool,
}

#[derive(Default)]
pub(crate) struct Operations {
    /// They may hold ids of operations that have failed.
    queues: [VecDeque<OperationId>; Queue::ALL.len()],
    table: Slab<Operation>,
    synchronous: Slab<Synchronous>,
    started: u64,
    /// How many were started by this side, and how many of those are closes.
    own: usize,
    closes: usize,
    /// The numbers of those that have left `Ordered` with [more to send](Protocol::has_more_to_send).
    unsent: BTreeSet<u64>,
    /// Every close, and whatever else asked to [watch](crate::protocol::Step::Watch).
    pub(super) watchers: Vec<OperationId>,
}

impl Operations {
    pub(crate) fn len(&self) -> usize {
        self.table.len() + self.synchronous.len()
    }

    /// Each operation, with a number that rises in the order of starting.
    pub(crate) fn unfinished(&self) -> impl Iterator<Item = (u64, Unfinished<'_>)> + Clone {
        let operations = self.table.iter().map(|(_, it)| {
            let (request, protocol) = (&**it.request, Some(&it.protocol));
            let (gets_turns, is_in_transport) = (it.gets_turns, it.transfers.are_running());
            (
                it.number,
                Unfinished {
                    request,
                    protocol,
                    gets_turns,
                    is_in_transport,
                },
            )
        });
        let synchronous = self.synchronous.iter().map(|(_, it)| {
            let request = &**it.request;
            (
                it.number,
                Unfinished {
                    request,
                    protocol: None,
                    gets_turns: false,
                    is_in_transport: false,
                },
            )
        });
        operations.chain(synchronous)
    }

    /// How many the peer has started.
    pub(super) fn of_peer(&self) -> usize {
        self.len() - self.own
    }

    /// Whether a new operation of this side would be first in line.
    #[inline(always)]
    pub(crate) fn none_waits(&self) -> bool {
        self.queues[Queue::Ordered as usize].is_empty()
    }

    /// Whether any would get a turn.
    #[inline]
    pub(super) fn want_turns(&self) -> bool {
        self.queues.iter().any(|queue| !queue.is_empty()) || !self.watchers.is_empty()
    }

    pub(super) fn has_any_but_closes(&self) -> bool {
        self.len() > self.closes
    }

    /// Whether any operation of this side has left the line, and is unfinished.
    fn has_any_under_way(&self) -> bool {
        self.own - self.closes > self.queues[Queue::Ordered as usize].len()
    }

    /// The id that [`add_synchronous`](Self::add_synchronous) will give its send.
    #[inline(always)]
    pub(super) fn next_synchronous(&self) -> OperationId {
        OperationId::of(
            self.started + 1,
            SYNCHRONOUS | self.synchronous.vacant_key(),
        )
    }

    #[inline(always)]
    pub(super) fn add_synchronous(&mut self, request: Slot) {
        (self.started, self.own) = (self.started + 1, self.own + 1);
        let number = self.started;
        self.synchronous.insert(Synchronous { number, request });
    }

    /// Whether `id` is that of a short synchronous send which still waits.
    #[inline(always)]
    pub(super) fn is_synchronous(&self, id: OperationId) -> bool {
        let send = self.synchronous.get(id.slot() ^ SYNCHRONOUS);
        send.is_some_and(|it| OperationId::of(it.number, id.slot()) == id)
    }

    #[inline(always)]
    pub(super) fn take_synchronous(&mut self, id: OperationId) -> Option<Slot> {
        self.is_synchronous(id).then(|| {
            let send = self.synchronous.remove(id.slot() ^ SYNCHRONOUS);
            self.count_own_end(send.number);
            send.request
        })
    }

    #[inline(always)]
    pub(super) fn has_any_but_synchronous(&self) -> bool {
        !self.table.is_empty()
    }

    pub(super) fn has_synchronous(&self) -> bool {
        !self.synchronous.is_empty()
    }

    /// Makes operations of the synchronous sends, so that they fail in order with the others. Their ids
    /// change, so the connection must have ended.
    pub(super) fn absorb_synchronous(&mut self) {
        for Synchronous { number, request } in self.synchronous.drain() {
            self.table.insert(Operation {
                id: OperationId::of(number, self.table.vacant_key()),
                number,
                origin: Origin::User,
                gets_turns: false,
                result: None,
                earlier: 0,
                request,
                protocol: Protocol::Synchronous,
                transfers: Transfers::default(),
            });
        }
    }

    #[inline(always)]
    pub(super) fn insert(
        &mut self,
        origin: Origin,
        request: Slot,
        protocol: Protocol,
    ) -> OperationId {
        self.started += 1;
        let id = OperationId::of(self.started, self.table.vacant_key());
        self.closes += usize::from(matches!(protocol, Protocol::Close(_)));
        self.table.insert(Operation {
            id,
            number: self.started,
            origin,
            gets_turns: false,
            result: None,
            earlier: self.own,
            request,
            protocol,
            transfers: Transfers::default(),
        });
        self.own += usize::from(origin != Origin::Peer);
        id
    }

    #[inline(always)]
    pub(super) fn remove(&mut self, id: OperationId) -> Operation {
        let removed = self.table.remove(id.slot());
        self.watchers.retain(|&watcher| watcher != id);
        self.closes -= usize::from(matches!(removed.protocol, Protocol::Close(_)));
        if removed.origin != Origin::Peer {
            if !self.unsent.is_empty() {
                self.unsent.remove(&removed.number);
            }
            self.count_own_end(removed.number);
        }
        removed
    }

    #[inline(always)]
    fn count_own_end(&mut self, number: u64) {
        self.own -= 1;
        for watcher in &self.watchers {
            let watcher = &mut self.table[watcher.slot()];
            if matches!(watcher.protocol, Protocol::Close(_)) && watcher.number > number {
                watcher.earlier -= 1;
            }
        }
    }

    #[inline(always)]
    pub(super) fn get_mut(&mut self, id: OperationId) -> Option<&mut Operation> {
        self.table.get_mut(id.slot()).filter(|it| it.id == id)
    }

    /// What [`Turn::has_earlier`](crate::protocol::Turn::has_earlier) is for an operation.
    pub(super) fn has_earlier(&self, id: OperationId) -> bool {
        (self.table.get(id.slot())).is_some_and(|it| match it.protocol {
            Protocol::Flush(_) => self.unsent.first().is_some_and(|&first| first < it.number),
            Protocol::Close(_) => it.earlier > 0,
            _ => self.has_any_under_way(),
        })
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Operation> {
        self.table.iter_mut().map(|(_, operation)| operation)
    }

    /// The ids of those that `wanted` takes, in the order of starting.
    pub(super) fn ids(&self, wanted: impl Fn(&Operation) -> bool) -> Vec<OperationId> {
        let mut found: Vec<_> = self.table.iter().filter(|(_, it)| wanted(it)).collect();
        found.sort_unstable_by_key(|(_, it)| it.number);
        found.into_iter().map(|(_, it)| it.id).collect()
    }

    pub(super) fn enqueue(&mut self, id: OperationId, queue: Queue) {
        self.table[id.slot()].gets_turns = true;
        self.queues[queue as usize].push_back(id);
    }

    pub(super) fn watch(&mut self, id: OperationId) {
        self.table[id.slot()].gets_turns = true;
        self.watchers.push(id);
    }

    /// The first operation in `queue` that has not failed.
    pub(super) fn front(&mut self, queue: Queue) -> Option<OperationId> {
        loop {
            let id = *self.queues[queue as usize].front()?;
            if self.get_mut(id).is_some_and(|it| it.result.is_none()) {
                return Some(id);
            }
            self.queues[queue as usize].pop_front();
        }
    }

    /// The second in line, if it is a message that [may pass](Send::may_pass) the first.
    pub(super) fn overtaker(&self) -> Option<OperationId> {
        let send_at = |place| -> Option<(OperationId, &Send)> {
            let id: OperationId = *self.queues[Queue::Ordered as usize].get(place)?;
            let operation = self.table.get(id.slot());
            match &operation
                .filter(|it| it.id == id && it.result.is_none())?
                .protocol
            {
                Protocol::Send(send) => Some((id, send)),
                _ => None,
            }
        };
        let ((_, first), (id, second)) = (send_at(0)?, send_at(1)?);
        second.may_pass(first).then_some(id)
    }

    /// Takes an operation that has had its turn out of its queue.
    pub(super) fn dequeue_at(&mut self, queue: Queue, place: usize) {
        if let Some(id) = self.queues[queue as usize].remove(place) {
            let operation = &mut self.table[id.slot()];
            operation.gets_turns = false;
            if operation.protocol.has_more_to_send() {
                self.unsent.insert(operation.number);
            }
        }
    }

    /// The protocol of this side's latest operation, if that is still in line.
    pub(super) fn last_in_line(&mut self) -> Option<&Protocol> {
        let id = *self.queues[Queue::Ordered as usize].back()?;
        self.get_mut(id).map(|operation| &operation.protocol)
    }

    pub(super) fn clear_queues(&mut self) {
        self.queues = Default::default();
    }
}
