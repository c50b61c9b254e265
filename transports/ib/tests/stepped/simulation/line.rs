//! One endpoint's operations, and what must be true of them.

use std::{cell::Cell, rc::Rc, task::Poll};

use ucrux_uct::{
    AmId, AtomicOp, Completion, EndpointRef, Error, Finished, Memory, Pending, Region, RemoteKey,
    Result, Step,
};

pub(super) const ID: AmId = AmId::new(3);
/// A line's window has a counter for atomics, a stamp for puts, and bytes that never change.
pub(super) const COUNTER: usize = 0;
pub(super) const STAMP: usize = 8;
pub(super) const CONSTANT: usize = 16;
pub(super) const MAX_LEN: usize = 128;

/// The bytes that messages carry and gets find.
pub(super) const PATTERN: [u8; MAX_LEN] = {
    let (mut bytes, mut index) = ([0; MAX_LEN], 0);
    while index < MAX_LEN {
        bytes[index] = index as u8 ^ 0x5a;
        index += 1;
    }
    bytes
};

#[derive(Clone, Copy, Debug)]
pub(super) enum Action {
    Short(usize),
    Buffered(usize),
    InPlace(usize),
    Put,
    PutBuffered,
    Get(usize),
    GetBuffered(usize),
    Add,
    FetchAdd,
    Flush,
    Fence,
}

#[derive(Debug, Default)]
pub(super) struct Books {
    pub(super) sent: Cell<u64>,
    pub(super) received: Cell<u64>,
    adds: Cell<u64>,
    stamp: Cell<u64>,
    /// The oldest stamp that the window may be left with, since later puts may have overtaken it.
    oldest_stamp: Cell<u64>,
    /// Whether there was a put since the last fence.
    is_unfenced: Cell<bool>,
    /// Operations and requests that were accepted and have not ended.
    pub(super) open: Cell<u32>,
    queued: Cell<u32>,
    dequeued: Cell<u32>,
    /// Calls of the error and peer-closed handlers.
    pub(super) endings: Cell<u32>,
    pub(super) closed: Cell<bool>,
    /// Whether a fault may have cost it operations.
    pub(super) exposed: Cell<bool>,
}

pub(super) struct Line {
    pub(super) number: u64,
    pub(super) from: usize,
    pub(super) to: usize,
    pub(super) books: Books,
    /// Whether the target's card lets puts overtake each other.
    pub(super) reorders: bool,
    /// At the target.
    pub(super) window: Region,
    pub(super) key: RemoteKey,
    /// At the initiator; it holds the pattern.
    pub(super) source: Region,
}

impl Line {
    pub(super) fn receive(&self, header: u64, bytes: &[u8]) {
        assert_eq!(
            header,
            self.number << 32 | self.books.received.get(),
            "out of order"
        );
        assert_eq!(bytes, &PATTERN[..bytes.len()]);
        self.books.received.update(|count| count + 1);
    }

    fn word(&self, offset: usize) -> u64 {
        self.window.atomic(offset, AtomicOp::Add(0_u64)).unwrap()
    }

    /// Checks that every accepted put and add was applied, once.
    pub(super) fn assert_applied(&self) {
        let (books, stamp) = (&self.books, self.word(STAMP));
        assert_eq!(self.word(COUNTER), books.adds.get());
        let allowed = books.oldest_stamp.get()..=books.stamp.get();
        assert!(allowed.contains(&stamp), "{stamp} is not in {allowed:?}");
    }

    #[track_caller]
    fn allow(&self, error: Error) {
        let books = &self.books;
        let is_closed = books.closed.get() && matches!(error, Error::Closed | Error::Canceled);
        assert!(
            books.exposed.get() || is_closed,
            "line {}: {error:?} without a cause",
            self.number
        );
    }

    /// Starts an operation whose success `verify` checks.
    fn watch<T>(
        self: &Rc<Self>,
        start: impl FnOnce(&Completion) -> Result<Poll<T>>,
        verify: impl FnOnce(&Self, &Completion) + 'static,
    ) -> Result<()> {
        let (line, mut verify) = (Rc::clone(self), Some(verify));
        let done = Completion::with_callback(move |finished: Finished<'_>| {
            let verify = verify.take().expect("an operation completes once");
            line.books.open.update(|open| open - 1);
            match finished.result() {
                Ok(()) => verify(&line, finished.completion()),
                Err(error) => line.allow(error),
            }
        });
        let started = start(&done);
        let accepted = matches!(started, Ok(Poll::Pending));
        assert_eq!(done.outstanding(), accepted.into());
        self.books.open.update(|open| open + u32::from(accepted));
        started.map(drop)
    }

    /// Returns false if it was refused for lack of resources.
    pub(super) fn attempt(self: &Rc<Self>, endpoint: &EndpointRef, action: Action) -> bool {
        let books = &self.books;
        let (header, stamp) = (self.number << 32 | books.sent.get(), books.stamp.get() + 1);
        let (adds, constant) = (books.adds.get(), self.key.at(CONSTANT));
        let outcome = match action {
            Action::Short(len) => endpoint.am_short(ID, header, &PATTERN[..len]),
            Action::Buffered(len) => {
                let bytes = [&header.to_le_bytes(), &PATTERN[..len]].concat();
                endpoint.am_bcopy(ID, |to| to.put(&bytes)).map(drop)
            }
            Action::InPlace(len) => {
                let pieces =
                    [0..len / 2, len / 2..len].map(|range| self.source.iov(range).unwrap());
                let header = header.to_le_bytes();
                self.watch(
                    |done| endpoint.am_zcopy(ID, &header, &pieces, Some(done)),
                    |_, _| {},
                )
            }
            Action::Put => endpoint.put_short(&stamp.to_ne_bytes(), self.key.at(STAMP)),
            Action::PutBuffered => {
                let packed =
                    endpoint.put_bcopy(|to| to.put(&stamp.to_ne_bytes()), self.key.at(STAMP));
                packed.map(drop)
            }
            Action::Get(len) => self.watch(
                |done| endpoint.get_short(&mut [0; 64][..len / 2], constant, done),
                move |_, done| assert_eq!(done.reply()[..len / 2], PATTERN[..len / 2]),
            ),
            Action::GetBuffered(len) => {
                let memory = Memory::from(vec![0; len]);
                let filled = memory.clone();
                let verify = move |_: &Self, _: &Completion| {
                    let mut bytes = vec![0; len];
                    filled.read(0, &mut bytes).unwrap();
                    assert_eq!(bytes, PATTERN[..len]);
                };
                self.watch(
                    |done| endpoint.get_bcopy(&memory, .., constant, Some(done)),
                    verify,
                )
            }
            Action::Add => endpoint.atomic(AtomicOp::Add(1_u64), self.key.at(COUNTER)),
            Action::FetchAdd => self.watch(
                |done| endpoint.atomic_fetch(AtomicOp::Add(1_u64), self.key.at(COUNTER), done),
                move |_, done| assert_eq!(done.fetched::<u64>(), adds),
            ),
            Action::Flush => {
                // After a cancel, a flush only waits for the operations to end.
                let is_canceled = !endpoint.state().is_alive();
                let oldest = books.oldest_stamp.get();
                let verify = move |line: &Self, _: &Completion| {
                    let applied = line.word(COUNTER) >= adds && line.word(STAMP) >= oldest;
                    assert!(applied || is_canceled, "a flush finished early");
                };
                self.watch(|done| endpoint.flush(Some(done)), verify)
            }
            Action::Fence => endpoint.fence(),
        };
        match (outcome, action) {
            (Err(Error::NoResource), _) => return false,
            (Err(error), _) => self.allow(error),
            (_, Action::Short(_) | Action::Buffered(_) | Action::InPlace(_)) => {
                books.sent.update(|n| n + 1)
            }
            (_, Action::Put | Action::PutBuffered) => {
                books.stamp.set(stamp);
                if !books.is_unfenced.replace(self.reorders) {
                    books.oldest_stamp.set(stamp);
                }
            }
            (_, Action::Fence) => books.is_unfenced.set(false),
            (_, Action::Add | Action::FetchAdd) => books.adds.set(adds + 1),
            _ => {}
        }
        true
    }

    /// Does `action` now or, in its turn, from the pending queue.
    pub(super) fn submit(self: &Rc<Self>, endpoint: &EndpointRef, action: Action) {
        if self.attempt(endpoint, action) {
            return;
        }
        let (line, turn) = (Rc::clone(self), self.books.queued.get());
        let request = Pending::new(move |endpoint| {
            assert_eq!(turn, line.books.dequeued.get(), "requests ran out of order");
            if !line.attempt(endpoint, action) {
                return Step::Blocked;
            }
            line.dequeue();
            Step::Done
        });
        match endpoint.pending_add(&request) {
            Ok(()) => {
                self.books.queued.set(turn + 1);
                self.books.open.update(|open| open + 1);
            }
            Err(Error::Busy) => self.submit(endpoint, action),
            Err(error) => self.allow(error),
        }
    }

    pub(super) fn dequeue(&self) {
        self.books.dequeued.update(|count| count + 1);
        self.books.open.update(|open| open - 1);
    }
}
