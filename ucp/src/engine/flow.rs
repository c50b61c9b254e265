//! Credit, which bounds what a worker holds on behalf of its peers.
//!
//! A receiver returns the credit of eager messages as they arrive. Over its budget, it starts to
//! count what it holds of each peer. One that is not to blame goes on as before. Any other is told
//! that room is *tight*, and announces its sends by rendezvous: those cost the receiver no payload
//! and match in any order, so a program that needs no buffering still finishes. An inject cannot
//! wait like that, so the credit that is left is kept for injects, and comes back only as the
//! peer's messages are received.
//!
//! Announcements and emulated gets are counted, each against a limit of its own.

use ucrux_uct::{Error, Result};

use super::{Engine, lane::Packet};
use crate::{
    PeerId,
    wire::{self, Reader},
};

/// More answers than a peer's send queue can be waiting for.
const MAX_BACKLOG: usize = 4 * crate::WorkerOptions::MAX_SEND_QUEUE;

#[derive(Default)]
pub(super) struct Outflow {
    pub(super) credit: usize,
    /// While room is tight, the credit is here, where only injects find it.
    reserve: usize,
    pub(super) tight: bool,
    /// Unfinished sends by rendezvous, and how many the peer allows.
    pub(super) announced: u32,
    pub(super) max_announced: u32,
    /// `GET` packets that are not known to be answered.
    pub(super) gets: usize,
}

#[derive(Default)]
pub(super) struct Inflow {
    /// Credit that the peer has spent, and not got back.
    pub(super) owed: usize,
    /// Below this, `owed` needs no attention. It is zero while the peer is watched.
    attention_from: usize,
    /// What its messages cost that came while the worker was over its budget.
    held: usize,
    tight: bool,
    /// Whether it is on the list of peers to relieve.
    is_listed: bool,
    announced: u32,
    /// `GET` packets that it does not know to be answered, and those of them that are.
    gets: usize,
    served: usize,
}

/// What a waiting message counts against its sender.
#[derive(Clone, Copy)]
pub(super) enum Charge {
    Nothing,
    Bytes(usize),
    Announcement,
}

/// How much credit is returned at a time. A sender that waits has spent over half its window, so a
/// quarter always gets it an answer.
fn portion(window: usize) -> usize {
    window / 4
}

impl Outflow {
    /// Finds `cost` for an inject in the reserve, or refuses the inject.
    #[cold]
    pub(super) fn draw_on_reserve(&mut self, cost: usize) -> Result<()> {
        let left = (self.reserve + self.credit).checked_sub(cost);
        (self.reserve, self.credit) = (left.ok_or(Error::NoResource)?, cost);
        Ok(())
    }
}

impl Inflow {
    pub(super) fn new(window: usize) -> Self {
        Self {
            attention_from: portion(window),
            ..Self::default()
        }
    }

    /// What is owed after a message of this `cost`, unless that needs attention.
    #[inline(always)]
    pub(super) fn owed_after(&self, cost: usize) -> Option<usize> {
        Some(self.owed + cost).filter(|&owed| owed < self.attention_from)
    }

    /// Whether each of the peer's waiting messages must be charged to it.
    #[inline(always)]
    pub(super) fn is_watched(&self) -> bool {
        self.attention_from == 0
    }
}

impl Engine {
    #[inline(always)]
    pub(super) fn consume_credit(&mut self, index: usize, cost: usize) -> Result<()> {
        let inflow = &mut self.peers[index].inflow;
        inflow.owed += cost;
        if inflow.owed < inflow.attention_from {
            return Ok(());
        }
        self.answer_spending(index)
    }

    #[cold]
    fn answer_spending(&mut self, index: usize) -> Result<()> {
        if self.peers[index].inflow.owed > self.context.0.settings.eager_window.0 {
            return Err(Error::Protocol);
        }
        self.review_credit(index);
        Ok(())
    }

    pub(super) fn is_over_budget(&self) -> bool {
        self.unexpected_bytes > self.context.0.settings.unexpected_budget.0
    }

    /// Tells a peer what it may have by now, if that is news.
    ///
    /// Over the budget, a peer has less than a portion that was never charged. Sends stop once
    /// another is charged, which with those in flight makes five; injects stop at seven. That is two
    /// windows in all.
    fn review_credit(&mut self, index: usize) {
        let is_over_budget = self.is_over_budget();
        let portion = portion(self.context.0.settings.eager_window.0);
        let peer = &mut self.peers[index];
        let inflow = &mut peer.inflow;
        inflow.attention_from = if is_over_budget { 0 } else { portion };
        let held = if is_over_budget { inflow.held } else { 0 };
        let tight = held > portion;
        let amount = inflow.owed.saturating_sub(held.saturating_sub(3 * portion));
        if tight == inflow.tight && amount < portion {
            return;
        }
        self.tallies.throttled += u64::from(tight && !inflow.tight);
        if tight && !std::mem::replace(&mut inflow.is_listed, true) {
            self.chores.throttle(peer.id);
        }
        (inflow.owed, inflow.tight) = (inflow.owed - amount, tight);
        let packet = Packet::new(wire::CREDIT, amount as u32, [tight.into()]);
        self.tell(index, packet);
    }

    /// Frees a throttled peer, once the worker is within its budget.
    pub(super) fn relieve(&mut self, id: PeerId) {
        if let Some(index) = self.peers.find_present(id) {
            self.peers[index].inflow.is_listed = false;
            self.review_credit(index);
        }
    }

    /// Counts a message that is about to wait: an announcement, or else one of this `cost`.
    pub(super) fn charge(&mut self, index: usize, cost: Option<usize>) -> Charge {
        let is_over_budget = self.is_over_budget();
        let inflow = &mut self.peers[index].inflow;
        match cost {
            None => {
                inflow.announced += 1;
                Charge::Announcement
            }
            Some(cost) if is_over_budget => {
                inflow.held += cost;
                Charge::Bytes(cost)
            }
            Some(_) => Charge::Nothing,
        }
    }

    /// Undoes [`charge`](Self::charge), once the message is received.
    #[inline]
    pub(super) fn discharge(&mut self, source: PeerId, charge: Charge) {
        match (charge, self.peers.find_present(source)) {
            (Charge::Nothing, _) | (_, None) => {}
            (Charge::Announcement, Some(index)) => self.peers[index].inflow.announced -= 1,
            (Charge::Bytes(cost), Some(index)) => {
                self.peers[index].inflow.held -= cost;
                self.review_credit(index);
            }
        }
    }

    /// Checks that the peer may announce another message, with an offer of `len` bytes.
    pub(super) fn admit_announcement(&self, index: usize, len: usize) -> Result<()> {
        let has_room = self.peers[index].inflow.announced < self.context.0.settings.max_unmatched;
        (has_room && len <= wire::MAX_OFFER)
            .then_some(())
            .ok_or(Error::Protocol)
    }

    /// Whether another send may be announced. If not, the end of an earlier one wakes the peer.
    pub(super) fn may_announce(&mut self, index: usize) -> bool {
        let outflow = &self.peers[index].outflow;
        let may = outflow.announced < outflow.max_announced;
        if !may && !std::mem::replace(&mut self.tallies.warned_of_unmatched, true) {
            tracing::warn!(
                "{} sends wait for a peer's receives, and later operations wait for them; if the \
                 peer needs one of those first, raise its MAX_UNMATCHED",
                outflow.announced
            );
        }
        may
    }

    pub(super) fn end_announcement(&mut self, index: usize) {
        let outflow = &mut self.peers[index].outflow;
        outflow.announced -= 1;
        if outflow.announced + 1 == outflow.max_announced {
            self.wake(index);
        }
    }

    pub(super) fn on_credit(
        &mut self,
        index: usize,
        amount: u32,
        mut body: Reader<'_>,
    ) -> Result<()> {
        let outflow = &mut self.peers[index].outflow;
        let total = (outflow.credit + outflow.reserve).saturating_add(amount as usize);
        outflow.tight = body.word()? != 0;
        (outflow.credit, outflow.reserve) = if outflow.tight {
            (0, total)
        } else {
            (total, 0)
        };
        self.kick(index);
        Ok(())
    }

    /// Checks that the peer may ask for another get, of this many pieces.
    pub(super) fn admit_get(&mut self, index: usize, pieces: usize) -> Result<()> {
        let inflow = &mut self.peers[index].inflow;
        inflow.gets += 1;
        (inflow.gets <= wire::MAX_GETS && pieces <= wire::MAX_GET_PIECES)
            .then_some(())
            .ok_or(Error::Protocol)
    }

    pub(super) fn end_get(&mut self, index: usize) {
        let inflow = &mut self.peers[index].inflow;
        inflow.served += 1;
        if inflow.served == portion(wire::MAX_GETS) {
            let served = std::mem::take(&mut inflow.served);
            inflow.gets -= served;
            self.tell(index, Packet::new(wire::SERVED, served as u32, []));
        }
    }

    pub(super) fn on_served(&mut self, index: usize, count: u32) -> Result<()> {
        let gets = &mut self.peers[index].outflow.gets;
        *gets = gets.checked_sub(count as usize).ok_or(Error::Protocol)?;
        self.kick(index);
        Ok(())
    }

    /// Checks that the peer may ask something that needs an answer.
    pub(super) fn admit_question(&self, index: usize) -> Result<()> {
        let peer = &self.peers[index];
        (peer.control.len() + peer.replies.len() < MAX_BACKLOG)
            .then_some(())
            .ok_or(Error::Protocol)
    }
}
