//! The transport `tcp`: messages, puts, gets and atomics between any hosts that IP joins.
//!
//! Its devices are the network interfaces. Each [`Iface`](ucrux_uct::Iface) listens on one port and
//! keeps one connection to each peer. See `docs/tcp.md`, and `docs/wire-formats.md` for the format.
//!
//! | Module | Job |
//! |---|---|
//! | `wire` | Encodes and checks addresses, greetings and frames. |
//! | `session` | The protocol between two peers, over any byte stream and without a clock. |
//! | `net` | Sockets, network interfaces and routes. |
//! | `iface` | Joins the two: handshakes, polling, liveness and closing. |

mod buffer;
mod iface;
mod net;
mod session;
mod settings;
#[cfg(any(test, feature = "testing"))]
#[doc(hidden)]
pub mod testing;
#[cfg(test)]
mod tests;
mod wire;

use std::{sync::Arc, time::Duration};

use ucrux_config::{Config, Group, Settings};
use ucrux_ucs::block_pool::{BlockPool, BlockPoolSettings};
use ucrux_uct::{
    Access, Attributes, Capabilities, Device, Error, Limits, Memory, MemoryType, SetupError,
    transport::{
        Host, IfaceDriver, KeyHandle, KeyTable, MdDriver, Reader, Registration, Setup, Transport,
    },
};

use crate::{
    net::Network,
    session::{MAX_COPIED, MAX_PIECES},
    settings::{GeneralSettings, TcpSettings},
    wire::frame::{MAX_BODY, MAX_PAYLOAD, MAX_VALUE},
};

/// The transport `tcp`, on devices such as `eth0` and `lo`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Tcp;

impl Tcp {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for Tcp {
    fn name(&self) -> &'static str {
        "tcp"
    }

    fn settings(&self) -> Vec<&'static Group> {
        vec![TcpSettings::GROUP, BlockPoolSettings::GROUP]
    }

    fn devices(&self, _: &Config) -> Result<Vec<Device>, SetupError> {
        let devices = net::devices()?;
        if devices.is_empty() {
            let message = "no network interface is up and has an address; see `ip address`";
            return Err(SetupError::new(Error::NoDevice, message));
        }
        let describe = |it: &net::NetDevice| {
            let mut device = Device::new(&it.name);
            device.priority = it.priority();
            device
        };
        Ok(devices.iter().map(describe).collect())
    }

    fn open(&self, device: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        let pool = BlockPool::new(&setup.config().read()?, |_, _| Ok(()))?;
        let general: GeneralSettings = setup.config().read()?;
        let settings: TcpSettings = setup.config().read()?;
        let network = match setup.is_further_device() {
            true => Network::of_further_device(&device.name, &settings)?,
            false => Network::discover(&device.name, &general.net_devices, &settings)?,
        };
        Ok(Box::new(Domain {
            dial_timeout: general.dial_timeout(&settings),
            settings,
            network: Arc::new(network),
            keys: KeyTable::default(),
            pool: Arc::new(pool),
            setup: setup.clone(),
        }))
    }
}

/// What the interfaces on one device share.
#[derive(Clone)]
struct Domain {
    settings: TcpSettings,
    /// How long a route may stay silent, if there is a limit.
    dial_timeout: Option<Duration>,
    network: Arc<Network>,
    keys: KeyTable,
    pool: Arc<BlockPool<()>>,
    setup: Setup,
}

#[allow(unsafe_code)]
// SAFETY: the attributes, keys and interfaces are those of one domain.
unsafe impl MdDriver for Domain {
    fn attributes(&self) -> Attributes {
        let device = self.network.device();
        let copied = self.settings.tx_seg_size.0.min(MAX_COPIED);
        let mut attributes = Attributes::default();
        attributes.capabilities = Capabilities::AM
            | Capabilities::REMOTE_MEMORY
            | Capabilities::CONNECT_TO_IFACE
            | Capabilities::INTER_PROCESS
            | Capabilities::CPU_ATOMICS;
        (attributes.capabilities).set(Capabilities::INTER_HOST, !device.is_loopback);
        attributes.on_registered_memory = Capabilities::REMOTE_MEMORY;
        attributes.memory_types = vec![MemoryType::Host];
        attributes.am = Limits::new(copied, copied, MAX_BODY, MAX_PIECES);
        attributes.max_am_header = copied;
        attributes.put = Limits::new(copied, copied, MAX_PAYLOAD, MAX_PIECES);
        attributes.get = Limits::new(MAX_VALUE, MAX_PAYLOAD, MAX_PAYLOAD, MAX_PIECES);
        attributes.latency = Duration::from_micros(if device.is_loopback { 2 } else { 10 });
        attributes.overhead = Duration::from_micros(1);
        attributes.bandwidth = device.bandwidth();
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
        KeyTable::unpack(key).map(KeyHandle::new)
    }

    fn open_iface(&self, host: Host) -> Result<Box<dyn IfaceDriver>, SetupError> {
        Ok(Box::new(iface::Driver::open(self.clone(), host)?))
    }
}
