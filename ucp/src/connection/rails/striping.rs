//! Spreading bytes over rails by what each delivers.
//!
//! Each rail has a weight: the bytes that it has lately delivered while the others were busy too. Bytes in
//! flight are kept in proportion to the weights, so all rails take equally long to deliver theirs. A rail
//! that is quicker than that gains weight, and a slower one loses it.

use super::RailId;

/// The bytes in flight on all rails together. Within these bounds it is what they deliver in one and a half
/// ticks and two round trips. More would only fill the queues of a slow link, until that drops packets.
const MIN_WINDOW: u64 = 512 << 10;
const MAX_WINDOW: u64 = 4 << 20;
/// The weights are halved when they add up to this.
const MEMORY: u64 = 16 << 20;
/// No rail's weight counts as less than this part of the whole, so one that has recovered is noticed.
const LEAST_SHARE: u64 = 64;
/// A rail has four pieces in flight, unless they would be shorter.
const MIN_PIECE: u64 = 16 << 10;

#[derive(Clone, Copy)]
struct Load {
    in_flight: u64,
    weight: u64,
}

#[derive(Default)]
pub(super) struct Striping {
    loads: Vec<Load>,
    window: u64,
    /// The bytes since the last tick.
    delivered: u64,
    /// The shortest time in which a probe was answered, in ticks.
    round_trip: Option<u32>,
    /// Whether all striping rails are busy. At other times, what they deliver says nothing of their speeds.
    is_measuring: bool,
}

impl Striping {
    pub(super) fn add_rail(&mut self) {
        let (in_flight, weight) = (0, MIN_WINDOW / 2);
        self.loads.push(Load { in_flight, weight });
    }

    pub(super) fn note_round_trip(&mut self, ticks: u32) {
        self.round_trip = Some(self.round_trip.unwrap_or(ticks).min(ticks));
    }

    pub(super) fn tick(&mut self) {
        let halves = 3 + 4 * u64::from(self.round_trip.unwrap_or(0).min(1000));
        let wanted = std::mem::take(&mut self.delivered) * halves / 2;
        // A pause in the traffic says nothing of the links.
        if wanted > 0 {
            self.window = wanted.max(self.window - self.window / 8).min(MAX_WINDOW);
        }
    }

    pub(super) fn start(&mut self, rail: RailId, len: u64) {
        self.loads[rail].in_flight += len;
    }

    /// Notes that `len` bytes were delivered.
    pub(super) fn finish(&mut self, rail: RailId, len: u64) {
        self.delivered += len;
        if self.is_measuring {
            self.loads[rail].weight += len;
            if self.loads.iter().map(|it| it.weight).sum::<u64>() > MEMORY {
                self.loads.iter_mut().for_each(|it| it.weight /= 2);
            }
        }
        self.abandon(rail, len);
    }

    /// Notes that `len` bytes are no longer in flight.
    pub(super) fn abandon(&mut self, rail: RailId, len: u64) {
        self.loads[rail].in_flight -= len;
        self.is_measuring &= len == 0 || self.loads[rail].in_flight > 0;
    }

    /// The one of `rails` that would deliver the next bytes first, and the length of a piece on it. It is
    /// `None` if that rail has enough in flight. Those that `are_full` are passed over.
    pub(super) fn choose(&mut self, rails: &[RailId], are_full: u32) -> Option<(RailId, usize)> {
        let total = (rails.iter().map(|&it| self.loads[it].weight).sum::<u64>()).max(LEAST_SHARE);
        let weight = |rail: RailId| self.loads[rail].weight.max(total / LEAST_SHARE);
        let window = self.window.max(MIN_WINDOW);
        let delay =
            |&rail: &RailId| (self.loads[rail].in_flight + MIN_PIECE) * total / weight(rail);
        let open = rails.iter().copied().filter(|it| are_full & 1 << it == 0);
        let best = open.min_by_key(delay)?;
        let piece = (window * weight(best) / total / 4).max(MIN_PIECE) as usize;
        let choice =
            (delay(&best) <= window || self.loads[best].in_flight == 0).then_some((best, piece));
        let is_busy = |&it: &RailId| it == best || self.loads[it].in_flight > 0;
        self.is_measuring = rails.len() > 1 && rails.iter().all(is_busy);
        choice
    }
}

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    /// Sends messages of 4 MiB, one at a time, over rails that move so many bytes in a step. Gives how
    /// many bytes a step the last one took.
    fn rate_of_last_message(striping: &mut Striping, speeds: &[u64]) -> u64 {
        let rails: Vec<_> = (0..speeds.len()).collect();
        let mut queues = vec![VecDeque::new(); speeds.len()];
        let mut steps = 0;
        for _ in 0..30 {
            let mut left = 4 << 20;
            steps = 0;
            while left > 0 || queues.iter().any(|it| !it.is_empty()) {
                while left > 0
                    && let Some((rail, piece)) = striping.choose(&rails, 0)
                {
                    let len = left.min(piece as u64);
                    striping.start(rail, len);
                    queues[rail].push_back((len, len.div_ceil(speeds[rail])));
                    left -= len;
                }
                for (rail, queue) in queues.iter_mut().enumerate() {
                    if let Some((len, _)) = queue.pop_front_if(|(_, due)| (*due -= 1, *due == 0).1)
                    {
                        striping.finish(rail, len);
                    }
                }
                steps += 1;
                if steps % 1000 == 0 {
                    striping.tick();
                }
            }
        }
        (4 << 20) / steps
    }

    #[test]
    fn rails_of_any_speeds_add_up_and_follow_a_change() {
        for speeds in [
            &[1000, 1000][..],
            &[1000, 100],
            &[100, 1000],
            &[1000, 500, 250, 1000],
        ] {
            let mut striping = Striping::default();
            speeds.iter().for_each(|_| striping.add_rail());
            let reversed: Vec<_> = speeds.iter().rev().copied().collect();
            for speeds in [speeds, &reversed] {
                let (rate, sum) = (
                    rate_of_last_message(&mut striping, speeds),
                    speeds.iter().sum::<u64>(),
                );
                assert!(rate > sum * 85 / 100, "{rate} over {speeds:?}");
            }
        }
    }
}
