//! Workers: progress, sleep, and the calls that concern all of their peers.

use std::{
    cell::RefCell,
    fmt,
    hint::cold_path,
    mem,
    ops::Deref,
    os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd},
    rc::Rc,
    task::Waker,
    time::{Duration, Instant},
};

use ucrux_ucs::sys::Origin;
use ucrux_uct::{self as uct, Counters, Error, Result, SetupError, WakeHandle};

use crate::{
    Buffer, Callback, Completion, CompletionQueue, Context, Notify, Operation, PeerId, SETTINGS,
    WorkerAddress,
    context::ResourceId,
    dispatch::{Core, Handlers},
    engine::{self, Engine, Shared},
    protocol::{
        Protocol,
        flush::{Covers, Flush},
    },
    quota::{GROWTH_PER_OPERATION, MAX_QUEUE},
    report::{self, Report},
};

/// What a skipped poll counts as. The transports may have something, so the worker is not idle.
const SKIPPED_POLL: usize = 1;

/// How a worker is made.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// How many sends, puts, gets, atomics and flushes may be unfinished. More get `NoResource`. The
    /// default is the most, 268,435,456, past which they get `LimitReached`.
    pub send_queue: usize,
    /// How many receives may be unfinished, with the same default and errors.
    pub receive_queue: usize,
    /// Whether a receive that names a peer stays posted once that peer has closed, as MPI needs. A
    /// peer that is gone before anything was sent to it or heard from it counts as closed.
    pub receives_outlast_close: bool,
    /// Whether a peer's emulated accesses, such as all [by id](crate::Remote::by_id), are refused as
    /// `AccessDenied` until it is [trusted](crate::EndpointRef::set_trusted). Set it where anyone may
    /// connect, and ids can be guessed.
    pub guards_memory: bool,
    /// Whether a stream send from host memory is eager whatever `RNDV_THRESH` says, and so does not wait
    /// for its receive. One of more than half the peer's `EAGER_WINDOW` still does, and so does
    /// any to a peer that is over its `UNEXPECTED_BUDGET`.
    pub eager_streams: bool,
}

impl Default for WorkerOptions {
    fn default() -> Self {
        Self {
            send_queue: MAX_QUEUE,
            receive_queue: MAX_QUEUE,
            receives_outlast_close: false,
            guards_memory: false,
            eager_streams: false,
        }
    }
}

/// One thread's progress engine. It dereferences to a [`WorkerRef`], which has the operations.
///
/// Nothing happens between calls to [`progress`](Self::progress), and no thread is started.
/// Dropping it completes all unfinished operations as `Canceled`, and its peers see an orderly
/// close. To lose nothing, first wait for a [`flush`](WorkerRef::flush).
pub struct Worker {
    handle: WorkerRef,
    pub(crate) transports: uct::Worker,
    origin: Origin,
}

/// A handle to a worker, for callbacks to keep. Once the worker is dropped, operations on it fail.
#[derive(Clone)]
pub struct WorkerRef(pub(crate) Rc<Core>);

impl Worker {
    /// A worker with an interface on each of the context's transports.
    pub fn new(context: &Context) -> Result<Self, SetupError> {
        Self::with_options(context, &WorkerOptions::default())
    }

    /// Like [`new`](Self::new), with queues of chosen sizes.
    pub fn with_options(context: &Context, options: &WorkerOptions) -> Result<Self, SetupError> {
        if !(1..=MAX_QUEUE).contains(&options.send_queue) || options.receive_queue == 0 {
            let message = format!(
                "a worker's send queue holds 1 to {MAX_QUEUE} operations, and its receive queue 1 \
                 or more"
            );
            return Err(SetupError::new(Error::InvalidArgument, message));
        }
        let transports = uct::Worker::new(context.transports())?;
        let core = Core::new(Shared::new(context, &transports, options)?);
        report::last::on_open(&core);
        core.tick(Instant::now());
        let ticked = Rc::downgrade(&core);
        transports
            .set_tick_handler(move |now| ticked.upgrade().into_iter().for_each(|it| it.tick(now)));
        Ok(Self {
            handle: WorkerRef(core),
            transports,
            origin: Origin::current(),
        })
    }

    /// A handle for a callback to keep, which does not keep the worker open.
    pub fn handle(&self) -> WorkerRef {
        self.handle.clone()
    }

    /// Receives, sends what was waiting, completes, and notices dead peers. Returns how many things
    /// happened; inside a callback it does nothing and returns zero. After a receive that took one of
    /// several unexpected messages, it may leave new arrivals for the next call, and then returns at
    /// least one.
    ///
    /// If a callback panics, the panic passes through and the worker stays usable.
    #[inline(always)]
    pub fn progress(&self) -> usize {
        let Some(mut transports) = self.transports.begin_progress() else {
            return 0;
        };
        let (work, is_finished) = self.handle.0.progress_at_rest(&mut transports);
        match is_finished {
            true => work,
            false => {
                cold_path();
                work + match transports.is_restless() {
                    true => self.progress_restless(transports),
                    false => self.progress_fully(transports),
                }
            }
        }
    }

    /// A progress call of a worker that has a card.
    #[inline(never)]
    fn progress_restless(&self, mut transports: uct::Progress<'_>) -> usize {
        let core = &self.handle.0;
        let work = match core.should_skip_poll() && !transports.check_slow_work() {
            true => SKIPPED_POLL,
            false => transports.poll_restless(|message| core.on_lone_message(message)),
        };
        core.finish_progress(work, &Instant::now)
    }

    #[inline(never)]
    fn progress_fully(&self, mut transports: uct::Progress<'_>) -> usize {
        let core = &self.handle.0;
        let work = match core.should_skip_poll() && !transports.check_slow_work() {
            true => SKIPPED_POLL,
            false => transports.poll(),
        };
        core.finish_progress(work, &Instant::now)
    }

    /// Does now what dropping it would. Call it outside progress.
    #[doc(hidden)]
    pub fn close(&self) {
        let core = &self.handle.0;
        // An inherited worker's interfaces keep the core alive, and must not act for the parent.
        if self.origin.is_inherited() || core.engine.borrow().shared.is_closed {
            return;
        }
        self.write_last_report();
        let ifaces = core.enter().shut_down();
        drop((ifaces, core.sockets.take(), core.publisher.take()));
        self.transports.close();
        let _progress = self.transports.begin_progress();
        core.engine.borrow_mut().finish_shutdown();
        drop(core.handlers.replace(Handlers {
            closed: true,
            ..Handlers::default()
        }));
        core.call_back_last();
        // They could not be run, and may hold the worker.
        let unrun = core.engine.borrow_mut().shared.requests.take_due();
        drop(unrun);
    }

    fn write_last_report(&self) {
        let engine = self.handle.0.engine.borrow();
        engine.shared.warnings.summarise();
        report::last::on_close(&engine);
    }

    /// Whether one of its callbacks is running.
    pub fn is_in_callback(&self) -> bool {
        self.transports.is_in_callback()
    }

    /// Like [`progress`](Self::progress) at the time `now`, without the transports' own timers. It
    /// reads no clock, so that a simulation can run on a virtual one. So nothing limits how many
    /// calls in a row skip their poll.
    #[cfg(feature = "testing")]
    pub fn progress_at(&self, now: Instant) -> usize {
        let Some(mut transports) = self.transports.begin_progress() else {
            return 0;
        };
        let core = &self.handle.0;
        let work = match core.should_skip_poll() {
            true => SKIPPED_POLL,
            false => transports.poll_without_clock(),
        };
        core.finish_progress(work, &|| now)
    }

    /// Prepares the descriptor to become readable at the next event. Call it last before sleeping,
    /// and call [`progress`](Self::progress) after waking. A wake-up may find nothing to do.
    ///
    /// # Errors
    ///
    /// `Busy` if there is work or a wake-up already, or inside a callback: do not sleep.
    pub fn arm(&self) -> Result<()> {
        self.transports.arm_until(self.next_deadline()?)
    }

    /// Like [`arm`](Self::arm), and `task` is woken by the next call that leaves work to progress, on
    /// whichever handle. Before calling progress, [take it back](WorkerRef::take_sleeper).
    #[doc(hidden)]
    pub fn arm_for(&self, task: &Waker) -> Result<()> {
        self.arm().map(|()| self.0.set_sleeper(task.clone()))
    }

    /// Sleeps until there may be work, a [`WakeHandle`] is used, or `timeout` passes. It runs no
    /// callbacks, so call [`progress`](Self::progress) next.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<()> {
        let Ok(deadline) = self.next_deadline() else {
            return Ok(());
        };
        let left = deadline.map(|time| time.saturating_duration_since(Instant::now()));
        self.transports.wait(timeout.into_iter().chain(left).min())
    }

    /// Calls [`progress`](Self::progress) until `queue` has a completion, and takes it. It sleeps
    /// while there is no work.
    ///
    /// # Errors
    ///
    /// `TimedOut` once `timeout` has passed, which stops no operation. `Busy` inside a callback.
    pub fn wait_for_completion(
        &self,
        queue: &CompletionQueue,
        timeout: Option<Duration>,
    ) -> Result<Completion> {
        let deadline = timeout.and_then(|timeout| Instant::now().checked_add(timeout));
        if self.is_in_callback() {
            return Err(Error::Busy);
        }
        loop {
            let was_idle = self.progress() == 0;
            if let Some(completion) = queue.pop() {
                return Ok(completion);
            }
            let left = deadline.map(|it| it.saturating_duration_since(Instant::now()));
            if left == Some(Duration::ZERO) {
                return Err(Error::TimedOut);
            }
            if was_idle {
                self.wait(left)?;
            }
        }
    }

    /// A handle with which any thread can wake this worker.
    pub fn wake_handle(&self) -> WakeHandle {
        self.transports.wake_handle()
    }

    fn next_deadline(&self) -> Result<Option<Instant>> {
        let core = &*self.handle.0;
        let sockets = core.sockets.borrow_mut().as_mut().and_then(|it| it.arm());
        let (engine, now) = (core.engine.borrow(), Instant::now());
        let shared = &engine.shared;
        if shared.requests.has_due() {
            return Err(Error::Busy);
        }
        let own = (shared.deferred).next_deadline(now, shared.budget.is_exceeded())?;
        let mut publisher = core.publisher.borrow_mut();
        let report =
            (publisher.as_mut()).and_then(|it| it.before_sleep(now, || report::of_worker(&engine)));
        Ok(own.into_iter().chain(sockets).chain(report).min())
    }
}

impl WorkerRef {
    /// The context that it was made from.
    pub fn context(&self) -> Context {
        self.0.engine.borrow().shared.context.clone()
    }

    /// The address to give to peers.
    pub fn address(&self) -> WorkerAddress {
        self.0.engine.borrow().shared.address.clone()
    }

    /// An address of exactly [`WorkerAddress::COMPACT_LEN`] bytes. It holds the path that reaches
    /// furthest and, if there is room, shared memory; peers learn the others while they connect, and
    /// then use the best.
    pub fn compact_address(&self) -> Result<WorkerAddress, SetupError> {
        let shared = &self.0.engine.borrow().shared;
        let introduces = |id| shared.resource(id).introduces() && !shared.resource(id).is_further;
        let ifaces = ResourceId::present(&shared.ifaces).filter(|it| introduces(it.0));
        shared.address.compact(ifaces.collect())
    }

    /// Calls `handler` once for each peer that fails. Without one, failures are logged.
    pub fn set_error_handler(&self, handler: impl FnMut(PeerId, Error) + 'static) {
        let handler = Rc::new(RefCell::new(handler));
        self.set_handler(|handlers| &mut handlers.error, Some(handler as _));
    }

    /// Calls `handler` once for each peer that closes its connection, or its worker, in good order.
    pub fn set_peer_closed_handler(&self, handler: impl FnMut(PeerId) + 'static) {
        let handler = Rc::new(RefCell::new(handler));
        self.set_handler(|handlers| &mut handlers.peer_closed, Some(handler as _));
    }

    pub(crate) fn set_handler<T>(
        &self,
        slot: impl FnOnce(&mut Handlers) -> &mut T,
        mut handler: T,
    ) {
        let mut handlers = self.0.handlers.borrow_mut();
        if !handlers.closed {
            mem::swap(slot(&mut handlers), &mut handler);
        }
        drop(handlers);
    }

    /// Sets the option `USE_DEVICE_RDMA` for all endpoints, present and future.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` if the environment says otherwise, which then stands.
    pub fn set_use_device_rdma(&self, value: bool) -> Result<(), SetupError> {
        self.set_device_rdma_of(None, value)
    }

    /// Whether new endpoints fetch large messages with a network device's RDMA read.
    pub fn uses_device_rdma(&self) -> bool {
        self.0.engine.borrow().shared.use_device_rdma
    }

    pub(crate) fn set_device_rdma_of(
        &self,
        peer: Option<PeerId>,
        value: bool,
    ) -> Result<(), SetupError> {
        let text = if value { "y" } else { "n" };
        (self.0.config.borrow_mut()).set_option(SETTINGS, "USE_DEVICE_RDMA", text)?;
        let Engine { peers, shared, .. } = &mut *self.0.engine.borrow_mut();
        match peer {
            Some(id) => {
                (peers.get_mut(id).into_iter()).for_each(|it| it.connection.use_device_rdma = value)
            }
            None => {
                shared.use_device_rdma = value;
                peers
                    .iter_mut()
                    .for_each(|it| it.connection.use_device_rdma = value);
            }
        }
        Ok(())
    }

    /// Does [`EndpointRef::flush`](crate::EndpointRef::flush) for every peer, closing ones too, and
    /// completes once, with the first error. It needs no room in the send queue.
    ///
    /// # Errors
    ///
    /// `Closed` once the worker is dropped, `NoResource` if the completion queue is full, and
    /// `OutOfMemory`.
    pub fn flush(&self, notify: Notify) -> Result<()> {
        self.flush_peers(Covers::Everything, notify)
    }

    /// Like [`flush`](Self::flush), with [`EndpointRef::flush_memory`](crate::EndpointRef::flush_memory).
    pub fn flush_memory(&self, notify: Notify) -> Result<()> {
        self.flush_peers(Covers::Memory, notify)
    }

    /// Does a [`flush_memory`](Self::flush_memory) within this call, or returns false.
    #[doc(hidden)]
    pub fn try_flush_memory(&self) -> bool {
        let Engine { peers, shared, .. } = &*self.0.engine.borrow();
        !(shared.is_closed || shared.requests.has_due())
            && peers.iter().all(|it| !it.has_traffic() || it.try_flush())
    }

    fn flush_peers(&self, covers: Covers, notify: Notify) -> Result<()> {
        let mut engine = self.0.enter();
        let Engine { peers, shared, .. } = &mut *engine;
        if shared.is_closed {
            return Err(Error::Closed);
        }
        notify.make_room()?;
        let unfinished: usize = peers.iter().map(|it| it.operations.len()).sum();
        (shared.flush_headroom).ensure(unfinished * GROWTH_PER_OPERATION)?;
        let slot = (shared.requests).acquire(Operation::Flush, Buffer::default(), notify);
        let peers: Vec<_> = peers.iter_mut().filter(|it| it.has_traffic()).collect();
        if peers.is_empty() {
            shared.requests.complete(slot);
            return Ok(());
        }
        let (core, mut left, mut whole) = (Rc::downgrade(&self.0), peers.len(), Some(slot));
        let each = Callback::new(move |part| {
            left -= 1;
            if let Some(whole) = &mut whole {
                whole.completion.result = whole.completion.result.and(part.result);
            }
            if let Some((core, whole)) = core.upgrade().zip(whole.take_if(|_| left == 0)) {
                core.engine.borrow_mut().shared.requests.complete(whole);
            }
        });
        for peer in peers {
            let part =
                (shared.requests).acquire(Operation::Flush, Buffer::default(), each.notify(0));
            let flush = Protocol::Flush(Flush::new(covers, &peer.connection));
            peer.start(engine::Origin::Worker, part, flush, shared);
        }
        Ok(())
    }

    /// The task that has [armed](Worker::arm_for) the worker, unless a call has woken it.
    #[doc(hidden)]
    #[inline]
    pub fn take_sleeper(&self) -> Option<Waker> {
        self.0.take_sleeper()
    }

    /// Whether a peer's operation waits for an answer that has found no room to leave yet.
    #[doc(hidden)]
    pub fn owes_acks(&self) -> bool {
        let engine = self.0.engine.borrow();
        engine.peers.iter().any(|it| it.connection.link.owes_acks())
    }

    /// The worker's counters. As they stand: `peers`, `sends`, `receives`, `requests` and
    /// `unexpected_bytes`. So far: `rendezvous`, `single_copies`, `emulated`, `staged`, `registrations`, `fallbacks`,
    /// `throttled` and `dropped`.
    pub fn counters(&self) -> Counters {
        self.0.engine.borrow().counters()
    }

    /// Its peers, their traffic and what is waiting for what, as `ucrux stat` shows them.
    pub fn report(&self) -> Report {
        report::of_worker(&self.0.engine.borrow())
    }
}

impl Deref for Worker {
    type Target = WorkerRef;

    #[inline]
    fn deref(&self) -> &WorkerRef {
        &self.handle
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        self.close();
    }
}

/// The descriptor that [`Worker::arm`] prepares. Only poll it for reading.
impl AsFd for Worker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.transports.as_fd()
    }
}

impl AsRawFd for Worker {
    fn as_raw_fd(&self) -> RawFd {
        self.as_fd().as_raw_fd()
    }
}

impl fmt::Debug for Worker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Worker").field(&self.address()).finish()
    }
}

impl fmt::Debug for WorkerRef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WorkerRef").field(&self.address()).finish()
    }
}
