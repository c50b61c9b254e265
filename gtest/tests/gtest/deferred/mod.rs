//! A transport from outside the core, in which nothing finishes at once.
//!
//! Like `self` it reaches only its own interface. Each operation waits in one small queue, and
//! takes effect in a later poll, so the core's asynchronous paths run the same way every time.

mod driver;

use std::time::Duration;

pub(crate) use driver::{Driver, ENDPOINT_WINDOW, IFACE_WINDOW};
use ucrux::{
    config::Config,
    uct::{
        Access, Attributes, Capabilities, Context, Device, Limits, Memory, MemoryType, SetupError,
        transport::{
            Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Reader, Registration, Setup,
            Transport,
        },
    },
};
use ucrux_gtest::Target;

pub(crate) fn target() -> Target {
    const ALLOCATES: &str = "this transport keeps each operation on the heap";
    Target::new("deferred", "queue")
        .built_by(|| Context::builder().transport(Deferred))
        .except("cost::short_sends_allocate_nothing", ALLOCATES)
        .except("cost::short_puts_allocate_nothing", ALLOCATES)
        .except("cost::pending_allocates_nothing", ALLOCATES)
}

struct Deferred;

impl Transport for Deferred {
    fn name(&self) -> &'static str {
        "deferred"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["later"]
    }

    fn format_version(&self) -> u8 {
        3
    }

    fn devices(&self, _: &Config) -> Result<Vec<Device>, SetupError> {
        Ok(vec![Device::new("queue"), Device::new("slow")])
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        if device.name == "slow" {
            setup.fall_back("this device is slow; use the other")?;
        }
        Ok(Box::new(Domain(KeyTable::default())))
    }
}

struct Domain(KeyTable);

#[allow(unsafe_code)]
// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl MdDriver for Domain {
    fn attributes(&self) -> Attributes {
        let mut attributes = Attributes::default();
        attributes.capabilities = (Capabilities::AM
            | Capabilities::REMOTE_MEMORY
            | Capabilities::CONNECT_TO_IFACE
            | Capabilities::CONNECT_TO_ENDPOINT)
            - Capabilities::XOR32;
        attributes.on_registered_memory = Capabilities::GET;
        attributes.memory_types = vec![MemoryType::Host];
        attributes.am = Limits::new(40, 500, 3000, 3);
        attributes.max_am_header = 16;
        attributes.put = Limits::new(24, 500, 1 << 19, 3);
        attributes.get = Limits::new(16, 500, 1 << 19, 3);
        attributes.latency = Duration::from_micros(1);
        attributes.overhead = Duration::from_micros(1);
        attributes.bandwidth = 1e9;
        attributes
    }

    fn register(
        &self,
        memory: &Memory,
        access: Access,
    ) -> Result<Box<dyn Registration>, SetupError> {
        self.0.register(memory, access)
    }

    fn unpack_key(&self, key: &mut Reader<'_>) -> Result<KeyHandle, SetupError> {
        KeyTable::unpack(key).map(KeyHandle::new)
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        Ok(Box::new(Driver::new(host, self.0.clone())?))
    }
}
