//! A ring of messages from one producer to one consumer.
//!
//! # Records
//!
//! The ring holds [records](record). A header is never zero, and the
//! producer zeroes the next header's place before it publishes one. So the consumer finds a small
//! message and the news of it in one cache line, and neither side shares an index per message.
//! Positions only grow. A record that passes the ring's end runs on into spare room behind it.
//!
//! A large record is *spaced*: its payload has its own cache lines, so that the consumer's polling
//! does not disturb the copy, and a gap follows it. If it passes the ring's end, the next starts the
//! new lap. Equal messages thus keep their places, and so do the lines that the consumer has taken.
//!
//! # Attention
//!
//! The consumer chooses, for each ring, how it learns of messages:
//!
//! - *Signalled*: after each message the producer rings the consumer's [bell](crate::bell), with a locked
//!   instruction. The ring costs the consumer nothing while it is silent, and the consumer may sleep.
//! - *Polled*: the consumer watches the ring, and the producer needs no fence.
//!
//! Going from polled to signalled races with a send in progress. The consumer settles that with a
//! heavy barrier, which stands in for the fence that the producer leaves out.

mod consumer;
mod medium;
mod producer;
pub(crate) mod record;
pub(crate) mod spaced;
#[cfg(test)]
mod tests;

pub(crate) use consumer::{Consumer, Run};
pub(crate) use medium::{Control, Medium};
pub(crate) use producer::{Producer, Signal};

pub(crate) const ALIGNMENT: u64 = record::ALIGNMENT as u64;

/// The values of [`Control::attention`].
mod attention {
    pub(super) const POLLED: u64 = 0;
    pub(super) const SIGNALLED: u64 = 1;
    /// The consumer has not taken the ring yet, and will look at it when it does.
    pub(super) const UNCLAIMED: u64 = 2;
}

#[inline]
const fn footprint(len: usize) -> u64 {
    record::footprint(len) as u64
}

/// From this length on, a message is worth spacing.
pub(crate) const LARGE: usize = 512;

/// Marks, in the id of a header, a record that is *spaced*.
const SPACED: u8 = 0x40;
/// A cache line, and the one that is prefetched with it.
const SPACING: u64 = 128;
/// The consumer's processor reads about this far past a payload. Without a gap it would take away the
/// lines that the producer is writing.
const GAP: u64 = 1024;

/// Where a record's payload starts, as an offset from its header.
#[inline]
fn payload_offset(position: u64, spaced: bool) -> usize {
    match spaced {
        true => (SPACING - position % SPACING) as usize,
        false => record::HEADER,
    }
}

/// Where a spaced record and its gap end, if the ring does not end first.
#[inline]
fn end_of_spaced(position: u64, len: usize) -> u64 {
    let end = position + (payload_offset(position, true) + len) as u64;
    (end + GAP).next_multiple_of(SPACING)
}

/// The most room that a message of `len` bytes takes, spaced or not.
#[inline]
const fn widest_footprint(len: usize) -> u64 {
    len as u64 + 2 * SPACING + GAP
}

/// A ring's dimensions, known to be workable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    capacity: u32,
    max_message: u32,
}

impl Geometry {
    pub(crate) const MIN_MESSAGE: usize = 64;
    pub(crate) const MAX_MESSAGE: usize = 16 << 20;

    /// With room for four messages, the credit that the consumer holds back never blocks one.
    pub(crate) fn new(capacity: usize, max_message: usize) -> Option<Self> {
        let workable = capacity.is_power_of_two()
            && (4096..=1 << 30).contains(&capacity)
            && (Self::MIN_MESSAGE..=(capacity / 4).min(Self::MAX_MESSAGE)).contains(&max_message);
        workable.then_some(Self {
            capacity: capacity as u32,
            max_message: max_message as u32,
        })
    }

    #[inline]
    pub(crate) fn capacity(self) -> u64 {
        self.capacity.into()
    }

    #[inline]
    pub(crate) fn max_message(self) -> usize {
        self.max_message as usize
    }

    /// The bytes of record storage, spare room included.
    pub(crate) fn storage(self) -> usize {
        (self.capacity() + widest_footprint(self.max_message())) as usize
    }

    /// The position at which the lap of `position` ends.
    #[inline]
    pub(crate) fn end_of_lap(self, position: u64) -> u64 {
        (position | (self.capacity() - 1)) + 1
    }

    /// The position after a spaced record.
    #[inline]
    fn after_spaced(self, position: u64, len: usize) -> u64 {
        end_of_spaced(position, len).min(self.end_of_lap(position))
    }
}
