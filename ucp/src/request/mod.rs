//! Request slots: the user's part of an operation, from its call to its completion.
//!
//! A slot never moves. A match writes into its [`Completion`], and a callback reads it there.

mod landing;
mod list;

use std::{mem, rc::Rc};

pub(crate) use landing::Landing;
use list::Stack;
pub(crate) use list::{List, Node};
use ucrux_uct::{Error, Result};

use crate::{
    Buffer, Completion, MessageInfo, Notify, Operation, Selector, WorkerOptions, completion::Target,
};

pub(crate) type Slot = Box<Node<Request>>;

/// A free slot owns nothing, so filling it drops nothing.
pub(crate) struct Request {
    pub(crate) completion: Completion,
    pub(crate) notify: Notify,
    pub(crate) receive: Receive,
}

/// What only a receive uses.
pub(crate) struct Receive {
    pub(crate) selector: Selector,
    /// Rises in the order of posting.
    pub(crate) serial: u64,
    /// Its shape's place in the posted queue.
    pub(crate) shape: usize,
    /// For a multi-receive, the least room with which it stays posted. Each of its unfinished parts
    /// holds a reference.
    pub(crate) multi: Option<Rc<usize>>,
    /// Where its message goes, if it was abandoned in mid-transfer.
    pub(crate) landing: Option<Landing>,
}

impl Request {
    #[cold]
    fn allocate() -> Slot {
        Node::new(Self {
            completion: Completion::new(Operation::Send, Buffer::default()),
            notify: Notify::none(),
            receive: Receive {
                selector: Selector::untagged(),
                serial: 0,
                shape: 0,
                multi: None,
                landing: None,
            },
        })
    }

    #[inline(always)]
    pub(crate) fn buffer(&mut self) -> &mut Buffer {
        &mut self.completion.buffer
    }

    #[inline(always)]
    fn is_reported(&self) -> bool {
        !self.notify.errors_only || self.completion.result.is_err()
    }

    /// If this is the receive with `serial`, or that one waits for this one's bytes, parts it from its
    /// message. Gives the message, and where its bytes will be.
    pub(crate) fn abandon(
        &mut self,
        serial: u64,
        requests: &mut Requests,
    ) -> Option<(MessageInfo, Landing)> {
        if let Some(landing) = &self.receive.landing {
            return landing.abandon(serial, requests);
        }
        let message = self
            .completion
            .message
            .filter(|_| self.receive.serial == serial)?;
        Some((message, self.receive.landing.insert(Landing::new()).clone()))
    }

    /// Runs the callback of a request that was due. Returns false if that is running already,
    /// because it serves another worker too and is what called this one's progress.
    #[inline(always)]
    pub(crate) fn call_back(&mut self) -> bool {
        if let Some(sink) = &self.notify.sink
            && let Target::Callback(callback) = &sink.target
            && self.is_reported()
        {
            let Ok(mut callback) = callback.try_borrow_mut() else {
                return false;
            };
            callback(&mut self.completion);
        }
        self.notify.sink = None;
        true
    }
}

/// How many more operations of one kind may start.
pub(crate) struct Quota {
    left: usize,
    limit: usize,
}

impl Quota {
    fn new(limit: usize) -> Self {
        Self { left: limit, limit }
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.left as isize > 0
    }

    /// It may go past the limit.
    #[inline(always)]
    pub(crate) fn take(&mut self) {
        self.left = self.left.wrapping_sub(1);
    }

    #[inline(always)]
    pub(crate) fn give_back(&mut self) {
        self.left = self.left.wrapping_add(1);
    }

    pub(crate) fn used(&self) -> usize {
        self.limit.wrapping_sub(self.left)
    }

    /// Leaves no room, ever.
    pub(crate) fn close(&mut self) {
        (self.left, self.limit) = (self.left.wrapping_sub(self.limit), 0);
    }
}

/// A worker's slots. Nothing here runs or drops a user's closure: a request that has one waits in
/// `due` until the engine is no longer borrowed.
pub(crate) struct Requests {
    free: Stack<Request>,
    due: List<Request>,
    pub(crate) sends: Quota,
    pub(crate) receives: Quota,
}

impl Requests {
    pub(crate) fn new(options: &WorkerOptions) -> Self {
        Self {
            free: Stack::default(),
            due: List::default(),
            sends: Quota::new(options.send_queue),
            receives: Quota::new(options.receive_queue.min(isize::MAX as usize)),
        }
    }

    #[inline(always)]
    pub(crate) fn acquire(&mut self, operation: Operation, buffer: Buffer, notify: Notify) -> Slot {
        // Code to drop them if allocating panics would have both built on the stack first.
        let (buffer, notify) = (
            mem::ManuallyDrop::new(buffer),
            mem::ManuallyDrop::new(notify),
        );
        let mut slot = self.free.pop().unwrap_or_else(Request::allocate);
        let mut completion = Completion::new(operation, mem::ManuallyDrop::into_inner(buffer));
        completion.context = notify.context;
        mem::forget(mem::replace(&mut slot.completion, completion));
        mem::forget(mem::replace(
            &mut slot.notify,
            mem::ManuallyDrop::into_inner(notify),
        ));
        slot
    }

    #[inline(always)]
    pub(crate) fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// The requests whose callbacks are due, if there are any.
    #[inline(always)]
    pub(crate) fn take_due(&mut self) -> Option<List<Request>> {
        self.has_due().then(|| self.due.take())
    }

    /// A slot for an operation that nobody hears of.
    pub(crate) fn acquire_internal(&mut self, operation: Operation) -> Slot {
        self.acquire(operation, Buffer::default(), Notify::none())
    }

    /// Takes back a slot whose sink is gone.
    #[inline(always)]
    pub(crate) fn recycle(&mut self, mut slot: Slot) {
        debug_assert!(slot.notify.sink.is_none() && slot.receive.multi.is_none());
        slot.buffer().release();
        self.free.push(slot);
    }

    /// Takes back a slot that reports nothing, and gives what it held.
    #[inline(always)]
    pub(crate) fn withdraw(&mut self, mut slot: Slot) -> (Completion, Notify) {
        slot.receive.multi = None;
        let held = (slot.completion.take(), mem::take(&mut slot.notify));
        self.free.push(slot);
        held
    }

    /// Reports a request whose completion is filled in.
    #[inline(always)]
    pub(crate) fn complete(&mut self, mut slot: Slot) {
        let request = &mut **slot;
        match request.notify.sink.as_deref() {
            Some(sink) if matches!(sink.target, Target::Callback(_)) => {
                self.due.push_back(slot);
                return;
            }
            Some(sink) if request.is_reported() => sink.push(&mut request.completion),
            _ => {}
        }
        request.notify.sink = None;
        self.recycle(slot);
    }

    /// Reports a receive that got `moved` bytes of `message`, or an error.
    #[inline(always)]
    pub(crate) fn complete_receive(
        &mut self,
        mut slot: Slot,
        message: Option<MessageInfo>,
        moved: Result<usize>,
    ) {
        let completion = &mut slot.completion;
        match moved {
            Ok(len) if message.is_some_and(|message| len < message.len) => {
                (completion.len, completion.result) = (len, Err(Error::Truncated));
            }
            Ok(len) => completion.len = len,
            Err(error) => completion.result = Err(error),
        }
        completion.message = message;
        match slot.receive.multi.is_some() {
            true => self.end_part(&mut slot),
            false => self.receives.give_back(),
        }
        self.complete(slot);
    }

    /// A multi-receive counts as one receive, until its last part is over.
    #[cold]
    fn end_part(&mut self, part: &mut Request) {
        let multi = part.receive.multi.take();
        part.completion.more = multi.is_some_and(|multi| Rc::strong_count(&multi) > 1);
        if !part.completion.more {
            self.receives.give_back();
        }
    }

    /// The part of a multi-receive for a message of `len` bytes, if the rest should stay posted.
    #[cold]
    pub(crate) fn carve(&mut self, whole: &mut Request, len: usize) -> Option<Slot> {
        let least = **whole.receive.multi.as_ref()?;
        (whole.buffer().len().saturating_sub(len) >= least).then(|| {
            let (buffer, notify) = (whole.buffer().split_front(len), whole.notify.clone());
            let mut part = self.acquire(Operation::Receive, buffer, notify);
            (part.receive.multi, part.receive.serial) = (whole.receive.multi.clone(), 0);
            part
        })
    }

    /// Reports a receive whose bytes took more than one packet. It has its message already.
    pub(crate) fn complete_transfer(&mut self, mut slot: Slot, moved: Result<usize>) {
        let message = slot.completion.message.take();
        let Some(landing) = slot.receive.landing.take() else {
            return self.complete_receive(slot, message, moved);
        };
        landing.fill(moved.and_then(|len| slot.buffer().take_bytes(len)), self);
        self.complete_receive(slot, None, Err(Error::Canceled));
    }
}
