//! Closing things, in any order.

use std::{rc::Rc, task::Poll};

use ucrux::uct::{Capabilities, Completion, EndpointState, Error, Pending, Step};
use ucrux_gtest::{Log, Pair, Progress, Stream, Target};

use super::{ID, scene::Scene};

pub(crate) fn every_drop_order(target: &Target) {
    let parts: [fn(&Scene); 4] = [
        |scene| drop(scene.endpoint.take()),
        |scene| drop(scene.iface.take()),
        |scene| drop(scene.worker.take()),
        |scene| drop(scene.memory.take()),
    ];
    for order in 0..24 {
        let (scene, outcomes) = (Scene::new(target), Log::new());
        let (in_flight, stream) = (scene.start_logged(), &scene.streams[0]);
        stream.block(&scene.handle, &stream.request(outcomes.sink()));
        let (mut left, mut digits) = (parts.to_vec(), order);
        for count in (1..=left.len()).rev() {
            left.remove(digits % count)(&scene);
            digits /= count;
        }
        in_flight.assert_each_finished_once(Err(Error::Canceled));
        assert_eq!(outcomes.take(), [Err(Error::Closed)], "order {order}");
    }
}

pub(crate) fn survivors_are_closed(target: &Target) {
    let scene = Scene::new(target);
    scene.worker.take();
    let (iface, endpoint, done) = (
        scene.iface.take().unwrap(),
        &scene.handle,
        Completion::new(),
    );
    assert_eq!(endpoint.state(), EndpointState::Closed);
    let connected = if iface
        .attributes()
        .capabilities
        .contains(Capabilities::CONNECT_TO_IFACE)
    {
        iface.connect(iface.address()).map(drop)
    } else {
        iface.create_endpoint().map(drop)
    };
    let outcomes = [
        endpoint.am_short(ID, 0, &[]),
        endpoint
            .am_bcopy(ID, |_| unreachable!("nothing is packed"))
            .map(drop),
        endpoint.flush(Some(&done)).map(drop),
        endpoint.cancel(Some(&done)).map(drop),
        endpoint.fence(),
        endpoint.check(),
        endpoint.pending_add(&Pending::new(|_| Step::Done)),
        iface.flush().map(drop),
        iface.fence(),
        iface
            .check_reachable(iface.address())
            .map_err(|error| error.kind()),
        connected.map_err(|error| error.kind()),
    ];
    assert_eq!(outcomes, [Err(Error::Closed); 11]);
    assert_eq!(
        (endpoint.close(Some(&done)), done.outstanding()),
        (Poll::Ready(()), 0)
    );
}

/// Handlers that hold their own interface's handles must not keep anything alive.
pub(crate) fn close_drops_handlers(target: &Target) {
    let (scene, witness) = (Scene::new(target), Rc::new(()));
    let held = || (Rc::clone(&witness), scene.handle.clone());
    let (iface, (first, second, third, late)) = (
        scene.iface.take().unwrap(),
        (held(), held(), held(), held()),
    );
    iface.set_am_handler(ID, move |_| drop(first.clone()));
    iface.set_error_handler(move |_, _| drop(second.clone()));
    iface.set_peer_closed_handler(move |_| drop(third.clone()));
    scene.worker.take();
    iface.set_am_handler(ID, move |_| drop(late.clone()));
    assert_eq!(Rc::strong_count(&witness), 1);
}

pub(crate) fn close_delivers_accepted(target: &Target) {
    let Pair {
        endpoint,
        partner: _partner,
        sender,
        receiver,
    } = target.pair();
    let (stream, both) = (Stream::to(&receiver, 0), (&sender, &receiver));
    stream.fill(&endpoint);
    drop(endpoint);
    both.wait_until(|| stream.is_delivered());
    both.settle();
    assert_eq!(
        (sender.failures.take(), receiver.failures.take()),
        (vec![], vec![])
    );
}

/// Each endpoint may get the place of the one before, and must inherit nothing from it.
pub(crate) fn endpoint_churn(target: &Target) {
    let first = target.pair();
    let stream = Stream::to(&first.receiver, 0);
    let mut old = first.another().endpoint.handle();
    for round in 1..=20 {
        let pair = first.another();
        assert_eq!(pair.endpoint.user_data(), 0);
        pair.endpoint.set_user_data(round);
        assert_eq!(stream.send(&old), Err(Error::Closed));
        let _ = old.close(None);
        stream.send_many(&pair, &pair.endpoint, 5);
        pair.wait_until(|| stream.is_delivered());
        assert_eq!(pair.endpoint.user_data(), round);
        old = pair.endpoint.handle();
    }
    first.assert_healthy();
}

pub(crate) fn close_while_connecting(target: &Target) {
    let pair = target.pair();
    for steps in 0..10 {
        let connection = pair.sender.connect(&pair.receiver);
        for _ in 0..steps {
            pair.progress();
        }
        drop(connection);
    }
    let (fresh, stream) = (pair.another(), Stream::to(&pair.receiver, 0));
    stream.send_many(&fresh, &fresh.endpoint, 5);
    fresh.wait_until(|| stream.is_delivered());
    pair.assert_healthy();
}
