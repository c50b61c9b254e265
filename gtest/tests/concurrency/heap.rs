//! Watching the heap of one thread.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

/// The sizes of the tests' buffers, eager and rendezvous, which nothing else allocates.
pub(crate) const SHORT: usize = 1_009;
pub(crate) const LONG: usize = 600_011;

thread_local! {
    static BUFFERS: Cell<isize> = const { Cell::new(0) };
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
}

/// How many more buffers of those sizes this thread has allocated than it has freed.
pub(crate) fn live_buffers() -> isize {
    BUFFERS.get()
}

pub(crate) fn allocations() -> usize {
    ALLOCATIONS.get()
}

struct Watched;

#[global_allocator]
static ALLOCATOR: Watched = Watched;

fn is_buffer(layout: Layout) -> isize {
    matches!(layout.size(), SHORT | LONG).into()
}

// SAFETY: every call goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Watched {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        BUFFERS.set(BUFFERS.get() + is_buffer(layout));
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        BUFFERS.set(BUFFERS.get() - is_buffer(layout));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, layout) }
    }
}
