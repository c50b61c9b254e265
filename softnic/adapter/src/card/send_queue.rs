//! A send ring, its doorbell record and its doorbell.

use std::sync::Arc;

use super::wqe::{BLOCK, Control, MAX_WQE};
use crate::memory::{BigEndian, QueueMemory};
use crate::report::{Violation, ensure};

pub(crate) const SEND_SLOT: usize = 1;

/// The memory of a send queue, as the card and the program both see it.
#[derive(Clone, Debug)]
pub(crate) struct SendRing {
    pub(crate) blocks: Arc<QueueMemory>,
    pub(crate) record: Arc<QueueMemory>,
    pub(crate) count: u32,
}

/// Indices count blocks, and wrap at 16 bits.
#[derive(Debug)]
pub(super) struct SendQueue {
    ring: SendRing,
    produced: u16,
    fetched: u16,
    retired: u16,
}

impl SendQueue {
    pub(super) fn new(ring: SendRing) -> Self {
        Self {
            ring,
            produced: 0,
            fetched: 0,
            retired: 0,
        }
    }

    pub(super) fn reset(&mut self) {
        (self.produced, self.fetched, self.retired) = (0, 0, 0);
        self.ring.record.set_record(SEND_SLOT, 0);
    }

    pub(super) fn is_idle(&self) -> bool {
        self.produced == self.retired
    }

    /// The position of the first request without a completion.
    pub(super) fn oldest(&self) -> u16 {
        self.retired
    }

    pub(super) fn has_unfetched(&self) -> bool {
        self.produced != self.fetched
    }

    /// Reads the producer index, and returns whether it moved.
    pub(super) fn read_record(&mut self) -> Result<bool, Violation> {
        let produced = self.ring.record.record(SEND_SLOT) as u16;
        let used = produced.wrapping_sub(self.retired);
        let (count, previous) = (self.ring.count, self.produced);
        ensure!(
            u32::from(used) <= count,
            "producer index",
            "overflow: {produced} puts {used} unfinished blocks in a ring of {count}"
        );
        ensure!(
            used >= previous.wrapping_sub(self.retired),
            "producer index",
            "went back from {previous} to {produced}"
        );
        self.produced = produced;
        Ok(produced != previous)
    }

    /// Checks what was written to the register against the record and the ring.
    pub(super) fn check_doorbell(&self, ring: u64) -> Result<(), Violation> {
        let index = (ring >> 40) as u16;
        let behind = self.produced.wrapping_sub(index);
        ensure!(
            (1..=0x8000).contains(&behind),
            "doorbell",
            "rung for block {index}, which the doorbell record ({}) does not cover",
            self.produced
        );
        // An earlier doorbell may have covered this request, whose blocks are then free for reuse.
        if behind <= self.produced.wrapping_sub(self.retired) {
            let mut start = [0; 8];
            self.ring
                .blocks
                .read_wrapping(usize::from(index) * BLOCK, &mut start);
            let start = start.be64(0);
            ensure!(
                start == ring,
                "doorbell",
                "is {ring:#018x}, but the ring has {start:#018x}"
            );
        }
        Ok(())
    }

    /// Copies out the next request, or as much of it as was posted.
    pub(super) fn fetch<'a>(&mut self, room: &'a mut [u8; MAX_WQE]) -> Option<(Control, &'a [u8])> {
        let available = self.produced.wrapping_sub(self.fetched);
        if available == 0 {
            return None;
        }
        let offset = usize::from(self.fetched) * BLOCK;
        self.ring.blocks.read_wrapping(offset, &mut room[..16]);
        let control = Control::decode(&room[..16], self.fetched, available);
        let len = (usize::from(control.units) * 16).min(usize::from(control.blocks) * BLOCK);
        let bytes = &mut room[..len.clamp(16, MAX_WQE)];
        self.ring.blocks.read_wrapping(offset, bytes);
        self.fetched = self.fetched.wrapping_add(control.blocks);
        Some((control, bytes))
    }

    pub(super) fn retire(&mut self, control: &Control) {
        self.retired = self.retired.wrapping_add(control.blocks);
    }
}
