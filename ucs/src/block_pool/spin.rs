//! A lock for data that one thread nearly always has to itself.
//!
//! It costs one atomic exchange where a mutex costs two. Its release is a single store, after
//! which another thread may free the lock's memory.

#![allow(unsafe_code)]

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, Ordering};

/// Aligned so that neighbours share neither a cache line nor a prefetched pair of them.
#[derive(Default)]
#[repr(align(128))]
pub(super) struct SpinLock<T> {
    locked: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the lock hands the value to one thread at a time.
unsafe impl<T: Send> Sync for SpinLock<T> {}

impl<T> SpinLock<T> {
    #[inline]
    pub(super) fn try_lock(&self) -> Option<Guard<'_, T>> {
        let taken = self.locked.swap(true, Ordering::Acquire);
        (!taken).then(|| Guard(self, PhantomData))
    }

    pub(super) fn lock(&self) -> Guard<'_, T> {
        let mut attempts = 0;
        loop {
            if let Some(guard) = self.try_lock() {
                return guard;
            }
            // A holder that was preempted needs the core, and a yield would not give it to one
            // of lower real-time priority.
            if attempts < 100 {
                attempts += 1;
                std::hint::spin_loop();
            } else {
                std::thread::sleep(std::time::Duration::from_micros(1));
            }
        }
    }
}

pub(super) struct Guard<'a, T>(&'a SpinLock<T>, PhantomData<&'a mut T>);

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: this guard holds the lock.
        unsafe { &*self.0.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: this guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *self.0.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        self.0.locked.store(false, Ordering::Release);
    }
}
