//! Posting, probing and cancelling receives.

use std::{fmt, mem::ManuallyDrop, rc::Rc};

use ucrux_uct::Error;

use crate::{
    Buffer, MessageInfo, Notify, Rejected, Selector, WorkerRef,
    engine::{Arrival, Receive},
    matching::Label,
};

/// Names a posted receive, for [`WorkerRef::cancel`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ReceiveId(u64);

/// A message that no posted receive can match any more. Dropping it discards the message.
pub struct Claim {
    worker: WorkerRef,
    message: MessageInfo,
    /// `None` once received.
    arrival: Option<Arrival>,
}

impl WorkerRef {
    /// Receives the oldest message that `selector` takes, now or when it comes. Among the receives
    /// that could take a message, the oldest does.
    ///
    /// # Errors
    ///
    /// `NoResource` if the receive queue or the completion queue is full. The cause, if the selector
    /// names a peer that has ended and left no such message.
    #[inline(always)]
    pub fn recv(
        &self,
        selector: impl Into<Selector>,
        buffer: impl Into<Buffer>,
        notify: Notify,
    ) -> Result<ReceiveId, Rejected> {
        self.post(selector.into(), buffer.into(), notify, None)
    }

    /// Receives, now or not at all, the message that [`recv`](Self::recv) would take. It is the
    /// fastest way to receive what has arrived: it has no completion, and needs no room in a queue.
    ///
    /// Gives `None`, and changes nothing, unless that message is all here, fits `into`, and is not
    /// synchronous. Then call `recv`.
    #[inline(always)]
    pub fn try_recv(&self, selector: impl Into<Selector>, into: &mut [u8]) -> Option<MessageInfo> {
        let selector = selector.into();
        self.0.engine.borrow_mut().try_receive(selector, into)
    }

    /// Receives messages one after another into `buffer`, until less than `least` bytes are left.
    ///
    /// Each has a completion whose buffer starts at the message. The last of them has `more` unset,
    /// and from then on the whole buffer is free. It counts as one receive, and must not be a list.
    pub fn recv_multi(
        &self,
        selector: impl Into<Selector>,
        buffer: impl Into<Buffer>,
        least: usize,
        notify: Notify,
    ) -> Result<ReceiveId, Rejected> {
        let buffer = buffer.into();
        if buffer.is_list() {
            let error = Error::Unsupported;
            return Err(Rejected { error, buffer });
        }
        self.post(selector.into(), buffer, notify, Some(Rc::new(least.max(1))))
    }

    #[inline(always)]
    fn post(
        &self,
        selector: Selector,
        buffer: Buffer,
        notify: Notify,
        multi: Option<Rc<usize>>,
    ) -> Result<ReceiveId, Rejected> {
        // Code to drop it if the borrow panics would pin it to the stack.
        let receive = ManuallyDrop::new(Receive {
            buffer,
            notify,
            multi,
        });
        let posted = self.0.engine.borrow_mut().post(selector, receive);
        match posted {
            Ok(serial) => Ok(ReceiveId(serial)),
            Err((error, Receive { buffer, .. })) => Err(Rejected { error, buffer }),
        }
    }

    /// Completes a receive as `Canceled`, unless a message has matched it. Returns whether it did.
    pub fn cancel(&self, ReceiveId(serial): ReceiveId) -> bool {
        let mut engine = self.0.engine.borrow_mut();
        engine.withdraw(Label::Serial(serial), Error::Canceled)
    }

    /// Like [`cancel`](Self::cancel), for one receive whose [`Notify`] has this context.
    pub fn cancel_by_context(&self, context: u64) -> bool {
        let mut engine = self.0.engine.borrow_mut();
        engine.withdraw(Label::Context(context), Error::Canceled)
    }

    /// The message that a receive with `selector` would take now. It does not call progress.
    pub fn peek(&self, selector: impl Into<Selector>) -> Option<MessageInfo> {
        let selector = selector.into();
        self.0.engine.borrow_mut().peek(&selector)
    }

    /// Like [`peek`](Self::peek), and takes the message out of matching.
    pub fn claim(&self, selector: impl Into<Selector>) -> Option<Claim> {
        let selector = selector.into();
        let (message, arrival) = self.0.engine.borrow_mut().claim(&selector)?;
        Some(Claim {
            worker: self.clone(),
            message,
            arrival: Some(arrival),
        })
    }
}

impl Claim {
    /// The message's envelope, length and source.
    pub fn message(&self) -> MessageInfo {
        self.message
    }

    /// Receives the message. It needs no room in the receive queue or the completion queue.
    ///
    /// # Errors
    ///
    /// `Unsupported` for a kind of memory that the context is not for, and `Closed` once the worker
    /// is. The message is then discarded.
    pub fn recv(mut self, buffer: impl Into<Buffer>, notify: Notify) -> Result<(), Rejected> {
        self.take(buffer.into(), notify)
    }

    fn take(&mut self, buffer: Buffer, notify: Notify) -> Result<(), Rejected> {
        let mut engine = self.worker.0.engine.borrow_mut();
        if let Err(error) = engine.admit_claimed(&buffer) {
            return Err(Rejected { error, buffer });
        }
        if let Some(arrival) = self.arrival.take() {
            let multi = None;
            let receive = Receive {
                buffer,
                notify,
                multi,
            };
            engine.receive_claimed(receive, self.message, arrival);
        }
        Ok(())
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // If the worker is closed, the message is gone already.
        let _ = self.take(Buffer::default(), Notify::none());
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.message).finish()
    }
}
