//! A send queue, in which every work request takes one slot.

use std::{cell::Cell, mem::ManuallyDrop, ptr::null_mut, rc::Rc, sync::Arc};

use smallvec::SmallVec;
use ucrux_rdma_core_sys::*;
use ucrux_uct::{AtomicOp, transport::Atomic};

use super::retired::Retired;
use crate::{
    path::Path,
    queue::{Payload, Refusal, Request, Ring, Segment, Target, Work},
    verbs::{Qp, check},
};

/// The most segments of a work request, on a device that allows as many.
pub(super) const MAX_SEGMENTS: usize = 8;

pub(crate) struct PlainRing {
    qp: ManuallyDrop<Qp>,
    retired: Rc<Retired>,
    last_signalled: Option<u16>,
    is_refused: bool,
    /// Tells the adapter of work that will not complete.
    any_refused: Rc<Cell<bool>>,
    path: Arc<Path>,
}

impl PlainRing {
    pub(super) fn new(
        qp: Qp,
        path: &Arc<Path>,
        retired: &Rc<Retired>,
        any_refused: &Rc<Cell<bool>>,
    ) -> Self {
        Self {
            qp: ManuallyDrop::new(qp),
            retired: Rc::clone(retired),
            last_signalled: None,
            is_refused: false,
            any_refused: Rc::clone(any_refused),
            path: Arc::clone(path),
        }
    }

    /// Stops the queue pair, so that the work which it did take ends soon.
    #[cold]
    fn note_refusal(&mut self, code: i32) {
        if let Err(error) = check("post a work request", code) {
            tracing::warn!("a connection on {} fails: {error}", self.path.port.name);
        }
        self.qp.flush();
        self.is_refused = true;
    }
}

impl Drop for PlainRing {
    fn drop(&mut self) {
        // SAFETY: this is its last use.
        self.retired
            .add(unsafe { ManuallyDrop::take(&mut self.qp) });
    }
}

impl Ring for PlainRing {
    const MAX_SLOTS: u16 = 1;

    fn qp(&self) -> &Qp {
        &self.qp
    }

    fn capacity(&self) -> u16 {
        self.path.ib.tx_queue_len as u16 - 1
    }

    #[inline(always)]
    unsafe fn post(&mut self, index: u16, work: Work<'_>) -> u16 {
        let mut wr = ibv_send_wr::default();
        let payload = describe_request(work.request, &mut wr);
        let word = payload.word.map(u64::to_le_bytes);
        let mut segments = SmallVec::<[ibv_sge; MAX_SEGMENTS]>::new();
        for bytes in [word.as_ref().map_or(&[][..], |word| word), payload.inline] {
            if !bytes.is_empty() {
                let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len() as u32);
                segments.push(describe(Segment { start, len, key: 0 }));
            }
        }
        let is_inline = !segments.is_empty();
        payload.for_each_segment(|segment| {
            debug_assert!(!is_inline, "a work request is all inline or not at all");
            segments.push(describe(segment));
        });

        let flag = |set: bool, bit: u32| if set { bit } else { 0 };
        wr.send_flags = flag(is_inline, IBV_SEND_INLINE)
            | flag(work.signal, IBV_SEND_SIGNALED)
            | flag(work.fence, IBV_SEND_FENCE);
        (wr.sg_list, wr.num_sge) = (segments.as_mut_ptr(), segments.len() as i32);
        wr.wr_id = index.into();
        if !self.is_refused {
            // SAFETY: the queue pair is live, the call copies the inline bytes, and the caller vouches
            // for the rest.
            match unsafe { ibv_post_send(self.qp.0.as_ptr(), &mut wr, &mut null_mut()) } {
                0 if work.signal => self.last_signalled = Some(index),
                0 => {}
                code => self.note_refusal(code),
            }
        }
        if self.is_refused {
            self.any_refused.set(true);
        }
        1
    }

    #[inline(always)]
    fn refusal(&self) -> Option<Refusal> {
        let last_signalled = self.last_signalled;
        self.is_refused.then_some(Refusal { last_signalled })
    }
}

#[inline(always)]
pub(super) fn describe(segment: Segment) -> ibv_sge {
    ibv_sge {
        addr: segment.start.expose_provenance() as u64,
        length: segment.len,
        lkey: segment.key,
    }
}

/// Fills in the opcode and the remote side, and gives the local side.
#[inline(always)]
fn describe_request<'a>(request: Request<'a>, wr: &mut ibv_send_wr) -> Payload<'a> {
    let (opcode, target, payload) = match request {
        Request::Send(tag, payload) => {
            (wr.opcode, wr.imm_data) = (IBV_WR_SEND_WITH_IMM, tag.to_immediate());
            return payload;
        }
        Request::Atomic(target, atomic, reply) => {
            (wr.opcode, wr.wr.atomic) = describe_atomic(target, atomic);
            return Payload::buffer(reply);
        }
        // Verbs have no such opcode, so it is an empty write, like a probe.
        Request::Nop => (IBV_WR_RDMA_WRITE, Target::default(), Payload::default()),
        Request::Write(target, payload) => (IBV_WR_RDMA_WRITE, target, payload),
        Request::Read(target, payload) => (IBV_WR_RDMA_READ, target, payload),
    };
    let (remote_addr, rkey) = (target.address, target.key);
    (wr.opcode, wr.wr.rdma) = (opcode, ibv_send_wr_rdma { remote_addr, rkey });
    payload
}

#[inline(always)]
fn describe_atomic(target: Target, atomic: Atomic) -> (u32, ibv_send_wr_atomic) {
    let (opcode, compare_add, swap) = match (atomic.op(), atomic.width()) {
        (AtomicOp::Add(addend), 8) => (IBV_WR_ATOMIC_FETCH_AND_ADD, addend, 0),
        (AtomicOp::CompareSwap { expected, new }, 8) => (IBV_WR_ATOMIC_CMP_AND_SWP, expected, new),
        (op, _) => unreachable!("{op:?} is not among the capabilities"),
    };
    let operands = ibv_send_wr_atomic {
        remote_addr: target.address,
        compare_add,
        swap,
        rkey: target.key,
    };
    (opcode, operands)
}
