//! Atomic operations, as values.
#![allow(unsafe_code)]

use ucrux_ucs::racy::Word;

use crate::Capabilities;

/// An operation on one aligned word, in the host's byte order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum AtomicOp<T> {
    /// Adds, wrapping around.
    Add(T),
    /// Bitwise and.
    And(T),
    /// Bitwise or.
    Or(T),
    /// Bitwise exclusive or.
    Xor(T),
    /// Replaces the word.
    Swap(T),
    /// Replaces the word only if it has the expected value.
    CompareSwap {
        /// The value that the word must have.
        expected: T,
        /// The value that it then gets.
        new: T,
    },
}

impl<T: AtomicWord> AtomicOp<T> {
    /// The capability that this operation needs.
    #[inline]
    pub fn capability(self) -> Capabilities {
        Atomic::from(self).capability()
    }
}

/// The widths of atomics: `u32` and `u64`.
pub trait AtomicWord: Copy + Into<u64> + Send + 'static + sealed::Narrow {}

impl AtomicWord for u32 {}
impl AtomicWord for u64 {}

pub(crate) mod sealed {
    pub trait Narrow {
        fn narrow(value: u64) -> Self;
    }

    impl Narrow for u32 {
        #[inline]
        fn narrow(value: u64) -> Self {
            value as u32
        }
    }

    impl Narrow for u64 {
        #[inline]
        fn narrow(value: u64) -> Self {
            value
        }
    }
}

/// An atomic operation of either width, as transports see it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Atomic {
    op: AtomicOp<u64>,
    wide: bool,
}

impl<T: AtomicWord> From<AtomicOp<T>> for Atomic {
    #[inline]
    fn from(op: AtomicOp<T>) -> Self {
        let op = match op {
            AtomicOp::Add(value) => AtomicOp::Add(value.into()),
            AtomicOp::And(value) => AtomicOp::And(value.into()),
            AtomicOp::Or(value) => AtomicOp::Or(value.into()),
            AtomicOp::Xor(value) => AtomicOp::Xor(value.into()),
            AtomicOp::Swap(value) => AtomicOp::Swap(value.into()),
            AtomicOp::CompareSwap { expected, new } => AtomicOp::CompareSwap {
                expected: expected.into(),
                new: new.into(),
            },
        };
        let wide = size_of::<T>() == size_of::<u64>();
        Self { op, wide }
    }
}

impl Atomic {
    /// The operation, with its operands widened.
    #[inline]
    pub fn op(self) -> AtomicOp<u64> {
        self.op
    }

    /// The word's size in bytes: 4 or 8.
    #[inline]
    pub fn width(self) -> usize {
        if self.wide { 8 } else { 4 }
    }

    #[inline]
    pub(crate) fn capability(self) -> Capabilities {
        let (narrow, wide) = match self.op {
            AtomicOp::Add(_) => (Capabilities::ADD32, Capabilities::ADD64),
            AtomicOp::And(_) => (Capabilities::AND32, Capabilities::AND64),
            AtomicOp::Or(_) => (Capabilities::OR32, Capabilities::OR64),
            AtomicOp::Xor(_) => (Capabilities::XOR32, Capabilities::XOR64),
            AtomicOp::Swap(_) => (Capabilities::SWAP32, Capabilities::SWAP64),
            AtomicOp::CompareSwap { .. } => (Capabilities::CSWAP32, Capabilities::CSWAP64),
        };
        if self.wide { wide } else { narrow }
    }

    /// Performs the operation with the processor, and returns the old value.
    ///
    /// # Safety
    ///
    /// `at` must be aligned to [`width`](Self::width) and valid for that many bytes.
    #[inline(always)]
    pub(crate) unsafe fn apply(self, at: *mut u8) -> u64 {
        // SAFETY: the caller vouches for `at`.
        unsafe {
            if self.wide {
                apply::<u64>(self.op, at.cast())
            } else {
                apply::<u32>(self.op, at.cast())
            }
        }
    }
}

#[inline(always)]
unsafe fn apply<W: AtomicWord + Word>(op: AtomicOp<u64>, at: *mut W) -> u64 {
    // SAFETY: the caller vouches for `at`.
    unsafe {
        let update = |change: &dyn Fn(u64) -> u64| loop {
            let old = W::load(at);
            if W::compare_swap(at, old, W::narrow(change(old.into()))) == old {
                break old;
            }
        };
        let old = match op {
            AtomicOp::Add(value) => W::fetch_add(at, W::narrow(value)),
            AtomicOp::And(value) => update(&|old| old & value),
            AtomicOp::Or(value) => update(&|old| old | value),
            AtomicOp::Xor(value) => update(&|old| old ^ value),
            AtomicOp::Swap(value) => update(&|_| value),
            AtomicOp::CompareSwap { expected, new } => {
                W::compare_swap(at, W::narrow(expected), W::narrow(new))
            }
        };
        old.into()
    }
}
