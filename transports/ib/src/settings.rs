//! The settings, and the prefixes under which each transport reads them.

use std::time::Duration;

use ucrux_config::{AllowList, Auto, Bytes, Limit, Ternary};
use ucrux_uct::transport::check_ucx_segment;

use crate::cache::check_methods;

/// Buffers are whole cache lines.
pub(crate) const SEG_UNIT: usize = 64;
pub(crate) const MAX_DCIS: u16 = 1024;

type Verdict = Result<(), &'static str>;

fn allow(allowed: bool, rule: &'static str) -> Verdict {
    allowed.then_some(()).ok_or(rule)
}

fn check_retries(count: &u8) -> Verdict {
    allow(*count <= 7, "0 to 7")
}

fn check_fraction(fraction: &f64) -> Verdict {
    allow(*fraction > 0.0 && *fraction < 1.0, "above 0 and below 1")
}

fn check_period(period: &Duration) -> Verdict {
    let allowed = Duration::from_millis(1)..=Duration::from_secs(86_400);
    allow(allowed.contains(period), "1ms to 86400s")
}

fn check_interval(interval: &Limit<Duration>) -> Verdict {
    interval.value().as_ref().map_or(Ok(()), check_period)
}

fn check_positive(limit: &Limit<u32>) -> Verdict {
    allow(limit.unwrap_or(1) > 0, "at least 1")
}

ucrux_config::choices! {
    /// How a fence is enforced.
    pub(crate) enum FenceMode {
        /// As `weak`.
        Auto = "auto",
        /// The next work request waits for earlier gets and atomics, and for puts too where the
        /// transport can ask for that and the card may reorder them.
        Weak = "weak",
        /// A fence does nothing.
        None = "none",
    }

    /// Which RoCE v2 peers count as reachable.
    pub(crate) enum Reachability {
        /// Those to which the port's network interface has a route.
        Route = "route" ~ "local_subnet",
        /// All of them.
        All = "all",
    }

    /// The largest packet.
    pub(crate) enum Mtu {
        /// The port's active one.
        Default = "default",
        B256 = "256",
        B512 = "512",
        B1024 = "1024",
        B2048 = "2048",
        B4096 = "4096",
    }

    /// How endpoints share the DC initiators.
    pub(crate) enum Policy {
        /// An endpoint takes the initiator that was released last, and holds it until it is idle.
        Dcs = "dcs" | "lifo",
        /// The same, but it stops sending after a quota if others wait.
        DcsQuota = "dcs_quota",
        /// The same, but an endpoint that finds none free uses a channel of one more, as in `hw_dcs`.
        DcsHybrid = "dcs_hybrid",
        /// Each endpoint shares one initiator, drawn at random, for life.
        Random = "rand",
        /// All endpoints share one initiator, and take its stream channels in turn.
        HwDcs = "hw_dcs",
    }
}

ucrux_config::settings! {
    /// InfiniBand and RoCE devices
    pub(crate) struct DeviceSettings in ["IB_"] {
        /// The source GID's index. With auto, a routable RoCE v2 GID is preferred.
        gid_index: Auto<u8> = "auto";
        /// Protect registered memory from fork with ibv_fork_init. With try, only if the kernel does
        /// not, as it does from 5.12 on.
        fork_init: Ternary = "try";
        /// Use the direct verbs of mlx5 cards. With n, rc_mlx5 and dc_mlx5 have no devices.
        mlx5_dv: Ternary = "try";
        /// Use PCIe's relaxed ordering for memory that peers cannot write, where the card has it. With
        /// auto, only on AMD's Zen processors. `y` is the same as `try`.
        pci_relaxed_ordering: Auto<Ternary> = "auto";
    }

    /// The registration cache of InfiniBand and RoCE cards
    pub(crate) struct CacheSettings in [""] {
        /// Keep a buffer registered after its transfer, for the next. `y` is the same as `try`.
        rcache_enable: Ternary = "try";
        /// Most registrations that the process keeps, for all its cards and contexts.
        rcache_max_regions: Limit<usize> = "4096";
        /// Most bytes that the process keeps registered; auto is a quarter of the memory that it
        /// may use.
        rcache_max_size: Auto<Limit<Bytes>> = "auto";
        /// What may keep the cache right when the program unmaps memory: `userfaultfd`, which takes
        /// a thread; an MPI's `notices`; and the card's on-demand paging, `odp`. From Linux 6.13 on,
        /// the first two count only if named. With `none`, only memory that ucrux owns is cached.
        rcache_invalidation: AllowList = "all", check = check_methods;
    }

    /// InfiniBand and RoCE queues and paths
    pub(crate) struct IbSettings in ["IB_"] {
        /// The size of a send or receive buffer, and so of the longest active message. It is
        /// rounded up to a multiple of 64, and must be the same on all peers.
        seg_size: Bytes = "8k", check = |size: &Bytes| {
            allow((256..=2 << 20).contains(&size.0), "from 256 to 2m")
        }, for_ucx = check_ucx_segment;
        /// Work requests of the largest size that a send queue holds.
        tx_queue_len: u32 = "256", check = |len: &u32| allow((4..=4096).contains(len), "4 to 4096");
        /// Buffers in an interface's shared receive queue, once it has traffic.
        rx_queue_len: u32 = "4095", check = |len: &u32| {
            allow((1..=32767).contains(len), "1 to 32767")
        };
        /// Receive buffers that are given back to the device at once.
        rx_max_batch: u16 = "16", check = |count: &u16| allow(*count > 0, "at least 1");
        /// Most send buffers of an interface.
        tx_max_bufs: Limit<u32> = "inf", check = check_positive;
        /// Most receive buffers of an interface; another bound on RX_QUEUE_LEN.
        rx_max_bufs: Limit<u32> = "inf", check = check_positive;
        /// Messages of up to this size arrive inside their completion: 0, 32 or 64.
        rx_inline: Bytes = "64";
        /// Replies to gets and atomics of up to this size arrive inside their completion: 0, 32
        /// or 64.
        tx_inline_resp: Bytes = "64";
        /// Whether to register CUDA memory, as a dma-buf or through the kernel module nvidia_peermem.
        /// `y` is the same as `try`.
        gpu_direct_rdma: Ternary = "try";
        /// The service level; auto is 0.
        sl: Auto<u8> = "auto", check = |sl: &Auto<u8>| allow(sl.unwrap_or(0) < 16, "0 to 15");
        /// The partition key; auto is the port's first with full membership, or else its first.
        pkey: Auto<u16> = "auto";
        /// The traffic class of routed packets; on RoCE v2, auto is the port's global class or
        /// else 106 (DSCP 26, ECN), and elsewhere 0.
        traffic_class: Auto<u8> = "auto";
        /// Which RoCE v2 peers on other hosts count as reachable: those with a route from the port,
        /// or all.
        roce_reachability_mode: Reachability = "route";
        /// The hop limit of routed packets.
        hop_limit: u8 = "255";
        /// Send a global route header even within one InfiniBand subnet.
        is_global: bool = "n";
        /// The largest packet, up to the port's.
        path_mtu: Mtu = "default";
    }

    /// Reliable transports (RC and DC)
    pub(crate) struct ReliableSettings in ["RC_"] {
        /// How long the device waits for an acknowledgement before it sends again. With auto, 1s
        /// within a host, and between hosts 8.6s, which outlasts an outage of a minute.
        timeout: Auto<Duration> = "auto";
        /// How often it sends again before the peer counts as dead.
        retry_count: u8 = "7", check = check_retries;
        /// How long a sender waits when this side has no receive buffer.
        rnr_timeout: Duration = "1ms";
        /// How often a sender tries a peer that has no receive buffer; 7 is for ever.
        rnr_retry_count: u8 = "7", check = check_retries;
        /// Gets and atomics in flight on one queue; auto is the device's limit, up to 16.
        max_rd_atomic: Auto<u8> = "auto", check = |count: &Auto<u8>| {
            allow(count.unwrap_or(1) > 0, "at least 1")
        };
        /// Limit each endpoint's unacknowledged active messages to a window.
        fc_enable: bool = "y";
        /// The window, in messages; at most RX_QUEUE_LEN is used.
        fc_wnd_size: u32 = "512", check = |size: &u32| allow(*size > 0, "at least 1");
        /// The share of the window that is left when a sender asks for a grant at once.
        fc_hard_thresh: f64 = "0.25", check = check_fraction;
        /// How a fence is enforced; none makes it do nothing.
        fence: FenceMode = "auto";
        /// The longest zero-copy get; auto is the port's limit.
        max_get_zcopy: Auto<Bytes> = "auto", check = |size: &Auto<Bytes>| {
            allow(size.value() != Some(Bytes(0)), "at least 1")
        }, for_ucx = |size: &Auto<Bytes>| size.value().as_ref().map_or(Ok(()), check_ucx_segment);
        /// Bytes of gets in flight at which an interface refuses all operations.
        tx_num_get_bytes: Limit<Bytes> = "inf", check = |bytes: &Limit<Bytes>| {
            allow(bytes.value() != Some(Bytes(0)), "at least 1")
        };
        /// Most 64-byte blocks in flight on one send queue.
        tx_max_bb: Limit<u32> = "inf", check = check_positive;
        /// Look for finished sends in every progress call. With n, a call that found a message may
        /// leave that to the next.
        tx_poll_always: bool = "n";
        /// How often a peer on another host is probed; inf is never. It is taken once for each 256
        /// such peers.
        keepalive_interval: Limit<Duration> = "1s", check = check_interval;
        /// How often a peer on this host is probed; inf is never.
        local_keepalive_interval: Limit<Duration> = "50ms", check = check_interval;
        /// How long closing an interface may wait to deliver its last messages and to take leave of
        /// its peers. With 0 they see a failure. With auto, 1s after its messages to other processes
        /// have arrived or failed.
        linger: Auto<Duration> = "auto", check = |linger: &Auto<Duration>| {
            allow(linger.unwrap_or(Duration::ZERO).as_secs() <= 86_400, "at most 86400s")
        };
        /// Offer 32-bit atomics, and 64-bit and, or, xor and swap, through mlx5's masked work
        /// requests. With try, only if they work from the port to itself when it is opened.
        masked_atomics: Ternary = "try";
    }

    /// Reliable connections (RC)
    pub(crate) struct RcSettings in ["RC_"] {
        /// The share of the window that is left when a sender asks for a grant on the peer's next
        /// message. It has no effect unless it is above FC_HARD_THRESH.
        fc_soft_thresh: f64 = "0.5", check = check_fraction;
        /// Ask for a completion at least once in this many short sends.
        tx_cq_moderation: u16 = "64";
        /// Entries in an interface's send completion queue.
        tx_cq_len: u32 = "4096", check = |len: &u32| {
            allow((8..=1 << 20).contains(len), "8 to 1048576")
        };
    }

    /// Dynamic connections (DC)
    pub(crate) struct DcSettings in ["DC_MLX5_", "DC_"] {
        /// Most initiator queues (DCIs) that an interface's endpoints share. Those beyond 8 are
        /// made when they are needed.
        num_dci: u16 = "32", check = |count: &u16| allow((1..=MAX_DCIS).contains(count), "1 to 1024");
        /// How endpoints share them.
        tx_policy: Policy = "dcs_quota";
        /// The stream channels of the shared initiator of hw_dcs and dcs_hybrid. It is rounded up to
        /// a power of two, within 256 and as many as the card lets fail.
        num_dci_channels: u32 = "32", check = |count: &u32| allow(*count > 0, "at least 1");
        /// The 64-byte blocks that an endpoint may post in one turn while others wait.
        quota: u16 = "32", check = |quota: &u16| allow((1..=16384).contains(quota), "1 to 16384");
        /// The seed with which the policy rand draws initiators; 0 is a new one each time.
        rand_dci_seed: u64 = "0";
        /// How long a sender waits for a grant before it asks again.
        fc_hard_req_timeout: Duration = "5s", check = check_period;
    }
}

ucrux_config::inherit! {
    /// The queue and path settings as `rc_mlx5` reads them.
    pub(crate) struct RcMlx5Ib(IbSettings) in ["RC_MLX5_", "RC_"] {}
    /// The reliability settings as `rc_mlx5` reads them.
    pub(crate) struct RcMlx5Reliable(ReliableSettings) in ["RC_MLX5_"] {}
    /// The connection settings as `rc_mlx5` reads them.
    pub(crate) struct RcMlx5Rc(RcSettings) in ["RC_MLX5_"] {}
    /// The queue and path settings as `rc_verbs` reads them.
    pub(crate) struct RcVerbsIb(IbSettings) in ["RC_VERBS_", "RC_"] {}
    /// The reliability settings as `rc_verbs` reads them.
    pub(crate) struct RcVerbsReliable(ReliableSettings) in ["RC_VERBS_"] {}
    /// The connection settings as `rc_verbs` reads them.
    pub(crate) struct RcVerbsRc(RcSettings) in ["RC_VERBS_"] {}
    /// The queue and path settings as `dc_mlx5` reads them.
    pub(crate) struct DcIb(IbSettings) in ["DC_MLX5_", "DC_", "RC_"] {
        tx_queue_len = "128";
        tx_inline_resp = "32";
    }
    /// The reliability settings as `dc_mlx5` reads them.
    pub(crate) struct DcReliable(ReliableSettings) in ["DC_MLX5_", "DC_"] {}
}

impl IbSettings {
    /// The receive queue's length, within the cap on buffers.
    pub(crate) fn receive_buffers(&self) -> u32 {
        self.rx_queue_len.min(self.rx_max_bufs.unwrap_or(u32::MAX))
    }
}
