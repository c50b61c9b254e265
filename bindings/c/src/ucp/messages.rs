//! Tagged and untagged messages.

use std::{ffi::c_void, hint::cold_path, mem::MaybeUninit, ptr, task::Poll};

use ucrux::ucp::{Buffer, Claim, PeerId};

use super::{
    endpoint::ucrux_ucp_ep,
    params::{Params, UCRUX_FLAG_IMMEDIATE, specialized, ucrux_ucp_params},
    sink::ucrux_ucp_completion,
    worker::ucrux_ucp_worker,
};
use crate::{
    arguments::{fill, given, invalid},
    engine::running,
    status::{Success, call, destroy, ucrux_status},
};

/// A message that a probe took out of matching, or the body of an active message.
pub struct ucrux_ucp_claim(pub(super) Claim);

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
        let params = Params::read(params)?;
        Ok(given(ep, "ep")?
            .0
            .inject(params.envelope(tag), params.injected(data, len)?)?)
    })
}

/// Sends a message of any size. Like every operation with a buffer, after `UCRUX_OK` it has exactly
/// one completion, and until then the buffer must stay valid and be left alone. For the one exception,
/// see `UCRUX_FLAG_IMMEDIATE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_send(
    ep: Option<&ucrux_ucp_ep>,
    tag: u64,
    data: *const c_void,
    len: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    specialized!([0, UCRUX_FLAG_IMMEDIATE] UCRUX_FLAG_IMMEDIATE,
        ep: ucrux_ucp_ep, tag, data, len, params => {
        let (ep, envelope) = (&given(ep, "ep")?.0, params.envelope(tag));
        let (buffer, notify) = (params.buffer(data, len)?, params.notify());
        Ok(match params.has(UCRUX_FLAG_IMMEDIATE) {
            true => ep.send_immediate(envelope, buffer, notify)?.map(drop),
            false => Poll::Ready(ep.send(envelope, buffer, notify)?),
        })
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
    /// `extern "C"` cannot unwind, so a receive that only waits can jump here and needs no frame.
    #[inline(never)]
    unsafe extern "C" fn recv_any(
        worker: Option<&ucrux_ucp_worker>,
        tag: u64,
        into: *mut c_void,
        len: usize,
        params: *const ucrux_ucp_params,
    ) -> ucrux_status {
        specialized!([0] 0, worker: ucrux_ucp_worker, tag, into, len, params => {
            let worker = &given(worker, "worker")?.0.worker;
            worker.recv(params.selector(tag), params.buffer(into, len)?, params.notify())?;
            Ok(())
        })
    }
    // SAFETY: the header's contract on pointers.
    unsafe {
        if let (Some(usual), Some(handle)) = (Params::usual(params, 0, into, len), worker)
            && let Some((callback, context)) = usual.callback()
            && let buffer = Buffer::from_raw(into.cast(), len)
            && (handle.0.worker).try_post(usual.selector(tag), buffer, callback, context)
        {
            return ().status();
        }
        cold_path();
        recv_any(worker, tag, into, len, params)
    }
}

/// Receives messages one after another into the buffer, until less than `least` bytes are left. Each
/// has a completion. The last lacks `UCRUX_FLAG_MORE`, and from then on the whole buffer is free.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_recv_multi(
    worker: Option<&ucrux_ucp_worker>,
    tag: u64,
    into: *mut c_void,
    len: usize,
    least: usize,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let params = Params::read(params)?;
        let (selector, buffer) = (params.selector(tag), params.buffer(into, len)?);
        running(worker)?.recv_multi(selector, buffer, least, params.notify())?;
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
            running(worker)?.cancel_by_context(context.addr() as u64),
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
    let claim = claim.map(|claim| claim.write(ptr::null_mut()));
    // SAFETY: the header's contract on pointers.
    call(|| unsafe {
        let (worker, selector) = (running(worker)?, Params::read(params)?.selector(tag));
        let message = worker.peek(selector);
        fill(out, || Ok(ucrux_ucp_completion::of_message(message)))?;
        if let Some(claim) = claim
            && let Some(claimed) = worker.claim(selector)
        {
            *claim = Box::into_raw(Box::new(ucrux_ucp_claim(claimed)));
        }
        Ok(found(message.is_some()))
    })
}

/// Discards the messages of `peer` that wait for a receive. Once the peer has ended, the rest of its
/// stream goes too.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_discard_from(
    worker: Option<&ucrux_ucp_worker>,
    peer: u64,
) -> ucrux_status {
    call(|| {
        let peer = PeerId::from_bits(peer).ok_or_else(|| invalid("`peer` is zero"))?;
        running(worker)?.discard_from(peer);
        Ok(())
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
