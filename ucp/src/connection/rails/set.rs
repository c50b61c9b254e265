//! A connection's rails: connecting and proving them as traffic calls for them, giving up those that
//! fail, and taking them back when they return.

use std::mem;

use ucrux_uct::{self as uct, Error, Result};

use super::{
    RailId, Traffic,
    backlog::Backlog,
    demand::{Demand, Stripe},
    health::{Outage, Status, is_hang_up, is_link_fault},
    rail::{Echo, PACKET_COST, Rail, SequencedHead, Unflushed},
    reviews::Request,
    striping::Striping,
};
use crate::{
    LaneState, LaneUse, PeerId,
    connection::{
        Lane,
        select::{Candidates, Ends},
    },
    context::ResourceId,
    engine::Shared,
    wire::{self, PairStage, Prefix, WireId},
};

/// Sets of rails are bits of a `u32`.
const MAX_RAILS: usize = 32;

/// After this many reviews without the peer's word on the retained packets, it is asked for that.
const ASK_AFTER: u32 = 20;

type Accesses = Backlog<(u64, Unflushed)>;

pub(crate) struct RailSet {
    peer: PeerId,
    own_id: WireId,
    /// What every packet starts with.
    pub(super) prefix: Prefix,
    rails: Vec<Rail>,
    main: Option<RailId>,
    striping: Striping,
    demand: Demand,
    outage: Option<Outage>,
    /// What ends the connection, once something does.
    end: Option<Error>,
    losses: Vec<(RailId, Accesses)>,
    review: Request,
    /// Whether this side has sent anything since the last review, and for how many no echo has come.
    has_traffic: bool,
    without_echo: u32,
}

impl RailSet {
    /// `lanes` are those of the wire-up, each with whether its other half is known to be connected.
    pub(in crate::connection) fn new(
        (peer, own_id, remote_id): (PeerId, WireId, WireId),
        plan: Vec<(Ends, bool)>,
        lanes: Vec<(Lane, bool)>,
        proved: Option<Ends>,
        shared: &Shared,
    ) -> Self {
        let mut set = Self {
            peer,
            own_id,
            prefix: remote_id.first_prefix(),
            rails: Vec::new(),
            main: None,
            striping: Striping::default(),
            demand: Demand::new(shared),
            outage: None,
            end: None,
            losses: Vec::new(),
            review: shared.deferred.reviews.request(),
            has_traffic: false,
            without_echo: 0,
        };
        for (ends, carries) in plan {
            set.add(ends, carries, shared);
        }
        for (lane, is_usable) in lanes {
            let Some(id) = set
                .find(lane.ends)
                .or_else(|| set.add(lane.ends, false, shared))
            else {
                continue;
            };
            let rail = &mut set.rails[id];
            if let Some(pairing) = &mut rail.pairing {
                pairing.stage = if is_usable {
                    PairStage::Usable
                } else {
                    PairStage::Connected
                };
            }
            if proved == Some(lane.ends) {
                // The probe opens the peer's side, if the last `Hello` is lost.
                (rail.health.status, rail.health.owes_probe) = (Status::Up, true);
            }
            rail.lane = Some(lane);
        }
        set.choose_main();
        if set.main.is_none() {
            set.start_outage(Error::Unreachable);
        }
        set
    }

    fn add(&mut self, ends: Ends, carries: bool, shared: &Shared) -> Option<RailId> {
        let (id, device) = (self.rails.len(), |it: Ends| {
            shared.resource(it.local).md.device()
        });
        (id < MAX_RAILS).then(|| {
            let first = self
                .rails
                .iter()
                .position(|it| device(it.ends) == device(ends));
            (self.rails).push(Rail::new(ends, carries, first.unwrap_or(id), shared));
            self.striping.add_rail();
            id
        })
    }

    fn find(&self, ends: Ends) -> Option<RailId> {
        self.rails.iter().position(|it| it.ends == ends)
    }

    /// The same, or a new one if the peer has chosen a rail that this side has not. That one only answers.
    fn find_or_learn(
        &mut self,
        ends: Ends,
        candidates: &Candidates,
        shared: &Shared,
    ) -> Option<RailId> {
        (self.find(ends)).or_else(|| {
            candidates
                .may_be_rail(ends, shared)
                .then(|| self.add(ends, false, shared))?
        })
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Rail> {
        self.rails.iter()
    }

    pub(super) fn get(&self, id: RailId) -> &Rail {
        &self.rails[id]
    }

    pub(super) fn get_mut(&mut self, id: RailId) -> &mut Rail {
        &mut self.rails[id]
    }

    pub(crate) fn main(&self) -> Option<RailId> {
        self.main
    }

    pub(crate) fn is_up(&self, id: RailId) -> bool {
        self.rails[id].is_carrying()
    }

    pub(crate) fn lane(&self, id: RailId) -> Option<&Lane> {
        self.rails[id].usable_lane()
    }

    pub(crate) fn rail_of(&self, endpoint: &uct::EndpointRef) -> Option<RailId> {
        (self.rails.iter())
            .position(|it| it.lane.as_ref().is_some_and(|it| it.endpoint == *endpoint))
    }

    /// The ends of the rails that carry traffic, when they are up.
    pub(crate) fn carriers(&self) -> impl Iterator<Item = (RailId, Ends)> {
        (self.rails.iter().enumerate()).filter_map(|(id, it)| it.carries.then_some((id, it.ends)))
    }

    pub(super) fn max_packet(&self, shared: &Shared) -> usize {
        let longest = |(_, it): (_, Ends)| shared.resource(it.local).md.attributes().am.max_bcopy;
        self.carriers()
            .map(longest)
            .min()
            .unwrap_or(wire::MIN_PACKET)
    }

    fn stripe(&self, traffic: Traffic, is_eligible: impl Fn(RailId, &Rail) -> bool) -> Stripe {
        self.demand.stripe(&self.rails, traffic, is_eligible)
    }

    /// Whether it has no way to make an access that can fail over, or has lost one.
    pub(crate) fn may_need_emulation(&self) -> bool {
        self.main.is_none_or(|main| !self.rails[main].is_rdma)
            || self.rails.iter().any(|it| it.health.status == Status::Down)
    }

    pub(crate) fn is_striping(&self, traffic: Traffic) -> bool {
        self.stripe(traffic, |_, it| it.health.is_up()).len() > 1
    }

    /// The resources with which to register a rendezvous. A card's is worth that only once it is proved.
    pub(crate) fn serving(
        &self,
        can_serve: impl Fn(ResourceId) -> bool,
    ) -> impl Iterator<Item = ResourceId> {
        let is_hopeful =
            |it: &Rail| it.health.is_up() || (!it.is_rdma && it.health.status == Status::Unproved);
        let is_like_main = |it: &Rail| {
            self.main
                .is_some_and(|main| it.can_stripe_with(&self.rails[main]))
        };
        let rails = self.stripe(Traffic::Rendezvous, |_, it| {
            is_hopeful(it) && is_like_main(it) && can_serve(it.ends.local)
        });
        rails.into_iter().map(|id| self.rails[id].ends.local)
    }

    pub(super) fn choose_for_packet(
        &mut self,
        traffic: Traffic,
        are_full: u32,
    ) -> Option<(RailId, usize)> {
        match *self.stripe(traffic, |_, it| it.health.is_up()) {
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
        let is_alive = |it: &Rail| {
            it.lane
                .as_ref()
                .is_some_and(|it| it.endpoint.state().is_alive())
        };
        let rails = self.stripe(traffic, |id, it| {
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
        self.note_traffic();
        self.rails[id].submit(start)
    }

    pub(super) fn note_traffic(&mut self) {
        self.has_traffic = true;
        self.review.make(self.peer);
    }

    /// Notes `len` bytes that more rails might have moved sooner.
    pub(crate) fn note_demand(&mut self, traffic: Traffic, len: usize) {
        self.demand.note(traffic, len);
        self.note_traffic();
    }

    /// Gives the rail and its mark after the packet.
    pub(super) fn count_sent(
        &mut self,
        id: RailId,
        head: &SequencedHead,
        len: usize,
    ) -> (RailId, u64) {
        self.note_traffic();
        self.striping
            .start(id, self.rails[id].count_sent(head, len));
        (id, self.rails[id].sent)
    }

    pub(crate) fn start_piece(&mut self, id: RailId, len: usize) {
        self.rails[id].pieces += 1;
        self.striping.start(id, len as u64);
    }

    /// Counts a piece that was over at once.
    pub(crate) fn count_moved(&mut self, id: RailId, len: usize) {
        self.rails[id].bytes += len as u64;
    }

    pub(crate) fn end_piece(&mut self, id: RailId, len: usize, has_arrived: bool) {
        let rail = &mut self.rails[id];
        (rail.pieces, rail.stale_pieces) = (rail.pieces - 1, rail.stale_pieces.saturating_sub(1));
        if !has_arrived {
            return self.striping.abandon(id, len as u64);
        }
        rail.bytes += len as u64;
        rail.health.note_progress();
        self.striping.finish(id, len as u64);
    }

    /// The rail that leads back from our `resource` to the peer's `sender`, whose packet has come.
    pub(super) fn arrival(
        &mut self,
        resource: ResourceId,
        sender: ResourceId,
        candidates: &Candidates,
        shared: &Shared,
    ) -> Option<RailId> {
        let (local, remote) = (resource, sender);
        let id = self.find_or_learn(Ends { local, remote }, candidates, shared)?;
        if let Some(outage) = &mut self.outage {
            outage.note_arrival();
        }
        if let Some(pairing) = self.rails[id]
            .pairing
            .as_mut()
            .filter(|it| it.stage == PairStage::Connected)
        {
            pairing.stage = PairStage::Usable;
        }
        Some(id)
    }

    /// Notes the peer's `mark`, and echoes it now if it `is_due`.
    pub(super) fn hear(&mut self, id: RailId, mark: u64, is_due: bool, received: u64) {
        let rail = &mut self.rails[id];
        (rail.heard, rail.has_heard) = (rail.heard.max(mark), true);
        rail.echo = rail.echo.max(if is_due { Echo::Due } else { Echo::Owed });
        self.send_echo(id, received);
        self.review.make(self.peer);
    }

    fn send_echo(&mut self, id: RailId, received: u64) {
        let rail = &mut self.rails[id];
        let echo = wire::Echo {
            sender: rail.ends.local.0,
            mark: rail.heard.into(),
            received: received.into(),
        };
        if rail.echo == Echo::Due && rail.send(self.prefix, echo, &[]) {
            rail.echo = Echo::Sent;
        }
    }

    /// Whether an echo waits for a lane, or for room in one.
    pub(crate) fn owes_echo(&self) -> bool {
        self.rails.iter().any(|it| it.echo == Echo::Due)
    }

    pub(super) fn on_echo(&mut self, id: RailId, mark: u64) -> Result<()> {
        let rail = &mut self.rails[id];
        if mark > rail.sent {
            return Err(Error::Protocol);
        }
        self.without_echo = 0;
        self.striping.finish(id, rail.confirm(mark));
        // A lane that was dropped may have had an echo on its way.
        let answer = (rail.usable_lane().is_some())
            .then(|| rail.health.take_answer(mark))
            .flatten();
        if let Some(age) = answer.filter(|_| rail.carries) {
            self.outage = None;
            self.striping.note_round_trip(age);
            self.rails
                .iter_mut()
                .for_each(|it| it.health.contradict(age));
            self.choose_main();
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
        let found = self.find_or_learn(Ends { local, remote }, candidates, shared);
        let Some((id, ours)) =
            found.and_then(|id| Some((id, self.rails[id].pairing.as_ref()?.generation)))
        else {
            return;
        };
        let theirs = pair.generation.get();
        if theirs > ours && self.rails[id].lane.is_some() {
            self.lose(id, Error::ConnectionReset);
        }
        // Answering the peer's old half with a new one at once would never end while the link is down.
        if self.rails[id].lane.is_none()
            && (theirs > ours || self.rails[id].health.take_attempt(true))
        {
            self.connect(id, theirs, candidates, shared);
        }
        let rail = &mut self.rails[id];
        let is_same = rail
            .pairing
            .as_ref()
            .is_some_and(|it| it.generation == theirs);
        if is_same && let Err(error) = rail.join(address, pair.stage()) {
            return self.fail(id, error.kind());
        }
        if rail.lane.is_some() && (!is_same || pair.stage() != PairStage::Usable) {
            self.rails[by].echo = Echo::Due;
            self.rails[by].owed_pairings |= 1 << id;
        }
    }

    fn connect(&mut self, id: RailId, generation: u32, candidates: &Candidates, shared: &Shared) {
        match self.rails[id].connect(generation, self.peer, candidates, shared) {
            Ok(()) => self.announce_pairing(id),
            Err(error) => {
                tracing::debug!(
                    "cannot connect {}: {error}",
                    shared.resource(self.rails[id].ends.local)
                );
                self.fail(
                    id,
                    if is_link_fault(error.kind()) {
                        error.kind()
                    } else {
                        Error::Unreachable
                    },
                );
            }
        }
    }

    /// Tells the peer of this side's half of a pair that is not connected yet, on every rail that may work.
    fn announce_pairing(&mut self, id: RailId) {
        let pairing = self.rails[id]
            .pairing
            .as_ref()
            .filter(|_| self.rails[id].lane.is_some());
        if pairing.is_some_and(|it| it.stage != PairStage::Usable) {
            let messengers = self
                .rails
                .iter_mut()
                .filter(|it| it.usable_lane().is_some() || it.health.owes_probe);
            messengers.for_each(|it| it.owed_pairings |= 1 << id);
        }
    }

    /// Handles the end of a rail's lane.
    pub(crate) fn fail(&mut self, id: RailId, cause: Error) {
        let rail = &self.rails[id];
        if !is_link_fault(cause) && rail.health.status != Status::Unproved {
            self.end.get_or_insert(cause);
        }
        // A paired endpoint also resets when the peer replaces its half, so only an unpaired one's end
        // suggests that the peer is gone.
        let is_telling = rail.health.is_up() && rail.pairing.is_none();
        let is_refused = self.outage.as_ref().is_some_and(|it| it.was_reset(id));
        self.lose(id, cause);
        match cause {
            Error::PeerClosed if is_telling => self.note_hang_up(cause),
            // Connecting again tells a dead peer from a firewall.
            Error::ConnectionReset if is_telling => self.start_outage(cause).note_reset(id),
            _ if is_refused => self.note_hang_up(Error::ConnectionReset),
            _ => {}
        }
        if let Some(outage) = &mut self.outage {
            outage.note_failure(id, cause);
        }
    }

    /// Notes that the peer seems to be gone. Unless it answers at once, it is.
    pub(crate) fn note_hang_up(&mut self, cause: Error) {
        self.start_outage(cause).note_hang_up(cause);
    }

    fn start_outage(&mut self, cause: Error) -> &mut Outage {
        self.review.make(self.peer);
        self.outage.get_or_insert_with(|| {
            self.rails.iter_mut().for_each(|it| it.health.start_over());
            Outage::new(cause)
        })
    }

    fn lose(&mut self, id: RailId, cause: Error) {
        // The peer's goodbye may have been lost with it.
        if self.rails[id].is_carrying() || mem::take(&mut self.rails[id].has_heard) {
            self.start_outage(cause);
        }
        self.rails
            .iter_mut()
            .for_each(|it| it.health.renew_suspicion());
        self.take_down(id, cause);
        self.disconnect(id);
    }

    /// Moves a rail's packets to the others.
    fn take_down(&mut self, id: RailId, cause: Error) {
        let rail = &mut self.rails[id];
        self.striping.finish(id, rail.end_flush());
        if rail.is_carrying() {
            rail.report.note_loss(cause);
        }
        rail.health.go_down();
        self.striping.abandon(id, rail.confirm(rail.sent));
        self.losses.push((id, Accesses::default()));
        self.choose_main();
    }

    /// Closes the lane of a rail that is down, and moves its accesses to the others.
    fn disconnect(&mut self, id: RailId) {
        let rail = &mut self.rails[id];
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

    fn choose_main(&mut self) {
        // Send what the old one has gathered, since nothing may follow it.
        self.main
            .and_then(|id| self.lane(id))
            .inspect(|it| it.endpoint.push());
        self.main = self.rails.iter().position(Rail::is_carrying);
    }

    /// Looks at what time has made due, and tells whether nothing is outstanding. An error ends the connection.
    pub(super) fn review(&mut self, retains: bool, has_gap: bool) -> Result<bool> {
        self.review.is_made = false;
        self.striping.review();
        for rail in &mut self.rails {
            rail.health.tick(rail.has_outstanding());
            rail.review_linger();
            rail.wants_flush |=
                rail.health.is_silent() || self.outage.is_some() || !rail.accesses.is_empty();
            rail.echo = if rail.echo == Echo::Sent {
                Echo::Sent
            } else {
                Echo::Due
            };
        }
        for id in 0..self.rails.len() {
            let (rail, carrying) = (
                &self.rails[id],
                self.rails.iter().filter(|it| it.is_carrying()),
            );
            if rail.carries && rail.health.is_overdue() && carrying.count() > 1 {
                self.take_down(id, Error::TimedOut);
            }
        }
        let (has_lanes, has_hope) = (self.main.is_some(), self.has_hope());
        if let Some(outage) = &mut self.outage
            && outage.tick(
                has_hope,
                has_gap || (has_lanes && outage.cause() == Error::PeerClosed),
            )
        {
            return Err(outage.cause());
        }
        self.without_echo = if retains { self.without_echo + 1 } else { 0 };
        if let Some(main) = self.main.filter(|_| {
            (self.without_echo / ASK_AFTER).is_power_of_two()
                && self.without_echo.is_multiple_of(ASK_AFTER)
        }) {
            self.rails[main].health.owes_probe = true;
        }
        self.try_rails();
        let has_outstanding =
            |it: &Rail| (it.is_carrying() && it.has_outstanding()) || !it.accesses.is_empty();
        let is_idle = !(mem::take(&mut self.has_traffic)
            || retains
            || self.outage.is_some()
            || self.rails.iter().any(has_outstanding));
        match is_idle {
            true => self.rails.iter_mut().for_each(|it| it.accesses.trim()),
            false => self.review.make(self.peer),
        }
        Ok(is_idle)
    }

    /// Decides which rails to connect or probe.
    fn try_rails(&mut self) {
        let carriers = || self.rails.iter().filter(|it| it.carries);
        let in_outage = self.outage.is_some();
        // Every rail is tried when none answers.
        let searches = self.main.is_none()
            || self.outage.as_ref().is_some_and(Outage::doubts_peer)
            || carriers().any(|it| it.health.calls_for_search());
        // When one is silent, the others that are up tell whether the peer is too.
        let has_suspect = carriers().any(|it| it.health.is_suspect());
        let is_witness =
            |it: &Rail| it.is_carrying() && (in_outage || (has_suspect && !it.health.is_silent()));
        // While there is traffic, so are the rails that were lost, are better, or could take a stripe.
        let for_stripes = self
            .main
            .map_or(0, |it| self.demand.wanted(&self.rails, it));
        let is_missed = |id: RailId, it: &Rail| {
            it.health.status == Status::Down
                || self.main.is_some_and(|main| id < main)
                || for_stripes & 1 << id != 0
        };
        let (mut needed, mut wanted) = (0u32, 0u32);
        for (id, rail) in self.rails.iter().enumerate() {
            let is_idle = rail.carries && !rail.health.is_up();
            needed |= u32::from(searches || is_witness(rail)) << id;
            wanted |= u32::from(self.has_traffic && is_idle && is_missed(id, rail)) << id;
        }
        for id in (0..self.rails.len()).filter(|id| (needed | wanted) & 1 << id != 0) {
            if self.rails[id].health.take_attempt(needed & 1 << id != 0) {
                self.announce_pairing(id);
            }
        }
    }

    /// Connects, probes, echoes and flushes as far as that is due. An error ends the connection.
    pub(super) fn serve(
        &mut self,
        received: u64,
        candidates: &Candidates,
        shared: &mut Shared,
    ) -> Result<()> {
        if self.outage.is_some() {
            self.try_rails();
        }
        // In an outage the transports' time-outs must run, since they end a dead peer's connection.
        let may_start_over = self.outage.is_none() && self.main.is_some();
        for id in 0..self.rails.len() {
            if self.rails[id].health.status == Status::Down {
                self.rails[id].stop(may_start_over, self.peer, shared);
            }
            if self.rails[id].has_stopped() {
                self.take_down(id, Error::TimedOut);
                self.disconnect(id);
            }
            let rail = &self.rails[id];
            if rail.lane.is_none() && (rail.health.owes_probe || rail.echo == Echo::Due) {
                self.connect(id, 0, candidates, shared);
            }
        }
        for id in 0..self.rails.len() {
            self.send_pairings(id);
            self.send_echo(id, received);
            self.send_probe(id, shared);
            self.advance_flush(id, shared);
        }
        if self.outage.is_none() {
            // The peer has outlived the losses.
            for rail in &mut self.rails {
                let lane = (rail.ends.local, candidates.address.worker);
                rail.report.publish(rail.health.is_up(), lane, shared);
            }
        }
        let is_gone = |it: &&Outage| is_hang_up(it.cause()) && !self.has_hope();
        (self
            .end
            .or(self.outage.as_ref().filter(is_gone).map(Outage::cause)))
        .map_or(Ok(()), Err)
    }

    /// Whether any rail that could carry traffic has not failed in this outage.
    fn has_hope(&self) -> bool {
        let Some(outage) = &self.outage else {
            return true;
        };
        let unfailed = || {
            self.rails
                .iter()
                .enumerate()
                .filter(|(id, _)| !outage.has_failed(*id))
        };
        // A pair can be connected only through another rail.
        let has_messenger =
            unfailed().any(|(_, it)| it.pairing.is_none() || it.usable_lane().is_some());
        has_messenger && unfailed().any(|(_, it)| it.carries)
    }

    fn send_pairings(&mut self, by: RailId) {
        while self.rails[by].owed_pairings != 0 {
            let id = self.rails[by].owed_pairings.trailing_zeros() as RailId;
            let rail = &self.rails[id];
            if let Some(pairing) = rail
                .pairing
                .as_ref()
                .filter(|_| rail.lane.is_some() && id != by)
            {
                let pair = wire::Pair {
                    sender: self.rails[by].ends.local.0,
                    owner: rail.ends.local.0,
                    receiver: rail.ends.remote.0,
                    stage: pairing.stage as u8,
                    generation: pairing.generation.into(),
                };
                let address = pairing.address.clone();
                if !self.rails[by].send(
                    self.prefix,
                    pair,
                    address.as_ref().map_or(&[], |it| it.as_bytes()),
                ) {
                    return;
                }
            }
            self.rails[by].owed_pairings &= !(1 << id);
        }
    }

    fn send_probe(&mut self, id: RailId, shared: &Shared) {
        let rail = &mut self.rails[id];
        if !rail.health.owes_probe {
            return;
        }
        let probe = wire::Probe {
            sender: rail.ends.local.0,
            mark: (rail.sent + PACKET_COST).into(),
            from: self.own_id.to_bits().into(),
        };
        let entry = shared
            .address
            .entry(rail.ends.local)
            .filter(|_| rail.pairing.is_none());
        if rail.send(
            self.prefix,
            probe,
            entry.map_or(&[], |it| it.address.as_bytes()),
        ) {
            rail.sent += PACKET_COST;
            rail.health.note_probe(rail.sent);
            self.striping.start(id, PACKET_COST);
            self.review.make(self.peer);
        }
    }

    pub(super) fn advance_flush(&mut self, id: RailId, shared: &Shared) {
        let confirmed = self.rails[id].advance_flush(self.peer, shared);
        self.striping.finish(id, confirmed);
        if let Some(outage) = self.outage.as_mut().filter(|_| confirmed > 0) {
            outage.note_return(id);
        }
    }

    /// Flushes every rail that has something to flush.
    pub(crate) fn flush(&mut self, shared: &Shared) {
        for id in 0..self.rails.len() {
            let rail = &mut self.rails[id];
            rail.wants_flush |= rail.is_carrying() || !rail.accesses.is_empty();
            self.advance_flush(id, shared);
        }
    }

    /// Has the transports tell when the full lanes have room. Returns true if one has some now.
    pub(super) fn await_room(&mut self, shared: &Shared) -> bool {
        (self.rails.iter_mut()).fold(false, |any, it| it.await_room(self.peer, shared) | any)
    }

    pub(crate) fn is_full(&self, id: RailId) -> bool {
        self.rails[id].is_full
    }

    pub(crate) fn note_room(&mut self, id: RailId) {
        self.rails[id].is_full = false;
    }

    pub(crate) fn describe(&self, shared: &Shared) -> Vec<LaneUse> {
        let describe = |rail: &Rail| LaneUse {
            transport: shared.resource(rail.ends.local).md.transport(),
            device: shared.resource(rail.ends.local).md.device().name.clone(),
            state: match rail.health.status {
                Status::Unproved => LaneState::Unused,
                Status::Up => LaneState::Up,
                Status::Down => LaneState::Down,
            },
            bytes: rail.bytes,
        };
        self.rails
            .iter()
            .filter(|it| it.carries || it.bytes > 0)
            .map(describe)
            .collect()
    }

    pub(super) fn end(&mut self) {
        for rail in &mut self.rails {
            rail.disconnect();
            rail.health.go_down();
            rail.accesses = Accesses::default();
        }
        (self.main, self.outage) = (None, None);
    }
}
