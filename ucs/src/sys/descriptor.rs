//! Descriptors that a forked child does not keep.
//!
//! A child's copy of a socket would keep the connection open after its parent died, and peers
//! would take the parent for paused; or it would hold the parent's port.
//! Linux has no close-on-fork flag, so a fork handler stands in.
#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    mem::ManuallyDrop,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    sync::{Mutex, MutexGuard, Once, PoisonError, TryLockError},
    thread,
    time::Duration,
};

use rustix::io::Result;

type Guard = MutexGuard<'static, Vec<bool>>;

/// Whether each descriptor number is this module's. It is locked while one is opened or closed and
/// across a fork, so that a child finds it exact.
static OPEN: Mutex<Vec<bool>> = Mutex::new(Vec::new());
static ACROSS_FORK: Parked = Parked(UnsafeCell::new(None));

struct Parked(UnsafeCell<Option<Guard>>);

// SAFETY: only the thread that has locked `OPEN` touches it.
unsafe impl Sync for Parked {}

fn lock() -> Guard {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    let guard = lock();
    // SAFETY: this thread has the lock.
    unsafe { *ACROSS_FORK.0.get() = Some(guard) };
}

extern "C" fn in_parent() {
    // SAFETY: this thread has had the lock since `before_fork`.
    drop(unsafe { (*ACROSS_FORK.0.get()).take() });
}

/// Puts something inert in each socket's place, since the inherited objects still own the numbers.
extern "C" fn in_child() {
    // SAFETY: this thread has had the lock since `before_fork`.
    let open = unsafe { (*ACROSS_FORK.0.get()).take() };
    let numbered = (0..).zip(open.iter().flat_map(|open| open.iter()));
    let mut descriptors = numbered.filter_map(|(number, &is_ours)| is_ours.then_some(number));
    let Some(first) = descriptors.next() else {
        return;
    };
    // SAFETY: these calls are safe after a fork, and touch only descriptors of this module.
    // Closing the first makes room even at the descriptor limit.
    unsafe {
        libc::close(first);
        let inert = libc::eventfd(0, libc::EFD_CLOEXEC | libc::EFD_NONBLOCK);
        for descriptor in descriptors.chain([first]) {
            libc::dup3(inert, descriptor, libc::O_CLOEXEC);
        }
        if inert != first {
            libc::close(inert);
        }
    }
}

/// A descriptor that is closed in a forked child.
#[derive(Debug)]
pub struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// Takes what `open` gives. No fork comes between the two.
    pub fn open(open: impl FnOnce() -> Result<OwnedFd>) -> Result<Self> {
        static HANDLERS: Once = Once::new();
        HANDLERS.call_once(|| {
            // SAFETY: the handlers neither allocate nor unwind.
            unsafe { libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child)) };
        });
        let mut listed = lock();
        let descriptor = open()?;
        let number = descriptor.as_raw_fd() as usize;
        if listed.len() <= number {
            listed.resize((number + 1).next_power_of_two().max(1024), false);
        }
        listed[number] = true;
        Ok(Self(ManuallyDrop::new(descriptor)))
    }

    /// Lends `action` each one in the process. None can be opened or closed meanwhile.
    ///
    /// It gives up if one is being opened or closed for a whole second. That may be what this very
    /// thread was doing when a signal came, whose handler has called `exit`.
    pub fn for_each(mut action: impl FnMut(BorrowedFd<'_>)) {
        let try_lock = |_| match OPEN.try_lock() {
            Ok(listed) => Some(listed),
            Err(TryLockError::Poisoned(error)) => Some(error.into_inner()),
            Err(TryLockError::WouldBlock) => {
                thread::sleep(Duration::from_millis(1));
                None
            }
        };
        let Some(listed) = (0..1000).find_map(try_lock) else {
            return;
        };
        for (number, _) in (0..).zip(listed.iter()).filter(|(_, is_ours)| **is_ours) {
            // SAFETY: it is listed, and so stays open while the lock is held.
            action(unsafe { BorrowedFd::borrow_raw(number) });
        }
    }
}

impl From<Descriptor> for OwnedFd {
    /// A child that is forked from now on keeps it.
    fn from(descriptor: Descriptor) -> Self {
        let mut descriptor = ManuallyDrop::new(descriptor);
        lock()[descriptor.0.as_raw_fd() as usize] = false;
        // SAFETY: it is not used again, and not dropped.
        unsafe { ManuallyDrop::take(&mut descriptor.0) }
    }
}

impl AsFd for Descriptor {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut listed = lock();
        listed[self.0.as_raw_fd() as usize] = false;
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}

#[cfg(test)]
mod tests {
    use rustix::io::Errno;

    use super::*;

    #[test]
    fn a_visit_that_interrupts_an_opening_returns() {
        let interrupted = Descriptor::open(|| {
            Descriptor::for_each(|_| unreachable!());
            Err(Errno::INTR)
        });
        assert!(interrupted.is_err());
    }
}
