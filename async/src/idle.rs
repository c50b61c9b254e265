//! The ways to wait for an armed worker's descriptor.

use std::{
    io,
    os::fd::{AsFd, BorrowedFd},
    pin::pin,
    sync::{
        Arc, Condvar, Mutex, PoisonError,
        atomic::{AtomicU8, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    thread::{self, JoinHandle},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use ucrux_ucp::{SetupError, WakeHandle, Worker};
use ucrux_ucs::{lock, sys::Origin};

/// What [`AsyncWorker::run`](crate::AsyncWorker::run) does when there is no work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Idle {
    /// Yields to the executor and polls again: the lowest latency, for a whole core.
    Spin,
    /// Sleeps on any executor, while a thread watches the worker's descriptor.
    Thread,
    /// Sleeps on the worker's descriptor in the current tokio runtime, which must have I/O enabled.
    #[cfg(feature = "tokio")]
    Tokio,
}

/// Sleeps until `descriptor` is readable or `timeout` passes, and tells which.
fn wait_readable(descriptor: BorrowedFd<'_>, timeout: Option<&Timespec>) -> io::Result<bool> {
    let mut watched = [PollFd::new(&descriptor, PollFlags::IN)];
    Ok(rustix::io::retry_on_intr(|| poll(&mut watched, timeout))? > 0)
}

pub(crate) fn cannot_sleep(error: io::Error) -> SetupError {
    SetupError::os("sleep on the worker's descriptor", error)
}

/// Makes `reactor` ready whenever `descriptor` is readable. An edge-triggered one does not report a
/// descriptor that has stayed so since its last wake-up.
pub(crate) fn level_triggered(
    mut reactor: impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    descriptor: impl AsFd,
) -> impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>> {
    move |context| match reactor(context) {
        Poll::Pending => match wait_readable(descriptor.as_fd(), Some(&Timespec::default())) {
            Ok(false) => Poll::Pending,
            outcome => Poll::Ready(outcome.map(drop)),
        },
        ready => ready,
    }
}

/// Registers `descriptor` with the current runtime, for as long as the closure lives.
#[cfg(feature = "tokio")]
#[allow(unsafe_code)]
pub(crate) fn tokio_reactor(
    descriptor: BorrowedFd<'_>,
) -> io::Result<impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>> + use<>> {
    use tokio::io::{Interest, unix::AsyncFd};

    let copy = descriptor.try_clone_to_owned()?;
    // SAFETY: an `OwnedFd` keeps its one descriptor open for as long as it lives.
    let copy = unsafe { AsyncFd::register_with_interest(copy, Interest::READABLE) }?;
    Ok(move |context: &mut Context<'_>| {
        // Readiness may date from before the worker was armed, so only the level counts.
        loop {
            std::task::ready!(copy.poll_read_ready(context))?.clear_ready();
        }
    })
}

/// A thread that wakes a task when a worker's descriptor is readable.
pub(crate) struct Watcher {
    orders: Arc<Orders>,
    worker: WakeHandle,
    thread: Option<JoinHandle<()>>,
    origin: Origin,
}

#[derive(Default)]
struct Orders {
    current: Mutex<Order>,
    changed: Condvar,
}

#[derive(Default)]
struct Order {
    task: Option<Waker>,
    stop: bool,
}

impl Watcher {
    pub(crate) fn start(worker: &Worker) -> io::Result<Self> {
        let descriptor = worker.as_fd().try_clone_to_owned()?;
        let orders = Arc::<Orders>::default();
        let theirs = Arc::clone(&orders);
        let builder = thread::Builder::new().name("ucrux-watcher".into());
        Ok(Self {
            thread: Some(builder.spawn(move || theirs.follow(descriptor.as_fd()))?),
            orders,
            worker: worker.wake_handle(),
            origin: Origin::current(),
        })
    }

    /// Wakes `task` once, as soon as the descriptor is readable.
    pub(crate) fn watch(&self, task: &Waker) {
        let task = task.clone();
        let replaced = lock(&self.orders.current).task.replace(task);
        if replaced.is_none() {
            self.orders.changed.notify_one();
        }
    }
}

impl Orders {
    fn follow(&self, descriptor: BorrowedFd<'_>) {
        loop {
            let is_idle = |order: &mut Order| order.task.is_none() && !order.stop;
            let order = self.changed.wait_while(lock(&self.current), is_idle);
            if order.unwrap_or_else(PoisonError::into_inner).stop {
                return;
            }
            // A failure is just an early wake-up.
            let _ = wait_readable(descriptor, None);
            let task = lock(&self.current).task.take();
            task.into_iter().for_each(Waker::wake);
        }
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        let thread = self.thread.take().expect("present until dropped");
        if self.origin.is_inherited() {
            return std::mem::forget(thread);
        }
        lock(&self.orders.current).stop = true;
        self.orders.changed.notify_one();
        self.worker.wake();
        let _ = thread.join();
    }
}

const AWAKE: u8 = 0;
const WOKEN: u8 = 1;
const ASLEEP: u8 = 2;

/// The waker of [`block_on`]. It makes a system call only if the thread sleeps.
struct Alarm {
    state: AtomicU8,
    worker: WakeHandle,
}

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        if self.state.swap(WOKEN, Ordering::AcqRel) == ASLEEP {
            self.worker.wake();
        }
    }
}

/// Runs a future that arms `worker` before it goes idle, sleeping on its `descriptor` in between.
pub(crate) fn block_on<F: Future>(
    descriptor: BorrowedFd<'_>,
    worker: WakeHandle,
    future: F,
) -> io::Result<F::Output> {
    let alarm = Arc::new(Alarm {
        state: AtomicU8::new(AWAKE),
        worker,
    });
    let waker = Waker::from(Arc::clone(&alarm));
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Ok(output);
        }
        if alarm.state.swap(ASLEEP, Ordering::AcqRel) == AWAKE {
            wait_readable(descriptor, None)?;
        }
        alarm.state.swap(AWAKE, Ordering::AcqRel);
    }
}
