//! `ibv_poll_cq`: turns the card's completion entries into work completions.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use ucrux_rdma_core_sys::*;

use super::cq::Cq;
use super::handle::Handle;
use super::post::Queues;
use crate::card::completion::{
    CONSUMER_SLOT, CompletionRing, INDEX_MASK, SCATTERED_32, SCATTERED_64, kind, syndrome,
};
use crate::card::keys::Buffer;
use crate::card::wqe::opcode;
use crate::layout::cqe;
use crate::lock;
use crate::memory::{BigEndian, Dma};

#[derive(Default)]
pub(super) struct Poller {
    pub(super) consumed: u32,
    /// The program has taken the ring over, through `mlx5dv_init_obj`.
    pub(super) is_direct: bool,
    pub(super) queues: BTreeMap<u32, Arc<Queues>>,
    /// Completions taken off the ring while looking for another queue pair's.
    set_aside: VecDeque<ibv_wc>,
}

impl Cq {
    /// Removes the completions of a queue pair that has been reset or destroyed.
    pub(super) fn discard(&self, queue_pair: u32) {
        let mut poller = lock(&self.poller);
        while !poller.is_direct
            && let Some(completion) = poller.take(&self.ring, Some(queue_pair))
        {
            poller.set_aside.push_back(completion);
        }
        poller
            .set_aside
            .retain(|completion| completion.qp_num != queue_pair);
    }
}

impl Poller {
    /// Takes an entry off the ring. Data in it is copied out, unless it is of the queue pair `gone`.
    fn take(&mut self, ring: &CompletionRing, gone: Option<u32>) -> Option<ibv_wc> {
        let offset = ring.offset(self.consumed);
        let flags = ring
            .entries
            .flag(offset + cqe::OP_OWN)
            .load(Ordering::Acquire);
        if flags >> 4 == kind::INVALID || flags & 1 != ring.owner_bit(self.consumed) {
            return None;
        }
        let mut whole = [0; 128];
        ring.entries
            .read(offset + 64 - ring.stride, &mut whole[128 - ring.stride..]);
        self.consumed = self.consumed.wrapping_add(1);
        ring.record
            .set_record(CONSUMER_SLOT, self.consumed & INDEX_MASK);

        let entry = &whole[64..];
        let mut completion = describe(entry);
        let len = completion.byte_len as usize;
        let data = match flags & (SCATTERED_32 | SCATTERED_64) {
            _ if gone == Some(completion.qp_num) => None,
            SCATTERED_32 => entry.get(..len),
            SCATTERED_64 => whole.get(..len),
            _ => None,
        };
        let queues = self.queues.get(&completion.qp_num);
        match queues.and_then(|queues| complete(queues, entry, data.unwrap_or(&[]))) {
            Some(id) => completion.wr_id = id,
            // It was posted behind the library's back.
            None => completion.status = IBV_WC_GENERAL_ERR,
        }
        Some(completion)
    }
}

/// Frees the request that `entry` reports, delivers `data` to its buffers, and returns its id.
fn complete(queues: &Queues, entry: &[u8], data: &[u8]) -> Option<u64> {
    let counter = entry.be16(cqe::WQE_COUNTER);
    if !matches!(entry[cqe::OP_OWN] >> 4, kind::SENT | kind::SEND_FAILED) {
        let mut receiver = lock(queues.receiver.as_ref()?);
        if !data.is_empty() {
            deliver(&receiver.ring.buffers(counter), data);
        }
        return receiver.complete(counter);
    }
    let posted = lock(&queues.sender).complete(counter)?;
    match data
        .try_into()
        .ok()
        .filter(|_| opcode::is_atomic(entry[cqe::OPCODE_QPN]))
    {
        Some(word) => deliver(
            &posted.reply_buffers,
            &u64::from_be_bytes(word).to_ne_bytes(),
        ),
        None => deliver(&posted.reply_buffers, data),
    }
    Some(posted.id)
}

fn deliver(buffers: &[Buffer], mut data: &[u8]) {
    for buffer in buffers {
        let (now, later) = data.split_at(data.len().min(buffer.len as usize));
        // SAFETY: the program posted this buffer, and so keeps it until it polls the completion.
        unsafe { Dma::new(buffer.address as usize, now.len()) }.write(now);
        data = later;
    }
}

fn describe(entry: &[u8]) -> ibv_wc {
    let mut completion = ibv_wc {
        qp_num: entry.be32(cqe::OPCODE_QPN) & INDEX_MASK,
        ..Default::default()
    };
    let kind = entry[cqe::OP_OWN] >> 4;
    if matches!(kind, kind::SEND_FAILED | kind::RECEIVE_FAILED) {
        return ibv_wc {
            status: status_of(entry[cqe::SYNDROME]),
            vendor_err: entry[cqe::VENDOR_SYNDROME].into(),
            ..completion
        };
    }
    completion.byte_len = entry.be32(cqe::BYTE_COUNT);
    completion.opcode = match (kind, entry[cqe::OPCODE_QPN]) {
        (kind::SENT, opcode::WRITE | opcode::WRITE_IMM) => IBV_WC_RDMA_WRITE,
        (kind::SENT, opcode::READ) => IBV_WC_RDMA_READ,
        (kind::SENT, opcode::COMPARE_SWAP) => IBV_WC_COMP_SWAP,
        (kind::SENT, opcode::FETCH_ADD) => IBV_WC_FETCH_ADD,
        (kind::SENT, opcode::NOP) => IBV_WC_BIND_MW,
        (kind::SENT, _) => IBV_WC_SEND,
        (kind::WRITTEN_WITH_IMMEDIATE, _) => IBV_WC_RECV_RDMA_WITH_IMM,
        _ => IBV_WC_RECV,
    };
    if matches!(
        kind,
        kind::WRITTEN_WITH_IMMEDIATE | kind::RECEIVED_WITH_IMMEDIATE
    ) {
        (completion.wc_flags, completion.imm_data) =
            (IBV_WC_WITH_IMM, entry.be32(cqe::IMMEDIATE).to_be());
    }
    if entry[cqe::OP_OWN] & SCATTERED_32 == 0 {
        (completion.slid, completion.sl) = (entry.be16(cqe::SOURCE_LID), entry[cqe::SOURCE] & 15);
        completion.src_qp = entry.be32(cqe::SOURCE) & INDEX_MASK;
    }
    completion
}

fn status_of(syndrome: u8) -> u32 {
    match syndrome {
        syndrome::LOCAL_LENGTH => IBV_WC_LOC_LEN_ERR,
        syndrome::LOCAL_OPERATION => IBV_WC_LOC_QP_OP_ERR,
        syndrome::LOCAL_PROTECTION => IBV_WC_LOC_PROT_ERR,
        syndrome::FLUSHED => IBV_WC_WR_FLUSH_ERR,
        syndrome::BAD_RESPONSE => IBV_WC_BAD_RESP_ERR,
        syndrome::INVALID_REQUEST => IBV_WC_REM_INV_REQ_ERR,
        syndrome::REMOTE_ACCESS => IBV_WC_REM_ACCESS_ERR,
        syndrome::REMOTE_OPERATION => IBV_WC_REM_OP_ERR,
        syndrome::RETRIES_EXHAUSTED => IBV_WC_RETRY_EXC_ERR,
        syndrome::RNR_RETRIES_EXHAUSTED => IBV_WC_RNR_RETRY_EXC_ERR,
        syndrome::ABORTED => IBV_WC_REM_ABORT_ERR,
        _ => IBV_WC_GENERAL_ERR,
    }
}

pub(super) unsafe extern "C" fn poll_cq(cq: *mut ibv_cq, capacity: i32, out: *mut ibv_wc) -> i32 {
    // SAFETY: the verb's contract.
    let cq = unsafe { Handle::<Cq>::borrow(cq.cast()) };
    let mut poller = lock(&cq.poller);
    let mut count = 0;
    while count < capacity
        && let Some(completion) = poller
            .set_aside
            .pop_front()
            .or_else(|| poller.take(&cq.ring, None))
    {
        // SAFETY: the verb's contract; `out` has room for `capacity`.
        unsafe { out.add(count as usize).write(completion) };
        count += 1;
    }
    count
}
