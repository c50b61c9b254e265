//! A worker for tasks: driving it, connecting and receiving.

use std::{
    cell::Cell,
    fmt, future, io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd},
    pin::pin,
    rc::Rc,
    task::{self, Poll},
};

use ucrux_ucp::{
    Buffer, Context, EndpointOptions, Error, ListenerOptions, Operation, PeerId, Selector,
    SetupError, Worker, WorkerAddress, WorkerOptions, WorkerRef,
};

use super::{AsyncEndpoint, AsyncListener, Request, request::Tracker};
use crate::{
    backlog::Backlog,
    idle::{self, Idle, Watcher, cannot_sleep},
};

/// A [`Worker`] whose operations are futures. It and they stay on one thread.
///
/// They advance only while the worker is driven, by [`run`](Self::run),
/// [`run_with`](Self::run_with) or [`block_on`](Self::block_on). Dropping the worker completes them
/// as `Canceled`.
pub struct AsyncWorker {
    /// Declared first, so that it reports its last completions before the tracker closes.
    worker: Worker,
    tracker: Owner,
    driven: Cell<bool>,
}

struct Owner(Rc<Tracker>);

impl Drop for Owner {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// Registers a task to be woken when the worker's descriptor is readable.
type Reactor<'a> = dyn FnMut(&mut task::Context<'_>) -> Poll<io::Result<()>> + 'a;

impl AsyncWorker {
    /// A worker with an interface on each of the context's transports.
    pub fn new(context: &Context) -> Result<Self, SetupError> {
        Self::with_options(context, &WorkerOptions::default())
    }

    /// Like [`new`](Self::new), with queues of chosen sizes. A request that finds its queue full
    /// completes at once, with `NoResource` and its buffer.
    pub fn with_options(context: &Context, options: &WorkerOptions) -> Result<Self, SetupError> {
        let worker = Worker::with_options(context, options)?;
        Ok(Self {
            tracker: Owner(Tracker::new(worker.handle())),
            worker,
            driven: Cell::new(false),
        })
    }

    /// Drives the worker, for all tasks, until `main` ends. To drive it from a task of its own,
    /// pass [`std::future::pending`].
    ///
    /// Dropping the future drops `main` and pauses the worker. It loses nothing else.
    ///
    /// # Errors
    ///
    /// `Busy` if the worker is being driven already. `Unsupported` for `Idle::Thread` under
    /// [`Threading::Single`](ucrux_ucp::Threading::Single). The cause, if the system refuses what
    /// sleeping needs.
    ///
    /// # Panics
    ///
    /// With `Idle::Tokio`, outside a tokio runtime that has I/O enabled.
    pub async fn run<F: Future>(&self, idle: Idle, main: F) -> Result<F::Output, SetupError> {
        match idle {
            Idle::Spin => self.drive(None, main).await,
            Idle::Thread => {
                crate::allow_threads(&self.worker.context(), "Idle::Thread")?;
                let _turn = self.take_turn()?;
                let watcher = Watcher::start(&self.worker).map_err(cannot_sleep)?;
                let mut reactor = |context: &mut task::Context<'_>| {
                    watcher.watch(context.waker());
                    Poll::Pending
                };
                self.turns(Some(&mut reactor), main).await
            }
            #[cfg(feature = "tokio")]
            Idle::Tokio => {
                let reactor = idle::tokio_reactor(self.as_fd()).map_err(cannot_sleep)?;
                self.run_with(reactor, main).await
            }
        }
    }

    /// Like [`run`](Self::run), and sleeps in a reactor of your choice. `poll_readable` must arrange
    /// for the task to be woken when the worker's descriptor next becomes readable. It may be
    /// edge-triggered, and may be `Ready` needlessly.
    pub async fn run_with<F: Future>(
        &self,
        poll_readable: impl FnMut(&mut task::Context<'_>) -> Poll<io::Result<()>>,
        main: F,
    ) -> Result<F::Output, SetupError> {
        let mut reactor = idle::level_triggered(poll_readable, self.as_fd());
        self.drive(Some(&mut reactor), main).await
    }

    /// Like [`run`](Self::run), with no executor: this thread sleeps on the worker's descriptor.
    pub fn block_on<F: Future>(&self, main: F) -> Result<F::Output, SetupError> {
        let mut reactor = |_: &mut task::Context<'_>| Poll::Pending;
        let driven = self.drive(Some(&mut reactor), main);
        idle::block_on(self.as_fd(), self.worker.wake_handle(), driven).map_err(cannot_sleep)?
    }

    fn take_turn(&self) -> Result<impl Drop, SetupError> {
        if self.driven.replace(true) {
            let message = "the worker is being driven already; await its requests directly";
            return Err(SetupError::new(Error::Busy, message));
        }
        Ok(scopeguard::guard((), |()| {
            self.driven.set(false);
            self.worker.take_sleeper();
        }))
    }

    async fn drive<F: Future>(
        &self,
        reactor: Option<&mut Reactor<'_>>,
        main: F,
    ) -> Result<F::Output, SetupError> {
        let _turn = self.take_turn()?;
        self.turns(reactor, main).await
    }

    /// Makes one progress call for each poll, so that the executor's other tasks are not starved.
    async fn turns<F: Future>(
        &self,
        mut reactor: Option<&mut Reactor<'_>>,
        main: F,
    ) -> Result<F::Output, SetupError> {
        let tracker = &self.tracker.0;
        let mut main = pin!(main);
        future::poll_fn(|context| {
            self.worker.take_sleeper();
            let outcome = main.as_mut().poll(context);
            // Also after `main` has ended, since a transport may hold its last messages until then.
            let was_idle = self.worker.progress() + tracker.collect() == 0;
            if !was_idle {
                tracker.wake_observers();
            }
            if outcome.is_ready() {
                return outcome.map(Ok);
            }
            let sleeps = match reactor.as_deref_mut() {
                Some(reactor) if was_idle => self.fall_asleep(reactor, context)?,
                _ => false,
            };
            if !sleeps {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
        .await
    }

    /// Returns false if there is work after all.
    fn fall_asleep(
        &self,
        reactor: &mut Reactor<'_>,
        context: &mut task::Context<'_>,
    ) -> Result<bool, SetupError> {
        match self.worker.arm_for(context.waker()) {
            Err(Error::Busy) => return Ok(false),
            armed => armed?,
        }
        Ok(reactor(context).map_err(cannot_sleep)?.is_pending())
    }

    /// The address to give to peers.
    pub fn address(&self) -> WorkerAddress {
        self.worker.address()
    }

    /// Connects as [`WorkerRef::connect`] does, without waiting.
    pub fn connect(&self, address: &WorkerAddress) -> Result<AsyncEndpoint, SetupError> {
        self.connect_with(address, &EndpointOptions::default())
    }

    /// Like [`connect`](Self::connect), with options.
    pub fn connect_with(
        &self,
        address: &WorkerAddress,
        options: &EndpointOptions,
    ) -> Result<AsyncEndpoint, SetupError> {
        let owner = self.worker.connect_with(address, options)?;
        Ok(AsyncEndpoint::owning(&self.tracker.0, owner))
    }

    /// Connects to a listener as [`Worker::connect_socket`] does, without waiting.
    pub fn connect_socket(
        &self,
        address: SocketAddr,
        options: &EndpointOptions,
    ) -> Result<AsyncEndpoint, SetupError> {
        let owner = self.worker.connect_socket(address, options)?;
        Ok(AsyncEndpoint::owning(&self.tracker.0, owner))
    }

    /// Listens at `address`. Port 0 picks a free port.
    pub fn listen(
        &self,
        address: SocketAddr,
        options: &ListenerOptions,
    ) -> Result<AsyncListener, SetupError> {
        let backlog = Backlog::open(&self.worker, address, options)?;
        let tracker = Rc::clone(&self.tracker.0);
        Ok(AsyncListener { tracker, backlog })
    }

    /// The connection with `peer`, such as the source of a message. This does not keep it open.
    pub fn endpoint(&self, peer: PeerId) -> AsyncEndpoint {
        AsyncEndpoint::new(&self.tracker.0, peer)
    }

    /// Posts a receive now, as [`WorkerRef::recv`] does.
    ///
    /// Dropping the request loses only the buffer. A message that has matched goes to the next
    /// receive, ahead of those that came after it.
    pub fn recv(&self, selector: impl Into<Selector>, buffer: impl Into<Buffer>) -> Request {
        let (selector, buffer) = (selector.into(), buffer.into());
        (self.tracker.0).start_receive(|notify| self.worker.recv(selector, buffer, notify))
    }

    /// Like [`recv`](Self::recv), into a new vector of the message's length. One of more than
    /// `limit` bytes is truncated.
    pub fn recv_vec(&self, selector: impl Into<Selector>, limit: usize) -> Request {
        self.recv(selector, Buffer::up_to(limit))
    }

    /// Does [`WorkerRef::flush`]. Dropping the request loses only its result.
    pub fn flush(&self) -> Request {
        (self.tracker.0).start(Operation::Flush, |notify| Ok(self.worker.flush(notify)?))
    }

    /// Lends the worker for calls that do not wait, such as setting handlers. Whatever they
    /// start wakes the driving task, also through a handle that is kept.
    pub fn with<T>(&self, call: impl FnOnce(&WorkerRef) -> T) -> T {
        call(&self.worker)
    }

    /// Waits until `condition` gives a value. It is tried at first, and then whenever the worker has
    /// done something, so it suits probes and what handlers collect. Dropping the future loses
    /// nothing.
    pub async fn until<T>(&self, mut condition: impl FnMut(&WorkerRef) -> Option<T>) -> T {
        self.tracker.0.until(|| condition(&self.worker)).await
    }
}

/// The descriptor to register for [`AsyncWorker::run_with`]. Only poll it for reading.
impl AsFd for AsyncWorker {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.worker.as_fd()
    }
}

impl fmt::Debug for AsyncWorker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("AsyncWorker")
            .field("address", &self.address())
            .field("requests", &self.tracker.0.requests())
            .finish()
    }
}
