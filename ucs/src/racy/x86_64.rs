//! x86-64, where every load acquires and every store releases.

use std::arch::asm;

use super::Word;

pub(super) const TOLERATES_MISALIGNMENT: bool = true;

/// The C library's tuned copy, called where the compiler cannot see it.
#[inline]
pub(super) unsafe fn memmove(from: *const u8, to: *mut u8, len: usize) {
    let function: unsafe extern "C" fn(_, _, _) -> _ = libc::memmove;
    // SAFETY: an ordinary C call; without `nostack` the stack is aligned for one.
    unsafe {
        asm!("call {}", in(reg) function, in("rdi") to, in("rsi") from, in("rdx") len,
            clobber_abi("C"));
    }
}

/// Whether [`stream`](super::stream) differs from a plain copy.
pub const HAS_STREAMING: bool = true;

/// Copies one or more whole lines to an aligned place.
pub(super) unsafe fn stream_lines(from: *const u8, to: *mut u8, lines: usize) {
    // SAFETY: the caller vouches for the lines. The fence orders the stores like ordinary ones.
    unsafe {
        asm!(
            "2:",
            "movups {a}, [{from}]", "movups {b}, [{from} + 16]",
            "movups {c}, [{from} + 32]", "movups {d}, [{from} + 48]",
            "movntps [{to}], {a}", "movntps [{to} + 16], {b}",
            "movntps [{to} + 32], {c}", "movntps [{to} + 48], {d}",
            "add {from}, 64", "add {to}, 64", "dec {lines}", "jnz 2b",
            "sfence",
            from = inout(reg) from => _, to = inout(reg) to => _, lines = inout(reg) lines => _,
            a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
            options(nostack),
        );
    }
}

/// A string store takes whole lines without reading them, which `memset` does only above a threshold.
#[inline]
pub(super) unsafe fn zero_words(to: *mut u64, count: usize) {
    // SAFETY: the caller vouches for the words. Later stores are ordered after all of them.
    unsafe {
        asm!("rep stosq", inout("rdi") to => _, inout("rcx") count => _, in("rax") 0u64,
            options(nostack, preserves_flags));
    }
}

/// Starts to fetch the cache line at `address`. Any address will do.
#[inline]
pub fn prefetch_for_read(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        asm!("prefetcht0 [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
    };
}

/// Starts to take the cache line at `address` from other cores. Any address will do.
#[inline]
pub fn prefetch_for_write(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes no memory.
    unsafe {
        asm!("prefetchw [{}]", in(reg) address.addr(), options(nomem, nostack, preserves_flags))
    };
}

macro_rules! word {
    ($type:ty, $value:literal) => {
        impl Word for $type {
            #[inline]
            unsafe fn load(at: *const Self) -> Self {
                let value;
                // SAFETY: the caller vouches for `at`.
                unsafe {
                    asm!(concat!("mov ", $value, ", [{at}]"), at = in(reg) at,
                        value = lateout(reg) value, options(nostack, preserves_flags));
                }
                value
            }

            #[inline]
            unsafe fn store(at: *mut Self, value: Self) {
                // SAFETY: the caller vouches for `at`.
                unsafe {
                    asm!(concat!("mov [{at}], ", $value), at = in(reg) at, value = in(reg) value,
                        options(nostack, preserves_flags));
                }
            }

            #[inline]
            unsafe fn fetch_add(at: *mut Self, mut value: Self) -> Self {
                // SAFETY: the caller vouches for `at`.
                unsafe {
                    asm!(concat!("lock xadd [{at}], ", $value), at = in(reg) at,
                        value = inout(reg) value, options(nostack));
                }
                value
            }

            #[inline]
            unsafe fn compare_swap(at: *mut Self, mut expected: Self, new: Self) -> Self {
                // SAFETY: the caller vouches for `at`.
                unsafe {
                    asm!(concat!("lock cmpxchg [{at}], ", $value), at = in(reg) at,
                        value = in(reg) new, inout("rax") expected, options(nostack));
                }
                expected
            }
        }
    };
}

word!(u32, "{value:e}");
word!(u64, "{value:r}");
