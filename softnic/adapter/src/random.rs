//! A small seeded generator (SplitMix64). The drop-in libraries compile this crate with rustc alone,
//! so it cannot take one from another crate.

use std::hash::{BuildHasher, RandomState};

#[derive(Debug)]
pub(crate) struct Random(u64);

impl Random {
    #[cfg(feature = "testing")]
    pub(crate) fn from_seed(seed: u64) -> Self {
        Self(seed)
    }

    pub(crate) fn from_entropy() -> Self {
        // A forked child inherits the hasher's keys, but not the process id.
        Self(RandomState::new().hash_one((std::process::id(), std::time::Instant::now())))
    }

    pub(crate) fn next(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    }

    pub(crate) fn below(&mut self, bound: u64) -> u64 {
        self.next() % bound
    }

    #[cfg(feature = "testing")]
    pub(crate) fn chance(&mut self, probability: f64) -> bool {
        probability > 0.0 && (self.next() as f64) < probability * u64::MAX as f64
    }
}
