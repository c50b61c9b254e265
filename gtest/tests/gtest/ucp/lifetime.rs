//! Closing, aborting, and peers that die.

use std::{
    pin::pin,
    task::{Context, Poll, Waker},
    thread,
    time::{Duration, Instant},
};

use ucrux::ucp::{
    Access, AsyncWorker, EndpointState, Error, Idle, Level, Notify, Operation, Selector,
    WorkerAddress,
};
use ucrux_gtest::{Link, Progress, Target, payload};

use super::fixture::{Duo, Node, needs_two_workers};

/// Longer than any transport's buffers, so that a transfer can be caught in the middle.
const LONG: usize = 24 << 20;

pub(crate) fn closing_finishes_accepted_work_first(target: &Target) {
    let Duo {
        endpoint,
        sender,
        receiver,
        sent,
    } = Duo::new(target);
    let (both, handle) = ((&sender, &receiver), endpoint.handle());
    endpoint
        .send(1, payload(1, 600_000), sent.notify(1))
        .unwrap();
    endpoint.close(sent.notify(2));
    assert_eq!(handle.inject(1, b"late"), Err(Error::Closed));
    both.settle();
    assert!(sent.is_empty());
    receiver
        .recv(1, vec![0; 600_000], receiver.notify(0))
        .unwrap();
    assert!(both.wait_for(|| receiver.queue.pop()).into_vec().unwrap() == payload(1, 600_000));
    for operation in [Operation::Send, Operation::Close] {
        let done = both.wait_for(|| sent.pop());
        assert_eq!((done.operation, done.result), (operation, Ok(())));
    }
    both.wait_until(|| sender.count("peers") + receiver.count("peers") == 0);
    assert!(
        receiver
            .ended
            .take()
            .iter()
            .all(|(_, cause)| *cause == Error::PeerClosed)
    );

    let again = Duo::of(sender, receiver);
    again.endpoint.send(2, vec![1], Notify::none()).unwrap();
    drop(again.wait_for(|| again.receiver.claim(2)));
}

pub(crate) fn a_workers_flush_covers_closing_connections(target: &Target) {
    needs_two_workers(target);
    // With one message the goodbye has left before the flush; with many it has not.
    for count in [1, 300] {
        let Duo {
            endpoint,
            sender,
            receiver,
            sent,
        } = Duo::new(target);
        for _ in 0..count {
            endpoint.send(1, vec![1; 8000], sent.notify(0)).unwrap();
        }
        drop(endpoint);
        sender.worker.flush(sender.notify(0)).unwrap();
        let flushed = (&sender, &receiver).wait_for(|| sender.queue.pop());
        assert_eq!((flushed.result, sent.len()), (Ok(()), count));
        (&sender, &receiver).wait_until(|| sender.count("peers") == 0);
    }
}

pub(crate) fn a_slow_receiver_gets_all_that_a_departed_peer_sent(target: &Target) {
    needs_two_workers(target);
    let duo = Duo::new(target);
    let back = duo.receiver.connect(&duo.sender.address()).unwrap();
    duo.settle();
    let injects = (0..200).take_while(|_| duo.endpoint.inject(1, &[1; 8]).is_ok());
    let count = injects.count();
    for _ in 0..count {
        let selector = Selector::tag(1).source(back.peer());
        duo.receiver
            .recv(selector, vec![0; 8], duo.receiver.notify(0))
            .unwrap();
    }
    duo.endpoint.flush(duo.sent.notify(0)).unwrap();
    duo.sender.settle();
    duo.next_sent().result.unwrap();

    let Duo {
        endpoint,
        sender,
        receiver,
        ..
    } = duo;
    drop((sender, endpoint));
    receiver.wait_until(|| {
        // Answering is how it may learn of the end before it has read everything.
        let _ = back.send(2, vec![2], Notify::none());
        thread::sleep(Duration::from_millis(25));
        receiver.queue.len() == count
    });
    (0..count).for_each(|_| assert_eq!(receiver.queue.pop().unwrap().result, Ok(())));
}

pub(crate) fn receives_of_any_length_outlast_a_closing_connection(target: &Target) {
    needs_two_workers(target);
    let node = Node::new(target);
    let worker = AsyncWorker::new(&node.context).unwrap();
    let (back, endpoint) = (
        node.connect(&worker.address()).unwrap(),
        worker.connect(&node.address()).unwrap(),
    );
    let selector = Selector::tag(2).source(endpoint.peer());
    // The close waits for this, which is never received.
    drop(endpoint.send(1, vec![1; 600_000]));
    drop(endpoint);
    back.send(2, b"reply".to_vec(), Notify::none()).unwrap();
    let main = async {
        worker.until(|worker| worker.peek(2)).await;
        worker.recv_vec(selector, 100).await.result.unwrap();
        back.send(2, b"again".to_vec(), Notify::none()).unwrap();
        worker.recv_vec(selector, 100).await.into_vec()
    };
    let mut run = pin!(worker.run(Idle::Spin, main));
    let received =
        node.wait_for(
            || match run.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                Poll::Ready(received) => Some(received.unwrap()),
                Poll::Pending => None,
            },
        );
    assert_eq!(received, Ok(b"again".to_vec()));
}

pub(crate) fn a_multi_receive_ends_with_its_source(target: &Target) {
    let duo = Duo::new(target);
    duo.endpoint.send(1, vec![1], Notify::none()).unwrap();
    let source = duo.wait_for(|| duo.receiver.peek(1)).source;
    duo.receiver.endpoint(source).abort();
    let (selector, notify) = (Selector::tag(1).source(source), duo.receiver.notify(0));
    duo.receiver
        .recv_multi(selector, vec![0; 64], 8, notify)
        .unwrap();
    let ends = [(); 2].map(|()| duo.receiver.queue.pop().map(|it| (it.result, it.more)));
    assert_eq!(
        ends,
        [Some((Ok(()), true)), Some((Err(Error::Canceled), false))]
    );
}

pub(crate) fn aborting_cancels_and_tells_the_peer(target: &Target) {
    needs_two_workers(target);
    let duo = Duo::new(target);
    duo.endpoint
        .send(1, vec![1; 600_000], duo.sent.notify(0))
        .unwrap();
    let source = duo.wait_for(|| duo.receiver.peek(1)).source;
    duo.receiver
        .recv(
            Selector::tag(2).source(source),
            vec![],
            duo.receiver.notify(0),
        )
        .unwrap();
    duo.endpoint.abort();
    let canceled = duo.sender.wait_for(|| duo.sent.pop());
    assert_eq!(
        (canceled.result, canceled.buffer.as_slice().unwrap().len()),
        (Err(Error::Canceled), 600_000)
    );
    assert_eq!(duo.endpoint.state(), EndpointState::Canceled);
    assert!(duo.next_received().result.is_err());
    duo.receiver
        .recv(1, vec![0; 600_000], duo.receiver.notify(0))
        .unwrap();
    assert!(duo.next_received().result.is_err());
    duo.assert_at_rest();
}

pub(crate) fn dropping_a_worker_completes_everything(target: &Target) {
    let Duo {
        endpoint,
        sender,
        receiver,
        sent,
    } = Duo::new(target);
    endpoint.send(1, vec![1; 600_000], sent.notify(0)).unwrap();
    sender.recv(2, vec![0; 8], sent.notify(0)).unwrap();
    drop((sender, receiver));
    assert_eq!(
        [(); 2].map(|()| sent.pop().unwrap().result),
        [Err(Error::Canceled); 2]
    );
    assert!(endpoint.inject(1, b"x").is_err());
    assert_eq!(
        endpoint
            .worker()
            .recv(1, vec![], Notify::none())
            .unwrap_err()
            .error,
        Error::Closed
    );
}

/// Sends a short message; then sends or receives a long one, a progress call for each note.
fn victim(target: &Target, link: &Link) {
    let node = Node::new(target);
    let endpoint = node.connect_over(link);
    endpoint
        .send(2, b"last words".to_vec(), Notify::none())
        .unwrap();
    endpoint.flush(node.notify(0)).unwrap();
    node.wait_for(|| node.queue.pop());
    match link.receive_number(&node) {
        0 => endpoint.send(1, vec![1; LONG], Notify::none()),
        _ => node.recv(1, vec![0; LONG], Notify::none()).map(drop),
    }
    .unwrap();
    loop {
        link.meet(&());
        node.progress();
    }
}

/// The steps are: nothing sent, announced, matched, cleared or being fetched, and partly moved.
pub(crate) fn killing_the_peer_at_each_step_of_a_rendezvous(target: &Target) {
    needs_two_workers(target);
    let node = Node::new(target);
    for (we_send, steps) in [false, true]
        .into_iter()
        .flat_map(|role| (0..5).map(move |steps| (role, steps)))
    {
        let mut peer = target.process(victim);
        let endpoint = node.connect_over(&peer);
        node.wait_for(|| node.peek(2));
        peer.send_number(we_send.into());
        peer.meet(&());
        let buffer = vec![2; LONG];
        let address = buffer.as_ptr();
        match we_send {
            true => endpoint.send(1, buffer, node.notify(0)).unwrap(),
            false => drop(
                node.recv(
                    Selector::tag(1).source(endpoint.peer()),
                    buffer,
                    node.notify(0),
                )
                .unwrap(),
            ),
        }
        for _ in 0..steps {
            node.progress();
            peer.meet(&());
        }
        peer.kill();

        let done = node.wait_for(|| node.queue.pop());
        // A transport that needs no progress from the peer may have finished in time.
        assert!(done.result.is_err() || steps > 0);
        assert_eq!(
            done.buffer
                .as_slice()
                .expect("nothing else holds it")
                .as_ptr(),
            address
        );
        node.wait_until(|| !node.ended.is_empty());
        let [(who, cause)] = node.ended.take()[..] else {
            panic!("the failure was reported more than once");
        };
        assert_eq!(
            (who, endpoint.state()),
            (endpoint.peer(), EndpointState::Failed(cause))
        );
        assert_eq!(endpoint.inject(1, b"x"), Err(cause));
        assert!(
            node.try_recv(Selector::tag(2).source(who), &mut [0; 10])
                .is_some()
        );
        drop(endpoint);
        node.wait_until(|| node.count("peers") == 0);
        node.assert_at_rest();
    }
}

pub(crate) fn a_flush_waits_for_earlier_long_messages_and_no_others(target: &Target) {
    let duo = Duo::new(target);
    let (endpoint, len) = (&duo.endpoint, duo.one_size_of_each_kind()[2]);
    let synchronous = Notify::none().at(Level::Matched);
    endpoint.send(0, vec![0], synchronous).unwrap();
    for tag in 1..=2 {
        endpoint.send(tag, vec![1; len], Notify::none()).unwrap();
        endpoint.flush(duo.sent.notify(tag)).unwrap();
    }
    endpoint.flush_memory(duo.sent.notify(3)).unwrap();
    duo.sender.worker.flush_memory(duo.sent.notify(4)).unwrap();
    endpoint.send(5, vec![1; len], Notify::none()).unwrap();
    let next = || {
        let done = duo.next_sent();
        done.result.map(|()| done.context)
    };
    let mut early = [next().unwrap(), next().unwrap()];
    early.sort_unstable();
    assert_eq!(early, [3, 4]);
    duo.wait_for(|| duo.receiver.peek(5));
    for tag in 1..=2 {
        duo.settle();
        assert!(duo.sent.is_empty());
        (duo.receiver.recv(tag, vec![0; len], Notify::none())).unwrap();
        assert_eq!(next(), Ok(tag));
    }
}

fn flush_and_exit(target: &Target, link: &Link) {
    let node = Node::new(target);
    let endpoint = node.connect_over(link);
    (endpoint.send(1, payload(1, 1 << 20), Notify::none())).unwrap();
    node.worker.flush(node.notify(0)).unwrap();
    node.wait_for(|| node.queue.pop()).result.unwrap();
    std::process::exit(0);
}

pub(crate) fn a_long_message_outlasts_a_flush_and_an_exit(target: &Target) {
    needs_two_workers(target);
    let (node, peer) = (Node::new(target), target.process(flush_and_exit));
    let _endpoint = node.connect_over(&peer);
    node.wait_for(|| node.peek(1));
    // A flush that does not wait is over by then, and its process gone.
    let start = Instant::now();
    node.wait_until(|| start.elapsed() > Duration::from_millis(100));
    node.recv(1, vec![0; 1 << 20], node.notify(0)).unwrap();
    let received = node.wait_for(|| node.queue.pop());
    assert!(received.into_vec().unwrap() == payload(1, 1 << 20));
}

fn put_flush_and_exit(target: &Target, link: &Link) {
    let node = Node::new(target);
    let endpoint = node.connect_over(link);
    let key = endpoint.unpack_key(&link.receive(&node)).unwrap();
    (endpoint.send(1, vec![0; 1 << 20], Notify::none())).unwrap();
    (endpoint.put(payload(2, 1 << 20), key.at(0), Notify::none())).unwrap();
    node.worker.flush_memory(node.notify(0)).unwrap();
    node.wait_for(|| node.queue.pop()).result.unwrap();
    std::process::exit(0);
}

/// The long message before the put is never received.
pub(crate) fn a_put_outlasts_a_flush_of_memory_and_an_exit(target: &Target) {
    needs_two_workers(target);
    let (node, access) = (Node::new(target), Access::READ_WRITE_ATOMIC);
    let allocated = node.context.allocate(1 << 20, access);
    let registered = node.context.register(vec![0; 1 << 20].into(), access);
    for region in [allocated.unwrap(), registered.unwrap()] {
        let peer = target.process(put_flush_and_exit);
        let endpoint = node.connect_over(&peer);
        peer.send(&region.pack_key());
        node.wait_until(|| !endpoint.state().is_alive());
        let mut bytes = vec![0; 1 << 20];
        region.read(0, &mut bytes).unwrap();
        assert!(bytes == payload(2, 1 << 20));
    }
}

fn send_and_wait(target: &Target, link: &Link) {
    let node = Node::new(target);
    let address = WorkerAddress::from_bytes(&link.receive(&node)).unwrap();
    let endpoint = node.connect(&address).unwrap();
    (0..3).for_each(|tag| endpoint.send(tag, vec![1], Notify::none()).unwrap());
    endpoint.stream_send(vec![1], Notify::none()).unwrap();
    endpoint.flush(node.notify(0)).unwrap();
    node.wait_for(|| node.queue.pop()).result.unwrap();
    link.meet(&node);
    link.meet(&node);
}

pub(crate) fn a_worker_that_only_receives_hears_of_a_death(target: &Target) {
    needs_two_workers(target);
    let (node, mut peer) = (Node::new(target), target.process(send_and_wait));
    peer.send(node.address().as_bytes());
    peer.meet(&node);
    peer.kill();
    node.wait_until(|| !node.ended.is_empty());
    let [(source, cause)] = node.ended.take()[..] else {
        panic!("the failure was reported more than once");
    };
    assert_ne!(cause, Error::PeerClosed);
    assert_eq!(node.claim(0).map(|it| it.message().source), Some(source));
    assert_eq!(node.discard_from(source), 2);
    node.wait_until(|| node.count("peers") == 0);
    node.assert_at_rest();
}
