//! Moving the bytes of established connections.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

use ucrux_ucs::sys::Interest;
use ucrux_uct::{
    Error, Result,
    transport::{EndpointId, Inbox},
};

use super::{Connection, Driver, Token};
use crate::{
    net::Socket,
    session::{Session, Shared},
};

/// This many operations between two progress calls make a burst. An operation within `BURST_GAP`
/// after it is buffered, not written at once, so a streaming sender pays one write for each
/// progress call instead of two.
const BURST: u64 = 4;
const BURST_GAP: Duration = Duration::from_micros(20);

/// A socket that polls as writable takes twice this much, at the kernel's smallest usual size.
const HEADROOM: usize = 8 << 10;
/// What the kernel charges for a write, beside its bytes.
const WRITE_COST: usize = 1 << 10;

impl Connection {
    /// Whether the socket would take all of the output, and a short message more.
    pub(super) fn has_headroom(&mut self) -> bool {
        let waiting = self.session.output_len();
        if self.written + waiting >= HEADROOM {
            if waiting >= HEADROOM || !self.socket.as_ref().is_some_and(Socket::is_writable) {
                return false;
            }
            self.written = 0;
        }
        !self.is_blocked
    }

    fn interest(&self) -> Interest {
        match self.is_blocked {
            true => Interest::ReadWrite,
            false => Interest::Read,
        }
    }
}

impl Driver {
    /// Gives an operation to the endpoint's session, if that has room, and applies the gathering
    /// rule: a lone one is written at once, and others wait for a full write or for progress.
    #[inline(always)]
    pub(super) fn submit<T>(
        &mut self,
        endpoint: EndpointId,
        operation: impl FnOnce(&mut Session, &mut Shared) -> Result<T>,
    ) -> Result<T> {
        let key = self.endpoints[endpoint];
        let connection = &mut self.connections[key];
        if !connection.session.admits() {
            return Err(Error::NoResource);
        }
        let outcome = operation(&mut connection.session, &mut self.shared);
        connection.operations += 1;
        let is_full = connection.session.has_full_write();
        if !connection.is_due || is_full {
            let is_lone = !connection.is_due && !self.is_deferring && !self.continues_burst(key);
            self.make_due(key);
            if is_lone || is_full {
                self.transmit(key);
            }
        }
        outcome
    }

    fn continues_burst(&mut self, key: usize) -> bool {
        let burst = self.burst.take_if(|(bursting, _)| *bursting == key);
        burst.is_some_and(|(_, written)| written.elapsed() < BURST_GAP)
    }

    #[inline]
    pub(super) fn make_due(&mut self, key: usize) {
        if !std::mem::replace(&mut self.connections[key].is_due, true) {
            self.due.push(key);
        }
    }

    #[inline]
    pub(super) fn transmit_due(&mut self) {
        while let Some(key) = self.due.pop() {
            self.transmit(key);
            let connection = &mut self.connections[key];
            connection.is_due = false;
            if std::mem::take(&mut connection.operations) >= BURST {
                self.burst = Some((key, Instant::now()));
            }
        }
    }

    /// Writes a connection's output, unless its socket is known to be full.
    #[inline]
    pub(super) fn transmit(&mut self, key: usize) {
        if !self.connections[key].is_blocked {
            self.write(key);
        }
    }

    /// Tells whether the output is all gone.
    pub(super) fn write(&mut self, key: usize) -> bool {
        let connection = &mut self.connections[key];
        let (Some(socket), None) = (&connection.socket, connection.broken) else {
            return false;
        };
        if connection.session.has_output() {
            self.counters.writes += 1;
            connection.written += connection.session.output_len() + WRITE_COST;
            self.poll_policy.note_traffic();
            self.needs_sweep = true;
            connection.ack_timer.note_write();
        }
        let mut outcome = connection.session.transmit(socket, &mut self.shared);
        let is_blocked = connection.session.has_output();
        let was_blocked = std::mem::replace(&mut connection.is_blocked, is_blocked);
        if is_blocked != was_blocked && self.poll_policy.hot != Some(key) {
            let (token, interest) = (Token::Connection(key).to_bits(), connection.interest());
            let watched = self.poller.modify(socket, token, interest);
            outcome = outcome.and(watched.map_err(|_| Error::Io));
        }
        if let Err(cause) = outcome {
            connection.broken = Some(cause);
            socket.shut_down();
        }
        !is_blocked
    }

    #[inline(never)]
    pub(super) fn poll_sockets(&mut self, inbox: &mut Inbox) -> usize {
        let sockets = self.connections.len() + self.handshakes.len();
        self.polls += 1;
        let mut work = 0;
        for _ in 0..self.backlog.len() {
            if let Some(key) = self.backlog.pop_front_if(|_| inbox.room() > 0) {
                work += self.read(key, inbox);
            }
        }
        if let Some(key) = self.poll_policy.hot {
            let is_blocked = self.connections[key].is_blocked;
            work += self.serve(key, true, is_blocked, inbox);
        }
        if self.poll_policy.asks_epoll(sockets) {
            work += self.poll_all(inbox);
        }
        if work > 0 {
            self.poll_policy.note_traffic();
        }
        work
    }

    #[inline(never)]
    fn poll_all(&mut self, inbox: &mut Inbox) -> usize {
        let ready = self.poller.ready();
        ready
            .map(|ready| match Token::from_bits(ready.token) {
                Token::Listener => self.accept(),
                Token::Handshake(key) => self.continue_handshake(key),
                Token::Connection(key) => self.serve(key, ready.readable, ready.writable, inbox),
            })
            .sum()
    }

    /// The key may be stale, and then name no connection or a newer one.
    #[inline]
    fn serve(&mut self, key: usize, readable: bool, writable: bool, inbox: &mut Inbox) -> usize {
        let Some(connection) = self.connections.get(key) else {
            return 0;
        };
        // A connection with a backlog is read from `self.backlog`, in its turn.
        let readable = readable && !connection.session.has_backlog();
        let mut work = usize::from(writable && self.write(key));
        if readable {
            work += self.read(key, inbox);
        }
        work
    }

    #[inline]
    fn read(&mut self, key: usize, inbox: &mut Inbox) -> usize {
        let connection = &mut self.connections[key];
        let Some(socket) = &connection.socket else {
            return 0;
        };
        if std::mem::replace(&mut connection.read_in, self.polls) == self.polls {
            return 0;
        }
        let room = inbox.room();
        // SAFETY: a connection is read once in a poll, and buffers are recycled only at the start
        // of a poll and in `finish_poll`.
        match unsafe { connection.session.receive(socket, inbox, &mut self.shared) } {
            Ok(false) => return 0,
            Ok(true) => {
                if connection.session.has_backlog() {
                    self.backlog.push_back(key);
                }
                if connection.session.has_output() {
                    self.make_due(key);
                }
                let hot = self.poll_policy.note_read(key);
                if hot != self.poll_policy.hot {
                    self.set_hot(hot);
                }
            }
            Err(Error::ConnectionReset) => {
                let cause = connection.broken.unwrap_or(Error::ConnectionReset);
                self.end_connection(key, cause);
            }
            Err(cause) => self.end_connection(key, cause),
        }
        // uct counts each delivered message as work, so only a read that delivered none counts
        // here.
        usize::from(inbox.room() == room)
    }

    #[cold]
    pub(super) fn set_hot(&mut self, hot: Option<usize>) {
        let cooled = std::mem::replace(&mut self.poll_policy.hot, hot);
        if let Some(socket) = hot.and_then(|key| self.connections[key].socket.as_ref()) {
            self.poller.remove(socket);
        }
        if let Some(key) = cooled {
            self.watch_socket(key);
        }
    }

    /// Adds a connection's socket to the poller. If that fails, so does the connection.
    pub(super) fn watch_socket(&mut self, key: usize) {
        let connection = &self.connections[key];
        let (token, interest) = (Token::Connection(key).to_bits(), connection.interest());
        if let Some(socket) = &connection.socket
            && self.poller.add(socket, token, interest).is_err()
        {
            self.end_connection(key, Error::LimitReached);
        }
    }

    /// Sends a ping, which a dead peer's kernel answers with a reset.
    pub(super) fn probe(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        if connection.socket.is_some() {
            connection.session.ping(&mut self.shared);
            self.transmit(key);
        }
    }
}
