//! The transport `simulated`, and what it says that it can do.

use std::time::Duration;

use ucrux_config::Config;
use ucrux_uct::{
    Access, Attributes, Capabilities, Device, Limits, Memory, MemoryType, SetupError,
    transport::{
        Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Reader, Registration, Setup, Transport,
    },
};

use super::{MemoryAccess, Network, Port, driver::Driver};

/// The transport of one worker, and also its memory domain.
#[derive(Clone)]
pub(crate) struct Simulated {
    pub(crate) network: Network,
    pub(crate) port: Port,
    /// That of a memory domain.
    pub(crate) link: usize,
}

impl Transport for Simulated {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn devices(&self, _: &Config) -> Result<Vec<Device>, SetupError> {
        let device = |link| {
            let mut device = Device::new(format!("wire{link}"));
            device.is_network = self.network.profile.memory_access == MemoryAccess::Rdma;
            device
        };
        Ok((0..self.network.profile.links.count())
            .map(device)
            .collect())
    }

    fn open(&self, device: &Device, _: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let link = device.name["wire".len()..].parse().unwrap();
        Ok(Box::new(Self {
            link,
            ..self.clone()
        }))
    }
}

#[allow(unsafe_code)]
// SAFETY: the driver has every operation that the attributes name, and checks keys in the table
// that registers them.
unsafe impl MdDriver for Simulated {
    fn attributes(&self) -> Attributes {
        let profile = self.network.profile;
        let mut attributes = Attributes::default();
        attributes.capabilities = Capabilities::AM_BCOPY | Capabilities::INTER_PROCESS;
        attributes.capabilities |= match profile.links.is_paired(self.link) {
            true => Capabilities::CONNECT_TO_ENDPOINT,
            false => Capabilities::CONNECT_TO_IFACE,
        };
        (attributes.capabilities).set(Capabilities::INTER_HOST, profile.is_inter_host);
        attributes.memory_types = vec![MemoryType::Host];
        attributes.am = Limits::new(0, profile.max_packet, 0, 0);
        match profile.memory_access {
            _ if profile.links.is_slow(self.link) => attributes.latency = Duration::from_secs(1),
            MemoryAccess::None => {}
            MemoryAccess::Loans => attributes.capabilities |= Capabilities::LOANS,
            MemoryAccess::Rdma => {
                let operations = Capabilities::PUT_BCOPY
                    | Capabilities::PUT_ZCOPY
                    | Capabilities::GET_ZCOPY
                    | Capabilities::ADD64;
                attributes.capabilities |=
                    operations | Capabilities::ONE_SIDED | Capabilities::CPU_ATOMICS;
                attributes.on_registered_memory = operations;
                attributes.put = Limits::new(0, profile.max_packet, 4 * profile.max_packet, 1);
                attributes.get = Limits::new(0, 0, 4 * profile.max_packet, 1);
            }
        }
        attributes
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        self.network.register(memory, access)
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        KeyTable::unpack(key).map(KeyHandle::new)
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        Ok(Box::new(Driver::new(self.clone(), host)))
    }
}
