//! A worker's peers, by id and by address.

use std::{
    collections::{BTreeMap, VecDeque},
    ops::{Index, IndexMut},
};

use ahash::AHashMap;
use ucrux_uct::{Error, Result, SetupError};

use super::{End, Peer, Shared};
use crate::{
    PeerId, WorkerAddress,
    connection::{Connection, State},
    request::Slot,
    wire::{Prefix, WireId},
};

/// The ordinal of the connection that endpoints share unless they are separate.
const SHARED: u32 = 0;
/// How many ended connections wait for early packets. Nothing tells when the last has come.
const MAX_LINGERING: usize = 1024;

#[derive(Default)]
pub(crate) struct Peers {
    slots: Vec<Option<Box<Peer>>>,
    /// The last ids of the empty slots, oldest first.
    vacant: VecDeque<PeerId>,
    /// The connections that addresses lead to, by worker and ordinal. Each side numbers its
    /// connections to a worker in the same way, so two that are made at once meet as one.
    by_address: BTreeMap<(u64, u32), PeerId>,
    /// The connections whose peers may open early.
    by_alias: AHashMap<WireId, PeerId>,
    /// Oldest first.
    lingering: VecDeque<PeerId>,
    /// Withdrawn connections that have lost their slots, while their endpoints last.
    displaced: AHashMap<PeerId, Box<Peer>>,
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
        if let Some(key) = peer.listing {
            self.unlist(id, key, peer.predecessor);
        }
        if let Some(alias) = peer.listed_alias {
            self.by_alias.remove(&alias);
        }
        self.vacant.push_back(id);
        shared.peer_count -= 1;
    }

    /// Makes a connection in the place of a withdrawn one, whose wire id names the slot.
    pub(super) fn replace(&mut self, old: PeerId, shared: &Shared) -> Result<PeerId, SetupError> {
        let id = old.successor();
        let new = Box::new(Peer::new(Connection::new(id, shared)?));
        let mut withdrawn = (self.slots[id.index()].replace(new)).expect("it is present");
        self[id].connection.take_over(&mut withdrawn.connection);
        self[id].listing = withdrawn.listing;
        self.by_address.extend(withdrawn.listing.zip(Some(id)));
        if withdrawn.connection.holds.is_owned() {
            self.displaced.insert(old, withdrawn);
        }
        Ok(id)
    }

    /// Keeps an ended connection for the early packets that its peer sends until it hears of the end.
    /// It does not count as a peer meanwhile.
    pub(super) fn linger(&mut self, id: PeerId, shared: &mut Shared) {
        self[id].lingers = true;
        self.lingering.push_back(id);
        shared.peer_count -= 1;
        if self.lingering.len() > MAX_LINGERING {
            let oldest = self.lingering.pop_front().expect("it is not empty");
            self[oldest].lingers = false;
            shared.peer_count += 1;
            self[oldest].connection.wake(shared);
        }
    }

    /// Gives up an endpoint. `request` comes back if its connection is forgotten.
    pub(crate) fn close(&mut self, id: PeerId, request: Slot, shared: &mut Shared) -> Option<Slot> {
        let Some(peer) = self.of_endpoint(id) else {
            return Some(request);
        };
        peer.close(request, shared);
        if !peer.connection.holds.is_owned() {
            self.displaced.remove(&id);
        }
        None
    }

    /// Takes `id`, which is gone, out of the line of connections under `key`.
    fn unlist(&mut self, id: PeerId, key: (u64, u32), predecessor: Option<PeerId>) {
        let predecessor = predecessor.filter(|&it| self.get(it).is_some());
        let next = self.listed(key).find(|it| it.predecessor == Some(id));
        if let Some(next) = next.map(|it| it.connection.peer()) {
            self[next].predecessor = predecessor;
        } else if self.by_address.get(&key) == Some(&id) {
            self.by_address.remove(&key);
            self.by_address.extend(predecessor.map(|it| (key, it)));
        }
    }

    /// Makes the address of `worker` lead to `id`, in place of an earlier connection.
    pub(super) fn list(&mut self, id: PeerId, worker: u64, ordinal: u32) {
        let earlier = self
            .listed((worker, ordinal))
            .find(|it| it.connection.holds_back_next());
        self[id].predecessor = earlier.map(|it| it.connection.peer());
        self.by_address.insert((worker, ordinal), id);
        self[id].listing = Some((worker, ordinal));
    }

    /// Notes whether `id` must still wait for the connection that was listed before it.
    pub(super) fn review_hold_back(&mut self, id: PeerId) {
        let Some(peer) = self.get(id) else {
            return;
        };
        let mut earlier = std::iter::successors(Some(peer), |it| self.get(it.predecessor?)).skip(1);
        let Connection { link, wireup, .. } = &peer.connection;
        // A stranger may have stated the peer's id.
        let is_to_peer = |it: &Connection| {
            wireup
                .as_ref()
                .is_some_and(|own| !it.contradicts(&own.candidates.address))
        };
        let must_wait = link.remote_id().is_none()
            && earlier.any(|it| it.connection.holds_back_next() && is_to_peer(&it.connection));
        self[id].connection.is_held_back = must_wait;
    }

    /// The connection that a worker and an ordinal lead to, and then those that it has waited for.
    pub(super) fn listed(&self, key: (u64, u32)) -> impl Iterator<Item = &Peer> {
        let newest = self.by_address.get(&key).and_then(|&id| self.get(id));
        std::iter::successors(newest, |peer| self.get(peer.predecessor?))
    }

    /// Makes packets with `alias` count as those of `id`, unless either is taken.
    pub(super) fn add_alias(&mut self, id: PeerId, alias: WireId) {
        if self[id].connection.link.alias.is_none() && !self.by_alias.contains_key(&alias) {
            // A wire-up that has started over has forgotten its first.
            if let Some(earlier) = self[id].listed_alias.replace(alias) {
                self.by_alias.remove(&earlier);
            }
            self.by_alias.insert(alias, id);
            self[id].connection.link.alias = Some(alias);
        }
    }

    /// Whether a `Hello` is the first to tell of an endpoint that may send early under `alias`.
    pub(super) fn is_first_hold(&self, alias: WireId) -> bool {
        let known = self.by_alias.get(&alias).map(|&id| &self[id]);
        known.is_none_or(|it| !it.lingers && !it.connection.holds.by_peer())
    }

    /// Takes `alias` from a connection that has ended. It is false if a live one has it.
    pub(super) fn free_alias(&mut self, alias: WireId) -> bool {
        if let Some(&id) = self.by_alias.get(&alias) {
            if !matches!(self[id].connection.link.state, State::Ended(_)) {
                return false;
            }
            self[id].listed_alias = None;
            self.by_alias.remove(&alias);
        }
        true
    }

    /// Puts the wire id in the place of an alias for it.
    #[cold]
    pub(super) fn resolve(&mut self, prefix: Prefix, shared: &mut Shared) -> Prefix {
        let id = self.by_alias.get(&prefix.id()).copied();
        let Some(peer) = id.and_then(|id| self.get_mut(id)) else {
            return prefix;
        };
        let link = &mut peer.connection.link;
        if link.alias != Some(prefix.id()) || link.ensure_alive() == Err(Error::Closed) {
            return prefix;
        }
        if std::mem::take(&mut peer.is_unreported) {
            let (peer, cause) = (link.peer, Error::ConnectionReset);
            let unlogged = Some(SetupError::new(
                cause,
                "a peer has sent on a connection that had ended",
            ));
            shared.deferred.report_end(End {
                peer,
                cause,
                unlogged,
            });
        }
        link.peer_was_early = true;
        prefix.with_id(link.own_id)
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

    /// Like [`get_mut`](Self::get_mut), also if only its endpoints remember it.
    #[inline(always)]
    pub(crate) fn of_endpoint(&mut self, id: PeerId) -> Option<&mut Peer> {
        #[cold]
        fn displaced(peers: &mut AHashMap<PeerId, Box<Peer>>, id: PeerId) -> Option<&mut Peer> {
            peers.get_mut(&id).map(Box::as_mut)
        }
        let peer = self.slots.get_mut(id.index())?.as_deref_mut();
        (peer.filter(|it| it.connection.peer() == id))
            .or_else(|| displaced(&mut self.displaced, id))
    }

    /// The peer of a new operation.
    pub(crate) fn usable(&mut self, id: PeerId, shared: &mut Shared) -> Result<&mut Peer> {
        let peer = self.of_endpoint(id).ok_or(Error::Closed)?;
        peer.connection.ensure_usable(shared).map(|()| peer)
    }

    /// The peer of an operation that must go out now or not at all.
    #[inline(always)]
    pub(crate) fn clear(&mut self, id: PeerId, shared: &mut Shared) -> Result<&mut Peer> {
        #[cold]
        fn try_to_clear(peer: &mut Peer, shared: &mut Shared) -> Result<()> {
            peer.connection.ensure_usable(shared)?;
            peer.is_clear().then_some(()).ok_or(Error::NoResource)
        }
        let peer = self.of_endpoint(id).ok_or(Error::Closed)?;
        if !peer.is_clear() {
            try_to_clear(peer, shared)?;
        }
        Ok(peer)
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
