//! Work must grow no faster than the load. It is counted, or the load is so large that its square
//! would not end before a wait's deadline.

use std::{cell::Cell, rc::Rc};

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use ucrux::ucp::{AsyncWorker, Buffer, Error, Notify, Selector};
use ucrux_gtest::{Progress, Target, allocations};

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
    duo.endpoint.flush_memory(duo.sent.notify(0)).unwrap();
    duo.next_sent().result.unwrap();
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

/// A worker, and the events and allocations of its progress calls.
struct Metered(Node, Cell<[usize; 2]>);

impl Progress for Metered {
    fn progress(&self) -> usize {
        let ([events, allocated], mut work) = (self.1.get(), 0);
        let more = allocations(|| work = self.0.progress());
        self.1.set([events + work, allocated + more]);
        work
    }
}

/// What one worker does while `count` peers all connect, send, hear back and close at once.
fn work_for_peers(target: &Target, count: usize) -> [usize; 2] {
    let metered = Metered(Node::new(target), Cell::default());
    let peers: Vec<_> = (0..count).map(|_| Node::new(target)).collect();
    let (hub, all) = (&metered.0, (&metered, &peers[..]));
    let connect = |peer: &Node| peer.connect(&hub.address()).unwrap();
    let endpoints: Vec<_> = peers.iter().map(connect).collect();
    for (tag, endpoint) in (0..).zip(&endpoints) {
        for len in [8, 2000] {
            endpoint.send(tag, vec![1; len], Notify::none()).unwrap();
            hub.recv(tag, Buffer::up_to(len), hub.notify(tag)).unwrap();
        }
    }
    for _ in 0..2 * count {
        let done = all.wait_for(|| hub.queue.pop());
        done.result.unwrap();
        let back = hub.endpoint(done.message.unwrap().source);
        back.send(done.context, vec![], Notify::none()).unwrap();
    }
    assert_eq!(hub.count("peers"), count as u64);
    for (tag, peer) in (0..).zip(&peers) {
        (0..2).for_each(|_| drop(all.wait_for(|| peer.claim(tag))));
    }
    drop(endpoints);
    all.wait_until(|| hub.count("peers") == 0);
    hub.assert_at_rest();
    assert_eq!(hub.ended.len(), count);
    metered.1.get()
}

#[test]
fn work_grows_no_faster_than_the_peers() {
    let maximum = getrlimit(Resource::Nofile).maximum;
    let current = maximum;
    setrlimit(Resource::Nofile, Rlimit { current, maximum }).unwrap();
    for (transport, device) in [("shm", "memory"), ("tcp", "lo")] {
        let target = only(transport, device).with("RNDV_THRESH", 1000);
        let [few, many] = [20, 200].map(|count| work_for_peers(&target, count));
        // The slack is for how events happen to be batched.
        let is_linear = many.iter().zip(few).all(|(&many, few)| many <= 15 * few);
        assert!(
            is_linear,
            "{transport}: {few:?} for 20 peers, {many:?} for 200"
        );
    }
}
