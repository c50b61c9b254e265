//! Calling a shared worker's progress, from a thread or from a tokio task.

use std::{
    future, io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, mpsc},
    task::{Context, Poll, Wake, Waker},
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use ucrux_ucp::{Error, SetupError, WakeHandle, Worker};

use super::access::{Access, Turn};
use crate::idle::{self, cannot_sleep};

/// How long it polls after its last work. An answer often comes sooner than a sleep would end.
const POLLING_TIME: Duration = Duration::from_micros(50);

/// A sleep that is shorter than this is a gap in steady traffic.
const SHORT_SLEEP: Duration = Duration::from_millis(1);

/// Wakes the driver. Waking its task puts that on the caller's thread, which nearly doubles the rate of
/// steady traffic; but tokio lets no other thread take it from there while the caller computes. So after
/// a longer sleep, it goes through the worker's descriptor.
struct Bell {
    task: Waker,
    worker: WakeHandle,
    asleep_since: Instant,
}

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        match self.asleep_since.elapsed() < SHORT_SLEEP {
            true => self.task.wake_by_ref(),
            false => self.worker.wake(),
        }
    }
}

/// Goes on until the worker is closed. `reactor` is ready when its descriptor is readable, and `pause`
/// lets others run between two turns.
async fn drive<F: Future>(
    (access, worker): (&Access, WakeHandle),
    mut reactor: impl FnMut(&mut Context<'_>) -> Poll<io::Result<()>>,
    pause: impl Fn() -> F,
) -> io::Result<()> {
    let mut last_work = Instant::now();
    loop {
        let turn = future::poll_fn(|context| {
            let now = Instant::now();
            let bell = (now - last_work > POLLING_TIME).then(|| {
                Waker::from(Arc::new(Bell {
                    task: context.waker().clone(),
                    worker: worker.clone(),
                    asleep_since: now,
                }))
            });
            match access.turn(bell.as_ref())? {
                Turn::Armed => reactor(context).map(|it| it.map(|()| Turn::Idle)),
                turn => Poll::Ready(io::Result::Ok(turn)),
            }
        });
        match turn.await? {
            Turn::Busy => last_work = Instant::now(),
            Turn::Idle | Turn::Armed => {}
            Turn::Closed => return Ok(()),
        }
        pause().await;
    }
}

fn report_stop(error: io::Error) {
    tracing::error!("a shared worker has stopped: {}", cannot_sleep(error));
}

fn descriptor_of(worker: &Worker) -> Result<OwnedFd, SetupError> {
    worker.as_fd().try_clone_to_owned().map_err(cannot_sleep)
}

/// Starts a thread, on which `open` makes a worker and `install` puts it in `access`. Gives what that
/// returns.
pub(super) fn on_thread<T: Send + 'static>(
    access: Arc<Access>,
    open: impl FnOnce() -> Result<Worker, SetupError> + Send + 'static,
    install: impl FnOnce(Worker) -> T + Send + 'static,
) -> Result<(T, JoinHandle<()>), SetupError> {
    let (tell, told) = mpsc::channel();
    let main = move || {
        let opened = open().and_then(|worker| Ok((descriptor_of(&worker)?, worker)));
        let (descriptor, worker) = match opened {
            Ok(opened) => opened,
            Err(error) => return drop(tell.send(Err(error))),
        };
        let stop = scopeguard::guard((), |()| access.stop());
        let wake = worker.wake_handle();
        let _ = tell.send(Ok(install(worker)));
        let driving = drive(
            (&access, wake.clone()),
            |_| Poll::Pending,
            async || thread::yield_now(),
        );
        let outcome = idle::block_on(descriptor.as_fd(), wake, driving);
        // Logging runs foreign code, which must not on this thread while others can use the worker.
        drop(stop);
        outcome.flatten().unwrap_or_else(report_stop);
    };
    let builder = thread::Builder::new().name("ucrux-progress".into());
    let thread =
        (builder.spawn(main)).map_err(|it| SetupError::os("start a progress thread", it))?;
    let panicked = |_| SetupError::new(Error::Io, "the progress thread panicked while it started");
    Ok((told.recv().map_err(panicked)??, thread))
}

/// Has `install` put `worker` in `access`, and spawns a task on the current runtime.
#[cfg(feature = "tokio")]
pub(super) fn on_tokio<T>(
    access: Arc<Access>,
    worker: Worker,
    install: impl FnOnce(Worker) -> T,
) -> Result<T, SetupError> {
    let runtime = tokio::runtime::Handle::try_current().map_err(|_| {
        let message = "on_tokio needs a tokio runtime; call it inside one, or use `spawn`";
        SetupError::new(Error::Unsupported, message)
    })?;
    let descriptor = descriptor_of(&worker)?;
    let reactor = idle::tokio_reactor(descriptor.as_fd()).map_err(cannot_sleep)?;
    let (wake, installed) = (worker.wake_handle(), install(worker));
    // It stops also if the runtime ends first, and drops the task.
    let access = scopeguard::guard(access, |it| it.stop());
    runtime.spawn(async move {
        let reactor = idle::level_triggered(reactor, descriptor);
        let driving = drive((&access, wake), reactor, tokio::task::yield_now);
        driving.await.unwrap_or_else(report_stop);
        // Stopping may wait for a transport's last bytes to leave.
        tokio::task::spawn_blocking(|| drop(access));
    });
    Ok(installed)
}
