//! Atomics.
#![allow(unsafe_code)]

use std::{ffi::c_uint, ptr::NonNull};

use ucrux::ucp::{AtomicOp, AtomicWord, Remote};

use crate::{
    abi::*,
    call::{Call, Params},
    datatype::{Datatype, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    rkey::Rkey,
    rma::access_at,
    status::{OK, Result, Status, StatusPtr, invalid},
};

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_atomic_op_nbx(
    endpoint: &Endpoint,
    opcode: c_uint,
    operand: Start,
    count: usize,
    address: u64,
    rkey: &Rkey,
    params: Params,
) -> StatusPtr {
    let call = Call::new(endpoint.worker, params);
    access_at(endpoint, address, rkey, &call, |at| {
        match (
            params.datatype().get().and_then(Datatype::element_len),
            count,
        ) {
            (Some(4), 1) => apply::<u32>(endpoint, opcode, operand, at, &call),
            (Some(8), 1) => apply::<u64>(endpoint, opcode, operand, at, &call),
            // Open MPI 4 tries other widths, so this is not logged.
            _ => Err(Status(UCS_ERR_INVALID_PARAM)),
        }
    })
}

#[inline(always)]
fn apply<T: AtomicWord>(
    endpoint: &Endpoint,
    opcode: c_uint,
    operand: Start,
    at: Remote<'_>,
    call: &Call,
) -> Result<StatusPtr> {
    let reply = call.params.reply_buffer().get().and_then(NonNull::new);
    // SAFETY: the operand and the reply buffer each hold one word.
    let read = |start: *mut u8| unsafe { start.cast::<T>().read_unaligned() };
    let operand = read(operand.as_ptr());
    let op = match (opcode, reply) {
        (UCP_ATOMIC_OP_ADD, _) => AtomicOp::Add(operand),
        (UCP_ATOMIC_OP_AND, _) => AtomicOp::And(operand),
        (UCP_ATOMIC_OP_OR, _) => AtomicOp::Or(operand),
        (UCP_ATOMIC_OP_XOR, _) => AtomicOp::Xor(operand),
        (UCP_ATOMIC_OP_SWAP, _) => AtomicOp::Swap(operand),
        (UCP_ATOMIC_OP_CSWAP, Some(reply)) => AtomicOp::CompareSwap {
            expected: operand,
            new: read(reply.as_ptr()),
        },
        _ => {
            return Err(invalid(format_args!(
                "atomic {opcode} is unknown, or lacks a reply buffer"
            )));
        }
    };
    if reply.is_none() && endpoint.atomic_inject(op, at).is_ok() {
        return Ok(call.over(Kind::Plain, OK, NO_INFO));
    }
    let kind = reply.map_or(Kind::Plain, Kind::Fetch);
    call.run(kind, |notify| endpoint.atomic(op, at, notify))
}
