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
            (0..class.window).map(move |at| class.first + ((window.0 + at) & (class.count - 1)))
        })
    }
}

/// Which cells a sender uses. The windows of different senders overlap at random.
#[derive(Clone, Copy)]
pub(crate) struct Window(usize);

impl Window {
    /// `name` is that of the sender's interface, and so is random.
    pub(crate) fn of(name: u64) -> Self {
        Self(usize::from(name as u16))
    }
}
