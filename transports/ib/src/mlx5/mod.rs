//! Driving an mlx5 device directly: work requests are written to its rings, and completions read
//! from them, without a call into its library.
#![allow(unsafe_code)]

mod barrier;
mod cq;
mod create;
mod masked_atomics;
mod ring;
mod srq;
#[cfg(test)]
mod tests;
mod wqe;

use std::{
    os::fd::{AsFd, BorrowedFd},
    ptr::slice_from_raw_parts,
};

use cq::CompletionQueue;
pub(crate) use cq::Entry;
use create::Doorbells;
pub(crate) use create::{Streams, Vector, has_dc_odp, try_dc};
pub(crate) use masked_atomics::try_masked_atomics;
pub(crate) use ring::Mlx5Ring;
use srq::ReceiveQueue;
use ucrux_mlx5_sys::*;
use ucrux_uct::{Error, Result, SetupError};
pub(crate) use wqe::{MAX_SMALL_MESSAGE, Summary, shape};

use crate::{
    domain::Shape,
    driver::Resources,
    path::Path,
    queue::{Adapter, Arrival, Buffer, Completed, Lone},
    verbs::{Channel, Port, check},
    wire::Tag,
};

/// The queues that one interface's queue pairs share.
pub(crate) struct Mlx5 {
    receive_queue: ReceiveQueue,
    arrivals: CompletionQueue,
    completions: CompletionQueue,
    channel: Channel,
    doorbells: Doorbells,
}

impl Mlx5 {
    #[inline(always)]
    pub(crate) fn peek_completion(&self) -> Option<Entry> {
        self.completions.peek().inspect(|_| barrier::observe())
    }

    #[inline(always)]
    pub(crate) fn skip_completion(&mut self, entry: Entry) {
        self.completions.skip(entry);
    }

    /// This must come between skipping completions and using the credits that they brought.
    #[inline(always)]
    pub(crate) fn hand_back_completions(&mut self) {
        self.completions.hand_back();
    }

    #[inline(always)]
    fn take_if_lone<const IS_SHORT: bool>(&mut self, entry: Entry) -> Option<Arrival> {
        let room = match IS_SHORT {
            true => entry.short_message()?,
            false if entry.opcode() != MLX5_CQE_RESP_SEND_IMM => return None,
            false => (entry.inline_data()).or(self.receive_queue.buffer(entry.index()))?,
        };
        let gap = self.arrivals.gap_behind(entry)?;
        let tag = Some(Tag::from_immediate(entry.immediate())).filter(|it| it.is_plain())?;
        let len = Some(entry.len()).filter(|&it| it <= room.len())?;
        let (bytes, qpn) = (slice_from_raw_parts(room.cast(), len), entry.qpn());
        self.receive_queue.reclaim(entry.index())?;
        self.arrivals.skip_to(gap);
        Some(Arrival { tag, bytes, qpn })
    }
}

// SAFETY: receive buffers and their completions go back to the device only in `recycle`. A send
// completion's place cannot come round again before its own work request's credits are used.
unsafe impl Adapter for Mlx5 {
    type Ring = Mlx5Ring;

    const TAKES_LONE_MESSAGES: bool = true;

    fn rc_shape(_: &Path) -> Shape {
        shape(false)
    }

    fn open(resources: &mut Resources, completions: u32) -> Result<Self, SetupError> {
        let receive_queue = ReceiveQueue::new(resources)?;
        let Path { port, ib, .. } = &*resources.path;
        let channel = Channel::new(port)?;
        let arrivals = CompletionQueue::new(port, &channel, receive_queue.len(), ib.rx_inline.0)?;
        let completions = CompletionQueue::new(port, &channel, completions, ib.tx_inline_resp.0)?;
        Ok(Self {
            doorbells: Doorbells::new(&resources.path)?,
            receive_queue,
            arrivals,
            completions,
            channel,
        })
    }

    fn add_receive_buffers(&mut self, buffers: Vec<Buffer>) {
        self.receive_queue.add(buffers);
    }

    fn missing_receive_buffers(&self) -> usize {
        self.receive_queue.missing()
    }

    fn create_rc_ring(&mut self, path: &Path) -> Result<Mlx5Ring, SetupError> {
        self.create_ring(path, path.ib.tx_queue_len, false, None)
    }

    #[inline(always)]
    fn recycle(&mut self) {
        if self.receive_queue.has_batch() {
            // In this order the completion queue has room for every buffer that the device has.
            self.arrivals.hand_back();
            self.receive_queue.post();
        }
    }

    #[inline(always)]
    fn has_arrival(&mut self) -> bool {
        self.arrivals.peek().is_some()
    }

    #[inline(always)]
    fn next_arrival(&mut self) -> Option<Arrival> {
        let entry = self.arrivals.take()?;
        let buffer = self.receive_queue.reclaim(entry.index());
        let buffer = buffer.expect("the device was given that entry");
        let (room, qpn) = (entry.inline_data().unwrap_or(buffer), entry.qpn());
        let (tag, len) = match entry.len() {
            len if entry.opcode() == MLX5_CQE_RESP_SEND_IMM && len <= room.len() => {
                (Tag::from_immediate(entry.immediate()), len)
            }
            _ => (Tag::FOREIGN, 0),
        };
        let bytes = slice_from_raw_parts(room.cast(), len);
        Some(Arrival { tag, bytes, qpn })
    }

    #[inline(always)]
    fn take_lone_message<const IS_SHORT: bool>(&mut self) -> Lone {
        let Some(entry) = self.arrivals.peek() else {
            return Lone::Nothing;
        };
        barrier::observe();
        match self.take_if_lone::<IS_SHORT>(entry) {
            Some(arrival) => Lone::Message(arrival, self.receive_queue.has_batch()),
            None => Lone::Other,
        }
    }

    #[inline(always)]
    fn next_completion(&mut self) -> Option<Completed> {
        let entry = self.completions.take()?;
        let done = completed(entry);
        self.completions.hand_back();
        Some(done)
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.channel.as_fd()
    }

    fn arm(&mut self) -> Result<()> {
        self.recycle();
        let mut queues = [&mut self.arrivals, &mut self.completions];
        while let Some(raised) = self.channel.take_event() {
            let queues = queues.iter_mut().filter(|queue| queue.as_ptr() == raised);
            queues.for_each(|queue| queue.note_event());
        }
        if queues.iter().any(|queue| queue.peek().is_some()) {
            return Err(Error::Busy);
        }
        // An entry that comes in between lies beyond the index quoted, and so raises the event.
        queues.into_iter().for_each(CompletionQueue::arm);
        Ok(())
    }
}

#[inline(always)]
fn completed(entry: Entry) -> Completed {
    let (fault, inline_reply) = match entry.opcode() {
        _ if entry.is_bare_success() => (None, None),
        MLX5_CQE_REQ => (None, entry.inline_data()),
        _ => (Some(entry.fault()), None),
    };
    let (qpn, index) = (entry.qpn(), entry.index());
    Completed {
        qpn,
        index,
        fault,
        inline_reply,
    }
}

fn direct(port: &Port) -> &'static Mlx5dv {
    port.library.mlx5.expect("the port was opened for mlx5")
}

/// Has the library describe the `kind` of object that `objects` points to.
///
/// # Safety
///
/// That pair of pointers is valid.
unsafe fn query_layout(port: &Port, mut objects: mlx5dv_obj, kind: u64) -> Result<(), SetupError> {
    // SAFETY: the caller vouches for the pointers.
    let code = unsafe { (direct(port).init_obj)(&mut objects, kind) };
    check("get direct access to an mlx5 queue", code)
}
