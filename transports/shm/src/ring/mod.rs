//! A ring of messages from one producer to one consumer.
//!
//! # Records
//!
//! The ring holds [records](ucrux_ucs::record). A header is never zero, and the
//! producer zeroes the next header's place before it publishes one. So the consumer finds a small
//! message and the news of it in one cache line, and neither side shares an index per message.
//! Positions only grow. A record that passes the ring's end runs on into spare room behind it.
//!
//! # Attention
//!
//! The consumer chooses, for each ring, how it learns of messages:
//!
//! - *Signalled*: after each message the producer rings the consumer's [`Bell`], with a locked
//!   instruction. The ring costs the consumer nothing while it is silent, and the consumer may sleep.
//! - *Polled*: the consumer watches the ring, and the producer needs no fence.
//!
//! Going from polled to signalled races with a send in progress. The consumer settles that with a
//! heavy barrier, which stands in for the fence that the producer leaves out.

mod bell;
mod consumer;
mod medium;
mod producer;
#[cfg(test)]
mod tests;

pub(crate) use bell::Bell;
pub(crate) use consumer::{Consumer, Run};
pub(crate) use medium::{Control, Medium};
pub(crate) use producer::{Duty, Producer};
use ucrux_ucs::record;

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

/// A ring's dimensions, known to be workable.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    capacity: u32,
    max_message: u32,
}

impl Geometry {
    pub(crate) const MAX_MESSAGE: usize = 16 << 20;

    /// With room for four messages, the credit that the consumer holds back never blocks one.
    pub(crate) fn new(capacity: usize, max_message: usize) -> Option<Self> {
        let workable = capacity.is_power_of_two()
            && (4096..=1 << 30).contains(&capacity)
            && max_message <= (capacity / 4).min(Self::MAX_MESSAGE);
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
        (self.capacity() + footprint(self.max_message())) as usize
    }
}
