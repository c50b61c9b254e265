//! The handler: the events that it holds, and its thread.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt, mem,
    sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError},
    thread::{self, JoinHandle, ThreadId},
};

use super::{Event, EventSettings, Trigger};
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
    /// Runs the callbacks that are due, and returns their number.
    fn dispatch(self: Arc<Self>) -> usize;
}

pub(super) struct Registry {
    wants_thread: bool,
    pub(super) table: Mutex<Table>,
    work: Condvar,
}

#[derive(Default)]
pub(super) struct Table {
    /// By id, and so oldest first.
    held: BTreeMap<u64, Arc<dyn Held>>,
    /// The held events that have a callback to run, so that a pass skips the rest.
    due: BTreeSet<u64>,
    thread: Option<JoinHandle<()>>,
    pub(super) asleep: bool,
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
        Event::new(Some(Arc::clone(&self.registry)), None)
    }

    /// Like [`event`](Self::event), for work that only `thread` does.
    pub(crate) fn event_on<T: Send + 'static>(&self, thread: ThreadId) -> (Event<T>, Trigger<T>) {
        Event::new(Some(Arc::clone(&self.registry)), Some(thread))
    }

    /// Runs the callbacks that are due on this thread, and returns their number. It never sleeps.
    pub fn process(&self) -> usize {
        self.registry.pass()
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
        drop(table);
        self.registry.work.notify_one();
        match thread {
            None => self.registry.last_pass(),
            Some(thread) if thread.thread().id() == thread::current().id() => {}
            Some(thread) => drop(thread.join()),
        }
    }
}

impl Registry {
    /// Returns false if nothing here would run the event's callbacks.
    pub(super) fn hold(self: &Arc<Self>, id: u64, event: Arc<dyn Held>) -> bool {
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
        table.held.insert(id, event);
        true
    }

    /// Returns false if the last pass may have missed the event.
    pub(super) fn mark_due(&self, id: u64) -> bool {
        let mut table = self.lock();
        if table.closed {
            return false;
        }
        table.due.insert(id);
        if mem::take(&mut table.asleep) {
            drop(table);
            self.work.notify_one();
        }
        true
    }

    /// The caller has the event too, so nothing is destroyed under the lock.
    pub(super) fn release(&self, id: u64) {
        self.lock().held.remove(&id);
    }

    fn pass(&self) -> usize {
        let mut table = self.lock();
        let due = mem::take(&mut table.due).into_iter();
        let events: Vec<_> = due.filter_map(|it| table.held.get(&it).cloned()).collect();
        drop(table);
        events.into_iter().map(Held::dispatch).sum()
    }

    fn last_pass(&self) {
        let held = mem::take(&mut self.lock().held);
        for event in held.into_values() {
            event.dispatch();
        }
    }

    fn serve(&self) {
        while self.sleep() {
            self.pass();
        }
        self.last_pass();
    }

    /// Returns true when an event is due, and false on shutdown.
    fn sleep(&self) -> bool {
        let is_idle = |table: &mut Table| {
            table.asleep = table.due.is_empty() && !table.closed;
            table.asleep
        };
        let woken = self.work.wait_while(self.lock(), is_idle);
        !woken.unwrap_or_else(PoisonError::into_inner).closed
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
