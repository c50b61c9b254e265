//! The transport `simulated`, and what it says that it can do.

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
}

impl Transport for Simulated {
    fn name(&self) -> &'static str {
        "simulated"
    }

    fn devices(&self, _: &Config) -> Result<Vec<Device>, SetupError> {
        let mut device = Device::new("wire");
        device.is_network = self.network.profile.memory_access == MemoryAccess::Rdma;
        Ok(vec![device])
    }

    fn open(&self, _: &Device, _: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        Ok(Box::new(self.clone()))
    }
}

#[allow(unsafe_code)]
// SAFETY: the driver has every operation that the attributes name, and checks keys in the table
// that registers them.
unsafe impl MdDriver for Simulated {
    fn attributes(&self) -> Attributes {
        let profile = self.network.profile;
        let mut attributes = Attributes::default();
        attributes.capabilities =
            Capabilities::AM_BCOPY | Capabilities::CONNECT_TO_IFACE | Capabilities::INTER_PROCESS;
        (attributes.capabilities).set(Capabilities::INTER_HOST, profile.is_inter_host);
        attributes.memory_types = vec![MemoryType::Host];
        attributes.am = Limits::new(0, profile.max_packet, 0, 0);
        match profile.memory_access {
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
        Ok(Box::new(Driver::new(self.network.clone(), self.port, host)))
    }
}
