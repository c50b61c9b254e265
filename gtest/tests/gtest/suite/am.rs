//! Active messages.

use std::{io::Write, rc::Rc};

use ucrux::uct::{AmId, Capabilities, Completion, Error};
use ucrux_gtest::{Log, Pair, Progress, Stream, Target, payload, sizes};

use super::ID;

#[track_caller]
fn expect_message(pair: &Pair, messages: &Log<Vec<u8>>, expected: &[u8]) {
    pair.wait_until(|| !messages.is_empty());
    let len = expected.len();
    assert!(messages.take() == [expected], "{len} bytes arrived changed");
}

pub(crate) fn short_sizes(target: &Target) {
    let pair = target.require(Capabilities::AM_SHORT).pair();
    let messages = pair.receiver.record(ID);
    for len in sizes(pair.sender.md.attributes().am.max_short - 8) {
        let message = payload(len as u64, 8 + len);
        let (header, body) = message.split_first_chunk().unwrap();
        let header = u64::from_le_bytes(*header);
        pair.retry(|| pair.endpoint.am_short(ID, header, body))
            .unwrap();
        expect_message(&pair, &messages, &message);
    }
}

pub(crate) fn bcopy_sizes(target: &Target) {
    let pair = target.require(Capabilities::AM_BCOPY).pair();
    let messages = pair.receiver.record(ID);
    let limit = pair.sender.md.attributes().am.max_bcopy;
    for len in sizes(limit) {
        let message = payload(len as u64, len);
        let sent = pair.retry(|| {
            pair.endpoint.am_bcopy(ID, |writer| {
                assert_eq!(writer.remaining(), limit);
                writer.put(&message[..len / 2]);
                writer.write_all(&message[len / 2..]).unwrap();
            })
        });
        assert_eq!(sent, Ok(len));
        expect_message(&pair, &messages, &message);
    }
}

pub(crate) fn zcopy_sizes(target: &Target) {
    let pair = target.require(Capabilities::AM_ZCOPY).pair();
    let messages = pair.receiver.record(ID);
    let attributes = pair.sender.md.attributes();
    for len in sizes(attributes.am.max_zcopy) {
        let message = payload(len as u64, len);
        let buffer = pair.sender.buffer(len as u64, len + 1);
        for header in [0, 3, usize::MAX].map(|most| most.min(len).min(attributes.max_am_header)) {
            let (header, pieces) = (&message[..header], [buffer.iov(header..len).unwrap()]);
            pair.complete(|done| pair.endpoint.am_zcopy(ID, header, &pieces, Some(done)))
                .unwrap();
            // What was completed no longer depends on its source.
            buffer.write(0, &vec![0; len]).unwrap();
            expect_message(&pair, &messages, &message);
            buffer.write(0, &message).unwrap();
        }
    }
}

pub(crate) fn zcopy_pieces(target: &Target) {
    let pair = target.require(Capabilities::AM_ZCOPY).pair();
    let messages = pair.receiver.record(ID);
    let limits = pair.sender.md.attributes().am;
    for count in 0..=limits.max_iov.min(16) {
        let longest = (limits.max_zcopy - 1).min(4000) / count.max(1);
        // The second piece is empty.
        let lengths = (0..count).map(|index| if index == 1 { 0 } else { longest });
        let parts: Vec<_> = (0..).zip(lengths).collect();
        let buffers: Vec<_> = parts
            .iter()
            .map(|&(seed, len)| pair.sender.buffer(seed, len + 1))
            .collect();
        let pieces: Vec<_> = buffers
            .iter()
            .map(|buffer| buffer.iov(..buffer.len() - 1).unwrap())
            .collect();
        pair.complete(|done| pair.endpoint.am_zcopy(ID, b"h", &pieces, Some(done)))
            .unwrap();
        let body = parts.iter().flat_map(|&(seed, len)| payload(seed, len));
        expect_message(
            &pair,
            &messages,
            &[b'h'].into_iter().chain(body).collect::<Vec<_>>(),
        );
    }
}

pub(crate) fn beyond_limits(target: &Target) {
    let pair = target.require(Capabilities::AM).pair();
    let (stream, endpoint) = (Stream::to(&pair.receiver, 0), &pair.endpoint);
    let attributes = pair.sender.md.attributes();
    let limits = attributes.am;

    let body = vec![0; limits.max_short - 7];
    assert_eq!(endpoint.am_short(ID, 0, &body), Err(Error::TooLong));
    let body = vec![0; limits.max_bcopy + 1];
    let overflowed = pair.retry(|| endpoint.am_bcopy(ID, |writer| writer.put(&body)));
    assert_eq!(overflowed, Err(Error::TooLong));

    let (done, buffer) = (Completion::new(), pair.sender.buffer(0, 1 << 16));
    let send = |header: &[u8], pieces: &[_]| endpoint.am_zcopy(ID, header, pieces, Some(&done));
    let header = vec![0; attributes.max_am_header + 1];
    assert_eq!(send(&header, &[]), Err(Error::TooLong));
    let too_many = vec![buffer.iov(..1).unwrap(); limits.max_iov + 1];
    assert_eq!(send(&[], &too_many), Err(Error::TooLong));
    if let Ok(longest) = buffer.iov(..limits.max_zcopy) {
        assert_eq!(send(&[0], &[longest]), Err(Error::TooLong));
    }
    let foreign = target.entity().buffer(0, 8);
    let pieces = [foreign.iov(..).unwrap()];
    assert_eq!(
        endpoint.am_zcopy(ID, &[], &pieces, Some(&done)),
        Err(Error::InvalidArgument)
    );
    assert_eq!(done.outstanding(), 0);

    stream.send_many(&pair, endpoint, 1);
    pair.wait_until(|| stream.is_delivered());
    assert_eq!(pair.receiver.counter("am_received"), 1);
}

pub(crate) fn every_id(target: &Target) {
    let pair = target.pair();
    let streams: Vec<_> = (0..AmId::COUNT)
        .map(|id| Stream::to(&pair.receiver, id))
        .collect();
    for (id, stream) in (1..).zip(&streams) {
        stream.send_many(&pair, &pair.endpoint, id);
        pair.retry(|| stream.send_large(&pair.endpoint)).unwrap();
    }
    pair.wait_until(|| streams.iter().all(Stream::is_delivered));
    assert_eq!(AmId::try_from(AmId::COUNT), Err(Error::InvalidArgument));
}

pub(crate) fn keep(target: &Target) {
    let pair = target.require(Capabilities::AM_BCOPY).pair();
    let kept = Log::new();
    let log = kept.clone();
    pair.receiver
        .iface
        .set_am_handler(ID, move |message| log.push(message.keep()));
    let expected: Vec<_> = (0..2000).map(|seed| payload(seed, 48)).collect();
    for message in &expected {
        pair.retry(|| pair.endpoint.am_bcopy(ID, |writer| writer.put(message)))
            .unwrap();
    }
    pair.wait_until(|| kept.len() == expected.len());
    drop(pair);
    assert!(kept.take().iter().map(|message| &**message).eq(&expected));
}

pub(crate) fn no_handler(target: &Target) {
    let pair = target.pair();
    let (unheard, heard) = (Stream::new(1), Stream::to(&pair.receiver, 2));
    unheard.send_many(&pair, &pair.endpoint, 1000);
    heard.send_many(&pair, &pair.endpoint, 1);
    pair.wait_until(|| heard.is_delivered());
    assert_eq!(pair.receiver.counter("am_unhandled"), 1000);
    pair.assert_healthy();
}

pub(crate) fn handler_replaces_itself(target: &Target) {
    let pair = target.require(Capabilities::AM_SHORT).pair();
    let calls = Log::new();
    let (log, receiver) = (calls.clone(), Rc::downgrade(&pair.receiver));
    pair.receiver.iface.set_am_handler(ID, move |_| {
        let (next, receiver) = (log.clone(), receiver.upgrade().unwrap());
        receiver.iface.set_am_handler(ID, move |_| next.push("new"));
        log.push("old");
    });
    Stream::new(0).send_many(&pair, &pair.endpoint, 3);
    pair.wait_until(|| calls.len() == 3);
    assert_eq!(calls.take(), ["old", "new", "new"]);
}

pub(crate) fn handler_clears_itself(target: &Target) {
    let pair = target.require(Capabilities::AM_SHORT).pair();
    let receiver = Rc::downgrade(&pair.receiver);
    let clear = move || receiver.upgrade().unwrap().iface.clear_am_handler(ID);
    pair.receiver.iface.set_am_handler(ID, move |_| clear());
    Stream::new(0).send_many(&pair, &pair.endpoint, 3);
    pair.wait_until(|| pair.receiver.counter("am_received") == 3);
    assert_eq!(pair.receiver.counter("am_unhandled"), 2);
    assert_eq!(Rc::weak_count(&pair.receiver), 0, "the handler was dropped");
}

pub(crate) fn order_across_layouts(target: &Target) {
    let pair = target.require(Capabilities::AM).pair();
    let (endpoint, messages) = (&pair.endpoint, pair.receiver.record(ID));
    let limits = pair.sender.md.attributes().am;
    let (buffer, mut expected) = (pair.sender.buffer(1, 1 << 16), Vec::new());
    let source = payload(1, buffer.len());
    for (number, dice) in (0u64..).zip(payload(2, 3000).chunks(2)) {
        let (header, layout) = (number.to_le_bytes(), usize::from(dice[0] % 3));
        let limit = [limits.max_short, limits.max_bcopy, limits.max_zcopy][layout];
        let body = &source[..usize::from(dice[1]).pow(2).min(limit - 8)];
        let pieces = [buffer.iov(..body.len()).unwrap()];
        let message = [&header, body].concat();
        let sent = pair.retry(|| match layout {
            0 => endpoint.am_short(ID, number, body),
            1 => endpoint
                .am_bcopy(ID, |writer| writer.put(&message))
                .map(drop),
            _ => endpoint.am_zcopy(ID, &header, &pieces, None).map(drop),
        });
        sent.unwrap();
        expected.push(message);
    }
    pair.wait_until(|| messages.len() == expected.len());
    assert!(messages.take() == expected);
}

pub(crate) fn before_connected(target: &Target) {
    let sender = Rc::new(target.entity());
    let receiver = target.neighbour(&sender);
    let (stream, endpoint) = (Stream::to(&receiver, 0), sender.connect(&receiver));
    stream.fill(&endpoint);
    let both = (&sender, &receiver);
    stream.send_many(&both, &endpoint, 10);
    both.wait_until(|| stream.is_delivered());
}

pub(crate) fn to_own_iface(target: &Target) {
    let entity = Rc::new(target.entity());
    let pair = Pair::new(Rc::clone(&entity), entity);
    let stream = Stream::to(&pair.receiver, 0);
    stream.send_many(&pair, &pair.endpoint, 1000);
    pair.wait_until(|| stream.is_delivered());
    pair.assert_healthy();
}

pub(crate) fn back_pressure(target: &Target) {
    let pair = target.pair();
    let stream = Stream::to(&pair.receiver, 0);
    for _ in 0..3 {
        pair.retry(|| stream.send_large(&pair.endpoint)).unwrap();
        stream.fill(&pair.endpoint);
        pair.wait_until(|| stream.is_delivered());
    }
    pair.assert_healthy();
}

pub(crate) fn many_endpoints(target: &Target) {
    let pair = target.pair();
    let open = |id| {
        (
            Stream::to(&pair.receiver, id),
            pair.sender.connect(&pair.receiver),
        )
    };
    let lanes: Vec<_> = (0..AmId::COUNT).map(open).collect();
    for (stream, endpoint) in lanes.iter().cycle().take(lanes.len() * 20) {
        stream.send_many(&pair, endpoint, 3);
    }
    pair.wait_until(|| lanes.iter().all(|(stream, _)| stream.is_delivered()));
}

/// Every sender always has messages waiting, so one that is passed over stays behind.
pub(crate) fn many_senders(target: &Target) {
    const SHARE: u64 = 2000;
    let receiver = Rc::new(target.require(Capabilities::INTER_PROCESS).entity());
    let open = |id| {
        let pair = Pair::new(Rc::new(target.entity()), Rc::clone(&receiver));
        (Stream::to(&receiver, id), pair)
    };
    let senders: Vec<_> = (0..6).map(open).collect();
    let served = || senders.iter().map(|(stream, _)| stream.received());
    receiver.wait_until(|| {
        for (stream, pair) in &senders {
            pair.sender.progress();
            let backlog = stream.sent() - stream.received();
            (backlog..600)
                .try_for_each(|_| stream.send(&pair.endpoint))
                .ok();
        }
        served().all(|count| count >= SHARE)
    });
    let served: Vec<_> = served().collect();
    assert!(served.iter().all(|count| *count < 25 * SHARE), "{served:?}");
}

pub(crate) fn flooding_each_other(target: &Target) {
    let there = target.pair();
    let back = there.reversed();
    let mut lanes =
        [(0, &there), (1, &back)].map(|(id, pair)| (Stream::to(&pair.receiver, id), pair));
    there.wait_until(|| {
        // On `self` both draw on one queue, which the first would always take.
        lanes.reverse();
        for (stream, pair) in &lanes {
            stream.fill(&pair.endpoint);
        }
        lanes.iter().all(|(stream, _)| stream.received() > 1000)
    });
    there.wait_until(|| lanes.iter().all(|(stream, _)| stream.is_delivered()));
    there.assert_healthy();
}
