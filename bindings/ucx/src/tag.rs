//! Tagged messages.
#![allow(unsafe_code)]

use std::{ffi::c_int, hint::cold_path, ptr::NonNull};

use ucrux::ucp::{Buffer, Claim, Level, MessageInfo, Selector};

use crate::{
    abi::{UCP_OP_ATTR_FLAG_NO_IMM_CMPL, ucp_tag_recv_info_t},
    c::{self, Closing, Out},
    call::{Call, Params},
    datatype::{Direction, Plain, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    status::{OK, Result, StatusPtr},
    worker::Worker,
};

#[inline(always)]
fn info_of(message: MessageInfo) -> ucp_tag_recv_info_t {
    ucp_tag_recv_info_t {
        sender_tag: message.envelope.tag(),
        length: message.len,
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbx(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPtr {
    send(endpoint, start, count, tag, params)
}

#[inline(always)]
pub(crate) fn send(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPtr {
    if !endpoint.worker.is_shared()
        && params.mask() & UCP_OP_ATTR_FLAG_NO_IMM_CMPL == 0
        && let Some(plain) = start.plain_for(count, params, endpoint.worker)
        && endpoint.try_send(tag, plain.bytes())
    {
        return StatusPtr::DONE;
    }
    cold_path();
    send_any(endpoint, start, count, tag, params)
}

#[inline(never)]
fn send_any(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    StatusPtr::of(|| {
        let buffer = match start.plain(count, &call) {
            Some(plain) if call.must_not_wait() => {
                endpoint.inject(tag, plain.bytes())?;
                return Ok(StatusPtr::DONE);
            }
            Some(plain) if !params.memh().is_there() => plain.buffer(),
            _ => start.buffer(count, Direction::Pack, &call)?,
        };
        let request = call.request()?;
        let notify = call.requests.sent.notify(request.context());
        Ok(
            match endpoint.send_immediate(tag, buffer, notify)?.is_ready() {
                true => call.over(Kind::Plain, OK, NO_INFO),
                false => call.pending(request, Kind::Plain),
            },
        )
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_tag_send_sync_nbx(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    StatusPtr::of(|| {
        let (buffer, request) = (
            start.buffer(count, Direction::Pack, &call)?,
            call.request()?,
        );
        let notify = call.requests.sent.notify(request.context());
        endpoint.send(tag, buffer, notify.at(Level::Matched))?;
        Ok(call.pending(request, Kind::Plain))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbx(
    worker: &'static Worker,
    start: Start,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPtr {
    receive(worker, start, count, tag, mask, params)
}

#[inline(always)]
pub(crate) fn receive(
    worker: &'static Worker,
    start: Start,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPtr {
    let plain = start.plain_for(count, params, worker);
    match plain.filter(|_| !worker.is_shared() && !params.memh().is_there()) {
        Some(plain) => receive_plain(
            plain,
            Selector::masked(tag, mask),
            &Call::new(worker, params),
        ),
        None => {
            cold_path();
            receive_any(worker, start, count, tag, mask, params)
        }
    }
}

#[inline(always)]
fn receive_plain(mut plain: Plain, selector: Selector, call: &Call) -> StatusPtr {
    match call.ucp.try_recv(selector, plain.bytes_mut()) {
        Some(message) => call.over(Kind::TagReceive, OK, info_of(message)),
        None => StatusPtr::of(|| post(plain.buffer(), selector, call)),
    }
}

#[inline(never)]
fn receive_any(
    worker: &'static Worker,
    start: Start,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPtr {
    let (call, selector) = (Call::new(worker, params), Selector::masked(tag, mask));
    match start
        .plain(count, &call)
        .filter(|_| !params.memh().is_there())
    {
        Some(plain) => receive_plain(plain, selector, &call),
        None => StatusPtr::of(|| {
            post(
                start.buffer(count, Direction::Unpack, &call)?,
                selector,
                &call,
            )
        }),
    }
}

#[inline(always)]
fn post(buffer: Buffer, selector: Selector, call: &Call) -> Result<StatusPtr> {
    let request = call.request()?;
    let notify = call.requests.received.notify(request.context());
    call.ucp.recv(selector, buffer, notify)?;
    Ok(call.pending(request, Kind::TagReceive))
}

/// A message that is only looked at has a handle that nothing may use.
#[unsafe(no_mangle)]
extern "C" fn ucp_tag_probe_nb(
    worker: &'static Worker,
    tag: u64,
    mask: u64,
    remove: c_int,
    info: Out<ucp_tag_recv_info_t>,
) -> Option<NonNull<Claim>> {
    let (worker, selector) = (worker.enter(), Selector::masked(tag, mask));
    if remove == 0 {
        info.write(info_of(worker.ucp.peek(selector)?));
        return Some(NonNull::dangling());
    }
    let claim = worker.ucp.claim(selector)?;
    info.write(info_of(claim.message()));
    Some(c::give(claim).into())
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_tag_msg_recv_nbx(
    worker: &'static Worker,
    start: Start,
    count: usize,
    claim: Closing<Claim>,
    params: Params,
) -> StatusPtr {
    let call = Call::new(worker, params);
    StatusPtr::of(|| {
        let buffer = start.buffer(count, Direction::Unpack, &call)?;
        call.run(Kind::TagReceive, |notify| claim.take().recv(buffer, notify))
    })
}
