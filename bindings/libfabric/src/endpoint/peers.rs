//! An endpoint's connections, by `fi_addr_t`.

use std::{
    cell::{Cell, Ref, RefCell},
    collections::{HashMap, TryReserveError},
    mem,
};

use ucrux::ucp::{
    self, EndpointOptions, EndpointRef, EndpointState, Error, Notify, PeerId, SetupError, Worker,
    WorkerRef,
};

use crate::{
    abi::FI_ADDR_NOTAVAIL,
    error::{INVALID, Result},
    name::Name,
};

/// The active message with which the client of a listener tells it its name.
pub(super) const INTRODUCTION: u16 = 1;

#[derive(Clone)]
pub(super) struct Peer {
    name: Name,
    pub(super) link: EndpointRef,
    /// Where its messages come from. That is `link`, unless this side sent to it before it came
    /// through the listener.
    pub(super) source: PeerId,
    /// Whether a message was ever tried on `link`.
    is_used: Cell<bool>,
    is_path_known: Cell<bool>,
}

impl Peer {
    #[inline]
    pub(super) fn is_path_known(&self) -> bool {
        self.is_path_known.get()
    }

    /// Notes and logs the connection's path, once it has one.
    #[inline(always)]
    pub(super) fn learn_path(&self) {
        if !self.is_path_known() {
            self.ask_for_path();
        }
    }

    #[cold]
    fn ask_for_path(&self) {
        self.is_used.set(true);
        if self.link.state() == EndpointState::Connected
            && let paths = self.link.paths()
            && let Some(path) = paths.messages
        {
            tracing::info!("messages to a peer take {path}");
            self.is_path_known.set(true);
        }
    }
}

enum Entry {
    Vacant,
    Unreachable(Error),
    Peer(Peer),
}

impl Entry {
    fn peer(&self) -> Option<PeerId> {
        match self {
            Self::Peer(peer) => Some(peer.source),
            _ => None,
        }
    }
}

#[derive(Default)]
pub(super) struct Peers {
    entries: RefCell<Vec<Entry>>,
    /// One entry that leads to each peer, and how many do.
    addresses: RefCell<HashMap<PeerId, (u64, usize)>>,
    /// A connection runs both ways, so it outlives its entry: the peer may still send on it.
    owned: RefCell<HashMap<PeerId, ucp::Endpoint>>,
    /// The listener's clients, by name. Connecting to one would make a second connection, which
    /// the client's directed receives do not match.
    clients: RefCell<HashMap<[u8; Name::LEN], PeerId>>,
}

impl Peers {
    #[inline(always)]
    pub(super) fn reachable(&self, address: u64) -> Option<Ref<'_, Peer>> {
        let found = Ref::filter_map(self.entries.borrow(), |it| match it.get(address as usize) {
            Some(Entry::Peer(peer)) => Some(peer),
            _ => None,
        });
        found.ok()
    }

    /// The peer at `address`, or why it cannot be reached. `FI_EINVAL` if there is no such entry.
    #[inline(always)]
    pub(super) fn get(&self, address: u64) -> Result<ucp::Result<Ref<'_, Peer>>> {
        match self.reachable(address) {
            Some(peer) => Ok(Ok(peer)),
            None => self.obstacle(address).map(Err),
        }
    }

    #[cold]
    fn obstacle(&self, address: u64) -> Result<Error> {
        match self.entries.borrow().get(address as usize) {
            Some(&Entry::Unreachable(cause)) => Ok(cause),
            _ => Err(INVALID),
        }
    }

    pub(super) fn address_of(&self, peer: PeerId) -> u64 {
        let addresses = self.addresses.borrow();
        addresses.get(&peer).map_or(FI_ADDR_NOTAVAIL, |it| it.0)
    }

    /// Makes room for `count` more peers, in an address vector of `len` entries.
    pub(super) fn reserve(&self, len: usize, count: usize) -> Result {
        let mut entries = self.entries.borrow_mut();
        let missing = len.saturating_sub(entries.len());
        entries.try_reserve(missing)?;
        self.addresses.borrow_mut().try_reserve(count)?;
        Ok(self.reserve_connections(count)?)
    }

    /// Follows a change of the address vector. A new entry must have been [reserved](Self::reserve).
    pub(super) fn set(&self, worker: &Worker, index: usize, name: Option<&Name>) {
        let entry = name.map_or(Entry::Vacant, |name| self.entry_for(worker, name));
        self.replace(worker, index, entry);
    }

    /// A peer is trusted with memory from its first entry on.
    fn replace(&self, worker: &WorkerRef, index: usize, entry: Entry) {
        let (mut entries, mut addresses) = (self.entries.borrow_mut(), self.addresses.borrow_mut());
        if entries.len() <= index {
            entries.resize_with(index + 1, || Entry::Vacant);
        }
        if let Some(new) = entry.peer() {
            addresses.entry(new).or_insert((index as u64, 0)).1 += 1;
            worker.endpoint(new).set_trusted(true);
        }
        if let Some(old) = mem::replace(&mut entries[index], entry).peer()
            && let Some((_, count @ 2..)) = addresses.remove(&old)
            && let Some(other) = entries.iter().position(|it| it.peer() == Some(old))
        {
            addresses.insert(old, (other as u64, count - 1));
        }
    }

    fn entry_for(&self, worker: &Worker, name: &Name) -> Entry {
        match self.connect(worker, name) {
            Ok(link) => Entry::Peer(Peer {
                name: name.clone(),
                source: link.peer(),
                link,
                is_used: false.into(),
                is_path_known: false.into(),
            }),
            Err(error) => {
                tracing::warn!("{name} is out of reach: {error}");
                Entry::Unreachable(error.kind())
            }
        }
    }

    fn connect(&self, worker: &Worker, name: &Name) -> ucp::Result<EndpointRef, SetupError> {
        let mut options = EndpointOptions::default();
        options.lazy = true;
        let endpoint = match name {
            Name::Worker(address) => match self.clients.borrow().get(address.as_bytes()) {
                Some(&client) => return Ok(worker.endpoint(client)),
                None => worker.connect_with(address, &options)?,
            },
            Name::Socket(address) => {
                let server = worker.connect_socket(*address, &options)?;
                let ours = worker.compact_address()?.as_bytes().to_vec();
                (server.am_send(INTRODUCTION, 0, ours, Notify::none())).map_err(Error::from)?;
                server
            }
        };
        let link = endpoint.handle();
        self.keep(endpoint);
        Ok(link)
    }

    /// Takes a client of the listener, or rejects it.
    pub(super) fn accept(&self, request: ucp::ConnectionRequest) -> ucp::Result<(), SetupError> {
        self.reserve_connections(1).or(Err(Error::OutOfMemory))?;
        request.accept().map(|endpoint| self.keep(endpoint))
    }

    /// Takes a client's first message, and makes the entries that have its name lead to it.
    pub(super) fn on_introduction(&self, name: [u8; Name::LEN], client: &EndpointRef) {
        let reserved = self.reserve(0, 1);
        let mut clients = self.clients.borrow_mut();
        if reserved.is_err() || clients.try_reserve(1).is_err() {
            return client.abort();
        }
        clients.insert(name, client.peer());
        let (worker, len) = (client.worker(), self.entries.borrow().len());
        let has_name = |it: &Peer| matches!(&it.name, Name::Worker(it) if it.as_bytes() == name);
        for index in 0..len {
            let Some(old) = self.reachable(index as u64).filter(|it| has_name(it)) else {
                continue;
            };
            let mut new = Peer::clone(&old);
            drop(old);
            worker.redirect_receives(mem::replace(&mut new.source, client.peer()), client.peer());
            // Messages on another connection could overtake the earlier ones.
            if !new.is_used.get() {
                new.link = client.clone();
            }
            self.replace(&worker, index, Entry::Peer(new));
        }
    }

    /// Keeps a connection open until it ends by itself, or the endpoint is closed.
    fn keep(&self, endpoint: ucp::Endpoint) {
        (self.owned.borrow_mut().entry(endpoint.peer())).or_insert(endpoint);
    }

    fn reserve_connections(&self, count: usize) -> std::result::Result<(), TryReserveError> {
        let mut owned = self.owned.borrow_mut();
        if owned.len() == owned.capacity() {
            let addresses = self.addresses.borrow();
            let is_live = |it| matches!(it, EndpointState::Connecting | EndpointState::Connected);
            owned.retain(|peer, it| is_live(it.state()) || addresses.contains_key(peer));
            (self.clients.borrow_mut()).retain(|_, peer| owned.contains_key(peer));
        }
        owned.try_reserve(count)
    }
}
