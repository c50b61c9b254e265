//! The reading end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucrux_uct::AmId;

use super::{Medium, attention, decode, footprint, medium::Word};

/// Credit returns in this many parts per lap, so the line that carries it rarely changes hands.
const CREDIT_PARTS: u64 = 8;

/// A message whose payload stays in place until [`Consumer::release`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Record {
    pub(crate) id: AmId,
    pub(crate) position: u64,
    /// At most the geometry's longest message.
    pub(crate) len: usize,
}

pub(crate) struct Consumer<M> {
    /// Where the next record is.
    position: u64,
    /// The position at which credit is due.
    credit_at: u64,
    medium: M,
}

impl<M: Medium> Consumer<M> {
    pub(crate) fn new(medium: M) -> Self {
        Self {
            position: 0,
            credit_at: medium.geometry().capacity() / CREDIT_PARTS,
            medium,
        }
    }

    #[inline]
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Whether a record waits. If [`take`](Self::take) then gives none, it is corrupt.
    #[inline]
    pub(crate) fn has_record(&self) -> bool {
        self.medium.header(self.position).load(Relaxed) != 0
    }

    /// Gives up to `most` records to `each`, and returns how many. It stops early once credit is
    /// due, so that the producer refills one part of the ring while this side reads another.
    #[inline]
    pub(crate) fn take(&mut self, most: usize, mut each: impl FnMut(&M, Record)) -> usize {
        let max_message = self.medium.geometry().max_message() as u64;
        let mut position = self.position;
        let mut taken = 0;
        while taken < most {
            // The length is read once, so a peer cannot change it after the check.
            let header = self.medium.header(position).load(Acquire);
            let (id, len) = decode(header);
            if header == 0 || len > max_message {
                break;
            }
            let record = Record {
                id,
                position,
                len: len as usize,
            };
            each(&self.medium, record);
            position += footprint(len);
            taken += 1;
            if position >= self.credit_at {
                break;
            }
        }
        self.position = position;
        taken
    }

    /// Whether the next record claims an impossible length.
    pub(crate) fn is_corrupt(&self) -> bool {
        let (_, len) = decode(self.medium.header(self.position).load(Relaxed));
        len > self.medium.geometry().max_message() as u64
    }

    #[inline]
    pub(crate) fn credit_is_due(&self) -> bool {
        self.position >= self.credit_at
    }

    /// Lets the producer overwrite every record taken so far, and tells whether to wake it.
    #[must_use]
    pub(crate) fn release(&mut self) -> bool {
        let control = self.medium.control();
        self.credit_at = self.position + self.medium.geometry().capacity() / CREDIT_PARTS;
        control.released.0.store(self.position, Release);
        M::Word::full_fence();
        control.wants_room.0.load(Relaxed) != 0 && control.wants_room.0.swap(0, Relaxed) != 0
    }

    /// Takes a new ring, as signalled. Look at it once afterwards.
    pub(crate) fn claim(&self) {
        self.ask_for_signals();
        M::Word::full_fence();
    }

    /// Stops polling. Issue a heavy barrier, then look at the ring once more.
    pub(crate) fn ask_for_signals(&self) {
        let attention = &self.medium.control().attention.0;
        attention.store(attention::SIGNALLED, Release);
    }

    /// Promises to poll from now on.
    pub(crate) fn waive_signals(&self) {
        let attention = &self.medium.control().attention.0;
        attention.store(attention::POLLED, Release);
    }

    /// Tells the producer that the hang-up to come is no failure.
    pub(crate) fn close(&self) {
        self.medium.control().closed.0.store(1, Release);
    }
}
