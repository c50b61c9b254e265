//! A region's or a transfer's hold on a registration.
#![allow(unsafe_code)]

use std::{any::Any, sync::Arc};

use ucrux_uct::{Memory, Result, transport::Registration};

use crate::{
    cache::{Entry, Opening},
    verbs::Device,
};

pub(crate) struct Keys {
    /// What peers get in place of the entry's key. It is dropped before the entry.
    opening: Option<Opening>,
    /// `None` for no bytes, and once revoked. The last holder deregisters it.
    entry: Option<Arc<Entry>>,
    /// Held while peers have rights, and dropped after the entry.
    memory: Option<Memory>,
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
            opening: None,
            entry,
            memory: exposed.cloned(),
            is_reused: false,
            device: Arc::clone(device),
        }
    }

    /// The same for a transfer whose entry is the cache's.
    pub(crate) fn for_cached(mut self, opening: Option<Opening>, is_reused: bool) -> Self {
        (self.opening, self.is_reused) = (opening, is_reused);
        self
    }

    /// Another hold on the same, if it is of this protection domain.
    pub(crate) fn share(&self, device: &Arc<Device>) -> Option<Self> {
        (Arc::ptr_eq(&self.device, device) && self.opening.is_none())
            .then(|| Self::new(device, self.entry.clone(), self.memory.as_ref()))
    }
}

// SAFETY: the device enforces the rights, and unbinding or deregistering returns only once it has
// let go. Other holders that give peers rights hold the memory too. The cache gives them none.
unsafe impl Registration for Keys {
    fn local_key(&self) -> u64 {
        self.entry.as_ref().map_or(0, |it| it.region.lkey.into())
    }

    fn pack_key(&self, key: &mut Vec<u8>) {
        let of_entry = self.entry.as_ref().map_or(0, |it| it.region.rkey);
        let rkey = self.opening.as_ref().map_or(of_entry, Opening::key);
        key.extend(rkey.to_le_bytes());
    }

    fn revoke(&mut self) -> Result<()> {
        if let (Some(opening), Some(entry)) = (&mut self.opening, &self.entry) {
            opening.close(&entry.region)?;
        }
        let Some(mut last) = self.entry.take().and_then(Arc::into_inner) else {
            return Ok(());
        };
        (last.region.destroy()).inspect_err(|_| self.entry = Some(Arc::new(last)))
    }

    fn is_reused(&self) -> bool {
        self.is_reused
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}
