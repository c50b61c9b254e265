//! The one descriptor that a worker sleeps on.

use std::{
    cell::Cell,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use rustix::{
    event::{EventfdFlags, PollFd, PollFlags, Timespec, eventfd, poll},
    io::{self, Errno},
    time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags},
};
use ucrux_ucs::sys::{Interest, Poller};

use crate::{Error, Result, SetupError};

/// Wakes a [`Worker`](crate::Worker) from any thread. It may outlive the worker.
#[derive(Clone, Debug)]
pub struct WakeHandle(Arc<Wake>);

#[derive(Debug)]
struct Wake {
    counter: OwnedFd,
    /// The writes to the counter that have begun and were not read. It spares most sleeps a read.
    unread: AtomicU64,
}

impl WakeHandle {
    /// Ends the worker's sleep or, if it is awake, prevents its next one.
    pub fn wake(&self) {
        self.0.unread.fetch_add(1, Ordering::Release);
        // It fails only when the counter is full, which wakes the worker just as well.
        let _ = io::write(&self.0.counter, &1u64.to_ne_bytes());
    }
}

/// Joins the drivers' descriptors, a timer and the wake-up counter.
pub(crate) struct Alarm {
    poller: Poller,
    wake: WakeHandle,
    timer: OwnedFd,
    deadline: Cell<Option<Instant>>,
}

impl Alarm {
    pub(super) fn new() -> Result<Self, SetupError> {
        let poller = Poller::new()?;
        let open = || -> std::io::Result<_> {
            let wake = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
            let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
            poller.add(&wake, 0, Interest::Read)?;
            poller.add(&timer, 0, Interest::Read)?;
            let (counter, unread) = (wake, AtomicU64::new(0));
            Ok((WakeHandle(Arc::new(Wake { counter, unread })), timer))
        };
        let (wake, timer) = open().map_err(|error| SetupError::os("create a worker", error))?;
        Ok(Self {
            poller,
            wake,
            timer,
            deadline: Cell::new(None),
        })
    }

    pub(super) fn wake_handle(&self) -> WakeHandle {
        self.wake.clone()
    }

    /// Consumes the wake-ups so far, and tells whether there were any.
    pub(super) fn take_wake(&self) -> bool {
        let (Wake { counter, unread }, mut count) = (&*self.wake.0, [0; 8]);
        let is_woken = unread.load(Ordering::Acquire) > 0 && io::read(counter, &mut count).is_ok();
        if is_woken {
            unread.fetch_sub(u64::from_ne_bytes(count), Ordering::Acquire);
        }
        is_woken
    }

    pub(crate) fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        let added = self.poller.add(descriptor, 0, Interest::Read);
        added.map_err(|error| match Errno::from_io_error(&error) {
            Some(Errno::NOSPC | Errno::NOMEM) => Error::LimitReached,
            _ => Error::InvalidArgument,
        })
    }

    pub(crate) fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        self.poller.remove(descriptor);
    }

    /// Changing the deadline also clears the earlier one's expiry.
    pub(super) fn set_deadline(&self, deadline: Option<Instant>) -> Result<()> {
        if self.deadline.replace(deadline) == deadline {
            return Ok(());
        }
        // Zero stops the timer, so a deadline that has passed must not become zero.
        let delay = deadline.map_or(Duration::ZERO, |deadline| {
            let delay = deadline.saturating_duration_since(Instant::now());
            delay.max(Duration::from_nanos(1))
        });
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: delay.try_into().map_err(|_| Error::InvalidArgument)?,
        };
        let set = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &setting);
        set.map(drop).map_err(|_| Error::Io)
    }

    pub(super) fn sleep(&self, timeout: Option<Duration>) -> Result<()> {
        // A timeout too long to express is as good as none.
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        let mut watched = [
            PollFd::new(&self.poller, PollFlags::IN),
            PollFd::new(&self.wake.0.counter, PollFlags::IN),
        ];
        match poll(&mut watched, timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {}
            Err(_) => return Err(Error::Io),
        }
        if !watched[1].revents().is_empty() {
            self.take_wake();
        }
        Ok(())
    }
}

impl AsFd for Alarm {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.poller.as_fd()
    }
}
