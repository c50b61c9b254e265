//! Sleeping until a worker has something to do.
#![allow(unsafe_code)]

use std::{
    ffi::c_int,
    os::fd::{AsRawFd, BorrowedFd, RawFd},
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use rustix::{
    event::{PollFd, PollFlags, epoll, poll},
    io::Errno,
};
use ucrux::ucp::{self, Error, SetupError, WakeHandle};

use crate::{
    abi::{Masked, ucp_worker_params_t},
    c::{Opaque, Out},
    status::{OK, Result, Status},
    worker::Worker,
};

const NOBODY: usize = 0;

/// A number that no other live thread has, and that is not zero.
fn this_thread() -> usize {
    thread_local!(static PLACE: u8 = const { 0 });
    PLACE.with(|place| std::ptr::from_ref(place).addr())
}

pub(crate) struct Wakeup {
    handle: WakeHandle,
    descriptor: RawFd,
    /// The thread that has armed the worker, until the next progress call.
    sleeper: AtomicUsize,
    /// Whether the program may poll the descriptor itself.
    is_exposed: AtomicBool,
}

impl Wakeup {
    pub(crate) fn new(worker: &ucp::Worker, params: Masked<ucp_worker_params_t>) -> Result<Self> {
        let set = params.event_fd().get().filter(|&set| set >= 0);
        if let Some(set) = set {
            // SAFETY: the program keeps its descriptor open during the call.
            let set = unsafe { BorrowedFd::borrow_raw(set) };
            let data = epoll::EventData::new_u64(params.user_data().get().unwrap_or(0));
            epoll::add(set, worker, data, epoll::EventFlags::IN)
                .map_err(|error| SetupError::os("add a worker to its event_fd", error))?;
        }
        Ok(Self {
            handle: worker.wake_handle(),
            descriptor: worker.as_raw_fd(),
            sleeper: AtomicUsize::new(NOBODY),
            is_exposed: set.is_some().into(),
        })
    }

    /// Call it with the worker entered.
    #[inline(always)]
    pub(crate) fn rouse_other_thread(&self) {
        if self.sleeper.load(Relaxed) != NOBODY {
            self.rouse();
        }
    }

    #[cold]
    fn rouse(&self) {
        if self.sleeper.load(Relaxed) != this_thread() {
            self.sleeper.store(NOBODY, Relaxed);
            self.handle.wake();
        }
    }

    /// Progress undoes the arming. UCX's descriptor then stays readable until the next, and ucxx counts on
    /// that: it arms only once.
    pub(crate) fn after_progress(&self) {
        let sleeper = self.sleeper.load(Relaxed);
        self.sleeper.store(NOBODY, Relaxed);
        if sleeper != NOBODY && (sleeper != this_thread() || self.is_exposed.load(Relaxed)) {
            self.handle.wake();
        }
    }
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_get_efd(worker: &Worker, out: Out<c_int>) -> Status {
    worker.wakeup.is_exposed.store(true, Relaxed);
    out.write(worker.wakeup.descriptor);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_arm(worker: &'static Worker) -> Status {
    let entered = worker.enter();
    entered.batcher.start(&entered.requests);
    let armed = match entered.batcher.has_refused() || !entered.inbox.is_empty() {
        true => Err(Error::Busy),
        false => entered.ucp.arm(),
    };
    if armed.is_ok() {
        worker.wakeup.sleeper.store(this_thread(), Relaxed);
        entered.defer();
    }
    armed.into()
}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait(worker: &'static Worker) -> Status {
    match ucp_worker_arm(worker) {
        OK => {}
        busy if busy == Error::Busy.into() => return OK,
        error => return error,
    }
    // SAFETY: it is the worker's own.
    let descriptor = unsafe { BorrowedFd::borrow_raw(worker.wakeup.descriptor) };
    match poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], None) {
        Ok(_) | Err(Errno::INTR) => OK,
        Err(error) => SetupError::os("wait for a worker", error).into(),
    }
}

/// The wait is only a hint, which may end at any time.
#[unsafe(no_mangle)]
extern "C" fn ucp_worker_wait_mem(_: &Worker, _address: Opaque) {}

#[unsafe(no_mangle)]
extern "C" fn ucp_worker_signal(worker: &Worker) -> Status {
    worker.wakeup.handle.wake();
    OK
}
