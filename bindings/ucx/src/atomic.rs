//! Atomics.
#![allow(unsafe_code)]

use std::{ffi::c_uint, hint::cold_path, ptr::NonNull};

use ucrux::ucp::{AtomicOp, AtomicWord, Remote};

use crate::{
    abi::*,
    call::{Call, Params},
    datatype::{Datatype, Start},
    endpoint::Endpoint,
    request::{Kind, NO_INFO},
    rkey::Rkey,
    rma::access_at,
    status::{OK, Result, Status, StatusPtr, invalid, unsupported},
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
    let width = params.datatype().get().and_then(Datatype::element_len);
    let atomic = Atomic {
        endpoint,
        opcode,
        operand,
        params,
    };
    if (width, count) == (Some(8), 1)
        && let Some(call) = Call::usual(endpoint.worker, &atomic.buffers(), params)
        && endpoint.has_obeyed_fences(&call)
        && atomic.try_apply::<u64>(rkey.at(address))
    {
        return StatusPtr::DONE;
    }
    cold_path();
    atomic.start_any(width.filter(|_| count == 1), address, rkey)
}

#[derive(Clone, Copy)]
struct Atomic<'a> {
    endpoint: &'a Endpoint,
    opcode: c_uint,
    operand: Start,
    params: Params<'a>,
}

impl Atomic<'_> {
    #[inline(always)]
    fn reply(self) -> Option<NonNull<u8>> {
        self.params.reply_buffer().get().and_then(NonNull::new)
    }

    /// The operand, and the reply buffer or else the operand again.
    #[inline(always)]
    fn buffers(self) -> [Start; 2] {
        // SAFETY: the reply buffer holds one word.
        let reply = self.reply().map(|it| unsafe { Start::new(it.as_ptr()) });
        [self.operand, reply.unwrap_or(self.operand)]
    }

    #[inline(always)]
    fn op<T: AtomicWord>(self) -> Option<AtomicOp<T>> {
        // SAFETY: the operand and the reply buffer each hold one word.
        let read = |start: *mut u8| unsafe { start.cast::<T>().read_unaligned() };
        let operand = read(self.operand.as_ptr());
        Some(match self.opcode {
            UCP_ATOMIC_OP_ADD => AtomicOp::Add(operand),
            UCP_ATOMIC_OP_AND => AtomicOp::And(operand),
            UCP_ATOMIC_OP_OR => AtomicOp::Or(operand),
            UCP_ATOMIC_OP_XOR => AtomicOp::Xor(operand),
            UCP_ATOMIC_OP_SWAP => AtomicOp::Swap(operand),
            UCP_ATOMIC_OP_CSWAP => AtomicOp::CompareSwap {
                expected: operand,
                new: read(self.reply()?.as_ptr()),
            },
            _ => return None,
        })
    }

    #[inline(always)]
    fn try_apply<T: AtomicWord>(self, at: Remote<'_>) -> bool {
        let old = self
            .op::<T>()
            .and_then(|op| self.endpoint.try_atomic(op, at));
        if let (Some(old), Some(reply)) = (old, self.reply()) {
            // SAFETY: the reply buffer holds one word.
            unsafe { write_reply(reply, size_of::<T>(), old) };
        }
        old.is_some()
    }

    #[inline(never)]
    fn start_any(self, width: Option<usize>, address: u64, rkey: &Rkey) -> StatusPtr {
        let call = Call::new(self.endpoint.worker, self.params);
        if let Err(status) =
            (self.buffers().iter()).try_for_each(|it| check_word(self.endpoint, it.as_ptr()))
        {
            return status.into();
        }
        access_at(self.endpoint, address, rkey, &call, |at| match width {
            Some(4) => self.start::<u32>(at, &call),
            Some(8) => self.start::<u64>(at, &call),
            // Open MPI 4 tries other widths, so this is not logged.
            _ => Err(Status(UCS_ERR_INVALID_PARAM)),
        })
    }

    #[inline(always)]
    fn start<T: AtomicWord>(self, at: Remote<'_>, call: &Call) -> Result<StatusPtr> {
        let Some(op) = self.op::<T>() else {
            return Err(invalid(format_args!(
                "atomic {} is unknown, or lacks a reply buffer",
                self.opcode
            )));
        };
        let is_over = match self.reply() {
            Some(_) => self.try_apply::<T>(at),
            None => self.endpoint.atomic_inject(op, at).is_ok(),
        };
        if is_over {
            return Ok(call.over(Kind::Plain, OK, NO_INFO));
        }
        let kind = self.reply().map_or(Kind::Plain, Kind::Fetch);
        call.run(kind, |notify| self.endpoint.atomic(op, at, notify))
    }
}

/// Refuses an operand or a reply that the processor cannot touch.
#[inline(always)]
pub(crate) fn check_word(endpoint: &Endpoint, word: *const u8) -> Result {
    match &endpoint.worker.context.gpu {
        Some(gpu) if gpu.would_fault(word) => {
            Err(unsupported("an atomic's operand or reply in GPU memory"))
        }
        _ => Ok(()),
    }
}

/// # Safety
///
/// `reply` must have room for `width` bytes, which is 4 or 8.
#[inline(always)]
pub(crate) unsafe fn write_reply(reply: NonNull<u8>, width: usize, old: u64) {
    // SAFETY: the caller vouches for the room.
    unsafe {
        match width {
            4 => reply.cast().write_unaligned(old as u32),
            _ => reply.cast().write_unaligned(old),
        }
    }
}
