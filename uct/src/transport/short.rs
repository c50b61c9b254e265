//! A short message whose header is longer than a word.

use std::mem::MaybeUninit;

use ucrux_ucs::join;

use super::{EndpointId, IfaceDriver};
use crate::{AmId, Error, Result};

/// The longest message that is put together on the stack, to be sent in the short layout.
pub(crate) const MAX_JOINED: usize = 512;

/// Sends `head`, which has at least a word, and `payload` by [`IfaceDriver::am_short`].
#[inline(always)]
#[doc(hidden)]
pub fn am_short_joined(
    driver: &mut (impl IfaceDriver + ?Sized),
    endpoint: EndpointId,
    id: AmId,
    head: &[u8],
    payload: &[u8],
) -> Result<()> {
    let (&header, rest) = head.split_first_chunk().ok_or(Error::InvalidArgument)?;
    let mut room = [MaybeUninit::uninit(); MAX_JOINED];
    let joined = join(rest, payload, &mut room);
    driver.am_short(endpoint, id, u64::from_le_bytes(header), joined)
}
