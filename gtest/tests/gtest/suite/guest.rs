//! Being a guest in a process. Each case has a process to itself.
#![allow(unsafe_code)]

use std::{
    collections::BTreeSet,
    fs::{self, File},
    panic::{self, AssertUnwindSafe},
    thread,
};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};
use ucrux::uct::{Access, Capabilities, Error, Worker};
use ucrux_gtest::{Pair, Progress, Sleeping, Stream, Target, assert_stays_asleep, deadline};

use super::operation::Operation;

/// Uses a little of everything, and leaves the pair idle.
fn exercise(pair: &Pair) {
    let (stream, window) = (Stream::to(&pair.receiver, 0), pair.window(8));
    stream.send_many(pair, &pair.endpoint, 100);
    for operation in Operation::among(window.key.capabilities()) {
        operation
            .attempt(pair, window.key.at(0), &window.region)
            .unwrap();
    }
    pair.wait_until(|| stream.is_delivered() && pair.receiver.worker.arm().is_ok());
    pair.assert_healthy();
}

fn entries(directory: &str) -> BTreeSet<std::path::PathBuf> {
    fs::read_dir(directory)
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect()
}

/// Runs `child` in a forked copy of this process, which exits with 0 unless it panics.
pub(crate) fn fork(child: impl FnOnce()) -> Pid {
    // SAFETY: the harness's other thread only waits, so the child finds no lock held.
    let pid = unsafe { libc::fork() };
    if pid == 0 {
        die(panic::catch_unwind(AssertUnwindSafe(child)).is_err().into());
    }
    Pid::from_raw(pid).unwrap()
}

/// Ends the process as a crash would, with nothing closed in good order.
pub(crate) fn die(status: i32) -> ! {
    // SAFETY: it may be called at any time.
    unsafe { libc::_exit(status) }
}

pub(crate) fn no_thread_or_signal_handler(target: &Target) {
    target.isolated(|target, _| {
        let signals = || {
            let status = fs::read_to_string("/proc/thread-self/status").unwrap();
            let is_mask = |line: &&str| {
                ["SigBlk", "SigIgn", "SigCgt"]
                    .iter()
                    .any(|name| line.starts_with(name))
            };
            status
                .lines()
                .filter(is_mask)
                .map(str::to_owned)
                .collect::<Vec<_>>()
        };
        // The C library takes a signal of its own when the first thread starts.
        thread::spawn(|| {}).join().unwrap();
        let (signals_before, threads_before) = (signals(), entries("/proc/self/task"));
        let pair = target.pair();
        exercise(&pair);
        assert_eq!(signals(), signals_before);
        for task in entries("/proc/self/task").difference(&threads_before) {
            let name = fs::read_to_string(task.join("comm")).unwrap();
            assert!(name.contains("softnic"), "a thread appeared: {name}");
        }
    });
}

pub(crate) fn no_sigpipe(target: &Target) {
    target
        .require(Capabilities::INTER_PROCESS)
        .isolated(|target, _| {
            // SAFETY: it only restores the default, which Rust's runtime changed.
            unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
            let entity = target.entity();
            // A sleeper must be woken, which may take a write of its own.
            let mut peer = target.process(|target, link| {
                let entity = target.entity();
                let _endpoint = entity.connect_over(link);
                link.receive(&Sleeping(&entity.worker));
            });
            let (stream, endpoint) = (Stream::new(0), entity.connect_over(&peer));
            entity.settle();
            peer.kill();
            entity.wait_until(|| {
                let refusal = (0..100).find_map(|_| stream.send_large(&endpoint).err());
                refusal.is_some_and(|cause| cause != Error::NoResource)
            });
        });
}

pub(crate) fn leaks_no_descriptor(target: &Target) {
    target.isolated(|target, _| {
        // Libraries that are loaded once may keep theirs.
        exercise(&target.pair());
        let before = entries("/proc/self/fd").len();
        (0..3).for_each(|_| exercise(&target.pair()));
        ().wait_until(|| entries("/proc/self/fd").len() <= before);
    });
}

/// What has no name cannot be left behind by `SIGKILL`, or be hurt by a read-only `/dev/shm`.
pub(crate) fn shares_nothing_by_name(target: &Target) {
    target.isolated(|target, _| {
        let pair = target.pair();
        let _window = pair.window(8);
        exercise(&pair);
        for line in fs::read_to_string("/proc/self/maps").unwrap().lines() {
            let is_shared = line.split(' ').nth(1).is_some_and(|mode| mode == "rw-s");
            let is_file = line.contains(" /")
                && !line.ends_with("(deleted)")
                && !line.contains(" /dev/infiniband/");
            let is_named = is_file || line.contains("/SYSV") || line.contains("/dev/shm/");
            assert!(!(is_shared && is_named), "{line}");
        }
    });
}

pub(crate) fn descriptor_limit(target: &Target) {
    target.isolated(|target, _| {
        let pair = target.pair();
        let (stream, newcomer) = (
            Stream::to(&pair.receiver, 0),
            target.neighbour(&pair.receiver),
        );
        let _knocking = newcomer.connect(&pair.receiver);
        let limit = getrlimit(Resource::Nofile);
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(256),
                ..limit
            },
        )
        .unwrap();
        let hoard: Vec<_> = std::iter::from_fn(|| File::open("/dev/null").ok()).collect();

        let sender = &pair.sender;
        let errors = [
            Some(Worker::new(&sender.context).unwrap_err()),
            sender.worker.open_iface(&sender.md).err(),
            sender.md.allocate(8, Access::READ).err(),
        ];
        for error in errors.into_iter().flatten() {
            assert_eq!(error.kind(), Error::LimitReached, "{error}");
            assert!(error.to_string().contains("ulimit -n"), "{error}");
        }
        stream.send_many(&pair, &pair.endpoint, 1000);
        pair.wait_until(|| stream.is_delivered());
        assert_stays_asleep(&pair.receiver.worker);

        drop(hoard);
        let fresh = pair.another();
        stream.send_many(&fresh, &fresh.endpoint, 1);
        fresh.wait_until(|| stream.is_delivered());
    });
}

pub(crate) fn fork_spares_parent(target: &Target) {
    target.isolated(|target, _| {
        let pair = target.pair();
        let window = pair.window(8);
        exercise(&pair);
        let mut inherited = Some((pair, window));
        let child = fork(|| {
            let (_pair, window) = inherited.take().unwrap();
            window.region.revoke().unwrap();
            exercise(&target.pair());
        });
        let (pair, window) = inherited.unwrap();
        let (_, status) = pair.wait_for(|| waitpid(Some(child), WaitOptions::NOHANG).unwrap());
        assert_eq!(
            status.exit_status(),
            Some(0),
            "the child can use its own context"
        );
        pair.settle();
        exercise(&pair);
        exercise(&pair.another());
        for operation in Operation::among(window.key.capabilities()) {
            operation
                .attempt(&pair, window.key.at(0), &window.region)
                .unwrap();
        }
    });
}

pub(crate) fn fork_hides_no_death(target: &Target) {
    let entity = target.require(Capabilities::INTER_PROCESS).entity();
    let peer = target.process(|target, link| {
        let entity = target.entity();
        let _endpoint = entity.connect_over(link);
        // It outlasts the test's wait, and is killed with its process group.
        fork(|| thread::sleep(2 * deadline()));
        die(1);
    });
    let endpoint = entity.connect_over(&peer);
    Sleeping(&entity.worker).wait_until(|| !entity.failures.is_empty());
    assert!(!endpoint.state().is_alive());
}
