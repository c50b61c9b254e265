//! Tagged and untagged messages.

use std::task::Poll;

use ucrux::ucp::{
    Access, Buffer, Callback, CompletionQueue, Envelope, Error, Level, Notify, Operation, Selector,
};
use ucrux_gtest::{Log, Progress, Target, contents, payload};

use super::fixture::Duo;

pub(crate) fn every_size_arrives_expected_or_not(target: &Target) {
    let duo = Duo::new(target);
    for len in duo.sizes(target) {
        for is_expected in [true, false] {
            let (bytes, tag) = (payload(len as u64, len), len as u64);
            let post = || {
                duo.receiver
                    .recv(tag, vec![0; len + 3], duo.receiver.notify(1))
                    .unwrap()
            };
            is_expected.then(post);
            let sent = bytes.clone();
            let address = sent.as_ptr();
            duo.endpoint.send(tag, sent, duo.sent.notify(2)).unwrap();
            if !is_expected {
                // Posting as soon as the first packet is in catches the rest in flight.
                assert_eq!(duo.wait_for(|| duo.receiver.peek(tag)).len, len);
                post();
            }
            let received = duo.next_received();
            assert_eq!(
                (received.context, received.operation),
                (1, Operation::Receive)
            );
            assert_eq!(received.buffer.as_slice().unwrap()[len..], [0; 3]);
            assert!(received.into_vec().unwrap() == bytes, "{len} bytes");
            let sent = duo.next_sent();
            assert_eq!((sent.context, sent.len, sent.result), (2, len, Ok(())));
            assert_eq!(sent.buffer.as_slice().unwrap().as_ptr(), address);
        }
    }
    assert!(duo.sender.count("rendezvous") > 0);
    duo.assert_at_rest();
}

pub(crate) fn envelopes_and_sources_arrive_intact(target: &Target) {
    let duo = Duo::new(target);
    let source = duo.receiver.connect(&duo.sender.address()).unwrap();
    let envelopes = [
        Envelope::tagged(0),
        Envelope::tagged(u64::MAX),
        Envelope::tagged(u64::MAX - 1),
        Envelope::tagged(7).with_data(0),
        Envelope::tagged(8).with_data(0),
        Envelope::tagged(8).with_data(u64::MAX),
        Envelope::tagged(8),
        Envelope::untagged(),
        Envelope::untagged().with_data(5),
        Envelope::tagged(0),
    ];
    for envelope in envelopes {
        duo.retry(|| duo.endpoint.inject(envelope, b"x")).unwrap();
    }
    for envelope in envelopes {
        let any = if envelope.is_tagged() {
            Selector::masked(0, 0)
        } else {
            Selector::untagged()
        };
        let selector = any.source(source.peer());
        duo.receiver
            .recv(selector, vec![0], duo.receiver.notify(0))
            .unwrap();
        let message = duo.next_received().message.unwrap();
        assert_eq!(
            (message.envelope, message.source),
            (envelope, source.peer())
        );
    }
    let too_long = vec![0; duo.sender.context.max_inject() + 1];
    assert_eq!(duo.endpoint.inject(0, &too_long), Err(Error::TooLong));
    duo.retry(|| duo.endpoint.inject(1 << 40, &too_long[1..]))
        .unwrap();
}

pub(crate) fn truncation_reports_the_real_length(target: &Target) {
    let duo = Duo::new(target);
    for len in duo.one_size_of_each_kind() {
        for room in [0, 10, len - 1] {
            let bytes = payload(1, len);
            duo.receiver
                .recv(1, vec![0; room], duo.receiver.notify(0))
                .unwrap();
            duo.endpoint
                .send(1, bytes.clone(), duo.sent.notify(0))
                .unwrap();
            let received = duo.next_received();
            assert_eq!(
                (received.result, received.len),
                (Err(Error::Truncated), room)
            );
            assert_eq!(received.message.unwrap().len, len);
            assert!(received.buffer.into_vec() == bytes[..room]);
            assert_eq!(duo.next_sent().result, Ok(()));
        }
    }
    duo.assert_at_rest();
}

pub(crate) fn scatter_lists_and_regions_work_on_both_sides(target: &Target) {
    let duo = Duo::new(target);
    let list = |bytes: &[u8]| {
        let (head, tail) = bytes.split_at(bytes.len() / 3);
        Buffer::list([head, &[], &tail[..1], &tail[1..]].map(|part| part.to_vec().into()))
    };
    for len in duo.one_size_of_each_kind() {
        let bytes = payload(2, len);
        for access in [Access::empty(), Access::READ] {
            let source = duo.sender.context.allocate(len + 9, access).unwrap();
            source.write(9, &bytes).unwrap();
            duo.receiver
                .recv(1, list(&vec![0; len]), duo.receiver.notify(0))
                .unwrap();
            duo.endpoint
                .send(1, source.buffer(9..).unwrap(), duo.sent.notify(0))
                .unwrap();
            assert!(duo.next_received().into_vec().unwrap() == bytes);
            assert_eq!(duo.next_sent().result, Ok(()));
            source.revoke().unwrap();
        }
        for from in [list(&bytes), bytes.clone().into()] {
            let sink = duo
                .receiver
                .context
                .allocate(len + 5, Access::empty())
                .unwrap();
            duo.receiver
                .recv(1, sink.buffer(5..).unwrap(), duo.receiver.notify(0))
                .unwrap();
            duo.endpoint.send(1, from, duo.sent.notify(0)).unwrap();
            assert_eq!(duo.next_received().result, Ok(()));
            assert!(contents(&sink)[5..] == bytes);
            assert!(duo.next_sent().into_vec().unwrap() == bytes);
        }
    }
    duo.assert_at_rest();
}

pub(crate) fn a_synchronous_send_waits_for_its_match(target: &Target) {
    let duo = Duo::new(target);
    for len in duo.one_size_of_each_kind().into_iter().chain([0]) {
        let notify = duo.sent.notify(0).at(Level::Matched);
        duo.endpoint.send(1, payload(3, len), notify).unwrap();
        duo.wait_for(|| duo.receiver.peek(1));
        duo.settle();
        assert!(duo.sent.is_empty(), "{len} bytes");
        duo.receiver
            .recv(1, vec![0; len], duo.receiver.notify(0))
            .unwrap();
        assert_eq!(duo.next_sent().result, Ok(()));
        assert!(duo.next_received().into_vec().unwrap() == payload(3, len));
    }
    duo.assert_at_rest();
}

pub(crate) fn each_level_completes(target: &Target) {
    let duo = Duo::new(target);
    for level in [
        Level::Local,
        Level::Transmitted,
        Level::Delivered,
        Level::Matched,
    ] {
        for len in duo.one_size_of_each_kind() {
            duo.receiver
                .recv(1, vec![0; len], duo.receiver.notify(0))
                .unwrap();
            duo.endpoint
                .send(1, payload(4, len), duo.sent.notify(0).at(level))
                .unwrap();
            assert_eq!(duo.next_sent().result, Ok(()));
            if level == Level::Delivered {
                assert_eq!(duo.receiver.queue.len(), 1, "{len} bytes");
            }
            assert!(duo.next_received().into_vec().unwrap() == payload(4, len));
        }
    }
    duo.endpoint
        .send(1, vec![1], duo.sent.notify(0).errors_only())
        .unwrap();
    duo.receiver
        .recv(1, vec![], duo.receiver.notify(9).errors_only())
        .unwrap();
    assert_eq!(duo.next_received().result, Err(Error::Truncated));
    duo.assert_at_rest();
}

pub(crate) fn a_receive_may_take_its_length_from_the_message(target: &Target) {
    let duo = Duo::new(target);
    for len in duo.one_size_of_each_kind().into_iter().chain([0, 8]) {
        for (limit, is_expected) in [(usize::MAX, true), (usize::MAX, false), (len / 2, true)] {
            let send = || {
                duo.endpoint
                    .send(1, payload(7, len), Notify::none())
                    .unwrap()
            };
            if !is_expected {
                send();
                duo.wait_for(|| duo.receiver.peek(1));
            }
            let notify = duo.receiver.notify(0);
            duo.receiver.recv(1, Buffer::up_to(limit), notify).unwrap();
            is_expected.then(send);
            let received = duo.next_received();
            assert_eq!(
                received.result.err(),
                (limit < len).then_some(Error::Truncated)
            );
            assert!(received.buffer.into_vec() == payload(7, len)[..len.min(limit)]);
        }
    }
    duo.assert_at_rest();
}

pub(crate) fn peek_claim_and_discard(target: &Target) {
    let duo = Duo::new(target);
    assert_eq!(duo.receiver.peek(1), None);
    for len in duo.one_size_of_each_kind() {
        for seed in 0..3 {
            duo.endpoint
                .send(
                    Envelope::tagged(1).with_data(seed),
                    payload(seed, len),
                    duo.sent.notify(0),
                )
                .unwrap();
        }
        let [kept, discarded] = [(); 2].map(|()| duo.wait_for(|| duo.receiver.claim(1)));
        assert_eq!(discarded.message().envelope.data(), Some(1));
        drop(discarded);
        duo.receiver
            .recv(1, vec![0; len], duo.receiver.notify(0))
            .unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(2, len));
        kept.recv(vec![0; len], duo.receiver.notify(0)).unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(0, len));
        (0..3).for_each(|_| assert_eq!(duo.next_sent().result, Ok(())));
    }
    duo.assert_at_rest();
}

pub(crate) fn cancel_withdraws_only_what_is_unmatched(target: &Target) {
    let duo = Duo::new(target);
    let post = |tag, context| {
        duo.receiver
            .recv(tag, vec![0; 4], duo.receiver.notify(context))
            .unwrap()
    };
    let (first, _, third) = (post(1, 10), post(1, 11), post(1, 12));
    post(2, 13);
    duo.retry(|| duo.endpoint.inject(2, b"pass")).unwrap();
    assert_eq!(duo.next_received().context, 13);

    assert!(duo.receiver.cancel(first) && !duo.receiver.cancel(first));
    assert!(duo.receiver.cancel_by_context(11) && !duo.receiver.cancel_by_context(11));
    for context in [10, 11] {
        let canceled = duo.next_received();
        assert_eq!(
            (canceled.context, canceled.result),
            (context, Err(Error::Canceled))
        );
        assert_eq!((canceled.buffer.len(), canceled.message), (4, None));
    }
    duo.retry(|| duo.endpoint.inject(1, b"last")).unwrap();
    assert_eq!(duo.next_received().context, 12);
    assert!(!duo.receiver.cancel(third));
    duo.assert_at_rest();
}

pub(crate) fn a_multi_receive_packs_messages_until_it_is_full(target: &Target) {
    let duo = Duo::new(target);
    let [small, _, large] = duo.one_size_of_each_kind();
    let lens = [small, large, small, small];
    let send = |seed: usize| {
        let bytes = payload(seed as u64, lens[seed]);
        duo.endpoint
            .send(Envelope::untagged(), bytes, Notify::none())
            .unwrap();
    };
    send(0);
    duo.wait_for(|| duo.receiver.peek(Selector::untagged()));
    let region = duo
        .receiver
        .context
        .allocate(large + 2 * small + 50, Access::empty())
        .unwrap();
    let (buffer, notify) = (region.buffer(..).unwrap(), duo.receiver.notify(0));
    duo.receiver
        .recv_multi(Selector::untagged(), buffer, 51, notify)
        .unwrap();
    (1..4).for_each(send);

    let mut parts = [(); 3].map(|()| duo.next_received());
    assert_eq!(parts.each_ref().map(|part| part.more), [true, true, false]);
    parts.sort_by_key(|part| part.buffer.as_ptr());
    let mut offset = 0;
    for (seed, part) in parts.into_iter().enumerate() {
        assert_eq!(part.buffer.as_ptr().addr() - region.as_ptr().addr(), offset);
        assert!(part.into_vec().unwrap() == payload(seed as u64, lens[seed]));
        offset += lens[seed];
    }
    drop(duo.wait_for(|| duo.receiver.claim(Selector::untagged())));
    duo.assert_at_rest();
}

pub(crate) fn callbacks_may_post_and_send(target: &Target) {
    fn echo(worker: ucrux::ucp::WorkerRef) {
        let again = worker.clone();
        let notify = Notify::once(move |received| {
            if let Some(message) = received.message {
                let bytes = received.into_vec().unwrap();
                again
                    .endpoint(message.source)
                    .send(2, bytes, Notify::none())
                    .unwrap();
                echo(again);
            }
        });
        worker.recv(1, vec![0; 8], notify).unwrap();
    }

    let duo = Duo::new(target);
    echo(duo.receiver.handle());
    let replies = Log::new();
    let callback = Callback::new(replies.sink());
    for round in 0..100 {
        duo.sender
            .recv(2, vec![0; 8], callback.notify(round))
            .unwrap();
        duo.endpoint
            .send(1, payload(round, 8), Notify::none())
            .unwrap();
    }
    duo.wait_until(|| replies.len() == 100);
    for (round, reply) in (0..).zip(replies.take()) {
        assert_eq!(
            (reply.context, reply.into_vec()),
            (round, Ok(payload(round, 8)))
        );
    }
}

pub(crate) fn a_send_that_is_over_at_once_says_so(target: &Target) {
    let duo = Duo::new(target);
    let [short, _, long] = duo.one_size_of_each_kind();
    let send = |len| {
        duo.endpoint
            .send_immediate(1, payload(1, len), duo.sent.notify(0))
    };
    duo.settle();
    assert!(matches!(send(short), Ok(Poll::Ready(buffer)) if buffer.len() == short));
    assert!(send(long).unwrap().is_pending());
    for len in [short, long] {
        duo.receiver
            .recv(1, vec![0; long], duo.receiver.notify(0))
            .unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(1, len));
    }
    assert_eq!(duo.next_sent().len, long);
    duo.assert_at_rest();
}

pub(crate) fn an_abandoned_receive_puts_its_message_back(target: &Target) {
    let duo = Duo::new(target);
    let (receiver, first) = (&duo.receiver, CompletionQueue::new(1));
    for len in duo.one_size_of_each_kind() {
        for steps in 0..12 {
            let id = receiver.recv(1, vec![0; len], first.notify(0)).unwrap();
            for (seed, len) in [(1, len), (2, 5)] {
                duo.endpoint
                    .send(1, payload(seed, len), Notify::none())
                    .unwrap();
            }
            (0..steps).for_each(|_| _ = duo.progress());
            receiver.abandon(id);
            if let Some(complete) = first.pop() {
                receiver.put_back(complete).unwrap();
            }
            for (seed, len) in [(1, len), (2, 5)] {
                receiver
                    .recv(1, Buffer::up_to(len), receiver.notify(0))
                    .unwrap();
                let arrived = duo.next_received().into_vec().unwrap();
                assert!(
                    arrived == payload(seed, len),
                    "{len} bytes, after {steps} steps"
                );
            }
            assert!(
                first
                    .pop()
                    .is_none_or(|it| it.result == Err(Error::Canceled))
            );
        }
    }
    duo.assert_at_rest();
}

pub(crate) fn a_delivery_is_acknowledged_with_its_last_byte(target: &Target) {
    super::fixture::needs_two_workers(target);
    let duo = Duo::new(target);
    for len in duo.one_size_of_each_kind() {
        duo.receiver
            .recv(1, vec![0; len], duo.receiver.notify(0))
            .unwrap();
        duo.endpoint
            .send(1, payload(1, len), duo.sent.notify(0).at(Level::Delivered))
            .unwrap();
        assert_eq!(duo.next_received().result, Ok(()));
        assert!(!duo.receiver.owes_acks());
        assert_eq!(duo.sender.wait_for(|| duo.sent.pop()).result, Ok(()));
    }
}

pub(crate) fn redirected_receives_keep_their_order(target: &Target) {
    super::fixture::needs_two_workers(target);
    let duo = Duo::new(target);
    let silent = super::fixture::Node::new(target);
    let [old, new] =
        [silent.address(), duo.sender.address()].map(|it| duo.receiver.connect(&it).unwrap());
    for (context, source) in (0..).zip([Some(old.peer()), None, Some(old.peer())]) {
        let selector = Selector::tag(1).source(source);
        duo.receiver
            .recv(selector, vec![0], duo.receiver.notify(context))
            .unwrap();
    }
    duo.receiver.redirect_receives(old.peer(), new.peer());
    for context in 0..3 {
        duo.endpoint.send(1, vec![1], Notify::none()).unwrap();
        assert_eq!(duo.next_received().context, context);
    }
}

#[test]
#[allow(unsafe_code)]
fn a_multi_receive_into_the_callers_memory_says_that_more_come() {
    let mut bytes = [0u8; 16];
    let duo = Duo::new(&super::fixture::only("shm", "memory"));
    // SAFETY: the bytes outlast the workers, and nothing else touches them meanwhile.
    let buffer = unsafe { ucrux::ucp::Buffer::from_raw(bytes.as_mut_ptr(), bytes.len()) };
    (duo.receiver
        .recv_multi(1, buffer, 8, duo.receiver.notify(0)))
    .unwrap();
    for more in [true, false] {
        duo.retry(|| duo.endpoint.inject(1, &[7; 8])).unwrap();
        assert_eq!(duo.next_received().more, more);
    }
    duo.assert_at_rest();
}
