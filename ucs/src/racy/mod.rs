//! Access to memory that a peer, a device or another thread may touch at the same moment.
//!
//! Rust's own loads and copies make such a race undefined, and so do its atomics when their widths
//! differ. These are written in assembly, where a race yields unspecified bytes and nothing worse.
#![allow(unsafe_code)]

#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
mod arch;
#[cfg(test)]
mod tests;

pub use arch::{HAS_STREAMING, prefetch_for_read, prefetch_for_write};

/// The size of a cache line.
pub const LINE: usize = 64;
/// Below this length, waiting for [streamed](stream) bytes to land costs more than it saves.
pub const STREAMED_FROM: usize = 3 << 10;

/// An integer that the processor reads and writes in one access, when it is aligned.
///
/// Every method requires `at` to be valid for the access, and aligned.
#[allow(clippy::missing_safety_doc)]
pub trait Word: Copy + Eq + sealed::Sealed {
    /// Loads, with acquire ordering.
    unsafe fn load(at: *const Self) -> Self;
    /// Stores, with release ordering.
    unsafe fn store(at: *mut Self, value: Self);
    /// Adds with wrap-around, and returns the old value.
    unsafe fn fetch_add(at: *mut Self, value: Self) -> Self;
    /// Stores `new` if the value is `expected`, and returns the old value.
    unsafe fn compare_swap(at: *mut Self, expected: Self, new: Self) -> Self;
}

mod sealed {
    pub trait Sealed {}
    impl Sealed for u32 {}
    impl Sealed for u64 {}
}

/// Copies `len` bytes; the ranges may overlap. Four or eight aligned bytes move in one access, so
/// a flag or a counter never tears.
///
/// # Safety
///
/// `from` must be readable and `to` writable for `len` bytes.
#[inline]
pub unsafe fn copy(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller vouches for both ranges.
    unsafe {
        match len {
            8 => copy_word::<u64>(from.cast(), to.cast()),
            4 => copy_word::<u32>(from.cast(), to.cast()),
            0 => {}
            _ => arch::memmove(from, to, len),
        }
    }
}

/// Like [`copy`], past the caches where the processor [can](HAS_STREAMING). The bytes are in order
/// with later stores.
///
/// # Safety
///
/// As for [`copy`], and the ranges must not overlap.
pub unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    let head = to.align_offset(LINE).min(len);
    let lines = (len - head) / LINE;
    let tail = head + lines * LINE;
    // SAFETY: the three parts make up the ranges that the caller vouches for.
    unsafe {
        copy(from, to, head);
        copy(from.add(tail), to.add(tail), len - tail);
        if lines > 0 {
            arch::stream_lines(from.add(head), to.add(head), lines);
        }
    }
}

/// Zeroes `count` words that other cores have in their caches, but do not touch now.
///
/// # Safety
///
/// The words must be aligned and writable.
#[inline]
pub unsafe fn zero_words(to: *mut u64, count: usize) {
    // SAFETY: the caller vouches for them.
    unsafe { arch::zero_words(to, count) }
}

#[inline]
unsafe fn copy_word<W: Word>(from: *const W, to: *mut W) {
    // SAFETY: the caller vouches for both words, and misaligned ones take the general path.
    unsafe {
        if arch::TOLERATES_MISALIGNMENT || (from.is_aligned() && to.is_aligned()) {
            W::store(to, W::load(from));
        } else {
            arch::memmove(from.cast(), to.cast(), size_of::<W>());
        }
    }
}
