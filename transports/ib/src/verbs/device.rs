//! An open device with its protection domain, which the transports on it share.

use std::{
    os::fd::BorrowedFd,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, Ordering},
    },
};

use ucrux_rdma_core_sys::*;
use ucrux_ucs::{lock, sys::Origin};
use ucrux_uct::SetupError;

use super::{Context, Needs, Owned, Qp, set_nonblocking};

/// The last opening of each device.
static OPENINGS: Mutex<Vec<Opening>> = Mutex::new(Vec::new());

struct Opening {
    device: Weak<Device>,
    /// The address of its `ibv_device`, which is unique while it is open.
    address: usize,
    origin: Origin,
    /// Each transport and port that has joined.
    users: Vec<(Needs, u8)>,
}

pub(crate) struct Device {
    pub(crate) pd: Owned<ibv_pd>,
    pub(super) context: Arc<Context>,
    name: String,
    failed: AtomicBool,
}

impl Device {
    /// Gives a newly opened device a protection domain.
    pub(super) fn new(context: Arc<Context>, name: &str) -> Result<Arc<Self>, SetupError> {
        // SAFETY: the context is open, and owns its descriptor.
        let pd = unsafe {
            set_nonblocking(BorrowedFd::borrow_raw((*context.as_ptr()).async_fd))?;
            let pd = (context.verbs.alloc_pd)(context.as_ptr());
            context.own("allocate a protection domain", pd, context.verbs.dealloc_pd)?
        };
        Ok(Arc::new(Self {
            pd,
            context,
            name: name.into(),
            failed: AtomicBool::new(false),
        }))
    }

    /// The same, unless other transports have the device open. A transport that opens a port again
    /// starts a new domain, so that the peers of one opening cannot use the keys of another.
    pub(super) fn share(
        context: Arc<Context>,
        name: &str,
        user: (Needs, u8),
    ) -> Result<Arc<Self>, SetupError> {
        // SAFETY: the context is open.
        let address = unsafe { (*context.as_ptr()).device }.addr();
        let origin = Origin::current();
        let open = lock(&OPENINGS).iter_mut().find_map(|it| {
            let suits = it.address == address && it.origin == origin && !it.users.contains(&user);
            let device = suits.then(|| it.device.upgrade())??;
            it.users.push(user);
            Some(device)
        });
        if let Some(device) = open.filter(|it| !it.has_failed() && !it.context.is_wedged()) {
            return Ok(device);
        }
        let device = Self::new(context, name)?;
        let mut openings = lock(&OPENINGS);
        openings.retain(|it| it.address != address && it.device.strong_count() > 0);
        openings.push(Opening {
            device: Arc::downgrade(&device),
            address,
            origin,
            users: vec![user],
        });
        Ok(device)
    }

    /// Whether it has ever reported its own death.
    pub(super) fn has_failed(&self) -> bool {
        self.take_events();
        self.failed.load(Ordering::Relaxed)
    }

    /// A queue's errors also show in its completions, so those events are only logged.
    pub(crate) fn take_events(&self) {
        let (verbs, mut event) = (self.context.verbs, ibv_async_event::default());
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (verbs.get_async_event)(self.context.as_ptr(), &mut event) } == 0 {
            match event.event_type {
                kind @ (IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR) => {
                    if !self.failed.swap(true, Ordering::Relaxed) {
                        let name = &self.name;
                        tracing::error!(
                            "the RDMA device {name} has failed: it reported event {kind}"
                        );
                    }
                }
                // SAFETY: the event names a queue pair, which lives until it is acknowledged.
                IBV_EVENT_QP_LAST_WQE_REACHED => unsafe { Qp::mark_drained(event.element.cast()) },
                // The number is the `int` at the start of a union.
                IBV_EVENT_PORT_ERR
                | IBV_EVENT_PORT_ACTIVE
                | IBV_EVENT_LID_CHANGE
                | IBV_EVENT_GID_CHANGE
                | IBV_EVENT_PKEY_CHANGE => {
                    self.log_change(event.element.addr() as u8, event.event_type)
                }
                event => tracing::debug!(event, "the RDMA device reported an event"),
            }
            // SAFETY: the event was just taken.
            unsafe { (verbs.ack_async_event)(&mut event) };
        }
    }

    fn log_change(&self, port: u8, event: u32) {
        let name = format!("{}:{port}", self.name);
        let changed = match event {
            IBV_EVENT_PORT_ERR => return tracing::warn!("the RDMA port {name} went down"),
            IBV_EVENT_PORT_ACTIVE => return tracing::info!("the RDMA port {name} is up again"),
            IBV_EVENT_LID_CHANGE => "LID",
            IBV_EVENT_GID_CHANGE => "GID table",
            _ => "partition table",
        };
        tracing::warn!(
            "the {changed} of the RDMA port {name} has changed; if its peers time out, open it again"
        );
    }
}
