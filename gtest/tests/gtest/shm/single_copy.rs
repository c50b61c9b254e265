//! Long messages that go straight from one process's buffer to another's.

use ucrux::ucp::{Endpoint, Error, Method, Notify};
use ucrux_gtest::{Link, Progress, Target, payload};

use super::containers::forbid;
use crate::ucp::fixture::{Duo, Node};

/// Each half takes several system calls.
const LONG: usize = (9 << 20) + 3;

fn reason_for_two_copies(endpoint: &Endpoint) -> Option<String> {
    let bulk = endpoint.paths().bulk.unwrap();
    assert_eq!(bulk.method, Method::Packets);
    bulk.reason
}

#[track_caller]
fn assert_delivers(duo: &Duo) {
    let (sent, received) = (duo.sent.notify(0), duo.receiver.notify(0));
    duo.endpoint.send(1, payload(1, LONG), sent).unwrap();
    duo.receiver.recv(1, vec![0; LONG], received).unwrap();
    assert!(duo.next_received().into_vec().unwrap() == payload(1, LONG));
    duo.next_sent().result.unwrap();
    duo.assert_at_rest();
}

/// Sends one long message after another, until the connection ends.
fn flood(target: &Target, link: &Link) {
    let node = Node::new(target);
    let endpoint = node.connect_over(link);
    let mut buffer = payload(1, LONG).into();
    while endpoint.send(1, buffer, node.notify(0)).is_ok() {
        buffer = node.wait_for(|| node.queue.pop()).buffer;
    }
    link.meet(&node);
}

#[track_caller]
fn receive_from_flood(node: &Node) {
    node.recv(1, vec![0; LONG], node.notify(0)).unwrap();
    let received = node.wait_for(|| node.queue.pop()).into_vec();
    assert!(received.unwrap() == payload(1, LONG));
}

pub(super) fn it_is_used_unless_turned_off(target: &Target) {
    let duo = Duo::new(target);
    assert_eq!(duo.endpoint.paths().bulk.unwrap().method, Method::Direct);
    assert_delivers(&duo);
    assert_eq!(duo.receiver.count("single_copies"), 1);

    let off = target.with("SHM_SINGLE_COPY", "n").with("STRICT", "y");
    let duo = Duo::new(&off);
    assert_delivers(&duo);
    assert_eq!(duo.receiver.count("single_copies"), 0);
    assert_eq!(reason_for_two_copies(&duo.endpoint), None);
}

pub(super) fn a_refusal_is_a_named_fallback(target: &Target) {
    target.isolated(|target, _| {
        // Reading works, and the refusal comes in mid-transfer.
        forbid(libc::SYS_process_vm_writev);
        assert_falls_back(target);
        forbid(libc::SYS_process_vm_readv);
        assert_falls_back(target);

        let duo = Duo::new(&target.with("STRICT", "y"));
        let (sent, received) = (duo.sent.notify(0), duo.receiver.notify(0));
        duo.endpoint.send(1, vec![1; LONG], sent).unwrap();
        duo.receiver.recv(1, vec![0; LONG], received).unwrap();
        assert_eq!(duo.next_received().result, Err(Error::Unsupported));
        assert_eq!(duo.next_sent().result, Err(Error::Unsupported));
        duo.assert_at_rest();
    });
}

fn assert_falls_back(target: &Target) {
    let duo = Duo::new(target);
    (0..2).for_each(|_| assert_delivers(&duo));
    assert!(duo.sender.count("fallbacks") > 0);
    let reason = reason_for_two_copies(&duo.endpoint).unwrap();
    assert!(reason.contains("SHM_SINGLE_COPY=n"), "{reason}");
}

pub(super) fn another_pid_namespace_gets_packets(target: &Target) {
    let node = Node::new(target);
    let peer = target.peers_under(&["unshare", "-Urpif"]).process(flood);
    let endpoint = node.connect_over(&peer);
    receive_from_flood(&node);
    assert_eq!(node.count("single_copies"), 0);
    endpoint.abort();
    peer.meet(&node);
    peer.join(&node);
}

pub(super) fn a_paused_sender_cannot_write_after_an_abort(target: &Target) {
    let node = Node::new(target);
    for progress_calls in [0, 1, 2] {
        let peer = target.process(flood);
        let endpoint = node.connect_over(&peer);
        receive_from_flood(&node);
        node.wait_for(|| node.peek(1));
        // The sender is paused before it is asked to write, or else most often inside a write.
        let paused = (progress_calls == 0).then(|| peer.pause());
        node.recv(1, vec![0; LONG], node.notify(0)).unwrap();
        (0..progress_calls).for_each(|_| _ = node.progress());
        paused.unwrap_or_else(|| peer.pause());
        endpoint.abort();
        let mut returned = node.wait_for(|| node.queue.pop()).buffer.into_vec();
        returned.fill(0);
        peer.resume();
        peer.meet(&node);
        assert!(returned.iter().all(|&byte| byte == 0));
        peer.join(&node);
    }
}

pub(super) fn an_aborted_send_is_not_read_later(target: &Target) {
    // Too short for the sender's help, so that only the reading can fail.
    let duo = Duo::new(&target.with("RNDV_THRESH", 1000));
    assert_delivers(&duo);
    (duo.endpoint.send(1, vec![1; 2000], duo.sent.notify(0))).unwrap();
    duo.receiver.wait_for(|| duo.receiver.peek(1));
    duo.endpoint.abort();
    let mut reused = duo.sender.wait_for(|| duo.sent.pop()).buffer.into_vec();
    reused.fill(2);
    let received = duo.receiver.notify(0);
    duo.receiver.recv(1, vec![0; 2000], received).unwrap();
    assert!(duo.next_received().result.is_err());
    assert!(duo.endpoint.send(1, reused, Notify::none()).is_err());
}
