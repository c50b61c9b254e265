//! Choosing how a long message gets into the ring.
//!
//! Ordinary stores first take each line out of the receiver's cache, and the receiver then takes it
//! back. Within one cache that is the fastest way. Between distant cores, streaming the bytes through
//! main memory is about twice as fast. Threads move, so the sender times both ways now and then.

use std::{
    sync::atomic::{Ordering, fence},
    time::Instant,
};

use ucrux_ucs::racy::{HAS_STREAMING, STREAMED_FROM};
use ucrux_uct::Result;

/// Of every 256 long messages, these are timed: one with ordinary stores, and one streamed.
const TRIALS: [u8; 2] = [16, 24];
/// Streaming costs the receiver a little more, so it has to be this much cheaper for the sender.
const MARGIN: f32 = 1.25;

#[derive(Default)]
pub(crate) struct Stores {
    was_long: bool,
    pub(super) streams: bool,
    turn: u8,
    /// Recent seconds per byte: by ordinary stores, and by streaming. Zero until known.
    costs: [f32; 2],
}

impl Stores {
    /// Tells `write` whether to stream, and passes on the length that it gives.
    #[inline]
    pub(crate) fn write(&mut self, write: impl FnOnce(bool) -> Result<usize>) -> Result<usize> {
        let trial = self.next_trial();
        let len = write(trial.map_or(self.streams, |(streams, _)| streams))?;
        let is_long = HAS_STREAMING && len >= STREAMED_FROM;
        match trial {
            _ if !is_long => {}
            Some((streamed, started)) => {
                // The stores count once they have left this core.
                fence(Ordering::SeqCst);
                self.record(streamed, started.elapsed().as_secs_f32() / len as f32);
                self.turn += 1;
            }
            // A trial that is due waits for its message.
            None if TRIALS.contains(&self.turn) => {}
            None => self.turn = self.turn.wrapping_add(1),
        }
        self.was_long = is_long;
        Ok(len)
    }

    /// A length is known only afterwards, so a trial guesses that a long message follows another.
    #[inline]
    fn next_trial(&self) -> Option<(bool, Instant)> {
        (self.was_long && TRIALS.contains(&self.turn)).then(|| {
            fence(Ordering::SeqCst);
            (self.turn == TRIALS[1], Instant::now())
        })
    }

    fn record(&mut self, streamed: bool, cost: f32) {
        let known = &mut self.costs[usize::from(streamed)];
        // An interrupt or a page fault only ever adds time, so a rise is believed slowly.
        *known = match *known > 0.0 {
            true => cost.min(*known * 2.0),
            false => cost,
        };
        let [ordinary, streaming] = self.costs;
        self.streams = streaming > 0.0 && ordinary > MARGIN * streaming;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_follows_the_cheaper_way_and_outlasts_one_slow_sample() {
        let mut stores = Stores::default();
        let mut after = |samples: &[(bool, f32)]| {
            (samples.iter()).for_each(|&(streamed, cost)| stores.record(streamed, cost));
            stores.streams
        };
        assert!(!after(&[(false, 1.0)]));
        assert!(!after(&[(true, 2.0), (false, 100.0)]));
        assert!(after(&[(false, 5.0), (false, 5.0)]));
        assert!(!after(&[(false, 1.0)]));
    }

    #[test]
    fn both_ways_are_tried_whatever_the_rhythm_of_short_messages() {
        for rhythm in 3..70 {
            let mut stores = Stores::default();
            let mut streamed = false;
            for len in (1..=300).map(|turn| usize::from(turn % rhythm != 0) * STREAMED_FROM) {
                let write = |streams| {
                    streamed |= streams && len > 0;
                    Ok(len)
                };
                stores.write(write).unwrap();
            }
            assert_eq!(streamed, HAS_STREAMING, "{rhythm}");
        }
    }
}
