//! A worker's peers.

use std::{
    collections::VecDeque,
    num::NonZeroU64,
    ops::{Index, IndexMut},
};

use ucrux_uct::{EndpointState, Error, Pending, Result};

use super::{
    Engine,
    flow::{Inflow, Outflow},
    hold::Holds,
    lane::{Lane, Packet},
    order::Order,
    request::RequestId,
    single_copy::SingleCopy,
    target::Refusals,
    wireup::Wireup,
};
use crate::{Envelope, PeerId};

/// A wire id is an index of this many bits, under the low bits of the slot's generation.
const INDEX_BITS: u32 = 22;
const INDEX_MASK: u32 = (1 << INDEX_BITS) - 1;
/// Its index is that of no slot.
pub(super) const NO_WIRE_ID: u32 = u32::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    Vacant,
    /// Nothing has been sent, and nothing needs to be yet.
    Idle,
    Wiring,
    Open,
    /// The path has ended, and what the peer sent before that is still coming in.
    Draining(Error),
    Ended(Error),
}

/// Where the fragments of the message that came last go.
#[derive(Default)]
pub(super) enum Incoming {
    #[default]
    Nothing,
    Request(RequestId),
    Stash(usize),
    Active {
        id: u16,
        header: u64,
        bytes: Vec<u8>,
    },
}

pub(super) enum Job {
    Request(RequestId),
    Packet(Packet),
}

pub(super) struct Peer {
    pub(super) id: PeerId,
    /// What the peer's packets start with, and what ours start with. Ours is zero until known.
    pub(super) wire_id: u32,
    pub(super) remote_id: u32,
    pub(super) phase: Phase,
    /// Whether its goodbye is on the way.
    pub(super) closing: bool,
    /// Whether it is on the list of peers to pump.
    pub(super) woken: bool,
    pub(super) use_device_rdma: bool,
    /// Once open: the lane for packets, then any that only access memory.
    pub(super) lanes: Vec<Lane>,
    /// The envelopes of the last messages each way, which compact ones refer to.
    pub(super) sent_envelope: Envelope,
    pub(super) received_envelope: Envelope,
    pub(super) outflow: Outflow,
    pub(super) inflow: Inflow,
    /// The length from which messages use a rendezvous.
    pub(super) rendezvous_from: usize,
    pub(super) single_copy: SingleCopy,
    /// The user's operations, which start in order.
    pub(super) ordered: VecDeque<RequestId>,
    /// Transfers that are over, and whose notices go between two of those.
    pub(super) notices: VecDeque<RequestId>,
    /// What the peer asked for. It takes turns with `ordered`, so neither can hold up the other.
    pub(super) replies: VecDeque<Job>,
    /// Small packets that go before both.
    pub(super) control: VecDeque<Packet>,
    pub(super) pending: Option<Pending>,
    pub(super) incoming: Incoming,
    /// How many bytes `incoming` still needs.
    pub(super) missing: usize,
    /// How many packets of emulated accesses were sent.
    pub(super) emulated: u64,
    pub(super) order: Order,
    /// Why the peer's latest emulated puts or atomics were refused.
    pub(super) refusal: Option<Error>,
    pub(super) refusals: Refusals,
    pub(super) owners: u32,
    pub(super) holds: Holds,
    /// The slots of its requests, in no order.
    pub(super) requests: Vec<usize>,
    pub(super) wireup: Option<Box<Wireup>>,
}

impl Peer {
    fn new(id: PeerId, wire_id: u32, phase: Phase) -> Self {
        Self {
            id,
            wire_id,
            remote_id: 0,
            phase,
            closing: false,
            woken: false,
            use_device_rdma: false,
            lanes: Vec::new(),
            sent_envelope: Envelope::tagged(0),
            received_envelope: Envelope::tagged(0),
            outflow: Outflow::default(),
            inflow: Inflow::default(),
            rendezvous_from: 0,
            single_copy: SingleCopy::default(),
            ordered: VecDeque::new(),
            notices: VecDeque::new(),
            replies: VecDeque::new(),
            control: VecDeque::new(),
            pending: None,
            incoming: Incoming::Nothing,
            missing: 0,
            emulated: 0,
            order: Order::default(),
            refusal: None,
            refusals: Refusals::default(),
            owners: 0,
            holds: Holds::default(),
            requests: Vec::new(),
            wireup: None,
        }
    }

    /// Whether a new operation may go out without waiting in line. A closing peer has its goodbye
    /// there until it has ended.
    #[inline]
    pub(super) fn is_clear(&self) -> bool {
        self.phase == Phase::Open && self.ordered.is_empty()
    }

    /// Why it has ended, if it has.
    #[inline]
    pub(super) fn ensure_alive(&self) -> Result<()> {
        match self.phase {
            Phase::Idle | Phase::Wiring | Phase::Open => Ok(()),
            Phase::Draining(cause) | Phase::Ended(cause) => Err(cause),
            Phase::Vacant => Err(Error::Closed),
        }
    }

    #[inline]
    pub(super) fn header(&self, argument: u32) -> u64 {
        crate::wire::header(self.remote_id, argument)
    }
}

#[derive(Default)]
pub(super) struct Peers {
    slots: Vec<Peer>,
    /// Oldest first, so that a wire id is not used again soon.
    vacant: VecDeque<usize>,
}

impl Peers {
    pub(super) fn add(&mut self) -> Result<usize> {
        let index = self.vacant.pop_front().unwrap_or(self.slots.len());
        if index >= INDEX_MASK as usize {
            return Err(Error::LimitReached);
        }
        let last = self
            .slots
            .get(index)
            .map_or(0, |old| old.id.to_bits() >> 32);
        let mut generation = (last as u32).wrapping_add(1);
        if generation << INDEX_BITS == 0 {
            generation += 1;
        }
        let id = NonZeroU64::new(u64::from(generation) << 32 | index as u64);
        let id = PeerId(id.expect("the generation is not zero"));
        let peer = Peer::new(id, generation << INDEX_BITS | index as u32, Phase::Idle);
        match self.slots.get_mut(index) {
            Some(slot) => *slot = peer,
            None => self.slots.push(peer),
        }
        Ok(index)
    }

    pub(super) fn remove(&mut self, index: usize) {
        self.slots[index] = Peer::new(self.slots[index].id, NO_WIRE_ID, Phase::Vacant);
        self.vacant.push_back(index);
    }

    /// The slot of `id`, which may be vacant.
    #[inline]
    pub(super) fn find(&self, id: PeerId) -> Result<usize> {
        match self.slots.get(id.index()) {
            Some(peer) if peer.id == id => Ok(id.index()),
            _ => Err(Error::Closed),
        }
    }

    /// The slot of `id`, unless that is vacant.
    #[inline]
    pub(super) fn find_present(&self, id: PeerId) -> Option<usize> {
        (self.find(id).ok()).filter(|&index| self.slots[index].phase != Phase::Vacant)
    }

    #[inline]
    pub(super) fn by_wire_id(&self, wire_id: u32) -> Option<usize> {
        let index = (wire_id & INDEX_MASK) as usize;
        (self.slots.get(index)?.wire_id == wire_id).then_some(index)
    }

    pub(super) fn count(&self) -> usize {
        self.slots.len() - self.vacant.len()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Peer> {
        self.slots.iter()
    }
}

impl Index<usize> for Peers {
    type Output = Peer;

    #[inline]
    fn index(&self, index: usize) -> &Peer {
        &self.slots[index]
    }
}

impl IndexMut<usize> for Peers {
    #[inline]
    fn index_mut(&mut self, index: usize) -> &mut Peer {
        &mut self.slots[index]
    }
}

impl Engine {
    /// The peer of a new operation, whose wire-up this starts if need be.
    #[inline]
    pub(super) fn usable(&mut self, id: PeerId) -> Result<usize> {
        let index = self.peers.find(id)?;
        if self.peers[index].phase == Phase::Idle {
            self.wire_up(index);
        }
        let peer = &self.peers[index];
        if peer.closing {
            return Err(Error::Closed);
        }
        peer.ensure_alive().map(|()| index)
    }

    /// The peer of an operation that must go out now or not at all.
    #[inline(always)]
    pub(super) fn clear(&mut self, id: PeerId) -> Result<usize> {
        let index = self.peers.find(id)?;
        if self.peers[index].is_clear() {
            return Ok(index);
        }
        Err(self.why_not_clear(id))
    }

    #[cold]
    fn why_not_clear(&mut self, id: PeerId) -> Error {
        self.usable(id).err().unwrap_or(Error::NoResource)
    }

    pub(crate) fn state_of(&self, id: PeerId) -> EndpointState {
        let Ok(peer) = self.peers.find(id).map(|index| &self.peers[index]) else {
            return EndpointState::Closed;
        };
        match peer.ensure_alive() {
            Err(Error::Canceled) => EndpointState::Canceled,
            Err(Error::Closed) => EndpointState::Closed,
            _ if peer.closing => EndpointState::Closed,
            Err(Error::PeerClosed) => EndpointState::PeerClosed,
            Err(cause) => EndpointState::Failed(cause),
            Ok(()) if peer.phase == Phase::Open => EndpointState::Connected,
            Ok(()) => EndpointState::Connecting,
        }
    }

    pub(crate) fn set_use_device_rdma(&mut self, id: Option<PeerId>, value: bool) {
        match id.map(|id| self.peers.find(id)) {
            Some(Ok(index)) => self.peers[index].use_device_rdma = value,
            Some(Err(_)) => {}
            None => {
                self.use_device_rdma = value;
                (self.peers.slots.iter_mut()).for_each(|peer| peer.use_device_rdma = value);
            }
        }
    }

    pub(crate) fn has_headroom(&self, id: PeerId) -> bool {
        let lane = (self.peers.find(id).ok()).and_then(|it| self.peers[it].lanes.first());
        lane.is_none_or(|it| it.endpoint.has_headroom())
    }

    pub(crate) fn uses_device_rdma(&self, id: PeerId) -> bool {
        let index = self.peers.find(id);
        index.map_or(self.use_device_rdma, |it| self.peers[it].use_device_rdma)
    }
}
