//! Copying messages: a few bytes without a call, and a few pages without `rep movsb`.
#![allow(unsafe_code)]

use std::{
    hint::cold_path,
    mem::MaybeUninit,
    ptr::copy_nonoverlapping,
    sync::atomic::{Ordering, compiler_fence},
};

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
        // Not rare, but this lets the commonest lengths fall through.
        cold_path();
        match len {
            0 => {}
            1..4 => {
                both_ends::<1>(bytes, to);
                to.add(len / 2).write(bytes[len / 2]);
            }
            4..8 => both_ends::<4>(bytes, to),
            17..=32 => both_ends::<16>(bytes, to),
            // With no lower bound, a caller that knows the length is smaller loses the last branch.
            _ if len <= 64 => both_ends::<32>(bytes, to),
            _ => {
                // The call's cost in saved registers then falls on this branch alone.
                cold_path();
                copy_long(bytes, to);
            }
        }
    }
}

/// Like [`copy_short`], for a reader that polls the first cache line. Up to a few lines are written from
/// the end, or the reader would take that one back while the others are fetched.
///
/// # Safety
///
/// As for [`copy_short`].
#[inline(always)]
pub unsafe fn copy_end_first(bytes: &[u8], to: *mut u8) {
    const BLOCK: usize = 16;
    let mut end = bytes.len();
    // SAFETY: each block lies in `bytes`; the caller vouches for `to`.
    unsafe {
        // The first test is redundant, but lets the commonest lengths take one branch.
        if (8..=BLOCK).contains(&end) || !(2 * BLOCK + 1..=16 * BLOCK).contains(&end) {
            return copy_short(bytes, to);
        }
        while end > BLOCK {
            end -= BLOCK;
            copy_nonoverlapping(bytes.as_ptr().add(end), to.add(end), BLOCK);
            // Keeps the compiler from merging or reordering the stores.
            compiler_fence(Ordering::Release);
        }
        copy_nonoverlapping(bytes.as_ptr(), to, BLOCK);
    }
}

/// From just above this length, glibc copies with `rep movsb`. Between the caches of two AMD cores that is
/// slower than its vector loop, by a tenth of a page's latency.
const VECTOR_COPY: usize = 2 << 10;
/// Beyond this, `rep movsb` wins: on a Zen 5 by a third or more, since it need not read the lines that it fills.
const MAX_IN_PARTS: usize = 6 << 10;

/// # Safety
///
/// As for [`copy_short`].
#[inline(never)]
unsafe fn copy_long(bytes: &[u8], to: *mut u8) {
    let part_len = if bytes.len() <= MAX_IN_PARTS {
        VECTOR_COPY
    } else {
        bytes.len()
    };
    for (index, part) in bytes.chunks(part_len).enumerate() {
        // SAFETY: the parts make up `bytes`, for which `to` has room.
        unsafe { copy_nonoverlapping(part.as_ptr(), to.add(index * part_len), part.len()) };
    }
}

/// Copies `first` and then `second` to the start of `room`, and gives the whole.
///
/// # Panics
///
/// If they do not fit.
#[inline(always)]
pub fn join<'a>(first: &[u8], second: &[u8], room: &'a mut [MaybeUninit<u8>]) -> &'a [u8] {
    let room = &mut room[..first.len() + second.len()];
    let start = room.as_mut_ptr().cast::<u8>();
    // SAFETY: the two copies fill `room` exactly.
    unsafe {
        copy_short(first, start);
        copy_short(second, start.add(first.len()));
        std::slice::from_raw_parts(start, room.len())
    }
}
