//! What containers and sandboxes take away.
#![allow(unsafe_code)]

use std::{env, fs, os::unix::net::UnixListener, process};

use ucrux::uct::{Address, Error};
use ucrux_gtest::{Progress, Stream, Target};

use super::assert_serves;

/// Its own user, pid, IPC and mount namespaces, and a `/dev/shm` that is empty and read-only.
pub(super) const CONTAINER: &[&str] = &[
    "unshare",
    "-Urpifm",
    "sh",
    "-c",
    r#"mount -t tmpfs -o ro none /dev/shm && exec "$0" "$@""#,
];
const SO_PEERPIDFD: u32 = 77;
const OWN_NETWORK: &[&str] = &["unshare", "-Urpifn"];

pub(super) fn other_network_namespace_is_explained(target: &Target) {
    let entity = target.entity();
    let peer = target.peers_under(OWN_NETWORK).process(|target, link| {
        let entity = target.entity();
        link.send(entity.iface.address().as_bytes());
        link.meet(&entity);
    });
    let address = Address::from_bytes(&peer.receive(&entity)).unwrap();
    let error = entity.iface.check_reachable(&address).unwrap_err();
    assert_eq!(error.kind(), Error::Unreachable);
    assert!(error.to_string().contains("SHM_SOCKET_DIR"), "{error}");
    assert_eq!(entity.iface.connect(&address).unwrap_err(), error);
    peer.meet(&entity);
    peer.join(&entity);
}

pub(super) fn socket_directory_joins_namespaces(target: &Target) {
    let directory = env::temp_dir().join(format!("ucrux-shm-test-{}", process::id()));
    fs::create_dir(&directory).unwrap();
    let sockets = || fs::read_dir(&directory).unwrap().count();
    let target = target.with("SHM_SOCKET_DIR", directory.display());
    let entity = target.entity();
    let stream = Stream::to(&entity, 0);
    let mut peer = target.peers_under(OWN_NETWORK).process(|target, link| {
        let entity = target.entity();
        let endpoint = entity.connect_over(link);
        Stream::new(0).send_many(&entity, &endpoint, 1000);
        link.meet(&entity);
    });
    let _endpoint = entity.connect_over(&peer);
    entity.wait_until(|| stream.received() == 1000);
    peer.kill();
    entity.wait_until(|| entity.failures.len() == 1);

    // Opening an interface removes the dead peer's socket, and no live one.
    entity.wait_until(|| {
        drop(target.entity());
        sockets() == 1
    });
    assert_serves(&target, &entity);
    drop(entity);
    assert_eq!(sockets(), 0);
    fs::remove_dir(directory).unwrap();
}

/// On a shared file system, another kernel's live socket refuses calls as a dead one does.
pub(super) fn socket_directory_keeps_another_kernels_sockets(target: &Target) {
    let directory = env::temp_dir().join(format!("ucrux-kernels-{}", process::id()));
    fs::create_dir(&directory).unwrap();
    let target = target.with("SHM_SOCKET_DIR", directory.display());
    let entity = target.entity();
    let own = fs::read_dir(&directory).unwrap().next().unwrap().unwrap();
    let own = own.file_name().into_string().unwrap();
    let boot = u32::from_str_radix(own.split('-').nth(1).unwrap(), 16).unwrap();
    let files = [boot, !boot].map(|boot| directory.join(format!("ucrux-{boot:08x}-{:016x}", 1)));
    files
        .iter()
        .for_each(|file| drop(UnixListener::bind(file).unwrap()));
    entity.wait_until(|| {
        drop(target.entity());
        !files[0].exists()
    });
    assert!(files[1].exists());
    fs::remove_dir_all(directory).unwrap();
}

pub(super) fn forbidden_membarrier_is_a_named_fallback(target: &Target) {
    target.isolated(|target, _| {
        forbid(libc::SYS_membarrier);
        let entity = target.entity();
        assert!(entity.md.fallbacks()[0].contains("membarrier"));
        assert_eq!(entity.counter("fallbacks"), 1);
        assert_serves(target, &entity);

        let strict = target.with("STRICT", "y").context();
        let error = strict.open_md("shm", "memory").unwrap_err();
        assert!(error.to_string().contains("membarrier"), "{error}");
    });
}

/// As on a kernel before 5.3, or before 6.5 between pid namespaces.
pub(super) fn fork_hides_no_death_without_pidfd(target: &Target) {
    target.isolated(|target, _| {
        forbid(libc::SYS_pidfd_open);
        forbid_with(libc::SYS_getsockopt, Some(SO_PEERPIDFD));
        crate::suite::guest::fork_hides_no_death(target);
    });
}

/// Makes a system call fail with `EPERM` on this thread.
pub(super) fn forbid(call: libc::c_long) {
    forbid_with(call, None);
}

/// The same, if its third argument is `third`.
fn forbid_with(call: libc::c_long, third: Option<u32>) {
    const THIRD_ARGUMENT: u32 = 32;
    let (offset, value) = third.map_or((0, call as u32), |it| (THIRD_ARGUMENT, it));
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W};
    let step = |code: u32, k: u32, skip_if_not| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skip_if_not,
        k,
    };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, call as u32, 3),
        step(BPF_LD | BPF_W | BPF_ABS, offset, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, value, 1),
        step(
            BPF_RET | BPF_K,
            libc::SECCOMP_RET_ERRNO | libc::EPERM as u32,
            0,
        ),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog {
        len: filter.len() as u16,
        filter: filter.as_mut_ptr(),
    };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the program and its steps outlive the call, which copies them.
    let installed =
        unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(installed, 0);
}
