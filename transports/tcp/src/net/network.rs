//! This host's place in the network: what to tell peers, and how to reach them.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    net::{IpAddr, SocketAddr},
};

use rustix::net::{SocketFlags, SocketType, connect, getsockname, socket_with};
use ucrux_config::{AllowList, Value};
use ucrux_ucs::sys::{boot_id, namespace_id, resolve_host};
use ucrux_uct::{Error, Routing, SetupError};

use super::{
    devices::{NetDevice, devices, is_link_local},
    socket::family_of,
};
use crate::{
    settings::TcpSettings,
    wire::address::{Candidate, IfaceAddress, MAX_CANDIDATES},
};

/// The network interfaces as they were when a memory domain was opened on one of them.
pub(crate) struct Network {
    /// Those that it may use. The chosen one comes first.
    usable: Vec<NetDevice>,
    others: Vec<NetDevice>,
    /// What `NET_DEVICES` says.
    listed: AllowList,
    /// Port 0 stands for the listening port.
    advertised: Vec<SocketAddr>,
    pub(crate) stack: u64,
    /// Whether it is for the peers that its device surely leads to. Another device serves the rest.
    is_further: bool,
}

/// A way to a peer.
#[derive(Clone, Copy)]
pub(crate) struct Path {
    pub(crate) candidate: Candidate,
    /// The usable device that it must take.
    device: Option<usize>,
}

impl Network {
    pub(crate) fn discover(
        name: &str,
        listed: &AllowList,
        settings: &TcpSettings,
    ) -> Result<Self, SetupError> {
        let mut devices = devices()?;
        devices.sort_by_key(|device| device.name != name);
        let Some(chosen) = devices.first().filter(|device| device.name == name) else {
            let message = format!("the network interface {name:?} is down; see `ip address`");
            return Err(SetupError::new(Error::NoDevice, message));
        };
        // Each device that is named gets an interface of its own.
        let is_alone = chosen.is_loopback || !listed.excludes();
        let (usable, others) = devices.into_iter().partition(|it| {
            it.name == name || !is_alone && !it.is_loopback && listed.allows(&it.name)
        });
        let hosts = settings
            .advertise
            .clone()
            .value()
            .into_iter()
            .flat_map(|it| it.0);
        let advertised = hosts.map(|(host, port)| resolve_host(&host, port));
        let advertised = advertised.collect::<Result<_, _>>().map_err(|error| {
            SetupError::new(error.kind(), format!("{error}; see UCRUX_TCP_ADVERTISE"))
        })?;
        Ok(Self {
            usable,
            others,
            listed: listed.clone(),
            advertised,
            stack: host_id() ^ namespace_id("net").unwrap_or(0),
            is_further: false,
        })
    }

    /// For a device beside the best one, which nobody has named.
    pub(crate) fn of_further_device(
        name: &str,
        settings: &TcpSettings,
    ) -> Result<Self, SetupError> {
        let alone = AllowList::parse(name).ok_or(Error::Unsupported)?;
        let network = Self::discover(name, &alone, settings)?;
        // Ports and addresses that were stated are for one interface.
        let is_stated = !network.advertised.is_empty() || !settings.port_range.ports().contains(&0);
        let device = network.device();
        if is_stated || device.is_loopback || is_link_local(device.subnets[0].ip) {
            return Err(Error::Unsupported.into());
        }
        let is_further = true;
        Ok(Self {
            is_further,
            ..network
        })
    }

    pub(crate) fn device(&self) -> &NetDevice {
        &self.usable[0]
    }

    /// Whether `NET_DEVICES` leaves any device out.
    fn is_confined(&self) -> bool {
        self.listed.names().next().is_some()
    }

    /// The addresses to listen on, each with the device that its callers must come through; or
    /// `None` for all. An interface on the loopback device is not exposed to the network.
    pub(super) fn listening_places(&self) -> Option<Vec<(SocketAddr, Option<&str>)>> {
        if self.device().is_loopback {
            return Some(vec![((self.device().subnets[0].ip, 0).into(), None)]);
        }
        let places = self
            .addresses()
            .map(|(device, ip)| (device.scoped((ip, 0).into()), Some(device.link_name())));
        self.is_confined().then(|| places.collect())
    }

    /// The addresses at which peers may call, best first.
    fn addresses(&self) -> impl Iterator<Item = (&NetDevice, IpAddr)> {
        let all =
            (self.usable.iter()).flat_map(|it| it.subnets.iter().map(move |net| (it, net.ip)));
        let useful = all.filter(|&(it, ip)| it.name == self.device().name || !is_link_local(ip));
        useful.take(if self.device().is_loopback {
            1
        } else {
            MAX_CANDIDATES
        })
    }

    /// Where peers should look for an interface that listens on `port`.
    pub(crate) fn candidates(&self, port: u16) -> Vec<Candidate> {
        let candidate = |mut socket: SocketAddr, is_detour| {
            if socket.port() == 0 {
                socket.set_port(port);
            }
            Candidate { socket, is_detour }
        };
        if !self.advertised.is_empty() {
            return self
                .advertised
                .iter()
                .map(|&it| candidate(it, false))
                .collect();
        }
        (self.addresses())
            .map(|(device, ip)| candidate((ip, 0).into(), device.name != self.device().name))
            .collect()
    }

    /// Whether a connection with the local address `ip` keeps to the devices that are allowed.
    pub(crate) fn allows(&self, ip: IpAddr) -> bool {
        let ip = ip.to_canonical();
        let listed = self.others.iter().filter(|it| self.listed.allows(&it.name));
        let mut allowed = self.usable.iter().chain(listed);
        !self.is_confined() || ip.is_loopback() || allowed.any(|it| it.owns(ip))
    }

    /// Whether `ip` is an address of this host.
    pub(crate) fn owns(&self, ip: IpAddr) -> bool {
        self.usable.iter().chain(&self.others).any(|it| it.owns(ip))
    }

    /// The device that has the address `ip`, unless that is its own.
    pub(crate) fn other_owner(&self, ip: IpAddr) -> Option<&str> {
        let mut devices = self.usable.iter().chain(&self.others);
        let owner = devices.find(|it| it.owns(ip.to_canonical()))?;
        (owner.name != self.device().name).then_some(&owner.name)
    }

    /// The device to bind a socket on `path` to.
    pub(crate) fn device_of(&self, path: Path) -> Option<&str> {
        path.device.map(|index| self.usable[index].link_name())
    }

    /// The ways to the peer's candidates, most promising first. It sends nothing.
    pub(crate) fn paths_to(
        &self,
        peer: &IfaceAddress,
        routing: Routing,
    ) -> Result<Vec<Path>, SetupError> {
        let is_local = peer.stack == self.stack;
        if self.device().is_loopback && !is_local {
            let message = "the peer is on another host or in another network namespace, which the \
                           loopback device does not reach; use another device on both sides";
            return Err(SetupError::new(Error::Unreachable, message));
        }
        let mut paths = Vec::new();
        for &candidate in &peer.candidates {
            paths.extend(self.path_to(candidate, is_local, routing)?);
        }
        if paths.is_empty() {
            let places: Vec<_> = peer.candidates.iter().map(|it| it.socket).collect();
            let limit = if self.is_confined() {
                " through NET_DEVICES"
            } else {
                ""
            };
            let message = format!(
                "no route leads to the peer at {places:?}{limit}; open it on another device, or \
                 set its UCRUX_TCP_ADVERTISE to an address that this host can reach"
            );
            return Err(SetupError::new(Error::Unreachable, message));
        }
        paths.sort_by_key(|Path { candidate, .. }| {
            let (ip, mut all) = (
                candidate.socket.ip(),
                self.usable.iter().chain(&self.others),
            );
            // Hosts often have an address in common, such as that of a container bridge.
            let leads_home = !is_local && self.owns(ip);
            let on_link = !is_link_local(ip) && all.any(|device| device.neighbours(ip));
            (leads_home, candidate.is_detour, !on_link)
        });
        Ok(paths)
    }

    fn path_to(
        &self,
        mut candidate: Candidate,
        is_local: bool,
        routing: Routing,
    ) -> Result<Option<Path>, SetupError> {
        candidate.socket = self.device().scoped(candidate.socket);
        let (ip, path) = (candidate.socket.ip(), |device| Path { candidate, device });
        if ip.is_loopback() {
            return Ok(is_local.then(|| path(None)));
        }
        let Some(source) = source_for(candidate.socket)? else {
            return Ok(None);
        };
        let leads_there = self.device().neighbours(ip) || self.device().owns(source);
        let is_detour = candidate.is_detour || !leads_there;
        if is_local || (!self.is_confined() && routing == Routing::Any) {
            return Ok(Some(path(None)));
        }
        let has_choice = self.usable.len() > 1;
        if routing == Routing::OwnDevice && has_choice {
            return Ok((!is_detour).then(|| path(Some(0))));
        }
        // Every link has the link-local subnet, a container's bridge too.
        let is_sure = !(is_detour || is_link_local(ip) || self.owns(ip));
        if self.is_further && !is_sure {
            return Ok(None);
        }
        let device = match self.usable.iter().position(|it| it.neighbours(ip)) {
            None if self.others.iter().any(|it| it.neighbours(ip)) => return Ok(None),
            None => self
                .usable
                .iter()
                .position(|it| it.owns(source))
                .unwrap_or(0),
            Some(on_link) => on_link,
        };
        Ok(Some(path(Some(device))))
    }
}

/// Where the kernel does not tell its boot, the host's name stands in.
fn host_id() -> u64 {
    boot_id().unwrap_or_else(|_| {
        let mut hasher = DefaultHasher::new();
        rustix::system::uname().nodename().hash(&mut hasher);
        hasher.finish()
    })
}

/// The local address of the route to `to`, if there is one. Connecting a datagram socket only looks
/// the route up.
fn source_for(to: SocketAddr) -> Result<Option<IpAddr>, SetupError> {
    match socket_with(family_of(to), SocketType::DGRAM, SocketFlags::CLOEXEC, None) {
        Ok(probe) => {
            let source = connect(&probe, &to).and_then(|()| getsockname(&probe));
            Ok(source.and_then(SocketAddr::try_from).ok().map(|it| it.ip()))
        }
        Err(rustix::io::Errno::AFNOSUPPORT) => Ok(None),
        Err(error) => Err(SetupError::os("look up a route", error)),
    }
}
