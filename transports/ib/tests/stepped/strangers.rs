//! Senders without the secret, whom the card stops, and rubbish, which the driver does.

use ucrux_uct::{Address, EndpointState};

use crate::{
    cluster::{Cluster, TRANSPORTS},
    faults::{count_messages, dc, send},
};

#[test]
fn an_address_with_the_wrong_secret_delivers_nothing() {
    let (cluster, [a, b, _]) = dc("");
    let (mut address, received) = (b.iface.address().as_bytes().to_vec(), count_messages(&b));
    *address.last_mut().unwrap() ^= 1;
    let endpoint = a
        .iface
        .connect(&Address::from_bytes(&address).unwrap())
        .unwrap();
    send(&endpoint).unwrap();
    cluster.settle(&[&a, &b]);
    assert!(matches!(endpoint.state(), EndpointState::Failed(_)));
    assert_eq!((received.get(), b.counter("peers")), (0, 0));
}

#[test]
fn a_connection_with_the_wrong_secret_delivers_nothing() {
    // The highest byte of the first sequence number, counted back from the address's last.
    const SECRET: usize = 14;
    let cases = ["rc_mlx5", "rc_verbs"].map(|name| [(name, 0, 1), (name, 0x40, 0)]);
    for &(transport, damage, delivered) in cases.as_flattened() {
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=31");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let received = count_messages(&b);
        let ends = [&a, &b].map(|node| node.iface.create_endpoint().unwrap());
        for (own, other) in [(0, 1), (1, 0)] {
            let mut address = ends[other].1.as_bytes().to_vec();
            *address.iter_mut().nth_back(SECRET).unwrap() ^= damage;
            let address = Address::from_bytes(&address).unwrap();
            ends[own].0.connect_to(&address).unwrap();
        }
        send(&ends[0].0).unwrap();
        for _ in 0..20 {
            cluster.fabric.settle();
            b.progress();
        }
        assert_eq!(received.get(), delivered, "{transport}");
        let violations = cluster.fabric.violations();
        let blames_secret = violations.iter().any(|it| it.contains("rq_psn"));
        assert_eq!(blames_secret, delivered == 0, "{violations:?}");
    }
}

#[test]
fn rubbish_is_dropped_and_counted() {
    for transport in TRANSPORTS {
        // A garbled message would lose its request for a grant.
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=3 RC_FC_ENABLE=n");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let ((endpoint, _partner), received) = (a.connect(&b), count_messages(&b));
        cluster.settle(&[&a, &b]);
        // Notices that lack their bodies on DC and do not exist on RC, then ones unknown to both.
        // They outnumber the receive buffers, so a buffer that is not reposted shows.
        for (dropped, notice) in (1..).zip([3, 4, 5, 6, 0xff]) {
            cluster
                .fabric
                .garble_next(u32::from_be_bytes([0, notice, 0, 0]));
            send(&endpoint).unwrap();
            cluster.settle(&[&a, &b]);
            assert_eq!(b.counter("rx_dropped"), dropped, "{transport}");
        }
        send(&endpoint).unwrap();
        cluster.settle(&[&a, &b]);
        assert_eq!((received.get(), b.counter("rx_dropped")), (1, 5));
    }
}
