//! Cached registrations by address and by age.

use std::{collections::BTreeMap, ops::Range, sync::Arc};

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
    clock: u64,
    bytes: usize,
    /// No entry is longer, which bounds a search.
    longest: usize,
    max_entries: usize,
    max_bytes: usize,
}

impl<T> Table<T> {
    pub(super) fn new(max_entries: usize, max_bytes: usize) -> Self {
        Self {
            entries: BTreeMap::new(),
            by_last_use: BTreeMap::new(),
            clock: 0,
            bytes: 0,
            longest: 0,
            max_entries,
            max_bytes,
        }
    }

    pub(super) fn len(&self) -> usize {
        self.entries.len()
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
        suits: impl Fn(&T) -> bool,
    ) -> Option<(Extent, Arc<T>)> {
        let (extent, _) = (self.overlapping(wanted.start..wanted.start + 1))
            .find(|(extent, value)| extent.serves(wanted) && suits(value))?;
        let (value, last_use) = self.entries.get_mut(&extent)?;
        self.by_last_use.remove(last_use);
        self.clock += 1;
        *last_use = self.clock;
        self.by_last_use.insert(self.clock, extent);
        Some((extent, Arc::clone(value)))
    }

    pub(super) fn has(&self, extent: Extent, value: &Arc<T>) -> bool {
        (self.entries.get(&extent)).is_some_and(|(known, _)| Arc::ptr_eq(known, value))
    }

    /// Whether the bounds could ever allow such an entry.
    pub(super) fn admits(&self, extent: Extent) -> bool {
        self.max_entries > 0 && extent.len() <= self.max_bytes
    }

    /// Adds an entry in place of those that it serves for, unless those in use leave no room.
    pub(super) fn insert(&mut self, extent: Extent, value: &Arc<T>) {
        self.remove_where(extent.start..extent.end, |old| extent.serves(old));
        while self.len() >= self.max_entries || self.bytes + extent.len() > self.max_bytes {
            if !self.evict() {
                return;
            }
        }
        self.clock += 1;
        self.entries.insert(extent, (Arc::clone(value), self.clock));
        self.by_last_use.insert(self.clock, extent);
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

    /// Removes the idle entry that was used longest ago, if there is one.
    pub(super) fn evict(&mut self) -> bool {
        let is_idle = |extent: &Extent| Arc::strong_count(&self.entries[extent].0) == 1;
        let oldest = self.by_last_use.values().copied().find(is_idle);
        oldest.map(|extent| self.remove(extent)).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(table: &mut Table<()>, range: Range<usize>) -> Option<Arc<()>> {
        table.find(range.into(), |()| true).map(|(_, value)| value)
    }

    #[test]
    fn an_entry_serves_for_any_part_of_it() {
        let mut table = Table::new(9, 999);
        table.insert((20..30).into(), &Arc::new(()));
        table.insert((10..90).into(), &Arc::new(()));
        assert_eq!(table.len(), 1, "the second serves for the first");
        let served =
            [10..90, 10..89, 11..90, 9..90, 10..91].map(|it| found(&mut table, it).is_some());
        assert_eq!(served, [true, true, true, false, false]);
    }

    #[test]
    fn the_oldest_idle_entry_makes_room_under_either_bound() {
        for mut table in [Table::new(3, 999), Table::new(9, 30)] {
            let ranges = [0..10, 10..20, 20..30, 30..40];
            let extents = ranges.clone().map(|it| Extent::from(it));
            let in_use = Arc::new(());
            table.insert(extents[0], &in_use);
            table.insert(extents[1], &Arc::new(()));
            table.insert(extents[2], &Arc::new(()));
            found(&mut table, 10..20).unwrap();
            table.insert(extents[3], &Arc::new(()));
            let held = ranges.map(|it| found(&mut table, it));
            assert_eq!(
                held.each_ref().map(Option::is_some),
                [true, true, false, true]
            );
            table.insert(extents[2], &Arc::new(()));
            assert!(found(&mut table, 20..30).is_none(), "all are in use");
        }
    }

    #[test]
    fn invalidation_removes_exactly_what_overlaps() {
        let mut random = fastrand::Rng::with_seed(1);
        let (mut table, mut model) = (Table::new(9999, 99_999), Vec::new());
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
