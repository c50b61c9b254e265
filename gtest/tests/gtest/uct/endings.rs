//! How operations and endpoints end.

use std::task::Poll;

use ucrux::uct::{
    Access, AmId, Completion, EndpointRef, EndpointState, Error, Pending, Step,
    transport::endpoint_id,
};
use ucrux_gtest::{Log, Progress, Stream};

use super::{drive, fail, frozen, run_out, thaw};
use crate::suite::completion::watched_memory;

fn start(endpoint: &EndpointRef, done: &Completion) {
    assert_eq!(
        endpoint.am_zcopy(AmId::new(0), &[], &[], Some(done)),
        Ok(Poll::Pending)
    );
}

fn logging(log: &Log<&'static str>, entry: &'static str) -> Completion {
    let log = log.clone();
    Completion::with_callback(move |_| log.push(entry))
}

#[test]
fn the_first_error_sticks_until_reset() {
    let (entity, [first, second, healthy]) = frozen();
    let done = Completion::new();
    [&first, &second, &healthy]
        .into_iter()
        .for_each(|endpoint| start(endpoint, &done));
    fail(&entity, &first, Error::TimedOut);
    fail(&entity, &second, Error::Io);
    run_out(&entity);
    assert_eq!((done.status(), done.outstanding()), (Poll::Pending, 1));
    thaw(&entity);
    assert_eq!(entity.finish(&done), Err(Error::TimedOut));
    start(&healthy, &done);
    assert_eq!(entity.finish(&done), Err(Error::TimedOut));
    done.reset();
    start(&healthy, &done);
    assert_eq!(entity.finish(&done), Ok(()));
}

#[test]
fn a_failure_completes_then_reports_then_ends_requests() {
    let (entity, [endpoint]) = frozen();
    let log = Log::new();
    start(&endpoint, &logging(&log, "completion"));
    let (in_request, in_handler) = (log.clone(), log.clone());
    let stream = Stream::new(0);
    stream.block(
        &endpoint,
        &stream.request(move |_| in_request.push("request")),
    );
    entity
        .iface
        .set_error_handler(move |_, _| in_handler.push("handler"));
    fail(&entity, &endpoint, Error::TimedOut);
    fail(&entity, &endpoint, Error::Io);
    assert!(log.is_empty());
    run_out(&entity);
    assert_eq!(log.take(), ["completion", "handler", "request"]);
    assert_eq!(endpoint.state(), EndpointState::Failed(Error::TimedOut));
}

#[test]
fn the_error_handler_may_purge_and_close() {
    let (entity, [endpoint]) = frozen();
    Stream::new(0).block(&endpoint, &Pending::new(|_| unreachable!("it is purged")));
    let purged = Log::new();
    let log = purged.clone();
    entity.iface.set_error_handler(move |failed, _| {
        failed.pending_purge(log.sink());
        assert_eq!(failed.close(None), Poll::Ready(()));
    });
    fail(&entity, &endpoint, Error::Io);
    run_out(&entity);
    assert_eq!((purged.len(), endpoint.state()), (1, EndpointState::Closed));
}

#[test]
fn a_closed_endpoint_is_not_reported_nor_is_its_successor() {
    let (entity, [endpoint]) = frozen();
    let id = endpoint_id(&endpoint);
    fail(&entity, &endpoint, Error::Io);
    drop(endpoint);
    let successor = entity.connect(&entity);
    assert_eq!(endpoint_id(&successor).index(), id.index());
    drive(&entity, |driver| driver.host.failed(id, Error::Io));
    thaw(&entity);
    run_out(&entity);
    assert_eq!(
        (entity.failures.take(), successor.state()),
        (vec![], EndpointState::Connected)
    );
}

#[test]
fn a_peer_that_closed_cannot_fail_afterwards() {
    let (entity, [_, endpoint]) = frozen();
    drive(&entity, |driver| {
        driver.host.peer_closed(endpoint_id(&endpoint))
    });
    fail(&entity, &endpoint, Error::ConnectionReset);
    run_out(&entity);
    assert_eq!(
        (entity.peer_closes.take(), entity.failures.take()),
        (vec![1], vec![])
    );
    assert_eq!(endpoint.check(), Err(Error::PeerClosed));
}

#[test]
fn a_closed_endpoint_keeps_its_place_until_its_operations_end() {
    let (entity, [endpoint]) = frozen();
    let log = Log::new();
    start(&endpoint, &logging(&log, "operation"));
    assert_eq!(endpoint.close(Some(&logging(&log, "close"))), Poll::Pending);
    run_out(&entity);
    assert!(log.is_empty());
    assert_ne!(
        endpoint_id(&entity.connect(&entity)).index(),
        endpoint_id(&endpoint).index()
    );
    thaw(&entity);
    run_out(&entity);
    assert_eq!(log.take(), ["operation", "close"]);
}

/// The driver has finished both operations, but the second callback has yet to run.
#[test]
fn a_flush_from_a_callback_follows_the_other_callbacks() {
    let (entity, [endpoint]) = frozen();
    let log = Log::new();
    let flushed = logging(&log, "flush");
    let first = Completion::with_callback(move |end| {
        assert_eq!(end.endpoint().flush(Some(&flushed)), Ok(Poll::Pending))
    });
    start(&endpoint, &first);
    start(&endpoint, &logging(&log, "second"));
    thaw(&entity);
    run_out(&entity);
    assert_eq!(log.take(), ["second", "flush"]);
}

#[test]
fn a_callback_may_reuse_its_completion() {
    let (entity, [endpoint]) = frozen();
    let calls = Log::new();
    let log = calls.clone();
    let done = Completion::with_callback(move |end| {
        log.push(end.result());
        if log.len() < 50 {
            start(end.endpoint(), end.completion());
        }
    });
    start(&endpoint, &done);
    drop(done);
    thaw(&entity);
    run_out(&entity);
    assert_eq!(calls.take(), [Ok(()); 50]);
}

#[test]
fn a_region_in_use_is_neither_revoked_nor_lent() {
    let (entity, [endpoint]) = frozen();
    let mut region = entity.buffer(0, 8);
    let started = endpoint.am_zcopy(AmId::new(0), &[], &[region.iov(..).unwrap()], None);
    assert_eq!((started, region.as_mut_slice()), (Ok(Poll::Pending), None));
    let region = region.revoke().unwrap_err();
    thaw(&entity);
    run_out(&entity);
    region.revoke().unwrap();
}

#[test]
fn closing_frees_memory_unless_the_device_cannot_be_stopped() {
    for unstoppable in [false, true] {
        let (entity, [endpoint]) = frozen();
        let ((memory, exists), done) = (watched_memory(vec![0; 8]), Completion::new());
        let region = entity.md.register(memory, Access::empty()).unwrap();
        let started = endpoint.am_zcopy(AmId::new(0), &[], &[region.iov(..).unwrap()], Some(&done));
        assert_eq!(started, Ok(Poll::Pending));
        if unstoppable {
            drive(&entity, |driver| driver.host.leak_operations());
        }
        drop((region, entity));
        assert_eq!(
            (done.status(), exists()),
            (Poll::Ready(Err(Error::Canceled)), unstoppable)
        );
    }
}

#[test]
fn a_request_that_closes_its_endpoint_gets_one_last_turn() {
    let (entity, [endpoint]) = frozen();
    let states = Log::new();
    let log = states.clone();
    let request = Pending::new(move |endpoint| {
        log.push(endpoint.state());
        let _ = endpoint.close(None);
        Step::Blocked
    });
    Stream::new(0).block(&endpoint, &request);
    thaw(&entity);
    run_out(&entity);
    assert_eq!(
        states.take(),
        [EndpointState::Connected, EndpointState::Closed]
    );
}
