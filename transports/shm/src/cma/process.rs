//! A process of this host, and the kernel's copies from and to its memory.
#![allow(unsafe_code)]

use std::{io, os::fd::OwnedFd, sync::Arc};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, getpid},
};

/// Some bytes here, and the address of as many in the other process.
pub(super) type Piece = (*mut [u8], u64);

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

#[derive(Clone, Debug)]
pub(crate) struct Process {
    pid: Pid,
    /// `None` for this process.
    pidfd: Option<Arc<OwnedFd>>,
}

impl Process {
    pub(crate) fn current() -> Self {
        let (pid, pidfd) = (getpid(), None);
        Self { pid, pidfd }
    }

    /// The process that has the id `pid` in this namespace, and to which `pidfd` refers.
    pub(crate) fn new(pid: u32, pidfd: Arc<OwnedFd>) -> Option<Self> {
        let (pid, pidfd) = (Pid::from_raw(pid.try_into().ok()?)?, Some(pidfd));
        Some(Self { pid, pidfd })
    }

    pub(super) fn is_current(&self) -> bool {
        self.pidfd.is_none()
    }

    pub(super) fn has_exited(&self) -> bool {
        self.pidfd.as_ref().is_some_and(|pidfd| {
            let mut watched = [PollFd::new(pidfd, PollFlags::IN)];
            poll(&mut watched, Some(&Timespec::default())) == Ok(1)
        })
    }

    /// Reads the pieces in order, up to the first fault.
    ///
    /// # Safety
    ///
    /// The local bytes must be writable, with no reference to them in use.
    pub(super) unsafe fn read<const N: usize>(&self, pieces: [Piece; N]) -> io::Result<()> {
        // SAFETY: the caller vouches for the local bytes.
        unsafe { self.copy(libc::process_vm_readv, pieces) }
    }

    /// Writes the pieces in order, up to the first fault.
    ///
    /// # Safety
    ///
    /// The other process must have lent the bytes, since it may be this very one.
    pub(super) unsafe fn write<const N: usize>(&self, pieces: [Piece; N]) -> io::Result<()> {
        // SAFETY: the kernel only reads the local bytes, and the caller vouches for the others.
        unsafe { self.copy(libc::process_vm_writev, pieces) }
    }

    unsafe fn copy<const N: usize>(&self, call: Call, pieces: [Piece; N]) -> io::Result<()> {
        let iovec = |iov_base, iov_len| libc::iovec { iov_base, iov_len };
        let near = pieces.map(|(near, _)| iovec(near.cast(), near.len()));
        let far = pieces.map(|(near, at)| iovec(at as usize as *mut _, near.len()));
        let (pid, count) = (self.pid.as_raw_pid(), N as libc::c_ulong);
        // SAFETY: both arrays have `count` entries, and the caller vouches for what they point at.
        let copied = unsafe { call(pid, near.as_ptr(), count, far.as_ptr(), count, 0) };
        match usize::try_from(copied) {
            Ok(len) if len == near.iter().map(|piece| piece.iov_len).sum() => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
