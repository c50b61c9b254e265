//! The transport's settings.

use ucrux_config::{Bytes, Config, Settings, Ternary};
use ucrux_uct::SetupError;

use crate::ring::Geometry;

ucrux_config::settings! {
    /// The transport `shm`.
    pub(crate) struct ShmSettings in ["SHM_", "POSIX_", "SYSV_", "MM_"] {
        /// The longest active message.
        seg_size: Bytes = "32832", check = |size: &Bytes| match size.0 {
            64..=Geometry::MAX_MESSAGE => Ok(()),
            _ => Err("from 64 to 16m"),
        };
        /// The size of each endpoint's ring: a power of two, at least four times `SEG_SIZE`. Only
        /// the part in use is resident.
        ring_size: Bytes = "256k";
        /// The most messages taken from one sender before the next has its turn.
        fifo_max_poll: u16 = "256", check = |count: &u16| match count {
            0 => Err("at least 1"),
            _ => Ok(()),
        };
        /// A directory for the sockets, which both sides share. Set it between processes in
        /// different network namespaces. When it is empty, the sockets have no file.
        socket_dir: String = "";
        /// Whether to use `membarrier`, which spares senders a locked instruction per message.
        membarrier: Ternary = "try";
        /// Whether long messages may be copied straight between two processes, where the system
        /// allows it, instead of through the ring.
        single_copy: bool = "y";
    }
}

impl ShmSettings {
    pub(crate) fn geometry(&self, config: &Config) -> Result<Geometry, SetupError> {
        Geometry::new(self.ring_size.0, self.seg_size.0).ok_or_else(|| {
            let involved = [(Self::GROUP, "RING_SIZE"), (Self::GROUP, "SEG_SIZE")];
            let rule = "the ring must be a power of two from 4k to 1g, and hold four segments";
            config.conflict(&involved, rule).into()
        })
    }
}
