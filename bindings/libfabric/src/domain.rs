//! Domains: a ucp context, the lock round everything made from it, and progress.
#![allow(unsafe_code)]

use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    rc::Rc,
    sync::{Arc, Mutex},
};

use ucrux::ucp;

use crate::{
    abi::*,
    av, counter, cq,
    endpoint::{self, Endpoint},
    error::{BUSY, INVALID, Result, ensure},
    info::Request,
    memory,
    object::guard,
    provider::Fabric,
    wait::Waiters,
};

pub(crate) struct Domain {
    pub(crate) context: ucp::Context,
    /// The version of the API that the caller was written for.
    pub(crate) api: u32,
    pub(crate) mr_mode: u32,
    pub(crate) endpoints: RefCell<Vec<Rc<Endpoint>>>,
    pub(crate) waiters: Waiters,
    /// `None` under `FI_THREAD_DOMAIN`, where the caller makes one call at a time.
    lock: Option<Mutex<()>>,
}

impl Domain {
    /// Runs `call` while no other thread is in the domain.
    #[inline(always)]
    pub(crate) fn locked<R>(&self, call: impl FnOnce() -> R) -> R {
        let _held = self.lock.as_ref().map(ucrux_ucs::lock);
        call()
    }

    /// Like [`locked`](Self::locked), and then wakes the sleepers: `call` may have brought what they
    /// wait for, or disarmed a worker.
    #[inline(always)]
    pub(crate) fn exclusively<R>(&self, call: impl FnOnce() -> R) -> R {
        self.locked(|| {
            let result = call();
            self.waiters.wake_all();
            result
        })
    }

    /// Progresses every endpoint, and returns how many things happened.
    #[inline]
    pub(crate) fn progress(&self) -> usize {
        let endpoints = self.endpoints.borrow();
        endpoints.iter().map(|it| it.worker.progress()).sum()
    }
}

#[repr(C)]
pub(crate) struct DomainHandle {
    header: fid_domain,
    state: Rc<Domain>,
    _fabric: Arc<()>,
}

impl DomainHandle {
    /// Runs `call` with the domain to itself.
    pub(crate) fn enter(&self, call: impl FnOnce(&Rc<Domain>) -> Result) -> c_int {
        guard(|| self.state.exclusively(|| call(&self.state))) as c_int
    }
}

const BASE: fi_ops = fi_ops {
    close: close as Slot,
    bind: bind as Slot,
    ..fi_ops::UNSUPPORTED
};

const OPS: fi_ops_domain = fi_ops_domain {
    av_open: av::open as Slot,
    cq_open: cq::open as Slot,
    endpoint: endpoint::open as Slot,
    cntr_open: counter::open as Slot,
    query_atomic: endpoint::query_atomic as Slot,
    ..fi_ops_domain::UNSUPPORTED
};

pub(crate) unsafe extern "C" fn open(
    fabric: &Fabric,
    info: *const fi_info,
    out: *mut *mut DomainHandle,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let request = Request::read(info)?;
        let state = Rc::new(Domain {
            context: request.open_context()?,
            api: fabric.header.api_version,
            mr_mode: request.domain.mr_mode,
            endpoints: RefCell::default(),
            waiters: Waiters::default(),
            lock: (request.domain.threading != FI_THREAD_DOMAIN).then(Mutex::default),
        });
        let header = fid_domain {
            fid: fid::new(FI_CLASS_DOMAIN, context, &BASE),
            ops: &OPS,
            mr: &memory::OPS,
        };
        *out = Box::into_raw(Box::new(DomainHandle {
            header,
            state,
            _fabric: Arc::clone(&fabric.users),
        }));
        Ok(())
    }) as c_int
}

unsafe extern "C" fn close(this: *mut DomainHandle) -> c_int {
    guard(|| {
        let state = &(*this).state;
        ensure(state.locked(|| Rc::strong_count(state)) == 1, BUSY)?;
        drop(Box::from_raw(this));
        Ok(())
    }) as c_int
}

/// Accepts an event queue, which gets no events: every control call finishes before it returns.
unsafe extern "C" fn bind(_: &DomainHandle, other: &fid, flags: u64) -> c_int {
    guard(|| {
        ensure(
            other.fclass == FI_CLASS_EQ && flags & FI_REG_MR == 0,
            INVALID,
        )
    }) as c_int
}
