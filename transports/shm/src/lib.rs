//! The transport `shm`: shared memory between any two processes on one host.
//!
//! An endpoint writes messages into a ring of its own. The ring is a sealed memory file, which the
//! endpoint hands to the peer over a Unix socket; the same socket wakes a sleeping peer and reveals
//! a dead one. Puts, gets and atomics are plain accesses to the peer's mapped regions.
//!
//! | Module | Job |
//! |---|---|
//! | `ring` | The ring and its sleep and wake protocol, free of system calls and checked with loom |
//! | `memory` | The memory files behind rings, bells and regions |
//! | `handshake` | Addresses, sockets and the handshake |
//! | `outbound`, `inbound` | The sending and the receiving end of connections |
//! | `cma` | Single copies between the two processes' private memory |
//! | `stores` | Whether long messages go past the caches |
//! | `iface` | The driver, which joins them |

mod barrier;
mod cma;
mod domain;
mod handshake;
mod iface;
mod inbound;
mod memory;
mod outbound;
mod ring;
mod settings;
mod stores;

use ucrux_config::{Config, Group, Settings};
use ucrux_uct::{
    Device, SetupError,
    transport::{MdDriver, Setup, Transport},
};

/// The transport `shm`, also called `posix` and `sysv`, on the device `memory`.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Shm;

impl Shm {
    /// The transport, to add to a context.
    pub fn new() -> Self {
        Self
    }
}

impl Transport for Shm {
    fn name(&self) -> &'static str {
        "shm"
    }

    fn aliases(&self) -> &'static [&'static str] {
        &["posix", "sysv", "sm", "mm"]
    }

    fn format_version(&self) -> u8 {
        2
    }

    fn settings(&self) -> Vec<&'static Group> {
        vec![settings::ShmSettings::GROUP]
    }

    fn devices(&self, _: &Config) -> Result<Vec<Device>, SetupError> {
        // Some sandboxes forbid memory files.
        memory::file::create(c"ucrux-probe", 0)?;
        Ok(vec![Device::local("memory")])
    }

    fn open(&self, _: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        Ok(Box::new(domain::Domain::open(setup)?))
    }
}
