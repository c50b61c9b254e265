//! An endpoint's connections, by `fi_addr_t`.

use std::{
    cell::{Cell, Ref, RefCell},
    collections::HashMap,
};

use ucrux::ucp::{
    self, EndpointOptions, EndpointRef, EndpointState, Error, Notify, PeerId, SetupError, Worker,
};

use crate::{
    abi::{FI_ADDR_NOTAVAIL, FI_INJECT, FI_MORE},
    error::{INVALID, Result},
    name::Name,
};

/// The active message with which the client of a listener tells it its name.
pub(super) const INTRODUCTION: u16 = 1;

/// When the bytes that a connection accepts leave the process.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Departure {
    /// The connection is not open yet.
    Unknown,
    AtOnce,
    Gathered,
}

pub(super) struct Peer {
    pub(super) link: EndpointRef,
    departure: Cell<Departure>,
}

impl Peer {
    /// Whether what the connection has accepted arrives without further calls.
    #[inline]
    pub(super) fn departs_at_once(&self) -> bool {
        self.departure.get() == Departure::AtOnce
    }

    /// Runs `inject` such that its bytes arrive even if the caller never calls in again.
    #[inline(always)]
    pub(super) fn inject(
        &self,
        worker: &Worker,
        flags: u64,
        inject: impl FnOnce(&EndpointRef) -> ucp::Result<()>,
    ) -> ucp::Result<()> {
        self.learn_path();
        if self.departs_at_once() {
            return inject(&self.link);
        }
        if !self.link.has_headroom() {
            return Err(Error::NoResource);
        }
        inject(&self.link)?;
        // Reading a send's completion progresses. An injection has none, and the call that follows
        // it may be for a peer on another transport.
        if flags & (FI_MORE | FI_INJECT) != FI_MORE {
            worker.progress();
        }
        Ok(())
    }

    /// Notes and logs the connection's path, once it has one.
    #[inline(always)]
    pub(super) fn learn_path(&self) {
        if self.departure.get() == Departure::Unknown {
            self.ask_for_path();
        }
    }

    #[cold]
    fn ask_for_path(&self) {
        if self.link.state() == EndpointState::Connected
            && let paths = self.link.paths()
            && let Some(path) = paths.messages
        {
            tracing::info!("messages to a peer take {path}");
            self.departure.set(match paths.defers_sends {
                true => Departure::Gathered,
                false => Departure::AtOnce,
            });
        }
    }
}

enum Entry {
    Vacant,
    Unreachable(Error),
    Peer(Peer),
}

#[derive(Default)]
pub(super) struct Peers {
    entries: RefCell<Vec<Entry>>,
    addresses: RefCell<HashMap<PeerId, u64>>,
    /// A connection runs both ways, so it outlives its entry: the peer may still send on it.
    owned: RefCell<HashMap<PeerId, ucp::Endpoint>>,
    /// The listener's clients, by name. Connecting to one would make a second connection, which
    /// the client's directed receives do not match.
    pub(super) clients: RefCell<HashMap<Vec<u8>, PeerId>>,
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
        *self
            .addresses
            .borrow()
            .get(&peer)
            .unwrap_or(&FI_ADDR_NOTAVAIL)
    }

    /// Follows a change of the address vector.
    pub(super) fn set(&self, worker: &Worker, index: usize, name: Option<&Name>) {
        let entry = name.map_or(Entry::Vacant, |name| self.entry_for(worker, name));
        let (mut entries, mut addresses) = (self.entries.borrow_mut(), self.addresses.borrow_mut());
        if entries.len() <= index {
            entries.resize_with(index + 1, || Entry::Vacant);
        }
        if let Entry::Peer(old) = &entries[index] {
            addresses.remove(&old.link.peer());
        }
        if let Entry::Peer(new) = &entry {
            addresses.insert(new.link.peer(), index as u64);
        }
        entries[index] = entry;
    }

    fn entry_for(&self, worker: &Worker, name: &Name) -> Entry {
        match self.connect(worker, name) {
            Ok(link) => Entry::Peer(Peer {
                link,
                departure: Departure::Unknown.into(),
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

    /// Keeps a connection open until it ends by itself, or the endpoint is closed.
    pub(super) fn keep(&self, endpoint: ucp::Endpoint) {
        let mut owned = self.owned.borrow_mut();
        if owned.len() == owned.capacity() {
            let addresses = self.addresses.borrow();
            let is_live = |it| matches!(it, EndpointState::Connecting | EndpointState::Connected);
            owned.retain(|peer, it| is_live(it.state()) || addresses.contains_key(peer));
            (self.clients.borrow_mut()).retain(|_, peer| owned.contains_key(peer));
        }
        owned.entry(endpoint.peer()).or_insert(endpoint);
    }
}
