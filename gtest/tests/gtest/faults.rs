//! The faults of `docs/failures.md` as the protocol layer's user meets them, on each transport that
//! joins processes.

use std::{
    fs::File,
    time::{Duration, Instant},
};

use rustix::process::{Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};
use ucrux::ucp::{Access, Endpoint, EndpointState, Error, Level, Notify, Selector, Worker};
use ucrux_gtest::{Link, Progress, Target, contents, deadline, payload};

use crate::{
    suite::guest::fork,
    ucp::fixture::{Duo, Node, only},
};

macro_rules! on_each {
    ($($transport:ident on $device:literal),+) => {$(
        mod $transport {
            ucrux_gtest::cases!(super::only(stringify!($transport), $device), super:
                a_sleeper_rests_and_hears_of_a_death, a_paused_peer_is_back_pressure,
                a_restarted_peer_honours_no_old_key, both_connect_and_close_at_once,
                the_descriptor_limit_spares_connections, a_fork_spares_the_parent,
            );
        }
    )+};
}

on_each!(shm on "memory", tcp on "lo", dc_mlx5 on "softnic0:1", rc_mlx5 on "softnic0:1", rc_verbs on "softnic0:1");

/// Offers a region, and takes as many messages as it is told to, with tags in order.
fn serve(target: &Target, link: &Link) {
    let node = Node::new(target);
    let _endpoint = node.connect_over(link);
    let region = node.context.allocate(8, Access::WRITE).unwrap();
    link.send(&region.pack_key());
    for tag in 0..link.receive_number(&node) {
        assert_eq!(next_message(&node), (tag, payload(tag, 4000)));
    }
    link.meet(&node);
    assert_eq!(
        (contents(&region), node.peek(Selector::masked(0, 0))),
        (vec![0; 8], None)
    );
}

fn next_message(node: &Node) -> (u64, Vec<u8>) {
    let any = Selector::masked(0, 0);
    node.recv(any, vec![0; 4000], node.notify(0)).unwrap();
    let done = node.wait_for(|| node.queue.pop());
    (
        done.message.unwrap().envelope.tag(),
        done.into_vec().unwrap(),
    )
}

fn send(endpoint: &Endpoint, tag: u64) {
    endpoint
        .send(tag, payload(tag, 4000), Notify::none())
        .unwrap();
}

fn assert_works(duo: &Duo) {
    send(&duo.endpoint, 7);
    duo.wait_for(|| duo.receiver.peek(7));
    assert_eq!(next_message(&duo.receiver), (7, payload(7, 4000)));
}

fn a_sleeper_rests_and_hears_of_a_death(target: &Target) {
    let (node, mut peer) = (Node::new(target), target.process(serve));
    let _endpoint = node.connect_over(&peer);
    peer.receive(&node);
    node.settle();
    let (rest, start) = (Duration::from_millis(300), Instant::now());
    let wakes = (0..).take_while(|_| start.elapsed() < rest).inspect(|_| {
        node.progress();
        node.wait(Some(rest)).unwrap();
    });
    assert!(wakes.count() < 100);

    peer.kill();
    while node.ended.is_empty() {
        node.wait(Some(deadline())).unwrap();
        node.progress();
        assert!(start.elapsed() < deadline(), "nothing woke the worker");
    }
    node.settle();
    assert!(matches!(node.ended.take()[..], [(_, cause)] if cause != Error::PeerClosed));
}

fn a_paused_peer_is_back_pressure(target: &Target) {
    let (node, peer) = (Node::new(target), target.process(serve));
    let endpoint = node.connect_over(&peer);
    peer.receive(&node);
    peer.pause();
    let refusal = |tag| Some(tag).zip(endpoint.inject(tag, &payload(tag, 4000)).err());
    let (injected, cause) = (0..10_000).find_map(refusal).unwrap();
    assert_eq!(cause, Error::NoResource);
    (injected..injected + 100).for_each(|tag| send(&endpoint, tag));
    (0..8).for_each(|_| node.settle());
    assert_eq!(endpoint.state(), EndpointState::Connected);
    peer.resume();
    peer.send_number(injected + 100);
    peer.meet(&node);
    peer.join(&node);
}

fn a_restarted_peer_honours_no_old_key(target: &Target) {
    let (node, mut old) = (Node::new(target), target.process(serve));
    let old_endpoint = node.connect_over(&old);
    let old_key = old.receive(&node);
    old.pause();
    (5..10).for_each(|tag| send(&old_endpoint, tag));
    old.kill();
    node.wait_until(|| !old_endpoint.state().is_alive());

    let new = target.process(serve);
    let endpoint = node.connect_over(&new);
    new.receive(&node);
    send(&endpoint, 0);
    endpoint.flush(node.notify(0)).unwrap();
    node.wait_for(|| node.queue.pop()).result.unwrap();
    new.send_number(1);
    let (key, notify) = (endpoint.unpack_key(&old_key).unwrap(), node.notify(0));
    if endpoint
        .put(vec![1; 8], key.at(0), notify.at(Level::Delivered))
        .is_ok()
    {
        assert!(node.wait_for(|| node.queue.pop()).result.is_err());
    }
    new.meet(&node);
    new.join(&node);
}

fn both_connect_and_close_at_once(target: &Target) {
    let nodes = [Node::new(target), Node::new(target)];
    let endpoints = [0, 1].map(|side| nodes[side].connect(&nodes[1 - side].address()).unwrap());
    for (endpoint, node) in endpoints.into_iter().zip(&nodes) {
        (0..20).for_each(|tag| send(&endpoint, tag));
        endpoint.close(node.notify(0));
    }
    for node in &nodes {
        assert_eq!(nodes[..].wait_for(|| node.queue.pop()).result, Ok(()));
    }
    nodes[..].wait_until(|| nodes.iter().all(|node| node.count("peers") == 0));
    for node in &nodes {
        (0..20).for_each(|tag| assert_eq!(next_message(node), (tag, payload(tag, 4000))));
        let ends = node.ended.take();
        assert!(
            ends.iter().all(|(_, cause)| *cause == Error::PeerClosed),
            "{ends:?}"
        );
    }
}

fn the_descriptor_limit_spares_connections(target: &Target) {
    target.isolated(|target, _| {
        let duo = Duo::new(target);
        assert_works(&duo);
        let (limit, current) = (getrlimit(Resource::Nofile), Some(256));
        setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();
        let error = Worker::new(&duo.sender.context).unwrap_err();
        assert_eq!(error.kind(), Error::LimitReached, "{error}");
        assert!(error.to_string().contains("ulimit -n"), "{error}");
        assert_works(&duo);
        drop(hoard);
        assert_works(&Duo::new(target));
    });
}

fn a_fork_spares_the_parent(target: &Target) {
    target.isolated(|target, _| {
        let mut inherited = Some(Duo::new(target));
        let child = fork(|| {
            inherited.take();
            assert_works(&Duo::new(target));
        });
        let duo = inherited.unwrap();
        let (_, status) = duo.wait_for(|| waitpid(Some(child), WaitOptions::NOHANG).unwrap());
        assert_eq!(status.exit_status(), Some(0));
        duo.settle();
        assert_works(&duo);
    });
}
