//! What C passes by pointer.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, slice};

pub(crate) use ucrux_ucs::ffi::{Closing, Out, Text, copy_text, text};

use crate::error::{INVALID, Result, ensure};

/// More than any release's structures need, so that members added since 1.17 read as zero.
const ALLOCATION: usize = 1024;

/// Gives C a new object, which it owns until [`Closing::take`].
pub(crate) fn give<T>(out: Out<*mut T>, object: T) -> *const T {
    *out.write(Box::into_raw(Box::new(object)))
}

/// An array to read. `FI_EINVAL` if it is null but not empty.
///
/// # Safety
///
/// `start` must be null, or hold `len` items that stay unchanged for `'a`.
#[inline(always)]
pub(crate) unsafe fn array<'a, T>(start: *const T, len: usize) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    ensure(!start.is_null(), INVALID)?;
    // SAFETY: it is not null, so the caller vouches for it.
    Ok(unsafe { slice::from_raw_parts(start, len) })
}

/// An array to fill, which is empty if it is null.
///
/// # Safety
///
/// `start` must be null, or have room for `len` items that nothing else touches for `'a`.
#[inline(always)]
pub(crate) unsafe fn room<'a, T>(start: *mut T, len: usize) -> &'a mut [MaybeUninit<T>] {
    if start.is_null() || len == 0 {
        return &mut [];
    }
    // SAFETY: it is not null, so the caller vouches for it; and it need not be initialized.
    unsafe { slice::from_raw_parts_mut(start.cast(), len) }
}

/// Copies as much of `bytes` as fits, and returns whether that was all.
pub(crate) fn copy_out(bytes: &[u8], to: &mut [MaybeUninit<u8>]) -> bool {
    let count = bytes.len().min(to.len());
    to[..count].write_copy_of_slice(&bytes[..count]);
    count == bytes.len()
}

/// A copy of `items`, followed by zeros, that C may free.
pub(crate) fn allocate<T: Copy>(items: &[T]) -> *mut T {
    assert!(size_of_val(items) < ALLOCATION);
    // SAFETY: `calloc` has no precondition.
    let copy = unsafe { libc::calloc(1, ALLOCATION) }.cast::<T>();
    assert!(!copy.is_null(), "out of memory");
    // SAFETY: the new block is long enough, and aligned for any C type.
    unsafe { copy.copy_from_nonoverlapping(items.as_ptr(), items.len()) };
    copy
}
