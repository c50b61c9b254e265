//! A worker's peers, by id and by address.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::{Index, IndexMut},
};

use ucrux_uct::{Error, Result, SetupError};

use super::{Peer, Shared};
use crate::{PeerId, WorkerAddress, connection::Connection, wire::WireId};

/// The ordinal of the connection that endpoints share unless they are separate.
const SHARED: u32 = 0;

#[derive(Default)]
pub(crate) struct Peers {
    slots: Vec<Option<Box<Peer>>>,
    /// The last ids of the empty slots, oldest first.
    vacant: VecDeque<PeerId>,
    /// The connections that addresses lead to, by worker and ordinal. Each side numbers its
    /// connections to a worker in the same way, so two that are made at once meet as one.
    by_address: BTreeMap<(u64, u32), PeerId>,
}

impl Peers {
    pub(super) fn add(&mut self, shared: &mut Shared) -> Result<PeerId, SetupError> {
        if shared.is_closed {
            return Err(Error::Closed.into());
        }
        let id = match self.vacant.front() {
            Some(last) => last.successor(),
            None if self.slots.len() < WireId::INDICES => PeerId::first_at(self.slots.len()),
            None => {
                let message = format!("a worker has at most {} peers", WireId::INDICES);
                return Err(SetupError::new(Error::LimitReached, message));
            }
        };
        let peer = Some(Box::new(Peer::new(Connection::new(id, shared)?)));
        match self.vacant.pop_front() {
            Some(_) => self.slots[id.index()] = peer,
            None => self.slots.push(peer),
        }
        shared.peer_count += 1;
        Ok(id)
    }

    pub(super) fn remove(&mut self, id: PeerId, shared: &mut Shared) {
        let peer = self.slots[id.index()].take().expect("it is present");
        if let Some(key) = peer
            .listing
            .filter(|key| self.by_address.get(key) == Some(&id))
        {
            self.by_address.remove(&key);
        }
        self.vacant.push_back(id);
        shared.peer_count -= 1;
    }

    /// Makes the address of `worker` lead to `id`, in place of an earlier connection.
    pub(super) fn list(&mut self, id: PeerId, worker: u64, ordinal: u32) {
        self.by_address.insert((worker, ordinal), id);
        self[id].listing = Some((worker, ordinal));
    }

    pub(super) fn listed(&mut self, worker: u64, ordinal: u32) -> Option<&mut Peer> {
        self.get_mut(*self.by_address.get(&(worker, ordinal))?)
    }

    /// The connection to `address` for a new endpoint, or else the ordinal for a new one. A separate
    /// endpoint joins the oldest connection that the peer has made and this side has never used.
    pub(super) fn for_endpoint(
        &self,
        address: &WorkerAddress,
        is_separate: bool,
    ) -> Result<PeerId, u32> {
        let worker = address.worker;
        let (mut free, last) = match is_separate {
            true => (SHARED + 1, u32::MAX),
            false => (SHARED, SHARED),
        };
        for (&(_, ordinal), &id) in self.by_address.range((worker, free)..=(worker, last)) {
            let (connection, stream) = (&self[id].connection, &self[id].stream);
            let is_alive = connection.link.ensure_alive().is_ok();
            let is_owned = connection.holds.is_owned();
            // What the peer has streamed outlasts its close, and is for the next endpoint.
            let is_of_use = !connection.is_closing()
                && !connection.contradicts(address)
                && (is_alive || (stream.has_bytes() && !is_owned));
            if is_of_use && !(is_separate && connection.holds.was_ever_owned()) {
                return Ok(id);
            }
            free += u32::from(ordinal == free && is_of_use);
        }
        Err(free)
    }

    /// The peer in a slot, whatever its id.
    #[inline(always)]
    pub(super) fn at(&mut self, index: usize) -> Option<&mut Peer> {
        self.slots.get_mut(index)?.as_deref_mut()
    }

    #[inline(always)]
    pub(crate) fn get(&self, id: PeerId) -> Option<&Peer> {
        let peer = self.slots.get(id.index())?.as_deref();
        peer.filter(|peer| peer.connection.peer() == id)
    }

    #[inline(always)]
    pub(crate) fn get_mut(&mut self, id: PeerId) -> Option<&mut Peer> {
        (self.at(id.index())).filter(|peer| peer.connection.peer() == id)
    }

    /// The peer of a new operation.
    pub(crate) fn usable(&mut self, id: PeerId, shared: &mut Shared) -> Result<&mut Peer> {
        let peer = self.get_mut(id).ok_or(Error::Closed)?;
        peer.connection.ensure_usable(shared).map(|()| peer)
    }

    /// The peer of an operation that must go out now or not at all.
    #[inline(always)]
    pub(crate) fn clear(&mut self, id: PeerId, shared: &mut Shared) -> Result<&mut Peer> {
        #[cold]
        fn why_not(peer: &mut Peer, shared: &mut Shared) -> Error {
            (peer.connection.ensure_usable(shared).err()).unwrap_or(Error::NoResource)
        }
        let peer = self.get_mut(id).ok_or(Error::Closed)?;
        if peer.is_clear() {
            Ok(peer)
        } else {
            Err(why_not(peer, shared))
        }
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.slots.iter().filter_map(Option::as_deref)
    }

    pub(crate) fn iter_mut(&mut self) -> impl Iterator<Item = &mut Peer> {
        self.slots.iter_mut().filter_map(Option::as_deref_mut)
    }
}

impl Index<PeerId> for Peers {
    type Output = Peer;

    fn index(&self, id: PeerId) -> &Peer {
        self.get(id).expect("the peer is present")
    }
}

impl IndexMut<PeerId> for Peers {
    fn index_mut(&mut self, id: PeerId) -> &mut Peer {
        self.get_mut(id).expect("the peer is present")
    }
}
