//! Byte streams.
#![allow(unsafe_code)]

use std::{ffi::c_uint, hint::cold_path, mem::MaybeUninit, num::NonZeroUsize};

use crate::{
    abi::{UCP_STREAM_RECV_FLAG_WAITALL, ucp_stream_poll_ep_t, ucp_tag_recv_info_t},
    c::{self, Out},
    call::{Call, Params},
    datatype::{Datatype, Direction, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    status::{OK, Status, StatusPtr},
    worker::Worker,
};

/// The most that `ucp_stream_recv_data_nb` gives at once.
const PIECE_LEN: usize = 8 << 10;

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    params: Params,
) -> StatusPtr {
    if Call::usual(endpoint.worker, params).is_some()
        && let Some(plain) = start.on_host(count, params)
        && endpoint.try_stream_send(plain.bytes())
    {
        return StatusPtr::DONE;
    }
    cold_path();
    send_any(endpoint, start, count, params)
}

#[inline(never)]
fn send_any(endpoint: &Endpoint, start: Start, count: usize, params: Params) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    StatusPtr::of(|| {
        if (start.plain(count, &call)).is_some_and(|it| endpoint.try_stream_send(it.bytes())) {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        }
        let buffer = start.buffer(count, Direction::Pack, &call)?;
        call.run(Kind::Plain, |notify| endpoint.stream_send(buffer, notify))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_nbx(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    len: Out<usize>,
    params: Params,
) -> StatusPtr {
    receive(endpoint, start, count, len, params)
}

#[inline(always)]
pub(crate) fn receive(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    len: Out<usize>,
    params: Params,
) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    let element_len = params.datatype().get().and_then(Datatype::element_len);
    let unit = match call.has_flag(UCP_STREAM_RECV_FLAG_WAITALL) {
        true => NonZeroUsize::MAX,
        false => (element_len.and_then(NonZeroUsize::new)).unwrap_or(NonZeroUsize::MIN),
    };
    if let Some(length) = start
        .plain(count, &call)
        .and_then(|mut it| endpoint.try_stream_recv(it.bytes_mut(), unit))
    {
        len.write(length);
        return call.over(Kind::Length, OK, ucp_tag_recv_info_t { length, ..NO_INFO });
    }
    StatusPtr::of(|| {
        let buffer = start.buffer(count, Direction::Unpack, &call)?;
        call.run(Kind::Length, |it| {
            endpoint.stream_recv_units(buffer, unit, it)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_data_nb(endpoint: &Endpoint, len: Out<usize>) -> StatusPtr {
    let worker = endpoint.worker.enter();
    StatusPtr::of(|| {
        let mut fetch = endpoint.stream_fetch.borrow_mut();
        if fetch.is_none() && endpoint.has_stream_bytes() {
            let queue = ucrux::ucp::CompletionQueue::new(1);
            endpoint.stream_recv(vec![0; PIECE_LEN], queue.notify(0))?;
            *fetch = Some(queue);
        }
        let Some(completion) = fetch.as_ref().and_then(|queue| queue.pop()) else {
            return Ok(StatusPtr::DONE);
        };
        *fetch = None;
        let bytes = completion.into_vec().map_err(Status::from)?;
        len.write(bytes.len());
        Ok(StatusPtr::to(worker.held.keep_bytes(bytes)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_data_release(endpoint: &Endpoint, data: *const u8) {
    endpoint.worker.enter().held.take(data);
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_worker_poll(
    worker: &'static Worker,
    start: *mut MaybeUninit<ucp_stream_poll_ep_t>,
    room: usize,
    _flags: c_uint,
) -> isize {
    // SAFETY: the program gives room for that many.
    let places = unsafe { c::array_mut(start, room) };
    let has_bytes = |endpoint: &&Endpoint| {
        let fetch = endpoint.stream_fetch.borrow();
        endpoint.has_stream_bytes() || fetch.as_ref().is_some_and(|it| !it.is_empty())
    };
    let worker = worker.enter();
    let readable = worker.endpoints.created().into_iter().filter(has_bytes);
    let fill = |(place, endpoint): (Out<_>, &Endpoint)| {
        place.write(ucp_stream_poll_ep_t {
            ep: endpoint,
            user_data: endpoint.user_data(),
            flags: 0,
            reserved: [0; 16],
        });
    };
    places.iter_mut().zip(readable).map(fill).count() as isize
}
