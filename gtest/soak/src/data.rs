//! Seeded choices, and contents that both ends can work out from a sequence number.

use std::sync::LazyLock;

use fastrand::Rng;

use crate::{Outcome, ensure};

/// The longest message or access.
pub(crate) const LONGEST: usize = (4 << 20) + 128;

/// Every payload is a stretch of this, so making and checking one cost only a copy and a compare.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| ucrux_gtest::payload(0, LONGEST + (1 << 16)));

/// Seeded choices of operations and payloads.
#[derive(Clone, Debug)]
pub(crate) struct Random {
    rng: Rng,
    /// Odd seeds make long payloads much rarer, which fills queues with messages instead of bytes.
    rarity: usize,
}

impl Random {
    pub(crate) fn new(seed: u64) -> Self {
        let rarity = if seed % 2 == 1 { 40 } else { 1 };
        Self {
            rng: Rng::with_seed(seed),
            rarity,
        }
    }

    /// An unrelated generator for each `label`.
    pub(crate) fn branch(&self, label: u64) -> Self {
        let seed = self.rng.clone().u64(..) ^ label;
        Self {
            rng: Rng::with_seed(seed).fork(),
            rarity: self.rarity,
        }
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.rng.usize(..bound)
    }

    pub(crate) fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Mostly short. Protocols switch at a power of two, give or take their headers.
    pub(crate) fn payload(&mut self) -> &'static [u8] {
        let len = match self.below(200 * self.rarity) {
            0 => (1 << (19 + self.below(4))) + self.below(256) - 128,
            1..60 => (1 << (7 + self.below(12))) + self.below(256) - 128,
            60..80 => self.below(100_000),
            _ => self.below(300),
        };
        &NOISE[self.below(NOISE.len() - len)..][..len]
    }
}

/// Compares what `arrived` with what was `sent`.
pub(crate) fn verify(what: &str, number: u64, arrived: &[u8], sent: &[u8]) -> Outcome {
    ensure!(
        arrived == sent,
        "{what} {number} is corrupt: {} bytes of {} came, and the first wrong one is {:?}",
        arrived.len(),
        sent.len(),
        arrived.iter().zip(sent).position(|(a, b)| a != b)
    );
    Ok(())
}
