//! Polling that needs no call to the driver while nothing arrives, and one short call for a message
//! that comes alone. Those are the two cases that latency depends on.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    fmt,
    ptr::{self, NonNull},
    rc::Rc,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use super::window::Window;
use crate::{AmId, Message, iface::IfaceCore};

static ZERO: AtomicU64 = AtomicU64::new(0);
const TAKE_NOTHING: (Take, *mut ()) = (|_, _| None, ptr::null_mut());

/// A message where it arrived.
#[derive(Debug)]
#[doc(hidden)]
pub struct Arrival {
    /// Its first byte.
    pub start: NonNull<u8>,
    /// Its length from bit 8, and its id in the lowest bits. One word keeps the whole in two registers.
    pub len_and_id: usize,
}

/// What [`IfaceDriver::poll_one`](super::IfaceDriver::poll_one) found. It fits in two registers.
#[derive(Debug)]
#[doc(hidden)]
pub struct Polled {
    start: Option<NonNull<u8>>,
    /// As in an [`Arrival`]. Without a message, how many other things happened.
    len_and_id: usize,
}

impl Polled {
    /// The driver did nothing, and has work for a full poll.
    pub const NEEDS_POLL: Self = Self::work(usize::MAX);

    /// No message has arrived, and so many other things happened.
    #[inline(always)]
    pub const fn work(count: usize) -> Self {
        let (start, len_and_id) = (None, count);
        Self { start, len_and_id }
    }

    /// One message has arrived.
    #[inline(always)]
    pub fn message(id: AmId, bytes: NonNull<[u8]>) -> Self {
        Self {
            start: Some(bytes.cast()),
            len_and_id: bytes.len() << u8::BITS | usize::from(id.get()),
        }
    }

    /// Has `handle` take the message if there is one. Tells how many things happened, or gives `None`
    /// if a poll is needed.
    ///
    /// # Safety
    ///
    /// The driver of `iface` has just given it, and `handle` cannot poll, tick or drop a driver.
    #[inline(always)]
    pub(crate) unsafe fn deliver(
        self,
        iface: &IfaceCore,
        handle: impl FnOnce(LoneMessage<'_>),
    ) -> Option<usize> {
        let Self { start, len_and_id } = self;
        let Some(start) = start else {
            return (len_and_id != Self::NEEDS_POLL.len_and_id).then_some(len_and_id);
        };
        // SAFETY: the driver vouches for the bytes until then.
        handle(unsafe { LoneMessage::new(Arrival { start, len_and_id }, iface) });
        Some(1)
    }
}

/// Takes the message that the word at `next` announces, if it does, and moves `next` to the word for the one
/// after it. Gives `None`, and changes nothing, to leave the work to a poll.
#[doc(hidden)]
pub type Take = unsafe fn(context: *mut (), next: &Cell<*const AtomicU64>) -> Option<Arrival>;

/// What a driver gives to [`Host::watch`](super::Host::watch). The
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

/// The core's side of it. A worker has one, for one of its interfaces at a time. While it is off, both
/// words are zero, and nothing is taken.
pub(crate) struct Watch {
    next: Cell<*const AtomicU64>,
    other: Cell<*const AtomicU64>,
    take: Cell<(Take, *mut ())>,
    /// Null while it is off.
    iface: Cell<*const IfaceCore>,
    /// The window in which a message is likely answered.
    reply: Cell<NonNull<Window>>,
    /// What `reply` is while it is off.
    closed: Rc<Window>,
    /// Whether the last look found both words zero.
    was_silent: Cell<bool>,
}

impl Watch {
    pub(crate) fn new() -> Self {
        let closed = Window::closed(None);
        Self {
            next: Cell::new(&ZERO),
            other: Cell::new(&ZERO),
            take: Cell::new(TAKE_NOTHING),
            iface: Cell::new(ptr::null()),
            reply: Cell::new(NonNull::from(&*closed)),
            closed,
            was_silent: Cell::new(false),
        }
    }

    /// Does nothing if it is on already.
    ///
    /// # Safety
    ///
    /// As for [`Host::watch`](super::Host::watch), which holds for `iface` and `reply` too.
    pub(super) unsafe fn start(&self, iface: &IfaceCore, watched: Watched, reply: &Window) {
        if self.iface.get().is_null() {
            self.iface.set(iface);
            self.next.set(watched.next);
            self.other.set(watched.other);
            self.take.set((watched.take, watched.context));
            self.reply.set(reply.into());
            self.was_silent.set(false);
        }
    }

    #[inline]
    pub(crate) fn is_on(&self, iface: &IfaceCore) -> bool {
        ptr::eq(self.iface.get(), iface)
    }

    #[inline]
    pub(crate) fn end(&self, iface: &IfaceCore) {
        if self.is_on(iface) {
            self.iface.set(ptr::null());
            self.next.set(&ZERO);
            self.other.set(&ZERO);
            self.take.set(TAKE_NOTHING);
            self.reply.set(NonNull::from(&*self.closed));
        }
    }

    /// Whether a poll of the watched interface would find nothing.
    #[inline(always)]
    pub(crate) fn is_silent(&self) -> bool {
        // SAFETY: the words are always valid.
        let is_zero = |word: &Cell<*const AtomicU64>| unsafe { (*word.get()).load(Relaxed) == 0 };
        let is_silent = is_zero(&self.next) && is_zero(&self.other);
        if is_silent {
            self.was_silent.set(true);
        }
        is_silent
    }

    /// Treats the next message as one that ends a silence.
    #[inline]
    pub(crate) fn expect_lone_message(&self) {
        self.was_silent.set(true);
    }

    /// Takes a message that ends a silence, or follows a send. That one is usually alone, and looking
    /// for another would fetch a cache line from the sender, and delay the reply by that much. Any other
    /// is left to a poll, which takes many at once.
    ///
    /// # Safety
    ///
    /// No driver may be polled, ticked or dropped during `'a`.
    #[inline(always)]
    pub(crate) unsafe fn take<'a>(&self) -> Option<LoneMessage<'a>> {
        // SAFETY: while the watch is on, its driver vouches for the pointers, for `take` and for the
        // bytes. While it is off, `take` gives nothing.
        unsafe {
            let reply = self.reply.get().as_ref();
            let has_sent = reply.expect_reply();
            let has_no_other = || (*self.other.get()).load(Relaxed) == 0;
            if !(self.was_silent.replace(false) || has_sent && has_no_other()) {
                return None;
            }
            let (take, context) = self.take.get();
            let arrival = take(context, &self.next)?;
            Some(LoneMessage::new(arrival, &*self.iface.get()))
        }
    }
}

/// A message that a higher layer may handle itself, which spares it the call of a handler.
#[doc(hidden)]
pub struct LoneMessage<'a> {
    /// Its handler.
    pub id: AmId,
    /// Its bytes.
    pub bytes: &'a [u8],
    iface: &'a IfaceCore,
}

impl<'a> LoneMessage<'a> {
    /// Counts it as received.
    ///
    /// # Safety
    ///
    /// Its bytes stay valid and unchanged during `'a`.
    #[inline(always)]
    unsafe fn new(Arrival { start, len_and_id }: Arrival, iface: &'a IfaceCore) -> Self {
        iface.counters.am_received.add(1);
        Self {
            id: AmId::new(len_and_id as u8 % AmId::COUNT),
            // SAFETY: the caller vouches for them.
            bytes: unsafe { std::slice::from_raw_parts(start.as_ptr(), len_and_id >> u8::BITS) },
            iface,
        }
    }

    /// The [label](crate::Iface::set_label) of its interface.
    #[inline(always)]
    pub fn label(&self) -> u8 {
        self.iface.label.get()
    }

    /// Gives it to its handler.
    #[inline(always)]
    pub fn deliver(self) {
        self.iface.deliver_one(self.id, Message(self.bytes));
    }
}

impl fmt::Debug for LoneMessage<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LoneMessage").field(&self.id).finish()
    }
}
