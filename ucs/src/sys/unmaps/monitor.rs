//! The thread that copies the kernel's events to the log.
//!
//! It lasts as long as the process. Closing its descriptor would not be enough to stop the events,
//! since a child may hold a copy, and then every `munmap` of a watched range would wait for ever.

use std::{
    mem::MaybeUninit,
    sync::{Arc, Barrier},
    thread,
};

use rustix::io::Errno;

use super::{
    log::{EVERYTHING, Log},
    userfaultfd::{Status, Userfaultfd},
    watch::Watches,
};
use crate::sys::{Mapping, page_size};

#[derive(Debug)]
pub(super) struct Monitor {
    pub(super) events: Arc<Userfaultfd>,
    /// The thread has no part in them.
    pub(super) watches: Watches,
}

impl Monitor {
    pub(super) fn start(log: &'static Log) -> Result<Self, String> {
        let events = Arc::new(open_and_try()?);
        let started = Arc::new(Barrier::new(2));
        let theirs = (Arc::clone(&events), Arc::clone(&started));
        let thread = thread::Builder::new().name("ucrux-unmaps".into());
        let spawned = without_signals(|| {
            thread.spawn(move || {
                theirs.1.wait();
                copy_events(&theirs.0, log);
            })
        });
        spawned.map_err(|error| format!("its thread cannot start: {error}"))?;
        // A thread allocates as it starts, and must be past that before anything is watched.
        started.wait();
        let watches = Watches::default();
        Ok(Self { events, watches })
    }
}

/// Checks on one page that this kernel answers as [`Userfaultfd::status`] expects.
fn open_and_try() -> Result<Userfaultfd, String> {
    // On a failure it is unmapped after the descriptor is closed, so that nothing waits.
    let mapping = Mapping::anonymous(page_size()).map_err(|error| error.to_string())?;
    let events = Userfaultfd::open().map_err(|error| format!("the system refuses it: {error}"))?;
    let start = mapping.start().addr().get();
    let page = start..start + page_size();
    let works = events.status(&page) == Status::Unregistered
        && events.register(&page).is_ok()
        && events.status(&page) == Status::Registered
        && events.unregister(&page).is_ok();
    works.then_some(events).ok_or_else(|| {
        "the kernel is too old for it: x86-64 needs Linux 5.13, and AArch64 6.10".into()
    })
}

/// It must not allocate or free: that could wait for a thread that waits for this one.
fn copy_events(events: &Userfaultfd, log: &Log) {
    loop {
        events.wait();
        // Reading lets the unmapping thread go on, so the log is locked first.
        let mut ring = log.write();
        match events.read() {
            Ok(range) => ring.push(range),
            Err(Errno::AGAIN | Errno::INTR) => {}
            // The program has closed the descriptor, and every check fails from now on.
            Err(_) => {
                ring.push(EVERYTHING);
                drop(ring);
                loop {
                    thread::park();
                }
            }
        }
    }
}

/// A thread that `spawn` starts takes no signal, whose handler could unmap memory.
#[allow(unsafe_code)]
fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    let (mut all, mut old) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: each set is written before it is read, and the mask is put back.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), old.as_mut_ptr());
        let spawned = spawn();
        libc::pthread_sigmask(libc::SIG_SETMASK, old.as_ptr(), std::ptr::null_mut());
        spawned
    }
}
