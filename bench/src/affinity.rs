//! Which processors a process runs on.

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

pub(crate) fn allowed_cpus() -> Result<Vec<usize>> {
    let set = sched_getaffinity(None).map_err(|error| Failure::os("list the CPUs", error))?;
    Ok((0..CpuSet::MAX_CPU)
        .filter(|&cpu| set.is_set(cpu))
        .collect())
}
