//! Golden samples of `docs/wire-formats.md`. A release that changes one changes the version.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream},
};

use ucrux::ucp::{
    Access, EndpointOptions, Error, ListenerOptions, Memory, RegionOptions, WorkerAddress,
};
use ucrux_gtest::{Log, Progress};

use super::{
    fixture::{Duo, Node, only},
    mock::{HELLO, Mock, address_of, field, iface_of},
};

/// A worker with one interface, of a transport that this build lacks.
const ADDRESS: &[u8] =
    b"\xa4WORKER!\x28\x00\x07\0\0\0\x04\x00host\x00\x04\x00dev0\x0b\x00ui\x01\x03abc\x02\x00hi";

fn node() -> Node {
    Node::new(&only("shm", "memory"))
}

#[test]
fn worker_addresses() {
    let mut compact = b"\xc4WORKER!\x13\x02abchi\x81".to_vec();
    compact.resize(64, 0);
    for sample in [ADDRESS, &compact] {
        let address = WorkerAddress::from_bytes(sample).unwrap();
        assert_eq!(format!("{address:?}"), r#"WorkerAddress([Address("abc")])"#);
    }

    let named = WorkerAddress::from_bytes(ADDRESS).unwrap().to_string();
    assert_eq!(named, "worker 2152454b524f57 (process 7 on host)");

    let node = node();
    let (full, compact) = (node.address(), node.compact_address().unwrap());
    let iface = iface_of(&full, "memory");
    let (id, compact) = (&full.as_bytes()[1..8], compact.as_bytes());
    assert_eq!(full.as_bytes(), address_of(id, "memory", iface.as_bytes()));
    assert_eq!(compact[..8], [b"\xc4", id].concat());
    let body = &iface.as_bytes()[9..];
    assert_eq!(compact[8..], [b"\x33\x2dshm", body, &[0; 6]].concat());
}

#[test]
fn packed_keys() {
    const REGION: &[u8] = b"\x03\x00REGION!!\x00\x10\0\0\0\0\0\0\x40\0\0\0\0\0\0\0";
    let duo = Duo::new(&only("self", "memory"));
    let mut options = RegionOptions::from(Access::READ | Access::WRITE);
    (options.id, options.origin) = (Some(u64::from_le_bytes(*b"REGION!!")), 4096);
    let region = duo
        .receiver
        .context
        .register(Memory::new(64).unwrap(), options);
    let packed = region.as_ref().unwrap().pack_key();
    let (part, len) = (&packed[REGION.len() + 7..], packed.len() as u8);
    assert_eq!(
        packed,
        [b"r\x04", &[len, 0], REGION, b"\x00", &field(part)].concat()
    );
    assert!(part.starts_with(b"uk"));

    // With no transport's key in it, accesses are emulated.
    let key = duo
        .endpoint
        .unpack_key(&[b"r\x04\x1e\x00", REGION].concat())
        .unwrap();
    assert_eq!(
        (key.origin(), key.len(), key.access()),
        (4096, 64, options.access)
    );
    duo.endpoint.put_inject(b"x", key.at(4096)).unwrap();
    duo.flushed().unwrap();
}

#[test]
fn version_1_is_refused_by_name() {
    let duo = Duo::new(&only("self", "memory"));
    let mut compact = b"\xc1WORKER!\x0bui\x01\x03abc\x02\x00hi".to_vec();
    compact.resize(64, 0);
    let full = b"\xa1WORKER!\x01\x00\x04\x00dev0\x0b\x00ui\x01\x03abc\x02\x00hi";
    let key = b"r\x01\x03\x00REGION!!\x00\x10\0\0\0\0\0\0\x40\0\0\0\0\0\0\0\x00";
    for error in [
        WorkerAddress::from_bytes(full).unwrap_err(),
        WorkerAddress::from_bytes(&compact).unwrap_err(),
        duo.endpoint.unpack_key(key).unwrap_err(),
    ] {
        assert_eq!(error.kind(), Error::VersionMismatch);
        assert!(error.to_string().contains("has version 1"), "{error}");
    }
}

/// All that `socket` has once `len` bytes have come.
fn read(node: &Node, mut socket: &TcpStream, len: usize) -> Vec<u8> {
    socket.set_nonblocking(true).unwrap();
    let mut bytes = Vec::new();
    node.wait_until(|| {
        // It ends in `WouldBlock`, and keeps what it has read.
        let _ = socket.read_to_end(&mut bytes);
        bytes.len() >= len
    });
    bytes
}

fn greeting(wire_id: &[u8], token: &[u8], address: &[u8]) -> Vec<u8> {
    let body = [wire_id, &field(token)[..], address].concat();
    [b"ucrx\x04\x00", &field(&body)[..]].concat()
}

fn refusal(status: u8, reason: impl ToString) -> Vec<u8> {
    [
        b"ucrx\x04",
        &[status][..],
        &field(reason.to_string().as_bytes()),
    ]
    .concat()
}

/// The wire id at `at`, which is random but for its width and the index of a worker's first peer.
fn first_wire_id(bytes: &[u8], at: usize) -> &[u8; 8] {
    let id = bytes[at..].first_chunk().unwrap();
    let bits = u64::from_le_bytes(*id);
    assert!(bits.trailing_zeros() >= 22 && (1..1 << 47).contains(&bits));
    id
}

/// Checks that `socket` brings the greeting of `node` to its first peer.
fn assert_greets(node: &Node, socket: &TcpStream, token: &[u8]) {
    let expected = |wire_id: &[u8]| greeting(wire_id, token, node.address().as_bytes());
    let frame = read(node, socket, expected(&[0; 8]).len());
    assert_eq!(frame, expected(first_wire_id(&frame, 8)));
}

#[test]
fn a_clients_greeting() {
    let (node, server) = (node(), TcpListener::bind("127.0.0.1:0").unwrap());
    let mut options = EndpointOptions::default();
    options.token = b"open".to_vec();
    let _endpoint = node
        .connect_socket(server.local_addr().unwrap(), &options)
        .unwrap();
    assert_greets(&node, &server.accept().unwrap().0, b"open");
}

#[test]
fn a_listeners_answers() {
    let (node, requests) = (node(), Log::new());
    let mut options = ListenerOptions::default();
    options.token = b"open".to_vec();
    let listener = node
        .listen(([127, 0, 0, 1], 0).into(), &options, requests.sink())
        .unwrap();
    let greet = |frame: &[u8]| {
        let mut socket = TcpStream::connect(listener.address()).unwrap();
        socket.write_all(frame).unwrap();
        socket
    };
    let mock = Mock::new(&node);
    let socket = greet(&greeting(
        b"\x4d\0\0\0\0\0\0\0",
        b"open",
        mock.address().as_bytes(),
    ));
    let _client = node.wait_for(|| requests.take().pop()).accept().unwrap();
    assert_greets(&node, &socket, b"");

    let sample = [
        b"ucrx\x04\x00\x36\x00\x4d\0\0\0\0\0\0\0\x04\x00open",
        ADDRESS,
    ]
    .concat();
    let socket = greet(&sample);
    let error = node
        .wait_for(|| requests.take().pop())
        .accept()
        .unwrap_err();
    assert_eq!(error.kind(), Error::Unreachable);
    assert_eq!(read(&node, &socket, 8), refusal(2, error));
    let socket = greet(&greeting(&[1; 8], b"shut", ADDRESS));
    assert_eq!(read(&node, &socket, 8), refusal(1, Error::Rejected));
    let socket = greet(b"ucrx\x01\x00\x00\x00");
    assert_eq!(read(&node, &socket, 8), refusal(3, Error::VersionMismatch));
}

#[test]
fn the_wire_up_packet() {
    let node = node();
    let mock = Mock::new(&node);
    let _endpoint = node.connect(&mock.address()).unwrap();
    let hello = mock.next(&node, HELLO);
    let alias = hello[56..].first_chunk().unwrap();
    assert_eq!(u64::from_le_bytes(*alias) >> 47, 1);
    let state: [&[u8; 8]; 8] = [
        b"\0\0\0\0\x04\0\0\0", // The shared connection, and the version.
        b"\0\0\0\0\0\0\0\0",   // The receiver's wire id is not known yet.
        first_wire_id(&hello, 16),
        b"\x01\0\0\0\0\0\0\0",   // Its first attempt, and it has heard of none.
        b"\x01\0\0\0\0\0\0\x10", // It has an endpoint, and MAX_UNMATCHED.
        b"\0\0\x10\0\0\0\0\0",   // EAGER_WINDOW
        b"\0\0\0\x80\0\0\0\0",   // AM_MAX_SIZE
        alias,
    ];
    let expected = [
        state.map(|word| &word[..]).concat(),
        field(node.address().as_bytes()),
    ];
    assert_eq!(hello, expected.concat());
}
