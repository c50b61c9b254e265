//! From a caller that has shown the secret to a ring that is read.

use std::os::fd::AsFd;

use rustix::io::Errno;
use ucrux_ucs::sys::Interest;
use ucrux_uct::SetupError;

use super::{BELL_GROUPS, FIRST_SHARE, Inbound, InboundRing};
use crate::{
    domain::Domain,
    handshake::{Admission, Answer, Caller, Hello, Patience, Socket, Token, Welcome},
    memory::RingMemory,
    ring::Consumer,
};

/// A caller whose ring is mapped, and who has not been welcomed.
pub(super) struct Unwelcomed {
    socket: Socket,
    hello: Hello,
    patience: Patience,
    pub(super) ring: Consumer<RingMemory>,
}

impl Inbound {
    /// Opens a ring for a caller, now or when its welcome can be sent.
    pub(crate) fn admit(&mut self, domain: &Domain, caller: Caller) -> Admission {
        let Caller {
            socket,
            hello,
            ring,
        } = caller;
        let ring = match RingMemory::map(ring.as_fd(), hello.geometry) {
            Ok(ring) => Consumer::new(ring),
            Err(reason) => return Err((socket, reason)),
        };
        self.welcome(
            domain,
            Unwelcomed {
                socket,
                hello,
                patience: domain.patience,
                ring,
            },
        )
    }

    /// Tries again to welcome the callers that wait, and gives `refuse` those that cannot be.
    pub(crate) fn retry_welcomes(
        &mut self,
        domain: &Domain,
        mut refuse: impl FnMut(Socket, &SetupError),
    ) {
        for caller in std::mem::take(&mut self.unwelcomed) {
            if let Err((socket, reason)) = self.welcome(domain, caller) {
                refuse(socket, &reason);
            }
        }
    }

    fn welcome(&mut self, domain: &Domain, mut caller: Unwelcomed) -> Admission {
        let key = self.rings.vacant_key();
        let token = Token::Ring(key as u32).to_bits();
        if let Err(error) = self.poller.add(&caller.socket, token, Interest::Read) {
            return Err((caller.socket, SetupError::os("watch a socket", error)));
        }
        let answer = Answer::welcome(Welcome {
            bell_group: (key % BELL_GROUPS) as u8,
            arena_stamp: domain.arena.stamp(),
            loan_table: self.loan_table,
        });
        let files = [self.bell_file.as_fd(), domain.arena.file()];
        match caller.socket.send(&answer, &files) {
            // A caller that has left already still has messages to deliver.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(Errno::TOOMANYREFS) if !caller.socket.take_wake_ups() => {}
            Err(error) => {
                self.poller.remove(&caller.socket);
                if error != Errno::TOOMANYREFS {
                    let reason = SetupError::os("pass memory files to a peer", error);
                    return Err((caller.socket, reason));
                }
                if let Err(reason) = caller.patience.wait() {
                    return Err((caller.socket, reason));
                }
                self.unwelcomed.push(caller);
                return Ok(());
            }
        }
        self.open_ring(caller);
        Ok(())
    }

    fn open_ring(
        &mut self,
        Unwelcomed {
            socket,
            hello,
            ring,
            ..
        }: Unwelcomed,
    ) {
        ring.claim();
        let key = self.rings.insert(InboundRing {
            consumer: ring,
            polled: false,
            listed: false,
            was_empty: false,
            share: FIRST_SHARE,
            pollable: hello.obeys_barrier && self.barrier.is_some(),
            ending: false,
            streak: (0, 0),
            swept_at: 0,
            sender: hello.sender,
            reply_to: self.ways_back.get(&hello.sender).copied(),
            socket,
        });
        self.by_sender.insert((hello.sender, key));
        self.to_visit.reserve(self.rings.len());
        self.enlist(key);
    }
}
