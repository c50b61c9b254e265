//! One port of an open device.

use std::{
    ffi::{CStr, OsStr},
    os::unix::ffi::OsStrExt,
    path::PathBuf,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use ucrux_rdma_core_sys::*;
use ucrux_uct::{Error, SetupError};

use super::{Context, Device, Library, Owned, check, gid, ordering::PciOrdering, sysfs, with_room};
use crate::settings::DeviceSettings;

/// The bit of a partition key that marks full membership.
pub(crate) const FULL_MEMBER: u16 = 0x8000;

const SOFT_ROCE_VENDOR: u32 = 0xff_ffff;
/// The PCI ids of Connect-IB, ConnectX-4 and ConnectX-4 Lx, each with its virtual function's.
const BEFORE_CONNECTX_5: std::ops::RangeInclusive<u32> = 4113..=4118;

pub(crate) struct Port {
    /// As in `mlx5_0:1`.
    pub(crate) name: String,
    pub(crate) shared: Arc<Device>,
    pub(crate) context: Arc<Context>,
    pub(crate) library: Library,
    pub(crate) number: u8,
    pub(crate) device: ibv_device_attr,
    pub(crate) attributes: ibv_port_attr,
    pub(crate) gid: ibv_gid_entry,
    /// The class that the administrator has set for all of the port's RoCE traffic.
    pub(crate) traffic_class: Option<u8>,
    pub(super) ordering: PciOrdering,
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
        shared: Arc<Device>,
        (name, number): (&str, u8),
        settings: &DeviceSettings,
    ) -> Result<Self, SetupError> {
        let context = Arc::clone(&shared.context);
        let attributes = context.query_port(number)?;
        // SAFETY: an open context keeps its device, whose path ends in NUL.
        let sysfs = unsafe { CStr::from_ptr((*(*context.as_ptr()).device).ibdev_path.as_ptr()) };
        let sysfs = PathBuf::from(OsStr::from_bytes(sysfs.to_bytes()));
        Ok(Self {
            traffic_class: sysfs::traffic_class(&sysfs, number),
            sysfs,
            name: name.into(),
            shared,
            ordering: PciOrdering::new(settings.pci_relaxed_ordering),
            device: context.query_device()?,
            gid: gid::choose(&context, number, &attributes, settings.gid_index.value())?,
            context,
            library,
            number,
            attributes,
            failed: AtomicBool::new(false),
        })
    }

    pub(crate) fn pd(&self) -> &Owned<ibv_pd> {
        &self.shared.pd
    }

    /// How many bytes the process may lock, if that is limited.
    pub(crate) fn lockable_memory(&self) -> Option<usize> {
        // SAFETY: the context is open, and this library's.
        unsafe { (self.library.lockable_memory)(self.context.as_ptr()) }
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

    /// Soft-RoCE lets a window's key open all of the window's region.
    pub(crate) fn checks_window_bounds(&self) -> bool {
        self.device.vendor_id != SOFT_ROCE_VENDOR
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

    /// A shared receive queue for `len` buffers of one segment.
    pub(crate) fn create_srq(&self, len: u32) -> Result<Owned<ibv_srq>, SetupError> {
        let (verbs, mut attributes) = (self.context.verbs, ibv_srq_init_attr::default());
        (attributes.attr.max_wr, attributes.attr.max_sge) = (len, 1);
        // SAFETY: the protection domain is live.
        unsafe {
            let srq = with_room(|| (verbs.create_srq)(self.pd().as_ptr(), &mut attributes));
            (self.context).own("create a shared receive queue", srq, verbs.destroy_srq)
        }
    }

    /// Gives the device up. Each of its interfaces then fails all its endpoints.
    pub(crate) fn mark_failed(&self, reason: impl std::fmt::Display) {
        if !self.failed.swap(true, Ordering::Relaxed) {
            tracing::error!("the RDMA device {} has failed: {reason}", self.name);
        }
    }

    /// Whether it was given up, or the device has reported its own death.
    pub(crate) fn has_failed(&self) -> bool {
        self.shared.has_failed() || self.failed.load(Ordering::Relaxed)
    }
}
