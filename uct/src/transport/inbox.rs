//! Messages on their way from a driver to their handlers.
#![allow(unsafe_code)]

use std::ptr;

use crate::{AmId, Message};

const CAPACITY: usize = 256;

#[derive(Clone, Copy, Debug)]
struct Letter {
    start: *const u8,
    len: u32,
    id: AmId,
}

/// A batch of arrived messages, left where they arrived. A driver's poll gets it empty.
#[derive(Debug)]
pub struct Inbox {
    delivered: usize,
    filled: usize,
    letters: [Letter; CAPACITY],
}

impl Inbox {
    /// How many messages it holds when full.
    pub const CAPACITY: usize = CAPACITY;

    pub(crate) fn new() -> Self {
        let blank = Letter {
            start: ptr::null(),
            len: 0,
            id: AmId::new(0),
        };
        Self {
            delivered: 0,
            filled: 0,
            letters: [blank; CAPACITY],
        }
    }

    /// How many more messages fit.
    #[inline]
    pub fn room(&self) -> usize {
        CAPACITY - self.filled
    }

    /// Adds a message of under 4 GiB.
    ///
    /// # Safety
    ///
    /// `bytes` must stay valid and unchanged until the driver's
    /// [`finish_poll`](super::IfaceDriver::finish_poll), next poll or drop, whichever comes first.
    /// Handlers run meanwhile, and through them any other method of the driver may be called.
    ///
    /// # Panics
    ///
    /// If there is no [`room`](Self::room).
    #[inline]
    pub unsafe fn push(&mut self, id: AmId, bytes: *const [u8]) {
        self.letters[self.filled] = Letter {
            start: bytes.cast(),
            len: bytes.len() as u32,
            id,
        };
        self.filled += 1;
    }

    /// Whether it holds no batch, not even one that was delivered and is yet to be cleared.
    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.filled == 0
    }

    /// The id of the next message to deliver.
    #[inline]
    pub(crate) fn next_id(&self) -> Option<AmId> {
        (self.delivered < self.filled).then(|| self.letters[self.delivered % CAPACITY].id)
    }

    /// Takes the next message if it is for `id`. It counts as delivered even if its handler panics.
    #[inline]
    pub(crate) fn take_for(&mut self, id: AmId) -> Option<Message<'_>> {
        self.next_id().filter(|next| *next == id)?;
        let Letter { start, len, .. } = self.letters[self.delivered % CAPACITY];
        self.delivered += 1;
        // SAFETY: `push` demands that the bytes stay until the driver is polled, told to finish or
        // dropped. The core does each only with the inbox borrowed, and cleared.
        Some(Message(unsafe {
            std::slice::from_raw_parts(start, len as usize)
        }))
    }

    /// Empties the inbox, and returns how many messages were delivered.
    #[inline]
    pub(crate) fn clear(&mut self) -> usize {
        self.filled = 0;
        std::mem::take(&mut self.delivered)
    }
}
