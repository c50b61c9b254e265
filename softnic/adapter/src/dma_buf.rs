//! What stands for a dma-buf: a memory file, from its current position on.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Seek};
use std::mem::ManuallyDrop;
use std::os::fd::{FromRawFd, RawFd};
use std::ptr::{self, null_mut};

use crate::os::{EBADF, EINVAL, Errno, errno_of, mmap, munmap};

const PROT_READ_WRITE: i32 = 3;
const MAP_SHARED: i32 = 1;

/// The card's view of a dma-buf, which outlasts the descriptor.
#[derive(Debug)]
pub(crate) struct Attachment {
    pub(crate) start: usize,
    pub(crate) len: usize,
}

impl Attachment {
    /// Attaches the first `len` bytes.
    ///
    /// # Safety
    /// `descriptor` is negative or open.
    pub(crate) unsafe fn new(descriptor: RawFd, len: usize) -> Result<Self, Errno> {
        if descriptor < 0 {
            return Err(EBADF);
        }
        // SAFETY: it is open, and is not closed here.
        let mut file = ManuallyDrop::new(unsafe { File::from_raw_fd(descriptor) });
        let position = file.stream_position().map_err(errno_of)?;
        if position + len as u64 > file.metadata().map_err(errno_of)?.len() {
            return Err(EINVAL);
        }
        let (rights, from) = (PROT_READ_WRITE, position as i64);
        // SAFETY: the kernel picks the address.
        match unsafe { mmap(null_mut(), len, rights, MAP_SHARED, descriptor, from) } {
            failed if failed.addr() == usize::MAX => Err(errno_of(io::Error::last_os_error())),
            start => Ok(Self {
                start: start.expose_provenance(),
                len,
            }),
        }
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // SAFETY: the mapping is its own, and whatever uses it holds this.
        unsafe { munmap(ptr::with_exposed_provenance_mut(self.start), self.len) };
    }
}
