//! Where everything lies in a segment.
//!
//! After the first 4 KiB come the owners of the FIFO's cells, the cells, and the rings.

use std::ops::Range;

use ucrux_ucs::sys::page_size;

use super::RingMemory;
use crate::ring::Geometry;

pub(super) const OWNERS: usize = 4096;
/// The bytes of a cell before its payload.
pub(super) const HEADER: usize = size_of::<u64>();

/// The cells of one size.
struct Class {
    first: usize,
    /// A power of two.
    count: usize,
    /// How many of them one sender may use, so that it cannot take all.
    window: usize,
}

const CLASSES: [Class; 4] = [
    Class {
        first: 0,
        count: 2048,
        window: 64,
    },
    Class {
        first: 2048,
        count: 512,
        window: 32,
    },
    Class {
        first: 2560,
        count: 64,
        window: 16,
    },
    Class {
        first: 2624,
        count: 32,
        window: 16,
    },
];
/// The sizes of all classes but the last, which holds the longest message.
const SIZES: [usize; 3] = [512, 2048 + 128, 8192 + 128];

#[derive(Clone, Copy)]
pub(crate) struct Layout {
    /// Of the rings. Its longest message is the cells' too.
    pub(crate) geometry: Geometry,
    pub(crate) rings: usize,
    /// For each class, the offset of its first cell and the size of each.
    classes: [(usize, usize); CLASSES.len()],
    first_ring: usize,
}

impl Layout {
    pub(crate) const MAX_RINGS: usize = 256;
    pub(crate) const CELLS: usize = CLASSES[3].first + CLASSES[3].count;

    pub(crate) fn new(geometry: Geometry, rings: usize) -> Option<Self> {
        let largest = (HEADER + geometry.max_message()).next_multiple_of(128);
        let mut end = (OWNERS + Self::CELLS * size_of::<u64>()).next_multiple_of(page_size());
        let classes = std::array::from_fn(|class| {
            let size = SIZES.get(class).map_or(largest, |&size| size.min(largest));
            let first = end;
            end += size * CLASSES[class].count;
            (first, size)
        });
        (rings <= Self::MAX_RINGS).then_some(Self {
            geometry,
            rings,
            classes,
            first_ring: end.next_multiple_of(page_size()),
        })
    }

    pub(super) fn size(&self) -> usize {
        self.ring(self.rings).start
    }

    pub(super) fn ring(&self, key: usize) -> Range<usize> {
        let size = RingMemory::size(self.geometry);
        self.first_ring + key * size..self.first_ring + (key + 1) * size
    }

    /// A cell's bytes, header first.
    #[inline]
    pub(super) fn cell(&self, cell: usize) -> Range<usize> {
        assert!(cell < Self::CELLS);
        let class = CLASSES[1..].iter().filter(|it| cell >= it.first).count();
        let (first, size) = self.classes[class];
        let start = first + (cell - CLASSES[class].first) * size;
        start..start + size
    }

    /// The cells of `window` that hold `len` bytes, smallest first. The order never changes, so a
    /// sender with little in flight touches few pages.
    #[inline]
    pub(crate) fn cells_for(&self, len: usize, window: Window) -> impl Iterator<Item = usize> {
        let classes = CLASSES.iter().zip(self.classes);
        let fitting = classes.filter(move |(_, (_, size))| HEADER + len <= *size);
        fitting.flat_map(move |(class, _)| {
            let start = (usize::from(window.0) * class.count) >> u16::BITS;
            (0..class.window).map(move |at| class.first + ((start + at) & (class.count - 1)))
        })
    }
}

/// Which cells a sender uses: where they start in each class, in 65,536ths of the class.
#[derive(Clone, Copy)]
pub(crate) struct Window(u16);

impl Window {
    /// That of a segment's `number`th sender, from 0. Each halves the widest gap between the earlier
    /// ones, since a sender whose window lies under others' gets only what they leave.
    pub(super) fn of(number: u64) -> Self {
        Self((number as u16).reverse_bits())
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn windows_are_apart_while_a_class_has_room() {
        let layout = Layout::new(Geometry::new(256 << 10, 32 << 10).unwrap(), 0).unwrap();
        for class in &CLASSES {
            let cells = class.first..class.first + class.count;
            let senders = 0..(class.count / class.window) as u64;
            let used = senders.flat_map(|number| layout.cells_for(0, Window::of(number)));
            let used: HashSet<_> = used.filter(|cell| cells.contains(cell)).collect();
            assert_eq!(used.len(), class.count);
        }
    }
}
