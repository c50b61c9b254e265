//! `ucrux stat`: reads the reports that workers keep among their processes' descriptors.

use std::{
    fs::{self, File},
    io::{self, BufReader, IsTerminal},
    path::{Path, PathBuf},
    thread,
    time::{Duration, SystemTime},
};

use serde_json::json;
use ucrux::ucp::report::{FILE_NAME, Report};
use ucrux_bench::{Failure, Result};

use crate::output::{print, print_line, print_table};

const JSON_VERSION: u32 = 1;
const WATCH_PERIOD: Duration = Duration::from_secs(1);

/// A report that is older than this is of a worker that has stopped calling progress.
const STALE: Duration = Duration::from_secs(2);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The process. Without it, list this user's processes that use ucrux
    pid: Option<u32>,
    /// Refresh every second, with rates, until the process ends
    #[arg(long)]
    watch: bool,
    /// Print JSON, a line for each refresh
    #[arg(long)]
    json: bool,
}

struct Process {
    pid: u32,
    command: String,
    reports: Vec<Report>,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let (mut processes, mut earlier) = (self.read()?, Vec::new());
        loop {
            self.show(&processes, &earlier)?;
            if !self.watch {
                return Ok(());
            }
            thread::sleep(WATCH_PERIOD);
            let Ok(later) = self.read() else {
                return Ok(());
            };
            earlier = std::mem::replace(&mut processes, later);
        }
    }

    fn read(&self) -> Result<Vec<Process>> {
        let Some(pid) = self.pid else {
            return list();
        };
        let why = match Process::read(pid) {
            Ok(process) if !process.reports.is_empty() => return Ok(vec![process]),
            Ok(_) => "has no ucrux worker, or has set STAT_INTERVAL=inf",
            Err(error) if error.kind() == io::ErrorKind::NotFound => "does not exist",
            Err(error) if error.kind() == io::ErrorKind::PermissionDenied => "is another user's",
            Err(error) => return Err(Failure::os(format_args!("read process {pid}"), error)),
        };
        Err(Failure::new(format_args!(
            "process {pid} {why}; `ucrux stat` lists those that can be shown"
        )))
    }

    fn show(&self, processes: &[Process], earlier: &[Process]) -> Result<()> {
        if self.json {
            let processes: Vec<_> = processes.iter().map(Process::to_json).collect();
            return print_line(json!({ "format": JSON_VERSION, "processes": processes }));
        }
        if self.watch && io::stdout().is_terminal() {
            print(CLEAR_SCREEN)?;
        }
        match (self.pid, processes) {
            (Some(_), [process]) => process.print(earlier.first().map_or(&[], |it| &it.reports)),
            (_, []) => print_line("none of this user's processes has a ucrux worker"),
            _ => print_list(processes),
        }
    }
}

fn list() -> Result<Vec<Process>> {
    let entries = fs::read_dir("/proc").map_err(|error| Failure::os("list /proc", error))?;
    let pids = entries.filter_map(|it| it.ok()?.file_name().to_str()?.parse().ok());
    let processes = pids.filter_map(|pid| Process::read(pid).ok());
    Ok(processes.filter(|it| !it.reports.is_empty()).collect())
}

fn print_list(processes: &[Process]) -> Result<()> {
    let heading = ["PID", "WORKERS", "PEERS", "AGE", "COMMAND"].map(String::from);
    let rows = processes.iter().map(|it| {
        let peers: usize = it.reports.iter().map(|it| it.peers.len()).sum();
        let age = it.reports.iter().map(age_of).min().unwrap_or_default();
        let numbers = [it.pid as usize, it.reports.len(), peers].map(|it| it.to_string());
        [
            &numbers[..],
            &[format!("{:.1} s", age.as_secs_f64()), it.command.clone()],
        ]
        .concat()
    });
    print_table(
        &[heading.into()].into_iter().chain(rows).collect::<Vec<_>>(),
        0..4,
    )
}

impl Process {
    fn read(pid: u32) -> io::Result<Self> {
        let folder = PathBuf::from(format!("/proc/{pid}"));
        let name = format!("/memfd:{FILE_NAME} (deleted)");
        let descriptors = fs::read_dir(folder.join("fd"))?.filter_map(|it| Some(it.ok()?.path()));
        let files = descriptors.filter(|it| fs::read_link(it).is_ok_and(|it| it == *name));
        Ok(Self {
            pid,
            reports: files.filter_map(|it| read_report(&it)).collect(),
            // Its arguments may hold secrets.
            command: fs::read(folder.join("comm"))?
                .trim_ascii()
                .escape_ascii()
                .to_string(),
        })
    }

    fn print(&self, earlier: &[Report]) -> Result<()> {
        print_line(format_args!("process {} ({})", self.pid, self.command))?;
        for report in &self.reports {
            let age = age_of(report);
            let note = match (report.is_asleep, age > STALE) {
                (true, _) => ", when it went to sleep",
                (false, true) => "; it has not called progress since, and may have started more",
                (false, false) => "",
            };
            let earlier = earlier.iter().find(|it| it.worker == report.worker);
            let text = report.with_rates(earlier.unwrap_or(report));
            print(format_args!(
                "\n{text}  as of {:.1} s ago{note}\n",
                age.as_secs_f64()
            ))?;
        }
        Ok(())
    }

    fn to_json(&self) -> serde_json::Value {
        json!({ "pid": self.pid, "command": self.command, "workers": self.reports })
    }
}

/// The worker may be writing it, so only one that reads the same twice counts.
fn read_report(path: &Path) -> Option<Report> {
    let read = || ciborium::from_reader(BufReader::new(File::open(path).ok()?)).ok();
    (0..10).find_map(|_| read().filter(|it| Some(it) == read().as_ref()))
}

fn age_of(report: &Report) -> Duration {
    let time = SystemTime::UNIX_EPOCH + Duration::from_millis(report.time_ms);
    time.elapsed().unwrap_or_default()
}
