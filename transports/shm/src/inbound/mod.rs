//! The receiving ends of an interface: a ring for each endpoint that sends to it.
#![allow(unsafe_code)]

mod admission;
mod quiet;

use std::{
    cell::Cell,
    collections::BTreeSet,
    os::fd::OwnedFd,
    ptr::{self, NonNull},
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering::Acquire},
};

use ahash::AHashMap;
use slab::Slab;
use ucrux_ucs::sys::Poller;
use ucrux_uct::{
    Counters, SetupError,
    transport::{Arrival, EndpointId, Host, Inbox, Watched},
};

use self::admission::Unwelcomed;
pub(crate) use self::quiet::Sleep;
use crate::{
    barrier::HeavyBarrier,
    domain::Domain,
    handshake::Socket,
    memory::{BellMemory, RingMemory},
    ring::{Bell, Consumer, Run, record},
};

const BELL_GROUPS: usize = Bell::<AtomicU64>::GROUPS;
/// A ring that carries this many messages between two sleeps is worth polling, and so worth the
/// heavy barrier that ends polling.
const BUSY_STREAK: usize = 16;
/// The most messages taken from a ring that was just caught up with. Looking further would take
/// cache lines that the sender is about to write.
const FIRST_SHARE: u16 = 32;

struct InboundRing {
    consumer: Consumer<RingMemory>,
    polled: bool,
    /// Whether it is in the list of rings to visit.
    listed: bool,
    /// Whether it is polled, and the last visit found nothing.
    was_empty: bool,
    /// The most messages for the next visit. It doubles while the ring has a backlog.
    share: u16,
    /// Whether it may be polled: both sides must take part in heavy barriers.
    pollable: bool,
    /// The sender is gone, so the ring goes once it is empty.
    ending: bool,
    /// Messages since it became signalled, and the sleep that they follow.
    streak: (usize, u64),
    /// The ring's position at the last sweep.
    swept_at: u64,
    sender: u64,
    /// An endpoint that leads back to the sender.
    reply_to: Option<EndpointId>,
    socket: Socket,
}

impl InboundRing {
    #[inline(always)]
    fn lend(&self, run: Run, inbox: &mut Inbox) {
        let first = self
            .consumer
            .medium()
            .payload(run.position, run.offset, run.len);
        // SAFETY: the length was checked, and each record starts inside the ring. The sender leaves
        // them alone until they are released, in the next poll or a tick; a ring is dropped only by
        // a poll that takes nothing from it.
        unsafe { inbox.push_run(run.id, first, run.stride, run.count) };
    }

    /// The [`Take`](ucrux_uct::transport::Take) of a watch on the ring at `context`.
    unsafe fn take(context: *mut (), next: &Cell<*const AtomicU64>) -> Option<Arrival> {
        // SAFETY: the driver has not been called since it lent the ring and its next header. The
        // consumer checks that the record, and the header after it, lie in the ring.
        unsafe {
            let (ring, place) = (&mut *context.cast::<Self>(), next.get());
            let header = (*place).load(Acquire);
            ring.was_empty = false;
            let Some(footprint) = ring.consumer.take_adjacent(header) else {
                return ring.take_any(next);
            };
            next.set(place.byte_add(footprint));
            Some(Arrival {
                start: NonNull::new_unchecked(place.byte_add(record::HEADER).cast_mut().cast()),
                len_and_id: header as usize,
            })
        }
    }

    #[inline(never)]
    fn take_any(&mut self, next: &Cell<*const AtomicU64>) -> Option<Arrival> {
        let run = self.consumer.take_before_credit()?;
        next.set(self.consumer.next_header());
        let payload = (self.consumer.medium()).payload(run.position, run.offset, run.len);
        Some(Arrival {
            // SAFETY: it lies in the mapping.
            start: unsafe { NonNull::new_unchecked(payload.cast()) },
            len_and_id: run.len << u8::BITS | usize::from(run.id.get()),
        })
    }

    #[cold]
    fn count_toward_polling(&mut self, messages: u16, sleeps: u64) {
        let earlier = if self.streak.1 == sleeps {
            self.streak.0
        } else {
            0
        };
        self.streak = (earlier + usize::from(messages), sleeps);
        if self.streak.0 >= BUSY_STREAK {
            self.consumer.waive_signals();
            self.polled = true;
        }
    }

    fn release(&mut self) {
        if self.consumer.release() {
            self.socket.wake_peer();
        }
    }
}

fn rings_from(by_sender: &BTreeSet<(u64, usize)>, sender: u64) -> impl Iterator<Item = usize> {
    let entries = by_sender.range((sender, 0)..=(sender, usize::MAX));
    entries.map(|&(_, key)| key)
}

pub(crate) struct Inbound {
    bell: BellMemory,
    /// Polled rings, and signalled ones until they are found empty. The first has the next turn.
    to_visit: Vec<usize>,
    rings: Slab<InboundRing>,
    /// Each ring's sender and key.
    by_sender: BTreeSet<(u64, usize)>,
    max_poll: u16,
    credit_is_due: bool,
    /// Whether a poll has found anything since the last sweep.
    needs_sweep: bool,
    sleeps: u64,
    barrier: Option<HeavyBarrier>,
    bell_file: OwnedFd,
    /// What callers are welcomed with.
    loan_table: u64,
    poller: Rc<Poller>,
    host: Host,
    /// The newest endpoint to each peer, by the peer's name.
    ways_back: AHashMap<u64, EndpointId>,
    /// They wait until the kernel lets this user pass more files.
    unwelcomed: Vec<Unwelcomed>,
    barriers_issued: u64,
    corrupt_rings: u64,
}

impl Inbound {
    pub(crate) fn new(
        domain: &Domain,
        loan_table: u64,
        poller: Rc<Poller>,
        host: Host,
    ) -> Result<Self, SetupError> {
        let (bell, bell_file) = BellMemory::create()?;
        Ok(Self {
            bell,
            to_visit: Vec::new(),
            rings: Slab::new(),
            by_sender: BTreeSet::new(),
            max_poll: domain.max_poll,
            credit_is_due: false,
            needs_sweep: false,
            sleeps: 0,
            barrier: domain.barrier,
            bell_file,
            loan_table,
            poller,
            host,
            ways_back: AHashMap::new(),
            unwelcomed: Vec::new(),
            barriers_issued: 0,
            corrupt_rings: 0,
        })
    }

    /// Notes the endpoint on which messages from the interface named `peer` are likely answered.
    pub(crate) fn learn_way_back(&mut self, peer: u64, endpoint: EndpointId) {
        self.ways_back.insert(peer, endpoint);
        for key in rings_from(&self.by_sender, peer) {
            self.rings[key].reply_to = Some(endpoint);
        }
    }

    /// Rings may keep the stale id, since it is only ever a hint.
    pub(crate) fn forget_way_back(&mut self, peer: u64) {
        self.ways_back.remove(&peer);
    }

    fn enlist(&mut self, key: usize) {
        if !std::mem::replace(&mut self.rings[key].listed, true) {
            self.to_visit.push(key);
        }
    }

    /// Handles a wake-up or a hang-up on a ring's socket.
    pub(crate) fn socket_ready(&mut self, key: usize) {
        let Some(ring) = self.rings.get_mut(key) else {
            return;
        };
        if !ring.socket.take_wake_ups() {
            self.poller.remove(&ring.socket);
            (ring.ending, ring.polled, ring.pollable) = (true, false, false);
        }
        self.enlist(key);
    }

    /// Fails the endpoints of the interface named `sender`. What they have sent is still delivered.
    pub(crate) fn hang_up_on(&self, sender: u64) {
        rings_from(&self.by_sender, sender).for_each(|key| self.rings[key].socket.hang_up());
    }

    /// After a poll, has the core watch the bell and the only polled ring. With more to visit, or with
    /// credit to return, the next progress call polls.
    pub(crate) fn watch(&mut self) {
        static NO_RING: AtomicU64 = AtomicU64::new(0);
        let mut watched = Watched {
            next: &NO_RING,
            other: self.bell.rung(),
            take: |_, _| None,
            context: ptr::null_mut(),
        };
        let reply_to = match self.to_visit[..] {
            _ if self.credit_is_due => return,
            [] => None,
            [key] if self.rings[key].polled => {
                let ring = &mut self.rings[key];
                let reply_to = ring.reply_to;
                (watched.next, watched.take) = (ring.consumer.next_header(), InboundRing::take);
                watched.context = ptr::from_mut(ring).cast();
                reply_to
            }
            _ => return,
        };
        // SAFETY: only a call to the driver moves or drops a ring or the bell, and for the message
        // see `InboundRing::lend`.
        unsafe { self.host.watch(watched, reply_to) };
    }

    /// Lends arrived messages to `inbox`, a fair share from each ring.
    #[inline]
    pub(crate) fn poll(&mut self, inbox: &mut Inbox) {
        if self.credit_is_due {
            self.return_credit();
        }
        if self.bell.is_rung() {
            self.answer_bell();
        }
        let mut turn = 0;
        while let Some(&key) = self.to_visit.get(turn) {
            match self.visit(key, inbox) {
                false => self.retire(turn),
                true if inbox.room() == 0 => return self.to_visit.rotate_left(turn + 1),
                true => turn += 1,
            }
        }
    }

    /// Takes a ring's share of messages, and tells whether to visit it again.
    #[inline(always)]
    fn visit(&mut self, key: usize, inbox: &mut Inbox) -> bool {
        let ring = &mut self.rings[key];
        // A message that ends a silence is usually alone. Looking for another would fetch a cache
        // line from the sender, and delay the reply by that much.
        let most = if ring.was_empty {
            1
        } else {
            ring.share.min(self.max_poll)
        };
        let mut taken = 0;
        while let Some(run) = ring.consumer.take(most - taken) {
            ring.lend(run, inbox);
            taken += run.count;
            if taken == most || inbox.room() == 0 || ring.consumer.credit_is_due() {
                break;
            }
        }
        ring.was_empty = taken == 0 && ring.polled;
        ring.share = match taken == most || ring.consumer.credit_is_due() {
            true => most.saturating_mul(2).max(FIRST_SHARE),
            false => FIRST_SHARE,
        };
        if taken == 0 {
            return ring.polled && !ring.consumer.is_corrupt();
        }
        self.credit_is_due |= ring.consumer.credit_is_due();
        self.needs_sweep = true;
        if !ring.polled && ring.pollable {
            ring.count_toward_polling(taken, self.sleeps);
        }
        true
    }

    #[cold]
    fn answer_bell(&mut self) {
        for group in self.bell.answer() {
            for key in (group..self.rings.capacity()).step_by(BELL_GROUPS) {
                if self
                    .rings
                    .get(key)
                    .is_some_and(|ring| ring.consumer.has_record())
                {
                    self.enlist(key);
                }
            }
        }
    }

    /// Stops visiting a ring that gave nothing, and drops it if nothing more can come.
    #[cold]
    fn retire(&mut self, turn: usize) {
        let key = self.to_visit[turn];
        let ring = &mut self.rings[key];
        let corrupt = ring.consumer.is_corrupt();
        self.to_visit.remove(turn);
        ring.listed = false;
        if corrupt {
            self.corrupt_rings += 1;
            tracing::warn!("dropped an shm connection whose message is longer than it promised");
        }
        if corrupt || ring.ending {
            self.by_sender.remove(&(ring.sender, key));
            self.poller.remove(self.rings.remove(key).socket);
        }
    }

    /// Returns credit for what the last poll lent. A sender that needs it has left more to poll for.
    #[inline(never)]
    fn return_credit(&mut self) {
        self.credit_is_due = false;
        for &key in &self.to_visit {
            let ring = &mut self.rings[key];
            if ring.consumer.credit_is_due() {
                ring.release();
            }
        }
    }

    /// Tells whether messages from the interface named `sender` have yet to be delivered, and sees
    /// that they will be: a sender may have died before it rang the bell.
    pub(crate) fn has_undelivered_from(&mut self, sender: u64) -> bool {
        let has_message = |&key: &usize| self.rings[key].consumer.has_record();
        let Some(key) = rings_from(&self.by_sender, sender).find(has_message) else {
            return false;
        };
        self.enlist(key);
        true
    }

    pub(crate) fn counters(&self, counters: &mut Counters) {
        let polled = self.rings.iter().filter(|(_, ring)| ring.polled).count();
        counters.push("rings", self.rings.len() as u64);
        counters.push("rings_polled", polled as u64);
        counters.push("rings_corrupt", self.corrupt_rings);
        counters.push("heavy_barriers", self.barriers_issued);
    }
}

impl Drop for Inbound {
    fn drop(&mut self) {
        self.rings
            .iter()
            .for_each(|(_, ring)| ring.consumer.close());
        self.unwelcomed
            .iter()
            .for_each(|caller| caller.ring.close());
    }
}
