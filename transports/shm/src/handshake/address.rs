//! Where an interface listens, and who can get there.

use std::path::{Path, PathBuf};

use rustix::net::SocketAddrUnix;
use ucrux_ucs::sys::{boot_id, namespace_id, random_secret};
use ucrux_uct::{Error, SetupError, transport::Reader};

use super::user::{User, Users};

/// Stands for a host or namespace that `/proc` does not reveal. Connecting then decides.
const UNKNOWN: u64 = 0;

/// What decides which sockets this process can reach.
#[derive(Clone, Debug)]
pub(crate) struct Locale {
    boot: u64,
    network_namespace: u64,
    socket_dir: Option<PathBuf>,
    users: Users,
}

impl Locale {
    pub(crate) fn here(socket_dir: &str) -> Result<Self, SetupError> {
        // An absolute path keeps working after the program changes directory.
        let socket_dir = (!socket_dir.is_empty()).then(|| std::path::absolute(socket_dir));
        let unresolved = |error| SetupError::os("resolve SHM_SOCKET_DIR", error);
        Ok(Self {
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
    pub(crate) fn listener_of(&self, peer: &IfaceAddress) -> Option<User> {
        peer.owner.map(|owner| self.users.seen_here(owner))
    }

    /// The socket of the interface at `peer`, or why it is out of reach.
    pub(crate) fn route_to(&self, peer: &IfaceAddress) -> Result<SocketAddrUnix, SetupError> {
        let differ = |ours, theirs| ours != theirs && ours != UNKNOWN && theirs != UNKNOWN;
        let unreachable = |reason| Err(SetupError::new(Error::Unreachable, reason));
        if differ(self.boot, peer.boot) {
            return unreachable("shm cannot reach a peer on another host; use a network transport");
        }
        if peer.in_directory {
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
#[derive(Clone, Copy)]
pub(crate) struct IfaceAddress {
    boot: u64,
    network_namespace: u64,
    /// Its user, as the parent of its user namespace knows that. Version 1 does not say.
    owner: Option<u32>,
    /// Names the socket, so anybody on the host can see it.
    pub(crate) name: u64,
    /// Proves that a caller was given the address.
    pub(crate) secret: u64,
    in_directory: bool,
}

impl IfaceAddress {
    pub(crate) fn generate(locale: &Locale) -> Result<Self, SetupError> {
        Ok(Self {
            boot: locale.boot,
            network_namespace: locale.network_namespace,
            owner: Some(locale.users.own()),
            name: random_secret()?,
            secret: random_secret()?,
            in_directory: locale.socket_dir.is_some(),
        })
    }

    pub(crate) fn pack(&self, out: &mut Vec<u8>) {
        out.extend(self.owner.iter().flat_map(|owner| owner.to_le_bytes()));
        let words = [self.boot, self.network_namespace, self.name, self.secret];
        out.extend(words.iter().flat_map(|word| word.to_le_bytes()));
        out.push(self.in_directory.into());
    }

    pub(crate) fn unpack(mut bytes: Reader<'_>) -> Result<Self, SetupError> {
        let address = Self {
            owner: (bytes.version() > 1).then(|| bytes.u32()).transpose()?,
            boot: bytes.u64()?,
            network_namespace: bytes.u64()?,
            name: bytes.u64()?,
            secret: bytes.u64()?,
            in_directory: match bytes.u8()? {
                flag @ (0 | 1) => flag == 1,
                _ => return Err(bytes.invalid("names an unknown kind of socket")),
            },
        };
        bytes.finish().map(|()| address)
    }
}

#[test]
fn version_two_keeps_its_bytes() {
    let address = IfaceAddress {
        owner: Some(0x55),
        boot: 0x11,
        network_namespace: 0x22,
        name: 0x33,
        secret: 0x44,
        in_directory: true,
    };
    let mut bytes = Vec::new();
    address.pack(&mut bytes);
    let words = [0x11, 0x22, 0x33, 0x44].map(u64::to_le_bytes);
    assert_eq!(
        bytes,
        [&[0x55, 0, 0, 0], words.as_flattened(), &[1]].concat()
    );
    assert_eq!(socket_name(address.name), "ucrux-shm-0000000000000033");
}
