//! Workers that sleep instead of polling.

use std::{
    cell::Cell,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucrux::uct::{Error, Worker};

use crate::{Progress, deadline};

/// A worker that sleeps whenever it is idle, so that a lost wake-up fails the wait.
#[derive(Debug)]
pub struct Sleeping<'a>(pub &'a Worker);

impl Progress for Sleeping<'_> {
    fn progress(&self) -> usize {
        self.0.progress()
    }

    fn rest(&self, _: u32) {
        let start = Instant::now();
        self.0.wait(Some(deadline())).unwrap();
        assert!(start.elapsed() < deadline(), "nothing woke the worker");
    }
}

/// A worker that runs only when its descriptor asks for it, but never blocks the thread. So one
/// thread can drive both a sleeper and the peer that should wake it.
#[derive(Debug)]
pub struct EventLoop<'a> {
    worker: &'a Worker,
    armed: Cell<bool>,
}

impl<'a> EventLoop<'a> {
    /// Starts awake.
    pub fn new(worker: &'a Worker) -> Self {
        let armed = Cell::new(false);
        Self { worker, armed }
    }

    /// Whether the worker is armed, and nothing has woken it.
    pub fn is_asleep(&self) -> bool {
        self.armed.get() && !is_readable(self.worker)
    }
}

impl Progress for EventLoop<'_> {
    fn progress(&self) -> usize {
        if self.is_asleep() {
            return 0;
        }
        let work = self.worker.progress();
        let armed = if work == 0 {
            self.worker.arm()
        } else {
            Err(Error::Busy)
        };
        assert!(matches!(armed, Ok(()) | Err(Error::Busy)), "{armed:?}");
        self.armed.set(armed.is_ok());
        work
    }
}

/// Whether the worker's descriptor is readable now.
pub fn is_readable(worker: &Worker) -> bool {
    let mut watched = [PollFd::new(worker, PollFlags::IN)];
    poll(&mut watched, Some(&Timespec::default())) == Ok(1)
}

/// Waits for a tenth of a second in which `worker` hardly wakes. One that spins never has one.
#[track_caller]
pub fn assert_stays_asleep(worker: &Worker) {
    const WINDOW: Duration = Duration::from_millis(100);
    const MOST_WAKE_UPS: usize = 10;
    worker.wait_until(|| {
        let end = Instant::now() + WINDOW;
        // Only a wait that lasts counts, so being kept off the processor does not pass for sleep.
        let mut slept = Duration::ZERO;
        for _ in 0..MOST_WAKE_UPS {
            worker.progress();
            if worker.arm().is_ok() && !is_readable(worker) {
                let start = Instant::now();
                worker
                    .wait(Some(end.saturating_duration_since(start)))
                    .unwrap();
                slept += start.elapsed();
            }
        }
        slept >= WINDOW * 9 / 10
    });
}
