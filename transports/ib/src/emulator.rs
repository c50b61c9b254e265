//! A software adapter, which the transports are handed and know only by its function tables.

use ucrux_config::{Config, ConfigError, Group};
use ucrux_mlx5_sys::Mlx5dv;
use ucrux_rdma_core_sys::{Verbs, ibv_context};

/// The locked-memory limit that an open device is held to.
pub(crate) type LockableMemory = unsafe fn(*mut ibv_context) -> Option<usize>;

/// A software adapter that an RDMA transport can list beside the system's cards.
#[derive(Debug)]
pub struct Emulator {
    pub(crate) ports: fn(&Config) -> Result<Vec<String>, ConfigError>,
    pub(crate) verbs: &'static Verbs,
    pub(crate) mlx5: &'static Mlx5dv,
    pub(crate) lockable_memory: LockableMemory,
    pub(crate) settings: &'static Group,
    pub(crate) configure: fn(&Config) -> Result<(), ConfigError>,
}

impl Emulator {
    /// An adapter whose active `ports` have names such as `softnic0:1`. `configure` applies its
    /// `settings` before one of them is opened.
    ///
    /// # Safety
    ///
    /// The tables' functions must keep the contracts of their namesakes in libibverbs and libmlx5.
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub const unsafe fn new(
        ports: fn(&Config) -> Result<Vec<String>, ConfigError>,
        verbs: &'static Verbs,
        mlx5: &'static Mlx5dv,
        lockable_memory: LockableMemory,
        settings: &'static Group,
        configure: fn(&Config) -> Result<(), ConfigError>,
    ) -> Self {
        Self {
            ports,
            verbs,
            mlx5,
            lockable_memory,
            settings,
            configure,
        }
    }
}
