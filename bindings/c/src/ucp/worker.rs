//! Contexts and workers.

use std::{
    ffi::{c_char, c_int, c_void},
    mem::MaybeUninit,
    os::fd::AsRawFd,
};

use ucrux::ucp::{Context, Error, Hints, PeerId, Worker, WorkerOptions};

use crate::{
    arguments::{Extensible, copy_out, create, given, parameters, read_counter, timeout},
    context::ucrux_context,
    status::{call, code, destroy, ucrux_status},
    waker::ucrux_waker,
};

/// The open transports, which workers share.
pub struct ucrux_ucp_context(pub(super) Context);

/// One thread's progress engine. Callbacks run only in its progress calls, and when it is destroyed.
pub struct ucrux_ucp_worker(pub(super) Worker);

/// What a program needs of the protocol layer.
#[repr(C)]
pub struct ucrux_ucp_context_params {
    /// The size of this struct.
    pub size: usize,
    /// How many peers a worker will have, if known.
    pub expected_peers: usize,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_context_params {}

/// How a worker is made.
#[repr(C)]
pub struct ucrux_ucp_worker_params {
    /// The size of this struct.
    pub size: usize,
    /// How many sends, puts, gets and atomics may be unfinished; by default, any number.
    pub send_queue: usize,
    /// How many receives may be unfinished; by default, any number.
    pub receive_queue: usize,
}

// SAFETY: it starts with its size, and is integers and pointers without padding.
unsafe impl Extensible for ucrux_ucp_worker_params {}

/// Opens every transport that the settings allow.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_context_create(
    context: Option<&ucrux_context>,
    params: *const ucrux_ucp_context_params,
    out: Option<&mut MaybeUninit<*mut ucrux_ucp_context>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let mut hints = Hints::default();
            // SAFETY: the header's contract on pointers.
            override_with(
                &mut hints.expected_peers,
                unsafe { parameters(params) }?.expected_peers,
            );
            Ok(ucrux_ucp_context(Context::with_hints(
                &given(context, "context")?.0,
                &hints,
            )?))
        })
    })
}

fn override_with(default: &mut usize, parameter: usize) {
    if parameter != 0 {
        *default = parameter;
    }
}

/// Destroys the handle. Its workers and regions stay open.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_context_destroy(context: Option<Box<ucrux_ucp_context>>) {
    destroy(context);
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
            Ok(ucrux_ucp_worker(Worker::with_options(
                &given(context, "context")?.0,
                &options,
            )?))
        })
    })
}

/// Closes the worker, and completes its unfinished operations as cancelled.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_destroy(worker: Option<Box<ucrux_ucp_worker>>) {
    destroy(worker);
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
    call(|| unsafe { copy_out(given(worker, "worker")?.0.address().as_bytes(), buffer, len) })
}

/// Calls `handler` once for each peer that fails, and with `UCRUX_ERR_PEER_CLOSED` for each that
/// closes in good order.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_set_error_handler(
    worker: Option<&ucrux_ucp_worker>,
    handler: Option<extern "C" fn(arg: *mut c_void, peer: u64, cause: ucrux_status)>,
    arg: *mut c_void,
) -> ucrux_status {
    call(|| {
        let (worker, handler) = (&given(worker, "worker")?.0, given(handler, "handler")?);
        let report = move |peer: PeerId, cause| handler(arg, peer.to_bits(), code(cause));
        worker.set_error_handler(report);
        worker.set_peer_closed_handler(move |peer| report(peer, Error::PeerClosed));
        Ok(())
    })
}

/// Reads a counter, such as `rendezvous`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_ucp_worker_counter(
    worker: Option<&ucrux_ucp_worker>,
    name: *const c_char,
    value: Option<&mut MaybeUninit<u64>>,
) -> ucrux_status {
    // SAFETY: the header's contract on pointers.
    call(|| unsafe { read_counter(&given(worker, "worker")?.0.counters(), name, value) })
}

/// Runs the worker's callbacks. Returns how many things happened, or a negative status.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_progress(worker: Option<&ucrux_ucp_worker>) -> i32 {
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
pub extern "C" fn ucrux_ucp_worker_fd(worker: Option<&ucrux_ucp_worker>) -> c_int {
    call(|| Ok(given(worker, "worker")?.0.as_raw_fd()))
}

/// Makes the descriptor readable at the next event. After `UCRUX_ERR_BUSY`, progress instead.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_arm(worker: Option<&ucrux_ucp_worker>) -> ucrux_status {
    call(|| Ok(given(worker, "worker")?.0.arm()?))
}

/// Sleeps until there may be work, for at most `milliseconds` unless that is negative.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_wait(
    worker: Option<&ucrux_ucp_worker>,
    milliseconds: i64,
) -> ucrux_status {
    call(|| Ok(given(worker, "worker")?.0.wait(timeout(milliseconds))?))
}

/// Makes a waker for the worker.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_ucp_worker_waker(
    worker: Option<&ucrux_ucp_worker>,
    out: Option<&mut MaybeUninit<*mut ucrux_waker>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            Ok(ucrux_waker(given(worker, "worker")?.0.wake_handle()))
        })
    })
}
