//! The format of a ring's messages.
//!
//! A record is a header word and then its payload, padded to [`ALIGNMENT`]. The header is in the
//! host's byte order: the payload's length from bit 8, bit 7 set, and the handler id below.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering},
};

use ucrux_ucs::racy;
use ucrux_uct::AmId;

use crate::word::Word;

/// How far ahead a sender takes back the cache lines that a reader's prefetcher has pulled over.
const PREFETCH_DISTANCE: usize = 256;
/// The bytes before the payload.
pub(crate) const HEADER: usize = 8;
/// Records start at multiples of this, so that the smallest never straddle a cache line.
pub(crate) const ALIGNMENT: usize = 16;

/// Keeps the header of an empty message for id 0 from being zero.
pub(super) const PRESENT: u8 = 0x80;

/// The header of a record, which is never zero. `id` is below 128.
#[inline]
pub(crate) const fn encode(id: u8, len: usize) -> u64 {
    (len as u64) << 8 | (PRESENT | id) as u64
}

/// The id and the length that a header claims.
#[inline]
pub(crate) const fn decode(header: u64) -> (u8, usize) {
    (header as u8 & !PRESENT, (header >> 8) as usize)
}

/// The room that a record with `len` bytes of payload takes.
#[inline]
pub(crate) const fn footprint(len: usize) -> usize {
    (HEADER + len + ALIGNMENT - 1) & !(ALIGNMENT - 1)
}

/// The [`Commit`](ucrux_uct::transport::Commit) of a send window on a ring, whose context is the
/// ring's attention word.
///
/// # Safety
///
/// `next` must point just past the header of a record that the producer has prepared.
pub(crate) unsafe fn commit(
    next: &Cell<*mut u8>,
    len: usize,
    id: AmId,
    attention: *const (),
) -> u64 {
    let payload = next.replace(next.get().wrapping_add(footprint(len)));
    // SAFETY: the caller vouches for the header and the attention word, and records are aligned.
    let (place, attention) = unsafe {
        (
            AtomicU64::from_ptr(payload.sub(HEADER).cast()),
            &*attention.cast(),
        )
    };
    let attention = publish(place, encode(id.get(), len), attention);
    match len > racy::LINE - HEADER {
        true => prefetch_after_long(payload, len),
        false => racy::prefetch_for_write(payload.wrapping_add(PREFETCH_DISTANCE)),
    }
    attention
}

/// Takes as many lines as this record has, at least two records ahead. It is cold only so that the
/// shortest messages take no jump.
#[cold]
#[inline(never)]
fn prefetch_after_long(payload: *mut u8, len: usize) {
    // The records after a large one will be spaced, and so elsewhere.
    let stride = footprint(len.min(super::LARGE));
    let start = payload.wrapping_add(PREFETCH_DISTANCE.max(2 * stride));
    for offset in (0..stride).step_by(racy::LINE) {
        racy::prefetch_for_write(start.wrapping_add(offset));
    }
}

/// Makes a record, whose payload is written, visible to its reader. Then gives the attention word,
/// which is zero unless the reader has asked for that; one that has just begun to must
/// issue a heavy barrier, and look again.
#[inline(always)]
#[must_use]
pub(crate) fn publish<W: Word>(place: &W, header: u64, attention: &W) -> u64 {
    place.store(header, Ordering::Release);
    W::light_fence();
    attention.load(Ordering::Relaxed)
}
