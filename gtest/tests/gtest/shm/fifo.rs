//! The FIFO that senders share, and the way between it and a ring.

use std::thread;

use ucrux::{
    ucp::WorkerAddress,
    uct::{Address, AmId, EndpointState, Error},
};
use ucrux_gtest::{Link, Progress, Sleeping, Stream, Target, deadline, payload};

use super::assert_serves;
use crate::{suite::guest::die, ucp::fixture::Node};

fn address_from(link: &Link) -> Address {
    Address::from_bytes(&link.receive(&())).unwrap()
}

pub(super) fn messages_outlive_a_sender_that_was_never_answered(target: &Target) {
    let receiver = target.entity();
    let stream = Stream::to(&receiver, 0);
    let sender = target.process(|target, link| {
        let sender = target.entity();
        let endpoint = sender.iface.connect(&address_from(link)).unwrap();
        assert_eq!(endpoint.state(), EndpointState::Connected);
        let stream = Stream::new(0);
        (0..100).for_each(|_| stream.send(&endpoint).unwrap());
    });
    sender.send(receiver.iface.address().as_bytes());
    sender.join(&());
    receiver.wait_until(|| stream.received() == 100);
}

pub(super) fn a_paused_writer_holds_up_nobody(target: &Target) {
    let receiver = target.entity();
    let messages = receiver.record(AmId::new(0));
    let writer = target.process(|target, link| {
        let sender = target.entity();
        let endpoint = sender.iface.connect(&address_from(link)).unwrap();
        let sent = endpoint.am_bcopy(AmId::new(0), |writer| {
            writer.put(b"before");
            (0..2).for_each(|_| link.meet(&()));
            writer.put(b", after");
        });
        sent.unwrap();
    });
    writer.send(receiver.iface.address().as_bytes());
    writer.meet(&receiver);
    assert_serves(target, &receiver);
    writer.meet(&receiver);
    assert_eq!(
        receiver.wait_for(|| messages.take().pop()),
        b"before, after"
    );
    writer.join(&receiver);
}

pub(super) fn dead_writers_give_their_cells_back(target: &Target) {
    let in_container = target.peers_under(super::containers::CONTAINER);
    for target in [target, &in_container] {
        let receiver = target.entity();
        let writers = target.process(|target, link| {
            let address = address_from(link);
            let writer = || {
                let sender = target.entity();
                let endpoint = sender.iface.connect(&address).unwrap();
                sender.wait_connected(&endpoint);
                let write = |_: &mut ucrux::uct::Writer<'_>| thread::sleep(deadline());
                endpoint.am_bcopy(AmId::new(0), write).unwrap();
            };
            thread::scope(|scope| {
                (0..4).for_each(|_| drop(scope.spawn(writer)));
                link.meet(&());
                die(0);
            })
        });
        writers.send(receiver.iface.address().as_bytes());
        receiver.wait_until(|| receiver.counter("cells_claimed") == 4);
        writers.meet(&receiver);
        receiver.wait_until(|| receiver.counter("cells_reclaimed") == 4);
        assert_eq!(receiver.counter("cells_claimed"), 0);
    }
}

pub(super) fn a_dead_sender_gives_its_ring_back(target: &Target) {
    let target = target.with("SHM_MAX_RINGS", 1);
    let receiver = target.entity();
    for id in [0, 1] {
        let stream = Stream::to(&receiver, id);
        let mut sender = target.process(|target, link| {
            let sender = target.entity();
            let endpoint = sender.iface.connect(&address_from(link)).unwrap();
            Stream::new(link.receive_number(&()) as u8).send_many(&sender, &endpoint, 100);
            link.meet(&());
        });
        sender.send(receiver.iface.address().as_bytes());
        sender.send_number(id.into());
        receiver.wait_until(|| stream.received() == 100);
        assert_eq!(receiver.counter("rings"), 1);
        sender.kill();
        receiver.wait_until(|| receiver.counter("rings") == 0);
    }
}

/// The receiver reads nothing until the sender has left a ring with a backlog, and taken another.
pub(super) fn order_holds_between_fifo_and_ring(target: &Target) {
    let pair = target.pair();
    let (stream, sender) = (Stream::to(&pair.receiver, 0), &pair.sender);
    stream.send_many(sender, &pair.endpoint, 1000);
    let in_cells = sender.counter("cells_sent");
    assert!(in_cells < 100 && sender.counter("rings_held") == 1);
    Sleeping(&sender.worker).wait_until(|| sender.counter("rings_held") == 0);
    stream.send_many(sender, &pair.endpoint, 1000);
    assert_eq!(sender.counter("cells_sent"), 2 * in_cells);
    pair.wait_until(|| stream.is_delivered());
}

pub(super) fn more_busy_senders_than_rings(target: &Target) {
    let target = target.with("SHM_MAX_RINGS", 2);
    let receiver = target.entity();
    let senders = [0, 1, 2, 3, 4].map(|id| {
        let sender = target.entity();
        (sender.connect(&receiver), Stream::to(&receiver, id), sender)
    });
    for _ in 0..20 {
        for (endpoint, stream, sender) in &senders {
            stream.send_many(&(sender, &receiver), endpoint, 200);
        }
    }
    receiver.wait_until(|| senders.iter().all(|it| it.1.is_delivered()));
    assert_eq!(receiver.counter("rings"), 2);
}

pub(super) fn longer_messages_than_the_peers_cells(target: &Target) {
    let (sender, receiver) = (target.entity(), target.with("SHM_SEG_SIZE", 64).entity());
    let (endpoint, stream) = (sender.connect(&receiver), Stream::to(&receiver, 0));
    for _ in 0..50 {
        (&sender, &receiver)
            .retry(|| stream.send_large(&endpoint))
            .unwrap();
    }
    (&sender, &receiver).wait_until(|| stream.is_delivered());
    drop(receiver);
    sender.wait_until(|| endpoint.state() == EndpointState::PeerClosed);
}

pub(super) fn a_short_address_serves_where_proc_does(target: &Target) {
    let (sender, receiver) = (target.entity(), target.entity());
    let short = receiver.iface.short_address().unwrap();
    assert!(short.as_bytes().len() < receiver.iface.address().as_bytes().len());
    let (endpoint, stream) = (
        sender.iface.connect(&short).unwrap(),
        Stream::to(&receiver, 0),
    );
    stream.send(&endpoint).unwrap();
    receiver.wait_until(|| stream.is_delivered());

    // Another interface takes the closed one's descriptors.
    drop(receiver);
    let _successor = target.entity();
    assert_eq!(
        sender.iface.check_reachable(&short).unwrap_err().kind(),
        Error::Unreachable
    );
}

/// The receiver makes its first progress call after the sender has exited.
pub(super) fn the_first_send_needs_no_answer(target: &Target) {
    const LENGTHS: [usize; 4] = [4, 0, 5000, 20_000];
    let target = target.with("TLS", "shm,tcp");
    for is_compact in [false, true] {
        let node = Node::new(&target);
        let sender = target.process(|target, link| {
            let node = Node::new(target);
            let address = WorkerAddress::from_bytes(&link.receive(&())).unwrap();
            let endpoint = node.connect(&address).unwrap();
            endpoint.inject(2, b"injected").unwrap();
            for len in LENGTHS.repeat(2) {
                endpoint.send(1, payload(1, len), node.notify(0)).unwrap();
                node.wait_for(|| node.queue.pop()).result.unwrap();
            }
        });
        let compact = is_compact.then(|| node.compact_address().unwrap());
        sender.send(compact.unwrap_or_else(|| node.address()).as_bytes());
        sender.join(&());
        node.wait_until(|| !node.ended.is_empty());
        let sent = LENGTHS
            .repeat(2)
            .into_iter()
            .map(|len| (1, payload(1, len)));
        for (tag, bytes) in sent.chain([(2, b"injected".to_vec())]) {
            node.recv(tag, vec![0; bytes.len()], node.notify(0))
                .unwrap();
            assert!(node.wait_for(|| node.queue.pop()).into_vec().unwrap() == bytes);
        }
    }
}
