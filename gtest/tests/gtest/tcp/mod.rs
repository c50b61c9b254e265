//! The transport `tcp`. Addresses other than loopback are used only inside `namespaces`.

mod connecting;
mod delivery;
mod listeners;
pub(crate) mod namespaces;
mod network;
mod strangers;
mod traffic;

use std::{net::SocketAddr, time::Duration};

use ucrux::uct::Address;
use ucrux_gtest::{Entity, Target};

/// The shortest liveness deadline, and the setting for it.
const PEER_TIMEOUT: Duration = Duration::from_secs(3);

fn impatient(target: &Target) -> Target {
    target.with("TCP_PEER_TIMEOUT", PEER_TIMEOUT.as_secs())
}

/// Many cases close an interface whose peer, on the same thread, cannot read meanwhile.
fn on(device: &str) -> Target {
    Target::new("tcp", device).with("TCP_LINGER", "200ms")
}

conformance!(over_loopback: on("lo"));
conformance!(between_namespaces: namespaces::across_the_link());

/// Where the fields of an address lie, as `docs/wire-formats.md` gives them.
const VERSION_AT: usize = 9;
const IDENTITY_AT: usize = 11;
const SECRET_AT: usize = 19;
const PORT_AT: usize = 37;

fn field<const N: usize>(entity: &Entity, at: usize) -> [u8; N] {
    *entity.iface.address().as_bytes()[at..]
        .first_chunk()
        .unwrap()
}

fn port(entity: &Entity) -> u16 {
    u16::from_le_bytes(field(entity, PORT_AT))
}

fn loopback(entity: &Entity) -> SocketAddr {
    ([127, 0, 0, 1], port(entity)).into()
}

/// The entity's address with the field at `at` replaced.
fn altered(entity: &Entity, at: usize, field: &[u8]) -> Address {
    let mut bytes = entity.iface.address().as_bytes().to_vec();
    bytes[at..at + field.len()].copy_from_slice(field);
    Address::from_bytes(&bytes).unwrap()
}

/// Two entities, of which the first has the lower identity and so chooses their socket.
fn ranked(mut entities: [Entity; 2]) -> [Entity; 2] {
    entities.sort_by_key(|entity| u64::from_le_bytes(field(entity, IDENTITY_AT)));
    entities
}
