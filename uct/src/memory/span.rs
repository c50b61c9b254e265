//! A borrowed range of bytes that others may touch.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ops::{Bound, RangeBounds},
};

use ucrux_ucs::racy;

use crate::{Error, Memory, Result, transport::Atomic};

/// A range of host [`Memory`]. Like it, a span copies in and out and lends no slice.
///
/// Every method gives `OutOfRange`, and changes nothing, if the access does not fit.
#[derive(Clone, Copy, Debug)]
pub struct Span<'a> {
    start: *mut u8,
    len: usize,
    memory: PhantomData<&'a Memory>,
}

impl<'a> Span<'a> {
    /// The `len` bytes at `start`.
    ///
    /// # Safety
    ///
    /// They must stay readable for `'a`. If they may be written meanwhile, through the span or
    /// otherwise, they must be writable, with no Rust reference to them in use.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        let memory = PhantomData;
        Self { start, len, memory }
    }

    /// The bytes of a slice.
    #[inline]
    pub fn of(bytes: &'a mut [u8]) -> Self {
        // SAFETY: the slice is writable, and borrowed for as long.
        unsafe { Self::from_raw(bytes.as_mut_ptr(), bytes.len()) }
    }

    /// No bytes, at an address that may be a device's.
    #[inline]
    pub(super) fn empty_at(start: *mut u8) -> Self {
        // SAFETY: there is nothing to read or write.
        unsafe { Self::from_raw(start, 0) }
    }

    /// The length in bytes.
    #[inline]
    pub fn len(self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.len == 0
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(self) -> *mut u8 {
        self.start
    }

    /// The part in `range`.
    #[inline]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Result<Self> {
        let (from, to) = resolve(range, self.len)?;
        // SAFETY: the part lies inside this span.
        Ok(unsafe { Self::from_raw(self.start.add(from), to - from) })
    }

    /// Fills `into` from the start.
    #[inline]
    pub fn read(self, into: &mut [u8]) -> Result<()> {
        let from = self.slice(..into.len())?;
        // SAFETY: both ranges are `from.len` bytes long.
        unsafe { racy::copy(from.start, into.as_mut_ptr(), from.len) };
        Ok(())
    }

    /// Copies `bytes` to the start.
    #[inline]
    pub fn write(self, bytes: &[u8]) -> Result<()> {
        let to = self.slice(..bytes.len())?;
        // SAFETY: both ranges are `to.len` bytes long.
        unsafe { racy::copy(bytes.as_ptr(), to.start, to.len) };
        Ok(())
    }

    /// Copies all of `source` to the start. The two may overlap.
    #[inline]
    pub fn copy_from(self, source: Span<'_>) -> Result<()> {
        let to = self.slice(..source.len)?;
        // SAFETY: both ranges are `to.len` bytes long.
        unsafe { racy::copy(source.start, to.start, to.len) };
        Ok(())
    }

    /// Applies `atomic` to the word at the start, and returns its old value; `Misaligned` if the
    /// word is.
    #[inline(always)]
    pub fn atomic(self, atomic: Atomic) -> Result<u64> {
        let word = self.slice(..atomic.width())?;
        if !word.start.addr().is_multiple_of(word.len) {
            return Err(Error::Misaligned);
        }
        // SAFETY: the word is inside the span, and aligned.
        Ok(unsafe { atomic.apply(word.start) })
    }
}

/// The start and end of `range`, if it lies within `len` bytes.
#[inline]
pub(super) fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<(usize, usize)> {
    let from = match range.start_bound() {
        Bound::Included(&from) => from,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let to = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&to) => to,
        Bound::Unbounded => len,
    };
    if from > to || to > len {
        return Err(Error::OutOfRange);
    }
    Ok((from, to))
}
