//! `ucrux perf`.

use std::{
    io::{self, Write},
    path::PathBuf,
};

use ucrux::uct::Context;
use ucrux_bench::{
    Failure, Result,
    perf::{self, Layout, MemoryTypes, Params, Report, Server, TESTS},
};
use ucrux_ucs::sys::resolve_host;

use crate::output::print_line;

/// `ucx_perftest` calls this a megabyte.
const MIB: f64 = (1 << 20) as f64;
const MICROSECONDS: f64 = 1e6;
const INJECT_NOTE: &str = "with special calls that have no completions (--inject)";

#[derive(clap::Args)]
#[command(after_help = list_tests(), args_override_self = true)]
pub(crate) struct Args {
    /// The server to run the test against. Without it or -l, be the server
    #[arg(conflicts_with = "loopback")]
    server: Option<String>,
    /// The test; see below
    #[arg(short = 't')]
    test: Option<String>,
    /// The transport
    #[arg(short = 'x')]
    transport: Option<String>,
    /// The device
    #[arg(short = 'd')]
    device: Option<String>,
    /// The message's size with its header, or its pieces' sizes: 16,48 or 1024:16 (SIZE:COUNT)
    #[arg(short = 's', default_value = "8", value_parser = parse_sizes)]
    sizes: Sizes,
    /// Iterations to measure; 0 for no end
    #[arg(short = 'n', default_value_t = 1_000_000)]
    iterations: u64,
    /// Iterations of warm-up, which stops early after 0.1 s
    #[arg(short = 'w', default_value_t = 10_000)]
    warmup: u64,
    /// How data is sent: short, bcopy or zcopy
    #[arg(short = 'D', default_value_t)]
    layout: Layout,
    /// Active messages that may be unacknowledged
    #[arg(short = 'W', default_value_t = 127)]
    window: u32,
    /// The size of an active message's header [default: 8]
    #[arg(short = 'H')]
    header: Option<usize>,
    /// Operations that may be unfinished [default: 32 in the bandwidth tests but am_bw, otherwise 1]
    #[arg(short = 'O')]
    outstanding: Option<usize>,
    /// The memory, host or cuda; or the sender's and the receiver's, as in cuda,host
    #[arg(short = 'm')]
    memory: Option<MemoryTypes>,
    /// In tag tests, receive with a wildcard
    #[arg(short = 'C')]
    wildcard: bool,
    /// How tag and ucp tests wait
    #[arg(short = 'E', default_value = "poll", value_parser = ["poll", "sleep"])]
    wait_mode: String,
    /// Handle the peer's failure; accepted, and always so
    #[arg(short = 'e')]
    _error_handling: bool,
    /// Be able to sleep; accepted, and always so
    #[arg(short = 'I')]
    _wakeup: bool,
    /// Run on these CPUs only, such as 0 or 2,3
    #[arg(short = 'c', value_delimiter = ',')]
    cpus: Vec<usize>,
    /// The server's TCP port; a server given 0 picks a free one
    #[arg(short = 'p', default_value_t = 13337)]
    port: u16,
    /// Connect this process to itself
    #[arg(short = 'l')]
    loopback: bool,
    /// The percentile of the latency to print
    #[arg(short = 'R', default_value_t = 50.0, value_parser = parse_rank)]
    rank: f64,
    /// Print only the final figures
    #[arg(short = 'f')]
    final_only: bool,
    /// Print CSV
    #[arg(short = 'v')]
    csv: bool,
    /// Check the data that arrives, which slows the test
    #[arg(long)]
    verify: bool,
    /// In tag and ucp tests, use the inject calls and try_recv, which have no completions
    #[arg(long)]
    inject: bool,
    /// Run an app test on this UCX library instead of on ucrux; both sides need it
    #[arg(long, value_name = "PATH")]
    libucp: Option<PathBuf>,
    /// Read the clock as often as ucx_perftest does; accepted, and always so
    #[arg(long = "time-each")]
    _time_each: bool,
    /// As the server, listen at this host name or address only
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["server", "loopback"])]
    listen: Option<Box<str>>,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        if !self.cpus.is_empty() {
            ucrux_bench::pin(&self.cpus)?;
        }
        if self.server.is_none() && !self.loopback {
            return self.serve(&crate::context()?);
        }
        let params = self.params()?;
        params.validate()?;
        let context = crate::context()?;
        // The CSV is `ucx_perftest`'s, and has no place for this.
        if self.csv && self.inject {
            let _ = writeln!(io::stderr(), "note: these figures are {INJECT_NOTE}");
        }
        // The heading waits for the first figures, so that a failed set-up prints only its error.
        let mut heading = Some(self.heading(&context, &params));
        let observer = &mut |report: &Report<'_>| {
            if self.final_only && !report.is_final {
                return Ok(());
            }
            heading.take().map_or(Ok(()), print_line)?;
            print_line(self.figures(report))
        };
        match &self.server {
            Some(host) => perf::run_client(&context, &params, (host, self.port), observer),
            None => perf::run_loopback(&context, &params, observer),
        }
    }

    fn serve(&self, context: &Context) -> Result<()> {
        let address = (self.listen.as_deref()).map(|host| resolve_host(host, self.port));
        let server = Server::listen(address.transpose()?, self.port)?;
        print_line(format_args!(
            "Waiting for a client on {}",
            server.address()?
        ))?;
        server.serve(context, self.libucp.clone(), |params| {
            print_line(format_args!("Running {}", describe(context, params)))
        })
    }

    fn params(&self) -> Result<Params> {
        let missing = || Failure::usage("choose a test with -t; `ucrux perf -h` lists them");
        let mut params = Params::default();
        params.test = self.test.clone().ok_or_else(missing)?;
        params.transport = self.transport.clone();
        params.device = self.device.clone();
        params.sizes = self.sizes.0.clone();
        params.iterations = self.iterations;
        params.warmup = self.warmup;
        params.layout = self.layout;
        params.window = self.window;
        params.header = self.header;
        params.outstanding = self.outstanding.unwrap_or(0);
        params.memory = self.memory;
        params.wildcard = self.wildcard;
        params.sleep = self.wait_mode == "sleep";
        params.verify = self.verify;
        params.inject = self.inject;
        params.libucp = self.libucp.clone();
        Ok(params)
    }

    fn heading(&self, context: &Context, params: &Params) -> String {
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

    fn figures(&self, report: &Report<'_>) -> String {
        let (recent, overall) = (report.recent, report.overall);
        let micros = |seconds: f64| format!("{:.3}", seconds * MICROSECONDS);
        let count = report.iterations;
        let times = [
            report.percentile(self.rank),
            recent.latency,
            overall.latency,
        ]
        .map(micros);
        let bandwidths = [recent, overall].map(|speed| format!("{:.2}", speed.bandwidth / MIB));
        let rates = [recent, overall].map(|speed| format!("{:.0}", speed.rate));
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

fn describe(context: &Context, params: &Params) -> String {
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

fn list_tests() -> String {
    let lines = TESTS
        .iter()
        .map(|test| format!("\n  {:14}{}", test.name, test.summary));
    format!("Tests:{}", lines.collect::<String>())
}

#[derive(Clone)]
struct Sizes(Vec<usize>);

fn parse_sizes(list: &str) -> Result<Sizes, String> {
    let number = |text: &str| {
        let parsed = text.trim().parse::<usize>();
        parsed.map_err(|_| format!("{text:?} is not a whole number"))
    };
    let mut sizes = Vec::new();
    for item in list.split(',') {
        let (size, count) = item.split_once(':').unwrap_or((item, "1"));
        let (size, count) = (number(size)?, number(count)?);
        if count == 0 || count > Params::MAX_PIECES - sizes.len() {
            return Err(format!("give from 1 to {} pieces", Params::MAX_PIECES));
        }
        sizes.extend(std::iter::repeat_n(size, count));
    }
    Ok(Sizes(sizes))
}

fn parse_rank(text: &str) -> Result<f64, &'static str> {
    let rank = text
        .parse()
        .ok()
        .filter(|rank| (0.0..=100.0).contains(rank));
    rank.ok_or("give a number from 0 to 100")
}
