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

    let len = bytes.len();
    // SAFETY: each block size is at most the length; the caller vouches for `to`.
    unsafe {
        if (8..=16).contains(&len) {
            return both_ends::<8>(bytes, to);
        }
        match len {
            0 => {}
            1..4 => {
                both_ends::<1>(bytes, to);
                to.add(len / 2).write(bytes[len / 2]);
            }
            4..8 => both_ends::<4>(bytes, to),
            17..=32 => both_ends::<16>(bytes, to),
            33..=64 => both_ends::<32>(bytes, to),
            _ => {
                // The call's cost in saved registers then falls on this branch alone.
                std::hint::cold_path();
                copy_nonoverlapping(bytes.as_ptr(), to, len);
            }
        }
    }
}
