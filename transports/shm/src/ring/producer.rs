//! The writing end of a ring.

use std::{
    ops::RangeInclusive,
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
};

use ucrux_ucs::racy::LINE;
use ucrux_uct::AmId;

use super::{
    ALIGNMENT, LARGE, Medium, SPACED, SPACING, attention, footprint, payload_offset, record,
    widest_footprint,
};
use crate::word::Word;

/// How far ahead headers' places are zeroed. Doing a stretch at once takes its cache lines from the
/// consumer together, and the processor skips reading the lines of a long one. A large record overwrites
/// the zeros unused, so the stretch grows with the bytes sent since the last of those.
const CLEAR_AHEAD: RangeInclusive<u64> = 2 << 10..=32 << 10;

/// Whether the consumer must be told of a message that was just published.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum Signal {
    Unneeded,
    /// Ask [`Producer::must_ring`].
    Wanted,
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
    /// The length of the last message whose length was not known beforehand.
    last_len: usize,
    /// Where the last record ends that was [`LARGE`], as far as this side has seen.
    last_large: u64,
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
            last_len: 0,
            last_large: 0,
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
        let end = self.position + footprint(len);
        if !self.may_write_up_to(end) {
            return false;
        }
        if end >= self.cleared {
            let ahead = (end - self.last_large).clamp(*CLEAR_AHEAD.start(), *CLEAR_AHEAD.end());
            self.cleared = (end + ahead).min(self.limit);
            self.medium.clear(end, self.cleared);
        }
        true
    }

    /// Whether [`publish_with`](Self::publish_with) has room for a message of `len` bytes.
    #[inline]
    pub(crate) fn has_room_for(&mut self, len: usize) -> bool {
        self.may_write_up_to(self.position + widest_footprint(len))
    }

    #[inline]
    fn may_write_up_to(&mut self, end: u64) -> bool {
        end < self.limit || {
            self.read_credit();
            end < self.limit
        }
    }

    /// Looks at the consumer's credit, and tells whether there is more.
    pub(crate) fn read_credit(&mut self) -> bool {
        // Credit for what was never sent, or taken back, would break this side's invariants.
        let released = self.medium.control().released.0.load(Acquire);
        let released = released.min(self.position) & !(ALIGNMENT - 1);
        let limit = self.limit.max(released + self.medium.geometry().capacity());
        std::mem::replace(&mut self.limit, limit) < limit
    }

    /// Publishes the payload written at [`position`](Self::position), which was prepared for.
    #[inline]
    pub(crate) fn publish(&mut self, id: AmId, len: usize) -> Signal {
        self.publish_up_to(
            self.position + footprint(len),
            record::encode(id.get(), len),
        )
    }

    #[inline]
    fn publish_up_to(&mut self, end: u64, header: u64) -> Signal {
        let position = std::mem::replace(&mut self.position, end);
        match record::publish(self.medium.header(position), header, self.attention()) {
            0 => Signal::Unneeded,
            _ => Signal::Wanted,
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
        let end_of_lap = self.medium.geometry().end_of_lap(self.position);
        ((self.cleared - ALIGNMENT).min(end_of_lap) - self.position) as usize
    }

    /// How many bytes, from the first payload's place on, somebody else may fill with
    /// [spaced](super::spaced) records.
    pub(crate) fn spaced_room(&self) -> usize {
        let end = (self.medium.geometry().end_of_lap(self.position)).min(self.limit);
        // The last payload is followed by a gap, a header, and the way to the next payload.
        let room = end.saturating_sub(self.position + widest_footprint(0) + SPACING);
        room as usize * usize::from(self.position.is_multiple_of(SPACING))
    }

    /// Moves past `bytes` of the records that somebody else has published.
    #[inline]
    pub(crate) fn skip(&mut self, bytes: usize, are_spaced: bool) {
        self.position += bytes as u64;
        if are_spaced && bytes > 0 {
            self.last_large = self.position;
        }
        self.cleared = self.cleared.max(self.position + ALIGNMENT);
    }

    /// Sends a message whose length is known only once `write` has written it, given its position
    /// and its payload's offset from there. If `write` fails or panics, nothing is sent, whatever it
    /// left behind.
    #[inline]
    pub(crate) fn publish_with<E>(
        &mut self,
        id: AmId,
        write: impl FnOnce(&M, u64, usize) -> Result<usize, E>,
    ) -> Result<(usize, Signal), E> {
        let (position, geometry) = (self.position, self.medium.geometry());
        // Guess that this message is like the last, and fetch the lines that would follow it.
        let spaced = self.last_len >= LARGE;
        if spaced {
            let next = geometry.after_spaced(position, self.last_len);
            self.medium.prefetch(next);
            self.medium.prefetch(next + SPACING);
        }
        let cleared = std::mem::replace(&mut self.cleared, position + ALIGNMENT);
        let len = write(&self.medium, position, payload_offset(position, spaced))?;
        let (end, id) = match spaced {
            true => (geometry.after_spaced(position, len), id.get() | SPACED),
            false => (position + footprint(len), id.get()),
        };
        if len >= LARGE {
            self.last_large = end;
        }
        if end >= cleared {
            self.medium.header(end).store(0, Relaxed);
        }
        (self.cleared, self.last_len) = (cleared.max(end + ALIGNMENT), len);
        Ok((len, self.publish_up_to(end, record::encode(id, len))))
    }

    /// Starts to take the lines for the payload of a next spaced message of `len` bytes.
    #[inline]
    pub(crate) fn expect(&self, len: usize) {
        let start = self.position + SPACING;
        let end = self.limit.min(start + len as u64);
        (start..end)
            .step_by(LINE)
            .for_each(|it| self.medium.prefetch(it));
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

    /// Tells the consumer that no more records come. Ring its bell afterwards.
    pub(crate) fn leave(&self) {
        self.medium.control().left.0.store(1, Release);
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
