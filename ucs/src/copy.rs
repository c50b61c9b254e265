//! Copying a few bytes without a call.
#![allow(unsafe_code)]

use std::ptr::copy_nonoverlapping;

/// Copies `bytes` to `to`. Up to 64 bytes move inline, as two overlapping blocks.
///
/// # Safety
///
/// `to` must be writable for `bytes.len()` bytes, with nobody else reading or writing them.
#[inline(always)]
pub unsafe fn copy_short(bytes: &[u8], to: *mut u8) {
    #[inline(always)]
    unsafe fn both_ends<const BLOCK: usize>(bytes: &[u8], to: *mut u8) {
        let last = bytes.len() - BLOCK;
        // SAFETY: `bytes` has at least `BLOCK` bytes, and `to` has room for all of them.
        unsafe {
            copy_nonoverlapping(bytes.as_ptr(), to, BLOCK);
            copy_nonoverlapping(bytes.as_ptr().add(last), to.add(last), BLOCK);
        }
    }

    // SAFETY: each block size is at most the length; the caller vouches for `to`.
    unsafe {
        match bytes.len() {
            0 => {}
            8..16 => both_ends::<8>(bytes, to),
            16..32 => both_ends::<16>(bytes, to),
            32..=64 => both_ends::<32>(bytes, to),
            4..8 => both_ends::<4>(bytes, to),
            2..4 => both_ends::<2>(bytes, to),
            1 => to.write(bytes[0]),
            len => copy_nonoverlapping(bytes.as_ptr(), to, len),
        }
    }
}
