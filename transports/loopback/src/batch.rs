//! The messages sent between two polls.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

use ucrux_ucs::copy_short;
use ucrux_uct::{AmId, Error, Result, transport::Inbox};

/// Room for this many of the longest messages, so that a batch stays in the processor's cache.
const LONGEST_MESSAGES: usize = 4;
const ALIGNMENT: usize = 8;

pub(crate) struct Batch {
    /// Only its capacity is used, so that it stays put while messages are lent.
    bytes: Vec<u8>,
    used: usize,
    messages: [(AmId, u32); Inbox::CAPACITY],
    count: usize,
}

impl Batch {
    pub(crate) fn new(max_message: usize) -> Box<Self> {
        Box::new(Self {
            bytes: Vec::with_capacity(LONGEST_MESSAGES * max_message),
            used: 0,
            messages: [(AmId::new(0), 0); Inbox::CAPACITY],
            count: 0,
        })
    }

    #[inline]
    pub(crate) fn is_empty(&self) -> bool {
        self.count == 0
    }

    #[inline]
    pub(crate) fn fits(&self, len: usize) -> bool {
        self.count < Inbox::CAPACITY && self.used + len <= self.bytes.capacity()
    }

    /// Appends a message of at most `room` bytes; `fill` returns how many it initialized.
    ///
    /// # Safety
    ///
    /// `fill` must tell the truth.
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
        let (count, used) = (self.count, self.used);
        let len = fill(&mut self.bytes.spare_capacity_mut()[used..used + room])?;
        self.messages[count] = (id, len as u32);
        self.count = count + 1;
        self.used = used + len.next_multiple_of(ALIGNMENT);
        Ok(len)
    }

    #[inline]
    pub(crate) fn append_short(&mut self, id: AmId, header: u64, payload: &[u8]) -> Result<()> {
        let len = size_of::<u64>() + payload.len();
        // SAFETY: the room is `len` bytes, all of which are written.
        unsafe {
            self.append(id, len, |room| {
                let to = room.as_mut_ptr().cast::<u64>();
                to.write_unaligned(header.to_le());
                copy_short(payload, to.add(1).cast());
                Ok(len)
            })?;
        }
        Ok(())
    }

    /// Moves every message to the empty `inbox`.
    ///
    /// # Safety
    ///
    /// The batch must be left alone for as long as [`Inbox::push`] demands.
    #[inline]
    pub(crate) unsafe fn lend(&mut self, inbox: &mut Inbox) {
        let mut start = self.bytes.as_ptr();
        for &(id, len) in &self.messages[..self.count] {
            // SAFETY: `append` initialized these bytes, and the caller keeps them unchanged.
            unsafe { inbox.push(id, ptr::slice_from_raw_parts(start, len as usize)) };
            start = start.wrapping_add((len as usize).next_multiple_of(ALIGNMENT));
        }
        (self.count, self.used) = (0, 0);
    }
}
