//! Plain sockets on the port, and in a peer's place. They speak `docs/wire-formats.md`.

use std::{
    io::{ErrorKind, Read, Write},
    net::{TcpListener, TcpStream},
};

use ucrux::uct::{Access, AmId, EndpointState, Error};
use ucrux_gtest::{Entity, Progress, Stream, Target, allocations};

use super::{IDENTITY_AT, PORT_AT, SECRET_AT, VERSION_AT, altered, field, impatient, loopback, on};

mod case {
    ucrux_gtest::cases!(super::on("lo"), super:
        rubbish_and_wrong_secrets, silence_is_bounded, other_version_in_an_address,
        other_version_calling, other_version_answering, late_hello_is_repeated, documented_message,
        bad_frames, unread_answers_are_bounded,
    );
}

const REFUSAL: &[u8; 24] = b"ucrx\x02\0\x03\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

/// From the lowest identity, which makes the choice of socket the caller's.
fn hello(secret: [u8; 8]) -> Vec<u8> {
    [&b"ucrx\x02\0\x01\0"[..], &[0; 8], &secret].concat()
}

fn call(entity: &Entity, bytes: &[u8]) -> TcpStream {
    let mut socket = TcpStream::connect(loopback(entity)).unwrap();
    socket.write_all(bytes).unwrap();
    socket.set_nonblocking(true).unwrap();
    socket
}

fn call_as_peer(entity: &Entity, frames: &[u8]) -> TcpStream {
    call(entity, &[&hello(field(entity, SECRET_AT)), frames].concat())
}

/// Progresses until the entity hangs up, and returns what it said.
#[track_caller]
fn until_hang_up(entity: &Entity, mut socket: TcpStream) -> Vec<u8> {
    let mut said = Vec::new();
    entity.wait_until(|| {
        let read = socket.read_to_end(&mut said);
        !read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock)
    });
    said
}

/// A listener, and an endpoint that takes it for `peer`.
fn impostor(entity: &Entity, peer: &Entity) -> (TcpListener, ucrux::uct::Endpoint) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    listener.set_nonblocking(true).unwrap();
    let port = listener.local_addr().unwrap().port();
    let address = altered(peer, PORT_AT, &port.to_le_bytes());
    (listener, entity.iface.connect(&address).unwrap())
}

fn rubbish_and_wrong_secrets(target: &Target) {
    let pair = target.pair();
    let server = &*pair.receiver;
    let rubbish = || call(server, b"GET / HTTP/1.1\r\n\r\n");
    assert_eq!(until_hang_up(server, rubbish()), []);
    assert_eq!(until_hang_up(server, call(server, &hello([7; 8]))), REFUSAL);
    drop(call(server, b"ucr"));
    server.wait_until(|| server.counter("strangers_dropped") == 3);

    let _crowd: Vec<_> = (0..50).map(|_| rubbish()).collect();
    // The process-wide table of descriptors may have to grow.
    assert!(allocations(|| server.settle()) <= 1);
    server.wait_until(|| server.counter("strangers_dropped") == 53);
    assert_eq!(server.counter("buffers_in_use"), 0);
    pair.assert_healthy();
}

fn silence_is_bounded(target: &Target) {
    let (server, client) = (impatient(target).entity(), target.entity());
    let _crowd: Vec<_> = (0..200).map(|_| call(&server, b"")).collect();
    let (stream, endpoint) = (Stream::to(&server, 0), client.connect(&server));
    endpoint
        .pending_add(&stream.request(Result::unwrap))
        .unwrap();
    (&server, &client).wait_until(|| {
        assert!(server.counter("handshakes") <= 129);
        stream.received() == 1
    });
    assert!(server.counter("strangers_dropped") >= 72);
    assert_eq!(server.counter("buffers_in_use"), 0);
    server.wait_until(|| server.counter("strangers_dropped") == 200);
}

fn other_version_in_an_address(target: &Target) {
    let entity = target.entity();
    let address = altered(&entity, VERSION_AT, &[9, 0]);
    let error = entity.iface.connect(&address).unwrap_err();
    assert_eq!(error.kind(), Error::VersionMismatch);
    let text = error.to_string();
    assert!(
        text.contains("version 9") && text.contains("version 2"),
        "{text}"
    );
}

fn other_version_calling(target: &Target) {
    let server = target.entity();
    assert_eq!(
        until_hang_up(&server, call(&server, b"ucrx\x09\0")),
        REFUSAL
    );
    assert_eq!(server.counter("version_mismatches"), 1);
}

fn other_version_answering(target: &Target) {
    let client = target.entity();
    let (listener, endpoint) = impostor(&client, &target.entity());
    let (mut socket, _) = client.wait_for(|| listener.accept().ok());
    socket.write_all(b"ucrx\x09\0").unwrap();
    client.wait_until(|| endpoint.state() == EndpointState::Failed(Error::VersionMismatch));
}

/// A hang-up is what a caller gets whose hello came late. A wrong welcome is final.
fn late_hello_is_repeated(target: &Target) {
    let (client, peer) = (target.entity(), target.entity());
    let (listener, endpoint) = impostor(&client, &peer);
    drop(client.wait_for(|| listener.accept().ok()));
    let (mut socket, _) = client.wait_for(|| listener.accept().ok());
    let mut identity: [u8; 8] = field(&peer, IDENTITY_AT);
    identity[0] ^= 1;
    let welcome = [&b"ucrx\x02\0\x02\0"[..], &identity, &[0; 8]].concat();
    socket.write_all(&welcome).unwrap();
    client.wait_until(|| endpoint.state() == EndpointState::Failed(Error::Unreachable));
}

fn documented_message(target: &Target) {
    let server = target.entity();
    let messages = server.record(AmId::new(5));
    let socket = call_as_peer(&server, b"\x01\x05\x02\0hi\x09\0\0\0");
    server.wait_until(|| !messages.is_empty());
    assert_eq!(messages.take(), [b"hi"]);

    let welcome = [
        &b"ucrx\x02\0\x02\0"[..],
        &field::<8>(&server, IDENTITY_AT),
        &[0; 8],
    ]
    .concat();
    let (ping, one) = (b"\x0b\0\0\0", &1_u64.to_le_bytes());
    let expected = [
        &welcome[..],
        ping,
        b"\x0a\0\x08\0",
        one,
        b"\x0c\0\x08\0",
        one,
    ]
    .concat();
    drop(server);
    assert_eq!(until_hang_up(&target.entity(), socket), expected);
}

fn bad_frames(target: &Target) {
    let pair = target.pair();
    let oversized_put = [&b"\x02\0\x28\0"[..], &[0; 32], &(1_u64 << 31).to_le_bytes()].concat();
    for frames in [
        &b"\xee\0\0\0"[..],
        b"\x01\x20\0\0",
        b"\x01\0\xff\xff",
        b"\x05\0\x01\0x",
        b"\x0c\0\x08\0\x01\0\0\0\0\0\0\0",
        &oversized_put,
    ] {
        until_hang_up(&pair.receiver, call_as_peer(&pair.receiver, frames));
    }
    pair.settle();
    pair.assert_healthy();
}

/// A peer that asks without reading is dropped, rather than queued for without end.
fn unread_answers_are_bounded(target: &Target) {
    let server = target.entity();
    let region = server.md.allocate(1 << 20, Access::READ).unwrap();
    let key = region.pack_key();
    let size = (1_u64 << 20).to_le_bytes();
    let get = [
        &b"\x03\0\x28\0"[..],
        &[1; 8],
        &key[key.len() - 16..],
        &[0; 8],
        &size,
    ]
    .concat();
    let (mut socket, gets) = (call_as_peer(&server, &get), get.repeat(1000));
    server.wait_until(|| server.counter("connections") == 1);
    let mut offset = 0;
    server.wait_until(|| {
        offset = (offset + socket.write(&gets[offset..]).unwrap_or(0)) % gets.len();
        server.counter("connections") == 0
    });
    assert_eq!(server.counter("accesses_refused"), 0);
}
