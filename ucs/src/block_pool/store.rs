//! Where blocks are found and put back: caches, then buckets, then regions.
//!
//! Locks are taken in the order growth, cache, bucket, and never two of a kind at once.
//! Only the registration callback can panic under one, and it leaves nothing half done.

use std::sync::{Mutex, OnceLock};

use super::cache::{BlockId, Cache, Caches, FreeLists};
use super::region::{Region, Register};
use super::settings::MAX_REGIONS;
use super::spin::Guard;
use super::{BlockPoolSettings, Counts, RegionUsage, SizeClass, Usage};
use crate::{Error, Result, lock};

pub(super) struct Store<K> {
    pub(super) caches: Caches,
    buckets: Box<[Mutex<FreeLists>]>,
    /// Filled from the front. Declared before `growth`, which may own the keys' device.
    regions: [OnceLock<Region<K>>; MAX_REGIONS],
    growth: Mutex<Box<Register<K>>>,
    growth_size: usize,
    max_regions: usize,
}

impl<K> Store<K> {
    pub(super) fn new(settings: &BlockPoolSettings, register: Box<Register<K>>) -> Result<Self> {
        settings.check().map_err(|_| Error::InvalidArgument)?;
        let store = Self {
            caches: Caches::new(settings.buckets),
            buckets: (0..settings.buckets).map(|_| Mutex::default()).collect(),
            regions: std::array::from_fn(|_| OnceLock::new()),
            growth: Mutex::new(register),
            growth_size: settings.growth_size.0,
            max_regions: settings.max_regions,
        };
        let size = settings.initial_size.0;
        store.add_region(SizeClass::Small, size, &mut **lock(&store.growth))?;
        Ok(store)
    }

    #[inline]
    pub(super) fn regions(&self) -> impl Iterator<Item = &Region<K>> {
        self.regions.iter().map_while(OnceLock::get)
    }

    #[inline]
    pub(super) fn region_of(&self, id: BlockId) -> &Region<K> {
        let region = self.regions[id.region()].get();
        region.expect("a block's region exists")
    }

    #[inline]
    pub(super) fn take(&self, class: SizeClass) -> Result<BlockId> {
        match self.take_nearby(class) {
            Some(id) => Ok(id),
            None => self.take_or_grow(class),
        }
    }

    /// Frees a block. The cache comes back locked, because unlocking it may let another thread
    /// destroy the store.
    #[inline]
    pub(super) fn put(&self, id: BlockId, class: SizeClass) -> Guard<'_, Cache> {
        let mut cache = self.caches.own();
        if cache.free.of(class).len() >= 2 * class.batch() {
            self.spill(&mut cache, class, class.batch());
        }
        cache.free.of(class).push(id);
        cache.lent -= 1;
        cache
    }

    #[inline]
    fn take_nearby(&self, class: SizeClass) -> Option<BlockId> {
        let mut cache = self.caches.own();
        let id = match cache.free.of(class).pop() {
            Some(id) => id,
            None => self.refill(&mut cache, class)?,
        };
        cache.lent += 1;
        Some(id)
    }

    /// Prefers blocks that have been used to new ones, whose pages are not yet resident.
    #[cold]
    fn refill(&self, cache: &mut Cache, class: SizeClass) -> Option<BlockId> {
        let (before, from_own) = self.buckets.split_at(cache.bucket);
        let cached = cache.free.of(class);
        for bucket in from_own.iter().chain(before) {
            let mut bucket = lock(bucket);
            let shared = bucket.of(class);
            cached.extend(shared.drain(shared.len().saturating_sub(class.batch())..));
            if !cached.is_empty() {
                return cached.pop();
            }
        }
        let mut regions = self.regions().enumerate().filter(|(_, r)| r.class == class);
        regions.find_map(|(number, region)| Some(BlockId::new(number, region.carve()?)))
    }

    /// Moves the `count` blocks that have been cached longest to the cache's bucket.
    #[cold]
    fn spill(&self, cache: &mut Cache, class: SizeClass, count: usize) {
        let mut bucket = lock(&self.buckets[cache.bucket]);
        bucket.of(class).extend(cache.free.of(class).drain(..count));
    }

    /// Takes a block from any thread's cache, and shares the rest of that cache.
    fn steal(&self, class: SizeClass) -> Option<BlockId> {
        self.caches.each().find_map(|mut cache| {
            let id = cache.free.of(class).pop()?;
            cache.lent += 1;
            let rest = cache.free.of(class).len();
            self.spill(&mut cache, class, rest);
            Some(id)
        })
    }

    #[cold]
    fn take_or_grow(&self, class: SizeClass) -> Result<BlockId> {
        let mut register = lock(&self.growth);
        loop {
            // Another thread may have grown the pool while this one waited for the lock.
            if let Some(id) = self.steal(class).or_else(|| self.take_nearby(class)) {
                return Ok(id);
            }
            self.add_region(class, self.growth_size, &mut **register)?;
        }
    }

    /// `register` is borrowed from the growth lock, so no other thread is adding one.
    fn add_region(&self, class: SizeClass, size: usize, register: &mut Register<K>) -> Result<()> {
        let allowed = &self.regions[..self.max_regions];
        let vacant = allowed.iter().find(|slot| slot.get().is_none());
        let vacant = vacant.ok_or(Error::OutOfMemory)?;
        let region = Region::new(class, size, register)?;
        vacant.get_or_init(|| region);
        Ok(())
    }

    pub(super) fn usage(&self) -> Usage {
        let mut free = [0; MAX_REGIONS];
        let mut count = |lists: &FreeLists| lists.iter().for_each(|id| free[id.region()] += 1);
        self.caches.each().for_each(|cache| count(&cache.free));
        self.buckets.iter().for_each(|bucket| count(&lock(bucket)));
        let regions = self.regions().zip(free).map(|(region, free)| RegionUsage {
            class: region.class,
            counts: Counts {
                blocks: region.blocks as usize,
                in_use: (region.carved() as usize).saturating_sub(free),
            },
        });
        Usage {
            regions: regions.collect(),
        }
    }
}
