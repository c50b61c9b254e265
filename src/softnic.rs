//! Joins the software adapter to the RDMA transports, which do not depend on it.

use ucrux_config::Settings as _;
use ucrux_ib::Emulator;
use ucrux_softnic::{MLX5DV, Settings, VERBS, configure};

/// The software adapter `softnic0:1`, for an RDMA transport's `with_emulator`.
#[allow(unsafe_code)]
// SAFETY: the software adapter implements the two libraries.
pub static SOFTNIC: Emulator = unsafe {
    Emulator::new("softnic0:1", &VERBS, &MLX5DV, Settings::GROUP, |config| {
        config.read().map(|settings| configure(&settings))
    })
};
