//! Repeats an iteration, and keeps the time.

use std::{
    ops::Range,
    time::{Duration, Instant},
};

use hdrhistogram::Histogram;

use super::{Observer, clock::ticks, laps::Laps};
use crate::Result;

const REPORT_INTERVAL: Duration = Duration::from_secs(1);
/// How long to go between looks at the system's clock, to see whether a report is due.
const TICKS_BETWEEN_CHECKS: u64 = 1 << 22;

/// How a test is going, or went. A round trip counts as two messages.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Report<'a> {
    /// Whether the test is over.
    pub is_final: bool,
    /// How many iterations have been done.
    pub iterations: u64,
    /// The speed since the previous report.
    pub recent: Speed,
    /// The speed since the start.
    pub overall: Speed,
    /// In the final one, the paths that the protocol layer has taken.
    pub path: Option<String>,
    laps: &'a Histogram<u64>,
    /// Turns a lap's ticks into one message's seconds.
    scale: f64,
}

impl Report<'_> {
    /// The seconds for one message that `rank` percent of the samples do not exceed.
    pub fn percentile(&self, rank: f64) -> f64 {
        let ticks = self
            .laps
            .median_equivalent(self.laps.value_at_percentile(rank));
        ticks as f64 * self.scale
    }
}

/// One speed, in three units.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Speed {
    /// Seconds for each message.
    pub latency: f64,
    /// Messages each second.
    pub rate: f64,
    /// Bytes each second.
    pub bandwidth: f64,
}

impl Speed {
    pub(crate) fn new(rate: f64, size: usize) -> Self {
        Self {
            latency: rate.recip(),
            rate,
            bandwidth: rate * size as f64,
        }
    }
}

/// What an iteration moves, and how many of them are timed together as a lap.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pace {
    pub(super) messages: u64,
    pub(super) size: usize,
    pub(super) lap: u64,
}

/// A moment, and the sequence number that was next then.
#[derive(Clone, Copy)]
struct Mark {
    time: Instant,
    next: u64,
}

/// One stretch of a test, from its clock's start.
pub(super) struct Recorder<'a> {
    /// The iterations' numbers, which start at one and run on from phase to phase.
    pub(super) sequence: Range<u64>,
    pace: Pace,
    laps: Laps,
    first_tick: u64,
    start: Mark,
    reported: Mark,
    observer: Observer<'a>,
}

impl<'a> Recorder<'a> {
    pub(super) fn start(sequence: Range<u64>, pace: Pace, observer: Observer<'a>) -> Self {
        let laps = Laps::new();
        let start = Mark {
            time: Instant::now(),
            next: sequence.start,
        };
        Self {
            sequence,
            pace,
            laps,
            first_tick: ticks(),
            start,
            reported: start,
            observer,
        }
    }

    /// Calls `iteration` with each sequence number.
    #[inline(always)]
    pub(super) fn repeat(&mut self, mut iteration: impl FnMut(u64) -> Result<()>) -> Result<()> {
        let (mut next, end) = (self.sequence.start, self.sequence.end);
        let lap = self.pace.lap;
        let mut before = ticks();
        let mut looked = before;
        while next < end {
            let full_lap = next + lap;
            for number in next..full_lap.min(end) {
                iteration(number)?;
            }
            next = full_lap;
            let now = ticks();
            if next <= end {
                self.laps.record(now.saturating_sub(before));
            }
            before = now;
            if now.wrapping_sub(looked) > TICKS_BETWEEN_CHECKS {
                self.report_if_due(next)?;
                looked = ticks();
                before = looked;
            }
        }
        Ok(())
    }

    /// Stops the clock, runs `confirm`, and only then gives the final report.
    pub(super) fn finish(mut self, confirm: impl FnOnce() -> Result<()>) -> Result<()> {
        let (time, tick) = (Instant::now(), ticks());
        confirm()?;
        let next = self.sequence.end;
        self.report(Mark { time, next }, tick)
    }

    #[cold]
    fn report_if_due(&mut self, next: u64) -> Result<()> {
        let time = Instant::now();
        if next >= self.sequence.end || time - self.reported.time < REPORT_INTERVAL {
            return Ok(());
        }
        self.report(Mark { time, next }, ticks())
    }

    fn report(&mut self, now: Mark, tick: u64) -> Result<()> {
        let messages = self.pace.messages as f64;
        let seconds_since = |then: Mark| (now.time - then.time).as_secs_f64().max(1e-9);
        let speed_since = |then: Mark| {
            let rate = (now.next - then.next) as f64 * messages / seconds_since(then);
            Speed::new(rate, self.pace.size)
        };
        let ticks = tick.saturating_sub(self.first_tick).max(1) as f64;
        let report = Report {
            is_final: now.next == self.sequence.end,
            iterations: now.next - self.start.next,
            recent: speed_since(self.reported),
            overall: speed_since(self.start),
            path: None,
            laps: self.laps.histogram(),
            scale: seconds_since(self.start) / ticks / (self.pace.lap as f64 * messages),
        };
        self.reported = now;
        (self.observer)(&report)
    }
}
