//! The progress engine.

mod alarm;
mod rest;

use std::{
    cell::{Cell, OnceCell, RefCell},
    fmt,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    rc::Rc,
    time::{Duration, Instant},
};

use alarm::Alarm;
pub use alarm::WakeHandle;
use rest::Rest;
use ucrux_ucs::sys::{Origin, scheduler_tick};

use crate::{
    Context, Error, Iface, Md, Result, SetupError,
    iface::IfaceCore,
    transport::{LoneMessage, Watch},
};

/// No scheduler tick has this value, so storing it forces the slow work to run.
const TICK_NOW: u64 = u64::MAX;
/// A worker called this often without a pause is spinning, and reads the clock only at every
/// few calls: the read would be a third of an idle call. A slower caller reads it every time.
const SPINNING: u32 = 64;
const CALLS_PER_CLOCK_READ: u32 = 32;
/// The same for calls that found work, where the read delays whatever follows from that.
const BUSY: u32 = 8;
/// Slow work that is this many nanoseconds late shows that the worker has stopped spinning.
const LATE: u64 = 20_000_000;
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
    /// Whether it has an interface that is polled in every call, so that no rest can start.
    is_restless: Cell<bool>,
    last_tick: Cell<u64>,
    /// The shortest that any interface has asked for, in nanoseconds.
    tick_period: Cell<u64>,
    /// How many calls have read the clock since the slow work was last late.
    clock_reads: Cell<u32>,
    /// How many more calls do not read the clock.
    calls_to_clock: Cell<u32>,
    on_tick: OnceCell<Box<dyn Fn(Instant)>>,
    pub(crate) rest: Rest,
    pub(crate) watch: Watch,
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
            is_restless: Cell::new(false),
            last_tick: Cell::new(TICK_NOW),
            tick_period: Cell::new(MAX_TICK_PERIOD.as_nanos() as u64),
            clock_reads: Cell::new(0),
            calls_to_clock: Cell::new(0),
            on_tick: OnceCell::new(),
            rest: Rest::default(),
            watch: Watch::new(),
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
        let Some(_section) = self.0.enter() else {
            return 0;
        };
        match self.0.is_restless.get() {
            true => self.0.poll_restless(|message| message.deliver()),
            false => self.0.poll(),
        }
    }

    /// Whether one of its callbacks is running.
    pub fn is_in_callback(&self) -> bool {
        self.0.busy.get()
    }

    /// Starts a progress call that a higher layer adds its own work to; `None` inside a callback.
    /// An interface that its callbacks open or close waits for the next [`progress`](Self::progress).
    #[inline(always)]
    #[doc(hidden)]
    pub fn begin_progress(&self) -> Option<Progress<'_>> {
        (!self.0.busy.replace(true)).then(|| Progress(&self.0))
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
        core.calls_to_clock.set(0);
        core.rest.end();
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
        if core.origin.is_inherited() {
            return;
        }
        let _section = core.enter();
        core.closed.set(true);
        core.ifaces.borrow().iter().for_each(|iface| iface.close());
        core.tidy_soon();
    }

    /// Has the slow work call a higher layer's `handler`, at least ten times a second while the worker is
    /// driven. Only the first call counts.
    #[doc(hidden)]
    pub fn set_tick_handler(&self, handler: impl Fn(Instant) + 'static) {
        let _ = self.0.on_tick.set(Box::new(handler));
    }

    /// A handle with which a higher layer has the next progress call made in full.
    #[doc(hidden)]
    pub fn rest_handle(&self) -> RestHandle {
        RestHandle(Rc::clone(&self.0))
    }

    /// A handle with which any thread can wake this worker.
    pub fn wake_handle(&self) -> WakeHandle {
        self.0.alarm.wake_handle()
    }
}

/// See [`Worker::rest_handle`].
#[doc(hidden)]
pub struct RestHandle(Rc<WorkerCore>);

impl RestHandle {
    /// Makes the next progress call not [resting](Progress::is_resting).
    #[inline]
    pub fn end(&self) {
        self.0.rest.end();
    }

    /// Has the next message [taken alone](Progress::take_message), although one came right before it.
    #[inline]
    pub fn expect_lone_message(&self) {
        self.0.watch.expect_lone_message();
    }
}

impl fmt::Debug for RestHandle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("RestHandle")
    }
}

/// A progress call that is under way. Until it is dropped, no other starts.
#[doc(hidden)]
pub struct Progress<'a>(&'a WorkerCore);

impl Progress<'_> {
    /// Polls every interface, does the slow work if it is due, and returns how many things happened.
    #[inline(always)]
    pub fn poll(&mut self) -> usize {
        self.0.poll()
    }

    /// Whether the worker never rests, so that [`poll_restless`](Self::poll_restless) is faster.
    #[inline(always)]
    pub fn is_restless(&self) -> bool {
        self.0.is_restless.get()
    }

    /// Like [`poll`](Self::poll), and gives `handle` the messages that come alone.
    #[inline(always)]
    pub fn poll_restless(&mut self, handle: impl FnMut(LoneMessage<'_>)) -> usize {
        self.0.rest.forget_call();
        self.0.poll_restless(handle)
    }

    /// Like [`poll`](Self::poll), without the slow work, for which it would read the clock.
    #[cfg(feature = "testing")]
    pub fn poll_without_clock(&mut self) -> usize {
        self.0.poll_ifaces(self.0.rest.finish())
    }

    /// Reads the clock, and tells whether the slow work is due. If so, [`poll`](Self::poll) does it.
    pub fn check_slow_work(&self) -> bool {
        let is_due = self.0.is_due(scheduler_tick());
        if is_due {
            self.0.calls_to_clock.set(0);
            self.0.rest.end();
        }
        is_due
    }

    /// Whether this call need look only at the watched interface. If not, [`poll`](Self::poll).
    #[inline(always)]
    pub fn is_resting(&self) -> bool {
        self.0.is_resting()
    }

    /// Whether the watched interface has nothing.
    #[inline(always)]
    pub fn is_silent(&self) -> bool {
        self.0.watch.is_silent()
    }

    /// Takes the watched interface's next message, if that is likely to be alone.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub fn take_message(&mut self) -> Option<LoneMessage<'_>> {
        // SAFETY: the worker is busy, so only this could poll or tick, and it is borrowed.
        unsafe { self.0.watch.take() }
    }
}

impl Drop for Progress<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.busy.set(false);
    }
}

/// A stretch in which user code runs. Interfaces closed inside are torn down at its end.
pub(crate) struct Section<'a>(&'a WorkerCore);

impl Drop for Section<'_> {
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
    /// The worker must be busy.
    #[inline(always)]
    fn poll(&self) -> usize {
        if self.is_resting()
            && let Some(work) = self.look()
        {
            return work;
        }
        self.poll_fully()
    }

    #[inline(always)]
    fn is_resting(&self) -> bool {
        self.rest.covers_call() || self.rest.can_extend(CALLS_PER_CLOCK_READ) && self.extend_rest()
    }

    /// Goes on resting until the next read of the clock, unless the slow work is due.
    #[cold]
    fn extend_rest(&self) -> bool {
        let goes_on = !self.is_due(scheduler_tick());
        if goes_on {
            self.rest.extend(CALLS_PER_CLOCK_READ);
        }
        goes_on
    }

    #[inline(always)]
    fn is_due(&self, tick: u64) -> bool {
        tick.wrapping_sub(self.last_tick.get()) > self.tick_period.get()
    }

    /// Does the watched interface's share of a progress call, unless it must be polled.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn look(&self) -> Option<usize> {
        if self.watch.is_silent() {
            return Some(0);
        }
        // SAFETY: the worker is busy, so a handler cannot poll, tick or drop a driver.
        unsafe { self.watch.take() }?.deliver();
        Some(1)
    }

    /// Polls the interfaces, does the slow work if it is due, and starts the next rest.
    #[inline(never)]
    fn poll_fully(&self) -> usize {
        let calls = self.rest.finish();
        let mut work = self.poll_ifaces(calls);
        work += self.tick_after(calls, work);
        let mut shortest = u32::MAX;
        for iface in self.ifaces().iter().filter(|it| !self.watch.is_on(it)) {
            match iface.rest.get() {
                0 => return work,
                rest => shortest = shortest.min(rest),
            }
        }
        let calls = shortest.min(self.calls_to_clock.get());
        (self.rest).start(calls, if calls > 0 { shortest - calls } else { 0 });
        work
    }

    /// Polls the interfaces and does the slow work if it is due, with no account of a common rest.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn poll_restless(&self, mut handle: impl FnMut(LoneMessage<'_>)) -> usize {
        let mut work = 0;
        for iface in self.ifaces() {
            let spared = match iface.polls_one.get() {
                // SAFETY: the worker is busy.
                true => unsafe { iface.poll_one(&mut handle) },
                false => self.spare_poll(iface, 1),
            };
            work += spared.unwrap_or_else(|| iface.poll_batch());
        }
        // Storing the count even if it has wrapped makes this one subtraction in memory.
        let (left, is_over) = self.calls_to_clock.get().overflowing_sub(1);
        self.calls_to_clock.set(left);
        if is_over {
            std::hint::cold_path();
            work += self.tick_if_due(work);
        }
        work
    }

    /// `calls` is how many progress calls there were since the last time, counting this one.
    #[inline(always)]
    fn poll_ifaces(&self, calls: u32) -> usize {
        let mut work = 0;
        for iface in self.ifaces() {
            work += match self.spare_poll(iface, calls) {
                Some(work) => work,
                None => iface.poll(),
            };
        }
        work
    }

    /// Does an interface's share of a progress call if it is watched or resting, and needs no poll.
    #[inline(always)]
    fn spare_poll(&self, iface: &IfaceCore, calls: u32) -> Option<usize> {
        match self.watch.is_on(iface) {
            true => self.look(),
            false => iface.rests_for(calls).then_some(0),
        }
    }

    /// Counts `calls`, of which the last did `work`, and does the slow work if it is due.
    #[inline(always)]
    fn tick_after(&self, calls: u32, work: usize) -> usize {
        let Some(left) = self.calls_to_clock.get().checked_sub(calls) else {
            return self.tick_if_due(work);
        };
        self.calls_to_clock.set(left);
        0
    }

    /// The worker must be busy for as long as they are used.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn ifaces(&self) -> &[Rc<IfaceCore>] {
        // SAFETY: only `tidy` changes the list, and it does not start while the worker is busy.
        unsafe { &*self.ifaces.as_ptr() }
    }

    #[inline(always)]
    fn tick_if_due(&self, work: usize) -> usize {
        self.calls_to_clock.set(0);
        let tick = scheduler_tick();
        if self.is_due(tick) {
            if tick.wrapping_sub(self.last_tick.replace(tick)) > self.tick_period.get() + LATE {
                self.clock_reads.set(0);
            }
            return self.tick();
        }
        self.clock_reads.update(|calls| calls.saturating_add(1));
        if self.clock_reads.get() >= if work == 0 { SPINNING } else { BUSY } {
            self.calls_to_clock.set(CALLS_PER_CLOCK_READ - 1);
        }
        0
    }

    /// Polls afterwards, so that whatever the slow work finds is reported by the same call.
    #[cold]
    fn tick(&self) -> usize {
        let now = Instant::now();
        self.on_tick.get().inspect(|handler| handler(now));
        let work: usize = self.ifaces().iter().map(|iface| iface.tick(now)).sum();
        work + self.poll_ifaces(1)
    }

    /// `None` if the worker is busy already.
    #[inline(always)]
    pub(crate) fn enter(&self) -> Option<Section<'_>> {
        (!self.busy.replace(true)).then(|| Section(self))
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
            self.rest.end();
            let is_restless = |it: &Rc<IfaceCore>| it.is_restless.get() && !it.is_closed();
            self.is_restless.set(ifaces.iter().any(is_restless));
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
            self.poll_ifaces(1);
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
