//! Golden addresses and keys of each transport, in its newest format.
//!
//! A sample's fields are in hexadecimal, and a `*` marks those that differ between runs. What this
//! release writes must agree with the other fields, and it must read the whole sample. Nothing
//! connects to one. The transports' own tests hold the order of the marked fields, and the
//! handshakes.

use ucrux::uct::{Access, Address, Error};
use ucrux_gtest::{Entity, Target};
use ucrux_ib::testing::Internals;

/// softnic's InfiniBand port: LID, GID, partition, segment size, MTU with GID type, and host.
const PORT: &str = "*3412 fe80000000000000 *0002c90300001234 ffff 7f00 14 *1100000000000000";
const PORT_VERSION_1: &str = "3412 fe80000000000000 0002c90300001234 ff7f 8000 1400";
const PROCESS: &str = "*00000000 *0000000000000000";

/// Each byte of the envelope around `body`, and whether it is the same in every run.
fn sample(kind: u8, transport: &str, version: u8, body: &str) -> Vec<(u8, bool)> {
    let mut fields = Vec::new();
    for field in body.split_whitespace() {
        let digits = field.trim_start_matches('*');
        let byte = |at| u8::from_str_radix(&digits[at..at + 2], 16).unwrap();
        fields.extend(
            (0..digits.len())
                .step_by(2)
                .map(|at| (byte(at), digits == field)),
        );
    }
    let (head, len) = (
        [b'u', kind, version, transport.len() as u8],
        [fields.len() as u8, 0],
    );
    let head = head.into_iter().chain(transport.bytes()).chain(len);
    head.map(|byte| (byte, true)).chain(fields).collect()
}

/// Checks what was `written` against a sample, and returns that.
#[track_caller]
fn compare(written: &[u8], kind: u8, entity: &Entity, body: &str) -> Vec<u8> {
    let transport = entity.md.transport();
    let sample = sample(
        kind,
        transport,
        match transport {
            "shm" => 3,
            "dc_mlx5" | "rc_mlx5" | "rc_verbs" => 3,
            _ => 1,
        },
        body,
    );
    let agrees = |(&byte, &(golden, is_fixed)): (&u8, &(u8, bool))| byte == golden || !is_fixed;
    let all_agree = written.iter().zip(&sample).all(agrees);
    assert!(all_agree && written.len() == sample.len(), "{written:02x?}");
    sample.into_iter().map(|(byte, _)| byte).collect()
}

/// A sample of another host is read to its end before it is found `Unreachable`.
#[track_caller]
fn check(target: Target, address: &str, reach: Result<(), Error>, key: &str) -> Entity {
    let entity = target.entity();
    let address = compare(entity.iface.address().as_bytes(), b'i', &entity, address);
    let reached = entity
        .iface
        .check_reachable(&Address::from_bytes(&address).unwrap());
    assert_eq!(reached.map_err(|error| error.kind()), reach);

    let region = entity.md.allocate(300, Access::READ_WRITE_ATOMIC).unwrap();
    let key = format!("*0010000000000000 2c01000000000000 07 00 01 {key}");
    let key = compare(&region.pack_key(), b'k', &entity, &key);
    let key = entity.md.unpack_key(&key).unwrap();
    assert_eq!(
        (key.address(), key.len(), key.access()),
        (4096, 300, region.access())
    );
    entity
}

fn on_softnic(transport: &str) -> Target {
    Target::new(transport, "softnic0:1")
        .with("SOFTNIC_LINK_LAYER", "ib")
        .with("IB_SEG_SIZE", "8k")
}

#[test]
fn shm() {
    let process = "00 *e8030000 *66000000 *04000000";
    let rest = "*1100000000000000 *2200000000000000 *3300000000000000 *4400000000000000";
    let (address, key) = (
        format!("{process} {rest}"),
        "*0000000000000000 *5500000000000000",
    );
    let entity = check(
        Target::new("shm", "memory"),
        &address,
        Err(Error::Unreachable),
        key,
    );

    let older: Vec<_> = sample(b'i', "shm", 2, &format!("*e8030000 {rest} 00"))
        .iter()
        .map(|it| it.0)
        .collect();
    let error = entity
        .iface
        .check_reachable(&Address::from_bytes(&older).unwrap())
        .unwrap_err();
    assert_eq!(error.kind(), Error::VersionMismatch);
    assert!(
        error.to_string().contains("has format version 2"),
        "{error}"
    );
}

#[test]
fn tcp() {
    let address = "0200 *1100000000000000 *2200000000000000 *3300000000000000 01 00 *581b 7f000001";
    let key = "0000000000000000 *5500000000000000";
    check(
        Target::new("tcp", "lo"),
        address,
        Err(Error::Unreachable),
        key,
    );
}

#[test]
fn dc_mlx5() {
    let address = format!("{PORT} *563412 *1100000000000000");
    check(on_softnic("dc_mlx5"), &address, Ok(()), "*55000000");
}

#[test]
fn the_first_version_of_an_rdma_address_is_refused() {
    for (transport, rest) in [("dc_mlx5", "563412"), ("rc_mlx5", ""), ("rc_verbs", "")] {
        let body = format!("{PORT_VERSION_1} {rest} 1100000000000000");
        let (bytes, _): (Vec<_>, Vec<_>) = sample(b'i', transport, 1, &body).into_iter().unzip();
        let (entity, address) = (
            on_softnic(transport).entity(),
            Address::from_bytes(&bytes).unwrap(),
        );
        let error = entity.iface.check_reachable(&address).unwrap_err();
        assert_eq!(error.kind(), Error::VersionMismatch);
    }
}

#[test]
fn rc_mlx5_and_rc_verbs() {
    for transport in ["rc_mlx5", "rc_verbs"] {
        let address = format!("{PORT} *1100000000000000");
        let entity = check(on_softnic(transport), &address, Ok(()), "*55000000");
        let (endpoint, address) = entity.iface.create_endpoint().unwrap();
        let (written, golden) = (
            address.as_bytes(),
            format!("{PORT} *563412 00 *abcdef 00 10 {PROCESS}"),
        );
        Address::from_bytes(&compare(written, b'e', &entity, &golden)).unwrap();

        let word = |from_end: usize| {
            u32::from_le_bytes(*written[written.len() - from_end..].first_chunk().unwrap())
        };
        assert_eq!(word(12), std::process::id());
        if transport == "rc_mlx5" {
            assert_eq!(
                word(21),
                Internals(&entity.iface).queue(&endpoint).unwrap().qpn
            );
        }
    }
}
