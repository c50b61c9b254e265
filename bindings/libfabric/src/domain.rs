//! Domains: a ucp context, the lock round everything made from it, and progress.

use std::{
    cell::RefCell,
    ffi::{c_int, c_void},
    rc::Rc,
    sync::{Arc, Mutex, MutexGuard},
};

use ucrux::ucp;

use crate::{
    abi::*,
    av,
    c::{self, Closing, Out},
    counter, cq,
    endpoint::{self, Endpoint},
    error::{BUSY, INVALID, Result, ensure},
    info::{DomainTraits, Info, Instances, Request},
    memory::{self, Regions},
    object::{AnyObject, Object, guard},
    poll,
    provider::Fabric,
    wait::Waiters,
};

pub(crate) static OPEN: Instances<DomainTraits> = Instances::new();

pub(crate) struct Domain {
    pub(crate) context: ucp::Context,
    /// The version of the API that the caller was written for.
    pub(crate) api: u32,
    pub(crate) mr_mode: u32,
    pub(crate) has_hmem: bool,
    pub(crate) regions: Regions,
    pub(crate) endpoints: RefCell<Vec<Rc<Endpoint>>>,
    pub(crate) waiters: Waiters,
    lock: Mutex<()>,
    /// False under `FI_THREAD_DOMAIN`, where only control calls take the lock.
    locks_transfers: bool,
}

/// One call's use of a domain. It ends by waking the sleepers: the call may have brought what they
/// wait for, or disarmed a worker.
pub(crate) struct Turn<'a> {
    waiters: &'a Waiters,
    _held: Option<MutexGuard<'a, ()>>,
}

impl Drop for Turn<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.waiters.wake_all();
    }
}

impl Domain {
    /// Runs `call` while no other thread is in the domain.
    #[inline(always)]
    pub(crate) fn locked<R>(&self, call: impl FnOnce() -> R) -> R {
        let _held = self.hold();
        call()
    }

    #[inline(always)]
    fn hold(&self) -> Option<MutexGuard<'_, ()>> {
        self.locks_transfers.then(|| ucrux_ucs::lock(&self.lock))
    }

    /// Whether a call needs no [`Turn`], as there is neither a lock nor a sleeper.
    #[inline(always)]
    pub(crate) fn is_undisturbed(&self) -> bool {
        !self.locks_transfers && !self.waiters.any_armed.get()
    }

    /// Keeps other threads out of the domain until the result is dropped.
    #[inline(always)]
    pub(crate) fn take_turn(&self) -> Turn<'_> {
        Turn {
            waiters: &self.waiters,
            _held: self.hold(),
        }
    }

    /// The same for a control call, which any thread may make at every threading level.
    pub(crate) fn take_control(&self) -> Turn<'_> {
        Turn {
            waiters: &self.waiters,
            _held: Some(ucrux_ucs::lock(&self.lock)),
        }
    }

    /// Progresses every endpoint, and returns how many things happened.
    #[inline(always)]
    pub(crate) fn progress(&self) -> usize {
        match &self.endpoints.borrow()[..] {
            [only] => only.worker.progress(),
            all => progress_each(all),
        }
    }
}

#[inline(never)]
fn progress_each(endpoints: &[Rc<Endpoint>]) -> usize {
    endpoints.iter().map(|it| it.worker.progress()).sum()
}

#[repr(C)]
pub(crate) struct DomainHandle {
    header: fid_domain,
    state: Rc<Domain>,
    _fabric: Arc<()>,
}

impl DomainHandle {
    /// Runs the control call `call` with the domain to itself.
    pub(crate) fn enter(&self, call: impl FnOnce(&Rc<Domain>) -> Result) -> c_int {
        guard(|| {
            let _turn = self.state.take_control();
            call(&self.state)
        }) as c_int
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
    poll_open: poll::open as Slot,
    query_atomic: endpoint::query_atomic as Slot,
    ..fi_ops_domain::UNSUPPORTED
};

pub(crate) extern "C" fn open(
    fabric: &Fabric,
    info: Option<&Info>,
    out: Out<*mut DomainHandle>,
    context: *mut c_void,
) -> c_int {
    guard(|| {
        let (request, api) = (Request::read(info)?, fabric.header.api_version);
        let state = Rc::new(Domain {
            context: request.open_context(api)?,
            api,
            has_hmem: request.has_hmem(),
            regions: Regions::default(),
            mr_mode: request.domain.mr_mode,
            endpoints: RefCell::default(),
            waiters: Waiters::default(),
            lock: Mutex::default(),
            locks_transfers: request.domain.threading != FI_THREAD_DOMAIN,
        });
        let header = fid_domain {
            fid: fid::new(FI_CLASS_DOMAIN, context, &BASE),
            ops: &OPS,
            mr: &memory::OPS,
        };
        let handle = DomainHandle {
            header,
            state,
            _fabric: Arc::clone(&fabric.users),
        };
        OPEN.add(c::give(out, handle), request.domain_traits());
        Ok(())
    }) as c_int
}

extern "C" fn close(this: Closing<DomainHandle>) -> c_int {
    guard(|| {
        let state = &this.state;
        let turn = state.take_control();
        ensure(Rc::strong_count(state) == 1, BUSY)?;
        drop(turn);
        OPEN.remove(&*this);
        drop(this.take());
        Ok(())
    }) as c_int
}

/// Accepts an event queue, which gets no events: every control call finishes before it returns.
extern "C" fn bind(_: &DomainHandle, other: AnyObject, flags: u64) -> c_int {
    let is_for_events = matches!(other.get(), Some(Object::Events(_)));
    guard(|| ensure(is_for_events && flags & FI_REG_MR == 0, INVALID)) as c_int
}
