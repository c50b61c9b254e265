//! A region's or a transfer's hold on a registration.
#![allow(unsafe_code)]

use std::{
    any::Any,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

use ucrux_uct::{Memory, Result, transport::Registration};

use crate::{
    cache::{Entry, Extent},
    verbs::Device,
};

pub(crate) struct Keys {
    /// `None` for no bytes, and once revoked. The last holder deregisters it.
    entry: Option<Arc<Entry>>,
    /// Held while peers have rights, and dropped after the entry.
    memory: Option<Memory>,
    /// Where the cache may have the entry, if a peer gets its key.
    exposed: Option<Extent>,
    stays_cached: AtomicBool,
    is_reused: bool,
    device: Arc<Device>,
}

impl Keys {
    /// `exposed` is the memory, if peers have any right to it.
    pub(crate) fn new(
        device: &Arc<Device>,
        entry: Option<Arc<Entry>>,
        exposed: Option<&Memory>,
    ) -> Self {
        Self {
            entry,
            memory: exposed.cloned(),
            exposed: None,
            stays_cached: AtomicBool::new(false),
            is_reused: false,
            device: Arc::clone(device),
        }
    }

    /// The same for a transfer that has `wanted` an extent of the cache.
    pub(crate) fn for_cached(mut self, wanted: Extent, is_reused: bool) -> Self {
        self.exposed = wanted.is_readable().then_some(wanted);
        self.is_reused = is_reused;
        self
    }

    /// Another hold on the same, if it is of this protection domain.
    pub(crate) fn share(&self, device: &Arc<Device>) -> Option<Self> {
        Arc::ptr_eq(&self.device, device)
            .then(|| Self::new(device, self.entry.clone(), self.memory.as_ref()))
    }
}

// SAFETY: the device enforces the rights, and deregistering returns only once it has let go. Other
// holders that let peers write hold the memory too. The cache does not, but lets peers only read.
unsafe impl Registration for Keys {
    fn local_key(&self) -> u64 {
        self.entry.as_ref().map_or(0, |it| it.region.lkey.into())
    }

    fn pack_key(&self, key: &mut Vec<u8>) {
        let rkey = self.entry.as_ref().map_or(0, |it| it.region.rkey);
        key.extend(rkey.to_le_bytes());
    }

    fn revoke(&mut self) -> Result<()> {
        let Some(entry) = self.entry.take() else {
            return Ok(());
        };
        if let Some(extent) = self.exposed.filter(|_| !self.stays_cached.load(Relaxed)) {
            self.device.cache.remove(extent, &entry);
        }
        let Some(mut last) = Arc::into_inner(entry) else {
            return Ok(());
        };
        (last.region.destroy()).inspect_err(|_| self.entry = Some(Arc::new(last)))
    }

    fn is_reused(&self) -> bool {
        self.is_reused
    }

    fn leave_cached(&self) {
        self.stays_cached.store(true, Relaxed);
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}
