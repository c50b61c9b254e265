//! The processor's cycle counter, which is several times cheaper to read than the system's clock.
#![allow(unsafe_code)]

/// The time, in units of no set length.
#[inline(always)]
pub(super) fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 processor has the instruction, and it touches no memory.
    return unsafe { std::arch::x86_64::_rdtsc() };

    #[cfg(target_arch = "aarch64")]
    {
        let ticks;
        // SAFETY: Linux lets every process read this register, and reading has no effect.
        unsafe { std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) ticks, options(nostack)) };
        ticks
    }
}
