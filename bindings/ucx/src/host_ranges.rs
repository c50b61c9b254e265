//! Addresses that no GPU's memory can have. Asking CUDA's driver takes longer than a short send does.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    sync::atomic::{AtomicUsize, Ordering},
};

use ucrux_ucs::sys::unmaps::area_around;

// SAFETY: it is a word, which glibc keeps for as long as the process.
unsafe extern "C" {
    /// The heap's end. `sbrk` gives the same, but a call would cost each send a stack frame.
    #[link_name = "__curbrk"]
    safe static PROGRAM_BREAK: AtomicUsize;
}

/// The heap and the main thread's stack, where most short buffers are.
#[derive(Clone)]
pub(crate) struct HostRanges {
    heap_start: usize,
    main_stack: Range<usize>,
}

impl HostRanges {
    pub(crate) const NONE: Self = Self {
        heap_start: usize::MAX,
        main_stack: 0..0,
    };

    pub(crate) fn find() -> Self {
        // SAFETY: the call has no conditions.
        let on_main_stack = unsafe { libc::getauxval(libc::AT_RANDOM) } as usize;
        let heap = area_around(PROGRAM_BREAK.load(Ordering::Relaxed).wrapping_sub(1));
        Self {
            heap_start: heap.map_or(usize::MAX, |it| it.start),
            main_stack: area_around(on_main_stack).unwrap_or_default(),
        }
    }

    #[inline(always)]
    pub(crate) fn contains(&self, address: *const u8) -> bool {
        let heap = self.heap_start..PROGRAM_BREAK.load(Ordering::Relaxed);
        self.main_stack.contains(&address.addr()) || heap.contains(&address.addr())
    }
}

#[cfg(test)]
mod tests {
    use ucrux_ucs::sys::Mapping;

    use super::*;

    #[test]
    fn the_heap_and_the_main_stack_are_known_and_a_mapping_is_not() {
        let (ranges, mapping) = (HostRanges::find(), Mapping::anonymous(4096).unwrap());
        // SAFETY: neither call changes anything.
        let (name, end) = unsafe { (libc::getauxval(libc::AT_EXECFN), libc::sbrk(0).addr()) };
        let asked = [name as usize, end - 1, end, mapping.start().addr().get()];
        let known = |ranges: &HostRanges| asked.map(|it| ranges.contains(it as *const u8));
        assert_eq!(known(&ranges), [true, true, false, false]);
        assert_eq!(known(&HostRanges::NONE), [false; 4]);
    }
}
