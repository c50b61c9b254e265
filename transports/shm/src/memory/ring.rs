//! A ring, laid over shared memory.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
    rc::Rc,
    sync::atomic::AtomicU64,
};

use ucrux_ucs::{
    racy::zero_words,
    sys::{Mapping, page_size},
};
use ucrux_uct::SetupError;

use super::file;
use crate::ring::{ALIGNMENT, Control, Geometry, Medium};

/// The records follow the control words in the same page, so a quiet ring takes only that one.
const RECORDS: usize = size_of::<Control<AtomicU64>>();

pub(crate) struct RingMemory {
    /// Turns a position into an aligned offset among the records.
    mask: u64,
    start: *mut u8,
    geometry: Geometry,
    _mapping: Rc<Mapping>,
}

impl RingMemory {
    /// A ring in a file of its own.
    pub(crate) fn create(geometry: Geometry) -> Result<(Self, OwnedFd), SetupError> {
        let file = file::create("ucrux-ring", Self::size(geometry))?;
        Ok((Self::map(file.as_fd(), geometry)?, file))
    }

    pub(crate) fn map(file: BorrowedFd<'_>, geometry: Geometry) -> Result<Self, SetupError> {
        let mapping = file::map(file, 0, Self::size(geometry))?;
        Ok(Self::within(Rc::new(mapping), 0, geometry))
    }

    pub(super) fn within(mapping: Rc<Mapping>, offset: usize, geometry: Geometry) -> Self {
        let fits = offset + Self::size(geometry) <= mapping.size();
        assert!(fits && offset.is_multiple_of(page_size()));
        Self {
            mask: geometry.capacity() - ALIGNMENT,
            start: mapping.start().as_ptr().wrapping_add(offset),
            geometry,
            _mapping: mapping,
        }
    }

    pub(super) fn size(geometry: Geometry) -> usize {
        (RECORDS + geometry.storage()).next_multiple_of(page_size())
    }

    /// Where the record at `position` starts.
    #[inline]
    pub(crate) fn record(&self, position: u64) -> *mut u8 {
        let offset = RECORDS + (position & self.mask) as usize;
        self.start.wrapping_add(offset)
    }

    /// The payload of the record at `position`. It is inside the mapping if `offset` comes from the
    /// ring, and `len` is at most the geometry's longest message.
    #[inline]
    pub(crate) fn payload(&self, position: u64, offset: usize, len: usize) -> *mut [u8] {
        debug_assert!(len <= self.geometry.max_message());
        let start = self.record(position).wrapping_add(offset);
        ptr::slice_from_raw_parts_mut(start, len)
    }
}

impl Medium for RingMemory {
    type Word = AtomicU64;

    #[inline]
    fn geometry(&self) -> Geometry {
        self.geometry
    }

    #[inline]
    fn control(&self) -> &Control<AtomicU64> {
        // SAFETY: the ring is page-aligned and starts with these atomics; any bits are valid.
        unsafe { &*self.start.cast() }
    }

    #[inline]
    fn header(&self, position: u64) -> &AtomicU64 {
        // SAFETY: the mask keeps the word aligned and inside the mapping. The protocol orders each
        // use of it as a header against its uses as payload.
        unsafe { AtomicU64::from_ptr(self.record(position).cast()) }
    }

    /// Zeroing whole lines takes fewer stores than zeroing each header's place.
    fn clear(&self, from: u64, to: u64) {
        let turn = to.min(self.geometry.end_of_lap(from));
        for (from, to) in [(from, turn), (turn, to)] {
            let len = (to - from).min(self.geometry.capacity());
            // SAFETY: the stretch lies within one lap, and the consumer has released it.
            unsafe { zero_words(self.record(from).cast(), len as usize / size_of::<u64>()) };
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use proptest::{prelude::*, test_runner::RngSeed};
    use ucrux_uct::AmId;

    use super::*;
    use crate::ring::{Consumer, LARGE, Producer, record::HEADER};

    const ID: AmId = AmId::new(3);
    const MAX_MESSAGE: usize = 1024;

    /// Sends `len` times `byte` as the driver would, if there is room.
    fn send(producer: &mut Producer<RingMemory>, byte: u8, len: usize) -> bool {
        let write = |ring: &RingMemory, position, offset| {
            let payload = ring.payload(position, offset, len);
            // SAFETY: the producer has found room for it.
            unsafe { payload.cast::<u8>().write_bytes(byte, len) };
            Ok::<_, ()>(len)
        };
        match len < LARGE {
            true if producer.prepare_for(len) => {
                write(producer.medium(), producer.position(), HEADER).unwrap();
                let _ = producer.publish(ID, len);
                true
            }
            false if producer.has_room_for(len) => producer.publish_with(ID, write).is_ok(),
            _ => false,
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            cases: 32,
            rng_seed: RngSeed::Fixed(1),
            ..ProptestConfig::default()
        })]

        /// Each burst is a length, a count, and how many messages the consumer leaves unread.
        #[test]
        fn clearing_ahead_leaves_no_old_header_and_spares_unread_records(
            capacity in (12..=17).prop_map(|it| 1usize << it),
            bursts in prop::collection::vec((0..700usize, 1..600u32, 0..400usize), 20),
        ) {
            let geometry = Geometry::new(capacity, MAX_MESSAGE).unwrap();
            let (memory, file) = RingMemory::create(geometry).unwrap();
            let mut producer = Producer::new(memory);
            let mut consumer = Consumer::new(RingMemory::map(file.as_fd(), geometry).unwrap());
            let mut unread = VecDeque::new();
            for (len, count, lag) in bursts {
                for byte in (0..count).map(|it| it as u8 | 1) {
                    let is_sent = send(&mut producer, byte, len);
                    unread.extend(is_sent.then(|| vec![byte; len]));
                    // Half of the bursts are read to the end after each message.
                    let left = if is_sent { lag * (lag % 2) } else { 0 };
                    while unread.len() > left {
                        let run = consumer.take(1).unwrap();
                        let payload = consumer.medium().payload(run.position, run.offset, run.len);
                        // SAFETY: the record is not released yet.
                        prop_assert_eq!(unsafe { &*payload }, unread.pop_front().unwrap());
                        let _ = consumer.credit_is_due() && consumer.release();
                    }
                    prop_assert_eq!(consumer.has_record(), !unread.is_empty());
                }
            }
        }
    }
}
