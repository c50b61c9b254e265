//! Answering callers that have shown the secret.

use std::{
    os::fd::{AsFd, BorrowedFd},
    rc::Rc,
};

use rustix::io::Errno;
use ucrux_ucs::sys::{Interest, Poller};
use ucrux_uct::SetupError;

use super::Rings;
use crate::{
    handshake::{Admission, Answer, Caller, Hello, Patience, Socket, Welcome},
    memory::{Owner, RingMemory},
    ring::Consumer,
    token::Token,
};

/// A caller whose ring is mapped, and who has not been welcomed.
struct Unwelcomed {
    socket: Socket,
    hello: Hello,
    patience: Patience,
    ring: Consumer<RingMemory>,
}

/// The interface's segment, the write end of its pipe, and its domain's arena.
pub(super) type Files<'a> = [BorrowedFd<'a>; 3];

pub(super) struct Welcomes {
    /// They wait until the kernel lets this user pass more files.
    waiting: Vec<Unwelcomed>,
    patience: Patience,
    /// The byte of the segment that the next caller's lock is on.
    next_lock: u32,
    poller: Rc<Poller>,
}

impl Welcomes {
    pub(super) fn new(patience: Patience, poller: Rc<Poller>) -> Self {
        Self {
            waiting: Vec::new(),
            patience,
            next_lock: 0,
            poller,
        }
    }

    pub(super) fn are_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Opens the caller's ring, now or when its welcome can be sent.
    pub(super) fn admit(
        &mut self,
        caller: Caller,
        files: Files<'_>,
        rings: &mut Rings,
    ) -> Admission {
        let Caller {
            socket,
            hello,
            ring: file,
        } = caller;
        let ring = match RingMemory::map(file.as_fd(), hello.geometry) {
            Ok(ring) => Consumer::new(ring),
            Err(reason) => return Err((socket, reason)),
        };
        drop(file);
        let patience = self.patience;
        self.welcome(
            Unwelcomed {
                socket,
                hello,
                patience,
                ring,
            },
            files,
            rings,
        )
    }

    /// Tries again to welcome the callers that wait, and gives `refuse` those that cannot be.
    pub(super) fn retry(
        &mut self,
        files: Files<'_>,
        rings: &mut Rings,
        mut refuse: impl FnMut(Socket, &SetupError),
    ) {
        for caller in std::mem::take(&mut self.waiting) {
            if let Err((socket, reason)) = self.welcome(caller, files, rings) {
                refuse(socket, &reason);
            }
        }
    }

    fn welcome(
        &mut self,
        mut caller: Unwelcomed,
        [segment, pipe, arena]: Files<'_>,
        rings: &mut Rings,
    ) -> Admission {
        let key = rings.vacant_key();
        let token = Token::Ring(key as u32).to_bits();
        if let Err(error) = self.poller.add(&caller.socket, token, Interest::Read) {
            return Err((caller.socket, SetupError::os("watch a socket", error)));
        }
        self.next_lock = self.next_lock.wrapping_add(1);
        let locked = Owner::by_lock(segment, self.next_lock);
        let (owner, segment) = match &locked {
            Some((owner, file)) => (*owner, file.as_fd()),
            None => (Owner::UNKNOWN, segment),
        };
        let answer = Answer::welcome(Welcome { ring: key, owner });
        match caller.socket.send(&answer, &[segment, pipe, arena]) {
            // A caller that has left already still has messages to deliver.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(Errno::TOOMANYREFS) if !caller.socket.is_open() => {}
            Err(error) => {
                self.poller.remove(&caller.socket);
                let waited = match error {
                    Errno::TOOMANYREFS => caller.patience.wait(),
                    _ => Err(SetupError::os("pass memory files to a peer", error)),
                };
                match waited {
                    Ok(()) => self.waiting.push(caller),
                    Err(reason) => return Err((caller.socket, reason)),
                }
                return Ok(());
            }
        }
        let sender = (caller.hello.sender, caller.hello.obeys_barrier);
        rings.open(key, caller.ring, sender, Some(caller.socket));
        Ok(())
    }
}

impl Drop for Welcomes {
    fn drop(&mut self) {
        self.waiting.iter().for_each(|caller| caller.ring.close());
    }
}
