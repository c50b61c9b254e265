//! The transport `cuda_ipc`.
//!
//! The driver lets one process map another's allocation, but knows nothing of rights or
//! revocation, and forbids freeing what a peer has mapped. So each memory domain keeps a `ledger`
//! in shared memory. The exporter writes a label there for each region; an importer stakes a claim
//! for each copy and each mapping. Neither ever waits for the other.

mod address;
mod export;
mod import;
mod ledger;
mod mappings;

use std::{sync::Arc, time::Duration};

pub(crate) use export::Retired;
use ucrux_config::{Config, Group, Settings};
use ucrux_uct::{
    Access, Attributes, Capabilities, Device, Memory, SetupError,
    transport::{
        Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Reader, Registration, Setup, Transport,
    },
};

use crate::{
    domain::{CudaSettings, Domain},
    driver::Source,
    iface::Driver,
};

ucrux_config::settings! {
    /// The transport `cuda_ipc`.
    struct IpcSettings in ["CUDA_IPC_"] {
        /// The most allocations of peers that one interface keeps mapped.
        cache_max_regions: u32 = "128", check = |count: &u32| match count {
            1..=4096 => Ok(()),
            _ => Err("from 1 to 4096"),
        };
        /// How long a mapping stays after its last key is released or revoked, in case the peer
        /// sends from the same allocation again. Until it goes, the peer's memory is not freed.
        cache_linger: Duration = "1s";
    }
}

/// The transport `cuda_ipc`, on the device `cuda`: puts and gets on the device memory of another
/// process on this host. The local side may be host memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct CudaIpc(pub(crate) Source);

impl CudaIpc {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self::default()
    }

    /// Like [`CudaCopy::on_demand`](crate::CudaCopy::on_demand).
    pub fn on_demand() -> Self {
        Self(Source::OnDemand)
    }
}

impl Transport for CudaIpc {
    fn name(&self) -> &'static str {
        "cuda_ipc"
    }

    fn format_version(&self) -> u8 {
        2
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["cuda"]
    }

    fn settings(&self) -> Vec<&'static Group> {
        vec![CudaSettings::GROUP, IpcSettings::GROUP]
    }

    fn devices(&self, config: &Config) -> Result<Vec<Device>, SetupError> {
        self.0.devices(config)
    }

    fn open(&self, _: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        Ok(Box::new(IpcDomain {
            settings: setup.config().read()?,
            domain: Domain::open(self.0, setup)?,
            exports: export::Exports::create()?,
        }))
    }
}

struct IpcDomain {
    domain: Domain,
    settings: IpcSettings,
    exports: Arc<export::Exports>,
}

#[allow(unsafe_code)]
// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl MdDriver for IpcDomain {
    fn attributes(&self) -> Attributes {
        Domain::attributes(Capabilities::INTER_PROCESS, 300e9)
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        Ok(if access.is_empty() {
            Box::new(self.domain.prepare(memory)?)
        } else {
            Box::new(self.exports.export(self.domain.runtime, memory, access)?)
        })
    }

    fn register_cached(
        &self,
        memory: &Memory,
        access: Access,
        _: bool,
    ) -> Result<Box<dyn Registration>, SetupError> {
        match access.is_empty() {
            true => Ok(Box::new(self.domain.prepare_once(memory)?)),
            false => self.register(memory, access),
        }
    }

    fn allocate(
        &self,
        len: usize,
        access: Access,
    ) -> Result<(Memory, Box<dyn Registration>), SetupError> {
        let memory = self.domain.allocate(len)?;
        self.register(&memory, access).map(|done| (memory, done))
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        let handle = KeyHandle::new(KeyTable::unpack(key)?);
        Ok(handle.attach(mappings::KeyLife::default()))
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        let importer = import::Importer::open(self)?;
        Ok(Box::new(Driver::new(&self.domain, importer, host)))
    }
}
