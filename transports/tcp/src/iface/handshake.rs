//! From a fresh socket to a peer's one connection.
//!
//! The greetings prove to both sides who is at the other end. Two peers may prove several sockets,
//! by connecting at once or by several routes. The one with the lower identity then chooses, by
//! sending a frame, and until then neither sends any; so there is never a second stream to merge.
//!
//! A socket that the program offers at both ends needs no greetings, and is chosen last.

use std::{collections::hash_map::Entry, os::fd::BorrowedFd, time::Instant};

use ucrux_ucs::sys::Interest;
use ucrux_uct::{Error, Result, SetupError};

use super::{Driver, Token, dial::Route};
use crate::{
    net::Socket,
    session::Stream,
    wire::greeting::{self, BadGreeting, Greeting},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Stage {
    /// This hello is to be sent when the kernel has connected.
    Connecting(Greeting),
    /// The peer's greeting is awaited.
    Greeting,
    /// Both greetings have passed, so the socket can become the peer's connection.
    Proven,
}

pub(super) struct Handshake {
    pub(super) socket: Socket,
    pub(super) stage: Stage,
    /// `None` until an accepted client has presented the secret.
    pub(super) peer: Option<u64>,
    /// The route that this side dialled; `None` for an accepted socket.
    pub(super) route: Option<Route>,
    /// Whether the program offered the socket.
    pub(super) is_adopted: bool,
    pub(super) started: Instant,
    received: [u8; greeting::LEN],
    filled: usize,
}

impl Handshake {
    pub(super) fn new(socket: Socket, stage: Stage) -> Self {
        Self {
            socket,
            stage,
            peer: None,
            route: None,
            is_adopted: false,
            started: Instant::now(),
            received: [0; greeting::LEN],
            filled: 0,
        }
    }

    /// A fresh socket takes a greeting whole, once it is connected.
    pub(super) fn greet(&self, greeting: Greeting) -> Result<bool> {
        match self.socket.write(&greeting.encode())? {
            0 => Ok(false),
            greeting::LEN => Ok(true),
            _ => Err(Error::Io),
        }
    }
}

impl Driver {
    pub(super) fn add_handshake(&mut self, handshake: Handshake) -> std::io::Result<usize> {
        let entry = self.handshakes.vacant_entry();
        let key = entry.key();
        let interest = match handshake.stage {
            Stage::Connecting(_) => Interest::Write,
            Stage::Greeting | Stage::Proven => Interest::Read,
        };
        (self.poller).add(&handshake.socket, Token::Handshake(key).to_bits(), interest)?;
        entry.insert(handshake);
        self.needs_sweep = true;
        self.poll_policy.note_traffic();
        Ok(key)
    }

    pub(super) fn assign_handshake(&mut self, key: usize, peer: u64) {
        self.handshakes[key].peer = Some(peer);
        self.handshakes_by_peer.entry(peer).or_default().push(key);
    }

    /// The handshakes with `peer`, oldest first.
    pub(super) fn handshakes_with(&self, peer: u64) -> impl Iterator<Item = (usize, &Handshake)> {
        let keys = self.handshakes_by_peer.get(&peer).into_iter().flatten();
        keys.map(|&key| (key, &self.handshakes[key]))
    }

    /// Keeps a copy of `socket` as a way to `peer`, unless it has a better one.
    pub(super) fn adopt_socket(
        &mut self,
        socket: BorrowedFd<'_>,
        peer: u64,
    ) -> Result<(), SetupError> {
        let known = self.peers.get(&peer).map(|&key| &self.connections[key]);
        if peer == self.address.identity || known.is_some_and(|it| it.socket.is_some()) {
            return Ok(());
        }
        let failed = |error: std::io::Error| SetupError::os("keep a socket to a peer", error);
        let socket =
            Socket::adopt(socket, &self.domain.settings).map_err(|it| failed(it.into()))?;
        if !(socket.local_address()).is_some_and(|it| self.domain.network.allows(it.ip())) {
            let message = "the socket to the peer takes a device that NET_DEVICES leaves out";
            return Err(SetupError::new(Error::Unreachable, message));
        }
        let mut handshake = Handshake::new(socket, Stage::Proven);
        handshake.is_adopted = true;
        let key = self.add_handshake(handshake).map_err(failed)?;
        self.assign_handshake(key, peer);
        Ok(())
    }

    /// The oldest socket to `peer` that the program offered.
    pub(super) fn adopted(&self, peer: u64) -> Option<(usize, &Handshake)> {
        self.handshakes_with(peer).find(|(_, it)| it.is_adopted)
    }

    /// Closes the adopted sockets that no endpoint waits for.
    pub(super) fn sweep_adopted(&mut self) {
        for key in 0..self.handshakes.capacity() {
            let adopted = self.handshakes.get(key).filter(|it| it.is_adopted);
            if let Some(peer) = adopted.and_then(|it| it.peer)
                && (self.peers.get(&peer)).is_none_or(|&it| self.connections[it].dial.is_none())
            {
                self.remove_handshake(key);
            }
        }
    }

    pub(super) fn remove_handshake(&mut self, key: usize) -> Handshake {
        let handshake = self.handshakes.remove(key);
        self.poller.remove(&handshake.socket);
        match handshake
            .peer
            .map(|peer| self.handshakes_by_peer.entry(peer))
        {
            Some(Entry::Occupied(mut keys)) => {
                keys.get_mut().retain(|other| *other != key);
                if keys.get().is_empty() {
                    keys.remove();
                }
            }
            _ => self.unauthenticated.retain(|&(other, _)| other != key),
        }
        handshake
    }

    /// Takes a handshake as far as it can go now. The key may be stale.
    pub(super) fn continue_handshake(&mut self, key: usize) -> usize {
        if !self.handshakes.contains(key) {
            return 0;
        }
        if let Err(cause) = self.step_handshake(key) {
            self.fail_handshake(key, cause);
        }
        1
    }

    pub(super) fn fail_handshake(&mut self, key: usize, cause: Error) {
        let Handshake {
            peer,
            route,
            started,
            ..
        } = self.remove_handshake(key);
        match peer {
            Some(peer) => self.on_attempt_failed(peer, route, started, cause),
            None => self.counters.strangers_dropped += 1,
        }
    }

    fn step_handshake(&mut self, key: usize) -> Result<()> {
        let handshake = &mut self.handshakes[key];
        match handshake.stage {
            Stage::Connecting(hello) => {
                if let Some(route) = &mut handshake.route {
                    route.note_hello(handshake.started.elapsed());
                }
                if handshake.greet(hello)? {
                    handshake.stage = Stage::Greeting;
                    let token = Token::Handshake(key).to_bits();
                    let watched = self.poller.modify(&handshake.socket, token, Interest::Read);
                    watched.map_err(|_| Error::Io)?;
                }
            }
            Stage::Greeting => {
                let room = &mut handshake.received[handshake.filled..];
                handshake.filled += handshake.socket.read(room)?;
                let greeting = Greeting::decode(&handshake.received[..handshake.filled]);
                if let Some(greeting) = greeting.transpose() {
                    let peer = self.check_greeting(key, greeting)?;
                    self.handshakes[key].stage = Stage::Proven;
                    self.choose_socket(peer);
                }
            }
            Stage::Proven => {
                if handshake.socket.has_input()? {
                    self.establish(key);
                }
            }
        }
        Ok(())
    }

    /// Answers a greeting if that is due, and returns whose it is.
    fn check_greeting(&mut self, key: usize, got: Result<Greeting, BadGreeting>) -> Result<u64> {
        let handshake = &self.handshakes[key];
        let cause = match (handshake.peer, got) {
            (Some(peer), Ok(Greeting::Welcome { identity })) if identity == peer => {
                return Ok(peer);
            }
            (None, Ok(Greeting::Hello { identity, secret })) if secret == self.address.secret => {
                let welcome = Greeting::Welcome {
                    identity: self.address.identity,
                };
                (handshake.socket).set_user_timeout(self.domain.settings.peer_timeout);
                // A peer that has closed since may have left messages behind its hello.
                let _ = handshake.greet(welcome);
                self.unauthenticated.retain(|&(other, _)| other != key);
                self.assign_handshake(key, identity);
                return Ok(identity);
            }
            (Some(_), Ok(Greeting::Exhausted)) => Error::LimitReached,
            (_, Err(BadGreeting::Malformed)) => return Err(Error::Unreachable),
            (_, Err(BadGreeting::Version(mismatch))) => {
                self.counters.version_mismatches += 1;
                // Anybody can cause this, so it must not flood the log.
                if handshake.peer.is_some() || self.counters.version_mismatches.is_power_of_two() {
                    tracing::warn!("{mismatch}");
                }
                Error::VersionMismatch
            }
            (_, Ok(_)) => Error::Unreachable,
        };
        if handshake.peer.is_none() {
            let _ = handshake.greet(Greeting::Refusal);
        }
        Err(cause)
    }

    /// Chooses among the proven sockets to `peer`, if there are any and the choice is this side's.
    pub(super) fn choose_socket(&mut self, peer: u64) {
        let own = self.address.identity;
        // An interface that connects to itself chooses at the connecting end.
        let choice = self.handshakes_with(peer).find(|(_, handshake)| {
            (handshake.stage == Stage::Proven && !handshake.is_adopted)
                && (own < peer || own == peer && handshake.route.is_some())
        });
        let Some((key, _)) = choice else {
            return;
        };
        match self.peers.get(&peer) {
            // The peer has a connection already, so either it will drop the new socket or it has
            // lost the old one. A ping on the old one finds out which.
            Some(&old) if self.connections[old].socket.is_some() => self.probe(old),
            _ => self.establish(key),
        }
    }

    /// Makes a handshake's socket the connection to its peer.
    pub(super) fn establish(&mut self, handshake: usize) {
        let Handshake {
            socket,
            peer: Some(peer),
            route,
            ..
        } = self.remove_handshake(handshake)
        else {
            return;
        };
        let key = match self.peers.get(&peer).copied() {
            _ if peer == self.address.identity && route.is_none() => self.add_connection(peer),
            Some(dialing) if self.connections[dialing].socket.is_none() => dialing,
            old => {
                old.into_iter().for_each(|old| self.probe(old));
                let key = self.add_connection(peer);
                self.peers.insert(peer, key);
                key
            }
        };
        if self.connections[key].dial.take().is_some() {
            self.abandon_attempts(peer);
        }
        if route.is_some_and(|route| route.path.candidate.is_detour) && !self.may_take_detour() {
            return self.end_connection(key, Error::Unsupported);
        }
        let connection = &mut self.connections[key];
        socket.prepare_for_traffic();
        connection.socket = Some(socket);
        connection
            .session
            .endpoints()
            .for_each(|it| self.shared.host.connected(it));
        self.watch_socket(key);
        if self.connections.contains(key) {
            self.probe(key);
        }
    }
}
