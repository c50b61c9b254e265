//! The live peers of an interface, by name.

use std::{collections::VecDeque, rc::Rc};

use ahash::AHashMap;
use ucrux_uct::{Error, SetupError};

use super::{End, Local, call::Call, peer::Peer};
use crate::{
    crowding::Place,
    handshake::{IfaceAddress, Received},
    memory::Owner,
};

/// How many peers' processes one sweep asks after.
const CHECKS_PER_SWEEP: usize = 16;
/// So many stay until the next sweep after their last endpoint has closed, for a program that connects
/// anew for each request.
const MAX_UNUSED: usize = 8;

#[derive(Default)]
pub(super) struct Peers {
    by_name: AHashMap<u64, Rc<Peer>>,
    /// Those that no endpoint uses, oldest first.
    unused: VecDeque<u64>,
    next_check: usize,
}

impl Peers {
    /// The peer at `address`, unless reaching it takes a call.
    pub(super) fn reach(
        &mut self,
        address: &IfaceAddress,
        local: &Rc<Local>,
    ) -> Result<Option<Rc<Peer>>, SetupError> {
        let name = address.name;
        if self.unused.contains(&name) && self.by_name[&name].is_gone() {
            self.remove(name);
        }
        let peer = match self.by_name.get(&name) {
            Some(known) => Some(Rc::clone(known)),
            None => match Peer::attach(address, local) {
                Err(error) if error.kind() == Error::LimitReached && self.has_unused() => {
                    self.drop_unused(0);
                    return self.reach(address, local);
                }
                attached => attached?.map(Rc::new),
            },
        };
        Ok(peer
            .filter(|it| it.serves(address))
            .map(|it| self.take_up(name, it)))
    }

    pub(super) fn welcomed(
        &mut self,
        call: &Call,
        owner: Owner,
        files: &mut Received,
        local: &Rc<Local>,
    ) -> Result<Rc<Peer>, SetupError> {
        let peer = match self.by_name.get(&call.callee.name) {
            Some(known) => Rc::clone(known),
            None => Rc::new(Peer::welcomed(call, owner, files, local)?),
        };
        Ok(self.take_up(call.callee.name, peer))
    }

    fn take_up(&mut self, name: u64, peer: Rc<Peer>) -> Rc<Peer> {
        self.unused.retain(|&it| it != name);
        self.by_name.insert(name, Rc::clone(&peer));
        peer
    }

    /// An endpoint to it has closed.
    pub(super) fn release(&mut self, name: u64) {
        let is_unused = self
            .by_name
            .get(&name)
            .is_some_and(|peer| Rc::strong_count(peer) == 1);
        if is_unused && !self.unused.contains(&name) {
            self.unused.push_back(name);
            self.drop_unused(MAX_UNUSED);
        }
    }

    pub(super) fn has_unused(&self) -> bool {
        !self.unused.is_empty()
    }

    fn drop_unused(&mut self, kept: usize) {
        for name in self.unused.drain(..self.unused.len().saturating_sub(kept)) {
            self.by_name.remove(&name);
        }
    }

    pub(super) fn hear_of_room(&self, name: u64) {
        if let Some(peer) = self.by_name.get(&name) {
            peer.hear_of_room();
        }
    }

    /// Forgets a peer that is gone, and tells how it ended.
    pub(super) fn remove(&mut self, name: u64) -> Option<End> {
        let peer = self.by_name.remove(&name)?;
        self.unused.retain(|&it| it != name);
        peer.unwatch();
        Some(peer.end())
    }

    /// Drops the unused ones, asks after the next few, and names those that are gone.
    pub(super) fn sweep(&mut self) -> Vec<u64> {
        self.drop_unused(0);
        let first = if self.next_check < self.by_name.len() {
            self.next_check
        } else {
            0
        };
        self.next_check = first + CHECKS_PER_SWEEP;
        let some = self.by_name.iter().skip(first).take(CHECKS_PER_SWEEP);
        some.filter(|(_, peer)| peer.is_gone())
            .map(|(&name, _)| name)
            .collect()
    }

    pub(super) fn places(&self) -> impl Iterator<Item = Place> {
        self.by_name.values().map(|peer| peer.place())
    }

    pub(super) fn len(&self) -> usize {
        self.by_name.len()
    }
}
