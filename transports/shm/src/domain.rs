//! The memory domain.

use std::{sync::Arc, time::Duration};

use ucrux_uct::{
    Access, Attributes, Capabilities, Limits, MAX_GET_SHORT, Memory, MemoryType, SetupError,
    transport::{
        Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Packer, Reader, Registration, Setup,
    },
};

use crate::{
    barrier::HeavyBarrier,
    handshake::{Locale, Patience},
    iface::Driver,
    memory::Arena,
    ring::Geometry,
    settings::ShmSettings,
};

/// Short and buffered messages take the same path; this only keeps the two layouts apart for
/// callers who choose by size.
const MAX_SHORT: usize = 2048;
const MAX_IOV: usize = 16;

/// What the interfaces of one domain share.
#[derive(Clone)]
pub(crate) struct Domain {
    pub(crate) geometry: Geometry,
    pub(crate) max_poll: u16,
    pub(crate) single_copy: bool,
    pub(crate) barrier: Option<HeavyBarrier>,
    pub(crate) locale: Locale,
    pub(crate) patience: Patience,
    pub(crate) arena: Arc<Arena>,
}

impl Domain {
    pub(crate) fn open(setup: &Setup) -> Result<Self, SetupError> {
        let settings: ShmSettings = setup.config().read()?;
        Ok(Self {
            geometry: settings.geometry(),
            max_poll: settings.fifo_max_poll,
            single_copy: settings.single_copy,
            barrier: HeavyBarrier::register(settings.membarrier, setup)?,
            locale: Locale::here(&settings.socket_dir)?,
            patience: Patience::new(settings.files_timeout),
            arena: Arena::create()?,
        })
    }
}

#[allow(unsafe_code)]
// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl MdDriver for Domain {
    fn attributes(&self) -> Attributes {
        let message = self.geometry.max_message();
        let mut attributes = Attributes::default();
        // Nothing works on registered memory: the kernel's cross-process copies check no key, and
        // are often forbidden.
        attributes.capabilities = Capabilities::AM
            | Capabilities::REMOTE_MEMORY
            | Capabilities::CONNECT_TO_IFACE
            | Capabilities::INTER_PROCESS
            | Capabilities::ONE_SIDED
            | Capabilities::CPU_ATOMICS;
        (attributes.capabilities).set(Capabilities::LOANS, self.single_copy);
        attributes.memory_types = vec![MemoryType::Host];
        attributes.am = Limits::new(message.min(MAX_SHORT), message, message, MAX_IOV);
        attributes.max_am_header = message.min(MAX_SHORT);
        attributes.put = Limits::new(usize::MAX, Packer::MAX_MAPPED_PUT, usize::MAX, MAX_IOV);
        attributes.get = Limits::new(MAX_GET_SHORT, usize::MAX, usize::MAX, MAX_IOV);
        attributes.latency = Duration::from_nanos(80);
        attributes.overhead = Duration::from_nanos(10);
        attributes.bandwidth = 15e9;
        attributes
    }

    fn register(&self, _: &Memory, _: Access) -> Result<Box<dyn Registration>, SetupError> {
        Ok(KeyTable::local_only())
    }

    fn allocate(
        &self,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        if access.is_empty() {
            return Ok((Memory::new(len)?, KeyTable::local_only()));
        }
        self.arena.allocate(len, access)
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        KeyTable::unpack(key).map(KeyHandle::new)
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        Ok(Box::new(Driver::open(self.clone(), host)?))
    }
}
