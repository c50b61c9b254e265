//! Queues of chosen sizes, late receivers, and the budget for unexpected messages.

use ucrux::ucp::{CompletionQueue, Envelope, Error, Operation, Selector, WorkerOptions};
use ucrux_gtest::{Progress, Target, allocations, payload};

use super::fixture::Duo;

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

pub(crate) fn a_receiver_over_its_budget_slows_senders_without_deadlock(target: &Target) {
    let duo = Duo::new(
        &target
            .with("UNEXPECTED_BUDGET", "100k")
            .with("EAGER_WINDOW", "64k"),
    );
    for tag in 0..300 {
        duo.endpoint
            .send(tag, payload(tag, 4000), duo.sent.notify(0))
            .unwrap();
    }
    duo.wait_for(|| duo.receiver.peek(299));
    assert!(duo.receiver.count("unexpected_bytes") < 200 << 10);
    assert!(duo.sent.len() < 50 && duo.receiver.count("throttled") > 0);

    // Injects go on only while the receiver waits for something, which may be behind them.
    let bytes = [0; 4000];
    duo.receiver
        .recv(1001, vec![0; 4000], duo.receiver.notify(0))
        .unwrap();
    for tag in [1000; 20].into_iter().chain([1001]) {
        duo.retry(|| duo.endpoint.inject(tag, &bytes)).unwrap();
    }
    duo.next_received().result.unwrap();
    let more = (0..30).take_while(|_| {
        duo.endpoint.inject(1000, &bytes).is_ok() || {
            duo.settle();
            duo.endpoint.inject(1000, &bytes).is_ok()
        }
    });
    let injected = 20 + more.count();
    // A worker that sends to itself is waiting, for its own sends.
    assert!(injected < 40 || target.transport() == "self");

    for tag in (0..300).rev() {
        duo.receiver
            .recv(tag, vec![0; 4000], duo.receiver.notify(0))
            .unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(tag, 4000));
        duo.next_sent().result.unwrap();
    }
    (0..injected).for_each(|_| drop(duo.wait_for(|| duo.receiver.claim(1000))));
    duo.assert_at_rest();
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
