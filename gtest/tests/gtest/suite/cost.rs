//! What operations count, and what they must not cost.

use ucrux::uct::{Access, Capabilities, Error, Result};
use ucrux_gtest::{Progress, Stream, Target, allocations};

use super::operation::Operation;

pub(crate) fn message_counters(target: &Target) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    stream.block(&pair.endpoint, &stream.request(Result::unwrap));
    assert_eq!(pair.endpoint.counters().get("pending"), Some(1));
    assert_eq!(pair.sender.counter("pending_added"), 1);
    let refused = pair.sender.counter("no_resource");
    assert_eq!(stream.send(&pair.endpoint), Err(Error::NoResource));
    assert_eq!(pair.sender.counter("no_resource"), refused + 1);

    pair.flush(&pair.endpoint).unwrap();
    pair.wait_until(|| stream.is_delivered());
    assert_eq!(pair.sender.counter("am_sent"), stream.sent());
    assert_eq!(pair.receiver.counter("am_received"), stream.sent());
    for name in ["pending", "in_flight"] {
        assert_eq!(pair.endpoint.counters().get(name), Some(0));
    }
    for counters in [pair.sender.iface.counters(), pair.endpoint.counters()] {
        let is_unique = |name| counters.iter().filter(|(other, _)| *other == name).count() == 1;
        assert!(
            counters.iter().all(|(name, _)| is_unique(name)),
            "{counters:?}"
        );
    }
}

pub(crate) fn memory_counters(target: &Target) {
    let pair = target.pair();
    let window = pair.window(8);
    for operation in Operation::of(&pair.sender.md) {
        operation
            .attempt(&pair, window.key.at(0), &window.region)
            .unwrap();
        operation
            .attempt(&pair, window.key.at(8), &window.region)
            .unwrap_err();
    }
    for (name, right) in [
        ("puts", Access::WRITE),
        ("gets", Access::READ),
        ("atomics", Access::ATOMIC),
    ] {
        let made = Operation::of(&pair.sender.md).filter(|operation| operation.right() == right);
        assert_eq!(pair.sender.counter(name), made.count() as u64, "{name}");
    }
}

/// Buffers may grow at first, and a timer may allocate now and then, so one clean round suffices.
#[track_caller]
fn assert_allocates_nothing(mut round: impl FnMut()) {
    assert!(
        (0..8).any(|_| allocations(&mut round) == 0),
        "every round allocated"
    );
}

pub(crate) fn short_sends_allocate_nothing(target: &Target) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    assert_allocates_nothing(|| {
        stream.send_many(&pair, &pair.endpoint, 1000);
        pair.wait_until(|| stream.is_delivered());
    });
}

pub(crate) fn short_puts_allocate_nothing(target: &Target) {
    let pair = target.require(Capabilities::PUT_SHORT).pair();
    let window = pair.window(8);
    assert_allocates_nothing(|| {
        for _ in 0..1000 {
            pair.retry(|| pair.endpoint.put_short(&[1; 8], window.key.at(0)))
                .unwrap();
        }
    });
}

pub(crate) fn pending_allocates_nothing(target: &Target) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    let requests: Vec<_> = (0..100).map(|_| stream.request(Result::unwrap)).collect();
    stream.block(&pair.endpoint, &stream.request(Result::unwrap));
    let queue_all = || {
        requests
            .iter()
            .try_for_each(|request| pair.endpoint.pending_add(request))
            .unwrap()
    };
    assert_eq!(allocations(queue_all), 0);
    assert_eq!(allocations(|| pair.endpoint.pending_purge(drop)), 0);

    // Large messages may take new buffers, so these requests send nothing.
    let idle: Vec<_> = (0..100)
        .map(|_| ucrux::uct::Pending::new(|_| ucrux::uct::Step::Done))
        .collect();
    let mut fewest = usize::MAX;
    for _ in 0..8 {
        stream.block(&pair.endpoint, &idle[0]);
        fewest = fewest.min(allocations(|| {
            idle[1..]
                .iter()
                .try_for_each(|request| pair.endpoint.pending_add(request))
                .unwrap();
            pair.wait_until(|| !idle[idle.len() - 1].is_queued());
        }));
        if fewest == 0 {
            return;
        }
    }
    panic!("running the queue allocated at least {fewest} times");
}
