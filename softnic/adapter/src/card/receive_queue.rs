//! Receive queues: a queue pair's own cyclic one, or a shared one whose entries are linked.

use std::sync::Arc;

use super::Owner;
use super::keys::Buffer;
use crate::memory::{BigEndian, QueueMemory};
use crate::report::{Violation, ensure};

pub(crate) const RECEIVE_SLOT: usize = 0;
/// The key that ends an entry's list of buffers.
pub(crate) const END_OF_LIST: u32 = 0x100;
pub(crate) const MAX_STRIDE: usize = 512;

/// The memory of a receive queue, as the card and the program both see it.
#[derive(Clone, Debug)]
pub(crate) struct ReceiveRing {
    pub(crate) entries: Arc<QueueMemory>,
    pub(crate) record: Arc<QueueMemory>,
    pub(crate) count: u32,
    pub(crate) stride: usize,
    /// Whether each entry starts with 16 bytes that hold the index of the next.
    pub(crate) is_linked: bool,
}

impl ReceiveRing {
    pub(crate) fn slot(&self, index: u16) -> usize {
        usize::from(index) & (self.count as usize - 1)
    }

    /// Where an entry's data segments start, and how many fit.
    pub(crate) fn segments(&self, index: u16) -> (usize, usize) {
        let skipped = if self.is_linked { 16 } else { 0 };
        (
            self.slot(index) * self.stride + skipped,
            (self.stride - skipped) / 16,
        )
    }

    pub(crate) fn buffers(&self, index: u16) -> Vec<Buffer> {
        let (start, count) = self.segments(index);
        let read = |position| {
            let mut segment = [0; 16];
            self.entries.read(start + position * 16, &mut segment);
            Buffer::decode(&segment)
        };
        (0..count)
            .map(read)
            .take_while(|buffer| buffer.key != END_OF_LIST)
            .collect()
    }

    pub(crate) fn link(&self, index: u16) -> u16 {
        let mut header = [0; 4];
        self.entries
            .read(self.slot(index) * self.stride, &mut header);
        header.be16(2)
    }

    pub(crate) fn set_link(&self, index: u16, next: u16) {
        self.entries
            .write(self.slot(index) * self.stride + 2, &next.to_be_bytes());
    }
}

/// An entry that the card has taken.
#[derive(Debug)]
pub(super) struct Entry {
    pub(super) counter: u16,
    pub(super) domain: u32,
    pub(super) buffers: Vec<Buffer>,
}

#[derive(Debug)]
pub(crate) struct ReceiveQueue {
    pub(super) owner: Owner,
    domain: u32,
    ring: ReceiveRing,
    taken: u16,
    next: u16,
}

impl ReceiveQueue {
    pub(crate) fn new(owner: Owner, domain: u32, ring: ReceiveRing) -> Self {
        Self {
            owner,
            domain,
            ring,
            taken: 0,
            next: 0,
        }
    }

    pub(super) fn reset(&mut self) {
        (self.taken, self.next) = (0, 0);
        self.ring.record.set_record(RECEIVE_SLOT, 0);
    }

    pub(super) fn take(&mut self) -> Result<Option<Entry>, Violation> {
        let posted = (self.ring.record.record(RECEIVE_SLOT) as u16).wrapping_sub(self.taken);
        if posted == 0 {
            return Ok(None);
        }
        // The card reads an entry's link when it takes the entry, so the tail is never posted.
        let room = self.ring.count - u32::from(self.ring.is_linked);
        ensure!(
            u32::from(posted) <= room,
            "receive counter",
            "overflow: {posted} posted of {room}"
        );
        let counter = self.next;
        let next = if self.ring.is_linked {
            self.ring.link(counter)
        } else {
            counter.wrapping_add(1)
        };
        ensure!(
            !self.ring.is_linked || (u32::from(next) < self.ring.count && next != counter),
            "next_wqe_index",
            "entry {counter} links to {next}, which is not another of the {} entries",
            self.ring.count
        );
        (self.next, self.taken) = (next, self.taken.wrapping_add(1));
        Ok(Some(Entry {
            counter,
            domain: self.domain,
            buffers: self.ring.buffers(counter),
        }))
    }
}
