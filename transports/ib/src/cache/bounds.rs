//! How much all of the process's caches may hold together.

use ucrux_ucs::sys::memory_limit;

use crate::{settings::CacheSettings, verbs::Device};

pub(super) struct Bounds {
    max_entries: usize,
    max_bytes: usize,
}

impl Bounds {
    pub(super) fn new(settings: &CacheSettings) -> Self {
        let max_bytes = (settings.rcache_max_size.value()).map_or_else(
            || memory_limit() / 4,
            |limit| limit.value().map_or(usize::MAX, |bytes| bytes.0),
        );
        let max_entries = settings.rcache_max_regions.unwrap_or(usize::MAX);
        Self {
            max_entries,
            max_bytes,
        }
    }

    /// Whether they could ever allow an entry of `len` bytes.
    pub(super) fn admit(&self, len: usize) -> bool {
        self.max_entries > 0 && len <= self.max_bytes
    }

    /// Evicts the oldest entries of any cache until the bounds hold, and tells whether they do. It
    /// locks one cache at a time, so the caller must have none locked.
    pub(super) fn enforce(&self) -> bool {
        let devices = Device::all();
        let caches = || devices.iter().map(|it| &it.cache);
        loop {
            let (mut entries, mut bytes) = (0, 0);
            for cache in caches() {
                let table = &cache.contents().table;
                (entries, bytes) = (entries + table.len(), bytes + table.bytes());
            }
            if entries <= self.max_entries && bytes <= self.max_bytes {
                return true;
            }
            let idle = caches().filter_map(|it| Some((it.contents().table.oldest_idle()?, it)));
            let Some((_, cache)) = idle.min_by_key(|(oldest, _)| *oldest) else {
                return false;
            };
            cache.contents().table.evict();
        }
    }
}
