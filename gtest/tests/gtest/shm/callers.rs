//! Callers that are not well-behaved peers.

use std::{
    os::fd::{AsFd, OwnedFd},
    thread,
};

use rustix::{
    fs::{MemfdFlags, SealFlags, fcntl_add_seals, ftruncate, memfd_create},
    io::pwrite,
    net::{self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType},
    process::Uid,
    thread::set_thread_uid,
};
use ucrux::uct::{Address, AmId, Error};
use ucrux_gtest::{Entity, Progress, Target, skip_absent};

use super::{assert_serves, send_files};

const VERSION: u64 = 3;

/// An address ends with the socket's name and the secret.
const NAME_FROM_END: usize = 16;
const SECRET_FROM_END: usize = 8;

fn word_of(entity: &Entity, from_end: usize) -> u64 {
    let address = entity.iface.address().as_bytes();
    u64::from_le_bytes(*address[address.len() - from_end..].first_chunk().unwrap())
}

fn socket_of(entity: &Entity) -> SocketAddrUnix {
    let name = format!("ucrux-shm-{:016x}", word_of(entity, NAME_FROM_END));
    SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap()
}

fn call(entity: &Entity) -> OwnedFd {
    let socket = net::socket(AddressFamily::UNIX, SocketType::SEQPACKET, None).unwrap();
    net::connect(&socket, &socket_of(entity)).unwrap();
    socket
}

fn hello(entity: &Entity, version: u64) -> Vec<u8> {
    let words = [version, word_of(entity, SECRET_FROM_END), 1, 4096, 64, 0, 0];
    [b"ucruxshm", words.map(u64::to_le_bytes).as_flattened()].concat()
}

pub(super) fn rubbish_is_dropped(target: &Target) {
    let receiver = target.entity();
    let without_ring = hello(&receiver, VERSION);
    let packets: [&[u8]; 4] = [b"x", b"GET / HTTP/1.1\r\n", &[0xff; 5000], &without_ring];
    let _callers = packets.map(|packet| {
        let socket = call(&receiver);
        net::send(&socket, packet, SendFlags::empty()).unwrap();
        socket
    });
    receiver.wait_until(|| receiver.counter("strangers_dropped") == 4);
    assert_eq!(receiver.counter("rings"), 0);
    assert_serves(target, &receiver);
}

pub(super) fn silent_callers_are_bounded(target: &Target) {
    let receiver = target.entity();
    let _callers: Vec<_> = (0..70).map(|_| call(&receiver)).collect();
    receiver.wait_until(|| receiver.counter("strangers_dropped") == 70 - 64);
    assert_serves(target, &receiver);
}

pub(super) fn wrong_secret_is_refused(target: &Target) {
    let (sender, receiver) = (target.entity(), target.entity());
    let mut address = receiver.iface.address().as_bytes().to_vec();
    let secret = address.len() - SECRET_FROM_END;
    address[secret] ^= 1;
    let _endpoint = (sender.iface).connect(&Address::from_bytes(&address).unwrap());
    (&sender, &receiver).wait_until(|| sender.failures.len() == 1);
    assert_eq!(sender.failures.take(), [(0, Error::InvalidAddress)]);
    assert_eq!(receiver.counter("strangers_dropped"), 1);
    assert_eq!(receiver.counter("rings"), 0);
}

pub(super) fn other_version_is_answered(target: &Target) {
    let receiver = target.entity();
    let socket = call(&receiver);
    net::send(&socket, &hello(&receiver, VERSION - 1), SendFlags::empty()).unwrap();
    receiver.wait_until(|| receiver.counter("connections_refused") == 1);
    let mut answer = [0; 64];
    net::recv(&socket, &mut answer, RecvFlags::DONTWAIT).unwrap();
    assert_eq!(answer[..16], hello(&receiver, VERSION)[..16]);
}

/// Its owner could shrink such a file, and the receiver would die of SIGBUS.
pub(super) fn unsealed_ring_is_refused(target: &Target) {
    let receiver = target.entity();
    let ring = memfd_create("unsealed", MemfdFlags::CLOEXEC).unwrap();
    ftruncate(&ring, 1 << 20).unwrap();
    let socket = call(&receiver);
    send_files(&socket, &hello(&receiver, VERSION), &[ring.as_fd()]);
    receiver.wait_until(|| receiver.counter("strangers_dropped") == 1);
    assert_eq!(receiver.counter("rings"), 0);
}

/// No seal keeps its owner from punching out a page, which may then not be had again.
pub(super) fn ring_of_huge_pages_is_refused(target: &Target) {
    let receiver = target.entity();
    let ring = memfd_create("huge", MemfdFlags::HUGETLB | MemfdFlags::ALLOW_SEALING);
    let ring = ring.unwrap_or_else(|_| skip_absent("the kernel has no huge pages"));
    ftruncate(&ring, 1 << 30).unwrap();
    fcntl_add_seals(&ring, SealFlags::SHRINK).unwrap();
    let socket = call(&receiver);
    send_files(&socket, &hello(&receiver, VERSION), &[ring.as_fd()]);
    let outcomes =
        || ["strangers_dropped", "connections_refused", "rings"].map(|it| receiver.counter(it));
    receiver.wait_until(|| outcomes() != [0; 3]);
    assert_eq!(outcomes(), [1, 0, 0]);
}

pub(super) fn another_user_at_a_closed_address_gets_nothing(target: &Target) {
    // A thread that changes its user makes the whole process untraceable.
    target.isolated(|target, _| {
        let (caller, closed) = (target.entity(), target.entity());
        let (address, name) = (closed.iface.address().clone(), socket_of(&closed));
        drop(closed);
        let listen = || {
            set_thread_uid(Uid::from_raw(12345)).ok()?;
            let (family, kind) = (AddressFamily::UNIX, SocketType::SEQPACKET);
            let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None).unwrap();
            net::bind(&socket, &name).unwrap();
            net::listen(&socket, 1).unwrap();
            Some(socket)
        };
        let Some(listener) = thread::scope(|scope| scope.spawn(listen).join().unwrap()) else {
            let test = "another_user_at_a_closed_address_gets_nothing";
            return ucrux_testkit::report_skip(test, "only root can be two users");
        };
        let error = caller.iface.connect(&address).unwrap_err();
        assert_eq!(error.kind(), Error::Unreachable);
        assert!(error.to_string().contains("another user"), "{error}");
        let call = net::accept(&listener).unwrap();
        assert_eq!(
            net::recv(&call, &mut [0; 64], RecvFlags::empty()),
            Ok((0, 0))
        );
    });
}

/// A sender can be killed between writing a message and ringing the bell. If a child of its keeps
/// the socket open, nothing ever announces that message.
pub(super) fn unannounced_message_hides_no_end(target: &Target) {
    const SENDER_IN_HELLO: usize = 24;
    const FIRST_RECORD: u64 = 640;
    const EMPTY_MESSAGE: u64 = 0x80;
    let (receiver, peer) = (target.entity(), target.entity());
    let (endpoint, messages) = (receiver.connect(&peer), receiver.record(AmId::new(0)));
    (&receiver, &peer).wait_connected(&endpoint);

    let ring = memfd_create("ring", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING).unwrap();
    ftruncate(&ring, 1 << 20).unwrap();
    fcntl_add_seals(&ring, SealFlags::SHRINK).unwrap();
    let mut packet = hello(&receiver, VERSION);
    packet[SENDER_IN_HELLO..][..8].copy_from_slice(&word_of(&peer, NAME_FROM_END).to_le_bytes());
    let socket = call(&receiver);
    send_files(&socket, &packet, &[ring.as_fd()]);
    receiver.wait_until(|| receiver.counter("rings") == 1);
    receiver.settle();

    pwrite(&ring, &EMPTY_MESSAGE.to_ne_bytes(), FIRST_RECORD).unwrap();
    drop(peer);
    receiver.wait_until(|| !endpoint.state().is_alive());
    assert_eq!(messages.len(), 1);
}
