//! Many tests in a row, each between processes that are started for it.
//!
//! Where the two processors sit can change from one moment to the next, so every figure is the
//! median of several short runs, and a comparison alternates between the two programs.

mod child;
mod gpu;
mod program;
mod routes;
mod rows;
mod statistics;
mod sweep;
mod ucx;

use std::time::{Duration, Instant};

pub use gpu::{compare_with_cuda, gpu_comparison_rows, gpu_name, gpu_survey_rows, serve_gpu_peer};
pub use program::Program;
pub use routes::{Route, routes};
pub use rows::{Calls, Metric, Row, Target, comparison_rows, survey_rows, swept_rows};
pub use statistics::Quartiles;
pub use sweep::{Series, compare_sizes, comparison_charts, sweep};
pub use ucx::Ucx;

use crate::{Result, perf::Speed};

/// How many runs a figure is the median of, when time allows.
const RUNS: usize = 7;
const RUN_TIME: Duration = Duration::from_millis(100);
const COMPARED_RUN_TIME: Duration = Duration::from_millis(150);

/// The median speed of `row`, from as many runs as fit in `budget`.
pub fn measure(program: &Program, row: &Row, budget: Duration) -> Result<Speed> {
    let started = Instant::now();
    let messages = program.messages_for(row, RUN_TIME)?;
    let mut rates = Vec::new();
    while rates.is_empty() || (rates.len() < RUNS && started.elapsed() < budget) {
        rates.push(program.run(row, messages)?);
    }
    Ok(Speed::new(Quartiles::of(rates).median, row.size))
}

/// How ucrux and a peer did on one row.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Comparison {
    /// The median speed of ucrux.
    pub ours: Speed,
    /// The median speed of the peer.
    pub theirs: Speed,
    /// Our rate over the peer's, in each pair of runs. Above one, ucrux is faster.
    pub ratio: Quartiles,
}

/// Runs `row` with both programs, `pairs` times each, and calls `on_pair` before each pair.
pub fn compare(
    programs: [&Program; 2],
    row: &Row,
    pairs: usize,
    on_pair: impl FnMut(usize),
) -> Result<Comparison> {
    let [ours, theirs] = programs.map(|program| program.messages_for(row, COMPARED_RUN_TIME));
    let messages = [ours?, theirs?];
    compare_runs(row, pairs, on_pair, |side| {
        programs[side].run(row, messages[side])
    })
}

/// `run` gives the rate of one run: ours for 0, and the peer's for 1.
fn compare_runs(
    row: &Row,
    pairs: usize,
    mut on_pair: impl FnMut(usize),
    mut run: impl FnMut(usize) -> Result<f64>,
) -> Result<Comparison> {
    let mut rates = [Vec::new(), Vec::new()];
    for pair in 0..pairs {
        on_pair(pair);
        // They take turns to go first, in case a run leaves the machine better or worse for the next.
        for side in [pair % 2, 1 - pair % 2] {
            rates[side].push(run(side)?);
        }
    }
    let ratios = rates[0]
        .iter()
        .zip(&rates[1])
        .map(|(ours, theirs)| ours / theirs);
    let ratio = Quartiles::of(ratios.collect());
    let [ours, theirs] = rates.map(|rates| Speed::new(Quartiles::of(rates).median, row.size));
    Ok(Comparison {
        ours,
        theirs,
        ratio,
    })
}
