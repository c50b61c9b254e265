//! Listeners of the protocol layer, as the network and the system meet them.

use std::{
    fs::File,
    io::copy,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{
    Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};
use ucrux::ucp::{
    ConnectionRequest, EndpointOptions, EndpointState, Error, Listener, ListenerOptions, Notify,
};
use ucrux_gtest::{Log, Progress, Target, payload};

use super::{
    namespaces::{in_far, in_namespaces},
    network::add_second_link,
};
use crate::{
    suite::guest::fork,
    ucp::fixture::{Node, only},
};

mod case {
    ucrux_gtest::cases!(super::only("tcp", "lo"), super:
        forked_child_does_not_hold_the_port, clients_hear_of_the_descriptor_limit,
        a_client_may_compute_before_it_greets, a_server_may_compute_before_it_hears,
        a_port_that_only_hangs_up_fails_the_client,
    );
}

mod across_the_link {
    ucrux_gtest::cases!(super::in_namespaces(), super:
        only_the_listeners_port_is_reachable, the_port_may_be_on_any_named_device,
    );
}

fn listen(server: &Node, ip: [u8; 4]) -> (Listener, Log<ConnectionRequest>) {
    let (requests, options) = (Log::new(), ListenerOptions::default());
    let listener = server.listen((ip, 0).into(), &options, requests.sink());
    (listener.unwrap(), requests)
}

/// A local port that leads to `to` for one connection, as `ssh -L` makes.
fn forward(to: SocketAddr) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        let (near, far) = (
            listener.accept().unwrap().0,
            TcpStream::connect(to).unwrap(),
        );
        let relay = |mut from: &TcpStream, mut to: &TcpStream| {
            let _ = (copy(&mut from, &mut to), to.shutdown(Shutdown::Write));
        };
        thread::scope(|scope| {
            scope.spawn(|| relay(&near, &far));
            relay(&far, &near);
        });
    });
    address
}

/// The workers' own addresses have no route, stay silent, or refuse.
fn only_the_listeners_port_is_reachable(target: &Target) {
    let target = target.with("TLS", "tcp");
    // Which side chooses the socket is random.
    for advertised in ["10.9.9.9", "10.1.0.99", "10.1.0.1:1"].repeat(3) {
        talk_through_a_tunnel(&target.with("TCP_ADVERTISE", advertised), [10, 1, 0, 2]);
    }
}

fn the_port_may_be_on_any_named_device(target: &Target) {
    add_second_link();
    let target = target.with("TLS", "tcp").with("NET_DEVICES", "eth0,eth1");
    talk_through_a_tunnel(&target.with("TCP_ADVERTISE", "10.9.9.9"), [10, 1, 0, 12]);
}

fn talk_through_a_tunnel(target: &Target, ip: [u8; 4]) {
    let (client, server) = (Node::new(target), in_far(|| Node::new(target)));
    let (listener, requests) = in_far(|| listen(&server, ip));
    let (both, options) = ((&client, &server), EndpointOptions::default());
    let endpoint = client.connect_socket(forward(listener.address()), &options);
    let accepted = both.wait_for(|| requests.take().pop()).accept().unwrap();
    let endpoint = endpoint.unwrap();
    for (from, to) in [(&endpoint, &server), (&accepted, &client)] {
        from.send(1, payload(1, 1 << 20), Notify::none()).unwrap();
        to.recv(1, vec![0; 1 << 20], to.notify(0)).unwrap();
        let received = both.wait_for(|| to.queue.pop());
        assert!(received.into_vec().unwrap() == payload(1, 1 << 20));
    }
    drop(endpoint);
    both.wait_until(|| accepted.state() == EndpointState::PeerClosed);
}

/// Makes progress calls on a clock that gains a minute with each, until `is_over` with a call's work.
fn progress_rarely(node: &Node, clock: &mut Instant, is_over: impl Fn(usize) -> bool) {
    ().wait_until(|| {
        *clock += Duration::from_secs(60);
        is_over(node.progress_at(*clock))
    });
}

fn a_client_may_compute_before_it_greets(target: &Target) {
    let (client, server) = (Node::new(target), Node::new(target));
    let (listener, requests) = listen(&server, [127, 0, 0, 1]);
    let endpoint = client.connect_socket(listener.address(), &EndpointOptions::default());
    let (endpoint, mut clock) = (endpoint.unwrap(), Instant::now());
    endpoint.send(1, vec![1], Notify::none()).unwrap();
    for hang_ups in 1..=20 {
        progress_rarely(&server, &mut clock, |_| server.count("dropped") == hang_ups);
        // It greets, and then learns that it was too late.
        (0..2).for_each(|_| progress_rarely(&client, &mut clock, |work| work > 0));
        assert_eq!(endpoint.state(), EndpointState::Connecting);
    }
    let both = (&client, &server);
    let _accepted = both.wait_for(|| requests.take().pop()).accept().unwrap();
    both.wait_for(|| server.peek(1));
}

fn a_server_may_compute_before_it_hears(target: &Target) {
    let (client, server) = (Node::new(target), Node::new(target));
    let (listener, requests) = listen(&server, [127, 0, 0, 1]);
    let _endpoint = client.connect_socket(listener.address(), &EndpointOptions::default());
    client.settle();
    let is_over = |_| !requests.is_empty() || server.count("dropped") > 0;
    progress_rarely(&server, &mut Instant::now(), is_over);
    assert_eq!(requests.len(), 1);
}

/// As a tunnel does that leads nowhere.
fn a_port_that_only_hangs_up_fails_the_client(target: &Target) {
    let (client, port) = (Node::new(target), TcpListener::bind("127.0.0.1:0").unwrap());
    port.set_nonblocking(true).unwrap();
    let endpoint = client.connect_socket(port.local_addr().unwrap(), &EndpointOptions::default());
    let endpoint = endpoint.unwrap();
    client.wait_until(|| port.accept().is_err() && !endpoint.state().is_alive());
    let hung_up = EndpointState::Failed(Error::ConnectionReset);
    assert_eq!(endpoint.state(), hung_up);
}

fn forked_child_does_not_hold_the_port(target: &Target) {
    target.isolated(|target, _| {
        let server = Node::new(target);
        let (listener, _requests) = listen(&server, [127, 0, 0, 1]);
        let (address, child) = (
            listener.address(),
            fork(|| thread::sleep(ucrux_gtest::deadline())),
        );
        let _reap = scopeguard::guard((), |()| {
            let _ = (
                kill_process(child, Signal::KILL),
                waitpid(Some(child), WaitOptions::empty()),
            );
        });
        drop(listener);
        let end = Instant::now() + ucrux_gtest::deadline() / 4;
        ().wait_until(|| TcpListener::bind(address).is_ok() || Instant::now() > end);
        TcpListener::bind(address).unwrap();
    });
}

/// Takes every descriptor that is left.
pub(super) fn hoard_descriptors() -> Vec<File> {
    let (current, limit) = (Some(128), getrlimit(Resource::Nofile));
    setrlimit(Resource::Nofile, Rlimit { current, ..limit }).unwrap();
    std::iter::from_fn(|| File::open("/dev/null").ok()).collect()
}

fn clients_hear_of_the_descriptor_limit(target: &Target) {
    target.isolated(|target, _| {
        let (client, server) = (Node::new(target), Node::new(target));
        let (listener, _requests) = listen(&server, [127, 0, 0, 1]);
        let dials: [&dyn Fn() -> _; 2] = [
            &|| client.connect_socket(listener.address(), &EndpointOptions::default()),
            &|| client.connect(&server.address()),
        ];
        for dial in dials {
            let (endpoint, _hoard) = (dial().unwrap(), hoard_descriptors());
            (&client, &server).wait_until(|| !endpoint.state().is_alive());
            assert_eq!(endpoint.state(), EndpointState::Failed(Error::LimitReached));
        }
    });
}
