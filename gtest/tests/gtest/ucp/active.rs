//! Active messages.

use ucrux::ucp::{AmProtocol, Error, MAX_AM_HEADER, Notify};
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

pub(crate) fn headers_of_every_size_arrive_by_every_protocol(target: &Target) {
    let duo = Duo::new(target);
    let (headers, queue) = (Log::new(), duo.receiver.queue.clone());
    let mut keep = headers.sink();
    duo.receiver.set_am_recv_handler(3, move |message| {
        keep((message.header_bytes().to_vec(), message.is_rendezvous()));
        let into = vec![0; message.body_len()];
        message.into_claim().recv(into, queue.notify(0)).unwrap();
    });
    let [short, several, long] = duo.one_size_of_each_kind();
    let send = |header: &[u8], len, protocol| {
        (duo.endpoint).am_send_with(3, header, payload(2, len), protocol, duo.sent.notify(0))
    };
    for header in [0, 1, 200, MAX_AM_HEADER].map(|len| payload(1, len)) {
        for (len, protocol, is_rendezvous) in [
            (0, AmProtocol::Auto, false),
            (short, AmProtocol::Auto, false),
            (several, AmProtocol::Eager, false),
            (long, AmProtocol::Eager, false),
            (long, AmProtocol::Auto, true),
            (short, AmProtocol::Rendezvous, true),
        ] {
            send(&header, len, protocol).unwrap();
            assert!(duo.next_received().into_vec().unwrap() == payload(2, len));
            assert!(headers.take() == [(header.clone(), is_rendezvous)]);
            duo.next_sent().result.unwrap();
        }
    }
    let refused = send(&[0; MAX_AM_HEADER + 1], short, AmProtocol::Auto).unwrap_err();
    assert_eq!(
        (refused.error, refused.buffer.len()),
        (Error::TooLong, short)
    );
    duo.assert_at_rest();
}

pub(crate) fn a_handler_may_choose_the_buffer_later_or_never(target: &Target) {
    let duo = Duo::new(target);
    let (claims, [.., len]) = (Log::new(), duo.one_size_of_each_kind());
    let mut keep = claims.sink();
    duo.receiver
        .set_am_recv_handler(1, move |message| keep(message.into_claim()));
    duo.receiver.set_am_recv_handler(2, |_| {});
    duo.receiver
        .set_am_handler(3, |_| panic!("it takes no rendezvous"));
    let send = |id, seed| {
        let notify = duo.sent.notify(seed);
        (duo.endpoint)
            .am_send_with(id, b"", payload(seed, len), AmProtocol::Auto, notify)
            .unwrap();
    };
    (0..3).for_each(|seed| send(1, seed));
    duo.wait_until(|| claims.len() == 3);
    duo.settle();
    assert!(duo.sent.is_empty());
    for (seed, claim) in (0..3)
        .zip(claims.take())
        .collect::<Vec<_>>()
        .into_iter()
        .rev()
    {
        claim.recv(vec![0; len], duo.receiver.notify(0)).unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(seed, len));
        assert_eq!(duo.next_sent().context, seed);
    }
    for (id, result) in [(2, Ok(())), (3, Err(Error::Unsupported))] {
        send(id, 0);
        assert_eq!(duo.next_sent().result, result);
    }
    duo.assert_at_rest();
}
