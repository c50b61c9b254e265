//! The transport's part of an interface's address.

use std::net::{IpAddr, SocketAddr};

use ucrux_uct::{Error, SetupError, transport::Reader};

use super::{OtherVersion, VERSION};

pub(crate) const MAX_CANDIDATES: usize = 16;

const IPV6: u8 = 1;
const DETOUR: u8 = 2;

/// A place where an interface may be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Candidate {
    pub(crate) socket: SocketAddr,
    /// It belongs to another device than the one that the interface was opened on.
    pub(crate) is_detour: bool,
}

#[derive(Clone, PartialEq, Eq)]
pub(crate) struct IfaceAddress {
    /// Tells this interface from all others, its predecessors on the same port included.
    pub(crate) identity: u64,
    /// What a peer must present to connect.
    pub(crate) secret: u64,
    /// Equal for interfaces that share a loopback device.
    pub(crate) stack: u64,
    pub(crate) candidates: Vec<Candidate>,
}

impl IfaceAddress {
    pub(crate) fn encode(&self, bytes: &mut Vec<u8>) {
        bytes.extend(VERSION.to_le_bytes());
        for word in [self.identity, self.secret, self.stack] {
            bytes.extend(word.to_le_bytes());
        }
        bytes.push(self.candidates.len() as u8);
        for &Candidate { socket, is_detour } in &self.candidates {
            bytes.push(u8::from(socket.is_ipv6()) * IPV6 + u8::from(is_detour) * DETOUR);
            bytes.extend(socket.port().to_le_bytes());
            match socket.ip() {
                IpAddr::V4(ip) => bytes.extend(ip.octets()),
                IpAddr::V6(ip) => bytes.extend(ip.octets()),
            }
        }
    }

    pub(crate) fn decode(mut reader: Reader<'_>) -> Result<Self, SetupError> {
        let version = reader.u16()?;
        if version != VERSION {
            return Err(SetupError::new(
                Error::VersionMismatch,
                OtherVersion(version),
            ));
        }
        let (identity, secret, stack) = (reader.u64()?, reader.u64()?, reader.u64()?);
        let count = usize::from(reader.u8()?);
        if !(1..=MAX_CANDIDATES).contains(&count) {
            let problem = format!("lists {count} IP addresses, not 1 to {MAX_CANDIDATES}");
            return Err(reader.invalid(problem));
        }
        let candidates = (0..count).map(|_| decode_candidate(&mut reader));
        let candidates = candidates.collect::<Result<_, _>>()?;
        reader.finish()?;
        Ok(Self {
            identity,
            secret,
            stack,
            candidates,
        })
    }
}

fn decode_candidate(reader: &mut Reader<'_>) -> Result<Candidate, SetupError> {
    let (flags, port) = (reader.u8()?, reader.u16()?);
    let ip = match flags & !DETOUR {
        0 => IpAddr::from(reader.array::<4>()?),
        IPV6 => IpAddr::from(reader.array::<16>()?),
        _ => return Err(reader.invalid("has an IP address of no known kind")),
    };
    let (ip, is_detour) = (ip.to_canonical(), flags & DETOUR != 0);
    let socket = SocketAddr::new(ip, port);
    if port == 0 || ip.is_unspecified() || ip.is_multicast() {
        return Err(reader.invalid(format_args!("names {socket}, where nothing can listen")));
    }
    Ok(Candidate { socket, is_detour })
}
