//! Keeping a worker's last report where `ucrux stat` finds it.

use std::{
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    io::pwrite,
    process::{Resource, getrlimit},
};
use ucrux_ucs::{lock, sys::Descriptor};

use super::{FILE_NAME, Report};

/// Making reports takes at most this part of a worker's time, however many peers and queued messages it has.
const TIME_SHARE: u32 = 1000;
const MAX_INTERVAL: Duration = Duration::from_secs(24 * 3600);

pub(crate) struct Publisher {
    /// Only processes that may trace this one can open it, and it goes with the process.
    file: Descriptor,
    interval: Duration,
    /// When the next report is due, and the next before a sleep.
    due: Instant,
    due_before_sleep: Instant,
    copy: Option<Arc<Mutex<Report>>>,
}

impl Publisher {
    /// Gives `None` if the process has no descriptor to spare.
    pub(crate) fn new(interval: Duration) -> Option<Self> {
        let file = Descriptor::open(|| memfd_create(FILE_NAME, MemfdFlags::CLOEXEC)).ok()?;
        let now = Instant::now();
        Some(Self {
            file,
            interval: interval.min(MAX_INTERVAL),
            due: now,
            due_before_sleep: now,
            copy: None,
        })
    }

    /// Also leaves each report in `copy`, for another thread.
    pub(super) fn copy_to(&mut self, copy: Arc<Mutex<Report>>) {
        self.copy = Some(copy);
    }

    pub(crate) fn publish_if_due(&mut self, now: Instant, report: impl FnOnce() -> Report) {
        if now >= self.due {
            self.due = self.publish(report);
        }
    }

    /// Sees that a sleeper's report will be current: it is made now, or else at the time that this gives.
    pub(crate) fn before_sleep(
        &mut self,
        now: Instant,
        report: impl FnOnce() -> Report,
    ) -> Option<Instant> {
        if now < self.due_before_sleep {
            return Some(self.due_before_sleep);
        }
        self.due_before_sleep = self.publish(|| Report {
            is_asleep: true,
            ..report()
        });
        None
    }

    /// Gives the time of the next.
    fn publish(&mut self, report: impl FnOnce() -> Report) -> Instant {
        let start = Instant::now();
        let (mut report, mut bytes) = (report(), Vec::new());
        let interval = self.interval.max(start.elapsed() * TIME_SHARE);
        report.interval_ms = interval.as_millis() as u64;
        ciborium::into_writer(&report, &mut bytes).expect("a vector takes any bytes");
        // Writing past `ulimit -f` would raise SIGXFSZ. Then, or without memory, the last report stands.
        if (getrlimit(Resource::Fsize).current).is_none_or(|limit| bytes.len() as u64 <= limit) {
            let _ = pwrite(&self.file, &bytes, 0);
        }
        if let Some(copy) = &self.copy {
            *lock(copy) = report;
        }
        start + interval
    }
}
