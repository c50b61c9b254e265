//! The transport's settings.

use std::time::Duration;

use ucrux_config::{Bytes, Ternary};

use crate::ring::Geometry;

ucrux_config::settings! {
    /// The transport `shm`.
    pub(crate) struct ShmSettings in ["SHM_", "POSIX_", "SYSV_", "MM_"] {
        /// The longest active message.
        seg_size: Bytes = "32832", check = |size: &Bytes| match size.0 {
            64..=Geometry::MAX_MESSAGE => Ok(()),
            _ => Err("from 64 to 16m"),
        }, for_ucx = ucrux_uct::transport::check_ucx_segment;
        /// The size of each endpoint's ring. It is raised to a power of two that holds four times
        /// `SEG_SIZE`. Only the part in use is resident.
        ring_size: Bytes = "256k", check = |size: &Bytes| match size.0 {
            0x1000..=0x4000_0000 => Ok(()),
            _ => Err("from 4k to 1g"),
        };
        /// The most messages taken from one sender before the next has its turn.
        fifo_max_poll: u16 = "256", check = |count: &u16| match count {
            0 => Err("at least 1"),
            _ => Ok(()),
        };
        /// A directory for the sockets, which both sides share. Set it between processes in
        /// different network namespaces. When it is empty, the sockets have no file.
        socket_dir: String = "";
        /// How long connecting waits while the user's processes have too many files in flight.
        files_timeout: Duration = "1m";
        /// Whether to use `membarrier`, which spares senders a locked instruction per message.
        membarrier: Ternary = "try";
        /// Whether long messages may be copied straight between two processes, where the system
        /// allows it, instead of through the ring.
        single_copy: bool = "y";
    }
}

impl ShmSettings {
    pub(crate) fn geometry(&self) -> Geometry {
        let capacity = self.ring_size.0.max(4 * self.seg_size.0);
        Geometry::new(capacity.next_power_of_two(), self.seg_size.0).expect("both are in range")
    }
}
