//! Moving the bytes of an interface's connections.
//!
//! An operation that is over when its call returns is written in that call. Only those whose
//! completions are open, here or in the caller, are gathered.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use slab::Slab;
use smallvec::SmallVec;
use ucrux_ucs::sys::Poller;
use ucrux_uct::{
    Error, Result,
    transport::{EndpointId, EndpointMap, Inbox},
};

use super::{Token, agenda::Agenda, connection::Connection, poll_policy::PollPolicy};
use crate::{
    session::{Session, Shared},
    settings::TcpSettings,
};

/// This many operations between two progress calls make a burst. An operation within `BURST_GAP`
/// after it is gathered too, so a streaming sender pays one write for each progress call instead of
/// two.
const BURST: u64 = 4;
const BURST_GAP: Duration = Duration::from_micros(20);

pub(crate) struct Traffic {
    pub(crate) shared: Shared,
    settings: TcpSettings,
    pub(super) poller: Poller,
    pub(super) connections: Slab<Connection>,
    pub(super) endpoints: EndpointMap<usize>,
    /// The connection that a new endpoint to each identity would use.
    pub(super) peers: HashMap<u64, usize>,
    /// The peers that have just lost that connection. A proven socket may be waiting for its place.
    pub(super) vacated: SmallVec<[u64; 4]>,
    pub(super) agenda: Agenda,
    /// A progress call is under way, and will write at its end.
    pub(super) is_deferring: bool,
    /// The connection that last had a burst, and when a progress call wrote that.
    burst: Option<(usize, Instant)>,
    polls: u64,
    pub(super) poll_policy: PollPolicy,
    /// Something may need a timer.
    pub(super) needs_sweep: bool,
    pub(super) writes: u64,
}

impl Traffic {
    pub(super) fn new(shared: Shared, settings: TcpSettings, poller: Poller) -> Self {
        Self {
            shared,
            settings,
            poller,
            connections: Slab::new(),
            endpoints: EndpointMap::default(),
            peers: HashMap::new(),
            vacated: SmallVec::new(),
            agenda: Agenda::default(),
            is_deferring: false,
            burst: None,
            polls: 0,
            poll_policy: PollPolicy::default(),
            needs_sweep: false,
            writes: 0,
        }
    }

    /// The connection of an open endpoint.
    pub(super) fn connection_of(&self, endpoint: EndpointId) -> &Connection {
        &self.connections[self.endpoints[endpoint]]
    }

    pub(super) fn add_connection(&mut self, peer: u64) -> usize {
        let key = self.connections.insert(Connection::new(peer));
        self.agenda
            .lists()
            .into_iter()
            .for_each(|it| it.reserve(key));
        key
    }

    /// Closes a connection, and ends its endpoints.
    #[cold]
    pub(super) fn end_connection(&mut self, key: usize, cause: Error) {
        let connection = self.connections.remove(key);
        let peer = connection.peer;
        if let Some(socket) = &connection.socket {
            self.poller.remove(socket);
            if cause != Error::PeerClosed {
                socket.abort();
            }
        }
        self.poll_policy.forget(key);
        self.agenda
            .lists()
            .into_iter()
            .for_each(|it| it.remove(key));
        connection.input.abandon(&mut self.shared.buffers);
        connection.session.end(cause, &mut self.shared);
        if self.peers.get(&peer) == Some(&key) {
            self.peers.remove(&peer);
            self.vacated.push(peer);
        }
    }

    /// Gives the endpoint's session an operation that completes later.
    #[inline(always)]
    pub(super) fn submit<T>(
        &mut self,
        endpoint: EndpointId,
        operation: impl FnOnce(&mut Session, &mut Shared) -> Result<T>,
    ) -> Result<T> {
        let key = self.endpoints[endpoint];
        let connection = &mut self.connections[key];
        if !connection.admits() {
            self.refuse(key);
            return Err(Error::NoResource);
        }
        let outcome = operation(&mut connection.session, &mut self.shared);
        self.gather(key);
        outcome
    }

    /// Gives the endpoint's session an operation of up to `len` bytes that has no completion.
    #[inline(always)]
    pub(super) fn submit_copy<T>(
        &mut self,
        endpoint: EndpointId,
        len: usize,
        operation: impl FnOnce(&mut Session, &mut Shared) -> Result<T>,
    ) -> Result<T> {
        let key = self.endpoints[endpoint];
        if !self.admits_copy(key, len) {
            return Err(Error::NoResource);
        }
        let connection = &mut self.connections[key];
        let outcome = operation(&mut connection.session, &mut self.shared);
        connection.promise();
        if !self.shared.host.may_gather() {
            self.write_through(key);
        } else if self.gather(key) {
            self.shared.host.gathered();
        }
        outcome
    }

    /// After a no, the endpoints hear when that changes.
    #[inline]
    pub(super) fn admits_copy(&mut self, key: usize, len: usize) -> bool {
        self.connections[key].admits_copy(len) || self.find_room(key)
    }

    #[cold]
    fn find_room(&mut self, key: usize) -> bool {
        if self.connections[key].is_starved() {
            return false;
        }
        self.transmit(key);
        let has_room = self.connections[key].has_room();
        if !has_room {
            self.refuse(key);
        }
        has_room
    }

    #[cold]
    fn refuse(&mut self, key: usize) {
        self.connections[key].starve();
        self.agenda.due.insert(key);
    }

    #[inline]
    fn write_through(&mut self, key: usize) {
        self.write(key);
        let connection = &mut self.connections[key];
        if let (Some(socket), true) = (&connection.socket, self.settings.nodelay)
            && connection.nagle.note_write(self.polls, socket)
        {
            self.agenda.streaming.insert(key);
        }
        if connection.needs_review() {
            self.review(key);
        }
    }

    /// Writes a lone operation at once, and leaves others for a full write or for progress. Tells
    /// whether it left this one.
    #[inline]
    fn gather(&mut self, key: usize) -> bool {
        let is_lone =
            self.agenda.due.insert(key) && !self.is_deferring && !self.continues_burst(key);
        let connection = &mut self.connections[key];
        connection.operations += 1;
        let writes = is_lone || connection.session.has_full_write();
        if writes {
            self.transmit(key);
        }
        !writes
    }

    fn continues_burst(&mut self, key: usize) -> bool {
        let burst = self.burst.take_if(|(bursting, _)| *bursting == key);
        burst.is_some_and(|(_, written)| written.elapsed() < BURST_GAP)
    }

    #[inline]
    pub(super) fn transmit_due(&mut self) {
        while let Some(key) = self.agenda.due.pop() {
            self.transmit(key);
            if std::mem::take(&mut self.connections[key].operations) >= BURST {
                self.burst = Some((key, Instant::now()));
            }
        }
    }

    /// Sends what the kernel holds of the streams that are over, or of `all`.
    pub(super) fn end_streams(&mut self, all: bool) {
        for _ in 0..self.agenda.streaming.len() {
            let Some(key) = self.agenda.streaming.pop() else {
                return;
            };
            let connection = &mut self.connections[key];
            if !all && connection.nagle.is_on() && connection.nagle.continues_after(self.polls) {
                self.agenda.streaming.insert(key);
            } else if let Some(socket) = &connection.socket {
                connection.nagle.turn_off(socket);
            }
        }
    }

    /// Sends a connection's output, unless its socket is known to be full.
    #[inline]
    pub(super) fn transmit(&mut self, key: usize) {
        if !self.connections[key].is_blocked {
            self.write_and_push(key);
        }
        if self.connections[key].needs_review() {
            self.review(key);
        }
    }

    /// Like [`write`](Self::write), and the kernel holds nothing back.
    #[inline]
    fn write_and_push(&mut self, key: usize) -> bool {
        let is_gone = self.connections[key].session.has_output() && self.write(key);
        let connection = &mut self.connections[key];
        if let (true, Some(socket)) = (is_gone || connection.is_blocked, &connection.socket) {
            connection.nagle.turn_off(socket);
        }
        is_gone
    }

    /// Tells whether the output is all gone.
    fn write(&mut self, key: usize) -> bool {
        let connection = &mut self.connections[key];
        if connection.broken.is_some() {
            return false;
        }
        let mut outcome = connection.write(&mut self.shared, &self.settings);
        let Some(socket) = &connection.socket else {
            return false;
        };
        self.writes += 1;
        self.poll_policy.note_traffic();
        self.needs_sweep = true;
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

    /// Looks after what waits for room on a connection.
    fn review(&mut self, key: usize) {
        let connection = &mut self.connections[key];
        let had_output = connection.session.has_output();
        if connection.review(&mut self.shared) {
            self.agenda.cramped.insert(key);
            self.needs_sweep = true;
        }
        if !had_output {
            self.write_and_push(key);
        }
    }

    /// Sends the acknowledgements that the kernel is delaying. A peer's kernel may be holding the
    /// end of a stream until then.
    pub(super) fn acknowledge(&mut self) {
        while let Some(key) = self.agenda.unacknowledged.pop() {
            let connection = &mut self.connections[key];
            if let (true, Some(socket)) = (connection.owes_ack, &connection.socket) {
                socket.acknowledge();
            }
        }
    }

    /// Starts a poll, and serves the connections that need no word from epoll.
    #[inline]
    pub(super) fn poll_known(&mut self, inbox: &mut Inbox) -> usize {
        if !self.agenda.streaming.is_empty() {
            self.end_streams(false);
        }
        self.polls += 1;
        if let Some(key) = self.agenda.cramped.pop() {
            self.review(key);
        }
        let mut work = 0;
        for _ in 0..self.agenda.backlog.len() {
            if inbox.room() > 0
                && let Some(key) = self.agenda.backlog.pop()
            {
                work += self.read(key, inbox);
            }
        }
        if let Some(key) = self.poll_policy.hot {
            let is_blocked = self.connections[key].is_blocked;
            work += self.serve(key, true, is_blocked, inbox);
        }
        work
    }

    /// Ends a poll in which `work` things happened.
    #[inline]
    pub(super) fn note_poll(&mut self, work: usize) {
        if work > 0 {
            self.poll_policy.note_traffic();
        } else if self.poll_policy.note_empty_poll() {
            self.acknowledge();
        }
    }

    /// The key may be stale, and then name no connection or a newer one.
    #[inline]
    pub(super) fn serve(
        &mut self,
        key: usize,
        readable: bool,
        writable: bool,
        inbox: &mut Inbox,
    ) -> usize {
        let Some(connection) = self.connections.get(key) else {
            return 0;
        };
        // A connection with a backlog is read from that list, in its turn.
        let readable = readable && !connection.input.has_backlog();
        let mut work = usize::from(writable && self.write_and_push(key));
        let connection = &self.connections[key];
        if writable && connection.needs_review() || connection.awaits_pause() {
            self.review(key);
        }
        if self.connections[key].skips_read() {
            work += 1;
        } else if readable {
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
        let (input, session, room) = (&mut connection.input, &mut connection.session, inbox.room());
        // SAFETY: a connection is read once in a poll, and buffers are recycled only at the start
        // of a poll and in `finish_poll`.
        match unsafe { input.receive(socket, inbox, session, &mut self.shared) } {
            Ok(false) => return 0,
            Ok(true) => {
                if connection.input.has_backlog() {
                    self.agenda.backlog.insert(key);
                }
                if connection.session.has_output() {
                    self.agenda.due.insert(key);
                }
                connection.owes_ack = true;
                self.agenda.unacknowledged.insert(key);
                if connection.needs_review() {
                    self.review(key);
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

    /// Does what time has made due on a connection. Tells whether a later sweep is needed.
    pub(super) fn sweep(&mut self, key: usize, now: Instant) -> bool {
        if self
            .connections
            .get(key)
            .is_some_and(|it| it.needs_review())
        {
            self.review(key);
        }
        let Some(connection) = self.connections.get_mut(key) else {
            return false;
        };
        let Some(socket) = &connection.socket else {
            return false;
        };
        let (session, ack_timer) = (&mut connection.session, &mut connection.ack_timer);
        if session.awaits_only_delivery() && socket.status().unacknowledged() == Some(0) {
            session.on_delivered(&self.shared);
            session
                .endpoints()
                .for_each(|it| self.shared.host.writable(it));
        }
        if ack_timer.is_due(now) {
            if ack_timer.has_expired(socket.status().health(), now, self.settings.peer_timeout) {
                // The connection ends when the input that had already arrived has been read.
                connection.broken.get_or_insert(Error::TimedOut);
                socket.shut_down();
            } else if !ack_timer.is_on() {
                session.trim();
            }
        }
        ack_timer.is_on() || session.awaits_only_delivery()
    }
}
