//! Connecting to a peer. Routes are tried in turn, without waiting long for one that is silent.

use std::{
    collections::{BTreeMap, VecDeque},
    io::ErrorKind,
    net::SocketAddr,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_uct::{Error, Routing, SetupError, transport::EndpointId};

use super::{
    Driver,
    handshake::{Handshake, Stage},
};
use crate::{
    net::{Path, Socket},
    wire::{address::IfaceAddress, greeting::Greeting},
};

/// How long an attempt has before the next one starts beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// How long an adopted socket gives way to one whose other end has answered, but not greeted.
const ADOPTION_DELAY: Duration = Duration::from_secs(3);
/// An attempt that times out sooner than this was told that the host cannot be reached.
const SILENCE: Duration = Duration::from_secs(10);

/// A dial that no host has answered for this long is logged.
const WARN_AFTER: Duration = Duration::from_secs(10);

/// How often a route is dialled again after the peer hung up. A peer does that when our hello is
/// late, which happens if this side does not call progress for a while.
const REDIALS: u8 = 8;
/// After a hello as late as this, a hang-up says nothing about the peer.
const LATE_HELLO: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) path: Path,
    redials: u8,
}

impl Route {
    /// Notes that the hello is being sent `delay` after the call.
    pub(super) fn note_hello(&mut self, delay: Duration) {
        if delay >= LATE_HELLO {
            self.redials = REDIALS;
        }
    }
}

pub(super) struct Dial {
    secret: u64,
    routing: Routing,
    untried: VecDeque<Route>,
    /// Silent routes are given up at this time.
    deadline: Option<Instant>,
    next_attempt: Instant,
    /// `None` once its silence is logged.
    warn_at: Option<Instant>,
    /// What to report if no route works.
    cause: Error,
    /// How the last attempt on each route has failed.
    failures: BTreeMap<SocketAddr, String>,
}

/// What an attempt's failure says about its route.
fn meaning(cause: Error) -> String {
    match cause {
        Error::Unreachable => {
            "refuses the connection: the peer has exited, or a firewall rejects the port".into()
        }
        Error::TimedOut => {
            "does not answer: a firewall drops the port, or a link or the host is down".into()
        }
        cause => format!("fails: {cause}"),
    }
}

impl Driver {
    pub(super) fn connect_endpoint(
        &mut self,
        endpoint: EndpointId,
        peer: &IfaceAddress,
        routing: Routing,
    ) -> Result<Poll<()>, SetupError> {
        let known = self.peers.get(&peer.identity).copied();
        let key = known.map_or_else(|| self.prepare_dial(peer, routing), Ok)?;
        let connection = &mut self.connections[key];
        if let Some(dial) = connection
            .dial
            .as_mut()
            .filter(|it| routing == Routing::Any && it.routing != routing)
        {
            let paths = self.domain.network.paths_to(peer, routing)?;
            dial.untried.extend(paths.into_iter().map(|path| Route {
                path,
                redials: REDIALS,
            }));
            (dial.routing, self.needs_sweep) = (routing, true);
        }
        connection.session.attach(endpoint);
        self.endpoints.insert(endpoint, key);
        if let Some(socket) = &connection.socket {
            connection.lingering.restore(socket);
            self.endpoint_count += 1;
            return Ok(Poll::Ready(()));
        }
        if known.is_none()
            && let Err(error) = self.try_next_route(key)
        {
            self.connections[key]
                .session
                .detach(endpoint, Error::Canceled, &self.shared);
            self.endpoints.remove(endpoint);
            self.end_connection(key, error.kind());
            return Err(error);
        }
        self.endpoint_count += 1;
        Ok(Poll::Pending)
    }

    fn prepare_dial(&mut self, peer: &IfaceAddress, routing: Routing) -> Result<usize, SetupError> {
        let paths = match self.domain.network.paths_to(peer, routing) {
            Err(_) if self.adopted(peer.identity).is_some() => Vec::new(),
            paths => paths?,
        };
        let (now, redials) = (Instant::now(), REDIALS);
        // This host answers its own calls, unless the peer's queue of callers is full.
        let is_local = peer.stack == self.address.stack;
        let is_home = |it: &Path| self.domain.network.owns(it.candidate.socket.ip());
        let timeout =
            (self.domain.dial_timeout).filter(|_| !(is_local && paths.iter().any(is_home)));
        let key = self.add_connection(peer.identity);
        self.connections[key].dial = Some(Box::new(Dial {
            secret: peer.secret,
            routing,
            untried: (paths.into_iter().map(|path| Route { path, redials })).collect(),
            deadline: timeout.and_then(|timeout| now.checked_add(timeout)),
            next_attempt: now,
            warn_at: Some(now + WARN_AFTER),
            cause: Error::Unreachable,
            failures: BTreeMap::new(),
        }));
        self.peers.insert(peer.identity, key);
        Ok(key)
    }

    /// Does what time has made due on a connection that is being made. Tells whether a later sweep
    /// is needed.
    pub(super) fn sweep_dial(&mut self, key: usize, now: Instant) -> bool {
        let connection = &self.connections[key];
        let (peer, Some(dial)) = (connection.peer, &connection.dial) else {
            return false;
        };
        let has_more = !dial.untried.is_empty();
        let is_late = dial.deadline.is_some_and(|deadline| now >= deadline);
        let is_connecting = |it: &Handshake| matches!(it.stage, Stage::Connecting(_));
        let adopted = self.adopted(peer).filter(|_| self.address.identity < peer);
        let waits = has_more
            || adopted.is_some()
            || self.handshakes_with(peer).any(|it| is_connecting(it.1));
        let has_answer =
            (self.handshakes_with(peer)).any(|(_, it)| !it.is_adopted && !is_connecting(it));
        let delay = if has_answer {
            ADOPTION_DELAY
        } else {
            ATTEMPT_DELAY
        };
        let last_resort = adopted.filter(|(_, it)| now >= it.started + delay);
        let is_silent =
            |it: &Handshake| is_late && is_connecting(it) && now >= it.started + 4 * ATTEMPT_DELAY;
        let silent = self.handshakes_with(peer).find(|(_, it)| is_silent(it));
        let (last_resort, silent) = (last_resort.map(|it| it.0), silent.map(|it| it.0));
        let next_attempt = dial.next_attempt;
        if !has_answer {
            self.warn_of_silence(key, now);
        }
        if has_more && now >= next_attempt {
            self.continue_dial(key);
        } else if (last_resort.is_some() || silent.is_some()) && !self.catch_up(peer) {
            match (last_resort, silent) {
                (Some(adopted), _) => self.establish(adopted),
                (_, Some(silent)) => self.fail_handshake(silent, Error::TimedOut),
                _ => {}
            }
        }
        waits
    }

    fn warn_of_silence(&mut self, key: usize, now: Instant) {
        let dial = self.connections[key].dial.as_mut();
        if dial.is_some_and(|it| it.warn_at.take_if(|time| now >= *time).is_some())
            && let Some(why) = self.explain_dial(key)
        {
            self.silent_dials += 1;
            // A blocked port silences every peer at once.
            if self.silent_dials.is_power_of_two() {
                tracing::warn!(
                    "still connecting after {WARN_AFTER:?}: {why} ({} such peers so far)",
                    self.silent_dials
                );
            }
        }
    }

    /// Looks at the handshakes with `peer`, which may have got on while this side made no calls.
    /// Tells whether any had.
    fn catch_up(&mut self, peer: u64) -> bool {
        let stages = |driver: &Self| -> Vec<_> {
            (driver
                .handshakes_with(peer)
                .map(|(key, it)| (key, it.stage)))
            .collect()
        };
        let before = stages(self);
        self.accept();
        before
            .iter()
            .for_each(|&(key, _)| _ = self.continue_handshake(key));
        stages(self) != before
    }

    /// Dials the next route, and ends the connection if none is left.
    pub(super) fn continue_dial(&mut self, key: usize) {
        if let Err(error) = self.try_next_route(key) {
            tracing::warn!("{error}");
            self.end_connection(key, error.kind());
        }
    }

    /// Fails if a local limit prevents dialling, and no other handshake with the peer is under way.
    fn try_next_route(&mut self, key: usize) -> Result<(), SetupError> {
        let (now, peer) = (Instant::now(), self.connections[key].peer);
        while let Some(dial) = &mut self.connections[key].dial {
            let is_last_attempt = !self.handshakes_by_peer.contains_key(&peer);
            let Some(route) = dial.untried.pop_front() else {
                if is_last_attempt {
                    let cause = dial.cause;
                    if let Some(why) = self.explain_dial(key) {
                        for endpoint in self.connections[key].session.endpoints() {
                            self.shared.host.explain(endpoint, why.clone());
                        }
                    }
                    self.end_connection(key, cause);
                }
                break;
            };
            dial.next_attempt = now + ATTEMPT_DELAY;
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
            match handshake.and_then(|handshake| self.add_handshake(handshake)) {
                Ok(attempt) => {
                    self.handshakes[attempt].route = Some(route);
                    self.assign_handshake(attempt, peer);
                    self.continue_handshake(attempt);
                    break;
                }
                Err(error) => {
                    let why = match error.kind() {
                        ErrorKind::ConnectionRefused => meaning(Error::Unreachable),
                        _ => format!("fails: {error}"),
                    };
                    (self.connections[key].dial.as_mut()).map(|it| it.failures.insert(to, why));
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

    /// A handshake with `peer` is gone; it was this side's attempt if it had a `route`.
    pub(super) fn on_attempt_failed(
        &mut self,
        peer: u64,
        route: Option<Route>,
        started: Instant,
        cause: Error,
    ) {
        let Some(&key) = self.peers.get(&peer) else {
            return;
        };
        let Some(dial) = &mut self.connections[key].dial else {
            return;
        };
        if let Some(mut route) = route {
            tracing::debug!("cannot connect to {}: {cause}", route.path.candidate.socket);
            dial.failures
                .insert(route.path.candidate.socket, meaning(cause));
            let was_silent =
                started.elapsed() >= SILENCE.min(self.domain.settings.peer_timeout / 2);
            let has_time = dial
                .deadline
                .is_none_or(|deadline| Instant::now() < deadline);
            if cause == Error::ConnectionReset && route.redials > 0 {
                route.redials -= 1;
                dial.untried.push_back(route);
            } else if cause == Error::TimedOut && was_silent && has_time {
                dial.untried.push_back(route);
            } else if matches!(cause, Error::VersionMismatch | Error::LimitReached) {
                dial.cause = cause;
            }
        }
        self.continue_dial(key);
    }

    /// What has become of each route, if the connection is being made.
    pub(super) fn explain_dial(&self, key: usize) -> Option<String> {
        let connection = &self.connections[key];
        let mut routes = connection.dial.as_ref()?.failures.clone();
        for (_, attempt) in self.handshakes_with(connection.peer) {
            match (attempt.stage, attempt.route) {
                (Stage::Connecting(_), Some(_)) if attempt.started.elapsed() < ATTEMPT_DELAY => {}
                (Stage::Connecting(_), Some(route)) => {
                    _ = routes.insert(route.path.candidate.socket, meaning(Error::TimedOut))
                }
                _ => {
                    return Some(
                        "the peer's host has answered, and its process has yet to call progress"
                            .into(),
                    );
                }
            }
        }
        let routes: Vec<_> = routes
            .into_iter()
            .map(|(to, why)| format!("{to} {why}"))
            .collect();
        (!routes.is_empty()).then(|| routes.join("; "))
    }

    /// Closes this side's other sockets to a peer that it now has a connection to.
    pub(super) fn abandon_attempts(&mut self, peer: u64) {
        let attempts = self
            .handshakes_with(peer)
            .filter(|(_, it)| it.route.is_some() || it.is_adopted);
        for key in attempts.map(|(key, _)| key).collect::<Vec<_>>() {
            self.remove_handshake(key);
        }
    }

    pub(super) fn may_take_detour(&self) -> bool {
        let reason = "a tcp peer did not answer on the device that it opened, and was reached \
                      through another; open it on a device that its peers can reach";
        let allowed = self.domain.setup.fall_back(reason);
        allowed
            .inspect_err(|error| tracing::warn!("{error}"))
            .is_ok()
    }
}
