//! `ucp_worker_h`: its life, its progress and its address.
#![allow(unsafe_code)]

use std::{cell::Cell, ffi::c_uint, ops::Deref};

use ucrux::ucp::{self, Error, MAX_AM_HEADER, SetupError, WorkerAddress, WorkerOptions};

use crate::{
    abi::*,
    batch::Batcher,
    c::{self, Closing, Copied, File, Out, Packed},
    context::Context,
    datatype::Start,
    endpoint::Endpoints,
    held::Held,
    host_ranges::HostRanges,
    inbox::Inbox,
    lock::Lock,
    request::{self, Requests},
    status::{OK, Result, Status, status_of},
    wakeup::Wakeup,
};

pub(crate) struct Worker {
    /// `None` unless threads share it.
    lock: Option<Lock>,
    /// Whether it has no lock, and no pointer can be a GPU's.
    is_simple: bool,
    /// Without a lock and beside a GPU, the pointers that are the host's all the same.
    host: HostRanges,
    state: State,
    pub(crate) wakeup: Wakeup,
    pub(crate) context: &'static Context,
    thread_mode: c_uint,
    name: Name,
}

/// What only the thread that has [entered](Worker::enter) a worker may touch.
pub(crate) struct State {
    pub(crate) ucp: ucp::Worker,
    pub(crate) endpoints: Endpoints,
    pub(crate) held: Held,
    pub(crate) requests: Requests,
    /// How often `ucp_worker_fence` was called.
    pub(crate) fences: Cell<u64>,
    pub(crate) batcher: Batcher,
    pub(crate) inbox: Inbox,
    progress_calls: Cell<u64>,
    /// Whether progress has work of this library's, beside ucp's.
    has_deferred: Cell<bool>,
}

impl State {
    #[inline(always)]
    pub(crate) fn progress_calls(&self) -> u64 {
        self.progress_calls.get()
    }

    #[inline(always)]
    pub(crate) fn defer(&self) {
        self.has_deferred.set(true);
    }
}

pub(crate) struct Entered {
    pub(crate) worker: &'static Worker,
    lock: Option<&'static Lock>,
}

/// [`enter`](Self::enter) is always right. The other ways in are for the hottest calls, which try one
/// first: each proves that no lock is needed, so that none is tested for on the way out.
impl Worker {
    #[inline(always)]
    pub(crate) fn enter(&'static self) -> Entered {
        let lock = self.lock.as_ref().inspect(|it| it.take());
        Entered { worker: self, lock }
    }

    /// Enters it if it has no lock.
    #[inline(always)]
    pub(crate) fn enter_unshared(&'static self) -> Option<Entered> {
        let (worker, lock) = (self, None);
        (!self.is_shared()).then_some(Entered { worker, lock })
    }

    /// For a callback of ucp's, which runs in a call that has entered it already.
    #[inline(always)]
    pub(crate) fn enter_from_progress(&'static self) -> Entered {
        let (worker, lock) = (self, None);
        Entered { worker, lock }
    }

    /// Like [`enter_unshared`](Self::enter_unshared), if the `buffers` are known to be the host's.
    #[inline(always)]
    pub(crate) fn enter_simple(&'static self, buffers: &[Start]) -> Option<Entered> {
        let (worker, lock) = (self, None);
        (self.is_simple || buffers.iter().all(|it| self.host.contains(it.as_ptr())))
            .then_some(Entered { worker, lock })
    }

    #[inline(always)]
    pub(crate) fn is_shared(&self) -> bool {
        self.lock.is_some()
    }
}

impl Drop for Entered {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.inspect(|it| it.release());
    }
}

impl Entered {
    /// Wakes another thread that has armed the worker, since this call has made that out of date.
    #[inline(always)]
    pub(crate) fn rouse_other_thread(&self) {
        if self.lock.is_some() {
            self.worker.wakeup.rouse_other_thread();
        }
    }
}

impl Deref for Entered {
    type Target = State;

    #[inline(always)]
    fn deref(&self) -> &State {
        &self.worker.state
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_create(
    context: &'static Context,
    params: Masked<ucp_worker_params_t>,
    out: Out<&Worker>,
) -> Status {
    status_of(|| {
        let thread_mode = (params.thread_mode().get()).unwrap_or(UCS_THREAD_MODE_SINGLE);
        let mut options = WorkerOptions::default();
        // On UCX no stream send waits for its receive, so two peers may both send before they receive.
        options.eager_streams = true;
        let ucp = ucp::Worker::with_options(&context.ucp, &options)?;
        let worker = c::give(Worker {
            lock: (thread_mode == UCS_THREAD_MODE_MULTI).then(Lock::new),
            is_simple: thread_mode != UCS_THREAD_MODE_MULTI && context.gpu.is_none(),
            host: (context
                .gpu
                .as_ref()
                .filter(|_| thread_mode != UCS_THREAD_MODE_MULTI))
            .map_or(HostRanges::NONE, |it| it.host.clone()),
            wakeup: Wakeup::new(&ucp, params)?,
            state: State {
                ucp,
                endpoints: Endpoints::default(),
                held: Held::new(params.am_alignment().get())?,
                requests: Requests::new(context.private_area),
                fences: Cell::new(0),
                batcher: Batcher::default(),
                inbox: Inbox::default(),
                progress_calls: Cell::new(1),
                has_deferred: Cell::new(false),
            },
            context,
            thread_mode,
            name: c::name(params.name().get(), "worker"),
        });
        Endpoints::watch_peers(&worker.enter());
        out.write(worker);
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_destroy(worker: Closing<Worker>) {
    worker.state.batcher.start(&worker.state.requests);
    worker.state.requests.disown();
    // Its last callbacks still use the worker.
    worker.state.ucp.close();
    worker.take();
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn ucp_worker_progress(worker: &'static Worker) -> c_uint {
    #[inline(never)]
    fn progress_shared(worker: &'static Worker) -> c_uint {
        progress(&worker.enter())
    }
    match worker.enter_unshared() {
        Some(entered) => progress(&entered),
        None => progress_shared(worker),
    }
}

#[inline(always)]
fn progress(entered: &Entered) -> c_uint {
    let mut work = entered.ucp.progress();
    if entered.has_deferred.get() {
        work += do_deferred(entered.worker);
    }
    entered.progress_calls.update(|calls| calls + 1);
    work as c_uint
}

#[cold]
fn do_deferred(worker: &'static Worker) -> usize {
    let entered = worker.enter();
    let State {
        requests, inbox, ..
    } = &*entered;
    worker.wakeup.after_progress();
    let started = usize::from(entered.batcher.start(requests));
    entered.has_deferred.set(false);
    let work = started + entered.batcher.fail_refused() + inbox.deliver_next(&entered);
    if !inbox.is_empty() {
        entered.defer();
    }
    work
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_query(worker: &'static Worker, attr: Masked<ucp_worker_attr_t>) -> Status {
    if attr.address().is_there() {
        let address = worker.enter().ucp.address();
        attr.address().set(c::copy_for_c(address.as_bytes()));
        attr.address_length().set(address.as_bytes().len());
    }
    attr.thread_mode().set(worker.thread_mode);
    attr.max_am_header().set(MAX_AM_HEADER);
    attr.name().set(worker.name);
    attr.max_debug_string().set(request::DEBUG_STRING.len() + 1);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_address(
    worker: &'static Worker,
    out: Out<*mut u8>,
    len: Out<usize>,
) -> Status {
    let address = worker.enter().ucp.address();
    out.write(c::copy_for_c(address.as_bytes()));
    len.write(address.as_bytes().len());
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_release_address(_: *const Worker, address: Copied) {
    address.free();
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_address_query(
    address: Packed,
    attr: Masked<ucp_worker_address_attr_t>,
) -> Status {
    status_of(|| read_address(address).map(|it| attr.worker_uid().set(it.worker_id())))
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_print_info(worker: &'static Worker, to: File) {
    let len = worker.enter().ucp.address().as_bytes().len();
    to.print_line(format_args!(
        "#\n# UCP worker\n#\n#      address: {len} bytes"
    ));
    worker.context.print_resources(&to);
}

pub(crate) fn read_address(packed: Packed) -> Result<WorkerAddress> {
    let bytes = packed.bytes(|start| WorkerAddress::packed_len(start).map_err(not_ours))?;
    Ok(WorkerAddress::from_bytes(bytes)?)
}

/// For an address or a key whose first bytes are wrong. UCX's own are the likeliest.
pub(crate) fn not_ours(error: SetupError) -> Status {
    let message = format!(
        "{error}. If it is from UCX, start that process with `ucrux run` too: every process of a \
         job must use ucrux"
    );
    SetupError::new(Error::Unreachable, message).into()
}
