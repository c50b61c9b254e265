//! An owned range of the address space.
#![allow(unsafe_code)]

use std::{
    io,
    num::NonZeroUsize,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
};

use rustix::{
    io::Errno,
    mm::{self, Advice, MapFlags, MprotectFlags, MremapFlags, ProtFlags},
};

use super::Origin;
use crate::{Error, SetupError, racy};

const READ_WRITE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);

/// The size of a page, in bytes.
pub fn page_size() -> usize {
    rustix::param::page_size()
}

fn placement(address: Option<NonZeroUsize>, flags: MapFlags) -> (*mut std::ffi::c_void, MapFlags) {
    match address {
        Some(at) => (
            ptr::without_provenance_mut(at.get()),
            flags | MapFlags::FIXED_NOREPLACE,
        ),
        None => (ptr::null_mut(), flags),
    }
}

/// Readable and writable pages, unmapped on drop. They become resident when first touched.
#[derive(Debug)]
pub struct Mapping {
    start: NonNull<u8>,
    len: usize,
    /// Set for a shared mapping, which a forked child does not have.
    only_in: Option<Origin>,
}

// SAFETY: a mapping gives out only raw pointers, and belongs to no thread.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// Maps `len` private, zeroed bytes.
    pub fn anonymous(len: usize) -> io::Result<Self> {
        Self::anonymous_at(None, len)
    }

    /// Like [`anonymous`](Self::anonymous), at `address` if there is one. That fails with `EEXIST`
    /// if anything is mapped there.
    pub fn anonymous_at(address: Option<NonZeroUsize>, len: usize) -> io::Result<Self> {
        let (wanted, flags) = placement(address, MapFlags::PRIVATE);
        // SAFETY: with these flags no existing memory is replaced.
        let start = unsafe { mm::mmap_anonymous(wanted, len, READ_WRITE, flags) }?;
        Self::own(start, len, None).if_at(address)
    }

    /// Maps `len` bytes of `file` from `offset`, shared with other processes but not with forked
    /// children. Touching bytes past the file's end raises SIGBUS, so check its size and seals.
    pub fn shared(file: BorrowedFd<'_>, offset: u64, len: usize) -> io::Result<Self> {
        Self::shared_at(None, file, offset, len)
    }

    /// Like [`shared`](Self::shared), placed as by [`anonymous_at`](Self::anonymous_at).
    pub fn shared_at(
        address: Option<NonZeroUsize>,
        file: BorrowedFd<'_>,
        offset: u64,
        len: usize,
    ) -> io::Result<Self> {
        let (wanted, flags) = placement(address, MapFlags::SHARED);
        // SAFETY: with these flags no existing memory is replaced.
        let start = unsafe { mm::mmap(wanted, len, READ_WRITE, flags, file, offset) }?;
        let mapping = Self::own(start, len, Some(Origin::current())).if_at(address)?;
        // SAFETY: the advice covers this mapping alone, and changes nothing in this process.
        unsafe { mm::madvise(start, len, Advice::LinuxDontFork) }?;
        Ok(mapping)
    }

    fn own(start: *mut std::ffi::c_void, len: usize, only_in: Option<Origin>) -> Self {
        Self {
            start: NonNull::new(start.cast()).expect("mmap does not pick address zero"),
            len,
            only_in,
        }
    }

    /// Valgrind takes a fixed address for a hint.
    fn if_at(self, address: Option<NonZeroUsize>) -> io::Result<Self> {
        match address.is_none_or(|address| address == self.start.addr()) {
            true => Ok(self),
            false => Err(Errno::EXIST.into()),
        }
    }

    /// The error for a user whose `len` bytes could not be mapped at `address`.
    pub fn explain_failure_at(address: NonZeroUsize, len: usize, error: io::Error) -> SetupError {
        let action = format!("allocate {len} bytes at {address:#x}");
        let (kind, fix) = match Errno::from_io_error(&error) {
            Some(Errno::EXIST) => (
                Error::Busy,
                "something is mapped there; choose another address",
            ),
            Some(Errno::INVAL) => (
                Error::InvalidArgument,
                "ask for some bytes at the start of a page",
            ),
            _ => return SetupError::os(action, error),
        };
        SetupError::new(kind, format_args!("cannot {action}: {fix}"))
    }

    /// The first byte, which is page-aligned.
    #[inline]
    pub fn start(&self) -> NonNull<u8> {
        self.start
    }

    /// The length in bytes.
    #[inline]
    pub fn size(&self) -> usize {
        self.len
    }

    /// Whether it was made by [`shared`](Self::shared).
    pub fn is_shared(&self) -> bool {
        self.only_in.is_some()
    }

    /// Makes every write to it fault.
    ///
    /// # Safety
    ///
    /// It must not be made into anything that promises writable bytes.
    pub unsafe fn make_read_only(&self) -> io::Result<()> {
        // SAFETY: the pages are ours, and the caller vouches for their use.
        Ok(unsafe { mm::mprotect(self.start.as_ptr().cast(), self.len, MprotectFlags::READ) }?)
    }

    /// Replaces the pages with a private copy at the same address, out of other processes' reach.
    ///
    /// # Safety
    ///
    /// No reference into the mapping may be alive.
    pub unsafe fn make_private(&self) -> io::Result<()> {
        let copy = Self::anonymous(self.len)?;
        let (shared, private) = (self.start.as_ptr(), copy.start.as_ptr());
        // SAFETY: both mappings are `len` bytes long. The move replaces only our own pages, and
        // does so in one step, so other threads never meet a hole.
        unsafe {
            racy::copy(shared, private, self.len);
            let flags = MremapFlags::MAYMOVE;
            mm::mremap_fixed(private.cast(), self.len, self.len, flags, shared.cast())?;
        }
        std::mem::forget(copy);
        Ok(())
    }

    /// Gives the pages of a shared mapping's byte `range` back to the system. They then read as
    /// zero, in every process.
    ///
    /// # Safety
    ///
    /// No process may hold a reference to non-atomic data in `range`.
    pub unsafe fn discard(&self, range: std::ops::Range<usize>) -> io::Result<()> {
        assert!(range.start <= range.end && range.end <= self.len);
        // SAFETY: the range is inside the mapping, and the caller vouches for its contents.
        unsafe {
            let start = self.start.as_ptr().add(range.start);
            Ok(mm::madvise(start.cast(), range.len(), Advice::LinuxRemove)?)
        }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // In a forked child the addresses may by now belong to something else.
        if self.only_in.is_some_and(Origin::is_inherited) {
            return;
        }
        // SAFETY: the range is ours, and pointers into it may not outlive `self`.
        let _ = unsafe { mm::munmap(self.start.as_ptr().cast(), self.len) };
    }
}
