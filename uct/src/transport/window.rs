//! Short sends that are written straight into a driver's memory.
//!
//! Between cores the cost of a short send is its stores, which all wait behind the one that misses
//! the cache. A call through the driver makes about twenty; this makes five.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    hint::cold_path,
    ptr,
    rc::Rc,
};

use ucrux_ucs::{copy_end_first, racy};

use super::{EndpointId, Host};
use crate::{AmId, iface::Counter};

/// The longest reply whose cache lines are all fetched ahead.
const MAX_PREFETCHED_REPLY: usize = 1024;
const SURELY_IN_ONE_LINE: usize = racy::LINE / 2;

/// Publishes the `len` bytes that were just written at `next` as a message for `id`, and moves
/// `next` to where the following message's bytes go. `context` is what the window was opened with.
/// Returns anything but zero if the core must call [`attend`](super::IfaceDriver::attend).
#[doc(hidden)]
pub type Commit = unsafe fn(next: &Cell<*mut u8>, len: usize, id: AmId, context: *const ()) -> u64;

/// Lends the core a stretch of a driver's memory, in which the core writes one endpoint's short
/// messages. Get it from [`Host::send_window`].
///
/// A message that does not go that way reaches the driver as usual, which must close the window to
/// learn how far it got. Dropping the window closes it.
#[derive(Debug)]
#[doc(hidden)]
pub struct SendWindow {
    pub(super) host: Host,
    pub(super) endpoint: EndpointId,
    pub(super) window: Rc<Window>,
}

impl SendWindow {
    /// Opens a closed window on `room`, unless the endpoint must not send now. The first message's
    /// bytes go to its start, and a message is taken if its bytes end inside it.
    ///
    /// # Safety
    ///
    /// This must be the endpoint's only window. Until it is closed, `room` must stay writable, with
    /// nobody touching what is not yet committed. `commit` must be sound for any message that fits,
    /// must never move backwards, and must not call the core.
    #[inline]
    pub unsafe fn open(&self, room: *mut [u8], commit: Commit, context: *const ()) {
        let window = &*self.window;
        if window.owner == Some(self.endpoint) && self.host.0.is_gate_open(self.endpoint) {
            let start = room.cast::<u8>();
            window.next.set(start);
            window.end.set(start.addr() + room.len());
            window.commit.set((commit, context));
            window.start.set(start);
            window.last_reply.set(start);
        }
    }

    /// Records whether the reader's core shares a cache with this one. Until then it is taken not to.
    pub fn set_reader_near(&self, is_near: bool) {
        self.window.is_reader_near.set(is_near);
    }

    /// Whether nothing was written since it was opened.
    #[inline]
    pub fn is_unused(&self) -> bool {
        self.window.next == self.window.start
    }

    /// Closes the window, and returns how far its commits have moved since it was opened.
    #[inline]
    pub fn close(&self) -> usize {
        let next = self.window.next.get();
        self.window.bar();
        next.addr() - self.window.start.replace(next).addr()
    }
}

impl Drop for SendWindow {
    fn drop(&mut self) {
        self.close();
    }
}

/// The core's side of a [`SendWindow`], which an endpoint's handles share.
#[derive(Debug)]
pub(crate) struct Window {
    /// `None` for one that is never opened.
    owner: Option<EndpointId>,
    next: Cell<*mut u8>,
    /// The address after the room, or zero while the window is closed.
    end: Cell<usize>,
    commit: Cell<(Commit, *const ())>,
    start: Cell<*mut u8>,
    /// What `next` was when a reply was last expected.
    last_reply: Cell<*mut u8>,
    is_reader_near: Cell<bool>,
}

impl Window {
    pub(super) fn closed(owner: Option<EndpointId>) -> Rc<Self> {
        Rc::new(Self {
            owner,
            next: Cell::new(ptr::null_mut()),
            end: Cell::new(0),
            commit: Cell::new((|_, _, _, _| 0, ptr::null())),
            start: Cell::new(ptr::null_mut()),
            last_reply: Cell::new(ptr::null_mut()),
            is_reader_near: Cell::new(false),
        })
    }

    /// Keeps the endpoint off it until it is opened again.
    #[inline]
    pub(crate) fn bar(&self) {
        self.end.set(0);
    }

    /// Tells whether there was a message since the last call. If so, fetches the lines that the next
    /// goes in, which is taken to be as long.
    #[inline(always)]
    pub(super) fn expect_reply(&self) -> bool {
        let next = self.next.get();
        match next.addr() - self.last_reply.replace(next).addr() {
            0 => return false,
            1..=SURELY_IN_ONE_LINE => racy::prefetch_for_write(next),
            len => self.expect_long_reply(len),
        }
        true
    }

    #[inline(never)]
    fn expect_long_reply(&self, len: usize) {
        let start = self.next.get();
        if len > MAX_PREFETCHED_REPLY {
            return racy::prefetch_for_write(start);
        }
        // The reader polls the first line. A near one would take it back before the reply is written.
        if !self.is_reader_near.get() {
            racy::prefetch_for_write(start);
        }
        // `len` includes the word that the driver puts before the following message.
        let last = len - size_of::<u64>() - 1;
        for end in (racy::LINE..len + racy::LINE).step_by(racy::LINE) {
            racy::prefetch_for_write(start.wrapping_add(end.min(last)));
        }
    }

    /// Sends `head` and `payload` as one message and adds it to `sent`, if there is room. Tells
    /// whether the driver must attend to it.
    #[inline(always)]
    pub(crate) fn send(
        &self,
        id: AmId,
        head: &[u8],
        payload: &[u8],
        sent: &Counter,
    ) -> Option<bool> {
        let (to, len) = (self.next.get(), head.len() + payload.len());
        if to.addr() + len >= self.end.get() {
            cold_path();
            return None;
        }
        sent.add(1);
        // SAFETY: the message fits, so the window is open, and its driver vouches for the memory and
        // for `commit`.
        unsafe {
            copy_end_first(payload, to.add(head.len()));
            ptr::copy_nonoverlapping(head.as_ptr(), to, head.len());
            let (commit, context) = self.commit.get();
            Some(commit(&self.next, len, id, context) != 0)
        }
    }
}

/// An interface's windows.
pub(crate) struct SendWindows {
    /// How many reasons there are for no endpoint to use its window.
    blocks: Cell<u32>,
    /// A message that is shorter than this may use a window. It is zero while they are blocked, and
    /// for a driver that has none.
    limit: Cell<usize>,
    max_short: usize,
    is_enabled: Cell<bool>,
    by_index: RefCell<Vec<Rc<Window>>>,
    /// For endpoints that have none.
    closed: Rc<Window>,
}

impl SendWindows {
    pub(crate) fn new(max_short: usize) -> Self {
        Self {
            blocks: Cell::new(1),
            limit: Cell::new(0),
            max_short,
            is_enabled: Cell::new(false),
            by_index: RefCell::default(),
            closed: Window::closed(None),
        }
    }

    pub(super) fn enable(&self) {
        if !self.is_enabled.replace(true) {
            self.set_blocked(false);
        }
    }

    /// Makes the window of a new endpoint, if the driver uses windows.
    pub(crate) fn add(&self, endpoint: EndpointId) {
        if self.is_enabled.get() {
            let (windows, index) = (&mut *self.by_index.borrow_mut(), endpoint.index as usize);
            windows.resize(windows.len().max(index + 1), self.closed());
            windows[index] = Window::closed(Some(endpoint));
        }
    }

    pub(crate) fn of(&self, endpoint: EndpointId) -> Rc<Window> {
        let windows = self.by_index.borrow();
        let own = (windows.get(endpoint.index as usize)).filter(|it| it.owner == Some(endpoint));
        Rc::clone(own.unwrap_or(&self.closed))
    }

    pub(super) fn closed(&self) -> Rc<Window> {
        Rc::clone(&self.closed)
    }

    /// Whether a message of `len` bytes may use a window now.
    #[inline(always)]
    pub(crate) fn admit(&self, len: usize) -> bool {
        len < self.limit.get()
    }

    /// Adds a reason to keep every endpoint off its window, or takes one away.
    #[inline]
    pub(crate) fn set_blocked(&self, blocked: bool) {
        (self.blocks).update(|blocks| if blocked { blocks + 1 } else { blocks - 1 });
        (self.limit).set(if self.blocks.get() == 0 {
            self.max_short + 1
        } else {
            0
        });
    }

    /// Keeps every endpoint off its window for as long as the guard lives.
    #[inline]
    pub(crate) fn block(&self) -> impl Drop {
        self.set_blocked(true);
        scopeguard::guard((), |()| self.set_blocked(false))
    }
}
