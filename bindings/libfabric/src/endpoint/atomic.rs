//! Atomics: those that ucp has, on one 32-bit or 64-bit integer at a time.
#![allow(unsafe_code)]

use std::{ffi::c_int, ptr};

use ucrux::ucp::{self, AtomicOp, AtomicWord, EndpointRef, Notify, Remote};

use super::{
    Endpoint, This,
    report::{Kind, Route},
    rma::count_when_applied,
    send::Call,
};
use crate::{
    abi::*,
    domain::DomainHandle,
    error::{Errno, INVALID, Result, ensure},
    object::{array, guard},
};

const UNSUPPORTED: Errno = Errno(libc::EOPNOTSUPP);

pub(super) const OPS: fi_ops_atomic = fi_ops_atomic {
    write: write as Slot,
    writev: writev as Slot,
    writemsg: writemsg as Slot,
    inject: inject as Slot,
    readwrite: readwrite as Slot,
    readwritev: readwritev as Slot,
    readwritemsg: readwritemsg as Slot,
    compwrite: compwrite as Slot,
    compwritev: compwritev as Slot,
    compwritemsg: compwritemsg as Slot,
    writevalid: valid::<0> as Slot,
    readwritevalid: valid::<FI_FETCH_ATOMIC> as Slot,
    compwritevalid: valid::<FI_COMPARE_ATOMIC> as Slot,
    ..fi_ops_atomic::UNSUPPORTED
};

/// The width in bytes of an atomic that is offered. `family` is as for `fi_query_atomic`.
fn width(datatype: u32, op: u32, family: u64) -> Result<usize> {
    let is_offered = match op {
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
struct Atomic {
    datatype: u32,
    op: u32,
    family: u64,
    operand: fi_ioc,
    compare: *const u8,
    result: *mut u8,
    at: Remote<'static>,
}

#[derive(Clone, Copy)]
enum Typed {
    Narrow(AtomicOp<u32>),
    Wide(AtomicOp<u64>),
}

impl Atomic {
    fn new(operand: fi_ioc, (offset, key): (u64, u64), datatype: u32, op: u32) -> Self {
        Self {
            datatype,
            op,
            family: 0,
            operand,
            compare: ptr::null(),
            result: ptr::null_mut(),
            at: Remote::by_id(key, offset),
        }
    }

    unsafe fn of(msg: &fi_msg_atomic, flags: u64) -> Result<Self> {
        ensure(flags & FI_REMOTE_CQ_DATA == 0, Errno(FI_EBADFLAGS))?;
        let [remote] = array(msg.rma_iov, msg.rma_iov_count)? else {
            return Err(INVALID);
        };
        let operand = match msg.op {
            FI_ATOMIC_READ => items(ptr::null_mut(), remote.count),
            _ => only(msg.msg_iov, msg.iov_count)?,
        };
        Ok(Self::new(
            operand,
            (remote.addr, remote.key),
            msg.datatype,
            msg.op,
        ))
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

    unsafe fn typed(&self) -> Result<Typed> {
        let width = width(self.datatype, self.op, self.family)?;
        ensure(self.operand.count == 1, Errno(libc::EMSGSIZE))?;
        ensure(self.family == 0 || !self.result.is_null(), INVALID)?;
        match width {
            4 => self.load().map(Typed::Narrow),
            _ => self.load().map(Typed::Wide),
        }
    }

    unsafe fn load<T: AtomicWord + Default>(&self) -> Result<AtomicOp<T>> {
        let load = |at: *const u8| {
            ensure(!at.is_null(), INVALID).map(|()| at.cast::<T>().read_unaligned())
        };
        let operand = || load(self.operand.addr);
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

    unsafe fn start(self, endpoint: &Endpoint, call: Call) -> Result {
        let (typed, result) = (self.typed()?, self.result);
        let kind = if result.is_null() {
            Kind::Atomic
        } else {
            Kind::FetchingAtomic
        };
        endpoint.transmit(kind, call, |peer, route, is_loud| {
            let reporter = route.share();
            let notify = Notify::once(move |done: ucp::Completion| {
                match typed {
                    _ if result.is_null() || done.result.is_err() => {}
                    Typed::Narrow(_) => result.cast::<u32>().write_unaligned(done.fetched as u32),
                    Typed::Wide(_) => result.cast::<u64>().write_unaligned(done.fetched),
                }
                reporter.finish(call.context, done.result, is_loud);
            });
            match typed {
                Typed::Narrow(op) => peer.link.atomic(op, self.at, notify),
                Typed::Wide(op) => peer.link.atomic(op, self.at, notify),
            }
        })
    }
}

fn items(addr: *mut u8, count: usize) -> fi_ioc {
    fi_ioc { addr, count }
}

/// The one part of a list.
unsafe fn only(parts: *const fi_ioc, count: usize) -> Result<fi_ioc> {
    match array(parts, count)? {
        &[part] => Ok(part),
        _ => Err(Errno(libc::EMSGSIZE)),
    }
}

unsafe extern "C" fn write(
    this: &This,
    operand: *mut u8,
    count: usize,
    _: Desc,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    let atomic = Atomic::new(items(operand, count), (offset, key), datatype, op);
    this.enter(|it| atomic.start(it, it.tx_call(peer, context)))
}

unsafe extern "C" fn writev(
    this: &This,
    operands: *const fi_ioc,
    _: *const Desc,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    this.enter(|it| {
        let atomic = Atomic::new(only(operands, count)?, (offset, key), datatype, op);
        atomic.start(it, it.tx_call(peer, context))
    })
}

unsafe extern "C" fn writemsg(this: &This, msg: &fi_msg_atomic, flags: u64) -> isize {
    this.enter(|it| Atomic::of(msg, flags)?.start(it, Call::new(msg.addr, msg.context, flags)))
}

unsafe extern "C" fn inject(
    this: &This,
    operand: *mut u8,
    count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
) -> isize {
    let atomic = Atomic::new(items(operand, count), (offset, key), datatype, op);
    this.enter(|it| {
        let typed = atomic.typed()?;
        let inject = |link: &EndpointRef, route: &Route| {
            match typed {
                Typed::Narrow(op) => link.atomic_inject(op, atomic.at)?,
                Typed::Wide(op) => link.atomic_inject(op, atomic.at)?,
            }
            count_when_applied(link, route)
        };
        it.inject_with(Kind::Atomic, (peer, size_of::<u64>()), inject)
            .map(drop)
    })
}

unsafe extern "C" fn readwrite(
    this: &This,
    operand: *mut u8,
    count: usize,
    _: Desc,
    result: *mut u8,
    _: Desc,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    let atomic = Atomic::new(items(operand, count), (offset, key), datatype, op);
    this.enter(|it| atomic.fetching(result).start(it, it.tx_call(peer, context)))
}

unsafe extern "C" fn readwritev(
    this: &This,
    operands: *const fi_ioc,
    _: *const Desc,
    count: usize,
    results: *const fi_ioc,
    _: *const Desc,
    result_count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    this.enter(|it| {
        let result = only(results, result_count)?;
        let operand = if op == FI_ATOMIC_READ {
            result
        } else {
            only(operands, count)?
        };
        let atomic = Atomic::new(operand, (offset, key), datatype, op);
        (atomic.fetching(result.addr)).start(it, it.tx_call(peer, context))
    })
}

unsafe extern "C" fn readwritemsg(
    this: &This,
    msg: &fi_msg_atomic,
    results: *const fi_ioc,
    _: *const Desc,
    result_count: usize,
    flags: u64,
) -> isize {
    this.enter(|it| {
        let atomic = Atomic::of(msg, flags)?.fetching(only(results, result_count)?.addr);
        atomic.start(it, Call::new(msg.addr, msg.context, flags))
    })
}

unsafe extern "C" fn compwrite(
    this: &This,
    operand: *mut u8,
    count: usize,
    _: Desc,
    compare: *const u8,
    _: Desc,
    result: *mut u8,
    _: Desc,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    let atomic = Atomic::new(items(operand, count), (offset, key), datatype, op);
    this.enter(|it| (atomic.comparing(compare, result)).start(it, it.tx_call(peer, context)))
}

unsafe extern "C" fn compwritev(
    this: &This,
    operands: *const fi_ioc,
    _: *const Desc,
    count: usize,
    compares: *const fi_ioc,
    _: *const Desc,
    compare_count: usize,
    results: *const fi_ioc,
    _: *const Desc,
    result_count: usize,
    peer: u64,
    offset: u64,
    key: u64,
    datatype: u32,
    op: u32,
    context: u64,
) -> isize {
    this.enter(|it| {
        let (compare, result) = (only(compares, compare_count)?, only(results, result_count)?);
        let atomic = Atomic::new(only(operands, count)?, (offset, key), datatype, op);
        (atomic.comparing(compare.addr, result.addr)).start(it, it.tx_call(peer, context))
    })
}

unsafe extern "C" fn compwritemsg(
    this: &This,
    msg: &fi_msg_atomic,
    compares: *const fi_ioc,
    _: *const Desc,
    compare_count: usize,
    results: *const fi_ioc,
    _: *const Desc,
    result_count: usize,
    flags: u64,
) -> isize {
    this.enter(|it| {
        let (compare, result) = (only(compares, compare_count)?, only(results, result_count)?);
        let atomic = Atomic::of(msg, flags)?.comparing(compare.addr, result.addr);
        atomic.start(it, Call::new(msg.addr, msg.context, flags))
    })
}

unsafe extern "C" fn valid<const FAMILY: u64>(
    _: &This,
    datatype: u32,
    op: u32,
    count: *mut usize,
) -> c_int {
    guard(|| width(datatype, op, FAMILY).map(|_| *count = 1)) as c_int
}

pub(crate) unsafe extern "C" fn query_atomic(
    _: &DomainHandle,
    datatype: u32,
    op: u32,
    attr: *mut fi_atomic_attr,
    family: u64,
) -> c_int {
    guard(|| {
        ensure(
            matches!(family, 0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC),
            Errno(FI_EBADFLAGS),
        )?;
        let size = width(datatype, op, family)?;
        if !attr.is_null() {
            *attr = fi_atomic_attr { count: 1, size };
        }
        Ok(())
    }) as c_int
}
