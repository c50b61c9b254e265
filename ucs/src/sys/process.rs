//! Whether another process still runs.

use std::os::fd::OwnedFd;

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
    process::{Pid, PidfdFlags, pidfd_open, test_kill_process},
};

/// A process of this pid namespace.
#[derive(Debug)]
pub struct ProcessWatch {
    pid: Pid,
    /// Without one, a process counts as running until it is reaped.
    descriptor: Option<OwnedFd>,
}

impl ProcessWatch {
    /// `None` if no process can have that id.
    pub fn watch(pid: u64) -> Option<Self> {
        let pid = Pid::from_raw(i32::try_from(pid).ok()?)?;
        let descriptor = pidfd_open(pid, PidfdFlags::empty()).ok();
        Some(Self { pid, descriptor })
    }

    /// False only once all its threads are gone and its files closed, which ends its devices' work.
    pub fn is_running(&self) -> bool {
        let Some(descriptor) = &self.descriptor else {
            return test_kill_process(self.pid) != Err(Errno::SRCH);
        };
        let watched = &mut [PollFd::new(descriptor, PollFlags::IN)];
        poll(watched, Some(&Timespec::default())) != Ok(1)
    }
}
