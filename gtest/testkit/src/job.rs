//! Builds C programs, and runs commands in a network namespace of their own.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use crate::skip;

/// The settings that make peers use one transport.
#[derive(Clone, Copy, Debug)]
pub struct Transport {
    /// The transport's name.
    pub name: &'static str,
    tls: &'static str,
    devices: &'static str,
}

/// With the default `TLS`, as users run it: peers meet over TCP and move to shared memory.
pub const SHM: Transport = Transport {
    name: "shm",
    tls: "all",
    devices: "lo",
};
/// TCP, also within a host.
pub const TCP: Transport = Transport {
    name: "tcp",
    tls: "self,tcp,cuda_copy",
    devices: "lo",
};
/// DC, on the software adapter.
pub const DC: Transport = Transport {
    name: "dc_mlx5",
    tls: "self,dc_mlx5",
    devices: "softnic0:1",
};

/// Whether the shell command `check` succeeds. If not, the test is skipped for want of `what`.
pub fn has(check: &str, what: &str) -> bool {
    let status = Command::new("sh")
        .args(["-c", check])
        .stdout(Stdio::null())
        .status();
    let is_there = status.is_ok_and(|it| it.success());
    if !is_there {
        skip(format_args!("this test needs {what}"));
    }
    is_there
}

/// Has `compiler` build `executable`, with warnings denied.
pub fn compile(mut compiler: Command, executable: &Path, sources: &[PathBuf], libraries: &[&str]) {
    compiler.args(["-Wall", "-Wextra", "-Werror", "-o"]);
    output_of(compiler.arg(executable).args(sources).args(libraries));
}

/// A bounded command that sees only a loopback interface. `None` if the test is to be skipped.
pub fn isolated(transport: Transport) -> Option<Command> {
    const IN_NAMESPACE: &str = r#"ip link set lo up && exec "$@""#;
    let usable = has(
        "unshare -Urn ip link set lo up",
        "iproute2 and user namespaces",
    );
    let mut command = Command::new("timeout");
    command
        .args([
            "-k",
            "5",
            "200",
            "unshare",
            "-Urn",
            "sh",
            "-c",
            IN_NAMESPACE,
            "sh",
        ])
        .stdin(Stdio::null())
        // Debian's libfabric and MPIs link libinfinipath, which would hide a crash's signal and leave a
        // `.btr` file in the working directory.
        .env("IPATH_NO_BACKTRACE", "1")
        .env("UCRUX_TLS", transport.tls)
        .env("UCRUX_NET_DEVICES", transport.devices)
        .env("UCRUX_LOG_LEVEL", "info");
    usable.then_some(command)
}

/// What `command` printed on both streams. It must succeed.
pub fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{text}",
        output.status
    );
    text
}
