//! One interface: its port, its connections, and when each gets attention.

mod accept;
mod close;
mod dial;
mod driver;
mod handshake;
mod pace;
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

use self::{dial::Dial, handshake::Handshake, pace::Pace, timers::Watch};
use crate::{
    Domain,
    buffer::Buffers,
    net::{Listener, Socket},
    session::{Session, Shared},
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

/// The conversation with one peer, which all endpoints to it share.
#[derive(Default)]
struct Connection {
    session: Session,
    /// It has a dial until it has a socket.
    socket: Option<Socket>,
    dial: Option<Box<Dial>>,
    peer: u64,
    is_local: bool,
    /// It is in [`Driver::due`].
    is_due: bool,
    /// How many operations it was given since then.
    operations: u64,
    /// The socket did not take all of the output.
    is_blocked: bool,
    /// About how much of the socket's buffer was used since it was last seen to have room.
    written: usize,
    /// Why a write failed. The connection ends once what the peer sent before has been read.
    broken: Option<Error>,
    /// The poll that last read it.
    read_in: u64,
    watch: Watch,
}

#[derive(Default)]
struct Tallies {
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

    connections: Slab<Connection>,
    endpoints: EndpointMap<usize>,
    endpoint_count: usize,
    /// The connection that a new endpoint to each identity would use.
    peers: HashMap<u64, usize>,

    handshakes: Slab<Handshake>,
    /// The handshakes that are with each identity, or meant to be.
    meetings: HashMap<u64, SmallVec<[usize; 2]>>,
    /// The handshakes of those who have not presented the secret, oldest first.
    strangers: VecDeque<(usize, Instant)>,

    /// The connections that were given output since the last progress call.
    due: Vec<usize>,
    /// The connections whose messages did not all fit in the inbox.
    backlog: VecDeque<usize>,
    /// A progress call is under way, and will write at its end.
    is_deferring: bool,
    /// The connection that last had a burst, and when a progress call wrote that.
    burst: Option<(usize, Instant)>,
    polls: u64,
    pace: Pace,
    /// Something may need a timer.
    needs_sweep: bool,
    last_sweep: Instant,
    tallies: Tallies,
}

impl Driver {
    pub(crate) fn open(domain: Domain, host: Host) -> Result<Self, SetupError> {
        let Domain {
            network, settings, ..
        } = &domain;
        let poller = Poller::new()?;
        let listener = Listener::open(&network.listening_ips(), settings)?;
        (poller.add(&listener, Token::Listener.to_bits(), Interest::Read))
            .map_err(|error| SetupError::os("watch the listening port", error))?;
        Ok(Self {
            address: IfaceAddress {
                identity: random_secret()?,
                secret: random_secret()?,
                stack: network.stack,
                candidates: network.candidates(listener.address, settings),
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
            connections: Slab::new(),
            endpoints: EndpointMap::default(),
            endpoint_count: 0,
            peers: HashMap::new(),
            handshakes: Slab::new(),
            meetings: HashMap::new(),
            strangers: VecDeque::new(),
            due: Vec::new(),
            backlog: VecDeque::new(),
            is_deferring: false,
            burst: None,
            polls: 0,
            pace: Pace::default(),
            needs_sweep: false,
            last_sweep: Instant::now(),
            tallies: Tallies::default(),
        })
    }

    fn add_connection(&mut self, peer: u64) -> usize {
        // With this, sends never grow the list.
        self.due.reserve(self.connections.len() + 1);
        self.connections.insert(Connection {
            peer,
            ..Connection::default()
        })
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
        self.pace.forget(key);
        self.backlog.retain(|&other| other != key);
        if connection.is_due {
            self.due.retain(|&other| other != key);
        }
        connection.session.end(cause, &mut self.shared);
        if self.peers.get(&peer) == Some(&key) {
            self.peers.remove(&peer);
            self.choose_socket(peer);
        }
    }
}
