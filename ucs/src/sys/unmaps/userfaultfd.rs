//! The system calls of userfaultfd, as far as events about unmapping need them.
//!
//! Ranges are registered for write protection, and no page is ever protected, so no fault arrives.
#![allow(unsafe_code)]

use std::{
    ops::Range,
    os::fd::{AsFd, AsRawFd},
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::{Errno, Result},
    mm::{UserfaultfdFlags, userfaultfd},
};

use crate::sys::Descriptor;

const API_VERSION: u64 = 0xaa;
/// With this flag it needs no privilege.
const USER_MODE_ONLY: UserfaultfdFlags = UserfaultfdFlags::from_bits_retain(1);
const FEATURE_EVENT_REMAP: u64 = 1 << 2;
const FEATURE_EVENT_REMOVE: u64 = 1 << 3;
const FEATURE_EVENT_UNMAP: u64 = 1 << 6;
const MODE_WRITE_PROTECT: u64 = 1 << 1;
const EVENT_REMAP: u8 = 0x14;

const IOCTL_REGISTER: libc::Ioctl = libc::_IOWR::<[u64; 4]>(API_VERSION as u32, 0);
const IOCTL_UNREGISTER: libc::Ioctl = libc::_IOR::<[u64; 2]>(API_VERSION as u32, 1);
const IOCTL_CONTINUE: libc::Ioctl = libc::_IOWR::<[u64; 4]>(API_VERSION as u32, 7);
const IOCTL_API: libc::Ioctl = libc::_IOWR::<[u64; 3]>(API_VERSION as u32, 0x3f);

/// What the kernel says of some pages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// They lie in one registered area, and every event so far has been read.
    Registered,
    /// Some thread is unmapping a registered range, and its event may be unread.
    Changing,
    Unregistered,
}

/// A thread that unmaps, moves or discards a registered range waits until its event is read.
#[derive(Debug)]
pub(super) struct Userfaultfd(Descriptor);

impl Userfaultfd {
    pub(super) fn open() -> Result<Self> {
        let flags = UserfaultfdFlags::CLOEXEC | UserfaultfdFlags::NONBLOCK | USER_MODE_ONLY;
        // SAFETY: no method of this type changes the contents of any memory.
        let opened = Self(Descriptor::open(|| unsafe { userfaultfd(flags) })?);
        let features = FEATURE_EVENT_REMAP | FEATURE_EVENT_REMOVE | FEATURE_EVENT_UNMAP;
        opened.control(IOCTL_API, [API_VERSION, features])?;
        Ok(opened)
    }

    /// It does nothing to what is registered here already, and refuses what is registered elsewhere.
    pub(super) fn register(&self, pages: &Range<usize>) -> Result<()> {
        let [start, len] = words(pages);
        self.control(IOCTL_REGISTER, [start, len, MODE_WRITE_PROTECT])
    }

    pub(super) fn unregister(&self, pages: &Range<usize>) -> Result<()> {
        self.control(IOCTL_UNREGISTER, words(pages))
    }

    /// Asks by a request that is for shared memory. The kernel refuses it for anonymous memory only
    /// after it has checked the rest, and before it looks at any page.
    pub(super) fn status(&self, pages: &Range<usize>) -> Status {
        match self.control(IOCTL_CONTINUE, words(pages)) {
            Err(Errno::INVAL) => Status::Registered,
            Err(Errno::AGAIN) => Status::Changing,
            _ => Status::Unregistered,
        }
    }

    /// Waits until there is an event, or something is wrong.
    pub(super) fn wait(&self) {
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], None);
    }

    /// The range of the next event, or `AGAIN`.
    pub(super) fn read(&self) -> Result<Range<usize>> {
        let mut event = [0u8; 32];
        rustix::io::read(&self.0, &mut event)?;
        let word = |index: usize| u64::from_ne_bytes(event.as_chunks().0[index]) as usize;
        Ok(match event[0] {
            // The old address, the new one, and the length.
            EVENT_REMAP => word(1)..word(1) + word(3),
            _ => word(1)..word(2),
        })
    }

    /// `start` is the start of the request's structure, and the rest of that is zero.
    fn control<const LEN: usize>(&self, request: libc::Ioctl, start: [u64; LEN]) -> Result<()> {
        let mut argument = [0; 4];
        argument[..LEN].copy_from_slice(&start);
        // SAFETY: no request of this module has a longer structure.
        match unsafe { libc::ioctl(self.0.as_fd().as_raw_fd(), request, argument.as_mut_ptr()) } {
            0 => Ok(()),
            _ => Err(Errno::from_io_error(&std::io::Error::last_os_error()).unwrap_or(Errno::IO)),
        }
    }
}

fn words(pages: &Range<usize>) -> [u64; 2] {
    [pages.start as u64, pages.len() as u64]
}
