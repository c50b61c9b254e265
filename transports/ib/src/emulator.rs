//! A software adapter, which the transports are handed and know only by its function tables.

use ucrux_config::{Config, ConfigError, Group};
use ucrux_mlx5_sys::Mlx5dv;
use ucrux_rdma_core_sys::Verbs;

/// A software adapter that an RDMA transport can list beside the system's cards.
#[derive(Debug)]
pub struct Emulator {
    pub(crate) port: &'static str,
    pub(crate) verbs: &'static Verbs,
    pub(crate) mlx5: &'static Mlx5dv,
    pub(crate) settings: &'static Group,
    pub(crate) configure: fn(&Config) -> Result<(), ConfigError>,
}

impl Emulator {
    /// An adapter whose one port is named `port`, as in `softnic0:1`. `configure` applies its
    /// `settings` before that port is opened.
    ///
    /// # Safety
    ///
    /// The tables' functions must keep the contracts of their namesakes in libibverbs and libmlx5.
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub const unsafe fn new(
        port: &'static str,
        verbs: &'static Verbs,
        mlx5: &'static Mlx5dv,
        settings: &'static Group,
        configure: fn(&Config) -> Result<(), ConfigError>,
    ) -> Self {
        Self {
            port,
            verbs,
            mlx5,
            settings,
            configure,
        }
    }
}
