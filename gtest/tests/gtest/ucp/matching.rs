//! Tag matching, against a model that searches plain lists.

use proptest::{
    prelude::*,
    test_runner::{Config, RngAlgorithm, TestRng, TestRunner},
};
use std::{rc::Rc, time::Instant};
use ucrux::ucp::{Envelope, Error, Level, Notify, PeerId, Selector};
use ucrux_gtest::Progress;

use super::fixture::{Duo, Node, only};

/// A tag, a mask, and perhaps a sender's number.
type Filter = (u64, u64, Option<usize>);

#[derive(Clone, Debug)]
enum Action {
    Send { sender: usize, tag: u64, len: usize },
    Receive(Filter),
    TryReceive(Filter),
    Peek(Filter),
    Discard(Filter),
    Cancel(usize),
}

fn action() -> impl Strategy<Value = Action> {
    let tag = || (0..4u64, 0..2u64).prop_map(|(low, high)| low | high << 40);
    let mask = || prop_oneof![3 => Just(u64::MAX), 1 => Just(0), 1 => tag()];
    let filter = || (tag(), mask(), proptest::option::of(0..2usize));
    let len = prop_oneof![Just(8), Just(100)];
    prop_oneof![
        6 => (0..2usize, tag(), len).prop_map(|(sender, tag, len)| Action::Send { sender, tag, len }),
        4 => filter().prop_map(Action::Receive),
        1 => filter().prop_map(Action::TryReceive),
        1 => filter().prop_map(Action::Peek),
        1 => filter().prop_map(Action::Discard),
        1 => (0..8usize).prop_map(Action::Cancel),
    ]
}

fn takes((wanted, mask, source): Filter, sender: usize, tag: u64) -> bool {
    (wanted ^ tag) & mask == 0 && source.is_none_or(|source| source == sender)
}

fn run(receiver: &Node, senders: &[(Duo, PeerId)], actions: &[Action]) {
    let selector = |(tag, mask, source): Filter| {
        Selector::masked(tag, mask).source(source.map(|it| senders[it].1))
    };
    let number_in = |bytes: &[u8]| u64::from_le_bytes(bytes[..8].try_into().unwrap());
    let expect = |context: u64, message: u64| {
        let done = receiver.queue.pop().expect("the model has a match");
        assert_eq!(
            (done.context, number_in(&done.into_vec().unwrap())),
            (context, message)
        );
    };
    let (mut posted, mut waiting) = (
        Vec::<(u64, Filter)>::new(),
        Vec::<(u64, usize, u64, usize)>::new(),
    );
    for (number, action) in (0u64..).zip(actions) {
        let oldest = |filter| {
            waiting
                .iter()
                .position(|&(_, sender, tag, _)| takes(filter, sender, tag))
        };
        match *action {
            Action::Send { sender, tag, len } => {
                let (duo, mut bytes) = (&senders[sender].0, number.to_le_bytes().to_vec());
                bytes.resize(len, 0);
                duo.endpoint
                    .send(
                        Envelope::tagged(tag),
                        bytes,
                        duo.sent.notify(0).at(Level::Delivered),
                    )
                    .unwrap();
                duo.next_sent().result.unwrap();
                match posted
                    .iter()
                    .position(|&(_, filter)| takes(filter, sender, tag))
                {
                    Some(at) => expect(posted.remove(at).0, number),
                    None => waiting.push((number, sender, tag, len)),
                }
            }
            Action::Receive(filter) => {
                receiver
                    .recv(selector(filter), vec![0; 100], receiver.notify(number))
                    .unwrap();
                match oldest(filter) {
                    Some(at) => expect(number, waiting.remove(at).0),
                    None => posted.push((number, filter)),
                }
            }
            Action::TryReceive(filter) => {
                let mut bytes = [0; 100];
                assert_eq!(receiver.try_recv(selector(filter), &mut bytes[..7]), None);
                let found = receiver
                    .try_recv(selector(filter), &mut bytes)
                    .map(|_| number_in(&bytes));
                assert_eq!(found, oldest(filter).map(|at| waiting.remove(at).0));
            }
            Action::Peek(filter) => {
                let found = receiver
                    .peek(selector(filter))
                    .map(|it| (it.source, it.envelope.tag(), it.len));
                let expected = oldest(filter).map(|at| waiting[at]);
                assert_eq!(
                    found,
                    expected.map(|(_, sender, tag, len)| (senders[sender].1, tag, len))
                );
            }
            Action::Discard(filter) => {
                let expected = oldest(filter).map(|at| waiting.remove(at));
                assert_eq!(
                    receiver.claim(selector(filter)).is_some(),
                    expected.is_some()
                );
            }
            Action::Cancel(at) if at < posted.len() => {
                assert!(receiver.cancel_by_context(posted.remove(at).0));
                assert_eq!(receiver.queue.pop().unwrap().result, Err(Error::Canceled));
            }
            Action::Cancel(_) => assert!(!receiver.cancel_by_context(number)),
        }
        assert!(receiver.queue.is_empty(), "a match that the model lacks");
    }
    for (context, _) in posted {
        assert!(receiver.cancel_by_context(context) && receiver.queue.pop().is_some());
    }
    waiting
        .iter()
        .for_each(|_| drop(receiver.claim(Selector::masked(0, 0)).unwrap()));
    receiver.assert_at_rest();
}

#[test]
fn matching_agrees_with_the_model() {
    let target = only("shm", "memory");
    let receiver = Rc::new(Node::new(&target));
    let senders = [(); 2].map(|()| {
        let duo = Duo::of(Rc::new(Node::new(&target)), Rc::clone(&receiver));
        duo.endpoint.send(0, vec![], Notify::none()).unwrap();
        let source = duo.wait_for(|| receiver.claim(0)).message().source;
        (duo, source)
    });
    let config = Config {
        cases: 150,
        failure_persistence: None,
        // A failed run leaves the receiver in no state to be used again.
        max_shrink_iters: 0,
        ..Config::default()
    };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let checked = runner.run(&proptest::collection::vec(action(), 0..120), |actions| {
        run(&receiver, &senders, &actions);
        Ok(())
    });
    checked.unwrap();
}

#[test]
fn messages_stay_in_the_transport_for_one_call_once_the_receives_run_out() {
    let duo = Duo::new(&only("shm", "memory"));
    let receiver = &duo.receiver;
    let post = || (0..10).for_each(|_| drop(receiver.recv(1, vec![0], receiver.notify(0))));
    // Without the clock there is no slow work, which would end a pause.
    let progress = || receiver.progress_at(Instant::now());
    let waiting = || receiver.count("unexpected_bytes") / 97;
    duo.settle();
    post();
    (0..30).for_each(|number| duo.endpoint.inject(1, &[number]).unwrap());
    while waiting() == 0 {
        progress();
    }
    assert_eq!((receiver.queue.len(), waiting()), (10, 1));
    post();
    progress();
    assert_eq!((receiver.queue.len(), waiting()), (20, 1));
    assert_eq!(receiver.arm(), Err(Error::Busy));
    progress();
    assert_eq!(waiting(), 10);
    post();
    for number in 0..30 {
        assert_eq!(duo.next_received().into_vec().unwrap(), [number]);
    }
}
