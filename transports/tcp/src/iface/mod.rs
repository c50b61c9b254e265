//! One interface: its port, its connections, and when each gets attention.

mod accept;
mod close;
mod dial;
mod driver;
mod handshake;
mod poll_policy;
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

use self::{dial::Dial, handshake::Handshake, poll_policy::PollPolicy, timers::AckTimer};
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

/// The connection to one peer, which all endpoints to it share.
#[derive(Default)]
struct Connection {
    session: Session,
    /// `None` until a handshake succeeds; `dial` is set until then.
    socket: Option<Socket>,
    dial: Option<Box<Dial>>,
    peer: u64,
    is_local: bool,
    /// Whether the connection is listed in [`Driver::due`].
    is_due: bool,
    /// Operations submitted since the connection was put on that list.
    operations: u64,
    /// The socket did not take all of the output.
    is_blocked: bool,
    /// About how much of the socket's buffer was used since it was last seen to have room.
    written: usize,
    /// Why a write failed. The connection ends once what the peer sent before has been read.
    broken: Option<Error>,
    /// The value of [`Driver::polls`] at the last read, so that no poll reads a connection twice.
    read_in: u64,
    ack_timer: AckTimer,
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

    /// The connections that were given output since the last progress call.
    due: Vec<usize>,
    /// The connections whose messages did not all fit in the inbox.
    backlog: VecDeque<usize>,
    /// A progress call is under way, and will write at its end.
    is_deferring: bool,
    /// The connection that last had a burst, and when a progress call wrote that.
    burst: Option<(usize, Instant)>,
    polls: u64,
    poll_policy: PollPolicy,
    /// Something may need a timer.
    needs_sweep: bool,
    last_sweep: Instant,
    counters: IfaceCounters,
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
            handshakes_by_peer: HashMap::new(),
            unauthenticated: VecDeque::new(),
            due: Vec::new(),
            backlog: VecDeque::new(),
            is_deferring: false,
            burst: None,
            polls: 0,
            poll_policy: PollPolicy::default(),
            needs_sweep: false,
            last_sweep: Instant::now(),
            counters: IfaceCounters::default(),
        })
    }

    fn add_connection(&mut self, peer: u64) -> usize {
        // Reserving here means that a send never allocates to list its connection as due.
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
        self.poll_policy.forget(key);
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
