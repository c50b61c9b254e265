//! Two private pages that every copy by a peer has to touch.
#![allow(unsafe_code)]

use std::{
    io, ptr,
    sync::atomic::{AtomicU64, Ordering, fence},
};

use rustix::mm::{self, Advice, MapFlags, MprotectFlags, ProtFlags};

use crate::{
    SetupError,
    sys::{Origin, page_size, random_secret},
};

/// Where the peer's system call writes its number, before and after the bytes.
pub(super) const BEGUN: u64 = 0;
pub(super) const ENDED: u64 = 8;

/// The offset of the page that [`Door::shut`] makes inaccessible.
pub(super) fn gate() -> u64 {
    page_size() as u64
}

#[derive(Debug)]
pub(super) struct Door {
    address: usize,
    origin: Origin,
}

impl Door {
    /// Maps the pages at a random address, in the quarter of the address space that allocators
    /// leave empty. So a late copy finds nothing there, in this process or in one that has its id.
    pub(super) fn open() -> Result<Self, SetupError> {
        let failed =
            |error: io::Error| SetupError::os("map a door for cross-process copies", error);
        let (len, origin) = (2 * page_size(), Origin::current());
        let quarter = (&raw const len).addr().next_power_of_two() / 4;
        for _ in 0..4 {
            let wanted = quarter + random_secret()? as usize % quarter / len * len;
            let (hint, rights) = (
                ptr::without_provenance_mut(wanted),
                ProtFlags::READ | ProtFlags::WRITE,
            );
            // SAFETY: the address is only a hint, so no existing memory is replaced.
            let start = unsafe { mm::mmap_anonymous(hint, len, rights, MapFlags::PRIVATE) };
            let start = start.map_err(|error| failed(error.into()))?;
            let address = start.expose_provenance();
            let door = Self { address, origin };
            if address == wanted {
                // SAFETY: the advice covers these pages alone, and changes nothing in this process.
                let advised = unsafe { mm::madvise(start, len, Advice::LinuxDontFork) };
                return advised.map(|()| door).map_err(|error| failed(error.into()));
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

    fn at(&self, offset: u64) -> *mut std::ffi::c_void {
        ptr::with_exposed_provenance_mut(self.address + offset as usize)
    }

    /// Makes every copy fail that has not passed the gate. Returns the number of the last write
    /// that may have.
    pub(super) fn shut(&self) -> u64 {
        // SAFETY: the page is ours, and this process never touches it.
        let shut = unsafe { mm::mprotect(self.at(gate()), page_size(), MprotectFlags::empty()) };
        if shut.is_err() {
            // At the limit on mappings one cannot be split, but its end can still be cut off.
            // SAFETY: as above; and nothing else is mapped here before the drop unmaps the rest.
            let _ = unsafe { mm::munmap(self.at(gate()), page_size()) };
        }
        fence(Ordering::SeqCst);
        self.word(BEGUN).load(Ordering::Acquire)
    }

    /// Whether the write with this number has begun and not ended. A later one is of no concern,
    /// and may stay signed in for as long as the peer is paused, since the gate cuts it short.
    pub(super) fn is_in_use_by(&self, write: u64) -> bool {
        let shows = |offset| self.word(offset).load(Ordering::Acquire) == write;
        shows(BEGUN) && !shows(ENDED)
    }

    pub(super) fn word(&self, offset: u64) -> &AtomicU64 {
        // SAFETY: the words are aligned, and mapped until the drop.
        unsafe { AtomicU64::from_ptr(self.at(offset).cast()) }
    }
}

impl Drop for Door {
    fn drop(&mut self) {
        if !self.is_inherited() {
            // SAFETY: the pages are ours, and no reference to them outlives a call.
            let _ = unsafe { mm::munmap(self.at(0), 2 * page_size()) };
        }
    }
}
