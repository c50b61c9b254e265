//! Which processors a process runs on.

use std::fs;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use crate::{Failure, Result};

/// Confines this thread, and those it starts later, to `cpus`.
pub fn pin(cpus: &[usize]) -> Result<()> {
    let mut set = CpuSet::new();
    for &cpu in cpus.iter().filter(|&&cpu| cpu < CpuSet::MAX_CPU) {
        set.set(cpu);
    }
    sched_setaffinity(None, &set).map_err(|_| {
        let allowed = allowed_cpus().unwrap_or_default();
        Failure::new(format_args!(
            "cannot run on CPUs {cpus:?}; choose from {allowed:?}"
        ))
    })
}

/// Two CPUs that this thread may use, on different cores if there are any. Threads of one core share
/// its caches and its time.
pub fn choose_cpus() -> Result<[usize; 2]> {
    let allowed = allowed_cpus()?;
    let core_of = |cpu: usize| {
        fs::read(format!(
            "/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings"
        ))
        .ok()
    };
    let first = allowed.first().copied().unwrap_or(0);
    let others = || allowed.iter().copied().skip(1);
    let apart = others().find(|&cpu| core_of(cpu) != core_of(first));
    Ok([first, apart.or(others().next()).unwrap_or(first)])
}

fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).map_err(|error| Failure::os("list the CPUs", error))?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect())
}
