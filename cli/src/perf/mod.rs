//! `ucrux perf`.

mod format;

use std::{
    env, fs,
    io::{self, Write},
    path::{Path, PathBuf},
};

use clap::Parser;

use ucrux::uct::Context;
use ucrux_bench::{
    Failure, Result,
    perf::{self, Layout, MemoryTypes, Params, Report, Server, TESTS},
};
use ucrux_ucs::sys::resolve_host;

use self::format::{Format, INJECT_NOTE, describe};
use crate::output::print_line;

#[derive(Clone, clap::Parser)]
#[command(after_help = list_tests(), args_override_self = true, about = None, long_about = None)]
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
    /// The device. A server that is given one uses it in place of the client's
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
    /// How data is sent: short, bcopy or zcopy; contig and iov are accepted, and -s decides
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
    /// In tag tests, post each receive only once a probe has found its message
    #[arg(short = 'U')]
    probe: bool,
    /// In ucp_am tests, copy each message in its handler
    #[arg(short = 'y')]
    copies_active: bool,
    /// In tag, stream and ucp tests, register the local buffers first
    #[arg(short = 'z')]
    registered: bool,
    /// In tag, stream and ucp tests, the distance between the starts of a message's pieces
    #[arg(short = 'i', default_value_t = 0)]
    stride: usize,
    /// Run each line of this file: a name, and flags that are added to these
    #[arg(short = 'b', value_name = "FILE")]
    batch: Option<PathBuf>,

    /// How tag and ucp tests wait
    #[arg(short = 'E', default_value = "poll", value_parser = ["poll", "sleep"])]
    wait_mode: String,

    /// Run on these CPUs only, such as 0 or 2,3
    #[arg(short = 'c', value_delimiter = ',')]
    cpus: Vec<usize>,
    /// The server's TCP port; a server given 0 picks a free one
    #[arg(short = 'p', default_value_t = 13337)]
    port: u16,
    /// Connect this process to itself
    #[arg(short = 'l')]
    loopback: bool,
    #[command(flatten)]
    format: Format,
    /// Check the data that arrives, which slows the test
    #[arg(long)]
    verify: bool,
    /// In tag and ucp tests, use the inject calls and try_recv, which have no completions
    #[arg(long)]
    inject: bool,
    /// Run an app test on this UCX library instead of on ucrux; both sides need it
    #[arg(long, value_name = "PATH")]
    libucp: Option<PathBuf>,

    /// As the server, listen at this host name or address only
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["server", "loopback"])]
    listen: Option<Box<str>>,
    #[command(flatten)]
    _accepted: Accepted,
}

/// Flags of `ucx_perftest` that change nothing here.
#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Accepted, and without effect", about = None, long_about = None)]
struct Accepted {
    /// The peer's failure is always handled
    #[arg(short = 'e')]
    _error_handling: bool,
    /// A worker can always sleep
    #[arg(short = 'I')]
    _wakeup: bool,
    /// IPv6 always works
    #[arg(short = '6')]
    _ipv6: bool,
    /// The transport decides when to pin
    #[arg(short = 'B')]
    _nonblocking: bool,
    /// An error is one line
    #[arg(short = 'q')]
    _quiet: bool,
    /// The server always calls progress, which some transports need
    #[arg(short = 'o')]
    _one_sided: bool,
    /// There is no progress thread
    #[arg(short = 'A', value_name = "MODE")]
    _async_mode: Option<String>,
    /// One thread drives the worker; for more, use `ucrux run ucx_perftest`
    #[arg(short = 'M', value_name = "MODE", value_parser = ["single", "serialized"])]
    _thread_mode: Option<String>,
    /// Only 1, likewise
    #[arg(short = 'T', value_name = "THREADS", value_parser = parse_threads)]
    _threads: Option<u32>,
    /// A stream is received into the test's buffer
    #[arg(short = 'r', value_name = "MODE", value_parser = ["recv"])]
    _receive_mode: Option<String>,
    /// The clock is always read as often as ucx_perftest reads it
    #[arg(long = "time-each")]
    _time_each: bool,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        if !self.cpus.is_empty() {
            ucrux_bench::pin(&self.cpus)?;
        }
        if self.server.is_none() && !self.loopback {
            return self.serve(&crate::context()?);
        }
        let tests = match &self.batch {
            Some(file) => self.read_batch(file)?,
            None => vec![(None, self)],
        };
        tests
            .iter()
            .try_for_each(|(_, it)| it.params()?.validate().map(drop))?;
        let context = crate::context()?;
        for (index, (name, test)) in tests.iter().enumerate() {
            let mut params = test.params()?;
            params.has_next = index + 1 < tests.len();
            test.measure(&context, &params, name.as_deref(), index == 0)?;
        }
        Ok(())
    }

    /// Each line's name, and the command's flags with its own.
    fn read_batch(&self, file: &Path) -> Result<Vec<(Option<String>, Self)>> {
        let text = fs::read_to_string(file)
            .map_err(|error| Failure::os(format_args!("read {file:?}"), error))?;
        let mut tests = Vec::new();
        for (number, line) in (1..).zip(text.trim_start_matches('\u{feff}').lines()) {
            let mut words = line
                .split('#')
                .next()
                .unwrap_or_default()
                .split_whitespace();
            let Some(name) = words.next() else { continue };
            let test = Self::try_parse_from(env::args_os().skip(1).chain(words.map(Into::into)))
                .map_err(|error| {
                    let reason = error.to_string();
                    Failure::usage(format_args!(
                        "line {number} of {file:?}: {}",
                        reason
                            .lines()
                            .next()
                            .unwrap_or_default()
                            .trim_start_matches("error: ")
                    ))
                })?;
            if (&test.cpus, &test.batch, test.format.csv)
                != (&self.cpus, &self.batch, self.format.csv)
            {
                return Err(Failure::usage(format_args!(
                    "line {number} of {file:?}: give -b, -c and -v on the command line"
                )));
            }
            tests.push((Some(name.escape_default().to_string()), test));
        }
        match tests.is_empty() {
            true => Err(Failure::usage(format_args!(
                "{file:?} has no test; write a name and flags on each line"
            ))),
            false => Ok(tests),
        }
    }

    /// A test of a batch has a `name`, which is the first column of the CSV.
    fn measure(
        &self,
        context: &Context,
        params: &Params,
        name: Option<&str>,
        is_first: bool,
    ) -> Result<()> {
        // The CSV is `ucx_perftest`'s, and has no place for this.
        if self.format.csv && self.inject {
            let _ = writeln!(io::stderr(), "note: these figures are {INJECT_NOTE}");
        }
        // The heading waits for the first figures, so that a failed set-up prints only its error.
        let heading = self.format.heading(context, params);
        let (mut heading, column) = match (name, self.format.csv) {
            (Some(name), true) => (
                is_first.then(|| format!("test,{heading}")),
                format!("\"{}\",", name.replace('"', "\"\"")),
            ),
            (Some(name), false) => (
                Some(format!(
                    "{}{name}: {heading}",
                    if is_first { "" } else { "\n" }
                )),
                String::new(),
            ),
            (None, _) => (Some(heading), String::new()),
        };
        let observer = &mut |report: &Report<'_>| {
            if self.format.final_only && !report.is_final {
                return Ok(());
            }
            heading.take().map_or(Ok(()), print_line)?;
            print_line(format_args!("{column}{}", self.format.figures(report)))?;
            match (&report.path, self.format.csv) {
                (Some(path), false) => print_line(format_args!("\n{path}")),
                (Some(path), true) if self.format.extra => writeln!(io::stderr(), "{path}")
                    .map_err(|error| Failure::os("write to standard error", error)),
                _ => Ok(()),
            }
        };
        match &self.server {
            Some(host) => perf::run_client(context, params, (host, self.port), observer),
            None => perf::run_loopback(context, params, observer),
        }
    }

    fn serve(&self, context: &Context) -> Result<()> {
        let address = (self.listen.as_deref()).map(|host| resolve_host(host, self.port));
        let server = Server::listen(address.transpose()?, self.port)?;
        print_line(format_args!(
            "Waiting for a client on {}",
            server.address()?
        ))?;
        server.serve(context, |params| {
            params.libucp = self.libucp.clone();
            if params.device.is_some() && self.device.is_some() {
                params.device = self.device.clone();
            }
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
        params.probe = self.probe;
        params.copies_active = self.copies_active;
        params.registered = self.registered;
        params.stride = self.stride;
        params.sleep = self.wait_mode == "sleep";
        params.verify = self.verify;
        params.inject = self.inject;
        params.libucp = self.libucp.clone();
        Ok(params)
    }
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

fn parse_threads(text: &str) -> Result<u32, &'static str> {
    let threads = text.parse().ok().filter(|&it| it == 1);
    threads.ok_or("a test has one thread; for more, use `ucrux run ucx_perftest -T`")
}
