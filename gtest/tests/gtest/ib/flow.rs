//! Flow control, on DC and RC.

use std::task::Poll;

use ucrux::uct::{Access, Error, Step};
use ucrux_gtest::{Progress, Target};

use super::scene::{Scene, counted, counter, exhaust, send, uncallable};

const REFUSED: Result<(), Error> = Err(Error::NoResource);

fn general(target: &Target, enabled: bool) {
    let scene = Scene::new(target);
    let (e1, hard) = (&scene.e1, if scene.e1.is_paired() { 2 } else { 1 });
    e1.fc(8, 4, hard);
    e1.inside().set_flow(enabled, 8, 4, hard);
    e1.send(8);
    assert_eq!(send(&e1.ep), if enabled { REFUSED } else { Ok(()) });
    scene.granted(e1);
    e1.send(1);
    e1.inside().set_flow(true, 8, 4, hard);
    scene.drain();
}

pub(super) fn general_enabled(target: &Target) {
    general(target, true);
}

pub(super) fn general_disabled(target: &Target) {
    general(target, false);
}

/// Empties the first entity's window while the second cannot answer.
fn owe_grant(target: &Target, soft: i16) -> Scene {
    let scene = Scene::new(target);
    scene.e2.inside().set_blocked(true);
    scene.e1.fc(5, soft, 1);
    scene.deliver(&scene.e1, 5);
    assert_eq!(scene.e2.inside().queued_grants(), 1);
    scene
}

fn pending_grant_with(target: &Target, before_unblocking: impl FnOnce(&Scene)) {
    let scene = owe_grant(target, 5);
    let Scene { e1, e2 } = &scene;
    assert_eq!(send(&e1.ep), REFUSED);
    assert!(e1.window() <= 0);
    before_unblocking(&scene);
    e2.inside().set_blocked(false);

    // A region without bytes has remote key 0, and these are its address.
    let region = e1.md.allocate(0, Access::WRITE).unwrap();
    let (mut key, address) = (region.pack_key(), region.as_ptr().addr().to_le_bytes());
    let at = key.windows(8).position(|bytes| bytes == address).unwrap();
    key[at..at + 8].fill(0);
    let key = e2.md.unpack_key(&key).unwrap();
    assert_eq!((key.at(0).address(), key.at(0).key_words()), (0, [0, 0]));
    assert_eq!(e2.ep.put_short(&[], key.at(0)), Ok(()));

    scene.granted(e1);
    e1.send(1);
    scene.drain();
}

pub(super) fn pending_grant(target: &Target) {
    pending_grant_with(target, |_| {});
}

pub(super) mod with_hard_req_resend {
    use super::*;

    pub(in super::super) fn pending_grant(target: &Target) {
        pending_grant_with(
            &target.with("DC_FC_HARD_REQ_TIMEOUT", "0.1s"),
            |Scene { e1, .. }| {
                let sent_at = e1.inside().request_time(&e1.ep).unwrap();
                e1.wait_until(|| e1.inside().request_time(&e1.ep).unwrap() != sent_at);
                e1.wait_until(|| counter(&e1.ep, "tx_hard_req") > 1);
            },
        );
    }
}

pub(super) fn fc_disabled_flush(target: &Target) {
    let scene = Scene::new(target);
    let e1 = &scene.e1;
    e1.fc_off();
    e1.inside().set_window(&e1.ep, 0);
    assert_eq!(e1.ep.flush(None), Ok(Poll::Ready(())));
    e1.inside().set_window(&e1.ep, 1);
    e1.send(1);
    assert_eq!(e1.window(), 0);
    assert!(e1.ep.flush(None).is_ok());
}

pub(super) fn fc_disabled_pending_no_dci(target: &Target) {
    let scene = Scene::new(&target.with("DC_NUM_DCI", 8));
    let e1 = &scene.e1;
    e1.fc_off();
    let endpoints = scene.endpoints(20);
    let refused = endpoints
        .iter()
        .position(|endpoint| send(endpoint) == REFUSED);
    let endpoint = if e1.inside().dci(&e1.ep).is_some() {
        // Shared DCIs refuse only when they are full.
        assert_eq!(refused, None);
        exhaust(&endpoints[0]);
        &endpoints[0]
    } else if e1.counter("dci_channels") > 1 {
        // Those beyond the eighth overflow, until the shared DCI is full.
        assert_eq!(refused, None);
        exhaust(&endpoints[8]);
        assert_eq!(send(&e1.ep), REFUSED);
        &e1.ep
    } else {
        assert_eq!(refused, Some(8));
        &endpoints[8]
    };
    e1.inside().starve(endpoint);
    let (request, turns) = counted(|_| Step::Done);
    assert_eq!(endpoint.pending_add(&request), Ok(()));
    scene.wait_until(|| turns.get() > 0);
    scene.settle();
    assert_eq!(turns.get(), 1);
}

/// DC has no soft requests, so a message the other way brings no grant.
pub(super) fn soft_request(target: &Target) {
    let scene = Scene::new(target);
    scene.e1.fc(8, 4, 1);
    scene.deliver(&scene.e1, 5);
    scene.deliver(&scene.e2, 1);
    assert_eq!(scene.e1.window(), 3);
}

pub(super) fn flush_destroy(target: &Target) {
    let scene = owe_grant(target, 2);
    let Scene { e1, e2 } = &scene;
    scene.wait_until(|| e1.ep.flush(None) == Ok(Poll::Ready(())));
    assert!(e1.window() == 0 && e1.inside().request_time(&e1.ep).is_some());
    assert_eq!(e1.ep.close(None), Poll::Ready(()));

    // This one takes the closed endpoint's place, and must not take its grant.
    let successor = &scene.endpoints(1)[0];
    e1.inside().set_window(successor, 4);
    e2.inside().set_blocked(false);
    scene.deliver(e2, 1);
    scene.drain();
    scene.settle();
    assert_eq!(
        (e2.counter("tx_pure_grant"), e1.counter("rx_dropped")),
        (1, 0)
    );
    assert_eq!(e1.inside().window(successor), 4);
}

pub(super) fn dci_leak(target: &Target) {
    let scene = Scene::new(target);
    let Scene { e1, e2 } = &scene;
    e2.inside().set_blocked(true);
    e1.fc(5, 2, 1);
    e1.send(5);
    assert_eq!(send(&e1.ep), REFUSED);
    assert_eq!(e1.ep.pending_add(&counted(|_| Step::Blocked).0), Ok(()));
    scene.wait_until(|| e1.inside().stack_top() == 0);
    e1.ep.pending_purge(drop);
    e2.inside().set_blocked(false);
    e2.send(1);
    scene.granted(e1);
}

/// The first entity's only DCI has a request waiting that cannot run, and its grant must pass that.
pub(super) fn deadlock(target: &Target) {
    let target = target
        .with("IB_TX_QUEUE_LEN", 8)
        .with("RC_FC_WND_SIZE", 128);
    let scene = Scene::new(&target.with("DC_TX_POLICY", "rand").with("DC_NUM_DCI", 1));
    let Scene { e1, e2 } = &scene;
    exhaust(&e1.ep);
    assert_eq!(send(&e1.ep), REFUSED);
    e1.inside().starve(&e1.ep);
    let (request, _) = counted(|endpoint| send(endpoint).map_or(Step::Blocked, |()| Step::Done));
    assert_eq!(e1.ep.pending_add(&request), Ok(()));
    e2.fc(5, 2, 1);
    scene.deliver(e2, 5);
    scene.granted(e2);
    assert!(request.is_queued());
    e1.ep.pending_purge(drop);
}

pub(super) fn pending_only_fc(target: &Target) {
    let Scene { e2, e1: _e1 } = owe_grant(target, 2);
    assert_eq!(e2.ep.close(None), Poll::Ready(()));
    assert_eq!(e2.inside().queued_grants(), 0);
    e2.inside().set_blocked(false);
}

pub(super) fn pending_purge(target: &Target) {
    let scene = owe_grant(target, 2);
    let requests: Vec<_> = (0..5).map(|_| uncallable()).collect();
    requests
        .iter()
        .for_each(|request| assert_eq!(scene.e2.ep.pending_add(request), Ok(())));
    let mut purged = Vec::new();
    scene.e2.ep.pending_purge(|request| purged.push(request));
    assert_eq!(purged, requests);
    scene.e2.inside().set_blocked(false);
    scene.granted(&scene.e1);
}

pub(super) mod stats {
    use super::*;

    pub(in super::super) fn general(target: &Target) {
        let scene = Scene::new(target);
        let e1 = &scene.e1;
        e1.fc(5, 2, 1);
        e1.send(5);
        assert_eq!(send(&e1.ep), REFUSED);
        assert_eq!(counter(&e1.ep, "no_cred"), 1);
        scene.granted(e1);
        e1.send(1);
        assert_eq!(
            ["tx_hard_req", "rx_pure_grant"].map(|name| counter(&e1.ep, name)),
            [1, 1]
        );
        scene.drain();
    }

    /// The internal endpoint's counters are the interface's.
    pub(in super::super) fn fc_ep(target: &Target) {
        let scene = Scene::new(target);
        let Scene { e1, e2 } = &scene;
        e1.fc(5, 2, 1);
        e1.send(5);
        scene.granted(e1);
        assert_eq!(
            ["tx_hard_req", "rx_pure_grant"].map(|name| counter(&e1.ep, name)),
            [1, 1]
        );
        assert_eq!(
            ["rx_hard_req", "tx_pure_grant"].map(|name| e2.counter(name)),
            [1, 1]
        );
        scene.drain();
    }

    pub(in super::super) fn soft_request(target: &Target) {
        let scene = Scene::new(target);
        let Scene { e1, e2 } = &scene;
        e1.fc(8, 4, 1);
        scene.deliver(e1, 5);
        assert_eq!(
            (
                counter(&e1.ep, "tx_soft_req"),
                counter(&e2.ep, "rx_soft_req")
            ),
            (1, 1)
        );
        scene.deliver(e2, 5);
        assert_eq!(
            (counter(&e2.ep, "tx_grant"), counter(&e1.ep, "rx_grant")),
            (1, 1)
        );
        assert_eq!(e1.window(), 8);
        scene.drain();
    }
}
