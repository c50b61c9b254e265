//! The packets that were sent on rails, kept until the peer has them in order.

use std::collections::BTreeSet;

use ucrux_uct::Result;

use super::{RailId, backlog::Backlog};
use crate::wire::{Kind, MAX_RETAINED};

struct Entry {
    kind: Kind,
    /// The rail that has it, and that rail's offset after it. `None` while it waits to be sent again.
    sent_on: Option<(RailId, u64)>,
}

#[derive(Default)]
pub(super) struct Retained {
    /// By sequence number.
    packets: Backlog<Entry>,
    unsent: BTreeSet<u64>,
    /// Every packet before this one will reach the peer's worker without further calls.
    transmitted: u64,
}

impl Retained {
    pub(super) fn is_empty(&self) -> bool {
        self.packets.is_empty()
    }

    pub(super) fn size(&self) -> usize {
        self.packets.size()
    }

    pub(super) fn next_sequence(&self) -> u64 {
        self.packets.numbers().end
    }

    /// Whether a new packet may be sent now, which is only after those that must go again.
    pub(super) fn admits_more(&self) -> bool {
        self.size() < MAX_RETAINED && self.unsent.is_empty()
    }

    pub(super) fn reserve(&mut self, len: usize) -> Result<()> {
        self.packets.reserve(len)
    }

    /// Keeps the next packet. Without a `sent_on`, it is yet to be sent.
    pub(super) fn push(&mut self, kind: Kind, sent_on: Option<(RailId, u64)>, body: &[&[u8]]) {
        if sent_on.is_none() {
            self.unsent.insert(self.next_sequence());
        }
        self.packets.push(Entry { kind, sent_on }, body);
    }

    /// Notes which rail has taken a packet.
    pub(super) fn set_sent_on(&mut self, sequence: u64, sent_on: (RailId, u64)) {
        if let Some(entry) = self.packets.get_mut(sequence) {
            entry.sent_on = Some(sent_on);
        }
        if !self.unsent.is_empty() {
            self.unsent.remove(&sequence);
        }
    }

    /// The oldest packet that must be sent again.
    pub(super) fn first_unsent(&self) -> Option<(u64, Kind, [&[u8]; 2])> {
        let sequence = *self.unsent.first()?;
        (self.packets.get(sequence)).map(|(entry, body)| (sequence, entry.kind, body))
    }

    /// Has every packet that `rail` took sent again.
    pub(super) fn recall(&mut self, rail: RailId) {
        for sequence in self.packets.numbers() {
            let entry = self.packets.get_mut(sequence).expect("it is in range");
            if entry.sent_on.take_if(|it| it.0 == rail).is_some() {
                self.unsent.insert(sequence);
            }
        }
    }

    /// Drops the packets before `sequence`, which the peer has.
    pub(super) fn release(&mut self, sequence: u64) {
        self.packets.release(sequence);
        self.transmitted = self.transmitted.max(sequence);
        if !self.unsent.is_empty() {
            self.unsent = self.unsent.split_off(&sequence);
        }
    }

    /// How many packets are transmitted, given up to which offset each rail's are.
    pub(super) fn count_transmitted(&mut self, confirmed: impl Fn(RailId) -> u64) -> u64 {
        while let Some((entry, _)) = self.packets.get(self.transmitted)
            && entry
                .sent_on
                .is_some_and(|(rail, offset)| offset <= confirmed(rail))
        {
            self.transmitted += 1;
        }
        self.transmitted
    }

    pub(super) fn trim(&mut self) {
        self.packets.trim();
    }
}
