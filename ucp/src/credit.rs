//! Credit, which bounds what a worker holds on behalf of its peers.
//!
//! A receiver returns the credit of eager messages as they arrive. Over its [`Budget`], it starts to
//! count what it holds of each peer. A peer of which it holds little goes on as before. Any other is
//! *throttled*, and sends by rendezvous: that costs the receiver no payload and matches in any order,
//! so a program that needs no buffering still finishes. An inject cannot wait like that, so the
//! credit that is left is kept for injects, and comes back only as the peer's messages are received.
//!
//! Unmatched rendezvous and emulated gets are counted, each against a limit of its own.

use ucrux_uct::{Error, Result};

use crate::{
    headroom::Headroom,
    report::Tally,
    settings::Settings,
    wire::{self, Credit, Limits, MESSAGE_COST},
};

/// What the tables that index unexpected messages may take for each when they are built or double.
const GROWTH_PER_MESSAGE: usize = 384;

/// What a worker's unexpected messages cost together, and may.
pub(crate) struct Budget {
    used: usize,
    limit: usize,
    messages: usize,
    headroom: Headroom,
    /// The credit of each peer.
    pub(crate) window: usize,
    pub(crate) max_unmatched: u32,
}

impl Budget {
    pub(crate) fn new(settings: &Settings) -> Self {
        Self {
            used: 0,
            limit: settings.budget(),
            messages: 0,
            headroom: Headroom::default(),
            window: settings.window(),
            max_unmatched: settings.max_unmatched,
        }
    }

    #[inline]
    pub(crate) fn is_exceeded(&self) -> bool {
        self.used > self.limit
    }

    pub(crate) fn used(&self) -> usize {
        self.used
    }

    #[inline(always)]
    pub(crate) fn add(&mut self, cost: usize) {
        (self.used, self.messages) = (self.used + cost, self.messages + 1);
    }

    /// Like [`add`](Self::add), if there is memory for the messages to grow.
    #[inline(always)]
    fn try_add(&mut self, cost: usize) -> Result<()> {
        (self.headroom).ensure(self.messages * GROWTH_PER_MESSAGE + self.used / 8)?;
        self.add(cost);
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn remove(&mut self, cost: usize) {
        (self.used, self.messages) = (self.used - cost, self.messages - 1);
    }

    /// How much credit is returned at a time. A sender that waits has spent over half its window,
    /// so a quarter always gets it an answer.
    fn portion(&self) -> usize {
        self.window / 4
    }
}

/// What a waiting message counts as.
#[derive(Clone, Copy, Default)]
pub(crate) struct Charge {
    /// Against the budget.
    pub(crate) cost: usize,
    pub(crate) against_peer: AgainstPeer,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum AgainstPeer {
    #[default]
    Nothing,
    /// Its cost, since it came while the worker was over its budget.
    Cost,
    Rendezvous,
}

/// Working the bytes out from the credit `spent` spares each message an addition.
fn tally(count: u64, spent: u64) -> Tally {
    let bytes = spent.saturating_sub(count * MESSAGE_COST as u64);
    Tally { count, bytes }
}

/// What this side may still send to one peer.
#[derive(Default)]
pub(crate) struct SendCredit {
    credit: usize,
    /// While throttled, the credit is here, where only injects find it.
    reserve: usize,
    is_throttled: bool,
    /// Unfinished sends by rendezvous, and how many the peer allows.
    pub(crate) rendezvous: u32,
    max_rendezvous: u32,
    /// `Get` packets that are not known to be answered.
    pub(crate) gets: usize,
    /// All the credit that it was ever given, and on how many messages it has spent some.
    granted: u64,
    messages: u64,
}

impl SendCredit {
    pub(crate) fn open(&mut self, limits: Limits) {
        (self.credit, self.max_rendezvous) = (limits.window, limits.max_unmatched);
        self.granted = limits.window as u64;
    }

    /// The messages that have taken credit.
    pub(crate) fn tally(&self) -> Tally {
        tally(
            self.messages,
            self.granted - (self.credit + self.reserve) as u64,
        )
    }

    /// Raises the [least](Limits::LEAST) limits, which it was opened with, to the peer's own.
    pub(crate) fn widen(&mut self, limits: Limits) {
        self.max_rendezvous = limits.max_unmatched;
        self.add(limits.window - Limits::LEAST.window);
    }

    #[inline(always)]
    pub(crate) fn covers(&self, len: usize) -> bool {
        len + MESSAGE_COST <= self.credit
    }

    #[inline(always)]
    pub(crate) fn spend(&mut self, len: usize) {
        self.credit = self.credit.saturating_sub(len + MESSAGE_COST);
        self.messages += 1;
    }

    #[cold]
    #[inline(never)]
    pub(crate) fn refund(&mut self, len: usize) {
        self.credit += len + MESSAGE_COST;
        self.messages -= 1;
    }

    pub(crate) fn is_throttled(&self) -> bool {
        self.is_throttled
    }

    /// What a send may spend.
    pub(crate) fn available(&self) -> usize {
        self.credit
    }

    /// Makes the credit cover an inject of `len` bytes, or refuses the inject.
    #[cold]
    pub(crate) fn draw_on_reserve(&mut self, len: usize) -> Result<()> {
        let cost = len + MESSAGE_COST;
        let left = (self.reserve + self.credit).checked_sub(cost);
        (self.reserve, self.credit) = (left.ok_or(Error::NoResource)?, cost);
        Ok(())
    }

    pub(crate) fn allows_rendezvous(&self) -> bool {
        self.rendezvous < self.max_rendezvous
    }

    pub(crate) fn on_credit(&mut self, packet: Credit) {
        self.is_throttled = packet.is_throttled != 0;
        self.add(packet.amount.get() as usize);
    }

    fn add(&mut self, amount: usize) {
        let left = self.credit + self.reserve;
        let total = left.saturating_add(amount).min(*wire::WINDOWS.end());
        self.granted += total.saturating_sub(left) as u64;
        (self.credit, self.reserve) = if self.is_throttled {
            (0, total)
        } else {
            (total, 0)
        };
    }

    pub(crate) fn on_served(&mut self, count: u32) -> Result<()> {
        self.gets = (self.gets.checked_sub(count as usize)).ok_or(Error::Protocol)?;
        Ok(())
    }
}

/// What one peer has made this side hold.
#[derive(Default)]
pub(crate) struct ReceiveCredit {
    /// Credit that the peer has spent, and not got back.
    owed: usize,
    /// Below this, `owed` needs no review. It is zero while the worker is over its budget.
    review_from: usize,
    /// The cost of its waiting messages that are charged against it.
    held: usize,
    is_throttled: bool,
    rendezvous: u32,
    /// `Get` packets that it does not know to be answered, and those of them that are.
    gets: usize,
    served: usize,
    /// All the credit that it has got back, and on how many messages it has spent some.
    returned: u64,
    messages: u64,
}

impl ReceiveCredit {
    /// The messages that have taken credit.
    pub(crate) fn tally(&self) -> Tally {
        tally(self.messages, self.returned + self.owed as u64)
    }

    pub(crate) fn owed(&self) -> usize {
        self.owed
    }

    pub(crate) fn is_throttled(&self) -> bool {
        self.is_throttled
    }

    /// Notes an eager message of `len` bytes, and tells whether a [review](Self::review) is due.
    #[inline(always)]
    pub(crate) fn spend(&mut self, len: usize) -> bool {
        self.owed += len + MESSAGE_COST;
        self.messages += 1;
        self.owed >= self.review_from
    }

    /// Does [`spend`](Self::spend) if no review would be due, and tells whether it did.
    #[inline(always)]
    pub(crate) fn spend_without_review(&mut self, len: usize) -> bool {
        let owed = self.owed + len + MESSAGE_COST;
        if owed >= self.review_from {
            return false;
        }
        self.owed = owed;
        self.messages += 1;
        true
    }

    pub(crate) fn is_overdrawn(&self, budget: &Budget) -> bool {
        self.owed > budget.window
    }

    /// What the peer may have by now, if that is news.
    ///
    /// Over the budget, the peer is throttled once more than one portion is charged against it. With
    /// the window that may be in flight, its sends make this side hold five portions. Credit is
    /// withheld from three portions on, so its injects bring that to seven. Less than one more was
    /// never charged, which makes two windows in all.
    pub(crate) fn review(&mut self, budget: &Budget) -> Option<Credit> {
        let portion = budget.portion();
        let (review_from, held) = match budget.is_exceeded() {
            true => (0, self.held),
            false => (portion, 0),
        };
        self.review_from = review_from;
        let is_throttled = held > portion;
        let amount = self.owed.saturating_sub(held.saturating_sub(3 * portion));
        if is_throttled == self.is_throttled && amount < portion {
            return None;
        }
        (self.owed, self.is_throttled) = (self.owed - amount, is_throttled);
        self.returned += amount as u64;
        Some(Credit {
            amount: (amount as u32).into(),
            is_throttled: is_throttled.into(),
        })
    }

    /// Counts `len` eager bytes that are about to wait.
    #[inline]
    pub(crate) fn charge(&mut self, len: usize, budget: &mut Budget) -> Result<Charge> {
        let (cost, was_exceeded) = (len + MESSAGE_COST, budget.is_exceeded());
        budget.try_add(cost)?;
        let mut against_peer = AgainstPeer::Nothing;
        if was_exceeded {
            (self.held, against_peer) = (self.held + cost, AgainstPeer::Cost);
        }
        Ok(Charge { cost, against_peer })
    }

    /// Counts a rendezvous that is about to wait, unless the peer has too many.
    pub(crate) fn charge_rendezvous(&mut self, budget: &mut Budget) -> Result<Charge> {
        if self.rendezvous >= budget.max_unmatched {
            return Err(Error::Protocol);
        }
        budget.try_add(MESSAGE_COST)?;
        self.rendezvous += 1;
        Ok(Charge {
            cost: MESSAGE_COST,
            against_peer: AgainstPeer::Rendezvous,
        })
    }

    /// Undoes the peer's part of a charge, and tells whether a [review](Self::review) is due.
    pub(crate) fn discharge(&mut self, charge: Charge) -> bool {
        match charge.against_peer {
            AgainstPeer::Nothing => {}
            AgainstPeer::Cost => self.held -= charge.cost,
            AgainstPeer::Rendezvous => self.rendezvous -= 1,
        }
        charge.against_peer == AgainstPeer::Cost
    }

    /// Checks that the peer may ask for another get.
    pub(crate) fn admit_get(&mut self) -> Result<()> {
        self.gets += 1;
        (self.gets <= wire::MAX_GETS)
            .then_some(())
            .ok_or(Error::Protocol)
    }

    /// Notes that a get was answered, and gives the packet that says so once enough were.
    pub(crate) fn end_get(&mut self) -> Option<wire::Served> {
        self.served += 1;
        (self.served == wire::MAX_GETS / 4).then(|| {
            let count = std::mem::take(&mut self.served);
            self.gets -= count;
            let count = (count as u32).into();
            wire::Served { count }
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flood_of_injects_stops_within_two_windows_of_the_budget_and_resumes() {
        let (window, len) = (64 << 10, 1000);
        let mut budget = Budget {
            used: 0,
            limit: 100_000,
            messages: 0,
            headroom: Headroom::default(),
            window,
            max_unmatched: 1,
        };
        let (mut sender, mut receiver) = (SendCredit::default(), ReceiveCredit::default());
        sender.credit = window;
        let mut charges = Vec::new();
        while sender.covers(len) || sender.draw_on_reserve(len).is_ok() {
            sender.spend(len);
            charges.push(receiver.charge(len, &mut budget).unwrap());
            if let Some(credit) = receiver
                .spend(len)
                .then(|| receiver.review(&budget))
                .flatten()
            {
                sender.on_credit(credit);
            }
            assert!(budget.used <= budget.limit + 2 * window && !receiver.is_overdrawn(&budget));
        }
        assert!(sender.is_throttled() && budget.is_exceeded());
        for charge in charges {
            budget.remove(charge.cost);
            receiver.discharge(charge);
        }
        sender.on_credit(receiver.review(&budget).unwrap());
        assert_eq!((sender.is_throttled(), sender.credit), (false, window));
    }
}
