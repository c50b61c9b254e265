//! From a caller that has shown the secret to an open lane.

use std::os::fd::AsFd;

use rustix::io::Errno;
use ucrux_ucs::sys::Interest;
use ucrux_uct::SetupError;

use super::{BELL_GROUPS, FIRST_SHARE, Inbound, Lane};
use crate::{
    domain::Domain,
    memory::RingMemory,
    rendezvous::{Admission, Answer, Caller, Hello, Socket, Token, Welcome},
    ring::Consumer,
};

/// A caller whose ring is mapped, and who has not been welcomed.
pub(super) struct Guest {
    socket: Socket,
    hello: Hello,
    pub(super) ring: Consumer<RingMemory>,
}

impl Inbound {
    /// Opens a lane for a caller, now or when its welcome can be sent.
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
            Guest {
                socket,
                hello,
                ring,
            },
        )
    }

    /// Tries again to welcome the callers that wait, and gives `refuse` those that cannot be.
    pub(crate) fn welcome_guests(
        &mut self,
        domain: &Domain,
        mut refuse: impl FnMut(Socket, &SetupError),
    ) {
        for guest in std::mem::take(&mut self.guests) {
            if let Err((socket, reason)) = self.welcome(domain, guest) {
                refuse(socket, &reason);
            }
        }
    }

    fn welcome(&mut self, domain: &Domain, guest: Guest) -> Admission {
        let key = self.lanes.vacant_key();
        let token = Token::Lane(key as u32).to_bits();
        if let Err(error) = self.poller.add(&guest.socket, token, Interest::Read) {
            return Err((guest.socket, SetupError::os("watch a socket", error)));
        }
        let answer = Answer::welcome(Welcome {
            bell_group: (key % BELL_GROUPS) as u8,
            arena_stamp: domain.arena.stamp(),
        });
        let files = [self.bell_file.as_fd(), domain.arena.file()];
        match guest.socket.send(&answer, &files) {
            // A caller that has left already still has messages to deliver.
            Ok(()) | Err(Errno::PIPE | Errno::CONNRESET) => {}
            Err(Errno::TOOMANYREFS) if !guest.socket.take_wake_ups() => {}
            Err(error) => {
                self.poller.remove(&guest.socket);
                if error != Errno::TOOMANYREFS {
                    let reason = SetupError::os("pass memory files to a peer", error);
                    return Err((guest.socket, reason));
                }
                self.guests.push(guest);
                return Ok(());
            }
        }
        self.open_lane(guest);
        Ok(())
    }

    fn open_lane(
        &mut self,
        Guest {
            socket,
            hello,
            ring,
        }: Guest,
    ) {
        self.vigil = None;
        ring.claim();
        let key = self.lanes.insert(Lane {
            ring,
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
        self.to_visit.reserve(self.lanes.len());
        self.enlist(key);
    }
}
