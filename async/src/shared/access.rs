//! The lock around a shared worker, and the queue of the calls that found it taken.
//!
//! An operation never sleeps on the lock. It tries for a moment, and then leaves a command for the driver.
//! So it may come from a handler, a waker or another worker's callback.
#![allow(unsafe_code)]

use std::{
    cell::Cell,
    hint, mem,
    ops::{Deref, DerefMut},
    panic::{self, AssertUnwindSafe},
    ptr,
    sync::{
        Mutex, MutexGuard, TryLockError,
        atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
    },
    task::Waker,
};

use ucrux_ucp::{Error, Result};
use ucrux_ucs::{lock, sys::Generation};

use super::host::Host;

/// How often a call tries the lock: for some microseconds, which outlasts a usual progress call.
const ATTEMPTS: usize = 256;

/// It gets `Closed` if the worker has stopped, so that it can still give a buffer back.
type Command = Box<dyn FnOnce(Result<&mut Host>) + Send>;

thread_local! {
    /// How many workers' locks this thread has. Its address names the thread.
    static LOCKS_HELD: Cell<usize> = const { Cell::new(0) };
}

pub(super) struct Access {
    slot: Mutex<Slot>,
    /// The thread that has the lock, or zero.
    holder: AtomicUsize,
    queue: Mutex<Queue>,
    /// Whether the queue has commands or is closed. A call then goes there too, to keep its order.
    must_queue: AtomicBool,
    /// A forked child has neither the worker's memory nor the threads that hold the locks.
    generation: Generation,
}

#[derive(Default)]
pub(super) struct Slot {
    /// `None` once stopped.
    host: Option<Host>,
    /// Whether a call has entered since the driver last did.
    was_used: bool,
}

// SAFETY: a host is not `Send` for its `Rc`s, all clones of which are inside it, and are used only under
// the lock; a transport's driver promises that too. The exception is what `WorkerHandle::execute` lends to a user's closure, which may keep it in
// a thread-local, or set handlers that are not `Send`. Such closures and handlers run only on the progress
// thread, where no foreign code runs outside the lock until that thread has taken the host out for good.
unsafe impl Send for Slot {}

#[derive(Default)]
struct Queue {
    commands: Vec<Command>,
    /// The driver, while it sleeps.
    sleeper: Option<Waker>,
    is_closed: bool,
}

/// What a turn of the driver has found.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Busy,
    Idle,
    /// The worker's descriptor, or else the waker, tells of the next work.
    Armed,
    Closed,
}

/// The lock, on a host that is there.
pub(super) struct Entered<'a> {
    slot: MutexGuard<'a, Slot>,
    access: &'a Access,
}

fn this_thread() -> usize {
    LOCKS_HELD.with(|count| ptr::from_ref(count).addr())
}

/// Whether this thread is in a handler or a closure of any shared worker.
pub(super) fn is_in_any_worker() -> bool {
    LOCKS_HELD.get() > 0
}

impl Access {
    pub(super) fn new() -> Self {
        Self {
            slot: Mutex::default(),
            holder: AtomicUsize::new(0),
            queue: Mutex::default(),
            must_queue: AtomicBool::new(false),
            generation: Generation::current(),
        }
    }

    pub(super) fn is_inherited(&self) -> bool {
        self.generation.is_inherited()
    }

    pub(super) fn install(&self, host: Host) {
        lock(&self.slot).host = Some(host);
    }

    pub(super) fn is_held_by_this_thread(&self) -> bool {
        self.holder.load(Relaxed) == this_thread()
    }

    fn enter<'a>(&'a self, slot: MutexGuard<'a, Slot>) -> Option<Entered<'a>> {
        slot.host.as_ref()?;
        self.holder.store(this_thread(), Relaxed);
        LOCKS_HELD.set(LOCKS_HELD.get() + 1);
        Some(Entered { slot, access: self })
    }

    fn try_enter(&self) -> Option<Entered<'_>> {
        if self.is_inherited() {
            return None;
        }
        for _ in 0..ATTEMPTS {
            if self.must_queue.load(Relaxed) || self.is_held_by_this_thread() {
                return None;
            }
            match self.slot.try_lock() {
                Ok(slot) => return self.enter(slot),
                Err(TryLockError::Poisoned(slot)) => return self.enter(slot.into_inner()),
                Err(TryLockError::WouldBlock) => hint::spin_loop(),
            }
        }
        None
    }

    /// Runs `call` now, or gives it back if it must be [queued](Self::enqueue).
    pub(super) fn try_call<C, T>(
        &self,
        call: C,
        run: impl FnOnce(C, &mut Host) -> T,
    ) -> Result<T, C> {
        match self.try_enter() {
            Some(host) => Ok(host.call(|host| run(call, host))),
            None => Err(call),
        }
    }

    /// Runs the queued commands and then `call`, after waiting for the lock. No command may need the
    /// progress thread, and this thread must not hold the lock.
    pub(super) fn wait_and_call<T>(&self, call: impl FnOnce(&mut Host) -> T) -> Result<T> {
        let entered = (!self.is_inherited()).then(|| self.enter(lock(&self.slot)));
        let mut host = entered.flatten().ok_or(Error::Closed)?;
        // Whoever queued them has woken the driver, but it may be armed again by now.
        let driver = host.worker.take_sleeper();
        driver.into_iter().for_each(Waker::wake);
        let (_, is_closed) = host.run_commands();
        (!is_closed).then(|| host.call(call)).ok_or(Error::Closed)
    }

    /// Runs `command` now or soon, after this thread's earlier calls; or never, if the worker has stopped.
    pub(super) fn post(&self, command: impl FnOnce(&mut Host) + Send + 'static) {
        if let Err(command) = self.try_call(command, |command, host| command(host)) {
            self.enqueue(|host| host.map(command).unwrap_or(()));
        }
    }

    /// Leaves `command` to the driver.
    pub(super) fn enqueue(&self, command: impl FnOnce(Result<&mut Host>) + Send + 'static) {
        let command = Box::new(command);
        let queue = (!self.is_inherited()).then(|| lock(&self.queue));
        let Some(mut queue) = queue.filter(|it| !it.is_closed) else {
            return command(Err(Error::Closed));
        };
        queue.commands.push(command);
        self.wake_driver(queue);
    }

    /// Refuses further commands. The driver ends after those that it has.
    pub(super) fn close(&self) {
        let mut queue = lock(&self.queue);
        queue.is_closed = true;
        self.wake_driver(queue);
    }

    fn wake_driver(&self, mut queue: MutexGuard<'_, Queue>) {
        self.must_queue.store(true, Relaxed);
        let sleeper = queue.sleeper.take();
        drop(queue);
        sleeper.into_iter().for_each(Waker::wake);
    }

    /// Runs the commands, and makes one progress call. If that finds nothing, it arms the worker for
    /// `sleeper`, should there be one.
    pub(super) fn turn(&self, sleeper: Option<&Waker>) -> Result<Turn> {
        let Some(mut host) = self.enter(lock(&self.slot)) else {
            return Ok(Turn::Closed);
        };
        host.worker.take_sleeper();
        let (commands, is_closed) = host.run_commands();
        let work = commands + survive(|| host.progress()).unwrap_or(1);
        let was_used = mem::take(&mut host.slot.was_used);
        match sleeper {
            _ if is_closed => Ok(Turn::Closed),
            _ if work > 0 || was_used => Ok(Turn::Busy),
            None => Ok(Turn::Idle),
            Some(task) => match host.worker.arm_for(task) {
                Err(Error::Busy) => Ok(Turn::Idle),
                armed => armed.map(|()| self.sleep_on_queue(task)),
            },
        }
    }

    fn sleep_on_queue(&self, task: &Waker) -> Turn {
        let mut queue = lock(&self.queue);
        if self.must_queue.load(Relaxed) {
            return Turn::Idle;
        }
        queue.sleeper = Some(task.clone());
        Turn::Armed
    }

    /// Refuses the commands that are left, and drops the host. Only the driver may call it.
    pub(super) fn stop(&self) {
        if self.is_inherited() {
            return;
        }
        self.close();
        let host = lock(&self.slot).host.take();
        let rest = mem::take(&mut lock(&self.queue).commands);
        drop(host);
        rest.into_iter().for_each(|it| it(Err(Error::Closed)));
    }
}

impl Entered<'_> {
    /// Wakes the driver afterwards, since arming does not cover what the call starts.
    fn call<T>(mut self, call: impl FnOnce(&mut Host) -> T) -> T {
        let driver = self.worker.take_sleeper();
        let _wake = scopeguard::guard(driver, |it| it.into_iter().for_each(Waker::wake));
        self.slot.was_used = true;
        let outcome = call(&mut self);
        self.collect();
        drop(self);
        outcome
    }

    /// Returns how many there were, and whether they were the last.
    fn run_commands(&mut self) -> (usize, bool) {
        if !self.access.must_queue.load(Relaxed) {
            return (0, false);
        }
        let mut queue = lock(&self.access.queue);
        let (commands, is_closed) = (mem::take(&mut queue.commands), queue.is_closed);
        self.access.must_queue.store(is_closed, Relaxed);
        drop(queue);
        let count = commands.len();
        for command in commands {
            survive(|| {
                command(Ok(self));
                self.collect()
            });
        }
        (count, is_closed)
    }
}

impl Deref for Entered<'_> {
    type Target = Host;

    fn deref(&self) -> &Host {
        self.slot.host.as_ref().expect("checked on entering")
    }
}

impl DerefMut for Entered<'_> {
    fn deref_mut(&mut self) -> &mut Host {
        self.slot.host.as_mut().expect("checked on entering")
    }
}

impl Drop for Entered<'_> {
    fn drop(&mut self) {
        self.access.holder.store(0, Relaxed);
        LOCKS_HELD.set(LOCKS_HELD.get() - 1);
    }
}

/// A panic in one user's closure must not strand the operations of the others.
fn survive<T>(call: impl FnOnce() -> T) -> Option<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    let report = |_| tracing::error!("a closure panicked in a shared worker");
    outcome.map_err(report).ok()
}
