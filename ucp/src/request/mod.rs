//! Request slots: the user's part of an operation, from its call to its completion.
//!
//! A slot never moves. A match writes into it, and a [`Completion`] is made from it only once, for
//! the closure or the queue that takes it.

mod landing;
mod list;

use std::{hint::cold_path, mem, rc::Rc};

pub(crate) use landing::Landing;

pub(crate) use list::{List, Node, Pool};
use ucrux_uct::{Error, Result};

use crate::{
    Buffer, Completion, Level, MessageInfo, Notify, Operation, Selector, WorkerOptions,
    completion::Outcome, notify::Sink, quota::Quota,
};

pub(crate) type Slot = Box<Node<Request>>;

/// A free slot owns nothing, and its completion tells of nothing but success. So filling it takes
/// only what the user gave.
pub(crate) struct Request {
    pub(crate) completion: Completion,
    sink: Option<Rc<Sink>>,
    pub(crate) level: Option<Level>,
    errors_only: bool,
    reporting: Reporting,
    pub(crate) receive: Receive,
}

/// How a request's sink gets the completion.
/// With a request's other options it fills a word, which takes one store.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u16)]
enum Reporting {
    /// From the slot, once that is filled in.
    FromSlot,
    /// As an [`Outcome`], which takes a request that has one completion and reports success. One that
    /// is due like this is a send that has succeeded.
    Direct,
    /// The same, for a receive that is due with its message in the slot and the bytes in its buffer.
    Received,
}

/// What only a receive uses.
pub(crate) struct Receive {
    pub(crate) selector: Selector,
    /// Rises in the order of posting.
    pub(crate) serial: u64,
    /// For a multi-receive, the least room with which it stays posted. Each of its unfinished parts
    /// holds a reference.
    pub(crate) multi: Option<Rc<usize>>,
    /// Where its message goes, if it was abandoned in mid-transfer.
    pub(crate) landing: Option<Landing>,
}

impl Default for Request {
    fn default() -> Self {
        Self {
            completion: Completion::new(Operation::Send, Buffer::default()),
            sink: None,
            level: None,
            errors_only: false,
            reporting: Reporting::FromSlot,
            receive: Receive {
                selector: Selector::untagged(),
                serial: 0,
                multi: None,
                landing: None,
            },
        }
    }
}

impl Request {
    /// Fills a free slot.
    #[inline(always)]
    pub(crate) fn start(&mut self, operation: Operation, buffer: Buffer, notify: Notify) {
        self.reporting = match notify.sink.is_some() && !notify.errors_only {
            true => Reporting::Direct,
            false => Reporting::FromSlot,
        };
        // What they replace owns nothing.
        mem::forget(mem::replace(self.buffer(), buffer));
        mem::forget(mem::replace(&mut self.sink, notify.sink));
        (self.level, self.errors_only) = (notify.level, notify.errors_only);
        (self.completion.operation, self.completion.context) = (operation, notify.context);
    }

    #[inline(always)]
    pub(crate) fn buffer(&mut self) -> &mut Buffer {
        &mut self.completion.buffer
    }

    /// Checks that its sink takes another operation.
    #[inline(always)]
    pub(crate) fn make_room(&self) -> Result<()> {
        self.sink.as_deref().map_or(Ok(()), Sink::make_room)
    }

    /// Whether anybody hears of its success.
    pub(crate) fn is_awaited(&self) -> bool {
        self.sink.is_some() && !self.errors_only
    }

    /// Whether it can be [reported](Self::report) with an outcome that is not in its slot.
    #[inline(always)]
    pub(crate) fn is_direct(&self) -> bool {
        self.reporting == Reporting::Direct
    }

    /// Makes a receive stay posted while it has `least` bytes of room.
    pub(crate) fn make_multi(&mut self, least: usize) {
        (self.reporting, self.receive.multi) = (Reporting::FromSlot, Some(Rc::new(least)));
    }

    /// Copies a whole message into a receive that is reported directly, if it has plain room.
    #[inline(always)]
    pub(crate) fn fill(&mut self, bytes: &[u8]) -> bool {
        self.reporting == Reporting::Direct && self.buffer().store_plain(bytes)
    }

    fn notify(&self) -> Notify {
        Notify {
            sink: self.sink.clone(),
            context: self.completion.context,
            level: self.level,
            errors_only: self.errors_only,
        }
    }

    #[inline(always)]
    pub(crate) fn record(&mut self, outcome: Outcome) {
        self.reporting = Reporting::FromSlot;
        outcome.write_to(&mut self.completion);
    }

    /// Abandons the receive with `serial`, if that is this one or has matched the message that this one
    /// gave up. Gives the message, and where its bytes will be.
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

    /// Reports it, which leaves it free. Returns false, with the outcome in the slot, if its callback
    /// [cannot run now](Sink::report). `outcome` must suit its [`Reporting`].
    #[inline(always)]
    pub(crate) fn report(&mut self, outcome: Outcome) -> bool {
        let is_heard = match outcome {
            Outcome::InSlot => !self.errors_only || self.completion.result.is_err(),
            _ => true,
        };
        match self.sink.take() {
            Some(sink) if is_heard => {
                if sink.report(&mut self.completion, outcome) {
                    return true;
                }
                cold_path();
                self.record(outcome);
                mem::forget(self.sink.replace(sink));
                false
            }
            sink => {
                self.discard(sink);
                true
            }
        }
    }

    #[cold]
    fn discard(&mut self, sink: Option<Rc<Sink>>) {
        drop((self.completion.take(Outcome::InSlot), sink));
    }

    /// Like [`report`](Self::report), for one that was due.
    #[inline(always)]
    pub(crate) fn report_due(&mut self) -> bool {
        if self.reporting == Reporting::Direct {
            return self.report(Outcome::Sent);
        }
        let is_received = self.reporting == Reporting::Received;
        match self.completion.message.take_if(|_| is_received) {
            Some(message) => self.report(Outcome::Received(message)),
            None => self.report(Outcome::InSlot),
        }
    }

    #[inline(always)]
    fn has_callback(&self) -> bool {
        self.sink.as_deref().is_some_and(Sink::is_callback)
    }
}

/// A worker's slots. Nothing here runs or drops a user's closure: a request that has one waits in
/// `due` until the engine is no longer borrowed.
pub(crate) struct Requests {
    free: Pool<Request>,
    due: List<Request>,
    pub(crate) sends: Quota,
    pub(crate) receives: Quota,
}

impl Requests {
    pub(crate) fn new(options: &WorkerOptions) -> Self {
        Self {
            free: Pool::default(),
            due: List::default(),
            sends: Quota::new(options.send_queue),
            receives: Quota::new(options.receive_queue),
        }
    }

    /// Fills the next slot, which the caller must [take](Self::take_staged) before it uses another.
    #[inline(always)]
    pub(crate) fn stage(
        &mut self,
        operation: Operation,
        buffer: Buffer,
        notify: Notify,
    ) -> &mut Request {
        let request = self.free.next();
        request.start(operation, buffer, notify);
        request
    }

    #[inline(always)]
    pub(crate) fn take_staged(&mut self) -> Slot {
        self.free.take_next()
    }

    #[inline(always)]
    pub(crate) fn acquire(&mut self, operation: Operation, buffer: Buffer, notify: Notify) -> Slot {
        self.stage(operation, buffer, notify);
        self.take_staged()
    }

    /// A free slot, if one needs no allocation.
    #[inline(always)]
    pub(crate) fn try_take_free(&mut self) -> Option<Slot> {
        self.free.try_take()
    }

    /// The only request that is due, if that is a send that was over at once.
    #[inline(always)]
    pub(crate) fn take_lone_sent(&mut self) -> Option<Slot> {
        self.due
            .take_only_if(|it| it.reporting == Reporting::Direct)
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

    /// Makes one due again that was taken, and not reported.
    pub(crate) fn postpone(&mut self, slot: Slot) {
        self.due.push_back(slot);
    }

    /// A slot for an operation that nobody hears of.
    pub(crate) fn acquire_internal(&mut self, operation: Operation) -> Slot {
        self.acquire(operation, Buffer::default(), Notify::none())
    }

    /// Takes back a slot that was reported.
    #[inline(always)]
    pub(crate) fn recycle(&mut self, slot: Slot) {
        debug_assert!(slot.sink.is_none() && slot.receive.multi.is_none());
        self.free.put(slot);
    }

    /// Takes back a slot that reports nothing, and gives what it held.
    pub(crate) fn withdraw(&mut self, mut slot: Slot) -> (Buffer, Option<Rc<Sink>>) {
        slot.receive.multi = None;
        let held = (
            slot.completion.take(Outcome::InSlot).buffer,
            slot.sink.take(),
        );
        self.recycle(slot);
        held
    }

    /// Reports a request whose completion is filled in.
    #[inline]
    pub(crate) fn complete(&mut self, mut slot: Slot) {
        slot.reporting = Reporting::FromSlot;
        match slot.has_callback() {
            true => _ = self.due.push_back(slot),
            false => self.report_now(slot, Outcome::InSlot),
        }
    }

    /// Reports the staged request as a send that is over. `calls_back` tells whether it is reported
    /// directly, to a callback.
    #[inline(always)]
    pub(crate) fn complete_staged_send(&mut self, calls_back: bool) {
        let slot = self.take_staged();
        if calls_back {
            self.due.push_back(slot);
        } else {
            self.report_send_now(slot);
        }
    }

    /// Reports a send that has succeeded.
    #[inline(always)]
    pub(crate) fn complete_send(&mut self, slot: Slot) {
        match slot.reporting == Reporting::Direct && slot.has_callback() {
            true => _ = self.due.push_back(slot),
            false => self.report_send_now(slot),
        }
    }

    #[inline(never)]
    fn report_send_now(&mut self, mut slot: Slot) {
        if slot.reporting == Reporting::Direct {
            return self.report_now(slot, Outcome::Sent);
        }
        slot.record(Outcome::Sent);
        self.complete(slot);
    }

    /// For one that has no callback. A queue is never running, since it calls nothing.
    #[inline(always)]
    fn report_now(&mut self, mut slot: Slot, outcome: Outcome) {
        slot.report(outcome);
        self.recycle(slot);
    }

    /// Reports a receive that was [filled](Request::fill) with `message`.
    #[inline(always)]
    pub(crate) fn complete_filled(&mut self, mut slot: Slot, message: MessageInfo) {
        self.receives.give_back();
        if slot.has_callback() {
            (slot.reporting, slot.completion.message) = (Reporting::Received, Some(message));
            self.due.push_back(slot);
        } else {
            self.report_now(slot, Outcome::Received(message));
        }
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
            let (buffer, notify) = (whole.buffer().split_front(len), whole.notify());
            let mut part = self.acquire(Operation::Receive, buffer, notify);
            (part.receive.multi, part.receive.serial) = (whole.receive.multi.clone(), 0);
            part.reporting = Reporting::FromSlot;
            part
        })
    }

    /// Reports a receive whose bytes took more than one packet. It has its message already.
    pub(crate) fn complete_transfer(&mut self, mut slot: Slot, moved: Result<usize>) {
        let message = slot.completion.message.take();
        let Some(landing) = slot.receive.landing.take() else {
            return self.complete_receive(slot, message, moved);
        };
        landing.fill(moved.and_then(|len| slot.buffer().read_start(len)), self);
        self.complete_receive(slot, None, Err(Error::Canceled));
    }
}
