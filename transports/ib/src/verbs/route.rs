//! Whether the kernel has a route from a RoCE port to a peer's address.
//!
//! Making an address handle would tell too, but may wait a second for a neighbour. This only looks
//! at the routing tables, through netlink.

use std::{
    fs::File,
    io::{Read, Write},
    net::{IpAddr, Ipv6Addr},
};

use rustix::net::{AddressFamily, SocketFlags, SocketType, socket_with};
use ucrux_rdma_core_sys::{IBV_GID_TYPE_ROCE_V2, ibv_gid_entry};
use ucrux_uct::{Error, SetupError};

/// Asks for the table's entry. Without it, IPv4 takes any address to be on the link.
const RTM_F_FIB_MATCH: u32 = 0x2000;
const HEADER_LEN: usize = size_of::<libc::nlmsghdr>();

/// Fails only if the kernel says that there is no route, not if it cannot be asked.
pub(crate) fn check_route(source: &ibv_gid_entry, to: [u8; 16]) -> Result<(), SetupError> {
    if source.gid_type != IBV_GID_TYPE_ROCE_V2 || source.ndev_ifindex == 0 {
        return Ok(());
    }
    let [from, to] = [source.gid.raw, to].map(|gid| Ipv6Addr::from(gid).to_canonical());
    match refusal(&request(source.ndev_ifindex, from, to)) {
        Some(libc::ENETUNREACH | libc::EHOSTUNREACH) => {
            let message = format!(
                "there is no route from {from} to {to} through this port; add one, name another \
                 port in NET_DEVICES, or set IB_ROCE_REACHABILITY_MODE=all"
            );
            Err(SetupError::new(Error::Unreachable, message))
        }
        _ => Ok(()),
    }
}

/// An `nlmsghdr`, an `rtmsg` and its attributes.
fn request(interface: u32, from: IpAddr, to: IpAddr) -> Vec<u8> {
    let octets = |address| match address {
        IpAddr::V4(it) => it.octets().to_vec(),
        IpAddr::V6(it) => it.octets().to_vec(),
    };
    let (family, bits) = if to.is_ipv4() {
        (libc::AF_INET, 32)
    } else {
        (libc::AF_INET6, 128)
    };
    let mut body = vec![family as u8, bits, bits, 0, 0, 0, 0, 0];
    body.extend(RTM_F_FIB_MATCH.to_ne_bytes());
    for (kind, value) in [
        (libc::RTA_DST, octets(to)),
        (libc::RTA_SRC, octets(from)),
        (libc::RTA_OIF, interface.to_ne_bytes().to_vec()),
    ] {
        body.extend(
            [4 + value.len() as u16, kind]
                .map(u16::to_ne_bytes)
                .as_flattened(),
        );
        body.extend(value);
    }
    let len = ((HEADER_LEN + body.len()) as u32).to_ne_bytes();
    let kind = [libc::RTM_GETROUTE, libc::NLM_F_REQUEST as u16].map(u16::to_ne_bytes);
    [&len[..], kind.as_flattened(), &[0; 8], &body].concat()
}

/// The error number with which the kernel answers. It does so before the write returns.
fn refusal(request: &[u8]) -> Option<i32> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let mut socket =
        File::from(socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None).ok()?);
    socket.write_all(request).ok()?;
    let mut reply = [0; HEADER_LEN + 4];
    socket.read_exact(&mut reply).ok()?;
    let is_error = reply[4..6] == (libc::NLMSG_ERROR as u16).to_ne_bytes();
    is_error.then_some(-i32::from_ne_bytes(*reply.last_chunk()?))
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use ucrux_rdma_core_sys::{IBV_GID_TYPE_ROCE_V1, ibv_gid};

    use super::*;

    #[test]
    fn the_loopback_interface_has_a_route_only_to_its_own_network() {
        let gid = |address: [u8; 4]| Ipv4Addr::from(address).to_ipv6_mapped().octets();
        let mut source = ibv_gid_entry {
            gid: ibv_gid {
                raw: gid([127, 0, 0, 1]),
            },
            gid_type: IBV_GID_TYPE_ROCE_V2,
            ndev_ifindex: 1,
            ..Default::default()
        };
        assert!(check_route(&source, gid([127, 0, 0, 2])).is_ok());
        let error = check_route(&source, gid([192, 0, 2, 1])).unwrap_err();
        assert_eq!(error.kind(), Error::Unreachable);
        assert!(
            error.to_string().contains("from 127.0.0.1 to 192.0.2.1"),
            "{error}"
        );
        source.gid_type = IBV_GID_TYPE_ROCE_V1;
        assert!(check_route(&source, gid([192, 0, 2, 1])).is_ok());
    }
}
