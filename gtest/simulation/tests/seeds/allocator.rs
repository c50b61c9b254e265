//! An allocator that shows leaks, and keeps addresses from changing a run.
#![allow(unsafe_code)]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

thread_local!(static IN_USE: Cell<usize> = const { Cell::new(0) });

/// The bytes that this thread has allocated, less those that it has freed.
pub(crate) fn in_use() -> usize {
    IN_USE.get()
}

/// ucp pads a fragment by its source's place in a cache line, and halves a long single copy at a
/// page's edge. A seed can be replayed only if those places are the same each time.
fn aligned(layout: Layout) -> Layout {
    match (layout.align(), layout.size()) {
        (1, 0x8000..) => layout.align_to(4096).unwrap_or(layout),
        (1, _) => layout.align_to(64).unwrap_or(layout),
        _ => layout,
    }
}

struct Aligning;

#[global_allocator]
static ALLOCATOR: Aligning = Aligning;

// SAFETY: a block is allocated and freed by the system with the same layout, which covers the caller's.
unsafe impl GlobalAlloc for Aligning {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        IN_USE.set(IN_USE.get().wrapping_add(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(aligned(layout)) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        IN_USE.set(IN_USE.get().wrapping_sub(layout.size()));
        // SAFETY: the caller's promises are passed on.
        unsafe { System.dealloc(block, aligned(layout)) }
    }
}
