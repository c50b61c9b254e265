//! The ordinary posting verbs. Like libmlx5's, they write descriptors and ring doorbells.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use ucrux_rdma_core_sys::*;

use super::domain::AddressHandle;
use super::handle::Handle;
use super::qp::Qp;
use super::srq::Srq;
use crate::address::VECTOR_LEN;
use crate::card::keys::Buffer;
use crate::card::queue_pair::Transport;
use crate::card::receive_queue::{END_OF_LIST, RECEIVE_SLOT, ReceiveRing};
use crate::card::send_queue::{SEND_SLOT, SendRing};
use crate::card::wqe::{BLOCK, EXTENDED_ADDRESS, INLINE, MAX_WQE, flag, opcode};
use crate::layout::{av, ctrl};
use crate::lock;
use crate::memory::{BigEndian, Dma, QueueMemory};
use crate::os::{EINVAL, ENOMEM, EOPNOTSUPP, Errno};

/// What posting records about a queue pair, and polling needs.
pub(super) struct Queues {
    pub(super) sender: Mutex<Sender>,
    pub(super) receiver: Option<Arc<Mutex<Receiver>>>,
}

/// A request whose completion has not been polled.
pub(super) struct Posted {
    position: u16,
    pub(super) id: u64,
    /// Where a reply goes, should it come in the completion.
    pub(super) reply_buffers: Vec<Buffer>,
}

pub(super) struct Sender {
    number: u32,
    pub(super) ring: SendRing,
    pub(super) register: Arc<QueueMemory>,
    cap: ibv_qp_cap,
    signals_all: bool,
    produced: u16,
    posted: VecDeque<Posted>,
}

impl Sender {
    pub(super) fn new(
        number: u32,
        ring: SendRing,
        register: Arc<QueueMemory>,
        cap: ibv_qp_cap,
        signals_all: bool,
    ) -> Self {
        Self {
            number,
            ring,
            register,
            cap,
            signals_all,
            produced: 0,
            posted: VecDeque::new(),
        }
    }

    pub(super) fn reset(&mut self) {
        self.produced = 0;
        self.posted.clear();
    }

    /// Takes the request that starts at `position`, and the unsignalled ones before it.
    pub(super) fn complete(&mut self, position: u16) -> Option<Posted> {
        std::iter::from_fn(|| self.posted.pop_front()).find(|posted| posted.position == position)
    }

    /// # Safety
    /// Inline data is readable, and `wr.wr` is set as the opcode requires.
    unsafe fn post(
        &mut self,
        wr: &ibv_send_wr,
        buffers: Vec<Buffer>,
        is_datagram: bool,
    ) -> Result<(), Errno> {
        let mut wqe = Vec::with_capacity(MAX_WQE);
        wqe.resize(16, 0);
        if is_datagram {
            // SAFETY: the caller's contract.
            let (target, handle) =
                unsafe { (wr.wr.ud, Handle::<AddressHandle>::borrow(wr.wr.ud.ah)) };
            wqe.resize(16 + VECTOR_LEN, 0);
            handle.vector.read(0, &mut wqe[16..]);
            wqe[16..].set_be32(av::KEY, target.remote_qkey);
            wqe[16..].set_be32(av::DQP_DCT, target.remote_qpn | EXTENDED_ADDRESS);
        }
        // SAFETY: the caller's contract.
        let opcode = unsafe { append_remote(&mut wqe, wr) }?;
        let filled = buffers.iter().filter(|buffer| buffer.len > 0);
        if wr.send_flags & IBV_SEND_INLINE == 0 {
            filled.for_each(|buffer| wqe.extend(buffer.encode()));
        } else if let len @ 1.. = Buffer::total_len(&buffers) {
            if len > self.cap.max_inline_data.into() {
                return Err(ENOMEM);
            }
            wqe.extend((INLINE | len as u32).to_be_bytes());
            for buffer in filled {
                // SAFETY: the caller's contract.
                unsafe { Dma::new(buffer.address as usize, buffer.len as usize) }
                    .append_to(&mut wqe);
            }
            wqe.resize(wqe.len().next_multiple_of(16), 0);
        }
        if matches!(opcode, opcode::SEND_IMM | opcode::WRITE_IMM) {
            wqe.set_be32(ctrl::IMMEDIATE, u32::from_be(wr.imm_data));
        }
        self.submit(wqe, opcode, (wr.wr_id, wr.send_flags), buffers)
    }

    /// A `NOP` that names the window's new `key` stands for a card's UMR request.
    pub(super) fn post_binding(&mut self, request: &ibv_mw_bind, key: u32) -> Result<(), Errno> {
        let mut wqe = vec![0; 16];
        wqe.set_be32(ctrl::IMMEDIATE, key);
        self.submit(
            wqe,
            opcode::NOP,
            (request.wr_id, request.send_flags),
            Vec::new(),
        )
    }

    /// Completes the control segment of `wqe`, and gives it to the card.
    fn submit(
        &mut self,
        mut wqe: Vec<u8>,
        opcode: u8,
        (id, flags): (u64, u32),
        buffers: Vec<Buffer>,
    ) -> Result<(), Errno> {
        if self.posted.len() >= self.cap.max_send_wr as usize {
            return Err(ENOMEM);
        }
        let asked = flags
            | if self.signals_all {
                IBV_SEND_SIGNALED
            } else {
                0
            };
        let flag = |bit, flag| if asked & bit == 0 { 0 } else { flag };
        let units = wqe.len() as u32 / 16;
        wqe.set_be32(
            ctrl::OPMOD,
            u32::from(self.produced) << 8 | u32::from(opcode),
        );
        wqe.set_be32(ctrl::QPN, self.number << 8 | units);
        wqe[ctrl::FLAGS] = flag(IBV_SEND_SIGNALED, flag::SIGNALLED)
            | flag(IBV_SEND_SOLICITED, flag::SOLICITED)
            | flag(IBV_SEND_FENCE, flag::FENCE);
        let reply_buffers = if opcode::fetches(opcode) {
            buffers
        } else {
            Vec::new()
        };
        self.posted.push_back(Posted {
            position: self.produced,
            id,
            reply_buffers,
        });
        self.ring
            .blocks
            .write_wrapping(usize::from(self.produced) * BLOCK, &wqe);
        self.produced = self.produced.wrapping_add(wqe.len().div_ceil(BLOCK) as u16);
        self.ring.record.set_record(SEND_SLOT, self.produced.into());
        self.register.ring(0, wqe.be64(0));
        Ok(())
    }
}

/// Appends the segments that describe the remote side, and returns the opcode.
///
/// # Safety
/// `wr.wr` is set as the opcode requires.
unsafe fn append_remote(wqe: &mut Vec<u8>, wr: &ibv_send_wr) -> Result<u8, Errno> {
    let opcode = match wr.opcode {
        IBV_WR_SEND => return Ok(opcode::SEND),
        IBV_WR_SEND_WITH_IMM => return Ok(opcode::SEND_IMM),
        IBV_WR_RDMA_WRITE => opcode::WRITE,
        IBV_WR_RDMA_WRITE_WITH_IMM => opcode::WRITE_IMM,
        IBV_WR_RDMA_READ => opcode::READ,
        IBV_WR_ATOMIC_CMP_AND_SWP => opcode::COMPARE_SWAP,
        IBV_WR_ATOMIC_FETCH_AND_ADD => opcode::FETCH_ADD,
        _ => return Err(EOPNOTSUPP),
    };
    let mut append = |words: [u64; 2]| wqe.extend(words.map(u64::to_be_bytes).as_flattened());
    if opcode::is_atomic(opcode) {
        // SAFETY: the caller's contract.
        let ibv_send_wr_atomic {
            remote_addr,
            compare_add,
            swap,
            rkey,
        } = unsafe { wr.wr.atomic };
        append([remote_addr, u64::from(rkey) << 32]);
        append(if opcode == opcode::FETCH_ADD {
            [compare_add, 0]
        } else {
            [swap, compare_add]
        });
    } else {
        // SAFETY: the caller's contract.
        let ibv_send_wr_rdma { remote_addr, rkey } = unsafe { wr.wr.rdma };
        append([remote_addr, u64::from(rkey) << 32]);
    }
    Ok(opcode)
}

pub(super) struct Receiver {
    pub(super) ring: ReceiveRing,
    ids: Vec<u64>,
    /// The entry to fill next, and the last in a linked queue's free list.
    pub(super) head: u16,
    pub(super) tail: u16,
    posted: u16,
    outstanding: u32,
}

impl Receiver {
    pub(super) fn new(ring: ReceiveRing) -> Self {
        let tail = (ring.count - 1) as u16;
        Self {
            ring,
            ids: Vec::new(),
            head: 0,
            tail,
            posted: 0,
            outstanding: 0,
        }
    }

    fn post(&mut self, id: u64, buffers: &[Buffer]) -> Result<(), Errno> {
        let ring = &self.ring;
        if self.outstanding + u32::from(ring.is_linked) >= ring.count {
            return Err(ENOMEM);
        }
        let (start, room) = ring.segments(self.head);
        let end = [Buffer {
            len: 0,
            key: END_OF_LIST,
            address: 0,
        }];
        let filled = buffers.iter().filter(|buffer| buffer.len > 0);
        for (position, buffer) in filled.chain(&end).take(room).enumerate() {
            ring.entries.write(start + position * 16, &buffer.encode());
        }
        self.ids.resize(ring.count as usize, 0);
        self.ids[ring.slot(self.head)] = id;
        self.head = if ring.is_linked {
            ring.link(self.head)
        } else {
            self.head.wrapping_add(1)
        };
        (self.posted, self.outstanding) = (self.posted.wrapping_add(1), self.outstanding + 1);
        ring.record.set_record(RECEIVE_SLOT, self.posted.into());
        Ok(())
    }

    /// Frees an entry, and returns the id that it was posted with.
    pub(super) fn complete(&mut self, index: u16) -> Option<u64> {
        self.outstanding = self.outstanding.checked_sub(1)?;
        if self.ring.is_linked {
            self.ring.set_link(self.tail, index);
            self.tail = index;
        }
        Some(self.ids[self.ring.slot(index)])
    }
}

/// # Safety
/// `list` has `count` elements.
unsafe fn buffers(list: *const ibv_sge, count: i32, limit: usize) -> Option<Vec<Buffer>> {
    let count = usize::try_from(count)
        .ok()
        .filter(|&count| count <= limit)?;
    // SAFETY: the caller's contract.
    let elements = (0..count).map(|index| unsafe { *list.add(index) });
    Some(
        elements
            .map(|sge| Buffer {
                len: sge.length,
                key: sge.lkey,
                address: sge.addr,
            })
            .collect(),
    )
}

/// Posts each request of a chain; `post` returns the next. A failure is stored in `bad`.
///
/// # Safety
/// The chain is readable and `bad` is writable.
unsafe fn post_chain<W>(
    mut wr: *mut W,
    bad: *mut *mut W,
    mut post: impl FnMut(&W) -> Result<*mut W, Errno>,
) -> i32 {
    // SAFETY: the caller's contract.
    unsafe {
        while let Some(request) = wr.as_ref() {
            match post(request) {
                Ok(next) => wr = next,
                Err(code) => {
                    bad.write(wr);
                    return code;
                }
            }
        }
    }
    0
}

pub(super) unsafe extern "C" fn post_send(
    qp: *mut ibv_qp,
    first: *mut ibv_send_wr,
    bad: *mut *mut ibv_send_wr,
) -> i32 {
    // SAFETY: the verb's contract.
    unsafe {
        let qp = Handle::<Qp>::borrow(qp);
        let mut sender = lock(&qp.queues.sender);
        post_chain(first, bad, |wr| {
            if !matches!(qp.transport, Transport::Rc | Transport::Ud) {
                return Err(EOPNOTSUPP);
            } else if qp.take_refusal() {
                return Err(EINVAL);
            }
            let buffers = buffers(wr.sg_list, wr.num_sge, sender.cap.max_send_sge as usize);
            sender
                .post(wr, buffers.ok_or(ENOMEM)?, qp.transport == Transport::Ud)
                .map(|()| wr.next)
        })
    }
}

/// # Safety
/// That of `ibv_post_recv`.
unsafe fn post_receives(
    receiver: Option<&Mutex<Receiver>>,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> i32 {
    let mut receiver = receiver.map(lock);
    // SAFETY: the caller's contract.
    unsafe {
        post_chain(first, bad, |wr| {
            let receiver = receiver.as_mut().ok_or(EINVAL)?;
            let buffers = buffers(wr.sg_list, wr.num_sge, receiver.ring.segments(0).1);
            receiver
                .post(wr.wr_id, &buffers.ok_or(EINVAL)?)
                .map(|()| wr.next)
        })
    }
}

pub(super) unsafe extern "C" fn post_recv(
    qp: *mut ibv_qp,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> i32 {
    // SAFETY: the verb's contract.
    unsafe {
        let qp = Handle::<Qp>::borrow(qp);
        post_receives(
            qp.queues
                .receiver
                .as_deref()
                .filter(|_| qp.own_receives.is_some()),
            first,
            bad,
        )
    }
}

pub(super) unsafe extern "C" fn post_srq_recv(
    srq: *mut ibv_srq,
    first: *mut ibv_recv_wr,
    bad: *mut *mut ibv_recv_wr,
) -> i32 {
    // SAFETY: the verb's contract.
    unsafe { post_receives(Some(&Handle::<Srq>::borrow(srq).receiver), first, bad) }
}
