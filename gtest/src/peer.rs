//! Peers that run beside the test: in another process, or on another thread.
#![allow(unsafe_code)]

use std::{
    env, io,
    ops::Deref,
    os::{
        fd::{AsFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    process::{Child, Command, Stdio},
    thread::{self, JoinHandle},
};

use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use ucrux::uct::ContextBuilder;

use crate::{Link, Progress, Target, skip_absent};

const MARKER: &str = "GTEST_PEER";
/// Holds the name of the case that a launcher started this process for.
const LAUNCHED: &str = "GTEST_LAUNCHED";

/// What a peer does: a function, or a closure that captures nothing.
pub type Role = fn(&Target, &Link);

impl Target {
    /// Runs `role` in a new process of this test binary, which needs
    /// [`peer_entry!`](crate::peer_entry).
    pub fn process(&self, role: Role) -> Process {
        // A missing device must skip the case, which only this side can do.
        self.device(&self.context());
        let (near, far) = UnixStream::pair().unwrap();
        let child = command_under(&self.wrapper)
            .args(["peer_entry", "--exact", "--ignored", "--nocapture"])
            .env(MARKER, "y")
            .stdin(OwnedFd::from(far))
            .stdout(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        let link = Link::new(near);
        link.send_number(distance(role as *const ()));
        link.send_number(distance(self.builder as *const ()));
        link.send_number(self.paired.into());
        let device = self.device.as_deref().unwrap_or_default();
        let settings = self
            .settings
            .iter()
            .flat_map(|(name, value)| [&**name, value]);
        let words: Vec<_> = [&self.transport, device]
            .into_iter()
            .chain(settings)
            .collect();
        link.send(words.join("\0").as_bytes());
        let child = Some(child);
        Process { link, child }
    }

    /// Runs `role` in a process of its own to its end: for a case that forks, changes limits or
    /// looks at the whole process. Decide on skips before.
    #[track_caller]
    pub fn isolated(&self, role: Role) {
        let wrapper = Vec::new();
        Self {
            wrapper,
            ..self.clone()
        }
        .process(role)
        .join(&());
    }

    /// Runs `role` on a new thread.
    pub fn thread(&self, role: impl FnOnce(&Self, &Link) + Send + 'static) -> Thread {
        self.device(&self.context());
        let (near, far) = UnixStream::pair().unwrap();
        let target = self.clone();
        let handle = thread::spawn(move || role(&target, &Link::new(far)));
        let link = Link::new(near);
        Thread { link, handle }
    }

    /// Runs `case` here, or by repeating the test `name` under the target's launcher.
    pub(crate) fn launch(&self, name: &str, case: fn(&Self)) -> Ran {
        if self.launcher.is_empty() || env::var_os(LAUNCHED).is_some_and(|it| it == name) {
            case(self);
            return Ran::Here;
        }
        let (_binary, path) = name.split_once("::").expect("a test's full name");
        let mut command = command_under(&self.launcher);
        command
            .args([path, "--exact", "--show-output"])
            .env(LAUNCHED, name);
        let output = command.stderr(Stdio::inherit()).output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        print!("{report}");
        assert!(output.status.success() && report.contains(" 1 passed;"));
        Ran::InChild
    }
}

/// Which process ran a case.
pub(crate) enum Ran {
    Here,
    InChild,
}

/// A command that runs this test binary, under `wrapper` if there is one.
fn command_under(wrapper: &[String]) -> Command {
    let binary = env::current_exe().unwrap();
    let Some((program, arguments)) = wrapper.split_first() else {
        return Command::new(binary);
    };
    let trial = Command::new(program).args(arguments).arg("true").output();
    if !trial.as_ref().is_ok_and(|trial| trial.status.success()) {
        skip_absent(format_args!("{wrapper:?} does not work: {trial:?}"));
    }
    let mut command = Command::new(program);
    command.args(arguments).arg(binary);
    command
}

/// Two processes of one binary load it at different addresses, but agree on distances within it.
fn distance(function: *const ()) -> u64 {
    function
        .addr()
        .wrapping_sub((peer_main as *const ()).addr()) as u64
}

/// The body of [`peer_entry!`](crate::peer_entry).
#[doc(hidden)]
#[inline(never)]
pub fn peer_main() {
    if env::var_os(MARKER).is_none() {
        return;
    }
    let link = Link::new(io::stdin().as_fd().try_clone_to_owned().unwrap().into());
    let function = || (peer_main as *const ()).wrapping_byte_add(link.receive_number(&()) as usize);
    // SAFETY: `Target::process`, in this same binary, sent the distances of functions of these types.
    let (role, builder) = unsafe {
        let role = std::mem::transmute::<*const (), Role>(function());
        (
            role,
            std::mem::transmute::<*const (), fn() -> ContextBuilder>(function()),
        )
    };
    let paired = link.receive_number(&()) != 0;
    let words = String::from_utf8(link.receive(&())).unwrap();
    let mut words = words.split('\0').map(str::to_owned);
    let target = Target {
        transport: words.next().unwrap(),
        device: words.next().filter(|device| !device.is_empty()),
        settings: std::iter::from_fn(|| words.next().zip(words.next())).collect(),
        builder,
        paired,
        wrapper: Vec::new(),
        launcher: Vec::new(),
        exceptions: Vec::new(),
    };
    role(&target, &link);
}

/// A peer in another process. It dereferences to the link to it, and dropping it kills it.
///
/// Signals go to its process group, and so reach it under a wrapper that forks.
#[derive(Debug)]
pub struct Process {
    link: Link,
    /// `None` once reaped, when its id may be another's.
    child: Option<Child>,
}

impl Process {
    /// The id of the process, or of its wrapper.
    pub fn id(&self) -> u32 {
        self.child.as_ref().expect("the process is there").id()
    }

    /// Ends it with `SIGKILL`.
    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            let _ = kill_process_group(Pid::from_child(&child), Signal::KILL);
            let _ = child.wait();
        }
    }

    /// Stops it with `SIGSTOP`, and waits until it has.
    pub fn pause(&self) {
        kill_process_group(self.pid(), Signal::STOP).unwrap();
        waitid(WaitId::Pid(self.pid()), WaitIdOptions::STOPPED).unwrap();
    }

    /// Lets it run again.
    pub fn resume(&self) {
        kill_process_group(self.pid(), Signal::CONT).unwrap();
    }

    /// Progresses `parties` until it exits, and asserts that its role succeeded.
    #[track_caller]
    pub fn join(mut self, parties: &impl Progress) {
        let child = self.child.as_mut().expect("the process is there");
        let status = parties.wait_for(|| child.try_wait().unwrap());
        self.child = None;
        assert!(status.success(), "the peer ended with {status}");
    }

    fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().expect("the process is there"))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.kill();
    }
}

impl Deref for Process {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}

/// A peer on another thread. It dereferences to the link to it.
#[derive(Debug)]
pub struct Thread {
    link: Link,
    handle: JoinHandle<()>,
}

impl Thread {
    /// Progresses `parties` until it ends, and asserts that its role succeeded.
    #[track_caller]
    pub fn join(self, parties: &impl Progress) {
        parties.wait_until(|| self.handle.is_finished());
        assert!(self.handle.join().is_ok(), "the peer panicked");
    }
}

impl Deref for Thread {
    type Target = Link;

    fn deref(&self) -> &Link {
        &self.link
    }
}
