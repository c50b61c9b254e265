//! The remote interfaces that this one deals with. Endpoints to the same one share its entry.

use std::{
    ops::{Index, IndexMut},
    rc::Rc,
};

use ahash::AHashMap;
use slab::Slab;
use smallvec::SmallVec;
use ucrux_uct::{Error, SetupError};

use super::{monitor::Silence, neighbours::Neighbours, notice::Contact};
use crate::{driver::Resources, keepalive::Locality, queue::Destination};

/// What an endpoint needs of its peer to send, one pointer away.
pub(super) struct Route {
    pub(super) destination: Destination,
    pub(super) peer: u32,
}

pub(super) struct Peer {
    pub(super) route: Rc<Route>,
    pub(super) contact: Contact,
    /// The indices of the endpoints to it.
    pub(super) endpoints: SmallVec<[u32; 2]>,
    /// The grants for it that are queued or in flight.
    pub(super) grants: u32,
    /// How often it is probed while there are endpoints to it.
    pub(super) locality: Locality,
    /// Whether it has our hello, and so will say goodbye.
    pub(super) greeted: bool,
    /// Whether we have its hello, and so must say goodbye.
    pub(super) watching: bool,
    /// Whether the monitor has a work request in flight for it.
    pub(super) has_control_in_flight: bool,
    /// Present while it is a suspect.
    pub(super) silence: Option<Silence>,
    /// How it ended. Its address then leads to a new entry.
    pub(super) ended: Option<Error>,
}

impl Peer {
    /// Whether either side knows of the other.
    pub(super) fn is_connected(&self) -> bool {
        self.ended.is_none() && (self.greeted || self.watching || !self.endpoints.is_empty())
    }

    pub(super) fn is_unused(&self) -> bool {
        !self.is_connected()
            && self.endpoints.is_empty()
            && self.grants == 0
            && !self.has_control_in_flight
    }
}

#[derive(Default)]
pub(super) struct Peers {
    entries: Slab<Peer>,
    by_contact: AHashMap<Contact, u32>,
    neighbours: Neighbours,
}

impl Peers {
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    pub(super) fn keys(&self) -> Vec<u32> {
        self.entries.iter().map(|(key, _)| key as u32).collect()
    }

    pub(super) fn any(&self, test: impl Fn(&Peer) -> bool) -> bool {
        self.entries.iter().any(|(_, peer)| test(peer))
    }

    pub(super) fn find(&self, contact: &Contact) -> Option<u32> {
        self.by_contact.get(contact).copied()
    }

    pub(super) fn find_or_add(
        &mut self,
        contact: Contact,
        resources: &Resources,
    ) -> Result<u32, SetupError> {
        if let Some(key) = self.find(&contact) {
            return Ok(key);
        }
        let (target, secret) = (contact.target.get(), contact.key.get());
        let destination = self
            .neighbours
            .resolve(contact.location(), &resources.path, resources.read_clock())?
            .to_target(target, secret);
        let peer = self.entries.vacant_key() as u32;
        let key = self.entries.insert(Peer {
            route: Rc::new(Route { destination, peer }),
            contact,
            endpoints: SmallVec::new(),
            grants: 0,
            locality: Locality::OtherHost,
            greeted: false,
            watching: false,
            has_control_in_flight: false,
            silence: None,
            ended: None,
        }) as u32;
        self.by_contact.insert(contact, key);
        Ok(key)
    }

    /// Tells whether it was still alive.
    pub(super) fn end(&mut self, key: u32, cause: Error) -> bool {
        let peer = &mut self.entries[key as usize];
        let was_alive = peer.ended.is_none();
        if was_alive {
            peer.ended = Some(cause);
            self.by_contact.remove(&peer.contact);
        }
        was_alive
    }

    pub(super) fn remove(&mut self, key: u32) {
        self.end(key, Error::Closed);
        self.entries.remove(key as usize);
    }
}

impl Index<u32> for Peers {
    type Output = Peer;

    #[inline(always)]
    fn index(&self, key: u32) -> &Peer {
        &self.entries[key as usize]
    }
}

impl IndexMut<u32> for Peers {
    #[inline(always)]
    fn index_mut(&mut self, key: u32) -> &mut Peer {
        &mut self.entries[key as usize]
    }
}
