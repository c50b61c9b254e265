//! Starting the command, and judging how it ended.

use std::{
    env, fs,
    io::{BufRead, BufReader, Read},
    path::PathBuf,
    process::{self, Child, ChildStdout, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use serde_json::Value;

pub(crate) const UCRUX: &str = env!("CARGO_BIN_EXE_ucrux");
pub(crate) const HOST: &str = "127.0.0.1";

/// `program`, with none of the settings of whoever runs the tests.
pub(crate) fn command(program: &str, args: &str) -> Command {
    let mut command = Command::new(program);
    command.args(args.split_whitespace()).env_clear();
    for kept in ["PATH", "ASAN_OPTIONS"] {
        command.envs(env::var_os(kept).map(|value| (kept, value)));
    }
    command
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    command
}

pub(crate) fn ucrux(args: &str) -> Command {
    command(UCRUX, args)
}

/// Runs a command that prints less than a pipe holds.
pub(crate) fn run(command: &mut Command) -> Ended {
    Running::start(command).finish()
}

/// A path for a test's own file.
pub(crate) fn scratch(name: &str) -> PathBuf {
    let path = format!("{}/{}-{name}", env!("CARGO_TARGET_TMPDIR"), process::id());
    let _ = fs::remove_file(&path);
    path.into()
}

pub(crate) fn wait_until(what: &str, mut is_done: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(120);
    while !is_done() {
        assert!(Instant::now() < deadline, "waited in vain for {what}");
        thread::sleep(Duration::from_millis(2));
    }
}

/// A process, which is killed if the test ends first.
pub(crate) struct Running {
    pub(crate) child: Child,
    stdout: Option<BufReader<ChildStdout>>,
    name: String,
}

impl Running {
    pub(crate) fn start(command: &mut Command) -> Self {
        let mut child = command.spawn().unwrap();
        let stdout = child.stdout.take().map(BufReader::new);
        let name = format!("{command:?}");
        Self {
            child,
            stdout,
            name,
        }
    }

    /// Starts `ucrux perf` or `ucrux check` as a server, and gives its port.
    pub(crate) fn server(command: &mut Command) -> (Self, u16) {
        let mut server = Self::start(command.args(["--listen", HOST, "-p", "0"]));
        let port = server.line().rsplit(':').next().unwrap().trim().parse();
        (server, port.unwrap())
    }

    pub(crate) fn line(&mut self) -> String {
        let mut line = String::new();
        self.stdout.as_mut().unwrap().read_line(&mut line).unwrap();
        line
    }

    pub(crate) fn finish(mut self) -> Ended {
        wait_until(&self.name, || self.child.try_wait().unwrap().is_some());
        let (mut stdout, mut stderr) = (String::new(), String::new());
        if let Some(pipe) = &mut self.stdout {
            pipe.read_to_string(&mut stdout).unwrap();
        }
        if let Some(pipe) = &mut self.child.stderr {
            pipe.read_to_string(&mut stderr).unwrap();
        }
        let (status, name) = (self.child.wait().unwrap().code(), self.name.clone());
        Ended {
            status,
            stdout,
            stderr,
            name,
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub(crate) struct Ended {
    pub(crate) status: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    name: String,
}

impl Ended {
    /// Asserts success with nothing on standard error, and gives the output.
    #[track_caller]
    pub(crate) fn succeeded(self) -> String {
        assert_eq!((self.status, &*self.stderr), (Some(0), ""), "{}", self.name);
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> Value {
        serde_json::from_str(&self.succeeded()).unwrap()
    }

    /// Asserts `status`, and one error message that contains `words`.
    #[track_caller]
    pub(crate) fn failed(&self, status: i32, words: &str) {
        let errors: Vec<_> = self
            .stderr
            .lines()
            .filter(|l| l.starts_with("error: "))
            .collect();
        let is_expected = matches!(errors[..], [error] if error.contains(words));
        assert!(
            is_expected,
            "{}: no {words:?} in {}",
            self.name, self.stderr
        );
        assert_eq!(self.status, Some(status), "{}: {}", self.name, self.stderr);
    }
}
