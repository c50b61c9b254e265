//! The lanes to one peer, and the numbered sequence of packets each way.

use std::{collections::VecDeque, rc::Rc};

use smallvec::SmallVec;
use ucrux_ucs::racy::LINE;
use ucrux_uct::{self as uct, Error, Result, Writer};
use zerocopy::{Immutable, IntoBytes, little_endian::U64};

use super::{
    rails::{Rails, Traffic},
    select::Ends,
};
use crate::{
    PeerId,
    context::ResourceId,
    engine::Shared,
    wire::{Header, Kind, Prefix, WireId},
};

/// Where a connection is in its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    /// Nothing has been sent, and nothing needs to be yet.
    Idle,
    Wiring,
    Open,
    /// Nothing more is sent, and what the peer had sent is still coming in.
    Draining(Error),
    Ended(Error),
}

/// One transport endpoint to the peer.
pub(crate) struct Lane {
    pub(crate) endpoint: uct::EndpointRef,
    /// `None` if the wire-up keeps the endpoint, as one of a pair.
    owner: Option<Rc<uct::Endpoint>>,
    pub(crate) ends: Ends,
}

impl Lane {
    pub(crate) fn owning(endpoint: uct::Endpoint, ends: Ends) -> Self {
        Self {
            endpoint: endpoint.handle(),
            owner: Some(Rc::new(endpoint)),
            ends,
        }
    }

    pub(super) fn borrowing(endpoint: &uct::Endpoint, ends: Ends) -> Self {
        Self {
            endpoint: endpoint.handle(),
            owner: None,
            ends,
        }
    }

    /// Its transport, and the device that it really takes.
    pub(crate) fn name(&self, shared: &Shared) -> String {
        let md = &shared.resource(self.ends.local).md;
        let device = self.endpoint.detour();
        format!(
            "{}/{}",
            md.transport(),
            device.as_ref().unwrap_or(&md.device().name)
        )
    }

    pub(super) fn is_owned(&self) -> bool {
        self.owner.is_some()
    }

    /// Cancels what the transport still does on it.
    pub(super) fn cancel(&self) {
        if self.endpoint.in_flight() > 0 {
            let _ = self.endpoint.cancel(None);
        }
    }

    pub(super) fn share(&self) -> Self {
        Self {
            endpoint: self.endpoint.clone(),
            owner: self.owner.clone(),
            ends: self.ends,
        }
    }

    pub(crate) fn send<H: Header>(&self, prefix: Prefix, header: H, payload: &[u8]) -> Result<()> {
        (self.endpoint).am_copy(H::KIND.id(), Head::new(prefix, header).as_bytes(), payload)
    }
}

#[derive(Immutable, IntoBytes)]
#[repr(C, packed)]
pub(super) struct Head<H> {
    prefix: U64,
    header: H,
}

impl<H> Head<H> {
    #[inline(always)]
    pub(super) fn new(prefix: Prefix, header: H) -> Self {
        let prefix = prefix.0.into();
        Self { prefix, header }
    }
}

/// A lane's place in its link, or among the link's rails if it has them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct LaneId(pub(crate) usize);

impl LaneId {
    /// The lane of packets. Any other only accesses memory.
    pub(crate) const MAIN: Self = Self(0);
}

/// Why an operation's step got nowhere.
#[derive(Clone, Copy)]
pub(crate) enum Stop {
    /// The lane has no room now.
    Full(LaneId),
    /// A lane has ended, and with it the connection.
    Broken(Error),
    /// The operation has failed, and the connection goes on.
    Failed(Error),
}

impl From<Error> for Stop {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

impl From<Stop> for Error {
    fn from(stop: Stop) -> Self {
        match stop {
            Stop::Full(_) => Self::NoResource,
            Stop::Broken(error) | Stop::Failed(error) => error,
        }
    }
}

pub(crate) struct Link {
    pub(crate) peer: PeerId,
    pub(crate) state: State,
    /// `None` until the connection is open, once it has ended, and if it has rails.
    main: Option<Lane>,
    other_lanes: Vec<Lane>,
    pub(crate) rails: Option<Box<Rails>>,
    /// The longest packet of the main lane.
    max_packet: usize,
    /// Whether the main lane can gather packets.
    pub(crate) gathers: bool,
    pub(crate) own_id: WireId,
    remote_id: Option<WireId>,
    /// What the peer's first packets carry in place of `own_id` if it opens early, and whether it has.
    pub(crate) alias: Option<WireId>,
    pub(crate) peer_was_early: bool,
    next_sent: Prefix,
    next_received: Prefix,
    /// The id of the one interface on which the peer's packets count, or a number that is no id. That
    /// takes one comparison, where an `Option` takes two.
    inbound: u16,
    /// Small packets that found no room, and go before everything else.
    control: VecDeque<(Kind, SmallVec<[u8; 64]>)>,
}

impl Link {
    pub(super) fn new(peer: PeerId, own_id: WireId) -> Self {
        Self {
            peer,
            state: State::Idle,
            main: None,
            other_lanes: Vec::new(),
            rails: None,
            max_packet: 0,
            gathers: false,
            own_id,
            remote_id: None,
            alias: None,
            peer_was_early: false,
            next_sent: Prefix::default(),
            next_received: own_id.first_prefix(),
            inbound: u16::MAX,
            control: VecDeque::new(),
        }
    }

    /// Why it has ended, if it has.
    #[inline]
    pub(crate) fn ensure_alive(&self) -> Result<()> {
        match self.state {
            State::Idle | State::Wiring | State::Open => Ok(()),
            State::Draining(cause) | State::Ended(cause) => Err(cause),
        }
    }

    pub(crate) fn remote_id(&self) -> Option<WireId> {
        self.remote_id
    }

    /// Only the first call counts.
    pub(crate) fn learn_remote_id(&mut self, id: WireId) {
        self.remote_id.get_or_insert(id);
    }

    /// Whether it was opened before the peer had answered, and the answer is still to come.
    pub(crate) fn is_early(&self) -> bool {
        self.next_sent.has_alias()
    }

    /// Whether it is open, and the peer has answered.
    pub(crate) fn is_established(&self) -> bool {
        self.state == State::Open && !self.is_early()
    }

    /// Makes later packets carry `id`: the peer's, or an alias.
    pub(super) fn address_to(&mut self, id: WireId) {
        self.next_sent = self.next_sent.with_id(id);
    }

    pub(crate) fn inbound(&self) -> Option<ResourceId> {
        self.inbound.try_into().ok().map(ResourceId)
    }

    /// Notes where the peer's packets will arrive, unless some have.
    pub(super) fn expect_on(&mut self, resource: ResourceId) {
        if !self.has_received() {
            self.inbound = resource.0.into();
        }
    }

    pub(crate) fn next_received(&self) -> Prefix {
        self.next_received
    }

    /// It is false too whenever the sequence number wraps around.
    pub(crate) fn has_received(&self) -> bool {
        self.next_received != self.own_id.first_prefix()
    }

    pub(super) fn has_sent(&self) -> bool {
        self.next_sent != self.next_sent.id().first_prefix()
    }

    /// Takes no further packet.
    pub(crate) fn stop_receiving(&mut self) {
        self.inbound = u16::MAX;
    }

    /// Whether a packet that arrived on `resource` is the peer's next.
    #[inline(always)]
    pub(crate) fn expects(&self, prefix: Prefix, resource: ResourceId) -> bool {
        prefix == self.next_received && self.inbound == resource.0.into()
    }

    #[inline(always)]
    pub(crate) fn count_received(&mut self) {
        self.next_received.advance();
    }

    pub(super) fn open(&mut self, main: Lane, max_packet: usize) {
        self.gathers = main.endpoint.can_gather();
        (self.state, self.max_packet) = (State::Open, max_packet);
        self.main = Some(main);
    }

    /// Sends every packet on `rails` from now on. None may have been sent yet.
    pub(super) fn open_on(&mut self, rails: Rails) {
        (self.state, self.max_packet) = (State::Open, size_of::<Prefix>() + rails.max_body());
        self.rails = Some(Box::new(rails));
    }

    pub(super) fn take_main(&mut self) -> Option<Lane> {
        self.main.take()
    }

    /// Closes every lane, and cancels what the transports still do on them.
    pub(super) fn end(&mut self, cause: Error) {
        (self.state, self.control) = (State::Ended(cause), VecDeque::new());
        let lanes = self
            .main
            .take()
            .into_iter()
            .chain(self.other_lanes.drain(..));
        lanes.for_each(|lane| lane.cancel());
        self.rails.iter_mut().for_each(|rails| rails.end());
    }

    /// Names the lanes that its packets may take. It is empty until it is open.
    pub(super) fn describe(&self, shared: &Shared) -> String {
        let rails = self.rails.iter().flat_map(|it| it.set.table.data_rails());
        let rails = rails.map(|(_, ends)| shared.resource(ends.local).to_string());
        let names: Vec<_> = rails
            .chain(self.main.iter().map(|it| it.name(shared)))
            .collect();
        names.join(" and ")
    }

    /// Every lane of a link without rails.
    pub(crate) fn lanes(&self) -> impl Iterator<Item = (LaneId, &Lane)> {
        (0..)
            .map(LaneId)
            .zip(self.main.iter().chain(&self.other_lanes))
    }

    /// The lane of short packets. With rails it changes, and there is none while all are down.
    #[inline(always)]
    pub(crate) fn main(&self) -> Option<&Lane> {
        let main_rail = || self.rails.as_ref()?.set.table.main_lane();
        self.main.as_ref().or_else(main_rail)
    }

    /// The link must be open or draining, and have no rails.
    pub(crate) fn lane(&self, id: LaneId) -> &Lane {
        self.find_lane(id).expect("it has not ended")
    }

    fn find_lane(&self, LaneId(index): LaneId) -> Option<&Lane> {
        (index.checked_sub(1)).map_or(self.main.as_ref(), |index| self.other_lanes.get(index))
    }

    pub(super) fn add_lane(&mut self, lane: Lane) -> LaneId {
        self.other_lanes.push(lane);
        LaneId(self.other_lanes.len())
    }

    /// What a transport's `error` on `lane` means for an operation.
    #[cold]
    pub(crate) fn stop(&self, lane: LaneId, error: Error) -> Stop {
        match self.find_lane(lane) {
            _ if error == Error::NoResource => Stop::Full(lane),
            _ if self.rails.is_some() => Stop::Failed(error),
            Some(lane) if lane.endpoint.state().is_alive() => Stop::Failed(error),
            _ => Stop::Broken(error),
        }
    }

    /// How much payload fits in a packet with this header.
    #[inline(always)]
    pub(crate) fn room<H: Header>(&self) -> usize {
        self.max_packet.saturating_sub(size_of::<Head<H>>())
    }

    /// Sends a packet now or not at all.
    #[inline(always)]
    pub(crate) fn try_send<H: Header>(&mut self, header: H, payload: &[u8]) -> Result<()> {
        // Counting it first leaves nothing to keep in registers across the transport's call.
        let head = Head::new(self.next_sent, header);
        self.next_sent.advance();
        if let Some(lane) = &self.main
            && (lane.endpoint).try_am_copy(H::KIND.id(), head.as_bytes(), payload)
        {
            return Ok(());
        }
        self.send_by_driver(head.header, payload)
    }

    /// Sends the packet that was just counted. Its header comes in registers: a call with an address
    /// would have every send build it on the stack.
    #[cold]
    #[inline(never)]
    fn send_by_driver<H: Header>(&mut self, header: H, payload: &[u8]) -> Result<()> {
        self.next_sent.retreat();
        match (&self.main, &mut self.rails) {
            (Some(lane), _) => lane.send(self.next_sent, header, payload)?,
            (None, Some(rails)) => rails.send(header, payload)?,
            (None, None) => return Err(Error::NoResource),
        }
        self.next_sent.advance();
        Ok(())
    }

    /// Like [`try_send`](Self::try_send), for an operation's step.
    pub(crate) fn send<H: Header>(&mut self, header: H, payload: &[u8]) -> Result<(), Stop> {
        (self.try_send(header, payload)).map_err(|error| self.stop(LaneId::MAIN, error))
    }

    /// Sends a packet whose payload `pack` writes, which runs only if there is room. The packet
    /// goes even if `pack` fails.
    pub(crate) fn send_with<H: Header, R>(
        &mut self,
        header: H,
        traffic: Traffic,
        pack: impl FnOnce(&mut Writer<'_>) -> Result<R>,
    ) -> Result<R, Stop> {
        self.send_packed(H::KIND, traffic, |writer| {
            writer.put(header.as_bytes());
            pack(writer)
        })
    }

    /// Like [`send_with`](Self::send_with), with padding before the payload, whose length `header`
    /// is given. It aligns the payload like the address `source`, which makes the copy faster.
    pub(crate) fn send_aligned<H: Header, R>(
        &mut self,
        source: usize,
        header: impl FnOnce(u8) -> H,
        traffic: Traffic,
        pack: impl FnOnce(&mut Writer<'_>) -> Result<R>,
    ) -> Result<R, Stop> {
        self.send_packed(H::KIND, traffic, |writer| {
            let padding = source.wrapping_sub(writer.address() + size_of::<H>()) % LINE;
            writer.put(header(padding as u8).as_bytes());
            writer.put(&[0; LINE][..padding]);
            pack(writer)
        })
    }

    #[inline(always)]
    fn send_packed<R>(
        &mut self,
        kind: Kind,
        traffic: Traffic,
        pack: impl FnOnce(&mut Writer<'_>) -> Result<R>,
    ) -> Result<R, Stop> {
        let mut packed = Err(Error::Io);
        let sent = match (&self.main, &mut self.rails) {
            (Some(lane), _) => (lane.endpoint)
                .am_bcopy(kind.id(), |writer| {
                    writer.put(&self.next_sent.0.to_le_bytes());
                    packed = pack(writer);
                })
                .map(drop),
            (None, Some(rails)) => rails.send_packed(kind, traffic, |writer| packed = pack(writer)),
            (None, None) => Err(Error::NoResource),
        };
        sent.map_err(|error| self.stop(LaneId::MAIN, error))?;
        self.next_sent.advance();
        Ok(packed?)
    }

    /// Sends a small packet, or keeps it for [`flush_control`](Self::flush_control). Returns whether
    /// it was kept.
    pub(super) fn send_control<H: Header>(&mut self, header: H) -> bool {
        let is_next = self.state == State::Open && self.control.is_empty();
        if (is_next && self.try_send(header, &[]).is_ok()) || self.ensure_alive().is_err() {
            return false;
        }
        self.control.push_back((H::KIND, header.as_bytes().into()));
        true
    }

    pub(crate) fn control_backlog(&self) -> usize {
        self.control.len()
    }

    pub(crate) fn owes_acks(&self) -> bool {
        self.control.iter().any(|(kind, _)| *kind == Kind::Ack)
    }

    /// The link must be open.
    pub(crate) fn flush_control(&mut self) -> Result<(), Stop> {
        while let Some((kind, header)) = self.control.front().cloned() {
            self.send_packed(kind, Traffic::Short, |writer| {
                writer.put(&header);
                Ok(())
            })?;
            self.control.pop_front();
        }
        Ok(())
    }
}
