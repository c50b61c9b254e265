//! Addresses, listeners, the choice of paths, hints and options.

use std::{
    io::Write,
    net::TcpStream,
    rc::Rc,
    time::{Duration, Instant},
};

use ucrux::{
    config::Config,
    ucp::{
        Access, Context, EndpointOptions, EndpointState, Error, Features, Hints, ListenerOptions,
        MemoryType, Method, Notify, Operation, Worker, WorkerAddress, query,
    },
};
use ucrux_gtest::{Log, Progress, Target, payload};

use super::fixture::{Duo, Node, only};

fn every_transport() -> Target {
    only("shm", "memory").with("TLS", "all")
}

fn duo(sender: &Target, receiver: &Target) -> Duo {
    Duo::of(Rc::new(Node::new(sender)), Rc::new(Node::new(receiver)))
}

fn transport(duo: &Duo) -> &'static str {
    duo.endpoint.paths().messages.unwrap().transport
}

#[test]
fn the_best_allowed_path_wins_and_the_others_say_why() {
    let all = every_transport();
    let near = duo(&all, &all);
    let paths = near.endpoint.paths();
    assert_eq!((transport(&near), paths.fell_back), ("shm", false));
    assert!(
        paths.to_string().contains("not tcp/lo: it is slower"),
        "{paths}"
    );
    assert_eq!(
        transport(&Duo::of(near.sender.clone(), near.sender.clone())),
        "self"
    );
    for (allocated, atomics) in [(true, Method::Direct), (false, Method::Packets)] {
        let (_region, key) = near.window(8, allocated);
        let method = |operation| near.endpoint.path_to(&key, operation).unwrap().method;
        assert_eq!(
            [Operation::Put, Operation::Atomic].map(method),
            [Method::Direct, atomics]
        );
    }
    assert_eq!(transport(&duo(&all, &all.with("TLS", "^sm"))), "tcp");

    let fabric = only("dc_mlx5", "softnic0:1").with("TLS", "rc_x,dc");
    for (peers, expected) in [(2, "rc_mlx5"), (1000, "dc_mlx5")] {
        assert_eq!(
            transport(&duo(&fabric.with("NUM_EPS", peers), &fabric)),
            expected
        );
    }
    let error = near
        .sender
        .connect(&Node::new(&fabric).address())
        .unwrap_err();
    assert!(error.kind() == Error::Unreachable && error.to_string().contains("shm/memory: "));
}

#[test]
fn strict_mode_refuses_emulation() {
    let duo = Duo::new(
        &only("shm", "memory")
            .with("SHM_SINGLE_COPY", "n")
            .with("STRICT", "y"),
    );
    let (_region, key) = duo.window(8, false);
    assert_eq!(
        duo.endpoint.put_inject(b"x", key.at(0)),
        Err(Error::Unsupported)
    );
}

#[test]
fn compact_addresses_lead_to_the_best_path() {
    let fabric = only("rc_mlx5", "softnic0:1");
    for (target, best) in [
        (every_transport(), "shm"),
        (only("tcp", "lo"), "tcp"),
        (fabric, "rc_mlx5"),
    ] {
        let nodes = [Node::new(&target), Node::new(&target)];
        let mut lazily = EndpointOptions::default();
        lazily.lazy = true;
        let endpoints = [(0, 1), (1, 0)].map(|(from, to)| {
            let compact = nodes[to].compact_address().unwrap();
            assert_eq!(compact.as_bytes().len(), 64);
            let address = WorkerAddress::from_bytes(compact.as_bytes()).unwrap();
            nodes[from].connect_with(&address, &lazily).unwrap()
        });
        for endpoint in &endpoints {
            endpoint
                .send(1, payload(1, 300_000), Notify::none())
                .unwrap();
        }
        for (node, endpoint) in nodes.iter().zip(&endpoints) {
            node.recv(1, vec![0; 300_000], node.notify(0)).unwrap();
            let done = nodes[..].wait_for(|| node.queue.pop());
            assert_eq!(
                (done.message.unwrap().source, node.count("peers")),
                (endpoint.peer(), 1)
            );
            assert!(done.into_vec().unwrap() == payload(1, 300_000));
            assert_eq!(endpoint.paths().messages.unwrap().transport, best);
        }
    }
}

#[test]
fn bad_and_stale_addresses_fail_cleanly() {
    let (node, address) = (
        Node::new(&every_transport()),
        Node::new(&every_transport()).address(),
    );
    let mut bytes = address.as_bytes().to_vec();
    for len in 0..bytes.len() {
        assert_eq!(
            WorkerAddress::from_bytes(&bytes[..len]).unwrap_err().kind(),
            Error::InvalidAddress
        );
    }
    bytes[0] += 1;
    assert_eq!(
        WorkerAddress::from_bytes(&bytes).unwrap_err().kind(),
        Error::VersionMismatch
    );
    let endpoint = node.connect(&address).unwrap();
    node.wait_until(|| matches!(endpoint.state(), EndpointState::Failed(_)));
}

#[test]
fn a_listener_accepts_rejects_and_checks_the_token() {
    let nodes = [Node::new(&every_transport()), Node::new(&every_transport())];
    let ([client, server], all, requests) = (&nodes, &nodes[..], Log::new());
    let mut options = ListenerOptions::default();
    options.token = b"secret".to_vec();
    let listener = server
        .listen(([127, 0, 0, 1], 0).into(), &options, requests.sink())
        .unwrap();
    let address = listener.address();
    let dial = |token: &[u8]| {
        let mut options = EndpointOptions::default();
        options.token = token.to_vec();
        client.connect_socket(address, &options)
    };
    let fails_with = |endpoint: ucrux::ucp::Endpoint, cause| {
        all.wait_until(|| !endpoint.state().is_alive());
        assert_eq!(endpoint.state(), EndpointState::Failed(cause));
    };
    TcpStream::connect(address)
        .unwrap()
        .write_all(b"GET / HTTP/1.1\r\n")
        .unwrap();
    for token in [&b""[..], b"secre", b"secreT"] {
        fails_with(dial(token).unwrap(), Error::Rejected);
    }
    assert!(requests.is_empty() && server.count("dropped") == 4);
    let unwanted = dial(b"secret").unwrap();
    all.wait_for(|| requests.take().pop()).reject();
    fails_with(unwanted, Error::Rejected);

    let endpoint = dial(b"secret").unwrap();
    endpoint.send(1, b"early".to_vec(), Notify::none()).unwrap();
    let accepted = all.wait_for(|| requests.take().pop()).accept().unwrap();
    assert_eq!(all.wait_for(|| server.peek(1)).source, accepted.peer());
    drop((endpoint, listener));
    all.wait_until(|| accepted.state() == EndpointState::PeerClosed);
    match dial(b"secret") {
        Ok(endpoint) => fails_with(endpoint, Error::Unreachable),
        Err(error) => assert_eq!(error.kind(), Error::Unreachable),
    }
}

#[test]
fn a_query_meets_its_hints_or_names_the_one_it_cannot() {
    let transports = every_transport().context();
    let offers = query(&transports, &Hints::default()).unwrap();
    assert_eq!(
        offers.iter().map(|it| it.devices.len()).collect::<Vec<_>>(),
        [3, 2, 2]
    );
    assert!(
        offers
            .iter()
            .all(|it| it.provides.memory_types == [MemoryType::Host])
    );
    let open = Context::open(&transports, &offers[2]).unwrap();
    assert_eq!(open.offer(), &offers[2]);

    let unmet = |change: fn(&mut Hints)| {
        let mut hints = Hints::default();
        change(&mut hints);
        query(&only("tcp", "lo").context(), &hints)
            .unwrap_err()
            .to_string()
    };
    assert!(unmet(|it| it.features |= Features::ONE_SIDED).contains("ONE_SIDED"));
    assert!(unmet(|it| it.memory_types.push(MemoryType::Cuda)).contains("memory_types = cuda"));
    assert!(unmet(|it| it.api_version = 99).contains("api_version = 99"));

    let [mut renamed, mut inflated] = [offers[1].clone(), offers[1].clone()];
    renamed.devices[0].1 = "other".into();
    inflated.provides.features |= Features::INTER_HOST;
    assert_eq!(
        Context::open(&transports, &renamed).unwrap_err().kind(),
        Error::NoDevice
    );
    assert_eq!(
        Context::open(&transports, &inflated).unwrap_err().kind(),
        Error::Unsupported
    );
    open.allocate(8, Access::READ).unwrap();
}

#[test]
fn the_environment_beats_the_option_for_device_rdma() {
    for environment in [None, Some(true), Some(false)] {
        for option in [true, false] {
            let stated =
                environment.map(|on| ("UCRUX_USE_DEVICE_RDMA", if on { "y" } else { "n" }));
            let config =
                Config::from_vars(stated.into_iter().chain([("UCRUX_TLS", "self")])).unwrap();
            let context = Context::new(&ucrux::builder().config(config).build().unwrap()).unwrap();
            let worker = Worker::new(&context).unwrap();
            let endpoint = worker.connect(&worker.address()).unwrap();
            let expected = environment.unwrap_or(option);
            assert_eq!(
                endpoint.set_use_device_rdma(option).is_ok(),
                expected == option
            );
            assert_eq!(endpoint.uses_device_rdma(), expected);
        }
    }
    let duo = Duo::new(&only("dc_mlx5", "softnic0:1"));
    for (option, method) in [(true, Method::Direct), (false, Method::Packets)] {
        duo.endpoint.set_use_device_rdma(option).unwrap();
        assert_eq!(duo.endpoint.paths().bulk.unwrap().method, method);
    }
}

#[test]
fn a_path_that_fails_to_attach_gives_way_unless_strict() {
    let folder = std::env::temp_dir().join(format!("ucrux-fallback-{}", std::process::id()));
    std::fs::create_dir(&folder).unwrap();
    let target = every_transport()
        .with("SHM_SOCKET_DIR", folder.display())
        .with("SHM_USE_PROC_LINK", "n");
    let [lenient, strict, receiver] =
        [&target, &target.with("STRICT", "y"), &target].map(Node::new);
    std::fs::remove_dir_all(&folder).unwrap();
    let [slow, refused] =
        [&lenient, &strict].map(|node| node.connect(&receiver.address()).unwrap());
    (0..50).for_each(|number| slow.send(1, vec![number], Notify::none()).unwrap());
    let all = [&lenient, &strict, &receiver];
    for number in 0..50 {
        let mut byte = [0];
        all[..].wait_for(|| receiver.try_recv(1, &mut byte));
        assert_eq!(byte, [number]);
    }
    let paths = slow.paths();
    assert!(paths.fell_back && paths.messages.unwrap().transport == "tcp");
    all[..].wait_until(|| refused.state() == EndpointState::Failed(Error::Unsupported));
}

#[test]
fn a_silent_client_is_pushed_out_only_after_a_second() {
    let (server, requests) = (Node::new(&only("shm", "memory")), Log::new());
    let (address, options) = (([127, 0, 0, 1], 0).into(), ListenerOptions::default());
    let listener = server.listen(address, &options, requests.sink()).unwrap();
    let started = Instant::now();
    let _silent = [(); 257].map(|()| {
        server.progress();
        TcpStream::connect(listener.address()).unwrap()
    });
    server.wait_until(|| server.count("dropped") > 0);
    assert!(started.elapsed() >= Duration::from_secs(1));
    assert!(requests.is_empty());
}
