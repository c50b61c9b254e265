//! A card as `ibv_get_device_list` presents it.

use std::cell::RefCell;
use std::ffi::c_char;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

use ucrux_rdma_core_sys::{IBV_NODE_CA, IBV_TRANSPORT_IB, ibv_device};

use crate::card::Card;
use crate::lock;
use crate::locked::Charge;
use crate::options::Options;
use crate::os::{EIO, Errno};
use crate::report::Report;
use crate::threaded::{self, Service};

thread_local! {
    static SELECTED: RefCell<Options> = RefCell::default();
    /// A stepped device that is listed in place of the threaded ones.
    pub(crate) static SUBSTITUTE: RefCell<Option<Arc<Device>>> = const { RefCell::new(None) };
}

/// Chooses the devices that this thread lists from now on.
pub fn select(options: Options) {
    SELECTED.set(options);
}

/// The devices that this thread lists.
pub(crate) fn listed() -> Vec<Arc<Device>> {
    match SUBSTITUTE.with_borrow(Clone::clone) {
        Some(device) => vec![device],
        None => SELECTED.with_borrow(threaded::devices),
    }
}

#[repr(C)]
#[derive(Debug)]
pub(crate) struct Device {
    /// First, so that a pointer to it is a pointer to the whole.
    raw: ibv_device,
    pub(crate) guid: u64,
    pub(crate) report: Arc<Report>,
    /// Absent from a stepped device.
    pub(crate) service: Option<Service>,
    card: Mutex<Card>,
    waiting_for_card: AtomicUsize,
    /// Makes the next `ibv_post_send` fail.
    pub(crate) refuses_send: AtomicBool,
}

impl Device {
    pub(crate) fn new(
        mut card: Card,
        name: &str,
        sysfs_dir: Option<&Path>,
        service: Option<Service>,
    ) -> Arc<Self> {
        let mut raw = ibv_device {
            node_type: IBV_NODE_CA,
            transport_type: IBV_TRANSPORT_IB,
            ..Default::default()
        };
        copy_c_string(&mut raw.name, name.as_bytes());
        copy_c_string(&mut raw.dev_name, name.as_bytes());
        if let Some(path) = sysfs_dir.map(|directory| directory.join(name)) {
            copy_c_string(&mut raw.dev_path, path.as_os_str().as_bytes());
            copy_c_string(&mut raw.ibdev_path, path.as_os_str().as_bytes());
        }
        Arc::new(Self {
            raw,
            guid: 0x0253_4e00 << 32 | card.shared.random.next() >> 24,
            report: card.shared.report.clone(),
            service,
            card: Mutex::new(card),
            waiting_for_card: AtomicUsize::new(0),
            refuses_send: AtomicBool::new(false),
        })
    }

    pub(crate) fn as_raw(self: &Arc<Self>) -> *mut ibv_device {
        Arc::as_ptr(self).cast_mut().cast()
    }

    /// The card, for a verb. A forked child cannot use its parent's: the lock may be held for ever.
    pub(crate) fn card(&self) -> Result<MutexGuard<'_, Card>, Errno> {
        if self.service.as_ref().is_some_and(Service::is_inherited) {
            return Err(EIO);
        }
        self.waiting_for_card.fetch_add(1, Ordering::Relaxed);
        let card = lock(&self.card);
        self.waiting_for_card.fetch_sub(1, Ordering::Relaxed);
        Ok(card)
    }

    /// Stands for the kernel locking the pages of a new region, or with `start` 0 those of a queue.
    pub(crate) fn lock_pages(&self, start: usize, len: usize) -> Result<Charge, Errno> {
        Charge::new(&self.card()?.shared.locked, start, len)
    }

    /// The card, for whatever runs it.
    pub(crate) fn card_to_run(&self) -> MutexGuard<'_, Card> {
        lock(&self.card)
    }

    /// The card, unless it is in use.
    pub(crate) fn try_card(&self) -> Option<MutexGuard<'_, Card>> {
        self.card.try_lock().ok()
    }

    /// Whether a verb is waiting, which a runner that never pauses would starve.
    pub(crate) fn is_card_wanted(&self) -> bool {
        self.waiting_for_card.load(Ordering::Relaxed) > 0
    }
}

/// Copies as much of `text` as leaves a zeroed array its terminator.
pub(crate) fn copy_c_string(array: &mut [c_char], text: &[u8]) {
    let room = array.len() - 1;
    for (slot, &byte) in array[..room].iter_mut().zip(text) {
        *slot = byte as c_char;
    }
}
