//! The handler: the events that it holds, and its thread.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle},
};

use super::{Event, EventSettings, Home, Trigger};
use ucrux_ucs::{lock, sys::Origin};

/// Runs the callbacks of its events, oldest event first. Dropping it shuts it down.
///
/// It holds an event from the registration of a callback that must wait until none is left. The
/// first such registration starts its thread, unless [`EventSettings::thread`] is off.
///
/// With nothing to do, the thread sleeps on the oldest event that it holds. A younger one that
/// falls due first wakes it too, so an event that never completes delays no other.
pub struct EventHandler {
    pub(super) registry: Arc<Registry>,
    origin: Origin,
}

/// An event of any type.
pub(super) trait Held: Send + Sync {
    fn id(&self) -> u64;

    /// Runs the callbacks that are due, and returns their number.
    fn dispatch(self: Arc<Self>) -> usize;

    fn has_callbacks(&self) -> bool;

    /// What the handler's thread waits on while this is the oldest event.
    fn wakes_handler(&self) -> &Condvar;
}

/// What a pass over the events leaves.
pub(super) struct Pass {
    pub(super) callbacks_run: usize,
    /// The oldest event that still has callbacks.
    pub(super) oldest: Option<Arc<dyn Held>>,
}

pub(super) struct Registry {
    wants_thread: bool,
    pub(super) table: Mutex<Table>,
    /// What the thread waits on while no event has callbacks.
    work: Condvar,
}

#[derive(Default)]
pub(super) struct Table {
    /// By id, and so oldest first.
    held: BTreeMap<u64, Arc<dyn Held>>,
    /// The held events that have a callback to run, so that a pass skips the rest.
    due: BTreeSet<u64>,
    thread: Option<JoinHandle<()>>,
    /// The event that the thread sleeps on.
    pub(super) awaited: Option<Arc<dyn Held>>,
    /// Whether the thread must make another pass before it sleeps.
    is_woken: bool,
    closed: bool,
}

impl EventHandler {
    /// A handler with no events and no thread.
    #[doc(hidden)]
    pub fn new(settings: &EventSettings) -> Self {
        let registry = Registry {
            wants_thread: settings.thread,
            table: Mutex::default(),
            work: Condvar::new(),
        };
        Self {
            registry: Arc::new(registry),
            origin: Origin::current(),
        }
    }

    /// A queued event whose callbacks this handler runs.
    pub fn event<T: Send + 'static>(&self) -> (Event<T>, Trigger<T>) {
        self.home().event()
    }

    pub(crate) fn home<T: Send + 'static>(&self) -> Home<T> {
        Home::new(Some(Arc::clone(&self.registry)))
    }

    /// Runs the callbacks that are due on this thread, and returns their number. It never sleeps.
    pub fn process(&self) -> usize {
        self.registry.pass().callbacks_run
    }

    /// How many events it holds.
    #[doc(hidden)]
    pub fn held(&self) -> usize {
        self.registry.lock().held.len()
    }

    /// Whether its thread has started, and was not shut down.
    #[doc(hidden)]
    pub fn has_thread(&self) -> bool {
        self.registry.lock().thread.is_some()
    }

    /// Wakes the thread, makes one last pass and releases every event. Unless a callback on that
    /// thread calls it, it returns when all that is done.
    ///
    /// No callback is lost: from now on, the thread that moves an event on runs its callbacks.
    pub fn shutdown(&self) {
        // A forked child has no copy of the thread, and the callbacks are the parent's.
        if self.origin.is_inherited() {
            return mem::forget(Arc::clone(&self.registry));
        }
        let mut table = self.registry.lock();
        if mem::replace(&mut table.closed, true) {
            return;
        }
        let thread = table.thread.take();
        self.registry.wake(table);
        match thread {
            None => self.registry.last_pass(),
            Some(thread) if thread.thread().id() == thread::current().id() => {}
            Some(thread) => drop(thread.join()),
        }
    }
}

impl Registry {
    /// Returns false if nothing here would run the event's callbacks.
    pub(super) fn hold(self: &Arc<Self>, event: Arc<dyn Held>) -> bool {
        let mut table = self.lock();
        if table.closed {
            return false;
        }
        if self.wants_thread && table.thread.is_none() {
            let registry = Arc::clone(self);
            let builder = thread::Builder::new().name("ucrux-events".into());
            match builder.spawn(move || registry.serve()) {
                Ok(thread) => table.thread = Some(thread),
                Err(error) => {
                    drop(table);
                    tracing::warn!(
                        "cannot start the event thread: {error}; check `ulimit -u`. \
                         The thread that completes the event will run its callbacks"
                    );
                    return false;
                }
            }
        }
        let id = event.id();
        table.held.insert(id, event);
        if table.awaited.as_ref().is_none_or(|it| it.id() > id) {
            self.wake(table);
        }
        true
    }

    /// Returns false if the last pass may have missed the event.
    pub(super) fn mark_due(&self, id: u64) -> bool {
        let mut table = self.lock();
        if table.closed {
            return false;
        }
        table.due.insert(id);
        self.wake(table);
        true
    }

    /// The caller has the event too, so nothing is destroyed under the lock.
    pub(super) fn release(&self, id: u64) {
        let mut table = self.lock();
        table.held.remove(&id);
        if table.awaited.as_ref().is_none_or(|it| it.id() == id) {
            self.wake(table);
        }
    }

    fn wake(&self, mut table: MutexGuard<'_, Table>) {
        if !mem::replace(&mut table.is_woken, true) {
            self.condition(&table.awaited).notify_one();
        }
    }

    fn condition<'a>(&'a self, event: &'a Option<Arc<dyn Held>>) -> &'a Condvar {
        event.as_ref().map_or(&self.work, |it| it.wakes_handler())
    }

    pub(super) fn pass(&self) -> Pass {
        let mut table = self.lock();
        let due = mem::take(&mut table.due).into_iter();
        let events: Vec<_> = due.filter_map(|it| table.held.get(&it).cloned()).collect();
        drop(table);
        Pass {
            callbacks_run: events.into_iter().map(Held::dispatch).sum(),
            oldest: self.oldest(),
        }
    }

    /// An event whose last callback is running on another thread is held, and has none left.
    fn oldest(&self) -> Option<Arc<dyn Held>> {
        let first_from = |id| Some(Arc::clone(self.lock().held.range(id..).next()?.1));
        std::iter::successors(first_from(0), |it| first_from(it.id() + 1))
            .find(|it| it.has_callbacks())
    }

    fn last_pass(&self) {
        let held = mem::take(&mut self.lock().held);
        for event in held.into_values() {
            event.dispatch();
        }
    }

    fn serve(&self) {
        while self.sleep_on(self.pass().oldest) {}
        self.last_pass();
    }

    /// Returns true when another pass is needed, and false on shutdown.
    fn sleep_on(&self, oldest: Option<Arc<dyn Held>>) -> bool {
        let mut table = self.lock();
        table.awaited.clone_from(&oldest);
        let woken = self.condition(&oldest).wait_while(table, |it| !it.is_woken);
        let mut table = woken.unwrap_or_else(PoisonError::into_inner);
        (table.awaited, table.is_woken) = (None, false);
        !table.closed
    }

    fn lock(&self) -> MutexGuard<'_, Table> {
        lock(&self.table)
    }
}

impl Drop for EventHandler {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl fmt::Debug for EventHandler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("EventHandler")
            .field("held", &self.held())
            .field("has_thread", &self.has_thread())
            .finish()
    }
}
