//! Puts, gets, fences and flushes.
#![allow(unsafe_code)]

use std::hint::cold_path;

use ucrux::ucp::Remote;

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

/// The same for a put or a get. One of no bytes succeeds, whatever its address and key.
#[inline(always)]
fn transfer(
    endpoint: &Endpoint,
    count: usize,
    address: u64,
    rkey: Option<&Rkey>,
    call: &Call,
    access: impl FnOnce(Remote<'_>) -> Result<StatusPtr>,
) -> StatusPtr {
    match (rkey, count) {
        (_, 0) => call.over(Kind::Plain, OK, NO_INFO),
        (None, _) => invalid("a put or a get needs a remote key").into(),
        (Some(rkey), _) => access_at(endpoint, address, rkey, call, access),
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_fence(worker: &'static Worker) -> Status {
    worker.enter().fences.update(|count| count + 1);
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
    if let Some(call) = Call::usual(endpoint.worker, params)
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
    let call = Call::new(endpoint.worker, params);
    transfer(endpoint, count, address, rkey, &call, |to| {
        if let Some(plain) = start.plain(count, &call)
            && (endpoint.try_put(plain.bytes(), to)
                || endpoint.put_inject(plain.bytes(), to).is_ok())
        {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        }
        let buffer = start.buffer(count, Direction::Pack, &call)?;
        call.run(Kind::Plain, |notify| endpoint.put(buffer, to, notify))
    })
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
    let call = Call::new(endpoint.worker, params);
    transfer(endpoint, count, address, rkey, &call, |from| {
        if let Some(mut plain) = start.plain(count, &call)
            && endpoint.try_get(plain.bytes_mut(), from)
        {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        }
        let buffer = start.buffer(count, Direction::Unpack, &call)?;
        call.run(Kind::Plain, |notify| endpoint.get(buffer, from, notify))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, params: Params) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    if endpoint.try_flush_memory() {
        return call.over(Kind::Plain, OK, NO_INFO);
    }
    StatusPtr::of(|| call.run(Kind::Plain, |notify| endpoint.flush_memory(notify)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_flush_nbx(
    worker: &'static Worker,
    params: Params,
) -> StatusPtr {
    let call = Call::new(worker, params);
    if call.ucp.try_flush_memory() {
        return call.over(Kind::Plain, OK, NO_INFO);
    }
    StatusPtr::of(|| call.run(Kind::Plain, |notify| call.ucp.flush_memory(notify)))
}
