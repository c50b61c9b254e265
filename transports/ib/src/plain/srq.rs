//! The shared receive queue. A work request's id is the index of its buffer.

use std::ptr::{null_mut, slice_from_raw_parts};

use ucrux_rdma_core_sys::{ibv_post_srq_recv, ibv_recv_wr, ibv_sge, ibv_srq};
use ucrux_uct::SetupError;

use super::ring::describe;
use crate::{
    driver::Resources,
    queue::{Buffer, Segment},
    verbs::{Owned, check},
};

pub(super) struct ReceiveQueue {
    buffers: Vec<Segment>,
    buffer_size: usize,
    len: usize,
    /// The buffers that the device does not have.
    reclaimed: Vec<usize>,
    batch: usize,
    max_batch: usize,
    srq: Owned<ibv_srq>,
}

impl ReceiveQueue {
    pub(super) fn new(resources: &mut Resources) -> Result<Self, SetupError> {
        let Resources { path, buffers, .. } = resources;
        let len = path.ib.receive_buffers();
        let first = buffers.take_permanent()?;
        let mut queue = Self {
            buffers: Vec::new(),
            buffer_size: buffers.size(),
            len: len as usize,
            reclaimed: Vec::new(),
            batch: 1,
            max_batch: path.ib.rx_max_batch.into(),
            srq: path.port.create_srq(len)?,
        };
        queue.add(vec![first]).map(|()| queue)
    }

    /// How many more buffers it has room for.
    pub(super) fn missing(&self) -> usize {
        self.len - self.buffers.len()
    }

    pub(super) fn add(&mut self, buffers: Vec<Buffer>) -> Result<(), SetupError> {
        let first = self.buffers.len();
        (self.buffers).extend(buffers.iter().map(|it| it.segment(self.buffer_size)));
        // Reclaiming never allocates.
        self.reclaimed.reserve(self.buffers.len());
        self.reclaimed.extend(first..self.buffers.len());
        self.batch = self.max_batch.min(self.buffers.len() / 4).max(1);
        self.post()
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_srq {
        self.srq.as_ptr()
    }

    /// Takes back a filled buffer. It stays untouched until [`post`](Self::post).
    #[inline]
    pub(super) fn reclaim(&mut self, index: usize) -> *const [u8] {
        let Segment { start, len, .. } = self.buffers[index];
        self.reclaimed.push(index);
        slice_from_raw_parts(start, len as usize)
    }

    #[inline]
    pub(super) fn has_batch(&self) -> bool {
        self.reclaimed.len() >= self.batch
    }

    /// Gives the reclaimed buffers to the device, in chains.
    pub(super) fn post(&mut self) -> Result<(), SetupError> {
        const CHAIN: usize = 16;
        let post_chain = |indices: &[usize]| {
            let mut links = [(ibv_recv_wr::default(), ibv_sge::default()); CHAIN];
            let mut first = null_mut();
            for ((request, segment), &index) in links.iter_mut().zip(indices).rev() {
                *segment = describe(self.buffers[index]);
                *request = ibv_recv_wr {
                    wr_id: index as u64,
                    next: first,
                    sg_list: segment,
                    num_sge: 1,
                };
                first = request;
            }
            // SAFETY: the queue is live, and the buffers are registered and outlive it.
            let code = unsafe { ibv_post_srq_recv(self.as_ptr(), first, &mut null_mut()) };
            check("post receive buffers", code)
        };
        let outcome = self.reclaimed.chunks(CHAIN).try_for_each(post_chain);
        self.reclaimed.clear();
        outcome
    }
}
