//! The policies that use a DCI's stream channels.

use std::time::Duration;

use ucrux_uct::{Access, EndpointState, Error};

use crate::{
    cluster::{Cluster, Node},
    faults::{count_messages, send},
};

fn nodes(model: &str, settings: &str) -> (Cluster, [Node; 3]) {
    let cluster = Cluster::new("dc_mlx5", 0, &format!("IB_RX_QUEUE_LEN=31 {settings}"));
    let nodes = [(); 3].map(|()| cluster.node_of(model));
    (cluster, nodes)
}

#[test]
fn the_channels_fit_the_card_and_without_any_the_policy_is_dcs_quota() {
    // The card has 64 channels, and lets 16 fail.
    for (model, settings, expected) in [
        ("cx5+streams", "hw_dcs", [1, 16]),
        ("cx5+streams", "hw_dcs DC_NUM_DCI_CHANNELS=5", [1, 8]),
        (
            "cx5+streams",
            "hw_dcs DC_NUM_DCI_CHANNELS=4000000000",
            [1, 16],
        ),
        ("cx5+streams", "dcs_hybrid", [9, 16]),
        ("cx5", "hw_dcs DC_NUM_DCI_CHANNELS=1", [1, 1]),
        ("cx5", "hw_dcs", [8, 1]),
        ("cx5", "dcs_hybrid", [8, 1]),
    ] {
        let (cluster, [a, b, _]) = nodes(model, &format!("DC_TX_POLICY={settings}"));
        assert_eq!(
            ["dcis", "dci_channels"].map(|it| a.counter(it)),
            expected,
            "{model} {settings}"
        );
        let ((endpoint, _), received) = (a.connect(&b), count_messages(&b));
        send(&endpoint).unwrap();
        cluster.settle(&[&a, &b]);
        assert_eq!(received.get(), 1);
    }
}

#[test]
fn a_dead_peer_neither_delays_nor_fails_the_messages_of_another_channel() {
    let (cluster, [a, dead, live]) = nodes("cx5+streams", "DC_TX_POLICY=hw_dcs");
    let ((doomed, _), (other, _)) = (a.connect(&dead), a.connect(&live));
    let received = count_messages(&live);
    cluster.settle(&[&a, &dead, &live]);
    dead.adapter.kill();
    [&doomed, &other, &doomed, &other]
        .into_iter()
        .for_each(|it| send(it).unwrap());
    cluster.run_for(Duration::from_millis(10), &[&a, &live]);
    assert_eq!((received.get(), doomed.state().is_alive()), (2, true));
    cluster.settle(&[&a, &live]);
    assert_eq!(doomed.state(), EndpointState::Failed(Error::TimedOut));

    send(&other).unwrap();
    cluster.settle(&[&a, &live]);
    assert_eq!((received.get(), a.counter("dci_resets")), (3, 1));
}

#[test]
fn an_endpoint_overflows_to_the_shared_dci_until_its_work_there_is_done() {
    let (cluster, [a, b, _]) = nodes("cx5+streams", "DC_TX_POLICY=dcs_hybrid DC_NUM_DCI=1");
    let ([first, second], received) = ([(); 2].map(|()| a.connect(&b).0), count_messages(&b));
    for order in [[&first, &second], [&second, &first]] {
        order.into_iter().for_each(|it| send(it).unwrap());
        assert_eq!(order.map(|it| a.inside().dci(it)), [Some(1), Some(0)]);
        cluster.settle(&[&a, &b]);
        assert_eq!(order.map(|it| a.inside().dci(it)), [None; 2]);
    }
    assert_eq!(received.get(), 4);
}

#[test]
fn a_fence_is_not_spent_on_another_channel() {
    let (cluster, [a, b, _]) = nodes("cx5+streams+reorder", "DC_TX_POLICY=hw_dcs");
    let [endpoint, other] = [(); 2].map(|()| a.connect(&b).0);
    let last_put = |fence: &dyn Fn()| {
        let region =
            b.md.register(vec![0; 2].into(), Access::READ | Access::WRITE)
                .unwrap();
        let key = a.md.unpack_key(&region.pack_key()).unwrap();
        endpoint.put_short(&[1], key.at(0)).unwrap();
        fence();
        other.put_short(&[0], key.at(1)).unwrap();
        endpoint.put_short(&[2], key.at(0)).unwrap();
        cluster.settle(&[&a, &b]);
        let done = ucrux_uct::Completion::new();
        assert!(endpoint.get_short(&mut [0], key.at(0), &done).is_ok());
        cluster.settle(&[&a, &b]);
        done.reply()[0]
    };
    assert_eq!(last_put(&|| {}), 1, "the card does reorder");
    assert_eq!(last_put(&|| endpoint.fence().unwrap()), 2);
    assert_eq!(last_put(&|| a.iface.fence().unwrap()), 2);
}
