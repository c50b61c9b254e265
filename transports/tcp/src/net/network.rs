//! This host's place in the network: what to tell peers, and how to reach them.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::net::{SocketFlags, SocketType, connect, socket_with};
use ucrux_config::Auto;
use ucrux_ucs::sys::{boot_id, namespace_id};
use ucrux_uct::{Error, SetupError};

use super::{
    devices::{NetDevice, Subnet, devices, is_link_local},
    socket::family_of,
};
use crate::{
    settings::TcpSettings,
    wire::address::{Candidate, IfaceAddress, MAX_CANDIDATES},
};

/// The network interfaces as they were when a memory domain was opened on one of them.
pub(crate) struct Network {
    /// The chosen one comes first.
    devices: Vec<NetDevice>,
    pub(crate) stack: u64,
}

impl Network {
    pub(crate) fn discover(name: &str) -> Result<Self, SetupError> {
        let mut devices = devices()?;
        devices.sort_by_key(|device| device.name != name);
        if devices.first().is_none_or(|device| device.name != name) {
            let message = format!("the network interface {name:?} is down; see `ip address`");
            return Err(SetupError::new(Error::NoDevice, message));
        }
        let stack = boot_id().unwrap_or(0) ^ namespace_id("net").unwrap_or(0);
        Ok(Self { devices, stack })
    }

    pub(crate) fn device(&self) -> &NetDevice {
        &self.devices[0]
    }

    /// The addresses to listen on, of which the first that works is enough. An interface on the
    /// loopback device is not exposed to the network.
    pub(crate) fn listening_ips(&self) -> Vec<IpAddr> {
        match self.device() {
            device if device.is_loopback => vec![device.subnets[0].ip],
            _ => vec![Ipv6Addr::UNSPECIFIED.into(), Ipv4Addr::UNSPECIFIED.into()],
        }
    }

    /// Where peers should look for an interface that listens at `bound`.
    pub(crate) fn candidates(&self, bound: SocketAddr, settings: &TcpSettings) -> Vec<Candidate> {
        let candidate = |mut socket: SocketAddr, is_detour| {
            if socket.port() == 0 {
                socket.set_port(bound.port());
            }
            Candidate { socket, is_detour }
        };
        if let Auto::Value(advertised) = &settings.advertise {
            return (advertised.0.iter().map(|&it| candidate(it, false))).collect();
        }
        if self.device().is_loopback {
            return vec![candidate(bound, false)];
        }
        let own = self.device().subnets.iter().map(|it| (it.ip, false));
        let others = self.devices[1..].iter().filter(|it| !it.is_loopback);
        let others = others.flat_map(|it| &it.subnets).map(|it| (it.ip, true));
        (own.chain(others.filter(|&(ip, _)| !is_link_local(ip))))
            .map(|(ip, is_detour)| candidate(SocketAddr::new(ip, 0), is_detour))
            .take(MAX_CANDIDATES)
            .collect()
    }

    /// The peer's candidates that this host has a route to, most promising first. It sends nothing.
    pub(crate) fn routes_to(&self, peer: &IfaceAddress) -> Result<Vec<Candidate>, SetupError> {
        let is_local = peer.stack == self.stack;
        if self.device().is_loopback && !is_local {
            let message = "the peer is on another host or in another network namespace, which the \
                           loopback device does not reach; use another device on both sides";
            return Err(SetupError::new(Error::Unreachable, message));
        }
        let mut routes = Vec::new();
        for mut candidate in peer.candidates.iter().copied() {
            let ip = candidate.socket.ip();
            if let SocketAddr::V6(socket) = &mut candidate.socket
                && is_link_local(ip)
            {
                socket.set_scope_id(self.device().index);
            }
            let is_usable = match ip.is_loopback() {
                true => is_local,
                false => has_route(candidate.socket)?,
            };
            routes.extend(is_usable.then_some(candidate));
        }
        if routes.is_empty() {
            let places: Vec<_> = peer.candidates.iter().map(|it| it.socket).collect();
            let message = format!(
                "no route leads to the peer at {places:?}; open it on another device, or set its \
                 UCRUX_TCP_ADVERTISE to an address that this host can reach"
            );
            return Err(SetupError::new(Error::Unreachable, message));
        }
        routes.sort_by_key(|route| {
            let ip = route.socket.ip();
            // Hosts often have an address in common, such as that of a container bridge.
            let leads_home = !is_local && self.subnets().any(|subnet| subnet.ip == ip);
            let on_link = !is_link_local(ip) && self.subnets().any(|subnet| subnet.contains(ip));
            (leads_home, route.is_detour, !on_link)
        });
        Ok(routes)
    }

    fn subnets(&self) -> impl Iterator<Item = &Subnet> {
        self.devices.iter().flat_map(|device| &device.subnets)
    }
}

/// Connecting a datagram socket only looks the route up.
fn has_route(to: SocketAddr) -> Result<bool, SetupError> {
    match socket_with(family_of(to), SocketType::DGRAM, SocketFlags::CLOEXEC, None) {
        Ok(probe) => Ok(connect(probe, &to).is_ok()),
        Err(rustix::io::Errno::AFNOSUPPORT) => Ok(false),
        Err(error) => Err(SetupError::os("look up a route", error)),
    }
}
