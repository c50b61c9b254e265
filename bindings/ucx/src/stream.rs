//! Byte streams.
#![allow(unsafe_code)]

use std::{cell::Cell, ffi::c_uint, hint::cold_path, mem::MaybeUninit, num::NonZeroUsize, rc::Rc};

use ucrux::ucp::{self, Buffer, Callback, CompletionQueue, Error};

use crate::{
    abi::{UCP_STREAM_RECV_FLAG_WAITALL, ucp_stream_poll_ep_t, ucp_tag_recv_info_t},
    c::{self, Out},
    call::{Call, Params},
    datatype::{Datatype, Direction, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    status::{OK, Result, Status, StatusPtr},
    worker::Worker,
};

/// The most that `ucp_stream_recv_data_nb` gives at once.
const PIECE_LEN: usize = 8 << 10;
/// A longer send goes in parts that are each eager. This is under half of the least `EAGER_WINDOW`.
const ALWAYS_EAGER: usize = 31 << 10;

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_stream_send_nbx(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    params: Params,
) -> StatusPtr {
    if Call::usual(endpoint.worker, &[start], params).is_some()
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
        match start.plain(count, &call) {
            Some(plain) if plain.len > ALWAYS_EAGER => {
                let step = part_len(endpoint, plain.len);
                let part = |at: usize| plain.buffer().slice(at..plain.len.min(at + step));
                return send_in_parts(endpoint, (0..plain.len).step_by(step).map(part), &call);
            }
            Some(plain) if endpoint.try_stream_send(plain.bytes()) => {
                return Ok(call.over(Kind::Plain, OK, NO_INFO));
            }
            _ => {}
        }
        let buffer = start.buffer(count, Direction::Pack, &call)?;
        if buffer.len() > ALWAYS_EAGER {
            let packed = buffer.try_into_vec()?;
            let parts = packed
                .chunks(part_len(endpoint, packed.len()))
                .map(|it| Ok(it.to_vec().into()));
            return send_in_parts(endpoint, parts, &call);
        }
        call.run(Kind::Plain, |notify| endpoint.stream_send(buffer, notify))
    })
}

/// Several parts fit in the peer's window, so the sender need not stop for credit. They are about equal:
/// a reader does not pause after a short one, and so would buffer the next.
fn part_len(endpoint: &Endpoint, len: usize) -> usize {
    let longest = (endpoint.eager_stream_limit() / 2).max(ALWAYS_EAGER);
    len.div_ceil(len.div_ceil(longest))
}

fn send_in_parts(
    endpoint: &Endpoint,
    mut parts: impl Iterator<Item = ucp::Result<Buffer>>,
    call: &Call,
) -> Result<StatusPtr> {
    let request = call.request()?;
    let (unfinished, result) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(Ok(()))));
    let each = Callback::new({
        let (unfinished, result) = (Rc::clone(&unfinished), Rc::clone(&result));
        let is_disowned = call.requests.disowned();
        move |part| {
            result.set(result.get().and(part.result));
            unfinished.update(|count| count - 1);
            if unfinished.get() == 0 && !is_disowned.get() {
                request.finish(Kind::Plain, result.get().into(), NO_INFO);
            }
        }
    });
    let send = |part: ucp::Result<Buffer>| {
        endpoint.stream_send(part?, each.notify(0))?;
        unfinished.update(|count| count + 1);
        Ok::<_, Error>(())
    };
    result.set(parts.try_for_each(send));
    if unfinished.get() == 0 {
        result.get()?;
    }
    Ok(call.pending(request, Kind::Plain))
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
    if endpoint.stream_fetch.borrow().is_some() {
        cold_path();
        tracing::error!("ucp_stream_recv_data_nb is fetching the next bytes; take them with it");
        return Status::from(Error::Busy).into();
    }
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
            let queue = CompletionQueue::new(1);
            endpoint.stream_recv(vec![0; PIECE_LEN], queue.notify(0))?;
            *fetch = Some(queue);
        }
        let Some(completion) = fetch.as_ref().and_then(|queue| queue.pop()) else {
            return Ok(StatusPtr::DONE);
        };
        *fetch = None;
        let bytes = completion.into_vec().map_err(Status::from)?;
        len.write(bytes.len());
        Ok(StatusPtr::to(worker.held.keep_bytes(bytes, Rc::default())))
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
