//! Messages on their way from a driver to their handlers.
#![allow(unsafe_code)]

use std::{cell::Cell, ptr};

use ucrux_ucs::racy::{LINE, prefetch_for_read};

use crate::{AmId, Message};

const CAPACITY: usize = 256;
/// From this length on, a message of a run is fetched while the one before it is handled. The
/// processor's own prefetcher does better with shorter ones.
const PREFETCHED_FROM: usize = 512;
/// A page and a header. By then the processor's own prefetcher has caught up.
const MAX_PREFETCHED: usize = 4096 + LINE;

/// Evenly spaced messages of one id and length; often just one.
#[derive(Clone, Copy, Debug)]
struct Run {
    start: *const u8,
    len: u32,
    stride: u32,
    count: u16,
    id: AmId,
}

/// A batch of arrived messages, left where they arrived. A driver's poll gets it empty.
#[derive(Debug)]
pub struct Inbox {
    /// The runs from here up to `filled` have yet to be delivered.
    next: usize,
    filled: usize,
    delivered: usize,
    runs: [Run; CAPACITY],
}

impl Inbox {
    /// How many pushes it takes.
    #[doc(hidden)]
    pub const CAPACITY: usize = CAPACITY;

    pub(crate) fn new() -> Self {
        let blank = Run {
            start: ptr::null(),
            len: 0,
            stride: 0,
            count: 0,
            id: AmId::new(0),
        };
        Self {
            next: 0,
            filled: 0,
            delivered: 0,
            runs: [blank; CAPACITY],
        }
    }

    /// How many more pushes it takes.
    #[inline]
    pub fn room(&self) -> usize {
        CAPACITY - self.filled
    }

    /// Adds a message of under 4 GiB.
    ///
    /// # Safety
    ///
    /// `bytes` must stay valid and unchanged until the driver's
    /// [`finish_poll`](super::IfaceDriver::finish_poll), next poll, tick, arming or drop,
    /// whichever comes first. Handlers run meanwhile, and through them its other methods may be called.
    ///
    /// # Panics
    ///
    /// If there is no [`room`](Self::room).
    #[inline]
    pub unsafe fn push(&mut self, id: AmId, bytes: *const [u8]) {
        // SAFETY: the caller vouches for the one message.
        unsafe { self.push_run(id, bytes, 0, 1) }
    }

    /// Adds `count` messages like `first`, each `stride` bytes after the one before.
    ///
    /// # Safety
    ///
    /// As for [`push`](Self::push), for each message.
    #[inline]
    #[doc(hidden)]
    pub unsafe fn push_run(&mut self, id: AmId, first: *const [u8], stride: usize, count: u16) {
        self.runs[self.filled] = Run {
            start: first.cast(),
            len: first.len() as u32,
            stride: stride as u32,
            count,
            id,
        };
        self.filled += 1;
    }

    /// Whether it holds no batch, not even one that was delivered and is yet to be settled.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.filled == 0
    }

    /// The id of the next message to deliver.
    #[inline]
    pub(crate) fn next_id(&self) -> Option<AmId> {
        (self.next < self.filled).then(|| self.runs[self.next % CAPACITY].id)
    }

    /// Gives `handler` the messages of the next run until `stop` is set. A message counts as
    /// delivered even if the handler panics.
    #[inline(always)]
    pub(crate) fn deliver_run(&mut self, stop: &Cell<bool>, handler: &mut impl FnMut(Message<'_>)) {
        let run = self.runs[self.next % CAPACITY];
        let (len, stride) = (run.len as usize, run.stride as usize);
        if run.count == 1 {
            self.advance(1, stride);
            // SAFETY: `push` demands that the bytes stay until the driver is polled, ticked, armed, told
            // to finish or dropped. The core does each only with the inbox empty.
            return handler(Message(unsafe {
                std::slice::from_raw_parts(run.start, len)
            }));
        }
        // A long message is handled alone, so that the loop for short ones has nothing to decide.
        let count = if len >= PREFETCHED_FROM {
            prefetch(run.start.wrapping_add(stride), len);
            1
        } else {
            run.count
        };
        let mut start = run.start;
        // It also runs if the handler panics.
        let mut taken = scopeguard::guard(0, |taken| self.advance(taken, stride));
        loop {
            *taken += 1;
            // SAFETY: as above.
            handler(Message(unsafe { std::slice::from_raw_parts(start, len) }));
            if *taken == count || stop.get() {
                break;
            }
            start = start.wrapping_add(stride);
        }
    }

    #[inline(always)]
    fn advance(&mut self, taken: u16, stride: usize) {
        let run = &mut self.runs[self.next % CAPACITY];
        if taken < run.count {
            run.count -= taken;
            run.start = run.start.wrapping_add(usize::from(taken) * stride);
        } else {
            self.next += 1;
        }
        self.delivered += usize::from(taken);
    }

    /// Empties the inbox if its batch is over, and returns how many messages were delivered since the
    /// last call.
    #[inline]
    pub(crate) fn settle(&mut self) -> usize {
        if self.next == self.filled {
            (self.next, self.filled) = (0, 0);
        }
        std::mem::take(&mut self.delivered)
    }
}

#[inline(never)]
fn prefetch(message: *const u8, len: usize) {
    for offset in (0..len.min(MAX_PREFETCHED)).step_by(LINE) {
        prefetch_for_read(message.wrapping_add(offset));
    }
}
