//! The messages sent between two polls, each behind a word with its id and length.
#![allow(unsafe_code)]

use std::{cell::Cell, mem::MaybeUninit, ptr};

use ucrux_uct::{AmId, Error, Result, transport::Inbox};

const HEADER: usize = size_of::<u64>();
const ALIGNMENT: usize = 16;
/// Room for this many of the longest messages, so that a batch stays in the processor's cache.
const LONGEST_MESSAGES: usize = 4;

/// The room that a record with `len` bytes of message takes.
#[inline]
const fn footprint(len: usize) -> usize {
    (HEADER + len).next_multiple_of(ALIGNMENT)
}

/// The [`Commit`](ucrux_uct::transport::Commit) of a window on a batch's [`rest`](Batch::rest).
///
/// # Safety
///
/// `next` must point just past the header of a record that fits in the batch.
pub(crate) unsafe fn commit(next: &Cell<*mut u8>, len: usize, id: AmId, _: *const ()) -> u64 {
    let header = (len as u64) << 8 | u64::from(id.get());
    // SAFETY: the caller vouches for the record, and records are aligned.
    unsafe { next.get().sub(HEADER).cast::<u64>().write(header) };
    next.set(next.get().wrapping_add(footprint(len)));
    0
}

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

    /// The room for more messages, from where the next one's bytes go.
    #[inline]
    pub(crate) fn rest(&mut self) -> *mut [u8] {
        let start = self.used + HEADER;
        ptr::slice_from_raw_parts_mut(self.at(start), self.capacity.saturating_sub(start))
    }

    /// # Safety
    ///
    /// The `bytes` after the records must be whole records too.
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
            commit(&Cell::new(start.add(HEADER)), len, id, ptr::null());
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
            let (id, len) = (header as u8, (header >> 8) as usize);
            let first = ptr::slice_from_raw_parts(start.wrapping_add(self.lent + HEADER), len);
            let (mut offset, mut count) = (self.lent + footprint(len), 1);
            while offset < used && count < u16::MAX && header_at(offset) == header {
                offset += footprint(len);
                count += 1;
            }
            // SAFETY: the payloads are initialized, and the caller keeps them unchanged.
            unsafe { inbox.push_run(AmId::new(id % AmId::COUNT), first, footprint(len), count) };
            self.lent = offset;
        }
    }
}
