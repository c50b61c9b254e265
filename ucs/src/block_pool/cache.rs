//! Free lists, and which cache a thread uses.
//!
//! The caches belong to the pool, and a thread keeps only a number that picks one. So an exiting
//! thread has nothing to hand back, and a dropped pool leaves nothing behind in any thread.

use std::cell::Cell;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::SizeClass;
use super::spin::{Guard, SpinLock};

pub(super) const CACHES: usize = 64;

/// A block's place in its pool: its region, and its index there.
#[derive(Clone, Copy)]
pub(super) struct BlockId(u64);

impl BlockId {
    pub(super) fn new(region: usize, index: u32) -> Self {
        Self((region as u64) << 32 | u64::from(index))
    }

    #[inline]
    pub(super) fn region(self) -> usize {
        (self.0 >> 32) as usize
    }

    #[inline]
    pub(super) fn index(self) -> u32 {
        self.0 as u32
    }
}

/// A stack for each class. They lie outside the blocks, which the pool therefore never touches.
#[derive(Default)]
pub(super) struct FreeLists([Vec<BlockId>; SizeClass::ALL.len()]);

impl FreeLists {
    #[inline]
    pub(super) fn of(&mut self, class: SizeClass) -> &mut Vec<BlockId> {
        &mut self.0[class as usize]
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = BlockId> {
        self.0.iter().flatten().copied()
    }
}

#[derive(Default)]
pub(super) struct Cache {
    pub(super) free: FreeLists,
    /// Blocks allocated through this cache, minus those freed to it. Only the sum over all caches
    /// is meaningful.
    pub(super) lent: isize,
    /// The pool's handle is gone, and `lent` has moved to the pool's single count.
    pub(super) closed: bool,
    pub(super) bucket: usize,
}

thread_local! {
    /// Out of range until the thread first uses a pool.
    static CHOICE: Cell<usize> = const { Cell::new(usize::MAX) };
}

pub(super) struct Caches([SpinLock<Cache>; CACHES]);

impl Caches {
    pub(super) fn new(buckets: usize) -> Self {
        let caches = Self(std::array::from_fn(|_| SpinLock::default()));
        for (index, mut cache) in caches.each().enumerate() {
            cache.bucket = index % buckets;
        }
        caches
    }

    /// Locks the calling thread's cache.
    #[inline]
    pub(super) fn own(&self) -> Guard<'_, Cache> {
        match self.0.get(CHOICE.get()).and_then(SpinLock::try_lock) {
            Some(cache) => cache,
            None => self.choose_again(),
        }
    }

    /// Moves the thread to another cache, so that two which collide do not go on colliding.
    #[cold]
    fn choose_again(&self) -> Guard<'_, Cache> {
        static NEXT: AtomicUsize = AtomicUsize::new(0);
        CHOICE.set(NEXT.fetch_add(1, Ordering::Relaxed) % CACHES);
        self.0[CHOICE.get()].lock()
    }

    /// Locks every cache in turn.
    pub(super) fn each(&self) -> impl Iterator<Item = Guard<'_, Cache>> {
        self.0.iter().map(SpinLock::lock)
    }
}
