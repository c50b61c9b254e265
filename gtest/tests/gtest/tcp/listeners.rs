//! Listeners of the protocol layer, as the network and the system meet them.

use std::{
    fs::File,
    io::copy,
    net::{Shutdown, SocketAddr, TcpListener, TcpStream},
    thread,
};

use rustix::process::{
    Resource, Rlimit, Signal, WaitOptions, getrlimit, kill_process, setrlimit, waitpid,
};
use ucrux::ucp::{
    ConnectionRequest, EndpointOptions, EndpointState, Error, Listener, ListenerOptions, Notify,
};
use ucrux_gtest::{Log, Progress, Target, payload};

use super::namespaces::{in_far, in_namespaces};
use crate::{
    suite::guest::fork,
    ucp::fixture::{Node, only},
};

mod case {
    ucrux_gtest::cases!(super::only("tcp", "lo"), super:
        forked_child_does_not_hold_the_port, clients_hear_of_the_descriptor_limit,
    );
}

mod across_the_link {
    ucrux_gtest::cases!(super::in_namespaces(), super: only_the_listeners_port_is_reachable);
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
        let target = target.with("TCP_ADVERTISE", advertised);
        let (client, server) = (Node::new(&target), in_far(|| Node::new(&target)));
        let (listener, requests) = in_far(|| listen(&server, [10, 1, 0, 2]));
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
        let end = std::time::Instant::now() + ucrux_gtest::deadline() / 4;
        ().wait_until(|| TcpListener::bind(address).is_ok() || std::time::Instant::now() > end);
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
