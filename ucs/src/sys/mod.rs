//! Thin, safe wrappers of the system services that transports share.

mod address;
mod cards;
mod descriptor;
mod forks;
mod host;
mod mapping;
mod memory;
mod poller;
mod process;
mod sealed;
mod spare;
pub mod unmaps;

pub use address::{resolve, resolve_host, split_port};
pub use cards::{distance_to_device, interfaces_of_port};
pub use descriptor::Descriptor;
pub use forks::Generation;
pub use host::{boot_id, namespace_id};
pub use mapping::{Mapping, page_size};
pub use memory::{lockable_memory, memory_limit, memory_per_processor};
pub use poller::{Interest, Poller, Ready};
pub use process::ProcessWatch;
use rustix::{io::retry_on_intr, process::Pid, rand, time};
pub use sealed::check_sealed;
pub use spare::SpareDescriptor;

use crate::SetupError;

/// A value that changes once per scheduler tick (1 to 10 ms), and costs a few nanoseconds to read.
#[inline]
pub fn scheduler_tick() -> u64 {
    let now = time::clock_gettime(time::ClockId::MonotonicCoarse);
    (now.tv_sec as u64) << 32 | now.tv_nsec as u64
}

/// A secret from the kernel's generator. It is never zero, so zero can mean "none".
pub fn random_secret() -> Result<u64, SetupError> {
    let mut bytes = [0; 8];
    retry_on_intr(|| rand::getrandom(&mut bytes, rand::GetRandomFlags::empty()))
        .map_err(|error| SetupError::os("draw a random secret", error))?;
    Ok(u64::from_ne_bytes(bytes).max(1))
}

/// The process that made an object.
///
/// A forked child shares the parent's sockets and mappings, so it must leak the objects it
/// inherits: tearing them down would act on the parent's behalf.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Origin(Pid);

impl Origin {
    /// The calling process.
    pub fn current() -> Self {
        Self(rustix::process::getpid())
    }

    /// Whether the caller got the object by being forked.
    pub fn is_inherited(self) -> bool {
        self != Self::current()
    }
}
