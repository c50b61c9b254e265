//! The calls of `ucp_compat.h` that are `_nbx` calls with fixed parameters. Both MPIs still use them.
#![allow(unsafe_code)]

use std::{ffi::c_uint, ptr};

use ucrux::ucp::{Claim, Error};

use crate::{
    abi::*,
    active::ucp_am_send_nbx,
    atomic::{check_word, ucp_atomic_op_nbx},
    c::{Closing, Opaque, Out},
    call::Params,
    datatype::{Datatype, Start},
    endpoint::{Endpoint, Handle, ucp_ep_close_nbx},
    request::{Callback, Request, ucp_request_free},
    rkey::Rkey,
    rma::{ucp_ep_flush_nbx, ucp_get_nbx, ucp_put_nbx, ucp_worker_flush_nbx},
    status::{IN_PROGRESS, OK, Status, StatusPtr},
    stream::{self, ucp_stream_send_nbx},
    tag::{self, ucp_tag_msg_recv_nbx, ucp_tag_send_sync_nbx},
    worker::{Worker, ucp_worker_progress},
};

/// Parameters with each member that these calls set, all without effect.
#[inline(always)]
fn defaults() -> ucp_request_param_t {
    /// The six members from `request` to `reply_buffer`, which have the lowest bits.
    const MEMBERS: u32 = (1 << 6) - 1;
    ucp_request_param_t {
        op_attr_mask: MEMBERS,
        flags: 0,
        request: None,
        cb: None,
        datatype: Datatype::BYTE,
        user_data: Opaque::default(),
        reply_buffer: ptr::null_mut(),
        memory_type: UCS_MEMORY_TYPE_UNKNOWN,
        recv_info: ptr::null_mut(),
        memh: None,
    }
}

/// [`Params`] with the given members.
macro_rules! params {
    ($($members:tt)*) => {
        Params::from(&mut ucp_request_param_t { $($members)* ..defaults() })
    };
}

/// The old receives always give a request.
#[inline(always)]
fn mask_of_receives() -> u32 {
    defaults().op_attr_mask | UCP_OP_ATTR_FLAG_NO_IMM_CMPL
}

/// For a call that returns only a status, and leaves the operation to a flush.
#[inline(always)]
fn detach(returned: StatusPtr) -> Status {
    returned.request().map_or_else(
        |status| status,
        |request| {
            ucp_request_free(request);
            IN_PROGRESS
        },
    )
}

/// For a blocking call. Inside a callback, progress does nothing, and so it would never end.
fn wait(worker: &'static Worker, start: impl FnOnce() -> StatusPtr) -> Status {
    if worker.enter().ucp.is_in_callback() {
        tracing::error!("a callback has made a blocking call; use the call's _nbx form");
        return Error::Busy.into();
    }
    let request = match start().request() {
        Ok(request) => request,
        Err(status) => return status,
    };
    while request.status() == IN_PROGRESS {
        ucp_worker_progress(worker);
    }
    let status = request.status();
    ucp_request_free(request);
    status
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nb(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    datatype: Datatype,
    tag: u64,
    cb: Option<Callback>,
) -> StatusPtr {
    tag::send(endpoint, start, count, tag, params!(datatype, cb,))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_nbr(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    datatype: Datatype,
    tag: u64,
    request: Option<Request>,
) -> Status {
    let returned = tag::send(endpoint, start, count, tag, params!(datatype, request,));
    returned.request().err().unwrap_or(IN_PROGRESS)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_send_sync_nb(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    datatype: Datatype,
    tag: u64,
    cb: Option<Callback>,
) -> StatusPtr {
    ucp_tag_send_sync_nbx(endpoint, start, count, tag, params!(datatype, cb,))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nb(
    worker: &'static Worker,
    start: Start,
    count: usize,
    datatype: Datatype,
    tag: u64,
    mask: u64,
    cb: Option<Callback>,
) -> StatusPtr {
    let op_attr_mask = mask_of_receives();
    tag::receive(
        worker,
        start,
        count,
        tag,
        mask,
        params!(op_attr_mask, datatype, cb,),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_recv_nbr(
    worker: &'static Worker,
    start: Start,
    count: usize,
    datatype: Datatype,
    tag: u64,
    mask: u64,
    request: Option<Request>,
) -> Status {
    let returned = tag::receive(worker, start, count, tag, mask, params!(datatype, request,));
    returned.request().err().unwrap_or(OK)
}

#[unsafe(no_mangle)]
extern "C" fn ucp_tag_msg_recv_nb(
    worker: &'static Worker,
    start: Start,
    count: usize,
    datatype: Datatype,
    claim: Closing<Claim>,
    cb: Option<Callback>,
) -> StatusPtr {
    let op_attr_mask = mask_of_receives();
    ucp_tag_msg_recv_nbx(
        worker,
        start,
        count,
        claim,
        params!(op_attr_mask, datatype, cb,),
    )
}

/// Its receiver's handler is of the old style, which takes no rendezvous.
#[unsafe(no_mangle)]
extern "C" fn ucp_am_send_nb(
    endpoint: &Endpoint,
    id: u16,
    start: Start,
    count: usize,
    datatype: Datatype,
    cb: Option<Callback>,
    flags: c_uint,
) -> StatusPtr {
    let (flags, header) = (flags | UCP_AM_SEND_FLAG_EAGER, ptr::null());
    ucp_am_send_nbx(
        endpoint,
        id.into(),
        header,
        0,
        start,
        count,
        params!(datatype, cb, flags,),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_send_nb(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    datatype: Datatype,
    cb: Option<Callback>,
    flags: c_uint,
) -> StatusPtr {
    ucp_stream_send_nbx(endpoint, start, count, params!(datatype, cb, flags,))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_stream_recv_nb(
    endpoint: &Endpoint,
    start: Start,
    count: usize,
    datatype: Datatype,
    cb: Option<Callback>,
    len: Out<usize>,
    flags: c_uint,
) -> StatusPtr {
    stream::receive(endpoint, start, count, len, params!(datatype, cb, flags,))
}

/// Declares the three old forms of a put or a get: with a callback, without a request, and blocking.
macro_rules! accesses {
    ($nbx:ident: $nb:ident, $nbi:ident, $blocking:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $nb(
            endpoint: &Endpoint,
            start: Start,
            len: usize,
            address: u64,
            rkey: Option<&Rkey>,
            cb: Option<Callback>,
        ) -> StatusPtr {
            $nbx(endpoint, start, len, address, rkey, params!(cb,))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $nbi(
            endpoint: &Endpoint,
            start: Start,
            len: usize,
            address: u64,
            rkey: Option<&Rkey>,
        ) -> Status {
            detach($nb(endpoint, start, len, address, rkey, None))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $blocking(
            endpoint: &Endpoint,
            start: Start,
            len: usize,
            address: u64,
            rkey: Option<&Rkey>,
        ) -> Status {
            wait(endpoint.worker, || {
                $nb(endpoint, start, len, address, rkey, None)
            })
        }
    };
}

accesses!(ucp_put_nbx: ucp_put_nb, ucp_put_nbi, ucp_put);
accesses!(ucp_get_nbx: ucp_get_nb, ucp_get_nbi, ucp_get);

/// The fetching opcodes are those of the `_nbx` call.
#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_fetch_nb(
    endpoint: &Endpoint,
    opcode: c_uint,
    value: u64,
    reply_buffer: *mut u8,
    width: usize,
    address: u64,
    rkey: &Rkey,
    cb: Option<Callback>,
) -> StatusPtr {
    let (narrow, datatype) = (value as u32, Datatype::contiguous(width));
    let operand = match width {
        4 => (&raw const narrow).cast(),
        _ => (&raw const value).cast(),
    };
    // SAFETY: an atomic reads its operand within the call, and only if it has 4 or 8 bytes.
    let operand = unsafe { Start::new(operand) };
    ucp_atomic_op_nbx(
        endpoint,
        opcode,
        operand,
        1,
        address,
        rkey,
        params!(datatype, reply_buffer, cb,),
    )
}

#[unsafe(no_mangle)]
extern "C" fn ucp_atomic_post(
    endpoint: &Endpoint,
    opcode: c_uint,
    value: u64,
    width: usize,
    address: u64,
    rkey: &Rkey,
) -> Status {
    let opcode = match opcode {
        UCP_ATOMIC_POST_OP_ADD => UCP_ATOMIC_OP_ADD,
        UCP_ATOMIC_POST_OP_AND => UCP_ATOMIC_OP_AND,
        UCP_ATOMIC_POST_OP_OR => UCP_ATOMIC_OP_OR,
        UCP_ATOMIC_POST_OP_XOR => UCP_ATOMIC_OP_XOR,
        _ => return Error::InvalidArgument.into(),
    };
    let none = ptr::null_mut();
    match detach(ucp_atomic_fetch_nb(
        endpoint, opcode, value, none, width, address, rkey, None,
    )) {
        IN_PROGRESS => OK,
        status => status,
    }
}

/// Declares the blocking atomics of one width.
macro_rules! atomics {
    ($word:ty: $add:ident, $fadd:ident, $swap:ident, $cswap:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $add(endpoint: &Endpoint, value: $word, address: u64, rkey: &Rkey) -> Status {
            let width = size_of::<$word>();
            ucp_atomic_post(
                endpoint,
                UCP_ATOMIC_POST_OP_ADD,
                value.into(),
                width,
                address,
                rkey,
            )
        }

        #[unsafe(no_mangle)]
        extern "C" fn $fadd(
            endpoint: &Endpoint,
            value: $word,
            address: u64,
            rkey: &Rkey,
            result: Out<$word>,
        ) -> Status {
            fetch(endpoint, UCP_ATOMIC_OP_ADD, value, address, rkey, result)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $swap(
            endpoint: &Endpoint,
            value: $word,
            address: u64,
            rkey: &Rkey,
            result: Out<$word>,
        ) -> Status {
            fetch(endpoint, UCP_ATOMIC_OP_SWAP, value, address, rkey, result)
        }

        #[unsafe(no_mangle)]
        extern "C" fn $cswap(
            endpoint: &Endpoint,
            expected: $word,
            new: $word,
            address: u64,
            rkey: &Rkey,
            result: Out<$word>,
        ) -> Status {
            if let Err(status) = check_word(endpoint, result.as_ptr().cast()) {
                return status;
            }
            result.write(new);
            fetch(
                endpoint,
                UCP_ATOMIC_OP_CSWAP,
                expected,
                address,
                rkey,
                result,
            )
        }
    };
}

atomics!(u32: ucp_atomic_add32, ucp_atomic_fadd32, ucp_atomic_swap32, ucp_atomic_cswap32);
atomics!(u64: ucp_atomic_add64, ucp_atomic_fadd64, ucp_atomic_swap64, ucp_atomic_cswap64);

fn fetch<T: Into<u64>>(
    endpoint: &Endpoint,
    opcode: c_uint,
    value: T,
    address: u64,
    rkey: &Rkey,
    result: Out<T>,
) -> Status {
    let (value, reply, width) = (value.into(), result.as_mut_ptr().cast(), size_of::<T>());
    wait(endpoint.worker, || {
        ucp_atomic_fetch_nb(endpoint, opcode, value, reply, width, address, rkey, None)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush_nb(endpoint: &Endpoint, _: c_uint, cb: Option<Callback>) -> StatusPtr {
    ucp_ep_flush_nbx(endpoint, params!(cb,))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_flush(endpoint: &Endpoint) -> Status {
    wait(endpoint.worker, || ucp_ep_flush_nb(endpoint, 0, None))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush_nb(
    worker: &'static Worker,
    _: c_uint,
    cb: Option<Callback>,
) -> StatusPtr {
    ucp_worker_flush_nbx(worker, params!(cb,))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_flush(worker: &'static Worker) -> Status {
    wait(worker, || ucp_worker_flush_nb(worker, 0, None))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_ep_close_nb(endpoint: Handle, mode: c_uint) -> StatusPtr {
    let flags = match mode {
        UCP_EP_CLOSE_MODE_FORCE => UCP_EP_CLOSE_FLAG_FORCE,
        _ => 0,
    };
    ucp_ep_close_nbx(endpoint, params!(flags,))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_disconnect_nb(endpoint: Handle) -> StatusPtr {
    ucp_ep_close_nbx(endpoint, params!())
}

/// Inside a callback it cannot wait, and the close goes on by itself.
#[unsafe(no_mangle)]
extern "C" fn ucp_ep_destroy(endpoint: Handle) {
    let worker = endpoint.worker;
    let is_in_callback = worker.enter().ucp.is_in_callback();
    match is_in_callback {
        true => detach(ucp_disconnect_nb(endpoint)),
        false => wait(worker, || ucp_disconnect_nb(endpoint)),
    };
}
