//! A member's process, as the supervisor sees it.

use std::{
    env,
    os::unix::process::ExitStatusExt,
    process::{self, Command, Stdio},
    sync::mpsc::Sender,
    thread,
};

use rustix::process::{Pid, Signal, kill_process};

use crate::{
    Outcome, ensure,
    protocol::{self, Order, Report},
};

/// A member's number and its next report, or `None` once it has exited.
pub(crate) type Event = (u64, Option<Report>);

/// Dropping it kills it.
pub(crate) struct Child(process::Child);

impl Child {
    /// Starts member `id` with this program's own arguments. The environment overrides `settings`.
    pub(crate) fn start(
        id: u64,
        settings: &[(&str, &str)],
        events: Sender<Event>,
    ) -> Outcome<Self> {
        let mut command = Command::new(env::current_exe()?);
        command.args(env::args_os().skip(1));
        command.arg(format!("--member={id}"));
        for (name, value) in settings {
            let name = format!("UCRUX_{name}");
            command.env(&name, env::var_os(&name).unwrap_or(value.into()));
        }
        command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = Self(command.spawn()?);
        let reports = child.0.stdout.take().expect("it is piped");
        thread::spawn(move || {
            let mut reports = protocol::read(reports).map(Some).chain([None]);
            reports.try_for_each(|report| events.send((id, report)))
        });
        Ok(child)
    }

    /// A member that has exited misses the order, and its exit is an event.
    pub(crate) fn order(&self, order: &Order) {
        let _ = protocol::write(self.0.stdin.as_ref().expect("it is piped"), order);
    }

    pub(crate) fn signal(&self, signal: Signal) -> Outcome {
        Ok(kill_process(Pid::from_child(&self.0), signal)?)
    }

    /// Waits for an exit that was ordered or forced, and checks that it was no crash.
    pub(crate) fn reap(mut self) -> Outcome {
        let status = self.0.wait()?;
        let was_killed = status.signal() == Some(Signal::KILL.as_raw());
        ensure!(status.success() || was_killed, "a member had {status}");
        Ok(())
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
