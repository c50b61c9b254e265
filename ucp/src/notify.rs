//! Where completions go.

use std::{cell::RefCell, collections::VecDeque, fmt, rc::Rc};

use ucrux_uct::Result;

use crate::{
    Completion, Envelope, Level, MessageInfo, PeerId,
    completion::{Outcome, Raw},
    quota::Quota,
};

/// Where, and when, one operation's completion goes.
#[derive(Clone, Default)]
pub struct Notify {
    pub(crate) sink: Option<Rc<Sink>>,
    pub(crate) context: u64,
    pub(crate) level: Option<Level>,
    pub(crate) errors_only: bool,
}

/// A closure, which for a queue is one that adds to it.
pub(crate) struct Sink {
    closure: RefCell<Box<dyn Report>>,
    queue: Option<Rc<Entries>>,
}

/// A closure, compiled once for each [`Outcome`]. The compiler then knows most of the completion, and
/// builds only what the closure reads. A raw buffer, with no owner to move or drop, is a case apart.
trait Report {
    fn in_slot(&mut self, slot: &mut Completion);
    fn sent(&mut self, slot: &mut Completion);
    fn sent_raw(&mut self, slot: Raw<'_>);
    fn tagged(&mut self, slot: &mut Completion, tag: u64, len: usize, from: PeerId, serial: u64);
    fn tagged_raw(&mut self, slot: Raw<'_>, tag: u64, len: usize, from: PeerId, serial: u64);
}

impl<F: FnMut(Completion)> Report for F {
    fn in_slot(&mut self, slot: &mut Completion) {
        self(slot.take(Outcome::InSlot));
    }

    fn sent(&mut self, slot: &mut Completion) {
        self(slot.take(Outcome::Sent));
    }

    fn sent_raw(&mut self, slot: Raw<'_>) {
        self(slot.copy(Outcome::Sent));
    }

    fn tagged(&mut self, slot: &mut Completion, tag: u64, len: usize, from: PeerId, serial: u64) {
        self(slot.take(received(tag, len, from, serial)));
    }

    fn tagged_raw(&mut self, slot: Raw<'_>, tag: u64, len: usize, from: PeerId, serial: u64) {
        self(slot.copy(received(tag, len, from, serial)));
    }
}

#[inline(always)]
fn received(tag: u64, len: usize, source: PeerId, serial: u64) -> Outcome {
    Outcome::Received(MessageInfo {
        envelope: tag.into(),
        len,
        source,
        serial,
    })
}

impl Sink {
    fn new(closure: impl FnMut(Completion) + 'static, queue: Option<Rc<Entries>>) -> Rc<Self> {
        let closure = RefCell::new(Box::new(closure) as _);
        Rc::new(Self { closure, queue })
    }

    /// Whether it takes another operation without [making room](Self::make_room).
    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        (self.queue.as_ref()).is_none_or(|queue| queue.places.has_room())
    }

    #[inline(always)]
    pub(crate) fn make_room(&self) -> Result<()> {
        (self.queue.as_ref()).map_or(Ok(()), |queue| queue.places.make_room())
    }

    /// Whether reporting runs the user's code, and so must wait until the engine is not borrowed.
    #[inline(always)]
    pub(crate) fn is_callback(&self) -> bool {
        self.queue.is_none()
    }

    /// Gives it the completion in a request's `slot`. Returns false if it is running already, because it
    /// serves another worker too and is what called this one's progress.
    #[inline(always)]
    pub(crate) fn report(&self, slot: &mut Completion, outcome: Outcome) -> bool {
        let Ok(mut closure) = self.closure.try_borrow_mut() else {
            std::hint::cold_path();
            return false;
        };
        match (outcome, slot.as_raw()) {
            (Outcome::Sent, Some(raw)) => closure.sent_raw(raw),
            (Outcome::Sent, None) => closure.sent(slot),
            (Outcome::Received(it), raw) if it.envelope.flags == Envelope::TAGGED => {
                let MessageInfo {
                    len,
                    source,
                    serial,
                    ..
                } = it;
                match raw {
                    Some(raw) => closure.tagged_raw(raw, it.envelope.tag, len, source, serial),
                    None => closure.tagged(slot, it.envelope.tag, len, source, serial),
                }
            }
            _ => {
                outcome.write_to(slot);
                closure.in_slot(slot);
            }
        }
        true
    }
}

struct Entries {
    /// Each unread completion has one.
    places: Quota,
    unread: RefCell<VecDeque<Completion>>,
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
        self.sink.as_deref().is_none_or(Sink::has_room)
    }

    pub(crate) fn make_room(&self) -> Result<()> {
        self.sink.as_deref().map_or(Ok(()), Sink::make_room)
    }

    #[inline(always)]
    pub(crate) fn has_callback(&self) -> bool {
        self.sink.as_deref().is_some_and(Sink::is_callback)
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
    pub fn new(callback: impl FnMut(Completion) + 'static) -> Self {
        Self(Sink::new(callback, None))
    }

    /// Sends an operation's completion here, with `context` in it.
    #[inline]
    pub fn notify(&self, context: u64) -> Notify {
        Notify::to(&self.0, context)
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.0.has_room()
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
pub struct CompletionQueue(Rc<Sink>, Rc<Entries>);

impl CompletionQueue {
    /// A queue that is full at `size` unread completions, or at one if that is zero.
    pub fn new(size: usize) -> Self {
        let entries = Rc::new(Entries {
            places: Quota::new(size.max(1)),
            unread: RefCell::default(),
        });
        let own = Rc::clone(&entries);
        let sink = Sink::new(
            #[inline(always)]
            move |completion| {
                own.places.take();
                own.unread.borrow_mut().push_back(completion);
            },
            Some(Rc::clone(&entries)),
        );
        Self(sink, entries)
    }

    /// Sends an operation's completion here, with `context` in it.
    #[inline]
    pub fn notify(&self, context: u64) -> Notify {
        Notify::to(&self.0, context)
    }

    /// Takes the oldest completion. It does not call progress.
    #[inline(always)]
    pub fn pop(&self) -> Option<Completion> {
        let oldest = self.1.unread.borrow_mut().pop_front()?;
        self.1.places.give_back();
        Some(oldest)
    }

    /// How many completions are unread.
    #[inline]
    pub fn len(&self) -> usize {
        self.1.unread.borrow().len()
    }

    /// Whether none is.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

/// A callback that adds to the queue, and like it takes no new operations while that is full.
impl From<CompletionQueue> for Callback {
    fn from(queue: CompletionQueue) -> Self {
        Self(queue.0)
    }
}

impl fmt::Debug for CompletionQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CompletionQueue")
            .field("unread", &self.len())
            .finish()
    }
}
