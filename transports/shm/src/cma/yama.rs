//! Keeping single copies under Yama, which by default lets only a process's ancestors trace it.
//!
//! A process may name one other, whose descendants then count too. Naming the job's launcher lets the
//! ranks copy from each other, and no other program of the user's.

use std::{env, fmt::Display, fs, sync::Once};

use rustix::process::{PTracer, Pid, getppid, set_ptracer};

/// Launchers set one of these for each rank, and lack it themselves.
const RANK_VARIABLES: [&str; 4] = ["PMIX_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK"];

/// Lets the other processes of this one's job trace it.
pub(crate) fn admit_job() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope");
        if scope.is_ok_and(|scope| scope.trim() == "1")
            && let Some(launcher) = launcher()
        {
            // If this fails, so do the copies, which then say why.
            let _ = set_ptracer(PTracer::ProcessID(launcher));
        }
    });
}

/// The nearest ancestor that is no part of this rank or, failing that, the leader of the process group.
fn launcher() -> Option<Pid> {
    let variable = RANK_VARIABLES.iter().find(|it| env::var_os(it).is_some());
    let ancestor = variable.and_then(|variable| {
        let parent_of = |pid: &Pid| pid_in_status(pid, "PPid:");
        std::iter::successors(getppid(), parent_of).find(|&pid| !has(pid, variable))
    });
    let leader = pid_in_status("self", "NSpgid:");
    (ancestor.into_iter().chain(leader)).find(|&pid| !adopts_orphans(pid))
}

/// Whether all of the host's programs, or all of the user's, may descend from it.
fn adopts_orphans(pid: Pid) -> bool {
    let name = fs::read_to_string(format!("/proc/{pid}/comm"));
    pid.is_init() || name.is_ok_and(|name| name == "systemd\n")
}

fn has(pid: Pid, variable: &str) -> bool {
    let environment = fs::read(format!("/proc/{pid}/environ")).unwrap_or_default();
    let prefix = format!("{variable}=");
    (environment.split(|&byte| byte == 0)).any(|entry| entry.starts_with(prefix.as_bytes()))
}

/// `None` also for a process outside this pid namespace.
fn pid_in_status(process: impl Display, field: &str) -> Option<Pid> {
    let status = fs::read_to_string(format!("/proc/{process}/status")).ok()?;
    let values = status.lines().find_map(|it| it.strip_prefix(field))?;
    Pid::from_raw(values.split_whitespace().last()?.parse().ok()?)
}
