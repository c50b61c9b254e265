//! How long each lap took, in ticks.

use hdrhistogram::Histogram;

/// With this many, a percentile is within 0.4% of its sample.
const SIGNIFICANT_DIGITS: u8 = 2;
/// Beside a lap of this many ticks or more, updating the histogram costs little.
const SHORT: usize = 2048;

pub(super) struct Laps {
    /// How many laps took each number of ticks. `ucx_perftest` keeps a sample with one store, and the
    /// histogram's arithmetic would take as long as a short send.
    short: Box<[u64; SHORT]>,
    histogram: Histogram<u64>,
}

impl Laps {
    pub(super) fn new() -> Self {
        let histogram = Histogram::new_with_max(u64::MAX, SIGNIFICANT_DIGITS);
        Self {
            short: Box::new([0; SHORT]),
            histogram: histogram.expect("the bounds are valid"),
        }
    }

    #[inline(always)]
    pub(super) fn record(&mut self, ticks: u64) {
        match self.short.get_mut(ticks as usize) {
            Some(count) => *count += 1,
            None => self.histogram.saturating_record(ticks),
        }
    }

    /// Every lap so far.
    pub(super) fn histogram(&mut self) -> &Histogram<u64> {
        for (ticks, count) in (0..)
            .zip(self.short.iter_mut())
            .filter(|(_, count)| **count > 0)
        {
            (self.histogram).saturating_record_n(ticks, std::mem::take(count));
        }
        &self.histogram
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn short_and_long_laps_are_counted_once() {
        let mut laps = Laps::new();
        [5, 5, 100_000].into_iter().for_each(|it| laps.record(it));
        assert_eq!(laps.histogram().len(), 3);
        laps.record(7);
        let histogram = laps.histogram();
        assert_eq!((histogram.len(), histogram.min()), (4, 5));
        assert!(histogram.equivalent(histogram.max(), 100_000));
    }
}
