//! Connecting a rail whose endpoints come in pairs, at any time in a connection's life.
//!
//! The two sides exchange their whole states over other rails, so repeats do no harm. An endpoint that has
//! failed cannot be used again, so each new pair has a higher generation, which replaces the last.

use ucrux_uct::Address;

use crate::wire::PairStage;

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
}
