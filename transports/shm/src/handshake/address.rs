//! Where an interface listens, and who can get there.

use std::{
    os::fd::AsFd,
    path::{Path, PathBuf},
};

use rustix::{io::Errno, net::SocketAddrUnix};
use ucrux_ucs::sys::{boot_id, namespace_id, random_secret};
use ucrux_uct::{Error, SetupError, transport::Reader};

use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::user::{User, Users};
use crate::memory::{Identity, proc_link};

/// Stands for a host or namespace that `/proc` does not reveal. Connecting then decides.
const UNKNOWN: u64 = 0;
/// The flags at the start of an address.
const SHORT: u8 = 1;
const IN_DIRECTORY: u8 = 2;
/// Above its flag, a short address has a process id, a descriptor, and the low bits of the name.
const SHORT_LEN: usize = 10;
const PID_BITS: u32 = 22;
const DESCRIPTOR_BITS: u32 = 20;
const SHORT_NAME: u64 = (1 << (8 * SHORT_LEN as u32 - 1 - PID_BITS - DESCRIPTOR_BITS)) - 1;

/// What decides which interfaces this process can reach.
#[derive(Clone, Debug)]
pub(crate) struct Locale {
    boot: u64,
    network_namespace: u64,
    pub(crate) pid_namespace: u64,
    /// Whether to open peers' files through `/proc`, and let them do the same.
    pub(crate) uses_proc_link: bool,
    socket_dir: Option<PathBuf>,
    users: Users,
}

impl Locale {
    pub(crate) fn here(socket_dir: &str, uses_proc_link: bool) -> Result<Self, SetupError> {
        // An absolute path keeps working after the program changes directory.
        let socket_dir = (!socket_dir.is_empty()).then(|| std::path::absolute(socket_dir));
        let unresolved = |error| SetupError::os("resolve SHM_SOCKET_DIR", error);
        let pid_namespace = namespace_id("pid").unwrap_or(UNKNOWN);
        Ok(Self {
            pid_namespace,
            uses_proc_link: uses_proc_link && pid_namespace != UNKNOWN,
            boot: boot_id().unwrap_or(UNKNOWN),
            network_namespace: namespace_id("net").unwrap_or(UNKNOWN),
            socket_dir: socket_dir.transpose().map_err(unresolved)?,
            users: Users::here(),
        })
    }

    pub(super) fn socket_dir(&self) -> Option<&Path> {
        self.socket_dir.as_deref()
    }

    pub(super) fn socket_file(&self, address: &IfaceAddress) -> Option<PathBuf> {
        let (prefix, name) = (file_prefix(address.boot), address.name);
        Some(self.socket_dir()?.join(format!("{prefix}{name:016x}")))
    }

    /// How the names of this kernel's socket files start. Those of another kernel that shares the
    /// directory look dead from here, whether they are or not.
    pub(super) fn own_file_prefix(&self) -> Option<String> {
        (self.boot != UNKNOWN).then(|| file_prefix(self.boot))
    }

    /// Whom this process may find listening at `peer`'s socket.
    pub(crate) fn listener_of(&self, peer: &IfaceAddress) -> User {
        self.users.seen_here(peer.owner)
    }

    /// Reads an address. The rest of a short one is in the segment that it leads to.
    pub(crate) fn resolve(&self, mut bytes: Reader<'_>) -> Result<IfaceAddress, SetupError> {
        let first = bytes.u8()?;
        if first & SHORT == 0 {
            return IfaceAddress::unpack(first, bytes);
        }
        let rest = bytes.bytes(SHORT_LEN - 1)?.iter().rev();
        let short = rest
            .chain([&first])
            .fold(0, |high, &byte| high << 8 | u128::from(byte))
            >> 1;
        bytes.finish()?;
        let field = |from: u32, bits: u32| (short >> from) as u32 & ((1 << bits) - 1);
        let link = (field(0, PID_BITS), field(PID_BITS, DESCRIPTOR_BITS));
        let is_wanted = |name| name & SHORT_NAME == (short >> (PID_BITS + DESCRIPTOR_BITS)) as u64;
        let segment = match self.uses_proc_link {
            true => proc_link::open_segment(link, self.pid_namespace, is_wanted),
            false => Err(Errno::ACCESS),
        };
        match segment {
            Ok(segment) => {
                let address = Identity::read(segment.as_fd())?.address;
                address
                    .is_possible()
                    .then_some(address)
                    .ok_or_else(|| Error::Protocol.into())
            }
            Err(error @ (Errno::MFILE | Errno::NFILE)) => {
                Err(SetupError::os("connect over shm", error))
            }
            Err(_) => {
                let message = "/proc does not lead to the peer's short shm address; the peer is gone, \
                               or on another host, or in a container; use its full address";
                Err(SetupError::new(Error::Unreachable, message))
            }
        }
    }

    /// The socket of the interface at `peer`, or why it is out of reach.
    pub(crate) fn route_to(&self, peer: &IfaceAddress) -> Result<SocketAddrUnix, SetupError> {
        let differ = |ours, theirs| ours != theirs && ours != UNKNOWN && theirs != UNKNOWN;
        let unreachable = |reason| Err(SetupError::new(Error::Unreachable, reason));
        if differ(self.boot, peer.boot) {
            return unreachable("shm cannot reach a peer on another host; use a network transport");
        }
        if peer.in_directory != 0 {
            let Some(file) = self.socket_file(peer) else {
                return unreachable(
                    "the peer's shm socket is in a directory; set SHM_SOCKET_DIR to it here too",
                );
            };
            return file_address(&file);
        }
        if differ(self.network_namespace, peer.network_namespace) {
            return unreachable(
                "the peer is in another network namespace; \
                 set SHM_SOCKET_DIR on both sides to a directory that they share",
            );
        }
        let address = SocketAddrUnix::new_abstract_name(socket_name(peer.name).as_bytes());
        Ok(address.expect("the name is short"))
    }
}

fn socket_name(name: u64) -> String {
    format!("ucrux-shm-{name:016x}")
}

fn file_prefix(boot: u64) -> String {
    format!("ucrux-{:08x}-", boot as u32)
}

pub(super) fn file_address(file: &Path) -> Result<SocketAddrUnix, SetupError> {
    SocketAddrUnix::new(file).map_err(|_| {
        let message = format!("{file:?} is too long for a socket; choose a shorter SHM_SOCKET_DIR");
        SetupError::new(Error::InvalidArgument, message)
    })
}

/// The transport's part of an interface address.
#[derive(Clone, Copy, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct IfaceAddress {
    boot: u64,
    network_namespace: u64,
    /// Names the socket and the segment, so anybody on the host can see it. It has 63 bits.
    pub(crate) name: u64,
    /// Proves that a sender was given the address.
    pub(crate) secret: u64,
    /// Its user, as the parent of its user namespace knows that.
    owner: u32,
    /// Its process, or zero if peers are to call; and the descriptor of its segment there.
    pub(crate) pid: u32,
    pub(crate) segment: u32,
    in_directory: u32,
}

impl IfaceAddress {
    /// All but the segment's descriptor.
    pub(crate) fn generate(locale: &Locale) -> Result<Self, SetupError> {
        Ok(Self {
            boot: locale.boot,
            network_namespace: locale.network_namespace,
            name: random_secret()? >> 1,
            secret: random_secret()?,
            owner: locale.users.own(),
            pid: if locale.uses_proc_link {
                std::process::id()
            } else {
                0
            },
            segment: 0,
            in_directory: locale.socket_dir.is_some().into(),
        })
    }

    pub(crate) fn pack(&self, out: &mut Vec<u8>) {
        out.push(self.in_directory as u8 * IN_DIRECTORY);
        out.extend(
            [self.owner, self.pid, self.segment]
                .iter()
                .flat_map(|it| it.to_le_bytes()),
        );
        let words = [self.boot, self.network_namespace, self.name, self.secret];
        out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
    }

    /// A form that serves only the peers which can open the segment through `/proc`.
    pub(crate) fn pack_short(&self, out: &mut Vec<u8>) {
        if self.pid == 0 || self.segment >> DESCRIPTOR_BITS != 0 {
            return self.pack(out);
        }
        let high = u128::from(self.name & SHORT_NAME) << DESCRIPTOR_BITS | u128::from(self.segment);
        let short = (high << PID_BITS | u128::from(self.pid)) << 1 | u128::from(SHORT);
        out.extend(&short.to_le_bytes()[..SHORT_LEN]);
    }

    fn unpack(flags: u8, mut bytes: Reader<'_>) -> Result<Self, SetupError> {
        let address = Self {
            owner: bytes.u32()?,
            pid: bytes.u32()?,
            segment: bytes.u32()?,
            boot: bytes.u64()?,
            network_namespace: bytes.u64()?,
            name: bytes.u64()?,
            secret: bytes.u64()?,
            in_directory: (flags / IN_DIRECTORY).into(),
        };
        if !address.is_possible() {
            return Err(bytes.invalid("names no possible socket"));
        }
        bytes.finish().map(|()| address)
    }

    fn is_possible(&self) -> bool {
        self.in_directory <= 1 && self.name >> 63 == 0
    }
}

#[test]
fn the_bytes_are_as_documented() {
    let address = IfaceAddress {
        owner: 0x55,
        pid: 0x66,
        segment: 4,
        boot: 0x11,
        network_namespace: 0x22,
        name: 0x33,
        secret: 0x44,
        in_directory: 1,
    };
    let [mut full, mut short] = [const { Vec::new() }; 2];
    address.pack(&mut full);
    address.pack_short(&mut short);
    let start = [0x55, 0x66, 4].map(u32::to_le_bytes);
    let words = [0x11, 0x22, 0x33, 0x44].map(u64::to_le_bytes);
    assert_eq!(
        full,
        [&[2], start.as_flattened(), words.as_flattened()].concat()
    );
    assert_eq!(short, [0xcd, 0, 0, 2, 0, 0x98, 1, 0, 0, 0]);
    assert_eq!(socket_name(address.name), "ucrux-shm-0000000000000033");
}
