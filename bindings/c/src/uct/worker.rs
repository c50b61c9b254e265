//! Workers.

use std::{cell::Cell, ffi::c_int, mem::MaybeUninit, os::fd::AsRawFd};

use ucrux::uct::Worker;

use crate::{
    arguments::{create, given, timeout},
    context::ucrux_context,
    engine::{self, Engine, Handle, running},
    status::{call, ucrux_status},
    waker::ucrux_waker,
};

/// One thread's progress engine. Callbacks run only in its progress calls, and when it is destroyed.
pub struct ucrux_uct_worker {
    engine: Engine<Worker>,
    is_in_progress: Cell<bool>,
}

impl Handle for ucrux_uct_worker {
    type Worker = Worker;

    #[inline]
    fn engine(&self) -> &Engine<Worker> {
        &self.engine
    }

    fn is_in_progress(&self) -> bool {
        self.is_in_progress.get()
    }

    fn close(&self) {
        self.engine.worker.close();
    }
}

/// Makes a worker with no interfaces.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_create(
    context: Option<&ucrux_context>,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_worker>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let worker = Worker::new(&given(context, "context")?.0)?;
            Ok(ucrux_uct_worker {
                engine: Engine::new(worker),
                is_in_progress: Cell::new(false),
            })
        })
    })
}

/// Closes the worker's interfaces, and completes their unfinished operations as cancelled.
/// Their callbacks get `UCRUX_ERR_CLOSED` from it. Inside one of its callbacks,
/// it takes effect as progress returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_worker_destroy(worker: *mut ucrux_uct_worker) {
    // SAFETY: the header's contract on pointers.
    unsafe { engine::destroy(worker) }
}

/// Runs the worker's callbacks. Returns how many things happened, or a negative status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_worker_progress(worker: *mut ucrux_uct_worker) -> i32 {
    // SAFETY: the header's contract on pointers.
    unsafe {
        engine::progress(worker, |handle| {
            let was = handle.is_in_progress.replace(true);
            let work = handle.engine.worker.progress();
            handle.is_in_progress.set(was);
            work
        })
    }
}

/// The descriptor that arming prepares, or a negative status. Only poll it for reading.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_fd(worker: Option<&ucrux_uct_worker>) -> c_int {
    call(|| Ok(running(worker)?.as_raw_fd()))
}

/// Makes the descriptor readable at the next event. After `UCRUX_ERR_BUSY`, progress instead.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_arm(worker: Option<&ucrux_uct_worker>) -> ucrux_status {
    call(|| Ok(running(worker)?.arm()?))
}

/// Sleeps until there may be work, for at most `milliseconds` unless that is negative.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_wait(
    worker: Option<&ucrux_uct_worker>,
    milliseconds: i64,
) -> ucrux_status {
    call(|| Ok(running(worker)?.wait(timeout(milliseconds))?))
}

/// Makes a waker for the worker.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_waker(
    worker: Option<&ucrux_uct_worker>,
    out: Option<&mut MaybeUninit<*mut ucrux_waker>>,
) -> ucrux_status {
    call(|| create(out, || Ok(ucrux_waker(running(worker)?.wake_handle()))))
}
