//! The descriptor on which armed completion queues report.

use std::{
    os::fd::{AsFd, BorrowedFd},
    ptr::null_mut,
};

use ucrux_rdma_core_sys::{ibv_comp_channel, ibv_cq};
use ucrux_uct::SetupError;

use super::{Owned, Port, set_nonblocking};

pub(crate) struct Channel(Owned<ibv_comp_channel>);

impl Channel {
    pub(crate) fn new(port: &Port) -> Result<Self, SetupError> {
        let (context, verbs) = (&port.context, port.context.verbs);
        // SAFETY: the context is open.
        let channel = Self(unsafe {
            let raw = (verbs.create_comp_channel)(context.as_ptr());
            context.own(
                "create a completion channel",
                raw,
                verbs.destroy_comp_channel,
            )?
        });
        set_nonblocking(channel.as_fd())?;
        Ok(channel)
    }

    pub(crate) fn as_ptr(&self) -> *mut ibv_comp_channel {
        self.0.as_ptr()
    }

    /// Takes and acknowledges one event, and gives the queue that raised it.
    pub(crate) fn take_event(&self) -> Option<*mut ibv_cq> {
        let (verbs, mut queue, mut user_data) = (self.0.verbs(), null_mut(), null_mut());
        // SAFETY: the channel is live, and so is a queue that has an unacknowledged event.
        unsafe {
            let found = (verbs.get_cq_event)(self.as_ptr(), &mut queue, &mut user_data) == 0;
            found.then(|| (verbs.ack_cq_events)(queue, 1))?;
        }
        Some(queue)
    }
}

impl AsFd for Channel {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the channel owns its descriptor.
        unsafe { BorrowedFd::borrow_raw((*self.as_ptr()).fd) }
    }
}
