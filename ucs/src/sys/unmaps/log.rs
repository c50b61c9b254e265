//! The process's log of unmapped ranges.
//!
//! Its writers run inside `free`, or while another thread waits there with the allocator's lock.
//! So nothing allocates or frees while the log is locked.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    ptr,
    sync::{
        Mutex, MutexGuard, OnceLock,
        atomic::{AtomicBool, AtomicPtr, AtomicU64, Ordering::SeqCst},
    },
};

use super::monitor::Monitor;
use crate::{lock, sys::Generation};

/// A reader that falls further behind takes every address for unmapped.
const CAPACITY: usize = 1024;
pub(super) const EVERYTHING: Range<usize> = 0..usize::MAX;

/// Null or leaked. A forked child makes its own, since the parent's may be locked for ever.
static CURRENT: AtomicPtr<Log> = AtomicPtr::new(ptr::null_mut());
static ARE_ALL_REPORTED: AtomicBool = AtomicBool::new(false);

pub(super) struct Log {
    ring: Mutex<Ring>,
    /// Counts the times that a writer has locked the ring, which spares most readers the lock.
    version: AtomicU64,
    generation: Generation,
    pub(super) monitor: OnceLock<Result<Monitor, String>>,
}

pub(super) struct Ring {
    ranges: Vec<Range<usize>>,
    written: usize,
}

impl Ring {
    pub(super) fn push(&mut self, range: Range<usize>) {
        self.ranges[self.written % CAPACITY] = range;
        self.written += 1;
    }
}

impl Log {
    pub(super) fn existing() -> Option<&'static Self> {
        // SAFETY: a log is never freed.
        unsafe { CURRENT.load(SeqCst).as_ref() }.filter(|it| !it.generation.is_inherited())
    }

    pub(super) fn current() -> &'static Self {
        loop {
            let old = CURRENT.load(SeqCst);
            if let Some(log) = Self::existing() {
                return log;
            }
            let (ranges, written) = (vec![0..0; CAPACITY], 0);
            let new = Box::leak(Box::new(Self {
                ring: Mutex::new(Ring { ranges, written }),
                version: AtomicU64::new(0),
                generation: Generation::current(),
                monitor: OnceLock::new(),
            }));
            let _ = CURRENT.compare_exchange(old, new, SeqCst, SeqCst);
        }
    }

    /// From now on, readers wait for the guard to be dropped.
    pub(super) fn write(&self) -> MutexGuard<'_, Ring> {
        let ring = lock(&self.ring);
        self.version.fetch_add(1, SeqCst);
        ring
    }
}

/// Tells every reader that the addresses in `range` are about to lose their pages. It neither
/// allocates nor frees, so a hook in the allocator may call it.
pub fn report_unmap(range: Range<usize>) {
    if let Some(log) = Log::existing() {
        log.write().push(range);
    }
}

/// Says whether the program calls [`report_unmap`] for all of its memory from now on.
pub fn promise_to_report_unmaps(promises: bool) {
    ARE_ALL_REPORTED.store(promises, SeqCst);
    if !promises {
        report_unmap(EVERYTHING);
    }
}

/// Whether the program has [promised](promise_to_report_unmaps) that.
pub fn are_all_unmaps_reported() -> bool {
    ARE_ALL_REPORTED.load(SeqCst)
}

/// A reader of the log, which starts at its end.
pub struct Unmaps {
    log: &'static Log,
    version: u64,
    read: usize,
}

impl Default for Unmaps {
    fn default() -> Self {
        let log = Log::current();
        let version = log.version.load(SeqCst);
        let read = lock(&log.ring).written;
        Self { log, version, read }
    }
}

impl Iterator for Unmaps {
    type Item = Range<usize>;

    /// `None` means that it has given every range whose unmapping had returned. More may follow.
    fn next(&mut self) -> Option<Range<usize>> {
        let version = self.log.version.load(SeqCst);
        if version == self.version {
            return None;
        }
        let ring = lock(&self.log.ring);
        match ring.written - self.read {
            0 => {
                self.version = version;
                None
            }
            1..=CAPACITY => {
                self.read += 1;
                Some(ring.ranges[(self.read - 1) % CAPACITY].clone())
            }
            _ => {
                self.read = ring.written;
                Some(EVERYTHING)
            }
        }
    }
}

impl std::fmt::Debug for Unmaps {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Unmaps").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reader_gets_each_range_once_or_everything_if_it_falls_behind() {
        let (mut prompt, mut late) = (Unmaps::default(), Unmaps::default());
        for start in 0..=CAPACITY {
            report_unmap(start..start + 1);
            assert!(prompt.by_ref().eq(std::iter::once(start..start + 1)));
        }
        assert_eq!([late.next(), late.next()], [Some(EVERYTHING), None]);
    }
}
