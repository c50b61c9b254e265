//! The reading end of a ring.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use ucrux_ucs::racy::LINE;
use ucrux_uct::AmId;

use super::{
    Medium, SPACED, attention, end_of_spaced, footprint, payload_offset,
    record::{PRESENT, decode},
    widest_footprint,
};
use crate::word::Word;

/// Credit returns in this many parts per lap, so the line that carries it rarely changes hands.
const CREDIT_PARTS: u64 = 8;
/// The longest lone payload that is fetched before it is needed: a page and some headers. With a longer
/// one, the processor's own prefetcher catches up in time.
const FETCHED_EARLY: usize = 4096 + 64;

/// Consecutive messages of one id and length, whose payloads stay in place until [`Consumer::release`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Run {
    pub(crate) id: AmId,
    pub(crate) position: u64,
    /// Of the first payload, from `position`.
    pub(crate) offset: usize,
    /// At most the geometry's longest message.
    pub(crate) len: usize,
    /// From one payload to the next.
    pub(crate) stride: usize,
    pub(crate) count: u16,
}

pub(crate) struct Consumer<M> {
    /// Where the next record is.
    position: u64,
    /// The position at which credit is due.
    credit_at: u64,
    /// A record that ends before this position needs no other check: it is not too long, does not pass
    /// the ring's end, and makes no credit due.
    unchecked_until: u64,
    medium: M,
}

impl<M: Medium> Consumer<M> {
    pub(crate) fn new(medium: M) -> Self {
        Self {
            position: 0,
            credit_at: medium.geometry().capacity() / CREDIT_PARTS,
            unchecked_until: 0,
            medium,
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

    /// The word that becomes the next record's header.
    #[inline]
    pub(crate) fn next_header(&self) -> &M::Word {
        self.medium.header(self.position)
    }

    /// Whether a record waits. If [`take`](Self::take) then gives none, it is corrupt.
    #[inline]
    pub(crate) fn has_record(&self) -> bool {
        self.next_header().load(Relaxed) != 0
    }

    /// Takes the next run of at most `most` records. It ends once credit is due, so that the
    /// producer refills one part of the ring while this side reads another.
    #[inline(always)]
    pub(crate) fn take(&mut self, most: u16) -> Option<Run> {
        self.take_run(self.next_header().load(Acquire), most)
    }

    /// `header` is read only once, so a peer cannot change its length after the check.
    #[inline(always)]
    fn take_run(&mut self, header: u64, most: u16) -> Option<Run> {
        let (id, len) = decode(header);
        if header == 0 || len > self.medium.geometry().max_message() {
            return None;
        }
        let (geometry, spaced) = (self.medium.geometry(), id & SPACED != 0);
        let (position, offset) = (self.position, payload_offset(self.position, spaced));
        let end_of_lap = geometry.end_of_lap(position);
        let (mut next, stride) = match spaced {
            // Spaced payloads are aligned, so they are evenly apart even if the first header is not.
            true => (end_of_spaced(position, len), end_of_spaced(0, len)),
            false => (position + footprint(len), footprint(len)),
        };
        let mut count = 1;
        if most > 1 {
            let end = (end_of_lap.min(self.credit_at)).min(next + u64::from(most - 1) * stride);
            // Guessing that the next record is like this one makes the loads independent of each
            // other, so their cache misses overlap.
            while next < end && self.medium.header(next).load(Acquire) == header {
                next += stride;
                count += 1;
            }
        } else if spaced && len <= FETCHED_EARLY {
            self.fetch(position + offset as u64, len);
        }
        // A spaced record that passes the ring's end is followed by the new lap's first.
        self.position = if spaced { next.min(end_of_lap) } else { next };
        Some(Run {
            id: AmId::new(id % AmId::COUNT),
            position,
            offset,
            len,
            stride: stride as usize,
            count,
        })
    }

    /// Takes one record, unless that might make credit due.
    pub(crate) fn take_before_credit(&mut self) -> Option<Run> {
        let header = self.next_header().load(Acquire);
        let end = self.position + widest_footprint(decode(header).1);
        let run = (end < self.credit_at).then(|| self.take_run(header, 1))?;
        let geometry = self.medium.geometry();
        self.unchecked_until = (self.position + geometry.max_message() as u64)
            .min(geometry.end_of_lap(self.position))
            .min(self.credit_at);
        run
    }

    /// Takes the next record, whose header is `header`, if it is there and usual: its payload comes
    /// right after the header, and the next record right after that. Returns its footprint.
    #[inline(always)]
    pub(crate) fn take_adjacent(&mut self, header: u64) -> Option<usize> {
        let stride = footprint(decode(header).1);
        let is_usual = header as u8 & (PRESENT | SPACED) == PRESENT
            && self.position + stride < self.unchecked_until;
        is_usual.then(|| {
            self.position += stride;
            stride as usize
        })
    }

    /// Lets the first lines of a lone message travel while its handler is found.
    #[inline(always)]
    fn fetch(&self, start: u64, len: usize) {
        let end = start + len.min(FETCHED_EARLY / 2) as u64;
        (start..end)
            .step_by(LINE)
            .for_each(|it| self.medium.prefetch_to_read(it));
    }

    /// Whether the next record claims an impossible length.
    pub(crate) fn is_corrupt(&self) -> bool {
        let (_, len) = decode(self.next_header().load(Relaxed));
        len > self.medium.geometry().max_message()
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

    /// Whether all records that will ever come are there.
    pub(crate) fn producer_left(&self) -> bool {
        self.medium.control().left.0.load(Acquire) != 0
    }

    /// Tells the producer that the hang-up to come is no failure.
    pub(crate) fn close(&self) {
        self.medium.control().closed.0.store(1, Release);
    }
}
