//! `tcp` over two links between two network namespaces.

use std::{
    collections::BTreeSet,
    fs,
    net::{Ipv4Addr, TcpStream},
    thread,
    time::{Duration, Instant},
};

use rustix::process::{PidfdFlags, PidfdGetfdFlags, getpid, pidfd_getfd, pidfd_open};
use ucrux::ucp::{
    CompletionQueue, Endpoint, EndpointOptions, EndpointState, Error,
    LaneState::{Down, Unused, Up},
    Notify,
};
use ucrux_gtest::{Progress, Target, logged};

use super::{bytes_on, states, traffic::Traffic};
use crate::{
    tcp::namespaces::{hide, in_far, in_namespaces, ip},
    ucp::fixture::{Duo, Node},
};

mod case {
    ucrux_gtest::cases!(super::in_namespaces().with("TLS", "tcp"), super:
        either_link_may_be_taken_down, either_link_may_drop_its_packets, short_messages_use_one_link_until_it_fails,
        the_limits_on_rails_are_obeyed, a_busy_peer_loses_no_link, a_peers_end_is_no_failover,
        a_peer_on_this_host_has_no_rails, a_containers_bridge_is_no_lane, a_reset_link_does_not_end_a_busy_peer,
        a_peer_that_seldom_calls_progress_loses_no_link, a_busy_peer_gets_no_further_lane,
        connections_spread_over_equal_links, the_nearer_card_comes_first,
        a_lane_does_not_come_back_on_another_link, a_detour_is_shown_by_its_device,
        connecting_passes_over_a_silent_link, a_link_may_fail_while_the_peer_computes_before_its_first_call,
        a_vlan_on_a_fast_card_beats_a_slow_card_and_a_tunnel_carries_nothing,
    );
}

/// The link `eth1` is 10.1.1.0/24, beside `eth0`, which is 10.1.0.0/24.
fn add_second_link() {
    // It describes the real host's devices, which may have the same names.
    hide("/sys/class/net");
    ip(&["link add name eth1 type veth peer name eth1 netns far"]);
    let host = |address| {
        ip(&[
            "link set eth1 addrgenmode none",
            &format!("address add {address}/24 dev eth1"),
            "link set eth1 up",
        ])
    };
    host("10.1.1.1");
    in_far(|| host("10.1.1.2"));
}

/// The kernel reports a carrier up to a second late, and a device without one ranks last.
fn wait_for_carriers() {
    thread::sleep(Duration::from_millis(1200));
}

/// A worker in each namespace.
struct Hosts {
    near: Node,
    far: Option<Node>,
}

impl Hosts {
    fn new(target: &Target) -> Self {
        let (near, far) = (Node::new(target), Some(in_far(|| Node::new(target))));
        Self { near, far }
    }

    fn leave_far_alone(&self, time: Duration) {
        let end = Instant::now() + time;
        self.near.wait_until(|| Instant::now() > end);
    }

    fn connect(&self) -> Endpoint {
        let endpoint = (self.near.connect(&self.far.as_ref().unwrap().address())).unwrap();
        self.wait_until(|| endpoint.state() == EndpointState::Connected);
        endpoint
    }

    /// Sends a message to `far`.
    fn transfer(&self, endpoint: &Endpoint, len: usize) {
        let (far, queue) = (self.far.as_ref().unwrap(), CompletionQueue::new(1));
        far.recv(1, vec![0; len], queue.notify(0)).unwrap();
        endpoint.send(1, vec![0; len], Notify::none()).unwrap();
        self.wait_until(|| !queue.is_empty());
    }

    fn traffic(&self) -> Traffic<'_, Self> {
        Traffic::new(self, &self.near, self.far.as_ref().unwrap())
    }
}

impl Progress for Hosts {
    fn progress(&self) -> usize {
        self.near.progress() + in_far(|| self.far.as_ref().map_or(0, Node::progress))
    }
}

fn set_up(link: usize, is_up: bool) {
    ip(&[&format!(
        "link set eth{link} {}",
        if is_up { "up" } else { "down" }
    )]);
}

/// With a wrong hardware address for the other end, every packet is dropped without a word.
fn set_delivering(link: usize, delivers: bool) {
    let misdirect = |host| match delivers {
        true => ip(&[&format!("neigh del 10.1.{link}.{host} dev eth{link}")]),
        false => ip(&[&format!(
            "neigh replace 10.1.{link}.{host} dev eth{link} lladdr 2:0:0:0:0:1"
        )]),
    };
    misdirect(2);
    in_far(|| misdirect(1));
}

fn cut_each_link_in_turn(target: &Target, set_working: fn(usize, bool)) {
    add_second_link();
    let hosts = Hosts::new(target);
    let mut traffic = hosts.traffic();
    traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up] && states(&it.back) == [Up, Up]);
    for link in [0, 1] {
        let device = format!("eth{link}");
        let log = logged(|| {
            traffic.round(|| set_working(link, false));
            traffic.rounds_until(|it| states(&it.endpoint)[link] == Down);
            assert_ne!(traffic.endpoint.paths().messages.unwrap().device, device);
            let before = bytes_on(&traffic.endpoint, &device);
            traffic.round(|| set_working(link, true));
            traffic.rounds_until(|it| {
                bytes_on(&it.endpoint, &device) > before + (8 << 20) && states(&it.back) == [Up, Up]
            });
        });
        let lane = format!("tcp/{device} to {}", hosts.far.as_ref().unwrap().address());
        let count = |news| log.matches(&format!("{lane} {news}")).count();
        assert_eq!((count("is down"), count("is up again")), (1, 1), "{log}");
    }
    assert!(hosts.near.count("failovers") >= 2 && hosts.near.count("recoveries") >= 2);
    hosts.wait_until(|| hosts.near.count("retained_bytes") == 0);
}

fn either_link_may_be_taken_down(target: &Target) {
    cut_each_link_in_turn(target, set_up);
}

fn either_link_may_drop_its_packets(target: &Target) {
    cut_each_link_in_turn(&target.with("NET_DEVICES", "eth0,eth1"), set_delivering);
}

fn short_messages_use_one_link_until_it_fails(target: &Target) {
    add_second_link();
    let hosts = Hosts::new(target);
    let (traffic, far) = (hosts.traffic(), hosts.far.as_ref().unwrap());
    for number in 0..200u8 {
        if number == 100 {
            assert_eq!(states(&traffic.endpoint), [Up, Unused]);
            set_delivering(0, false);
        }
        traffic
            .endpoint
            .send(1, vec![number], Notify::none())
            .unwrap();
        let mut byte = [0];
        hosts.wait_for(|| far.try_recv(1, &mut byte));
        assert_eq!(byte, [number]);
    }
    assert_eq!(states(&traffic.endpoint), [Down, Up]);
}

fn the_limits_on_rails_are_obeyed(target: &Target) {
    add_second_link();
    let limited = ["MAX_RNDV_RAILS", "MAX_RMA_RAILS", "MAX_EAGER_RAILS"]
        .iter()
        .fold(target.clone(), |it, name| it.with(name, 1));
    let hosts = Hosts::new(&limited.with("NET_DEVICES", "eth0,eth1"));
    let mut traffic = hosts.traffic();
    (0..20).for_each(|_| traffic.round(|| {}));
    let bytes =
        ["eth0", "eth1"].map(|it| bytes_on(&traffic.endpoint, it) + bytes_on(&traffic.back, it));
    assert_eq!(bytes.iter().filter(|&&it| it > 0).count(), 1, "{bytes:?}");

    let hosts = Hosts::new(&target.with("NET_DEVICES", "eth0"));
    let mut traffic = hosts.traffic();
    traffic.round(|| {});
    assert_eq!(traffic.endpoint.paths().lanes, []);
}

/// The device on which each of 24 pairs of workers ends up, if long transfers may take only one.
fn devices_chosen(target: &Target) -> BTreeSet<String> {
    wait_for_carriers();
    let choose = |_| {
        let hosts = Hosts::new(&target.with("MAX_RNDV_RAILS", 1));
        let endpoint = hosts.connect();
        hosts.transfer(&endpoint, 2 << 20);
        let best = endpoint.paths().lanes.remove(0).device;
        while endpoint.paths().messages.unwrap().device != best {
            hosts.transfer(&endpoint, 1);
        }
        best
    };
    (0..24).map(choose).collect()
}

fn connections_spread_over_equal_links(target: &Target) {
    add_second_link();
    assert_eq!(devices_chosen(target).len(), 2);
}

fn make_eth1_the_nearer() {
    for (device, processors) in [("eth0", "100000"), ("eth1", "0-1023")] {
        let card = format!("/sys/class/net/{device}/device");
        fs::create_dir_all(&card).unwrap();
        fs::write(card + "/local_cpulist", processors).unwrap();
    }
}

fn the_nearer_card_comes_first(target: &Target) {
    add_second_link();
    make_eth1_the_nearer();
    assert_eq!(Vec::from_iter(devices_chosen(target)), ["eth1"]);
}

fn a_vlan_on_a_fast_card_beats_a_slow_card_and_a_tunnel_carries_nothing(target: &Target) {
    add_second_link();
    wait_for_carriers();
    let describe = |device: &str, folder: &str, speed: &str| {
        fs::create_dir_all(format!("/sys/class/net/{device}/{folder}")).unwrap();
        fs::write(format!("/sys/class/net/{device}/speed"), speed).unwrap();
    };
    let idle_link = || {
        let hosts = Hosts::new(target);
        let mut traffic = hosts.traffic();
        (0..10).for_each(|_| traffic.round(|| {}));
        ["eth0", "eth1"]
            .into_iter()
            .find(|it| bytes_on(&traffic.endpoint, it) == 0)
    };
    describe("eth0", "device", "1000");
    describe("eth1", "queues", "100000");
    assert_eq!(idle_link(), Some("eth1"));
    describe("eth1", "lower_bond0/lower_ens1/device", "100000");
    assert_eq!(idle_link(), Some("eth0"));
}

fn connecting_passes_over_a_silent_link(target: &Target) {
    add_second_link();
    // Whichever link the workers draw, it is the silent one in one of the rounds.
    let hosts = Hosts::new(&target.with("NET_DEVICES", "eth0,eth1"));
    let mut options = EndpointOptions::default();
    options.separate = true;
    let mut endpoints = Vec::new();
    for link in [0, 1, 0] {
        set_delivering(link, false);
        let endpoint = (hosts.near).connect_with(&hosts.far.as_ref().unwrap().address(), &options);
        let endpoint = endpoints.push_mut(endpoint.unwrap());
        hosts.transfer(endpoint, 1);
        assert_eq!(
            endpoint.paths().messages.unwrap().device,
            format!("eth{}", 1 - link)
        );
        set_delivering(link, true);
    }
}

fn a_link_may_fail_while_the_peer_computes_before_its_first_call(target: &Target) {
    add_second_link();
    wait_for_carriers();
    make_eth1_the_nearer();
    // The workers draw which of them chooses the socket.
    for _ in 0..3 {
        let hosts = Hosts::new(&target.with("NET_DEVICES", "eth0,eth1"));
        let endpoint = (hosts.near.connect(&hosts.far.as_ref().unwrap().address())).unwrap();
        hosts.leave_far_alone(Duration::from_millis(400));
        set_delivering(1, false);
        hosts.transfer(&endpoint, 1);
        set_delivering(1, true);
    }
}

fn a_busy_peer_gets_no_further_lane(target: &Target) {
    add_second_link();
    let hosts = Hosts::new(target);
    let (far, busy) = (hosts.far.as_ref().unwrap(), Duration::from_millis(600));
    let endpoint = in_far(|| far.connect(&hosts.near.address()).unwrap());
    hosts.wait_until(|| endpoint.state() == EndpointState::Connected);
    let count_descriptors = || fs::read_dir("/proc/self/fd").unwrap().count();
    let receive_from_busy_peer = |meanwhile: &dyn Fn()| {
        let queue = CompletionQueue::new(1);
        in_far(|| endpoint.send(1, vec![7; 256 << 10], Notify::none())).unwrap();
        in_far(|| far.progress());
        hosts
            .near
            .recv(1, vec![0; 256 << 10], queue.notify(0))
            .unwrap();
        hosts.leave_far_alone(busy);
        meanwhile();
        hosts.wait_until(|| !queue.is_empty());
        assert_eq!(queue.pop().unwrap().into_vec().unwrap(), [7; 256 << 10]);
    };
    let before = count_descriptors();
    receive_from_busy_peer(&|| assert_eq!(count_descriptors(), before));
    // A cut during the wait is noticed all the same.
    receive_from_busy_peer(&|| set_delivering(0, false));
}

fn a_lane_does_not_come_back_on_another_link(target: &Target) {
    add_second_link();
    let hosts = Hosts::new(target);
    let mut traffic = hosts.traffic();
    traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up] && states(&it.back) == [Up, Up]);
    set_up(0, false);
    // A long outage ends the sockets, and both sides dial again.
    reset_sockets_at(Ipv4Addr::new(10, 1, 0, 1));
    reset_sockets_at(Ipv4Addr::new(10, 1, 0, 2));
    let end = Instant::now() + Duration::from_secs(1);
    traffic.rounds_until(|_| Instant::now() > end);
    assert_eq!(states(&traffic.endpoint), [Down, Up]);
    set_up(0, true);
    let before = bytes_on(&traffic.endpoint, "eth0");
    traffic.rounds_until(|it| bytes_on(&it.endpoint, "eth0") > before);
}

fn a_detour_is_shown_by_its_device(target: &Target) {
    add_second_link();
    set_delivering(0, false);
    let hosts = Hosts::new(target);
    let endpoint = hosts.connect();
    let paths = endpoint.paths();
    assert_eq!(paths.messages.unwrap().device, "eth1");
    assert!(
        paths.lanes.iter().all(|it| it.device == "eth1"),
        "{:?}",
        paths.lanes
    );
}

fn a_busy_peer_loses_no_link(target: &Target) {
    add_second_link();
    let hosts = Hosts::new(target);
    let mut traffic = hosts.traffic();
    traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up]);
    traffic.round(|| {
        // Many times what a silent link is allowed.
        hosts.leave_far_alone(Duration::from_millis(600));
        assert_eq!(hosts.near.count("failovers"), 0);
    });
}

fn a_peer_that_seldom_calls_progress_loses_no_link(target: &Target) {
    add_second_link();
    let hosts = Hosts::new(target);
    let mut traffic = hosts.traffic();
    traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up]);
    traffic.round(|| {
        for _ in 0..6 {
            hosts.leave_far_alone(Duration::from_millis(200));
            hosts.progress();
        }
        assert_eq!(hosts.near.count("failovers"), 0);
    });
}

fn a_reset_link_does_not_end_a_busy_peer(target: &Target) {
    add_second_link();
    let hosts = Hosts::new(&target.with("NET_DEVICES", "eth0,eth1"));
    let mut traffic = hosts.traffic();
    traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up]);
    traffic.round(|| {
        reset_sockets_at(Ipv4Addr::new(10, 1, 1, 2));
        hosts.leave_far_alone(Duration::from_millis(400));
    });
    traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up]);
    assert!(hosts.near.ended.is_empty() && hosts.near.count("recoveries") > 0);
}

/// Resets this process's connections that have the local address `ip`, as a firewall would.
fn reset_sockets_at(ip: Ipv4Addr) {
    for entry in fs::read_dir("/proc/self/fd").unwrap() {
        let number = entry
            .unwrap()
            .file_name()
            .to_str()
            .unwrap()
            .parse()
            .unwrap();
        let process = pidfd_open(getpid(), PidfdFlags::empty()).unwrap();
        let Ok(socket) =
            pidfd_getfd(process, number, PidfdGetfdFlags::empty()).map(TcpStream::from)
        else {
            continue;
        };
        if socket.peer_addr().is_ok() && socket.local_addr().is_ok_and(|it| it.ip() == ip) {
            rustix::net::connect_unspec(socket).unwrap();
        }
    }
}

fn a_containers_bridge_is_no_lane(target: &Target) {
    let add_bridge = |host| {
        ip(&[
            "link add name docker0 type veth peer name container",
            "address add 172.17.0.1/16 dev docker0",
            &format!("address add fe80::{host}/64 dev docker0 nodad"),
            &format!("address add fe80::1:{host}/64 dev container nodad"),
            "link set docker0 up",
            "link set container up",
        ])
    };
    add_bridge(1);
    in_far(|| add_bridge(2));
    wait_for_carriers();
    let hosts = Hosts::new(target);
    let mut traffic = hosts.traffic();
    traffic.round(|| {});
    assert_eq!(traffic.endpoint.paths().lanes, []);
}

fn a_peers_end_is_no_failover(target: &Target) {
    add_second_link();
    let mut hosts = Hosts::new(target);
    let mut traffic = hosts.traffic();
    traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up]);
    let endpoint = traffic.endpoint;
    drop((traffic.back, traffic.region));
    in_far(|| hosts.far = None);
    hosts.wait_until(|| !hosts.near.ended.is_empty());
    assert_eq!(
        hosts.near.ended.take(),
        [(endpoint.peer(), Error::PeerClosed)]
    );
    assert_eq!(
        (endpoint.state(), hosts.near.count("failovers")),
        (EndpointState::PeerClosed, 0)
    );
}

fn a_peer_on_this_host_has_no_rails(target: &Target) {
    add_second_link();
    for devices in ["all", "eth0,eth1"] {
        let duo = Duo::new(&target.with("NET_DEVICES", devices));
        assert_eq!(duo.endpoint.paths().lanes, []);
    }
}
