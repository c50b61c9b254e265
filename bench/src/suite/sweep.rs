//! Speed against message size, and its charts.

use std::time::Duration;

use super::{Comparison, Metric, Program, Quartiles, Route, Row, compare_runs};
use crate::{Result, perf::Speed, plot::Chart};

const RUN_TIME: Duration = Duration::from_millis(30);
const COMPARED_RUN_TIME: Duration = Duration::from_millis(50);
/// However long they take, a run has this many.
const FEWEST_MESSAGES: u64 = 8;
const LARGEST_COMPARED: usize = 64 << 20;
const SIZE_AXIS: &str = "message size (bytes)";

/// One row's comparison at each size.
pub type Series = (Row, Vec<(usize, Comparison)>);

/// The value of a speed on a chart of `metric`.
fn charted(metric: Metric, speed: Speed) -> f64 {
    match metric {
        Metric::Latency => speed.latency * 1e6,
        _ => speed.bandwidth / 1e9,
    }
}

/// Charts of latency and bandwidth against size, with a line for each route. It calls `on_row`
/// before each point.
pub fn sweep(
    program: &Program,
    routes: &[Route],
    mut on_row: impl FnMut(&Row),
) -> Result<[Chart; 2]> {
    let mut chart = |title: &str, metric: Metric| -> Result<Chart> {
        let mut chart = Chart::new(title, SIZE_AXIS);
        for route in routes {
            let mut points = Vec::new();
            for row in route.sweep_rows(metric) {
                on_row(&row);
                let messages = program.messages_for(&row, RUN_TIME)?;
                let rates = (0..3).map(|_| program.run(&row, messages));
                let rate = Quartiles::of(rates.collect::<Result<_>>()?).median;
                points.push((row.size as f64, charted(metric, Speed::new(rate, row.size))));
            }
            chart.lines.push((route.to_string(), points));
        }
        Ok(chart)
    };
    Ok([
        chart("Active message latency (µs)", Metric::Latency)?,
        chart("Active message bandwidth (GB/s)", Metric::Bandwidth)?,
    ])
}

/// Compares the programs on `row` at each power of two from its size to 64 MiB, in `pairs` pairs of
/// runs. It calls `on_row` before each size.
pub fn compare_sizes(
    programs: [&Program; 2],
    row: &Row,
    pairs: usize,
    mut on_row: impl FnMut(&Row),
) -> Result<Series> {
    let [ours, theirs] = programs.map(|program| program.messages_for(row, COMPARED_RUN_TIME));
    let (mut messages, mut points) = ([ours?, theirs?], Vec::new());
    let sizes = std::iter::successors(Some(row.size), |size| Some(size * 2));
    for size in sizes.take_while(|size| *size <= LARGEST_COMPARED) {
        let row = row.with_size(size);
        on_row(&row);
        let run = |side: usize| programs[side].run(&row, messages[side]);
        let comparison = compare_runs(&row, pairs, |_| {}, run)?;
        // One size's rate is close enough to the next's to spare it the trial runs.
        messages = [comparison.ours, comparison.theirs]
            .map(|speed| (speed.rate * COMPARED_RUN_TIME.as_secs_f64()) as u64)
            .map(|count| count.max(FEWEST_MESSAGES));
        points.push((size, comparison));
    }
    Ok((row.clone(), points))
}

/// A chart of the ratios, and then one for each metric with both programs' figures.
pub fn comparison_charts(series: &[Series]) -> Vec<Chart> {
    let line =
        |name: String, points: &[(usize, Comparison)], value: &dyn Fn(&Comparison) -> f64| {
            let points = points.iter().map(|(size, it)| (*size as f64, value(it)));
            (name, points.collect())
        };
    let mut ratios = Chart::new("Speed over UCX's: above 1, ucrux is faster", SIZE_AXIS);
    let mut latency = Chart::new("Tagged message latency (µs)", SIZE_AXIS);
    let mut bandwidth = Chart::new("Tagged message bandwidth (GB/s)", SIZE_AXIS);
    for (Row { name, metric, .. }, points) in series {
        (ratios.lines).push(line(name.clone(), points, &|it| it.ratio.median));
        let chart = match metric {
            Metric::Latency => &mut latency,
            _ => &mut bandwidth,
        };
        chart.lines.extend([
            line(format!("{name}, ucrux"), points, &|it| {
                charted(*metric, it.ours)
            }),
            line(format!("{name}, UCX"), points, &|it| {
                charted(*metric, it.theirs)
            }),
        ]);
    }
    let charts = [ratios, latency, bandwidth].into_iter();
    charts.filter(|chart| !chart.lines.is_empty()).collect()
}
