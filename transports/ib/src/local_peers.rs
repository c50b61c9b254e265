//! Watching the processes of peers on this host.
//!
//! A card takes seconds to give up on a dead peer, and never does while a child that the peer forked
//! keeps its queues open. The kernel knows at once.

use std::fs;

use ahash::{AHashMap, AHashSet};
use ucrux_ucs::sys::{ProcessWatch, boot_id, namespace_id};
use zerocopy::{
    FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned,
    little_endian::{U32, U64},
};

/// Names a process to others of its host and pid namespace, and none to anybody else.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[repr(C)]
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
pub(crate) struct ProcessName {
    /// Zero if `/proc` does not tell enough.
    pid: U32,
    /// A hash of the boot, the namespace and the time at which the process started.
    start_hash: U64,
}

impl ProcessName {
    pub(crate) fn of(pid: u32) -> Self {
        start_hash(pid).map_or_else(Self::default, |start_hash| Self {
            pid: pid.into(),
            start_hash: start_hash.into(),
        })
    }

    /// `None` for this process, and for one that is elsewhere or gone.
    fn open(self) -> Option<ProcessWatch> {
        let pid = Some(self.pid.get()).filter(|&pid| pid != std::process::id())?;
        // In this order, a process that takes over the id in between is not mistaken for it.
        ProcessWatch::watch(pid.into()).filter(|_| Self::of(pid) == self)
    }
}

fn start_hash(pid: u32) -> Option<u64> {
    let status = fs::read(format!("/proc/{pid}/stat")).ok()?;
    let after_name = status.rsplit(|&byte| byte == b')').next()?;
    let mut fields = str::from_utf8(after_name).ok()?.split_whitespace();
    let started: u64 = fields.nth(19)?.parse().ok()?;
    Some(boot_id().ok()? ^ namespace_id("pid").ok()?.rotate_left(32) ^ started)
}

/// The watched processes, and the keys of the peers in each. Those share one descriptor.
#[derive(Default)]
pub(crate) struct LocalPeers {
    processes: AHashMap<ProcessName, (ProcessWatch, AHashSet<u32>)>,
    names: AHashMap<u32, ProcessName>,
    dead: AHashSet<u32>,
}

impl LocalPeers {
    /// Does nothing unless `name` is that of a process here.
    pub(crate) fn watch(&mut self, peer: u32, name: ProcessName) {
        if self.names.get(&peer) == Some(&name) {
            return;
        }
        self.forget(peer);
        if !self.processes.contains_key(&name) {
            let process = name.open().map(|process| (process, AHashSet::new()));
            self.processes.extend(process.map(|it| (name, it)));
        }
        if let Some((_, peers)) = self.processes.get_mut(&name) {
            peers.insert(peer);
            self.names.insert(peer, name);
        }
    }

    pub(crate) fn forget(&mut self, peer: u32) {
        self.dead.remove(&peer);
        if let Some(name) = self.names.remove(&peer)
            && let Some((_, peers)) = self.processes.get_mut(&name)
            && peers.remove(&peer)
            && peers.is_empty()
        {
            self.processes.remove(&name);
        }
    }

    /// Asks the kernel about each process, and tells whether any peer is dead.
    pub(crate) fn poll(&mut self) -> bool {
        if self.processes.is_empty() {
            return !self.dead.is_empty();
        }
        let exited = (self.processes).extract_if(|_, (process, _)| !process.is_running());
        self.dead.extend(exited.flat_map(|(_, (_, peers))| peers));
        !self.dead.is_empty()
    }

    /// The peers whose processes `poll` found to have exited, and that were not forgotten since.
    pub(crate) fn take_dead(&mut self) -> AHashSet<u32> {
        std::mem::take(&mut self.dead)
    }
}
