//! Sleeping on a completion queue or a counter.
//!
//! Each that has a wait object owns an epoll set of the domain's workers and of an eventfd. A sleeper
//! arms the workers and joins a list; whoever uses the domain next wakes all on that list.

use std::{
    cell::{Cell, RefCell},
    ffi::c_int,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
    rc::{Rc, Weak},
    time::{Duration, Instant},
};

use rustix::event::{EventfdFlags, PollFd, PollFlags, Timespec, epoll, eventfd, poll};

use crate::{
    abi::*,
    c::Out,
    domain::Domain,
    error::{AGAIN, Errno, INVALID, NOT_OFFERED, Result, ensure},
};

/// Threads that wait on the same object can take each other's wake-up, so none sleeps for longer.
const LONGEST_SLEEP: Duration = Duration::from_millis(100);

/// A descriptor that is readable from `raise` until `lower`.
pub(crate) struct Flag(OwnedFd);

impl Flag {
    pub(crate) fn new() -> Result<Self> {
        Ok(Self(eventfd(
            0,
            EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK,
        )?))
    }

    pub(crate) fn raise(&self) {
        // It fails only if it is raised already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub(crate) fn lower(&self) {
        // It fails only if it is lowered already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Flag {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// When a blocking call gives up.
pub(crate) struct Deadline {
    time: Option<Instant>,
    ends_at_signal: bool,
}

impl Deadline {
    /// A negative timeout is none.
    pub(crate) fn after(milliseconds: c_int) -> Self {
        let timeout = milliseconds.try_into().map(Duration::from_millis);
        Self {
            time: timeout.ok().map(|it| Instant::now() + it),
            ends_at_signal: false,
        }
    }

    /// Also gives up when a signal interrupts the sleep, as a queue's reader must.
    pub(crate) fn or_signal(mut self) -> Self {
        self.ends_at_signal = true;
        self
    }

    /// Sleeps until `descriptor` is readable, or for a while. Returns false once time is up.
    pub(crate) fn sleep_on(&self, descriptor: impl AsFd) -> bool {
        let left = self
            .time
            .map(|it| it.saturating_duration_since(Instant::now()));
        let time = left.unwrap_or(LONGEST_SLEEP).min(LONGEST_SLEEP);
        let timeout = Timespec::try_from(time).expect("a short time");
        let slept = poll(
            &mut [PollFd::new(&descriptor, PollFlags::IN)],
            Some(&timeout),
        );
        let is_interrupted = self.ends_at_signal && slept == Err(rustix::io::Errno::INTR);
        !time.is_zero() && !is_interrupted
    }
}

/// Whether an object that is opened with this `wait_obj` can be slept on.
pub(crate) fn is_waitable(kind: u32) -> Result<bool> {
    match kind {
        FI_WAIT_NONE => Ok(false),
        FI_WAIT_UNSPEC | FI_WAIT_FD | FI_WAIT_YIELD => Ok(true),
        _ => Err(NOT_OFFERED),
    }
}

/// Answers a control command about the wait object `descriptor`.
pub(crate) fn query(
    descriptor: Option<BorrowedFd>,
    command: c_int,
    out: Option<Out<c_int>>,
) -> Result {
    let answer = match (command, descriptor) {
        (FI_GETWAIT, Some(descriptor)) => descriptor.as_raw_fd(),
        (FI_GETWAIT, None) => return Err(Errno(libc::ENODATA)),
        (FI_GETWAITOBJ, Some(_)) => FI_WAIT_FD as c_int,
        (FI_GETWAITOBJ, None) => FI_WAIT_NONE as c_int,
        _ => return Err(NOT_OFFERED),
    };
    out.ok_or(INVALID)?.write(answer);
    Ok(())
}

pub(crate) struct Waiter {
    set: OwnedFd,
    wake: Flag,
    is_armed: Cell<bool>,
}

impl Waiter {
    pub(crate) fn new(domain: &Domain, kind: u32) -> Result<Option<Rc<Self>>> {
        if !is_waitable(kind)? {
            return Ok(None);
        }
        let waiter = Rc::new(Self {
            set: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            wake: Flag::new()?,
            is_armed: Cell::new(false),
        });
        waiter.watch(&waiter.wake)?;
        (domain.endpoints.borrow().iter()).try_for_each(|it| waiter.watch(&it.worker))?;
        let mut all = domain.waiters.all.borrow_mut();
        all.retain(|it| it.strong_count() > 0);
        all.push(Rc::downgrade(&waiter));
        Ok(Some(waiter))
    }

    fn watch(&self, descriptor: impl AsFd) -> Result {
        let data = epoll::EventData::new_u64(0);
        Ok(epoll::add(
            &self.set,
            descriptor,
            data,
            epoll::EventFlags::IN,
        )?)
    }

    /// Makes the descriptor readable. It needs no lock.
    pub(crate) fn wake(&self) {
        self.wake.raise();
    }

    /// Prepares the descriptor, under the domain's lock. `FI_EAGAIN` means: do not sleep.
    pub(crate) fn arm(&self, domain: &Domain, is_ready: impl FnOnce() -> bool) -> Result {
        let work = domain.progress();
        let may_sleep =
            !is_ready() && (domain.endpoints.borrow().iter()).all(|it| it.worker.arm().is_ok());
        if work > 0 || !may_sleep {
            domain.waiters.wake_all();
        }
        ensure(may_sleep, AGAIN)?;
        self.wake.lower();
        self.is_armed.set(true);
        domain.waiters.any_armed.set(true);
        Ok(())
    }

    /// Sleeps outside the domain's lock until `is_ready`, and returns false if time runs out first.
    pub(crate) fn block(
        &self,
        domain: &Domain,
        deadline: &Deadline,
        is_ready: impl Fn() -> bool,
    ) -> bool {
        loop {
            let (armed, is_ready) = domain.locked(|| (self.arm(domain, &is_ready), is_ready()));
            if is_ready {
                return true;
            }
            let has_time = match armed {
                Ok(()) => deadline.sleep_on(self),
                Err(_) => deadline.time.is_none_or(|it| Instant::now() < it),
            };
            if !has_time {
                return false;
            }
        }
    }
}

impl AsFd for Waiter {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}

/// A domain's wait objects.
#[derive(Default)]
pub(crate) struct Waiters {
    all: RefCell<Vec<Weak<Waiter>>>,
    pub(crate) any_armed: Cell<bool>,
}

impl Waiters {
    /// Adds a new worker's descriptor to each.
    pub(crate) fn watch(&self, worker: impl AsFd) -> Result {
        let all = self.all.borrow();
        (all.iter().filter_map(Weak::upgrade)).try_for_each(|it| it.watch(&worker))
    }

    #[inline]
    pub(crate) fn wake_all(&self) {
        if self.any_armed.get() {
            self.wake_armed();
        }
    }

    #[cold]
    fn wake_armed(&self) {
        self.any_armed.set(false);
        let all = self.all.borrow();
        let armed = all.iter().filter_map(Weak::upgrade);
        armed
            .filter(|it| it.is_armed.take())
            .for_each(|it| it.wake());
    }
}
