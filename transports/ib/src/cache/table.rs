//! Cached registrations by address and by age.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

/// One for all tables, so that the ages of their entries compare.
fn now() -> u64 {
    static CLOCK: AtomicU64 = AtomicU64::new(0);
    CLOCK.fetch_add(1, Relaxed)
}

/// The exact bytes of a registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Extent {
    start: usize,
    end: usize,
}

impl From<Range<usize>> for Extent {
    fn from(Range { start, end }: Range<usize>) -> Self {
        Self { start, end }
    }
}

impl Extent {
    fn len(self) -> usize {
        self.end - self.start
    }

    fn serves(self, wanted: Self) -> bool {
        self.start <= wanted.start && wanted.end <= self.end
    }
}

/// An entry is idle while nothing else holds its `T`.
pub(super) struct Table<T> {
    /// With the time of each one's last use.
    entries: BTreeMap<Extent, (Arc<T>, u64)>,
    by_last_use: BTreeMap<u64, Extent>,
    bytes: usize,
    /// No entry is longer, which bounds a search.
    longest: usize,
}

impl<T> Table<T> {
    pub(super) fn new() -> Self {
        Self {
            entries: BTreeMap::new(),
            by_last_use: BTreeMap::new(),
            bytes: 0,
            longest: 0,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// The entries with a byte in `range`, the highest first.
    fn overlapping(&self, range: Range<usize>) -> impl Iterator<Item = (Extent, &Arc<T>)> {
        let at = |start| Extent::from(start..start);
        let lowest = range.start.saturating_sub(self.longest).min(range.end);
        let candidates = self.entries.range(at(lowest)..at(range.end)).rev();
        (candidates.map(|(extent, (value, _))| (*extent, value)))
            .filter(move |(extent, _)| extent.end > range.start)
    }

    /// An entry that serves for `wanted`, which becomes the newest.
    pub(super) fn find(
        &mut self,
        wanted: Extent,
        suits: impl Fn(Extent, &T) -> bool,
    ) -> Option<(Extent, Arc<T>)> {
        let (extent, _) = (self.overlapping(wanted.start..wanted.start + 1))
            .find(|(extent, value)| extent.serves(wanted) && suits(*extent, value))?;
        let (value, last_use) = self.entries.get_mut(&extent)?;
        self.by_last_use.remove(last_use);
        *last_use = now();
        self.by_last_use.insert(*last_use, extent);
        Some((extent, Arc::clone(value)))
    }

    pub(super) fn has(&self, extent: Extent, value: &Arc<T>) -> bool {
        (self.entries.get(&extent)).is_some_and(|(known, _)| Arc::ptr_eq(known, value))
    }

    /// Adds an entry in place of those that it serves for.
    pub(super) fn insert(&mut self, extent: Extent, value: &Arc<T>) {
        self.remove_where(extent.start..extent.end, |old| extent.serves(old));
        let now = now();
        self.entries.insert(extent, (Arc::clone(value), now));
        self.by_last_use.insert(now, extent);
        self.bytes += extent.len();
        self.longest = self.longest.max(extent.len());
    }

    pub(super) fn remove(&mut self, extent: Extent) {
        if let Some((_, last_use)) = self.entries.remove(&extent) {
            self.by_last_use.remove(&last_use);
            self.bytes -= extent.len();
            self.longest = self.longest.min(self.bytes);
        }
    }

    /// Removes the entries with a byte in `range`.
    pub(super) fn invalidate(&mut self, range: Range<usize>) {
        self.remove_where(range, |_| true);
    }

    fn remove_where(&mut self, range: Range<usize>, goes: impl Fn(Extent) -> bool) {
        let extents = self.overlapping(range).map(|(extent, _)| extent);
        for extent in extents.filter(|&it| goes(it)).collect::<Vec<_>>() {
            self.remove(extent);
        }
    }

    /// The idle entry that was used longest ago, and when.
    pub(super) fn oldest_idle(&self) -> Option<(u64, Extent)> {
        let mut entries = self
            .by_last_use
            .iter()
            .map(|(&when, &extent)| (when, extent));
        entries.find(|(_, extent)| Arc::strong_count(&self.entries[extent].0) == 1)
    }

    /// Removes that entry, if there is one.
    pub(super) fn evict(&mut self) -> bool {
        self.oldest_idle()
            .map(|(_, extent)| self.remove(extent))
            .is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(table: &mut Table<()>, range: Range<usize>) -> Option<Arc<()>> {
        table
            .find(range.into(), |_, ()| true)
            .map(|(_, value)| value)
    }

    #[test]
    fn an_entry_serves_for_any_part_of_it() {
        let mut table = Table::new();
        table.insert((20..30).into(), &Arc::new(()));
        table.insert((10..90).into(), &Arc::new(()));
        assert_eq!(table.len(), 1, "the second serves for the first");
        let served =
            [10..90, 10..89, 11..90, 9..90, 10..91].map(|it| found(&mut table, it).is_some());
        assert_eq!(served, [true, true, true, false, false]);
    }

    #[test]
    fn the_oldest_idle_entry_is_evicted() {
        let (mut table, ranges, in_use) = (Table::new(), [0..10, 10..20, 20..30], Arc::new(()));
        table.insert((0..10).into(), &in_use);
        table.insert((10..20).into(), &Arc::new(()));
        table.insert((20..30).into(), &Arc::new(()));
        found(&mut table, 10..20).unwrap();
        assert!(table.evict());
        let held = ranges.map(|it| found(&mut table, it));
        assert_eq!(held.each_ref().map(Option::is_some), [true, true, false]);
        assert!(!table.evict(), "all are in use");
        assert_eq!((table.len(), table.bytes()), (2, 20));
    }

    #[test]
    fn invalidation_removes_exactly_what_overlaps() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (Table::new(), Vec::new());
        for _ in 0..2000 {
            let start = random.usize(..300);
            let range = start..start + random.usize(1..60);
            if random.u8(..4) == 0 {
                table.invalidate(range.clone());
                model.retain(|it: &Extent| it.end <= range.start || range.end <= it.start);
            } else {
                table.insert(Extent::from(range.clone()), &Arc::new(()));
                model.retain(|it| it.start < range.start || range.end < it.end);
                model.push(Extent::from(range));
                model.sort();
            }
            assert!(table.entries.keys().eq(&model));
        }
    }
}
