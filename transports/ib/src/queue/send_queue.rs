//! A send queue with its credits, and a record of what each work request in flight holds.

use std::collections::VecDeque;

use ucrux_uct::{Error, Result, Span, transport::Operation};

use super::{Buffer, Completed, Destination, Request, Ring, Work};
use crate::{driver::Resources, path::Path};

/// What is to be made of a buffer that a get or atomic has filled.
#[derive(Clone, Copy, Default)]
pub(crate) enum Reply {
    #[default]
    None,
    /// Give this many bytes to the completion.
    Bytes(usize),
    /// Give it a word of this many bytes.
    Word(usize),
    /// Copy to memory that the operation keeps alive.
    Copy(*mut u8, usize),
}

/// What a work request holds until it completes. Short sends hold nothing, and so have no record.
#[derive(Default)]
pub(crate) struct Record {
    pub(crate) operation: Option<Operation>,
    pub(crate) buffer: Option<Buffer>,
    pub(crate) reply: Reply,
    /// Bytes counted against the limit on gets in flight.
    pub(crate) read: usize,
}

impl Record {
    pub(crate) fn of(operation: Operation) -> Self {
        Self {
            operation: Some(operation),
            ..Self::default()
        }
    }

    /// Counts a get of `len` bytes against the limit, until it is over.
    pub(crate) fn charge_read(&mut self, len: usize, resources: &mut Resources) {
        self.read = len;
        resources.reads_left -= len as isize;
    }

    pub(crate) fn settle(self, result: Result<()>, resources: &mut Resources) {
        resources.reads_left += self.read as isize;
        let filled = self.buffer.as_ref().filter(|_| result.is_ok());
        // SAFETY: the device has finished with the buffer, and replies are no longer than it.
        let read =
            |buffer: &Buffer, len| unsafe { std::slice::from_raw_parts(buffer.as_ptr(), len) };
        if let Some(operation) = self.operation {
            let host = &resources.host;
            match (filled, self.reply) {
                (Some(buffer), Reply::Bytes(len)) => {
                    host.complete_with_bytes(operation, read(buffer, len));
                }
                (Some(buffer), Reply::Word(width)) => {
                    host.complete_with_value(operation, decode_word(read(buffer, width)));
                }
                (Some(buffer), Reply::Copy(to, len)) => {
                    // SAFETY: the core keeps the memory until the operation is complete.
                    let copied = unsafe { Span::from_raw(to, len) }.write(read(buffer, len));
                    host.complete(operation, copied);
                }
                _ => host.complete(operation, result),
            }
        }
        if let Some(buffer) = self.buffer {
            resources.buffers.give_back(buffer);
        }
    }
}

fn decode_word(bytes: &[u8]) -> u64 {
    match bytes.try_into() {
        Ok(wide) => u64::from_ne_bytes(wide),
        Err(_) => u32::from_be_bytes(bytes.try_into().expect("four or eight bytes")).into(),
    }
}

/// Work requests are named by their first slot's index, which wraps at 16 bits.
pub(crate) struct SendQueue<R> {
    pub(crate) ring: R,
    /// Credits, in slots. One is enough for any work request, so it can go below zero.
    pub(crate) available: i32,
    pub(crate) capacity: i32,
    next: u16,
    newest: u16,
    completed: u16,
    /// A fence is due while this differs from the interface's.
    pub(crate) fence_beat: u64,
    records: VecDeque<(u16, Record)>,
}

impl<R: Ring> SendQueue<R> {
    pub(crate) fn new(ring: R, path: &Path) -> Self {
        let limit = path.reliable.tx_max_bb.unwrap_or(u32::MAX);
        let capacity = u32::from(ring.capacity()).min(limit) as i32;
        Self {
            ring,
            available: capacity,
            capacity,
            next: 0,
            newest: u16::MAX,
            completed: u16::MAX,
            fence_beat: 0,
            records: VecDeque::new(),
        }
    }

    #[inline(always)]
    pub(crate) fn has_room(&self) -> bool {
        self.available > 0
    }

    #[inline(always)]
    pub(crate) fn is_idle(&self) -> bool {
        self.newest == self.completed
    }

    /// The index that the next work request gets.
    #[inline(always)]
    pub(crate) fn next(&self) -> u16 {
        self.next
    }

    #[inline(always)]
    pub(crate) fn newest(&self) -> u16 {
        self.newest
    }

    /// Slots from the last work request completed to the newest: at least one for each in flight.
    #[inline(always)]
    pub(crate) fn in_flight(&self) -> u16 {
        self.newest.wrapping_sub(self.completed)
    }

    /// Whether `index` lies among the work requests in flight.
    pub(crate) fn is_pending(&self, index: u16) -> bool {
        self.newest.wrapping_sub(index) < self.in_flight()
    }

    /// Posts `request`, whose memory the `record` keeps alive. The caller has seen that there is room.
    #[inline(always)]
    pub(crate) fn post(
        &mut self,
        resources: &Resources,
        destination: Option<&Destination>,
        request: Request<'_>,
        record: Option<Record>,
        signal: bool,
    ) {
        self.post_on(0, resources, destination, request, record, signal);
    }

    /// The same on a stream channel of a DCI.
    #[inline(always)]
    pub(crate) fn post_on(
        &mut self,
        channel: u8,
        resources: &Resources,
        destination: Option<&Destination>,
        request: Request<'_>,
        record: Option<Record>,
        signal: bool,
    ) {
        debug_assert!(signal || record.is_none());
        let fence =
            std::mem::replace(&mut self.fence_beat, resources.fence_beat) != resources.fence_beat;
        let (index, work) = (
            self.next,
            Work {
                request,
                destination,
                channel,
                signal,
                fence,
            },
        );
        // SAFETY: there is a credit, and the record is kept until the completion.
        let slots = unsafe { self.ring.post(index, work) };
        self.spend(index, slots);
        if let Some(record) = record {
            self.keep(index, record);
        }
    }

    /// Keeps `record` until the newest work request, at `index`, completes.
    #[inline(always)]
    pub(crate) fn keep(&mut self, index: u16, record: Record) {
        self.records.push_back((index, record));
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, index: u16, slots: u16) {
        (self.newest, self.next) = (index, index.wrapping_add(slots));
        self.available -= i32::from(slots);
    }

    #[inline(always)]
    pub(crate) fn is_fenced(&self, resources: &Resources) -> bool {
        self.fence_beat != resources.fence_beat
    }

    /// Has the next work request wait for earlier ones.
    pub(crate) fn fence(&mut self, resources: &Resources) {
        self.fence_beat = resources.fence_beat.wrapping_sub(1);
    }

    /// Completes `operation` with the work request at `index`, which is in flight and signalled.
    pub(crate) fn follow(&mut self, index: u16, operation: Operation) {
        let age = |index: u16| self.newest.wrapping_sub(index);
        let place = (self.records).partition_point(|(other, _)| age(*other) >= age(index));
        self.records.insert(place, (index, Record::of(operation)));
    }

    /// Takes a completion in: its operations end with `result`, and its credits return.
    #[inline(always)]
    pub(crate) fn retire(
        &mut self,
        done: Completed,
        result: Result<()>,
        resources: &mut Resources,
    ) {
        self.deliver_reply(done);
        self.advance(done.index);
        if self.holds_anything() {
            self.settle(result, resources);
        }
    }

    /// Moves a reply out of its completion, which can then be retired at any later time.
    #[inline(always)]
    pub(crate) fn deliver_reply(&mut self, mut done: Completed) -> Completed {
        if let Some(reply) = done.inline_reply.take() {
            // SAFETY: the completion is this ring's, and nothing was posted since it was read.
            unsafe { self.ring.deliver_reply(done.index, reply) };
        }
        done
    }

    #[inline(always)]
    pub(crate) fn holds_anything(&self) -> bool {
        !self.records.is_empty()
    }

    /// Recomputes the credits from the completion of `index`, and returns whether the queue is
    /// idle.
    #[inline(always)]
    pub(crate) fn advance(&mut self, index: u16) -> bool {
        self.completed = index;
        self.available = self.capacity;
        if self.is_idle() {
            return true;
        }
        self.available -= i32::from(self.in_flight());
        false
    }

    #[inline(never)]
    fn settle(&mut self, result: Result<()>, resources: &mut Resources) {
        while let Some(record) = self.take_finished() {
            record.settle(result, resources);
        }
    }

    /// The oldest record, if its work request is no longer in flight.
    #[inline]
    pub(crate) fn take_finished(&mut self) -> Option<Record> {
        let &(index, _) = self.records.front()?;
        if self.is_pending(index) {
            return None;
        }
        self.records.pop_front().map(|(_, record)| record)
    }

    /// Starts again from slot zero, as the device does after a reset.
    pub(crate) fn rewind(&mut self) {
        debug_assert!(self.records.is_empty());
        (self.next, self.newest, self.completed) = (0, u16::MAX, u16::MAX);
        self.available = self.capacity;
    }

    /// Fails the work in flight without waiting for completions, for a device that makes no more.
    pub(crate) fn abort(&mut self, resources: &mut Resources) {
        if self.ring.qp().reset().is_err() {
            resources.host.leak_operations();
        }
        (self.completed, self.available) = (self.newest, 0);
        self.settle(Err(Error::Io), resources);
    }
}
