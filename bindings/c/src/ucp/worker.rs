//! Workers.

use std::{
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    os::fd::AsRawFd,
};

use ucrux::ucp::{Error, PeerId, Worker, WorkerOptions};

use super::{
    context::ucrux_ucp_context,
    params::{Params, ucrux_ucp_params},
};
use crate::{
    arguments::{Extensible, copy_out, create, given, parameters, read_counter, timeout},
    engine::{self, Engine, Handle, running},
    status::{call, code, ucrux_status},
    waker::ucrux_waker,
};

/// One thread's progress engine. Callbacks run only in its progress calls, and when it is destroyed.
pub struct ucrux_ucp_worker(pub(super) Engine<Worker>);

impl Handle for ucrux_ucp_worker {
    type Worker = Worker;

    #[inline]
    fn engine(&self) -> &Engine<Worker> {
        &self.0
    }

    fn is_in_progress(&self) -> bool {
        self.0.worker.is_in_callback()
    }

    fn close(&self) {
        self.0.worker.close();
    }
}

/// How a worker is made.
#[repr(C)]
pub struct ucrux_ucp_worker_params {
    /// The size of this struct.
    pub size: usize,
    /// How many sends, puts, gets and atomics may be unfinished; by default and at most, 268,435,456.
    pub send_queue: usize,
    /// How many receives may be unfinished; by default, 268,435,456.
    pub receive_queue: usize,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_worker_params {}

fn override_with(default: &mut usize, parameter: usize) {
    if parameter != 0 {
        *default = parameter;
    }
}

/// Makes a worker with an interface on each transport.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_create(
    context: Option<&ucrux_ucp_context>,
    params: *const ucrux_ucp_worker_params,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_worker>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            // SAFETY: the header's contract on pointers.
            let (params, mut options) = (unsafe { parameters(params) }?, WorkerOptions::default());
            override_with(&mut options.send_queue, params.send_queue);
            override_with(&mut options.receive_queue, params.receive_queue);
            let worker = Worker::with_options(&given(context, "context")?.0, &options)?;
            Ok(ucrux_ucp_worker(Engine::new(worker)))
        })
    })
}

/// Closes the worker, and completes its unfinished operations as cancelled.
/// Their callbacks get `UCRUX_ERR_CLOSED` from it. Inside one of its callbacks,
/// it takes effect as progress returns.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_destroy(worker: *mut ucrux_ucp_worker) {
    // SAFETY: the header's contract on pointers.
    unsafe { engine::destroy(worker) }
}

/// Copies the address for peers to `buffer`, which has room for `*len` bytes. Sets `*len` to the
/// address's length, also when that is too long.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_address(
    worker: Option<&ucrux_ucp_worker>,
    buffer: *mut c_void,
    len: Option<&mut usize>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { copy_out(running(worker)?.address().as_bytes(), buffer, len) })
}

/// Calls `handler` once for each peer that fails, and with `UCRUX_ERR_PEER_CLOSED` for each that
/// closes in good order. NULL ignores them.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_set_error_handler(
    worker: Option<&ucrux_ucp_worker>,
    handler: Option<extern "C" fn(arg: *mut c_void, peer: u64, cause: ucrux_status)>,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let worker = running(worker)?;
        let report = move |peer: PeerId, cause| {
            if let Some(handler) = handler {
                handler(arg, peer.to_bits(), code(cause));
            }
        };
        worker.set_error_handler(report);
        worker.set_peer_closed_handler(move |peer| report(peer, Error::PeerClosed));
        Ok(())
    })
}

/// Does `ucrux_ucp_ep_flush` for every peer, and completes once, with the first error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_flush(
    worker: Option<&ucrux_ucp_worker>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { Ok(running(worker)?.flush(Params::read(params)?.notify())?) })
}

/// Does `ucrux_ucp_ep_flush_memory` for every peer, and completes once, with the first error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_flush_memory(
    worker: Option<&ucrux_ucp_worker>,
    params: *const ucrux_ucp_params,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { Ok(running(worker)?.flush_memory(Params::read(params)?.notify())?) })
}

/// Reads a counter, such as `rendezvous`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_counter(
    worker: Option<&ucrux_ucp_worker>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { read_counter(&running(worker)?.counters(), name, value) })
}

/// Runs the worker's callbacks. Returns how many things happened, or a negative status.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_progress(worker: *mut ucrux_ucp_worker) -> i32 {
    // SAFETY: the header's contract on pointers.
    unsafe { engine::progress(worker, |handle| handle.0.worker.progress()) }
}

/// The descriptor that arming prepares, or a negative status. Only poll it for reading.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_fd(worker: Option<&ucrux_ucp_worker>) -> c_int {
    call(|| Ok(running(worker)?.as_raw_fd()))
}

/// Makes the descriptor readable at the next event. After `UCRUX_ERR_BUSY`, progress instead.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_arm(worker: Option<&ucrux_ucp_worker>) -> ucrux_status {
    call(|| Ok(running(worker)?.arm()?))
}

/// Sleeps until there may be work, for at most `milliseconds` unless that is negative.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_wait(
    worker: Option<&ucrux_ucp_worker>,
    milliseconds: i64,
) -> ucrux_status {
    call(|| Ok(running(worker)?.wait(timeout(milliseconds))?))
}

/// Makes a waker for the worker.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_waker(
    worker: Option<&ucrux_ucp_worker>,
    out: Option<&mut MaybeUninit<*mut ucrux_waker>>,
) -> ucrux_status {
    call(|| create(out, || Ok(ucrux_waker(running(worker)?.wake_handle()))))
}
