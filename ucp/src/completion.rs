//! How the end of an operation is reported.

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    fmt, mem,
    rc::Rc,
};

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
        let mut buffer = self.buffer;
        buffer.take_bytes(self.len)
    }

    /// Moves everything out, and leaves an empty buffer behind.
    #[inline(always)]
    pub fn take(&mut self) -> Self {
        let buffer = mem::take(&mut self.buffer);
        Self { buffer, ..*self }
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

/// Where, and when, one operation's completion goes.
#[derive(Clone, Default)]
pub struct Notify {
    pub(crate) sink: Option<Rc<Sink>>,
    pub(crate) context: u64,
    pub(crate) level: Option<Level>,
    pub(crate) errors_only: bool,
}

/// A queue or a callback.
pub(crate) struct Sink {
    /// Set while it is a queue that takes no new operations.
    is_full: Cell<bool>,
    pub(crate) target: Target,
}

type OnCompletion = dyn FnMut(&mut Completion);

pub(crate) enum Target {
    Callback(RefCell<Box<OnCompletion>>),
    Queue {
        size: usize,
        entries: RefCell<VecDeque<Completion>>,
    },
}

impl Sink {
    fn new(target: Target) -> Rc<Self> {
        let is_full = Cell::new(false);
        Rc::new(Self { is_full, target })
    }

    /// Lends `action` the entries, if it is a queue.
    #[inline(always)]
    fn with_entries<R: Default>(&self, action: impl FnOnce(&mut VecDeque<Completion>) -> R) -> R {
        let Target::Queue { size, entries } = &self.target else {
            return R::default();
        };
        let entries = &mut *entries.borrow_mut();
        let outcome = action(entries);
        self.is_full.set(entries.len() >= *size);
        outcome
    }

    /// Moves `completion` into a queue.
    #[inline(always)]
    pub(crate) fn push(&self, completion: &mut Completion) {
        self.with_entries(|entries| {
            entries.reserve(1);
            entries.push_back(completion.take());
        });
    }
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

    #[inline(always)]
    fn to(sink: &Rc<Sink>, context: u64) -> Self {
        Self {
            sink: Some(Rc::clone(sink)),
            context,
            level: None,
            errors_only: false,
        }
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        !self.sink.as_ref().is_some_and(|sink| sink.is_full.get())
    }
}

impl fmt::Debug for Notify {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Notify").field(&self.context).finish()
    }
}

/// A closure that takes the completions of any number of operations. Clones are the same closure.
#[derive(Clone)]
pub struct Callback(Rc<Sink>);

impl Callback {
    /// A callback that runs `callback`.
    pub fn new(mut callback: impl FnMut(Completion) + 'static) -> Self {
        Self::in_place(move |completion| callback(completion.take()))
    }

    /// Like [`new`](Self::new), for a closure that reads each completion where it lies. A buffer that
    /// it leaves there is dropped when it returns.
    pub fn in_place(callback: impl FnMut(&mut Completion) + 'static) -> Self {
        Self(Sink::new(Target::Callback(RefCell::new(Box::new(
            callback,
        )))))
    }

    /// Sends an operation's completion here, with `context` in it.
    #[inline]
    pub fn notify(&self, context: u64) -> Notify {
        Notify::to(&self.0, context)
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
pub struct CompletionQueue(Rc<Sink>);

impl CompletionQueue {
    /// A queue that is full at `size` unread completions, or at one if that is zero.
    pub fn new(size: usize) -> Self {
        let size = size.max(1);
        let entries = RefCell::default();
        Self(Sink::new(Target::Queue { size, entries }))
    }

    /// Sends an operation's completion here, with `context` in it.
    #[inline]
    pub fn notify(&self, context: u64) -> Notify {
        Notify::to(&self.0, context)
    }

    /// Takes the oldest completion. It does not call progress.
    #[inline(always)]
    pub fn pop(&self) -> Option<Completion> {
        self.0.with_entries(VecDeque::pop_front)
    }

    /// How many completions are unread.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.with_entries(|entries| entries.len())
    }

    /// Whether none is.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("unread", &self.len())
            .finish()
    }
}
