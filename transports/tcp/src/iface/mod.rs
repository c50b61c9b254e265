//! One interface: its port, its connections, and when each gets attention.

mod accept;
mod close;
mod connection;
mod dial;
mod driver;
mod handshake;
mod key_list;
mod lingering;
mod nagle;
mod poll_policy;
mod room;
mod submit;
mod timers;
mod traffic;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
    time::Instant,
};

use slab::Slab;
use smallvec::SmallVec;
use ucrux_ucs::sys::{Interest, Poller, random_secret};
use ucrux_uct::{
    Error, SetupError,
    transport::{EndpointMap, Host},
};

use self::{
    connection::Connection, handshake::Handshake, key_list::KeyList, poll_policy::PollPolicy,
};
use crate::{
    Domain,
    buffer::Buffers,
    net::{Linger, Listener},
    session::Shared,
    wire::address::IfaceAddress,
};

/// What a descriptor in the poller belongs to.
#[derive(Clone, Copy)]
enum Token {
    Listener,
    Handshake(usize),
    Connection(usize),
}

impl Token {
    fn to_bits(self) -> u64 {
        match self {
            Self::Listener => 0,
            Self::Handshake(key) => (key as u64) << 2 | 1,
            Self::Connection(key) => (key as u64) << 2 | 2,
        }
    }

    fn from_bits(bits: u64) -> Self {
        match (bits & 3, (bits >> 2) as usize) {
            (1, key) => Self::Handshake(key),
            (2, key) => Self::Connection(key),
            _ => Self::Listener,
        }
    }
}

/// The connections that need attention.
#[derive(Default)]
struct Agenda {
    /// They were given output since the last progress call.
    due: KeyList,
    /// Their input waits for handlers to run.
    backlog: KeyList,
    /// They wait for their peers' windows.
    cramped: KeyList,
    /// They may have Nagle's algorithm on.
    streaming: KeyList,
    /// They may owe their peers an acknowledgement.
    unacknowledged: KeyList,
}

impl Agenda {
    fn lists(&mut self) -> [&mut KeyList; 5] {
        let Self {
            due,
            backlog,
            cramped,
            streaming,
            unacknowledged,
        } = self;
        [due, backlog, cramped, streaming, unacknowledged]
    }
}

#[derive(Default)]
struct IfaceCounters {
    writes: u64,
    strangers_dropped: u64,
    version_mismatches: u64,
    accept_failures: u64,
}

pub(crate) struct Driver {
    domain: Domain,
    address: IfaceAddress,
    pub(crate) shared: Shared,
    poller: Poller,
    listener: Listener,
    /// False while the listener is out of the poller, for lack of descriptors.
    is_accepting: bool,
    /// Since when callers have waited for a descriptor.
    exhausted_since: Option<Instant>,

    connections: Slab<Connection>,
    endpoints: EndpointMap<usize>,
    endpoint_count: usize,
    /// The connection that a new endpoint to each identity would use.
    peers: HashMap<u64, usize>,

    handshakes: Slab<Handshake>,
    /// The keys of the handshakes with each peer identity.
    handshakes_by_peer: HashMap<u64, SmallVec<[usize; 2]>>,
    /// The handshakes of clients that have not presented the secret, oldest first.
    unauthenticated: VecDeque<(usize, Instant)>,

    agenda: Agenda,
    /// A progress call is under way, and will write at its end.
    is_deferring: bool,
    /// The connection that last had a burst, and when a progress call wrote that.
    burst: Option<(usize, Instant)>,
    polls: u64,
    poll_policy: PollPolicy,
    /// Something may need a timer.
    needs_sweep: bool,
    /// How many dials have gone unanswered for long.
    silent_dials: u64,
    last_sweep: Instant,
    counters: IfaceCounters,
}

fn watch_listener(poller: &Poller, listener: &Listener) -> std::io::Result<()> {
    let token = Token::Listener.to_bits();
    (listener.sockets.iter()).try_for_each(|socket| poller.add(socket, token, Interest::Read))
}

impl Driver {
    pub(crate) fn open(domain: Domain, host: Host) -> Result<Self, SetupError> {
        let Domain {
            network, settings, ..
        } = &domain;
        let poller = Poller::new()?;
        let listener = Listener::open(network, settings)?;
        watch_listener(&poller, &listener)
            .map_err(|error| SetupError::os("watch the listening port", error))?;
        Linger::new(settings).apply_at_exit();
        Ok(Self {
            address: IfaceAddress {
                identity: random_secret()?,
                secret: random_secret()?,
                stack: network.stack,
                candidates: network.candidates(listener.port),
            },
            shared: Shared {
                host,
                keys: domain.keys.clone(),
                buffers: Buffers::new(Arc::clone(&domain.pool)),
                refusals: 0,
            },
            domain,
            poller,
            listener,
            is_accepting: true,
            exhausted_since: None,
            connections: Slab::new(),
            endpoints: EndpointMap::default(),
            endpoint_count: 0,
            peers: HashMap::new(),
            handshakes: Slab::new(),
            handshakes_by_peer: HashMap::new(),
            unauthenticated: VecDeque::new(),
            agenda: Agenda::default(),
            is_deferring: false,
            burst: None,
            polls: 0,
            poll_policy: PollPolicy::default(),
            needs_sweep: false,
            silent_dials: 0,
            last_sweep: Instant::now(),
            counters: IfaceCounters::default(),
        })
    }

    fn add_connection(&mut self, peer: u64) -> usize {
        let key = self.connections.insert(Connection::new(peer));
        self.agenda
            .lists()
            .into_iter()
            .for_each(|it| it.reserve(key));
        key
    }

    /// Closes a connection, and ends its endpoints.
    #[cold]
    fn end_connection(&mut self, key: usize, cause: Error) {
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
        connection.session.end(cause, &mut self.shared);
        if self.peers.get(&peer) == Some(&key) {
            self.peers.remove(&peer);
            self.choose_socket(peer);
        }
    }
}
