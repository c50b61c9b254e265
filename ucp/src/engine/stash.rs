//! The bytes of unexpected messages that are too long to keep inline, and the offers of rendezvous.

use std::ops::{Index, IndexMut};

use slab::Slab;

use super::flow::Charge;

/// The most that emptied stashes hold for reuse, in bytes.
const MOST_SPARE: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Stashes {
    used: Slab<(Vec<u8>, Charge)>,
    /// A stream of like messages then needs no allocation.
    spare: Vec<Vec<u8>>,
    spare_bytes: usize,
}

impl Stashes {
    /// Keeps `start`, with room for `len` bytes in all.
    #[inline]
    pub(super) fn insert(&mut self, start: &[u8], len: usize, charge: Charge) -> usize {
        let spare = self.spare.pop();
        self.spare_bytes -= spare.as_ref().map_or(0, Vec::capacity);
        // A much larger one would hold memory that the budget does not count.
        let fitting = spare.filter(|it| (len..=len + len / 4).contains(&it.capacity()));
        let mut bytes = fitting.unwrap_or_else(|| Vec::with_capacity(len));
        bytes.extend_from_slice(start);
        self.used.insert((bytes, charge))
    }

    /// Gives a stash's bytes, which are worth [recycling](Self::recycle).
    #[inline]
    pub(super) fn remove(&mut self, stash: usize) -> (Vec<u8>, Charge) {
        self.used.remove(stash)
    }

    #[inline]
    pub(super) fn recycle(&mut self, mut bytes: Vec<u8>) {
        if (1..=MOST_SPARE - self.spare_bytes).contains(&bytes.capacity()) {
            self.spare_bytes += bytes.capacity();
            bytes.clear();
            self.spare.push(bytes);
        }
    }
}

impl Index<usize> for Stashes {
    type Output = Vec<u8>;

    #[inline]
    fn index(&self, stash: usize) -> &Vec<u8> {
        &self.used[stash].0
    }
}

impl IndexMut<usize> for Stashes {
    fn index_mut(&mut self, stash: usize) -> &mut Vec<u8> {
        &mut self.used[stash].0
    }
}
