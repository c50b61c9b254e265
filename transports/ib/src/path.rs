//! A port with its settings resolved, and the way from it to a peer's port.

use std::{net::Ipv6Addr, time::Duration};

use ucrux_rdma_core_sys::*;
use ucrux_ucs::{
    block_pool::{BlockPoolSettings, SizeClass},
    logging::warn_once,
    sys::{boot_id, random_secret},
};
use ucrux_uct::{
    Error, SetupError,
    transport::{Reader, Setup},
};
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U16, U64},
};

use crate::{
    keepalive::Locality,
    settings::{IbSettings, Mtu, Reachability, ReliableSettings, SEG_UNIT},
    verbs::{FULL_MEMBER, Port, check_route},
    wire,
};

/// DSCP 26 with ECN, which lossless RoCE fabrics conventionally carry.
const ROCE_TRAFFIC_CLASS: u8 = 106;

/// How long a peer on another host may be silent and still live, unless `RC_TIMEOUT` is set.
pub(crate) const OUTAGE: Duration = Duration::from_secs(60);

/// Marks a card whose DC, if it has any, is of the first version.
const FIRST_DC: u16 = 0x8000;

/// Where a port is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct Location {
    pub(crate) lid: U16,
    pub(crate) gid: [u8; 16],
}

/// What every address starts with: the port, and what two ends must agree on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct PortAddress {
    pub(crate) location: Location,
    /// With its membership bit.
    pkey: u16,
    pub(crate) has_first_dc: bool,
    seg_size: usize,
    /// 64 bits of the boot id, since a host that is taken for this one does not outlast an outage. A
    /// GID would not do: a host has one for each port.
    host: u64,
    pub(crate) mtu: u8,
    gid_type: u8,
}

/// A [`PortAddress`] as it is sent.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct WirePort {
    location: Location,
    pkey: U16,
    /// The segment size in units of 64 bytes, less one, and [`FIRST_DC`].
    seg_units: U16,
    /// The MTU, above the GID's type in 2 bits.
    bits: u8,
    host: U64,
}

impl PortAddress {
    pub(crate) fn pack(&self, address: &mut Vec<u8>) {
        let port = WirePort {
            location: self.location,
            pkey: self.pkey.into(),
            seg_units: U16::new(
                (self.seg_size / SEG_UNIT - 1) as u16
                    | if self.has_first_dc { FIRST_DC } else { 0 },
            ),
            bits: self.mtu << 2 | self.gid_type,
            host: self.host.into(),
        };
        address.extend(port.as_bytes());
    }

    fn unpack(reader: &mut Reader<'_>) -> Result<Self, SetupError> {
        let port: WirePort = wire::read(reader)?;
        let (mtu @ 1..=5, gid_type @ 0..=2) = (port.bits >> 2, port.bits & 3) else {
            return Err(reader.invalid("describes no possible port"));
        };
        Ok(Self {
            location: port.location,
            pkey: port.pkey.get(),
            has_first_dc: port.seg_units.get() & FIRST_DC != 0,
            seg_size: (usize::from(port.seg_units.get() & !FIRST_DC) + 1) * SEG_UNIT,
            host: port.host.get(),
            mtu,
            gid_type,
        })
    }

    pub(crate) fn is_full_member(&self) -> bool {
        self.pkey & FULL_MEMBER != 0
    }

    pub(crate) fn mtu_bytes(&self) -> usize {
        128 << self.mtu
    }

    /// On InfiniBand, the subnet prefix.
    fn subnet(&self) -> u64 {
        (u128::from_be_bytes(self.location.gid) >> 64) as u64
    }

    fn network(&self) -> &'static str {
        let is_ipv4 = Ipv6Addr::from(self.location.gid).to_ipv4_mapped().is_some();
        match (self.gid_type.into(), is_ipv4) {
            (IBV_GID_TYPE_IB, _) => "InfiniBand",
            (IBV_GID_TYPE_ROCE_V1, _) => "RoCE v1",
            (_, true) => "RoCE v2 over IPv4",
            (_, false) => "RoCE v2 over IPv6",
        }
    }
}

/// Everything that a memory domain's interfaces are made from.
pub(crate) struct Path {
    pub(crate) port: Port,
    pub(crate) ib: IbSettings,
    pub(crate) reliable: ReliableSettings,
    pub(crate) pool: BlockPoolSettings,
    pub(crate) setup: Setup,
    pub(crate) address: PortAddress,
    /// Gets and atomics in flight on one queue.
    pub(crate) rd_atomic: u8,
    /// The longest inline send through plain verbs.
    pub(crate) max_inline: u32,
    pkey_index: u16,
}

impl Path {
    pub(crate) fn new(
        port: Port,
        mut ib: IbSettings,
        reliable: ReliableSettings,
        setup: &Setup,
    ) -> Result<Self, SetupError> {
        let (pkey_index, pkey) = port.find_pkey(ib.pkey.value())?;
        let within = |wanted: u32, limit: i32| wanted.min(limit.max(2) as u32);
        let device = &port.device;
        ib.tx_queue_len = within(ib.tx_queue_len, device.max_qp_wr);
        ib.rx_queue_len = within(ib.rx_queue_len, device.max_srq_wr.min(device.max_cqe));
        ib.seg_size.0 = ib.seg_size.0.next_multiple_of(SEG_UNIT);
        let pool = setup.config().read()?;
        fit_receive_queue(&mut ib, &pool);
        let active_mtu = port.attributes.active_mtu;
        let mtu = match ib.path_mtu {
            Mtu::Default => active_mtu,
            Mtu::B256 => IBV_MTU_256,
            Mtu::B512 => IBV_MTU_512,
            Mtu::B1024 => IBV_MTU_1024,
            Mtu::B2048 => IBV_MTU_2048,
            Mtu::B4096 => IBV_MTU_4096,
        };
        if mtu > active_mtu {
            let bytes = 128 << active_mtu;
            warn_once(format_args!("IB_PATH_MTU is above a port's; using {bytes}"));
        }
        let mtu = mtu.min(active_mtu);
        let device_rd_atomic = (port.device.max_qp_rd_atom).min(port.device.max_qp_init_rd_atom);
        let rd_atomic = reliable.max_rd_atomic.unwrap_or(16);
        let (lid, gid) = (port.attributes.lid.into(), port.gid.gid.raw);
        let address = PortAddress {
            location: Location { lid, gid },
            gid_type: port.gid.gid_type as u8,
            pkey,
            has_first_dc: port.is_before_connectx_5(),
            mtu: mtu as u8,
            seg_size: ib.seg_size.0,
            // Without `/proc`, peers count as remote.
            host: boot_id().or_else(|_| random_secret())?,
        };
        Ok(Self {
            port,
            ib,
            reliable,
            pool,
            setup: setup.clone(),
            address,
            rd_atomic: rd_atomic.min(device_rd_atomic.clamp(1, 255) as u8),
            max_inline: 0,
            pkey_index,
        })
    }

    /// Reads the start of a peer's address, and checks that this port can talk to that one.
    pub(crate) fn unpack_peer(&self, reader: &mut Reader<'_>) -> Result<PortAddress, SetupError> {
        let (ours, theirs) = (&self.address, PortAddress::unpack(reader)?);
        let problem = if ours.network() != theirs.network() {
            let (ours, theirs) = (ours.network(), theirs.network());
            format!("the peer is on {theirs} and this port on {ours}; check IB_GID_INDEX")
        } else if !self.port.is_roce() && ours.subnet() != theirs.subnet() {
            let (ours, theirs) = (ours.subnet(), theirs.subnet());
            format!(
                "the peer is on subnet {theirs:#x} and this port on {ours:#x}; name a port of its subnet in NET_DEVICES"
            )
        } else if (ours.pkey ^ theirs.pkey) & !FULL_MEMBER != 0 {
            let (ours, theirs) = (ours.pkey, theirs.pkey);
            format!("the peer is in partition {theirs:#x} and this port in {ours:#x}; set IB_PKEY")
        } else if (ours.pkey | theirs.pkey) & FULL_MEMBER == 0 {
            let pkey = ours.pkey;
            format!(
                "both ports are limited members of partition {pkey:#x}; set IB_PKEY to one with a full member"
            )
        } else if ours.seg_size != theirs.seg_size {
            let (ours, theirs) = (ours.seg_size, theirs.seg_size);
            format!("the peer has buffers of {theirs} bytes, not {ours}; set IB_SEG_SIZE alike")
        } else {
            return Ok(theirs);
        };
        Err(SetupError::new(Error::Unreachable, problem))
    }

    /// Checks that a RoCE peer can be routed to. That takes system calls, so connecting leaves it out.
    pub(crate) fn check_route(&self, peer: &PortAddress) -> Result<(), SetupError> {
        // The tables route this host's own addresses through the loopback interface.
        if self.ib.roce_reachability_mode == Reachability::All || self.is_on_this_host(peer) {
            return Ok(());
        }
        check_route(&self.port.gid, peer.location.gid)
    }

    pub(crate) fn is_on_this_host(&self, peer: &PortAddress) -> bool {
        self.address.host == peer.host
    }

    /// The way to the port at `to`.
    pub(crate) fn route(&self, to: Location) -> ibv_ah_attr {
        let (port, ib) = (&self.port, &self.ib);
        let required = port.is_roce() || port.attributes.flags & IBV_QPF_GRH_REQUIRED != 0;
        let is_global = ib.is_global || required;
        let is_roce_v2 = port.gid.gid_type == IBV_GID_TYPE_ROCE_V2;
        let usual_class = match is_roce_v2 {
            true => port.traffic_class.unwrap_or(ROCE_TRAFFIC_CLASS),
            false => 0,
        };
        ibv_ah_attr {
            grh: ibv_global_route {
                dgid: ibv_gid { raw: to.gid },
                flow_label: 0,
                sgid_index: port.gid.gid_index as u8,
                hop_limit: ib.hop_limit,
                traffic_class: ib.traffic_class.unwrap_or(usual_class),
            },
            dlid: to.lid.get(),
            sl: ib.sl.unwrap_or(0),
            is_global: is_global.into(),
            port_num: port.number,
            ..Default::default()
        }
    }

    /// The attributes of every state of a queue pair, but for those that name a peer. They suit a
    /// peer anywhere.
    pub(crate) fn qp_attributes(&self) -> ibv_qp_attr {
        ibv_qp_attr {
            pkey_index: self.pkey_index,
            port_num: self.port.number,
            qp_access_flags: self.port.remote_rights(),
            ah_attr: self.route(self.address.location),
            path_mtu: self.address.mtu.into(),
            max_rd_atomic: self.rd_atomic,
            max_dest_rd_atomic: self.rd_atomic,
            min_rnr_timer: encode_rnr_timer(self.reliable.rnr_timeout),
            timeout: self.timeout_code(Locality::OtherHost),
            retry_cnt: self.reliable.retry_count.min(self.port.max_retries()),
            rnr_retry: self.reliable.rnr_retry_count,
            ..Default::default()
        }
    }

    /// A card sends at most eight times, and nobody knows what became of the work that it gives up.
    /// So only a long timeout takes a connection through an outage.
    pub(crate) fn timeout_code(&self, locality: Locality) -> u8 {
        encode_timeout(self.reliable.timeout.unwrap_or(match locality {
            Locality::ThisHost => Duration::from_secs(1),
            Locality::OtherHost => OUTAGE / 7,
        }))
    }
}

/// Shortens a receive queue whose buffers would fill the pool, and leaves a quarter for sends.
fn fit_receive_queue(ib: &mut IbSettings, pool: &BlockPoolSettings) {
    let size = ib.seg_size.0;
    let class = SizeClass::fitting(size).expect("a segment fits the largest block");
    let first = if class == SizeClass::Small {
        pool.initial_size.0
    } else {
        0
    };
    let blocks =
        first / class.size() + (pool.max_regions - 1) * (pool.growth_size.0 / class.size());
    let buffers = blocks * (class.size() / size);
    // Besides the queue's, an interface takes one buffer for its end and one for sends.
    if (4..ib.receive_buffers() as usize + 2).contains(&buffers) {
        ib.rx_queue_len = (buffers * 3 / 4 - 1) as u32;
        warn_once(format_args!(
            "the pool does not hold IB_RX_QUEUE_LEN buffers of IB_SEG_SIZE; using {}; raise \
             BLOCK_POOL_GROWTH_SIZE for more",
            ib.rx_queue_len
        ));
    }
}

/// The nearest code; `n` stands for 4.096 µs × 2ⁿ, and 0 would mean never.
pub(crate) fn encode_timeout(timeout: Duration) -> u8 {
    (timeout.as_secs_f64() / 4.096e-6)
        .log2()
        .round()
        .clamp(1.0, 31.0) as u8
}

/// How long a queue pair with these `attributes` goes on sending to a peer that does not answer.
pub(crate) fn retry_time(attributes: &ibv_qp_attr) -> Duration {
    Duration::from_nanos(4096 << attributes.timeout) * (u32::from(attributes.retry_cnt) + 1)
}

/// The first code whose delay is at least `delay`. They run 10, 20, 30, 40, 60, 80, 120 µs and so
/// on, and 0 is the longest.
fn encode_rnr_timer(delay: Duration) -> u8 {
    let micros = |code: u8| match code {
        1 => 10,
        _ => (10 + 5 * u128::from(code % 2)) << (code / 2),
    };
    let code = (1..32).find(|&code| micros(code) >= delay.as_micros());
    code.unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn version_three_keeps_its_bytes() {
        let address = PortAddress {
            location: Location {
                lid: 0x0201.into(),
                gid: [3; 16],
            },
            pkey: 0x8001,
            has_first_dc: true,
            seg_size: 8192,
            host: u64::from_le_bytes(*b"the host"),
            mtu: 5,
            gid_type: 2,
        };
        let mut bytes = Vec::new();
        address.pack(&mut bytes);
        assert_eq!(
            bytes,
            [
                &[1, 2][..],
                &[3; 16],
                &[1, 0x80, 0x7f, 0x80, 0x16],
                b"the host"
            ]
            .concat()
        );
    }

    #[test]
    fn timers_have_the_codes_of_the_specification() {
        let micros = Duration::from_micros;
        let timeouts = [0, 8, 67_000, 1_000_000, u64::MAX].map(|t| encode_timeout(micros(t)));
        assert_eq!(timeouts, [1, 1, 14, 18, 31]);
        let delays = [0, 30, 640, 1000, 491_520, 600_000].map(|t| encode_rnr_timer(micros(t)));
        assert_eq!(delays, [1, 3, 12, 14, 31, 0]);
    }
}
