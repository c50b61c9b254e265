//! The lock of a worker that threads share. Its holder may take it again, as callbacks do.
#![allow(unsafe_code)]

use std::cell::UnsafeCell;

/// It has no guard, which calls on other workers would pay for.
pub(crate) struct Lock(Box<UnsafeCell<libc::pthread_mutex_t>>);

impl Lock {
    pub(crate) fn new() -> Self {
        Self(Box::new(
            libc::PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP.into(),
        ))
    }

    #[cold]
    pub(crate) fn take(&self) {
        // SAFETY: the mutex is initialized, and never moves.
        unsafe { libc::pthread_mutex_lock(self.0.get()) };
    }

    #[cold]
    pub(crate) fn release(&self) {
        // SAFETY: likewise, and a recursive mutex refuses a thread that does not hold it.
        unsafe { libc::pthread_mutex_unlock(self.0.get()) };
    }
}
