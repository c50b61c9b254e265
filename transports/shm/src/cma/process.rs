//! The kernel's copies from and to the memory of a process of this host.
#![allow(unsafe_code)]

use std::io;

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

pub(super) struct Process {
    pid: u32,
    /// The two sides of the last copy, kept for their room.
    near: Vec<libc::iovec>,
    far: Vec<libc::iovec>,
}

impl Process {
    pub(super) fn new(pid: u32) -> Self {
        let (near, far) = Default::default();
        Self { pid, near, far }
    }

    /// Reads the pieces in order, up to the first fault.
    ///
    /// # Safety
    ///
    /// The local bytes must be writable, with no reference to them in use.
    pub(super) unsafe fn read(
        &mut self,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> io::Result<()> {
        // SAFETY: the caller vouches for the local bytes.
        unsafe { self.copy(libc::process_vm_readv, pieces) }
    }

    /// Writes the pieces in order, up to the first fault.
    ///
    /// # Safety
    ///
    /// The other process must have lent the bytes, since it may be this very one.
    pub(super) unsafe fn write(
        &mut self,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> io::Result<()> {
        // SAFETY: the kernel only reads the local bytes, and the caller vouches for the others.
        unsafe { self.copy(libc::process_vm_writev, pieces) }
    }

    unsafe fn copy(
        &mut self,
        call: Call,
        pieces: impl IntoIterator<Item = Piece>,
    ) -> io::Result<()> {
        let Self { pid, near, far } = self;
        let iovec = |iov_base, iov_len| libc::iovec { iov_base, iov_len };
        near.clear();
        far.clear();
        pieces.into_iter().for_each(|(bytes, at)| {
            near.push(iovec(bytes.cast(), bytes.len()));
            far.push(iovec(at as usize as *mut _, bytes.len()));
        });
        let (pid, count) = (*pid as libc::pid_t, near.len() as libc::c_ulong);
        // SAFETY: both arrays have `count` entries, and the caller vouches for what they point at.
        let copied = unsafe { call(pid, near.as_ptr(), count, far.as_ptr(), count, 0) };
        match usize::try_from(copied) {
            Ok(len) if len == near.iter().map(|piece| piece.iov_len).sum() => Ok(()),
            Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
            Err(_) => Err(io::Error::last_os_error()),
        }
    }
}
