//! The shared receive queue. A work request's id is the index of its buffer.

use std::ptr::{null_mut, slice_from_raw_parts};

use ucrux_rdma_core_sys::{ibv_post_srq_recv, ibv_recv_wr, ibv_sge, ibv_srq};
use ucrux_uct::SetupError;

use super::ring::describe;
use crate::{
    driver::Resources,
    queue::Segment,
    verbs::{Owned, check},
};

pub(super) struct ReceiveQueue {
    buffers: Box<[Segment]>,
    /// The buffers that the device does not have.
    reclaimed: Vec<usize>,
    batch: usize,
    srq: Owned<ibv_srq>,
}

impl ReceiveQueue {
    pub(super) fn new(resources: &mut Resources) -> Result<Self, SetupError> {
        let Resources { path, buffers, .. } = resources;
        let (len, size) = (path.ib.receive_buffers(), buffers.size());
        let mut queue = Self {
            buffers: (0..len)
                .map(|_| buffers.take_permanent().map(|buffer| buffer.segment(size)))
                .collect::<Result<_, _>>()?,
            reclaimed: (0..len as usize).collect(),
            batch: usize::from(path.ib.rx_max_batch)
                .min(len as usize / 4)
                .max(1),
            srq: path.port.create_srq(len)?,
        };
        queue.post().map(|()| queue)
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
