//! The locked-memory limit, reached at each region and queue in turn.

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
            a.adapter.limit_locking(Some(allowed));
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
