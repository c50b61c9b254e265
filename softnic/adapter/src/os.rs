//! The few system calls that the standard library lacks. Constants are those of Linux on x86-64
//! and AArch64.

#![allow(unsafe_code)]

use std::ffi::{c_long, c_ulong, c_void};
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::ptr::{null, null_mut};
use std::time::Duration;

pub(crate) type Errno = i32;

pub(crate) const EIO: Errno = 5;
pub(crate) const EBADF: Errno = 9;
pub(crate) const ENOMEM: Errno = 12;
pub(crate) const EFAULT: Errno = 14;
pub(crate) const EBUSY: Errno = 16;
pub(crate) const EINVAL: Errno = 22;
pub(crate) const ENODATA: Errno = 61;
pub(crate) const EOPNOTSUPP: Errno = 95;
pub(crate) const EHOSTUNREACH: Errno = 113;

pub(crate) fn errno_of(error: io::Error) -> Errno {
    error.raw_os_error().unwrap_or(EIO)
}

type SignalSet = [u64; 16];

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> i32;
    safe fn eventfd(initial: u32, flags: i32) -> RawFd;
    safe fn geteuid() -> u32;
    safe fn getpagesize() -> i32;
    safe fn pthread_atfork(
        before: extern "C" fn(),
        in_parent: extern "C" fn(),
        in_child: extern "C" fn(),
    ) -> i32;
    fn ppoll(
        fds: *mut PollFd,
        count: c_ulong,
        timeout: *const [i64; 2],
        mask: *const SignalSet,
    ) -> i32;
    fn getsockopt(fd: RawFd, level: i32, name: i32, value: *mut c_void, len: *mut u32) -> i32;
    fn msync(address: *mut c_void, len: usize, flags: i32) -> i32;
    fn madvise(address: *mut c_void, len: usize, advice: i32) -> i32;
    fn pthread_sigmask(how: i32, set: *const SignalSet, old: *mut SignalSet) -> i32;
    pub(crate) fn syscall(number: c_long, ...) -> c_long;
    fn process_vm_readv(
        pid: i32,
        local: *const [usize; 2],
        local_count: c_ulong,
        remote: *const [usize; 2],
        remote_count: c_ulong,
        flags: c_ulong,
    ) -> isize;
    pub(crate) fn mmap(
        at: *mut c_void,
        len: usize,
        rights: i32,
        flags: i32,
        fd: RawFd,
        offset: i64,
    ) -> *mut c_void;
    pub(crate) fn munmap(at: *mut c_void, len: usize) -> i32;
    pub(crate) fn close(fd: RawFd) -> i32;
}

/// An event descriptor from which each read takes one.
pub(crate) fn semaphore() -> Result<File, Errno> {
    const EFD_SEMAPHORE_CLOEXEC: i32 = 0x8_0001;
    match eventfd(0, EFD_SEMAPHORE_CLOEXEC) {
        -1 => Err(errno_of(io::Error::last_os_error())),
        // SAFETY: the descriptor is new, so nothing else owns it.
        fd => Ok(unsafe { File::from_raw_fd(fd) }),
    }
}

/// C's `pollfd`.
#[repr(C)]
#[derive(Debug)]
pub(crate) struct PollFd {
    fd: RawFd,
    wanted: i16,
    ready: i16,
}

impl PollFd {
    const IN: i16 = 1;
    const OUT: i16 = 4;

    /// Waits for input, and for room too if `writing`. A negative descriptor is ignored.
    pub(crate) fn new(fd: RawFd, writing: bool) -> Self {
        Self {
            fd,
            wanted: Self::IN | if writing { Self::OUT } else { 0 },
            ready: 0,
        }
    }

    /// Whether a read would return at once, with data, the end or an error.
    pub(crate) fn is_readable(&self) -> bool {
        self.ready & !Self::OUT != 0
    }
}

/// Waits for a descriptor or the timeout. An interruption counts as a timeout.
pub(crate) fn poll(poll_fds: &mut [PollFd], timeout: Duration) {
    let timeout = [timeout.as_secs() as i64, timeout.subsec_nanos().into()];
    // SAFETY: the pointer and count describe the slice.
    unsafe {
        ppoll(
            poll_fds.as_mut_ptr(),
            poll_fds.len() as c_ulong,
            &timeout,
            null(),
        )
    };
}

/// Whether the other end runs as this process's user.
pub(crate) fn is_same_user(stream: &UnixStream) -> bool {
    const SOL_SOCKET: i32 = 1;
    const SO_PEERCRED: i32 = 17;
    let (mut pid_uid_gid, mut len) = ([0u32; 3], 12);
    let value = pid_uid_gid.as_mut_ptr().cast();
    // SAFETY: `value` has room for `len` bytes.
    let status =
        unsafe { getsockopt(stream.as_raw_fd(), SOL_SOCKET, SO_PEERCRED, value, &mut len) };
    status == 0 && pid_uid_gid[1] == geteuid()
}

/// Whether the kernel would pin this range: all of it is mapped, and its start allows writing if
/// that is wanted. Touching every page, as pinning does, would make large pools slow to open.
pub(crate) fn could_pin(start: usize, len: usize, writable: bool) -> bool {
    const MS_ASYNC: i32 = 1;
    const MADV_POPULATE_READ: i32 = 22;
    const MADV_POPULATE_WRITE: i32 = 23;
    let Some(end) = start.checked_add(len) else {
        return false;
    };
    let first_page = start & !(getpagesize() as usize - 1);
    let page = std::ptr::with_exposed_provenance_mut(first_page);
    // SAFETY: none of these calls changes what any address holds.
    unsafe {
        // A kernel that knows neither advice refuses both.
        let read_only = || {
            madvise(page, 1, MADV_POPULATE_WRITE) != 0 && madvise(page, 1, MADV_POPULATE_READ) == 0
        };
        msync(page, end - first_page, MS_ASYNC) == 0 && !(writable && read_only())
    }
}

/// Has the kernel copy within this process, as far as both ranges are mapped for that. Returns how
/// many bytes it copied, or `None` where a sandbox forbids the call.
///
/// # Safety
/// Whatever is mapped at `to` may be written.
pub(crate) unsafe fn checked_copy(from: *const u8, to: *mut u8, len: usize) -> Option<usize> {
    let (from, to) = (
        [from.expose_provenance(), len],
        [to.expose_provenance(), len],
    );
    // SAFETY: each array is an `iovec`, and the caller vouches for the write.
    let copied = unsafe { process_vm_readv(std::process::id() as i32, &to, 1, &from, 1, 0) };
    let is_unmapped = || errno_of(io::Error::last_os_error()) == EFAULT;
    (copied.try_into().ok()).or_else(|| is_unmapped().then_some(0))
}

/// Runs `spawn` with signals blocked, so that its thread never takes one of the program's.
pub(crate) fn without_signals<T>(spawn: impl FnOnce() -> T) -> T {
    const SIG_SETMASK: i32 = 2;
    let mut old = [0; 16];
    // SAFETY: both sets have the size of a `sigset_t`.
    unsafe { pthread_sigmask(SIG_SETMASK, &[u64::MAX; 16], &mut old) };
    let result = spawn();
    // SAFETY: as above.
    unsafe { pthread_sigmask(SIG_SETMASK, &old, null_mut()) };
    result
}

/// Asks that this thread wake on time and ahead of threads that spin. Refusal only costs latency.
pub(crate) fn prefer_prompt_wakeups() {
    const X86: bool = cfg!(target_arch = "x86_64");
    const PRCTL: c_long = if X86 { 157 } else { 167 };
    const SCHED_SETATTR: c_long = if X86 { 314 } else { 274 };
    const SCHED_GETATTR: c_long = SCHED_SETATTR + 1;
    const PR_SET_TIMERSLACK: c_long = 29;
    const SLICE_FIELD: usize = 3;
    const THIS_THREAD: c_long = 0;
    if !X86 && !cfg!(target_arch = "aarch64") {
        return;
    }
    let mut attr = [0u64; 6];
    let (size, no_flags): (usize, c_long) = (size_of_val(&attr), 0);
    // SAFETY: `attr` has the size passed, that of the first version of `sched_attr`.
    unsafe {
        syscall(PRCTL, PR_SET_TIMERSLACK, 1000 as c_long);
        if syscall(
            SCHED_GETATTR,
            THIS_THREAD,
            attr.as_mut_ptr(),
            size,
            no_flags,
        ) == 0
        {
            attr[SLICE_FIELD] = 100_000;
            syscall(SCHED_SETATTR, THIS_THREAD, attr.as_ptr(), no_flags);
        }
    }
}

/// Registers handlers that run around every `fork`.
pub(crate) fn at_fork(before: extern "C" fn(), parent: extern "C" fn(), child: extern "C" fn()) {
    pthread_atfork(before, parent, child);
}

/// Registers a handler that runs at `exit`.
pub(crate) fn at_exit(handler: extern "C" fn()) {
    atexit(handler);
}
