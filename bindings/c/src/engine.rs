//! The handle of a worker, which its own callbacks may use and destroy.

use std::cell::{Cell, Ref, RefCell};

use ucrux::uct::Error;

use crate::{
    arguments::given,
    status::{Failure, call},
};

/// A worker of either layer. It is dropped once its handle is destroyed and no call is using it,
/// and the handle is freed only after the callbacks that dropping it runs.
pub(crate) struct Engine<W> {
    worker: RefCell<Option<W>>,
    destroyed: Cell<bool>,
}

/// The type by which C knows an [`Engine`].
pub(crate) trait Handle: Sized {
    type Worker;

    fn engine(&self) -> &Engine<Self::Worker>;
}

impl<W> Engine<W> {
    pub(crate) fn new(worker: W) -> Self {
        Self {
            worker: RefCell::new(Some(worker)),
            destroyed: Cell::new(false),
        }
    }
}

/// The worker behind a handle; `Closed` for the callbacks that its destruction runs.
#[inline(always)]
pub(crate) fn running<H: Handle>(handle: Option<&H>) -> Result<Ref<'_, H::Worker>, Failure> {
    let worker = given(handle, "worker")?.engine().worker.borrow();
    Ref::filter_map(worker, Option::as_ref).map_err(|_| Error::Closed.into())
}

/// Runs `progress`, and finishes a destruction that one of its callbacks asked for.
#[inline(always)]
pub(crate) unsafe fn progress<H: Handle>(
    handle: *mut H,
    progress: impl FnOnce(&H::Worker) -> usize,
) -> i32 {
    // SAFETY: the caller vouches for the handle, and nothing frees it while its worker is borrowed.
    call(|| unsafe {
        let work = progress(&*running(handle.as_ref())?);
        if (*handle).engine().destroyed.get() {
            free_unless_in_use(handle);
        }
        Ok(work.try_into().unwrap_or(i32::MAX))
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
    // and only while no other borrows it.
    unsafe {
        let unused = (*handle).engine().worker.try_borrow_mut();
        let worker = unused.ok().and_then(|mut slot| slot.take());
        if worker.is_some() {
            drop(worker);
            drop(Box::from_raw(handle));
        }
    }
}
