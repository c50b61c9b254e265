//! Event queues. Every control call finishes before it returns, so all events are the caller's own.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    os::fd::AsFd,
    sync::{Arc, Mutex},
};

use ucrux_ucs::lock;

use crate::{
    abi::*,
    c::{self, Closing, Out},
    error::{AGAIN, Errno, INVALID, Result, ensure},
    info::{QUEUE_SIZE, or},
    object::guard,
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

    fn take(
        &self,
        kind: Option<Out<u32>>,
        out: &mut [MaybeUninit<u8>],
        flags: u64,
    ) -> Result<usize> {
        let mut events = lock(&self.events);
        let (first, bytes) = events.front().ok_or(AGAIN)?;
        ensure(c::copy_out(bytes, out), Errno(FI_ETOOSMALL))?;
        if let Some(kind) = kind {
            kind.write(*first);
        }
        let len = bytes.len();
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

pub(crate) extern "C" fn open(
    fabric: &Fabric,
    attr: Option<&fi_eq_attr>,
    out: Out<*mut EventQueue>,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let attr = or_zeros(attr);
        let fid = fid::new(FI_CLASS_EQ, context, &BASE);
        let queue = EventQueue {
            header: fid_eq { fid, ops: &OPS },
            events: Mutex::default(),
            size: or(attr.size, QUEUE_SIZE),
            wait_object: wait::is_waitable(attr.wait_obj)?
                .then(Flag::new)
                .transpose()?,
            _fabric: Arc::clone(&fabric.users),
        };
        c::give(out, queue);
        Ok(())
    }) as c_int
}

extern "C" fn close(this: Closing<EventQueue>) -> c_int {
    guard(|| {
        drop(this.take());
        Ok(())
    }) as c_int
}

extern "C" fn control(this: &EventQueue, command: c_int, out: Option<Out<c_int>>) -> c_int {
    guard(|| wait::query(this.wait_object.as_ref().map(Flag::as_fd), command, out)) as c_int
}

unsafe extern "C" fn read(
    this: &EventQueue,
    kind: Option<Out<u32>>,
    out: *mut u8,
    len: usize,
    flags: u64,
) -> isize {
    // SAFETY: `fi_eq_read` has a buffer of `len` bytes.
    guard(|| this.take(kind, unsafe { c::room(out, len) }, flags))
}

extern "C" fn readerr(_: &EventQueue, _out: *mut c_void, _flags: u64) -> isize {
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
        // SAFETY: `fi_eq_write` has an event of `len` bytes.
        let (bytes, mut copy) = (unsafe { c::array(bytes, len) }?, Vec::new());
        copy.try_reserve_exact(len).and(events.try_reserve(1))?;
        copy.extend_from_slice(bytes);
        events.push_back((kind, copy));
        this.wait_object.iter().for_each(Flag::raise);
        Ok(len)
    })
}

unsafe extern "C" fn sread(
    this: &EventQueue,
    mut kind: Option<Out<u32>>,
    out: *mut u8,
    len: usize,
    timeout: c_int,
    flags: u64,
) -> isize {
    guard(|| {
        let wait_object = this.wait_object.as_ref().ok_or(INVALID)?;
        let deadline = Deadline::after(timeout).or_signal();
        // SAFETY: `fi_eq_sread` has a buffer of `len` bytes.
        let out = unsafe { c::room(out, len) };
        loop {
            match this.take(kind.as_deref_mut(), out, flags) {
                Err(AGAIN) if deadline.sleep_on(wait_object) => {}
                result => return result,
            }
        }
    })
}

extern "C" fn strerror(
    _: &EventQueue,
    _number: c_int,
    _data: *const c_void,
    _out: *mut c_char,
    _len: usize,
) -> *const c_char {
    c"ucrux reports no errors to event queues".as_ptr()
}
