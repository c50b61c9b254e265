//! The rings that an interface reads, and which of them it polls.
#![allow(unsafe_code)]

use std::{ptr, rc::Rc, sync::atomic::AtomicU64};

use ahash::AHashMap;
use ucrux_ucs::sys::Poller;
use ucrux_uct::{
    Counters,
    transport::{EndpointId, Inbox, Watched},
};

use super::ring::InboundRing;
use crate::{
    barrier::HeavyBarrier,
    bell::GROUPS,
    domain::Domain,
    fifo::Cells,
    handshake::Socket,
    memory::{RingMemory, Segment},
    pipe::Pipe,
    ring::Consumer,
};

/// Rings by key. The segment's come first, and then those that callers brought.
struct Table(Vec<Option<InboundRing>>);

impl Table {
    #[inline(always)]
    fn at(&mut self, key: usize) -> &mut InboundRing {
        self.0[key].as_mut().expect("it is open")
    }

    fn get(&self, key: usize) -> Option<&InboundRing> {
        self.0.get(key)?.as_ref()
    }

    fn iter(&self) -> impl Iterator<Item = &InboundRing> {
        self.0.iter().flatten()
    }
}

pub(crate) struct Rings {
    table: Table,
    /// Polled rings, and signalled ones until they are found empty. The first has the next turn.
    to_visit: Vec<usize>,
    max_poll: u16,
    credit_is_due: bool,
    pub(super) sleeps: u64,
    /// The newest endpoint to each peer, by the peer's name.
    ways_back: AHashMap<u64, EndpointId>,
    barrier: Option<HeavyBarrier>,
    segment: Segment,
    pipe: Rc<Pipe>,
    poller: Rc<Poller>,
    barriers_issued: u64,
    corrupt: u64,
}

impl Rings {
    pub(super) fn new(
        domain: &Domain,
        segment: Segment,
        pipe: Rc<Pipe>,
        poller: Rc<Poller>,
    ) -> Self {
        let count = segment.layout.rings;
        Self {
            table: Table((0..count).map(|_| None).collect()),
            to_visit: Vec::with_capacity(count),
            max_poll: domain.max_poll,
            credit_is_due: false,
            sleeps: 0,
            ways_back: AHashMap::new(),
            barrier: domain.barrier,
            segment,
            pipe,
            poller,
            barriers_issued: 0,
            corrupt: 0,
        }
    }

    /// The key for the next ring that a caller brings.
    pub(super) fn vacant_key(&self) -> usize {
        let is_vacant = |&key: &usize| !self.is_open(key);
        (self.segment.layout.rings..)
            .find(is_vacant)
            .expect("the table ends")
    }

    pub(super) fn is_open(&self, key: usize) -> bool {
        self.table.get(key).is_some()
    }

    /// `key` must not be open. The sender is the name of its interface, and whether it obeys barriers.
    pub(super) fn open(
        &mut self,
        key: usize,
        consumer: Consumer<RingMemory>,
        (sender, obeys_barrier): (u64, bool),
        socket: Option<Socket>,
    ) {
        let pollable = obeys_barrier && self.barrier.is_some();
        let mut ring = InboundRing::claim(consumer, sender, pollable, socket);
        ring.reply_to = self.ways_back.get(&sender).copied();
        if ring.consumer.producer_left() {
            ring.end();
        }
        if key == self.table.0.len() {
            self.table.0.push(None);
            self.to_visit.reserve(key + 1);
        }
        self.table.0[key] = Some(ring);
        self.enlist(key);
    }

    fn enlist(&mut self, key: usize) {
        if !std::mem::replace(&mut self.table.at(key).listed, true) {
            self.to_visit.push(key);
        }
    }

    fn listed(&self) -> impl Iterator<Item = &InboundRing> {
        self.to_visit.iter().filter_map(|&key| self.table.get(key))
    }

    /// Has an open ring dropped once its messages are delivered.
    pub(super) fn end(&mut self, key: usize) {
        self.table.at(key).end();
        self.enlist(key);
    }

    /// Whether a ring that its sender has left still holds messages. That sender's later ones, in the
    /// FIFO, must wait for them.
    #[inline]
    pub(super) fn are_behind(&self) -> bool {
        self.listed()
            .any(|ring| ring.ending && ring.consumer.has_record())
    }

    /// Looks at the rings of a group whose bit of the bell was set.
    pub(super) fn look_at(&mut self, group: usize) {
        for key in (group..self.table.0.len()).step_by(GROUPS) {
            match self.table.get(key).map(|ring| &ring.consumer) {
                Some(ring) if ring.producer_left() => self.end(key),
                Some(ring) if ring.has_record() => self.enlist(key),
                _ => {}
            }
        }
    }

    /// Handles a hang-up on the socket of a ring that a caller brought.
    pub(crate) fn socket_ready(&mut self, key: usize) {
        let socket = self.table.get(key).and_then(|ring| ring.socket.as_ref());
        if let Some(socket) = socket.filter(|socket| !socket.is_open()) {
            self.poller.remove(socket);
            self.end(key);
        }
    }

    /// Notes the endpoint on which messages from the interface named `peer` are likely answered.
    pub(crate) fn learn_way_back(&mut self, peer: u64, endpoint: EndpointId) {
        self.ways_back.insert(peer, endpoint);
        for ring in self
            .table
            .0
            .iter_mut()
            .flatten()
            .filter(|it| it.sender == peer)
        {
            ring.reply_to = Some(endpoint);
        }
    }

    /// Rings may keep the stale id, since it is only ever a hint.
    pub(crate) fn forget_way_back(&mut self, peer: u64) {
        self.ways_back.remove(&peer);
    }

    /// Tells whether messages from the interface named `sender` have yet to be delivered, and sees
    /// that they will be: a sender may have died before it rang the bell.
    pub(super) fn have_messages_from(&mut self, sender: u64) -> bool {
        let has_message = |ring: &InboundRing| ring.sender == sender && ring.consumer.has_record();
        let found = (self.table.0.iter()).position(|it| it.as_ref().is_some_and(has_message));
        found.map(|key| self.enlist(key)).is_some()
    }

    /// What the core can watch in place of polling, and where a message is likely answered: the bell,
    /// and the only polled ring. `None` with more to visit, or with credit to return.
    #[inline]
    pub(super) fn watched(&mut self) -> Option<(Watched, Option<EndpointId>)> {
        static NO_RING: AtomicU64 = AtomicU64::new(0);
        let mut watched = Watched {
            next: &NO_RING,
            other: self.segment.bell().word(),
            take: |_, _| None,
            context: ptr::null_mut(),
        };
        match self.to_visit[..] {
            _ if self.credit_is_due => None,
            [] => Some((watched, None)),
            [key] if self.table.at(key).polled => {
                let ring = self.table.at(key);
                let reply_to = ring.reply_to;
                (watched.next, watched.take) = (ring.consumer.next_header(), InboundRing::take);
                watched.context = ptr::from_mut(ring).cast();
                Some((watched, reply_to))
            }
            _ => None,
        }
    }

    /// Returns credit for what the last poll lent. A sender that needs it has left more to poll for.
    #[inline]
    pub(super) fn return_credit(&mut self) {
        if self.credit_is_due {
            self.release_listed();
        }
    }

    #[inline(never)]
    fn release_listed(&mut self) {
        self.credit_is_due = false;
        let mut is_awaited = false;
        for &key in &self.to_visit {
            let consumer = &mut self.table.at(key).consumer;
            is_awaited |= consumer.credit_is_due() && consumer.release();
        }
        if is_awaited {
            self.pipe.announce_room();
        }
    }

    /// Lends arrived messages to `inbox`, which must have room: a fair share from each ring.
    #[inline]
    pub(super) fn poll(&mut self, inbox: &mut Inbox) {
        let mut turn = 0;
        while let Some(&key) = self.to_visit.get(turn) {
            let ring = self.table.at(key);
            match ring.visit(inbox, self.max_poll) {
                0 if ring.polled && !ring.consumer.is_corrupt() => turn += 1,
                0 => self.retire(turn),
                taken => {
                    self.credit_is_due |= ring.consumer.credit_is_due();
                    ring.count_toward_polling(taken, self.sleeps);
                    turn += 1;
                    if inbox.room() == 0 {
                        return self.to_visit.rotate_left(turn);
                    }
                }
            }
        }
    }

    /// Stops visiting a ring that gave nothing, and drops it if nothing more can come.
    #[cold]
    fn retire(&mut self, turn: usize) {
        let key = self.to_visit.remove(turn);
        let ring = self.table.at(key);
        ring.listed = false;
        let is_corrupt = ring.consumer.is_corrupt();
        if is_corrupt {
            ring.consumer.close();
            self.corrupt += 1;
            tracing::warn!("dropped an shm ring whose message is longer than it promised");
        } else if !ring.ending {
            return;
        }
        let ring = self.table.0[key].take().expect("it is open");
        match ring.socket {
            Some(socket) => self.poller.remove(socket),
            // SAFETY: this poll has taken nothing from it, and the last one's messages are over.
            None if ring.ending => unsafe { self.segment.free_ring(key) },
            None => {}
        }
    }

    /// Stops polling rings that were silent since the last sweep. One is kept if no other is in use:
    /// a lone peer costs no more than the bell does.
    pub(super) fn sweep(&mut self) {
        let polled = || {
            self.to_visit
                .iter()
                .filter_map(|&key| Some(key).zip(self.table.get(key).filter(|it| it.polled)))
        };
        let kept = polled()
            .next()
            .filter(|_| polled().all(|(_, ring)| ring.is_silent()));
        let kept = kept.map(|(key, _)| key);
        self.stop_polling(|key, ring| ring.is_silent() && Some(key) != kept);
        for &key in &self.to_visit {
            let ring = self.table.at(key);
            ring.swept_at = ring.consumer.position();
        }
    }

    /// Makes the chosen polled rings signalled, and tells whether that worked. They stay listed, which
    /// gives them their last look.
    pub(super) fn stop_polling(&mut self, chosen: impl Fn(usize, &InboundRing) -> bool) -> bool {
        let is_chosen = |key, ring: &InboundRing| ring.polled && chosen(key, ring);
        let mut any = false;
        for &key in &self.to_visit {
            let ring = self.table.at(key);
            if is_chosen(key, ring) {
                ring.consumer.ask_for_signals();
                any = true;
            }
        }
        if !any {
            return true;
        }
        self.barriers_issued += 1;
        let settled = self.barrier.is_some_and(HeavyBarrier::issue);
        for &key in self.to_visit.iter().filter(|_| settled) {
            let ring = self.table.at(key);
            if is_chosen(key, ring) {
                ring.stop_polling();
            }
        }
        settled
    }

    /// Whether a poll would find anything to do.
    pub(super) fn have_work(&self) -> bool {
        self.listed()
            .any(|ring| ring.ending || ring.consumer.has_record())
    }

    pub(super) fn counters(&self, counters: &mut Counters) {
        counters.push("rings", self.table.iter().count() as u64);
        counters.push(
            "rings_polled",
            self.table.iter().filter(|it| it.polled).count() as u64,
        );
        counters.push("rings_corrupt", self.corrupt);
        counters.push("heavy_barriers", self.barriers_issued);
    }
}

impl Drop for Rings {
    fn drop(&mut self) {
        self.table.iter().for_each(|ring| ring.consumer.close());
    }
}
