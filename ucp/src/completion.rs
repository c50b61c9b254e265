//! The end of an operation.

use std::mem;

use ucrux_uct::Result;

use crate::{Buffer, MessageInfo};

/// How far a send or a put has come when it completes. Each level includes those before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Level {
    /// The transport has the bytes, and the buffer is free.
    #[default]
    Local,
    /// The bytes will arrive even if this process stops calling in, or exits.
    Transmitted,
    /// The peer's worker has the message; a put is visible in the peer's memory.
    Delivered,
    /// A receive has matched the message: a synchronous send. Otherwise like `Delivered`.
    Matched,
}

/// The kinds of operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// A tagged or untagged send.
    Send,
    /// A receive.
    Receive,
    /// An active message.
    ActiveMessage,
    /// A put, or a list of them.
    Put,
    /// A get, or a list of them.
    Get,
    /// An atomic.
    Atomic,
    /// A flush.
    Flush,
    /// The closing of an endpoint.
    Close,
}

/// The end of one operation.
#[derive(Debug)]
#[non_exhaustive]
pub struct Completion {
    /// The word that the operation's [`Notify`](crate::Notify) was made with.
    pub context: u64,
    /// What it was.
    pub operation: Operation,
    /// How it ended. A receive that was too short has `Truncated`, a full buffer and a `message`.
    pub result: Result<()>,
    /// How many bytes moved.
    pub len: usize,
    /// For a receive, the message that it matched.
    pub message: Option<MessageInfo>,
    /// For an atomic, the word's old value.
    pub fetched: u64,
    /// Whether further completions of the same [`recv_multi`](crate::WorkerRef::recv_multi) follow.
    pub more: bool,
    /// The operation's buffer.
    pub buffer: Buffer,
}

/// How a request has ended. The two usual ends are never written into its slot.
#[derive(Clone, Copy)]
pub(crate) enum Outcome {
    InSlot,
    /// All of its buffer was sent.
    Sent,
    /// All of this message is in its buffer.
    Received(MessageInfo),
}

impl Outcome {
    #[inline(always)]
    pub(crate) fn write_to(self, completion: &mut Completion) {
        match self {
            Self::InSlot => {}
            Self::Sent => completion.len = completion.buffer.len(),
            Self::Received(message) => {
                (completion.len, completion.message) = (message.len, Some(message))
            }
        }
    }
}

/// A completion whose buffer is [raw](Buffer::is_raw), and so need not be taken out of its slot.
pub(crate) struct Raw<'a>(&'a Completion);

impl Raw<'_> {
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) fn copy(self, outcome: Outcome) -> Completion {
        // SAFETY: the buffer is raw, and a slot that was reported is overwritten before it is used.
        self.0.with(unsafe { self.0.buffer.copy_raw() }, outcome)
    }
}

impl Completion {
    /// The bytes that moved, or the error.
    #[inline]
    pub fn into_vec(self) -> Result<Vec<u8>> {
        self.result?;
        self.buffer.into_bytes(self.len)
    }

    /// Takes it out of a request's slot, and leaves that of a free slot.
    #[inline(always)]
    pub(crate) fn take(&mut self, outcome: Outcome) -> Self {
        if let Outcome::InSlot = outcome {
            return mem::replace(self, Self::new(self.operation, Buffer::default()));
        }
        let buffer = mem::take(&mut self.buffer);
        self.with(buffer, outcome)
    }

    #[inline(always)]
    pub(crate) fn as_raw(&self) -> Option<Raw<'_>> {
        self.buffer.is_raw().then_some(Raw(self))
    }

    /// The same operation, with an outcome that is not in the slot.
    #[inline(always)]
    fn with(&self, buffer: Buffer, outcome: Outcome) -> Self {
        let mut completion = Self::new(self.operation, buffer);
        completion.context = self.context;
        outcome.write_to(&mut completion);
        completion
    }

    #[inline(always)]
    pub(crate) fn new(operation: Operation, buffer: Buffer) -> Self {
        Self {
            context: 0,
            operation,
            result: Ok(()),
            len: 0,
            message: None,
            fetched: 0,
            more: false,
            buffer,
        }
    }
}
