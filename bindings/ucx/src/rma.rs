//! Puts, gets, fences and flushes.
#![allow(unsafe_code)]

use std::hint::cold_path;

use ucrux::ucp::{self, Access, Notify, Remote};

use crate::{
    call::{Call, Params},
    datatype::{Direction, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    rkey::Rkey,
    status::{OK, Result, Status, StatusPtr, invalid},
    worker::Worker,
};

/// Has `access` start an operation at `address`, behind the worker's fences. A fence so costs only the
/// endpoints that are used after it.
#[inline(always)]
pub(crate) fn access_at(
    endpoint: &Endpoint,
    address: u64,
    rkey: &Rkey,
    call: &Call,
    access: impl FnOnce(Remote<'_>) -> Result<StatusPtr>,
) -> StatusPtr {
    StatusPtr::of(|| {
        if endpoint.fences.replace(call.fences.get()) != call.fences.get() {
            endpoint.fence()?;
        }
        access(rkey.key_for(endpoint)?.at(rkey.offset_of(address)))
    })
}

/// Starts a put if `right` is `WRITE`, and otherwise a get. One of no bytes succeeds, whatever its
/// address and key.
#[inline(always)]
fn transfer(
    right: Access,
    endpoint: &Endpoint,
    (start, count): (Start, usize),
    (address, rkey): (u64, Option<&Rkey>),
    params: Params,
) -> StatusPtr {
    let (call, is_put) = (Call::new(endpoint.worker, params), right == Access::WRITE);
    let rkey = match (rkey, count) {
        (_, 0) => return call.over(Kind::Plain, OK, NO_INFO),
        (None, _) => return invalid("a put or a get needs a remote key").into(),
        (Some(rkey), _) => rkey,
    };
    access_at(endpoint, address, rkey, &call, |at| {
        let mut on_host = start.plain(count, &call);
        let is_over = on_host.as_mut().is_some_and(|plain| match is_put {
            true => endpoint.try_put(plain.bytes(), at),
            false => endpoint.try_get(plain.bytes_mut(), at),
        });
        if is_over {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        }
        if let Some(pending) =
            (call.batcher).add(right, (start, count), endpoint, (address, rkey), &call)
        {
            return Ok(pending);
        }
        if is_put && on_host.is_some_and(|plain| endpoint.put_inject(plain.bytes(), at).is_ok()) {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        }
        let direction = if is_put {
            Direction::Pack
        } else {
            Direction::Unpack
        };
        let buffer = start.buffer_of(on_host, count, direction, &call)?;
        call.run(Kind::Plain, |notify| match is_put {
            true => endpoint.put(buffer, at, notify),
            false => endpoint.get(buffer, at, notify),
        })
    })
}

#[inline(always)]
fn flush(
    call: &Call,
    try_flush: impl FnOnce() -> bool,
    start: impl FnOnce(Notify) -> ucp::Result<()>,
) -> StatusPtr {
    call.batcher.start(&call.requests);
    if try_flush() {
        return call.over(Kind::Plain, OK, NO_INFO);
    }
    StatusPtr::of(|| call.run(Kind::Plain, start))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &'static Worker) -> Status {
    let entered = worker.enter();
    entered.batcher.start(&entered.requests);
    entered.fences.update(|count| count + 1);
    OK
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_put_nbx(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    address: u64,
    rkey: Option<&Rkey>,
    params: Params,
) -> StatusPtr {
    if let Some(call) = Call::usual(endpoint.worker, &[start], params)
        && let (Some(plain), Some(rkey)) = (start.on_host(count, params), rkey)
        && endpoint.has_obeyed_fences(&call)
        && endpoint.try_put(plain.bytes(), rkey.at(address))
    {
        return StatusPtr::DONE;
    }
    cold_path();
    put_any(endpoint, start, count, address, rkey, params)
}

#[inline(never)]
fn put_any(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    address: u64,
    rkey: Option<&Rkey>,
    params: Params,
) -> StatusPtr {
    transfer(
        Access::WRITE,
        endpoint,
        (start, count),
        (address, rkey),
        params,
    )
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_get_nbx(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    address: u64,
    rkey: Option<&Rkey>,
    params: Params,
) -> StatusPtr {
    transfer(
        Access::READ,
        endpoint,
        (start, count),
        (address, rkey),
        params,
    )
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, params: Params) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    flush(
        &call,
        || endpoint.try_flush_memory(),
        |it| endpoint.flush_memory(it),
    )
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_flush_nbx(
    worker: &'static Worker,
    params: Params,
) -> StatusPtr {
    let call = Call::new(worker, params);
    flush(
        &call,
        || call.ucp.try_flush_memory(),
        |it| call.ucp.flush_memory(it),
    )
}
