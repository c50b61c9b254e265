//! RDMA over two ports of the software adapter.

use std::{fs, path::PathBuf};

use ucrux::ucp::{
    AtomicOp, Error,
    LaneState::{Down, Unused, Up},
    Notify, Page,
};
use ucrux_gtest::{Progress, Target, payload};

use super::{bytes_on, states, traffic::Traffic};
use crate::{
    tcp::namespaces::{in_far, in_namespaces},
    ucp::fixture::{Duo, Node, only},
};

macro_rules! on {
    ($($transport:ident)+) => {$(
        mod $transport {
            ucrux_gtest::cases!(super::two_ports(stringify!($transport)), super:
                either_port_may_go_down, a_slow_port_carries_nothing, connections_spread_over_equal_ports,
                a_lost_atomic_fails_alone, the_peer_fails_when_both_stay_down, connecting_passes_over_a_port_that_is_down,
                a_full_queue_of_short_puts_moves_too, a_striped_put_is_in_memory_before_its_notice,
            );
        }
    )+};
}

on!(dc_mlx5 rc_mlx5);

pub(crate) fn two_ports(transport: &str) -> Target {
    (only(transport, "softnic0:1").with("SOFTNIC_DEVICES", "cx5,cx5"))
        .with("NET_DEVICES", "softnic0:1,softnic1:1")
}

/// With a retry time of a fraction of a second.
fn impatient(target: &Target) -> Target {
    target.with("RC_TIMEOUT", "50ms")
}

/// Takes the ports of its [target](Self::of) down and up.
struct Switch(tempfile::TempDir);

impl Switch {
    fn of(target: &Target) -> (Self, Target) {
        let folder = tempfile::tempdir().unwrap();
        let target = target.with("SOFTNIC_DOWN_DIR", folder.path().display());
        (Self(folder), target)
    }

    fn file(&self, port: usize) -> PathBuf {
        self.0.path().join(format!("softnic{port}"))
    }

    fn take_down(&self, port: usize) {
        fs::write(self.file(port), "").unwrap();
    }

    fn bring_up(&self, port: usize) {
        fs::remove_file(self.file(port)).unwrap();
    }
}

fn either_port_may_go_down(target: &Target) {
    target.isolated(|target, _| {
        let (switch, target) = Switch::of(target);
        let nodes = (&Node::new(&target), &Node::new(&target));
        let mut traffic = Traffic::new(&nodes, nodes.0, nodes.1);
        traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up] && states(&it.back) == [Up, Up]);
        for port in [0, 1] {
            let device = format!("softnic{port}:1");
            traffic.round(|| switch.take_down(port));
            traffic.rounds_until(|it| states(&it.endpoint)[port] == Down);
            let before = bytes_on(&traffic.endpoint, &device);
            traffic.round(|| switch.bring_up(port));
            traffic.rounds_until(|it| {
                bytes_on(&it.endpoint, &device) > before + (4 << 20) && states(&it.back) == [Up, Up]
            });
        }
        assert!(nodes.0.count("recoveries") >= 2);
    });
}

fn connecting_passes_over_a_port_that_is_down(target: &Target) {
    // The card would go on trying for longer than the test waits.
    target.with("RC_TIMEOUT", "60s").isolated(|target, _| {
        let (switch, target) = Switch::of(target);
        let rounds = [0, 1, 0, 1].map(|port| (port, Node::new(&target), Node::new(&target)));
        for (port, sender, receiver) in rounds {
            switch.take_down(port);
            let duo = Duo::of(sender.into(), receiver.into());
            duo.endpoint.send(1, vec![0], Notify::none()).unwrap();
            duo.wait_for(|| duo.receiver.peek(1));
            switch.bring_up(port);
        }
    });
}

fn a_full_queue_of_short_puts_moves_too(target: &Target) {
    const PUTS: u64 = 3000;
    // The card would go on trying for longer than the test waits.
    target.with("RC_TIMEOUT", "60s").isolated(|target, _| {
        let (switch, target) = Switch::of(target);
        let nodes = (&Node::new(&target), &Node::new(&target));
        let mut traffic = Traffic::new(&nodes, nodes.0, nodes.1);
        traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up]);
        let endpoint = &traffic.endpoint;
        switch.take_down((endpoint.paths().messages.unwrap().device == "softnic1:1").into());
        let mut count = 0;
        while count < PUTS || nodes.0.count("failovers") == 0 {
            let to = traffic.key.at(count % PUTS * 8);
            nodes.wait_until(|| {
                endpoint
                    .put_inject(&(count % PUTS).to_le_bytes(), to)
                    .is_ok()
            });
            count += 1;
        }
        endpoint.flush(nodes.0.notify(0)).unwrap();
        nodes.wait_for(|| nodes.0.queue.pop()).result.unwrap();
        let expected: Vec<u8> = (0..PUTS).flat_map(u64::to_le_bytes).collect();
        let mut landed = vec![0; expected.len()];
        traffic.region.read(0, &mut landed).unwrap();
        assert!(landed == expected);
    });
}

fn a_striped_put_is_in_memory_before_its_notice(target: &Target) {
    const LEN: usize = 1 << 20;
    (target.with("SOFTNIC_DEVICES", "cx5+posted,cx5+posted")).isolated(|target, _| {
        let nodes = (&Node::new(target), &Node::new(target));
        let mut traffic = Traffic::new(&nodes, nodes.0, nodes.1);
        traffic.rounds_until(|it| states(&it.endpoint) == [Up, Up]);
        let carried = || ["softnic0:1", "softnic1:1"].map(|it| bytes_on(&traffic.endpoint, it));
        let before = carried();
        for round in 0..20 {
            let (bytes, mut landed) = (payload(round, LEN), vec![0; LEN]);
            let (to, pages) = (traffic.key.at(0), vec![Page::new(0, 0, LEN)]);
            (traffic.endpoint)
                .put_pages(bytes.clone(), to, pages, Some(round.into()), Notify::none())
                .unwrap();
            nodes.wait_for(|| nodes.1.try_recv(round, &mut []));
            traffic.region.read(0, &mut landed).unwrap();
            assert!(landed == bytes);
        }
        assert!((0..2).all(|port| carried()[port] > before[port] + LEN as u64));
    });
}

fn a_slow_port_carries_nothing(target: &Target) {
    target
        .with("SOFTNIC_DEVICES", "cx5+rate=25,cx5")
        .isolated(|target, _| {
            let nodes = (&Node::new(target), &Node::new(target));
            let mut traffic = Traffic::new(&nodes, nodes.0, nodes.1);
            (0..5).for_each(|_| traffic.round(|| {}));
            assert_eq!(states(&traffic.endpoint)[1], Up);
            assert_eq!(
                bytes_on(&traffic.endpoint, "softnic0:1") + bytes_on(&traffic.back, "softnic0:1"),
                0
            );
        });
}

fn connections_spread_over_equal_ports(target: &Target) {
    let mut unused_ports = Vec::new();
    while !(unused_ports.contains(&0) && unused_ports.contains(&1)) {
        assert!(unused_ports.len() < 40, "all took one port");
        unused_ports.extend(
            states(&Duo::new(target).endpoint)
                .iter()
                .position(|&it| it == Unused),
        );
    }
}

fn a_lost_atomic_fails_alone(target: &Target) {
    impatient(target)
        .with("ATOMIC_MODE", "device")
        .isolated(|target, _| {
            let (switch, target) = Switch::of(target);
            let nodes = (&Node::new(&target), &Node::new(&target));
            let traffic = Traffic::new(&nodes, nodes.0, nodes.1);
            let (endpoint, word) = (&traffic.endpoint, traffic.key.at(0));
            let add = || {
                endpoint
                    .atomic(AtomicOp::Add(1u64), word, nodes.0.notify(0))
                    .unwrap();
                let done = nodes.wait_for(|| nodes.0.queue.pop());
                done.result.map(|()| done.fetched)
            };
            switch.take_down(states(endpoint).iter().position(|&it| it == Up).unwrap());
            let mut count = 0;
            while let Ok(old) = add().inspect_err(|&error| assert_eq!(error, Error::OutcomeUnknown))
            {
                assert_eq!(old, count);
                count += 1;
            }
            assert!((count..=count + 1).contains(&add().unwrap()));
        });
}

fn the_peer_fails_when_both_stay_down(target: &Target) {
    impatient(target).isolated(|target, _| {
        let (switch, target) = Switch::of(target);
        let duo = Duo::new(&target);
        (0..2).for_each(|port| switch.take_down(port));
        duo.wait_until(|| {
            let _ = duo.endpoint.inject(0, &[]);
            !duo.sender.ended.is_empty()
        });
        assert_eq!(
            duo.sender.ended.take(),
            [(duo.endpoint.peer(), Error::TimedOut)]
        );
    });
}

mod one_dc_port {
    ucrux_gtest::cases!(super::only("dc_mlx5", "softnic0:1"), super: a_peer_that_missed_an_outage_hears_of_its_end);
}

fn a_peer_that_missed_an_outage_hears_of_its_end(target: &Target) {
    impatient(target).isolated(|target, _| {
        let (switch, target) = Switch::of(target);
        let duo = Duo::new(&target);
        switch.take_down(0);
        duo.sender.wait_until(|| {
            let _ = duo.endpoint.inject(0, &[]);
            !duo.sender.ended.is_empty()
        });
        switch.bring_up(0);
        duo.wait_until(|| !duo.receiver.ended.is_empty());
        assert_eq!(duo.receiver.ended.take()[0].1, Error::ConnectionReset);
    });
}

mod beside_tcp {
    ucrux_gtest::cases!(super::in_namespaces(), super: rdma_gives_way_to_tcp_and_returns);
}

fn rdma_gives_way_to_tcp_and_returns(target: &Target) {
    struct Hosts(Node, Node);
    impl Progress for Hosts {
        fn progress(&self) -> usize {
            self.0.progress() + in_far(|| self.1.progress())
        }
    }
    let (switch, target) = Switch::of(
        &target
            .with("TLS", "rc_mlx5,tcp")
            .with("NET_DEVICES", "softnic0:1,eth0"),
    );
    // The adapter is one device of this process, whichever namespace opens it later.
    let hosts = Hosts(Node::new(&target), in_far(|| Node::new(&target)));
    let mut traffic = Traffic::new(&hosts, &hosts.0, &hosts.1);
    let transport = |it: &Traffic<'_, Hosts>| it.endpoint.paths().messages.map(|it| it.transport);
    traffic.round(|| {});
    assert_eq!(
        (transport(&traffic), bytes_on(&traffic.endpoint, "eth0")),
        (Some("rc_mlx5"), 0)
    );
    traffic.round(|| switch.take_down(0));
    traffic.rounds_until(|it| transport(it) == Some("tcp"));
    traffic.round(|| switch.bring_up(0));
    traffic.rounds_until(|it| transport(it) == Some("rc_mlx5"));
    traffic.round(|| {});
}
