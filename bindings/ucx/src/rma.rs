//! Puts, gets, fences and flushes.
#![allow(unsafe_code)]

use crate::{
    call::{Call, Params},
    datatype::{Direction, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    rkey::Rkey,
    status::{OK, Result, Status, StatusPtr},
    worker::Worker,
};

/// Call it before each access. A worker's fence so costs only the endpoints that are used after it.
#[inline(always)]
pub(crate) fn obey_fence(endpoint: &Endpoint, call: &Call) -> Result {
    if endpoint.fences.replace(call.fences.get()) != call.fences.get() {
        endpoint.fence()?;
    }
    Ok(())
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
    let call = Call::new(endpoint.worker, params);
    StatusPtr::of(|| {
        let Some(rkey) = key_unless_empty(rkey, count)? else {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        };
        obey_fence(endpoint, &call)?;
        let key = rkey.key_for(endpoint)?;
        let to = key.at(rkey.offset_of(address));
        if let Some(plain) = start.plain(count, &call)
            && endpoint.put_inject(plain.bytes(), to).is_ok()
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
    StatusPtr::of(|| {
        let Some(rkey) = key_unless_empty(rkey, count)? else {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        };
        obey_fence(endpoint, &call)?;
        let key = rkey.key_for(endpoint)?;
        let from = key.at(rkey.offset_of(address));
        let buffer = start.buffer(count, Direction::Unpack, &call)?;
        call.run(Kind::Plain, |notify| endpoint.get(buffer, from, notify))
    })
}

/// An access of no bytes succeeds, whatever its address and key.
#[inline(always)]
fn key_unless_empty(rkey: Option<&Rkey>, count: usize) -> Result<Option<&Rkey>> {
    match (rkey, count) {
        (_, 0) => Ok(None),
        (None, _) => Err(crate::status::invalid("a put or a get needs a remote key")),
        (rkey, _) => Ok(rkey),
    }
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_ep_flush_nbx(endpoint: &Endpoint, params: Params) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    StatusPtr::of(|| call.run(Kind::Plain, |notify| endpoint.flush_memory(notify)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_flush_nbx(
    worker: &'static Worker,
    params: Params,
) -> StatusPtr {
    let call = Call::new(worker, params);
    StatusPtr::of(|| call.run(Kind::Plain, |notify| call.ucp.flush_memory(notify)))
}
