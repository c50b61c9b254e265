//! Atomics: those that ucp has, on one 32-bit or 64-bit integer at a time.
#![allow(unsafe_code)]

mod slots;

use std::ptr;

pub(super) use slots::OPS;
pub(crate) use slots::query_atomic;
use ucrux::ucp::{self, AtomicOp, AtomicWord, EndpointRef, Notify, Remote};

use super::{
    This,
    report::{Kind, Route},
    rma::count_when_applied,
    send::Call,
};
use crate::{
    abi::*,
    domain::Domain,
    error::{Errno, INVALID, Result, ensure},
};

const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);
const TOO_MANY: Errno = Errno(libc::EMSGSIZE);

/// The width in bytes of an atomic that is offered. `family` is as for `fi_query_atomic`.
fn width(domain: &Domain, datatype: u32, op: u32, family: u64) -> Result<usize> {
    let is_offered = match op {
        _ if domain.has_hmem => false,
        FI_SUM | FI_BOR | FI_BAND | FI_BXOR | FI_ATOMIC_WRITE => family != FI_COMPARE_ATOMIC,
        FI_ATOMIC_READ => family == FI_FETCH_ATOMIC,
        FI_CSWAP => family == FI_COMPARE_ATOMIC,
        _ => false,
    };
    match datatype {
        FI_INT32 | FI_UINT32 if is_offered => Ok(4),
        FI_INT64 | FI_UINT64 if is_offered => Ok(8),
        _ => Err(UNSUPPORTED),
    }
}

/// An atomic as the caller gave it. The pointers that its family has no use for are null.
struct Arguments {
    datatype: u32,
    op: u32,
    family: u64,
    operand: *const u8,
    compare: *const u8,
    result: *mut u8,
    at: Remote<'static>,
}

#[derive(Clone, Copy)]
enum Typed {
    Narrow(AtomicOp<u32>),
    Wide(AtomicOp<u64>),
}

impl Arguments {
    fn new(
        (operand, count): (*mut u8, usize),
        at: Remote<'static>,
        datatype: u32,
        op: u32,
    ) -> Result<Self> {
        ensure(count == 1, TOO_MANY)?;
        Ok(Self {
            datatype,
            op,
            family: 0,
            operand,
            compare: ptr::null(),
            result: ptr::null_mut(),
            at,
        })
    }

    fn fetching(self, result: *mut u8) -> Self {
        let family = FI_FETCH_ATOMIC;
        Self {
            family,
            result,
            ..self
        }
    }

    fn comparing(self, compare: *const u8, result: *mut u8) -> Self {
        let family = FI_COMPARE_ATOMIC;
        Self {
            family,
            compare,
            result,
            ..self
        }
    }

    /// # Safety
    ///
    /// Each operand that the operation uses must be null, or an element of the datatype.
    unsafe fn typed(&self, domain: &Domain) -> Result<Typed> {
        let width = width(domain, self.datatype, self.op, self.family)?;
        ensure(self.family == 0 || !self.result.is_null(), INVALID)?;
        // SAFETY: each word is as wide as the datatype.
        unsafe {
            match width {
                4 => self.load().map(Typed::Narrow),
                _ => self.load().map(Typed::Wide),
            }
        }
    }

    /// # Safety
    ///
    /// Each operand that the operation uses must be null, or a `T`.
    unsafe fn load<T: AtomicWord + Default>(&self) -> Result<AtomicOp<T>> {
        let load = |at: *const u8| {
            ensure(!at.is_null(), INVALID)?;
            // SAFETY: it is used and not null, so the caller vouches for it.
            Ok::<_, Errno>(unsafe { at.cast::<T>().read_unaligned() })
        };
        let operand = || load(self.operand);
        Ok(match self.op {
            FI_SUM => AtomicOp::Add(operand()?),
            FI_BOR => AtomicOp::Or(operand()?),
            FI_BAND => AtomicOp::And(operand()?),
            FI_BXOR => AtomicOp::Xor(operand()?),
            FI_ATOMIC_WRITE => AtomicOp::Swap(operand()?),
            FI_CSWAP => AtomicOp::CompareSwap {
                expected: load(self.compare)?,
                new: operand()?,
            },
            _ => AtomicOp::Add(T::default()),
        })
    }

    /// # Safety
    ///
    /// As for [`Self::typed`]; and a result must have room for an element until the operation
    /// completes, or the endpoint is closed.
    unsafe fn start(self, endpoint: &This, call: Call) -> Result {
        // SAFETY: the caller vouches for the operands.
        let (typed, result) = (unsafe { self.typed(&endpoint.domain) }?, self.result);
        let kind = if result.is_null() {
            Kind::Atomic
        } else {
            Kind::FetchingAtomic
        };
        endpoint.state.transmit(kind, call, |peer, route, is_loud| {
            let reporter = route.share();
            let notify = Notify::once(move |done: ucp::Completion| {
                if !result.is_null() && done.result.is_ok() {
                    // SAFETY: the operation is reported only below, so the room is still its own.
                    unsafe {
                        match typed {
                            Typed::Narrow(_) => {
                                result.cast::<u32>().write_unaligned(done.fetched as u32)
                            }
                            Typed::Wide(_) => result.cast::<u64>().write_unaligned(done.fetched),
                        }
                    }
                }
                reporter.finish(call.context, done.result, is_loud);
            });
            match typed {
                Typed::Narrow(op) => peer.link.atomic(op, self.at, notify),
                Typed::Wide(op) => peer.link.atomic(op, self.at, notify),
            }
        })
    }

    /// # Safety
    ///
    /// As for [`Self::typed`].
    unsafe fn inject(self, endpoint: &This, peer: u64) -> Result {
        // SAFETY: the caller vouches for the operand.
        let typed = unsafe { self.typed(&endpoint.domain) }?;
        let inject = |link: &EndpointRef, route: &Route| {
            match typed {
                Typed::Narrow(op) => link.atomic_inject(op, self.at)?,
                Typed::Wide(op) => link.atomic_inject(op, self.at)?,
            }
            count_when_applied(link, route)
        };
        let route = (endpoint.state).inject_with(Kind::Atomic, peer, inject);
        route.map(drop)
    }
}
