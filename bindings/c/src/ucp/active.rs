//! Active messages.

use std::{ffi::c_void, ptr};

use ucrux::ucp::ActiveMessage;

use super::{
    endpoint::ucrux_ucp_ep,
    messages::ucrux_ucp_claim,
    params::{Params, ucrux_ucp_params},
    worker::ucrux_ucp_worker,
};
use crate::{
    arguments::{bytes, given},
    engine::running,
    status::{call, ucrux_status},
};

/// The longest header of `ucrux_ucp_am_send_with`.
pub const UCRUX_MAX_AM_HEADER: usize = 8192;

const _: () = assert!(UCRUX_MAX_AM_HEADER == ucrux::ucp::MAX_AM_HEADER);

/// An active message. It and its bytes last until its handler returns.
#[repr(C)]
pub struct ucrux_ucp_am {
    /// The size of this struct.
    pub size: usize,
    /// The peer that sent it.
    pub source: u64,
    /// The header word of `ucrux_ucp_am_send`.
    pub word: u64,
    /// The header bytes of `ucrux_ucp_am_send_with`.
    pub header: *const c_void,
    /// Their length.
    pub header_len: usize,
    /// Its body, or NULL if that is still at the sender.
    pub data: *const c_void,
    /// The body's length, wherever it is.
    pub len: usize,
    /// NULL, unless the body is still at the sender. The handler then owns this claim, and gives it
    /// to `ucrux_ucp_claim_recv` or `ucrux_ucp_claim_destroy`, now or later.
    pub claim: *mut ucrux_ucp_claim,
}

/// Calls `handler` with each active message for `id`; NULL removes it. The bytes last until it returns.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_set_am_handler(
    worker: Option<&ucrux_ucp_worker>,
    id: u16,
    handler: Option<
        extern "C" fn(arg: *mut c_void, source: u64, header: u64, data: *const c_void, len: usize),
    >,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let worker = running(worker)?;
        match handler {
            Some(handler) => worker.set_am_handler(id, move |message| {
                handler(
                    arg,
                    message.source().to_bits(),
                    message.header(),
                    message.as_ptr().cast(),
                    message.len(),
                );
            }),
            None => worker.clear_am_handler(id),
        }
        Ok(())
    })
}

/// Sends a copy of a short active message now, or not at all. It has no completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_am_inject(
    ep: Option<&ucrux_ucp_ep>,
    id: u16,
    header: u64,
    data: *const c_void,
    len: usize,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        Ok(given(ep, "ep")?
            .0
            .am_inject(id, header, bytes(data, len)?)?)
    })
}

/// Sends an active message of any size.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_am_send(
    ep: Option<&ucrux_ucp_ep>,
    id: u16,
    header: u64,
    data: *const c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let params = Params::read(params)?;
        Ok(given(ep, "ep")?
            .0
            .am_send(id, header, params.buffer(data, len)?, params.notify())?)
    })
}

/// Like `ucrux_ucp_set_am_handler`, for a handler that also takes header bytes and rendezvous.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_set_am_recv_handler(
    worker: Option<&ucrux_ucp_worker>,
    id: u16,
    handler: Option<extern "C" fn(arg: *mut c_void, message: &ucrux_ucp_am)>,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let worker = running(worker)?;
        match handler {
            Some(handler) => worker.set_am_recv_handler(id, move |message| {
                lend(message, |message| handler(arg, message));
            }),
            None => worker.clear_am_handler(id),
        }
        Ok(())
    })
}

fn lend(message: ActiveMessage<'_>, handler: impl FnOnce(&ucrux_ucp_am)) {
    let mut lent = ucrux_ucp_am {
        size: size_of::<ucrux_ucp_am>(),
        source: message.source().to_bits(),
        word: message.header(),
        header: message.header_bytes().as_ptr().cast(),
        header_len: message.header_bytes().len(),
        data: message.as_ptr().cast(),
        len: message.body_len(),
        claim: ptr::null_mut(),
    };
    if message.is_rendezvous() {
        let claim = Box::new(ucrux_ucp_claim(message.into_claim()));
        (lent.data, lent.claim) = (ptr::null(), Box::into_raw(claim));
    }
    handler(&lent);
}

/// Sends an active message with a copy of up to `UCRUX_MAX_AM_HEADER` bytes for a header. A long
/// body goes by rendezvous, so the peer must use `ucrux_ucp_set_am_recv_handler`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_am_send_with(
    ep: Option<&ucrux_ucp_ep>,
    id: u16,
    header: *const c_void,
    header_len: usize,
    data: *const c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let (ep, params) = (&given(ep, "ep")?.0, Params::read(params)?);
        let (header, protocol) = (bytes(header, header_len)?, params.am_protocol()?);
        Ok(ep.am_send_with(
            id,
            header,
            params.buffer(data, len)?,
            protocol,
            params.notify(),
        )?)
    })
}
