//! Valid programs that ask much of the default settings.

use std::time::{Duration, Instant};

use ucrux::ucp::{Buffer, EndpointState, Notify};
use ucrux_gtest::{Link, Progress, Target, logged};

use super::fixture::{Duo, Node, only};

#[test]
fn the_last_of_many_unmatched_sends_can_be_received_first() {
    const COUNT: u64 = 70_000;
    let duo = Duo::new(&only("shm", "memory").with("RNDV_THRESH", 0));
    for tag in 0..COUNT {
        duo.endpoint.send(tag, vec![1], Notify::none()).unwrap();
    }
    duo.wait_for(|| duo.receiver.peek(COUNT - 1));
    (0..COUNT)
        .rev()
        .for_each(|tag| drop(duo.receiver.claim(tag)));
    duo.wait_until(|| duo.sender.count("sends") == 0);
    duo.assert_at_rest();
}

#[test]
fn over_a_million_receives_can_be_posted() {
    const COUNT: u64 = 1_100_000;
    let duo = Duo::new(&only("shm", "memory"));
    let post = |tag, notify| duo.receiver.recv(tag, Buffer::default(), notify).unwrap();
    (0..COUNT).for_each(|tag| _ = post(tag, Notify::none()));
    post(COUNT, duo.receiver.notify(0));
    duo.endpoint.inject(COUNT, &[]).unwrap();
    duo.next_received().result.unwrap();
}

#[test]
fn a_hundred_megabytes_of_sends_complete_without_their_receives() {
    let duo = Duo::new(&only("shm", "memory"));
    for _ in 0..1600 {
        (duo.endpoint.send(1, vec![0; 64 << 10], duo.sent.notify(0))).unwrap();
        duo.next_sent().result.unwrap();
    }
    assert_eq!(duo.receiver.count("throttled"), 0);
}

#[test]
fn holding_a_sender_back_is_logged_once() {
    (only("shm", "memory").with("UNEXPECTED_BUDGET", "1m")).isolated(exceed_the_budget_twice);
}

fn exceed_the_budget_twice(target: &Target, _: &Link) {
    let duo = Duo::new(target);
    let log = logged(|| {
        for round in 1..=2 {
            while duo.receiver.count("throttled") < round {
                (duo.endpoint.send(1, vec![0; 64 << 10], Notify::none())).unwrap();
                duo.settle();
            }
            while duo.receiver.claim(1).is_some() {
                duo.settle();
            }
        }
    });
    assert_eq!(log.matches("UNEXPECTED_BUDGET").count(), 1, "{log}");
}

#[test]
fn a_peer_that_computes_for_hours_before_its_first_call_is_waited_for() {
    only("shm", "memory").isolated(wait_for_hours);
}

fn wait_for_hours(target: &Target, _: &Link) {
    let [node, peer] = [(); 2].map(|()| Node::new(target));
    let endpoint = node.connect(&peer.address()).unwrap();
    endpoint.send(1, vec![1], Notify::none()).unwrap();
    let start = Instant::now();
    let log = logged(|| {
        for second in 0..10_000 {
            node.progress_at(start + Duration::from_secs(second));
        }
    });
    assert_eq!(endpoint.state(), EndpointState::Connecting);
    assert_eq!(log.matches("has not answered").count(), 1, "{log}");
    (&node, &peer).wait_for(|| peer.peek(1));
}
