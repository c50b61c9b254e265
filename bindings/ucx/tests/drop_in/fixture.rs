//! Runs commands on the library, and proves that they did.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use ucrux_testkit::job::{self, Transport};

const ANNOUNCEMENT: &str = "is in use in place of UCX";

pub(crate) fn scratch() -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("ucx");
    fs::create_dir_all(&directory).unwrap();
    directory
}

pub(crate) fn program_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/drop_in/programs")
        .join(name)
}

/// The library that Cargo built for this test.
pub(crate) fn library() -> PathBuf {
    env::current_exe().unwrap().with_file_name("libucp.so")
}

/// [`job::isolated`], with the library preloaded.
pub(crate) fn on_ucrux(transport: Transport) -> Option<Command> {
    let mut command = job::isolated(transport)?;
    command.env("LD_PRELOAD", library());
    Some(command)
}

/// [`job::isolated`], with the installed UCX.
pub(crate) fn on_ucx() -> Option<Command> {
    let mut command = job::isolated(job::SHM)?;
    command.env("UCX_NET_DEVICES", "lo");
    Some(command)
}

#[track_caller]
pub(crate) fn assert_processes_on_ucrux(log: &str, count: usize) {
    assert_eq!(log.matches(ANNOUNCEMENT).count(), count, "{log}");
}
