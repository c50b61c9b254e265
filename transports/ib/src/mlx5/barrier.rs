//! Ordering between the processor and a device.
//!
//! Rust's fences order ordinary memory among threads. They promise nothing about a device, and on
//! x86-64 do not flush the write-combining buffers through which a doorbell register is mapped.

use std::arch::asm;

macro_rules! barriers {
    ($($(#[$doc:meta])* $name:ident: $x86_64:literal, $aarch64:literal;)*) => {$(
        $(#[$doc])*
        #[inline(always)]
        pub(super) fn $name() {
            // SAFETY: a barrier has no operands. Lacking `nomem`, it holds the compiler back too.
            unsafe {
                #[cfg(target_arch = "x86_64")]
                asm!($x86_64, options(nostack, preserves_flags));
                #[cfg(target_arch = "aarch64")]
                asm!($aarch64, options(nostack, preserves_flags));
            }
        }
    )*};
}

barriers! {
    /// The device sees earlier stores to memory before later ones.
    publish: "", "dmb oshst";
    /// Earlier loads and stores are over before the device sees later stores.
    hand_back: "", "dmb osh";
    /// Later loads see what the device wrote before what earlier loads saw.
    observe: "", "dmb oshld";
    /// Earlier stores, to registers too, have left before later ones do.
    flush: "sfence", "dsb st";
    /// Whole lines that were stored to a register are not kept for merging. x86-64 sends a full
    /// write-combining buffer by itself, and the hint is AArch64's `dgh`.
    stop_gathering: "", "hint #6";
}

/// The widest value that is always stored with one instruction.
#[cfg(target_arch = "x86_64")]
pub(super) type Wide = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
pub(super) type Wide = std::arch::aarch64::uint64x2_t;

/// Stores a line of a register, so that it can reach the device as one write.
///
/// # Safety
///
/// `to` is aligned and writable.
#[inline(always)]
pub(super) unsafe fn store_line(to: *mut [Wide; 4], line: [Wide; 4]) {
    // SAFETY: the caller's. The stores are volatile so that they stay whole and ascending.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        for (part, value) in line.into_iter().enumerate() {
            to.cast::<Wide>().add(part).write_volatile(value);
        }
    }
    // SAFETY: the caller's. Some cores merge separate stores unreliably, so it is one instruction.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        asm!(
            "st1 {{v0.2d, v1.2d, v2.2d, v3.2d}}, [{to}]",
            to = in(reg) to,
            in("v0") line[0],
            in("v1") line[1],
            in("v2") line[2],
            in("v3") line[3],
            options(nostack, preserves_flags),
        );
    }
}
