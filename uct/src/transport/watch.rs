//! Polling that needs no call to the driver while nothing arrives, and one short call for a message
//! that ends a silence. Those are the two cases that latency depends on.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ptr::{self, NonNull},
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::window::Window;
use crate::{AmId, Message};

static NEVER_ZERO: AtomicU64 = AtomicU64::new(1);

/// A message where it arrived.
#[derive(Debug)]
#[doc(hidden)]
pub struct Arrival {
    /// Its first byte.
    pub start: NonNull<u8>,
    /// Its length above the low byte, which is its id. One word keeps the whole in two registers.
    pub len_and_id: usize,
}

/// Takes the message that the word at `next` has announced, and moves `next` to the word for the one
/// after it. Gives `None`, and changes nothing, to leave the work to a poll.
#[doc(hidden)]
pub type Take = unsafe fn(context: *mut (), next: &Cell<*const AtomicU64>) -> Option<Arrival>;

/// What a driver whose poll has found nothing gives to [`Host::watch`](super::Host::watch). The
/// driver is not polled while both words are zero.
#[derive(Clone, Copy, Debug)]
#[doc(hidden)]
pub struct Watched {
    /// Announces a message that `take` can take.
    pub next: *const AtomicU64,
    /// Announces any other work.
    pub other: *const AtomicU64,
    /// Takes the message.
    pub take: Take,
    /// For `take`.
    pub context: *mut (),
}

/// The core's side of it. Its pointers are valid until [`end`](Self::end).
pub(crate) struct Watch {
    next: Cell<*const AtomicU64>,
    other: Cell<*const AtomicU64>,
    take: Cell<(Take, *mut ())>,
    /// The window in which a message is likely answered.
    reply: Cell<*const Window>,
    /// Whether the last look found both words zero.
    was_silent: Cell<bool>,
}

impl Watch {
    pub(crate) fn new() -> Self {
        Self {
            next: Cell::new(&NEVER_ZERO),
            other: Cell::new(&NEVER_ZERO),
            take: Cell::new((|_, _| None, ptr::null_mut())),
            reply: Cell::new(ptr::null()),
            was_silent: Cell::new(false),
        }
    }

    /// # Safety
    ///
    /// As for [`Host::watch`](super::Host::watch), which holds for `reply` too.
    pub(super) unsafe fn start(&self, watched: Watched, reply: &Window) {
        self.next.set(watched.next);
        self.other.set(watched.other);
        self.take.set((watched.take, watched.context));
        self.reply.set(reply);
        self.was_silent.set(true);
    }

    #[inline]
    pub(crate) fn end(&self) {
        self.next.set(&NEVER_ZERO);
        self.was_silent.set(false);
    }

    /// Whether a poll would find nothing.
    #[inline(always)]
    pub(crate) fn is_silent(&self) -> bool {
        // SAFETY: `next` is always valid, and is zero only during a watch, when `other` is valid.
        let is_zero = |word: &Cell<*const AtomicU64>| unsafe { (*word.get()).load(Relaxed) == 0 };
        let is_silent = is_zero(&self.next) && is_zero(&self.other);
        if is_silent {
            self.was_silent.set(true);
        }
        is_silent
    }

    /// Takes a message that has ended a silence. Such a message is usually alone, and looking for
    /// another would fetch a cache line from the sender, and delay the reply by that much.
    ///
    /// # Safety
    ///
    /// The message must not be used after the driver's next poll, tick or drop.
    #[inline(always)]
    pub(crate) unsafe fn take<'a>(&self) -> Option<(AmId, Message<'a>)> {
        if !self.was_silent.replace(false) {
            return None;
        }
        let (take, context) = self.take.get();
        // SAFETY: it was silent, so the watch is on. Its driver vouches for the pointers, for `take`,
        // and for the bytes that this gives.
        unsafe {
            (*self.reply.get()).expect_reply();
            let Arrival { start, len_and_id } = take(context, &self.next)?;
            let bytes = std::slice::from_raw_parts(start.as_ptr(), len_and_id >> u8::BITS);
            Some((AmId::new(len_and_id as u8 % AmId::COUNT), Message(bytes)))
        }
    }
}
