//! Making and ending connections on one host.

use std::{
    net::{TcpListener, TcpStream},
    thread,
    time::Duration,
};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucrux::uct::{EndpointState, Error};
use ucrux_gtest::{Progress, Stream, Target, assert_stays_asleep};

use super::{listeners::hoard_descriptors, on, port, ranked};

mod case {
    ucrux_gtest::cases!(super::on("lo"), super:
        simultaneous_connect, answer_shares_the_connection, restart_on_the_same_port, port_range,
        close_while_both_connect, close_with_a_full_queue, a_late_hello_costs_no_attempt,
        accepting_at_the_descriptor_limit, no_memory_for_a_buffer,
    );
}

/// Tries every way of interleaving the two sides' first progress calls.
fn simultaneous_connect(target: &Target) {
    for schedule in 0..32 {
        let sides = ranked([target.entity(), target.entity()]);
        let [low, high] = &sides;
        let (up, down) = (Stream::to(high, 0), Stream::to(low, 0));
        let (upward, downward) = (low.connect(high), high.connect(low));
        for step in 0..20 {
            let _ = (up.send(&upward), down.send(&downward));
            sides[schedule >> (step % 5) & 1].progress();
        }
        up.send_many(&&sides[..], &upward, 3);
        down.send_many(&&sides[..], &downward, 3);
        sides[..].wait_until(|| up.is_delivered() && down.is_delivered());
        for side in &sides {
            sides[..].wait_until(|| side.counter("handshakes") == 0);
            assert_eq!(side.counter("connections"), 1);
            assert_eq!(side.failures.take(), []);
        }
    }
}

fn answer_shares_the_connection(target: &Target) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    stream.send(&pair.endpoint).unwrap();
    pair.wait_until(|| stream.is_delivered());
    let answer = pair.receiver.connect(&pair.sender);
    assert_eq!(answer.state(), EndpointState::Connected);
    assert_eq!(pair.receiver.counter("connections"), 1);
}

/// The old address leads to a live port, where its secret is now wrong.
fn restart_on_the_same_port(target: &Target) {
    // In a process of its own, no other test's child holds the port for a moment.
    target.isolated(|target, _| {
        let (client, old) = (target.entity(), target.entity());
        let (old_address, port) = (old.iface.address().clone(), port(&old));
        let first = client.connect(&old);
        (&client, &old).wait_connected(&first);
        drop(old);
        client.wait_until(|| first.state() == EndpointState::PeerClosed);

        let new = target.with("TCP_PORT_RANGE", port).entity();
        let (stream, both) = (Stream::to(&new, 0), (&client, &new));
        let stale = client.iface.connect(&old_address).unwrap();
        let _ = Stream::new(0).send(&stale);
        both.wait_until(|| stale.state() == EndpointState::Failed(Error::Unreachable));
        assert_eq!(new.counter("strangers_dropped"), 1);

        let fresh = client.connect(&new);
        stream.send_many(&both, &fresh, 3);
        both.flush(&fresh).unwrap();
        assert_eq!(new.counter("am_received"), 3);
    });
}

/// A stand-in for the peer hangs up until no attempt is left, the last time before the hello.
fn a_late_hello_costs_no_attempt(target: &Target) {
    let port = TcpListener::bind("127.0.0.1:0").unwrap();
    port.set_nonblocking(true).unwrap();
    rustix::net::listen(&port, 0).unwrap();
    let address = port.local_addr().unwrap();
    let peer = target.with("TCP_ADVERTISE", address).entity();
    let caller = target.entity();
    let endpoint = caller.connect(&peer);
    (0..7).for_each(|_| drop(caller.wait_for(|| port.accept().ok())));
    let eighth = caller.wait_for(|| port.accept().ok());
    // With the queue full, the next call gets through only when the kernel repeats it.
    let _filler = TcpStream::connect(address).unwrap();
    drop(eighth);
    caller.settle();
    (0..2).for_each(|_| drop(().wait_for(|| port.accept().ok())));
    thread::sleep(Duration::from_secs(1));
    caller.wait_until(|| port.accept().is_ok() || !endpoint.state().is_alive());
    assert_eq!(endpoint.state(), EndpointState::Connecting);
}

fn port_range(target: &Target) {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let first = taken.local_addr().unwrap().port();
    let cramped = target.with("TCP_PORT_RANGE", first);
    let md = cramped.open_md(&cramped.context());
    let error = target.entity().worker.open_iface(&md).unwrap_err();
    assert_eq!(error.kind(), Error::LimitReached);
    assert!(error.to_string().contains("TCP_PORT_RANGE"), "{error}");

    let last = first.saturating_add(100);
    let roomy = target.with("TCP_PORT_RANGE", format!("{first}-{last}"));
    assert!((first + 1..=last).contains(&port(&roomy.entity())));
}

fn close_while_both_connect(target: &Target) {
    for sender_chooses in [true, false] {
        let mut sides = ranked([target.entity(), target.entity()]);
        sides.rotate_left(usize::from(!sender_chooses));
        let [sender, receiver] = sides;
        let (_endpoint, back) = (sender.connect(&receiver), receiver.connect(&sender));
        drop(sender);
        receiver.wait_until(|| !back.state().is_alive());
        assert_eq!(back.state(), EndpointState::PeerClosed);
    }
}

fn close_with_a_full_queue(target: &Target) {
    let (sender, receiver) = (target.entity(), target.entity());
    let (stream, endpoint) = (Stream::to(&receiver, 0), sender.connect(&receiver));
    let back = receiver.connect(&sender);
    (&sender, &receiver).wait_connected(&endpoint);
    (&sender, &receiver).wait_connected(&back);
    stream.fill(&endpoint);
    drop(sender);
    receiver.wait_until(|| back.state() != EndpointState::Connected);
    assert_eq!(back.state(), EndpointState::PeerClosed);
    assert!(stream.is_delivered());
}

fn accepting_at_the_descriptor_limit(target: &Target) {
    target.isolated(|target, _| {
        let (server, client, third) = (target.entity(), target.entity(), target.entity());
        let (stream, endpoint) = (Stream::to(&server, 0), client.connect(&server));
        let hoard = hoard_descriptors();

        let error = client.iface.connect(third.iface.address()).unwrap_err();
        assert_eq!(error.kind(), Error::LimitReached);
        assert!(error.to_string().contains("ulimit -n"), "{error}");
        server.wait_until(|| server.counter("accept_failures") > 0);
        assert_stays_asleep(&server.worker);
        client.settle();
        assert_eq!(endpoint.state(), EndpointState::Connecting);

        drop(hoard);
        stream.send_many(&(&server, &client), &endpoint, 1);
        server.wait_until(|| stream.is_delivered());
    });
}

fn no_memory_for_a_buffer(target: &Target) {
    target.isolated(|target, _| {
        let (server, client) = (target.entity(), target.entity());
        let (endpoint, mut hoard) = (client.connect(&server), Vec::with_capacity(1 << 16));
        // Every other one is freed, which leaves room for small things only.
        let mut small: Vec<_> = (0..64).map(|_| Some(vec![0_u8; 16 << 10])).collect();
        let limit = getrlimit(Resource::As);
        setrlimit(
            Resource::As,
            Rlimit {
                current: Some(0),
                ..limit
            },
        )
        .unwrap();
        hoard.extend(std::iter::from_fn(|| {
            let mut block = Vec::<u8>::new();
            block.try_reserve_exact(32 << 10).ok().map(|()| block)
        }));
        small.iter_mut().step_by(2).for_each(|it| *it = None);
        (&server, &client).wait_until(|| !endpoint.state().is_alive());
        setrlimit(Resource::As, limit).unwrap();

        let (stream, endpoint) = (Stream::to(&server, 0), client.connect(&server));
        stream.send_many(&(&server, &client), &endpoint, 1);
        server.wait_until(|| stream.is_delivered());
    });
}
