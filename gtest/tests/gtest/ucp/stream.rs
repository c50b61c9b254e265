//! The byte stream of a connection.

use ucrux::ucp::{EndpointRef, Error, Notify};
use ucrux_gtest::{Progress, Target, payload};

use super::fixture::{Duo, needs_two_workers};

/// The receiver's end of the one stream that has bytes.
fn readable(duo: &Duo) -> EndpointRef {
    let peer = duo.wait_for(|| duo.receiver.readable_streams().pop());
    duo.receiver.endpoint(peer)
}

pub(crate) fn bytes_arrive_in_order_however_they_are_cut(target: &Target) {
    let duo = Duo::new(target);
    let [short, several, long] = duo.one_size_of_each_kind();
    let writes = [1, short, 0, long, several, short, long, 7];
    let bytes = payload(1, writes.iter().sum());
    for (room, is_exact) in [
        (997, false),
        (50_001, true),
        (2 * long, false),
        (bytes.len(), true),
    ] {
        let mut rest = &bytes[..];
        for len in writes {
            let write = rest.split_off(..len).unwrap().to_vec();
            duo.endpoint.stream_send(write, duo.sent.notify(0)).unwrap();
        }
        let (stream, mut arrived) = (readable(&duo), Vec::new());
        while arrived.len() < bytes.len() {
            let room = room.min(bytes.len() - arrived.len());
            match is_exact {
                true => stream.stream_recv_exact(vec![0; room], duo.receiver.notify(0)),
                false => stream.stream_recv(vec![0; room], duo.receiver.notify(0)),
            }
            .unwrap();
            let read = duo.next_received().into_vec().unwrap();
            assert!(read.len() == room || !(is_exact || read.is_empty()));
            arrived.extend(read);
        }
        assert!(arrived == bytes, "in reads of {room}");
        writes.iter().for_each(|_| duo.next_sent().result.unwrap());
        assert!(duo.receiver.readable_streams().is_empty());
    }
    duo.assert_at_rest();
}

pub(crate) fn a_stream_outlasts_its_senders_close(target: &Target) {
    needs_two_workers(target);
    let duo = Duo::new(target);
    let endpoint = duo.separate();
    endpoint
        .stream_send(b"last words".to_vec(), Notify::none())
        .unwrap();
    endpoint.close(duo.sent.notify(0));
    duo.next_sent().result.unwrap();
    duo.wait_until(|| !duo.receiver.ended.is_empty());
    let stream = readable(&duo);
    for _ in 0..2 {
        stream
            .stream_recv_exact(vec![0; 6], duo.receiver.notify(0))
            .unwrap();
    }
    assert_eq!(duo.next_received().into_vec().unwrap(), b"last w");
    let end = duo.next_received();
    assert_eq!((end.result, end.len), (Err(Error::PeerClosed), 4));
    assert!(end.buffer.into_vec().starts_with(b"ords"));
    duo.wait_until(|| duo.receiver.count("peers") == 1);
}

pub(crate) fn each_separate_endpoint_has_its_own_stream(target: &Target) {
    needs_two_workers(target);
    let duo = Duo::new(target);
    let reverse = Duo::of(duo.receiver.clone(), duo.sender.clone());
    let [ours, theirs] = [&duo, &reverse].map(|side| [(); 3].map(|()| side.separate()));
    for (index, endpoint) in ours.iter().enumerate().rev() {
        endpoint
            .stream_send(vec![index as u8; 4], Notify::none())
            .unwrap();
    }
    for (index, endpoint) in theirs.iter().enumerate() {
        endpoint
            .stream_recv(vec![9; 100], duo.receiver.notify(0))
            .unwrap();
        assert_eq!(duo.next_received().into_vec().unwrap(), [index as u8; 4]);
    }
    assert_eq!(
        [&duo.sender, &duo.receiver].map(|it| it.count("peers")),
        [4; 2]
    );
}
