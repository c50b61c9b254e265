//! Peers that break the protocol, or never answer.

use std::{thread, time::Duration};

use ucrux::ucp::{
    Endpoint, EndpointOptions, EndpointState, Envelope, Error, Level, Notify, Page, Remote,
};
use ucrux_gtest::{Progress, deadline};

use super::{
    fixture::{Duo, Node, only},
    mock::{
        ACK, DATA, GET, HELLO, MESSAGE, Mock, NEXT_IN_SEQUENCE, RTR, SYNCHRONOUS, TAGGED, word,
        words,
    },
};

/// Where a `MESSAGE` or a `GET` has its sender's operation, and an `RTR` its receiver's, in words.
const MESSAGE_OPERATION: usize = 5;
const GET_OPERATION: usize = 4;
const RTR_RECEIVER: usize = 2;
/// The flags of an `RTR`.
const WRITE: u8 = 1;
const LAST: u8 = 2;

fn tagged(tag: u64, payload: &[u8]) -> Vec<u8> {
    [&tag.to_le_bytes(), payload].concat()
}

/// Announces a rendezvous with the tag 1.
fn rts(len: u64, source: &[u8]) -> Vec<u8> {
    let [low, high] = (source.len() as u16).to_le_bytes();
    [
        &[1, 2, 0, 0, low, high, 0, 0],
        &words(&[1, 0, len, 1])[..],
        source,
    ]
    .concat()
}

fn rtr(operation: u64, [start, end]: [u64; 2], loan: [u64; 2], flags: u8) -> Vec<u8> {
    [
        words(&[operation, 1, start, end]),
        words(&loan),
        vec![flags],
    ]
    .concat()
}

fn node() -> Node {
    let target = only("shm", "memory").with("EAGER_WINDOW", "64k");
    Node::new(&target.with("MAX_UNMATCHED", 4).with("UNEXPECTED_BUDGET", 0))
}

/// Checks that the node ends the connection, and then takes nothing more from it.
#[track_caller]
fn assert_cut_off(node: &Node, mock: &Mock, endpoint: &Endpoint) {
    mock.send(node, TAGGED, &tagged(99, b"after the breach"));
    (node, mock).wait_until(|| !node.ended.is_empty());
    assert_eq!(node.ended.take(), [(endpoint.peer(), Error::Protocol)]);
    node.settle();
    assert_eq!(node.peek(99), None);
}

#[test]
fn a_malformed_rtr_ends_the_connection_and_moves_no_byte() {
    const LEN: u64 = 600_000;
    let node = node();
    for (range, len) in [
        ([0, 0], 49),
        ([0, LEN + 1], 49),
        ([9, 8], 49),
        ([0, u64::MAX], 49),
        ([0, 8], 48),
    ] {
        let (mock, endpoint) = Mock::connected(&node);
        endpoint
            .send(1, vec![1; LEN as usize], node.notify(0))
            .unwrap();
        let operation = word(&mock.next(&node, MESSAGE), MESSAGE_OPERATION);
        mock.send(&node, RTR, &rtr(operation, range, [0; 2], LAST)[..len]);
        assert_cut_off(&node, &mock, &endpoint);
        let sent = node.queue.pop().unwrap();
        assert_eq!(
            (sent.result, sent.buffer.len()),
            (Err(Error::Protocol), LEN as usize)
        );
        assert!(!mock.has(DATA));
    }
}

#[test]
fn an_rtr_for_what_is_no_rendezvous_ends_the_connection() {
    let node = node();
    let (mock, endpoint) = Mock::connected(&node);
    let (from, pages) = (Remote::by_id(1, 0), [Page::new(0, 0, 8)]);
    let notice = Some(Envelope::tagged(1));
    endpoint
        .get_pages(vec![1; 8], from, pages, notice, Notify::none())
        .unwrap();
    let operation = word(&mock.next(&node, GET), GET_OPERATION);
    mock.send(&node, RTR, &rtr(operation, [0, 8], [0; 2], LAST));
    assert_cut_off(&node, &mock, &endpoint);
    assert!(!mock.has(DATA));
}

#[test]
fn a_peer_that_oversteps_a_limit_is_cut_off() {
    let many_pieces = [words(&[1, 0, 8, 1, 0]), words(&[0, 8]).repeat(129)].concat();
    for (count, kind, body) in [
        (5, MESSAGE, rts(1 << 20, &[])),
        (1, MESSAGE, rts(1 << 20, &[0; 513])),
        (1, GET, many_pieces),
        (40, TAGGED, tagged(1, &[0; 4000])),
    ] {
        let node = node();
        let (mock, endpoint) = Mock::connected(&node);
        (0..count).for_each(|_| mock.send(&node, kind, &body));
        assert_cut_off(&node, &mock, &endpoint);
    }
}

#[test]
fn a_whole_message_cannot_be_refused() {
    let node = node();
    let (mock, endpoint) = Mock::connected(&node);
    let synchronous = Notify::none().at(Level::Matched);
    endpoint.send(1, vec![1], synchronous).unwrap();
    let operation = word(&mock.next(&node, SYNCHRONOUS), 2);
    mock.send(&node, ACK, &[words(&[operation, 0]), vec![1]].concat());
    assert_cut_off(&node, &mock, &endpoint);
}

#[test]
fn a_packet_out_of_sequence_ends_the_connection() {
    let node = node();
    let (mock, endpoint) = Mock::connected(&node);
    mock.prefix.update(|prefix| prefix + NEXT_IN_SEQUENCE);
    assert_cut_off(&node, &mock, &endpoint);
}

/// A loan that names `canary` in every way that two words can.
fn forged_loans(canary: &[u8]) -> [[u64; 2]; 4] {
    let (address, len) = (canary.as_ptr().addr() as u64, canary.len() as u64);
    [[address, len], [len, address], [address, 0], [0, 0]]
}

#[test]
fn no_packet_makes_a_sender_write_what_was_not_lent() {
    const LEN: usize = 2_000_000;
    let (node, canary) = (node(), vec![0; LEN]);
    let (mock, endpoint) = Mock::connected(&node);
    for loan in forged_loans(&canary) {
        endpoint.send(1, vec![1; LEN], Notify::none()).unwrap();
        let operation = word(&mock.next(&node, MESSAGE), MESSAGE_OPERATION);
        mock.send(&node, RTR, &rtr(operation, [0, LEN as u64], loan, WRITE));
        let status = *mock.next(&node, ACK).last().unwrap();
        assert_ne!(status, 0);
    }
    assert!(std::hint::black_box(canary).iter().all(|&byte| byte == 0));
}

#[test]
fn no_packet_makes_a_receiver_read_what_was_not_lent() {
    const LOAN: u8 = u8::MAX;
    let (node, secret) = (node(), vec![9; 1000]);
    let (mock, _endpoint) = Mock::connected(&node);
    for loan in forged_loans(&secret) {
        node.recv(1, vec![0; 1000], node.notify(0)).unwrap();
        mock.send(
            &node,
            MESSAGE,
            &rts(1000, &[vec![LOAN], words(&loan)].concat()),
        );
        // It asks for packets instead, of which it gets one byte and then a failure.
        let operation = word(&mock.next(&node, RTR), RTR_RECEIVER);
        mock.send(&node, DATA, &[words(&[operation, 0]), vec![0, 1]].concat());
        mock.send(&node, ACK, &[words(&[operation, 0]), vec![1]].concat());
        let received = (&node, &mock).wait_for(|| node.queue.pop());
        assert_eq!(received.result, Err(Error::InvalidKey));
        assert!(!received.buffer.into_vec().contains(&9));
    }
}

#[test]
fn a_packet_counts_only_on_its_peers_interface() {
    let node = Node::new(&only("shm", "memory").with("TLS", "shm,tcp"));
    let (local, endpoint) = Mock::connected(&node);
    let remote = Mock::on(&node, "tcp", "lo");
    remote.prefix.set(local.prefix.get());
    remote.send(&node, TAGGED, &tagged(1, b"posing"));
    (&node, &remote).wait_until(|| node.count("dropped") == 1);

    local.send(&node, TAGGED, &tagged(2, b"real"));
    let message = (&node, &local).wait_for(|| node.peek(2));
    assert_eq!((message.source, node.peek(1)), (endpoint.peer(), None));
}

#[test]
fn a_stranger_that_states_another_workers_id_gets_none_of_its_messages() {
    for connects_first in [false, true] {
        let target = only("shm", "memory").with("TLS", "shm,tcp");
        let (node, local) = (Node::new(&target), Node::new(&target));
        let mut lazily = EndpointOptions::default();
        lazily.lazy = true;
        let connect = || node.connect_with(&local.address(), &lazily).unwrap();
        let early = connects_first.then(connect);

        let stranger = Mock::on(&node, "tcp", "lo");
        let hello = stranger.introduction(&local.address().as_bytes()[1..8], "lo");
        stranger.send_whole(&node, HELLO, &hello);
        stranger.next(&node, HELLO);

        let endpoint = connect();
        assert!(early.is_none_or(|early| early.peer() == endpoint.peer()));
        endpoint.send(1, vec![7], node.notify(0)).unwrap();
        (&node, &local).wait_for(|| local.peek(1));
        assert_eq!(node.count("peers"), 2);
    }
}

#[test]
fn a_hello_of_version_1_makes_no_peer() {
    let node = node();
    let mock = Mock::new(&node);
    mock.send_whole(&node, HELLO, &mock.hello(1));
    (&node, &mock).wait_until(|| node.count("dropped") == 1);
    assert_eq!(node.count("peers"), 0);
    mock.send_whole(&node, HELLO, &mock.hello(4));
    (&node, &mock).wait_until(|| node.count("peers") == 1);
}

#[test]
fn connecting_gives_up_on_a_peer_that_never_answers() {
    let node = Node::new(&only("shm", "memory").with("CONNECT_TIMEOUT", "50ms"));
    let mock = Mock::new(&node);
    let endpoint = node.connect(&mock.address()).unwrap();
    endpoint
        .send(1, vec![1], node.notify(0).at(Level::Delivered))
        .unwrap();
    mock.next(&node, HELLO);
    // It sleeps, so the deadline must wake it.
    let sent = node
        .wait_for_completion(&node.queue, Some(deadline()))
        .unwrap();
    assert_eq!(sent.result, Err(Error::TimedOut));
    assert_eq!(endpoint.state(), EndpointState::Failed(Error::TimedOut));
}

#[test]
fn a_peer_that_has_answered_may_pause_for_longer() {
    let duo = Duo::new(&only("shm", "memory").with("CONNECT_TIMEOUT", "inf"));
    let hasty = Node::new(&only("shm", "memory").with("CONNECT_TIMEOUT", "1ms"));
    let endpoint = duo.sender.connect(&hasty.address()).unwrap();
    hasty.wait_until(|| {
        hasty.count("peers") == 1 || {
            duo.sender.progress();
            false
        }
    });
    thread::sleep(Duration::from_millis(5));
    hasty.settle();
    endpoint.send(1, vec![1], Notify::none()).unwrap();
    drop((&duo, &hasty).wait_for(|| hasty.claim(1)));
    assert!(hasty.ended.is_empty());
}
