//! The transport `shm`: shared memory between any two processes on one host.
//!
//! Each interface has one segment of shared memory, whatever the number of its peers. It holds a FIFO
//! that all senders share, and a few rings that busy ones take for themselves. A sender opens the
//! segment through `/proc`, with no help from the receiver, or else asks for it over a Unix socket.
//! It keeps one descriptor, which wakes a sleeping receiver and reveals a dead one.
//!
//! | Module | Job |
//! |---|---|
//! | `fifo`, `ring`, `bell` | The protocols on shared words, free of system calls and checked with loom |
//! | `memory` | The memory files behind segments and regions |
//! | `pipe` | Wake-ups and deaths |
//! | `handshake` | Addresses, and the way in through a socket |
//! | `outbound`, `inbound` | The sending and the receiving ends |
//! | `cma` | Single copies between two processes' private memory |
//! | `crowding` | Yielding to a peer on the same processor |
//! | `iface` | The driver, which joins them |

mod barrier;
mod bell;
mod cma;
mod crowding;
mod domain;
mod fifo;
mod handshake;
mod iface;
mod inbound;
mod key;
mod memory;
mod outbound;
mod pipe;
mod revocation;
mod ring;
mod settings;
mod token;
mod word;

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
        handshake::VERSION
    }

    fn settings(&self) -> Vec<&'static Group> {
        vec![settings::ShmSettings::GROUP]
    }

    fn devices(&self, _: &Config) -> Result<Vec<Device>, SetupError> {
        // Some sandboxes forbid memory files.
        memory::file::create("ucrux-probe", 0)?;
        Ok(vec![Device::local("memory")])
    }

    fn open(&self, _: &Device, setup: &Setup) -> Result<Box<dyn MdDriver>, SetupError> {
        Ok(Box::new(domain::Domain::open(setup)?))
    }
}
