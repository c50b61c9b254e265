//! The settings of `tcp`.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use ucrux_config::{Auto, Bytes, PortRange, Value};

use crate::wire::address::MAX_CANDIDATES;

ucrux_config::settings! {
    /// The transport `tcp`.
    pub(crate) struct TcpSettings in ["TCP_"] {
        /// The ports on which an interface may listen. With 0 the kernel chooses.
        port_range: PortRange = "0";
        /// The addresses that peers are told to connect to, best first, each with a port if it is
        /// not the listening one. With `auto`, the device's and then those of the other devices.
        advertise: Auto<Advertised> = "auto";
        /// How long a peer's host may stay silent before its endpoints fail.
        peer_timeout: Duration = "10s", check = |timeout: &Duration| match timeout.as_secs() {
            3..=3600 => Ok(()),
            _ => Err("from 3s to 60m"),
        };
        /// How long closing an interface may wait for peers to take what was sent to them.
        linger: Duration = "1s";
        /// The longest message or put that is copied. Values above 16k act as 16k.
        tx_seg_size: Bytes = "16k", check = |size: &Bytes| match size.0 {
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

/// Addresses to advertise. Port 0 stands for the listening port.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Advertised(pub(crate) Vec<SocketAddr>);

impl Value for Advertised {
    fn parse(text: &str) -> Option<Self> {
        let parse_one = |text: &str| {
            let bare = text.parse::<IpAddr>().map(|ip| SocketAddr::new(ip, 0));
            let address = bare.or_else(|_| text.parse()).ok()?;
            let ip = address.ip();
            (!ip.is_unspecified() && !ip.is_multicast()).then_some(address)
        };
        let addresses = text.split(',').map(str::trim).map(parse_one);
        let addresses: Vec<_> = addresses.collect::<Option<_>>()?;
        (addresses.len() <= MAX_CANDIDATES).then_some(Self(addresses))
    }

    fn expected() -> String {
        format!("up to {MAX_CANDIDATES} IP addresses, such as 10.0.0.1,[fd00::1]:7000")
    }
}
