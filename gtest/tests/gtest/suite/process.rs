//! Peers in other processes that behave: they talk, pause and leave.

use std::{thread, time::Duration};

use ucrux::uct::{Access, Capabilities, EndpointState, Error};
use ucrux_gtest::{Link, Progress, Stream, Target, contents, payload};

use super::operation::Operation;

/// Runs `role` here and in another process.
fn on_both_sides(target: &Target, role: ucrux_gtest::Role) {
    let peer = target.require(Capabilities::INTER_PROCESS).process(role);
    role(target, &peer);
    peer.join(&());
}

/// Both connect at once, and then flood each other.
pub(crate) fn messages(target: &Target) {
    on_both_sides(target, |target, link| {
        let entity = target.entity();
        let (stream, endpoint) = (Stream::to(&entity, 0), entity.connect_over(link));
        for _ in 0..1000 {
            stream.send_many(&entity, &endpoint, 2);
            entity.retry(|| stream.send_large(&endpoint)).unwrap();
        }
        entity.wait_until(|| stream.received() == 3000);
        link.meet(&entity);
    });
}

pub(crate) fn remote_memory(target: &Target) {
    on_both_sides(
        target.require(Capabilities::PUT | Capabilities::GET_ZCOPY),
        |target, link| {
            const LEN: usize = 100_000;
            let entity = target.entity();
            let endpoint = entity.connect_over(link);
            let region = entity
                .md
                .allocate(LEN, Access::READ | Access::WRITE)
                .unwrap();
            link.send(&region.pack_key());
            let key = entity.md.unpack_key(&link.receive(&entity)).unwrap();
            let operations = Operation::among(key.capabilities());
            for (seed, operation) in (0..).zip(operations) {
                let len = operation.limit(entity.md.attributes()).min(LEN);
                let is_put = operation.right() == Access::WRITE;
                let local = entity.buffer(if is_put { seed } else { !seed }, len);
                region
                    .write(0, &payload(if is_put { !seed } else { seed }, len))
                    .unwrap();
                link.meet(&entity);
                operation
                    .perform(&entity, &endpoint, &local, key.at(0))
                    .unwrap();
                link.meet(&entity);
                for side in [contents(&local), contents(&region)] {
                    assert!(side[..len] == payload(seed, len), "{operation:?}");
                }
            }
            link.meet(&entity);
        },
    );
}

/// Receives until told how many messages there were, and checks that exactly those came.
pub(crate) fn listen(target: &Target, link: &Link) {
    let entity = target.entity();
    let (stream, _endpoint) = (Stream::to(&entity, 0), entity.connect_over(link));
    let count = link.receive_number(&entity);
    entity.wait_until(|| stream.received() >= count);
    link.meet(&entity);
    assert_eq!(stream.received(), count);
}

pub(crate) fn paused_peer_is_back_pressure(target: &Target) {
    let entity = target.require(Capabilities::INTER_PROCESS).entity();
    let peer = target.process(listen);
    let (stream, endpoint) = (Stream::new(0), entity.connect_over(&peer));
    peer.pause();
    stream.block(
        &endpoint,
        &stream.endless(|cause| panic!("a paused peer gave {cause:?}")),
    );
    // Memory is bounded, so the sending comes to a stop.
    let mut sent = 0;
    entity.wait_until(|| {
        entity.settle();
        std::mem::replace(&mut sent, stream.sent()) == stream.sent()
    });
    endpoint.check().unwrap();
    (0..6).for_each(|_| entity.settle());
    assert_eq!(endpoint.state(), EndpointState::Connected);

    peer.resume();
    entity.wait_until(|| stream.sent() > sent + 100);
    endpoint.pending_purge(drop);
    peer.send_number(stream.sent());
    peer.meet(&entity);
    peer.join(&entity);
}

pub(crate) fn orderly_close_is_no_failure(target: &Target) {
    let entity = target.require(Capabilities::INTER_PROCESS).entity();
    let peer = target.process(|target, link| {
        let entity = target.entity();
        let endpoint = entity.connect_over(link);
        Stream::new(0).send_many(&entity, &endpoint, 10);
        entity.flush(&endpoint).unwrap();
        link.meet(&entity);
    });
    let (stream, endpoint) = (Stream::to(&entity, 0), entity.connect_over(&peer));
    endpoint.set_user_data(7);
    peer.meet(&entity);
    peer.join(&entity);
    entity.wait_until(|| !endpoint.state().is_alive());
    entity.settle();
    assert_eq!(endpoint.state(), EndpointState::PeerClosed);
    assert_eq!(
        (entity.peer_closes.take(), entity.failures.take()),
        (vec![7], vec![])
    );
    assert_eq!(stream.received(), 10);
    assert_eq!(stream.send(&endpoint), Err(Error::PeerClosed));
}

pub(crate) fn both_close_at_once(target: &Target) {
    on_both_sides(target, |target, link| {
        let entity = target.entity();
        let stream = Stream::to(&entity, 0);
        for round in 1..=5 {
            let endpoint = entity.connect_over(link);
            stream.send_many(&entity, &endpoint, 10);
            entity.flush(&endpoint).unwrap();
            entity.wait_until(|| stream.received() == 10 * round);
            link.meet(&entity);
            entity
                .complete(|done| Ok(endpoint.close(Some(done))))
                .unwrap();
        }
        entity.settle();
        link.meet(&entity);
        assert_eq!(entity.failures.take(), []);
    });
}

/// The receiver looks as late as the transport allows: after the sender's death, if it can.
pub(crate) fn flushed_survives_sender(target: &Target) {
    let entity = target.require(Capabilities::INTER_PROCESS).entity();
    let mut peer = target.process(|target, link| {
        let entity = target.entity();
        let endpoint = entity.connect_over(link);
        link.receive(&entity);
        Stream::new(0).send_many(&entity, &endpoint, 10);
        entity.flush(&endpoint).unwrap();
        link.send(b"flushed");
        link.receive(&());
    });
    let (stream, _endpoint) = (Stream::to(&entity, 0), entity.connect_over(&peer));
    peer.send(b"go");
    entity.wait_for(|| {
        thread::sleep(Duration::from_millis(50));
        peer.try_receive()
    });
    peer.kill();
    entity.wait_until(|| !entity.failures.is_empty());
    assert_eq!(stream.received(), 10);
}
