//! Peers that are killed.

use std::rc::Rc;

use ucrux::uct::{Access, Address, Capabilities, Completion, Endpoint, EndpointState, Error};
use ucrux_gtest::{
    Entity, Link, Log, Process, Progress, Sleeping, Stream, Target, assert_stays_asleep, contents,
    payload,
};

use super::{fails_to_reach, operation::Operation, process::listen};

const VICTIM: u64 = 13;

/// A survivor, and its endpoint to a peer that plays `role`.
fn start(target: &Target, role: ucrux_gtest::Role) -> (Entity, Endpoint, Process) {
    let entity = target.require(Capabilities::INTER_PROCESS).entity();
    let peer = target.process(role);
    let endpoint = entity.connect_over(&peer);
    endpoint.set_user_data(VICTIM);
    (entity, endpoint, peer)
}

/// Waits for the error handler, and checks that it fires once and that the cause sticks.
#[track_caller]
fn expect_failure(entity: &Entity, endpoint: &Endpoint, sleeps: bool) -> Error {
    if sleeps {
        Sleeping(&entity.worker).wait_until(|| !entity.failures.is_empty());
    } else {
        entity.wait_until(|| !entity.failures.is_empty());
    }
    let cause = endpoint.check().unwrap_err();
    assert_eq!(endpoint.state(), EndpointState::Failed(cause));
    assert_eq!(Stream::new(0).send(endpoint), Err(cause));
    assert_eq!(endpoint.flush(None), Err(cause));
    entity.settle();
    assert_eq!(
        (entity.failures.take(), entity.peer_closes.take()),
        (vec![(VICTIM, cause)], vec![])
    );
    assert_eq!(entity.counter("endpoints_failed"), 1);
    cause
}

fn killed_idle(target: &Target, sleeps: bool) {
    let (entity, endpoint, mut peer) = start(target, listen);
    entity.wait_until(|| !sleeps || entity.worker.arm().is_ok());
    peer.kill();
    expect_failure(&entity, &endpoint, sleeps);
    assert_stays_asleep(&entity.worker);
}

pub(crate) fn idle_polling(target: &Target) {
    killed_idle(target, false);
}

pub(crate) fn idle_sleeping(target: &Target) {
    killed_idle(target, true);
}

fn killed_writing(target: &Target, sleeps: bool) {
    let (entity, endpoint, mut peer) = start(target, |target, link| {
        let entity = target.entity();
        let (stream, endpoint) = (Stream::new(0), entity.connect_over(link));
        link.receive(&entity);
        stream.block(&endpoint, &stream.endless(|_| {}));
        link.receive(&entity);
    });
    let stream = Stream::to(&entity, 0);
    peer.send(b"go");
    entity.wait_until(|| stream.received() > 300);
    peer.kill();
    expect_failure(&entity, &endpoint, sleeps);
}

pub(crate) fn mid_write_polling(target: &Target) {
    killed_writing(target, false);
}

pub(crate) fn mid_write_sleeping(target: &Target) {
    killed_writing(target, true);
}

/// The peer dies with half a message in the transport's buffer.
pub(crate) fn while_packing(target: &Target) {
    let (entity, endpoint, mut peer) = start(target, |target, link| {
        let entity = target.entity();
        let endpoint = entity.connect_over(link);
        let stall = |writer: &mut ucrux::uct::Writer<'_>| {
            writer.put(&[0xff; 8]);
            link.send(b"packing");
            link.receive(&());
        };
        entity
            .retry(|| endpoint.am_bcopy(super::ID, stall))
            .unwrap();
    });
    peer.receive(&entity);
    peer.kill();
    expect_failure(&entity, &endpoint, false);
    assert_eq!(entity.counter("am_received"), 0);
}

/// Offers a region, then receives until the link has a note.
fn offer_region(target: &Target, link: &Link) {
    let entity = target.entity();
    let (stream, _endpoint) = (Stream::to(&entity, 0), entity.connect_over(link));
    let region = entity.md.allocate(8, Access::READ_WRITE_ATOMIC).unwrap();
    link.send(entity.iface.address().as_bytes());
    link.send(&region.pack_key());
    let count = link.receive_number(&entity);
    entity.wait_until(|| stream.received() >= count);
    link.meet(&entity);
    assert_eq!((stream.received(), contents(&region)), (count, vec![0; 8]));
}

fn killed_with_full_queue(target: &Target, sleeps: bool) {
    let (entity, endpoint, mut peer) = start(target, offer_region);
    peer.receive(&entity);
    let (key, local) = (
        entity.md.unpack_key(&peer.receive(&entity)).unwrap(),
        entity.buffer(0, 8),
    );
    let (stream, done, last_turns) = (Stream::new(0), Completion::new(), Log::new());
    peer.pause();
    for operation in Operation::among(key.capabilities()) {
        let started = operation.start(&endpoint, &local, key.at(0), &done);
        assert!(
            matches!(started, Ok(_) | Err(Error::NoResource)),
            "{started:?}"
        );
    }
    assert!(matches!(
        endpoint.flush(Some(&done)),
        Ok(_) | Err(Error::NoResource)
    ));
    stream.block(&endpoint, &stream.endless(last_turns.sink()));
    endpoint
        .pending_add(&stream.endless(last_turns.sink()))
        .unwrap();
    entity.settle();
    peer.kill();

    let cause = expect_failure(&entity, &endpoint, sleeps);
    entity.wait_until(|| done.outstanding() == 0 && last_turns.len() == 2);
    assert_eq!(last_turns.take(), [cause; 2]);
    entity.wait_until(|| entity.iface.flush().unwrap().is_ready());
}

pub(crate) fn full_queue_polling(target: &Target) {
    killed_with_full_queue(target, false);
}

pub(crate) fn full_queue_sleeping(target: &Target) {
    killed_with_full_queue(target, true);
}

pub(crate) fn others_carry_on(target: &Target) {
    let (entity, doomed, mut victim) = start(target, listen);
    let bystander = target.process(listen);
    let (endpoint, stream, lost) = (
        entity.connect_over(&bystander),
        Stream::new(0),
        Stream::new(0),
    );
    stream.send_many(&entity, &endpoint, 100);
    entity.flush(&endpoint).unwrap();
    victim.pause();
    lost.block(&doomed, &lost.endless(|_| {}));
    victim.kill();
    expect_failure(&entity, &doomed, false);
    drop(doomed);
    stream.send_many(&entity, &endpoint, 2000);
    bystander.send_number(stream.sent());
    bystander.meet(&entity);
    bystander.join(&entity);
}

pub(crate) fn handler_closes_endpoint(target: &Target) {
    let (entity, endpoint, mut peer) = start(target, listen);
    let (handle, owner) = (
        endpoint.handle(),
        Rc::new(std::cell::Cell::new(Some(endpoint))),
    );
    entity
        .iface
        .set_error_handler(move |failed, _| assert_eq!(*owner.take().expect("one call"), *failed));
    peer.kill();
    entity.wait_until(|| handle.check() == Err(Error::Closed));
    entity.settle();
    assert_eq!(entity.counter("endpoints_failed"), 1);
}

pub(crate) fn restarted_peer(target: &Target) {
    let (entity, old_endpoint, mut old) = start(target, offer_region);
    let (old_address, old_key) = (
        Address::from_bytes(&old.receive(&entity)).unwrap(),
        old.receive(&entity),
    );
    old.pause();
    Stream::new(0).fill(&old_endpoint);
    old.kill();
    expect_failure(&entity, &old_endpoint, false);

    let new = target.process(offer_region);
    let (stream, endpoint) = (Stream::new(0), entity.connect_over(&new));
    assert_ne!(new.receive(&entity), old_address.as_bytes());
    assert_ne!(new.receive(&entity), old_key);
    stream.send_many(&entity, &endpoint, 10);
    entity.flush(&endpoint).unwrap();
    if entity.has(Capabilities::CONNECT_TO_IFACE) {
        fails_to_reach(&entity, &old_address);
    }
    if let Ok(key) = entity.md.unpack_key(&old_key) {
        let put = entity.retry(|| endpoint.put_short(&payload(1, 8), key.at(0)));
        put.and_then(|()| entity.flush(&endpoint))
            .expect_err("the key is of the old process");
    }
    new.send_number(stream.sent());
    new.meet(&entity);
    new.join(&entity);
}
