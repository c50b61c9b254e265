//! Builds C programs, and runs commands over the provider in a network namespace of their own.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::{Command, Stdio},
    sync::OnceLock,
};

use ucrux_testkit::skip;

/// The settings that make peers use one transport.
#[derive(Clone, Copy)]
pub(crate) struct Transport {
    pub(crate) name: &'static str,
    tls: &'static str,
    devices: &'static str,
}

/// With the default `TLS`, as users run it: peers meet over TCP and move to shared memory.
pub(crate) const SHM: Transport = Transport {
    name: "shm",
    tls: "all",
    devices: "lo",
};
pub(crate) const TCP: Transport = Transport {
    name: "tcp",
    tls: "self,tcp,cuda_copy",
    devices: "lo",
};
pub(crate) const DC: Transport = Transport {
    name: "dc_mlx5",
    tls: "self,dc_mlx5",
    devices: "softnic0:1",
};

pub(crate) fn scratch(name: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).join(name)
}

/// The library that Cargo built for this test.
pub(crate) fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libucrux_fi.so")
}

/// A directory that holds only the library.
fn provider_path() -> &'static Path {
    static PATH: OnceLock<PathBuf> = OnceLock::new();
    PATH.get_or_init(|| {
        let directory = scratch("provider");
        let _ = fs::remove_dir_all(&directory);
        fs::create_dir_all(&directory).unwrap();
        symlink(library(), directory.join("libucrux_fi.so")).unwrap();
        directory
    })
}

/// Whether the shell command `check` succeeds. If not, the test is skipped for want of `what`.
pub(crate) fn has(check: &str, what: &str) -> bool {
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

/// Compiles the named files of `programs/` into the executable `name`.
pub(crate) fn compile(
    mut command: Command,
    name: &str,
    sources: &[&str],
    libraries: &[&str],
) -> PathBuf {
    let directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/provider/programs");
    let executable = scratch(name);
    command
        .args(["-Wall", "-Wextra", "-Werror", "-o"])
        .arg(&executable);
    command
        .args(sources.iter().map(|it| directory.join(it)))
        .args(libraries);
    output_of(&mut command);
    executable
}

/// A bounded command that sees only a loopback interface. `None` if the test is to be skipped.
pub(crate) fn isolated(transport: Transport) -> Option<Command> {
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
        .env("FI_PROVIDER_PATH", provider_path())
        .env("FI_PROVIDER", "ucrux")
        // Debian's libfabric links libinfinipath, which would hide a crash's signal and leave a
        // `.btr` file in the working directory.
        .env("IPATH_NO_BACKTRACE", "1")
        .env("UCRUX_TLS", transport.tls)
        .env("UCRUX_NET_DEVICES", transport.devices)
        .env("UCRUX_LOG_LEVEL", "info");
    usable.then_some(command)
}

/// What `command` printed on both streams. It must succeed.
pub(crate) fn output_of(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success(),
        "{command:?}: {}\n{text}",
        output.status
    );
    text
}

/// Asserts that the log shows at least `count` connections on `transport`, and none on another.
pub(crate) fn assert_carried(log: &str, transport: Transport, count: usize) {
    let paths = log.split("messages to a peer take ").skip(1);
    let used = paths.filter_map(|it| Some(it.split_once('/')?.0));
    let used: Vec<_> = used.filter(|&it| it != "self").collect();
    let as_expected = used.len() >= count && used.iter().all(|&it| it == transport.name);
    assert!(
        as_expected,
        "expected {count} connections on {}:\n{log}",
        transport.name
    );
}
