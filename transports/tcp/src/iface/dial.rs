//! Connecting to a peer. Routes are tried in turn, without waiting long for one that is silent.

use std::{
    collections::VecDeque,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_uct::{Error, SetupError, transport::EndpointId};

use super::{
    Driver,
    handshake::{Handshake, Stage},
};
use crate::{
    net::Socket,
    wire::{
        address::{Candidate, IfaceAddress},
        greeting::Greeting,
    },
};

/// How long an attempt has before the next one starts beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);

/// How often a route is dialled again after the peer hung up. A peer does that when our hello is
/// late, which happens if this side does not call progress for a while.
const REDIALS: u8 = 8;

#[derive(Clone, Copy)]
pub(super) struct Route {
    pub(super) candidate: Candidate,
    redials: u8,
}

pub(super) struct Dial {
    secret: u64,
    untried: VecDeque<Route>,
    /// Silent routes are given up at this time.
    deadline: Instant,
    next_attempt: Instant,
    /// What to report if no route works.
    cause: Error,
}

impl Dial {
    /// When to try another route, if one is left.
    pub(super) fn next_attempt(&self) -> Option<Instant> {
        (!self.untried.is_empty()).then_some(self.next_attempt)
    }
}

impl Driver {
    pub(super) fn connect_endpoint(
        &mut self,
        endpoint: EndpointId,
        peer: &IfaceAddress,
    ) -> Result<Poll<()>, SetupError> {
        let known = self.peers.get(&peer.identity).copied();
        let key = known.map_or_else(|| self.prepare_dial(peer), Ok)?;
        let connection = &mut self.connections[key];
        connection.session.attach(endpoint);
        self.endpoints.insert(endpoint, key);
        if connection.socket.is_some() {
            return Ok(Poll::Ready(()));
        }
        if known.is_none()
            && let Err(error) = self.try_next_route(key)
        {
            self.connections[key]
                .session
                .detach(endpoint, None, &self.shared);
            self.endpoints.remove(endpoint);
            self.end_connection(key, error.kind());
            return Err(error);
        }
        Ok(Poll::Pending)
    }

    fn prepare_dial(&mut self, peer: &IfaceAddress) -> Result<usize, SetupError> {
        let routes = self.domain.network.routes_to(peer)?.into_iter();
        let (now, redials) = (Instant::now(), REDIALS);
        let key = self.add_connection(peer.identity);
        self.connections[key].dial = Some(Box::new(Dial {
            secret: peer.secret,
            untried: (routes.map(|candidate| Route { candidate, redials })).collect(),
            deadline: now + self.domain.settings.peer_timeout * 7 / 8,
            next_attempt: now,
            cause: Error::Unreachable,
        }));
        self.peers.insert(peer.identity, key);
        Ok(key)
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
                    self.end_connection(key, cause);
                }
                break;
            };
            dial.next_attempt = now + ATTEMPT_DELAY;
            let hello = Greeting::Hello {
                identity: self.address.identity,
                secret: dial.secret,
            };
            let timeout = (dial.deadline.saturating_duration_since(now)).max(4 * ATTEMPT_DELAY);
            let to = route.candidate.socket;
            let socket = Socket::dial(to, timeout, &self.domain.settings).map_err(Into::into);
            let handshake = socket.map(|socket| Handshake::new(socket, Stage::Connecting(hello)));
            match handshake.and_then(|handshake| self.add_handshake(handshake)) {
                Ok(attempt) => {
                    self.handshakes[attempt].route = Some(route);
                    self.assign_handshake(attempt, peer);
                    self.continue_handshake(attempt);
                    break;
                }
                Err(error) => {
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
    pub(super) fn on_attempt_failed(&mut self, peer: u64, route: Option<Route>, cause: Error) {
        let Some(&key) = self.peers.get(&peer) else {
            return;
        };
        let Some(dial) = &mut self.connections[key].dial else {
            return;
        };
        if let Some(mut route) = route {
            tracing::debug!("cannot connect to {}: {cause}", route.candidate.socket);
            if cause == Error::ConnectionReset && route.redials > 0 {
                route.redials -= 1;
                dial.untried.push_back(route);
            } else if cause == Error::VersionMismatch {
                dial.cause = cause;
            }
        }
        self.continue_dial(key);
    }

    /// Closes this side's other sockets to a peer that it now has a connection to.
    pub(super) fn abandon_attempts(&mut self, peer: u64) {
        let attempts = self
            .handshakes_with(peer)
            .filter(|(_, it)| it.route.is_some());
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
