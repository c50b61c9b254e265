//! Workers.

use std::{ffi::c_int, mem::MaybeUninit, os::fd::AsRawFd};

use ucrux::uct::Worker;

use crate::{
    arguments::{create, given, timeout},
    context::ucrux_context,
    status::{call, destroy, ucrux_status},
    waker::ucrux_waker,
};

/// One thread's progress engine. Callbacks run only in its progress calls, and when it is destroyed.
pub struct ucrux_uct_worker(pub(super) Worker);

/// Makes a worker with no interfaces.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_create(
    context: Option<&ucrux_context>,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_worker>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            Ok(ucrux_uct_worker(Worker::new(
                &given(context, "context")?.0,
            )?))
        })
    })
}

/// Closes the worker's interfaces, and completes their unfinished operations as cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_destroy(worker: Option<Box<ucrux_uct_worker>>) {
    destroy(worker);
}

/// Runs the worker's callbacks. Returns how many things happened, or a negative status.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_progress(worker: Option<&ucrux_uct_worker>) -> i32 {
    call(|| {
        Ok(given(worker, "worker")?
            .0
            .progress()
            .try_into()
            .unwrap_or(i32::MAX))
    })
}

/// The descriptor that arming prepares, or a negative status. Only poll it for reading.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_fd(worker: Option<&ucrux_uct_worker>) -> c_int {
    call(|| Ok(given(worker, "worker")?.0.as_raw_fd()))
}

/// Makes the descriptor readable at the next event. After `UCRUX_ERR_BUSY`, progress instead.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_arm(worker: Option<&ucrux_uct_worker>) -> ucrux_status {
    call(|| Ok(given(worker, "worker")?.0.arm()?))
}

/// Sleeps until there may be work, for at most `milliseconds` unless that is negative.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_wait(
    worker: Option<&ucrux_uct_worker>,
    milliseconds: i64,
) -> ucrux_status {
    call(|| Ok(given(worker, "worker")?.0.wait(timeout(milliseconds))?))
}

/// Makes a waker for the worker.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_worker_waker(
    worker: Option<&ucrux_uct_worker>,
    out: Option<&mut MaybeUninit<*mut ucrux_waker>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            Ok(ucrux_waker(given(worker, "worker")?.0.wake_handle()))
        })
    })
}
