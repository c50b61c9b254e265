//! Active messages.

use ucrux::ucp::{Error, Notify};
use ucrux_gtest::{Log, Progress, Target, payload};

use super::fixture::Duo;

pub(crate) fn every_size_arrives_in_order(target: &Target) {
    let (duo, seen) = (Duo::new(target), Log::new());
    let log = seen.clone();
    duo.receiver.set_am_handler(u16::MAX, move |message| {
        let header = message.header();
        let bytes = if message.len() % 2 == 0 {
            message.into_vec()
        } else {
            message.to_vec()
        };
        log.push((header, bytes));
    });
    let sizes = duo.sizes(target);
    let messages = || {
        sizes
            .iter()
            .rev()
            .map(|&len| ((len * len) as u64, payload(len as u64, len)))
    };
    for (header, bytes) in messages() {
        duo.endpoint
            .am_send(u16::MAX, header, bytes, duo.sent.notify(0))
            .unwrap();
    }
    duo.wait_until(|| seen.len() == sizes.len());
    assert!(seen.take().into_iter().eq(messages()));
    sizes
        .iter()
        .for_each(|_| assert_eq!(duo.next_sent().result, Ok(())));
    duo.assert_at_rest();
}

pub(crate) fn a_handler_can_reply_and_replace_itself(target: &Target) {
    let (duo, replies) = (Duo::new(target), Log::new());
    let worker = duo.receiver.handle();
    duo.receiver.set_am_handler(1, move |message| {
        worker.clear_am_handler(1);
        let (endpoint, header) = (message.endpoint(), message.header());
        endpoint
            .am_send(2, header + 1, message.into_vec(), Notify::none())
            .unwrap();
    });
    let log = replies.clone();
    duo.sender.set_am_handler(2, move |reply| {
        log.push((reply.source(), reply.header(), reply.to_vec()))
    });
    for header in [u64::MAX - 1, 0] {
        duo.retry(|| duo.endpoint.am_inject(1, header, b"ping"))
            .unwrap();
    }
    duo.wait_until(|| !replies.is_empty() && duo.receiver.count("dropped") == 1);
    assert_eq!(
        replies.take(),
        [(duo.endpoint.peer(), u64::MAX, b"ping".to_vec())]
    );
}

pub(crate) fn one_above_the_peers_limit_fails_alone(target: &Target) {
    let (duo, lens) = (Duo::new(&target.with("AM_MAX_SIZE", 100_000)), Log::new());
    let log = lens.clone();
    duo.receiver
        .set_am_handler(0, move |message| log.push(message.len()));
    for (len, result) in [(100_001, Err(Error::TooLong)), (100_000, Ok(()))] {
        duo.endpoint
            .am_send(0, 0, vec![0; len], duo.sent.notify(0))
            .unwrap();
        assert_eq!(duo.next_sent().result, result);
    }
    duo.wait_until(|| !lens.is_empty());
    assert_eq!(lens.take(), [100_000]);
}
