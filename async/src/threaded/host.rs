//! The progress thread, and the inbox through which commands reach it.

use std::{
    cell::Cell,
    mem,
    panic::{self, AssertUnwindSafe},
    sync::{Arc, Condvar, Mutex, PoisonError, mpsc},
    thread::{self, JoinHandle, ThreadId},
};

use slab::Slab;
use ucrux_ucp::{
    Context, Endpoint, Error, Result, SetupError, WakeHandle, Worker, WorkerAddress, WorkerOptions,
};
use ucrux_ucs::lock;

use super::listener::Reception;
use crate::event::{Event, EventHandler, Trigger};

/// With this many commands queued, other threads wait for the progress thread to take them.
const MAX_COMMANDS: usize = 16 << 10;

thread_local! {
    /// No progress thread waits for room, since two that feed each other would wait for good.
    static MAY_WAIT: Cell<bool> = const { Cell::new(true) };
}

/// What only the progress thread touches.
pub(super) struct Host {
    /// Declared first, so that the endpoints find it closed and start nothing.
    pub(super) worker: Worker,
    pub(super) endpoints: Slab<Endpoint>,
    pub(super) listeners: Slab<Reception>,
}

impl Host {
    /// Returns whether there was nothing to do.
    fn progress(&mut self) -> bool {
        let work = self.worker.progress();
        for (_, listener) in &mut self.listeners {
            listener.pair(&mut self.endpoints);
        }
        work == 0
    }
}

/// It gets `Closed` if the worker has stopped, so that it can still give a buffer back.
type Command = Box<dyn FnOnce(Result<&mut Host>) + Send>;

/// What the handles share with the progress thread.
pub(super) struct Inbox {
    queue: Mutex<Queue>,
    has_room: Condvar,
    thread: ThreadId,
    wake: WakeHandle,
    pub(super) address: WorkerAddress,
    pub(super) events: EventHandler,
}

#[derive(Default)]
struct Queue {
    commands: Vec<Command>,
    /// Whether the thread may be sleeping. Only then does a command cost a system call.
    asleep: bool,
    closed: bool,
}

/// Starts the thread, and waits until it has made its worker.
pub(super) fn spawn(
    context: &Context,
    options: WorkerOptions,
) -> Result<(Arc<Inbox>, JoinHandle<()>), SetupError> {
    let events = EventHandler::new(&context.transports().config().read()?);
    let (context, (tell, told)) = (context.clone(), mpsc::channel());
    let main = move || match Worker::with_options(&context, &options) {
        Err(error) => drop(tell.send(Err(error))),
        Ok(worker) => {
            let inbox = Arc::new(Inbox {
                queue: Mutex::default(),
                has_room: Condvar::new(),
                thread: thread::current().id(),
                wake: worker.wake_handle(),
                address: worker.address(),
                events,
            });
            let _ = tell.send(Ok(Arc::clone(&inbox)));
            inbox.serve(Host {
                worker,
                endpoints: Slab::new(),
                listeners: Slab::new(),
            });
        }
    };
    let builder = thread::Builder::new().name("ucrux-progress".into());
    let thread =
        (builder.spawn(main)).map_err(|it| SetupError::os("start a progress thread", it))?;
    let panicked = |_| SetupError::new(Error::Io, "the progress thread panicked while it started");
    Ok((told.recv().map_err(panicked)??, thread))
}

impl Inbox {
    pub(super) fn event<T: Send + 'static>(&self) -> (Event<T>, Trigger<T>) {
        self.events.event_on(self.thread)
    }

    pub(super) fn is_progress_thread(&self) -> bool {
        thread::current().id() == self.thread
    }

    pub(super) fn post(&self, command: impl FnOnce(Result<&mut Host>) + Send + 'static) {
        let command = Box::new(command);
        let is_full = |queue: &mut Queue| {
            queue.commands.len() >= MAX_COMMANDS && !queue.closed && MAY_WAIT.get()
        };
        let queue = self.has_room.wait_while(lock(&self.queue), is_full);
        let mut queue = queue.unwrap_or_else(PoisonError::into_inner);
        if queue.closed {
            drop(queue);
            return command(Err(Error::Closed));
        }
        queue.commands.push(command);
        if mem::take(&mut queue.asleep) {
            drop(queue);
            self.wake.wake();
        }
    }

    /// Refuses further commands. The thread ends after those that it has.
    pub(super) fn close(&self) {
        lock(&self.queue).closed = true;
        self.has_room.notify_all();
        self.wake.wake();
    }

    fn serve(&self, mut host: Host) {
        MAY_WAIT.set(false);
        let _refuse_the_rest = scopeguard::guard((), |()| {
            self.close();
            let rest = mem::take(&mut lock(&self.queue).commands);
            rest.into_iter().for_each(|it| it(Err(Error::Closed)));
        });
        let (mut commands, mut was_idle) = (Vec::new(), false);
        loop {
            let mut queue = lock(&self.queue);
            mem::swap(&mut queue.commands, &mut commands);
            let closed = queue.closed;
            let sleeps = was_idle && commands.is_empty() && !closed;
            queue.asleep = sleeps;
            drop(queue);
            if commands.len() >= MAX_COMMANDS {
                self.has_room.notify_all();
            }
            if sleeps && let Err(error) = host.worker.wait(None) {
                return tracing::error!("the progress thread stops, as it cannot sleep: {error}");
            }
            for command in commands.drain(..) {
                survive(|| command(Ok(&mut host)));
            }
            was_idle = survive(|| host.progress()) == Some(true);
            if closed {
                return;
            }
        }
    }
}

/// A panic in one user's closure must not strand the operations of the others.
fn survive<T>(call: impl FnOnce() -> T) -> Option<T> {
    let outcome = panic::catch_unwind(AssertUnwindSafe(call));
    let report = |_| tracing::error!("a closure panicked on the progress thread");
    outcome.map_err(report).ok()
}
