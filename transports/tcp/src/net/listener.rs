//! An interface's listening port.

use std::{
    net::{IpAddr, SocketAddr},
    os::fd::{AsFd, BorrowedFd},
};

use rustix::{
    io::Errno,
    net::{self, sockopt},
};
use ucrux_uct::{Error, SetupError};

use super::{
    descriptor::Descriptor,
    socket::{FLAGS, Socket},
};
use crate::settings::TcpSettings;

pub(crate) struct Listener {
    socket: Socket,
    pub(crate) address: SocketAddr,
}

impl Listener {
    /// Listens on the first of `ips` whose family the kernel has, and the first free port.
    pub(crate) fn open(ips: &[IpAddr], settings: &TcpSettings) -> Result<Self, SetupError> {
        let ports = settings.port_range.ports();
        let range = format!("{}-{}", ports.start(), ports.end());
        let on_port = |port| {
            let tries = ips
                .iter()
                .map(|&ip| Self::bind((ip, port).into(), settings));
            let mut tries = tries.filter(|it| !matches!(it, Err(Errno::AFNOSUPPORT)));
            tries.next().unwrap_or(Err(Errno::AFNOSUPPORT))
        };
        let is_taken = |outcome: &Result<_, _>| matches!(outcome, Err(Errno::ADDRINUSE));
        match ports.map(on_port).find(|it| !is_taken(it)) {
            Some(outcome) => outcome.map_err(|error| SetupError::os("listen on a TCP port", error)),
            None => Err(SetupError::new(
                Error::LimitReached,
                format_args!("every TCP port in {range} is in use; widen UCRUX_TCP_PORT_RANGE"),
            )),
        }
    }

    /// Accepted sockets inherit the options.
    fn bind(address: SocketAddr, settings: &TcpSettings) -> Result<Self, Errno> {
        let socket = Socket::new(address, settings)?;
        sockopt::set_socket_reuseaddr(&socket, true)?;
        if address.is_ipv6() {
            sockopt::set_ipv6_v6only(&socket, false)?;
        }
        net::bind(&socket, &address)?;
        net::listen(&socket, i32::MAX)?;
        let address = net::getsockname(&socket)?.try_into()?;
        Ok(Self { socket, address })
    }

    pub(crate) fn accept(&self) -> Result<Socket, Errno> {
        Descriptor::open(|| net::accept_with(self, FLAGS)).map(Socket)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
