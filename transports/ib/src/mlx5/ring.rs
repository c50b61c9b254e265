//! A send queue's ring of 64-byte blocks, and its doorbell.

use std::{cell::Cell, mem::transmute, ptr, rc::Rc};

use ucrux_mlx5_sys::*;
use ucrux_uct::{Error, SetupError, Span};

use super::{
    barrier::{self, Wide},
    wqe::{self, Encoded, Fence, MAX_WQE, QpnField, ReplyLayout, Summary, UNIT},
};
use crate::{
    driver::Resources,
    queue::{Destination, Record, Ring, SendQueue, Work},
    verbs::Qp,
    wire::Tag,
};

const BLOCK: usize = MLX5_SEND_WQE_BB;
pub(super) const MAX_BLOCKS: u32 = (MAX_WQE / BLOCK) as u32;
/// Blocks that are kept out of the credits: 3 because the last credit admits a work request of four
/// blocks, 2 for a grant request posted before it, and 3 because a completion gives only the first
/// block of its work request.
pub(super) const RESERVE: u32 = 8;

type Block = [Wide; 4];

/// A doorbell register. It has two halves, which all the queue pairs that share it use in turn.
pub(super) struct Register {
    base: *mut u8,
    half: Cell<*mut u8>,
    /// What turns one half's address into the other's, by exclusive or.
    toggle: usize,
    /// Whether whole work requests are written to it, which spares the device fetching them.
    blueflame: bool,
}

impl Register {
    /// `exclusive` says that no other thread writes to it.
    pub(super) fn new(register: mlx5dv_qp_register, exclusive: bool) -> Self {
        let (base, size) = (register.reg.cast::<u8>(), register.size as usize);
        Self {
            base,
            half: Cell::new(base),
            toggle: base.addr() ^ (base.addr() + size),
            blueflame: exclusive && size >= MAX_WQE,
        }
    }

    pub(super) fn is(&self, register: mlx5dv_qp_register) -> bool {
        self.base == register.reg.cast()
    }

    /// # Safety
    ///
    /// `block` gives the `count` blocks of a work request, and a queue pair of this register is alive.
    #[inline(always)]
    unsafe fn write(&self, count: usize, block: impl Fn(usize) -> Block) {
        let half = self.half.get();
        self.half
            .set(half.map_addr(|address| address ^ self.toggle));
        barrier::flush();
        // SAFETY: a half holds eight bytes, or with BlueFlame the longest work request.
        unsafe {
            if self.blueflame {
                for index in 0..count {
                    barrier::store_line(half.cast::<Block>().add(index), block(index));
                }
                // No other thread writes here, and this one's next write starts with a flush.
                barrier::stop_gathering();
            } else {
                let [start, _] = transmute::<Wide, [u64; 2]>(block(0)[0]);
                half.cast::<u64>().write_volatile(start);
                barrier::flush();
            }
        }
    }
}

#[repr(align(64))]
struct Scratch([u8; MAX_WQE]);

pub(crate) struct Mlx5Ring {
    start: *mut u8,
    /// The number of blocks, less one.
    mask: usize,
    /// From this block on, the longest work request would run past the end.
    wrap_from: usize,
    qpn: QpnField,
    record: *mut u32,
    register: Rc<Register>,
    /// Where a work request is built near the end, so that encoding never has to wrap.
    scratch: Box<Scratch>,
    capacity: u16,
    addressed: bool,
    fence: Fence,
    qp: Qp,
}

impl Mlx5Ring {
    /// Uses up to `blocks` of the ring that `layout` describes.
    ///
    /// # Safety
    ///
    /// `layout` and `register` are those of `qp`.
    pub(super) unsafe fn new(
        qp: Qp,
        layout: &mlx5dv_qp,
        register: Rc<Register>,
        blocks: u32,
        addressed: bool,
        fence: Fence,
    ) -> Result<Self, SetupError> {
        let count = layout.sq.wqe_cnt;
        if layout.sq.stride as usize != BLOCK || !count.is_power_of_two() || count <= RESERVE {
            let message =
                format!("the device made a send ring of {count} blocks; raise IB_TX_QUEUE_LEN");
            return Err(SetupError::new(Error::Unsupported, message));
        }
        Ok(Self {
            start: layout.sq.buf.cast(),
            mask: count as usize - 1,
            wrap_from: (count - MAX_BLOCKS + 1) as usize,
            qpn: QpnField::new(qp.number()),
            record: layout.dbrec.wrapping_add(MLX5_SND_DBR),
            register,
            scratch: Box::new(Scratch([0; MAX_WQE])),
            capacity: (count.min(blocks) - RESERVE) as u16,
            addressed,
            fence,
            qp,
        })
    }

    /// The unit `unit` of the work request at `index`.
    #[inline(always)]
    fn unit(&self, index: u16, unit: usize) -> *mut u8 {
        let block = (usize::from(index) + unit * UNIT / BLOCK) & self.mask;
        self.start.wrapping_add(block * BLOCK + unit * UNIT % BLOCK)
    }

    /// Tells the device of the work request at `index`.
    ///
    /// # Safety
    ///
    /// It is in the ring, and `block` gives its `count` blocks.
    #[inline(always)]
    unsafe fn announce(&self, index: u16, count: usize, block: impl Fn(usize) -> Block) {
        let end = index.wrapping_add(count as u16);
        barrier::publish();
        // SAFETY: the record and the register live as long as the queue pair.
        unsafe {
            self.record.write_volatile(u32::from(end).to_be());
            self.register.write(count, block);
        }
    }

    fn read(&self, index: u16) -> Encoded {
        let block = |number| {
            self.unit(index, number * BLOCK / UNIT)
                .cast::<[u8; BLOCK]>()
        };
        // SAFETY: the blocks are in the ring, which the device only reads.
        Encoded(std::array::from_fn(|number| unsafe {
            block(number).read()
        }))
    }

    /// The DC work request at `index`, whose credits have not returned.
    pub(crate) fn summary(&self, index: u16) -> Summary {
        self.read(index).summary()
    }

    #[cold]
    #[inline(never)]
    fn copy_from_scratch(&mut self, index: u16, blocks: usize) {
        for (block, bytes) in self.scratch.0.chunks(BLOCK).take(blocks).enumerate() {
            let to = self.unit(index, block * BLOCK / UNIT);
            // SAFETY: the block is in the ring, and `post` was promised that it is free.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, BLOCK) };
        }
    }
}

/// A work request that was taken out of its queue unfinished, with what it holds.
#[must_use]
pub(crate) struct Withdrawn {
    wqe: Encoded,
    records: Vec<Record>,
}

impl Withdrawn {
    pub(crate) fn fail(self, error: Error, resources: &mut Resources) {
        for record in self.records {
            record.settle(Err(error), resources);
        }
    }
}

impl SendQueue<Mlx5Ring> {
    /// Takes out the oldest work request, at `index`, which the device has flushed.
    pub(crate) fn withdraw(&mut self, index: u16) -> Withdrawn {
        self.advance(index);
        Withdrawn {
            wqe: self.ring.read(index),
            records: std::iter::from_fn(|| self.take_finished()).collect(),
        }
    }

    /// Posts work that was withdrawn from this queue before its reset, and gives its new index. There
    /// is room, since all such work was in the ring at once.
    pub(crate) fn post_again(&mut self, Withdrawn { mut wqe, records }: Withdrawn) -> u16 {
        let (index, blocks, ring) = (self.next(), wqe.blocks(), &mut self.ring);
        wqe.set_index(index);
        // Its fence may have been a flag of an earlier request, which is not posted again.
        wqe.set_fence(ring.fence);
        ring.scratch.0.copy_from_slice(wqe.0.as_flattened());
        ring.copy_from_scratch(index, blocks);
        let start = ring.scratch.0.as_ptr().cast::<Block>();
        // SAFETY: it is in the ring and the scratch, and the records still keep its memory alive.
        unsafe { ring.announce(index, blocks, |block| start.add(block).read()) };
        self.spend(index, blocks as u16);
        records.into_iter().for_each(|it| self.keep(index, it));
        index
    }

    /// Posts a small message on a DCI that has room and no fence due.
    #[inline(always)]
    pub(crate) fn post_small<const N: usize>(
        &mut self,
        to: &Destination,
        tag: Tag,
        header: &[u8; N],
        payload: &[u8],
    ) {
        assert!(payload.len() <= wqe::MAX_SMALL_MESSAGE - N);
        let (ring, index) = (&self.ring, self.next());
        let blocks = [0, BLOCK / UNIT].map(|unit| ring.unit(index, unit));
        let qpn = ring.qpn;
        self.spend(index, 2);
        // SAFETY: both blocks are in the ring, and the credit says that they are free.
        unsafe {
            let first = wqe::encode_small(blocks, (index, qpn), to, (tag, header, payload));
            let block = |number| {
                if number == 0 {
                    first
                } else {
                    blocks[1].cast::<Block>().read()
                }
            };
            self.ring.announce(index, 2, block);
        }
    }
}

impl Ring for Mlx5Ring {
    const MAX_SLOTS: u16 = MAX_BLOCKS as u16;

    fn qp(&self) -> &Qp {
        &self.qp
    }

    fn capacity(&self) -> u16 {
        self.capacity
    }

    #[inline(always)]
    unsafe fn post(&mut self, index: u16, work: Work<'_>) -> u16 {
        let position = usize::from(index) & self.mask;
        let may_wrap = position >= self.wrap_from;
        let mut wqe = self.start.wrapping_add(position * BLOCK);
        if may_wrap {
            std::hint::cold_path();
            wqe = self.scratch.0.as_mut_ptr();
        }
        // SAFETY: either place has room for the longest work request, and the caller vouches that
        // the device is done with it.
        unsafe {
            let blocks = wqe::encode(wqe, index, self.qpn, self.fence, work).div_ceil(BLOCK / UNIT);
            if may_wrap {
                self.copy_from_scratch(index, blocks);
                wqe = self.scratch.0.as_mut_ptr();
            }
            self.announce(index, blocks, |block| wqe.cast::<Block>().add(block).read());
            blocks as u16
        }
    }

    #[inline(never)]
    unsafe fn deliver_reply(&mut self, index: u16, reply: *const [u8]) {
        // SAFETY: the work request is intact until its credits return, and its data segments name
        // memory that stays valid until then. The caller vouches for the reply.
        unsafe {
            let control = self.unit(index, 0).cast::<mlx5_wqe_ctrl_seg>().read();
            let Some(layout) = ReplyLayout::of(control, self.addressed) else {
                return;
            };
            let word;
            let mut rest = &*reply;
            if layout.is_wide_word {
                word = u64::from_be_bytes(reply.cast::<[u8; 8]>().read()).to_ne_bytes();
                rest = &word;
            }
            for unit in layout.segments {
                let segment = self.unit(index, unit).cast::<mlx5_wqe_data_seg>().read();
                let len = rest.len().min(u32::from_be(segment.byte_count) as usize);
                let to = ptr::with_exposed_provenance_mut(u64::from_be(segment.addr) as usize);
                let copied = Span::from_raw(to, len).write(&rest[..len]);
                debug_assert_eq!(copied, Ok(()));
                rest = &rest[len..];
            }
        }
    }
}
