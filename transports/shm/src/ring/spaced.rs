//! A send window whose records are spaced.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ops::Range,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

use ucrux_ucs::racy::{self, STREAMED_FROM};
use ucrux_uct::AmId;

use super::{LARGE, SPACED, SPACING, end_of_spaced, record};

/// The messages that it suits. The driver decides whether to stream a longer one.
pub(crate) const LENGTHS: Range<usize> = LARGE..STREAMED_FROM;
/// How far a payload is from its header, which is at a multiple of this.
pub(crate) const OFFSET: usize = SPACING as usize;

/// The [`Commit`](ucrux_uct::transport::Commit) of such a window, whose context is the ring's
/// attention word. It also asks for attention after a message that does not suit the window.
///
/// # Safety
///
/// `next` must be [`OFFSET`] past the next header's place, and the message must lie in the producer's
/// [room](super::Producer::spaced_room).
pub(crate) unsafe fn commit(
    next: &Cell<*mut u8>,
    len: usize,
    id: AmId,
    attention: *const (),
) -> u64 {
    let stride = end_of_spaced(0, len) as usize;
    let payload = next.replace(next.get().wrapping_add(stride));
    // SAFETY: the caller vouches for both headers and the attention word, and records are aligned.
    let (place, following, attention) = unsafe {
        let header_of = |payload: *mut u8| AtomicU64::from_ptr(payload.sub(OFFSET).cast());
        (
            header_of(payload),
            header_of(payload.add(stride)),
            &*attention.cast(),
        )
    };
    following.store(0, Relaxed);
    let attention = record::publish(place, record::encode(id.get() | SPACED, len), attention);
    // Guess that the next message is like this one, and fetch the line of the header after it.
    racy::prefetch_for_write(next.get().wrapping_add(stride - OFFSET));
    attention | u64::from(!LENGTHS.contains(&len))
}
