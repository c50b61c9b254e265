//! Generic buffers, which the user's code packs and unpacks.

use ucrux::ucp::{Buffer, Datatype, Error, Notify, Result};
use ucrux_gtest::{Progress, Target, payload};

use super::fixture::Duo;

/// Bytes in reverse, which pack only in whole elements but for the last.
#[derive(Debug)]
struct Reversed(Vec<u8>);

const ELEMENT: usize = 24;

impl Datatype for Reversed {
    fn packed_len(&self) -> usize {
        self.0.len()
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        let len = match offset + into.len() == self.0.len() {
            true => into.len(),
            false => into.len() / ELEMENT * ELEMENT,
        };
        let from = self.0.iter().rev().skip(offset);
        into[..len]
            .iter_mut()
            .zip(from)
            .for_each(|(to, byte)| *to = *byte);
        Ok(len)
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let into = self.0.iter_mut().rev().skip(offset);
        into.zip(bytes).for_each(|(to, byte)| *to = *byte);
        Ok(())
    }
}

fn generic(packed: Vec<u8>) -> Buffer {
    Buffer::generic(Reversed(packed.into_iter().rev().collect()))
}

fn list(mut bytes: Vec<u8>) -> Buffer {
    let tail = bytes.split_off(bytes.len() / 3);
    Buffer::list([bytes.into(), tail.into()])
}

fn packed(buffer: Buffer) -> Vec<u8> {
    match buffer.into_datatype() {
        Ok(Reversed(bytes)) => bytes.into_iter().rev().collect(),
        Err(other) => other.into_vec(),
    }
}

pub(crate) fn generic_buffers_meet_every_other_kind(target: &Target) {
    let duo = Duo::new(target);
    type Kind = fn(Vec<u8>) -> Buffer;
    let pairs: [[Kind; 2]; 5] = [
        [generic, generic],
        [generic, Buffer::from],
        [Buffer::from, generic],
        [generic, list],
        [list, generic],
    ];
    for len in [0].into_iter().chain(duo.one_size_of_each_kind()) {
        for ([from, into], is_expected) in pairs.iter().flat_map(|it| [(it, true), (it, false)]) {
            duo.endpoint
                .send(1, from(payload(1, len)), duo.sent.notify(0))
                .unwrap();
            duo.wait_until(|| is_expected || duo.receiver.peek(1).is_some());
            duo.receiver
                .recv(1, into(vec![0; len]), duo.receiver.notify(0))
                .unwrap();
            for done in [duo.next_received(), duo.next_sent()] {
                assert_eq!((done.result, done.len), (Ok(()), len));
                assert!(packed(done.buffer) == payload(1, len), "{len} bytes");
            }
        }
    }
    duo.assert_at_rest();
}

/// Fails, or panics, at its last byte.
struct Faulty {
    len: usize,
    panics: bool,
}

impl Faulty {
    fn reach(&self, end: usize) -> Result<()> {
        assert!(!(self.panics && end == self.len), "on purpose");
        (end < self.len).then_some(()).ok_or(Error::Io)
    }
}

impl Datatype for Faulty {
    fn packed_len(&self) -> usize {
        self.len
    }

    fn pack(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        self.reach(offset + into.len()).map(|()| into.len())
    }

    fn unpack(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        self.reach(offset + bytes.len())
    }
}

pub(crate) fn a_datatypes_failure_fails_its_message_alone(target: &Target) {
    let duo = Duo::new(target);
    let receiver = &duo.receiver;
    for (len, panics) in duo
        .one_size_of_each_kind()
        .into_iter()
        .zip([false, true, false])
    {
        let faulty = || Buffer::generic(Faulty { len, panics });
        receiver.recv(1, faulty(), receiver.notify(0)).unwrap();
        duo.endpoint
            .send(1, payload(1, len), Notify::none())
            .unwrap();
        assert_eq!(duo.next_received().result, Err(Error::Io));

        // The receive fails too, if the message had started; and otherwise it never matches.
        let id = receiver.recv(1, vec![0; len], receiver.notify(0)).unwrap();
        duo.endpoint.send(1, faulty(), duo.sent.notify(0)).unwrap();
        assert_eq!(duo.next_sent().result, Err(Error::Io));
        duo.endpoint
            .send(2, payload(2, len), Notify::none())
            .unwrap();
        duo.wait_until(|| receiver.peek(2).is_some());
        let cause = if receiver.cancel(id) {
            Error::Canceled
        } else {
            Error::Io
        };
        assert_eq!(duo.next_received().result, Err(cause));

        receiver.recv(2, vec![0; len], receiver.notify(0)).unwrap();
        assert!(duo.next_received().into_vec().unwrap() == payload(2, len));
    }
    duo.assert_at_rest();
}

pub(crate) fn puts_and_gets_take_generic_buffers(target: &Target) {
    let duo = Duo::new(target);
    for (len, is_allocated) in [(100, true), (300_000, true), (300_000, false)] {
        let (_region, key) = duo.window(len, is_allocated);
        duo.endpoint
            .put(generic(payload(1, len)), key.at(0), Notify::none())
            .unwrap();
        duo.flushed().unwrap();
        duo.endpoint
            .get(generic(vec![0; len]), key.at(0), duo.sent.notify(0))
            .unwrap();
        assert!(packed(duo.next_sent().buffer) == payload(1, len));
    }
}
