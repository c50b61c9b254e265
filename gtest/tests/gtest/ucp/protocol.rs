//! Peers that break the protocol, or never answer.

use std::{thread, time::Duration};

use ucrux::ucp::{Endpoint, EndpointState, Envelope, Error, Notify, Page, Remote};
use ucrux_gtest::{Progress, deadline};

use super::{
    fixture::{Duo, Node, only},
    mock::{CLEAR, COMPACT, DATA, GET, MESSAGE, Mock, word, words},
};

const TAGGED_RENDEZVOUS: u32 = 5;

fn node() -> Node {
    let target = only("shm", "memory").with("EAGER_WINDOW", "64k");
    Node::new(&target.with("MAX_UNMATCHED", 4).with("UNEXPECTED_BUDGET", 0))
}

/// Checks that the node ends the connection, and then takes nothing more from it.
#[track_caller]
fn assert_cut_off(node: &Node, mock: &Mock, endpoint: &Endpoint) {
    mock.send(node, COMPACT, 99, b"after the breach");
    (node, mock).wait_until(|| !node.ended.is_empty());
    assert_eq!(node.ended.take(), [(endpoint.peer(), Error::Protocol)]);
    node.settle();
    assert_eq!(node.peek(99), None);
}

#[test]
fn a_malformed_clear_ends_the_connection_and_moves_no_byte() {
    const LEN: u64 = 600_000;
    let node = node();
    for len in [Some(0), Some(LEN + 1), Some(u64::MAX), None] {
        let (mock, endpoint) = Mock::connected(&node);
        endpoint
            .send(1, vec![1; LEN as usize], node.notify(0))
            .unwrap();
        let request = word(&mock.next(&node, MESSAGE), 4);
        let clear: Vec<_> = [request, 1].into_iter().chain(len).collect();
        mock.send(&node, CLEAR, 0, &words(&clear));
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
fn a_clear_for_what_is_no_rendezvous_ends_the_connection() {
    let node = node();
    let (mock, endpoint) = Mock::connected(&node);
    let (from, pages) = (Remote::by_id(1, 0), [Page::new(0, 0, 8)]);
    let notice = Some(Envelope::tagged(1));
    endpoint
        .get_pages(vec![1; 8], from, pages, notice, Notify::none())
        .unwrap();
    let request = word(&mock.next(&node, GET), 4);
    mock.send(&node, CLEAR, 0, &words(&[request, 1, 8]));
    assert_cut_off(&node, &mock, &endpoint);
    assert!(!mock.has(DATA));
}

#[test]
fn a_peer_that_oversteps_a_limit_is_cut_off() {
    let announcement = words(&[1, 0, 1 << 20, 1]);
    let long_offer = [announcement.clone(), vec![0; 513]].concat();
    let many_pieces = [words(&[1, 0, 8, 1]), words(&[0, 8]).repeat(129)].concat();
    for (count, kind, argument, body) in [
        (5, MESSAGE, TAGGED_RENDEZVOUS, announcement),
        (1, MESSAGE, TAGGED_RENDEZVOUS, long_offer),
        (1, GET, 0, many_pieces),
        (40, COMPACT, 1, vec![0; 4000]),
    ] {
        let node = node();
        let (mock, endpoint) = Mock::connected(&node);
        (0..count).for_each(|_| mock.send(&node, kind, argument, &body));
        assert_cut_off(&node, &mock, &endpoint);
    }
}

#[test]
fn connecting_gives_up_on_a_peer_that_never_answers() {
    let node = Node::new(&only("shm", "memory").with("CONNECT_TIMEOUT", "50ms"));
    let mock = Mock::new(&node);
    let endpoint = node.connect(&mock.address()).unwrap();
    endpoint.send(1, vec![1], node.notify(0)).unwrap();
    mock.next(&node, super::mock::HELLO);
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
