//! The sending end of one ring.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr};

use ucrux_ucs::copy_short;
use ucrux_uct::{
    AmId, Error, Result,
    transport::{Commit, SendWindow},
};

use super::{distance::Distance, stores::Stores};
use crate::{
    memory::RingMemory,
    ring::{
        LARGE, Producer, Signal,
        record::{self, HEADER},
        spaced,
    },
};

/// The longest message after which the lines for a next one are taken early: a page and some headers.
/// Longer ones come in bulk, where that only delays the copy.
const MAX_EXPECTED: usize = 4096 + 64;

/// The core keeps messages within the domain's limit, and the ring's is at least that.
pub(super) struct RingWriter {
    /// Its position is stale while `window` is open.
    ring: Producer<RingMemory>,
    window: SendWindow,
    is_window_spaced: bool,
    stores: Stores,
    distance: Distance,
    /// What the receiver knows it by.
    pub(super) key: usize,
    /// The ring's position at the last sweep.
    swept_at: u64,
}

impl RingWriter {
    /// `memory` must be all zero.
    pub(super) fn new(key: usize, memory: RingMemory, window: SendWindow) -> Self {
        Self {
            ring: Producer::new(memory),
            window,
            is_window_spaced: false,
            stores: Stores::default(),
            distance: Distance::default(),
            key,
            swept_at: u64::MAX,
        }
    }

    /// The ring, brought up to date with what the core has written in the send window.
    #[inline]
    pub(super) fn ring(&mut self) -> &mut Producer<RingMemory> {
        self.ring.skip(self.window.close(), self.is_window_spaced);
        &mut self.ring
    }

    /// Sends a short message, and opens the send window for the next ones.
    #[inline]
    pub(super) fn send_short(&mut self, id: AmId, header: u64, payload: &[u8]) -> Option<Signal> {
        let len = size_of::<u64>() + payload.len();
        if !self.ring().prepare_for(len) {
            return None;
        }
        let ring = &mut self.ring;
        let to = ring
            .medium()
            .payload(ring.position(), HEADER, len)
            .cast::<u64>();
        // SAFETY: the length is within the ring's limit, the room is ours until it is published,
        // and a payload is aligned to eight bytes.
        unsafe {
            to.write(header.to_le());
            copy_short(payload, to.add(1).cast());
        }
        let signal = ring.publish(id, len);
        if let Some(is_near) = (self.distance).is_near(ring.position(), || ring.read_credit()) {
            self.window.set_reader_near(is_near);
        }
        self.open_window(false);
        Some(signal)
    }

    /// The window must be closed.
    #[inline]
    fn open_window(&mut self, is_spaced: bool) {
        let ring = &self.ring;
        let (offset, len, commit): (_, _, Commit) = match is_spaced {
            true => (spaced::OFFSET, ring.spaced_room(), spaced::commit),
            false => (
                HEADER,
                ring.prepared().saturating_sub(HEADER),
                record::commit,
            ),
        };
        let first = ring.medium().record(ring.position()).wrapping_add(offset);
        let (room, attention) = (ptr::slice_from_raw_parts_mut(first, len), ring.attention());
        // SAFETY: the room is ours and aligned. Every other use of it, and dropping it, closes the
        // window first.
        unsafe { (self.window).open(room, commit, ptr::from_ref(attention).cast()) };
        self.is_window_spaced = is_spaced;
    }

    /// Sends what `write` puts in `room` bytes of the ring, and returns its length. `write` is told
    /// whether to stream.
    ///
    /// # Safety
    ///
    /// `write` must return how many bytes it initialized.
    #[inline]
    pub(super) unsafe fn send_with(
        &mut self,
        id: AmId,
        room: usize,
        write: impl FnOnce(&mut [MaybeUninit<u8>], bool) -> Result<usize>,
    ) -> Result<(usize, Signal)> {
        if !self.ring().has_room_for(room) {
            return Err(Error::NoResource);
        }
        let sent = self.ring.publish_with(id, |ring, position, offset| {
            // SAFETY: the length is within the ring's limit, and the room is ours until published.
            let to =
                unsafe { &mut *(ring.payload(position, offset, room) as *mut [MaybeUninit<u8>]) };
            self.stores.write(|streams| write(to, streams))
        })?;
        if spaced::LENGTHS.contains(&sent.0) {
            self.ring.expect(sent.0);
            self.open_window(true);
        } else if (LARGE..=MAX_EXPECTED).contains(&sent.0) && !self.stores.streams {
            self.ring.expect(sent.0);
        }
        Ok(sent)
    }

    /// Whether the receiver needs its bell rung for what was just sent.
    pub(super) fn must_ring(&mut self) -> bool {
        // The last message may not have suited the window, so let the next choose anew.
        if self.is_window_spaced {
            self.ring();
        }
        self.ring.must_ring()
    }

    /// Whether nothing was sent since the last call.
    pub(super) fn was_silent(&mut self) -> bool {
        let position = self.ring().position();
        std::mem::replace(&mut self.swept_at, position) == position
    }
}

impl Drop for RingWriter {
    fn drop(&mut self) {
        self.window.close();
    }
}
