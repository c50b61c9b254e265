//! The future of one operation, and the table through which its completion finds it.

use std::{
    cell::{Cell, RefCell},
    fmt, mem,
    pin::Pin,
    rc::Rc,
    task::{Context, Poll, Waker},
};

use slab::Slab;
use ucrux_ucp::{
    Completion, CompletionQueue, Error, Notify, Operation, ReceiveId, Rejected, WorkerRef,
};

/// An operation that has started, and the future of its [`Completion`], which has the result and
/// gives the buffer back, after a refusal too.
///
/// The worker owns the buffer meanwhile, so dropping or forgetting a request is safe. Dropping
/// cancels a receive, and puts back a message that it has matched. Any other operation goes on, and
/// its buffer is freed when it ends.
#[must_use = "the completion has the result and the buffer, and dropping a receive cancels it"]
pub struct Request {
    tracker: Rc<Tracker>,
    /// `None` once it has given its completion.
    slot: Option<usize>,
    receive: Option<ReceiveId>,
}

/// A slot is freed when both its completion has come and its request has gone.
enum Slot {
    Running(Operation, Option<Waker>),
    Abandoned,
    Done(Completion),
}

/// What a worker's futures share with the task that drives it.
pub(super) struct Tracker {
    pub(super) worker: WorkerRef,
    slots: RefCell<Slab<Slot>>,
    /// Unlike a callback it has each completion at once, so a dropped receive is never between the
    /// worker and its slot.
    completions: CompletionQueue,
    /// The tasks that wait for a condition.
    observers: RefCell<Slab<Option<Waker>>>,
    closed: Cell<bool>,
}

impl Tracker {
    pub(super) fn new(worker: WorkerRef) -> Rc<Self> {
        Rc::new(Self {
            worker,
            slots: RefCell::default(),
            completions: CompletionQueue::new(usize::MAX),
            observers: RefCell::default(),
            closed: Cell::new(false),
        })
    }

    /// Moves the completions to their slots, and returns how many there were.
    pub(super) fn collect(&self) -> usize {
        let completions = std::iter::from_fn(|| self.completions.pop());
        (completions.map(|it| finish(&self.slots, it.context as usize, it))).count()
    }

    pub(super) fn start(
        self: &Rc<Self>,
        operation: Operation,
        submit: impl FnOnce(Notify) -> Result<(), Rejected>,
    ) -> Request {
        // A send is fastest on a worker that is awake.
        self.worker.take_sleeper().into_iter().for_each(Waker::wake);
        let slot = (self.slots.borrow_mut()).insert(Slot::Running(operation, None));
        match submit(self.completions.notify(slot as u64)) {
            Err(refusal) => finish(&self.slots, slot, refusal.into_completion(operation)),
            // No driver is coming to collect it.
            Ok(()) if self.closed.get() => drop(self.collect()),
            Ok(()) => {}
        }
        Request {
            tracker: Rc::clone(self),
            slot: Some(slot),
            receive: None,
        }
    }

    pub(super) fn start_receive(
        self: &Rc<Self>,
        post: impl FnOnce(Notify) -> Result<ReceiveId, Rejected>,
    ) -> Request {
        let mut id = None;
        let mut request = self.start(Operation::Receive, |it| post(it).map(|it| id = Some(it)));
        request.receive = id;
        request
    }

    /// Tries `condition` now, and after each progress call in which something happened.
    pub(super) async fn until<T>(&self, mut condition: impl FnMut() -> Option<T>) -> T {
        let key = self.observers.borrow_mut().insert(None);
        let _leave = scopeguard::guard((), |()| {
            let task = self.observers.borrow_mut().remove(key);
            drop(task);
        });
        std::future::poll_fn(|context| {
            let Some(value) = condition() else {
                let task = context.waker().clone();
                let _replaced = self.observers.borrow_mut()[key].replace(task);
                return Poll::Pending;
            };
            Poll::Ready(value)
        })
        .await
    }

    /// How many requests have not both ended and gone.
    pub(super) fn requests(&self) -> usize {
        self.slots.borrow().len()
    }

    pub(super) fn wake_observers(&self) {
        let mut next = 0;
        while next < self.observers.borrow().capacity() {
            let task = (self.observers.borrow_mut().get_mut(next)).and_then(Option::take);
            task.into_iter().for_each(Waker::wake);
            next += 1;
        }
    }

    pub(super) fn is_closed(&self) -> bool {
        self.closed.get()
    }

    /// Tells all tasks that the worker is gone. If it went in a panic, some may not be complete.
    pub(super) fn close(&self) {
        self.closed.set(true);
        self.collect();
        self.wake_observers();
        let is_running = |(index, slot): (usize, &Slot)| match slot {
            Slot::Running(operation, _) => Some((index, *operation)),
            _ => None,
        };
        let running: Vec<_> = self.slots.borrow().iter().filter_map(is_running).collect();
        for (index, operation) in running {
            let completion = Rejected::from(Error::Canceled).into_completion(operation);
            finish(&self.slots, index, completion);
        }
    }
}

/// Wakers and buffers can run foreign code, so they leave the table before they are used or dropped.
fn finish(slots: &RefCell<Slab<Slot>>, index: usize, mut completion: Completion) {
    completion.context = 0;
    let previous = mem::replace(&mut slots.borrow_mut()[index], Slot::Done(completion));
    match previous {
        Slot::Running(_, task) => task.into_iter().for_each(Waker::wake),
        _ => {
            let unwanted = slots.borrow_mut().remove(index);
            drop(unwanted);
        }
    }
}

impl Request {
    /// Cancels a receive that no message has matched, and returns whether it did. Await the request
    /// afterwards to get either the buffer back or the message, so that nothing is lost.
    ///
    /// Other operations end early only by [`abort`](super::AsyncEndpoint::abort).
    pub fn cancel(&mut self) -> bool {
        (self.receive).is_some_and(|id| self.tracker.worker.cancel(id))
    }
}

impl Future for Request {
    type Output = Completion;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Completion> {
        let index = self.slot.expect("a request is not polled after it ends");
        let slots = &self.tracker.slots;
        if matches!(slots.borrow()[index], Slot::Running(..)) {
            let mut task = Some(context.waker().clone());
            if let Slot::Running(_, waiting) = &mut slots.borrow_mut()[index] {
                mem::swap(waiting, &mut task);
                return Poll::Pending;
            }
        }
        let Slot::Done(completion) = slots.borrow_mut().remove(index) else {
            unreachable!("only dropping the request abandons its slot");
        };
        (self.slot, self.receive) = (None, None);
        Poll::Ready(completion)
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        let Some(index) = self.slot else { return };
        let tracker = &self.tracker;
        if self.receive.is_some() {
            tracker.collect();
        }
        let previous = mem::replace(&mut tracker.slots.borrow_mut()[index], Slot::Abandoned);
        match (previous, self.receive) {
            (Slot::Done(completion), _) => {
                tracker.slots.borrow_mut().remove(index);
                if let Err(error) = tracker.worker.put_back(completion) {
                    tracing::warn!("a dropped receive has lost its message: {error}");
                }
            }
            (_, Some(id)) => tracker.worker.abandon(id),
            (_, None) => {}
        }
        // A message that is put back does not arrive again, so no progress call reports it.
        if self.receive.is_some() {
            tracker.wake_observers();
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Request").finish_non_exhaustive()
    }
}
