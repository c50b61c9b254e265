//! The exact order in which pending requests run.

use ucrux::uct::{AmId, Endpoint, Error, Pending, Result, Step, Writer};
use ucrux_gtest::{Log, Stream};

use super::{fail, frozen, run_out, thaw};
use crate::deferred::{ENDPOINT_WINDOW, IFACE_WINDOW};

/// Uses up what all endpoints share, through endpoints that the test has no other use for.
fn exhaust(hogs: &[Endpoint; 3]) {
    let stream = Stream::new(1);
    hogs.iter().for_each(|hog| stream.fill(hog));
    assert_eq!(stream.sent(), IFACE_WINDOW as u64);
}

#[test]
fn endpoints_take_turns() {
    let (entity, [a, b, c, hogs @ ..]) = frozen::<6>();
    let (stream, turns) = (Stream::new(0), Log::new());
    exhaust(&hogs);
    for (name, endpoint, count) in [('a', &a, 4), ('b', &b, 1), ('c', &c, 3)] {
        for _ in 0..count {
            let log = turns.clone();
            endpoint
                .pending_add(&stream.request(move |_| log.push(name)))
                .unwrap();
        }
    }
    thaw(&entity);
    run_out(&entity);
    assert_eq!(String::from_iter(turns.take()), "abcacaca");
}

/// Handlers run after the driver has freed resources, and before the queue has had its turn.
#[test]
fn a_handler_cannot_overtake_the_queue() {
    let (entity, [endpoint]) = frozen();
    let (stream, attempts) = (Stream::new(0), Log::new());
    let request = stream.request(Result::unwrap);
    stream.block(&endpoint, &request);
    let (log, handle) = (attempts.clone(), endpoint.handle());
    entity.iface.set_am_handler(AmId::new(0), move |_| {
        if request.is_queued() {
            log.push(Stream::new(1).send(&handle));
        }
    });
    thaw(&entity);
    run_out(&entity);
    let mut attempts = attempts.take();
    attempts.dedup();
    assert_eq!(attempts, [Err(Error::NoResource)]);
}

#[test]
fn a_full_endpoint_holds_up_no_other() {
    let (entity, [full, other]) = frozen();
    let stream = Stream::new(0);
    stream.block(&full, &stream.request(|_| {}));
    assert_eq!(stream.sent(), ENDPOINT_WINDOW as u64);
    run_out(&entity);
    assert_eq!(stream.send(&other), Ok(()));
    assert_eq!(entity.worker.arm(), Ok(()));
}

#[test]
fn shared_resources_go_to_the_queue_before_direct_sends() {
    let (entity, [waiting, eager, hogs @ ..]) = frozen::<5>();
    let stream = Stream::new(0);
    exhaust(&hogs);
    let request = stream.request(Result::unwrap);
    waiting.pending_add(&request).unwrap();
    fail(&entity, &hogs[0], Error::Io);
    assert_eq!(stream.send(&eager), Err(Error::NoResource));
    run_out(&entity);
    assert!(!request.is_queued());
    assert_eq!(stream.send(&eager), Ok(()));
}

#[test]
fn purging_the_last_waiter_lets_direct_sends_through() {
    let (entity, [waiting, eager, hogs @ ..]) = frozen::<5>();
    let stream = Stream::new(0);
    exhaust(&hogs);
    waiting.pending_add(&stream.request(|_| {})).unwrap();
    waiting.pending_purge(drop);
    fail(&entity, &hogs[0], Error::Io);
    assert_eq!(stream.send(&eager), Ok(()));
}

#[test]
fn last_turns_do_not_wait_for_shared_resources() {
    let (entity, [waiting, failed, closed, hogs @ ..]) = frozen::<6>();
    let (stream, outcomes) = (Stream::new(0), Log::new());
    exhaust(&hogs);
    for endpoint in [&waiting, &failed, &failed, &closed] {
        endpoint
            .pending_add(&stream.request(outcomes.sink()))
            .unwrap();
    }
    fail(&entity, &failed, Error::TimedOut);
    drop(closed);
    run_out(&entity);
    assert_eq!(
        outcomes.take(),
        [Error::TimedOut, Error::TimedOut, Error::Closed].map(Err)
    );
}

#[test]
fn an_endless_request_does_not_trap_progress() {
    let (entity, [endpoint]) = frozen();
    let stream = Stream::to(&entity, 0);
    stream.block(&endpoint, &Pending::new(|_| Step::Again));
    thaw(&entity);
    (0..ENDPOINT_WINDOW).for_each(|_| assert!(entity.worker.progress() > 0));
    assert!(stream.is_delivered());
    assert_eq!(entity.worker.arm(), Err(Error::Busy));
}

/// The second request is queued while the interface is busy, and runs in the same progress call.
#[test]
fn a_queue_that_empties_in_one_go_lets_direct_sends_through() {
    let (entity, [first, second]) = frozen();
    let (stream, handle) = (Stream::new(0), second.handle());
    let follower = stream.request(Result::unwrap);
    let leader = Pending::new(move |endpoint| {
        let queue = |_: &mut Writer<'_>| handle.pending_add(&follower).unwrap();
        endpoint.am_bcopy(AmId::new(1), queue).unwrap();
        Step::Done
    });
    stream.block(&first, &leader);
    thaw(&entity);
    run_out(&entity);
    assert_eq!(stream.sent(), ENDPOINT_WINDOW as u64 + 1);
    assert_eq!(stream.send(&first), Ok(()));
}
