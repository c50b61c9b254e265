//! The exclusive DCIs that are free. The last one released is the next one taken, which keeps few of
//! them warm, in this cache and in the card's.

use super::NO_DCI;
use crate::settings::MAX_DCIS;

/// A power of two with a place beyond the last DCI, so that a mask stands in for each bounds check.
const PLACES: usize = (MAX_DCIS as usize + 1).next_power_of_two();

pub(crate) struct Stack {
    /// The free DCIs are those from `top` to `len`, and [`NO_DCI`] follows them.
    places: [u16; PLACES],
    /// How many are held.
    pub(crate) top: usize,
    len: usize,
}

impl Default for Stack {
    fn default() -> Self {
        Self {
            places: [NO_DCI; PLACES],
            top: 0,
            len: 0,
        }
    }
}

impl Stack {
    /// How many DCIs it has, free or held.
    pub(crate) fn len(&self) -> usize {
        self.len
    }

    #[cfg(feature = "testing")]
    pub(crate) fn places(&self) -> &[u16] {
        &self.places[..self.len]
    }

    /// Adds a new DCI at the bottom.
    pub(super) fn add(&mut self, index: u16) {
        self.places[self.len] = index;
        self.len += 1;
    }

    /// The next free DCI, or [`NO_DCI`].
    #[inline(always)]
    pub(super) fn peek(&self) -> u16 {
        self.places[self.top % PLACES]
    }

    /// Takes that DCI.
    #[inline(always)]
    pub(super) fn pop(&mut self) {
        debug_assert!(self.top < self.len);
        self.top += 1;
    }

    /// Frees a DCI that has no owner any more.
    #[inline(always)]
    pub(super) fn push(&mut self, index: u16) {
        self.top -= 1;
        self.places[self.top % PLACES] = index;
    }
}
