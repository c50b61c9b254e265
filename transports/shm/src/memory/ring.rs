//! A ring, laid over shared memory.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
    rc::Rc,
    sync::atomic::AtomicU64,
};

use ucrux_ucs::{
    racy::zero_words,
    sys::{Mapping, page_size},
};
use ucrux_uct::SetupError;

use super::file;
use crate::ring::{ALIGNMENT, Control, Geometry, Medium};

/// The records follow the control words in the same page, so a quiet ring takes only that one.
const RECORDS: usize = size_of::<Control<AtomicU64>>();

pub(crate) struct RingMemory {
    /// Turns a position into an aligned offset among the records.
    mask: u64,
    start: *mut u8,
    geometry: Geometry,
    _mapping: Rc<Mapping>,
}

impl RingMemory {
    /// A ring in a file of its own.
    pub(crate) fn create(geometry: Geometry) -> Result<(Self, OwnedFd), SetupError> {
        let file = file::create("ucrux-ring", Self::size(geometry))?;
        Ok((Self::map(file.as_fd(), geometry)?, file))
    }

    pub(crate) fn map(file: BorrowedFd<'_>, geometry: Geometry) -> Result<Self, SetupError> {
        let mapping = file::map(file, 0, Self::size(geometry))?;
        Ok(Self::within(Rc::new(mapping), 0, geometry))
    }

    pub(super) fn within(mapping: Rc<Mapping>, offset: usize, geometry: Geometry) -> Self {
        let fits = offset + Self::size(geometry) <= mapping.size();
        assert!(fits && offset.is_multiple_of(page_size()));
        Self {
            mask: geometry.capacity() - ALIGNMENT,
            start: mapping.start().as_ptr().wrapping_add(offset),
            geometry,
            _mapping: mapping,
        }
    }

    pub(super) fn size(geometry: Geometry) -> usize {
        (RECORDS + geometry.storage()).next_multiple_of(page_size())
    }

    /// Where the record at `position` starts.
    #[inline]
    pub(crate) fn record(&self, position: u64) -> *mut u8 {
        let offset = RECORDS + (position & self.mask) as usize;
        self.start.wrapping_add(offset)
    }

    /// The payload of the record at `position`. It is inside the mapping if `offset` comes from the
    /// ring, and `len` is at most the geometry's longest message.
    #[inline]
    pub(crate) fn payload(&self, position: u64, offset: usize, len: usize) -> *mut [u8] {
        debug_assert!(len <= self.geometry.max_message());
        let start = self.record(position).wrapping_add(offset);
        ptr::slice_from_raw_parts_mut(start, len)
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
        // SAFETY: the ring is page-aligned and starts with these atomics; any bits are valid.
        unsafe { &*self.start.cast() }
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
            unsafe { zero_words(self.record(from).cast(), len as usize / size_of::<u64>()) };
        }
    }
}
