//! Flush, cancel, fence and check.

use std::{rc::Rc, task::Poll};

use ucrux::uct::{Capabilities, Completion, EndpointState, Error, Memory, Pending, Result, Step};
use ucrux_gtest::{Log, Pair, Progress, Stream, Target, contents, payload};

use super::{ID, operation::Operation, scene::Scene};

/// After `flush`, puts are in place and messages no longer need their sender.
fn settles_earlier_work(target: &Target, flush: fn(&[Pair; 2])) {
    let first = target.require(Capabilities::PUT_SHORT).pair();
    let pairs = [first.another(), first];
    let lanes = [0, 1].map(|id| {
        (
            &pairs[id],
            Stream::to(&pairs[id].receiver, id as u8),
            pairs[id].window(800),
        )
    });
    for seed in 0..5 {
        let bytes = payload(seed, 800);
        for (pair, stream, window) in &lanes {
            for at in (0..800).step_by(8) {
                pair.retry(|| {
                    pair.endpoint
                        .put_short(&bytes[at..][..8], window.key.at(at))
                })
                .unwrap();
            }
            stream.send_many(pair, &pair.endpoint, 20);
        }
        flush(&pairs);
        assert!(
            lanes
                .iter()
                .all(|(_, _, window)| contents(&window.region) == bytes)
        );
        pairs[0]
            .receiver
            .wait_until(|| lanes.iter().all(|(_, stream, _)| stream.is_delivered()));
    }
}

pub(crate) fn endpoint(target: &Target) {
    settles_earlier_work(target, |pairs| {
        pairs
            .iter()
            .for_each(|pair| pair.flush(&pair.endpoint).unwrap())
    });
}

pub(crate) fn without_completion(target: &Target) {
    settles_earlier_work(target, |pairs| {
        for pair in pairs {
            pair.wait_until(|| pair.retry(|| pair.endpoint.flush(None)).unwrap().is_ready());
        }
    });
}

pub(crate) fn iface(target: &Target) {
    settles_earlier_work(target, |[pair, _]| {
        pair.wait_until(|| pair.sender.iface.flush().unwrap().is_ready())
    });
}

pub(crate) fn idle(target: &Target) {
    let pair = target.pair();
    pair.flush(&pair.endpoint).unwrap();
    pair.wait_until(|| pair.sender.iface.flush() == Ok(Poll::Ready(())));
    assert_eq!(pair.endpoint.flush(None), Ok(Poll::Ready(())));
}

pub(crate) fn follows_completions(target: &Target) {
    let scene = Scene::new(target);
    for whole_iface in [false, true] {
        let in_flight = scene.start_logged();
        if whole_iface {
            scene.wait_until(|| {
                scene
                    .iface
                    .borrow()
                    .as_ref()
                    .unwrap()
                    .flush()
                    .unwrap()
                    .is_ready()
            });
        } else {
            scene.flush(&scene.handle).unwrap();
        }
        in_flight.assert_each_finished_once(Ok(()));
    }
}

pub(crate) fn iface_covers_closed_endpoints(target: &Target) {
    let Pair {
        endpoint,
        partner: _partner,
        sender,
        receiver,
    } = target.pair();
    let stream = Stream::to(&receiver, 0);
    stream.fill(&endpoint);
    drop(endpoint);
    (&sender, &receiver).wait_until(|| sender.iface.flush().unwrap().is_ready());
    receiver.wait_until(|| stream.is_delivered());
}

pub(crate) fn waits_behind_pending(target: &Target) {
    let pair = target.pair();
    let (stream, done) = (Stream::to(&pair.receiver, 0), Completion::new());
    stream.block(&pair.endpoint, &stream.request(Result::unwrap));
    assert_eq!(pair.endpoint.flush(Some(&done)), Err(Error::NoResource));
    let flushed = done.clone();
    let flush = Pending::new(move |endpoint| match endpoint.flush(Some(&flushed)) {
        Err(Error::NoResource) => Step::Blocked,
        started => started.map(|_| Step::Done).unwrap(),
    });
    pair.endpoint.pending_add(&flush).unwrap();
    pair.wait_until(|| !flush.is_queued());
    pair.finish(&done).unwrap();
    pair.receiver.wait_until(|| stream.is_delivered());
}

/// The receiver never progresses, so only giving up can end the wait.
pub(crate) fn cancel(target: &Target) {
    let (scene, outcomes) = (Scene::new(target), Log::new());
    let (endpoint, stream) = (&scene.handle, &scene.streams[0]);
    let in_flight = Rc::new(scene.start_logged());
    stream.block(endpoint, &stream.request(outcomes.sink()));
    let earlier = Rc::clone(&in_flight);
    let done = Completion::with_callback(move |_| assert!(earlier.is_over()));
    assert_eq!(
        endpoint.cancel(Some(&done)).unwrap().is_pending(),
        done.outstanding() == 1
    );
    assert_eq!(endpoint.state(), EndpointState::Canceled);
    scene.sender().finish(&done).unwrap();
    in_flight.assert_each_finished_once(Err(Error::Canceled));
    scene.sender().wait_until(|| !outcomes.is_empty());
    assert_eq!(outcomes.take(), [Err(Error::Canceled)]);

    assert_eq!(stream.send(endpoint), Err(Error::Canceled));
    assert_eq!(endpoint.check(), Err(Error::Canceled));
    assert_eq!(endpoint.flush(None), Ok(Poll::Ready(())));
    assert_eq!(endpoint.cancel(None), Ok(Poll::Ready(())));
    scene.sender().settle();
    assert_eq!(scene.failures.take(), []);
}

pub(crate) fn cancel_releases_memory(target: &Target) {
    let pair = target.require(Capabilities::GET_ZCOPY).pair();
    let len = pair.sender.md.attributes().get.max_zcopy.min(1 << 20);
    let (window, mut sink) = (pair.window(len), pair.sender.buffer(1, len));
    let started = pair.retry(|| {
        pair.endpoint
            .get_zcopy(&[sink.iov(..)?], window.key.at(0), None)
    });
    assert_eq!(sink.as_mut_slice().is_some(), started.unwrap().is_ready());
    pair.sender
        .complete(|done| pair.endpoint.cancel(Some(done)))
        .unwrap();
    sink.as_mut_slice().expect("the operation is over").fill(9);
    pair.settle();
    assert!(contents(&sink) == vec![9; len]);
}

pub(crate) fn cancel_spares_others(target: &Target) {
    let doomed = target.pair();
    let spared = doomed.another();
    let stream = Stream::to(&spared.receiver, 0);
    Stream::new(1).fill(&doomed.endpoint);
    doomed
        .complete(|done| doomed.endpoint.cancel(Some(done)))
        .unwrap();
    stream.send_many(&spared, &spared.endpoint, 500);
    spared.wait_until(|| stream.is_delivered());
    assert_eq!(spared.endpoint.state(), EndpointState::Connected);
}

pub(crate) fn fence_before_message(target: &Target) {
    let pair = target
        .require(Capabilities::PUT_ZCOPY | Capabilities::AM_SHORT)
        .pair();
    let len = pair.sender.md.attributes().put.max_zcopy.min(1 << 15);
    let (window, seen) = (pair.window(len), Log::new());
    let (memory, log) = (Memory::clone(&window.region), seen.clone());
    pair.receiver
        .iface
        .set_am_handler(ID, move |_| log.push(contents(&memory)));
    for seed in 0..20 {
        let source = pair.sender.buffer(seed, len);
        let put = || {
            pair.endpoint
                .put_zcopy(&[source.iov(..)?], window.key.at(0), None)
        };
        pair.retry(put).map(drop).unwrap();
        if seed % 2 == 0 {
            pair.endpoint.fence()
        } else {
            pair.sender.iface.fence()
        }
        .unwrap();
        pair.retry(|| pair.endpoint.am_short(ID, 0, &[])).unwrap();
        pair.wait_until(|| !seen.is_empty());
        assert!(seen.take() == [payload(seed, len)]);
    }
}

/// A get, a put and a get of one place: the first must see the old bytes, and the last the new.
pub(crate) fn fence_between_accesses(target: &Target) {
    let pair = target
        .require(Capabilities::GET_ZCOPY | Capabilities::PUT_SHORT)
        .pair();
    let (window, done) = (pair.window(8), Completion::new());
    for seed in 0..20 {
        let old = contents(&window.region);
        let locals = [100, seed, 100].map(|seed| pair.sender.buffer(seed, 8));
        for (operation, local) in [
            Operation::GetZcopy,
            Operation::PutShort,
            Operation::GetZcopy,
        ]
        .iter()
        .zip(&locals)
        {
            pair.retry(|| operation.start(&pair.endpoint, local, window.key.at(0), &done))
                .map(drop)
                .unwrap();
            pair.endpoint.fence().unwrap();
        }
        pair.flush(&pair.endpoint).unwrap();
        assert_eq!(
            locals.map(|local| contents(&local)),
            [old, payload(seed, 8), payload(seed, 8)]
        );
    }
}

pub(crate) fn check_live_peer(target: &Target) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    pair.endpoint.check().unwrap();
    stream.block(&pair.endpoint, &stream.request(Result::unwrap));
    (0..1000).try_for_each(|_| pair.endpoint.check()).unwrap();
    pair.flush(&pair.endpoint).unwrap();
    pair.wait_until(|| stream.is_delivered());
    assert_eq!(pair.receiver.counter("am_received"), stream.sent());
    pair.assert_healthy();
}
