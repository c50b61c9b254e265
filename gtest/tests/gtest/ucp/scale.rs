//! Loads at which work that grew with the square would not end before a wait's deadline.

use std::rc::Rc;

use ucrux::ucp::{AsyncWorker, Error, Notify, Selector};
use ucrux_gtest::Progress;

use super::fixture::{Duo, Node, only};

const COUNT: u64 = 50_000;

/// Every number below `COUNT` once, in no useful order.
fn shuffled() -> impl Iterator<Item = u64> {
    (0..COUNT).map(|number| number * 7919 % COUNT)
}

/// Does `step` for each number, all within one deadline, with progress in between.
fn each(driven: &impl Progress, mut numbers: impl Iterator<Item = u64>, mut step: impl FnMut(u64)) {
    driven.wait_until(|| numbers.by_ref().take(500).map(&mut step).count() == 0);
}

#[test]
fn receives_are_cancelled_in_any_order() {
    let node = Node::new(&only("self", "memory"));
    let post = |number| node.recv(number % 3, vec![], node.notify(number)).unwrap();
    let ids: Vec<_> = (0..COUNT).map(post).collect();
    each(&node, shuffled(), |number| {
        assert!(match number % 2 {
            0 => node.cancel(ids[number as usize]),
            _ => node.cancel_by_context(number),
        });
        let done = node.queue.pop().unwrap();
        assert_eq!((done.context, done.result), (number, Err(Error::Canceled)));
    });
    node.assert_at_rest();

    let worker = AsyncWorker::new(&node.context).unwrap();
    let mut futures: Vec<_> = (0..COUNT).map(|tag| worker.recv_vec(tag, 8)).collect();
    each(&(), 0..COUNT, |_| drop(futures.pop()));
    assert_eq!(worker.with(|it| it.counters().get("receives")), Some(0));
}

#[test]
fn messages_and_receives_match_in_any_order_under_several_masks() {
    let duo = Duo::new(&only("self", "memory"));
    let (node, source) = (&duo.receiver, duo.endpoint.peer());
    let selector = |tag: u64| match tag % 3 {
        0 => Selector::tag(tag),
        1 => Selector::tag(tag).source(source),
        _ => Selector::masked(tag, u32::MAX.into()),
    };
    let post = |tag| _ = node.recv(selector(tag), vec![], node.notify(tag)).unwrap();
    let send = |tag: u64| duo.endpoint.send(tag, vec![], Notify::none()).unwrap();
    let check = |_| {
        let done = duo.next_received();
        assert_eq!(done.message.unwrap().envelope.tag(), done.context);
    };
    each(&duo, 0..COUNT, post);
    each(&duo, shuffled(), send);
    each(&duo, 0..COUNT, check);

    each(&duo, 0..COUNT, send);
    duo.wait_for(|| node.peek(COUNT - 1));
    each(&duo, shuffled(), post);
    each(&duo, 0..COUNT, check);
    duo.assert_at_rest();
}

#[test]
fn connections_come_and_go_beside_much_waiting_work_and_leave_nothing() {
    let node = Rc::new(Node::new(&only("self", "memory").with("RNDV_THRESH", 1)));
    // These hold up its connection for good, and the others are new ones beside it.
    let duo = Duo::of(Rc::clone(&node), Rc::clone(&node));
    each(&duo, 0..COUNT, |tag| {
        node.recv(COUNT + tag, vec![], Notify::none()).unwrap();
        duo.endpoint.send(0, vec![0], Notify::none()).unwrap();
    });
    duo.flushed().unwrap();
    drop(duo);
    let cycle = |_| {
        let duo = Duo::of(Rc::clone(&node), Rc::clone(&node));
        assert!(duo.endpoint.peer().index() < 4, "slots are used again");
        duo.endpoint.close(node.notify(0));
        node.wait_for(|| node.queue.pop()).result.unwrap();
    };
    each(&node, 0..2000, cycle);
    node.wait_until(|| node.count("peers") == 1);
    assert_eq!(node.count("requests"), COUNT + 1);
}
