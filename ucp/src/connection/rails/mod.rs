//! A connection to another host that has several ways there, the *rails*.
//!
//! Short packets take the best rail that is up, the *main* one, and long transfers are striped. Every packet
//! has a sequence number, and is kept until the peer has it in order. So when a rail goes down its packets are
//! sent again on another, and the protocols above see one ordered, reliable link.
//!
//! A rail sends on a *lane*, an endpoint that is replaced when it fails. Its packets form a stream, in which the
//! peer acknowledges an *offset*. A timer *ticks* every 10 ms while there is traffic.
//!
//! | Module | Job |
//! |---|---|
//! | [`plan`], [`table`] | Which rails there are, and which is the main |
//! | [`rail`], [`pairing`] | One rail's lane, and what is outstanding on it |
//! | [`set`] | What each event means for the rails |
//! | [`watch`], [`ticks`] | Which rails to connect or probe, and when |
//! | [`health`], [`outage`] | When a rail counts as lost, and when the peer does |
//! | [`demand`], [`striping`] | Which rails a transfer may take, and which takes the next bytes |
//! | [`retained`], [`backlog`], [`reorder`] | The packets at their sender and at their receiver |
//! | [`report`] | What the log has yet to tell |

mod backlog;
mod demand;
mod health;
mod outage;
mod pairing;
pub(super) mod plan;
mod rail;
mod reorder;
mod report;
mod retained;

mod set;
mod striping;
mod table;
mod ticks;
mod watch;

use std::collections::VecDeque;

pub(crate) use health::is_link_fault;
pub(crate) use rail::Unflushed;
use rail::{PACKET_COST, SequencedHead};
use reorder::Reorder;
use retained::Retained;
pub(crate) use set::RailSet;
pub(crate) use ticks::{Request, Ticks};
use ucrux_uct::{Error, Result, Writer};
use zerocopy::{Immutable, IntoBytes};

use super::select::{Candidates, Ends};
use crate::{
    Page,
    context::ResourceId,
    engine::{OperationId, Shared},
    wire::{self, Header, Kind},
};

/// A rail's place in its connection. The best is first.
pub(crate) type RailId = usize;

/// A packet on the main rail asks for an ack after this much.
const ACK_INTERVAL: u64 = 64 << 10;

/// What a packet or a piece is part of, which decides over how many rails it may be striped.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Traffic {
    Short,
    Eager,
    Rendezvous,
    Rma,
}

/// How far a connection had come when a flush began.
#[derive(Clone, Copy)]
pub(crate) struct Checkpoint {
    packets: u64,
    accesses: u64,
}

pub(crate) struct Rails {
    pub(crate) set: RailSet,
    pub(crate) reorder: Reorder,
    retained: Retained,
    /// The longest body of a packet, on any rail.
    max_body: usize,
    /// The operations that wait for a flush, oldest first.
    flushes: VecDeque<(Checkpoint, OperationId)>,
    accesses: u64,
    replayed: u64,
    /// The number of the first lost atomic without a completion, until a flush has reported it.
    lost_atomic: Option<u64>,
    pub(crate) puts: Puts,
}

/// The puts that the main rail has taken, and that no read of their own follows. A card acknowledges a put
/// before that is in memory, where another card's access might pass it.
#[derive(Default)]
pub(crate) struct Puts {
    count: u64,
    /// How many of them a later read has followed.
    landed: u64,
}

impl Puts {
    pub(crate) fn add(&mut self) {
        self.count += 1;
    }

    /// How many there have been, if any may not be in memory yet.
    pub(crate) fn in_doubt(&self) -> Option<u64> {
        (self.count > self.landed).then_some(self.count)
    }

    /// Notes that a read has followed the first `count`.
    pub(crate) fn note_landed(&mut self, count: u64) {
        self.landed = self.landed.max(count);
    }
}

#[derive(Immutable, IntoBytes)]
#[repr(C, packed)]
struct Head<H>(SequencedHead, H);

impl Rails {
    pub(super) fn new(set: RailSet, shared: &Shared) -> Self {
        Self {
            max_body: set.table.max_packet(shared) - size_of::<SequencedHead>(),
            set,
            reorder: Reorder::default(),
            retained: Retained::default(),
            flushes: VecDeque::new(),
            accesses: 0,
            replayed: 0,
            lost_atomic: None,
            puts: Puts::default(),
        }
    }

    pub(super) fn max_body(&self) -> usize {
        self.max_body
    }

    /// How much memory it keeps for sending things again.
    pub(crate) fn retained_bytes(&self) -> usize {
        self.retained.size()
            + self
                .set
                .table
                .iter()
                .map(|it| it.accesses.size())
                .sum::<usize>()
    }

    /// How many packets were sent in place of puts that a rail has lost.
    pub(crate) fn replayed(&self) -> u64 {
        self.replayed
    }

    fn admit(&mut self, len: usize) -> Result<u64> {
        if !self.retained.admits_more() {
            return Err(Error::NoResource);
        }
        self.retained
            .reserve(len)
            .map(|()| self.retained.next_sequence())
    }

    /// Sends a packet on the main rail, now or not at all.
    pub(super) fn send<H: Header>(&mut self, header: H, payload: &[u8]) -> Result<()> {
        let len = size_of::<H>() + payload.len();
        let (sequence, id) = (
            self.admit(len)?,
            self.set.table.main().ok_or(Error::NoResource)?,
        );
        let prefix = self.set.prefix;
        let rail = &mut self.set.table[id];
        let head = rail.head(prefix, sequence, H::KIND, ACK_INTERVAL);
        rail.submit(|lane| {
            lane.am_copy(Kind::Sequenced.id(), Head(head, header).as_bytes(), payload)
        })?;
        let sent_on = self.set.count_sent(id, &head, len);
        (self.retained).push(H::KIND, Some(sent_on), &[header.as_bytes(), payload]);
        Ok(())
    }

    /// Sends a packet whose body `pack` writes, which runs only if there is room.
    pub(super) fn send_packed(
        &mut self,
        kind: Kind,
        traffic: Traffic,
        pack: impl FnOnce(&mut Writer<'_>),
    ) -> Result<()> {
        let (sequence, prefix) = (self.admit(self.max_body)?, self.set.prefix);
        let (mut pack, mut are_full) = (Some(pack), 0);
        while let Some((id, piece)) = self.set.choose_for_packet(traffic, are_full) {
            let (rail, retained) = (&mut self.set.table[id], &mut self.retained);
            // A rail that has its fill in flight must have asked for an ack.
            let interval = piece.saturating_sub(self.max_body) as u64;
            let head = rail.head(prefix, sequence, kind, interval.min(ACK_INTERVAL));
            let sent = rail.send_packed(&head, self.max_body, |writer| {
                pack.take().expect("it has not run")(writer);
                retained.push(
                    kind,
                    None,
                    &[&writer.written()[size_of::<SequencedHead>()..]],
                );
            });
            match sent {
                Ok(len) => {
                    let sent_on = self.set.count_sent(id, &head, len);
                    self.set.note_demand(traffic, len);
                    self.retained.set_sent_on(sequence, sent_on);
                    return Ok(());
                }
                // The lane has ended with it, and it goes again when that is reported.
                Err(_) if pack.is_none() => return Ok(()),
                Err(Error::NoResource) => are_full |= 1 << id,
                Err(error) => return Err(error),
            }
        }
        Err(Error::NoResource)
    }

    /// Takes one of the rails' packets, which arrived on `resource`. Gives the packet inside it, if that is
    /// the next.
    pub(super) fn receive<'a>(
        &mut self,
        (kind, resource): (Kind, ResourceId),
        mut body: &'a [u8],
        candidates: &Candidates,
        shared: &mut Shared,
    ) -> Result<Option<(Kind, &'a [u8])>> {
        let (local, remote) = (resource, ResourceId(*body.first().ok_or(Error::Protocol)?));
        let Some(id) = self.set.arrival(Ends { local, remote }, candidates, shared) else {
            shared.counters.dropped += 1;
            return Ok(None);
        };
        match kind {
            Kind::Sequenced => {
                let packet: wire::Sequenced = wire::take(&mut body)?;
                let inner = Kind::from_id(packet.kind).ok_or(Error::Protocol)?;
                let is_next = self.reorder.admit(packet.sequence.get(), inner, body)?;
                let offset = packet
                    .offset
                    .get()
                    .saturating_add(body.len() as u64 + PACKET_COST);
                self.set.table[id].bytes += body.len() as u64;
                self.set
                    .hear(id, offset, packet.wants_ack != 0, self.reorder.received());
                return Ok(is_next.then_some((inner, body)));
            }
            Kind::Probe => {
                let probe: wire::Probe = wire::take(&mut body)?;
                self.set
                    .hear(id, probe.offset.get(), true, self.reorder.received());
            }
            Kind::RailAck => {
                let ack: wire::RailAck = wire::take(&mut body)?;
                if ack.received.get() > self.retained.next_sequence() {
                    return Err(Error::Protocol);
                }
                self.retained.release(ack.received.get());
                self.set.on_ack(id, ack.offset.get())?;
            }
            _ => (self.set).on_pair(id, wire::take(&mut body)?, body, candidates, shared),
        }
        Ok(None)
    }

    /// Does whatever can be done now. An error ends the connection.
    pub(super) fn serve(&mut self, candidates: &Candidates, shared: &mut Shared) -> Result<()> {
        let served = self.set.serve(self.reorder.received(), candidates, shared);
        self.recall_lost();
        self.resend();
        if !self.flushes.is_empty() {
            self.set.flush(shared);
        }
        served
    }

    /// Has what was outstanding on the rails that have just gone down sent again.
    fn recall_lost(&mut self) {
        while let Some((id, accesses)) = self.set.take_loss() {
            self.retained.recall(id);
            for ((number, access), bytes) in accesses.numbers().filter_map(|it| accesses.get(it)) {
                match *access {
                    Unflushed::Put { region, offset } => {
                        self.replay(region, offset, &bytes.concat())
                    }
                    Unflushed::Atomic => {
                        self.lost_atomic =
                            Some(self.lost_atomic.map_or(*number, |it| it.min(*number)))
                    }
                    Unflushed::FetchingAtomic => {}
                }
            }
        }
    }

    /// Has the peer's worker apply a put.
    fn replay(&mut self, region: u64, mut offset: u64, bytes: &[u8]) {
        let room = self.max_body - size_of::<wire::Put>() - size_of::<wire::Piece>();
        for part in bytes.chunks(room) {
            let page = Page::new(0, offset, part.len());
            let (put, piece) = (wire::Put::of(region, page), page.piece());
            (self.retained).push(Kind::Put, None, &[put.as_bytes(), piece.as_bytes(), part]);
            (offset, self.replayed) = (offset + part.len() as u64, self.replayed + 1);
        }
    }

    fn resend(&mut self) {
        while let (Some((sequence, kind, body)), Some(id)) =
            (self.retained.first_unsent(), self.set.table.main())
        {
            let prefix = self.set.prefix;
            let rail = &mut self.set.table[id];
            let head = rail.head(prefix, sequence, kind, ACK_INTERVAL);
            let pack = |writer: &mut Writer<'_>| body.iter().for_each(|part| writer.put(part));
            let Ok(len) = rail.send_packed(&head, self.max_body, pack) else {
                return;
            };
            let sent_on = self.set.count_sent(id, &head, len);
            self.retained.set_sent_on(sequence, sent_on);
        }
    }

    /// Looks at what time has made due. [Serve](Self::serve) it next.
    pub(super) fn tick(&mut self) -> Result<()> {
        if self
            .set
            .tick(!self.retained.is_empty(), self.reorder.has_gap())?
        {
            self.retained.trim();
        }
        Ok(())
    }

    /// Checks that rail `id` may take an [`Unflushed`] access of `len` bytes.
    pub(crate) fn admit_access(&mut self, id: RailId, len: usize, shared: &Shared) -> Result<()> {
        self.set.advance_flush(id, shared);
        let rail = &mut self.set.table[id];
        match rail.has_room_for_access() {
            true => rail.accesses.reserve(len),
            false => Err(Error::NoResource),
        }
    }

    /// Keeps an access that rail `id` has taken, until a flush has covered it.
    pub(crate) fn keep_access(&mut self, id: RailId, access: Unflushed, bytes: &[u8]) {
        let rail = &mut self.set.table[id];

        rail.accesses.push((self.accesses, access), &[bytes]);
        (self.accesses, rail.bytes) = (self.accesses + 1, rail.bytes + bytes.len() as u64);
    }

    /// How many [`Unflushed`] accesses there have been.
    pub(crate) fn accesses(&self) -> u64 {
        self.accesses
    }

    /// Fails, once, if an atomic among the first `accesses` was lost.
    pub(crate) fn report_lost_atomic(&mut self, accesses: u64) -> Result<()> {
        let lost = self.lost_atomic.take_if(|it| *it < accesses);
        lost.map_or(Ok(()), |_| Err(Error::OutcomeUnknown))
    }

    pub(crate) fn has_unflushed_accesses(&self) -> bool {
        self.set.table.iter().any(|it| !it.accesses.is_empty())
    }

    /// Whether all that was sent so far is transmitted.
    pub(crate) fn is_flushed(&self) -> bool {
        self.lost_atomic.is_none()
            && !self.set.has_losses()
            && self.retained.first_unsent().is_none()
            && !self.set.table.iter().any(|it| it.needs_flush())
    }

    /// Starts to flush what was sent so far. `operation` [hears](Self::take_flushed) when that is over.
    pub(crate) fn flush(&mut self, operation: OperationId, shared: &mut Shared) -> Checkpoint {
        let checkpoint = Checkpoint {
            packets: self.retained.next_sequence(),
            accesses: self.accesses,
        };
        self.set.flush(shared);
        if !self.has_reached(checkpoint) {
            self.flushes.push_back((checkpoint, operation));
        }
        checkpoint
    }

    pub(crate) fn has_reached(&mut self, checkpoint: Checkpoint) -> bool {
        let table = &self.set.table;
        let mut oldest_accesses = table
            .iter()
            .filter_map(|it| it.accesses.get(it.accesses.numbers().start));
        !self.set.has_losses()
            && oldest_accesses.all(|((number, _), _)| *number >= checkpoint.accesses)
            && self.retained.count_transmitted(|id| table[id].confirmed) >= checkpoint.packets
    }

    /// Has the transports tell when the full lanes have room. Returns true if something can go on now.
    pub(crate) fn await_room(&mut self, shared: &Shared) -> bool {
        // One operation's flush may have finished another's.
        self.set.await_room(shared) || self.has_flushed()
    }

    fn has_flushed(&mut self) -> bool {
        (self.flushes.front().copied()).is_some_and(|(checkpoint, _)| self.has_reached(checkpoint))
    }

    /// An operation whose flush is over.
    pub(crate) fn take_flushed(&mut self) -> Option<OperationId> {
        self.has_flushed()
            .then(|| self.flushes.pop_front())?
            .map(|it| it.1)
    }

    /// Closes the lanes, and drops all but what the peer has sent.
    pub(super) fn end(&mut self) {
        self.set.end();
        (self.retained, self.flushes) = Default::default();
    }
}
