//! A completion queue's ring.

use std::ptr::{self, slice_from_raw_parts};

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::{ibv_cq, ibv_cq_init_attr_ex};
use ucrux_uct::SetupError;

use super::{barrier, direct, query_layout};
use crate::{
    queue::Fault,
    verbs::{Channel, Owned, Port, with_room},
};

const ENTRY: usize = size_of::<mlx5_cqe64>();
const NUMBER_MASK: u32 = 0xff_ffff;
/// The doorbell record's two words.
const CONSUMED: usize = 0;
const ARMED: usize = 1;

/// An entry that the device has finished writing. It is valid until it is handed back.
#[derive(Clone, Copy)]
pub(crate) struct Entry {
    raw: *const mlx5_cqe64,
    /// Without the owner bit, so that one comparison tells its kind.
    op_own: u8,
}

impl Entry {
    #[inline(always)]
    fn fields(&self) -> &mlx5_cqe64 {
        // SAFETY: the entry is the software's.
        unsafe { &*self.raw }
    }

    #[inline(always)]
    pub(super) fn opcode(self) -> u8 {
        self.op_own >> 4
    }

    /// Whether it reports a send's success, and carries no data.
    #[inline(always)]
    pub(crate) fn is_bare_success(self) -> bool {
        self.op_own < MLX5_INLINE_SCATTER_32
    }

    /// The room at its start, if that holds a send with an immediate.
    #[inline(always)]
    pub(super) fn short_message(self) -> Option<*const [u8]> {
        (self.op_own == MLX5_CQE_RESP_SEND_IMM << 4 | MLX5_INLINE_SCATTER_32)
            .then_some(slice_from_raw_parts(self.raw.cast(), 32))
    }

    #[inline(always)]
    pub(crate) fn qpn(self) -> u32 {
        u32::from_be(self.fields().sop_drop_qpn) & NUMBER_MASK
    }

    #[inline(always)]
    pub(crate) fn index(self) -> u16 {
        u16::from_be(self.fields().wqe_counter)
    }

    #[inline(always)]
    pub(super) fn len(self) -> usize {
        u32::from_be(self.fields().byte_cnt) as usize
    }

    #[inline(always)]
    pub(super) fn immediate(self) -> u32 {
        self.fields().imm_inval_pkey
    }

    /// The room that holds its data, if the device put that in the entry: 32 bytes at its start,
    /// or the first half of a double entry.
    #[inline(always)]
    pub(super) fn inline_data(self) -> Option<*const [u8]> {
        let start = self.raw.cast::<u8>();
        if self.op_own & MLX5_INLINE_SCATTER_32 != 0 {
            Some(slice_from_raw_parts(start, 32))
        } else if self.op_own & MLX5_INLINE_SCATTER_64 != 0 {
            Some(slice_from_raw_parts(start.wrapping_sub(ENTRY), ENTRY))
        } else {
            None
        }
    }

    /// For an entry with an error opcode.
    #[cold]
    pub(super) fn fault(self) -> Fault {
        // SAFETY: both layouts are plain bytes of one size.
        let error = unsafe { self.raw.cast::<mlx5_err_cqe>().read() };
        let (qpn, syndrome, vendor) = (self.qpn(), error.syndrome, error.vendor_err_synd);
        let fault = match syndrome {
            MLX5_CQE_SYNDROME_WR_FLUSH_ERR => return Fault::Flushed,
            MLX5_CQE_SYNDROME_TRANSPORT_RETRY_EXC_ERR => Fault::Silence,
            MLX5_CQE_SYNDROME_RNR_RETRY_EXC_ERR => Fault::NotReady,
            MLX5_CQE_SYNDROME_REMOTE_ACCESS_ERR => Fault::Access,
            MLX5_CQE_SYNDROME_REMOTE_INVAL_REQ_ERR
            | MLX5_CQE_SYNDROME_REMOTE_OP_ERR
            | MLX5_CQE_SYNDROME_REMOTE_ABORTED_ERR => Fault::Remote,
            _ => Fault::Local,
        };
        tracing::debug!(qpn, syndrome, vendor, ?fault, "a work request failed");
        fault
    }
}

/// A place in the ring where the device has written nothing yet.
pub(super) struct Gap(*const u8);

pub(super) struct CompletionQueue {
    next: *const u8,
    /// The owner bit of the entries that are ready on this lap.
    lap: u8,
    stride: usize,
    first: *const u8,
    end: *const u8,
    consumed: u32,
    record: *mut u32,
    doorbell: *mut u64,
    number: u32,
    /// How many events it has raised, which the next arming must quote.
    events: u32,
    cq: Owned<ibv_cq>,
}

impl CompletionQueue {
    /// A queue of at least `entries`, each with room for `inline` bytes of data.
    pub(super) fn new(
        port: &Port,
        channel: &Channel,
        entries: u32,
        inline: usize,
    ) -> Result<Self, SetupError> {
        let mut attributes = ibv_cq_init_attr_ex {
            cqe: entries,
            channel: channel.as_ptr(),
            ..Default::default()
        };
        let mut vendor = mlx5dv_cq_init_attr {
            comp_mask: MLX5DV_CQ_INIT_ATTR_MASK_CQE_SIZE,
            cqe_size: if inline > 32 { 128 } else { 64 },
            ..Default::default()
        };
        let (context, mut layout) = (&port.context, mlx5dv_cq::default());
        // SAFETY: the context and the channel are live.
        let cq = unsafe {
            let create = direct(port).create_cq;
            let cq = with_room(|| create(context.as_ptr(), &mut attributes, &mut vendor));
            context.own("create a completion queue", cq, context.verbs.destroy_cq)?
        };
        let objects = mlx5dv_obj {
            cq_in: cq.as_ptr(),
            cq_out: &mut layout,
            ..Default::default()
        };
        // SAFETY: the queue is live.
        unsafe { query_layout(port, objects, MLX5DV_OBJ_CQ) }?;

        let (stride, count) = (layout.cqe_size as usize, layout.cqe_cnt as usize);
        let first = layout.buf.cast::<u8>().wrapping_add(stride - ENTRY);
        // With every entry marked as of the lap before the first, the owner bit alone tells.
        for index in 0..count {
            let entry = first.wrapping_add(index * stride).cast::<mlx5_cqe64>();
            // SAFETY: the entry is in the ring, which no queue pair uses yet.
            unsafe { (*entry).op_own = MLX5_CQE_INVALID << 4 | MLX5_CQE_OWNER_MASK };
        }
        Ok(Self {
            next: first,
            lap: 0,
            stride,
            first,
            end: first.wrapping_add(count * stride),
            consumed: 0,
            record: layout.dbrec,
            doorbell: layout.cq_uar.wrapping_byte_add(MLX5_CQ_DOORBELL).cast(),
            number: layout.cqn,
            events: 0,
            cq,
        })
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.cq.as_ptr()
    }

    #[inline(always)]
    pub(super) fn peek(&self) -> Option<Entry> {
        self.peek_at(self.next)
    }

    /// `entry` is in the ring, and not before the next on this lap.
    #[inline(always)]
    fn peek_at(&self, entry: *const u8) -> Option<Entry> {
        let raw = entry.cast::<mlx5_cqe64>();
        // SAFETY: the entry is in the ring. The device writes this byte last.
        let op_own = unsafe { ptr::read_volatile(&raw const (*raw).op_own) } ^ self.lap;
        (op_own & MLX5_CQE_OWNER_MASK == 0).then_some(Entry { raw, op_own })
    }

    /// The place behind `entry`, the next one, if that is empty. The ring's last never has one.
    #[inline(always)]
    pub(super) fn gap_behind(&self, entry: Entry) -> Option<Gap> {
        let behind = entry.raw.cast::<u8>().wrapping_add(self.stride);
        (behind != self.end && self.peek_at(behind).is_none()).then_some(Gap(behind))
    }

    /// Moves past the entry before `gap`.
    #[inline(always)]
    pub(super) fn skip_to(&mut self, gap: Gap) {
        (self.consumed, self.next) = (self.consumed.wrapping_add(1), gap.0);
    }

    #[inline(always)]
    pub(super) fn take(&mut self) -> Option<Entry> {
        let entry = self.peek()?;
        barrier::observe();
        self.skip(entry);
        Some(entry)
    }

    /// Moves past the entry that [`peek`](Self::peek) gave.
    #[inline(always)]
    pub(super) fn skip(&mut self, entry: Entry) {
        self.consumed = self.consumed.wrapping_add(1);
        self.next = entry.raw.cast::<u8>().wrapping_add(self.stride);
        if self.next == self.end {
            std::hint::cold_path();
            (self.next, self.lap) = (self.first, self.lap ^ MLX5_CQE_OWNER_MASK);
        }
    }

    /// Lets the device use the entries taken so far again.
    #[inline(always)]
    pub(super) fn hand_back(&mut self) {
        barrier::hand_back();
        // SAFETY: the record lives as long as the queue.
        unsafe {
            self.record
                .add(CONSUMED)
                .write_volatile((self.consumed & NUMBER_MASK).to_be())
        };
    }

    pub(super) fn note_event(&mut self) {
        self.events = self.events.wrapping_add(1);
    }

    /// Asks for an event at the first entry that has not been taken.
    pub(super) fn arm(&mut self) {
        let command = (self.events & 3) << 28 | MLX5_CQ_DB_REQ_NOT | (self.consumed & NUMBER_MASK);
        // SAFETY: the record and the register live as long as the queue.
        unsafe {
            self.record.add(ARMED).write_volatile(command.to_be());
            barrier::flush();
            (self.doorbell)
                .write_volatile((u64::from(command) << 32 | u64::from(self.number)).to_be());
            barrier::flush();
        }
    }
}
