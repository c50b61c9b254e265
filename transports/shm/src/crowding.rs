//! Giving the processor to a peer that needs the same one.
//!
//! A worker that spins while the peer that it waits for cannot run wastes its whole time slice. One
//! with a processor to itself must not pay for a system call, so it yields only on evidence.
#![allow(unsafe_code)]

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use rustix::thread::{gettid, sched_getcpu};

const REVIEW: Duration = Duration::from_millis(20);
/// These take about as long as a yield that finds nothing else to run.
const POLLS_PER_YIELD: usize = 32;

/// Where an interface's thread last ran: the processor in the high 16 bits, over a hash of the thread.
#[derive(Clone, Copy, Default)]
pub(crate) struct Place(u64);

impl Place {
    fn current(pid_namespace: u64) -> Self {
        let thread = (pid_namespace << 22 | gettid().as_raw_pid() as u64) & ((1 << 48) - 1);
        Self((sched_getcpu() as u64) << 48 | thread)
    }

    pub(crate) fn read(word: &AtomicU64) -> Self {
        Self(word.load(Relaxed))
    }

    fn competes_with(self, other: Self) -> bool {
        self.0 != other.0 && self.0 >> 48 == other.0 >> 48
    }
}

pub(crate) struct Crowding {
    is_crowded: bool,
    idle_polls: usize,
    place: Place,
    pid_namespace: u64,
    preemptions: i64,
    next_review: Instant,
    pub(crate) yields: u64,
}

impl Crowding {
    /// `published` is where peers read this interface's [`Place`].
    pub(crate) fn new(pid_namespace: u64, published: &AtomicU64) -> Self {
        let place = Place::current(pid_namespace);
        published.store(place.0, Relaxed);
        Self {
            is_crowded: false,
            idle_polls: 0,
            place,
            pid_namespace,
            preemptions: preemptions(),
            next_review: Instant::now(),
            yields: 0,
        }
    }

    #[inline]
    pub(crate) fn is_crowded(&self) -> bool {
        self.is_crowded
    }

    /// A new peer on this processor counts until the next review.
    pub(crate) fn add_peer(&mut self, peer: Place) {
        self.is_crowded |= self.place.competes_with(peer);
    }

    /// It is crowded if its thread was kept from running, and a peer has the same processor.
    pub(crate) fn review(
        &mut self,
        now: Instant,
        published: &AtomicU64,
        mut peers: impl Iterator<Item = Place>,
    ) {
        if now < self.next_review {
            return;
        }
        self.next_review = now + REVIEW;
        self.place = Place::current(self.pid_namespace);
        published.store(self.place.0, Relaxed);
        let before = std::mem::replace(&mut self.preemptions, preemptions());
        self.is_crowded =
            self.preemptions != before && peers.any(|peer| self.place.competes_with(peer));
    }

    /// Counts `polls` that found nothing, while it is crowded.
    pub(crate) fn idle(&mut self, polls: usize) {
        self.idle_polls += polls;
        if self.idle_polls >= POLLS_PER_YIELD {
            (self.idle_polls, self.yields) = (0, self.yields + 1);
            thread::yield_now();
        }
    }

    /// There was work, or the worker gives the processor up by sleeping.
    pub(crate) fn end_idling(&mut self) {
        self.idle_polls = 0;
    }
}

/// How often this thread has lost the processor while it could run, yields included.
fn preemptions() -> i64 {
    // SAFETY: the structure is plain integers, which the call fills in.
    unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_THREAD, &mut usage);
        usage.ru_nivcsw
    }
}
