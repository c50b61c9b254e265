//! The transport `self`: from an interface to itself.
//!
//! It is also the shortest complete example of a transport.

mod batch;
mod iface;

use std::time::Duration;

use ucrux_config::{Bytes, Config, Group, Settings};
use ucrux_uct::{
    Access, Attributes, Capabilities, Device, Limits, MAX_GET_SHORT, Memory, MemoryType,
    SetupError,
    transport::{
        Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Packer, Reader, Registration, Setup,
        Transport,
    },
};

ucrux_config::settings! {
    /// The transport `self`.
    struct LoopbackSettings in ["SELF_"] {
        /// The longest active message.
        seg_size: Bytes = "8k", check = |size: &Bytes| match size.0 {
            64..=0x10_0000 => Ok(()),
            _ => Err("from 64 to 1m"),
        }, for_ucx = ucrux_uct::transport::check_ucx_segment;
    }
}

/// The transport `self`, on the device `memory`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Loopback;

impl Loopback {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for Loopback {
    fn name(&self) -> &'static str {
        "self"
    }

    fn settings(&self) -> Vec<&'static Group> {
        vec![LoopbackSettings::GROUP]
    }

    fn devices(&self, _: &Config) -> Result<Vec<Device>, SetupError> {
        Ok(vec![Device::local("memory")])
    }

    fn open(&self, _: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let settings: LoopbackSettings = setup.config().read()?;
        Ok(Box::new(Domain {
            max_message: settings.seg_size.0,
            keys: KeyTable::default(),
        }))
    }
}

struct Domain {
    max_message: usize,
    keys: KeyTable,
}

#[allow(unsafe_code)]
// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl MdDriver for Domain {
    fn attributes(&self) -> Attributes {
        let (message, pieces) = (self.max_message, 16);
        let mut attributes = Attributes::default();
        attributes.capabilities = Capabilities::AM
            | Capabilities::REMOTE_MEMORY
            | Capabilities::CONNECT_TO_IFACE
            | Capabilities::ONE_SIDED
            | Capabilities::CPU_ATOMICS;
        attributes.on_registered_memory = Capabilities::REMOTE_MEMORY;
        attributes.memory_types = vec![MemoryType::Host];
        attributes.am = Limits::new(message, message, message, pieces);
        attributes.max_am_header = message;
        attributes.put = Limits::new(usize::MAX, Packer::MAX_MAPPED_PUT, usize::MAX, pieces);
        attributes.get = Limits::new(MAX_GET_SHORT, usize::MAX, usize::MAX, pieces);
        attributes.latency = Duration::from_nanos(10);
        attributes.overhead = Duration::from_nanos(5);
        attributes.bandwidth = 20e9;
        attributes
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        self.keys.register(memory, access)
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        let words = KeyTable::unpack(key)?;
        let handle = KeyHandle::new(words);
        Ok(match self.keys.find(words) {
            Ok(grant) => handle.attach(grant),
            Err(_) => handle,
        })
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        Ok(Box::new(iface::Driver::new(host, self.max_message)?))
    }
}
