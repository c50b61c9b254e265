//! An open device with its protection domain, which the transports on it share.

use std::{
    os::fd::BorrowedFd,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use ucrux_rdma_core_sys::*;
use ucrux_ucs::{lock, sys::Origin};
use ucrux_uct::SetupError;

use super::{Context, Owned, Qp, set_nonblocking};
use crate::{cache::Cache, settings::CacheSettings};

/// Those of all contexts, which draw on one locked-memory limit.
static DEVICES: Mutex<Vec<Weak<Device>>> = Mutex::new(Vec::new());

pub(crate) struct Device {
    /// Dropped before the protection domain.
    pub(crate) cache: Cache,
    pub(crate) pd: Owned<ibv_pd>,
    /// The bytes that its interfaces have claimed for buffers that they can work without.
    pub(crate) extra_buffers: AtomicUsize,
    pub(super) context: Arc<Context>,
    pub(super) origin: Origin,
    name: String,
    failed: AtomicBool,
}

/// Calls a verb that locks memory. While it runs into the limit, the caches give way.
pub(crate) fn with_room<T>(mut verb: impl FnMut() -> *mut T) -> *mut T {
    loop {
        let object = verb();
        let error = std::io::Error::last_os_error().raw_os_error();
        if !object.is_null() || error != Some(libc::ENOMEM) {
            return object;
        }
        if Device::all().iter().filter(|it| it.cache.shrink()).count() == 0 {
            set_errno(libc::ENOMEM);
            return object;
        }
    }
}

impl Device {
    /// Those that this process has opened.
    pub(crate) fn all() -> Vec<Arc<Self>> {
        let mut devices: Vec<_> = lock(&DEVICES).iter().filter_map(Weak::upgrade).collect();
        let here = Origin::current();
        devices.retain(|it| it.origin == here);
        devices
    }

    /// Gives a newly opened device a protection domain.
    pub(super) fn new(
        context: Arc<Context>,
        name: &str,
        settings: &CacheSettings,
    ) -> Result<Arc<Self>, SetupError> {
        // SAFETY: the context is open, and owns its descriptor.
        let pd = unsafe {
            set_nonblocking(BorrowedFd::borrow_raw((*context.as_ptr()).async_fd))?;
            let pd = (context.verbs.alloc_pd)(context.as_ptr());
            context.own("allocate a protection domain", pd, context.verbs.dealloc_pd)?
        };
        let device = Arc::new(Self {
            cache: Cache::new(settings),
            pd,
            extra_buffers: AtomicUsize::new(0),
            context,
            origin: Origin::current(),
            name: name.into(),
            failed: AtomicBool::new(false),
        });
        let mut devices = lock(&DEVICES);
        devices.retain(|it| it.strong_count() > 0);
        devices.push(Arc::downgrade(&device));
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
