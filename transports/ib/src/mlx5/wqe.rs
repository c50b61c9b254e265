//! The encoding of work requests: 16-byte units, whose fields are big-endian.

use std::mem::offset_of;

use ucrux_mlx5_sys::*;
use ucrux_ucs::copy_short;
use ucrux_uct::{AtomicOp, transport::Atomic};

use super::barrier::Wide;
use crate::{
    domain::Shape,
    queue::{Destination, Payload, Request, Segment, Target, Work},
    verbs::Port,
    wire::Tag,
};

pub(super) const UNIT: usize = 16;
/// The longest work request, which is also what one BlueFlame write holds.
pub(super) const MAX_WQE: usize = 4 * MLX5_SEND_WQE_BB;

const INLINE_HEADER: usize = size_of::<mlx5_wqe_inl_data_seg>();
/// What a message of two blocks can carry.
pub(crate) const MAX_SMALL_MESSAGE: usize = MLX5_SEND_WQE_BB - INLINE_HEADER;
const AM_IOV: usize = 3;
/// Operation modifiers of the masked atomics, by operand size.
const MASKED_32: u8 = 0x08;
const MASKED_64: u8 = 0x09;

/// What fits in a work request, with or without a [`Destination`].
pub(crate) const fn shape(addressed: bool) -> Shape {
    let room = MAX_WQE
        - UNIT
        - if addressed {
            size_of::<Destination>()
        } else {
            0
        };
    Shape {
        am_short: room - INLINE_HEADER,
        am_header: room - AM_IOV * UNIT - INLINE_HEADER,
        am_iov: AM_IOV,
        put_short: room - UNIT - INLINE_HEADER,
        rma_iov: (room - UNIT) / UNIT,
        masked_atomics: true,
    }
}

/// Points the address vector of a port at one DC target there.
pub(super) fn destination(mut vector: mlx5_wqe_av, target: u32, key: u64) -> Destination {
    vector.dc_key = key.to_be();
    vector.dqp_dct = (target | MLX5_EXTENDED_UD_AV).to_be();
    // SAFETY: the vector is 48 bytes of integers, without padding.
    Destination(unsafe { std::mem::transmute::<mlx5_wqe_av, [u8; 48]>(vector) })
}

/// A queue pair's number as every one of its control segments has it.
#[derive(Clone, Copy)]
pub(super) struct QpnField(u32);

impl QpnField {
    pub(super) fn new(qpn: u32) -> Self {
        Self((qpn << 8).to_be())
    }
}

/// The fence mode of a control segment.
#[derive(Clone, Copy)]
pub(super) struct Fence(u8);

impl Fence {
    /// Waits for earlier gets and atomics.
    pub(super) const WEAK: Self = Self(MLX5_WQE_CTRL_FENCE);
    /// Waits for puts too. `mlx5dv.h` has no name for it; Linux's is `MLX5_FENCE_MODE_STRONG_ORDERING`.
    const STRONG: Self = Self(3 << 5);

    /// From ConnectX-5 on, adaptive routing may place puts out of order. Only DEVX tells if it does.
    pub(super) fn of(port: &Port) -> Self {
        if port.is_before_connectx_5() {
            Self::WEAK
        } else {
            Self::STRONG
        }
    }
}

/// Writes `work` at `wqe`, and returns its length in units.
///
/// # Safety
///
/// `wqe` is aligned to a unit and writable for [`MAX_WQE`] bytes.
#[inline(always)]
pub(super) unsafe fn encode(
    wqe: *mut u8,
    index: u16,
    qpn: QpnField,
    fence: Fence,
    work: Work<'_>,
) -> usize {
    let mut cursor = Cursor { wqe, len: UNIT };
    if let Some(destination) = work.destination {
        cursor.put(*destination);
    }
    let (opcode, modifier, imm) = match work.request {
        Request::Nop => (MLX5_OPCODE_NOP, 0, 0),
        Request::Send(tag, payload) => {
            cursor.put_payload(payload);
            (MLX5_OPCODE_SEND_IMM, 0, tag.to_immediate())
        }
        Request::Write(target, payload) | Request::Read(target, payload) => {
            cursor.put_target(target);
            cursor.put_payload(payload);
            match work.request {
                Request::Write(..) => (MLX5_OPCODE_RDMA_WRITE, 0, 0),
                _ => (MLX5_OPCODE_RDMA_READ, 0, 0),
            }
        }
        Request::Atomic(target, atomic, reply) => {
            cursor.put_target(target);
            let (opcode, modifier) = cursor.put_operands(atomic);
            cursor.put(data_segment(reply));
            (opcode, modifier, 0)
        }
    };
    let units = cursor.len / UNIT;
    let flag = |set: bool, bit: u8| if set { bit } else { 0 };
    let fence = match (work.fence, work.request) {
        (true, _) => fence.0,
        // Its completion stands for those of the gets before it.
        (false, Request::Nop) => Fence::WEAK.0,
        (false, _) => 0,
    };
    let flags = flag(work.signal, MLX5_WQE_CTRL_CQ_UPDATE) | fence;
    // SAFETY: the first unit was left for it.
    unsafe {
        wqe.cast::<Control>().write(control(
            index,
            qpn,
            (opcode, modifier),
            units,
            (work.channel, flags),
            imm,
        ))
    };
    units
}

/// Writes a signalled DC message of two blocks, which need not be adjacent: what [`encode`] would.
/// Gives the first block, which is then still in registers.
///
/// # Safety
///
/// The blocks are aligned and writable, and the message has at most [`MAX_SMALL_MESSAGE`] bytes.
#[inline(always)]
pub(super) unsafe fn encode_small<const N: usize>(
    [first, second]: [*mut u8; 2],
    (index, qpn): (u16, QpnField),
    destination: &Destination,
    (tag, header, payload): (Tag, &[u8; N], &[u8]),
) -> [Wide; 4] {
    let units = (MLX5_SEND_WQE_BB + INLINE_HEADER + N + payload.len() + UNIT - 1) >> UNIT.ilog2();
    let (opcode, flags) = ((MLX5_OPCODE_SEND_IMM, 0), MLX5_WQE_CTRL_CQ_UPDATE);
    // SAFETY: a control segment and a destination fill a block, and the rest fits in one.
    unsafe {
        first.cast::<Control>().write(control(
            index,
            qpn,
            opcode,
            units,
            (0, flags),
            tag.to_immediate(),
        ));
        let [a, b, c] = std::ptr::from_ref(destination).cast::<[Wide; 3]>().read();
        first.add(UNIT).cast::<[Wide; 3]>().write([a, b, c]);
        let block = [first.cast::<Wide>().read(), a, b, c];
        // The copy comes last, when it finds enough registers that need not be saved.
        write_inline(second, Some(*header), payload);
        block
    }
}

/// A control segment as whole words, which spares it a store for each of its bytes.
type Control = [u32; 4];

#[inline(always)]
fn control(
    index: u16,
    qpn: QpnField,
    (opcode, modifier): (u8, u8),
    units: usize,
    (channel, flags): (u8, u8),
    imm: u32,
) -> Control {
    let start = u32::from(modifier) << 24 | u32::from(index) << 8 | u32::from(opcode);
    [
        start.to_be(),
        qpn.0 | (units as u32).to_be(),
        u32::from_ne_bytes([0, 0, channel, flags]),
        imm,
    ]
}

/// # Safety
///
/// `at` is aligned to a unit, and has room for the length, the header and the bytes.
#[inline(always)]
unsafe fn write_inline<const N: usize>(at: *mut u8, header: Option<[u8; N]>, bytes: &[u8]) {
    let header_len = if header.is_some() { N } else { 0 };
    // SAFETY: the caller vouches for the room.
    unsafe {
        at.cast::<u32>()
            .write(((header_len + bytes.len()) as u32 | MLX5_INLINE_SEG).to_be());
        let data = at.add(INLINE_HEADER);
        if let Some(header) = header {
            data.cast::<[u8; N]>().write(header);
        }
        copy_short(bytes, data.add(header_len));
    }
}

#[inline(always)]
pub(super) fn data_segment(segment: Segment) -> mlx5_wqe_data_seg {
    mlx5_wqe_data_seg {
        byte_count: segment.len.to_be(),
        lkey: segment.key.to_be(),
        addr: (segment.start.expose_provenance() as u64).to_be(),
    }
}

/// Appends whole units to a work request with room for [`MAX_WQE`] bytes.
struct Cursor {
    wqe: *mut u8,
    len: usize,
}

impl Cursor {
    #[inline(always)]
    fn advance(&mut self, bytes: usize) -> *mut u8 {
        assert!(
            bytes <= MAX_WQE - self.len,
            "the request is beyond the interface's limits"
        );
        let at = self.wqe.wrapping_add(self.len);
        self.len += (bytes + UNIT - 1) & !(UNIT - 1);
        at
    }

    #[inline(always)]
    fn put<T>(&mut self, segment: T) {
        // SAFETY: `advance` found room, at a unit's alignment.
        unsafe { self.advance(size_of::<T>()).cast::<T>().write(segment) }
    }

    #[inline(always)]
    fn put_target(&mut self, target: Target) {
        self.put(mlx5_wqe_raddr_seg {
            raddr: target.address.to_be(),
            rkey: target.key.to_be(),
            reserved: 0,
        });
    }

    #[inline(always)]
    fn put_payload(&mut self, payload: Payload<'_>) {
        let word_len = if payload.word.is_some() { 8 } else { 0 };
        let len = word_len + payload.inline.len();
        if len > 0 {
            let at = self.advance(INLINE_HEADER + len);
            // SAFETY: `advance` found the room.
            unsafe { write_inline(at, payload.word.map(u64::to_le_bytes), payload.inline) };
        }
        payload.for_each_segment(
            #[inline(always)]
            |segment| self.put(data_segment(segment)),
        );
    }

    /// Returns the opcode and its modifier. The device has add and compare-and-swap, plain or
    /// masked: a swap of some bits that compares none is an and or an or, and an add that carries
    /// nowhere is an exclusive or.
    #[inline(always)]
    fn put_operands(&mut self, atomic: Atomic) -> (u8, u8) {
        let wide = atomic.width() == 8;
        let (opcode, operands) = match atomic.op() {
            AtomicOp::Add(addend) if wide => (MLX5_OPCODE_ATOMIC_FA, [addend, 0, 0, 0]),
            AtomicOp::CompareSwap { expected, new } if wide => {
                (MLX5_OPCODE_ATOMIC_CS, [new, expected, 0, 0])
            }
            // The addend, and the bits at which the carry stops.
            AtomicOp::Add(addend) => (MLX5_OPCODE_ATOMIC_MASKED_FA, [addend, 0, 0, 0]),
            AtomicOp::Xor(bits) => (MLX5_OPCODE_ATOMIC_MASKED_FA, [bits, !0, 0, 0]),
            // The new value, the expected one, and the mask of each.
            AtomicOp::And(bits) => (MLX5_OPCODE_ATOMIC_MASKED_CS, [bits, 0, !bits, 0]),
            AtomicOp::Or(bits) => (MLX5_OPCODE_ATOMIC_MASKED_CS, [bits, 0, bits, 0]),
            AtomicOp::Swap(new) => (MLX5_OPCODE_ATOMIC_MASKED_CS, [new, 0, !0, 0]),
            AtomicOp::CompareSwap { expected, new } => {
                (MLX5_OPCODE_ATOMIC_MASKED_CS, [new, expected, !0, !0])
            }
            op => unreachable!("{op:?} is not among the capabilities"),
        };
        if !wide {
            self.put(operands.map(|operand| (operand as u32).to_be()));
            return (opcode, MASKED_32);
        }
        let [first, second, third, fourth] = operands.map(u64::to_be);
        self.put([first, second]);
        if opcode == MLX5_OPCODE_ATOMIC_MASKED_CS {
            self.put([third, fourth]);
        }
        let is_plain = matches!(opcode, MLX5_OPCODE_ATOMIC_FA | MLX5_OPCODE_ATOMIC_CS);
        (opcode, if is_plain { 0 } else { MASKED_64 })
    }
}

/// Where a finished get or atomic wanted its reply.
pub(super) struct ReplyLayout {
    /// The units that are data segments.
    pub(super) segments: std::ops::Range<usize>,
    /// Whether the reply is a 64-bit word, which is big-endian in a completion but not in memory.
    pub(super) is_wide_word: bool,
}

impl ReplyLayout {
    pub(super) fn of(control: mlx5_wqe_ctrl_seg, addressed: bool) -> Option<Self> {
        let [modifier, _, _, opcode] = control.opmod_idx_opcode.to_ne_bytes();
        let units = usize::from(control.qpn_ds.to_ne_bytes()[3]);
        let (first, is_wide_word) = match opcode {
            MLX5_OPCODE_RDMA_READ => (2 + usize::from(addressed) * 3, false),
            MLX5_OPCODE_ATOMIC_CS..=MLX5_OPCODE_ATOMIC_MASKED_FA => {
                (units - 1, modifier != MASKED_32)
            }
            _ => return None,
        };
        let segments = first..units;
        Some(Self {
            segments,
            is_wide_word,
        })
    }
}

/// What recovery needs to know of a DC work request.
#[derive(Clone, Copy)]
pub(crate) struct Summary {
    pub(crate) channel: u8,
    /// It is random, and so tells targets apart.
    pub(crate) dc_key: u64,
    pub(crate) is_read: bool,
}

/// A DC work request's bytes, out of its ring.
pub(super) struct Encoded(pub(super) [[u8; MLX5_SEND_WQE_BB]; MAX_WQE / MLX5_SEND_WQE_BB]);

impl Encoded {
    // Bytes of the control segment. Each is the last of a big-endian field.
    const OPCODE: usize = offset_of!(mlx5_wqe_ctrl_seg, opmod_idx_opcode) + 3;
    const UNITS: usize = offset_of!(mlx5_wqe_ctrl_seg, qpn_ds) + 3;
    const CHANNEL: usize = offset_of!(mlx5_wqe_ctrl_seg, dci_stream_channel_id) + 1;
    const FLAGS: usize = offset_of!(mlx5_wqe_ctrl_seg, fm_ce_se);

    pub(super) fn blocks(&self) -> usize {
        (usize::from(self.0[0][Self::UNITS]) * UNIT).div_ceil(MLX5_SEND_WQE_BB)
    }

    pub(super) fn set_index(&mut self, index: u16) {
        self.0[0][1..Self::OPCODE].copy_from_slice(&index.to_be_bytes());
    }

    pub(super) fn set_fence(&mut self, fence: Fence) {
        const MODE: u8 = 7 << 5;
        let flags = &mut self.0[0][Self::FLAGS];
        *flags = *flags & !MODE | fence.0;
    }

    pub(super) fn summary(&self) -> Summary {
        let (control, vector) = self.0[0].split_at(UNIT);
        Summary {
            channel: control[Self::CHANNEL],
            dc_key: u64::from_be_bytes(*vector.first_chunk().expect("it starts with the key")),
            is_read: control[Self::OPCODE] == MLX5_OPCODE_RDMA_READ,
        }
    }
}
