//! Completion queues: entries, ownership, overrun and arming.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ucrux_rdma_core_sys::IBV_EVENT_CQ_ERR;

use super::Owner;
use crate::events::Notifier;
use crate::layout::cqe;
use crate::memory::{BigEndian, QueueMemory};
use crate::os::Errno;
use crate::report::{Violation, ensure};

/// Why a work request failed.
pub(crate) mod syndrome {
    pub(crate) const LOCAL_LENGTH: u8 = 0x01;
    pub(crate) const LOCAL_OPERATION: u8 = 0x02;
    pub(crate) const LOCAL_PROTECTION: u8 = 0x04;
    pub(crate) const FLUSHED: u8 = 0x05;
    pub(crate) const BAD_RESPONSE: u8 = 0x10;
    pub(crate) const INVALID_REQUEST: u8 = 0x12;
    pub(crate) const REMOTE_ACCESS: u8 = 0x13;
    pub(crate) const REMOTE_OPERATION: u8 = 0x14;
    pub(crate) const RETRIES_EXHAUSTED: u8 = 0x15;
    pub(crate) const RNR_RETRIES_EXHAUSTED: u8 = 0x16;
    pub(crate) const ABORTED: u8 = 0x22;
}

/// What an entry reports.
pub(crate) mod kind {
    pub(crate) const SENT: u8 = 0;
    pub(crate) const WRITTEN_WITH_IMMEDIATE: u8 = 1;
    pub(crate) const RECEIVED: u8 = 2;
    pub(crate) const RECEIVED_WITH_IMMEDIATE: u8 = 3;
    pub(crate) const SEND_FAILED: u8 = 13;
    pub(crate) const RECEIVE_FAILED: u8 = 14;
    pub(crate) const INVALID: u8 = 15;
}

pub(crate) const CONSUMER_SLOT: usize = 0;
pub(crate) const ARM_SLOT: usize = 1;
pub(crate) const ARM_DOORBELL: usize = 0x20;
pub(crate) const ARM_SOLICITED: u32 = 1 << 24;
pub(crate) const INDEX_MASK: u32 = 0xff_ffff;
pub(crate) const SCATTERED_32: u8 = 4;
pub(crate) const SCATTERED_64: u8 = 8;
const VENDOR_SYNDROME_ABORTED: u8 = 0x99;

#[derive(Debug, Default)]
pub(super) struct Completion<'a> {
    pub(super) kind: u8,
    pub(super) queue_pair: u32,
    /// The first block of a send, or the entry of a receive.
    pub(super) counter: u16,
    pub(super) send_opcode: u8,
    pub(super) syndrome: u8,
    pub(super) len: u32,
    pub(super) immediate: u32,
    pub(super) solicited: bool,
    pub(super) shared_queue: u32,
    pub(super) source_lid: u16,
    /// The GRH flag, service level and number of the sender.
    pub(super) source_word: u32,
    /// Data that goes in the entry instead of the posted buffer.
    pub(super) scattered: &'a [u8],
}

impl fmt::Display for Completion<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = match self.kind {
            kind::SENT => "REQ",
            kind::WRITTEN_WITH_IMMEDIATE => "RESP_WR_IMM",
            kind::RECEIVED => "RESP_SEND",
            kind::RECEIVED_WITH_IMMEDIATE => "RESP_SEND_IMM",
            kind::SEND_FAILED => "REQ_ERR",
            _ => "RESP_ERR",
        };
        write!(f, "{name} counter={}", self.counter)?;
        if self.syndrome != 0 {
            return write!(f, " syndrome={:#04x}", self.syndrome);
        }
        write!(f, " bytes={} scattered={}", self.len, self.scattered.len())?;
        if self.kind != kind::SENT {
            let (source, solicited) = (self.source_word & INDEX_MASK, u8::from(self.solicited));
            write!(
                f,
                " from={source:#08x} imm={:#x} solicited={solicited}",
                self.immediate
            )?;
        }
        Ok(())
    }
}

/// The memory of a completion queue, as the card and the program both see it.
#[derive(Clone, Debug)]
pub(crate) struct CompletionRing {
    pub(crate) entries: Arc<QueueMemory>,
    pub(crate) record: Arc<QueueMemory>,
    pub(crate) register: Arc<QueueMemory>,
    pub(crate) count: u32,
    pub(crate) stride: usize,
}

impl CompletionRing {
    pub(crate) fn new(count: u32, stride: usize) -> Result<Self, Errno> {
        let ring = Self {
            entries: QueueMemory::new(count as usize * stride)?,
            record: QueueMemory::new(8)?,
            register: QueueMemory::new(ARM_DOORBELL + 8)?,
            count,
            stride,
        };
        for index in 0..count {
            ring.entries
                .write(ring.offset(index) + cqe::OP_OWN, &[kind::INVALID << 4]);
        }
        Ok(ring)
    }

    /// Where the last 64 bytes of an entry start.
    pub(crate) fn offset(&self, index: u32) -> usize {
        ((index & (self.count - 1)) as usize + 1) * self.stride - 64
    }

    pub(crate) fn owner_bit(&self, index: u32) -> u8 {
        u8::from(index & self.count != 0)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Armed {
    No,
    ForSolicited,
    ForAny,
}

#[derive(Debug)]
pub(crate) struct CompletionQueue {
    pub(super) owner: Owner,
    number: u32,
    ring: CompletionRing,
    ignores_overrun: bool,
    channel: Option<Notifier>,
    errors: Notifier,
    overrun: bool,
    produced: u32,
    /// `produced` as it was after the latest solicited or failed entry.
    last_solicited: Option<u32>,
    armed: Armed,
    arm_sequence: u32,
    /// The sequence number of the arming that last fired. Arming with it again does nothing.
    spent_sequence: Option<u32>,
}

impl CompletionQueue {
    pub(crate) fn new(
        owner: Owner,
        number: u32,
        ring: CompletionRing,
        ignores_overrun: bool,
        channel: Option<Notifier>,
        errors: Notifier,
    ) -> Self {
        Self {
            owner,
            number,
            ring,
            ignores_overrun,
            channel,
            errors,
            overrun: false,
            produced: 0,
            last_solicited: None,
            armed: Armed::No,
            arm_sequence: 0,
            spent_sequence: None,
        }
    }

    pub(super) fn push(&mut self, completion: &Completion<'_>) -> Result<(), Violation> {
        if self.overrun {
            return Ok(());
        }
        let consumed = self.ring.record.record(CONSUMER_SLOT);
        let unread = self.produced.wrapping_sub(consumed) & INDEX_MASK;
        if unread >= self.ring.count && !self.ignores_overrun {
            self.overrun = true;
            self.errors.raise(IBV_EVENT_CQ_ERR);
            let (count, produced) = (self.ring.count, self.produced);
            let rule = format!("overrun: is {consumed} with {produced} written to {count} entries");
            return Err(Violation::new("consumer index", rule));
        }
        self.write_entry(completion);
        self.produced = self.produced.wrapping_add(1);
        let solicited = completion.solicited || completion.syndrome != 0;
        if solicited {
            self.last_solicited = Some(self.produced);
        }
        if self.armed == Armed::ForAny || (self.armed == Armed::ForSolicited && solicited) {
            self.fire();
        }
        Ok(())
    }

    fn write_entry(&self, completion: &Completion<'_>) {
        let offset = self.ring.offset(self.produced);
        let mut entry = [0; cqe::OP_OWN];
        entry.set_be16(cqe::SOURCE_LID, completion.source_lid);
        entry.set_be32(cqe::SOURCE, completion.source_word);
        entry.set_be32(cqe::SRQN, completion.shared_queue);
        entry.set_be32(cqe::IMMEDIATE, completion.immediate);
        entry.set_be32(cqe::BYTE_COUNT, completion.len);
        if completion.syndrome == syndrome::ABORTED {
            entry[cqe::VENDOR_SYNDROME] = VENDOR_SYNDROME_ABORTED;
        }
        entry[cqe::SYNDROME] = completion.syndrome;
        entry.set_be32(
            cqe::OPCODE_QPN,
            u32::from(completion.send_opcode) << 24 | completion.queue_pair,
        );
        entry.set_be16(cqe::WQE_COUNTER, completion.counter);
        let format = match completion.scattered.len() {
            0 => 0,
            len @ ..=32 => {
                // Scattered data overwrites the sender's address, however short it is.
                entry[..32].fill(0);
                entry[..len].copy_from_slice(completion.scattered);
                SCATTERED_32
            }
            _ => {
                self.ring.entries.write(offset - 64, completion.scattered);
                SCATTERED_64
            }
        };
        self.ring.entries.write(offset, &entry);
        let flags =
            format | u8::from(completion.solicited) << 1 | self.ring.owner_bit(self.produced);
        self.ring
            .entries
            .flag(offset + cqe::OP_OWN)
            .store(completion.kind << 4 | flags, Ordering::Release);
    }

    pub(super) fn read_doorbell(&mut self) -> Result<(), Violation> {
        let Some(ring) = self.ring.register.take_ring(ARM_DOORBELL) else {
            return Ok(());
        };
        let (command, number) = ((ring >> 32) as u32, ring as u32);
        let sequence = command >> 28 & 3;
        let unread = self.produced.wrapping_sub(command) & INDEX_MASK;
        ensure!(
            number == self.number,
            "arm doorbell",
            "names completion queue {number:#x}"
        );
        ensure!(
            unread <= INDEX_MASK / 2,
            "arm doorbell",
            "its consumer index is ahead of the card"
        );
        ensure!(
            command == 0 || self.ring.record.record(ARM_SLOT) != 0,
            "arm doorbell",
            "rung without being stored in the doorbell record first"
        );
        if self.spent_sequence == Some(sequence) {
            return Ok(());
        }
        let wanted = if command & ARM_SOLICITED == 0 {
            Armed::ForAny
        } else {
            Armed::ForSolicited
        };
        (self.armed, self.arm_sequence) = (self.armed.max(wanted), sequence);
        let is_unread = |end: u32| self.produced.wrapping_sub(end) < unread;
        if self.last_solicited.is_some_and(is_unread) || (wanted == Armed::ForAny && unread > 0) {
            self.fire();
        }
        Ok(())
    }

    fn fire(&mut self) {
        (self.armed, self.spent_sequence) = (Armed::No, Some(self.arm_sequence));
        if let Some(channel) = &self.channel {
            channel.raise(0);
        }
    }
}
