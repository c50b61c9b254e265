//! Queues of chosen sizes, late receivers, and the budget for unexpected messages.

use std::{
    rc::Rc,
    time::{Duration, Instant},
};

use ucrux::ucp::{
    CompletionQueue, Envelope, Error, Notify, Operation, Remote, Selector, Worker, WorkerOptions,
};
use ucrux_gtest::{Progress, Target, allocations, payload};

use super::fixture::{Duo, Node, needs_two_workers};

/// Both sides send and receive `count` messages through queues of `size`.
fn exchange(duo: &Duo, (count, size): (u64, usize), tagged: bool, shared: bool, late: bool) {
    let back = duo
        .receiver
        .connect(&duo.sender.address())
        .unwrap()
        .handle();
    let (envelope, selector) = match tagged {
        true => (Envelope::tagged(5), Selector::tag(5)),
        false => (Envelope::untagged(), Selector::untagged()),
    };
    let mut sides = [duo.endpoint.handle(), back].map(|endpoint| {
        let sends = CompletionQueue::new(size);
        let receives = if shared {
            sends.clone()
        } else {
            CompletionQueue::new(size)
        };
        (endpoint, [sends, receives], [0; 2], [0; 2])
    });
    duo.wait_until(|| {
        let all_sent = sides.iter().all(|(.., done)| done[0] == count);
        for (endpoint, queues, posted, done) in &mut sides {
            for direction in [0, 1]
                .into_iter()
                .filter(|&it| it == 0 || all_sent || !late)
            {
                while posted[direction] < count {
                    let notify = queues[direction].notify(posted[direction]);
                    let outcome = match direction {
                        0 => endpoint.send(envelope.with_data(posted[0]), vec![7; 1024], notify),
                        _ => endpoint
                            .worker()
                            .recv(selector, vec![0; 1024], notify)
                            .map(drop),
                    };
                    match outcome {
                        Ok(()) => posted[direction] += 1,
                        Err(full) => {
                            assert_eq!((full.error, full.buffer.len()), (Error::NoResource, 1024));
                            break;
                        }
                    }
                }
                let unread = posted[direction] - done[direction];
                assert!(unread <= 2 * size as u64, "the queues bound the work");
            }
            for completion in queues
                .iter()
                .flat_map(|queue| std::iter::from_fn(|| queue.pop()))
            {
                done[usize::from(completion.operation == Operation::Receive)] += 1;
                assert!(completion.into_vec().unwrap() == [7; 1024]);
            }
        }
        sides.iter().all(|(.., done)| *done == [count; 2])
    });
}

pub(crate) fn no_completion_is_lost_whatever_the_queues(target: &Target) {
    for size in [1, 10, 100] {
        let mut options = WorkerOptions::default();
        (options.send_queue, options.receive_queue) = (size, size);
        let duo = Duo::with_options(target, &options);
        let _back = duo.receiver.connect(&duo.sender.address()).unwrap();
        for (count, case) in [100, 1000]
            .into_iter()
            .flat_map(|count| (0..8).map(move |case| (count, case)))
        {
            exchange(
                &duo,
                (count, size),
                case & 1 != 0,
                case & 2 != 0,
                case & 4 != 0,
            );
            duo.assert_at_rest();
        }
    }
}

const BUDGET: u64 = 100 << 10;
const WINDOW: u64 = 64 << 10;
/// What the budget counts for each message beside its bytes.
const ENVELOPE: u64 = 96;

fn with_small_budget(target: &Target) -> Target {
    target
        .with("UNEXPECTED_BUDGET", BUDGET)
        .with("EAGER_WINDOW", WINDOW)
}

pub(crate) fn a_receiver_over_its_budget_slows_senders_without_deadlock(target: &Target) {
    let duo = Duo::new(&with_small_budget(target));
    for tag in 0..300 {
        duo.endpoint
            .send(tag, payload(tag, 4000), duo.sent.notify(0))
            .unwrap();
    }
    duo.wait_for(|| duo.receiver.peek(299));
    assert!(duo.receiver.count("unexpected_bytes") <= BUDGET + 2 * WINDOW + 300 * ENVELOPE);
    assert!(duo.sent.len() < 50 && duo.receiver.count("throttled") > 0);

    // Injects that the receiver waits for get past those, however many there are.
    for _ in 0..100 {
        duo.receiver
            .recv(1000, vec![0; 4000], duo.receiver.notify(0))
            .unwrap();
        duo.retry(|| duo.endpoint.inject(1000, &[0; 4000])).unwrap();
        duo.next_received().result.unwrap();
    }
    for tag in (0..300).rev() {
        duo.receiver
            .recv(tag, vec![0; 4000], duo.receiver.notify(0))
            .unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(tag, 4000));
        duo.next_sent().result.unwrap();
    }
    duo.assert_at_rest();
}

pub(crate) fn a_flood_of_injects_is_bounded_and_spares_other_peers(target: &Target) {
    needs_two_workers(target);
    let target = with_small_budget(target);
    let duo = Duo::new(&target);
    let other = Duo::of(Rc::new(Node::new(&target)), Rc::clone(&duo.receiver));
    // A receiver that waits for something must not let the flood in for that.
    duo.receiver.recv(9, vec![], Notify::none()).unwrap();
    for len in [8, 4000] {
        let (bytes, mut count, mut refusals) = (vec![0; len], 0, 0);
        while refusals < 3 {
            if duo.endpoint.inject(1, &bytes).is_ok() {
                (count, refusals) = (count + 1, 0);
            } else {
                duo.flushed().unwrap();
                duo.settle();
                refusals += 1;
            }
            assert!(count * (len as u64 + ENVELOPE) <= BUDGET + 2 * WINDOW);
        }
        assert!(duo.receiver.count("unexpected_bytes") > BUDGET);
        for _ in 0..100 {
            other
                .retry(|| other.endpoint.inject(2, &[0; 4000]))
                .unwrap();
            drop(other.wait_for(|| duo.receiver.claim(2)));
        }
        (0..count).for_each(|_| drop(duo.wait_for(|| duo.receiver.claim(1))));
        duo.settle();
    }
    duo.wait_until(|| duo.endpoint.credit().unwrap().0 > 8000);
    duo.endpoint
        .send(1, vec![0; 4000], duo.sent.notify(0))
        .unwrap();
    assert_eq!(
        (duo.next_sent().result, duo.sender.count("rendezvous")),
        (Ok(()), 0)
    );
}

pub(crate) fn announcements_past_the_limit_wait_their_turn(target: &Target) {
    let duo = Duo::new(&target.with("MAX_UNMATCHED", 10).with("RNDV_THRESH", 100));
    for tag in 0..40 {
        duo.endpoint
            .send(tag, payload(tag, 200), duo.sent.notify(0))
            .unwrap();
    }
    duo.wait_for(|| duo.receiver.peek(9));
    duo.settle();
    assert_eq!(duo.receiver.count("unexpected_bytes"), 10 * ENVELOPE);
    for tag in (0..4).flat_map(|batch| (10 * batch..10 * batch + 10).rev()) {
        duo.receiver
            .recv(tag, vec![0; 200], duo.receiver.notify(0))
            .unwrap();
        assert_eq!(duo.next_received().into_vec().unwrap(), payload(tag, 200));
        duo.next_sent().result.unwrap();
    }
    duo.assert_at_rest();
}

pub(crate) fn emulated_gets_wait_for_the_targets_answers(target: &Target) {
    needs_two_workers(target);
    let duo = Duo::new(target);
    let (region, _) = duo.window(4000, false);
    for _ in 0..1000 {
        let from = Remote::by_id(region.id(), 0);
        duo.endpoint
            .get(vec![1; 4000], from, duo.sent.notify(0))
            .unwrap();
    }
    // The sender reads no answer meanwhile, so the target cannot give them all.
    duo.receiver.settle();
    assert!(duo.sender.count("emulated") <= 256 && duo.receiver.count("requests") <= 256);
    duo.wait_until(|| {
        assert!(duo.sender.count("emulated") - duo.sent.len() as u64 <= 256);
        duo.sent.len() == 1000
    });
    (0..1000).for_each(|_| assert!(duo.next_sent().into_vec().unwrap() == [0; 4000]));
    duo.assert_at_rest();
}

/// A receiver with `count` unexpected messages of tag 1.
fn with_backlog(transport: &str, device: &str, count: u64) -> Duo {
    let duo = Duo::new(&super::fixture::only(transport, device));
    (0..count).for_each(|_| duo.endpoint.inject(1, &[]).unwrap());
    duo.wait_until(|| duo.receiver.count("unexpected_bytes") == count * ENVELOPE);
    duo
}

#[test]
fn a_receiver_that_is_behind_catches_up_with_a_faster_sender() {
    let (duo, now) = (with_backlog("shm", "memory", 20), Instant::now());
    for left in (1..20).rev() {
        (0..10).for_each(|_| duo.endpoint.inject(1, &[]).unwrap());
        duo.receiver.recv(1, vec![], Notify::none()).unwrap();
        assert_ne!(duo.receiver.progress_at(now), 0);
        assert_eq!(duo.receiver.count("unexpected_bytes"), left * ENVELOPE);
    }
    duo.wait_until(|| duo.receiver.count("unexpected_bytes") == 191 * ENVELOPE);
}

/// Any one call may be that of the slow work, which always polls.
#[test]
fn an_ordinary_progress_call_lets_a_backlog_shrink() {
    let duo = with_backlog("shm", "memory", 2);
    let backlog = || duo.receiver.count("unexpected_bytes");
    let shrinks = |_| {
        let before = backlog();
        (0..2).for_each(|_| duo.endpoint.inject(1, &[]).unwrap());
        duo.receiver.recv(1, vec![], Notify::none()).unwrap();
        duo.receiver.progress();
        backlog() < before
    };
    assert!((0..100).any(shrinks));
}

#[test]
fn a_backlog_holds_up_no_burst_of_replies() {
    let duo = with_backlog("tcp", "lo", 2);
    let back = duo.receiver.connect(&duo.sender.address()).unwrap();
    duo.settle();
    duo.receiver.recv(1, vec![], Notify::none()).unwrap();
    (0..3).for_each(|_| back.send(2, vec![], duo.receiver.notify(0)).unwrap());
    assert!(duo.receiver.queue.len() < 3, "they were not gathered");
    duo.receiver.progress_at(Instant::now());
    (duo.sender).wait_until(|| duo.sender.count("unexpected_bytes") == 3 * ENVELOPE);
}

#[test]
fn taking_unexpected_messages_for_ever_keeps_no_new_one_out() {
    let duo = with_backlog("shm", "memory", 2);
    let receiver = &duo.receiver;
    duo.endpoint.inject(2, &[]).unwrap();
    duo.sender.wait_until(|| {
        receiver.recv(1, vec![0], receiver.notify(0)).unwrap();
        receiver.put_back(receiver.queue.pop().unwrap()).unwrap();
        receiver.progress();
        receiver.peek(2).is_some()
    });
}

#[test]
fn a_send_queue_past_the_limit_is_refused() {
    let mut options = WorkerOptions::default();
    options.send_queue += 1;
    let context = &Node::new(&super::fixture::only("self", "memory")).context;
    let error = Worker::with_options(context, &options).unwrap_err();
    assert!(error.kind() == Error::InvalidArgument && error.to_string().contains("268435456"));
}

#[test]
fn waiting_for_a_completion_sleeps_until_it_or_the_timeout() {
    let duo = Duo::new(&super::fixture::only("self", "memory"));
    let (node, briefly) = (&duo.receiver, Some(Duration::from_millis(5)));
    node.recv(1, vec![0], node.notify(7)).unwrap();
    assert_eq!(
        node.worker.wait_for_completion(&node.queue, briefly).err(),
        Some(Error::TimedOut)
    );
    duo.endpoint.inject(1, b"x").unwrap();
    assert_eq!(
        node.worker
            .wait_for_completion(&node.queue, None)
            .unwrap()
            .context,
        7
    );
}

#[test]
fn short_messages_allocate_nothing() {
    let duo = Duo::new(&super::fixture::only("shm", "memory"));
    let mut buffer = Some(vec![0; 8].into());
    let mut round = || {
        let spare: ucrux::ucp::Buffer = buffer.take().unwrap();
        duo.receiver.recv(1, spare, duo.receiver.notify(0)).unwrap();
        (1..=2).for_each(|tag| duo.retry(|| duo.endpoint.inject(tag, &[1; 8])).unwrap());
        buffer = Some(duo.next_received().buffer);
        duo.wait_for(|| duo.receiver.try_recv(2, &mut [0; 8]));
    };
    round();
    assert_eq!(allocations(|| (0..100).for_each(|_| round())), 0);
}

#[test]
fn a_gibibyte_arrives_over_shm_and_tcp() {
    const BLOCK: usize = (1 << 20) + 1;
    let (block, len) = (payload(1, BLOCK), 1 << 30);
    let mut source = block.repeat(len / BLOCK + 1);
    source.truncate(len);
    // A sink of zeros would get its pages, slowly, inside the wait.
    let (mut source, mut sink) = (Some(source), Some(vec![1; len]));
    for (transport, device) in [("shm", "memory"), ("tcp", "lo")] {
        let duo = Duo::new(&super::fixture::only(transport, device));
        duo.receiver
            .recv(1, sink.take().unwrap(), duo.receiver.notify(0))
            .unwrap();
        duo.endpoint
            .send(1, source.take().unwrap(), duo.sent.notify(0))
            .unwrap();
        let mut received = duo.next_received().into_vec().unwrap();
        source = duo.next_sent().into_vec().ok();
        assert!(source.as_ref() == Some(&received), "{transport}");
        received.fill(0);
        sink = Some(received);
    }
}
