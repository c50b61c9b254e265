//! The protocol layer's settings.

use std::time::Duration;

use ucrux_config::{AllowList, Auto, Bytes, Group, Limit, Settings as _};

/// The protocol layer's settings, for [`ucrux_uct::ContextBuilder::settings`].
pub const SETTINGS: &Group = Settings::GROUP;

ucrux_config::choices! {
    /// Who applies atomics.
    pub(crate) enum AtomicMode {
        /// Whoever is atomic against the target's processor.
        Cpu = "cpu" | "guess",
        /// The device wherever it can.
        Device = "device",
    }
}

ucrux_config::settings! {
    /// The protocol layer.
    pub(crate) struct Settings in [""] {
        /// The transports to use, by name or alias; `^` before the list excludes them instead.
        tls: AllowList = "all";
        /// The network devices to use. An emulated device is used only when it is named here.
        net_devices: AllowList = "all";
        /// How many peers a worker will have. With many, paths that keep state for each peer give
        /// way to those that do not.
        num_eps: Auto<usize> = "auto";
        /// Tagged messages of this size or more wait for their receive before they move. Half of
        /// the peer's `EAGER_WINDOW` is the most that takes effect.
        rndv_thresh: Auto<Bytes> = "auto";
        /// Puts and gets of this size or more register their buffer instead of copying it.
        zcopy_thresh: Auto<Bytes> = "auto";
        /// Whether large messages are fetched with the network device's RDMA read.
        use_device_rdma: bool = "y";
        /// `cpu` keeps all atomics on a word atomic against each other, whatever their paths.
        /// `device` lets a network device apply them without that guarantee.
        atomic_mode: AtomicMode = "cpu";
        /// How many bytes of messages a worker holds for receives that are not posted yet, before
        /// it slows their senders.
        unexpected_budget: Bytes = "64m";
        /// How many bytes one peer may send ahead of the receiver's leave.
        eager_window: Bytes = "1m", check = |size: &Bytes| {
            crate::wire::WINDOWS.contains(&size.0).then_some(()).ok_or("from 64k to 1g")
        };
        /// How many messages of one peer may wait at that peer for their receives, and still be
        /// matched in any order. Its later operations wait their turn.
        max_unmatched: u32 = "65536", check = |count: &u32| match count {
            0 => Err("1 or more"),
            _ => Ok(()),
        };
        /// How long connecting waits for the peer's first answer, which it gives in its progress.
        connect_timeout: Limit<Duration> = "2m";
        /// The longest active message that a worker accepts.
        am_max_size: Bytes = "2g";
    }
}
