//! Event queues. Every control call finishes before it returns, so all events are the caller's own.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    ffi::{c_char, c_int, c_void},
    os::fd::AsFd,
    sync::{Arc, Mutex},
};

use ucrux_ucs::lock;

use crate::{
    abi::*,
    error::{AGAIN, Errno, INVALID, Result, ensure},
    info::{QUEUE_SIZE, or},
    object::{array, copy_out, guard, or_zeros},
    provider::Fabric,
    wait::{self, Deadline, Flag},
};

#[repr(C)]
pub(crate) struct EventQueue {
    header: fid_eq,
    events: Mutex<VecDeque<(u32, Vec<u8>)>>,
    size: usize,
    /// Raised while there are events.
    wait_object: Option<Flag>,
    _fabric: Arc<()>,
}

impl EventQueue {
    pub(crate) fn try_wait(&self) -> Result {
        ensure(self.wait_object.is_some(), INVALID)?;
        ensure(lock(&self.events).is_empty(), AGAIN)
    }

    unsafe fn take(
        &self,
        kind: *mut u32,
        out: *mut u8,
        mut len: usize,
        flags: u64,
    ) -> Result<usize> {
        let mut events = lock(&self.events);
        let (first, bytes) = events.front().ok_or(AGAIN)?;
        ensure(copy_out(bytes, out, &mut len), Errno(FI_ETOOSMALL))?;
        if !kind.is_null() {
            *kind = *first;
        }
        events.pop_front_if(|_| flags & FI_PEEK == 0);
        if events.is_empty() {
            self.wait_object.iter().for_each(Flag::lower);
        }
        Ok(len)
    }
}

const BASE: fi_ops = fi_ops {
    close: close as Slot,
    control: control as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_eq = fi_ops_eq {
    read: read as Slot,
    readerr: readerr as Slot,
    write: write as Slot,
    sread: sread as Slot,
    strerror: strerror as Slot,
    ..fi_ops_eq::UNSUPPORTED
};

pub(crate) unsafe extern "C" fn open(
    fabric: &Fabric,
    attr: *const fi_eq_attr,
    out: *mut *mut EventQueue,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let attr = or_zeros(attr);
        let fid = fid::new(FI_CLASS_EQ, context, &BASE);
        *out = Box::into_raw(Box::new(EventQueue {
            header: fid_eq { fid, ops: &OPS },
            events: Mutex::default(),
            size: or(attr.size, QUEUE_SIZE),
            wait_object: wait::is_waitable(attr.wait_obj)?
                .then(Flag::new)
                .transpose()?,
            _fabric: Arc::clone(&fabric.users),
        }));
        Ok(())
    }) as c_int
}

unsafe extern "C" fn close(this: *mut EventQueue) -> c_int {
    drop(Box::from_raw(this));
    0
}

unsafe extern "C" fn control(this: &EventQueue, command: c_int, out: *mut c_int) -> c_int {
    let descriptor = this.wait_object.as_ref().map(Flag::as_fd);
    guard(|| wait::query(descriptor, command).map(|answer| *out = answer)) as c_int
}

unsafe extern "C" fn read(
    this: &EventQueue,
    kind: *mut u32,
    out: *mut u8,
    len: usize,
    flags: u64,
) -> isize {
    guard(|| this.take(kind, out, len, flags))
}

unsafe extern "C" fn readerr(_: &EventQueue, _out: *mut c_void, _flags: u64) -> isize {
    guard::<()>(|| Err(AGAIN))
}

unsafe extern "C" fn write(
    this: &EventQueue,
    kind: u32,
    bytes: *const u8,
    len: usize,
    _flags: u64,
) -> isize {
    guard(|| {
        let mut events = lock(&this.events);
        ensure(events.len() < this.size, AGAIN)?;
        events.push_back((kind, array(bytes, len)?.to_vec()));
        this.wait_object.iter().for_each(Flag::raise);
        Ok(len)
    })
}

unsafe extern "C" fn sread(
    this: &EventQueue,
    kind: *mut u32,
    out: *mut u8,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    guard(|| {
        let wait_object = this.wait_object.as_ref().ok_or(INVALID)?;
        let deadline = Deadline::after(timeout);
        loop {
            match this.take(kind, out, len, flags) {
                Err(AGAIN) if deadline.sleep_on(wait_object) => {}
                result => return result,
            }
        }
    })
}

unsafe extern "C" fn strerror(
    _: &EventQueue,
    _number: c_int,
    _data: *const c_void,
    _out: *mut c_char,
    _len: usize,
) -> *const c_char {
    c"ucrux reports no errors to event queues".as_ptr()
}
