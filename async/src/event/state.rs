//! One event: its state, its waiters and its callbacks.

use std::{
    collections::VecDeque,
    fmt, future, mem,
    panic::{self, AssertUnwindSafe},
    pin::Pin,
    sync::{
        Arc, Condvar, Mutex, MutexGuard, PoisonError,
        atomic::{AtomicU64, AtomicUsize, Ordering},
    },
    task::{Context, Poll, Waker, ready},
    thread::{self, ThreadId},
    time::Duration,
};

use smallvec::SmallVec;
use ucrux_ucs::{Error, Result, lock};

use super::handler::{Held, Registry};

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

/// The progress of one piece of work, which yields a `T`. Clones are the same event. Awaiting it gives
/// the value or the error; after an error, [`take`](Self::take) may still have a value.
///
/// Dropping all clones stops neither the work nor the callbacks. A receive or an accept is the
/// exception, if it has no callback and nobody has seen its end: it is withdrawn, and its message or
/// client goes to the next.
///
/// An event's callbacks run once each and one at a time: first those for `Submitted`, then those
/// for `Complete`, each kind in the order of registration. Work that fails before it starts still
/// passes through both states. A callback that panics is logged, and the others run.
pub struct Event<T>(Arc<Shared<T>>);

/// Moves one [`Event`] on. Dropping it completes the event with `Canceled` and no value.
pub struct Trigger<T: Send + 'static>(pub(super) Option<Arc<Shared<T>>>);

type Callback<T> = Box<dyn FnOnce(&Event<T>) + Send>;

/// Hears of each event that was dropped with no callback, before anybody saw its end.
pub(crate) trait Abandon<T>: Send + Sync {
    /// `value` is there if the event was complete.
    fn abandon(&self, id: u64, value: Option<T>);
}

/// Where events belong. One that the user completes has none of this.
pub(crate) struct Home<T> {
    pub(super) registry: Option<Arc<Registry>>,
    /// The thread that does the work, if only one can.
    pub(crate) thread: Option<ThreadId>,
    pub(crate) on_abandon: Option<Arc<dyn Abandon<T>>>,
}

pub(super) struct Shared<T> {
    id: u64,
    home: Home<T>,
    /// How many [`Event`]s there are.
    handles: AtomicUsize,
    /// Taken before the registry's lock, and never held while foreign code runs.
    inner: Mutex<Inner<T>>,
    completed: Condvar,
    /// Where the handler's thread sleeps while this is the oldest event, with the registry's lock.
    wakes_handler: Condvar,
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
    /// Whether its value is spoken for: its end was seen, a callback gets it, or it is to be discarded.
    is_claimed: bool,
    tasks: SmallVec<[Waker; 1]>,
}

impl<T> Inner<T> {
    fn new() -> Self {
        Self {
            state: State::Queued,
            result: None,
            value: None,
            callbacks: VecDeque::new(),
            dispatching: false,
            held: false,
            awaited: false,
            is_claimed: false,
            tasks: SmallVec::new(),
        }
    }

    fn show_result(&mut self) -> Option<Result<()>> {
        self.is_claimed |= self.result.is_some();
        self.result
    }

    fn has_due(&self) -> bool {
        (self.callbacks.front()).is_some_and(|(state, _)| *state <= self.state)
    }
}

fn next_id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    NEXT.fetch_add(1, Ordering::Relaxed)
}

impl<T: Send + 'static> Home<T> {
    pub(super) fn new(registry: Option<Arc<Registry>>) -> Self {
        Self {
            registry,
            thread: None,
            on_abandon: None,
        }
    }

    /// An event that is queued.
    pub(crate) fn event(&self) -> (Event<T>, Trigger<T>) {
        let shared = Arc::new(Shared {
            id: next_id(),
            home: Self {
                registry: self.registry.clone(),
                thread: self.thread,
                on_abandon: self.on_abandon.clone(),
            },
            handles: AtomicUsize::new(0),
            inner: Mutex::new(Inner::new()),
            completed: Condvar::new(),
            wakes_handler: Condvar::new(),
        });
        shared.into_pair()
    }
}

impl<T: Send + 'static> Event<T> {
    /// An event that the user completes. It needs no handler, since the thread that uses the
    /// trigger runs the callbacks.
    pub fn user() -> (Self, Trigger<T>) {
        Home::new(None).event()
    }

    /// A number that no other event of the process has. An older event's is smaller.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// How far it has come.
    pub fn state(&self) -> State {
        let mut inner = self.lock();
        inner.show_result();
        inner.state
    }

    /// How it ended, once it is complete.
    pub fn result(&self) -> Option<Result<()>> {
        self.lock().show_result()
    }

    /// Takes the value of a complete event, which a failed one may have too. Only the first caller
    /// gets it.
    pub fn take(&self) -> Option<T> {
        let mut inner = self.lock();
        inner.show_result();
        inner.value.take()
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
        if inner.result.is_none() && self.0.home.thread == Some(thread::current().id()) {
            return Some(Err(Error::Busy));
        }
        inner.awaited = true;
        let is_running = |inner: &mut Inner<T>| inner.result.is_none();
        let waited = (self.0.completed).wait_timeout_while(inner, timeout, is_running);
        waited
            .unwrap_or_else(PoisonError::into_inner)
            .0
            .show_result()
    }

    /// Like [`wait`](Self::wait), for a task on any thread. Dropping the future loses nothing.
    pub async fn completed(&self) -> Result<()> {
        future::poll_fn(|context| self.poll_completed(context)).await
    }

    /// A task whose events are all complete still yields now and then, as on tokio's own sockets.
    pub(crate) fn poll_completed(&self, context: &mut Context<'_>) -> Poll<Result<()>> {
        #[cfg(feature = "tokio")]
        let budget = ready!(tokio::task::coop::poll_proceed(context));
        let result = ready!(self.poll_result(context));
        #[cfg(feature = "tokio")]
        budget.made_progress();
        Poll::Ready(result)
    }

    fn poll_result(&self, context: &Context<'_>) -> Poll<Result<()>> {
        if let Some(result) = self.result() {
            return Poll::Ready(result);
        }
        let task = context.waker().clone();
        let mut inner = self.lock();
        if inner.result.is_none() && !inner.tasks.iter().any(|it| it.will_wake(&task)) {
            inner.tasks.push(task);
        }
        inner.show_result().map_or(Poll::Pending, Poll::Ready)
    }

    /// Has its value dropped with it, rather than go to another.
    pub(crate) fn discard_on_drop(&self) {
        self.lock().is_claimed = true;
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
        inner.is_claimed = true;
        if state > inner.state {
            if let Some(registry) = self.0.home.registry.as_ref().filter(|_| !inner.held) {
                inner.held = registry.hold(self.0.clone());
            }
        } else if !is_in_hand {
            drop(inner);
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
            && let Some(registry) = &self.0.home.registry
        {
            registry.release(self.0.id);
        }
        count
    }

    fn lock(&self) -> MutexGuard<'_, Inner<T>> {
        lock(&self.0.inner)
    }
}

impl<T> Shared<T> {
    fn handle(self: &Arc<Self>) -> Event<T> {
        self.handles.fetch_add(1, Ordering::Relaxed);
        Event(Arc::clone(self))
    }

    fn is_dropped(&self, inner: &Inner<T>) -> bool {
        self.handles.load(Ordering::Acquire) == 0 && inner.callbacks.is_empty()
    }
}

impl<T: Send + 'static> Shared<T> {
    pub(super) fn into_pair(self: Arc<Self>) -> (Event<T>, Trigger<T>) {
        (self.handle(), Trigger(Some(self)))
    }

    /// Makes it a new event.
    pub(super) fn reset(&mut self) {
        (self.id, self.inner) = (next_id(), Mutex::new(Inner::new()));
    }

    /// Gives `value` back if the event is abandoned.
    pub(super) fn finish(self: &Arc<Self>, result: Result<()>, mut value: Option<T>) -> Option<T> {
        let mut inner = lock(&self.inner);
        (inner.state, inner.result) = (State::Complete, Some(result));
        if !self.is_dropped(&inner) {
            inner.value = value.take();
        }
        let (tasks, awaited, is_claimed) =
            (mem::take(&mut inner.tasks), inner.awaited, inner.is_claimed);
        let is_ours = self.hand_over_due(inner);
        if awaited {
            self.completed.notify_all();
        }
        tasks.into_iter().for_each(Waker::wake);
        if is_ours {
            self.handle().dispatch();
        }
        value.filter(|_| !is_claimed)
    }

    /// Tells the handler of callbacks that are due. Returns true if the caller must run them instead.
    fn hand_over_due(&self, inner: MutexGuard<'_, Inner<T>>) -> bool {
        let registry = self.home.registry.as_ref().filter(|_| inner.held);
        inner.has_due() && !registry.is_some_and(|it| it.mark_due(self.id))
    }
}

impl<T: Send + 'static> Held for Shared<T> {
    fn id(&self) -> u64 {
        self.id
    }

    fn dispatch(self: Arc<Self>) -> usize {
        self.handle().dispatch()
    }

    fn has_callbacks(&self) -> bool {
        !lock(&self.inner).callbacks.is_empty()
    }

    fn wakes_handler(&self) -> &Condvar {
        &self.wakes_handler
    }
}

impl<T: Send + 'static> Trigger<T> {
    /// Says that the work has started. Saying it again changes nothing.
    pub fn submit(&self) {
        if let Some(event) = &self.0 {
            let mut inner = lock(&event.inner);
            inner.state = State::Submitted;
            if event.hand_over_due(inner) {
                event.handle().dispatch();
            }
        }
    }

    /// Says that the work is over, and leaves `value` for [`Event::take`].
    pub fn complete(self, result: Result<()>, value: T) {
        self.offer(result, value);
    }

    /// Like [`complete`](Self::complete), and gives `value` back if the event is abandoned.
    pub(crate) fn offer(mut self, result: Result<()>, value: T) -> Option<T> {
        self.0.take()?.finish(result, Some(value))
    }

    /// Says that the work failed, and has no value.
    pub fn fail(mut self, error: Error) {
        self.0.take().and_then(|it| it.finish(Err(error), None));
    }

    pub(crate) fn id(&self) -> u64 {
        self.0.as_ref().map_or(0, |it| it.id)
    }

    /// Whether the event was dropped, and its owner [told](Abandon) to undo the work.
    pub(crate) fn is_abandoned(&self) -> bool {
        self.0.as_ref().is_some_and(|it| {
            let inner = lock(&it.inner);
            it.is_dropped(&inner) && !inner.is_claimed
        })
    }

    /// Whether anybody can still hear of the event.
    pub(crate) fn is_wanted(&self) -> bool {
        (self.0.as_ref()).is_some_and(|it| !it.is_dropped(&lock(&it.inner)))
    }
}

impl<T: Send + 'static> Drop for Trigger<T> {
    fn drop(&mut self) {
        (self.0.take()).and_then(|it| it.finish(Err(Error::Canceled), None));
    }
}

/// It gives `Canceled` if a clone has taken the value.
impl<T: Send + 'static> Future for Event<T> {
    type Output = Result<T>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<T>> {
        ready!(self.poll_completed(context))?;
        Poll::Ready(self.take().ok_or(Error::Canceled))
    }
}

impl<T> Clone for Event<T> {
    fn clone(&self) -> Self {
        self.0.handle()
    }
}

impl<T> Drop for Event<T> {
    fn drop(&mut self) {
        if self.0.handles.fetch_sub(1, Ordering::AcqRel) > 1 {
            return;
        }
        let mut inner = lock(&self.0.inner);
        // A callback gets a new handle, whose drop comes here again.
        if !self.0.is_dropped(&inner) {
            return;
        }
        let (value, is_claimed) = (inner.value.take(), inner.is_claimed);
        drop(inner);
        if let Some(owner) = self.0.home.on_abandon.as_ref().filter(|_| !is_claimed) {
            owner.abandon(self.0.id, value);
        }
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
