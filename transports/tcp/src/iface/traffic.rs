//! Moving the bytes of established connections.
#![allow(unsafe_code)]

use ucrux_uct::{Error, transport::Inbox};

use super::{Driver, Token};

impl Driver {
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
    pub(super) fn write(&mut self, key: usize) -> bool {
        let connection = &mut self.connections[key];
        if connection.broken.is_some() {
            return false;
        }
        let mut outcome = connection.write(&mut self.shared, &self.domain.settings);
        let Some(socket) = &connection.socket else {
            return false;
        };
        self.counters.writes += 1;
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
    pub(super) fn review(&mut self, key: usize) {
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

    #[inline(never)]
    pub(super) fn poll_sockets(&mut self, inbox: &mut Inbox) -> usize {
        let sockets = self.connections.len() + self.handshakes.len();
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
        if self.poll_policy.asks_epoll(sockets) {
            work += self.poll_all(inbox);
        }
        if work > 0 {
            self.poll_policy.note_traffic();
        } else if self.poll_policy.note_empty_poll() {
            self.acknowledge();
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
        // A connection with a backlog is read from that list, in its turn.
        let readable = readable && !connection.session.has_backlog();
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
        let room = inbox.room();
        // SAFETY: a connection is read once in a poll, and buffers are recycled only at the start
        // of a poll and in `finish_poll`.
        match unsafe { connection.session.receive(socket, inbox, &mut self.shared) } {
            Ok(false) => return 0,
            Ok(true) => {
                if connection.session.has_backlog() {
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
}
