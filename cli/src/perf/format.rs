//! How `ucrux perf` prints a test and its figures.

use ucrux::uct::Context;
use ucrux_bench::perf::{Params, Report};

/// `ucx_perftest` calls this a megabyte.
const MIB: f64 = (1 << 20) as f64;
const MICROSECONDS: f64 = 1e6;
pub(super) const INJECT_NOTE: &str = "with special calls that have no completions (--inject)";

#[derive(Clone, clap::Args)]
pub(super) struct Format {
    /// The percentile of the latency to print
    #[arg(short = 'R', default_value_t = 50.0, value_parser = parse_rank)]
    rank: f64,
    /// Print only the final figures
    #[arg(short = 'f')]
    pub(super) final_only: bool,
    /// Separate thousands with commas
    #[arg(short = 'N')]
    separators: bool,
    /// With -v, print the path on standard error
    #[arg(short = 'X')]
    pub(super) extra: bool,
    /// Print CSV
    #[arg(short = 'v')]
    pub(super) csv: bool,
}

impl Format {
    pub(super) fn heading(&self, context: &Context, params: &Params) -> String {
        if self.csv {
            let columns = "avg_lat,overall_lat,avg_bw,overall_bw,avg_mr,overall_mr";
            return format!("iterations,{:.1}_percentile_lat,{columns}", self.rank);
        }
        format!(
            "{}\n\n{:20}{:>30}{:>24}{:>24}\n{:>20}{:>10}{:>10}{:>10}{:>12}{:>12}{:>12}{:>12}",
            describe(context, params),
            "",
            "time per message (us)",
            "bandwidth (MiB/s)",
            "rate (messages/s)",
            "iterations",
            format!("p{}", self.rank),
            "recent",
            "overall",
            "recent",
            "overall",
            "recent",
            "overall",
        )
    }

    fn whole(&self, number: u64) -> String {
        match self.separators && !self.csv && number >= 1000 {
            true => format!("{},{:03}", self.whole(number / 1000), number % 1000),
            false => number.to_string(),
        }
    }

    pub(super) fn figures(&self, report: &Report<'_>) -> String {
        let (recent, overall) = (report.recent, report.overall);
        let micros = |seconds: f64| format!("{:.3}", seconds * MICROSECONDS);
        let count = self.whole(report.iterations);
        let times = [
            report.percentile(self.rank),
            recent.latency,
            overall.latency,
        ]
        .map(micros);
        let bandwidths = [recent, overall].map(|speed| format!("{:.2}", speed.bandwidth / MIB));
        let rates = [recent, overall].map(|speed| self.whole(speed.rate.round() as u64));
        if self.csv {
            return format!(
                "{count},{}",
                [&times[..], &bandwidths, &rates].concat().join(",")
            );
        }
        let stage = if report.is_final { "Final:" } else { "" };
        let mut line = format!("{stage:6}{count:>14}");
        line.extend(times.map(|time| format!(" {time:>9}")));
        line.extend(
            bandwidths
                .iter()
                .chain(&rates)
                .map(|cell| format!(" {cell:>11}")),
        );
        if report.is_final && !self.final_only {
            line.push_str("\n\nPercentiles (us):");
            let ranks = [0.0, 50.0, 90.0, 99.0, 99.9, 100.0];
            line.extend(ranks.map(|rank| format!("  p{rank} {}", micros(report.percentile(rank)))));
        }
        line
    }
}

pub(super) fn describe(context: &Context, params: &Params) -> String {
    let mut text = format!("{}, {} bytes", params.test, params.size());
    if let (Some(transport), Some(device)) = (&params.transport, &params.device) {
        let mut devices = context
            .discover()
            .into_iter()
            .flat_map(|found| found.devices)
            .flatten();
        let is_emulated = devices.any(|known| known.name == *device && known.emulated);
        text += &format!(
            ", {}, over {} on {}{}",
            params.layout,
            transport.escape_debug(),
            device.escape_debug(),
            if is_emulated { " (emulated)" } else { "" },
        );
    }
    if let Some(memory) = params.memory {
        text += &format!(", memory {memory}");
    }
    if params.inject {
        text += &format!(", {INJECT_NOTE}");
    }
    if let Some(path) = &params.libucp {
        text += &format!(", on the UCX in {}", path.display());
    }
    text + if params.verify { ", verified" } else { "" }
}

fn parse_rank(text: &str) -> Result<f64, &'static str> {
    let rank = text
        .parse()
        .ok()
        .filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or("give a number from 0 to 100")
}
