//! How the end of an operation reaches the completion queue and the counter that it is bound to.

use std::{cell::Cell, ops::Deref, rc::Rc};

use ucrux::ucp::{self, Callback, Completion, Error, Level, MessageInfo, Notify};

use super::peers::Peers;
use crate::{
    abi::*,
    counter::Counter,
    cq::{CompletionQueue, Entry, Failure},
    error::{Errno, INVALID, Result, ensure},
};

#[derive(Clone)]
struct Queue {
    entries: Rc<CompletionQueue>,
    is_selective: bool,
}

/// What an endpoint was bound to before it was enabled.
#[derive(Default)]
pub(super) struct Bindings {
    tx: Option<Queue>,
    rx: Option<Queue>,
    /// Each with the flags of the operations that it counts.
    counters: Vec<(u64, Rc<Counter>)>,
}

impl Bindings {
    pub(super) fn add_queue(&mut self, queue: &Rc<CompletionQueue>, flags: u64) -> Result {
        let directions = flags & !FI_SELECTIVE_COMPLETION;
        ensure(
            directions != 0 && directions & !(FI_SEND | FI_RECV) == 0,
            Errno(FI_EBADFLAGS),
        )?;
        let sides = [(FI_SEND, &mut self.tx), (FI_RECV, &mut self.rx)];
        ensure(
            sides
                .iter()
                .all(|(it, side)| flags & it == 0 || side.is_none()),
            INVALID,
        )?;
        for (_, side) in sides.into_iter().filter(|(it, _)| flags & it != 0) {
            *side = Some(Queue {
                entries: Rc::clone(queue),
                is_selective: flags & FI_SELECTIVE_COMPLETION != 0,
            });
        }
        Ok(())
    }

    /// Counting remote accesses needs `FI_RMA_EVENT`, which is not offered. A counter of those alone
    /// would never move, but callers such as fabtests add their flags to `FI_RECV` out of habit.
    pub(super) fn add_counter(&mut self, counter: &Rc<Counter>, flags: u64) -> Result {
        let known = FI_SEND | FI_RECV | FI_READ | FI_WRITE;
        let flags = match flags & known {
            0 => flags,
            _ => flags & !(FI_REMOTE_READ | FI_REMOTE_WRITE),
        };
        ensure(flags & !known == 0, Errno(FI_EBADFLAGS))?;
        ensure(self.counters.iter().all(|(it, _)| it & flags == 0), INVALID)?;
        self.counters.push((flags, Rc::clone(counter)));
        Ok(())
    }
}

/// Finds the sender of a message, on an endpoint with `FI_SOURCE`.
pub(super) type Sources = Option<Rc<Peers>>;

/// Reports one kind of operation.
pub(super) struct Reporter {
    /// The flags of its completions.
    flags: u64,
    queue: Option<Rc<CompletionQueue>>,
    counter: Option<Rc<Counter>>,
    /// `FI_COMPLETION`, unless completions are selective.
    implied: u64,
    sources: Sources,
    is_muted: Cell<bool>,
}

impl Reporter {
    /// Whether an operation with these flags reports its success; `FI_EAGAIN` if there is no room.
    #[inline(always)]
    pub(super) fn admit(&self, flags: u64) -> Result<bool> {
        let queue = self.queue.as_ref().ok_or(Errno(FI_ENOCQ))?;
        let is_loud = (flags | self.implied) & FI_COMPLETION != 0;
        if is_loud {
            queue.ensure_room(self.flags)?;
        }
        Ok(is_loud)
    }

    /// An entry for an operation that succeeded.
    #[inline(always)]
    pub(super) fn entry(&self, op_context: u64, message: Option<&MessageInfo>) -> Entry {
        self.attribute(Entry::new(self.flags, op_context, message), message)
    }

    #[inline(always)]
    fn attribute(&self, entry: Entry, message: Option<&MessageInfo>) -> Entry {
        let source = message.map_or(FI_ADDR_NOTAVAIL, |it| self.source(it.source));
        Entry { source, ..entry }
    }

    #[inline(always)]
    pub(super) fn source(&self, peer: ucp::PeerId) -> u64 {
        (self.sources.as_ref()).map_or(FI_ADDR_NOTAVAIL, |it| it.address_of(peer))
    }

    /// Queues an entry without counting it.
    #[inline(always)]
    pub(super) fn push(&self, entry: Entry) {
        if let (Some(queue), false) = (&self.queue, self.is_muted.get()) {
            queue.push(entry);
        }
    }

    #[inline(always)]
    fn count(&self, succeeded: bool) {
        if let (Some(counter), false) = (&self.counter, self.is_muted.get()) {
            counter.count(succeeded);
        }
    }

    #[inline(always)]
    pub(super) fn succeed(&self, context: u64, is_loud: bool) {
        self.count(true);
        if is_loud {
            self.push(self.entry(context, None));
        }
    }

    /// Reports the end of an operation that took several steps.
    pub(super) fn finish(&self, context: u64, result: ucp::Result<()>, is_loud: bool) {
        match result {
            Ok(()) => self.succeed(context, is_loud),
            Err(error) => self.fail(context, error),
        }
    }

    #[cold]
    fn fail(&self, context: u64, error: Error) {
        let mut entry = self.entry(context, None);
        entry.failure = Some(Failure::Error(error, 0));
        self.count(false);
        self.push(entry);
    }

    /// Answers a call that ucp refused. Where its peer is the cause, it gets an error completion.
    #[cold]
    pub(super) fn refuse(&self, context: u64, error: Error) -> Result {
        use Error::{
            InvalidArgument, Misaligned, NoResource, OutOfMemory, OutOfRange, TooLong, Unsupported,
        };
        if let NoResource | OutOfMemory | InvalidArgument | TooLong | Unsupported | OutOfRange
        | Misaligned = error
        {
            return Err(error.into());
        }
        self.finish(context, Err(error), true);
        Ok(())
    }

    #[inline(always)]
    fn complete(&self, completion: &Completion, is_loud: bool) {
        let entry = self.attribute(
            Entry::of(self.flags, completion),
            completion.message.as_ref(),
        );
        self.count(entry.failure.is_none());
        // The caller must also hear when a multi-receive's buffer is free.
        if is_loud || entry.failure.is_some() || entry.tagged.flags & FI_MULTI_RECV != 0 {
            self.push(entry);
        }
    }
}

/// A reporter, with the callbacks through which ucp reaches it.
pub(super) struct Route {
    reporter: Rc<Reporter>,
    loud: Callback,
    quiet: Callback,
    /// The queue, if it can take loud completions as receipts, which is quicker than `loud`.
    receipts: Option<Rc<CompletionQueue>>,
}

impl Route {
    fn new(reporter: Reporter) -> Self {
        let is_plain = reporter.flags == FI_RECV | FI_TAGGED
            && reporter.counter.is_none()
            && reporter.sources.is_none();
        let receipts = reporter.queue.clone().filter(|_| is_plain);
        let reporter = Rc::new(reporter);
        let [loud, quiet] = [true, false].map(|is_loud| {
            let reporter = Rc::clone(&reporter);
            Callback::new(move |completion| reporter.complete(&completion, is_loud))
        });
        Self {
            reporter,
            loud,
            quiet,
            receipts,
        }
    }

    #[inline(always)]
    pub(super) fn notify(&self, context: u64, is_loud: bool) -> Notify {
        match (is_loud, &self.receipts) {
            (true, Some(queue)) => queue.receipt(context),
            (true, None) => self.loud.notify(context),
            (false, _) => self.quiet.notify(context),
        }
    }

    pub(super) fn share(&self) -> Rc<Reporter> {
        Rc::clone(&self.reporter)
    }
}

impl Deref for Route {
    type Target = Reporter;

    #[inline(always)]
    fn deref(&self) -> &Reporter {
        &self.reporter
    }
}

/// The kinds of operation, in the order of `KINDS`.
#[derive(Clone, Copy)]
pub(super) enum Kind {
    Send,
    TaggedSend,
    Receive,
    TaggedReceive,
    MultiReceive,
    Write,
    Read,
    Atomic,
    FetchingAtomic,
    RemoteWrite,
}

const KINDS: [u64; 10] = [
    FI_SEND | FI_MSG,
    FI_SEND | FI_TAGGED,
    FI_RECV | FI_MSG,
    FI_RECV | FI_TAGGED,
    FI_RECV | FI_MSG | FI_MULTI_RECV,
    FI_WRITE | FI_RMA,
    FI_READ | FI_RMA,
    FI_WRITE | FI_ATOMIC,
    FI_READ | FI_ATOMIC,
    FI_REMOTE_WRITE | FI_RMA | FI_REMOTE_CQ_DATA,
];

pub(super) struct Routes([Route; KINDS.len()]);

impl Routes {
    pub(super) fn new(bindings: &Bindings, caps: u64, sources: &Sources) -> Result<Self> {
        let transmits = FI_SEND | FI_READ | FI_WRITE;
        ensure(
            caps & transmits == 0 || bindings.tx.is_some(),
            Errno(FI_ENOCQ),
        )?;
        ensure(
            caps & FI_RECV == 0 || bindings.rx.is_some(),
            Errno(FI_ENOCQ),
        )?;
        Ok(Self(KINDS.map(|flags| {
            let side = if flags & transmits == 0 {
                &bindings.rx
            } else {
                &bindings.tx
            };
            let is_selective = side.as_ref().is_some_and(|it| it.is_selective);
            let counter = bindings.counters.iter().find(|(it, _)| it & flags != 0);
            Route::new(Reporter {
                flags,
                queue: side.as_ref().map(|it| Rc::clone(&it.entries)),
                counter: counter.map(|(_, it)| Rc::clone(it)),
                implied: if is_selective { 0 } else { FI_COMPLETION },
                sources: sources.clone(),
                is_muted: Cell::new(false),
            })
        })))
    }

    #[inline(always)]
    pub(super) fn of(&self, kind: Kind) -> &Route {
        &self.0[kind as usize]
    }

    /// Nothing is reported from now on. No other endpoint may progress until these are dropped.
    pub(super) fn mute(&self) {
        self.0.iter().for_each(|it| it.is_muted.set(true));
        if let Some(queue) = &self.of(Kind::TaggedReceive).receipts {
            queue.enter_receipts();
        }
    }
}

impl Drop for Routes {
    fn drop(&mut self) {
        let route = self.of(Kind::TaggedReceive);
        if let (Some(queue), true) = (&route.receipts, route.is_muted.get()) {
            queue.discard_receipts();
        }
    }
}

/// How far an operation with these flags must have come when it completes.
#[inline(always)]
pub(super) fn level(flags: u64) -> Level {
    if flags & FI_MATCH_COMPLETE != 0 {
        Level::Matched
    } else if flags & FI_DELIVERY_COMPLETE != 0 {
        Level::Delivered
    } else if flags & FI_TRANSMIT_COMPLETE != 0 {
        Level::Transmitted
    } else {
        Level::Local
    }
}
