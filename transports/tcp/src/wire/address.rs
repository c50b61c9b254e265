//! The transport's part of an interface's address.

use std::net::{IpAddr, SocketAddr};

use ucrux_uct::{Error, SetupError, transport::Reader};
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U16, U64},
    transmute,
};

use super::{OtherVersion, VERSION};

pub(crate) const MAX_CANDIDATES: usize = 16;

const IPV6: u8 = 1;
const DETOUR: u8 = 2;

/// What follows an address's version. The candidates come next.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct AddressHeader {
    identity: U64,
    secret: U64,
    stack: U64,
    candidates: u8,
}

/// The start of a candidate. Its IP address comes next, in 4 or 16 bytes.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct CandidateHeader {
    flags: u8,
    port: U16,
}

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
        let header = AddressHeader {
            identity: self.identity.into(),
            secret: self.secret.into(),
            stack: self.stack.into(),
            candidates: self.candidates.len() as u8,
        };
        bytes.extend(header.as_bytes());
        for &Candidate { socket, is_detour } in &self.candidates {
            let header = CandidateHeader {
                flags: u8::from(socket.is_ipv6()) * IPV6 + u8::from(is_detour) * DETOUR,
                port: socket.port().into(),
            };
            bytes.extend(header.as_bytes());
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
        let header: AddressHeader = transmute!(reader.array::<{ size_of::<AddressHeader>() }>()?);
        let count = usize::from(header.candidates);
        if !(1..=MAX_CANDIDATES).contains(&count) {
            let problem = format!("lists {count} IP addresses, not 1 to {MAX_CANDIDATES}");
            return Err(reader.invalid(problem));
        }
        let candidates = (0..count).map(|_| decode_candidate(&mut reader));
        let candidates = candidates.collect::<Result<_, _>>()?;
        reader.finish()?;
        Ok(Self {
            identity: header.identity.get(),
            secret: header.secret.get(),
            stack: header.stack.get(),
            candidates,
        })
    }
}

fn decode_candidate(reader: &mut Reader<'_>) -> Result<Candidate, SetupError> {
    let header: CandidateHeader = transmute!(reader.array::<{ size_of::<CandidateHeader>() }>()?);
    let (flags, port) = (header.flags, header.port.get());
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
