//! The byte stream of a connection.

use std::ffi::c_void;

use super::{
    endpoint::ucrux_ucp_ep,
    params::{Params, UCRUX_FLAG_WAIT_ALL, ucrux_ucp_params},
    worker::ucrux_ucp_worker,
};
use crate::{
    arguments::{extent, given},
    engine::running,
    status::{call, ucrux_status},
};

/// Appends a buffer of any size to the stream. A long one completes only as the peer receives it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_stream_send(
    ep: Option<&ucrux_ucp_ep>,
    data: *const c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let (ep, params) = (&given(ep, "ep")?.0, Params::read(params)?);
        Ok(ep.stream_send(params.buffer(data, len)?, params.notify())?)
    })
}

/// Receives the stream's next bytes: one or more, as soon as there are any. The completion's `len`
/// counts them, also beside an error. The stream's end is `UCRUX_ERR_PEER_CLOSED`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_stream_recv(
    ep: Option<&ucrux_ucp_ep>,
    into: *mut c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let (ep, params) = (&given(ep, "ep")?.0, Params::read(params)?);
        let (buffer, notify) = (params.buffer(into, len)?, params.notify());
        let posted = match params.has(UCRUX_FLAG_WAIT_ALL) {
            true => ep.stream_recv_exact(buffer, notify),
            false => ep.stream_recv(buffer, notify),
        };
        Ok(posted?)
    })
}

/// Lists up to `room` peers whose streams have bytes that no receive has taken. Returns how many,
/// or a negative status. It does not call progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_stream_poll(
    worker: Option<&ucrux_ucp_worker>,
    peers: *mut u64,
    room: usize,
) -> i32 {
    call(|| {
        let (first, readable) = (extent(peers, room)?, running(worker)?.readable_streams());
        for (index, peer) in readable.iter().take(room).enumerate() {
            // SAFETY: the header's contract on pointers.
            unsafe { first.cast().add(index).write(peer.to_bits()) };
        }
        Ok(readable.len().min(room) as i32)
    })
}
