//! Completion queues.

mod slots;

use std::{
    cell::{Cell, RefCell},
    collections::VecDeque,
    mem::MaybeUninit,
    rc::Rc,
    sync::atomic::{AtomicBool, Ordering::SeqCst},
};

pub(crate) use slots::open;
use ucrux::ucp::{self, Completion, Error, MessageInfo, Notify};

use crate::{
    abi::*,
    error::{self, AGAIN, Errno, INVALID, Result, ensure},
    object::{Class, Handle},
    wait::Waiter,
};

const TAGGED_WORDS: usize = size_of::<fi_cq_tagged_entry>() / 8;

#[derive(Clone, Copy)]
pub(crate) struct Entry {
    /// Every shorter format is a prefix of this one.
    pub(crate) tagged: fi_cq_tagged_entry,
    pub(crate) source: u64,
    pub(crate) failure: Option<Failure>,
}

#[derive(Clone, Copy)]
pub(crate) enum Failure {
    /// With how many bytes of a truncated message were dropped.
    Error(Error, usize),
    /// A peek found nothing.
    NoMessage,
    /// The queue had no memory for a completion.
    Overrun,
}

impl Failure {
    /// Its `err` and `prov_errno`.
    fn numbers(self) -> (i32, i32) {
        match self {
            Self::Error(cause, _) => (Errno::from(cause).0, error::provider_number(cause)),
            Self::NoMessage => (libc::ENOMSG, 0),
            Self::Overrun => (FI_EOVERRUN, error::provider_number(Error::OutOfMemory)),
        }
    }

    fn overflow(self) -> usize {
        match self {
            Self::Error(_, overflow) => overflow,
            _ => 0,
        }
    }
}

impl Entry {
    /// A success of an unknown source.
    #[inline(always)]
    pub(crate) fn new(flags: u64, op_context: u64, message: Option<&MessageInfo>) -> Self {
        let data = message.and_then(|it| it.envelope.data());
        let tagged = fi_cq_tagged_entry {
            op_context,
            flags: flags | data.map_or(0, |_| FI_REMOTE_CQ_DATA),
            len: message.map_or(0, |it| it.len),
            buf: std::ptr::null_mut(),
            data: data.unwrap_or(0),
            tag: message.map_or(0, |it| it.envelope.tag()),
        };
        Self {
            tagged,
            source: FI_ADDR_NOTAVAIL,
            failure: None,
        }
    }

    #[inline(always)]
    pub(crate) fn of(flags: u64, completion: &Completion) -> Self {
        let mut entry = Self::new(flags, completion.context, completion.message.as_ref());
        if flags & FI_MULTI_RECV != 0 {
            entry.tagged.buf = completion.buffer.as_ptr();
        }
        if completion.more {
            entry.tagged.flags &= !FI_MULTI_RECV;
        }
        if let Err(error) = completion.result {
            let overflow = entry.tagged.len.saturating_sub(completion.len);
            entry.tagged.len -= overflow;
            entry.failure = Some(Failure::Error(error, overflow));
        }
        entry
    }

    /// Fills `out`, which is as long as an entry of some format.
    #[inline(always)]
    fn write(&self, out: &mut [MaybeUninit<u64>]) {
        let it = &self.tagged;
        let (len, buf) = (it.len as u64, it.buf.expose_provenance() as u64);
        let words = [it.op_context, it.flags, len, buf, it.data, it.tag];
        for (index, word) in words.into_iter().enumerate() {
            if let Some(out) = out.get_mut(index) {
                out.write(word);
            }
        }
    }
}

/// Transmits are refused while `size` completions are unread. Accepted ones complete regardless.
pub(crate) struct CompletionQueue {
    /// All are older than the receipts. It always has memory for one.
    entries: RefCell<VecDeque<Entry>>,
    /// Tagged receives that need no counting and no source. ucp puts them here without a callback.
    receipts: ucp::CompletionQueue,
    size: usize,
    /// How many completions may be unread before a new operation needs a closer look: the size, or
    /// what there is memory for.
    room: Cell<usize>,
    /// Set from the loss of a completion until the entries have run out and that is reported.
    is_overrun: Cell<bool>,
    /// The length of the format, in words.
    words: usize,
    waiter: Option<Rc<Waiter>>,
    is_signaled: AtomicBool,
    message: RefCell<[MaybeUninit<u8>; 128]>,
}

impl Class for CompletionQueue {
    type Header = fid_cq;
}

impl CompletionQueue {
    #[inline]
    pub(crate) fn push(&self, entry: Entry) {
        if !self.receipts.is_empty() {
            self.enter_receipts();
        }
        self.enter(entry);
    }

    #[inline(always)]
    fn enter(&self, entry: Entry) {
        let mut entries = self.entries.borrow_mut();
        match entries.len() < entries.capacity() || entries.try_reserve(1).is_ok() {
            true => entries.push_back(entry),
            false => self.is_overrun.set(true),
        }
    }

    #[inline(always)]
    pub(crate) fn receipt(&self, context: u64) -> Notify {
        self.receipts.notify(context)
    }

    #[inline(always)]
    fn pop_receipt(&self) -> Option<Entry> {
        let receipt = self.receipts.pop()?;
        Some(Entry::of(FI_RECV | FI_TAGGED, &receipt))
    }

    /// Turns the receipts so far into entries.
    #[inline(never)]
    pub(crate) fn enter_receipts(&self) {
        while let Some(entry) = self.pop_receipt() {
            self.enter(entry);
        }
    }

    pub(crate) fn discard_receipts(&self) {
        while self.receipts.pop().is_some() {}
    }

    #[inline(always)]
    fn len(&self) -> usize {
        self.entries.borrow().len() + self.receipts.len()
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Whether it takes a new operation with these completion flags.
    #[inline(always)]
    pub(crate) fn ensure_room(&self, flags: u64) -> Result {
        match self.len() < self.room.get() {
            true => Ok(()),
            false => self.make_room(flags),
        }
    }

    /// A receive may be posted by a caller that is reading this queue, and so cannot empty it.
    #[cold]
    fn make_room(&self, flags: u64) -> Result {
        ensure(self.len() < self.size || flags & FI_RECV != 0, AGAIN)?;
        let mut entries = self.entries.borrow_mut();
        entries.try_reserve(self.receipts.len() + 1)?;
        self.room.set(self.size.min(entries.capacity()));
        Ok(())
    }

    fn has_news(&self) -> bool {
        self.is_signaled.load(SeqCst) || !self.is_empty()
    }

    /// It touches nothing of the domain's, since its caller is another thread than the sleeper at
    /// every threading level. A sleeper therefore looks for a signal after it has armed.
    fn signal(&self) -> Result {
        let waiter = self.waiter.as_ref().ok_or(INVALID)?;
        self.is_signaled.store(true, SeqCst);
        waiter.wake();
        Ok(())
    }

    fn take_signal(&self) -> bool {
        self.is_signaled.swap(false, SeqCst)
    }

    /// Moves the successes before the first failure to `out`, and their sources to `sources` as far
    /// as that goes.
    #[inline(always)]
    fn take(
        &self,
        out: &mut [MaybeUninit<u64>],
        sources: &mut [MaybeUninit<u64>],
    ) -> Result<usize> {
        // What a caller that waits for one message finds.
        if self.entries.borrow().is_empty() {
            ensure(!self.receipts.is_empty(), AGAIN)?;
            if self.receipts.len() == 1
                && self.words == TAGGED_WORDS
                && sources.is_empty()
                && let Some(out) = out.first_chunk_mut::<TAGGED_WORDS>()
                && let Some(entry) = self.pop_receipt()
            {
                if entry.failure.is_none() {
                    entry.write(out);
                    return Ok(1);
                }
                self.push(Entry { ..entry });
            }
        }
        self.take_any(out, sources)
    }

    #[inline(never)]
    fn take_any(
        &self,
        out: &mut [MaybeUninit<u64>],
        sources: &mut [MaybeUninit<u64>],
    ) -> Result<usize> {
        let mut entries = self.entries.borrow_mut();
        self.refill(&mut entries);
        let first = entries.front().ok_or(AGAIN)?;
        ensure(first.failure.is_none(), Errno(FI_EAVAIL))?;
        let (mut count, mut out) = (0, out);
        while let Some(out) = out.split_off_mut(..self.words)
            && let Some(entry) = entries.pop_front_if(|it| it.failure.is_none())
        {
            entry.write(out);
            if let Some(source) = sources.get_mut(count) {
                source.write(entry.source);
            }
            count += 1;
            self.refill(&mut entries);
        }
        Ok(count)
    }

    /// Once `entries` has run out, gives it what is to be read next. That takes no new memory.
    #[inline(always)]
    fn refill(&self, entries: &mut VecDeque<Entry>) {
        if !entries.is_empty() {
            return;
        }
        if self.is_overrun.take() {
            let mut entry = Entry::new(0, 0, None);
            entry.failure = Some(Failure::Overrun);
            entries.push_back(entry);
        } else if let Some(entry) = self.pop_receipt() {
            entries.push_back(entry);
        }
    }

    fn take_failure(&self) -> Result<(Entry, Failure)> {
        if (self.entries.borrow().front()).is_none_or(|it| it.failure.is_none()) {
            self.enter_receipts();
        }
        let mut entries = self.entries.borrow_mut();
        let mut failures = entries.iter().enumerate();
        let found = failures.find_map(|(index, it)| Some((index, *it, it.failure?)));
        let (index, entry, failure) = found.ok_or(AGAIN)?;
        entries.remove(index);
        self.refill(&mut entries);
        Ok((entry, failure))
    }
}

impl Handle<CompletionQueue> {
    pub(crate) fn try_wait(&self) -> Result {
        let (queue, domain) = (&self.state, &self.domain);
        let waiter = queue.waiter.as_ref().ok_or(INVALID)?;
        let armed = domain.locked(|| waiter.arm(domain, || queue.has_news()));
        ensure(!queue.take_signal(), AGAIN).and(armed)
    }
}
