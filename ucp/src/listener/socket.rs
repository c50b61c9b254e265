//! The sockets of listeners and their clients, none of which a forked child keeps.

use std::{net::SocketAddr, os::fd::AsFd, time::Duration};

use rustix::{
    io::Result,
    net::{self, AddressFamily, SocketFlags, SocketType, sockopt},
};
use ucrux_ucs::sys::Descriptor;

use crate::{WorkerAddress, context::ResourceId, engine::Shared};

const FLAGS: SocketFlags = SocketFlags::NONBLOCK.union(SocketFlags::CLOEXEC);
/// How long a server's host may stay silent during an introduction.
const SILENCE: Duration = Duration::from_secs(105);

pub(super) fn new(address: SocketAddr) -> Result<Descriptor> {
    let family = match address {
        SocketAddr::V4(_) => AddressFamily::INET,
        SocketAddr::V6(_) => AddressFamily::INET6,
    };
    Descriptor::open(|| net::socket_with(family, SocketType::STREAM, FLAGS, None))
}

pub(super) fn local_address(socket: &Descriptor) -> Option<SocketAddr> {
    net::getsockname(socket).ok()?.try_into().ok()
}

/// Without this, a server's host that vanishes before answering would never be noticed.
pub(super) fn limit_silence(socket: &Descriptor) {
    let _ = sockopt::set_socket_keepalive(socket, true);
    let _ = sockopt::set_tcp_keepidle(socket, SILENCE / 7);
    let _ = sockopt::set_tcp_keepintvl(socket, SILENCE / 14);
    let _ = sockopt::set_tcp_user_timeout(socket, SILENCE.as_millis() as u32);
}

/// Gives the socket, and where it listens.
pub(super) fn listen(address: SocketAddr) -> Result<(Descriptor, SocketAddr)> {
    let socket = new(address)?;
    sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &address)?;
    net::listen(&socket, i32::MAX)?;
    let bound = net::getsockname(&socket)?.try_into()?;
    Ok((socket, bound))
}

/// Gives the socket, and where its client is.
pub(super) fn accept(listener: &Descriptor) -> Result<(Descriptor, SocketAddr)> {
    let mut client = None;
    let socket = Descriptor::open(|| {
        let (socket, address) = net::acceptfrom_with(listener, FLAGS)?;
        client = address;
        Ok(socket)
    })?;
    Ok((
        socket,
        client.ok_or(rustix::io::Errno::CONNABORTED)?.try_into()?,
    ))
}

/// Offers the socket to `peer` to a transport, since NAT or a tunnel may leave no other way there.
/// Both sides arrive at the same two interfaces: the first of the client's whose device has a
/// namesake at the server, or else the first of each.
pub(super) fn offer(socket: &Descriptor, peer: &WorkerAddress, is_client: bool, shared: &Shared) {
    let ours = ResourceId::present(&shared.ifaces)
        .filter(|&(id, iface)| iface.can_adopt() && !shared.resource(id).is_further)
        .map(|(id, iface)| (id.index(), iface));
    let pairs = ours.flat_map(|(own, iface)| {
        let theirs = peer.entries().map(|(id, entry)| (id.index(), entry));
        let theirs = theirs
            .filter(|(_, it)| it.address.transport() == iface.md().transport() && !it.is_further);
        theirs.map(move |(other, entry)| {
            let differs = *entry.device != *iface.md().device().name.as_bytes();
            let order = if is_client {
                (own, other)
            } else {
                (other, own)
            };
            ((differs, order), iface, entry)
        })
    });
    if let Some((_, iface, entry)) = pairs.min_by_key(|&(rank, ..)| rank)
        && let Err(error) = iface.adopt(socket.as_fd(), &entry.address)
    {
        tracing::debug!("{error}");
    }
}
