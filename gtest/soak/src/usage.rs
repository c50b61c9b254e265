//! What a process holds, and whether that stays flat.

use std::{fmt::Write, fs};

use serde::{Deserialize, Serialize};

use crate::{Outcome, ensure};

/// Each resource, and how far it may rise above its early level. Queues and pools keep the room
/// that their busiest moment needed, and resident pages include those of peers' regions.
const RESOURCES: [(&str, usize); 4] = [
    ("descriptors", 4),
    ("mappings", 24),
    ("heap KiB", 8 << 10),
    ("resident KiB", 128 << 10),
];

/// An amount of each of [`RESOURCES`].
#[derive(Clone, Copy, Debug, Deserialize, Serialize)]
pub(crate) struct Usage([usize; RESOURCES.len()]);

impl Usage {
    pub(crate) fn of_this_process() -> Outcome<Self> {
        let pages = fs::read_to_string("/proc/self/statm")?;
        let resident: usize = pages.split(' ').nth(1).unwrap_or_default().parse()?;
        Ok(Self([
            fs::read_dir("/proc/self/fd")?.count(),
            fs::read_to_string("/proc/self/maps")?.lines().count(),
            ucrux_gtest::heap_bytes() >> 10,
            (resident * rustix::param::page_size()) >> 10,
        ]))
    }
}

/// Checks one process's usage at three or more checkpoints, and describes it. A leak lifts even the
/// lowest value of the last third above the highest of the first. `on_demand` more descriptors may be open.
pub(crate) fn check_flat(history: &[Usage], on_demand: usize) -> Outcome<String> {
    let third = history.len() / 3;
    let mut summary = String::new();
    for (index, (name, slack)) in RESOURCES.into_iter().enumerate() {
        let values: Vec<usize> = history.iter().map(|usage| usage.0[index]).collect();
        let early = values[..third].iter().max().ok_or("too few rounds")?;
        let late = (values.iter().rev().take(third).min()).ok_or("too few rounds")?;
        let slack = slack + if index == 0 { on_demand } else { 0 };
        ensure!(*late <= early + slack, "{name} grew: {values:?}");
        write!(summary, " {name} {early}->{late};")?;
    }
    Ok(summary)
}
