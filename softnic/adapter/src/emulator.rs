//! Joins the software adapter to the RDMA transports, which do not depend on it.

use ucrux_config::Settings as _;
use ucrux_ib::Emulator;

use crate::{MLX5DV, Settings, VERBS, active_ports, configure, verbs::lockable_memory};

/// The software adapter, whose first port is `softnic0:1`, for an RDMA transport's `with_emulator`.
#[allow(unsafe_code)]
// SAFETY: the software adapter implements the two libraries.
pub static SOFTNIC: Emulator = unsafe {
    Emulator::new(
        |config| config.read().map(|settings| active_ports(&settings)),
        &VERBS,
        &MLX5DV,
        lockable_memory,
        Settings::GROUP,
        |config| config.read().map(|settings| configure(&settings)),
    )
};
