//! Completion queues.
#![allow(unsafe_code)]

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    ffi::{c_char, c_int, c_void},
    os::fd::AsFd,
    ptr,
    rc::Rc,
};

use crate::{
    abi::*,
    domain::{Domain, DomainHandle},
    error::{self, AGAIN, Errno, INVALID, NOT_OFFERED, Result, ensure},
    info::{QUEUE_SIZE, or},
    object::{Class, Handle, copy_text, guard, or_zeros},
    wait::{self, Deadline, Waiter},
};

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// Every shorter format is a prefix of this one.
    pub(crate) tagged: fi_cq_tagged_entry,
    pub(crate) source: u64,
    pub(crate) failure: Option<Failure>,
}

#[derive(Clone, Copy)]
pub(crate) struct Failure {
    pub(crate) errno: Errno,
    pub(crate) provider_number: i32,
    /// How many bytes of a truncated message were dropped.
    pub(crate) overflow: usize,
}

pub(crate) struct CompletionQueue {
    /// Operations are refused while `size` are unread. Accepted ones complete regardless.
    entries: RefCell<VecDeque<Entry>>,
    size: usize,
    format: u32,
    waiter: Option<Rc<Waiter>>,
    is_signaled: Cell<bool>,
    message: RefCell<[c_char; 128]>,
}

impl Class for CompletionQueue {
    type Header = fid_cq;
}

type This = Handle<CompletionQueue>;

impl CompletionQueue {
    #[inline]
    pub(crate) fn push(&self, entry: Entry) {
        self.entries.borrow_mut().push_back(entry);
    }

    #[inline]
    pub(crate) fn ensure_room(&self) -> Result {
        ensure(self.entries.borrow().len() < self.size, AGAIN)
    }

    fn has_news(&self) -> bool {
        self.is_signaled.get() || !self.entries.borrow().is_empty()
    }

    /// Moves the successes before the first failure to `out`.
    #[inline]
    unsafe fn take(&self, out: *mut c_void, count: usize, sources: *mut u64) -> Result<usize> {
        unsafe fn put<Format>(entry: &fi_cq_tagged_entry, out: *mut c_void, index: usize) {
            let prefix = ptr::from_ref(entry).cast::<Format>().read();
            out.cast::<Format>().add(index).write(prefix);
        }
        let mut entries = self.entries.borrow_mut();
        let first = entries.front().ok_or(AGAIN)?;
        ensure(first.failure.is_none(), Errno(FI_EAVAIL))?;
        for index in 0..count {
            let Some(entry) = entries.pop_front_if(|it| it.failure.is_none()) else {
                return Ok(index);
            };
            match self.format {
                FI_CQ_FORMAT_TAGGED => put::<fi_cq_tagged_entry>(&entry.tagged, out, index),
                FI_CQ_FORMAT_DATA => put::<fi_cq_data_entry>(&entry.tagged, out, index),
                FI_CQ_FORMAT_MSG => put::<fi_cq_msg_entry>(&entry.tagged, out, index),
                _ => put::<fi_cq_entry>(&entry.tagged, out, index),
            }
            if !sources.is_null() {
                *sources.add(index) = entry.source;
            }
        }
        Ok(count)
    }
}

impl This {
    pub(crate) fn try_wait(&self) -> Result {
        let (queue, domain): (&CompletionQueue, &Domain) = (&self.state, &self.domain);
        let waiter = queue.waiter.as_ref().ok_or(INVALID)?;
        domain.locked(|| waiter.arm(domain, || queue.is_signaled.take() || queue.has_news()))
    }
}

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

pub(crate) unsafe extern "C" fn open(
    domain: &DomainHandle,
    attr: *const fi_cq_attr,
    out: *mut *mut This,
    context: *mut c_void,
) -> c_int {
    domain.enter(|domain| {
        let attr = or_zeros(attr);
        let format = match attr.format {
            FI_CQ_FORMAT_UNSPEC => FI_CQ_FORMAT_CONTEXT,
            known @ ..=FI_CQ_FORMAT_TAGGED => known,
            _ => return Err(NOT_OFFERED),
        };
        let queue = CompletionQueue {
            entries: RefCell::default(),
            size: or(attr.size, QUEUE_SIZE),
            format,
            waiter: Waiter::new(domain, attr.wait_obj)?,
            is_signaled: Cell::new(false),
            message: RefCell::new([0; _]),
        };
        let fid = fid::new(FI_CLASS_CQ, context, &BASE);
        This::open(out, fid_cq { fid, ops: &OPS }, domain, Rc::new(queue));
        Ok(())
    })
}

unsafe extern "C" fn control(this: &This, command: c_int, out: *mut c_int) -> c_int {
    let descriptor = this.state.waiter.as_ref().map(|it| it.as_fd());
    guard(|| wait::query(descriptor, command).map(|answer| *out = answer)) as c_int
}

unsafe extern "C" fn read(this: &This, out: *mut c_void, count: usize) -> isize {
    readfrom(this, out, count, ptr::null_mut())
}

#[inline]
unsafe extern "C" fn readfrom(
    this: &This,
    out: *mut c_void,
    count: usize,
    sources: *mut u64,
) -> isize {
    this.enter(|queue| {
        this.domain.progress();
        queue.take(out, count, sources)
    })
}

unsafe extern "C" fn readerr(this: &This, out: *mut fi_cq_err_entry, _flags: u64) -> isize {
    this.enter(|queue| {
        let mut entries = queue.entries.borrow_mut();
        let mut failures = entries.iter().enumerate();
        let found = failures.find_map(|(index, it)| Some((index, *it, it.failure?)));
        let (index, entry, failure) = found.ok_or(AGAIN)?;
        entries.remove(index);
        // The structure is as long as the caller's API version made it.
        *out.cast() = entry.tagged;
        (*out).olen = failure.overflow;
        (*out).err = failure.errno.0;
        (*out).prov_errno = failure.provider_number;
        let api = this.domain.api;
        if api < version(1, 5) || (&raw mut (*out).err_data_size).replace(0) == 0 {
            (*out).err_data = ptr::null_mut();
        }
        if api >= version(1, 20) {
            *out.add(1).cast() = entry.source;
        }
        Ok(1)
    })
}

unsafe extern "C" fn sread(
    this: &This,
    out: *mut c_void,
    count: usize,
    threshold: *const c_void,
    timeout: c_int,
) -> isize {
    sreadfrom(this, out, count, ptr::null_mut(), threshold, timeout)
}

/// A threshold is only a hint, so it returns at the first completion.
unsafe extern "C" fn sreadfrom(
    this: &This,
    out: *mut c_void,
    count: usize,
    sources: *mut u64,
    _threshold: *const c_void,
    timeout: c_int,
) -> isize {
    let (queue, domain) = (&this.state, &this.domain);
    guard(|| {
        let waiter = queue.waiter.as_ref().ok_or(INVALID)?;
        let deadline = Deadline::after(timeout);
        while waiter.block(domain, &deadline, || queue.has_news()) {
            let take = || (queue.is_signaled.take(), queue.take(out, count, sources));
            match domain.locked(take) {
                // Another thread was quicker.
                (false, Err(AGAIN)) => {}
                (_, result) => return result,
            }
        }
        Err(AGAIN)
    })
}

unsafe extern "C" fn signal(this: &This) -> c_int {
    this.enter(|queue| {
        ensure(queue.waiter.is_some(), INVALID)?;
        queue.is_signaled.set(true);
        Ok(())
    }) as c_int
}

unsafe extern "C" fn strerror(
    this: &This,
    number: c_int,
    _data: *const c_void,
    mut out: *mut c_char,
    mut len: usize,
) -> *const c_char {
    this.enter(|queue| {
        if out.is_null() || len == 0 {
            len = queue.message.borrow().len();
            out = queue.message.as_ptr().cast();
        }
        copy_text(&error::describe(number), out, &mut len);
        Ok(())
    });
    out
}
