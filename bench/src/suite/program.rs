//! Runs a row with `ucrux perf` or `ucx_perftest`, which take the same flags and print the same CSV.

use std::{
    env, fs,
    net::{Ipv4Addr, TcpListener},
    path::{Path, PathBuf},
    process::Command,
    time::Duration,
};

use super::{Row, child::Child};
use crate::{Failure, Result, affinity::allowed_cpus};

const HOST: &str = "127.0.0.1";
const UCX_PERFTEST: &str = "ucx_perftest";
/// What UCX 1.13 calls the device `memory` of the transport `self`.
const OLD_SELF_DEVICE: &str = "memory0";
/// The first trial run has this many iterations, and each later one at most `GROWTH` times more.
const FIRST_TRIAL: f64 = 200.0;
const GROWTH: f64 = 5000.0;

/// A program that runs tests.
#[derive(Clone, Debug)]
pub struct Program {
    path: PathBuf,
    /// What goes before the flags of every run.
    prefix: Vec<&'static str>,
    server_flags: &'static [&'static str],
    cpus: [usize; 2],
    /// The device of the transport `self`, if it is not the one that rows name.
    self_device: Option<&'static str>,
}

impl Program {
    /// The running `ucrux` command. With `time_each`, it reads the clock as often as UCX does.
    pub fn ucrux(time_each: bool) -> Result<Self> {
        let path = env::current_exe().map_err(|error| Failure::os("find this program", error))?;
        let mut program = Self::at(path)?;
        program.prefix.push("perf");
        program.prefix.extend(time_each.then_some("--time-each"));
        program.server_flags = &["--listen", HOST];
        Ok(program)
    }

    /// `ucx_perftest`, at `path` or else on `PATH`.
    pub fn ucx(path: Option<&Path>) -> Result<Self> {
        let folders = env::var_os("PATH").unwrap_or_default();
        let mut on_path = env::split_paths(&folders).map(|folder| folder.join(UCX_PERFTEST));
        let found = match path {
            Some(path) => path.is_file().then(|| Path::new(".").join(path)),
            None => on_path.find(|candidate| candidate.is_file()),
        };
        let mut program = Self::at(found.ok_or_else(|| {
            let place = path.map_or("on PATH".into(), |path| format!("at {}", path.display()));
            Failure::new(format_args!(
                "there is no {UCX_PERFTEST} {place}; install UCX, or give the program's path to \
                 --ucx-perftest"
            ))
        })?)?;
        program.self_device = program
            .has_self_device(OLD_SELF_DEVICE)
            .then_some(OLD_SELF_DEVICE);
        Ok(program)
    }

    fn has_self_device(&self, device: &str) -> bool {
        let mut command = Command::new(&self.path);
        command.args(["-l", "-t", "am_bw", "-n", "1", "-x", "self", "-d", device]);
        Child::spawn(command).and_then(Child::finish).is_ok()
    }

    fn at(path: PathBuf) -> Result<Self> {
        Ok(Self {
            path,
            prefix: Vec::new(),
            server_flags: &[],
            self_device: None,
            cpus: choose_cpus(&allowed_cpus()?),
        })
    }

    /// Where the program is.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The CPUs that the server and the client are pinned to.
    pub fn cpus(&self) -> [usize; 2] {
        self.cpus
    }

    /// The version that the `ucx_info` beside this program gives.
    pub fn ucx_version(&self) -> Option<String> {
        let mut command = Command::new(self.path.with_file_name("ucx_info"));
        command.arg("-v");
        let output = Child::spawn(command).ok()?.finish().ok()?;
        let mut words = output.lines().next()?.split([' ', '=']);
        let is_version =
            |word: &&str| word.contains('.') && word.split('.').all(|n| n.parse::<u32>().is_ok());
        words.find(is_version).map(Into::into)
    }

    /// About how many iterations of `row` take `time`.
    pub(super) fn iterations_for(&self, row: &Row, time: Duration) -> Result<u64> {
        let mut iterations = FIRST_TRIAL;
        loop {
            let fitting = row.iterations_in(time, self.run(row, iterations as u64)?);
            // A trial much shorter than the run says too little about it.
            if fitting < iterations * 10.0 {
                return Ok((fitting as u64).max(1));
            }
            iterations = (fitting / 4.0).min(iterations * GROWTH);
        }
    }

    /// Runs `row` once, and gives its messages each second: the figure printed with the most digits.
    pub(super) fn run(&self, row: &Row, iterations: u64) -> Result<f64> {
        let [server_cpu, client_cpu] = self.cpus;
        let mut client = self.command(row, client_cpu);
        client.args(["-n", &iterations.to_string(), "-f", "-v"]);
        if row.is_loopback() {
            return self.parse(&Child::spawn(client)?.finish()?);
        }
        let port = free_port()?;
        let mut server = self.command(row, server_cpu);
        server
            .args(self.server_flags)
            .args(["-p", &port.to_string()]);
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
        self.parse(&output)
    }

    fn command(&self, row: &Row, cpu: usize) -> Command {
        let mut command = Command::new(&self.path);
        // The server gets the flags too: that of UCX 1.22 wants its own `-x` and `-d`.
        command
            .args(&self.prefix)
            .args(row.flags())
            .envs(row.settings());
        if let (Some("self"), Some(device)) = (row.value_of("-x"), self.self_device) {
            command.args(["-d", device]);
        }
        // An emulated device's thread would be pinned with its process, and fight it for the CPU.
        if !row.emulated {
            command.args(["-c", &cpu.to_string()]);
        }
        command
    }

    /// The overall rate is the last of the eight numbers in the last line of CSV.
    fn parse(&self, output: &str) -> Result<f64> {
        let rate_in = |line: &str| {
            let cells = line.split(',').map(|cell| cell.trim().parse::<f64>().ok());
            let cells: [f64; 8] = cells.collect::<Option<Vec<_>>>()?.try_into().ok()?;
            Some(cells[7]).filter(|rate| rate.is_finite() && *rate > 0.0)
        };
        let rate = output.lines().rev().find_map(rate_in);
        rate.ok_or_else(|| {
            let (path, last) = (self.path.display(), output.lines().last().unwrap_or(""));
            Failure::new(format_args!(
                "{path} printed no result; its last line was {last:?}"
            ))
        })
    }
}

/// Two CPUs, on different cores if there are any. Threads of one core share its caches and its time.
fn choose_cpus(allowed: &[usize]) -> [usize; 2] {
    let core_of = |cpu: usize| {
        fs::read(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings"
        ))
        .ok()
    };
    let first = allowed.first().copied().unwrap_or(0);
    let others = || allowed.iter().copied().skip(1);
    let apart = others().find(|&cpu| core_of(cpu) != core_of(first));
    [first, apart.or(others().next()).unwrap_or(first)]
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
