//! The end of an operation.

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

impl Completion {
    /// The bytes that moved, or the error.
    pub fn into_vec(self) -> Result<Vec<u8>> {
        self.result?;
        let mut buffer = self.buffer;
        buffer.take_bytes(self.len)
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
