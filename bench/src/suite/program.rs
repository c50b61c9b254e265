//! Runs a row with `ucrux perf` or `ucx_perftest`, which take the same flags and print the same CSV.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use super::{Row, Ucx, child::Child};
use crate::{Failure, Result, choose_cpus};

const HOST: &str = "127.0.0.1";
/// The first trial run has this many messages, and each later one at most `GROWTH` times more.
const FIRST_TRIAL: f64 = 200.0;
const GROWTH: f64 = 5000.0;

/// Runs tests on one of the two libraries.
#[derive(Clone, Debug)]
pub struct Program {
    /// The `ucrux` command.
    ucrux: PathBuf,
    /// The UCX to run on, instead of ucrux.
    ucx: Option<Ucx>,
    cpus: [usize; 2],
}

impl Program {
    /// The running `ucrux` command.
    pub fn ucrux() -> Result<Self> {
        Ok(Self {
            ucrux: env::current_exe().map_err(|error| Failure::os("find this program", error))?,
            ucx: None,
            cpus: choose_cpus()?,
        })
    }

    /// The same tests on `ucx`: its `ucx_perftest`, or for an application's test this command on
    /// its library.
    #[must_use]
    pub fn on(&self, ucx: &Ucx) -> Self {
        Self {
            ucx: Some(ucx.clone()),
            ..self.clone()
        }
    }

    /// The CPUs that the server and the client are pinned to.
    pub fn cpus(&self) -> [usize; 2] {
        self.cpus
    }

    /// About how many messages of `row` take `time`.
    pub(super) fn messages_for(&self, row: &Row, time: Duration) -> Result<u64> {
        let mut messages = FIRST_TRIAL;
        loop {
            let fitting = self.run(row, messages as u64)? * time.as_secs_f64();
            // A trial much shorter than the run says too little about it.
            if fitting < messages * 10.0 {
                return Ok((fitting as u64).max(1));
            }
            messages = (fitting / 4.0).min(messages * GROWTH);
        }
    }

    /// Runs `row` once, and gives its messages each second: the figure printed with the most digits.
    pub(super) fn run(&self, row: &Row, messages: u64) -> Result<f64> {
        let [server_cpu, client_cpu] = self.cpus;
        let iterations = messages.div_ceil(row.test()?.messages_per_iteration(row.size));
        let mut client = self.command(row, client_cpu)?;
        let program = PathBuf::from(client.get_program());
        client.args(["-n", &iterations.to_string(), "-f", "-v"]);
        // The default suits single messages; with whole windows it would outlast the run.
        if row.is_application() {
            client.args(["-w", &(iterations / 5 + 2).to_string()]);
        }
        if row.is_loopback() {
            return parse(&program, &Child::spawn(client)?.finish()?);
        }
        let port = free_port()?;
        let mut server = self.command(row, server_cpu)?;
        server.args(["-p", &port.to_string()]);
        if program == self.ucrux {
            server.args(["--listen", HOST]);
        }
        let mut server = Child::spawn(server)?;
        server.wait_until(|| is_listening(port))?;
        client.args(["-p", &port.to_string(), HOST]);
        let output = Child::spawn(client)?.finish().map_err(|failure| {
            // A client that has lost its server may not know why.
            match server.wait_until(|| true) {
                Ok(()) => failure,
                Err(cause) => Failure::new(format_args!("client: {failure}; server: {cause}")),
            }
        })?;
        server.finish()?;
        parse(&program, &output)
    }

    /// The server gets the row's flags too: that of UCX 1.22 wants its own `-x` and `-d`.
    fn command(&self, row: &Row, cpu: usize) -> Result<Command> {
        let mut command = match &self.ucx {
            Some(ucx) if !row.is_application() => ucx.perftest(row),
            _ => {
                let mut command = Command::new(&self.ucrux);
                command.arg("perf").args(row.flags());
                if let Some(ucx) = &self.ucx {
                    command.arg("--libucp").arg(ucx.libucp()?);
                }
                command
            }
        };
        command.envs(row.settings());
        // An emulated device's thread would be pinned with its process, and fight it for the CPU.
        if !row.emulated {
            command.args(["-c", &cpu.to_string()]);
        }
        Ok(command)
    }
}

/// The overall rate is the last of the eight numbers in the last line of CSV.
fn parse(program: &Path, output: &str) -> Result<f64> {
    let rate_in = |line: &str| {
        let cells = line.split(',').map(|cell| cell.trim().parse::<f64>().ok());
        let cells: [f64; 8] = cells.collect::<Option<Vec<_>>>()?.try_into().ok()?;
        Some(cells[7]).filter(|rate| rate.is_finite() && *rate > 0.0)
    };
    let rate = output.lines().rev().find_map(rate_in);
    rate.ok_or_else(|| {
        let (path, last) = (program.display(), output.lines().last().unwrap_or(""));
        Failure::new(format_args!(
            "{path} printed no result; its last line was {last:?}"
        ))
    })
}

fn free_port() -> Result<u16> {
    let address = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|free| free.local_addr());
    Ok(address
        .map_err(|error| Failure::os("find a free port", error))?
        .port())
}

/// Connecting to find out would use up `ucx_perftest`'s one client.
fn is_listening(port: u16) -> bool {
    const LISTEN: &str = "0A";
    let suffix = format!(":{port:04X}");
    ["/proc/net/tcp", "/proc/net/tcp6"].iter().any(|table| {
        fs::read_to_string(table)
            .unwrap_or_default()
            .lines()
            .any(|line| {
                let fields: Vec<_> = line.split_whitespace().take(4).collect();
                matches!(fields[..], [_, local, _, LISTEN] if local.ends_with(&suffix))
            })
    })
}
