//! Private pages that a peer's cross-process copies read and write.
#![allow(unsafe_code)]

use std::{ffi::c_void, io, ptr, sync::atomic::AtomicU64};

use rustix::mm::{self, Advice, MapFlags, ProtFlags};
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
                // SAFETY: the advice covers these pages alone, and changes no byte in this process.
                let advise = |advice| unsafe { mm::madvise(start, len, advice) };
                if len > page_size() {
                    // Few of them are touched, far apart. A kernel with no huge pages refuses this.
                    let _ = advise(Advice::LinuxNoHugepage);
                }
                let advised = advise(Advice::LinuxDontFork);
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

    fn start(&self) -> *mut c_void {
        ptr::with_exposed_provenance_mut(self.address)
    }

    pub(super) fn words(&self) -> &[AtomicU64] {
        // SAFETY: the pages are aligned, and mapped until the drop.
        unsafe { std::slice::from_raw_parts(self.start().cast(), self.len / size_of::<u64>()) }
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the pages are ours, and no reference to them outlives `self`.
            let _ = unsafe { mm::munmap(self.start(), self.len) };
        }
    }
}
