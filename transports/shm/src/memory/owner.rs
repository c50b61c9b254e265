//! Naming the sender that holds a cell or a ring, so that the receiver can take it back from a dead one.
#![allow(unsafe_code)]

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use ucrux_ucs::sys::ProcessWatch;

use super::proc_link;

const PROCESS: u64 = 1;
const LOCK: u64 = 2;

/// A kind in the high half, over a number. It is never zero.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Owner(pub(crate) u64);

impl Owner {
    /// One whose death nothing reveals.
    pub(crate) const UNKNOWN: Self = Self(u64::MAX);

    /// This process, for a receiver in the same pid namespace.
    pub(crate) fn this_process() -> Self {
        Self(PROCESS << 32 | u64::from(std::process::id()))
    }

    /// For a sender whose process the receiver cannot name: `segment` opened anew, with a lock on the
    /// byte at `offset`. The sender's mapping keeps that lock until it is gone, with no descriptor.
    pub(crate) fn by_lock(segment: BorrowedFd<'_>, offset: u32) -> Option<(Self, OwnedFd)> {
        let file = proc_link::reopen(segment).ok()?;
        lock(file.as_fd(), libc::F_OFD_SETLK, offset)?;
        Some((Self(LOCK << 32 | u64::from(offset)), file))
    }

    /// Whether it can no longer write to `segment`.
    pub(crate) fn is_gone(self, segment: BorrowedFd<'_>) -> bool {
        match (self.0 >> 32, self.0 as u32) {
            (PROCESS, pid) => ProcessWatch::watch(pid.into()).is_some_and(|it| !it.is_running()),
            (LOCK, offset) => lock(segment, libc::F_OFD_GETLK, offset) == Some(libc::F_UNLCK),
            _ => false,
        }
    }
}

/// Sets or tests a write lock on one byte, and gives the type of lock that the kernel answers with.
fn lock(file: BorrowedFd<'_>, command: libc::c_int, offset: u32) -> Option<libc::c_int> {
    let mut lock = libc::flock {
        l_type: libc::F_WRLCK as _,
        l_whence: libc::SEEK_SET as _,
        l_start: offset.into(),
        l_len: 1,
        l_pid: 0,
    };
    // SAFETY: both commands take a `flock`, and touch nothing else.
    let status = unsafe { libc::fcntl(file.as_raw_fd(), command, &mut lock) };
    (status == 0).then_some(lock.l_type.into())
}
