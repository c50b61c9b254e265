//! How the end of an operation is reported.

use std::{cell::RefCell, fmt, rc::Rc};

use ucrux_uct::{Error, Result};

use crate::{Buffer, MessageInfo, fifo::Fifo};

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
    /// The word that the operation's [`Notify`] was made with.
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
        let mut bytes = self.buffer.into_vec();
        bytes.truncate(self.len);
        Ok(bytes)
    }

    #[inline]
    pub(crate) fn new(
        operation: Operation,
        result: Result<()>,
        len: usize,
        buffer: Buffer,
    ) -> Self {
        Self {
            context: 0,
            operation,
            result,
            len,
            message: None,
            fetched: 0,
            more: false,
            buffer,
        }
    }
}

/// Where, and when, one operation's completion goes.
#[derive(Clone, Default)]
pub struct Notify {
    pub(crate) sink: Sink,
    pub(crate) context: u64,
    pub(crate) level: Option<Level>,
    pub(crate) errors_only: bool,
}

#[derive(Clone, Default)]
pub(crate) enum Sink {
    #[default]
    Nowhere,
    Queue(CompletionQueue),
    Callback(Callback),
}

impl Notify {
    /// Nowhere: the buffer is dropped, and an error goes unheard.
    #[inline]
    pub fn none() -> Self {
        Self::default()
    }

    /// To a closure made for this one operation. That allocates; a [`Callback`] does not.
    pub fn once(callback: impl FnOnce(Completion) + 'static) -> Self {
        let mut once = Some(callback);
        let callback = Callback::new(move |completion| {
            if let Some(callback) = once.take() {
                callback(completion);
            }
        });
        callback.notify(0)
    }

    /// Completes a send or a put at `level` instead of the context's default.
    #[inline]
    #[must_use]
    pub fn at(mut self, level: Level) -> Self {
        self.level = Some(level);
        self
    }

    /// Reports the completion only if it is a failure.
    #[inline]
    #[must_use]
    pub fn errors_only(mut self) -> Self {
        self.errors_only = true;
        self
    }

    #[inline]
    fn to(sink: Sink, context: u64) -> Self {
        Self {
            sink,
            context,
            level: None,
            errors_only: false,
        }
    }

    #[inline(always)]
    pub(crate) fn ensure_room(&self) -> Result<()> {
        match &self.sink {
            Sink::Queue(queue) if queue.len() >= queue.0.size => Err(Error::NoResource),
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Notify").field(&self.context).finish()
    }
}

/// A closure that takes the completions of any number of operations. Clones are the same closure.
#[derive(Clone)]
pub struct Callback(pub(crate) Rc<RefCell<dyn FnMut(Completion)>>);

impl Callback {
    /// A callback that runs `callback`.
    pub fn new(callback: impl FnMut(Completion) + 'static) -> Self {
        Self(Rc::new(RefCell::new(callback)))
    }

    /// Sends an operation's completion here, with `context` in it.
    #[inline]
    pub fn notify(&self, context: u64) -> Notify {
        Notify::to(Sink::Callback(self.clone()), context)
    }
}

impl fmt::Debug for Callback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Callback").finish_non_exhaustive()
    }
}

/// Completions that wait to be read, oldest first. Clones are the same queue, which may serve both
/// directions and several workers of one thread.
///
/// While it is full, new operations that name it get `NoResource`. Those that were accepted earlier
/// still complete into it, so none is ever lost.
#[derive(Clone)]
pub struct CompletionQueue(Rc<Queue>);

struct Queue {
    size: usize,
    entries: RefCell<Fifo<Completion>>,
}

impl CompletionQueue {
    /// A queue that is full at `size` unread completions, or at one if that is zero.
    pub fn new(size: usize) -> Self {
        let size = size.max(1);
        let entries = RefCell::default();
        Self(Rc::new(Queue { size, entries }))
    }

    /// Sends an operation's completion here, with `context` in it.
    #[inline]
    pub fn notify(&self, context: u64) -> Notify {
        Notify::to(Sink::Queue(self.clone()), context)
    }

    /// Takes the oldest completion. It does not call progress.
    #[inline(always)]
    pub fn pop(&self) -> Option<Completion> {
        self.0.entries.borrow_mut().pop_front()
    }

    /// How many completions are unread.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.entries.borrow().len()
    }

    /// Whether none is.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    #[inline(always)]
    pub(crate) fn push_with(&self, build: impl FnOnce() -> Completion) {
        self.0.entries.borrow_mut().push_with(build);
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("size", &self.0.size)
            .field("unread", &self.len())
            .finish()
    }
}
