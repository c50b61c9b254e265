//! The atomics that two processes share. Protocols are generic over them, so that loom checks the code
//! that ships.

use std::sync::atomic::{self, AtomicU64, Ordering};

/// A word with its cache line, and the one that is prefetched with it, to itself.
#[derive(Default)]
#[repr(C, align(128))]
pub(crate) struct Lone<W>(pub(crate) W);

/// A shared 64-bit atomic with the methods of [`AtomicU64`], and its fences.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64;
    /// A failure is relaxed.
    fn compare_exchange(&self, old: u64, new: u64, order: Ordering) -> Result<u64, u64>;
    /// Orders earlier stores before later loads.
    fn full_fence();
    /// The same, but only against a side that issues a heavy barrier (`membarrier`).
    fn light_fence();

    /// Sets it to `owner` if it is zero, and tells whether it was.
    #[inline]
    fn claim(&self, owner: u64) -> bool {
        self.load(Ordering::Relaxed) == 0
            && self.compare_exchange(0, owner, Ordering::Acquire).is_ok()
    }
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline]
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.fetch_or(bits, order)
    }

    #[inline]
    fn compare_exchange(&self, old: u64, new: u64, order: Ordering) -> Result<u64, u64> {
        self.compare_exchange(old, new, order, Ordering::Relaxed)
    }

    #[inline]
    fn full_fence() {
        atomic::fence(Ordering::SeqCst);
    }

    #[inline]
    fn light_fence() {
        atomic::compiler_fence(Ordering::SeqCst);
    }
}

/// Loom has no heavy barrier. A light fence paired with one acts like two full fences, so that is how
/// both are modelled.
#[cfg(test)]
#[derive(Default)]
pub(crate) struct LoomWord(loom::sync::atomic::AtomicU64);

#[cfg(test)]
impl Word for LoomWord {
    fn load(&self, order: Ordering) -> u64 {
        self.0.load(order)
    }

    fn store(&self, value: u64, order: Ordering) {
        self.0.store(value, order);
    }

    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.0.swap(value, order)
    }

    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.0.fetch_or(bits, order)
    }

    fn compare_exchange(&self, old: u64, new: u64, order: Ordering) -> Result<u64, u64> {
        self.0.compare_exchange(old, new, order, Ordering::Relaxed)
    }

    fn full_fence() {
        loom::sync::atomic::fence(Ordering::SeqCst);
    }

    fn light_fence() {
        Self::full_fence();
    }
}
