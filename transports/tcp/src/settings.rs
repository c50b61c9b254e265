//! The settings of `tcp`.

use std::{net::IpAddr, time::Duration};

use ucrux_config::{AllowList, Auto, Bytes, Limit, PortRange, Value};
use ucrux_ucs::sys::split_port;

use crate::wire::address::MAX_CANDIDATES;

ucrux_config::settings! {
    /// The transport `tcp`.
    pub(crate) struct TcpSettings in ["TCP_"] {
        /// The ports on which an interface may listen. With 0 the kernel chooses.
        port_range: PortRange = "0";
        /// The hosts or addresses that peers are told to connect to, best first, each with a port if it is
        /// not the listening one. With `auto`, the device's and then those of the other devices.
        advertise: Auto<Advertised> = "auto";
        /// The time within which a silent link fails its endpoints. An outage of half as long does
        /// not.
        peer_timeout: Duration = "2m", check = |timeout: &Duration| match timeout.as_secs() {
            3..=3600 => Ok(()),
            _ => Err("from 3s to 60m"),
        };
        /// How long closing an interface, or `exit`, may wait for peers' hosts to take what was
        /// written. With `auto`, 1s if they have no room, and else `TCP_PEER_TIMEOUT`.
        linger: Auto<Duration> = "auto";
        /// The longest message or put that is copied. Values above 17k act as 17k.
        tx_seg_size: Bytes = "17k", check = |size: &Bytes| match size.0 {
            64.. => Ok(()),
            _ => Err("at least 64"),
        }, for_ucx = ucrux_uct::transport::check_ucx_segment;
        /// The kernel's send buffer for each connection.
        sndbuf: Auto<Bytes> = "auto";
        /// The kernel's receive buffer for each connection.
        rcvbuf: Auto<Bytes> = "auto";
        /// Whether to turn off Nagle's algorithm, which delays small writes.
        nodelay: bool = "y";
    }
}

ucrux_config::settings! {
    /// The protocol layer's settings that bind `tcp` too. That layer lists and checks them.
    pub(crate) struct GeneralSettings in [""] {
        /// The network devices to use.
        net_devices: AllowList = "all";
        /// How long connecting may take.
        connect_timeout: Limit<Duration> = "0s";
    }
}

impl GeneralSettings {
    /// A live peer whose queue of callers is full is as silent as a dead host, so a program that
    /// allows its peers longer to answer allows their hosts that too.
    pub(crate) fn dial_timeout(&self, tcp: &TcpSettings) -> Option<Duration> {
        (self.connect_timeout.value()).map(|stated| stated.max(tcp.peer_timeout * 7 / 8))
    }
}

/// Hosts to advertise, with their ports. Port 0 stands for the listening port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Advertised(pub(crate) Vec<(String, u16)>);

impl Value for Advertised {
    fn parse(text: &str) -> Option<Self> {
        let parse_one = |text: &str| {
            let (host, port) = split_port(text)?;
            let is_valid = match host.trim_matches(['[', ']']).parse::<IpAddr>() {
                Ok(ip) => !ip.is_unspecified() && !ip.is_multicast(),
                Err(_) => {
                    (host.chars()).all(|c| c.is_ascii_alphanumeric() || "-_.:%[]".contains(c))
                }
            };
            is_valid.then(|| (host.to_owned(), port.unwrap_or(0)))
        };
        let hosts = text.split(',').map(str::trim).map(parse_one);
        let hosts: Vec<_> = hosts.collect::<Option<_>>()?;
        (hosts.len() <= MAX_CANDIDATES).then_some(Self(hosts))
    }

    fn expected() -> String {
        format!("up to {MAX_CANDIDATES} hosts, such as node1,10.0.0.1,[fd00::1]:7000")
    }
}
