//! Requests that wait for resources.

use std::{cell::Cell, rc::Rc};

use ucrux::uct::{Error, Pending, Result, Step};
use ucrux_gtest::{Log, Pair, Progress, Stream, Target};

/// Blocks the endpoint with `count` requests, each of which logs its index and outcome.
fn queue(pair: &Pair, stream: &Stream, count: usize) -> (Vec<Pending>, Log<(usize, Result<()>)>) {
    let turns = Log::new();
    let request = |index| {
        let log = turns.clone();
        stream.request(move |outcome| log.push((index, outcome)))
    };
    let requests: Vec<_> = (0..count).map(request).collect();
    stream.block(&pair.endpoint, &requests[0]);
    for request in &requests[1..] {
        pair.endpoint.pending_add(request).unwrap();
    }
    (requests, turns)
}

fn start(target: &Target) -> (Pair, Stream) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    (pair, stream)
}

pub(crate) fn busy_when_it_can_send(target: &Target) {
    let (pair, stream) = start(target);
    let request = Pending::new(|_| unreachable!("it was never queued"));
    assert_eq!(pair.endpoint.pending_add(&request), Err(Error::Busy));
    assert!(!request.is_queued());
    stream.send_large(&pair.endpoint).unwrap();
    pair.wait_until(|| stream.is_delivered());
}

pub(crate) fn in_order(target: &Target) {
    let (pair, stream) = start(target);
    let (requests, turns) = queue(&pair, &stream, 1500);
    pair.wait_until(|| turns.len() == requests.len() && stream.is_delivered());
    assert!(
        turns
            .take()
            .into_iter()
            .eq((0..1500).map(|index| (index, Ok(()))))
    );
    assert!(!requests.iter().any(Pending::is_queued));
}

pub(crate) fn never_overtaken(target: &Target) {
    let (pair, stream) = start(target);
    let (requests, _) = queue(&pair, &stream, 1500);
    pair.wait_until(|| {
        let is_waiting = requests[requests.len() - 1].is_queued();
        if is_waiting {
            pair.receiver.progress();
        }
        let is_waiting = requests[requests.len() - 1].is_queued();
        assert!(!is_waiting || stream.send(&pair.endpoint) == Err(Error::NoResource));
        !is_waiting
    });
    stream.send_many(&pair, &pair.endpoint, 1);
    pair.wait_until(|| stream.is_delivered());
}

pub(crate) fn again(target: &Target) {
    let (pair, stream) = start(target);
    let (sender, parts) = (stream.clone(), Rc::new(Cell::new(0)));
    let count = Rc::clone(&parts);
    let long = Pending::new(move |endpoint| match sender.send_large(endpoint) {
        Err(Error::NoResource) => Step::Blocked,
        sent => {
            count.set(sent.map(|()| count.get() + 1).unwrap());
            if count.get() < 500 {
                Step::Again
            } else {
                Step::Done
            }
        }
    });
    stream.block(&pair.endpoint, &long);
    let next = stream.request(move |_| assert_eq!(parts.get(), 500));
    pair.endpoint.pending_add(&next).unwrap();
    pair.wait_until(|| !next.is_queued() && stream.is_delivered());
}

/// Each endpoint has endless work, so none gets anywhere unless they take turns.
pub(crate) fn fairness(target: &Target) {
    let first = target.pair();
    let pairs: Vec<_> = (0..4).map(|_| first.another()).collect();
    let streams: Vec<_> = (0..4).map(|id| Stream::to(&first.receiver, id)).collect();
    for (pair, stream) in pairs.iter().zip(&streams) {
        stream.block(&pair.endpoint, &stream.endless(|_| {}));
    }
    let goals: Vec<_> = streams.iter().map(|stream| stream.sent() + 300).collect();
    first.wait_until(|| {
        streams
            .iter()
            .zip(&goals)
            .all(|(stream, goal)| stream.received() > *goal)
    });
}

pub(crate) fn purge(target: &Target) {
    let (pair, stream) = start(target);
    let other = pair.another();
    let other_stream = Stream::to(&pair.receiver, 1);
    let (requests, turns) = queue(&pair, &stream, 10);
    let (_, other_turns) = queue(&other, &other_stream, 3);

    let mut purged = Vec::new();
    pair.endpoint.pending_purge(|request| purged.push(request));
    assert_eq!(purged, requests);
    assert!(!requests.iter().any(Pending::is_queued));
    pair.endpoint
        .pending_purge(|_| unreachable!("the queue is empty"));

    stream.send_many(&pair, &pair.endpoint, 1);
    pair.wait_until(|| stream.is_delivered() && other_turns.len() == 3);
    assert_eq!(turns.take(), []);
}

pub(crate) fn requeue_while_purging(target: &Target) {
    let (pair, stream) = start(target);
    let (_, turns) = queue(&pair, &stream, 4);
    let mut seen = 0;
    pair.endpoint.pending_purge(|request| {
        if seen % 2 == 0 {
            pair.endpoint.pending_add(&request).unwrap();
        }
        seen += 1;
    });
    assert_eq!(seen, 4);
    pair.wait_until(|| turns.len() == 2);
    assert_eq!(turns.take(), [(0, Ok(())), (2, Ok(()))]);
}

pub(crate) fn added_twice(target: &Target) {
    let (pair, stream) = start(target);
    let other = pair.another();
    let (requests, turns) = queue(&pair, &stream, 1);
    for endpoint in [&pair.endpoint, &other.endpoint] {
        assert_eq!(
            endpoint.pending_add(&requests[0]),
            Err(Error::InvalidArgument)
        );
    }
    pair.wait_until(|| !requests[0].is_queued());
    stream.block(&pair.endpoint, &requests[0]);
    pair.wait_until(|| !requests[0].is_queued());
    assert_eq!(turns.take(), [(0, Ok(())); 2]);
}

pub(crate) fn last_turn_on_close(target: &Target) {
    let (pair, stream) = start(target);
    let (requests, turns) = queue(&pair, &stream, 3);
    let stubborn = Pending::new(|_| Step::Blocked);
    pair.endpoint.pending_add(&stubborn).unwrap();
    let _ = pair.endpoint.close(None);
    assert_eq!(turns.take(), [], "requests run only in progress");
    pair.sender.wait_until(|| !stubborn.is_queued());
    assert_eq!(
        turns.take(),
        [0, 1, 2].map(|index| (index, Err(Error::Closed)))
    );
    assert_eq!(pair.endpoint.pending_add(&requests[0]), Err(Error::Closed));
}

pub(crate) fn while_connecting(target: &Target) {
    let sender = Rc::new(target.entity());
    let receiver = target.neighbour(&sender);
    let (stream, endpoint) = (Stream::to(&receiver, 0), sender.connect(&receiver));
    let request = stream.request(Result::unwrap);
    stream.block(&endpoint, &request);
    (&sender, &receiver).wait_until(|| !request.is_queued() && stream.is_delivered());
}
