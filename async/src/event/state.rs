//! One event: its state, its waiters and its callbacks.

use std::{
    collections::VecDeque,
    fmt, future, mem,
    panic::{self, AssertUnwindSafe},
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, Ordering},
    },
    task::{Poll, Waker},
    thread::{self, ThreadId},
    time::Duration,
};

use super::handler::{Held, Registry};
use ucrux_ucs::{Error, Result, lock};

/// How far an [`Event`] has come. It only moves forward.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum State {
    /// The work waits for its turn.
    Queued,
    /// The work has started.
    Submitted,
    /// The work is over, with success or an error.
    Complete,
}

/// The progress of one piece of work, which yields a `T`. Clones are the same event, and dropping
/// them all stops neither the work nor the callbacks.
///
/// An event's callbacks run once each and one at a time: first those for `Submitted`, then those
/// for `Complete`, each kind in the order of registration. Work that fails before it starts still
/// passes through both states. A callback that panics is logged, and the others run.
pub struct Event<T>(Arc<Shared<T>>);

/// Moves one [`Event`] on. Dropping it completes the event with `Canceled` and no value.
pub struct Trigger<T: Send + 'static>(Option<Event<T>>);

type Callback<T> = Box<dyn FnOnce(&Event<T>) + Send>;

struct Shared<T> {
    id: u64,
    /// An event that the user completes has no handler.
    registry: Option<Arc<Registry>>,
    /// The thread that does the work, if only one can.
    thread: Option<ThreadId>,
    /// Taken before the registry's lock, and never held while foreign code runs.
    inner: Mutex<Inner<T>>,
    completed: Condvar,
}

struct Inner<T> {
    state: State,
    result: Option<Result<()>>,
    value: Option<T>,
    /// In the order in which they will run.
    callbacks: VecDeque<(State, Callback<T>)>,
    /// Whether some thread is running callbacks. It will run all that fall due meanwhile.
    dispatching: bool,
    held: bool,
    /// Whether a thread ever slept here, which spares the other events a system call.
    awaited: bool,
    tasks: Vec<Waker>,
}

impl<T> Inner<T> {
    fn has_due(&self) -> bool {
        (self.callbacks.front()).is_some_and(|(state, _)| *state <= self.state)
    }
}

impl<T: Send + 'static> Event<T> {
    /// An event that the user completes. It needs no handler, since the thread that uses the
    /// trigger runs the callbacks.
    pub fn user() -> (Self, Trigger<T>) {
        Self::new(None, None)
    }

    pub(super) fn new(
        registry: Option<Arc<Registry>>,
        thread: Option<ThreadId>,
    ) -> (Self, Trigger<T>) {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let inner = Inner {
            state: State::Queued,
            result: None,
            value: None,
            callbacks: VecDeque::new(),
            dispatching: false,
            held: false,
            awaited: false,
            tasks: Vec::new(),
        };
        let event = Self(Arc::new(Shared {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            registry,
            thread,
            inner: Mutex::new(inner),
            completed: Condvar::new(),
        }));
        (event.clone(), Trigger(Some(event)))
    }

    /// A number that no other event of the process has. An older event's is smaller.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// How far it has come.
    pub fn state(&self) -> State {
        self.lock().state
    }

    /// How it ended, once it is complete.
    pub fn result(&self) -> Option<Result<()>> {
        self.lock().result
    }

    /// Takes the value of a complete event, which a failed one may have too. Only the first caller
    /// gets it.
    pub fn take(&self) -> Option<T> {
        self.lock().value.take()
    }

    /// Sleeps until it is complete. Its callbacks may not have run yet. On the progress thread that
    /// would have to complete it, this gives `Busy` instead, and the work goes on.
    pub fn wait(&self) -> Result<()> {
        loop {
            if let Some(result) = self.wait_timeout(Duration::MAX) {
                return result;
            }
        }
    }

    /// Like [`wait`](Self::wait), but gives `None` after `timeout`. The work goes on.
    pub fn wait_timeout(&self, timeout: Duration) -> Option<Result<()>> {
        let mut inner = self.lock();
        if inner.result.is_none() && self.0.thread == Some(thread::current().id()) {
            return Some(Err(Error::Busy));
        }
        inner.awaited = true;
        let is_running = |inner: &mut Inner<T>| inner.result.is_none();
        let waited = (self.0.completed).wait_timeout_while(inner, timeout, is_running);
        waited.unwrap_or_else(PoisonError::into_inner).0.result
    }

    /// Like [`wait`](Self::wait), for a task on any thread. Dropping the future loses nothing.
    pub async fn completed(&self) -> Result<()> {
        future::poll_fn(|context| {
            let task = context.waker().clone();
            let mut inner = self.lock();
            if inner.result.is_none() && !inner.tasks.iter().any(|it| it.will_wake(&task)) {
                inner.tasks.push(task);
            }
            inner.result.map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }

    /// Runs `callback` when the work has started. If it has, and no earlier callback is still to
    /// finish, that is now and on this thread.
    pub fn on_submitted(&self, callback: impl FnOnce(&Self) + Send + 'static) {
        self.register(State::Submitted, Box::new(callback));
    }

    /// Runs `callback` when the work is over. If it is, and no earlier callback is still to finish,
    /// that is now and on this thread.
    pub fn on_complete(&self, callback: impl FnOnce(&Self) + Send + 'static) {
        self.register(State::Complete, Box::new(callback));
    }

    fn register(&self, state: State, callback: Callback<T>) {
        let mut inner = self.lock();
        let is_in_hand = inner.has_due();
        let place = inner.callbacks.partition_point(|(it, _)| *it <= state);
        inner.callbacks.insert(place, (state, callback));
        if state > inner.state {
            if let Some(registry) = self.0.registry.as_ref().filter(|_| !inner.held) {
                inner.held = registry.hold(self.0.id, self.0.clone());
            }
        } else if !is_in_hand {
            drop(inner);
            self.dispatch();
        }
    }

    fn advance(&self, change: impl FnOnce(&mut Inner<T>)) {
        let mut inner = self.lock();
        change(&mut inner);
        let is_ours = inner.has_due()
            && !(self.0.registry.as_ref())
                .is_some_and(|registry| inner.held && registry.mark_due(self.0.id));
        let (tasks, awaited) = match inner.state {
            State::Complete => (mem::take(&mut inner.tasks), inner.awaited),
            _ => (Vec::new(), false),
        };
        drop(inner);
        if awaited {
            self.0.completed.notify_all();
        }
        tasks.into_iter().for_each(Waker::wake);
        if is_ours {
            self.dispatch();
        }
    }

    /// Runs the callbacks that are due, and returns their number.
    fn dispatch(&self) -> usize {
        let mut inner = self.lock();
        if mem::replace(&mut inner.dispatching, true) {
            return 0;
        }
        let mut count = 0;
        while inner.has_due() {
            let (_, callback) = inner.callbacks.pop_front().expect("one is due");
            drop(inner);
            if panic::catch_unwind(AssertUnwindSafe(|| callback(self))).is_err() {
                tracing::error!("an event's callback panicked");
            }
            count += 1;
            inner = self.lock();
        }
        inner.dispatching = false;
        if inner.callbacks.is_empty()
            && mem::take(&mut inner.held)
            && let Some(registry) = &self.0.registry
        {
            registry.release(self.0.id);
        }
        count
    }

    fn lock(&self) -> MutexGuard<'_, Inner<T>> {
        lock(&self.0.inner)
    }
}

impl<T: Send + 'static> Held for Shared<T> {
    fn dispatch(self: Arc<Self>) -> usize {
        Event(self).dispatch()
    }
}

impl<T: Send + 'static> Trigger<T> {
    /// Says that the work has started. Saying it again changes nothing.
    pub fn submit(&self) {
        if let Some(event) = &self.0 {
            event.advance(|inner| inner.state = State::Submitted);
        }
    }

    /// Says that the work is over, and leaves `value` for [`Event::take`].
    pub fn complete(mut self, result: Result<()>, value: T) {
        self.finish(result, Some(value));
    }

    /// Says that the work failed, and has no value.
    pub fn fail(mut self, error: Error) {
        self.finish(Err(error), None);
    }

    fn finish(&mut self, result: Result<()>, value: Option<T>) {
        if let Some(event) = self.0.take() {
            event.advance(|inner| {
                (inner.state, inner.result, inner.value) = (State::Complete, Some(result), value);
            });
        }
    }
}

impl<T: Send + 'static> Drop for Trigger<T> {
    fn drop(&mut self) {
        self.finish(Err(Error::Canceled), None);
    }
}

impl<T> Clone for Event<T> {
    fn clone(&self) -> Self {
        Self(Arc::clone(&self.0))
    }
}

impl<T> fmt::Debug for Event<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let state = lock(&self.0.inner).state;
        f.debug_tuple("Event").field(&state).finish()
    }
}

impl<T: Send + 'static> fmt::Debug for Trigger<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Trigger").finish_non_exhaustive()
    }
}
