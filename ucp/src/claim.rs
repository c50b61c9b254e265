//! Messages that were taken out of matching.

use std::fmt;

use ucrux_uct::{Error, Result};

use crate::{
    Buffer, MessageInfo, Notify, Operation, Rejected, WorkerRef, engine::Engine,
    protocol::tag::Unexpected, request::Slot,
};

/// A message that no posted receive can match any more. Dropping it discards the message.
pub struct Claim {
    worker: WorkerRef,
    message: MessageInfo,
    /// `None` once received.
    kept: Option<Unexpected>,
}

impl Claim {
    pub(crate) fn new(worker: WorkerRef, message: MessageInfo, kept: Unexpected) -> Self {
        let kept = Some(kept);
        Self {
            worker,
            message,
            kept,
        }
    }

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
        let mut engine = self.worker.0.enter();
        let Engine { peers, shared, .. } = &mut *engine;
        let is_open = (!shared.is_closed).then_some(()).ok_or(Error::Closed);
        if let Err(error) = is_open.and(shared.check_memory(Operation::Receive, &buffer)) {
            return Err(Rejected { error, buffer });
        }
        if let Some(kept) = self.kept.take() {
            let mut slot: Slot = shared.requests.acquire(Operation::Receive, buffer, notify);
            slot.receive.serial = 0;
            shared.requests.receives.take();
            kept.deliver(self.message, slot, peers, shared);
        }
        Ok(())
    }

    /// Discards the message. The sender of a rendezvous fails with `error`.
    #[doc(hidden)]
    pub fn refuse(mut self, error: Error) {
        let Engine { peers, shared, .. } = &mut *self.worker.0.enter();
        if let Some(kept) = self.kept.take() {
            kept.refuse(error, self.message.source, peers, shared);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        // If the worker is closed, the message is gone already.
        if self.kept.is_some() {
            let _ = self.take(Buffer::default(), Notify::none());
        }
    }
}

impl fmt::Debug for Claim {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Claim").field(&self.message).finish()
    }
}
