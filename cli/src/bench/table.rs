//! The results as tables.

use std::iter;

use ucrux_bench::{
    Result,
    perf::Speed,
    suite::{Calls, Comparison, Metric, Program, Row},
};

use super::Outcome;
use crate::output::{print_line, print_table, quantity};

pub(super) fn title(ucrux: &Program) -> String {
    let ([server, client], version) = (ucrux.cpus(), env!("CARGO_PKG_VERSION"));
    let build = if cfg!(debug_assertions) {
        " (a debug build, so slow: use --release)"
    } else {
        ""
    };
    format!("ucrux {version}{build}, server on CPU {server} and client on CPU {client}")
}

fn words<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}

fn figure(row: &Row, speed: Speed) -> String {
    match row.metric {
        Metric::Latency => quantity(speed.latency, "s"),
        Metric::Rate => quantity(speed.rate, "/s"),
        Metric::Bandwidth => quantity(speed.bandwidth, "B/s"),
    }
}

pub(super) fn print_survey(outcomes: &[Outcome<Speed>]) -> Result<()> {
    let mut table = vec![words([
        "row",
        "size",
        "result",
        "calls",
        "ucrux perf flags",
    ])];
    table.extend(outcomes.iter().map(|(row, speed)| {
        let result = speed.as_ref().map_or("failed".into(), |s| figure(row, *s));
        let note = if row.emulated { ", emulated" } else { "" };
        words([
            &row.name,
            &format!("{} B", row.size),
            &result,
            &format!("{}{note}", row.calls()),
            &row.command_line(),
        ])
    }));
    print_table(&table, 1..3)
}

/// Explains the kinds of row that a table has.
pub(super) fn print_legend<T>(outcomes: &[Outcome<T>]) -> Result<()> {
    let has = |kind: &dyn Fn(&Row) -> bool| outcomes.iter().any(|(row, _)| kind(row));
    let notes = [
        (
            has(&Row::is_application),
            "app_*      An ordinary program: varying tags, a standing receive, payloads written and checked.",
        ),
        (
            has(&|row| row.calls() == Calls::Ordinary),
            "ordinary   Tagged sends and receives, each with a completion.",
        ),
        (
            has(&|row| row.calls() == Calls::Inject),
            "inject     Special calls of ucrux, which have no completions: inject and try_recv.",
        ),
        (
            has(&|row| row.calls() == Calls::Transport),
            "transport  Special calls: those of the transport layer, which match no tags.",
        ),
        (
            has(&|row| row.emulated),
            "emulated   The device is software. Its figures say nothing about hardware.",
        ),
    ];
    print_line("")?;
    (notes.iter().filter(|(applies, _)| *applies)).try_for_each(|(_, note)| print_line(note))
}

pub(super) fn print_comparison(
    peer: &str,
    outcomes: &[Outcome<Comparison>],
    show_calls: bool,
) -> Result<()> {
    let heading = [
        "row",
        "size",
        "ucrux",
        peer,
        "ratio",
        "quartiles",
        "must",
        "goal",
        "reached",
    ];
    let mut table = vec![words(heading)];
    table.extend(outcomes.iter().map(comparison_cells));
    if show_calls {
        let calls = outcomes.iter().map(|(row, _)| row.calls().to_string());
        for (cells, calls) in table
            .iter_mut()
            .zip(iter::once("calls".into()).chain(calls))
        {
            cells.insert(1, calls);
        }
    }
    let size_column = 1 + usize::from(show_calls);
    print_table(&table, size_column..size_column + 7)?;
    print_line("\nThe ratio is the median of the pairs' ratios. Above 1, ucrux is faster.")
}

fn comparison_cells((row, outcome): &Outcome<Comparison>) -> Vec<String> {
    let Ok(Comparison {
        ours,
        theirs,
        ratio,
        ..
    }) = *outcome
    else {
        return words([&row.name, "failed"]);
    };
    let mut cells = vec![
        row.name.clone(),
        format!("{} B", row.size),
        figure(row, ours),
        figure(row, theirs),
        format!("{:.2}", ratio.median),
        format!("{:.2}-{:.2}", ratio.lower, ratio.upper),
    ];
    if let Some(target) = row.target {
        cells.extend([target.must, target.goal].map(|ratio| format!("{ratio:.2}")));
        let levels = [(target.goal, "goal"), (target.must, "must")];
        let reached = levels.into_iter().find(|(level, _)| ratio.median >= *level);
        cells.push(reached.map_or("neither", |(_, name)| name).into());
    }
    cells
}
