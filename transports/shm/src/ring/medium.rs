//! What a ring is made of. Being generic over it lets loom check the code that ships.

use std::sync::atomic::Ordering;

use ucrux_ucs::racy::{prefetch_for_read, prefetch_for_write};

use super::Geometry;
use crate::word::{Lone, Word};

/// The words ahead of the records. All are zero in a new ring.
#[derive(Default)]
#[repr(C)]
pub(crate) struct Control<W> {
    /// The position up to which the producer may overwrite.
    pub(super) released: Lone<W>,
    /// How the consumer wants to learn of messages. The producer reads it at every send.
    pub(super) attention: Lone<W>,
    /// Set by a producer that sleeps until there is room.
    pub(super) wants_room: Lone<W>,
    /// Set by a consumer that closes in good order.
    pub(super) closed: Lone<W>,
    /// Set by a producer after its last record.
    pub(super) left: Lone<W>,
}

/// A ring's storage.
pub(crate) trait Medium {
    type Word: Word;

    fn geometry(&self) -> Geometry;

    fn control(&self) -> &Control<Self::Word>;

    /// The place of a header at `position`.
    fn header(&self, position: u64) -> &Self::Word;

    /// A hint that the line at `position` is about to be written.
    #[inline]
    fn prefetch(&self, position: u64) {
        prefetch_for_write(std::ptr::from_ref(self.header(position)).cast());
    }

    /// A hint that the line at `position` is about to be read.
    #[inline]
    fn prefetch_to_read(&self, position: u64) {
        prefetch_for_read(std::ptr::from_ref(self.header(position)).cast());
    }

    /// Zeroes the place of every header from `from` up to `to`, which the consumer is not reading.
    #[inline]
    fn clear(&self, from: u64, to: u64) {
        for position in (from..to).step_by(super::ALIGNMENT as usize) {
            self.header(position).store(0, Ordering::Relaxed);
        }
    }
}
