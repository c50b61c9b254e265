//! The application's calls on UCX, as a C program makes them.
//!
//! Nothing is freed: after a failure UCX may still use the buffers, and the process ends with its
//! test anyway.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    ffi::{CStr, c_void},
    path::Path,
    ptr, slice,
};

use super::{
    Library,
    libucp::{self, EpParams, Handle, Libucp, RequestParam, Status},
};
use crate::{
    Failure, Result,
    app::{self, SHUTDOWN_TAG, WORD},
    perf::session::{Engine, Session},
};

pub(super) struct OnUcx {
    shared: &'static Shared,
    worker: Handle,
    endpoint: Handle,
    buffers: Vec<*mut [u8]>,
}

/// What the callbacks use.
struct Shared {
    ucp: Libucp,
    outstanding: Cell<usize>,
    /// That of a failed operation, if any has failed.
    status: Cell<Status>,
}

impl Shared {
    #[inline(always)]
    fn check(&self, status: Status) -> Result<()> {
        match status {
            libucp::OK => Ok(()),
            _ => Err(self.failure(status)),
        }
    }

    #[cold]
    fn failure(&self, status: Status) -> Failure {
        // SAFETY: UCX gives a static string for any status.
        let text = unsafe { CStr::from_ptr((self.ucp.status_string)(status)) };
        Failure::new(format_args!("UCX failed: {}", text.to_string_lossy()))
    }

    /// Counts what a call returned: null if it is over already, an error, or a request.
    #[inline(always)]
    fn started(&self, request: Handle) -> Result<()> {
        self.check(libucp::status_of(request))?;
        let is_pending = usize::from(!request.is_null());
        (self.outstanding).set(self.outstanding.get().wrapping_add(is_pending));
        Ok(())
    }

    #[inline(always)]
    fn param(&'static self, callback: *const c_void) -> RequestParam {
        RequestParam::new(callback, ptr::from_ref(self).cast())
    }
}

unsafe extern "C" fn sent(request: Handle, status: Status, shared: *const Shared) {
    // SAFETY: `param` made the pointer from a static reference.
    let shared = unsafe { &*shared };
    // A callback may run before its call has returned and been counted.
    (shared.outstanding).set(shared.outstanding.get().wrapping_sub(1));
    if status != libucp::OK {
        shared.status.set(status);
    }
    // SAFETY: the request is complete, and nothing else has kept it.
    unsafe { (shared.ucp.request_free)(request) };
}

unsafe extern "C" fn received(
    request: Handle,
    status: Status,
    _info: *const c_void,
    shared: *const Shared,
) {
    // SAFETY: UCX passes these as it does to a send's callback.
    unsafe { sent(request, status, shared) }
}

impl OnUcx {
    pub(super) fn connect(session: &Session<'_>, path: &Path, sizes: Vec<usize>) -> Result<Self> {
        let leak = |size| Box::into_raw(app::new_buffer(size).into_boxed_slice());
        let buffers = sizes.into_iter().map(leak).collect();
        let shared = &*Box::leak(Box::new(Shared {
            ucp: Libucp::load(path)?,
            outstanding: Cell::new(0),
            status: Cell::new(libucp::OK),
        }));
        let ucp = &shared.ucp;
        let [mut context, mut worker, mut address, mut endpoint] = [ptr::null_mut(); 4];
        let (mut len, [major, minor]) = (0, libucp::API_VERSION);
        // SAFETY: each call gets what its declaration asks for, and a handle only once it is made.
        // The peer has said that its address is UCX's.
        unsafe {
            let (params, config) = (&libucp::TAGGED_MESSAGES, ptr::null());
            shared.check((ucp.init)(major, minor, params, config, &mut context))?;
            let params = &libucp::DEFAULT_WORKER;
            shared.check((ucp.worker_create)(context, params, &mut worker))?;
            shared.check((ucp.worker_get_address)(worker, &mut address, &mut len))?;
            let theirs = session.exchange(slice::from_raw_parts(address.cast(), len))?;
            let params = &EpParams::new(&theirs);
            shared.check((ucp.ep_create)(worker, params, &mut endpoint))?;
        }
        let this = Self {
            shared,
            worker,
            endpoint,
            buffers,
        };
        shared.check(libucp::status_of(this.post(SHUTDOWN_TAG, leak(WORD))))?;
        Ok(this)
    }

    #[inline(always)]
    fn post(&self, tag: u64, buffer: *mut [u8]) -> Handle {
        let (ucp, param) = (&self.shared.ucp, &self.shared.param(received as _));
        // SAFETY: the buffer lives for ever, and is left alone until the receive has completed.
        unsafe { (ucp.tag_recv)(self.worker, buffer.cast(), buffer.len(), tag, !0, param) }
    }
}

impl Library for OnUcx {
    #[inline(always)]
    fn send(&self, tag: u64, slot: usize, first: u64) -> Result<()> {
        let (ucp, param) = (&self.shared.ucp, &self.shared.param(sent as _));
        let buffer = self.buffers[slot];
        // SAFETY: the buffer lives for ever, and no other operation has it until this one is over.
        self.shared.started(unsafe {
            app::fill(&mut *buffer, first);
            (ucp.tag_send)(self.endpoint, buffer.cast(), buffer.len(), tag, param)
        })
    }

    #[inline(always)]
    fn receive(&self, tag: u64, slot: usize) -> Result<()> {
        self.shared.started(self.post(tag, self.buffers[slot]))
    }

    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.shared.outstanding.get() == 0
    }

    #[inline(always)]
    fn result(&self) -> Result<()> {
        self.shared.check(self.shared.status.get())
    }

    #[inline(always)]
    fn check_payload(&self, slot: usize, size: usize, first: u64) -> Result<()> {
        // SAFETY: the buffer lives for ever, and its receive has completed.
        app::check(unsafe { &*self.buffers[slot] }, size, first)
    }
}

impl Engine for OnUcx {
    #[inline(always)]
    fn progress(&self) -> usize {
        // SAFETY: the worker is never destroyed, and only this thread has it.
        unsafe { (self.shared.ucp.worker_progress)(self.worker) as usize }
    }

    fn check(&self) -> Result<()> {
        self.result()
    }

    /// By default UCX does not watch its peers, so the control connection has to tell.
    fn probe(&self) {}
}
