//! Active messages, with handlers of the old style and the new.
#![allow(unsafe_code)]

use std::{ffi::c_uint, hint::cold_path};

use ucrux::ucp::{ActiveMessage, AmProtocol, Error};

use crate::{
    abi::*,
    c::{self, Opaque},
    call::{Call, Params},
    datatype::{self, Direction, Start},
    endpoint::Endpoint,
    held::Data,
    inbox::{Callback, Handler},
    request::{Kind, NO_INFO},
    status::{OK, Result, Status, StatusPtr, invalid, status_of},
    worker::Worker,
};

#[inline(always)]
fn handler_id(id: c_uint) -> Result<u16> {
    (id.try_into())
        .map_err(|_| invalid(format_args!("active message id {id} is above {}", u16::MAX)))
}

/// A message's header word tells whether its sender wants a reply.
#[inline(always)]
fn header_word(call: &Call) -> u64 {
    call.has_flag(UCP_AM_SEND_FLAG_REPLY).into()
}

fn set_handler(
    worker: &'static Worker,
    id: c_uint,
    callback: Option<Callback>,
    arg: Opaque,
    flags: u32,
) -> Result {
    let entered = worker.enter();
    let handler = callback.map(|callback| Handler {
        id,
        callback,
        arg,
        keeps_data: flags & UCP_AM_FLAG_PERSISTENT_DATA != 0,
    });
    entered.inbox.redirect(id, handler, &entered);
    let id = handler_id(id)?;
    let Some(handler) = handler else {
        entered.ucp.clear_am_handler(id);
        return Ok(());
    };
    let run = move |message: ActiveMessage<'_>| {
        let (entered, wants_reply) = (worker.enter_from_progress(), message.header() != 0);
        (entered.inbox).receive(&handler, wants_reply, message, &entered);
    };
    match handler.callback {
        Callback::Old(_) => entered.ucp.set_am_handler(id, run),
        Callback::New(_) => entered.ucp.set_am_recv_handler(id, run),
    }
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_recv_handler(
    worker: &'static Worker,
    params: Masked<ucp_am_handler_param_t>,
) -> Status {
    let (Some(id), Some(callback)) = (params.id().get(), params.cb().get()) else {
        return invalid("an active message handler needs the fields id and cb");
    };
    let (arg, flags) = (
        params.arg().get().unwrap_or_default(),
        params.flags().get().unwrap_or(0),
    );
    status_of(|| set_handler(worker, id, callback.map(Callback::New), arg, flags))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_set_am_handler(
    worker: &'static Worker,
    id: u16,
    callback: Option<AmCallback>,
    arg: Opaque,
    flags: u32,
) -> Status {
    status_of(|| set_handler(worker, id.into(), callback.map(Callback::Old), arg, flags))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_am_send_nbx(
    endpoint: &Endpoint,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    start: Start,
    count: usize,
    params: Params,
) -> StatusPtr {
    if let Some(call) = Call::usual(endpoint.worker, &[start], params)
        && (header_len == 0 && !call.has_flag(UCP_AM_SEND_FLAG_RNDV))
        && let Some(plain) = start.on_host(count, params)
        && let Ok(id) = u16::try_from(id)
        && endpoint.try_am_send(id, header_word(&call), &[], plain.bytes())
    {
        return StatusPtr::DONE;
    }
    cold_path();
    send_any(endpoint, id, header, header_len, start, count, params)
}

#[inline(never)]
fn send_any(
    endpoint: &Endpoint,
    id: c_uint,
    header: *const u8,
    header_len: usize,
    start: Start,
    count: usize,
    params: Params,
) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    StatusPtr::of(|| {
        let (id, word) = (handler_id(id)?, header_word(&call));
        let protocol = if call.has_flag(UCP_AM_SEND_FLAG_RNDV) {
            AmProtocol::Rendezvous
        } else if call.has_flag(UCP_AM_SEND_FLAG_EAGER) {
            AmProtocol::Eager
        } else {
            AmProtocol::Auto
        };
        // SAFETY: the header is that long.
        let header = unsafe { c::array(header, header_len) };
        if protocol != AmProtocol::Rendezvous
            && let Some(plain) = start.plain(count, &call)
            && (endpoint.try_am_send(id, word, header, plain.bytes())
                || (header.is_empty() && endpoint.am_inject(id, word, plain.bytes()).is_ok()))
        {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        }
        let buffer = start.buffer(count, Direction::Pack, &call)?;
        call.run(Kind::Plain, |notify| {
            endpoint.am_send_with_word(id, word, header, buffer, protocol, notify)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_recv_data_nbx(
    worker: &'static Worker,
    data: *const u8,
    start: Start,
    count: usize,
    params: Params,
) -> StatusPtr {
    let call = Call::new(worker, params);
    StatusPtr::of(|| {
        let mut buffer = start.buffer(count, Direction::Unpack, &call)?;
        match call.held.take(data) {
            Some(Data::AtSender(claim)) => call.run(Kind::Length, |it| claim.recv(buffer, it)),
            Some(Data::Here { bytes, offset }) => {
                let stored = buffer.store(&bytes[offset..]);
                datatype::finish(buffer, stored.map(drop))?;
                let length = stored?;
                let result = (offset + length == bytes.len())
                    .then_some(())
                    .ok_or(Error::Truncated);
                let info = ucp_tag_recv_info_t { length, ..NO_INFO };
                Ok(call.over(Kind::Length, result.into(), info))
            }
            None => Err(invalid(
                "ucp_am_recv_data_nbx needs data that came with the flag DATA or RNDV, and takes it \
                 once",
            )),
        }
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_am_data_release(worker: &'static Worker, data: *const u8) {
    let entered = worker.enter();
    drop(entered.held.take(data));
    entered.rouse_other_thread();
}
