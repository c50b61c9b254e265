//! What was reported as sent arrives, whatever the sender does next.

use std::{iter, task::Poll};

use ucrux::uct::{AmId, Completion, Error};
use ucrux_gtest::{Link, Progress, Stream, Target};

use super::on;
use crate::ucp::fixture::{Duo, only};

mod case {
    ucrux_gtest::cases!(super::on("lo"), super:
        sends_need_no_further_call, completed_zero_copy_sends_outlive_the_sender,
        nothing_is_accepted_before_the_handshake, exit_with_unread_input, close_with_unread_input,
    );
}

mod across_the_link {
    ucrux_gtest::cases!(crate::tcp::namespaces::across_the_link(), super:
        sends_need_no_further_call, completed_zero_copy_sends_outlive_the_sender,
    );
}

fn sends_need_no_further_call(target: &Target) {
    let tiny = [("TCP_SNDBUF", "4k"), ("TCP_RCVBUF", "4k")].map(|(name, it)| target.with(name, it));
    for target in tiny.iter().chain([target]) {
        let pair = target.pair();
        let stream = Stream::to(&pair.receiver, 0);
        for burst in [3, 100, 1] {
            stream.send_many(&pair, &pair.endpoint, burst);
            pair.receiver.wait_until(|| stream.is_delivered());
        }
        pair.settle();
        stream.fill(&pair.endpoint);
        pair.receiver.wait_until(|| stream.is_delivered());
    }
}

/// The receiver's message resets the closed socket, which drops whatever that still holds.
fn completed_zero_copy_sends_outlive_the_sender(target: &Target) {
    let target = target.with("TCP_LINGER", "auto");
    let (sender, receiver) = (target.entity(), target.entity());
    let (endpoint, back) = (sender.connect(&receiver), receiver.connect(&sender));
    (&sender, &receiver).wait_connected(&endpoint);
    (&sender, &receiver).wait_connected(&back);
    let (id, source, done) = (AmId::new(0), sender.buffer(0, 30_000), Completion::new());
    let (arrived, from) = (receiver.record(id), [source.iov(..).unwrap()]);
    for _ in 0..40 {
        assert_eq!(
            endpoint.am_zcopy(id, &[], &from, Some(&done)),
            Ok(Poll::Pending)
        );
    }
    sender.settle();
    let completed = 40 - done.outstanding();
    assert!(completed > 0);
    drop(sender);
    Stream::new(0).send(&back).unwrap();
    receiver.wait_until(|| !back.state().is_alive());
    assert!(
        arrived.len() >= completed,
        "{} of {completed}",
        arrived.len()
    );
}

fn nothing_is_accepted_before_the_handshake(target: &Target) {
    let (sender, receiver) = (target.entity(), target.entity());
    let (stream, endpoint) = (Stream::to(&receiver, 0), sender.connect(&receiver));
    sender.settle();
    assert_eq!(stream.send(&endpoint), Err(Error::NoResource));
    endpoint
        .pending_add(&stream.request(Result::unwrap))
        .unwrap();
    (&sender, &receiver).wait_until(|| stream.received() == 1);
}

/// Sends all that it can, ending with a stream of short messages, while input is unread.
fn send_and_leave(target: &Target, link: &Link, is_orderly: bool) {
    let (sender, stream) = (target.entity(), Stream::new(0));
    let endpoint = sender.connect_over(link);
    let fills = link.receive_number(&()) != 0;
    stream.send_many(&(), &endpoint, 100);
    if fills {
        stream.fill(&endpoint);
    }
    link.send_number(stream.sent());
    if !is_orderly {
        std::process::exit(0);
    }
}

fn receive_from_departed(target: &Target, sender: fn(&Target, &Link)) {
    for fills in [false, true] {
        let (receiver, sender) = (target.entity(), target.process(sender));
        let (stream, back) = (Stream::to(&receiver, 0), receiver.connect_over(&sender));
        Stream::new(1).send(&back).unwrap();
        sender.send_number(fills.into());
        let sent = sender.receive_number(&());
        sender.join(&());
        let _ = Stream::new(1).send(&back);
        receiver.wait_until(|| !back.state().is_alive());
        assert_eq!(stream.received(), sent);
    }
}

fn exit_with_unread_input(target: &Target) {
    receive_from_departed(target, |target, link| send_and_leave(target, link, false));
}

fn close_with_unread_input(target: &Target) {
    receive_from_departed(target, |target, link| send_and_leave(target, link, true));
}

/// Progresses only the receiver until it has `count` messages.
fn receive_alone(duo: &Duo, count: usize) {
    for _ in 0..count {
        let notify = duo.receiver.notify(0);
        duo.receiver.recv(1, vec![0; 40_000], notify).unwrap();
        let received = duo.receiver.wait_for(|| duo.receiver.queue.pop());
        received.result.unwrap();
    }
}

#[test]
fn a_burst_of_tagged_sends_completes_once_it_is_written() {
    let duo = Duo::new(&only("tcp", "lo"));
    duo.settle();
    let completed = || {
        iter::from_fn(|| duo.sent.pop())
            .map(|it| it.context)
            .collect::<Vec<_>>()
    };
    for number in 0..3 {
        (duo.endpoint.send(1, vec![0; 8], duo.sent.notify(number))).unwrap();
    }
    assert_eq!(completed(), [0], "the first leaves at once");
    receive_alone(&duo, 1);
    duo.sender.progress();
    assert_eq!(completed(), [1, 2]);
    receive_alone(&duo, 2);
    duo.assert_at_rest();
}

#[test]
fn tagged_sends_without_an_open_completion_leave_at_once() {
    let duo = Duo::new(&only("tcp", "lo"));
    let (endpoint, none) = (&duo.endpoint, ucrux::ucp::Notify::none);
    let sends: [&dyn Fn(); 4] = [
        &|| endpoint.inject(1, &[0; 8]).unwrap(),
        &|| endpoint.send(1, vec![0; 8], none()).unwrap(),
        &|| {
            assert!(
                endpoint
                    .send_immediate(1, vec![0; 8], none())
                    .unwrap()
                    .is_ready()
            )
        },
        &|| endpoint.send(1, vec![0; 17_000], none()).unwrap(),
    ];
    for send in sends {
        duo.settle();
        for _ in 0..2 {
            endpoint.send(1, vec![0; 8], duo.sent.notify(0)).unwrap();
        }
        send();
        receive_alone(&duo, 3);
    }
}
