//! What the tests of several crates share, and that needs none of them. Failures panic.

mod guest;
pub mod job;
pub mod mpi;
pub mod probe;

use std::{
    collections::BTreeSet,
    env,
    fmt::Display,
    io::{self, Write},
    path::Path,
    process::Command,
};

pub use guest::assert_loading_has_no_effect;

/// Says that a test lacks a device or program that CI must have. With `CI=true` it fails instead.
#[track_caller]
pub fn skip(reason: impl Display) {
    forbid_skip_in_ci(&reason);
    let test = std::thread::current();
    report_skip(test.name().unwrap_or("a test"), reason);
}

/// The first half of [`skip`].
#[track_caller]
pub fn forbid_skip_in_ci(reason: impl Display) {
    let in_ci = env::var_os("CI").is_some_and(|value| value == "true");
    assert!(!in_ci, "this may not be skipped when CI=true: {reason}");
}

/// The second half of [`skip`].
pub fn report_skip(test: &str, reason: impl Display) {
    // The harness would swallow `eprintln!`.
    let _ = io::stderr().write_all(format!("skipped {test}: {reason}\n").as_bytes());
}

/// Whether the system allows io_uring, by which softnic pins pages, and userfaultfd. A container may
/// refuse either.
#[allow(unsafe_code)]
pub fn check_pinning_and_watching() -> Result<(), String> {
    let is_allowed = |call, name| {
        // SAFETY: the arguments are invalid for both calls, so neither does anything.
        unsafe { libc::syscall(call, -1, 0) };
        let error = io::Error::last_os_error();
        match error.raw_os_error() {
            Some(libc::EINVAL | libc::EFAULT) => Ok(()),
            _ => Err(format!("this test needs {name}: {error}")),
        }
    };
    is_allowed(libc::SYS_io_uring_setup, "io_uring")?;
    is_allowed(libc::SYS_userfaultfd, "userfaultfd")
}

/// Whether softnic's `pin` can hold any number of pages. The kernel charges them to the user, so
/// tests that run side by side would otherwise use up each other's limit.
pub fn can_pin_freely() -> bool {
    const CAP_IPC_LOCK: u64 = 1 << 14;
    let field = |file: &str, name: &str| {
        let text = std::fs::read_to_string(format!("/proc/self/{file}")).ok()?;
        let rest = text.lines().find_map(|line| line.strip_prefix(name))?;
        Some(rest.split_whitespace().collect::<Vec<_>>().join(" "))
    };
    let is_unlimited =
        field("limits", "Max locked memory").is_some_and(|it| it.starts_with("unlimited"));
    let capabilities = field("status", "CapEff:").and_then(|it| u64::from_str_radix(&it, 16).ok());
    // A capability counts only in the first user namespace.
    let is_exempt = capabilities.is_some_and(|it| it & CAP_IPC_LOCK != 0)
        && field("uid_map", "").as_deref() == Some("0 0 4294967295");
    (is_unlimited || is_exempt) && check_pinning_and_watching().is_ok()
}

/// Runs `command`, which must succeed, and returns what it printed.
#[track_caller]
pub fn output(command: &mut Command) -> String {
    let output = command.output();
    let output = output.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    let (status, errors) = (output.status, String::from_utf8_lossy(&output.stderr));
    assert!(status.success(), "{command:?}: {status}\n{errors}");
    String::from_utf8(output.stdout).expect("the output is text")
}

/// Asserts that an executable or shared library needs only the system's C runtime, and so no
/// library of RDMA, CUDA or libfabric.
#[track_caller]
pub fn assert_needs_only_the_c_runtime(artefact: impl AsRef<Path>) {
    const RUNTIME: [&str; 7] = [
        "ld-linux",
        "libc.so",
        "libdl.so",
        "libgcc_s.so",
        "libm.so",
        "libpthread.so",
        "librt.so",
    ];
    let table = output(Command::new("readelf").arg("-d").arg(artefact.as_ref()));
    let needed: Vec<_> = (table.lines().filter(|line| line.contains("(NEEDED)")))
        .filter_map(|line| line.split(['[', ']']).nth(1))
        .collect();
    assert!(needed.contains(&"libc.so.6"), "{table}");
    for library in needed {
        let is_runtime = RUNTIME.iter().any(|name| library.starts_with(name));
        assert!(is_runtime, "{:?} needs {library}", artefact.as_ref());
    }
}

/// Asserts that `current` has exactly the lines of a list of promises, in any order. The list may
/// have comments, which start with `#` and a space.
#[track_caller]
pub fn assert_promises_kept(list: impl AsRef<Path>, current: impl IntoIterator<Item = String>) {
    let list = list.as_ref();
    let text = std::fs::read_to_string(list).unwrap_or_else(|error| panic!("{list:?}: {error}"));
    let promised = (text.lines()).filter(|line| !line.is_empty() && !line.starts_with("# "));
    let promised: BTreeSet<_> = promised.map(String::from).collect();
    let current = BTreeSet::from_iter(current);
    let only_in = |one: &BTreeSet<String>, other| -> String {
        one.difference(other).flat_map(|it| [it, "\n"]).collect()
    };
    let (broken, new) = (only_in(&promised, &current), only_in(&current, &promised));
    assert!(broken.is_empty(), "{list:?} promises these:\n{broken}");
    assert!(new.is_empty(), "add these to {list:?}:\n{new}");
}
