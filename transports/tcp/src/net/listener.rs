//! An interface's listening port.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::{
    io::Errno,
    net::{self, sockopt},
};
use ucrux_ucs::sys::{Descriptor, SpareDescriptor};
use ucrux_uct::{Error, SetupError};

use super::{
    Network,
    socket::{FLAGS, Socket},
};
use crate::settings::TcpSettings;

/// How often the kernel may choose a port, which need not be free on the other addresses.
const DRAWS: usize = 16;

pub(crate) struct Listener {
    /// One for each address, all on one port.
    pub(crate) sockets: Vec<Socket>,
    pub(crate) port: u16,
    spare: SpareDescriptor,
}

impl Listener {
    /// Listens on the first free port.
    pub(crate) fn open(network: &Network, settings: &TcpSettings) -> Result<Self, SetupError> {
        let ports = settings.port_range.ports();
        let range = format!("{}-{}", ports.start(), ports.end());
        let ports = ports.flat_map(|it| std::iter::repeat_n(it, if it == 0 { DRAWS } else { 1 }));
        let mut tries = ports.map(|port| Self::on_port(port, network, settings));
        match tries.find(|it| !matches!(it, Err(Errno::ADDRINUSE))) {
            Some(outcome) => outcome.map_err(|error| SetupError::os("listen on a TCP port", error)),
            None => Err(SetupError::new(
                Error::LimitReached,
                format_args!("every TCP port in {range} is in use; widen UCRUX_TCP_PORT_RANGE"),
            )),
        }
    }

    fn on_port(port: u16, network: &Network, settings: &TcpSettings) -> Result<Self, Errno> {
        let mut listener = Self {
            sockets: Vec::new(),
            port,
            spare: SpareDescriptor::new()?,
        };
        match network.listening_places() {
            Some(places) => (places.into_iter())
                .try_for_each(|(address, device)| listener.add(address, device, settings)),
            None => match listener.add((Ipv6Addr::UNSPECIFIED, 0).into(), None, settings) {
                Err(Errno::AFNOSUPPORT) => {
                    listener.add((Ipv4Addr::UNSPECIFIED, 0).into(), None, settings)
                }
                added => added,
            },
        }?;
        Ok(listener)
    }

    /// Accepted sockets inherit the options.
    fn add(
        &mut self,
        mut address: SocketAddr,
        device: Option<&str>,
        settings: &TcpSettings,
    ) -> Result<(), Errno> {
        address.set_port(self.port);
        let socket = Socket::new(address, device, settings)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
            // A new address cannot be bound otherwise until it is known to be unique.
            let _ = sockopt::set_ip_freebind(&socket, true);
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        self.port = SocketAddr::try_from(net::getsockname(&socket)?)?.port();
        self.sockets.push(socket);
        Ok(())
    }

    pub(crate) fn accept(&self) -> Result<Socket, Errno> {
        let accept = |socket| Descriptor::open(|| net::accept_with(socket, FLAGS)).map(Socket);
        let mut tries = self.sockets.iter().map(accept);
        (tries.find(|it| !matches!(it, Err(Errno::AGAIN)))).unwrap_or(Err(Errno::AGAIN))
    }

    /// Sends `refusal` to the callers that wait, although the process has no descriptor left.
    pub(crate) fn turn_away(&mut self, refusal: &[u8]) {
        (self.sockets.iter()).for_each(|socket| self.spare.turn_away(socket, refusal));
    }
}
