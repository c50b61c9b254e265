//! Private pages that a peer's cross-process copies read and write.
#![allow(unsafe_code)]

use std::{ffi::c_void, io, ptr, sync::atomic::AtomicU64};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};
use ucrux_ucs::sys::{Origin, page_size, random_secret};
use ucrux_uct::SetupError;

/// They lie at a random address, in the quarter of the address space that allocators leave empty.
/// So a late copy finds nothing there, in this process or in one that has taken over its id.
#[derive(Debug)]
pub(super) struct Pages {
    address: usize,
    len: usize,
    origin: Origin,
}

impl Pages {
    /// Maps `len` zeroed bytes, which take memory only once they are touched.
    pub(super) fn map(len: usize) -> Result<Self, SetupError> {
        let failed = |error: io::Error| SetupError::os("map pages for cross-process copies", error);
        let quarter = (&raw const len).addr().next_power_of_two() / 4;
        for _ in 0..4 {
            let wanted = quarter + random_secret()? as usize % quarter / page_size() * page_size();
            let (hint, rights, flags) = (
                ptr::without_provenance_mut(wanted),
                ProtFlags::READ | ProtFlags::WRITE,
                MapFlags::PRIVATE | MapFlags::NORESERVE,
            );
            // SAFETY: the address is only a hint, so no existing memory is replaced.
            let start = unsafe { mm::mmap_anonymous(hint, len, rights, flags) };
            let start = start.map_err(|error| failed(error.into()))?;
            let pages = Self {
                address: start.expose_provenance(),
                len,
                origin: Origin::current(),
            };
            if pages.address == wanted {
                // SAFETY: the advice covers these pages alone, and changes nothing in this process.
                let advised = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
                return advised.map(|()| pages).map_err(|it| failed(it.into()));
            }
        }
        Err(failed(io::ErrorKind::AddrInUse.into()))
    }

    pub(super) fn address(&self) -> u64 {
        self.address as u64
    }

    /// A forked child does not have the pages.
    pub(super) fn is_inherited(&self) -> bool {
        self.origin.is_inherited()
    }

    fn at(&self, offset: usize) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address + offset)
    }

    /// The word at `offset`, which must not be in a page that was [sealed](Self::seal_last).
    pub(super) fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < self.len && offset.is_multiple_of(size_of::<u64>()));
        // SAFETY: the word is aligned, and mapped until the drop.
        unsafe { AtomicU64::from_ptr(self.at(offset).cast()) }
    }

    /// Makes the last page inaccessible.
    pub(super) fn seal_last(&self) {
        let last = self.at(self.len - page_size());
        // SAFETY: the page is ours, and this process never touches it.
        if unsafe { mm::mprotect(last, page_size(), MprotectFlags::empty()) }.is_err() {
            // At the limit on mappings one cannot be split, but its end can still be cut off.
            // SAFETY: as above; and nothing else is mapped here before the drop unmaps the rest.
            let _ = unsafe { mm::munmap(last, page_size()) };
        }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the pages are ours, and no reference to them outlives `self`.
            let _ = unsafe { mm::munmap(self.at(0), self.len) };
        }
    }
}
