//! The locked-memory limit, and how much an interface locks.

use ucrux_uct::{Access, Error, SetupError};

use crate::{
    cluster::{Cluster, Node, TRANSPORTS},
    faults::{count_messages, send},
};

/// Raises the limit until `make` succeeds. Each refusal must explain itself and spare a peer.
fn reach_the_limit(transports: &[&'static str], make: fn(&Node) -> Result<(), SetupError>) {
    for transport in transports {
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=31");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let [out, back] = [a.connect(&b), b.connect(&a)];
        let received = [&a, &b].map(count_messages);
        cluster.settle(&[&a, &b]);
        let refusals = (0..100).position(|allowed| {
            a.adapter
                .limit_locking(Some(a.adapter.locked() + allowed * (32 << 10)));
            let Err(error) = make(&a) else {
                return true;
            };
            assert_eq!(error.kind(), Error::LimitReached, "{transport}: {error}");
            for part in ["RLIMIT_MEMLOCK", "ulimit -l"] {
                assert!(error.to_string().contains(part), "{transport}: {error}");
            }
            send(&out.0).unwrap();
            send(&back.0).unwrap();
            cluster.settle(&[&a, &b]);
            assert_eq!(received.each_ref().map(|count| count.take()), [1, 1]);
            false
        });
        assert!(matches!(refusals, Some(1..)), "{transport}: {refusals:?}");
    }
}

#[test]
fn a_region_is_refused() {
    reach_the_limit(&TRANSPORTS, |node| {
        node.md.allocate(1 << 20, Access::READ).map(drop)
    });
}

#[test]
fn an_interface_is_refused() {
    reach_the_limit(&TRANSPORTS, |node| {
        node.worker.open_iface(&node.md).map(drop)
    });
}

/// A DC endpoint locks nothing.
#[test]
fn a_connection_is_refused() {
    reach_the_limit(&["rc_mlx5", "rc_verbs"], |node| {
        node.iface.create_endpoint().map(drop)
    });
}

#[test]
fn a_port_s_interfaces_lock_under_4_mib_until_they_have_traffic() {
    let idle = TRANSPORTS.map(|transport| {
        let cluster = Cluster::new(transport, 0, "");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let idle = b.adapter.locked();
        let (endpoint, _partner) = a.connect(&b);
        send(&endpoint).unwrap();
        cluster.settle(&[&a, &b]);
        assert!([&a, &b].iter().all(|it| it.adapter.locked() > 32 << 20));
        idle
    });
    assert!(idle.iter().sum::<usize>() < 4 << 20, "{idle:?}");
}

#[test]
fn under_the_usual_limit_messages_flow_and_room_is_left() {
    for transport in TRANSPORTS {
        let cluster = Cluster::new(transport, 0, "");
        let [a, b] = [(); 2].map(|()| {
            let adapter = cluster.fabric.add_adapter();
            adapter.limit_locking(Some(8 << 20));
            cluster.node_on(&adapter)
        });
        let ((endpoint, _partner), received) = (a.connect(&b), count_messages(&b));
        let mut sent = 0;
        while sent < 1000 {
            while send(&endpoint).is_ok() {
                sent += 1;
            }
            cluster.settle(&[&a, &b]);
        }
        assert_eq!(received.get(), sent, "{transport}");
        b.md.allocate(4 << 20, Access::READ).unwrap();
    }
}

#[test]
fn strict_mode_refuses_to_connect_with_a_short_receive_queue() {
    let cluster = Cluster::new("rc_mlx5", 0, "STRICT=y");
    let node = cluster.node();
    node.adapter.limit_locking(Some(8 << 20));
    let error = node.iface.create_endpoint().unwrap_err();
    assert!(error.to_string().contains("ulimit -l"), "{error}");
}

#[test]
fn the_last_of_many_busy_interfaces_still_gets_receive_buffers() {
    for transport in TRANSPORTS {
        let cluster = Cluster::new(transport, 0, "");
        let (sender, adapter) = (cluster.node(), cluster.fabric.add_adapter());
        adapter.limit_locking(Some(32 << 20));
        let _busy = [(); 8].map(|()| {
            let node = cluster.node_on(&adapter);
            let idle = adapter.locked();
            let ends = node.connect(&sender);
            let grown = adapter.locked() - idle;
            assert!(
                (256 << 10..5 << 20).contains(&grown),
                "{transport}: {grown}"
            );
            (ends, node)
        });
    }
}
