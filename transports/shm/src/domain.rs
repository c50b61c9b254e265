//! The memory domain.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use ucrux_uct::{
    Access, Attributes, Capabilities, Limits, MAX_GET_SHORT, Memory, MemoryType, SetupError,
    transport::{
        Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Packer, Reader, Registration, Setup,
    },
};

use crate::{
    barrier::HeavyBarrier,
    cma::{Table, yama},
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
const MAX_LIST: usize = 1024;

/// What the interfaces of one domain share.
#[derive(Clone)]
pub(crate) struct Domain {
    pub(crate) geometry: Geometry,
    pub(crate) max_poll: u16,
    pub(crate) max_rings: usize,
    /// `None` if single copies are turned off.
    pub(crate) loans: Option<Arc<Table>>,
    pub(crate) barrier: Option<HeavyBarrier>,
    pub(crate) locale: Locale,
    pub(crate) patience: Patience,
    pub(crate) arena: Arc<Arena>,
}

impl Domain {
    pub(crate) fn open(setup: &Setup) -> Result<Self, SetupError> {
        let settings: ShmSettings = setup.config().read()?;
        if settings.single_copy && settings.set_ptracer {
            yama::admit_job();
        }
        Ok(Self {
            geometry: settings.geometry(),
            max_poll: settings.fifo_max_poll,
            max_rings: settings.max_rings,
            loans: settings.single_copy.then(Table::open).transpose()?,
            barrier: HeavyBarrier::register(settings.membarrier, setup)?,
            locale: Locale::here(&settings.socket_dir, settings.use_proc_link)?,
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
        // What works on registered memory depends on the two processes, so each key is asked.
        attributes.capabilities = Capabilities::AM
            | Capabilities::REMOTE_MEMORY
            | Capabilities::LISTS
            | Capabilities::CONNECT_TO_IFACE
            | Capabilities::INTER_PROCESS
            | Capabilities::ONE_SIDED
            | Capabilities::CPU_ATOMICS;
        (attributes.capabilities).set(Capabilities::LOANS, self.loans.is_some());
        attributes.memory_types = vec![MemoryType::Host];
        attributes.am = Limits::new(message.min(MAX_SHORT), message, message, MAX_IOV);
        attributes.max_am_header = message.min(MAX_SHORT);
        attributes.put = Limits::new(usize::MAX, Packer::MAX_MAPPED_PUT, usize::MAX, MAX_IOV);
        attributes.get = Limits::new(MAX_GET_SHORT, usize::MAX, usize::MAX, MAX_IOV);
        attributes.max_list = MAX_LIST;
        attributes.latency = Duration::from_nanos(80);
        attributes.overhead = Duration::from_nanos(10);
        attributes.bandwidth = 15e9;
        attributes
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        let loan = match (memory.file(), &self.loans) {
            _ if access.is_empty() => None,
            (Some(file), _) => return self.arena.register_file(memory, file, access),
            (None, Some(table)) => table.register(memory, access)?,
            (None, None) => None,
        };
        Ok(loan.map_or_else(KeyTable::local_only, |loan| Box::new(loan)))
    }

    fn allocate(
        &self,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        if access.is_empty() {
            return Ok((Memory::new(len)?, KeyTable::local_only()));
        }
        self.arena.allocate(None, len, access)
    }

    fn allocate_at(
        &self,
        address: NonZeroUsize,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        if access.is_empty() {
            return Ok((Memory::new_at(address, len)?, KeyTable::local_only()));
        }
        self.arena.allocate(Some(address), len, access)
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        KeyTable::unpack(key).map(KeyHandle::new)
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        Ok(Box::new(Driver::open(self.clone(), host)?))
    }
}
