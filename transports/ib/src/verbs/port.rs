//! One port of an open device, with its protection domain.

use std::{
    ffi::{CStr, OsStr},
    os::{fd::BorrowedFd, unix::ffi::OsStrExt},
    path::PathBuf,
    ptr::NonNull,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use ucrux_rdma_core_sys::*;
use ucrux_uct::{Error, SetupError};

use super::{Context, Library, Owned, Qp, check, gid, set_nonblocking, sysfs};
use crate::settings::DeviceSettings;

/// The bit of a partition key that marks full membership.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// The PCI ids of Connect-IB, ConnectX-4 and ConnectX-4 Lx, each with its virtual function's.
const BEFORE_CONNECTX_5: std::ops::RangeInclusive<u32> = 4113..=4118;

pub(crate) struct Port {
    /// As in `mlx5_0:1`.
    pub(crate) name: String,
    pub(crate) pd: Owned<ibv_pd>,
    pub(crate) context: Arc<Context>,
    pub(crate) library: Library,
    pub(crate) number: u8,
    pub(crate) device: ibv_device_attr,
    pub(crate) attributes: ibv_port_attr,
    pub(crate) gid: ibv_gid_entry,
    /// The class that the administrator has set for all of the port's RoCE traffic.
    pub(crate) traffic_class: Option<u8>,
    sysfs: PathBuf,
    failed: AtomicBool,
}

impl Context {
    pub(super) fn query_device(&self) -> Result<ibv_device_attr, SetupError> {
        let mut attributes = ibv_device_attr::default();
        // SAFETY: the context is open.
        let code = unsafe { (self.verbs.query_device)(self.as_ptr(), &mut attributes) };
        check("query the RDMA device", code).map(|()| attributes)
    }

    pub(super) fn query_port(&self, number: u8) -> Result<ibv_port_attr, SetupError> {
        let mut attributes = ibv_port_attr::default();
        // SAFETY: the context is open.
        let code = unsafe { (self.verbs.query_port)(self.as_ptr(), number, &mut attributes) };
        check(format_args!("query port {number}"), code).map(|()| attributes)
    }
}

impl Port {
    pub(super) fn open(
        library: Library,
        context: Arc<Context>,
        (name, number): (&str, u8),
        settings: &DeviceSettings,
    ) -> Result<Self, SetupError> {
        let attributes = context.query_port(number)?;
        // SAFETY: the context is open, and owns its descriptor.
        let pd = unsafe {
            set_nonblocking(BorrowedFd::borrow_raw((*context.as_ptr()).async_fd))?;
            let pd = (context.verbs.alloc_pd)(context.as_ptr());
            context.own("allocate a protection domain", pd, context.verbs.dealloc_pd)?
        };
        // SAFETY: an open context keeps its device, whose path ends in NUL.
        let sysfs = unsafe { CStr::from_ptr((*(*context.as_ptr()).device).ibdev_path.as_ptr()) };
        let sysfs = PathBuf::from(OsStr::from_bytes(sysfs.to_bytes()));
        Ok(Self {
            traffic_class: sysfs::traffic_class(&sysfs, number),
            sysfs,
            name: name.into(),
            pd,
            device: context.query_device()?,
            gid: gid::choose(&context, number, &attributes, settings.gid_index.value())?,
            context,
            library,
            number,
            attributes,
            failed: AtomicBool::new(false),
        })
    }

    pub(crate) fn is_roce(&self) -> bool {
        self.attributes.link_layer == IBV_LINK_LAYER_ETHERNET
    }

    pub(crate) fn has_atomics(&self) -> bool {
        self.device.atomic_cap != IBV_ATOMIC_NONE
    }

    /// Whether an mlx5 card speaks the first version of DC, and places all data in order.
    pub(crate) fn is_before_connectx_5(&self) -> bool {
        BEFORE_CONNECTX_5.contains(&self.device.vendor_part_id)
    }

    /// The highest retry count. Soft-RoCE takes 7 to mean for ever, which would hide a dead peer.
    pub(crate) fn max_retries(&self) -> u8 {
        match self.device.vendor_id {
            SOFT_ROCE_VENDOR => 6,
            _ => 7,
        }
    }

    /// Every right that peers can have here.
    pub(crate) fn remote_rights(&self) -> u32 {
        let atomics = u32::from(self.has_atomics()) * IBV_ACCESS_REMOTE_ATOMIC;
        IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | atomics
    }

    /// The rate in bytes per second, of all links of a bond together.
    pub(crate) fn bandwidth(&self) -> f64 {
        let pick = |table: &[f64], bit: u8| table.get(bit.trailing_zeros() as usize).copied();
        let width = pick(&[1.0, 4.0, 8.0, 12.0, 2.0], self.attributes.active_width);
        let speeds = [2.0, 4.0, 8.0, 10.0, 13.6, 25.0, 50.0, 100.0];
        let gigabits = pick(&speeds, self.attributes.active_speed);
        let links = sysfs::bonded_links(&self.sysfs, self.number, self.gid.gid_index);
        f64::from(links) * width.unwrap_or(4.0) * gigabits.unwrap_or(100.0) * 1e9 / 8.0
    }

    /// The index and value of a key of the partition `wanted`, or else of any. Full membership comes
    /// first, since limited members cannot reach each other.
    pub(crate) fn find_pkey(&self, wanted: Option<u16>) -> Result<(u16, u16), SetupError> {
        let mut found = (0..self.attributes.pkey_tbl_len).filter_map(|index| {
            let (context, mut key) = (&self.context, 0);
            // SAFETY: the context is open.
            let code = unsafe {
                (context.verbs.query_pkey)(context.as_ptr(), self.number, index.into(), &mut key)
            };
            let partition = u16::from_be(key) & !FULL_MEMBER;
            let suits = wanted.map_or(partition != 0, |wanted| wanted & !FULL_MEMBER == partition);
            (code == 0 && suits).then_some((index, u16::from_be(key)))
        });
        let is_full = |(_, key): &(u16, u16)| key & FULL_MEMBER != 0;
        let first = found.next();
        let full = first.filter(is_full).or_else(|| found.find(is_full));
        full.or(first).ok_or_else(|| {
            let message = "the port is not in that partition; set IB_PKEY to one that it is in";
            SetupError::new(Error::InvalidArgument, message)
        })
    }

    /// Registers a range.
    ///
    /// # Safety
    ///
    /// The range stays mapped, and tolerates the access that `rights` allow, while it is registered.
    pub(crate) unsafe fn register(
        &self,
        start: NonNull<u8>,
        len: usize,
        rights: u32,
    ) -> Result<Owned<ibv_mr>, SetupError> {
        let (verbs, action) = (self.context.verbs, format!("register {len} bytes"));
        // SAFETY: the domain is live, and the caller vouches for the range.
        unsafe {
            let register = |it| (verbs.reg_mr)(self.pd.as_ptr(), start.as_ptr().cast(), len, it);
            let mut mr = register(rights | IBV_ACCESS_LOCAL_WRITE);
            // Pages that cannot be pinned for writing may still be a source.
            if mr.is_null()
                && rights & !IBV_ACCESS_REMOTE_READ == 0
                && std::io::Error::last_os_error().raw_os_error() == Some(libc::EFAULT)
            {
                mr = register(rights);
            }
            self.context.own(&action, mr, verbs.dereg_mr)
        }
    }

    /// A shared receive queue for `len` buffers of one segment.
    pub(crate) fn create_srq(&self, len: u32) -> Result<Owned<ibv_srq>, SetupError> {
        let (verbs, mut attributes) = (self.context.verbs, ibv_srq_init_attr::default());
        (attributes.attr.max_wr, attributes.attr.max_sge) = (len, 1);
        // SAFETY: the protection domain is live.
        unsafe {
            let srq = (verbs.create_srq)(self.pd.as_ptr(), &mut attributes);
            (self.context).own("create a shared receive queue", srq, verbs.destroy_srq)
        }
    }

    /// Gives the device up. Each of its interfaces then fails all its endpoints.
    pub(crate) fn mark_failed(&self, reason: impl std::fmt::Display) {
        if !self.failed.swap(true, Ordering::Relaxed) {
            tracing::error!("the RDMA device {} has failed: {reason}", self.name);
        }
    }

    /// Whether the device has ever reported its own death.
    pub(crate) fn has_failed(&self) -> bool {
        self.take_events();
        self.failed.load(Ordering::Relaxed)
    }

    fn log_change(&self, event: u32) {
        let name = &self.name;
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

    /// A queue's errors also show in its completions, so those events are only logged.
    pub(crate) fn take_events(&self) {
        let (verbs, mut event) = (self.context.verbs, ibv_async_event::default());
        // SAFETY: the context is open, and its descriptor does not block.
        while unsafe { (verbs.get_async_event)(self.context.as_ptr(), &mut event) } == 0 {
            match event.event_type {
                IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => {
                    self.mark_failed(format_args!("it reported event {}", event.event_type));
                }
                // SAFETY: the event names a queue pair, which lives until it is acknowledged.
                IBV_EVENT_QP_LAST_WQE_REACHED => unsafe { Qp::mark_drained(event.element.cast()) },
                // The number is the `int` at the start of a union.
                IBV_EVENT_PORT_ERR
                | IBV_EVENT_PORT_ACTIVE
                | IBV_EVENT_LID_CHANGE
                | IBV_EVENT_GID_CHANGE
                | IBV_EVENT_PKEY_CHANGE
                    if event.element.addr() as u8 == self.number =>
                {
                    self.log_change(event.event_type)
                }
                event => tracing::debug!(event, "the RDMA device reported an event"),
            }
            // SAFETY: the event was just taken.
            unsafe { (verbs.ack_async_event)(&mut event) };
        }
    }
}
