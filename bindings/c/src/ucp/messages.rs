//! Tagged, untagged and active messages.

use std::{ffi::c_void, mem::MaybeUninit, task::Poll};

use ucrux::ucp::Claim;

use super::{
    endpoint::ucrux_ucp_ep,
    sink::{Params, ucrux_ucp_completion, ucrux_ucp_params},
    worker::ucrux_ucp_worker,
};
use crate::{
    arguments::{bytes, create, fill, given},
    status::{call, destroy, ucrux_status},
};

/// A message that a probe took out of matching.
pub struct ucrux_ucp_claim(Claim);

/// Sends a copy of a short message now, or not at all. It has no completion.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_inject(
    ep: Option<&ucrux_ucp_ep>,
    tag: u64,
    data: *const c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        Ok(given(ep, "ep")?
            .0
            .inject(Params::read(params)?.envelope(tag), bytes(data, len)?)?)
    })
}

/// Sends a message of any size. Like every operation with a buffer, after `UCRUX_OK` it has exactly
/// one completion, and until then the buffer must stay valid and be left alone.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_send(
    ep: Option<&ucrux_ucp_ep>,
    tag: u64,
    data: *const c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let params = Params::read(params)?;
        Ok(given(ep, "ep")?.0.send(
            params.envelope(tag),
            params.buffer(data, len)?,
            params.notify(),
        )?)
    })
}

/// Receives the oldest message that matches, now or when it comes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_recv(
    worker: Option<&ucrux_ucp_worker>,
    tag: u64,
    into: *mut c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let params = Params::read(params)?;
        given(worker, "worker")?.0.recv(
            params.selector(tag),
            params.buffer(into, len)?,
            params.notify(),
        )?;
        Ok(())
    })
}

/// Completes the receive with this `context` as cancelled. If a message has matched it already, or
/// there is none, this gives `UCRUX_IN_PROGRESS`.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_cancel(
    worker: Option<&ucrux_ucp_worker>,
    context: *mut c_void,
) -> ucrux_status {
    call(|| {
        Ok(found(
            given(worker, "worker")?
                .0
                .cancel_by_context(context.addr() as u64),
        ))
    })
}

fn found(found: bool) -> Poll<()> {
    if found {
        Poll::Ready(())
    } else {
        Poll::Pending
    }
}

/// Describes the message that a receive would take now, or gives `UCRUX_IN_PROGRESS`. Unless `claim`
/// is NULL, it also takes the message out of matching. It does not call progress.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_probe(
    worker: Option<&ucrux_ucp_worker>,
    tag: u64,
    params: *const ucrux_ucp_params,
    out: *mut ucrux_ucp_completion,
    claim: Option<&mut MaybeUninit<*mut ucrux_ucp_claim>>,
) -> ucrux_status {
    call(|| {
        // SAFETY: the header's contract on pointers.
        let (worker, selector) = (
            &given(worker, "worker")?.0,
            unsafe { Params::read(params) }?.selector(tag),
        );
        let message = worker.peek(selector);
        // SAFETY: the header's contract on pointers.
        unsafe { fill(out, || Ok(ucrux_ucp_completion::of_message(message))) }?;
        if claim.is_some()
            && let Some(claimed) = worker.claim(selector)
        {
            create(claim, || Ok(ucrux_ucp_claim(claimed)))?;
        }
        Ok(found(message.is_some()))
    })
}

/// Receives a claimed message, and destroys the claim whatever the outcome.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_claim_recv(
    claim: Option<Box<ucrux_ucp_claim>>,
    into: *mut c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let params = Params::read(params)?;
        Ok(given(claim, "claim")?
            .0
            .recv(params.buffer(into, len)?, params.notify())?)
    })
}

/// Discards a claimed message.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_claim_destroy(claim: Option<Box<ucrux_ucp_claim>>) {
    destroy(claim);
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
        let worker = &given(worker, "worker")?.0;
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
