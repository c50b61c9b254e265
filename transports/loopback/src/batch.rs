//! The messages sent between two polls, as [records](ucrux_ucs::record).
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

use ucrux_ucs::record::{self, ALIGNMENT, HEADER, footprint};
use ucrux_uct::{AmId, Error, Result, transport::Inbox};

/// Room for this many of the longest messages, so that a batch stays in the processor's cache.
const LONGEST_MESSAGES: usize = 4;

#[repr(align(16))]
struct Unit(#[allow(dead_code)] [u8; ALIGNMENT]);

pub(crate) struct Batch {
    /// Only its capacity is used, and only through `as_mut_ptr`, which disturbs no lent message.
    units: Vec<Unit>,
    capacity: usize,
    /// The records end here.
    used: usize,
    /// The records before this were lent.
    lent: usize,
}

impl Batch {
    pub(crate) fn new(max_message: usize) -> Self {
        let capacity = LONGEST_MESSAGES * footprint(max_message);
        Self {
            units: Vec::with_capacity(capacity / ALIGNMENT),
            capacity,
            used: 0,
            lent: 0,
        }
    }

    #[inline]
    pub(crate) fn is_delivered(&self) -> bool {
        self.lent == self.used
    }

    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        footprint(len) <= self.capacity - self.used
    }

    pub(crate) fn clear(&mut self) {
        (self.used, self.lent) = (0, 0);
    }

    #[inline]
    fn at(&mut self, offset: usize) -> *mut u8 {
        self.units.as_mut_ptr().cast::<u8>().wrapping_add(offset)
    }

    /// The room after the records.
    #[inline]
    pub(crate) fn rest(&mut self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.at(self.used), self.capacity - self.used)
    }

    /// # Safety
    ///
    /// The first `bytes` of the [`rest`](Self::rest) must hold whole records.
    #[inline]
    pub(crate) unsafe fn extend(&mut self, bytes: usize) {
        self.used += bytes;
    }

    /// Appends a message of at most `room` bytes.
    ///
    /// # Safety
    ///
    /// `fill` must return how many bytes it initialized.
    #[inline]
    pub(crate) unsafe fn append(
        &mut self,
        id: AmId,
        room: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<usize>,
    ) -> Result<usize> {
        if !self.fits(room) {
            return Err(Error::NoResource);
        }
        let start = self.at(self.used);
        // SAFETY: the record fits and is aligned, and is whole once its header is written.
        unsafe {
            let len = fill(std::slice::from_raw_parts_mut(
                start.add(HEADER).cast(),
                room,
            ))?;
            start.cast::<u64>().write(record::encode(id.get(), len));
            self.extend(footprint(len));
            Ok(len)
        }
    }

    /// Lends the next messages, as many as `inbox` has room for.
    ///
    /// # Safety
    ///
    /// The batch must stay unchanged for as long as [`Inbox::push`] demands.
    #[inline]
    pub(crate) unsafe fn lend(&mut self, inbox: &mut Inbox) {
        let (start, used) = (self.at(0), self.used);
        // SAFETY: it is used only for offsets at which a whole record starts.
        let header_at = |offset| unsafe { start.add(offset).cast::<u64>().read() };
        while self.lent < used && inbox.room() > 0 {
            let header = header_at(self.lent);
            let (id, len) = record::decode(header);
            let first = ptr::slice_from_raw_parts(start.wrapping_add(self.lent + HEADER), len);
            let (mut offset, mut count) = (self.lent + footprint(len), 1);
            while offset < used && count < u16::MAX && header_at(offset) == header {
                offset += footprint(len);
                count += 1;
            }
            // SAFETY: the payloads are initialized, and the caller keeps them unchanged.
            unsafe { inbox.push_records(AmId::new(id % AmId::COUNT), first, count) };
            self.lent = offset;
        }
    }
}
