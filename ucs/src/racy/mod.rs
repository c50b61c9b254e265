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

pub use arch::prefetch_for_write;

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
