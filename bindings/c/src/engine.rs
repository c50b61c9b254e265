//! The handle of a worker, which its own callbacks may use and destroy.

use std::cell::Cell;

use ucrux::uct::Error;

use crate::{
    arguments::given,
    status::{Failure, call},
};

/// A worker of either layer. It is closed once its handle is destroyed and no call is using it,
/// and the handle is freed only after the callbacks that closing it runs.
pub(crate) struct Engine<W> {
    pub(crate) worker: W,
    state: Cell<State>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Open,
    /// A callback has destroyed it, which takes effect as progress returns.
    Destroyed,
    Closed,
}

/// The type by which C knows an [`Engine`].
pub(crate) trait Handle: Sized {
    type Worker;

    fn engine(&self) -> &Engine<Self::Worker>;

    fn is_in_progress(&self) -> bool;

    /// Runs the worker's last callbacks, in which its progress does nothing.
    fn close(&self);
}

impl<W> Engine<W> {
    pub(crate) fn new(worker: W) -> Self {
        let state = Cell::new(State::Open);
        Self { worker, state }
    }
}

/// The worker behind a handle; `Closed` for the callbacks that its destruction runs.
#[inline(always)]
pub(crate) fn running<H: Handle>(handle: Option<&H>) -> Result<&H::Worker, Failure> {
    let engine = given(handle, "worker")?.engine();
    match engine.state.get() {
        State::Closed => Err(Error::Closed.into()),
        _ => Ok(&engine.worker),
    }
}

/// Runs `progress`, and finishes a destruction that one of its callbacks asked for.
#[inline(always)]
pub(crate) unsafe fn progress<H: Handle>(
    handle: *mut H,
    progress: impl FnOnce(&H) -> usize,
) -> i32 {
    // SAFETY: the caller vouches for the handle, and nothing frees it during its callbacks.
    call(|| unsafe {
        let work = progress(given(handle.as_ref(), "worker")?);
        if (*handle).engine().state.get() != State::Open {
            finish_destroying(handle)?;
        }
        Ok(work as i32)
    })
}

pub(crate) unsafe fn destroy<H: Handle>(handle: *mut H) {
    // SAFETY: the caller vouches for the handle.
    call(|| unsafe {
        if running(handle.as_ref()).is_ok() {
            (*handle).engine().state.set(State::Destroyed);
            finish_destroying(handle)?;
        }
        Ok(())
    });
}

#[cold]
unsafe fn finish_destroying<H: Handle>(handle: *mut H) -> Result<(), Failure> {
    // SAFETY: the caller vouches for the handle, a box from `create`. Only one call closes it, and
    // only outside progress. No other call runs a callback, so none is under way.
    unsafe {
        running(handle.as_ref())?;
        if !(*handle).is_in_progress() {
            (*handle).engine().state.set(State::Closed);
            (*handle).close();
            drop(Box::from_raw(handle));
        }
    }
    Ok(())
}
