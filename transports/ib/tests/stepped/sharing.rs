//! What a failure costs the other endpoints of a DCI.

use std::{cell::RefCell, rc::Rc, task::Poll, time::Duration};

use ucrux_uct::{
    Access, AmId, AtomicOp, Completion, Endpoint, EndpointState, Error, Pending, Step,
};

use crate::{
    cluster::{Cluster, Node},
    faults::{count_messages, dc, send},
};

const ONE_DCI: &str = "DC_NUM_DCI=1 DC_TX_POLICY=rand";
const TIMED_OUT: EndpointState = EndpointState::Failed(Error::TimedOut);

/// Sends a message with this `header`, now or in its turn.
fn send_soon(endpoint: &Endpoint, header: u64) {
    let id = AmId::new(0);
    let later = Pending::new(move |it| {
        (it.am_short(id, header, &[])).map_or(Step::Blocked, |()| Step::Done)
    });
    (endpoint.am_short(id, header, &[]))
        .or_else(|_| endpoint.pending_add(&later))
        .unwrap();
}

/// The host has more ranks than the card lets stream channels fail.
#[test]
fn sends_to_a_dead_host_fail_no_live_peer_under_any_policy() {
    for policy in ["dcs", "dcs_quota", "rand", "hw_dcs", "dcs_hybrid"] {
        let settings =
            format!("IB_RX_QUEUE_LEN=127 IB_SEG_SIZE=256 DC_NUM_DCI=2 DC_TX_POLICY={policy}");
        let cluster = Cluster::new("dc_mlx5", 0, &settings);
        let [a, live] = [(); 2].map(|()| cluster.node_of("cx5+streams"));
        let adapter = cluster
            .fabric
            .add_adapter_of("cx5+streams".parse().unwrap());
        let ranks: Vec<_> = (0..24).map(|_| cluster.node_on(&adapter)).collect();
        let doomed: Vec<_> = ranks.iter().map(|rank| a.connect(rank).0).collect();
        let spared: Vec<_> = (0..16).map(|_| a.connect(&live).0).collect();
        let received = Rc::new(RefCell::new([const { Vec::new() }; 16]));
        let log = Rc::clone(&received);
        live.iface.set_am_handler(AmId::new(0), move |message| {
            let (header, _) = message.split_header().unwrap();
            log.borrow_mut()[header as usize / 2].push(header % 2);
        });
        cluster.settle(&[&a, &live]);

        adapter.kill();
        for round in 0..2 {
            doomed.iter().for_each(|it| send_soon(it, 0));
            (0..)
                .zip(&spared)
                .for_each(|(number, it)| send_soon(it, number * 2 + round));
        }
        // The data's DCIs retry for 69 s, which is spent once and not for each rank.
        cluster.run_for(Duration::from_secs(71), &[&a, &live]);
        assert!(doomed.iter().all(|it| it.state() == TIMED_OUT), "{policy}");
        assert!(spared.iter().all(|it| it.state().is_alive()), "{policy}");
        assert_eq!(*received.borrow(), [[0, 1]; 16], "{policy}");
    }
}

/// A sender whose only DCI starts with a message for a dead peer, and a live peer.
fn behind_a_dead_peer() -> (Cluster, [Node; 3], Endpoint) {
    let (cluster, [a, live, dead]) = dc(ONE_DCI);
    let (doomed, _) = a.connect(&dead);
    cluster.settle(&[&a, &dead]);
    dead.adapter.kill();
    send(&doomed).unwrap();
    (cluster, [a, live, dead], doomed)
}

#[test]
fn operations_that_are_posted_again_run_and_complete_once() {
    let (cluster, [a, live, _dead], _doomed) = behind_a_dead_peer();
    let (endpoint, _) = a.connect(&live);
    let region = live.md.allocate(8, Access::ATOMIC).unwrap();
    let key = a.md.unpack_key(&region.pack_key()).unwrap();
    let (fetches, flushed) = ([(); 3].map(|()| Completion::new()), Completion::new());
    for done in &fetches {
        let fetch = endpoint.atomic_fetch(AtomicOp::Add(5_u64), key.at(0), done);
        assert_eq!(fetch, Ok(Poll::Pending));
    }
    assert_eq!(endpoint.flush(Some(&flushed)), Ok(Poll::Pending));
    cluster.settle(&[&a, &live]);
    assert_eq!(flushed.status(), Poll::Ready(Ok(())));
    assert_eq!(fetches.map(|it| it.fetched::<u64>()), [0, 5, 10]);
    assert_eq!((a.counter("dci_resets"), a.counter("tx_buffers")), (1, 0));
}

/// A fence is a flag of the DCI's next work request, which here is dropped with its endpoint.
#[test]
fn a_fence_holds_although_another_endpoint_s_request_was_lost_with_it() {
    for puts_after_reset in [false, true] {
        let (cluster, [a, _, _dead], doomed) = behind_a_dead_peer();
        let live = cluster.node_of("cx5+reorder");
        let (endpoint, _) = a.connect(&live);
        let region = live.md.allocate(8, Access::READ_WRITE_ATOMIC).unwrap();
        let key = a.md.unpack_key(&region.pack_key()).unwrap();
        let put = |word: u64| endpoint.put_short(&word.to_ne_bytes(), key.at(0)).unwrap();
        put(1);
        endpoint.fence().unwrap();
        send(&doomed).unwrap();
        while puts_after_reset && a.counter("dci_resets") == 0 {
            assert!(cluster.fabric.step());
            a.progress();
        }
        put(2);
        cluster.settle(&[&a, &live]);
        let word = region.atomic(0, AtomicOp::Add(0_u64));
        assert_eq!(word, Ok(2), "{puts_after_reset}");
    }
}

#[test]
fn a_closed_endpoint_s_messages_are_posted_again_and_a_canceled_one_s_are_not() {
    for (is_canceled, expected) in [(false, 1), (true, 0)] {
        let (cluster, [a, live, _dead], _doomed) = behind_a_dead_peer();
        let ((endpoint, _), received) = (a.connect(&live), count_messages(&live));
        send(&endpoint).unwrap();
        if is_canceled {
            assert!(endpoint.cancel(None).is_ok());
        }
        drop(endpoint);
        cluster.settle(&[&a, &live]);
        assert_eq!(received.get(), expected);
    }
}

/// Later requests may have overtaken a read, so nothing is known of them.
#[test]
fn a_refused_put_fails_only_its_endpoint_and_a_refused_get_those_right_behind_it() {
    for (is_get, expected) in [
        (false, (EndpointState::Connected, 2)),
        (true, (EndpointState::Failed(Error::Io), 1)),
    ] {
        let (cluster, [a, b, c]) = dc(ONE_DCI);
        let [refused, sibling, other] = [&b, &b, &c].map(|peer| a.connect(peer).0);
        let received = [&b, &c].map(count_messages);
        let region = b.md.allocate(8, Access::READ | Access::WRITE).unwrap();
        let key = a.md.unpack_key(&region.pack_key()).unwrap();
        drop(region);
        cluster.settle(&[&a, &b, &c]);
        match is_get {
            true => refused
                .get_short(&mut [0], key.at(0), &Completion::new())
                .map(drop),
            false => refused.put_short(&[0], key.at(0)),
        }
        .unwrap();
        [&refused, &sibling, &other]
            .into_iter()
            .for_each(|it| send(it).unwrap());
        cluster.settle(&[&a, &b, &c]);
        assert_eq!(refused.state(), EndpointState::Failed(Error::InvalidKey));
        assert_eq!(
            (sibling.state(), received[0].get() + received[1].get()),
            expected
        );
        assert_eq!(other.state(), EndpointState::Connected);
    }
}

#[test]
fn work_on_a_dci_that_the_card_stops_is_not_posted_again() {
    let (cluster, [a, b, c]) = dc(ONE_DCI);
    let endpoints = [&b, &c].map(|peer| a.connect(peer).0);
    cluster.settle(&[&a, &b, &c]);
    endpoints.iter().for_each(|it| send(it).unwrap());
    assert!(cluster.fabric.fail_qp(a.inside().dci_queue(0).qpn));
    cluster.settle(&[&a, &b, &c]);
    assert_eq!(
        endpoints.map(|it| it.state()),
        [EndpointState::Failed(Error::Io); 2]
    );
}
