//! The writing end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed};

use ucrux_ucs::record::{self, Word};
use ucrux_uct::AmId;

use super::{ALIGNMENT, Medium, attention, footprint};

/// How far ahead headers' places are zeroed. Doing a stretch at once takes its cache lines from the
/// consumer together, instead of one on the critical path of every fourth message.
const CLEAR_AHEAD: u64 = 2048;

/// What the producer owes after publishing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Duty {
    None,
    /// Ask [`Producer::must_ring`].
    Attend,
}

pub(crate) struct Producer<M> {
    /// Where the next record goes.
    position: u64,
    /// Headers' places from `position` up to here are zero. It is past `position`, and at most
    /// `limit`.
    cleared: u64,
    medium: M,
    /// Where the room ends, as of the last look at the consumer's credit.
    limit: u64,
}

impl<M: Medium> Producer<M> {
    /// `medium` must be all zero.
    pub(crate) fn new(medium: M) -> Self {
        let limit = medium.geometry().capacity();
        (medium.control().attention.0).store(attention::UNCLAIMED, Relaxed);
        Self {
            position: 0,
            cleared: limit,
            medium,
            limit,
        }
    }

    #[inline]
    pub(crate) fn medium(&self) -> &M {
        &self.medium
    }

    #[inline]
    pub(crate) fn position(&self) -> u64 {
        self.position
    }

    /// Gets ready for a message of `len` bytes to be written and published, if there is room.
    #[inline]
    pub(crate) fn prepare_for(&mut self, len: usize) -> bool {
        if !self.has_room_for(len) {
            return false;
        }
        let end = self.position + footprint(len);
        if end >= self.cleared {
            self.cleared = (end + CLEAR_AHEAD).min(self.limit);
            self.medium.clear(end, self.cleared);
        }
        true
    }

    /// Whether a message of `len` bytes and the header after it fit.
    #[inline]
    pub(crate) fn has_room_for(&mut self, len: usize) -> bool {
        let end = self.position + footprint(len);
        end < self.limit || {
            self.read_credit();
            end < self.limit
        }
    }

    fn read_credit(&mut self) {
        // Credit for what was never sent, or taken back, would break this side's invariants.
        let released = self.medium.control().released.0.load(Acquire);
        let released = released.min(self.position) & !(ALIGNMENT - 1);
        self.limit = self.limit.max(released + self.medium.geometry().capacity());
    }

    /// Publishes the payload written at [`position`](Self::position), which was prepared for.
    #[inline]
    pub(crate) fn publish(&mut self, id: AmId, len: usize) -> Duty {
        let position = self.position;
        self.position = position + footprint(len);
        let (place, attention) = (self.medium.header(position), self.attention());
        match record::publish(place, record::encode(id.get(), len), attention) {
            false => Duty::None,
            true => Duty::Attend,
        }
    }

    /// The word that [`record::publish`] needs.
    #[inline]
    pub(crate) fn attention(&self) -> &M::Word {
        &self.medium.control().attention.0
    }

    /// The prepared bytes from [`position`](Self::position) on, in which somebody else may publish
    /// records end to end.
    pub(crate) fn prepared(&self) -> usize {
        let capacity = self.medium.geometry().capacity();
        let to_end_of_lap = capacity - (self.position & (capacity - 1));
        (self.cleared - ALIGNMENT - self.position).min(to_end_of_lap) as usize
    }

    /// Moves past `bytes` of such records.
    #[inline]
    pub(crate) fn skip(&mut self, bytes: usize) {
        self.position += bytes as u64;
    }

    /// Sends a message whose length is known only once `write` has written it, in room that was
    /// checked. If `write` fails or panics, nothing is sent, whatever it left behind.
    #[inline]
    pub(crate) fn publish_with<E>(
        &mut self,
        id: AmId,
        write: impl FnOnce(&M, u64) -> Result<usize, E>,
    ) -> Result<(usize, Duty), E> {
        let cleared = std::mem::replace(&mut self.cleared, self.position + ALIGNMENT);
        let len = write(&self.medium, self.position)?;
        let end = self.position + footprint(len);
        if end >= cleared {
            self.medium.header(end).store(0, Relaxed);
        }
        self.cleared = cleared.max(end + ALIGNMENT);
        Ok((len, self.publish(id, len)))
    }

    /// Whether the consumer needs its bell rung for what was just published.
    pub(crate) fn must_ring(&self) -> bool {
        // Either this sees the claim, or the consumer's first look sees the message.
        M::Word::full_fence();
        self.attention().load(Acquire) == attention::SIGNALLED
    }

    /// Whether the consumer has taken the ring.
    pub(crate) fn is_claimed(&self) -> bool {
        self.attention().load(Acquire) != attention::UNCLAIMED
    }

    /// Whether the consumer is done with everything that was sent.
    pub(crate) fn is_drained(&mut self) -> bool {
        self.read_credit();
        self.limit == self.position + self.medium.geometry().capacity()
    }

    /// Asks to be woken when room returns. Look for room once more before sleeping.
    pub(crate) fn ask_for_room(&self) {
        self.medium.control().wants_room.0.store(1, Relaxed);
        M::Word::full_fence();
    }

    /// Whether the consumer closed in good order.
    pub(crate) fn consumer_closed(&self) -> bool {
        self.medium.control().closed.0.load(Acquire) != 0
    }
}
