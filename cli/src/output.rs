//! Writing results. Unlike `println!`, these report a closed or full output instead of panicking.

use std::{
    fmt::Display,
    io::{self, IsTerminal, Write},
    ops::Range,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use ucrux_bench::{Failure, Result};

static READER_LEFT: AtomicBool = AtomicBool::new(false);

/// The outcome of printing a listing. A reader that stops early, as `head` does, has all it wants,
/// whereas a measurement that is cut short has failed.
pub(crate) fn listing(printed: Result<()>) -> Result<()> {
    match READER_LEFT.load(Relaxed) {
        true => Ok(()),
        false => printed,
    }
}

pub(crate) fn print(text: impl Display) -> Result<()> {
    let mut stdout = io::stdout().lock();
    write!(stdout, "{text}")
        .and_then(|()| stdout.flush())
        .inspect_err(|error| READER_LEFT.store(error.kind() == io::ErrorKind::BrokenPipe, Relaxed))
        .map_err(|error| Failure::os("write to standard output", error))
}

pub(crate) fn print_line(text: impl Display) -> Result<()> {
    print(format_args!("{text}\n"))
}

pub(crate) fn print_json(value: &serde_json::Value) -> Result<()> {
    print_line(format_args!("{value:#}"))
}

/// Prints `rows` in aligned columns, of which those in `right` are set flush right.
pub(crate) fn print_table(rows: &[Vec<String>], right: Range<usize>) -> Result<()> {
    let width = |column: usize| {
        let cells = rows.iter().filter_map(|row| row.get(column));
        cells.map(|cell| cell.chars().count()).max().unwrap_or(0)
    };
    rows.iter().try_for_each(|row| {
        let cells = row
            .iter()
            .enumerate()
            .map(|(column, cell)| match right.contains(&column) {
                true => format!("{cell:>0$}  ", width(column)),
                false => format!("{cell:<0$}  ", width(column)),
            });
        print_line(cells.collect::<String>().trim_end())
    })
}

/// `value` to three digits, with the metric prefix that suits it: `75.0 ns`, `1.20 GB/s`.
pub(crate) fn quantity(value: f64, unit: &str) -> String {
    let prefixes = [
        (1e9, "G"),
        (1e6, "M"),
        (1e3, "k"),
        (1.0, ""),
        (1e-3, "m"),
        (1e-6, "µ"),
    ];
    let fitting = prefixes.into_iter().find(|(scale, _)| value >= *scale);
    let (scale, prefix) = fitting.unwrap_or((1e-9, "n"));
    let value = value / scale;
    let decimals = usize::from(value < 100.0) + usize::from(value < 10.0);
    format!("{value:.decimals$} {prefix}{unit}")
}

/// A line on standard error that says what is going on, if that is a terminal. Dropping erases it.
pub(crate) struct Status;

impl Status {
    pub(crate) fn show(&self, text: impl Display) {
        let mut stderr = io::stderr();
        if stderr.is_terminal() {
            let _ = write!(stderr, "\r\x1b[K{text}");
        }
    }
}

impl Drop for Status {
    fn drop(&mut self) {
        self.show("");
    }
}
