//! `ucrux stat`: reads the reports that workers keep among their processes' descriptors.

mod ports;

use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, BufReader, IsTerminal},
    net::SocketAddr,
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

/// A report that is overdue by this much is of a worker that has stopped calling progress.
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
    is_stopped: bool,
    listens_on: BTreeSet<SocketAddr>,
    reports: Vec<Report>,
}

impl Args {
    pub(crate) fn run(self) -> Result<()> {
        let (mut processes, mut earlier) = (self.read()?, Vec::<Report>::new());
        loop {
            self.show(&processes, &earlier)?;
            if !self.watch {
                return Ok(());
            }
            thread::sleep(WATCH_PERIOD);
            let Ok(later) = self.read() else {
                return if self.json {
                    Ok(())
                } else {
                    print_line("\nits workers have ended")
                };
            };
            // A worker with much to report does so less often than this refreshes.
            for report in std::mem::replace(&mut processes, later)
                .into_iter()
                .flat_map(|it| it.reports)
            {
                if !processes.iter().any(|it| it.reports.contains(&report)) {
                    earlier.retain(|it| it.worker != report.worker);
                    earlier.push(report);
                }
            }
            earlier.retain(|old| {
                processes
                    .iter()
                    .flat_map(|it| &it.reports)
                    .any(|it| it.worker == old.worker)
            });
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

    fn show(&self, processes: &[Process], earlier: &[Report]) -> Result<()> {
        if self.json {
            let processes: Vec<_> = processes.iter().map(Process::to_json).collect();
            return print_line(json!({ "format": JSON_VERSION, "processes": processes }));
        }
        if self.watch && io::stdout().is_terminal() {
            print(CLEAR_SCREEN)?;
        }
        match (self.pid, processes) {
            (Some(_), [process]) => process.print(earlier),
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
        let (mut reports, mut sockets) = (Vec::new(), BTreeSet::new());
        for descriptor in descriptors {
            match fs::read_link(&descriptor) {
                Ok(link) if link == *name => reports.extend(read_report(&descriptor)),
                Ok(link) => sockets.extend(ports::socket_inode(&link)),
                Err(_) => {}
            }
        }
        Ok(Self {
            pid,
            // The kernel's tables are long, and a list passes many processes without workers.
            listens_on: match reports.is_empty() {
                true => BTreeSet::new(),
                false => ports::listening(&folder, &sockets),
            },
            reports,
            is_stopped: (fs::read_to_string(folder.join("status"))
                .unwrap_or_default()
                .to_lowercase())
            .contains("\nstate:\tt"),
            // Its arguments may hold secrets.
            command: fs::read(folder.join("comm"))?
                .trim_ascii()
                .escape_ascii()
                .to_string(),
        })
    }

    fn print(&self, earlier: &[Report]) -> Result<()> {
        let state = if self.is_stopped {
            " is stopped, by a signal or a debugger"
        } else {
            ""
        };
        print_line(format_args!(
            "process {} ({}){state}",
            self.pid, self.command
        ))?;
        if !self.listens_on.is_empty() {
            let addresses: Vec<_> = self.listens_on.iter().map(ToString::to_string).collect();
            print_line(format_args!("  listens on: {}", addresses.join(", ")))?;
        }
        for report in &self.reports {
            let age = age_of(report);
            let note = match (
                report.is_asleep,
                age > Duration::from_millis(report.interval_ms) + STALE,
            ) {
                (true, _) => ", when it went to sleep",
                (false, true) => {
                    "; it has not called progress since, so newer operations are not shown"
                }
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
        json!({
            "pid": self.pid,
            "command": self.command,
            "is_stopped": self.is_stopped,
            "listens_on": self.listens_on,
            "workers": self.reports,
        })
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
