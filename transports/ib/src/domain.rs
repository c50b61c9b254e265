//! The memory domain that every transport here shares.
#![allow(unsafe_code)]

use std::{ptr::NonNull, sync::Arc, time::Duration};

use ucrux_rdma_core_sys::*;
use ucrux_uct::{
    Access, Attributes, Capabilities, Limits, MAX_GET_SHORT, Memory, MemoryType, Result,
    SetupError,
    transport::{Host, IfaceDriver, KeyHandle, MdDriver, Reader, Registration},
};

use crate::{
    cache::{Entry, Extent, Methods, Windows},
    driver::{Driver, Resources, Scheme},
    gpu_direct::GpuDirect,
    path::Path,
    registration::Keys,
    verbs::{MemoryRegion, Paging},
};

/// Data segments have 31 bits for a length.
const MAX_TRANSFER: usize = 1 << 30;

/// What fits in one work request of a transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shape {
    pub(crate) am_short: usize,
    pub(crate) am_header: usize,
    pub(crate) am_iov: usize,
    pub(crate) put_short: usize,
    pub(crate) rma_iov: usize,
    /// Whether it can express more than 64-bit add and compare-and-swap.
    pub(crate) masked_atomics: bool,
}

pub(crate) struct Domain<S: Scheme> {
    pub(crate) path: Arc<Path>,
    pub(crate) settings: S::Settings,
    pub(crate) gpu_direct: GpuDirect,
    pub(crate) has_masked_atomics: bool,
    /// `None` if the cache is turned off.
    pub(crate) cache_methods: Option<Methods>,
    pub(crate) windows: Arc<Windows>,
}

// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl<S: Scheme> MdDriver for Domain<S> {
    fn attributes(&self) -> Attributes {
        let Path { port, reliable, .. } = &*self.path;
        let (shape, segment) = (S::shape(&self.path), self.path.ib.seg_size.0);
        let atomics = match (port.has_atomics(), self.has_masked_atomics) {
            (false, _) => Capabilities::empty(),
            (true, true) => Capabilities::ATOMICS,
            (true, false) => Capabilities::ADD64 | Capabilities::CSWAP64,
        };
        let remote_memory = Capabilities::PUT | Capabilities::GET | atomics;
        let reach = Capabilities::INTER_PROCESS | Capabilities::INTER_HOST;
        let max_put = MAX_TRANSFER.min(port.attributes.max_msg_sz as usize);
        let max_get = (reliable.max_get_zcopy.value()).map_or(max_put, |max| max.0.min(max_put));

        let mut attributes = Attributes::default();
        attributes.capabilities =
            Capabilities::AM | Capabilities::ONE_SIDED | remote_memory | reach | S::CONNECTS;
        let is_coherent = port.device.atomic_cap == IBV_ATOMIC_GLOB;
        (attributes.capabilities).set(Capabilities::CPU_ATOMICS, is_coherent);
        if shape.put_short == 0 {
            attributes.capabilities -= Capabilities::AM_SHORT | Capabilities::PUT_SHORT;
        }
        attributes.on_registered_memory = remote_memory & attributes.capabilities;
        attributes.memory_types = self.gpu_direct.memory_types();
        attributes.am = Limits::new(shape.am_short, segment, segment, shape.am_iov);
        attributes.max_am_header = shape.am_header;
        attributes.put = Limits::new(shape.put_short, segment, max_put, shape.rma_iov);
        attributes.get = Limits::new(MAX_GET_SHORT, segment, max_get, shape.rma_iov);
        attributes.latency = S::LATENCY;
        attributes.overhead = Duration::from_nanos(40);
        attributes.bandwidth = port.bandwidth();
        attributes
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        let right = |wanted, bit| if access.contains(wanted) { bit } else { 0 };
        let rights = right(Access::READ, IBV_ACCESS_REMOTE_READ)
            | right(Access::WRITE, IBV_ACCESS_REMOTE_WRITE)
            | right(Access::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC);
        let rights = rights & self.path.port.remote_rights();
        // Devices refuse an empty range, and an empty transfer needs no key.
        // SAFETY: the keys hold a clone.
        let register = || unsafe { self.register_with_card(memory, rights, Paging::Pinned) };
        let region = (!memory.is_empty()).then(register).transpose()?;
        let entry = region.map(|region| Arc::new(region.into()));
        Ok(Box::new(self.keys(entry, memory, access)))
    }

    fn has_cache(&self) -> bool {
        self.cache_methods.is_some()
            && self.windows.is_usable()
            && !self.path.port.shared.cache.is_refusing()
    }

    fn register_cached(
        &self,
        memory: &Memory,
        access: Access,
        is_reported: bool,
    ) -> Result<Box<dyn Registration>, SetupError> {
        // Nothing tells when a GPU's memory is freed.
        let is_cacheable = memory.memory_type() == MemoryType::Host
            && !memory.is_empty()
            && Access::READ.contains(access);
        let Some(methods) = self.cache_methods.as_ref().filter(|_| is_cacheable) else {
            return self.register(memory, access);
        };
        let is_read = access == Access::READ;
        if is_read && let Err(why) = self.windows.check(memory.len()) {
            return self.register_without_window(memory, &why);
        }
        let (port, setup) = (&self.path.port, &self.path.setup);
        let (cache, wanted) = (&port.shared.cache, Extent::from(memory.addresses()));
        let is_exact = is_read && !port.checks_window_bounds();
        let found = cache.find(wanted, is_exact, methods);
        let is_reused = found.is_some();
        let register = |paging| {
            // SAFETY: peers get no rights but through windows, which are for reading.
            let region =
                unsafe { self.register_with_card(memory, self.windows.region_rights(), paging) }?;
            if paging == Paging::OnDemand {
                port.prefetch(&region, memory.addresses(), is_read);
            }
            Ok(region)
        };
        let entry = match found {
            Some(entry) => entry,
            None => cache.add(memory, is_reported, (methods, setup), register)?,
        };
        if is_read && !entry.region.is_writable() {
            // It takes no window, and the cache has not kept it.
            drop(entry);
            return self.register(memory, access);
        }
        let opening = is_read.then(|| self.windows.open(&entry.region, memory.addresses()));
        match opening.transpose() {
            Ok(opening) => {
                let keys = self.keys(Some(entry), memory, access);
                Ok(Box::new(keys.for_cached(opening, is_reused)))
            }
            Err(why) => {
                // The cache may have to give it up for the new one.
                drop(entry);
                self.register_without_window(memory, &why)
            }
        }
    }

    fn share(&self, registration: &dyn Registration) -> Option<Box<dyn Registration>> {
        let keys: &Keys = registration.as_any()?.downcast_ref()?;
        Some(Box::new(keys.share(&self.path.port.shared)?))
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        Ok(KeyHandle::new([key.u32()?.into(), 0]))
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        let resources = Resources::new(host, &self.path)?;
        Ok(Box::new(Driver::new(S::open(resources, &self.settings)?)))
    }
}

impl<S: Scheme> Domain<S> {
    /// A registration's own key ends only with it, so one that a peer reads cannot be cached.
    fn register_without_window(
        &self,
        memory: &Memory,
        why: &SetupError,
    ) -> Result<Box<dyn Registration>, SetupError> {
        self.path.setup.fall_back(&format!(
            "a long message's buffer is registered anew for each send ({why}); register those that \
             you reuse, or set RCACHE_ENABLE=n to accept that"
        ))?;
        self.register(memory, Access::READ)
    }

    /// Registers memory that is not empty.
    ///
    /// # Safety
    ///
    /// If `rights` let peers change the memory, a clone of it must outlive the result.
    unsafe fn register_with_card(
        &self,
        memory: &Memory,
        rights: u32,
        paging: Paging,
    ) -> Result<MemoryRegion, SetupError> {
        let (port, len) = (&self.path.port, memory.len());
        let start = NonNull::new(memory.as_ptr()).expect("it was made from a non-null pointer");
        let bytes = NonNull::slice_from_raw_parts(start, len);
        // SAFETY: the memory is mapped, and a clone keeps it from lending a slice. Without rights to
        // change it, only operations write it, and they hold it.
        let region = unsafe {
            match memory.memory_type() {
                MemoryType::Host => port.register(bytes, rights, paging)?,
                _ => self.gpu_direct.register(port, (memory, bytes), rights)?,
            }
        };
        tracing::debug!("registered {len} bytes with {}", port.name);
        Ok(region)
    }

    fn keys(&self, entry: Option<Arc<Entry>>, memory: &Memory, access: Access) -> Keys {
        let exposed = (!access.is_empty()).then_some(memory);
        Keys::new(&self.path.port.shared, entry, exposed)
    }
}
