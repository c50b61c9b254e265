//! From a fresh socket to a peer's one connection.
//!
//! The greetings prove to both sides who is at the other end. Two peers may prove several sockets,
//! by connecting at once or by several routes. The one with the lower identity then chooses, by
//! sending a frame, and until then neither sends any; so there is never a second stream to merge.
//!
//! A socket that the program offers at both ends needs no greetings, and is chosen last.

use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    time::Instant,
};

use slab::Slab;
use smallvec::SmallVec;
use ucrux_ucs::sys::{Interest, Poller};
use ucrux_uct::{Error, Result};

use super::{Token, dial::Route};
use crate::{
    net::Socket,
    session::Stream,
    settings::TcpSettings,
    wire::{
        address::IfaceAddress,
        greeting::{self, BadGreeting, Greeting},
    },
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

    /// Whether the peer's host has accepted it, and has not gone silent since.
    pub(super) fn is_answered(&self) -> bool {
        !matches!(self.stage, Stage::Connecting(_)) && !self.socket.status().awaits_answer()
    }

    /// A fresh socket takes a greeting whole, once it is connected.
    fn greet(&self, greeting: Greeting) -> Result<bool> {
        match self.socket.write(&greeting.encode())? {
            0 => Ok(false),
            greeting::LEN => Ok(true),
            _ => Err(Error::Io),
        }
    }
}

/// What a step of a handshake has led to.
pub(super) enum Step {
    Waiting,
    Proven {
        peer: u64,
    },
    /// The peer has sent a frame on the socket.
    Chosen,
}

/// The handshakes of one interface.
#[derive(Default)]
pub(super) struct Handshakes {
    pub(super) all: Slab<Handshake>,
    /// The keys of the handshakes with each peer identity.
    by_peer: HashMap<u64, SmallVec<[usize; 2]>>,
    /// Those of clients that have not presented the secret, oldest first.
    pub(super) unauthenticated: VecDeque<(usize, Instant)>,
    pub(super) version_mismatches: u64,
}

impl Handshakes {
    pub(super) fn add(&mut self, handshake: Handshake, poller: &Poller) -> std::io::Result<usize> {
        let entry = self.all.vacant_entry();
        let key = entry.key();
        let interest = match handshake.stage {
            Stage::Connecting(_) => Interest::Write,
            Stage::Greeting | Stage::Proven => Interest::Read,
        };
        poller.add(&handshake.socket, Token::Handshake(key).to_bits(), interest)?;
        let (is_caller, started) = (handshake.stage == Stage::Greeting, handshake.started);
        entry.insert(handshake);
        if is_caller {
            self.unauthenticated.push_back((key, started));
        }
        Ok(key)
    }

    pub(super) fn assign(&mut self, key: usize, peer: u64) {
        self.all[key].peer = Some(peer);
        self.by_peer.entry(peer).or_default().push(key);
    }

    /// The handshakes with `peer`, oldest first.
    pub(super) fn with(&self, peer: u64) -> impl Iterator<Item = (usize, &Handshake)> {
        let keys = self.by_peer.get(&peer).into_iter().flatten();
        keys.map(|&key| (key, &self.all[key]))
    }

    /// The oldest socket to `peer` that the program offered.
    pub(super) fn adopted(&self, peer: u64) -> Option<(usize, &Handshake)> {
        self.with(peer).find(|(_, it)| it.is_adopted)
    }

    /// The proven socket to `peer` that this side chooses, if the choice is its own.
    pub(super) fn choice(&self, own: u64, peer: u64) -> Option<usize> {
        // An interface that connects to itself chooses at the connecting end.
        let choice = self.with(peer).find(|(_, handshake)| {
            (handshake.stage == Stage::Proven && !handshake.is_adopted)
                && (own < peer || own == peer && handshake.route.is_some())
        });
        choice.map(|(key, _)| key)
    }

    pub(super) fn remove(&mut self, key: usize, poller: &Poller) -> Handshake {
        let handshake = self.all.remove(key);
        poller.remove(&handshake.socket);
        match handshake.peer.map(|peer| self.by_peer.entry(peer)) {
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

    /// Takes a handshake as far as its socket allows.
    pub(super) fn step(
        &mut self,
        key: usize,
        own: &IfaceAddress,
        settings: &TcpSettings,
        poller: &Poller,
    ) -> Result<Step> {
        let handshake = &mut self.all[key];
        match handshake.stage {
            Stage::Connecting(hello) => {
                if let Some(route) = &mut handshake.route {
                    route.note_hello(handshake.started.elapsed());
                }
                if handshake.greet(hello)? {
                    handshake.stage = Stage::Greeting;
                    let token = Token::Handshake(key).to_bits();
                    let watched = poller.modify(&handshake.socket, token, Interest::Read);
                    watched.map_err(|_| Error::Io)?;
                }
            }
            Stage::Greeting => {
                let room = &mut handshake.received[handshake.filled..];
                handshake.filled += handshake.socket.read(room)?;
                let greeting = Greeting::decode(&handshake.received[..handshake.filled]);
                if let Some(greeting) = greeting.transpose() {
                    let peer = self.check_greeting(key, greeting, own, settings)?;
                    self.all[key].stage = Stage::Proven;
                    return Ok(Step::Proven { peer });
                }
            }
            Stage::Proven => {
                if handshake.socket.has_input()? {
                    return Ok(Step::Chosen);
                }
            }
        }
        Ok(Step::Waiting)
    }

    /// Answers a greeting if that is due, and returns whose it is.
    fn check_greeting(
        &mut self,
        key: usize,
        got: Result<Greeting, BadGreeting>,
        own: &IfaceAddress,
        settings: &TcpSettings,
    ) -> Result<u64> {
        let handshake = &self.all[key];
        let cause = match (handshake.peer, got) {
            (Some(peer), Ok(Greeting::Welcome { identity })) if identity == peer => {
                return Ok(peer);
            }
            (None, Ok(Greeting::Hello { identity, secret })) if secret == own.secret => {
                let welcome = Greeting::Welcome {
                    identity: own.identity,
                };
                (handshake.socket).watch_handshake(settings.peer_timeout);
                // A peer that has closed since may have left messages behind its hello.
                let _ = handshake.greet(welcome);
                self.unauthenticated.retain(|&(other, _)| other != key);
                self.assign(key, identity);
                return Ok(identity);
            }
            (Some(_), Ok(Greeting::Exhausted)) => Error::LimitReached,
            (_, Err(BadGreeting::Malformed)) => return Err(Error::Unreachable),
            (_, Err(BadGreeting::Version(mismatch))) => {
                self.version_mismatches += 1;
                // Anybody can cause this, so it must not flood the log.
                if handshake.peer.is_some() || self.version_mismatches.is_power_of_two() {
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
}
