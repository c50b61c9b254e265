//! The transport's settings.

use std::time::Duration;

use ucrux_config::{Bytes, Ternary};

use crate::{memory::Layout, ring::Geometry};

ucrux_config::settings! {
    /// The transport `shm`.
    pub(crate) struct ShmSettings in ["SHM_", "POSIX_", "SYSV_", "MM_"] {
        /// The longest active message.
        seg_size: Bytes = "32832", check = |size: &Bytes| match size.0 {
            Geometry::MIN_MESSAGE..=Geometry::MAX_MESSAGE => Ok(()),
            _ => Err("from 64 to 16m"),
        }, for_ucx = ucrux_uct::transport::check_ucx_segment;
        /// The size of each ring. It is raised to a power of two that holds four times
        /// `SEG_SIZE`. Only the part in use is resident.
        ring_size: Bytes = "256k", check = |size: &Bytes| match size.0 {
            0x1000..=0x4000_0000 => Ok(()),
            _ => Err("from 4k to 1g"),
        };
        /// How many busy senders can have a ring of their own to one interface. The others share its
        /// FIFO.
        max_rings: usize = "16", check = |count: &usize| match *count {
            0..=Layout::MAX_RINGS => Ok(()),
            _ => Err("at most 256"),
        };
        /// The most messages taken from one ring before the next has its turn.
        fifo_max_poll: u16 = "256", check = |count: &u16| match count {
            0 => Err("at least 1"),
            _ => Ok(()),
        };
        /// Whether peers open each other's memory through `/proc`, where the system allows it. Otherwise
        /// they pass it over a socket, which takes an answer.
        use_proc_link: bool = "y";
        /// A directory for the sockets, which both sides share. Set it between processes in
        /// different network namespaces. When it is empty, the sockets have no file.
        socket_dir: String = "";
        /// How long connecting waits while the user's processes have too many files in flight.
        files_timeout: Duration = "1m";
        /// Whether to use `membarrier`, which spares senders a locked instruction per message.
        membarrier: Ternary = "try";
        /// Whether long messages, and puts and gets on registered memory, may be copied straight between
        /// two processes, where the system allows it.
        single_copy: bool = "y";
        /// Whether to keep those copies under Yama's `ptrace_scope=1`, by letting the job's launcher and
        /// its descendants trace this process.
        set_ptracer: bool = "y";
    }
}

impl ShmSettings {
    pub(crate) fn geometry(&self) -> Geometry {
        let capacity = self.ring_size.0.max(4 * self.seg_size.0);
        Geometry::new(capacity.next_power_of_two(), self.seg_size.0).expect("both are in range")
    }
}
