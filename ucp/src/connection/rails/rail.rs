//! One way to a peer: its lane while it has one, and what is outstanding on it.

use std::{mem, task::Poll};

use ucrux_uct::{self as uct, Address, EndpointState, Error, Result, Routing, SetupError, Writer};
use zerocopy::{Immutable, IntoBytes, little_endian::U64};

use super::{
    backlog::Backlog,
    health::{Health, Status},
    pairing::Pairing,
    plan::Planned,
    report::Report,
};
use crate::{
    PeerId, WorkerAddress,
    connection::{
        Lane,
        select::{Candidates, Ends},
        wireup::WiredLane,
    },
    engine::Shared,
    wire::{self, Header, PairStage, Prefix, WireId},
};

/// What a packet adds to its rail's offset beside its bytes, so that tiny ones count too.
pub(super) const PACKET_COST: u64 = 256;
/// The puts on a rail are flushed once their copies take this much, and wait once they take eight times that.
const FLUSH_ACCESSES_FROM: usize = 64 << 10;

/// An access that has completed without the peer's acknowledgement.
#[derive(Clone, Copy)]
pub(crate) enum Unflushed {
    /// Its bytes are kept with it.
    Put { region: u64, offset: u64 },
    /// An atomic that only a flush reports on.
    Atomic,
    /// One with a completion of its own. It is here because it must not be cancelled.
    FetchingAtomic,
}

pub(crate) struct Rail {
    pub(super) ends: Ends,
    /// Whether it takes only probes, acks and pairings, and none of the connection's traffic.
    pub(super) is_auxiliary: bool,
    pub(super) is_rdma: bool,
    /// In bytes per second, as its device states.
    pub(super) bandwidth: u64,
    priority: u8,
    /// The first rail that is on the same device of ours.
    pub(super) first_on_device: usize,
    /// The device that its lane went through when it last came up, if the kernel chose another than its own.
    detour: Option<String>,
    pub(super) health: Health,
    pub(super) lane: Option<Lane>,
    /// `None` unless its endpoints come in pairs.
    pub(super) pairing: Option<Pairing>,
    /// A bit for each rail whose pairing it has yet to tell the peer of.
    pub(super) owed_pairings: u32,
    /// Offsets in the stream of its packets: after the last one sent, the last known to be transmitted, and
    /// the last that asked for an ack.
    pub(super) sent: u64,
    pub(super) confirmed: u64,
    asked: u64,
    /// The offset after its last `Sequenced` packet, and whether an exit would wait for its lane.
    last_packet: u64,
    lingers: bool,
    /// The highest offset that has come from the peer, and what became of its ack.
    heard: u64,
    pub(super) ack: Ack,
    /// Whether any has come since its last loss.
    pub(super) has_heard: bool,
    /// How many pieces of puts and gets it has in flight.
    pub(super) pieces: usize,
    /// How many of those are of a lane that it has closed.
    pub(super) stale_pieces: usize,
    /// Each with its place among all the connection's.
    pub(super) accesses: Backlog<(u64, Unflushed)>,
    pub(super) wants_flush: bool,
    flush: Option<Flush>,
    /// Set once its lane is [stopped](Self::stop).
    is_stopping: bool,
    /// Set when its lane had no room, until its pending request runs.
    pub(crate) is_full: bool,
    pending: Option<uct::Pending>,
    /// The bytes of this side's packets, puts and gets, and of the peer's packets.
    pub(super) bytes: u64,
    pub(super) report: Report,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Ack {
    Sent,
    /// It goes at the next tick.
    Owed,
    Due,
}

struct Flush {
    done: uct::Completion,
    /// The offset and the count of accesses that it covers, while it runs.
    covers: Option<(u64, u64)>,
}

impl Rail {
    pub(super) fn new(planned: Planned, first_on_device: usize, shared: &Shared) -> Self {
        let Planned { ends, is_auxiliary } = planned;
        let resource = shared.resource(ends.local);
        Self {
            ends,
            is_auxiliary,
            is_rdma: resource.is_rdma_device(),
            bandwidth: resource.bandwidth(),
            priority: resource.md.device().priority,
            first_on_device,
            detour: None,
            health: Health::default(),
            lane: None,
            pairing: (!resource.introduces()).then(Pairing::default),
            owed_pairings: 0,
            sent: 0,
            confirmed: 0,
            asked: 0,
            last_packet: 0,
            lingers: true,
            heard: 0,
            has_heard: false,
            ack: Ack::Sent,
            pieces: 0,
            stale_pieces: 0,
            accesses: Backlog::default(),
            wants_flush: false,
            flush: None,
            is_stopping: false,
            is_full: false,
            pending: None,
            bytes: 0,
            report: Report::default(),
        }
    }

    /// Its lane, unless that is half of a pair that is not connected yet.
    pub(super) fn usable_lane(&self) -> Option<&Lane> {
        let is_paired = (self.pairing.as_ref()).is_none_or(|it| it.stage == PairStage::Usable);
        self.lane
            .as_ref()
            .filter(|_| is_paired && !self.is_stopping)
    }

    /// Its half of a pair, while that has an endpoint.
    pub(super) fn open_pairing(&self) -> Option<&Pairing> {
        self.pairing.as_ref().filter(|_| self.lane.is_some())
    }

    /// Whether the connection's traffic may take it now.
    pub(crate) fn is_active(&self) -> bool {
        !self.is_auxiliary && self.health.is_up()
    }

    /// The name of the device that its packets leave by.
    pub(super) fn device<'a>(&'a self, shared: &'a Shared) -> &'a str {
        (self.detour.as_deref()).unwrap_or(&shared.resource(self.ends.local).md.device().name)
    }

    /// Logs and counts what is new of it.
    pub(super) fn publish(&mut self, peer: &WorkerAddress, shared: &mut Shared) {
        let transport = shared.resource(self.ends.local).md.transport();
        if let Some(cause) = self.report.take_loss() {
            shared.counters.failovers += 1;
            shared.warn(format_args!(
                "the lane {transport}/{} to {peer} is down ({cause}); other lanes take its traffic",
                self.device(shared)
            ));
        }
        if self.health.is_up() && self.report.take_recovery() {
            shared.counters.recoveries += 1;
            let device = self.device(shared);
            shared.warn(format_args!(
                "the lane {transport}/{device} to {peer} is up again"
            ));
        }
    }

    /// Takes over a lane of the wire-up.
    pub(super) fn adopt(&mut self, wired: WiredLane, is_proved: bool) {
        if let Some(pairing) = &mut self.pairing {
            pairing.stage = match wired.is_usable {
                true => PairStage::Usable,
                false => PairStage::Connected,
            };
        }
        if is_proved {
            // The probe opens the peer's side, if the last `Hello` is lost.
            (self.health.status, self.health.owes_probe) = (Status::Up, true);
            self.detour = wired.lane.endpoint.detour();
        }
        self.lane = Some(wired.lane);
    }

    /// Lets a tick pass.
    pub(super) fn tick(&mut self, is_in_outage: bool) {
        self.health.tick(self.has_outstanding());
        let is_delivered = |it: &Lane| it.endpoint.is_delivered();
        if self.health.is_suspect() && self.usable_lane().is_some_and(is_delivered) {
            self.health.note_delivery();
        }
        self.update_lingering();
        self.wants_flush |= self.health.is_silent() || is_in_outage || !self.accesses.is_empty();
        if self.ack == Ack::Owed {
            self.ack = Ack::Due;
        }
    }

    /// Notes a packet of the peer's that ends at `offset`. Its ack waits for the next tick unless it `is_due`.
    pub(super) fn hear(&mut self, offset: u64, is_due: bool) {
        (self.heard, self.has_heard) = (self.heard.max(offset), true);
        self.ack = self.ack.max(if is_due { Ack::Due } else { Ack::Owed });
    }

    pub(super) fn owes_ack(&self) -> bool {
        self.ack == Ack::Due
    }

    /// Sends the ack that is due, if any is. So many packets were `received` in order.
    pub(super) fn send_ack(&mut self, prefix: Prefix, received: u64) {
        let ack = wire::RailAck {
            sender: self.ends.local.0,
            offset: self.heard.into(),
            received: received.into(),
        };
        if self.owes_ack() && self.send(prefix, ack, &[]) {
            self.ack = Ack::Sent;
        }
    }

    /// Sends the probe that is due for the connection `from`, and tells whether one has left.
    pub(super) fn send_probe(&mut self, prefix: Prefix, from: WireId, shared: &Shared) -> bool {
        let probe = wire::Probe {
            sender: self.ends.local.0,
            offset: (self.sent + PACKET_COST).into(),
            from: from.to_bits().into(),
        };
        let entry = (shared.address.entry(self.ends.local)).filter(|_| self.pairing.is_none());
        let address = entry.map_or(&[][..], |it| it.address.as_bytes());
        let has_left = self.health.owes_probe && self.send(prefix, probe, address);
        if has_left {
            self.sent += PACKET_COST;
            self.health.note_probe(self.sent);
        }
        has_left
    }

    /// Takes an ack. If that answers a probe, the rail is up, and this gives the probe's age.
    pub(super) fn take_answer(&mut self, offset: u64) -> Option<u32> {
        // A lane that was dropped may have had an ack on its way.
        let lane = self.usable_lane()?;
        if !self.health.is_up() {
            self.detour = lane.endpoint.detour();
        }
        self.health.take_answer(offset)
    }

    /// Whether it is worth striping beside `best`: of the same kind, and not far slower.
    pub(super) fn can_stripe_with(&self, best: &Self) -> bool {
        self.is_rdma == best.is_rdma
            && self.priority >= best.priority
            && self.bandwidth.saturating_mul(3) >= best.bandwidth
    }

    pub(super) fn has_outstanding(&self) -> bool {
        self.is_full || self.pieces > 0 || self.needs_flush()
    }

    pub(super) fn needs_flush(&self) -> bool {
        self.confirmed < self.sent || !self.accesses.is_empty()
    }

    /// Opens a lane. A pair is of the peer's generation, `theirs`, if that is newer.
    pub(super) fn connect(
        &mut self,
        theirs: u32,
        routing: Routing,
        peer: PeerId,
        candidates: &Candidates,
        shared: &Shared,
    ) -> Result<(), SetupError> {
        self.lane = Some(match &mut self.pairing {
            None => candidates.connect_by(self.ends, routing, peer, shared)?,
            Some(pairing) => {
                let (endpoint, address) = shared.iface(self.ends.local)?.create_endpoint()?;
                endpoint.set_user_data(peer.to_bits());
                pairing.renew(address, theirs);
                Lane::owning(endpoint, self.ends)
            }
        });
        Ok(())
    }

    /// Connects its half of a pair to the peer's, which is of the same generation and at `stage`.
    pub(super) fn join(&mut self, address: &[u8], stage: PairStage) -> Result<(), SetupError> {
        let (Some(pairing), Some(lane)) = (&mut self.pairing, &self.lane) else {
            return Ok(());
        };
        if pairing.stage == PairStage::Created {
            lane.endpoint.connect_to(&Address::from_bytes(address)?)?;
            pairing.stage = PairStage::Connected;
        }
        if stage != PairStage::Created {
            pairing.stage = PairStage::Usable;
        }
        Ok(())
    }

    /// Spares an exit the wait for a link that has died with nothing on it but probes, acks, and what
    /// another rail has taken over.
    fn update_lingering(&mut self) {
        let lane = self
            .lane
            .as_ref()
            .filter(|it| it.endpoint.state() == EndpointState::Connected);
        if let Some(lane) = lane.filter(|_| self.lingers && self.last_packet <= self.confirmed) {
            lane.endpoint.set_lingering(false);
            self.lingers = false;
        }
    }

    /// Closes its lane, and cancels what that has in flight.
    pub(super) fn disconnect(&mut self) {
        self.update_lingering();
        self.lingers = true;
        // A card that is closed waits out its retries, even for a probe or an ack on a dead link.
        let has_only_control = self.last_packet <= self.confirmed && self.accesses.is_empty();
        match self.lane.take() {
            Some(lane) if self.is_rdma && self.pairing.is_none() && has_only_control => {
                _ = lane.endpoint.cancel(None)
            }
            Some(lane) => lane.cancel(),
            None => {}
        }
        (self.flush, self.pending, self.stale_pieces) = (None, None, self.pieces);
        (self.is_full, self.is_stopping) = (false, false);
        (self.owed_pairings, self.ack, self.wants_flush) = (0, Ack::Sent, false);
    }

    /// Cancels a silent lane that has puts or gets, so that they can take another. One with an atomic is
    /// left to its transport, which may yet get the atomic through.
    ///
    /// If it `may_start_over`, a card's lane whose probe is stuck is cancelled too: a new one gets through
    /// as soon as the link is back, and the old one only at the card's next retry.
    pub(super) fn stop(&mut self, may_start_over: bool, peer: PeerId, shared: &Shared) {
        let mut accesses = self
            .accesses
            .numbers()
            .filter_map(|it| self.accesses.get(it));
        let has_atomic = accesses.any(|((_, it), _)| !matches!(it, Unflushed::Put { .. }));
        let has_accesses = self.pieces > self.stale_pieces || !self.accesses.is_empty();
        let is_stuck = may_start_over && self.is_rdma && self.health.repeats_probe();
        let Some(lane) = self
            .usable_lane()
            .filter(|_| (has_accesses || is_stuck) && !has_atomic)
        else {
            return;
        };
        // A put that has completed must not land after it was sent again.
        let done = shared.transfers.for_rails(peer);
        lane.endpoint.pending_purge(drop);
        lane.endpoint.set_lingering(false);
        let _ = lane.endpoint.cancel_and_drain(&done);
        (self.flush, self.is_stopping) = (Some(Flush { done, covers: None }), true);
    }

    pub(super) fn has_stopped(&self) -> bool {
        self.is_stopping
            && self
                .flush
                .as_ref()
                .is_none_or(|it| it.done.outstanding() == 0)
    }

    /// Has `send` give the lane a packet or an access. Any error but the operation's own is `NoResource`:
    /// the end of a lane is reported apart.
    pub(super) fn submit<R>(
        &mut self,
        send: impl FnOnce(&uct::EndpointRef) -> Result<R>,
    ) -> Result<R> {
        let lane = &self.usable_lane().ok_or(Error::NoResource)?.endpoint;
        match send(lane) {
            Err(_) if !lane.state().is_alive() => Err(Error::NoResource),
            Err(Error::NoResource) => {
                self.is_full = true;
                Err(Error::NoResource)
            }
            sent => sent,
        }
    }

    /// Sends one of the rails' own packets, and tells whether there was room.
    pub(super) fn send<H: Header>(&mut self, prefix: Prefix, header: H, payload: &[u8]) -> bool {
        let head = crate::connection::link::Head::new(prefix, header);
        (self.submit(|lane| lane.am_copy(H::KIND.id(), head.as_bytes(), payload))).is_ok()
    }

    /// The start of its next `Sequenced` packet. It asks for an ack if the last request was `interval` ago.
    pub(super) fn head(
        &self,
        prefix: Prefix,
        sequence: u64,
        kind: wire::Kind,
        interval: u64,
    ) -> SequencedHead {
        SequencedHead {
            prefix: prefix.0.into(),
            header: wire::Sequenced {
                sender: self.ends.local.0,
                kind: kind as u8,
                wants_ack: (self.sent - self.asked >= interval).into(),
                offset: self.sent.into(),
                sequence: sequence.into(),
            },
        }
    }

    /// Counts the packet that `head` began, whose body had `len` bytes. Returns its cost.
    pub(super) fn count_sent(&mut self, head: &SequencedHead, len: usize) -> u64 {
        let cost = len as u64 + PACKET_COST;
        (self.sent, self.bytes) = (self.sent + cost, self.bytes + len as u64);
        self.last_packet = self.sent;
        if !mem::replace(&mut self.lingers, true) {
            self.lane
                .iter()
                .for_each(|it| it.endpoint.set_lingering(true));
        }
        if head.header.wants_ack != 0 {
            self.asked = self.sent;
        }
        cost
    }

    /// Sends a packet whose body `pack` writes, in at most `room` bytes.
    pub(super) fn send_packed(
        &mut self,
        head: &SequencedHead,
        room: usize,
        pack: impl FnOnce(&mut Writer<'_>),
    ) -> Result<usize> {
        let len = self.submit(|lane| {
            lane.am_bcopy(wire::Kind::Sequenced.id(), |writer| {
                writer.put(head.as_bytes());
                writer.limit_to(room);
                pack(writer);
            })
        })?;
        Ok(len - size_of::<SequencedHead>())
    }

    /// Notes that everything up to `offset` is transmitted, and returns how much that adds.
    pub(super) fn confirm(&mut self, offset: u64) -> u64 {
        let news = offset.saturating_sub(self.confirmed);
        if news > 0 {
            self.confirmed = offset;
            self.health.note_progress();
        }
        news
    }

    pub(super) fn has_room_for_access(&self) -> bool {
        self.accesses.size() < 8 * FLUSH_ACCESSES_FROM
    }

    /// Starts a flush if one is wanted, and ends one that is over. Returns how much that has confirmed.
    pub(super) fn advance_flush(&mut self, peer: PeerId, shared: &Shared) -> u64 {
        let news = self.end_flush();
        let is_wanted = self.wants_flush || self.accesses.size() >= FLUSH_ACCESSES_FROM;
        self.wants_flush = is_wanted && self.needs_flush();
        if !self.wants_flush
            || self.is_stopping
            || self.flush.as_ref().is_some_and(|it| it.covers.is_some())
        {
            return news;
        }
        let done = self
            .flush
            .take()
            .map_or_else(|| shared.transfers.for_rails(peer), |it| it.done);
        let started = self.submit(|lane| lane.flush(Some(&done)));
        let covers = started
            .is_ok()
            .then(|| (self.sent, self.accesses.numbers().end));
        self.wants_flush = covers.is_none();
        self.flush = Some(Flush { done, covers });
        news + self.end_flush()
    }

    pub(super) fn end_flush(&mut self) -> u64 {
        let succeeded = self
            .flush
            .as_mut()
            .filter(|it| it.done.status() == Poll::Ready(Ok(())));
        let Some((offset, accesses)) = succeeded.and_then(|it| it.covers.take()) else {
            return 0;
        };
        self.accesses.release(accesses);
        self.health.note_progress();
        self.confirm(offset)
    }

    /// Has the transport tell when a full lane has room. Returns true if it has some now.
    pub(super) fn await_room(&mut self, peer: PeerId, shared: &Shared) -> bool {
        let Some(lane) = self
            .lane
            .as_ref()
            .filter(|_| self.is_full && !self.is_stopping)
        else {
            return false;
        };
        let pending = (self.pending).get_or_insert_with(|| shared.transfers.pending(peer));
        let has_room =
            !pending.is_queued() && lane.endpoint.pending_add(pending) == Err(Error::Busy);
        has_room && mem::take(&mut self.is_full)
    }
}

#[derive(Clone, Copy, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct SequencedHead {
    prefix: U64,
    header: wire::Sequenced,
}
