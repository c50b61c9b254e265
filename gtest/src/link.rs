//! The side channel between a test and its peer.

use std::{
    cell::RefCell,
    io::{ErrorKind, Read, Write},
    os::unix::net::UnixStream,
};

use crate::Progress;

/// Carries small notes, such as addresses and keys, outside the transport under test. Waiting on
/// it fails once the other end is gone.
#[derive(Debug)]
pub struct Link {
    socket: UnixStream,
    arrived: RefCell<Vec<u8>>,
}

impl Link {
    pub(crate) fn new(socket: UnixStream) -> Self {
        socket.set_nonblocking(true).unwrap();
        let arrived = RefCell::default();
        Self { socket, arrived }
    }

    /// Sends one note, of under 64 KiB.
    #[track_caller]
    pub fn send(&self, note: &[u8]) {
        let len = u16::try_from(note.len()).unwrap().to_le_bytes();
        let sent = (&self.socket).write_all(&[&len, note].concat());
        sent.expect("the other end of the link is there");
    }

    /// The next note, if it has arrived.
    #[track_caller]
    pub fn try_receive(&self) -> Option<Vec<u8>> {
        let arrived = &mut *self.arrived.borrow_mut();
        let read = (&self.socket).read_to_end(arrived);
        let is_open = read.is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let end = arrived
            .first_chunk()
            .map(|len| 2 + usize::from(u16::from_le_bytes(*len)));
        let Some(end) = end.filter(|end| *end <= arrived.len()) else {
            assert!(is_open, "the other end of the link is gone");
            return None;
        };
        Some(arrived.drain(..end).skip(2).collect())
    }

    /// Progresses `parties` until a note arrives.
    #[track_caller]
    pub fn receive(&self, parties: &impl Progress) -> Vec<u8> {
        parties.wait_for(|| self.try_receive())
    }

    /// Sends a number.
    #[track_caller]
    pub fn send_number(&self, number: u64) {
        self.send(&number.to_le_bytes());
    }

    /// Progresses `parties` until a number arrives.
    #[track_caller]
    pub fn receive_number(&self, parties: &impl Progress) -> u64 {
        u64::from_le_bytes(self.receive(parties).try_into().expect("a number"))
    }

    /// Progresses `parties` until the other end has called this too.
    #[track_caller]
    pub fn meet(&self, parties: &impl Progress) {
        self.send(&[]);
        assert_eq!(self.receive(parties), [], "the two ends are out of step");
    }
}
