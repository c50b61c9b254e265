//! A process that cannot outlive its owner.
#![allow(unsafe_code)]

use std::{
    fs::File,
    os::unix::{fs::FileExt, process::CommandExt},
    process::{self, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    fs::{MemfdFlags, OFlags, fcntl_setfl, memfd_create},
    io::Errno,
    process::{Signal, getpid, getppid, set_parent_process_death_signal},
};

use crate::{Failure, Result};

/// A run takes a fraction of a second, so one that takes this long is stuck.
const TIMEOUT: Duration = Duration::from_secs(60);
/// Rare enough that looking does not disturb the processes that are being timed.
const POLL_INTERVAL: Duration = Duration::from_millis(10);
/// How much of the end of the output is kept.
const OUTPUT_LIMIT: u64 = 1 << 16;

/// It is killed when dropped, and when the thread that started it dies in any way.
pub(super) struct Child {
    process: process::Child,
    /// Both of its output streams. A file never makes the writer wait.
    output: File,
    name: String,
}

impl Child {
    pub(super) fn spawn(mut command: Command) -> Result<Self> {
        let name = command.get_program().to_string_lossy().into_owned();
        let parent = getpid();
        let die_with_parent = move || {
            set_parent_process_death_signal(Some(Signal::KILL))?;
            match getppid() == Some(parent) {
                true => Ok(()),
                false => Err(Errno::SRCH.into()),
            }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        let mut start = || -> std::io::Result<_> {
            let output = File::from(memfd_create("output", MemfdFlags::CLOEXEC)?);
            fcntl_setfl(&output, OFlags::APPEND)?;
            command
                .stdin(Stdio::null())
                .stdout(output.try_clone()?)
                .stderr(output.try_clone()?);
            Ok((command.spawn()?, output))
        };
        let (process, output) = start().map_err(|e| Failure::os(format_args!("run {name}"), e))?;
        Ok(Self {
            process,
            output,
            name,
        })
    }

    /// Waits until `is_ready`, or until the process has ended successfully.
    pub(super) fn wait_until(&mut self, mut is_ready: impl FnMut() -> bool) -> Result<()> {
        let started = Instant::now();
        while started.elapsed() < TIMEOUT {
            thread::sleep(POLL_INTERVAL);
            match self
                .process
                .try_wait()
                .map_err(|e| Failure::os("wait for a process", e))?
            {
                Some(status) if !status.success() => return Err(self.failure(status)),
                None if !is_ready() => {}
                _ => return Ok(()),
            }
        }
        Err(self.failure(format_args!("still running after {TIMEOUT:?}")))
    }

    /// Waits for a successful end, and gives the output.
    pub(super) fn finish(mut self) -> Result<String> {
        self.wait_until(|| false)?;
        Ok(self.output())
    }

    fn output(&self) -> String {
        let len = self.output.metadata().map_or(0, |metadata| metadata.len());
        let mut end = vec![0; len.min(OUTPUT_LIMIT) as usize];
        let _ = self
            .output
            .read_exact_at(&mut end, len.saturating_sub(OUTPUT_LIMIT));
        String::from_utf8_lossy(&end).into_owned()
    }

    fn failure(&self, how: impl std::fmt::Display) -> Failure {
        let output = self.output();
        let last_line = output.trim().lines().last().unwrap_or("it printed nothing");
        let last_line = last_line.trim_start_matches("error: ");
        Failure::new(format_args!("{} failed ({how}): {last_line}", self.name))
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
