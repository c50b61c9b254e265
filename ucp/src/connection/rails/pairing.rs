//! Connecting a rail whose endpoints come in pairs, at any time in a connection's life.
//!
//! The two sides exchange their whole states over other rails, so repeats do no harm. An endpoint that has
//! failed cannot be used again, so each new pair has a higher generation, which replaces the last.

use ucrux_uct::Address;

use super::{RailId, rail::Rail};
use crate::wire::{self, PairStage, Prefix};

/// This side's half of the pair.
#[derive(Default)]
pub(super) struct Pairing {
    pub(super) generation: u32,
    /// That of its endpoint, unless the wire-up made it or it has failed.
    pub(super) address: Option<Address>,
    pub(super) stage: PairStage,
}

impl Pairing {
    /// Notes a new endpoint, which is of the peer's generation if that is newer.
    pub(super) fn renew(&mut self, address: Address, theirs: u32) {
        *self = Self {
            generation: self.generation.saturating_add(1).max(theirs),
            address: Some(address),
            stage: PairStage::Created,
        };
    }

    /// Notes that a packet has come on the pair, so the peer's half is connected.
    pub(super) fn note_arrival(&mut self) {
        if self.stage == PairStage::Connected {
            self.stage = PairStage::Usable;
        }
    }
}

/// Has the peer told of this side's half of a pair that is not connected yet, on every rail that may work.
pub(super) fn announce(rails: &mut [Rail], id: RailId) {
    if (rails[id].open_pairing()).is_some_and(|it| it.stage != PairStage::Usable) {
        let may_work = |it: &&mut Rail| it.usable_lane().is_some() || it.health.owes_probe;
        (rails.iter_mut().filter(may_work)).for_each(|it| it.owed_pairings |= 1 << id);
    }
}

/// Sends the pairings that the rail `by` owes, as far as it has room.
pub(super) fn send_owed(rails: &mut [Rail], by: RailId, prefix: Prefix) {
    while rails[by].owed_pairings != 0 {
        let id = rails[by].owed_pairings.trailing_zeros() as RailId;
        if let Some(pairing) = rails[id].open_pairing().filter(|_| id != by) {
            let pair = wire::Pair {
                sender: rails[by].ends.local.0,
                owner: rails[id].ends.local.0,
                receiver: rails[id].ends.remote.0,
                stage: pairing.stage as u8,
                generation: pairing.generation.into(),
            };
            let address = pairing.address.clone();
            if !rails[by].send(
                prefix,
                pair,
                address.as_ref().map_or(&[], Address::as_bytes),
            ) {
                return;
            }
        }
        rails[by].owed_pairings &= !(1 << id);
    }
}
