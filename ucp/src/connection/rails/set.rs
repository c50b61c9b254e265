//! What happens to a connection's rails: each event is passed on to the rail, the striping and the watch.

use std::mem;

use ucrux_uct::{self as uct, Error, Result, Routing};

use super::{
    RailId, Traffic,
    backlog::Backlog,
    demand::Demand,
    health::{Status, is_link_fault},
    pairing,
    plan::Planned,
    rail::{Ack, PACKET_COST, Rail, SequencedHead, Unflushed},
    striping::Striping,
    table::Table,
    watch::Watch,
};
use crate::{
    PeerId,
    connection::{
        Link,
        select::{Candidates, Ends},
        wireup::WiredLane,
    },
    context::ResourceId,
    engine::Shared,
    wire::{self, PairStage, Prefix, WireId},
};

type Accesses = Backlog<(u64, Unflushed)>;

pub(crate) struct RailSet {
    peer: PeerId,
    own_id: WireId,
    /// What every packet starts with.
    pub(super) prefix: Prefix,
    pub(crate) table: Table,
    striping: Striping,
    demand: Demand,
    watch: Watch,
    losses: Vec<(RailId, Accesses)>,
}

impl RailSet {
    /// The rails of `link`, whose packets go `to` that wire id. The peer has answered on `proved`.
    pub(in crate::connection) fn new(
        (link, to): (&Link, WireId),
        plan: Vec<Planned>,
        lanes: Vec<WiredLane>,
        proved: Option<Ends>,
        shared: &Shared,
    ) -> Self {
        let mut set = Self {
            peer: link.peer,
            own_id: link.own_id,
            prefix: to.first_prefix(),
            table: Table::default(),
            striping: Striping::default(),
            demand: Demand::new(shared),
            watch: Watch::new(link.peer, shared),
            losses: Vec::new(),
        };
        for planned in plan {
            set.add(planned, shared);
        }
        for wired in lanes {
            let ends = wired.lane.ends;
            if let Some(id) = (set.table.find(ends)).or_else(|| set.add_auxiliary(ends, shared)) {
                set.table[id].adopt(wired, proved == Some(ends));
            }
        }
        set.table.choose_main();
        if set.table.main().is_none() {
            set.watch.start_outage(&mut set.table, Error::Unreachable);
        }
        set
    }

    fn add(&mut self, planned: Planned, shared: &Shared) -> Option<RailId> {
        (self.table.add(planned, shared)).inspect(|_| self.striping.add_rail())
    }

    fn add_auxiliary(&mut self, ends: Ends, shared: &Shared) -> Option<RailId> {
        let is_auxiliary = true;
        self.add(Planned { ends, is_auxiliary }, shared)
    }

    /// The rail with these `ends`. One that only the peer has chosen is added, to answer on.
    fn find_or_learn(
        &mut self,
        ends: Ends,
        candidates: &Candidates,
        shared: &Shared,
    ) -> Option<RailId> {
        match self.table.find(ends) {
            None if candidates.may_be_rail(ends, shared) => self.add_auxiliary(ends, shared),
            found => found,
        }
    }

    pub(crate) fn is_striping(&self, traffic: Traffic) -> bool {
        self.demand.active(&self.table, traffic).len() > 1
    }

    /// The resources with which to register a rendezvous.
    pub(crate) fn serving(
        &self,
        can_serve: impl Fn(ResourceId) -> bool,
    ) -> impl Iterator<Item = ResourceId> {
        let rails = self.demand.serving(&self.table, can_serve);
        rails.into_iter().map(|id| self.table[id].ends.local)
    }

    pub(super) fn choose_for_packet(
        &mut self,
        traffic: Traffic,
        are_full: u32,
    ) -> Option<(RailId, usize)> {
        match *self.demand.active(&self.table, traffic) {
            [only] => (are_full == 0).then_some((only, usize::MAX)),
            ref rails => self.striping.choose(rails, are_full),
        }
    }

    /// The rail for the next piece of a put or get, among the bits of `eligible`, and the piece's length. It
    /// is `None` if that must wait, and an error if none of them is up.
    pub(crate) fn choose_for_piece(
        &mut self,
        traffic: Traffic,
        eligible: u32,
        are_full: u32,
    ) -> Result<Option<(RailId, usize)>> {
        let is_alive =
            |it: &Rail| (it.lane.as_ref()).is_some_and(|it| it.endpoint.state().is_alive());
        let rails = self.demand.stripe(&self.table, traffic, |id, it| {
            eligible & 1 << id != 0 && it.health.is_up() && is_alive(it)
        });
        match rails.is_empty() {
            true => Err(Error::Unreachable),
            false => Ok(self.striping.choose(&rails, are_full)),
        }
    }

    /// Has `start` give a rail's lane an access. See [`Rail::submit`].
    pub(crate) fn submit<R>(
        &mut self,
        id: RailId,
        start: impl FnOnce(&uct::EndpointRef) -> Result<R>,
    ) -> Result<R> {
        self.watch.note_traffic();
        self.table[id].submit(start)
    }

    /// Notes `len` bytes that more rails might have moved sooner.
    pub(crate) fn note_demand(&mut self, traffic: Traffic, len: usize) {
        self.demand.note(traffic, len);
        self.watch.note_traffic();
    }

    /// Gives the rail and its offset after the packet.
    pub(super) fn count_sent(
        &mut self,
        id: RailId,
        head: &SequencedHead,
        len: usize,
    ) -> (RailId, u64) {
        self.watch.note_traffic();
        (self.striping).start(id, self.table[id].count_sent(head, len));
        (id, self.table[id].sent)
    }

    pub(crate) fn start_piece(&mut self, id: RailId, len: usize) {
        self.table[id].pieces += 1;
        self.striping.start(id, len as u64);
    }

    /// Counts a piece that was over at once.
    pub(crate) fn count_moved(&mut self, id: RailId, len: usize) {
        self.table[id].bytes += len as u64;
    }

    pub(crate) fn end_piece(&mut self, id: RailId, len: usize, has_arrived: bool) {
        let rail = &mut self.table[id];
        (rail.pieces, rail.stale_pieces) = (rail.pieces - 1, rail.stale_pieces.saturating_sub(1));
        if !has_arrived {
            return self.striping.abandon(id, len as u64);
        }
        rail.bytes += len as u64;
        rail.health.note_progress();
        self.striping.finish(id, len as u64);
    }

    /// Notes that a packet has come between `ends`, and gives their rail.
    pub(super) fn arrival(
        &mut self,
        ends: Ends,
        candidates: &Candidates,
        shared: &Shared,
    ) -> Option<RailId> {
        let id = self.find_or_learn(ends, candidates, shared)?;
        (self.watch.outage.iter_mut()).for_each(|it| it.note_arrival());
        (self.table[id].pairing.iter_mut()).for_each(|it| it.note_arrival());
        Some(id)
    }

    /// Notes the peer's `offset`, and acknowledges it now if that `is_due`.
    pub(super) fn hear(&mut self, id: RailId, offset: u64, is_due: bool, received: u64) {
        self.table[id].hear(offset, is_due);
        self.table[id].send_ack(self.prefix, received);
        self.watch.request_tick();
    }

    pub(super) fn on_ack(&mut self, id: RailId, offset: u64) -> Result<()> {
        let rail = &mut self.table[id];
        if offset > rail.sent {
            return Err(Error::Protocol);
        }
        self.watch.note_ack();
        self.striping.finish(id, rail.confirm(offset));
        if let Some(age) = rail.take_answer(offset).filter(|_| !rail.is_auxiliary) {
            self.watch.outage = None;
            self.striping.note_round_trip(age);
            (self.table.iter_mut()).for_each(|it| it.health.contradict(age));
            self.table.choose_main();
        }
        Ok(())
    }

    /// Takes the peer's half of a pair, which came on the rail `by`.
    pub(super) fn on_pair(
        &mut self,
        by: RailId,
        pair: wire::Pair,
        address: &[u8],
        candidates: &Candidates,
        shared: &Shared,
    ) {
        let (local, remote) = (ResourceId(pair.receiver), ResourceId(pair.owner));
        let Some(id) = self.find_or_learn(Ends { local, remote }, candidates, shared) else {
            return;
        };
        let generation = |it: &Rail| it.pairing.as_ref().map(|it| it.generation);
        let (Some(ours), theirs) = (generation(&self.table[id]), pair.generation.get()) else {
            return;
        };
        if theirs > ours && self.table[id].lane.is_some() {
            self.lose(id, Error::ConnectionReset);
        }
        // Answering the peer's old half with a new one at once would never end while the link is down.
        let rail = &mut self.table[id];
        if rail.lane.is_none() && (theirs > ours || rail.health.take_attempt(true)) {
            self.connect(id, theirs, candidates, shared);
        }
        let rail = &mut self.table[id];
        let is_same = generation(rail) == Some(theirs);
        if is_same && let Err(error) = rail.join(address, pair.stage()) {
            return self.fail(id, error.kind());
        }
        if rail.lane.is_some() && (!is_same || pair.stage() != PairStage::Usable) {
            self.table[by].ack = Ack::Due;
            self.table[by].owed_pairings |= 1 << id;
        }
    }

    fn connect(&mut self, id: RailId, generation: u32, candidates: &Candidates, shared: &Shared) {
        let resource = shared.resource(self.table[id].ends.local);
        let is_sibling = |(_, it): (_, Ends)| {
            let md = &shared.resource(it.local).md;
            md.transport() == resource.md.transport() && md.device() != resource.md.device()
        };
        // On a sibling's link it would only seem to be up, and never go back to its own.
        let routing = match self.table.data_rails().any(is_sibling) {
            true => Routing::OwnDevice,
            false => Routing::Any,
        };
        match self.table[id].connect(generation, routing, self.peer, candidates, shared) {
            Ok(()) => pairing::announce(&mut self.table, id),
            Err(error) => {
                tracing::debug!(
                    "cannot connect {resource} to {}: {error}",
                    candidates.address
                );
                let cause = Some(error.kind()).filter(|&it| is_link_fault(it));
                let cause = cause.unwrap_or(Error::Unreachable);
                // Nothing has left this host, so it says nothing of the peer.
                self.lose(id, cause);
                if let Some(outage) = &mut self.watch.outage {
                    outage.note_failure(id, cause);
                }
            }
        }
    }

    /// Handles the end of a rail's lane.
    pub(crate) fn fail(&mut self, id: RailId, cause: Error) {
        let rail = &self.table[id];
        if !is_link_fault(cause) && rail.health.status != Status::Unproved {
            self.watch.give_up(cause);
        }
        // A paired endpoint also resets when the peer replaces its half, so only an unpaired one's end
        // suggests that the peer is gone.
        let is_telling = rail.health.is_up() && rail.pairing.is_none();
        let is_refused = (self.watch.outage.as_ref()).is_some_and(|it| it.was_reset(id));
        self.lose(id, cause);
        match cause {
            Error::PeerClosed if is_telling => self.note_hang_up(cause),
            // Connecting again tells a dead peer from a firewall.
            Error::ConnectionReset if is_telling => {
                (self.watch.start_outage(&mut self.table, cause)).note_reset(id)
            }
            _ if is_refused => self.note_hang_up(Error::ConnectionReset),
            _ => {}
        }
        if let Some(outage) = &mut self.watch.outage {
            outage.note_failure(id, cause);
        }
    }

    /// Notes that the peer seems to be gone. Unless it answers at once, it is.
    pub(crate) fn note_hang_up(&mut self, cause: Error) {
        (self.watch.start_outage(&mut self.table, cause)).note_hang_up(cause);
    }

    fn lose(&mut self, id: RailId, cause: Error) {
        // The peer's goodbye may have been lost with it.
        if self.table[id].is_active() || mem::take(&mut self.table[id].has_heard) {
            self.watch.start_outage(&mut self.table, cause);
        }
        (self.table.iter_mut()).for_each(|it| it.health.renew_suspicion());
        self.take_down(id, cause);
        self.disconnect(id);
    }

    /// Moves a rail's packets to the others.
    fn take_down(&mut self, id: RailId, cause: Error) {
        let rail = &mut self.table[id];
        self.striping.finish(id, rail.end_flush());
        if rail.is_active() {
            rail.report.note_loss(cause);
        }
        rail.health.go_down();
        self.striping.abandon(id, rail.confirm(rail.sent));
        self.losses.push((id, Accesses::default()));
        self.table.choose_main();
    }

    /// Closes the lane of a rail that is down, and moves its accesses to the others.
    fn disconnect(&mut self, id: RailId) {
        let rail = &mut self.table[id];
        rail.disconnect();
        self.losses.push((id, mem::take(&mut rail.accesses)));
    }

    /// Whether something that counts as confirmed has yet to be [sent again](Self::take_loss).
    pub(super) fn has_losses(&self) -> bool {
        !self.losses.is_empty()
    }

    /// A rail that has gone down, whose packets must be sent again; and the accesses that it has lost.
    pub(super) fn take_loss(&mut self) -> Option<(RailId, Accesses)> {
        self.losses.pop()
    }

    /// Lets a tick pass, as [`Watch::tick`] does, and tells whether nothing is outstanding.
    pub(super) fn tick(&mut self, retains: bool, has_gap: bool) -> Result<bool> {
        self.striping.tick();
        (self.table.iter_mut()).for_each(|it| it.tick(self.watch.outage.is_some()));
        for id in 0..self.table.len() {
            let (rail, active) = (
                &self.table[id],
                self.table.iter().filter(|it| it.is_active()),
            );
            if rail.is_active() && rail.health.is_overdue() && active.count() > 1 {
                self.take_down(id, Error::TimedOut);
            }
        }
        self.watch.tick(&mut self.table, retains, has_gap)?;
        self.try_rails();
        let is_idle = self.watch.end_tick(&self.table, retains);
        if is_idle {
            self.table.iter_mut().for_each(|it| it.accesses.trim());
        }
        Ok(is_idle)
    }

    /// Makes probes due on the rails that are needed or wanted.
    fn try_rails(&mut self) {
        let needed = self.watch.needed(&self.table);
        let wanted = (self.watch).wanted(&self.table, self.demand.wanted(&self.table));
        for id in (0..self.table.len()).filter(|id| (needed | wanted) & 1 << id != 0) {
            if self.table[id].health.take_attempt(needed & 1 << id != 0) {
                pairing::announce(&mut self.table, id);
            }
        }
    }

    /// Connects, probes, acknowledges and flushes as far as that is due. An error ends the connection.
    pub(super) fn serve(
        &mut self,
        received: u64,
        candidates: &Candidates,
        shared: &mut Shared,
    ) -> Result<()> {
        if self.watch.outage.is_some() {
            self.try_rails();
        }
        // In an outage the transports' time-outs must run, since they end a dead peer's connection.
        let may_start_over = self.watch.outage.is_none() && self.table.main().is_some();
        for id in 0..self.table.len() {
            if self.table[id].health.status == Status::Down {
                self.table[id].stop(may_start_over, self.peer, shared);
            }
            if self.table[id].has_stopped() {
                self.take_down(id, Error::TimedOut);
                self.disconnect(id);
            }
            let rail = &self.table[id];
            if rail.lane.is_none() && (rail.health.owes_probe || rail.owes_ack()) {
                self.connect(id, 0, candidates, shared);
            }
        }
        for id in 0..self.table.len() {
            pairing::send_owed(&mut self.table, id, self.prefix);
            self.table[id].send_ack(self.prefix, received);
            if self.table[id].send_probe(self.prefix, self.own_id, shared) {
                self.striping.start(id, PACKET_COST);
                self.watch.request_tick();
            }
            self.advance_flush(id, shared);
        }
        if self.watch.outage.is_none() {
            // The peer has outlived the losses.
            let peer = &candidates.address;
            self.table
                .iter_mut()
                .for_each(|it| it.publish(peer, shared));
        }
        self.watch.verdict(&self.table)
    }

    pub(super) fn advance_flush(&mut self, id: RailId, shared: &Shared) {
        let confirmed = self.table[id].advance_flush(self.peer, shared);
        self.striping.finish(id, confirmed);
        if let Some(outage) = self.watch.outage.as_mut().filter(|_| confirmed > 0) {
            outage.note_return(id);
        }
    }

    /// Flushes every rail that has something to flush.
    pub(crate) fn flush(&mut self, shared: &Shared) {
        for id in 0..self.table.len() {
            let rail = &mut self.table[id];
            rail.wants_flush |= rail.is_active() || !rail.accesses.is_empty();
            self.advance_flush(id, shared);
        }
    }

    /// Has the transports tell when the full lanes have room. Returns true if one has some now.
    pub(super) fn await_room(&mut self, shared: &Shared) -> bool {
        (self.table.iter_mut()).fold(false, |any, it| it.await_room(self.peer, shared) | any)
    }

    pub(super) fn end(&mut self) {
        self.table.end();
        self.watch.outage = None;
    }
}
