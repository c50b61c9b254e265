//! Copies between two processes' private memory, which either can stop for good.
//!
//! The kernel's cross-process copies take a process id and an address, and check nothing else. They
//! do work through their pieces in order and stop at the first fault. So each copy here also touches
//! the peer's door: a read after its bytes, and a write before them. Once the door is shut,
//! a late read is known to be void and a late write changes nothing. A write signs in and out within
//! its one system call, so a peer that is paused does not keep the owner waiting. The exception is a
//! write that meets the door in the instant that it is shut, and signs out with a second call.
#![allow(unsafe_code)]

mod door;
#[cfg(test)]
mod tests;

use std::{cell::Cell, io, os::fd::OwnedFd, ptr, sync::Arc, thread, time::Duration};

use door::{BEGUN, Door, ENDED, gate};
use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    process::{Pid, getpid},
};

use crate::SetupError;

/// A process of this host.
#[derive(Clone, Debug)]
pub struct Process {
    pid: Pid,
    /// `None` for this process.
    pidfd: Option<Arc<OwnedFd>>,
}

impl Process {
    /// The calling process.
    pub fn current() -> Self {
        let (pid, pidfd) = (getpid(), None);
        Self { pid, pidfd }
    }

    /// The process that has the id `pid` in this namespace, and to which `pidfd` refers.
    pub fn new(pid: u32, pidfd: Arc<OwnedFd>) -> Option<Self> {
        let (pid, pidfd) = (Pid::from_raw(pid.try_into().ok()?)?, Some(pidfd));
        Some(Self { pid, pidfd })
    }

    fn has_exited(&self) -> bool {
        self.pidfd.as_ref().is_some_and(|pidfd| {
            let mut watched = [PollFd::new(pidfd, PollFlags::IN)];
            poll(&mut watched, Some(&Timespec::default())) == Ok(1)
        })
    }
}

/// One end of a passage to another process. Both processes open one, and tell each other its
/// [`door`](Self::door) and the addresses to copy from or to.
///
/// Dropping it ends the peer's access. That waits for a write that the kernel is in the middle of.
#[derive(Debug)]
pub struct Passage {
    door: Door,
    peer: Process,
    peer_door: Cell<u64>,
    writes: Cell<u64>,
}

type Call = unsafe extern "C" fn(
    libc::pid_t,
    *const libc::iovec,
    libc::c_ulong,
    *const libc::iovec,
    libc::c_ulong,
    libc::c_ulong,
) -> isize;

impl Passage {
    /// The most bytes in one copy. It bounds the wait of a drop at the other end.
    pub const MAX_COPY: usize = 4 << 20;

    /// Opens this end.
    pub fn open(peer: Process) -> Result<Self, SetupError> {
        Ok(Self {
            door: Door::open()?,
            peer,
            peer_door: Cell::new(0),
            writes: Cell::new(0),
        })
    }

    /// What the other end needs for [`connect`](Self::connect).
    pub fn door(&self) -> u64 {
        self.door.address()
    }

    /// Takes the other end's door. It fails if the system does not let this process use it.
    pub fn connect(&self, door: u64) -> io::Result<()> {
        if self.peer_door.replace(door) == door && door != 0 {
            return Ok(());
        }
        self.knock().inspect_err(|_| self.peer_door.set(0))
    }

    fn knock(&self) -> io::Result<()> {
        // SAFETY: no byte is read.
        unsafe { self.read(0, ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 0)) }
    }

    /// Fills `into` from the peer's `address`. After an error, its bytes are unspecified.
    ///
    /// # Safety
    ///
    /// `into` must be writable, with no reference to it alive.
    pub unsafe fn read(&self, address: u64, into: *mut [u8]) -> io::Result<()> {
        let mut unused = 0u8;
        let pieces = [
            (into, address),
            (
                ptr::slice_from_raw_parts_mut(&raw mut unused, 1),
                self.at_peer_door(gate()),
            ),
        ];
        // SAFETY: the caller vouches for the one piece, and the other is ours.
        unsafe { self.copy(libc::process_vm_readv, pieces) }
    }

    /// Copies `from` to the peer's `address`. After an error, any part may have been written.
    ///
    /// # Safety
    ///
    /// The peer must have lent this many bytes at `address`, since it may be this very process.
    pub unsafe fn write(&self, from: *const [u8], address: u64) -> io::Result<()> {
        self.writes.update(|count| count + 1);
        let number = self.writes.get().to_ne_bytes();
        let number = ptr::from_ref(&number[..]).cast_mut();
        let [begun, gate, ended] = [BEGUN, gate(), ENDED].map(|at| (number, self.at_peer_door(at)));
        // SAFETY: the kernel only reads the local pieces, and the caller vouches for the peer's.
        unsafe {
            let pieces = [begun, gate, (from.cast_mut(), address), ended];
            self.copy(libc::process_vm_writev, pieces)
                .inspect_err(|_| drop(self.copy(libc::process_vm_writev, [ended])))
        }
    }

    fn at_peer_door(&self, offset: u64) -> u64 {
        self.peer_door.get().wrapping_add(offset)
    }

    /// # Safety
    ///
    /// As for [`read`](Self::read) or [`write`](Self::write), for each piece.
    unsafe fn copy<const N: usize>(
        &self,
        call: Call,
        pieces: [(*mut [u8], u64); N],
    ) -> io::Result<()> {
        if pieces.iter().any(|(near, _)| near.len() > Self::MAX_COPY) {
            return Err(io::ErrorKind::InvalidInput.into());
        }
        let iovec = |iov_base, iov_len| libc::iovec { iov_base, iov_len };
        let near = pieces.map(|(near, _)| iovec(near.cast(), near.len()));
        let far = pieces.map(|(near, at)| iovec(at as usize as *mut _, near.len()));
        let (pid, count) = (self.peer.pid.as_raw_pid(), N as libc::c_ulong);
        // SAFETY: both arrays have `count` entries, and the caller vouches for what they point at.
        let copied = unsafe { call(pid, near.as_ptr(), count, far.as_ptr(), count, 0) };
        match usize::try_from(copied) {
            Ok(len) if len == near.iter().map(|piece| piece.iov_len).sum() => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }

    /// Whether a copy failed for its addresses, or for a shut door. Other failures would recur.
    pub fn is_bad_address(error: &io::Error) -> bool {
        error.raw_os_error() == Some(libc::EFAULT)
    }

    /// Whether the other end is gone from a process that lives on, as after `exec`.
    fn was_left(&self) -> bool {
        self.peer_door.get() != 0 && self.knock().is_err_and(|it| Self::is_bad_address(&it))
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        if self.door.is_inherited() {
            return;
        }
        let last = self.door.shut();
        while self.door.is_in_use_by(last) && !self.peer.has_exited() && !self.was_left() {
            thread::sleep(Duration::from_micros(50));
        }
    }
}
