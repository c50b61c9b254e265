//! The connection to one peer, which all endpoints to it share: its socket, and who may send.

use ucrux_ucs::sys::Interest;
use ucrux_uct::{Error, Result};

use super::{ack_timer::AckTimer, dial::Dial, nagle::Nagle, room::Room};
use crate::{
    net::Socket,
    session::{Input, Session, Shared},
    settings::TcpSettings,
};

#[derive(Default)]
pub(super) struct Connection {
    pub(super) session: Session,
    pub(super) input: Input,
    /// `None` until a handshake succeeds; `dial` is set until then.
    pub(super) socket: Option<Socket>,
    pub(super) dial: Option<Box<Dial>>,
    pub(super) peer: u64,
    /// Operations submitted since the connection became due.
    pub(super) operations: u64,
    /// The socket did not take all of the output.
    pub(super) is_blocked: bool,
    /// Why a write failed. The connection ends once what the peer sent before has been read.
    pub(super) broken: Option<Error>,
    /// The number of the poll that last read it, so that no poll reads it twice.
    pub(super) read_in: u64,
    /// Something was read since the last write, so the kernel may be delaying an acknowledgement.
    pub(super) owes_ack: bool,
    pub(super) ack_timer: AckTimer,
    pub(super) nagle: Nagle,
    pub(super) lingering: super::lingering::Lingering,
    room: Room,
    /// The position in the output up to which the kernel must take it, however full it is.
    promised: u64,
    sending: Sending,
}

/// Whether the endpoints may send.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Sending {
    #[default]
    Free,
    /// An operation was refused, and so is every other until any would be accepted.
    Starved,
    /// Answers to the peer's gets are in the way too, and it was asked to pause.
    AwaitingPause,
    /// The peer has paused. Its next gets wait for one poll, in which the endpoints have a turn.
    Preferred,
}

impl Connection {
    pub(super) fn new(peer: u64) -> Self {
        Self {
            peer,
            ..Self::default()
        }
    }

    pub(super) fn interest(&self) -> Interest {
        match self.is_blocked {
            true => Interest::ReadWrite,
            false => Interest::Read,
        }
    }

    #[inline]
    pub(super) fn is_starved(&self) -> bool {
        matches!(self.sending, Sending::Starved | Sending::AwaitingPause)
    }

    /// Notes a refusal. The endpoints hear when there is room again.
    pub(super) fn starve(&mut self) {
        if !self.is_starved() {
            self.sending = Sending::Starved;
        }
    }

    /// Whether it takes an operation that completes later.
    #[inline]
    pub(super) fn admits(&self) -> bool {
        self.socket.is_some() && !self.is_starved() && self.session.has_room()
    }

    /// Whether it is known to take an operation of `len` bytes that is over when its call returns.
    #[inline]
    pub(super) fn admits_copy(&self, len: usize) -> bool {
        let end = self.session.output_end();
        (self.admits() && !self.is_blocked)
            && end.is_some_and(|it| self.room.reaches(it + len as u64))
    }

    /// Asks the kernel whether any operation would be accepted.
    pub(super) fn has_room(&mut self) -> bool {
        let (Some(socket), None) = (&self.socket, self.broken) else {
            return false;
        };
        let session = &self.session;
        (session.has_room() && !session.has_output())
            && (self.room.measure(socket.status(), session.written()) || session.is_drained())
    }

    /// Makes the next write hand all of the present output to the kernel.
    #[inline]
    pub(super) fn promise(&mut self) {
        self.promised = self.session.output_end().unwrap_or(0);
    }

    /// Writes what the socket takes, and at least what was promised.
    #[inline]
    pub(super) fn write(&mut self, shared: &mut Shared, settings: &TcpSettings) -> Result<()> {
        let Some(socket) = &self.socket else {
            return Ok(());
        };
        self.session.transmit(socket, shared)?;
        self.room.note_write();
        self.ack_timer.note_write();
        self.owes_ack = false;
        if self.session.written() < self.promised {
            socket.overfill(settings, || {
                self.session.transmit(socket, shared)?;
                Ok(self.session.written() >= self.promised)
            })?;
        }
        Ok(())
    }

    /// Whether [`review`](Self::review) may have anything to do.
    #[inline]
    pub(super) fn needs_review(&self) -> bool {
        self.is_starved() || self.session.has_departing()
    }

    /// Completes the sends that are within the peer's window, and wakes the endpoints if there is
    /// room. Tells whether anything still waits for the window, which no event announces.
    pub(super) fn review(&mut self, shared: &mut Shared) -> bool {
        let (Some(socket), None) = (&self.socket, self.broken) else {
            return false;
        };
        if self.session.has_departing() {
            let end = (self.room).window_end(socket.status(), self.session.written());
            self.session.complete_up_to(end, shared);
        }
        if self.is_starved() && self.has_room() {
            self.sending = match self.sending {
                Sending::AwaitingPause => Sending::Preferred,
                _ => Sending::Free,
            };
            (self.session.endpoints()).for_each(|endpoint| shared.host.writable(endpoint));
        } else if self.sending == Sending::Starved && self.session.ask_for_pause(shared) {
            self.sending = Sending::AwaitingPause;
        }
        let session = &mut self.session;
        let is_starved = matches!(self.sending, Sending::Starved | Sending::AwaitingPause);
        let waits =
            !session.has_output() && (session.has_departing() || is_starved && session.has_room());
        if waits {
            // The answer wakes a worker that sleeps.
            session.ask_for_ack(shared);
        }
        waits
    }

    #[inline]
    pub(super) fn awaits_pause(&self) -> bool {
        self.sending == Sending::AwaitingPause
    }

    /// Whether this poll should leave the socket unread.
    #[inline]
    pub(super) fn skips_read(&mut self) -> bool {
        let skips = self.sending == Sending::Preferred;
        if skips {
            self.sending = Sending::Free;
        }
        skips
    }
}
