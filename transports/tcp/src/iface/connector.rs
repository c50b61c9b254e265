//! Making connections: accepting callers, dialling peers, and turning a handshake into a connection.

use std::{
    io,
    os::fd::BorrowedFd,
    task::Poll,
    time::{Duration, Instant},
};

use rustix::io::Errno;
use ucrux_ucs::sys::{Poller, random_secret};
use ucrux_uct::{Error, Result, Routing, SetupError, transport::EndpointId};

use super::{
    acceptor::Acceptor,
    connection::Connection,
    dial::{Dial, Due, WARN_AFTER},
    handshake::{Handshake, Handshakes, Stage, Step},
    traffic::Traffic,
};
use crate::{
    Domain,
    net::{Listener, Path, Socket},
    wire::{address::IfaceAddress, greeting::Greeting},
};

/// The most sockets that may be waiting to present the secret. A newer one displaces the oldest.
const MAX_UNAUTHENTICATED: usize = 128;
/// How long a caller has to present it, unless `TCP_PEER_TIMEOUT` is shorter.
const HELLO_TIMEOUT: Duration = Duration::from_secs(10);
/// The most connections to take in one poll.
const BATCH: usize = 64;

pub(super) struct Connector {
    pub(super) domain: Domain,
    pub(super) address: IfaceAddress,
    pub(super) acceptor: Acceptor,
    pub(super) handshakes: Handshakes,
    pub(super) strangers_dropped: u64,
    /// How many dials have gone unanswered for long.
    silent_dials: u64,
}

impl Connector {
    pub(super) fn open(domain: Domain, poller: &Poller) -> Result<Self, SetupError> {
        let listener = Listener::open(&domain.network, &domain.settings)?;
        Ok(Self {
            address: IfaceAddress {
                identity: random_secret()?,
                secret: random_secret()?,
                stack: domain.network.stack,
                candidates: domain.network.candidates(listener.port),
            },
            acceptor: Acceptor::new(listener, poller)?,
            domain,
            handshakes: Handshakes::default(),
            strangers_dropped: 0,
            silent_dials: 0,
        })
    }

    pub(super) fn accept(&mut self, traffic: &mut Traffic) -> usize {
        for accepted in 0..BATCH {
            let socket = match self.acceptor.accept() {
                Ok(socket) => socket,
                // The kernel reports the limit before it looks whether anybody is waiting.
                Err(error @ (Errno::MFILE | Errno::NFILE | Errno::NOMEM | Errno::NOBUFS))
                    if accepted == 0 =>
                {
                    self.make_room(traffic, error);
                    return 1;
                }
                Err(_) => return accepted,
            };
            if let Ok(key) = self.add_handshake(traffic, Handshake::new(socket, Stage::Greeting)) {
                self.continue_handshake(traffic, key);
            }
            if self.handshakes.unauthenticated.len() > MAX_UNAUTHENTICATED {
                self.drop_oldest_unauthenticated(traffic);
            }
        }
        BATCH
    }

    /// Frees a descriptor by dropping an unauthenticated client. If there is none, accepting stops
    /// until a later sweep.
    #[cold]
    fn make_room(&mut self, traffic: &mut Traffic, error: Errno) {
        if !self.handshakes.unauthenticated.is_empty() {
            return self.drop_oldest_unauthenticated(traffic);
        }
        self.acceptor.rest(error, &traffic.poller);
        traffic.needs_sweep = true;
    }

    fn drop_oldest_unauthenticated(&mut self, traffic: &mut Traffic) {
        if let Some(&(key, _)) = self.handshakes.unauthenticated.front() {
            self.fail_handshake(traffic, key, Error::TimedOut);
        }
    }

    /// Drops the unauthenticated clients that have timed out, and tries to accept again. Returns
    /// whether a later sweep is needed.
    pub(super) fn sweep_listener(&mut self, traffic: &mut Traffic, now: Instant) -> bool {
        let timeout = self.domain.settings.peer_timeout.min(HELLO_TIMEOUT);
        while (self.handshakes.unauthenticated.front()).is_some_and(|it| now >= it.1 + timeout) {
            self.drop_oldest_unauthenticated(traffic);
        }
        !self.acceptor.resume(&traffic.poller) || !self.handshakes.unauthenticated.is_empty()
    }

    pub(super) fn connect_endpoint(
        &mut self,
        traffic: &mut Traffic,
        endpoint: EndpointId,
        peer: &IfaceAddress,
        routing: Routing,
    ) -> Result<Poll<()>, SetupError> {
        let known = traffic.peers.get(&peer.identity).copied();
        let key = known.map_or_else(|| self.prepare_dial(traffic, peer, routing), Ok)?;
        let connection = &mut traffic.connections[key];
        if let Some(dial) = connection
            .dial
            .as_mut()
            .filter(|it| routing == Routing::Any && it.routing != routing)
        {
            let paths = self.domain.network.paths_to(peer, routing)?;
            dial.add_paths(paths);
            (dial.routing, traffic.needs_sweep) = (routing, true);
        }
        connection.session.attach(endpoint);
        traffic.endpoints.insert(endpoint, key);
        if let Some(socket) = &connection.socket {
            connection.lingering.restore(socket);
            return Ok(Poll::Ready(()));
        }
        if known.is_none()
            && let Err(error) = self.try_next_route(traffic, key)
        {
            traffic.connections[key]
                .session
                .detach(endpoint, Error::Canceled, &traffic.shared);
            traffic.endpoints.remove(endpoint);
            self.end_connection(traffic, key, error.kind());
            return Err(error);
        }
        Ok(Poll::Pending)
    }

    fn prepare_dial(
        &mut self,
        traffic: &mut Traffic,
        peer: &IfaceAddress,
        routing: Routing,
    ) -> Result<usize, SetupError> {
        let paths = match self.domain.network.paths_to(peer, routing) {
            Err(_) if self.handshakes.adopted(peer.identity).is_some() => Vec::new(),
            paths => paths?,
        };
        // This host answers its own calls, unless the peer's queue of callers is full.
        let is_local = peer.stack == self.address.stack;
        let is_home = |it: &Path| self.domain.network.owns(it.candidate.socket.ip());
        let timeout =
            (self.domain.dial_timeout).filter(|_| !(is_local && paths.iter().any(is_home)));
        let key = traffic.add_connection(peer.identity);
        traffic.connections[key].dial = Some(Box::new(Dial::new(peer, paths, routing, timeout)));
        traffic.peers.insert(peer.identity, key);
        Ok(key)
    }

    /// Does what time has made due on a connection, if it is being made. Tells whether a later sweep
    /// is needed.
    pub(super) fn sweep_dial(&mut self, traffic: &mut Traffic, key: usize, now: Instant) -> bool {
        let Some(Connection {
            dial: Some(dial),
            peer,
            ..
        }) = traffic.connections.get_mut(key)
        else {
            return false;
        };
        let (own, peer) = (self.address.identity, *peer);
        if let Some(why) = dial.take_warning(&self.handshakes, now) {
            self.silent_dials += 1;
            // A blocked port silences every peer at once.
            if self.silent_dials.is_power_of_two() {
                tracing::warn!(
                    "still connecting after {WARN_AFTER:?}: {why} ({} such peers so far)",
                    self.silent_dials
                );
            }
        }
        let waits = dial.has_timers(own, &self.handshakes);
        match dial.due(own, &self.handshakes, now) {
            None => {}
            Some(Due::NextRoute) => self.continue_dial(traffic, key),
            Some(_) if self.catch_up(traffic, peer) => {}
            Some(Due::Adopt(adopted)) => self.establish(traffic, adopted),
            Some(Due::GiveUp(silent)) => self.fail_handshake(traffic, silent, Error::TimedOut),
        }
        waits
    }

    /// Looks at the handshakes with `peer`, which may have got on while this side made no calls.
    /// Tells whether any had.
    fn catch_up(&mut self, traffic: &mut Traffic, peer: u64) -> bool {
        let stages = |handshakes: &Handshakes| -> Vec<_> {
            (handshakes.with(peer).map(|(key, it)| (key, it.stage))).collect()
        };
        let before = stages(&self.handshakes);
        self.accept(traffic);
        before
            .iter()
            .for_each(|&(key, _)| _ = self.continue_handshake(traffic, key));
        stages(&self.handshakes) != before
    }

    /// Dials the next route, and ends the connection if none is left.
    fn continue_dial(&mut self, traffic: &mut Traffic, key: usize) {
        if let Err(error) = self.try_next_route(traffic, key) {
            tracing::warn!("{error}");
            self.end_connection(traffic, key, error.kind());
        }
    }

    /// Fails if a local limit prevents dialling, and no other handshake with the peer is under way.
    fn try_next_route(&mut self, traffic: &mut Traffic, key: usize) -> Result<(), SetupError> {
        let peer = traffic.connections[key].peer;
        while let Some(dial) = &mut traffic.connections[key].dial {
            let is_last_attempt = self.handshakes.with(peer).next().is_none();
            let Some(route) = dial.next_route() else {
                if is_last_attempt {
                    let cause = dial.cause;
                    if let Some(why) = dial.explain(&self.handshakes) {
                        for endpoint in traffic.connections[key].session.endpoints() {
                            traffic.shared.host.explain(endpoint, why.clone());
                        }
                    }
                    self.end_connection(traffic, key, cause);
                }
                break;
            };
            let hello = Greeting::Hello {
                identity: self.address.identity,
                secret: dial.secret,
            };
            let (to, device) = (
                route.path.candidate.socket,
                self.domain.network.device_of(route.path),
            );
            let socket = Socket::dial(to, device, &self.domain.settings).map_err(Into::into);
            let handshake = socket.map(|socket| Handshake::new(socket, Stage::Connecting(hello)));
            match handshake.and_then(|handshake| self.add_handshake(traffic, handshake)) {
                Ok(attempt) => {
                    self.handshakes.all[attempt].route = Some(route);
                    self.handshakes.assign(attempt, peer);
                    self.continue_handshake(traffic, attempt);
                    break;
                }
                Err(error) => {
                    if let Some(dial) = &mut traffic.connections[key].dial {
                        dial.note_error(to, &error);
                    }
                    let error = SetupError::os(format_args!("connect to {to}"), error);
                    if error.kind() != Error::Io && is_last_attempt {
                        return Err(error);
                    }
                    tracing::debug!("{error}");
                }
            }
        }
        Ok(())
    }

    /// Keeps a copy of `socket` as a way to `peer`, unless it has a better one.
    pub(super) fn adopt_socket(
        &mut self,
        traffic: &mut Traffic,
        socket: BorrowedFd<'_>,
        peer: u64,
    ) -> Result<(), SetupError> {
        let known = traffic
            .peers
            .get(&peer)
            .map(|&key| &traffic.connections[key]);
        if peer == self.address.identity || known.is_some_and(|it| it.socket.is_some()) {
            return Ok(());
        }
        let failed = |error: io::Error| SetupError::os("keep a socket to a peer", error);
        let socket =
            Socket::adopt(socket, &self.domain.settings).map_err(|it| failed(it.into()))?;
        if !(socket.local_address()).is_some_and(|it| self.domain.network.allows(it.ip())) {
            let message = "the socket to the peer takes a device that NET_DEVICES leaves out";
            return Err(SetupError::new(Error::Unreachable, message));
        }
        let mut handshake = Handshake::new(socket, Stage::Proven);
        handshake.is_adopted = true;
        let key = self.add_handshake(traffic, handshake).map_err(failed)?;
        self.handshakes.assign(key, peer);
        Ok(())
    }

    /// Closes the adopted sockets that no endpoint waits for.
    pub(super) fn sweep_adopted(&mut self, traffic: &mut Traffic) {
        for key in 0..self.handshakes.all.capacity() {
            let adopted = self.handshakes.all.get(key).filter(|it| it.is_adopted);
            if let Some(peer) = adopted.and_then(|it| it.peer)
                && (traffic.peers.get(&peer))
                    .is_none_or(|&it| traffic.connections[it].dial.is_none())
            {
                self.handshakes.remove(key, &traffic.poller);
            }
        }
    }

    fn add_handshake(&mut self, traffic: &mut Traffic, handshake: Handshake) -> io::Result<usize> {
        let key = self.handshakes.add(handshake, &traffic.poller)?;
        traffic.needs_sweep = true;
        traffic.poll_policy.note_traffic();
        Ok(key)
    }

    /// Takes a handshake as far as it can go now. The key may be stale.
    pub(super) fn continue_handshake(&mut self, traffic: &mut Traffic, key: usize) -> usize {
        if !self.handshakes.all.contains(key) {
            return 0;
        }
        let (own, settings) = (&self.address, &self.domain.settings);
        match self.handshakes.step(key, own, settings, &traffic.poller) {
            Ok(Step::Waiting) => {}
            Ok(Step::Proven { peer }) => self.choose_socket(traffic, peer),
            Ok(Step::Chosen) => self.establish(traffic, key),
            Err(cause) => self.fail_handshake(traffic, key, cause),
        }
        1
    }

    fn fail_handshake(&mut self, traffic: &mut Traffic, key: usize, cause: Error) {
        let Handshake {
            peer,
            route,
            started,
            ..
        } = self.handshakes.remove(key, &traffic.poller);
        let Some(peer) = peer else {
            self.strangers_dropped += 1;
            return;
        };
        if let Some(&key) = traffic.peers.get(&peer)
            && let Some(dial) = &mut traffic.connections[key].dial
        {
            if let Some(route) = route {
                let timeout = self.domain.settings.peer_timeout;
                dial.note_failure(route, cause, started.elapsed(), timeout);
            }
            self.continue_dial(traffic, key);
        }
    }

    /// Chooses among the proven sockets to `peer`, if there are any and the choice is this side's.
    fn choose_socket(&mut self, traffic: &mut Traffic, peer: u64) {
        let Some(key) = self.handshakes.choice(self.address.identity, peer) else {
            return;
        };
        match traffic.peers.get(&peer) {
            // The peer has a connection already, so either it will drop the new socket or it has
            // lost the old one. A ping on the old one finds out which.
            Some(&old) if traffic.connections[old].socket.is_some() => traffic.probe(old),
            _ => self.establish(traffic, key),
        }
    }

    /// Makes a handshake's socket the connection to its peer.
    fn establish(&mut self, traffic: &mut Traffic, handshake: usize) {
        let Handshake {
            socket,
            peer: Some(peer),
            route,
            ..
        } = self.handshakes.remove(handshake, &traffic.poller)
        else {
            return;
        };
        let key = match traffic.peers.get(&peer).copied() {
            _ if peer == self.address.identity && route.is_none() => traffic.add_connection(peer),
            Some(dialing) if traffic.connections[dialing].socket.is_none() => dialing,
            old => {
                old.into_iter().for_each(|old| traffic.probe(old));
                let key = traffic.add_connection(peer);
                traffic.peers.insert(peer, key);
                key
            }
        };
        if traffic.connections[key].dial.take().is_some() {
            self.abandon_attempts(traffic, peer);
        }
        if route.is_some_and(|route| route.path.candidate.is_detour) && !self.may_take_detour() {
            return self.end_connection(traffic, key, Error::Unsupported);
        }
        let connection = &mut traffic.connections[key];
        socket.prepare_for_traffic(&self.domain.settings);
        connection.socket = Some(socket);
        connection
            .session
            .endpoints()
            .for_each(|it| traffic.shared.host.connected(it));
        traffic.watch_socket(key);
        if traffic.connections.contains(key) {
            traffic.probe(key);
        }
        self.fill_vacancies(traffic);
    }

    /// Closes this side's other sockets to a peer that it now has a connection to.
    fn abandon_attempts(&mut self, traffic: &mut Traffic, peer: u64) {
        let attempts = self
            .handshakes
            .with(peer)
            .filter(|(_, it)| it.route.is_some() || it.is_adopted);
        for key in attempts.map(|(key, _)| key).collect::<Vec<_>>() {
            self.handshakes.remove(key, &traffic.poller);
        }
    }

    fn may_take_detour(&self) -> bool {
        let reason = "a tcp peer did not answer on the device that it opened, and was reached \
                      through another; open it on a device that its peers can reach";
        let allowed = self.domain.setup.fall_back(reason);
        allowed
            .inspect_err(|error| tracing::warn!("{error}"))
            .is_ok()
    }

    fn end_connection(&mut self, traffic: &mut Traffic, key: usize, cause: Error) {
        traffic.end_connection(key, cause);
        self.fill_vacancies(traffic);
    }

    /// Call it after anything that may have ended a connection.
    #[inline]
    pub(super) fn fill_vacancies(&mut self, traffic: &mut Traffic) {
        while let Some(peer) = traffic.vacated.pop() {
            self.choose_socket(traffic, peer);
        }
    }
}
