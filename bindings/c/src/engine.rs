//! The handle of a worker, which its own callbacks may use and destroy.

use std::cell::{Cell, UnsafeCell};

use ucrux::uct::Error;

use crate::{
    arguments::given,
    status::{Failure, call},
};

/// A worker of either layer. It is dropped once its handle is destroyed and no call is using it,
/// and the handle is freed only after the callbacks that dropping it runs.
pub(crate) struct Engine<W> {
    /// Taken only outside progress. No other call that borrows it runs a callback, so none is under way.
    worker: UnsafeCell<Option<W>>,
    destroyed: Cell<bool>,
}

/// The type by which C knows an [`Engine`].
pub(crate) trait Handle: Sized {
    type Worker;

    fn engine(&self) -> &Engine<Self::Worker>;

    fn is_in_progress(&self, worker: &Self::Worker) -> bool;
}

impl<W> Engine<W> {
    pub(crate) fn new(worker: W) -> Self {
        Self {
            worker: UnsafeCell::new(Some(worker)),
            destroyed: Cell::new(false),
        }
    }
}

/// The worker behind a handle; `Closed` for the callbacks that its destruction runs.
#[inline(always)]
pub(crate) fn running<H: Handle>(handle: Option<&H>) -> Result<&H::Worker, Failure> {
    // SAFETY: see the field.
    let worker = unsafe { &*given(handle, "worker")?.engine().worker.get() };
    Ok(worker.as_ref().ok_or(Error::Closed)?)
}

/// Runs `progress`, and finishes a destruction that one of its callbacks asked for.
#[inline(always)]
pub(crate) unsafe fn progress<H: Handle>(
    handle: *mut H,
    progress: impl FnOnce(&H, &H::Worker) -> usize,
) -> i32 {
    // SAFETY: the caller vouches for the handle, and nothing frees it during its callbacks.
    call(|| unsafe {
        let worker = running(handle.as_ref())?;
        let work = progress(&*handle, worker);
        if (*handle).engine().destroyed.get() {
            free_unless_in_use(handle);
        }
        Ok(work as i32 & i32::MAX)
    })
}

pub(crate) unsafe fn destroy<H: Handle>(handle: *mut H) {
    // SAFETY: the caller vouches for the handle.
    call(|| unsafe {
        if !handle.is_null() {
            (*handle).engine().destroyed.set(true);
            free_unless_in_use(handle);
        }
        Ok(())
    });
}

#[cold]
unsafe fn free_unless_in_use<H: Handle>(handle: *mut H) {
    // SAFETY: the caller vouches for the handle, a box from `create`. Only one call gets the worker,
    // and only outside progress.
    unsafe {
        let worker = (*handle).engine().worker.get();
        if (*worker)
            .as_ref()
            .is_some_and(|it| !(*handle).is_in_progress(it))
        {
            drop(worker.replace(None));
            drop(Box::from_raw(handle));
        }
    }
}
