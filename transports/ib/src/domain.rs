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
    driver::{Driver, Resources, Scheme},
    path::Path,
    verbs::Owned,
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
    pub(crate) memory_types: Vec<MemoryType>,
}

// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl<S: Scheme> MdDriver for Domain<S> {
    fn attributes(&self) -> Attributes {
        let Path { port, reliable, .. } = &*self.path;
        let (shape, segment) = (S::shape(&self.path), self.path.ib.seg_size.0);
        let atomics = match (port.has_atomics(), shape.masked_atomics) {
            (false, _) => Capabilities::empty(),
            (true, true) if reliable.masked_atomics => Capabilities::ATOMICS,
            (true, _) => Capabilities::ADD64 | Capabilities::CSWAP64,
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
        attributes.memory_types = self.memory_types.clone();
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
        // Devices refuse an empty range, and an empty transfer needs no key.
        let Some(start) = NonNull::new(memory.as_ptr()).filter(|_| !memory.is_empty()) else {
            return Ok(Box::<Keys>::default());
        };
        let right = |wanted, bit| if access.contains(wanted) { bit } else { 0 };
        let rights = right(Access::READ, IBV_ACCESS_REMOTE_READ)
            | right(Access::WRITE, IBV_ACCESS_REMOTE_WRITE)
            | right(Access::ATOMIC, IBV_ACCESS_REMOTE_ATOMIC);
        let port = &self.path.port;
        let _memory = (!access.is_empty()).then(|| memory.clone());
        // SAFETY: where peers have rights, the clone keeps the memory, and keeps it from lending a
        // slice. Otherwise only operations use it, and they hold it. A new region is live.
        unsafe {
            let region = port.register(start, memory.len(), rights & port.remote_rights())?;
            let ibv_mr { lkey, rkey, .. } = *region.as_ptr();
            let region = Some(region);
            Ok(Box::new(Keys {
                region,
                _memory,
                lkey,
                rkey,
            }))
        }
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        Ok(KeyHandle::new([key.u32()?.into(), 0]))
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        let resources = Resources::new(host, &self.path)?;
        Ok(Box::new(Driver::new(S::open(resources, &self.settings)?)))
    }
}

#[derive(Default)]
struct Keys {
    region: Option<Owned<ibv_mr>>,
    /// Deferred while peers have rights, and dropped after the region.
    _memory: Option<Memory>,
    lkey: u32,
    rkey: u32,
}

// SAFETY: the device enforces the rights, and deregistering returns only once it has let go.
unsafe impl Registration for Keys {
    fn local_key(&self) -> u64 {
        self.lkey.into()
    }

    fn pack_key(&self, key: &mut Vec<u8>) {
        key.extend(self.rkey.to_le_bytes());
    }

    fn revoke(&mut self) -> Result<()> {
        self.region.as_mut().map_or(Ok(()), Owned::destroy)
    }
}
