//! The ranges that the kernel reports on, and for how long.

use std::{
    collections::BTreeMap,
    ops::Range,
    sync::{
        Mutex,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
};

use super::{
    areas::{all_private_areas, private_areas},
    log::{Log, report_unmap},
    monitor::Monitor,
    userfaultfd::Status,
};
use crate::{
    lock,
    sys::{Generation, page_size},
};

/// How often a check gives way to a thread that is unmapping something, before it fails.
const PATIENCE: usize = 1000;

/// The process's watches.
#[derive(Debug, Default)]
pub(super) struct Watches {
    /// How many there are of each start and end. It is locked while areas are unregistered.
    counts: Mutex<BTreeMap<(usize, usize), usize>>,
    /// Whether some registered area may have none.
    may_have_unused: AtomicBool,
}

/// Why there is no [`Watch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unwatchable {
    /// This process cannot use userfaultfd, for this reason.
    Anything(&'static str),
    /// The memory is shared, a file's, or registered with another userfaultfd.
    Memory,
    /// `/proc/self/maps` cannot be opened now, so the kind of memory is unknown.
    MapsUnreadable,
}

/// Memory whose unmapping, moving or discarding the kernel reports to the log. The first one starts a
/// thread.
#[derive(Debug)]
pub struct Watch {
    monitor: &'static Monitor,
    generation: Generation,
    /// The start and end of its pages.
    key: (usize, usize),
    /// Its pages in each area.
    parts: Vec<Range<usize>>,
}

impl Watch {
    /// Watches `bytes`, which must be mapped.
    pub fn new(bytes: Range<usize>) -> Result<Self, Unwatchable> {
        let log = Log::current();
        let monitor = log.monitor.get_or_init(|| Monitor::start(log));
        let monitor = monitor.as_ref().map_err(|why| Unwatchable::Anything(why))?;
        let pages = bytes.start & !(page_size() - 1)..bytes.end.next_multiple_of(page_size());
        // From here on its areas stay registered, and after a failure they are looked at again.
        let (events, key) = (&monitor.events, (pages.start, pages.end));
        *lock(&monitor.watches.counts).entry(key).or_default() += 1;
        let mut watch = Self {
            monitor,
            generation: Generation::current(),
            key,
            parts: Vec::new(),
        };
        // Whole areas are registered. A part would split its area, which `mremap` then refuses.
        let areas = match events.status(&pages) {
            Status::Registered => vec![pages.clone()],
            _ => private_areas(pages.clone())?,
        };
        let register = |area: Range<usize>| {
            // It may have replaced a watched one with no event, and would now pass for that.
            if events.status(&area) != Status::Registered {
                report_unmap(area.clone());
            }
            events.register(&area).map_err(|_| Unwatchable::Memory)?;
            Ok(area.start.max(pages.start)..area.end.min(pages.end))
        };
        watch.parts = areas.into_iter().map(register).collect::<Result<_, _>>()?;
        Ok(watch)
    }

    /// Whether the memory has kept its pages, unless the log says otherwise after this call.
    ///
    /// The log alone is not enough. The kernel frees an address before it sends the event, so another
    /// thread can map and use it meanwhile. And `shmat` replaces memory with no event.
    pub fn holds(&self) -> bool {
        self.parts.iter().all(|pages| {
            for _ in 0..PATIENCE {
                match self.monitor.events.status(pages) {
                    Status::Changing => thread::yield_now(),
                    status => return status == Status::Registered,
                }
            }
            false
        })
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        // The parent's lock may be held for ever.
        if self.generation.is_inherited() {
            return;
        }
        let watches = &self.monitor.watches;
        let mut counts = lock(&watches.counts);
        let count = counts.get_mut(&self.key).expect("it was counted");
        *count -= 1;
        if *count == 0 {
            counts.remove(&self.key);
            watches.may_have_unused.store(true, Relaxed);
        }
    }
}

/// Unregisters the areas that no [`Watch`] is in any more, so that unmapping them waits for nobody.
/// Unless a watch has been dropped since the last call, it returns at once.
///
/// It looks at every area, since a registered one may have grown, been split or moved.
pub fn end_unused_watches() {
    let Some(Ok(Monitor { events, watches })) = Log::existing().and_then(|it| it.monitor.get())
    else {
        return;
    };
    if !watches.may_have_unused.swap(false, Relaxed) {
        return;
    }
    let Some(areas) = all_private_areas() else {
        return watches.may_have_unused.store(true, Relaxed);
    };
    let counts = lock(&watches.counts);
    let (mut watched, mut reach) = (counts.keys().peekable(), 0);
    for area in areas {
        while let Some(&(_, end)) = watched.next_if(|(start, _)| *start < area.end) {
            reach = end.max(reach);
        }
        if reach > area.start {
            continue;
        }
        match events.status(&area) {
            // Registering fails for an area of the program's own userfaultfd, which must stay.
            Status::Registered => {
                _ = events
                    .register(&area)
                    .and_then(|()| events.unregister(&area))
            }
            Status::Changing => watches.may_have_unused.store(true, Relaxed),
            Status::Unregistered => {}
        }
    }
}
