//! What errors, the log and a worker's report tell an operator.

use std::{cell::RefCell, fs, rc::Rc};

use ucrux::ucp::{AtomicOp, EndpointOptions, Error, ListenerOptions, Notify};
use ucrux_gtest::{Progress, Target, logged, logged_from};

use super::fixture::{Duo, Node, only};
use crate::tcp::namespaces::{in_far, in_namespaces, ip};

mod on_loopback {
    ucrux_gtest::cases!(super::only("tcp", "lo"), super:
        a_tls_mismatch_is_told_on_both_sides, a_missing_listener_is_named, a_peer_that_has_gone_is_named,
        a_fall_back_to_tcp_is_explained, every_kind_of_traffic_is_counted, repeats_are_summarised,
        the_last_report_is_written_at_the_close, a_connections_life_is_logged,
    );
}

mod between_hosts {
    ucrux_gtest::cases!(super::in_namespaces().with("TLS", "tcp"), super:
        a_blocked_port_is_named, a_dead_link_is_named,
    );
}

#[track_caller]
fn assert_says(text: impl ToString, phrases: &[&str]) {
    let text = text.to_string();
    phrases
        .iter()
        .for_each(|it| assert!(text.contains(it), "no {it:?} in: {text}"));
}

fn a_tls_mismatch_is_told_on_both_sides(target: &Target) {
    let nodes = (&Node::new(target), &Node::new(&target.with("TLS", "shm")));
    let phrases = [
        "no transport reaches the peer, which has",
        "check TLS and NET_DEVICES",
    ];
    let error = nodes.0.connect(&nodes.1.address()).unwrap_err();
    assert_says(&error, &phrases);
    assert_says(
        error,
        &[
            &nodes.1.address().to_string(),
            "which has shm/memory",
            "tcp/lo: ",
        ],
    );

    let refusal = Rc::new(RefCell::new(None));
    let kept = Rc::clone(&refusal);
    let accept =
        move |request: ucrux::ucp::ConnectionRequest| *kept.borrow_mut() = request.accept().err();
    let listener = nodes
        .1
        .listen(
            ([127, 0, 0, 1], 0).into(),
            &ListenerOptions::default(),
            accept,
        )
        .unwrap();
    let endpoint = nodes
        .0
        .connect_socket(listener.address(), &EndpointOptions::default())
        .unwrap();
    assert_says(nodes.wait_for(|| endpoint.failure()), &phrases);
    assert_says(
        refusal.take().unwrap(),
        &[&nodes.0.address().to_string(), "which has tcp/lo"],
    );
}

fn a_missing_listener_is_named(target: &Target) {
    let node = Node::new(target);
    let listener = node
        .listen(
            ([127, 0, 0, 1], 0).into(),
            &ListenerOptions::default(),
            drop,
        )
        .unwrap();
    let address = listener.address();
    drop(listener);
    let error = match node.connect_socket(address, &EndpointOptions::default()) {
        Ok(endpoint) => node.wait_for(|| endpoint.failure()),
        Err(error) => error,
    };
    assert_says(
        error,
        &[
            &format!("the listener at {address}"),
            "nothing listens there",
        ],
    );
}

fn a_peer_that_has_gone_is_named(target: &Target) {
    let (node, address) = (Node::new(target), Node::new(target).address());
    let log = logged(|| {
        let endpoint = node.connect(&address).unwrap();
        node.wait_until(|| !node.ended.is_empty());
        assert_eq!(endpoint.failure().unwrap().kind(), Error::Unreachable);
    });
    let name = format!("cannot connect to {address}: tcp/lo: 127.0.0.1:");
    assert_says(&name, &[&format!("(process {} on ", std::process::id())]);
    assert_says(log, &[&name, "the peer has exited"]);
    assert_says(node.report(), &[&name]);
}

fn a_fall_back_to_tcp_is_explained(target: &Target) {
    let duo = Duo::of(
        Node::new(&target.with("TLS", "shm,tcp")).into(),
        Node::new(target).into(),
    );
    assert_says(
        duo.sender.report(),
        &[
            "lane tcp/lo: open",
            "fall-back: shm/memory is not used",
            "see its TLS",
        ],
    );
    let log = logged_from(tracing::Level::INFO, || {
        let endpoint = duo.separate();
        duo.wait_until(|| endpoint.paths().messages.is_some());
    });
    assert_says(log, &["over tcp/lo; shm/memory is not used"]);
    let left_out = duo.receiver.report().left_out.join("\n");
    assert!(
        left_out
            .lines()
            .any(|it| it.contains("shm") && it.ends_with("not in TLS")),
        "{left_out}"
    );
}

fn every_kind_of_traffic_is_counted(target: &Target) {
    let duo = Duo::new(target);
    duo.receiver.set_am_handler(1, |_| {});
    // Enough for credit to come back many times.
    let lengths = [0, 8, 5000, 100_000, 3 << 20].repeat(30);
    for &len in &lengths {
        duo.receiver
            .recv(1, vec![0; len], duo.receiver.notify(0))
            .unwrap();
        duo.endpoint.send(1, vec![0; len], Notify::none()).unwrap();
        duo.next_received();
    }
    for len in [3, 70_000] {
        duo.endpoint
            .am_send(1, 0, vec![0; len], Notify::none())
            .unwrap();
    }
    let (_region, key) = duo.window(4096, true);
    duo.endpoint
        .put(vec![0; 4000], key.at(0), Notify::none())
        .unwrap();
    duo.endpoint
        .atomic(AtomicOp::Add(1u32), key.at(0), Notify::none())
        .unwrap();
    duo.flushed().unwrap();
    let [ours, theirs] = [&duo.sender, &duo.receiver].map(|it| it.report().peers.remove(0));
    let bytes = lengths.iter().sum::<usize>() as u64 + 70_003;
    assert_eq!((ours.sent.count, ours.sent.bytes), (152, bytes));
    assert_eq!((theirs.received, ours.received.count), (ours.sent, 0));
    assert_eq!((ours.accesses.count, ours.accesses.bytes), (2, 4004));
}

fn repeats_are_summarised(target: &Target) {
    let log = logged(|| {
        let node = Node::new(target);
        let gone: Vec<_> = (0..30).map(|_| Node::new(target).address()).collect();
        let _endpoints: Vec<_> = gone.iter().map(|it| node.connect(it).unwrap()).collect();
        node.wait_until(|| node.ended.len() == gone.len());
    });
    let lines: Vec<_> = log
        .lines()
        .filter(|it| it.contains("cannot connect to worker"))
        .collect();
    let more = |line: &&str| {
        line.strip_suffix(" more like it)")?
            .rsplit(' ')
            .next()?
            .parse::<usize>()
            .ok()
    };
    assert!(lines.len() < 15, "{log}");
    assert_eq!(
        lines.len() + lines.iter().filter_map(more).sum::<usize>(),
        30,
        "{log}"
    );
}

fn the_last_report_is_written_at_the_close(target: &Target) {
    let folder = tempfile::tempdir().unwrap();
    let writer = Node::new(&target.with("STAT_FILE", folder.path().join("%p.txt").display()));
    let duo = Duo::of(writer.into(), Node::new(target).into());
    duo.endpoint.send(1, vec![0; 5], Notify::none()).unwrap();
    let Duo {
        sender,
        receiver,
        endpoint,
        ..
    } = duo;
    endpoint.close(sender.notify(0));
    (&*sender, &*receiver).wait_for(|| sender.queue.pop());
    drop(sender);
    let text =
        fs::read_to_string(folder.path().join(format!("{}.txt", std::process::id()))).unwrap();
    assert_says(
        text,
        &[
            &format!("peer {}: closed", receiver.address()),
            "lane tcp/lo",
            "sent 1 messages, 5 bytes",
        ],
    );
}

fn a_connections_life_is_logged(target: &Target) {
    let mut name = String::new();
    let log = logged_from(tracing::Level::INFO, || {
        name = Duo::new(target).receiver.address().to_string()
    });
    assert_says(
        log,
        &[
            &format!("connected to {name} over tcp/lo"),
            &format!("the connection to {name} has ended"),
        ],
    );
}

fn a_blocked_port_is_named(target: &Target) {
    let target = target
        .with("TCP_PORT_RANGE", 7000)
        .with("CONNECT_TIMEOUT", "1500ms");
    let (near, far) = (Node::new(&target), in_far(|| Node::new(&target)));
    in_far(|| ip(&["rule add sport 7000 blackhole"]));
    let endpoint = near.connect(&far.address()).unwrap();
    let blocked = "tcp/eth0: 10.1.0.2:7000 does not answer: a firewall drops the port";
    near.wait_until(|| near.report().to_string().contains(blocked));
    assert_says(
        near.wait_for(|| endpoint.failure()),
        &[&far.address().to_string(), blocked],
    );
}

fn a_dead_link_is_named(target: &Target) {
    let duo = Duo::of(
        Node::new(target).into(),
        in_far(|| Node::new(target)).into(),
    );
    in_far(|| ip(&["address del 10.1.0.2/24 dev eth0"]));
    duo.endpoint.send(1, vec![0], Notify::none()).unwrap();
    let dead = "waiting: tcp/eth0: the peer's host has not answered for";
    duo.sender
        .wait_until(|| duo.sender.report().to_string().contains(dead));
}
