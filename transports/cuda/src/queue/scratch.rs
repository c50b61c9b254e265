//! Pinned room for the lists and the buffered bytes of operations in flight.
#![allow(unsafe_code)]

use std::mem::MaybeUninit;

use crate::driver::{
    Context, Runtime,
    api::{HOST_PORTABLE_AND_MAPPED, Status, output},
};

/// The most that one operation takes.
pub(super) const MAX_TAKE: usize = 512 << 10;
const CAPACITY: usize = 8 * MAX_TAKE;

/// A ring, given back in the order in which it was taken. Positions only grow.
pub(super) struct Scratch {
    runtime: &'static Runtime,
    /// The context in which it was allocated, and its address; nothing until first needed.
    pages: Option<(Context, u64)>,
    taken: usize,
    returned: usize,
}

impl Scratch {
    pub(super) fn new(runtime: &'static Runtime) -> Self {
        Self {
            runtime,
            pages: None,
            taken: 0,
            returned: 0,
        }
    }

    /// Whether any operation would fit, even after skipping the ring's end.
    pub(super) fn has_room(&self) -> bool {
        self.taken - self.returned + 2 * MAX_TAKE <= CAPACITY
    }

    /// `len` bytes, aligned to 64.
    pub(super) fn take(
        &mut self,
        gpu: usize,
        len: usize,
    ) -> Result<&mut [MaybeUninit<u8>], Status> {
        assert!(len <= MAX_TAKE && self.has_room());
        let (_, start) = match self.pages {
            Some(pages) if self.runtime.is_alive(pages.0) => pages,
            _ => {
                let entered = self.runtime.enter(gpu)?;
                let (allocate, flags) = (self.runtime.api.allocate_host, HOST_PORTABLE_AND_MAPPED);
                // SAFETY: the call stores one address.
                let start = output(|start| unsafe { allocate(start, CAPACITY, flags) })?;
                *self.pages.insert((entered.context, start))
            }
        };
        if self.taken % CAPACITY + len > CAPACITY {
            self.taken = self.taken.next_multiple_of(CAPACITY);
        }
        let start = std::ptr::with_exposed_provenance_mut(start as usize + self.taken % CAPACITY);
        self.taken += len.next_multiple_of(64);
        // SAFETY: the range lies in the ring, and what used it before was given back.
        Ok(unsafe { std::slice::from_raw_parts_mut(start, len) })
    }

    pub(super) fn position(&self) -> usize {
        self.taken
    }

    /// Gives back all that was taken before `position`.
    pub(super) fn return_up_to(&mut self, position: usize) {
        self.returned = position;
    }

    /// Gives back all that was taken after `position`, for an operation that was not started.
    pub(super) fn rewind(&mut self, position: usize) {
        self.taken = position;
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if let Some((context, start)) = self.pages
            && let Some(_entered) = self.runtime.reenter(context)
        {
            // SAFETY: the queue has waited for its streams.
            let _ = unsafe { (self.runtime.api.free_host)(start) };
        }
    }
}
