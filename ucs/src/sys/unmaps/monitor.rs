//! The thread that copies the kernel's events to the log, and the ranges that it watches.
//!
//! It lasts as long as the process. Closing its descriptor would not be enough to stop the events,
//! since a child may hold a copy, and then every `munmap` of a watched range would wait for ever.

use std::{
    mem::MaybeUninit,
    ops::Range,
    sync::{Arc, Barrier},
    thread,
};

use rustix::io::Errno;

use super::{
    areas::private_areas,
    log::{EVERYTHING, Log, report_unmap},
    userfaultfd::{Status, Userfaultfd},
};
use crate::sys::{Mapping, page_size};

/// How often a check gives way to a thread that is unmapping something, before it fails.
const PATIENCE: usize = 1000;

#[derive(Debug)]
pub(super) struct Monitor(Arc<Userfaultfd>);

impl Monitor {
    fn start(log: &'static Log) -> Result<Self, String> {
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
        Ok(Self(events))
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

/// Why there is no [`Watch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unwatchable {
    /// This process cannot use userfaultfd, for this reason.
    Anything(&'static str),
    /// The memory is shared, a file's, or registered with another userfaultfd.
    Memory,
}

/// Memory whose unmapping, moving or discarding the kernel reports to the log. The first one starts a
/// thread.
#[derive(Debug)]
pub struct Watch {
    events: &'static Userfaultfd,
    /// Its pages in each area.
    parts: Vec<Range<usize>>,
}

impl Watch {
    /// Watches `bytes`, which must be mapped.
    pub fn new(bytes: Range<usize>) -> Result<Self, Unwatchable> {
        let log = Log::current();
        let monitor = log.monitor.get_or_init(|| Monitor::start(log));
        let Monitor(events) = monitor.as_ref().map_err(|why| Unwatchable::Anything(why))?;
        let pages = bytes.start & !(page_size() - 1)..bytes.end.next_multiple_of(page_size());
        // Whole areas are registered. A part would split its area, which `mremap` then refuses.
        let areas = match events.status(&pages) {
            Status::Registered => vec![pages.clone()],
            _ => private_areas(pages.clone()).ok_or(Unwatchable::Memory)?,
        };
        let register = |area: Range<usize>| {
            // It may have replaced a watched one with no event, and would now pass for that.
            if events.status(&area) != Status::Registered {
                report_unmap(area.clone());
            }
            events.register(&area).map_err(|_| Unwatchable::Memory)?;
            Ok(area.start.max(pages.start)..area.end.min(pages.end))
        };
        let parts = areas.into_iter().map(register).collect::<Result<_, _>>()?;
        Ok(Self { events, parts })
    }

    /// Whether the memory has kept its pages, unless the log says otherwise after this call.
    ///
    /// The log alone is not enough. The kernel frees an address before it sends the event, so another
    /// thread can map and use it meanwhile. And `shmat` replaces memory with no event.
    pub fn holds(&self) -> bool {
        self.parts.iter().all(|pages| {
            for _ in 0..PATIENCE {
                match self.events.status(pages) {
                    Status::Changing => thread::yield_now(),
                    status => return status == Status::Registered,
                }
            }
            false
        })
    }
}
