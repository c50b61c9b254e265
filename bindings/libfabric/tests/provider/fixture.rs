//! Runs commands over the provider.

use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
    sync::OnceLock,
};

use ucrux_testkit::job::{self, Transport};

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

pub(crate) fn program_file(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR"))
        .join("tests/provider/programs")
        .join(name)
}

/// [`job::isolated`], with this provider alone.
pub(crate) fn isolated(transport: Transport) -> Option<Command> {
    let mut command = job::isolated(transport)?;
    command
        .env("FI_PROVIDER_PATH", provider_path())
        .env("FI_PROVIDER", "ucrux");
    Some(command)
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
