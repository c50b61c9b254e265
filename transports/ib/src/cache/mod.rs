//! The registration cache, which a protection domain's transports share.
//!
//! A registration stays after its transfer only if it has an [`Invalidation`], so that none is
//! found after its addresses have lost their pages. It gives peers no rights: one that must
//! read it gets one of the [`Windows`] for that transfer.

mod bounds;
mod invalidation;
mod table;
mod windows;

use std::{
    sync::{
        Arc, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Instant,
};

use bounds::Bounds;
use invalidation::{Invalidation, Refusal};
pub(crate) use invalidation::{Methods, check_methods};
pub(crate) use table::Extent;
use table::Table;
use ucrux_ucs::{
    lock,
    sys::unmaps::{Unmaps, end_unused_watches},
};
use ucrux_uct::{Memory, SetupError, transport::Setup};
pub(crate) use windows::{Opening, Windows};

use crate::{
    settings::CacheSettings,
    verbs::{MemoryRegion, Paging},
};

const TOO_LARGE: &str = "a buffer that the registration cache has no room for is registered anew for each \
    long transfer; register it once, or raise RCACHE_MAX_SIZE and RCACHE_MAX_REGIONS";
const READ_ONLY: &str =
    "a read-only buffer is registered anew for each long transfer; register it once";

/// Ending watches scans the address space, which may be vast. It gets one part in this many of the time.
const SCAN_SPACING: u32 = 100;

/// A registration, which lasts while the cache or a transfer holds it.
pub(crate) struct Entry {
    pub(crate) region: MemoryRegion,
    /// `None` if it is not for the cache.
    invalidation: Option<Invalidation>,
}

impl From<MemoryRegion> for Entry {
    fn from(region: MemoryRegion) -> Self {
        let invalidation = None;
        Self {
            region,
            invalidation,
        }
    }
}

pub(crate) struct Cache {
    contents: Mutex<Contents>,
    bounds: Bounds,
    /// Set once it is known to take none of the program's own memory.
    is_refusing: AtomicBool,
    next_scan: Mutex<Instant>,
}

struct Contents {
    table: Table<Entry>,
    /// `None` until the first lookup.
    unmaps: Option<Unmaps>,
}

impl Contents {
    fn drop_unmapped(&mut self) {
        (self.unmaps.iter_mut().flatten()).for_each(|range| self.table.invalidate(range));
    }
}

impl Cache {
    pub(crate) fn new(settings: &CacheSettings) -> Self {
        let (table, unmaps) = (Table::new(), None);
        Self {
            contents: Mutex::new(Contents { table, unmaps }),
            bounds: Bounds::new(settings),
            is_refusing: AtomicBool::new(false),
            next_scan: Mutex::new(Instant::now()),
        }
    }

    pub(crate) fn is_refusing(&self) -> bool {
        self.is_refusing.load(Relaxed)
    }

    fn contents(&self) -> MutexGuard<'_, Contents> {
        let mut contents = lock(&self.contents);
        contents.drop_unmapped();
        contents
    }

    /// A good registration that serves for `wanted`, and has no other bytes if it `is_exact`.
    pub(crate) fn find(
        &self,
        wanted: Extent,
        is_exact: bool,
        methods: &Methods,
    ) -> Option<Arc<Entry>> {
        let suits = |extent, it: &Entry| {
            (!is_exact || extent == wanted)
                && (methods.on_demand || !matches!(it.invalidation, Some(Invalidation::OnDemand)))
        };
        let mut contents = self.contents();
        contents.unmaps.get_or_insert_default();
        let (extent, entry) = contents.table.find(wanted, suits)?;
        if !entry.invalidation.as_ref().is_some_and(Invalidation::holds) {
            contents.table.remove(extent);
        }
        // That check vouches only for what the log does not have by now.
        contents.drop_unmapped();
        (contents.table.has(extent, &entry)).then_some(entry)
    }

    /// After [`find`](Self::find) has failed, has `register` make a registration of `memory`. It is
    /// kept if that is safe and there is room.
    pub(crate) fn add(
        &self,
        memory: &Memory,
        is_reported: bool,
        (methods, setup): (&Methods, &Setup),
        register: impl FnOnce(Paging) -> Result<MemoryRegion, SetupError>,
    ) -> Result<Arc<Entry>, SetupError> {
        let is_admitted = self.bounds.admit(memory.len());
        let invalidation =
            match is_admitted.then(|| methods.choose(memory.addresses(), is_reported)) {
                Some(Ok(invalidation)) => Some(invalidation),
                Some(Err(refusal)) => {
                    setup.fall_back(&refusal.explain())?;
                    (self.is_refusing).fetch_or(matches!(refusal, Refusal::AllMemory(_)), Relaxed);
                    None
                }
                None => {
                    setup.fall_back(TOO_LARGE)?;
                    None
                }
            };
        // The lock is not held, since registering may evict.
        let region = register(match invalidation {
            Some(Invalidation::OnDemand) => Paging::OnDemand,
            _ => Paging::Pinned,
        })?;
        // A later write may move pages that were pinned only for reading, and nothing reports that.
        if invalidation.is_some() && !region.is_writable() {
            setup.fall_back(READ_ONLY)?;
        }
        let invalidation = invalidation.filter(|_| region.is_writable());
        let entry = Arc::new(Entry {
            region,
            invalidation,
        });
        if entry.invalidation.is_some() && !self.keep(memory.addresses().into(), &entry) {
            setup.fall_back(TOO_LARGE)?;
        }
        Ok(entry)
    }

    /// Adds an entry, unless those in use leave no room for it. Tells whether there was.
    fn keep(&self, extent: Extent, entry: &Arc<Entry>) -> bool {
        self.contents().table.insert(extent, entry);
        let has_room = self.bounds.enforce();
        if !has_room {
            let table = &mut self.contents().table;
            if table.has(extent, entry) {
                table.remove(extent);
            }
        }
        has_room
    }

    /// Unpins the pages that the program has given up, unless another thread is in the cache, and
    /// stops watching what has left it.
    pub(crate) fn tidy(&self) {
        if let Ok(mut contents) = self.contents.try_lock() {
            contents.drop_unmapped();
        }
        let began = Instant::now();
        if let Ok(mut next_scan) = self.next_scan.try_lock()
            && began >= *next_scan
        {
            end_unused_watches();
            *next_scan = began + began.elapsed() * SCAN_SPACING;
        }
    }

    /// Gives up something that is not in use, and tells whether there was any.
    pub(crate) fn shrink(&self) -> bool {
        let mut contents = lock(&self.contents);
        let before = contents.table.len();
        contents.drop_unmapped();
        contents.table.len() < before || contents.table.evict()
    }
}

impl Drop for Cache {
    fn drop(&mut self) {
        let contents = self.contents.get_mut();
        contents.unwrap_or_else(PoisonError::into_inner).table = Table::new();
        end_unused_watches();
    }
}
