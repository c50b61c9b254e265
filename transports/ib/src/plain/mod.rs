//! Driving a device of any vendor through the ordinary calls of libibverbs.
#![allow(unsafe_code)]

mod cq;
mod create;
mod retired;
mod ring;
mod srq;

use std::{
    cell::Cell,
    os::fd::{AsFd, BorrowedFd},
    ptr::slice_from_raw_parts,
    rc::Rc,
    sync::Arc,
};

use cq::CompletionQueue;
pub(crate) use create::find_inline_limit;
use retired::Retired;
use ring::PlainRing;
use srq::ReceiveQueue;
use ucrux_rdma_core_sys::*;
use ucrux_uct::{Error, Result, SetupError};

use crate::{
    domain::Shape,
    driver::Resources,
    path::Path,
    queue::{Adapter, Arrival, Buffer, Completed, Fault},
    verbs::Channel,
    wire::Tag,
};

/// The longest header of a zero-copy message, which is copied to a send buffer.
const AM_HEADER: usize = 128;

/// The queues that one interface's queue pairs share.
pub(crate) struct Plain {
    retired: Rc<Retired>,
    any_refused: Rc<Cell<bool>>,
    receive_queue: ReceiveQueue,
    arrivals: CompletionQueue,
    completions: CompletionQueue,
    channel: Channel,
    path: Arc<Path>,
}

impl Plain {
    fn poll_arrivals(&mut self) -> bool {
        let (count, drained) = self.arrivals.refill(&self.path.port);
        self.retired.note_poll(count, drained);
        count > 0
    }

    fn has_completion(&mut self) -> bool {
        self.completions.has_polled() || self.completions.refill(&self.path.port).0 > 0
    }
}

// SAFETY: receive buffers go back to the device only in `recycle`, and no reply is inline.
unsafe impl Adapter for Plain {
    type Ring = PlainRing;

    const MIXES_INLINE: bool = false;

    fn rc_shape(path: &Path) -> Shape {
        let (device, inline) = (&path.port.device, path.max_inline as usize);
        let segments = create::max_segments(&path.port) as usize;
        Shape {
            am_short: inline,
            am_header: AM_HEADER,
            am_iov: segments - 1,
            put_short: inline,
            // A device that has no separate limit for reads reports zero.
            rma_iov: match device.max_sge_rd {
                ..=0 => segments,
                limit => segments.min(limit as usize),
            },
            masked_atomics: false,
        }
    }

    fn open(resources: &mut Resources, completions: u32) -> Result<Self, SetupError> {
        let path = Arc::clone(&resources.path);
        let (channel, buffers) = (Channel::new(&path.port)?, path.ib.receive_buffers());
        Ok(Self {
            retired: Rc::new(Retired::new(buffers as usize)),
            any_refused: Rc::default(),
            receive_queue: ReceiveQueue::new(resources)?,
            arrivals: CompletionQueue::new(&path.port, Some(&channel), buffers)?,
            completions: CompletionQueue::new(&path.port, Some(&channel), completions)?,
            channel,
            path,
        })
    }

    fn add_receive_buffers(&mut self, buffers: Vec<Buffer>) {
        if let Err(error) = self.receive_queue.add(buffers) {
            self.path.port.mark_failed(error);
        }
    }

    fn missing_receive_buffers(&self) -> usize {
        self.receive_queue.missing()
    }

    fn create_rc_ring(&mut self, path: &Path) -> Result<PlainRing, SetupError> {
        let queues = ibv_qp_init_attr {
            send_cq: self.completions.as_ptr(),
            recv_cq: self.arrivals.as_ptr(),
            srq: self.receive_queue.as_ptr(),
            ..Default::default()
        };
        let qp = create::queue_pair(path, queues, path.max_inline)?;
        Ok(PlainRing::new(
            qp,
            &self.path,
            &self.retired,
            &self.any_refused,
        ))
    }

    #[inline]
    fn recycle(&mut self) {
        if self.receive_queue.has_batch()
            && let Err(error) = self.receive_queue.post()
        {
            self.path.port.mark_failed(error);
        }
    }

    #[inline]
    fn has_arrival(&mut self) -> bool {
        self.arrivals.has_polled() || self.poll_arrivals()
    }

    #[inline]
    fn next_arrival(&mut self) -> Option<Arrival> {
        self.has_arrival().then_some(())?;
        let entry = self.arrivals.take();
        let buffer = self.receive_queue.reclaim(entry.wr_id as usize);
        let is_ours = entry.status == IBV_WC_SUCCESS
            && entry.opcode == IBV_WC_RECV
            && entry.wc_flags & IBV_WC_WITH_IMM != 0;
        let (tag, len) = match entry.byte_len as usize {
            len if is_ours && len <= buffer.len() => (Tag::from_immediate(entry.imm_data), len),
            _ => (Tag::FOREIGN, 0),
        };
        let (bytes, qpn) = (slice_from_raw_parts(buffer.cast(), len), entry.qp_num);
        Some(Arrival { tag, bytes, qpn })
    }

    #[inline]
    fn next_completion(&mut self) -> Option<Completed> {
        self.has_completion().then_some(())?;
        let entry = self.completions.take();
        Some(Completed {
            qpn: entry.qp_num,
            index: entry.wr_id as u16,
            fault: (entry.status != IBV_WC_SUCCESS).then(|| fault(entry)),
            inline_reply: None,
        })
    }

    #[inline]
    fn take_refusal(&mut self) -> bool {
        self.any_refused.take()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn arm(&mut self) -> Result<()> {
        self.recycle();
        while let Some(raised) = self.channel.take_event() {
            self.arrivals.note_event(raised);
            self.completions.note_event(raised);
        }
        self.arrivals.arm(&self.path.port);
        self.completions.arm(&self.path.port);
        // Only entries that come after the arming raise an event.
        match self.has_arrival() || self.has_completion() {
            true => Err(Error::Busy),
            false => Ok(()),
        }
    }
}

#[cold]
fn fault(entry: &ibv_wc) -> Fault {
    let (qpn, status, vendor) = (entry.qp_num, entry.status, entry.vendor_err);
    let fault = match status {
        IBV_WC_WR_FLUSH_ERR => return Fault::Flushed,
        IBV_WC_RETRY_EXC_ERR | IBV_WC_RESP_TIMEOUT_ERR => Fault::Silence,
        IBV_WC_RNR_RETRY_EXC_ERR => Fault::NotReady,
        IBV_WC_REM_ACCESS_ERR => Fault::Access,
        IBV_WC_REM_INV_REQ_ERR | IBV_WC_REM_OP_ERR | IBV_WC_REM_ABORT_ERR => Fault::Remote,
        _ => Fault::Local,
    };
    tracing::debug!(qpn, status, vendor, ?fault, "a work request failed");
    fault
}
