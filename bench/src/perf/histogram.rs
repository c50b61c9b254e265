//! Percentiles of any number of samples, in fixed memory and a few instructions for each.

/// A bucket keeps this many of a value's leading bits, so it is within 0.4% of the value.
const PRECISION: u32 = 8;
const BUCKETS_PER_DOUBLING: usize = 1 << (PRECISION - 1);
const BUCKETS: usize = (u64::BITS - PRECISION + 2) as usize * BUCKETS_PER_DOUBLING;

#[derive(Debug)]
pub(super) struct Histogram(Box<[u64]>);

impl Histogram {
    pub(super) fn new() -> Self {
        Self(vec![0; BUCKETS].into())
    }

    #[inline(always)]
    pub(super) fn record(&mut self, value: u64) {
        let dropped = (value | 1).ilog2().saturating_sub(PRECISION - 1);
        self.0[dropped as usize * BUCKETS_PER_DOUBLING + (value >> dropped) as usize] += 1;
    }

    /// The value that `rank` percent of the samples do not exceed; zero if there are none.
    pub(super) fn percentile(&self, rank: f64) -> f64 {
        let total: u64 = self.0.iter().sum();
        let wanted = ((total as f64 * rank / 100.0).ceil() as u64).max(1);
        let mut seen = 0;
        let bucket = self.0.iter().position(|count| {
            seen += count;
            seen >= wanted
        });
        bucket.map_or(0.0, middle_of)
    }
}

fn middle_of(bucket: usize) -> f64 {
    let dropped = (bucket / BUCKETS_PER_DOUBLING).saturating_sub(1);
    let width = (1_u64 << dropped) as f64;
    (bucket - dropped * BUCKETS_PER_DOUBLING) as f64 * width + (width - 1.0) / 2.0
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_of_any_size_comes_back_within_the_precision() {
        let powers = (1..64).map(|bit| 1_u64 << bit);
        let values = powers.flat_map(|power| [power - 1, power, power + power / 3]);
        for value in values.chain([0, u64::MAX]) {
            let mut histogram = Histogram::new();
            histogram.record(value);
            let error = (histogram.percentile(50.0) - value as f64).abs();
            assert!(error <= value as f64 * 0.004, "{value}");
        }
    }

    #[test]
    fn percentiles_are_ranks() {
        let mut histogram = Histogram::new();
        (1..=200).for_each(|value| histogram.record(value));
        let ranked = [0.0, 50.0, 99.0, 100.0].map(|rank| histogram.percentile(rank));
        assert_eq!(ranked, [1.0, 100.0, 198.0, 200.0]);
    }
}
