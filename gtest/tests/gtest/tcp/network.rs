//! Routes and links, between two network namespaces.

use std::{
    fs,
    io::Read,
    net::{TcpListener, TcpStream},
    path::Path,
    rc::Rc,
    time::Instant,
};

use ucrux::{
    transports::{RcVerbs, SOFTNIC, Tcp},
    ucp,
    uct::{Capabilities, Context, EndpointState, Error},
};
use ucrux_gtest::{Entity, EventLoop, Pair, Progress, Stream, Target};

use super::{
    PEER_TIMEOUT, impatient,
    namespaces::{hide, in_far, in_namespaces, ip, set_host_name},
    on, port, ranked,
};
use crate::ucp::fixture::{Duo, Node, only};

mod case {
    ucrux_gtest::cases!(super::in_namespaces(), super:
        silent_link, short_outage, decoy_interface, silent_first_route, detour_is_reported,
        ipv6_only, link_local_only, reachable_one_way, no_route, loopback_stays_local,
        full_queue_of_callers, named_device_is_the_only_one, excluded_device_is_left_out,
        introductions_keep_to_the_named_port, hosts_without_a_boot_id_differ_by_name,
    );
}

fn far_entity(target: &Target) -> Entity {
    in_far(|| target.entity())
}

fn pair_across(target: &Target) -> Pair {
    Pair::new(Rc::new(target.entity()), Rc::new(far_entity(target)))
}

/// `far` then drops whatever arrives, without a word.
fn silence_far() {
    in_far(|| ip(&["address del 10.1.0.2/24 dev eth0"]));
}

#[track_caller]
fn assert_delivers(sender: &Entity, receiver: &Entity) {
    let (stream, endpoint) = (Stream::to(receiver, 0), sender.connect(receiver));
    stream.send_many(&(sender, receiver), &endpoint, 100);
    (sender, receiver).flush(&endpoint).unwrap();
    (sender, receiver).wait_until(|| stream.is_delivered());
    assert_eq!(sender.counter("connections"), 1);
}

/// The kernel by itself would take a quarter of an hour, or for ever.
fn silent_link(target: &Target) {
    let target = impatient(target);
    let [idle, writing, blocked] = [(); 3].map(|()| [(); 2].map(|()| pair_across(&target)));
    let (dialers, unanswering) = ([(); 2].map(|()| target.entity()), far_entity(&target));
    for pair in &blocked {
        (0..4).for_each(|_| (Stream::new(0).fill(&pair.endpoint), pair.sender.settle()).0);
    }
    (0..4).for_each(|_| (&idle[..], &writing[..]).settle());

    silence_far();
    let start = Instant::now();
    (writing.iter()).for_each(|pair| Stream::new(0).fill(&pair.endpoint));
    let _dials = dialers.each_ref().map(|it| it.connect(&unanswering));
    let senders = [&idle, &writing, &blocked].map(|it| it.each_ref().map(|pair| &*pair.sender));
    let survivors = [&senders[..], &[dialers.each_ref()]].concat();
    let polling: Vec<_> = survivors.iter().map(|[first, _]| *first).collect();
    let sleeping = survivors.iter().map(|[_, it]| EventLoop::new(&it.worker));
    let sleeping: Vec<_> = sleeping.collect();
    let mut survivors = survivors.as_flattened().iter();
    (&polling[..], &sleeping[..])
        .wait_until(|| survivors.clone().all(|it| !it.failures.is_empty()));
    println!("all failed after {:?} of {PEER_TIMEOUT:?}", start.elapsed());
    for survivor in survivors.by_ref().take(6) {
        assert_eq!(survivor.failures.take(), [(0, Error::TimedOut)]);
    }
    survivors.for_each(|dialer| assert_eq!(dialer.failures.take(), [(0, Error::Unreachable)]));
}

fn short_outage(target: &Target) {
    let pair = pair_across(&target.with("TCP_PEER_TIMEOUT", "1m"));
    let stream = Stream::to(&pair.receiver, 0);
    pair.settle();
    silence_far();
    stream.fill(&pair.endpoint);
    (0..12).for_each(|_| pair.settle());
    assert_eq!(stream.received(), 0);
    in_far(|| ip(&["address add 10.1.0.2/24 dev eth0"]));
    pair.wait_until(|| stream.is_delivered());
    pair.assert_healthy();
}

/// Both hosts have a container bridge with the same address. On it, at home, the peer's port is
/// held by something that never answers; it must not get the messages.
fn decoy_interface(target: &Target) {
    let bridge = [
        "link add name docker0 type veth peer name stub",
        "address add 172.17.0.1/16 dev docker0",
        "link set docker0 up",
    ];
    ip(&bridge);
    in_far(|| ip(&bridge));
    let sender = target.entity();
    let found = sender.context.discover();
    let tcp = found.into_iter().find(|it| it.transport == "tcp").unwrap();
    let devices: Vec<_> = tcp.devices.unwrap().into_iter().map(|it| it.name).collect();
    assert_eq!(devices, ["eth0", "docker0", "lo"]);

    let receiver = far_entity(&on("docker0"));
    let decoy = TcpListener::bind(("172.17.0.1", port(&receiver))).unwrap();
    assert_delivers(&sender, &receiver);
    drop(sender);
    decoy.set_nonblocking(true).unwrap();
    if let Ok((mut socket, _)) = decoy.accept() {
        let heard = socket.read_to_end(&mut Vec::new()).unwrap();
        assert!(heard <= 24, "more than a hello");
    }
}

/// The first address is dropped on the way, the second refuses, and the third accepts in silence.
fn silent_first_route(target: &Target) {
    let _mute = in_far(|| TcpListener::bind("10.1.0.2:7000")).unwrap();
    let routes = "10.1.0.99,10.1.0.2:7001,10.1.0.2:7000,10.1.0.2";
    let receiver = far_entity(&target.with("TCP_ADVERTISE", routes));
    assert_delivers(&target.with("TCP_PEER_TIMEOUT", "60m").entity(), &receiver);
}

fn detour_is_reported(target: &Target) {
    in_far(|| {
        ip(&[
            "link add name island type veth peer name stub",
            "address add 10.2.0.2/24 dev island",
            "link set island up",
        ]);
    });
    let (sender, receiver) = (target.entity(), far_entity(&on("island")));
    assert_delivers(&sender, &receiver);
    assert_eq!(sender.md.fallbacks().len(), 1);

    let strict = target.with("STRICT", "y").entity();
    let endpoint = strict.connect(&receiver);
    let refused = EndpointState::Failed(Error::Unsupported);
    (&strict, &receiver).wait_until(|| endpoint.state() == refused);
}

/// Leaves each side one address.
fn renumber(near: &str, far: &str) {
    let renumber = |address: &str| {
        let add = format!("address add {address}/64 dev eth0 nodad");
        ip(&["address flush dev eth0", "-4 address flush dev lo", &add]);
    };
    renumber(near);
    in_far(|| renumber(far));
}

fn ipv6_only(target: &Target) {
    renumber("fd00:1::1", "fd00:1::2");
    assert_delivers(&target.entity(), &far_entity(target));
    assert_delivers(&on("lo").entity(), &on("lo").entity());
}

fn link_local_only(target: &Target) {
    renumber("fe80::1", "fe80::2");
    assert_delivers(&target.entity(), &far_entity(target));
}

/// As behind NAT, one side's address leads nowhere. Both connect at once, with either rank.
fn reachable_one_way(target: &Target) {
    let mut hidden_chose = [false; 2];
    while hidden_chose != [true; 2] {
        let hidden = target.with("TCP_ADVERTISE", "10.1.0.99").entity();
        let address = hidden.iface.address().clone();
        let sides = ranked([hidden, far_entity(target)]);
        let rank = usize::from(*sides[0].iface.address() != address);
        hidden_chose[rank] = true;
        let (hidden, public) = (&sides[rank], &sides[1 - rank]);
        let (stream, inward) = (Stream::to(hidden, 0), in_far(|| public.connect(hidden)));
        assert_delivers(hidden, public);
        stream.send_many(&&sides[..], &inward, 1);
        sides[..].wait_until(|| stream.is_delivered());
    }
}

fn no_route(target: &Target) {
    let lost = far_entity(&target.with("TCP_ADVERTISE", "10.9.9.9"));
    let error = (target.entity().iface)
        .check_reachable(lost.iface.address())
        .unwrap_err();
    assert_eq!(error.kind(), Error::Unreachable);
    assert!(error.to_string().contains("10.9.9.9"), "{error}");
}

fn loopback_stays_local(target: &Target) {
    let (near, far) = (on("lo").entity(), far_entity(&on("lo")));
    assert!(!near.has(Capabilities::INTER_HOST));
    for entity in [near, target.entity()] {
        let error = entity.iface.connect(far.iface.address()).unwrap_err();
        assert_eq!(error.kind(), Error::Unreachable);
    }
}

/// The kernel ignores calls that do not fit in the queue, as a dead host would.
fn full_queue_of_callers(target: &Target) {
    in_far(|| fs::write("/proc/sys/net/core/somaxconn", "1")).unwrap();
    let (busy, patient) = (
        far_entity(target),
        impatient(target).with("CONNECT_TIMEOUT", "inf"),
    );
    let callers = [(); 4].map(|()| patient.entity());
    let endpoints = callers.each_ref().map(|it| it.connect(&busy));
    let end = Instant::now() + PEER_TIMEOUT * 3 / 2;
    callers[..].wait_until(|| Instant::now() > end);
    for endpoint in &endpoints {
        (&callers[..], &busy).wait_connected(endpoint);
    }
}

/// Adds `eth1`, in the subnet of `eth0`. The routing table prefers `eth0`.
pub(super) fn add_second_link() {
    ip(&["link add name eth1 type veth peer name eth1 netns far"]);
    let host = |last: u8| {
        let add = format!("address add 10.1.0.{last}/24 dev eth1 metric 9");
        ip(&["link set eth1 addrgenmode none", &add, "link set eth1 up"]);
        for device in ["all", "eth1"] {
            fs::write(format!("/proc/sys/net/ipv4/conf/{device}/rp_filter"), "0").unwrap();
        }
    };
    host(11);
    in_far(|| host(12));
}

/// The bytes that have passed this namespace's `eth0`, either way.
fn bytes_on_eth0() -> u64 {
    let table = fs::read_to_string("/proc/thread-self/net/dev").unwrap();
    let row = table.lines().find_map(|it| it.trim().strip_prefix("eth0:"));
    let fields = row.unwrap().split_whitespace().step_by(8);
    fields.map(|it| it.parse::<u64>().unwrap()).sum()
}

fn assert_keeps_to_eth1(net_devices: &str) {
    add_second_link();
    let target = on("eth1").with("NET_DEVICES", net_devices);
    let (near, far) = (target.entity(), far_entity(&target));
    assert_delivers(&near, &far);
    assert_eq!(bytes_on_eth0(), 0);
    assert_delivers(&target.entity(), &near);
    for ip in ["10.1.0.2", "10.1.0.12"] {
        let through_eth0 = TcpStream::connect((ip, port(&far)));
        assert!(through_eth0.is_err(), "{ip}");
    }
}

fn named_device_is_the_only_one(_: &Target) {
    assert_keeps_to_eth1("eth1");
}

fn excluded_device_is_left_out(_: &Target) {
    assert_keeps_to_eth1("^eth0");
}

/// The IPv4 addresses at which this namespace has listening sockets, and whether there are others.
fn listening_addresses() -> (Vec<[u8; 4]>, bool) {
    let listening = |table: &str| -> Vec<String> {
        let text = fs::read_to_string(format!("/proc/thread-self/net/{table}")).unwrap_or_default();
        let rows = text.lines().map(|it| it.split_whitespace().collect());
        let rows = rows.filter(|row: &Vec<_>| row[3] == "0A");
        rows.map(|row| row[1][..8].to_owned()).collect()
    };
    let parse = |hex: &String| u32::from_str_radix(hex, 16).unwrap().to_ne_bytes();
    let ipv4 = listening("tcp").iter().map(parse).collect();
    (ipv4, !listening("tcp6").is_empty())
}

/// The card has no DC, so only `tcp` can introduce the workers.
fn introductions_keep_to_the_named_port(_: &Target) {
    add_second_link();
    let card = only("rc_verbs", "softnic0:1").built_by(|| {
        let builder = Context::builder().settings(ucp::SETTINGS);
        (builder.transport(Tcp::new())).transport(RcVerbs::with_emulator(&SOFTNIC))
    });
    let roce = [("ports/1/gid_attrs/ndevs/3", "eth1\n")];
    let ipoib = [
        ("device/net/eth0/dev_port", "1\n"),
        ("device/net/eth1/dev_port", "0\n"),
    ];
    for files in [&[][..], &roce, &ipoib] {
        hide("/sys/class");
        for (name, text) in files {
            let file = Path::new("/sys/class/infiniband/softnic0").join(name);
            fs::create_dir_all(file.parent().unwrap()).unwrap();
            fs::write(file, text).unwrap();
        }
        for transports in ["rc", "rc,tcp", "all", "^tcp"] {
            let (card, mut expected) = (card.with("TLS", transports), Vec::new());
            let node = Node::new(&card);
            expected.extend((!files.is_empty() && transports != "^tcp").then_some([10, 1, 0, 11]));
            assert_eq!(listening_addresses(), (expected.clone(), false));
            drop(node);
            if !expected.is_empty() {
                Duo::new(&card).flushed().unwrap();
            }
        }
    }
}

/// Every host's first network namespace has the same number.
fn hosts_without_a_boot_id_differ_by_name(_: &Target) {
    hide("/proc/sys/kernel/random");
    let [one, same, other] = ["one", "one", "other"].map(|name| {
        set_host_name(name);
        on("lo").entity()
    });
    assert_delivers(&one, &same);
    let error = one.iface.connect(other.iface.address()).unwrap_err();
    assert_eq!(error.kind(), Error::Unreachable);
}
