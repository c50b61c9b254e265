//! The receiving end of one ring.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ptr::NonNull,
    sync::atomic::{AtomicU64, Ordering::Acquire},
};

use ucrux_ucs::racy::prefetch_for_read;
use ucrux_uct::transport::{Arrival, EndpointId, Inbox};

use crate::{
    handshake::Socket,
    memory::RingMemory,
    ring::{Consumer, Run, record},
};

/// A ring that carries this many messages between two sleeps is worth polling, and so worth the
/// heavy barrier that ends polling.
const BUSY_STREAK: usize = 16;
/// The most messages taken from a ring that was just caught up with. Looking further would take
/// cache lines that the sender is about to write.
const FIRST_SHARE: u16 = 32;

pub(super) struct InboundRing {
    pub(super) consumer: Consumer<RingMemory>,
    pub(super) polled: bool,
    /// Whether it is in the list of rings to visit.
    pub(super) listed: bool,
    /// Whether it is polled, and the last visit found nothing.
    was_empty: bool,
    /// The most messages for the next visit. It doubles while the ring has a backlog.
    share: u16,
    /// Whether it may be polled: both sides must take part in heavy barriers.
    pollable: bool,
    /// The sender has left it or died, so the ring goes once it is empty.
    pub(super) ending: bool,
    /// Messages since it became signalled, and the sleep that they follow.
    streak: (usize, u64),
    /// The ring's position at the last sweep.
    pub(super) swept_at: u64,
    pub(super) sender: u64,
    /// An endpoint that leads back to the sender.
    pub(super) reply_to: Option<EndpointId>,
    /// That of the caller who brought it. `None` for one of the segment's.
    pub(super) socket: Option<Socket>,
}

impl InboundRing {
    /// Takes a new ring, as signalled. Look at it once afterwards.
    pub(super) fn claim(
        consumer: Consumer<RingMemory>,
        sender: u64,
        pollable: bool,
        socket: Option<Socket>,
    ) -> Self {
        consumer.claim();
        Self {
            consumer,
            polled: false,
            listed: false,
            was_empty: false,
            share: FIRST_SHARE,
            pollable,
            ending: false,
            streak: (0, 0),
            swept_at: 0,
            sender,
            reply_to: None,
            socket,
        }
    }

    pub(super) fn end(&mut self) {
        (self.ending, self.polled, self.pollable) = (true, false, false);
    }

    pub(super) fn is_silent(&self) -> bool {
        self.swept_at == self.consumer.position()
    }

    /// Lends `inbox` its share of messages, which is at most `max_poll`, and returns how many.
    #[inline(always)]
    pub(super) fn visit(&mut self, inbox: &mut Inbox, max_poll: u16) -> u16 {
        // A message that ends a silence is usually alone. Looking for another would fetch a cache
        // line from the sender, and delay the reply by that much.
        let most = if self.was_empty {
            1
        } else {
            self.share.min(max_poll)
        };
        let mut taken = 0;
        while let Some(run) = self.consumer.take(most - taken) {
            self.lend(run, inbox);
            taken += run.count;
            if taken == most || inbox.room() == 0 || self.consumer.credit_is_due() {
                break;
            }
        }
        self.was_empty = taken == 0 && self.polled;
        self.share = match taken == most || self.consumer.credit_is_due() {
            true => most.saturating_mul(2).max(FIRST_SHARE),
            false => FIRST_SHARE,
        };
        taken
    }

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
    pub(super) unsafe fn take(context: *mut (), next: &Cell<*const AtomicU64>) -> Option<Arrival> {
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
            // A record's second cache line then travels while its handler is found.
            prefetch_for_read(place.cast::<u8>().add(footprint - 1));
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

    /// Counts `messages` that came after the receiver's `sleeps`th sleep.
    #[inline]
    pub(super) fn count_toward_polling(&mut self, messages: u16, sleeps: u64) {
        if self.polled || !self.pollable {
            return;
        }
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

    /// It has asked for signals, and a heavy barrier has followed.
    pub(super) fn stop_polling(&mut self) {
        (self.polled, self.streak.0) = (false, 0);
    }
}
