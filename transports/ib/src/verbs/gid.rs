//! Choosing the source GID.

use std::net::Ipv6Addr;

use ucrux_rdma_core_sys::{IBV_GID_TYPE_ROCE_V2, ibv_gid_entry, ibv_port_attr};
use ucrux_uct::{Error, SetupError};

use super::Context;

/// The entry at `index`, or else the one that reaches farthest.
pub(super) fn choose(
    context: &Context,
    port: u8,
    attributes: &ibv_port_attr,
    index: Option<u8>,
) -> Result<ibv_gid_entry, SetupError> {
    let query = |index: u32| {
        let (mut entry, size) = (ibv_gid_entry::default(), size_of::<ibv_gid_entry>());
        // SAFETY: the context is open, and the entry has that size.
        let code = unsafe {
            (context.verbs.query_gid_ex)(context.as_ptr(), port.into(), index, &mut entry, 0, size)
        };
        (code == 0 && entry.gid.raw != [0; 16]).then_some(entry)
    };
    let (found, message) = match index {
        Some(index) => (
            query(index.into()),
            "the port has no GID at IB_GID_INDEX; `ibv_devinfo -v` lists the ones it has",
        ),
        None => (
            best((0..attributes.gid_tbl_len.clamp(0, 256) as u32).filter_map(query)),
            "the port has no GID; give its network interface an IP address",
        ),
    };
    found.ok_or_else(|| SetupError::new(Error::NoDevice, message))
}

/// RoCE v2 crosses routers and v1 does not; a link-local address does not either.
fn best(entries: impl Iterator<Item = ibv_gid_entry>) -> Option<ibv_gid_entry> {
    entries.min_by_key(|entry| {
        let address = Ipv6Addr::from(entry.gid.raw);
        let (is_ipv6, link_local) = match address.to_ipv4_mapped() {
            Some(address) => (false, address.is_link_local()),
            None => (true, address.is_unicast_link_local()),
        };
        let is_v2 = entry.gid_type == IBV_GID_TYPE_ROCE_V2;
        (!is_v2, is_v2 && link_local, is_v2 && is_ipv6)
    })
}

#[cfg(test)]
mod tests {
    use ucrux_rdma_core_sys::{IBV_GID_TYPE_IB, IBV_GID_TYPE_ROCE_V1, ibv_gid};

    use super::*;

    fn pick(table: &[(u32, &str)]) -> u32 {
        let entries = (0..).zip(table).map(|(gid_index, &(gid_type, address))| {
            let raw = address.parse::<Ipv6Addr>().unwrap().octets();
            let gid = ibv_gid { raw };
            ibv_gid_entry {
                gid,
                gid_index,
                gid_type,
                ..Default::default()
            }
        });
        best(entries).unwrap().gid_index
    }

    #[test]
    fn a_routable_roce_v2_gid_is_preferred() {
        let (v1, v2) = (IBV_GID_TYPE_ROCE_V1, IBV_GID_TYPE_ROCE_V2);
        let table = [
            (v1, "fe80::1"),
            (v2, "fe80::1"),
            (v2, "::ffff:169.254.0.1"),
            (v2, "2001:db8::1"),
            (v1, "::ffff:192.0.2.1"),
            (v2, "::ffff:192.0.2.1"),
        ];
        let picks = [1, 2, 4, 5, 6].map(|len| pick(&table[..len]));
        assert_eq!(picks, [0, 1, 3, 3, 5]);
        assert_eq!(
            pick(&[(IBV_GID_TYPE_IB, "fe80::1"), (IBV_GID_TYPE_IB, "fec0::1")]),
            0
        );
    }
}
