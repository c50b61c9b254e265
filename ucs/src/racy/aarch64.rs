//! AArch64, with the exclusive loads and stores that every core has.

use std::arch::asm;

use super::Word;

pub(super) const TOLERATES_MISALIGNMENT: bool = false;

/// The C library's tuned copy, called where the compiler cannot see it.
#[inline]
pub(super) unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
    let function: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: an ordinary C call. The barrier gives its loads the ordering of `Word::load`.
    unsafe {
        asm!("blr {}", "dmb ishld", in(reg) function, in("x0") to, in("x1") from, in("x2") len,
            clobber_abi("C"));
    }
}

/// Whether [`stream`](super::stream) differs from a plain copy.
pub const HAS_STREAMING: bool = false;

pub(super) unsafe fn stream_lines(from: *const u8, to: *mut u8, lines: usize) {
    // SAFETY: the caller vouches for the lines.
    unsafe { memmove(from, to, lines * super::LINE) }
}

#[inline]
pub(super) unsafe fn zero_words(to: *mut u64, count: usize) {
    // SAFETY: the caller vouches for the words.
    unsafe { to.write_bytes(0, count) }
}

/// Starts to fetch the cache line at `address`. Any address will do.
#[inline]
pub fn prefetch_for_read(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        asm!("prfm pldl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
    };
}

/// Starts to take the cache line at `address` from other cores. Any address will do.
#[inline]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        asm!("prfm pstl1keep, [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
    };
}

macro_rules! word {
    ($type:ty, $size:literal) => {
        impl Word for $type {
            #[inline]
            unsafe fn load(at: *const Self) -> Self {
                let value;
                // SAFETY: the caller vouches for `at`.
                unsafe {
                    asm!(concat!("ldar {0:", $size, "}, [{1}]"), lateout(reg) value, in(reg) at,
                        options(nostack, preserves_flags));
                }
                value
            }

            #[inline]
            unsafe fn store(at: *mut Self, value: Self) {
                // SAFETY: the caller vouches for `at`.
                unsafe {
                    asm!(concat!("stlr {0:", $size, "}, [{1}]"), in(reg) value, in(reg) at,
                        options(nostack, preserves_flags));
                }
            }

            #[inline]
            unsafe fn fetch_add(at: *mut Self, value: Self) -> Self {
                loop {
                    // SAFETY: the caller vouches for `at`.
                    unsafe {
                        let old = Self::load(at);
                        if Self::compare_swap(at, old, old.wrapping_add(value)) == old {
                            return old;
                        }
                    }
                }
            }

            #[inline]
            unsafe fn compare_swap(at: *mut Self, expected: Self, new: Self) -> Self {
                let old;
                // SAFETY: the caller vouches for `at`.
                unsafe {
                    asm!(
                        concat!("2: ldaxr {0:", $size, "}, [{3}]"),
                        concat!("cmp {0:", $size, "}, {1:", $size, "}"),
                        "b.ne 3f",
                        concat!("stlxr {4:w}, {2:", $size, "}, [{3}]"),
                        "cbnz {4:w}, 2b",
                        "3: clrex",
                        out(reg) old, in(reg) expected, in(reg) new, in(reg) at, out(reg) _,
                        options(nostack),
                    );
                }
                old
            }
        }
    };
}

word!(u32, "w");
word!(u64, "x");
