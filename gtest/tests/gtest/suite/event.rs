//! Sleeping, and being woken.

use std::{
    thread,
    time::{Duration, Instant},
};

use ucrux::uct::{Capabilities, Error, Result};
use ucrux_gtest::{
    EventLoop, Link, Pair, Progress, Sleeping, Stream, Target, assert_stays_asleep, deadline,
    is_readable,
};

use super::scene::Scene;

pub(crate) fn message_wakes(target: &Target) {
    let pair = target.require(Capabilities::INTER_PROCESS).pair();
    let (stream, sleeper) = (
        Stream::to(&pair.receiver, 0),
        EventLoop::new(&pair.receiver.worker),
    );
    let both = (&pair.sender, &sleeper);
    for burst in [1, 1, 2, 700, 1] {
        both.wait_until(|| sleeper.is_asleep());
        stream.send_many(&both, &pair.endpoint, burst);
        both.wait_until(|| stream.is_delivered());
    }
    // Too many rounds for a transport's own timer to stand in for the wake-ups.
    let goal = stream.sent() + 1000;
    both.wait_until(|| {
        if stream.is_delivered() && sleeper.is_asleep() {
            let sent = stream.send(&pair.endpoint);
            assert!(matches!(sent, Ok(()) | Err(Error::NoResource)), "{sent:?}");
        }
        stream.received() >= goal
    });
}

/// A message that came after the last progress call must not be slept through.
pub(crate) fn message_before_arm(target: &Target) {
    let pair = target.pair();
    let (stream, worker) = (Stream::to(&pair.receiver, 0), &pair.receiver.worker);
    for _ in 0..10 {
        stream.send_many(&pair, &pair.endpoint, 1);
        let is_own = std::rc::Rc::ptr_eq(&pair.sender, &pair.receiver);
        let sender = (!is_own).then_some(&pair.sender);
        ().wait_until(|| {
            sender.progress();
            if worker.arm() != Err(Error::Busy) {
                sender.wait_until(|| is_readable(worker));
            }
            worker.progress();
            stream.is_delivered()
        });
    }
}

pub(crate) fn connection_wakes(target: &Target) {
    let (sender, receiver) = (
        target.require(Capabilities::INTER_PROCESS).entity(),
        target.entity(),
    );
    let both = (
        EventLoop::new(&sender.worker),
        EventLoop::new(&receiver.worker),
    );
    let stream = Stream::to(&receiver, 0);
    both.1.wait_until(|| both.1.is_asleep());
    let endpoint = sender.connect(&receiver);
    both.wait_connected(&endpoint);
    // The send is work that the sender's loop must know of.
    let both = (EventLoop::new(&sender.worker), both.1);
    stream.send_many(&both, &endpoint, 1);
    both.wait_until(|| stream.is_delivered());
}

pub(crate) fn completion_wakes(target: &Target) {
    let scene = Scene::new(target);
    let worker = scene.sender().unwrap();
    for _ in 0..10 {
        let in_flight = scene.start_logged();
        (EventLoop::new(&worker), &scene.far).wait_until(|| in_flight.is_over());
        in_flight.assert_each_finished_once(Ok(()));
    }
}

pub(crate) fn resources_wake_request(target: &Target) {
    let pair = target.require(Capabilities::INTER_PROCESS).pair();
    let stream = Stream::to(&pair.receiver, 0);
    for _ in 0..3 {
        let (request, sleeper) = (
            stream.request(Result::unwrap),
            EventLoop::new(&pair.sender.worker),
        );
        stream.block(&pair.endpoint, &request);
        sleeper.wait_until(|| sleeper.is_asleep());
        (&sleeper, &pair.receiver).wait_until(|| !request.is_queued() && stream.is_delivered());
    }
}

/// Both sides sleep, and the sender only ever retries, without a pending request.
pub(crate) fn resources_wake_retry(target: &Target) {
    const COUNT: u64 = 3000;
    let entity = target.require(Capabilities::INTER_PROCESS).entity();
    let peer = target.thread(|target, link| {
        let entity = target.entity();
        let (stream, _endpoint) = (Stream::to(&entity, 0), entity.connect_over(link));
        // Lets the sender run dry and fall asleep.
        thread::sleep(Duration::from_millis(30));
        Sleeping(&entity.worker).wait_until(|| stream.received() == COUNT);
        link.meet(&entity);
    });
    let (stream, endpoint) = (Stream::new(0), entity.connect_over(&peer));
    Sleeping(&entity.worker).wait_until(|| {
        let sent = (stream.sent()..COUNT).try_for_each(|_| stream.send_large(&endpoint));
        assert!(matches!(sent, Ok(()) | Err(Error::NoResource)), "{sent:?}");
        sent.is_ok()
    });
    Sleeping(&entity.worker).flush(&endpoint).unwrap();
    peer.meet(&entity);
    peer.join(&entity);
}

pub(crate) fn sleeping_ping_pong(target: &Target) {
    fn play(target: &Target, link: &Link, serves: bool) {
        let entity = target.entity();
        let (stream, endpoint) = (Stream::to(&entity, 0), entity.connect_over(link));
        let sleeper = Sleeping(&entity.worker);
        let start = Instant::now();
        for round in 0..1000 {
            // A transport's own timer would end each sleep in time, but not all of them together.
            assert!(start.elapsed() < deadline(), "wake-ups are being lost");
            sleeper.wait_until(|| stream.received() == round + u64::from(!serves));
            stream.send_many(&sleeper, &endpoint, 1);
        }
        link.meet(&entity);
    }
    let peer = target
        .require(Capabilities::INTER_PROCESS)
        .thread(|target, link| play(target, link, false));
    play(target, &peer, true);
    peer.join(&());
}

pub(crate) fn wake_from_another_thread(target: &Target) {
    let pair = target.pair();
    let worker = &pair.sender.worker;
    let (handle, (sender, woken)) = (worker.wake_handle(), std::sync::mpsc::sync_channel(1));
    let waker = thread::spawn(move || {
        for round in 0..200 {
            sender.send(round).unwrap();
            handle.wake();
        }
    });
    for round in 0..200 {
        assert_eq!(Sleeping(worker).wait_for(|| woken.try_recv().ok()), round);
    }
    waker.join().unwrap();
}

pub(crate) fn wake_is_remembered(target: &Target) {
    let entity = target.entity();
    let (worker, handle) = (&entity.worker, entity.worker.wake_handle());
    worker.wait_until(|| worker.arm().is_ok());
    handle.wake();
    assert!(is_readable(worker));
    worker.progress();
    assert_eq!(worker.arm(), Err(Error::Busy));
    assert_stays_asleep(worker);
    drop(entity);
    handle.wake();
}

pub(crate) fn idle_stays_asleep(target: &Target) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    stream.send_many(&pair, &pair.endpoint, 100);
    pair.flush(&pair.endpoint).unwrap();
    pair.wait_until(|| stream.is_delivered());
    assert_stays_asleep(&pair.receiver.worker);
    assert_stays_asleep(&pair.sender.worker);
}

pub(crate) fn blocked_stays_asleep(target: &Target) {
    let pair = target.require(Capabilities::INTER_PROCESS).pair();
    let stream = Stream::to(&pair.receiver, 0);
    stream.block(&pair.endpoint, &stream.endless(|_| {}));
    assert_stays_asleep(&pair.sender.worker);
    pair.assert_healthy();
}

pub(crate) fn deserted_stays_asleep(target: &Target) {
    let Pair {
        endpoint,
        partner,
        sender,
        receiver,
    } = target.require(Capabilities::INTER_PROCESS).pair();
    drop((partner, receiver));
    Sleeping(&sender.worker).wait_until(|| !endpoint.state().is_alive());
    assert_stays_asleep(&sender.worker);
}
