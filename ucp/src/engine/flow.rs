//! Credit for eager messages, which bounds what a receiver holds for receives not yet posted.
//!
//! A receiver returns credit as messages arrive. Over its budget it withholds the credit and says
//! so, and the sender then announces messages by rendezvous: those cost the receiver no payload, and
//! can be matched in any order, so a program that needs no buffering still finishes. An inject
//! cannot wait like that. It gets a trickle of credit, but only while the receiver is itself waiting
//! for something that may be stuck behind it.

use std::time::{Duration, Instant};

use ucrux_uct::{Error, Result};

use super::{Engine, lane::Packet};
use crate::wire::{self, Reader};

/// The time between two portions of the trickle.
const TRICKLE: Duration = Duration::from_millis(5);

#[derive(Default)]
pub(super) struct Outflow {
    pub(super) credit: usize,
    /// Whether the peer is over its budget.
    pub(super) tight: bool,
    /// Whether the peer was told that an inject waits.
    starved: bool,
}

#[derive(Default)]
pub(super) struct Inflow {
    /// Credit that the peer has spent, and not got back.
    pub(super) owed: usize,
    /// How much is returned at a time.
    portion: usize,
    throttled: bool,
    /// When an inject of the peer's, which waits, may have a portion.
    starved: Option<Instant>,
}

impl Inflow {
    /// What is owed after a message of this `cost`, unless that is enough to need an answer.
    #[inline(always)]
    pub(super) fn owed_after(&self, cost: usize) -> Option<usize> {
        Some(self.owed + cost).filter(|&owed| owed < self.portion)
    }

    /// A sender that waits has spent over half its window, so a quarter always gets it an answer.
    pub(super) fn new(window: usize) -> Self {
        Self {
            portion: window / 4,
            ..Self::default()
        }
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn consume_credit(&mut self, index: usize, cost: usize) -> Result<()> {
        let inflow = &mut self.peers[index].inflow;
        inflow.owed += cost;
        if inflow.owed < inflow.portion {
            return Ok(());
        }
        self.answer_spending(index)
    }

    #[cold]
    fn answer_spending(&mut self, index: usize) -> Result<()> {
        let is_over_budget = self.is_over_budget();
        let peer = &mut self.peers[index];
        if peer.inflow.owed > self.context.0.settings.eager_window.0 {
            return Err(Error::Protocol);
        }
        if !is_over_budget {
            self.return_credit(index, usize::MAX, false);
        } else if !peer.inflow.throttled {
            self.tallies.throttled += 1;
            self.chores.throttle(peer.id);
            self.return_credit(index, 0, true);
        }
        Ok(())
    }

    fn is_over_budget(&self) -> bool {
        self.unexpected_bytes > self.context.0.settings.unexpected_budget.0
    }

    fn return_credit(&mut self, index: usize, most: usize, tight: bool) {
        let inflow = &mut self.peers[index].inflow;
        let amount = most.min(inflow.owed);
        inflow.owed -= amount;
        (inflow.throttled, inflow.starved) = (tight, None);
        self.tell(
            index,
            Packet::new(wire::CREDIT, amount as u32, [tight.into()]),
        );
    }

    /// Gives a throttled peer what it may have by now. Returns whether it is still throttled.
    pub(super) fn review_throttled(&mut self, index: usize) -> bool {
        let peer = &self.peers[index];
        if !peer.inflow.throttled || peer.ensure_alive().is_err() {
            return false;
        }
        if !self.is_over_budget() {
            self.return_credit(index, usize::MAX, false);
            return false;
        }
        if self
            .trickle_due(index)
            .is_some_and(|due| due <= Instant::now())
        {
            self.chores.probed = false;
            self.return_credit(index, self.peers[index].inflow.portion, true);
        }
        true
    }

    /// When a throttled peer should next be given something.
    pub(super) fn trickle_due(&self, index: usize) -> Option<Instant> {
        let inflow = &self.peers[index].inflow;
        if inflow.throttled && !self.is_over_budget() {
            return Some(Instant::now());
        }
        let is_starved_too = || self.peers.iter().any(|peer| peer.outflow.starved);
        let is_waiting = self.receives.used + self.sends.used > 0 || self.chores.probed;
        inflow.starved.filter(|_| is_waiting || is_starved_too())
    }

    /// Refuses an inject for lack of credit.
    #[cold]
    pub(super) fn starve(&mut self, index: usize) -> Error {
        let outflow = &mut self.peers[index].outflow;
        if outflow.tight && !std::mem::replace(&mut outflow.starved, true) {
            self.tell(index, Packet::new(wire::STARVED, 0, []));
        }
        Error::NoResource
    }

    pub(super) fn on_starved(&mut self, index: usize) -> Result<()> {
        self.peers[index].inflow.starved = Some(Instant::now() + TRICKLE);
        Ok(())
    }

    pub(super) fn on_credit(
        &mut self,
        index: usize,
        amount: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let outflow = &mut self.peers[index].outflow;
        outflow.credit = outflow.credit.saturating_add(amount as usize);
        (outflow.tight, outflow.starved) = (body.word()? != 0, false);
        self.kick(index);
        Ok(())
    }
}
