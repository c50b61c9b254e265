//! The slots of `fi_atomic`.
#![allow(unsafe_code)]

use std::ffi::c_int;

use ucrux::ucp::Remote;

use super::{Arguments, TOO_MANY, width};
use crate::{
    abi::*,
    c::{Out, array},
    domain::DomainHandle,
    endpoint::{This, send::Call},
    error::{Errno, INVALID, Result, ensure},
};

pub(in crate::endpoint) const OPS: fi_ops_atomic = fi_ops_atomic {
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

/// The one part of a list.
///
/// # Safety
///
/// `parts` must be null, or have `count` items.
unsafe fn only<T: Copy>(parts: *const T, count: usize) -> Result<T> {
    // SAFETY: the caller vouches for the list's length.
    match unsafe { array(parts, count) }? {
        &[part] => Ok(part),
        _ => Err(TOO_MANY),
    }
}

/// The one element of a list.
///
/// # Safety
///
/// As for [`only`].
unsafe fn element(parts: *const fi_ioc, count: usize) -> Result<*mut u8> {
    // SAFETY: the caller vouches for the list's length.
    let part = unsafe { only(parts, count) }?;
    ensure(part.count == 1, TOO_MANY).map(|()| part.addr)
}

/// # Safety
///
/// The lists of `msg` must be as long as it says. A read need not have operands.
unsafe fn arguments(msg: &fi_msg_atomic, flags: u64) -> Result<Arguments> {
    ensure(
        flags & (FI_REMOTE_CQ_DATA | FI_TAGGED) == 0,
        Errno(FI_EBADFLAGS),
    )?;
    // SAFETY: the caller vouches for the remote list.
    let remote = unsafe { only(msg.rma_iov, msg.rma_iov_count) }?;
    let operand = match msg.op {
        FI_ATOMIC_READ => std::ptr::null_mut(),
        // SAFETY: the caller vouches for the operands of any other operation.
        _ => unsafe { element(msg.msg_iov, msg.iov_count) }?,
    };
    let at = Remote::by_id(remote.key, remote.addr);
    Arguments::new((operand, remote.count), at, msg.datatype, msg.op)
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
    this.enter(|it| {
        let atomic = Arguments::new((operand, count), Remote::by_id(key, offset), datatype, op)?;
        // SAFETY: `fi_atomic` has an operand of its datatype.
        unsafe { atomic.start(this, it.tx_call(peer, context)) }
    })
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
    let at = Remote::by_id(key, offset);
    // SAFETY: `fi_atomicv` lists `count` parts, of operands of its datatype.
    this.enter(|it| unsafe {
        let atomic = Arguments::new((element(operands, count)?, 1), at, datatype, op)?;
        atomic.start(this, it.tx_call(peer, context))
    })
}

unsafe extern "C" fn writemsg(this: &This, msg: &fi_msg_atomic, flags: u64) -> isize {
    let call = Call::new(msg.addr, msg.context, flags);
    // SAFETY: the structure of `fi_atomicmsg` lists operands of its datatype.
    this.enter(|_| unsafe { arguments(msg, flags)?.start(this, call) })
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
    this.enter(|_| {
        let atomic = Arguments::new((operand, count), Remote::by_id(key, offset), datatype, op)?;
        // SAFETY: `fi_inject_atomic` has an operand of its datatype.
        unsafe { atomic.inject(this, peer) }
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
    this.enter(|it| {
        let atomic = Arguments::new((operand, count), Remote::by_id(key, offset), datatype, op)?;
        // SAFETY: `fi_fetch_atomic` has an operand, and leaves its result to the operation.
        unsafe {
            atomic
                .fetching(result)
                .start(this, it.tx_call(peer, context))
        }
    })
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
    // SAFETY: `fi_fetch_atomicv` gives each list's length, has operands unless it only reads, and
    // leaves its results to the operation.
    this.enter(|it| unsafe {
        let operand = match op {
            FI_ATOMIC_READ => std::ptr::null_mut(),
            _ => element(operands, count)?,
        };
        let atomic = Arguments::new((operand, 1), Remote::by_id(key, offset), datatype, op)?;
        (atomic.fetching(element(results, result_count)?)).start(this, it.tx_call(peer, context))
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
    // SAFETY: `fi_fetch_atomicmsg` gives each list's length, and leaves its results to the
    // operation.
    this.enter(|_| unsafe {
        let atomic = arguments(msg, flags)?.fetching(element(results, result_count)?);
        atomic.start(this, Call::new(msg.addr, msg.context, flags))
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
    this.enter(|it| {
        let atomic = Arguments::new((operand, count), Remote::by_id(key, offset), datatype, op)?;
        // SAFETY: `fi_compare_atomic` has both operands, and leaves its result to the operation.
        unsafe { (atomic.comparing(compare, result)).start(this, it.tx_call(peer, context)) }
    })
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
    let at = Remote::by_id(key, offset);
    // SAFETY: `fi_compare_atomicv` gives each list's length, and leaves its results to the
    // operation.
    this.enter(|it| unsafe {
        let atomic = Arguments::new((element(operands, count)?, 1), at, datatype, op)?;
        let (compare, result) = (
            element(compares, compare_count)?,
            element(results, result_count)?,
        );
        (atomic.comparing(compare, result)).start(this, it.tx_call(peer, context))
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
    // SAFETY: `fi_compare_atomicmsg` gives each list's length, and leaves its results to the
    // operation.
    this.enter(|_| unsafe {
        let (compare, result) = (
            element(compares, compare_count)?,
            element(results, result_count)?,
        );
        let atomic = arguments(msg, flags)?.comparing(compare, result);
        atomic.start(this, Call::new(msg.addr, msg.context, flags))
    })
}

extern "C" fn valid<const FAMILY: u64>(
    this: &This,
    datatype: u32,
    op: u32,
    count: Option<Out<usize>>,
) -> c_int {
    this.enter(|_| {
        width(&this.domain, datatype, op, FAMILY)?;
        count.ok_or(INVALID)?.write(1);
        Ok(())
    }) as c_int
}

pub(crate) extern "C" fn query_atomic(
    domain: &DomainHandle,
    datatype: u32,
    op: u32,
    attr: Option<Out<fi_atomic_attr>>,
    family: u64,
) -> c_int {
    domain.enter(|domain| {
        let is_known = matches!(family, 0 | FI_FETCH_ATOMIC | FI_COMPARE_ATOMIC);
        ensure(is_known, Errno(FI_EBADFLAGS))?;
        let size = width(domain, datatype, op, family)?;
        if let Some(attr) = attr {
            attr.write(fi_atomic_attr { count: 1, size });
        }
        Ok(())
    })
}
