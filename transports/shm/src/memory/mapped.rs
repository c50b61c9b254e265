//! Rings and bells, laid over memory files.
#![allow(unsafe_code)]

use std::{
    ops::Deref,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
    sync::atomic::AtomicU64,
};

use ucrux_ucs::sys::{Mapping, page_size};
use ucrux_uct::SetupError;

use super::file;
use crate::ring::{ALIGNMENT, Bell, Control, Geometry, Medium};

/// The records follow the control words in the same page, so a quiet ring takes only that one.
const RECORDS: usize = size_of::<Control<AtomicU64>>();

pub(crate) struct RingMemory {
    /// Turns a position into an aligned offset among the records.
    mask: u64,
    mapping: Mapping,
    geometry: Geometry,
}

impl RingMemory {
    pub(crate) fn create(geometry: Geometry) -> Result<(Self, OwnedFd), SetupError> {
        let file = file::create(c"ucrux-ring", Self::size(geometry))?;
        Ok((Self::map(file.as_fd(), geometry)?, file))
    }

    pub(crate) fn map(file: BorrowedFd<'_>, geometry: Geometry) -> Result<Self, SetupError> {
        Ok(Self {
            mask: geometry.capacity() - ALIGNMENT,
            mapping: file::map(file, 0, Self::size(geometry))?,
            geometry,
        })
    }

    fn size(geometry: Geometry) -> usize {
        (RECORDS + geometry.storage()).next_multiple_of(page_size())
    }

    /// Where the record at `position` starts.
    #[inline]
    pub(crate) fn record(&self, position: u64) -> *mut u8 {
        let offset = RECORDS + (position & self.mask) as usize;
        self.mapping.start().as_ptr().wrapping_add(offset)
    }

    /// The payload of the record at `position`. It is inside the mapping if `offset` comes from the
    /// ring, and `len` is at most the geometry's longest message.
    #[inline]
    pub(crate) fn payload(&self, position: u64, offset: usize, len: usize) -> *mut [u8] {
        debug_assert!(len <= self.geometry.max_message());
        let start = self.record(position).wrapping_add(offset);
        ptr::slice_from_raw_parts_mut(start, len)
    }

    /// Frees every page but the first. They read as zero afterwards, which means "no record".
    ///
    /// # Safety
    ///
    /// The consumer must have released every record.
    pub(crate) unsafe fn discard_records(&self) {
        // SAFETY: no payload is lent, as the caller vouches. On failure the pages simply stay.
        let _ = unsafe { self.mapping.discard(page_size()..self.mapping.size()) };
    }
}

impl Medium for RingMemory {
    type Word = AtomicU64;

    #[inline]
    fn geometry(&self) -> Geometry {
        self.geometry
    }

    #[inline]
    fn control(&self) -> &Control<AtomicU64> {
        // SAFETY: the mapping is page-aligned and starts with these atomics; any bits are valid.
        unsafe { self.mapping.start().cast().as_ref() }
    }

    #[inline]
    fn header(&self, position: u64) -> &AtomicU64 {
        // SAFETY: the mask keeps the word aligned and inside the mapping. The protocol orders each
        // use of it as a header against its uses as payload.
        unsafe { AtomicU64::from_ptr(self.record(position).cast()) }
    }

    /// Zeroing whole lines takes fewer stores than zeroing each header's place.
    fn clear(&self, from: u64, to: u64) {
        let turn = to.min(self.geometry.end_of_lap(from));
        for (from, to) in [(from, turn), (turn, to)] {
            let len = (to - from).min(self.geometry.capacity());
            // SAFETY: the stretch lies within one lap, and the consumer has released it.
            unsafe { self.record(from).write_bytes(0, len as usize) };
        }
    }
}

pub(crate) struct BellMemory(Mapping);

impl BellMemory {
    pub(crate) fn create() -> Result<(Self, OwnedFd), SetupError> {
        let file = file::create(c"ucrux-bell", page_size())?;
        Ok((Self::map(file.as_fd())?, file))
    }

    pub(crate) fn map(file: BorrowedFd<'_>) -> Result<Self, SetupError> {
        file::map(file, 0, size_of::<Bell<AtomicU64>>()).map(Self)
    }
}

impl Deref for BellMemory {
    type Target = Bell<AtomicU64>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        // SAFETY: the mapping is page-aligned and holds these atomics; any bits are valid.
        unsafe { self.0.start().cast().as_ref() }
    }
}
