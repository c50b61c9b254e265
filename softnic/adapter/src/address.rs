//! Port addresses, and the address vector that names one in a work request.

use std::fmt;
use std::net::Ipv6Addr;

use ucrux_rdma_core_sys::{
    IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2, ibv_ah_attr,
};

use crate::layout::av;
use crate::memory::BigEndian;
use crate::model::Model;
use crate::os::{EHOSTUNREACH, Errno};
use crate::report::{Violation, ensure};

/// The kind of network that a port is attached to.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum LinkLayer {
    /// Peers are named by LID, and optionally by GID too.
    #[default]
    InfiniBand,
    /// RoCE: peers are named by GID and MAC address.
    Ethernet,
}

impl fmt::Display for LinkLayer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::InfiniBand => "ib",
            Self::Ethernet => "eth",
        })
    }
}

impl std::str::FromStr for LinkLayer {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match text.to_ascii_lowercase().as_str() {
            "ib" | "infiniband" => Ok(Self::InfiniBand),
            "eth" | "ethernet" | "roce" => Ok(Self::Ethernet),
            _ => Err("ib or eth"),
        }
    }
}

/// Identifies a card on its fabric. It is the LID on InfiniBand, and ends every MAC and GID.
pub(crate) type NodeId = u16;

pub(crate) const LAST_NODE_ID: NodeId = 0xbfff;
pub(crate) const PORT: u8 = 1;
pub(crate) const GID_TABLE_LEN: u32 = 8;
pub(crate) const VECTOR_LEN: usize = 48;

const MAC_PREFIX: u64 = 0x02_534e << 24;
const LINK_LOCAL_PREFIX: u128 = 0xfe80_0000_0000_0000_0053_4eff_fe00_0000;
const IPV4_PREFIX: u128 = 0xffff_0a00_0000;
const HOST_BITS: u128 = 0xff_ffff;
const FIRST_UDP_PORT: u16 = 0xc000;
const GRH_PRESENT: u32 = 1 << 30;

/// Everything by which a port can be named.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Port {
    pub(crate) link_layer: LinkLayer,
    pub(crate) model: Model,
    pub(crate) node_id: NodeId,
    /// Part of the MAC and GIDs, to tell a port from an earlier one at the same node id.
    pub(crate) salt: u8,
}

/// Where a packet is going, as its headers would say.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Path {
    pub(crate) node_id: NodeId,
    /// Zero on InfiniBand.
    pub(crate) mac: u64,
    /// Zero without a global route header.
    pub(crate) gid: u128,
    pub(crate) service_level: u8,
}

/// What a sender and its target must have in common.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Origin {
    pub(crate) subnet: u8,
    pub(crate) dc_version: u8,
    pub(crate) pkey: u16,
}

impl Origin {
    /// There are no routers, and two limited members of a partition cannot talk.
    pub(crate) fn reaches(&self, target: &Self, is_dc: bool) -> bool {
        const FULL_MEMBER: u16 = 0x8000;
        self.subnet == target.subnet
            && (self.pkey ^ target.pkey) & !FULL_MEMBER == 0
            && (self.pkey | target.pkey) & FULL_MEMBER != 0
            && (!is_dc || self.dc_version == target.dc_version)
    }
}

impl Port {
    fn host(&self) -> u32 {
        u32::from(self.salt) << 16 | u32::from(self.node_id)
    }

    pub(crate) fn is_ethernet(&self) -> bool {
        self.link_layer == LinkLayer::Ethernet
    }

    /// What the packets of a queue pair with this partition index say of their source.
    pub(crate) fn origin(&self, pkey_index: u16) -> Origin {
        Origin {
            subnet: self.model.subnet,
            dc_version: self.model.dc_version(),
            pkey: self.model.pkeys[usize::from(pkey_index)],
        }
    }

    pub(crate) fn lid(&self) -> u16 {
        if self.is_ethernet() { 0 } else { self.node_id }
    }

    /// A GID and its type. RoCE has the table of an interface with one IPv4 address.
    pub(crate) fn gid(&self, index: u32) -> Option<(u128, u32)> {
        let (prefix, kind) = match (self.link_layer, index) {
            (LinkLayer::InfiniBand, 0) => (LINK_LOCAL_PREFIX, IBV_GID_TYPE_IB),
            (LinkLayer::Ethernet, 0) => (LINK_LOCAL_PREFIX, IBV_GID_TYPE_ROCE_V1),
            (LinkLayer::Ethernet, 1) => (LINK_LOCAL_PREFIX, IBV_GID_TYPE_ROCE_V2),
            (LinkLayer::Ethernet, 2) => (IPV4_PREFIX, IBV_GID_TYPE_ROCE_V1),
            (LinkLayer::Ethernet, 3) => (IPV4_PREFIX, IBV_GID_TYPE_ROCE_V2),
            _ => return None,
        };
        // An InfiniBand subnet has a prefix of its own, and an IPv4 one a first byte.
        let shift = if prefix == IPV4_PREFIX { 24 } else { 64 };
        let prefix = prefix + (u128::from(self.model.subnet) << shift);
        Some((prefix | u128::from(self.host()), kind))
    }

    /// Whether a packet sent along `path` is for this port.
    pub(crate) fn accepts(&self, path: &Path) -> bool {
        let mac = if self.is_ethernet() {
            MAC_PREFIX | u64::from(self.host())
        } else {
            0
        };
        let has_gid = || {
            (0..4)
                .filter_map(|index| self.gid(index))
                .any(|(gid, _)| gid == path.gid)
        };
        path.mac == mac
            && if path.gid == 0 {
                !self.is_ethernet()
            } else {
                has_gid()
            }
    }

    /// Checks the local half of `attr`, which is all that a DCT or DCI is given.
    pub(crate) fn check_source(&self, attr: &ibv_ah_attr) -> Result<(), Violation> {
        let index = attr.grh.sgid_index;
        ensure!(
            attr.port_num == PORT,
            "ah_attr.port_num",
            "is {}; the port is 1",
            attr.port_num
        );
        ensure!(
            attr.sl < 16,
            "ah_attr.sl",
            "is {}; service levels end at 15",
            attr.sl
        );
        ensure!(
            attr.is_global != 0 || !self.is_ethernet(),
            "ah_attr.is_global",
            "RoCE needs it"
        );
        ensure!(
            attr.is_global == 0 || self.gid(index.into()).is_some(),
            "ah_attr.grh.sgid_index",
            "entry {index} of the GID table is empty"
        );
        Ok(())
    }

    /// Builds the address vector for attributes that passed [`Self::check_source`].
    pub(crate) fn vector(&self, attr: &ibv_ah_attr) -> Result<[u8; VECTOR_LEN], Errno> {
        let mut vector = [0; VECTOR_LEN];
        let rate = if attr.static_rate == 0 {
            0
        } else {
            attr.static_rate.wrapping_add(5) << 4
        };
        let mut route = u32::from(attr.grh.sgid_index) << 20 | attr.grh.flow_label & 0xf_ffff;
        if self.is_ethernet() {
            // Neighbour discovery: it finds our own ports, from a source of the same family.
            let gid = u128::from_be_bytes(attr.grh.dgid.raw);
            let source = self.gid(attr.grh.sgid_index.into());
            let same_family = |(source, _): &(u128, u32)| source & !HOST_BITS == gid & !HOST_BITS;
            let (_, kind) = source.filter(same_family).ok_or(EHOSTUNREACH)?;
            vector[av::RATE_SL] = rate | (attr.sl & 7) << 1;
            if kind == IBV_GID_TYPE_ROCE_V2 {
                vector.set_be16(av::RLID, FIRST_UDP_PORT | attr.grh.flow_label as u16);
            }
            let mac = MAC_PREFIX | (gid & HOST_BITS) as u64;
            vector[av::RMAC..][..6].copy_from_slice(&mac.to_be_bytes()[2..]);
        } else {
            vector[av::RATE_SL] = rate | attr.sl;
            vector[av::PATH_BITS] = attr.src_path_bits & 0x7f;
            vector.set_be16(av::RLID, attr.dlid);
            route |= GRH_PRESENT;
        }
        if attr.is_global != 0 {
            vector[av::TRAFFIC_CLASS] = attr.grh.traffic_class;
            vector[av::HOP_LIMIT] = attr.grh.hop_limit;
            vector.set_be32(av::GRH_GID_FL, route);
            vector[av::RGID..].copy_from_slice(&attr.grh.dgid.raw);
        }
        Ok(vector)
    }

    /// Reads the path out of an address vector.
    pub(crate) fn path(&self, vector: &[u8]) -> Result<Path, Violation> {
        let (rlid, route) = (vector.be16(av::RLID), vector.be32(av::GRH_GID_FL));
        let gid = u128::from(vector.be64(av::RGID)) << 64 | u128::from(vector.be64(av::RGID + 8));
        let index = route >> 20 & 0xff;
        let source = self.gid(index).ok_or_else(|| {
            Violation::new(
                "av.grh_gid_fl",
                format!("entry {index} of the GID table is empty"),
            )
        });
        if !self.is_ethernet() {
            let is_global = route & GRH_PRESENT != 0;
            ensure!(
                is_global || route == 0,
                "av.grh_gid_fl",
                "is {route:#x} without bit 30"
            );
            ensure!(
                !is_global || gid != 0,
                "av.rgid",
                "a global route needs a GID"
            );
            ensure!(
                (1..=LAST_NODE_ID).contains(&rlid),
                "av.rlid",
                "{rlid:#x} is no unicast LID"
            );
            source?;
            let gid = if is_global { gid } else { 0 };
            return Ok(Path {
                node_id: rlid,
                mac: 0,
                gid,
                service_level: vector[av::RATE_SL] & 15,
            });
        }
        let (source, kind) = source?;
        let mac = vector.be64(av::RMAC) >> 16;
        ensure!(
            route & GRH_PRESENT == 0,
            "av.grh_gid_fl",
            "bit 30 is reserved on RoCE"
        );
        ensure!(
            mac != 0,
            "av.rmac",
            "RoCE needs the MAC address from an address handle"
        );
        ensure!(
            source >> 32 == gid >> 32,
            "av.rgid",
            "is not on the source GID's network"
        );
        ensure!(
            kind != IBV_GID_TYPE_ROCE_V2 || rlid >= FIRST_UDP_PORT,
            "av.rlid",
            "is {rlid:#x}; on RoCE v2 it is a UDP source port, 0xc000 or above"
        );
        Ok(Path {
            node_id: mac as NodeId,
            mac,
            gid,
            service_level: vector[av::RATE_SL] >> 1 & 7,
        })
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.mac {
            0 => write!(f, "lid={:#x}", self.node_id)?,
            mac => write!(f, "mac={mac:012x}")?,
        }
        if self.gid != 0 {
            write!(f, " gid={}", Ipv6Addr::from(self.gid))?;
        }
        write!(f, " sl={}", self.service_level)
    }
}
