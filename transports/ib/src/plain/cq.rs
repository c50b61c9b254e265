//! A completion queue, polled a batch at a time.

use std::ptr::null_mut;

use ucrux_rdma_core_sys::{ibv_cq, ibv_poll_cq, ibv_req_notify_cq, ibv_wc};
use ucrux_uct::SetupError;

use crate::verbs::{Channel, Owned, Port, check, with_room};

const BATCH: usize = 32;

pub(super) struct CompletionQueue {
    /// The entries `taken..count` have left the device but not this queue.
    polled: Box<[ibv_wc; BATCH]>,
    taken: usize,
    count: usize,
    /// Arming lasts until its event, and on some devices takes a system call.
    armed: bool,
    cq: Owned<ibv_cq>,
}

impl CompletionQueue {
    pub(super) fn new(
        port: &Port,
        channel: Option<&Channel>,
        len: u32,
    ) -> Result<Self, SetupError> {
        let (context, verbs) = (&port.context, port.context.verbs);
        let channel = channel.map_or(null_mut(), Channel::as_ptr);
        // SAFETY: the context and the channel are live.
        let cq = unsafe {
            let create = verbs.create_cq;
            let cq = with_room(|| create(context.as_ptr(), len as i32, null_mut(), channel, 0));
            context.own("create a completion queue", cq, verbs.destroy_cq)?
        };
        Ok(Self {
            polled: Box::default(),
            taken: 0,
            count: 0,
            armed: false,
            cq,
        })
    }

    pub(super) fn as_ptr(&self) -> *mut ibv_cq {
        self.cq.as_ptr()
    }

    #[inline]
    pub(super) fn has_polled(&self) -> bool {
        self.taken < self.count
    }

    /// Polls the next batch, once the last is taken. Tells how many entries came, and whether they
    /// were all that the device had.
    #[inline]
    pub(super) fn refill(&mut self, port: &Port) -> (usize, bool) {
        debug_assert!(!self.has_polled());
        // SAFETY: the queue is live, and there is room for that many.
        let count = unsafe { ibv_poll_cq(self.as_ptr(), BATCH as i32, self.polled.as_mut_ptr()) };
        if count < 0 {
            port.mark_failed("a completion queue cannot be polled");
        }
        (self.taken, self.count) = (0, count.max(0) as usize);
        (self.count, self.count < BATCH)
    }

    /// The oldest of the polled entries.
    #[inline]
    pub(super) fn take(&mut self) -> &ibv_wc {
        debug_assert!(self.has_polled());
        self.taken += 1;
        &self.polled[self.taken - 1]
    }

    pub(super) fn note_event(&mut self, raised_by: *mut ibv_cq) {
        self.armed &= raised_by != self.as_ptr();
    }

    /// Has the next entry raise an event.
    pub(super) fn arm(&mut self, port: &Port) {
        if std::mem::replace(&mut self.armed, true) {
            return;
        }
        // SAFETY: the queue is live.
        let code = unsafe { ibv_req_notify_cq(self.as_ptr(), 0) };
        if let Err(error) = check("arm a completion queue", code) {
            port.mark_failed(error);
        }
    }
}
