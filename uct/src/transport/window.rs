//! Short sends that are written straight into a driver's memory.
//!
//! Between cores the cost of a short send is its stores, which all wait behind the one that misses
//! the cache. A call through the driver makes about twenty; this makes five.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, UnsafeCell},
    ptr,
};

use ucrux_ucs::{copy_short, racy};

use super::{EndpointId, Host};
use crate::AmId;

/// The longest reply whose cache lines are all fetched ahead.
const MAX_PREFETCHED_REPLY: usize = 1024;
/// No endpoint has this id, since generations start at one.
const NOBODY: u64 = 0;

/// Publishes the `len` bytes that were just written at `next` as a message for `id`, and moves
/// `next` to where the following message's bytes go. `context` is what the window was opened with.
/// Returns whether the core must call [`attend`](super::IfaceDriver::attend).
#[doc(hidden)]
pub type Commit = unsafe fn(next: &Cell<*mut u8>, len: usize, id: AmId, context: *const ()) -> bool;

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
        let iface = &*self.host.0;
        if iface.is_gate_open(self.endpoint) {
            let start = room.cast::<u8>();
            let window = Window {
                owner: self.endpoint.to_bits(),
                next: Cell::new(start),
                end: Cell::new(start.addr() + room.len()),
                commit,
                context,
                start: Cell::new(start),
                last_reply: Cell::new(start),
            };
            iface.windows.set(self.endpoint, window);
        }
    }

    /// Whether nothing was written since it was opened.
    #[inline]
    pub fn is_unused(&self) -> bool {
        let is_unused = |window: &Window| window.next == window.start;
        (self.host.0.windows.with(self.endpoint, is_unused)).unwrap_or(true)
    }

    /// Closes the window, and returns how far its commits have moved since it was opened.
    #[inline]
    pub fn close(&self) -> usize {
        let close = |window: &Window| {
            let next = window.next.get();
            window.end.set(0);
            next.addr() - window.start.replace(next).addr()
        };
        (self.host.0.windows.with(self.endpoint, close)).unwrap_or(0)
    }
}

impl Drop for SendWindow {
    fn drop(&mut self) {
        self.close();
    }
}

#[repr(align(64))]
struct Window {
    owner: u64,
    next: Cell<*mut u8>,
    /// The address after the room, or zero while the window is closed.
    end: Cell<usize>,
    commit: Commit,
    context: *const (),
    start: Cell<*mut u8>,
    /// What `next` was when a reply was last expected.
    last_reply: Cell<*mut u8>,
}

impl Window {
    fn unused() -> Self {
        Self {
            owner: NOBODY,
            next: Cell::new(ptr::null_mut()),
            end: Cell::new(0),
            commit: |_, _, _, _| false,
            context: ptr::null(),
            start: Cell::new(ptr::null_mut()),
            last_reply: Cell::new(ptr::null_mut()),
        }
    }
}

/// An interface's windows, by endpoint index. It stays empty if the driver opens none.
#[derive(Default)]
pub(crate) struct SendWindows {
    /// How many reasons there are for no endpoint to use its window.
    blocks: Cell<u32>,
    /// Borrowed only by `set` and `with`, neither of which runs code that could call them.
    windows: UnsafeCell<Vec<Window>>,
}

impl SendWindows {
    fn set(&self, endpoint: EndpointId, window: Window) {
        // SAFETY: see the field.
        let windows = unsafe { &mut *self.windows.get() };
        let index = endpoint.index as usize;
        if windows.len() <= index {
            windows.resize_with(index + 1, Window::unused);
        }
        windows[index] = window;
    }

    #[inline(always)]
    fn with<R>(&self, endpoint: EndpointId, action: impl FnOnce(&Window) -> R) -> Option<R> {
        // SAFETY: see the field.
        let window = unsafe { &*self.windows.get() }.get(endpoint.index as usize)?;
        (window.owner == endpoint.to_bits()).then(|| action(window))
    }

    /// Keeps an endpoint off its window until that is opened again.
    pub(crate) fn bar(&self, endpoint: EndpointId) {
        self.with(endpoint, |window| window.end.set(0));
    }

    /// Fetches the lines that the endpoint's next message goes in, if it has sent since the last
    /// call. The message is taken to be as long as what it sent.
    #[inline]
    pub(crate) fn expect_reply(&self, endpoint: EndpointId) {
        self.with(endpoint, |window| {
            let next = window.next.get();
            let len = next.addr() - window.last_reply.replace(next).addr();
            if len > 0 {
                racy::prefetch_for_write(next);
            }
            if (racy::LINE / 2 + 1..=MAX_PREFETCHED_REPLY).contains(&len) {
                for end in (racy::LINE..len + racy::LINE).step_by(racy::LINE) {
                    racy::prefetch_for_write(next.wrapping_add(end.min(len - 9)));
                }
            }
        });
    }

    /// Adds a reason to keep every endpoint off its window, or takes one away.
    #[inline]
    pub(crate) fn set_blocked(&self, blocked: bool) {
        (self.blocks).update(|blocks| if blocked { blocks + 1 } else { blocks - 1 });
    }

    /// Keeps every endpoint off its window for as long as the guard lives.
    #[inline]
    pub(crate) fn block(&self) -> impl Drop {
        self.set_blocked(true);
        scopeguard::guard((), |()| self.set_blocked(false))
    }

    /// Sends `head` and `payload` as one message, if the endpoint's window has room. Tells whether
    /// the driver must attend to it.
    #[inline(always)]
    pub(crate) fn send(
        &self,
        endpoint: EndpointId,
        id: AmId,
        head: &[u8],
        payload: &[u8],
    ) -> Option<bool> {
        let len = head.len() + payload.len();
        self.with(
            endpoint,
            #[inline(always)]
            |window| {
                let to = window.next.get();
                if to.addr() + len >= window.end.get() || self.blocks.get() != 0 {
                    return None;
                }
                // SAFETY: the message fits, so the window is open, and its driver vouches for the
                // memory and for `commit`.
                unsafe {
                    copy_short(payload, to.add(head.len()));
                    ptr::copy_nonoverlapping(head.as_ptr(), to, head.len());
                    Some((window.commit)(&window.next, len, id, window.context))
                }
            },
        )?
    }
}
