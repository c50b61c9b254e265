//! Who keeps a shared connection open, and what is left after its end.

use ucrux::ucp::{
    Access, EndpointState, Error, Notify, Operation, Remote, Selector, WorkerOptions,
};
use ucrux_gtest::{Log, Progress, Target, contents, payload};

use super::fixture::{Duo, Node, needs_two_workers, only};

pub(crate) fn a_connection_lasts_until_both_sides_have_closed(target: &Target) {
    needs_two_workers(target);
    let duo = Duo::new(target);
    let back = duo.receiver.connect(&duo.sender.address()).unwrap();
    back.flush(duo.receiver.notify(0)).unwrap();
    duo.next_received().result.unwrap();
    duo.settle();
    let Duo {
        endpoint,
        sender,
        receiver,
        sent,
    } = duo;
    let (both, peer) = ((&sender, &receiver), endpoint.peer());
    endpoint
        .send(1, payload(1, 600_000), sent.notify(0))
        .unwrap();
    endpoint.close(sent.notify(0));

    // While the close waits for the send, and after it, the peer's endpoint works both ways.
    let ask = || {
        back.send(2, vec![2], Notify::none()).unwrap();
        let source = both.wait_for(|| sender.claim(2)).message().source;
        assert_eq!(source, peer);
        sender
            .endpoint(source)
            .send(3, vec![3], Notify::none())
            .unwrap();
        drop(both.wait_for(|| receiver.claim(Selector::tag(3).source(back.peer()))));
    };
    ask();
    assert!(sent.is_empty());
    drop(receiver.claim(1).unwrap());
    for operation in [Operation::Send, Operation::Close] {
        let done = both.wait_for(|| sent.pop());
        assert_eq!((done.operation, done.result), (operation, Ok(())));
    }
    ask();
    assert!(receiver.ended.is_empty());

    back.close(receiver.notify(0));
    both.wait_for(|| receiver.queue.pop()).result.unwrap();
    both.wait_until(|| sender.count("peers") + receiver.count("peers") == 0);
    assert_eq!(sender.ended.take(), [(peer, Error::PeerClosed)]);
}

pub(crate) fn a_close_does_not_wait_for_a_later_endpoints_work(target: &Target) {
    needs_two_workers(target);
    let Duo {
        endpoint,
        sender,
        receiver,
        sent,
    } = Duo::new(target);
    let (both, back) = (
        (&sender, &receiver),
        receiver.connect(&sender.address()).unwrap(),
    );
    back.send(1, vec![], Notify::none()).unwrap();
    drop(both.wait_for(|| sender.claim(1)));

    // The fence keeps the first close unfinished while the second starts.
    let region = receiver.context.allocate(8, Access::all()).unwrap();
    both.retry(|| endpoint.put_inject(b"x", Remote::by_id(region.id(), 0)))
        .unwrap();
    endpoint.fence().unwrap();
    endpoint.close(sent.notify(1));
    let later = sender.connect(&receiver.address()).unwrap();
    later.send(2, vec![2; 600_000], sent.notify(2)).unwrap();
    later.close(sent.notify(3));

    let next = || both.wait_for(|| sent.pop().map(|it| (it.context, it.result)));
    assert_eq!(next(), (1, Ok(())));
    drop(both.wait_for(|| receiver.claim(2)));
    assert_eq!([next(), next()], [(2, Ok(())), (3, Ok(()))]);
    drop(back);
    both.wait_until(|| sender.count("peers") + receiver.count("peers") == 0);
}

pub(crate) fn both_sides_may_close_at_once(target: &Target) {
    needs_two_workers(target);
    let nodes = [Node::new(target), Node::new(target)];
    // The closes come ever later in the life of the connection.
    for delay in 0..12 {
        let endpoints = [0, 1].map(|from| nodes[from].connect(&nodes[1 - from].address()).unwrap());
        (0..delay * delay).for_each(|_| _ = nodes[..].progress());
        for (node, endpoint) in nodes.iter().zip(endpoints) {
            endpoint.send(1, vec![delay], Notify::none()).unwrap();
            endpoint.close(node.notify(0));
        }
        for node in &nodes {
            assert_eq!(nodes[..].wait_for(|| node.queue.pop()).result, Ok(()));
            let mut byte = [0];
            nodes[..].wait_for(|| node.try_recv(1, &mut byte));
            assert_eq!(byte, [delay]);
            nodes[..].wait_until(|| node.count("peers") == 0);
            assert!(node.ended.take().iter().all(|it| it.1 == Error::PeerClosed));
        }
    }
}

pub(crate) fn a_close_before_the_answer_spares_the_peers_endpoint(target: &Target) {
    needs_two_workers(target);
    let nodes = [Node::new(target), Node::new(target)];
    let [brief, lasting] =
        [0, 1].map(|from| nodes[from].connect(&nodes[1 - from].address()).unwrap());
    brief.close(nodes[0].notify(0));
    nodes[..].wait_for(|| nodes[0].queue.pop()).result.unwrap();
    nodes[..].settle();
    lasting.send(1, vec![1], Notify::none()).unwrap();
    drop(nodes[..].wait_for(|| nodes[0].claim(1)));
    assert_eq!(
        (lasting.state(), nodes[0].count("peers")),
        (EndpointState::Connected, 1)
    );
    drop(lasting);
    nodes[..].wait_until(|| nodes.iter().all(|it| it.count("peers") == 0));
}

pub(crate) fn an_abort_shuts_out_what_is_on_its_way(target: &Target) {
    needs_two_workers(target);
    let duo = Duo::new(target);
    let back = duo.receiver.connect(&duo.sender.address()).unwrap();
    let region = duo.receiver.context.allocate(8, Access::all()).unwrap();
    duo.receiver.set_am_handler(0, |_| panic!("a handler ran"));
    duo.settle();
    duo.endpoint.inject(1, b"late").unwrap();
    duo.endpoint.am_inject(0, 0, b"late").unwrap();
    let at = Remote::by_id(region.id(), 0);
    duo.endpoint.put_inject(b"late", at).unwrap();
    duo.sender.settle();
    back.abort();
    duo.wait_until(|| !duo.sender.ended.is_empty());
    duo.settle();
    assert_eq!(
        (duo.receiver.peek(1), contents(&region)),
        (None, vec![0; 8])
    );
}

pub(crate) fn a_dropped_worker_still_answers_close_and_flush(target: &Target) {
    let (
        Duo {
            endpoint,
            sender,
            receiver,
            ..
        },
        heard,
    ) = (Duo::new(target), Log::new());
    drop((sender, receiver));
    assert_eq!(endpoint.worker().flush(Notify::none()), Err(Error::Closed));
    endpoint.close(Notify::once(heard.sink()));
    let heard: Vec<_> = heard
        .take()
        .iter()
        .map(|it| (it.operation, it.result))
        .collect();
    assert_eq!(heard, [(Operation::Close, Err(Error::Closed))]);
}

/// A DC target takes anyone's packets, so those of a peer that has died can still be on their way.
/// Here they come from one that has yet to hear of the failure.
#[test]
fn nothing_arrives_over_dc_once_the_error_handler_has_run() {
    let duo = Duo::new(&only("dc_mlx5", "softnic0:1"));
    let (survivor, heard) = (&duo.sender, Log::new());
    let back = duo.receiver.connect(&survivor.address()).unwrap();
    let sink = heard.clone();
    survivor.set_am_handler(0, move |message| sink.push(message.header()));
    duo.wait_until(|| back.state() == EndpointState::Connected);
    duo.wait_for(|| back.am_inject(0, 1, b"in time").ok());
    duo.wait_until(|| !heard.is_empty());

    let (region, key) = duo.window(8, false);
    region.revoke().unwrap();
    duo.endpoint.put_inject(b"refused", key.at(0)).unwrap();
    survivor.wait_until(|| !survivor.ended.is_empty());
    back.am_inject(0, 2, b"late").unwrap();
    back.inject(1, b"late").unwrap();
    survivor.wait_until(|| survivor.count("dropped") == 2 || survivor.peek(1).is_some());
    assert_eq!((heard.take(), survivor.peek(1)), (vec![1], None));
}

pub(crate) fn aborting_a_separate_endpoint_spares_the_others(target: &Target) {
    let duo = Duo::new(target);
    let ([aborted, spared], [.., len]) = (
        [(); 2].map(|()| duo.separate()),
        duo.one_size_of_each_kind(),
    );
    for (tag, endpoint) in (0..).zip([&aborted, &spared, &duo.endpoint]) {
        endpoint
            .send(tag, payload(tag, len), duo.sent.notify(tag))
            .unwrap();
    }
    duo.wait_until(|| (0..3).all(|tag| duo.receiver.peek(tag).is_some()));
    let source = duo.receiver.peek(0).unwrap().source;
    aborted.abort();
    let canceled = duo.next_sent();
    assert_eq!(
        (canceled.context, canceled.result),
        (0, Err(Error::Canceled))
    );
    duo.wait_until(|| !duo.receiver.endpoint(source).state().is_alive());
    for tag in [1, 2] {
        duo.receiver
            .recv(tag, vec![0; len], duo.receiver.notify(0))
            .unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(tag, len));
        duo.next_sent().result.unwrap();
    }
    assert!(
        duo.receiver
            .ended
            .take()
            .iter()
            .all(|ended| ended.0 == source)
    );
}

pub(crate) fn a_receive_may_outlast_its_sources_close(target: &Target) {
    needs_two_workers(target);
    let mut options = WorkerOptions::default();
    options.receives_outlast_close = true;
    let (node, peer) = (Node::with_options(target, &options), Node::new(target));
    let (source, back) = (
        node.connect(&peer.address()).unwrap(),
        peer.connect(&node.address()).unwrap(),
    );
    let post = || {
        let selector = Selector::tag(1).source(source.peer());
        node.recv(selector, vec![0; 1], node.notify(0)).unwrap()
    };
    let before = post();
    let step = || node.progress() + peer.progress();
    node.wait_until(|| {
        step() == 0 && [source.state(), back.state()] == [EndpointState::Connected; 2]
    });
    drop((peer.worker, back));
    node.wait_until(|| node.ended.len() == 1);
    for receive in [before, post()] {
        assert!(node.queue.is_empty() && node.cancel(receive));
        assert_eq!(
            node.wait_for(|| node.queue.pop()).result,
            Err(Error::Canceled)
        );
    }
}
