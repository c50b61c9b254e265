//! The shared receive queue: a linked list of entries, each with a buffer for life.
//!
//! The device follows the links and finishes entries in any order. A finished entry is linked
//! behind the tail, and the tail itself is never the device's.

use std::ptr::slice_from_raw_parts;

use ucrux_mlx5_sys::*;
use ucrux_rdma_core_sys::ibv_srq;
use ucrux_uct::SetupError;

use super::{barrier, query_layout, wqe};
use crate::{driver::Resources, queue::Buffer, verbs::Owned};

pub(super) struct ReceiveQueue {
    start: *mut u8,
    stride: usize,
    len: u16,
    tail: *mut mlx5_wqe_srq_next_seg,
    /// The running count of entries linked, once `short_of_batch` more are.
    batch_end: u16,
    short_of_batch: i32,
    batch: u16,
    max_batch: u16,
    record: *mut u32,
    buffers: Vec<Buffer>,
    buffer_size: usize,
    srq: Owned<ibv_srq>,
}

impl ReceiveQueue {
    pub(super) fn new(resources: &mut Resources) -> Result<Self, SetupError> {
        let Resources { path, buffers, .. } = resources;
        let (port, wanted) = (&path.port, path.ib.receive_buffers());
        let srq = port.create_srq(wanted)?;
        let mut layout = mlx5dv_srq::default();
        let objects = mlx5dv_obj {
            srq_in: srq.as_ptr(),
            srq_out: &mut layout,
            ..Default::default()
        };
        // SAFETY: the queue is live.
        unsafe { query_layout(port, objects, MLX5DV_OBJ_SRQ) }?;

        let mut queue = Self {
            start: layout.buf.cast(),
            stride: layout.stride as usize,
            len: wanted.min(layout.tail) as u16,
            tail: layout.buf.cast(),
            batch_end: 0,
            short_of_batch: 0,
            batch: 1,
            max_batch: path.ib.rx_max_batch,
            record: layout.dbrec,
            buffers: vec![buffers.take_permanent()?],
            buffer_size: buffers.size(),
            srq,
        };
        queue.attach_buffer(0);
        queue.add(vec![buffers.take_permanent()?]);
        Ok(queue)
    }

    /// How many entries have no buffer yet.
    pub(super) fn missing(&self) -> usize {
        usize::from(self.len) + 1 - self.buffers.len()
    }

    /// Gives each buffer an entry, and posts them.
    pub(super) fn add(&mut self, buffers: Vec<Buffer>) {
        assert!(buffers.len() <= self.missing());
        for buffer in buffers {
            let index = self.buffers.len() as u16;
            self.buffers.push(buffer);
            self.attach_buffer(index);
            self.link(index);
        }
        self.batch = self
            .max_batch
            .min((self.buffers.len() - 1) as u16 / 4)
            .max(1);
        self.post();
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_srq {
        self.srq.as_ptr()
    }

    /// The most entries that the device has at once.
    pub(super) fn len(&self) -> u32 {
        self.len.into()
    }

    #[inline(always)]
    fn entry(&self, index: u16) -> *mut mlx5_wqe_srq_next_seg {
        self.start
            .wrapping_add(usize::from(index) * self.stride)
            .cast()
    }

    fn attach_buffer(&mut self, index: u16) {
        let buffer = self.buffers[usize::from(index)].segment(self.buffer_size);
        let segments = self
            .entry(index)
            .wrapping_add(1)
            .cast::<mlx5_wqe_data_seg>();
        let end = mlx5_wqe_data_seg {
            lkey: MLX5_INVALID_LKEY.to_be(),
            ..Default::default()
        };
        // SAFETY: the entry is in the ring and not posted, and has room for these segments.
        unsafe {
            segments.write(wqe::data_segment(buffer));
            if self.stride > 2 * wqe::UNIT {
                segments.add(1).write(end);
            }
        }
    }

    #[inline(always)]
    fn link(&mut self, index: u16) {
        // SAFETY: the tail is in the ring, and not the device's.
        unsafe { (*self.tail).next_wqe_index = index.to_be() };
        self.tail = self.entry(index);
        self.short_of_batch -= 1;
    }

    /// Takes back a finished entry, and gives its buffer. That stays untouched until [`post`](Self::post).
    #[inline(always)]
    pub(super) fn reclaim(&mut self, index: u16) -> Option<*const [u8]> {
        let buffer = self.buffer(index)?;
        self.link(index);
        Some(buffer)
    }

    #[inline(always)]
    pub(super) fn buffer(&self, index: u16) -> Option<*const [u8]> {
        let buffer = self.buffers.get(usize::from(index))?;
        Some(slice_from_raw_parts(buffer.as_ptr(), self.buffer_size))
    }

    #[inline(always)]
    pub(super) fn has_batch(&self) -> bool {
        self.short_of_batch <= 0
    }

    /// Gives the linked entries to the device.
    #[inline]
    pub(super) fn post(&mut self) {
        let linked = self.batch_end.wrapping_sub(self.short_of_batch as u16);
        (self.batch_end, self.short_of_batch) =
            (linked.wrapping_add(self.batch), self.batch.into());
        barrier::hand_back();
        // SAFETY: the record lives as long as the queue.
        unsafe { self.record.write_volatile(u32::from(linked).to_be()) };
    }
}
