//! Completions and pending requests.

use std::{ffi::c_void, mem::MaybeUninit, task::Poll};

use ucrux::uct::{Completion, EndpointState, Error, Pending, Step};

use crate::{
    arguments::{copy_out, create, given},
    status::{Success, call, code, destroy, ucrux_status},
};

/// The request is finished, and leaves the queue.
pub const UCRUX_STEP_DONE: u32 = 0;
/// The request sent a part, and runs again after the other endpoints' turns.
pub const UCRUX_STEP_AGAIN: u32 = 1;
/// The request got `UCRUX_ERR_NO_RESOURCE`, and runs again when resources return.
pub const UCRUX_STEP_BLOCKED: u32 = 2;

/// Counts the operations that returned `UCRUX_IN_PROGRESS`. It can be shared and reused.
pub struct ucrux_uct_completion(pub(super) Completion);

/// A request to run when an endpoint can send again. It can be reused.
pub struct ucrux_uct_pending(pub(super) Pending);

pub(super) fn unwrap(done: Option<&ucrux_uct_completion>) -> Option<&Completion> {
    done.map(|done| &done.0)
}

/// `UCRUX_OK` while connected, `UCRUX_IN_PROGRESS` while connecting, or the cause of the end.
pub(crate) fn status_of(state: EndpointState) -> ucrux_status {
    match state {
        EndpointState::Connecting => Poll::Pending.status(),
        EndpointState::Connected => ().status(),
        EndpointState::Failed(cause) => code(cause),
        EndpointState::PeerClosed => code(Error::PeerClosed),
        EndpointState::Canceled => code(Error::Canceled),
        _ => code(Error::Closed),
    }
}

/// Makes a completion. Unless NULL, `callback` runs each time the last operation finishes,
/// with the first error since its previous run.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_completion_create(
    callback: Option<extern "C" fn(arg: *mut c_void, status: ucrux_status)>,
    arg: *mut c_void,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_completion>>,
) -> ucrux_status {
    let with_callback = |callback: extern "C" fn(*mut c_void, ucrux_status)| {
        Completion::with_callback(move |finished| {
            let status = finished.result().status();
            finished.completion().reset();
            callback(arg, status);
        })
    };
    let make = || {
        Ok(ucrux_uct_completion(
            callback.map(with_callback).unwrap_or_default(),
        ))
    };
    call(|| create(out, make))
}

/// Destroys the handle. The callback still runs for operations that are under way.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_completion_destroy(done: Option<Box<ucrux_uct_completion>>) {
    destroy(done);
}

/// `UCRUX_IN_PROGRESS` while operations are outstanding; then their first error, which it forgets.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_completion_test(done: Option<&ucrux_uct_completion>) -> ucrux_status {
    call(|| {
        let done = &given(done, "done")?.0;
        let Poll::Ready(result) = done.status() else {
            return Ok(Poll::Pending);
        };
        done.reset();
        Ok(Poll::Ready(result?))
    })
}

/// Gives the old value that the latest fetching atomic read after returning `UCRUX_IN_PROGRESS`.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_completion_fetched(
    done: Option<&ucrux_uct_completion>,
    old: Option<&mut MaybeUninit<u64>>,
) -> ucrux_status {
    call(|| {
        given(old, "old")?.write(given(done, "done")?.0.fetched());
        Ok(())
    })
}

/// Copies the first `len` bytes that the latest short get read after returning `UCRUX_IN_PROGRESS`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ucrux_uct_completion_reply(
    done: Option<&ucrux_uct_completion>,
    into: *mut c_void,
    mut len: usize,
) -> ucrux_status {
    call(|| {
        let reply = given(done, "done")?.0.reply();
        let reply = reply.get(..len).ok_or(Error::TooLong)?;
        // SAFETY: the header's contract on pointers.
        unsafe { copy_out(reply, into, Some(&mut len)) }
    })
}

/// Makes a request. `run` returns a `UCRUX_STEP_` value. If its `status` is negative, the endpoint
/// has ended and may have been destroyed, and this is the request's last turn.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_pending_create(
    run: Option<extern "C" fn(arg: *mut c_void, status: ucrux_status) -> u32>,
    arg: *mut c_void,
    out: Option<&mut MaybeUninit<*mut ucrux_uct_pending>>,
) -> ucrux_status {
    call(|| {
        create(out, || {
            let run = given(run, "run")?;
            let request =
                Pending::new(
                    move |endpoint| match run(arg, status_of(endpoint.state()).min(0)) {
                        UCRUX_STEP_AGAIN => Step::Again,
                        UCRUX_STEP_BLOCKED => Step::Blocked,
                        _ => Step::Done,
                    },
                );
            Ok(ucrux_uct_pending(request))
        })
    })
}

/// Whether the request is in a queue, as it is while it runs too.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_pending_is_queued(request: Option<&ucrux_uct_pending>) -> bool {
    request.is_some_and(|request| request.0.is_queued())
}

/// Destroys the handle. A request that is queued still runs.
#[unsafe(no_mangle)]
pub extern "C" fn ucrux_uct_pending_destroy(request: Option<Box<ucrux_uct_pending>>) {
    destroy(request);
}
