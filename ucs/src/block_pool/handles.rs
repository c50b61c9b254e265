//! The pool and its blocks, which own the store together.
//!
//! An `Arc` in each block would have all threads write to one counter. Instead each cache counts
//! its loans under the lock that an allocation takes anyway, and dropping the pool gathers those
//! counts into one.

#![allow(unsafe_code)]

use std::fmt;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicIsize, Ordering};

use super::cache::BlockId;
use super::store::Store;
use super::{BlockPoolSettings, SizeClass, Usage};
use crate::{Error, Result};

/// The pool's own share of `owners`: more than any number of blocks, so that the count cannot
/// reach zero while only some caches have been gathered.
const POOL_SHARE: isize = isize::MAX / 2;

struct Shared<K> {
    store: Store<K>,
    owners: AtomicIsize,
}

/// Gives up `share` of the ownership, and destroys the store if that was the last.
///
/// # Safety
/// The caller owns that share, and does not use `shared` again.
#[cold]
unsafe fn release<K>(shared: NonNull<Shared<K>>, share: isize) {
    // SAFETY: the caller's share keeps it alive until the subtraction.
    let owners = unsafe { &shared.as_ref().owners };
    if owners.fetch_sub(share, Ordering::AcqRel) == share {
        // SAFETY: it came from a box, and no pool or block is left to refer to it.
        drop(unsafe { Box::from_raw(shared.as_ptr()) });
    }
}

/// A pool of registered blocks, whose regions have keys of type `K`.
///
/// Its regions are deregistered and unmapped as soon as it and all of its blocks are dropped.
pub struct BlockPool<K> {
    shared: NonNull<Shared<K>>,
}

// SAFETY: the store is made for sharing. Any thread may borrow its keys or drop them.
unsafe impl<K: Send + Sync> Send for BlockPool<K> {}
// SAFETY: as for `Send`.
unsafe impl<K: Send + Sync> Sync for BlockPool<K> {}

impl<K> BlockPool<K> {
    /// Makes a pool and its first region.
    ///
    /// `register` is called once for each region, with its start and length, and must not use
    /// this pool. Dropping the key that it returns should deregister the region: that happens
    /// before the region is unmapped and before `register` is dropped.
    ///
    /// Fails with `InvalidArgument` for a setting out of bounds, `OutOfMemory` if the region
    /// cannot be mapped, or the error of `register`.
    pub fn new(
        settings: &BlockPoolSettings,
        register: impl FnMut(NonNull<u8>, usize) -> Result<K> + Send + 'static,
    ) -> Result<Self> {
        let shared = Box::new(Shared {
            store: Store::new(settings, Box::new(register))?,
            owners: AtomicIsize::new(POOL_SHARE),
        });
        let shared = NonNull::from(Box::leak(shared));
        Ok(Self { shared })
    }

    /// Takes a block of the smallest class that holds `size` bytes. It holds zeros, or whatever
    /// its last user left.
    ///
    /// Fails with `InvalidArgument` for 0 or more than 2 MiB, `OutOfMemory` if the class is dry
    /// and no region can be added, or the registration's error. The pool stays usable.
    #[inline]
    pub fn alloc(&self, size: usize) -> Result<Block<K>> {
        let class = SizeClass::fitting(size).ok_or(Error::InvalidArgument)?;
        let store = &self.shared().store;
        let id = store.take(class)?;
        Ok(Block {
            start: store.region_of(id).block(id.index()),
            shared: self.shared,
            id,
            class,
        })
    }

    /// The key and class of the region that holds `address`, if one does. It takes no lock.
    #[inline]
    pub fn lookup(&self, address: *const u8) -> Option<(&K, SizeClass)> {
        let mut regions = self.shared().store.regions();
        let region = regions.find(|region| region.contains(address))?;
        Some((&region.key, region.class))
    }

    /// How full each region is. It is exact when no other thread is using the pool.
    pub fn usage(&self) -> Usage {
        self.shared().store.usage()
    }

    #[inline]
    fn shared(&self) -> &Shared<K> {
        // SAFETY: the pool's share keeps it alive.
        unsafe { self.shared.as_ref() }
    }
}

impl<K> Drop for BlockPool<K> {
    fn drop(&mut self) {
        let mut lent = 0;
        for mut cache in self.shared().store.caches.each() {
            cache.closed = true;
            lent += cache.lent;
        }
        // SAFETY: this gives up the pool's share, less one for each block that was not returned
        // to an open cache. Each of those releases its own.
        unsafe { release(self.shared, POOL_SHARE - lent) }
    }
}

impl<K> fmt::Debug for BlockPool<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("BlockPool").field(&self.usage()).finish()
    }
}

/// One block, which dereferences to all of its bytes. It is aligned to 4 KiB.
///
/// Dropping it, on any thread, returns it. It stays valid and registered if the pool goes first.
pub struct Block<K> {
    start: *mut u8,
    shared: NonNull<Shared<K>>,
    id: BlockId,
    class: SizeClass,
}

// SAFETY: a block alone owns its bytes, and shares the store as a pool does.
unsafe impl<K: Send + Sync> Send for Block<K> {}
// SAFETY: a shared reference only reads the bytes and the key.
unsafe impl<K: Send + Sync> Sync for Block<K> {}

impl<K> Block<K> {
    /// The key of the block's region.
    #[inline]
    pub fn key(&self) -> &K {
        // SAFETY: the block keeps the store alive.
        let shared = unsafe { self.shared.as_ref() };
        &shared.store.region_of(self.id).key
    }

    /// The block's class.
    #[inline]
    pub fn class(&self) -> SizeClass {
        self.class
    }

    /// The length in bytes. It makes no slice, so it may be called while a device writes.
    #[inline]
    #[expect(clippy::len_without_is_empty, reason = "a block is never empty")]
    pub fn len(&self) -> usize {
        self.class.size()
    }

    /// The first byte's address. It makes no slice, and stays valid when the block is moved.
    #[inline]
    pub fn as_ptr(&self) -> *const u8 {
        self.start
    }

    /// The address for a device to write to. Until the device has finished, the block must be
    /// neither dropped nor dereferenced.
    #[inline]
    pub fn as_mut_ptr(&mut self) -> *mut u8 {
        self.start
    }
}

impl<K> Deref for Block<K> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        // SAFETY: the range is mapped, initialized, and this block's alone.
        unsafe { std::slice::from_raw_parts(self.start, self.len()) }
    }
}

impl<K> DerefMut for Block<K> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as for `deref`, and the block is borrowed exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start, self.len()) }
    }
}

impl<K> Drop for Block<K> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the block keeps the store alive until an open cache is unlocked, at the end of
        // this statement, or else until the release below.
        let closed = unsafe { self.shared.as_ref() }
            .store
            .put(self.id, self.class)
            .closed;
        if closed {
            // SAFETY: the pool counted this block as lent, and so left it a share.
            unsafe { release(self.shared, 1) }
        }
    }
}

impl<K> fmt::Debug for Block<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Block({} at {:p})", self.class, self.start)
    }
}
