//! Small messages laid end to end in memory, as express lanes and shared rings hold them.
//!
//! A record is a header word and then its payload, padded to [`ALIGNMENT`]. The header is in the
//! host's byte order: the payload's length from bit 8, bit 7 set, and the handler id below.

use std::{
    mem::MaybeUninit,
    sync::atomic::{self, AtomicU64, Ordering},
};

/// The bytes before the payload.
pub const HEADER: usize = 8;
/// Records start at multiples of this, so that the smallest never straddle a cache line.
pub const ALIGNMENT: usize = 16;

/// Keeps the header of an empty message for id 0 from being zero.
const PRESENT: u64 = 0x80;

/// The header of a record, which is never zero. `id` is below 128.
#[inline]
pub const fn encode(id: u8, len: usize) -> u64 {
    (len as u64) << 8 | PRESENT | id as u64
}

/// The id and the length that a header claims.
#[inline]
pub const fn decode(header: u64) -> (u8, usize) {
    ((header & (PRESENT - 1)) as u8, (header >> 8) as usize)
}

/// The room that a record with `len` bytes of payload takes.
#[inline]
pub const fn footprint(len: usize) -> usize {
    (HEADER + len + ALIGNMENT - 1) & !(ALIGNMENT - 1)
}

/// Fills all of `to` with a message of the short layout, and returns its length.
///
/// # Panics
///
/// If `to` is not eight bytes longer than `payload`.
#[inline]
pub fn write_short(to: &mut [MaybeUninit<u8>], header: u64, payload: &[u8]) -> usize {
    let (to_header, to_payload) = to.split_at_mut(size_of::<u64>());
    to_header.write_copy_of_slice(&header.to_le_bytes());
    to_payload.write_copy_of_slice(payload);
    to.len()
}

/// Makes a record, whose payload is written, visible to its reader. Then tells whether the reader
/// has asked for attention; one that has just begun to must issue a heavy barrier, and look again.
#[inline(always)]
#[must_use]
pub fn publish<W: Word>(place: &W, header: u64, attention: &W) -> bool {
    place.store(header, Ordering::Release);
    W::light_fence();
    attention.load(Ordering::Relaxed) != 0
}

/// A shared 64-bit atomic, and its fences. Protocols are generic over it so that loom can check the
/// code that ships.
pub trait Word {
    /// As [`AtomicU64::load`].
    fn load(&self, order: Ordering) -> u64;
    /// As [`AtomicU64::store`].
    fn store(&self, value: u64, order: Ordering);
    /// As [`AtomicU64::swap`].
    fn swap(&self, value: u64, order: Ordering) -> u64;
    /// As [`AtomicU64::fetch_or`].
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64;
    /// Orders earlier stores before later loads.
    fn full_fence();
    /// The same, but only against a side that issues a heavy barrier (`membarrier`).
    fn light_fence();
}

impl Word for AtomicU64 {
    #[inline]
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }

    #[inline]
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }

    #[inline]
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }

    #[inline]
    fn fetch_or(&self, bits: u64, order: Ordering) -> u64 {
        self.fetch_or(bits, order)
    }

    #[inline]
    fn full_fence() {
        atomic::fence(Ordering::SeqCst);
    }

    #[inline]
    fn light_fence() {
        atomic::compiler_fence(Ordering::SeqCst);
    }
}
