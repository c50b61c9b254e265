//! The progress engine.

mod alarm;

use std::{
    cell::{Cell, RefCell},
    fmt,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    rc::Rc,
    time::{Duration, Instant},
};

use alarm::Alarm;
pub use alarm::WakeHandle;
use ucrux_ucs::sys::{Origin, scheduler_tick};

use crate::{Context, Error, Iface, Md, Result, SetupError, iface::IfaceCore};

/// No scheduler tick has this value, so storing it forces the slow work to run.
const TICK_NOW: u64 = u64::MAX;
/// A worker called this often within one tick is spinning, and reads the clock only at every
/// few calls: the read would be a third of an idle call. A slower caller reads it every time.
const SPINNING: u32 = 64;
const CALLS_PER_CLOCK_READ: u32 = 16;
/// The same for calls that found work, where the read delays whatever follows from that.
const BUSY: u32 = 8;
const MAX_TICK_PERIOD: Duration = Duration::from_millis(100);

/// One thread's progress engine: it drives its interfaces and runs their callbacks.
///
/// Nothing happens between calls to [`progress`](Self::progress), and no thread is started.
/// Dropping the worker closes its interfaces, and runs the last callbacks of unfinished work.
///
/// To sleep, call [`wait`](Self::wait); or [`arm`](Self::arm) it and give its descriptor to an
/// event loop.
pub struct Worker(Rc<WorkerCore>);

pub(crate) struct WorkerCore {
    /// Closed interfaces stay until their last callbacks have run.
    ifaces: RefCell<Vec<Rc<IfaceCore>>>,
    /// Interfaces opened while the list was in use.
    newcomers: RefCell<Vec<Rc<IfaceCore>>>,
    /// Set while user code runs on our behalf, when no driver may be polled or dropped.
    busy: Cell<bool>,
    /// Set while the list lacks a newcomer, or has a closed interface.
    untidy: Cell<bool>,
    closed: Cell<bool>,
    last_tick: Cell<u64>,
    /// The shortest that any interface has asked for, in nanoseconds.
    tick_period: Cell<u64>,
    /// How many have read the clock since the last tick.
    calls_in_tick: Cell<u32>,
    /// Counts down to the call that reads the clock.
    calls_to_clock: Cell<u32>,
    pub(crate) alarm: Alarm,
    pub(crate) origin: Origin,
}

impl Worker {
    /// A worker with no interfaces.
    pub fn new(#[allow(unused_variables)] context: &Context) -> Result<Self, SetupError> {
        Ok(Self(Rc::new(WorkerCore {
            ifaces: RefCell::default(),
            newcomers: RefCell::default(),
            busy: Cell::new(false),
            untidy: Cell::new(false),
            closed: Cell::new(false),
            last_tick: Cell::new(TICK_NOW),
            tick_period: Cell::new(MAX_TICK_PERIOD.as_nanos() as u64),
            calls_in_tick: Cell::new(0),
            calls_to_clock: Cell::new(1),
            alarm: Alarm::new()?,
            origin: Origin::current(),
        })))
    }

    /// Opens an interface on `md`.
    pub fn open_iface(&self, md: &Md) -> Result<Iface, SetupError> {
        let iface = Iface::open(&self.0, md)?;
        let period = iface.core().driver()?.tick_period().min(MAX_TICK_PERIOD);
        (self.0.tick_period).update(|least| least.min(period.as_nanos() as u64));
        self.0.newcomers.borrow_mut().push(Rc::clone(iface.core()));
        self.0.tidy_soon();
        Ok(iface)
    }

    /// Receives, completes, runs pending requests and notices dead peers. Returns how many things
    /// happened; inside a callback it does nothing and returns zero.
    ///
    /// If a callback panics, the panic passes through and the worker stays usable.
    #[inline]
    pub fn progress(&self) -> usize {
        let Some(progress) = self.begin_progress() else {
            return 0;
        };
        let work = progress.poll();
        work + progress.tick(work)
    }

    /// Whether one of its callbacks is running.
    pub fn is_in_callback(&self) -> bool {
        self.0.busy.get()
    }

    /// Starts a progress call that a higher layer adds its own work to; `None` inside a callback.
    #[inline(always)]
    #[doc(hidden)]
    pub fn begin_progress(&self) -> Option<Progress<'_>> {
        self.0.enter()
    }

    /// Prepares the descriptor to become readable at the next event. Call it last before sleeping,
    /// and call [`progress`](Self::progress) after waking. A wake-up may find nothing to do.
    ///
    /// # Errors
    ///
    /// `Busy` if there is work or a wake-up already, or inside a callback: do not sleep.
    pub fn arm(&self) -> Result<()> {
        self.arm_until(None)
    }

    /// Like [`arm`](Self::arm), and the descriptor also becomes readable at `deadline`.
    pub fn arm_until(&self, mut deadline: Option<Instant>) -> Result<()> {
        let core = &*self.0;
        if core.busy.get() || core.untidy.get() || core.alarm.take_wake() {
            return Err(Error::Busy);
        }
        core.last_tick.set(TICK_NOW);
        core.calls_to_clock.set(1);
        for iface in core.ifaces.borrow().iter() {
            deadline = deadline.into_iter().chain(iface.arm()?).min();
        }
        core.alarm.set_deadline(deadline)
    }

    /// Sleeps until there may be work, a [`WakeHandle`] is used, or `timeout` passes. It runs no
    /// callbacks, so call [`progress`](Self::progress) next.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        match self.arm() {
            Ok(()) => self.0.alarm.sleep(timeout),
            Err(Error::Busy) => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// Makes the worker's sleep end whenever `descriptor` is readable. Call
    /// [`unwatch`](Self::unwatch) before closing it.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if it is watched already, or cannot be polled, like a plain file.
    pub fn watch(&self, descriptor: BorrowedFd<'_>) -> Result<()> {
        self.0.alarm.watch(descriptor)
    }

    /// Undoes [`watch`](Self::watch).
    pub fn unwatch(&self, descriptor: BorrowedFd<'_>) {
        self.0.alarm.unwatch(descriptor);
    }

    /// Does now what dropping it would.
    #[doc(hidden)]
    pub fn close(&self) {
        let core = &self.0;
        let _section = core.enter();
        core.closed.set(true);
        core.ifaces.borrow().iter().for_each(|iface| iface.close());
        core.tidy_soon();
    }

    /// A handle with which any thread can wake this worker.
    pub fn wake_handle(&self) -> WakeHandle {
        self.0.alarm.wake_handle()
    }
}

/// A progress call that is under way. Until it is dropped, no other starts.
#[doc(hidden)]
pub struct Progress<'a>(&'a WorkerCore);

impl Progress<'_> {
    /// Polls every interface, and returns how many things happened.
    #[inline(always)]
    pub fn poll(&self) -> usize {
        self.0.poll()
    }

    /// Does the slow work if it is due, after a poll that found `work`.
    #[inline(always)]
    pub fn tick(&self, work: usize) -> usize {
        let left = self.0.calls_to_clock.get().wrapping_sub(1);
        self.0.calls_to_clock.set(left);
        if left == 0 {
            self.0.tick_if_due(work)
        } else {
            0
        }
    }
}

impl Drop for Progress<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.busy.set(false);
        if self.0.untidy.get() {
            self.0.tidy();
        }
    }
}

impl fmt::Debug for Progress<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Progress")
    }
}

impl WorkerCore {
    #[inline(never)]
    fn tick_if_due(&self, work: usize) -> usize {
        self.calls_to_clock.set(1);
        let tick = scheduler_tick();
        if tick.wrapping_sub(self.last_tick.get()) > self.tick_period.get() {
            self.last_tick.set(tick);
            self.calls_in_tick.set(0);
            return self.tick();
        }
        self.calls_in_tick.update(|calls| calls.saturating_add(1));
        if self.calls_in_tick.get() >= if work == 0 { SPINNING } else { BUSY } {
            self.calls_to_clock.set(CALLS_PER_CLOCK_READ);
        }
        0
    }

    #[inline(always)]
    fn poll(&self) -> usize {
        let mut work = 0;
        // SAFETY: only `tidy` changes the list, and it does not run while the worker is busy.
        #[allow(unsafe_code)]
        for iface in unsafe { &*self.ifaces.as_ptr() } {
            work += iface.progress();
        }
        work
    }

    /// Polls afterwards, so that whatever the slow work finds is reported by the same call.
    #[cold]
    fn tick(&self) -> usize {
        let now = Instant::now();
        let work: usize = self
            .ifaces
            .borrow()
            .iter()
            .map(|iface| iface.tick(now))
            .sum();
        work + self.poll()
    }

    /// Marks a stretch in which user code runs. Interfaces closed inside are torn down at its end.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Option<Progress<'_>> {
        (!self.busy.replace(true)).then(|| Progress(self))
    }

    /// Brings the list of interfaces up to date, as soon as that is safe.
    pub(crate) fn tidy_soon(&self) {
        self.untidy.set(true);
        drop(self.enter());
    }

    #[cold]
    fn tidy(&self) {
        self.busy.set(true);
        let _leave = scopeguard::guard((), |()| self.busy.set(false));
        // The last callbacks may close more interfaces, or queue more last callbacks.
        loop {
            let mut ifaces = self.ifaces.take();
            ifaces.append(&mut self.newcomers.borrow_mut());
            self.ifaces.replace(ifaces.clone());
            if self.closed.get() {
                ifaces.iter().for_each(|iface| iface.close());
            }
            ifaces.retain(|iface| iface.is_closed());
            ifaces.iter().for_each(|iface| iface.drop_driver());
            self.ifaces
                .borrow_mut()
                .retain(|iface| !iface.is_finished());
            let untidy = self.ifaces.borrow().iter().any(|iface| iface.is_closed());
            self.untidy
                .set(untidy || !self.newcomers.borrow().is_empty());
            // No progress call is coming for a dropped worker. A second panic would abort.
            if !untidy || !self.closed.get() || std::thread::panicking() {
                return;
            }
            self.poll();
        }
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        let core = &self.0;
        if core.origin.is_inherited() {
            return std::mem::forget(Rc::clone(core));
        }
        self.close();
    }
}

/// The descriptor that [`Worker::arm`] prepares. Only poll it for reading.
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.alarm.as_fd()
    }
}

impl AsRawFd for Worker {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ifaces = self.0.ifaces.borrow().len();
        f.debug_struct("Worker").field("ifaces", &ifaces).finish()
    }
}
