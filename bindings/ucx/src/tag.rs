//! Tagged messages.
#![allow(unsafe_code)]

use std::{ffi::c_int, hint::cold_path, ptr::NonNull};

use ucrux::ucp::{Claim, Error, Level, MessageInfo, Selector};

use crate::{
    abi::ucp_tag_recv_info_t,
    c::{self, Closing, Out},
    call::{Call, Params},
    datatype::{Direction, Plain, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    status::{OK, StatusPtr},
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
    if Call::usual(endpoint.worker, &[start], params).is_some()
        && let Some(plain) = start.on_host(count, params)
        && endpoint.try_send(tag, plain.bytes())
    {
        return StatusPtr::DONE;
    }
    cold_path();
    send_any(endpoint, start, count, tag, params)
}

/// `extern "C"` cannot unwind, so the usual path can jump here and needs no frame.
#[inline(never)]
extern "C" fn send_any(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    tag: u64,
    params: Params,
) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    StatusPtr::of(|| {
        let plain = start.plain(count, &call);
        if !call.needs_request() && plain.is_some_and(|it| endpoint.try_send(tag, it.bytes())) {
            return Ok(StatusPtr::DONE);
        }
        if let Some(plain) = plain.filter(|_| call.must_not_wait()) {
            endpoint
                .inject(tag, plain.bytes())
                .map_err(|error| match error {
                    Error::TooLong => Error::NoResource,
                    error => error,
                })?;
            return Ok(StatusPtr::DONE);
        }
        let buffer = start.buffer_of(plain, count, Direction::Pack, &call)?;
        let request = call.request()?;
        let notify = call.requests.notify(Kind::Plain, request);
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
        let buffer = start.buffer(count, Direction::Pack, &call)?;
        call.run(
            Kind::Plain,
            #[inline(always)]
            |it| endpoint.send(tag, buffer, it.at(Level::Matched)),
        )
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
    if let Some(entered) = worker.enter_simple(&[start])
        && let Some(plain) = start.on_host(count, params)
        && let call = (Call { entered, params })
        && !(params.memh().is_there() || call.must_not_wait())
        && let Some(request) = call.ready_request()
        && (call.requests).try_post(
            &call.ucp,
            Selector::masked(tag, mask),
            plain.buffer(),
            request,
        )
    {
        return call.pending(request, Kind::TagReceive);
    }
    cold_path();
    receive_any(worker, start, count, tag, mask, params)
}

/// A callback is left to progress. UCX runs it within the call, after which MPICH 5 never completes a
/// receive from any source.
#[inline(always)]
fn try_receive(mut plain: Plain, selector: Selector, call: &Call) -> Option<StatusPtr> {
    if call.needs_request() {
        return None;
    }
    let message = call.ucp.try_recv(selector, plain.bytes_mut())?;
    Some(call.over(Kind::TagReceive, OK, info_of(message)))
}

/// It is `extern "C"` as [`send_any`] is.
#[inline(never)]
extern "C" fn receive_any(
    worker: &'static Worker,
    start: Start,
    count: usize,
    tag: u64,
    mask: u64,
    params: Params,
) -> StatusPtr {
    let (call, selector) = (Call::new(worker, params), Selector::masked(tag, mask));
    let plain = start.plain(count, &call);
    let over = plain.and_then(|it| try_receive(it, selector, &call));
    over.unwrap_or_else(|| {
        StatusPtr::of(|| {
            let buffer = start.buffer_of(plain, count, Direction::Unpack, &call)?;
            call.run(
                Kind::TagReceive,
                #[inline(always)]
                |notify| call.ucp.recv(selector, buffer, notify).map(drop),
            )
        })
    })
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
