//! The routes to a peer, which are tried in turn, without waiting long for one that is silent.

use std::{
    collections::{BTreeMap, VecDeque},
    io::{self, ErrorKind},
    net::SocketAddr,
    time::{Duration, Instant},
};

use ucrux_uct::{Error, Routing};

use super::handshake::{Handshake, Handshakes, Stage};
use crate::{net::Path, wire::address::IfaceAddress};

/// How long an attempt has before the next one starts beside it.
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// How long an adopted socket gives way to one whose other end has answered, but not greeted.
const ADOPTION_DELAY: Duration = Duration::from_secs(3);
/// An attempt that times out sooner than this was told that the host cannot be reached.
const SILENCE: Duration = Duration::from_secs(10);

/// A dial that no host has answered for this long is logged.
pub(super) const WARN_AFTER: Duration = Duration::from_secs(10);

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
    peer: u64,
    pub(super) secret: u64,
    pub(super) routing: Routing,
    untried: VecDeque<Route>,
    /// Silent routes are given up at this time.
    deadline: Option<Instant>,
    next_attempt: Instant,
    /// `None` once its silence is logged.
    warn_at: Option<Instant>,
    /// What to report if no route works.
    pub(super) cause: Error,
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

/// What time has made due on a dial. The keys are those of handshakes.
pub(super) enum Due {
    NextRoute,
    /// No route has done better than the socket that the program offered.
    Adopt(usize),
    GiveUp(usize),
}

fn is_connecting(handshake: &Handshake) -> bool {
    matches!(handshake.stage, Stage::Connecting(_))
}

impl Dial {
    pub(super) fn new(
        peer: &IfaceAddress,
        paths: Vec<Path>,
        routing: Routing,
        timeout: Option<Duration>,
    ) -> Self {
        let now = Instant::now();
        let mut dial = Self {
            peer: peer.identity,
            secret: peer.secret,
            routing,
            untried: VecDeque::new(),
            deadline: timeout.and_then(|timeout| now.checked_add(timeout)),
            next_attempt: now,
            warn_at: Some(now + WARN_AFTER),
            cause: Error::Unreachable,
            failures: BTreeMap::new(),
        };
        dial.add_paths(paths);
        dial
    }

    pub(super) fn add_paths(&mut self, paths: Vec<Path>) {
        let redials = REDIALS;
        (self.untried).extend(paths.into_iter().map(|path| Route { path, redials }));
    }

    /// The route for an attempt that starts now.
    pub(super) fn next_route(&mut self) -> Option<Route> {
        (self.untried.pop_front()).inspect(|_| self.next_attempt = Instant::now() + ATTEMPT_DELAY)
    }

    /// Only the side that chooses among the sockets can fall back on an adopted one.
    fn adopted<'a>(&self, own: u64, handshakes: &'a Handshakes) -> Option<(usize, &'a Handshake)> {
        handshakes.adopted(self.peer).filter(|_| own < self.peer)
    }

    fn has_answer(&self, handshakes: &Handshakes) -> bool {
        (handshakes.with(self.peer)).any(|(_, it)| !it.is_adopted && !is_connecting(it))
    }

    /// Whether anything may become due. `own` is this side's identity.
    pub(super) fn has_timers(&self, own: u64, handshakes: &Handshakes) -> bool {
        !self.untried.is_empty()
            || self.adopted(own, handshakes).is_some()
            || handshakes.with(self.peer).any(|it| is_connecting(it.1))
    }

    pub(super) fn due(&self, own: u64, handshakes: &Handshakes, now: Instant) -> Option<Due> {
        if !self.untried.is_empty() && now >= self.next_attempt {
            return Some(Due::NextRoute);
        }
        let delay = match self.has_answer(handshakes) {
            true => ADOPTION_DELAY,
            false => ATTEMPT_DELAY,
        };
        if let Some((key, adopted)) = self.adopted(own, handshakes)
            && now >= adopted.started + delay
        {
            return Some(Due::Adopt(key));
        }
        self.deadline.filter(|&deadline| now >= deadline)?;
        let is_silent = |it: &Handshake| is_connecting(it) && now >= it.started + 4 * ATTEMPT_DELAY;
        let silent = handshakes.with(self.peer).find(|(_, it)| is_silent(it));
        silent.map(|(key, _)| Due::GiveUp(key))
    }

    /// Explains, once, that no host has answered for [`WARN_AFTER`].
    pub(super) fn take_warning(&mut self, handshakes: &Handshakes, now: Instant) -> Option<String> {
        if self.has_answer(handshakes) {
            return None;
        }
        self.warn_at.take_if(|time| now >= *time)?;
        self.explain(handshakes)
    }

    /// An attempt could not even start.
    pub(super) fn note_error(&mut self, to: SocketAddr, error: &io::Error) {
        let why = match error.kind() {
            ErrorKind::ConnectionRefused => meaning(Error::Unreachable),
            _ => format!("fails: {error}"),
        };
        self.failures.insert(to, why);
    }

    /// An attempt has failed after `elapsed`. Its route is queued again if that may help.
    pub(super) fn note_failure(
        &mut self,
        mut route: Route,
        cause: Error,
        elapsed: Duration,
        peer_timeout: Duration,
    ) {
        let to = route.path.candidate.socket;
        tracing::debug!("cannot connect to {to}: {cause}");
        self.failures.insert(to, meaning(cause));
        let was_silent = elapsed >= SILENCE.min(peer_timeout / 2);
        let has_time = self.deadline.is_none_or(|it| Instant::now() < it);
        if cause == Error::ConnectionReset && route.redials > 0 {
            route.redials -= 1;
            self.untried.push_back(route);
        } else if cause == Error::TimedOut && was_silent && has_time {
            self.untried.push_back(route);
        } else if matches!(cause, Error::VersionMismatch | Error::LimitReached) {
            self.cause = cause;
        }
    }

    /// What has become of each route.
    pub(super) fn explain(&self, handshakes: &Handshakes) -> Option<String> {
        let mut routes = self.failures.clone();
        for (_, attempt) in handshakes.with(self.peer) {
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
}
