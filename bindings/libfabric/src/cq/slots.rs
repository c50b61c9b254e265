//! The slots of `fi_cq`.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    collections::VecDeque,
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    os::fd::AsFd,
    ptr,
    rc::Rc,
};

use ucrux::ucp;

use super::CompletionQueue;
use crate::{
    abi::*,
    c::{self, Out},
    domain::DomainHandle,
    error::{self, AGAIN, INVALID, NOT_OFFERED, ensure},
    info::{QUEUE_SIZE, or},
    object::{Handle, guard},
    wait::{self, Deadline, Waiter},
};

type This = Handle<CompletionQueue>;

const BASE: fi_ops = fi_ops {
    close: This::close as Slot,
    control: control as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_cq = fi_ops_cq {
    read: read as Slot,
    readfrom: readfrom as Slot,
    readerr: readerr as Slot,
    sread: sread as Slot,
    sreadfrom: sreadfrom as Slot,
    signal: signal as Slot,
    strerror: strerror as Slot,
    ..fi_ops_cq::UNSUPPORTED
};

pub(crate) extern "C" fn open(
    domain: &DomainHandle,
    attr: Option<&fi_cq_attr>,
    out: Out<*mut This>,
    context: *mut c_void,
) -> c_int {
    domain.enter(|domain| {
        let attr = or_zeros(attr);
        let entry_size = match attr.format {
            FI_CQ_FORMAT_UNSPEC | FI_CQ_FORMAT_CONTEXT => size_of::<fi_cq_entry>(),
            FI_CQ_FORMAT_MSG => size_of::<fi_cq_msg_entry>(),
            FI_CQ_FORMAT_DATA => size_of::<fi_cq_data_entry>(),
            FI_CQ_FORMAT_TAGGED => size_of::<fi_cq_tagged_entry>(),
            _ => return Err(NOT_OFFERED),
        };
        let queue = CompletionQueue {
            entries: RefCell::new(VecDeque::with_capacity(1)),
            receipts: ucp::CompletionQueue::new(usize::MAX),
            size: or(attr.size, QUEUE_SIZE),
            room: 0.into(),
            is_overrun: false.into(),
            words: entry_size / 8,
            waiter: Waiter::new(domain, attr.wait_obj)?,
            is_signaled: false.into(),
            message: RefCell::new([MaybeUninit::new(0); _]),
        };
        let fid = fid::new(FI_CLASS_CQ, context, &BASE);
        This::open(out, fid_cq { fid, ops: &OPS }, domain, Rc::new(queue));
        Ok(())
    })
}

extern "C" fn control(this: &This, command: c_int, out: Option<Out<c_int>>) -> c_int {
    guard(|| wait::query(this.state.waiter.as_ref().map(AsFd::as_fd), command, out)) as c_int
}

unsafe extern "C" fn read(this: &This, out: *mut u64, count: usize) -> isize {
    this.enter(
        #[inline(always)]
        move |queue| {
            this.domain.progress();
            // SAFETY: `fi_cq_read` has room for `count` entries of the queue's format.
            queue.take(unsafe { c::room(out, count * queue.words) }, &mut [])
        },
    )
}

unsafe extern "C" fn readfrom(this: &This, out: *mut u64, count: usize, from: *mut u64) -> isize {
    this.enter(|queue| {
        // SAFETY: `fi_cq_readfrom` has room for `count` entries, and for as many sources.
        let (out, sources) = unsafe { (c::room(out, count * queue.words), c::room(from, count)) };
        this.domain.progress();
        queue.take(out, sources)
    })
}

unsafe extern "C" fn readerr(this: &This, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    this.enter(|queue| {
        ensure(!out.is_null(), INVALID)?;
        let ((entry, failure), api) = (queue.take_failure()?, this.domain.api);
        // SAFETY: the entry is as long as the caller's version of the API made it: up to `err_data`
        // in all, with `err_data_size`, which the caller sets, from 1.5, and a source from 1.20.
        unsafe {
            out.cast::<fi_cq_tagged_entry>().write(entry.tagged);
            (*out).olen = failure.overflow();
            ((*out).err, (*out).prov_errno) = failure.numbers();
            if api < version(1, 5) || (&raw mut (*out).err_data_size).replace(0) == 0 {
                (*out).err_data = ptr::null_mut();
            }
            if api >= version(1, 20) {
                out.add(1).cast::<u64>().write(entry.source);
            }
        }
        Ok(1)
    })
}

unsafe extern "C" fn sread(
    this: &This,
    out: *mut u64,
    count: usize,
    threshold: *const c_void,
    timeout: c_int,
) -> isize {
    // SAFETY: the two calls differ only in the sources, which may be null.
    unsafe { sreadfrom(this, out, count, ptr::null_mut(), threshold, timeout) }
}

/// A threshold is only a hint, so it returns at the first completion.
unsafe extern "C" fn sreadfrom(
    this: &This,
    out: *mut u64,
    count: usize,
    from: *mut u64,
    _threshold: *const c_void,
    timeout: c_int,
) -> isize {
    let (queue, domain) = (&this.state, &this.domain);
    guard(|| {
        // SAFETY: `fi_cq_sreadfrom` has room for `count` entries, and for as many sources.
        let (out, sources) = unsafe { (c::room(out, count * queue.words), c::room(from, count)) };
        let waiter = queue.waiter.as_ref().ok_or(INVALID)?;
        let deadline = Deadline::after(timeout).or_signal();
        while waiter.block(domain, &deadline, || queue.has_news()) {
            match domain.locked(|| (queue.take_signal(), queue.take(out, sources))) {
                // Another thread was quicker.
                (false, Err(AGAIN)) => {}
                (_, result) => return result,
            }
        }
        Err(AGAIN)
    })
}

extern "C" fn signal(this: &This) -> c_int {
    guard(|| this.state.signal()) as c_int
}

unsafe extern "C" fn strerror(
    this: &This,
    number: c_int,
    _data: *const c_void,
    out: *mut u8,
    len: usize,
) -> *const c_char {
    let mut text = c"no further detail".as_ptr();
    this.enter(|queue| {
        let mut own = queue.message.borrow_mut();
        // SAFETY: `fi_cq_strerror` has no buffer, or one of `len` bytes.
        let out = match unsafe { c::room(out, len) } {
            [] => &mut own[..],
            given => given,
        };
        c::copy_text(&error::describe(number), out);
        text = out.as_ptr().cast();
        Ok(())
    });
    text
}
