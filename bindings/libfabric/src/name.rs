//! Endpoint names, which all have one length.
//!
//! A name is a compact worker address, or the socket address of an endpoint that listens: the byte
//! `SOCKET`, with which no worker address starts, and the address as text, padded with zeros.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr, ToSocketAddrs},
};

use ucrux::ucp::{Error, SetupError, WorkerAddress};

const SOCKET: u8 = 1;

#[derive(Clone)]
pub(crate) enum Name {
    Worker(WorkerAddress),
    Socket(SocketAddr),
}

impl Name {
    pub(crate) const LEN: usize = WorkerAddress::COMPACT_LEN;
    /// The source address of an endpoint that does not listen.
    pub(crate) const UNBOUND: Self =
        Self::Socket(SocketAddr::new(IpAddr::V4(Ipv4Addr::UNSPECIFIED), 0));

    pub(crate) fn from_bytes(bytes: &[u8]) -> Result<Self, SetupError> {
        let [SOCKET, text @ ..] = bytes else {
            return WorkerAddress::from_bytes(bytes).map(Self::Worker);
        };
        let text = String::from_utf8_lossy(text);
        let address = text.trim_end_matches('\0').parse();
        Ok(Self::Socket(address.or(Err(Error::InvalidAddress))?))
    }

    /// The name of the endpoint that listens at a host and a port number.
    pub(crate) fn resolve(host: &str, port: &str, numeric: bool) -> Option<Self> {
        let port: u16 = port.parse().ok()?;
        let address = match numeric {
            true => SocketAddr::new(host.parse().ok()?, port),
            false => (host, port).to_socket_addrs().ok()?.next()?,
        };
        Some(Self::Socket(address))
    }

    pub(crate) fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = match self {
            Self::Worker(address) => address.as_bytes().to_vec(),
            Self::Socket(address) => [&[SOCKET], address.to_string().as_bytes()].concat(),
        };
        bytes.resize(Self::LEN, 0);
        bytes
    }
}

/// Shows only the first word of a worker address, which identifies it, and none of its secrets.
impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ucrux://")?;
        match self {
            Self::Worker(it) => {
                (it.as_bytes()[..8].iter()).try_for_each(|it| write!(f, "{it:02x}"))
            }
            Self::Socket(address) => address.fmt(f),
        }
    }
}
