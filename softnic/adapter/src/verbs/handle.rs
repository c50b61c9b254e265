//! Objects that C holds by pointer.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::sync::Arc;

use crate::report::{Violation, ensure};

/// State that lies behind a structure from `verbs.h`.
pub(super) trait Object {
    type Raw;
}

/// The C structure, then our state. C holds one reference, and each object that depends on this
/// one holds another, so the count says whether it may be destroyed.
#[repr(C)]
pub(super) struct Handle<T: Object> {
    raw: UnsafeCell<T::Raw>,
    state: T,
}

// SAFETY: once built, `raw` is reached only by pointer, under the rules of the verbs API.
unsafe impl<T: Object + Send> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T: Object + Sync> Sync for Handle<T> {}

impl<T: Object> Handle<T> {
    pub(super) fn new(raw: T::Raw, state: T) -> Arc<Self> {
        Arc::new(Self {
            raw: UnsafeCell::new(raw),
            state,
        })
    }

    pub(super) fn raw(self: &Arc<Self>) -> *mut T::Raw {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// Gives this reference to C.
    pub(super) fn publish(self: Arc<Self>) -> *mut T::Raw {
        Arc::into_raw(self).cast_mut().cast()
    }

    /// # Safety
    /// `raw` came from [`Self::publish`], and is not released while the result is used.
    pub(super) unsafe fn borrow<'a>(raw: *mut T::Raw) -> &'a T {
        // SAFETY: the caller's contract.
        unsafe { &(*raw.cast::<Self>()).state }
    }

    /// # Safety
    /// `raw` came from [`Self::publish`], and has not been released.
    pub(super) unsafe fn share(raw: *mut T::Raw) -> Arc<Self> {
        // SAFETY: the caller's contract.
        unsafe {
            Arc::increment_strong_count(raw.cast::<Self>());
            Arc::from_raw(raw.cast())
        }
    }

    /// Like [`Self::share`], for a pointer that may be null.
    pub(super) unsafe fn share_optional(raw: *mut T::Raw) -> Option<Arc<Self>> {
        // SAFETY: the caller's contract.
        (!raw.is_null()).then(|| unsafe { Self::share(raw) })
    }

    /// Checks that only C's reference and this one remain.
    pub(super) fn check_last_use(self: &Arc<Self>) -> Result<(), Violation> {
        let uses = Arc::strong_count(self) - 2;
        ensure!(
            uses == 0,
            "destroy",
            "other objects still make {uses} uses of it"
        );
        Ok(())
    }

    /// Takes C's reference back.
    ///
    /// # Safety
    /// The object was published, and this is the only call for it.
    pub(super) unsafe fn release(self: Arc<Self>) {
        // SAFETY: the caller's contract.
        unsafe { Arc::decrement_strong_count(Arc::as_ptr(&self)) }
    }
}

impl<T: Object> Deref for Handle<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.state
    }
}
