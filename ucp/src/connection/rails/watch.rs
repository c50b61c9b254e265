//! Watching over a connection's rails: which to connect or probe, and when the peer is gone.

use std::mem;

use ucrux_uct::{Error, Result};

use super::{RailId, health::Status, outage::Outage, rail::Rail, table::Table, ticks::Request};
use crate::{PeerId, engine::Shared};

/// After this many ticks without the peer's word on the retained packets, it is asked for that.
const ASK_AFTER: u32 = 20;

pub(super) struct Watch {
    peer: PeerId,
    pub(super) outage: Option<Outage>,
    /// What ends the connection, once something does.
    end: Option<Error>,
    tick: Request,
    /// Whether this side has sent anything since the last tick, and for how many no ack has come.
    has_traffic: bool,
    without_ack: u32,
}

impl Watch {
    pub(super) fn new(peer: PeerId, shared: &Shared) -> Self {
        Self {
            peer,
            outage: None,
            end: None,
            tick: shared.deferred.ticks.request(),
            has_traffic: false,
            without_ack: 0,
        }
    }

    pub(super) fn request_tick(&mut self) {
        self.tick.make(self.peer);
    }

    pub(super) fn note_traffic(&mut self) {
        self.has_traffic = true;
        self.request_tick();
    }

    pub(super) fn note_ack(&mut self) {
        self.without_ack = 0;
    }

    /// Has the connection end, whatever the other rails can do.
    pub(super) fn give_up(&mut self, cause: Error) {
        self.end.get_or_insert(cause);
    }

    /// Gives the outage, which is new unless there is one.
    pub(super) fn start_outage(&mut self, rails: &mut [Rail], cause: Error) -> &mut Outage {
        self.request_tick();
        self.outage.get_or_insert_with(|| {
            rails.iter_mut().for_each(|it| it.health.start_over());
            Outage::new(cause)
        })
    }

    /// An error ends the connection.
    pub(super) fn verdict(&self, rails: &[Rail]) -> Result<()> {
        let outage = self.outage.as_ref().filter(|it| it.is_final(rails));
        self.end.or(outage.map(Outage::cause)).map_or(Ok(()), Err)
    }

    /// Lets a tick pass. `retains` tells whether packets await an ack, and `has_gap` whether one of the
    /// peer's is missing. An error ends the connection.
    pub(super) fn tick(&mut self, table: &mut Table, retains: bool, has_gap: bool) -> Result<()> {
        self.tick.is_made = false;
        if let Some(outage) = &mut self.outage {
            let is_closing = table.main().is_some() && outage.cause() == Error::PeerClosed;
            if outage.tick(outage.has_hope(table), has_gap || is_closing) {
                return Err(outage.cause());
            }
        }
        self.without_ack = if retains { self.without_ack + 1 } else { 0 };
        let asks = self.without_ack.is_multiple_of(ASK_AFTER)
            && (self.without_ack / ASK_AFTER).is_power_of_two();
        if let Some(main) = table.main().filter(|_| asks) {
            table[main].health.owes_probe = true;
        }
        Ok(())
    }

    /// Asks for another tick unless nothing is outstanding, and tells whether nothing is.
    pub(super) fn end_tick(&mut self, rails: &[Rail], retains: bool) -> bool {
        let is_busy =
            |it: &Rail| (it.is_active() && it.has_outstanding()) || !it.accesses.is_empty();
        let is_idle = !(mem::take(&mut self.has_traffic)
            || retains
            || self.outage.is_some()
            || rails.iter().any(is_busy));
        if !is_idle {
            self.request_tick();
        }
        is_idle
    }

    /// A bit for each rail whose answer is needed, to tell a failed link from a silent peer.
    pub(super) fn needed(&self, table: &Table) -> u32 {
        let data_rails = || table.iter().filter(|it| !it.is_auxiliary);
        // Every rail is tried when none answers.
        let searches = table.main().is_none()
            || self.outage.as_ref().is_some_and(Outage::doubts_peer)
            || data_rails().any(|it| it.health.calls_for_search());
        // When one is silent, the others that are up tell whether the peer is too.
        let has_suspect = data_rails().any(|it| it.health.is_suspect());
        let is_witness = |it: &Rail| {
            it.is_active() && (self.outage.is_some() || (has_suspect && !it.health.is_silent()))
        };
        bits(table, |_, it| searches || is_witness(it))
    }

    /// A bit for each rail that is worth trying while there is traffic: those that were lost, are better
    /// than the main one, or are among the bits of `for_stripes`.
    pub(super) fn wanted(&self, table: &Table, for_stripes: u32) -> u32 {
        // Among equal sockets, only long transfers are worth another descriptor.
        let beats = |id: RailId, main: RailId| {
            id < main && (table[id].is_rdma || table[id].bandwidth > table[main].bandwidth)
        };
        bits(table, |id, it| {
            let is_missed = it.health.status == Status::Down
                || table.main().is_some_and(|main| beats(id, main))
                || for_stripes & 1 << id != 0;
            self.has_traffic && !it.is_auxiliary && !it.health.is_up() && is_missed
        })
    }
}

fn bits(rails: &[Rail], is_set: impl Fn(RailId, &Rail) -> bool) -> u32 {
    (rails.iter().enumerate()).fold(0, |bits, (id, it)| bits | u32::from(is_set(id, it)) << id)
}
