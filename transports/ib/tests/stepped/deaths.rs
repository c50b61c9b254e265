//! How long it takes to notice dead peers, and what they cost the live ones.

use std::time::Duration;

use ucrux_softnic::Adapter;
use ucrux_uct::{Address, Endpoint, EndpointState, Error};

use crate::{
    cluster::{Cluster, Node},
    faults::{count_messages, dc, on_another_host, send},
};

const SMALL: &str = "IB_SEG_SIZE=256 DC_NUM_DCI=1 IB_TX_QUEUE_LEN=4";
const TIMED_OUT: EndpointState = EndpointState::Failed(Error::TimedOut);

fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// A host of 64 ranks, and an endpoint from `node` to each.
fn host(cluster: &Cluster, node: &Node, is_far: bool) -> (Adapter, Vec<Node>, Vec<Endpoint>) {
    let adapter = cluster.fabric.add_adapter();
    let ranks: Vec<_> = (0..64).map(|_| cluster.node_on(&adapter)).collect();
    let connect = |rank: &Node| match is_far {
        true => (node.iface)
            .connect(&on_another_host(rank.iface.address(), 11))
            .unwrap(),
        false => node.connect(rank).0,
    };
    let endpoints = ranks.iter().map(connect).collect();
    cluster.settle(&[node]);
    (adapter, ranks, endpoints)
}

fn count(endpoints: &[Endpoint], state: EndpointState) -> usize {
    endpoints.iter().filter(|it| it.state() == state).count()
}

#[test]
fn a_dead_host_s_ranks_are_noticed_together() {
    // The retry time is 8.6 s within a host, and 69 s between hosts.
    for (is_far, outlasted, noticed) in [(false, 8, 14), (true, 59, 69)] {
        let (cluster, [a, live, _]) = dc(SMALL);
        let (adapter, _ranks, doomed) = host(&cluster, &a, is_far);
        let (spared, _) = a.connect(&live);
        adapter.kill();
        cluster.run_for(seconds(outlasted), &[&a, &live]);
        assert_eq!(count(&doomed, EndpointState::Connected), 64);
        cluster.run_for(seconds(noticed - outlasted), &[&a, &live]);
        assert_eq!(count(&doomed, TIMED_OUT), 64);
        assert_eq!(spared.state(), EndpointState::Connected);
    }
}

#[test]
fn a_host_s_ranks_all_outlast_an_outage() {
    let (cluster, [a, ..]) = dc(SMALL);
    let (adapter, _ranks, endpoints) = host(&cluster, &a, false);
    for _ in 0..2 {
        adapter.set_port_down(true);
        cluster.run_for(seconds(7), &[&a]);
        adapter.set_port_down(false);
        cluster.run_for(seconds(3), &[&a]);
    }
    assert_eq!(a.counter("suspected"), 2 * 64);
    assert_eq!(count(&endpoints, EndpointState::Connected), 64);
}

#[test]
fn a_live_peer_hears_the_goodbye_behind_a_dead_host() {
    let (cluster, [a, live, _]) = dc(SMALL);
    let (adapter, _ranks, _doomed) = host(&cluster, &a, false);
    let (back, _) = live.connect(&a);
    cluster.settle(&[&live, &a]);
    adapter.kill();
    // Less than half of one retry time.
    let (fabric, mut steps) = (cluster.fabric.clone(), 0..400);
    a.inside().set_stepper(move || {
        fabric.run_for(Duration::from_millis(10));
        steps.next().is_some()
    });
    drop(a);
    cluster.settle(&[&live]);
    assert_eq!(back.state(), EndpointState::PeerClosed);
}

/// Each reset is several commands to a card's firmware.
#[test]
fn peers_that_close_together_cost_few_resets() {
    let (cluster, [a, ..]) = dc(&format!("{SMALL} IB_RX_QUEUE_LEN=127"));
    let (_adapter, ranks, endpoints) = host(&cluster, &a, false);
    let before = a.adapter.usage().state_changes;
    for rank in ranks {
        drop(rank);
        // The probes cross the goodbye.
        endpoints.iter().for_each(|it| _ = it.check());
        a.progress();
    }
    cluster.settle(&[&a]);
    assert_eq!(count(&endpoints, EndpointState::PeerClosed), 64);
    assert!(a.adapter.usage().state_changes - before < 64);
}

#[test]
fn an_rc_partner_may_connect_late_and_is_probed_from_its_first_message() {
    for transport in ["rc_mlx5", "rc_verbs"] {
        let cluster = Cluster::new(transport, 0, "IB_RX_QUEUE_LEN=31");
        let [a, b] = [(); 2].map(|()| cluster.node());
        let [(early, near), (late, far)] = [&a, &b].map(|it| it.iface.create_endpoint().unwrap());
        let received = count_messages(&a);
        early.connect_to(&far).unwrap();
        cluster.run_for(seconds(12), &[&a]);
        late.connect_to(&near).unwrap();
        send(&late).unwrap();
        cluster.settle(&[&a, &b]);
        assert_eq!(
            (early.state(), received.get()),
            (EndpointState::Connected, 1)
        );
        b.adapter.kill();
        cluster.run_for(seconds(9), &[&a]);
        assert_eq!(early.state(), TIMED_OUT);
    }
}

#[test]
fn an_rc_partner_that_never_connects_is_given_up() {
    let cluster = Cluster::new("rc_mlx5", 0, "IB_RX_QUEUE_LEN=31");
    let [a, b] = [(); 2].map(|()| cluster.node());
    let [(early, _), (_never, far)] = [&a, &b].map(|it| it.iface.create_endpoint().unwrap());
    early.connect_to(&far).unwrap();
    for (time, expected) in [(90, EndpointState::Connected), (60, TIMED_OUT)] {
        a.pass_time(seconds(time));
        cluster.run_for(seconds(9), &[&a]);
        assert_eq!(early.state(), expected);
    }
}

/// The host takes the last 8 bytes of the port's part of an address, and 11 more follow.
#[test]
fn a_host_whose_id_differs_in_any_one_bit_is_not_taken_for_this_one() {
    let (cluster, [a, ..]) = dc(SMALL);
    let adapter = cluster.fabric.add_adapter();
    let ranks: Vec<_> = (0..64).map(|_| cluster.node_on(&adapter)).collect();
    let connect = |(bit, rank): (usize, &Node)| {
        let mut bytes = rank.iface.address().as_bytes().to_vec();
        *bytes.iter_mut().nth_back(11 + bit / 8).unwrap() ^= 1 << (bit % 8);
        a.iface
            .connect(&Address::from_bytes(&bytes).unwrap())
            .unwrap()
    };
    let endpoints: Vec<_> = ranks.iter().enumerate().map(connect).collect();
    cluster.settle(&[&a]);
    adapter.set_port_down(true);
    cluster.run_for(seconds(20), &[&a]);
    assert_eq!(count(&endpoints, EndpointState::Connected), 64);
}
