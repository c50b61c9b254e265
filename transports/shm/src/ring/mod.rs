//! A ring of messages from one producer to one consumer.
//!
//! # Records
//!
//! A record is a header word and its payload, padded to 16 bytes. A header is never zero, and the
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
pub(crate) use consumer::{Consumer, Record};
pub(crate) use medium::{Control, Medium};
pub(crate) use producer::{Duty, Producer};
use ucrux_uct::AmId;

pub(crate) const HEADER: u64 = 8;
pub(crate) const ALIGNMENT: u64 = 16;

/// The values of [`Control::attention`].
mod attention {
    /// The consumer has not taken the ring yet, and will look at it when it does.
    pub(super) const UNCLAIMED: u64 = 0;
    pub(super) const SIGNALLED: u64 = 1;
    pub(super) const POLLED: u64 = 2;
}

/// Keeps the header of an empty message for id 0 from being zero.
const PRESENT: u64 = 0x80;

#[inline]
fn encode(id: AmId, len: usize) -> u64 {
    (len as u64) << 8 | PRESENT | u64::from(id.get())
}

/// The id and the length, which is not checked yet.
#[inline]
fn decode(header: u64) -> (AmId, u64) {
    (AmId::new(header as u8 % AmId::COUNT), header >> 8)
}

/// The room that a message of `len` bytes takes.
#[inline]
const fn footprint(len: u64) -> u64 {
    (HEADER + len + ALIGNMENT - 1) & !(ALIGNMENT - 1)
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
        (self.capacity() + footprint(self.max_message.into())) as usize
    }
}
