//! As much of io_uring as it takes to pin pages and to reach them afterwards.
//!
//! Its registered buffers are pinned as a card's regions are, and need no privilege.

#![allow(unsafe_code)]

use std::ffi::c_long;
use std::io;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::sync::atomic::{AtomicU32, Ordering};

use crate::os::{self, Errno, mmap, munmap, syscall};

const SETUP: c_long = 425;
const ENTER: c_long = 426;
const REGISTER: c_long = 427;
const REGISTER_BUFFERS2: c_long = 15;
const REGISTER_BUFFERS_UPDATE: c_long = 16;
const REGISTER_SPARSE: u64 = 1;
const ENTER_GETEVENTS: c_long = 1;
const OFFSET_OF_ENTRIES: i64 = 0x1000_0000;
/// Both rings fit in so many bytes, since there is one request at a time.
const MAPPED: usize = 4096;

/// Which 32-bit word of `io_uring_params` gives the offset of each field of the rings.
const SQ_TAIL: usize = 11;
const CQ_HEAD: usize = 20;
const CQ_TAIL: usize = 21;
const CQ_MASK: usize = 22;
const CQ_ENTRIES: usize = 25;

/// `IORING_OP_READ_FIXED` and `IORING_OP_WRITE_FIXED`.
#[derive(Clone, Copy)]
pub(crate) enum Direction {
    IntoBuffer = 4,
    OutOfBuffer = 5,
}

fn checked(result: c_long) -> Result<c_long, Errno> {
    match result {
        -1 => Err(os::errno_of(io::Error::last_os_error())),
        _ => Ok(result),
    }
}

/// The address of memory that is shared with the kernel.
#[derive(Debug)]
struct Mapping(usize);

impl Mapping {
    fn new(ring: &OwnedFd, offset: i64) -> Result<Self, Errno> {
        const READ_WRITE: i32 = 3;
        const SHARED: i32 = 1;
        // SAFETY: the kernel picks a free place.
        let start = unsafe {
            mmap(
                std::ptr::null_mut(),
                MAPPED,
                READ_WRITE,
                SHARED,
                ring.as_raw_fd(),
                offset,
            )
        };
        checked(start.expose_provenance() as c_long).map(|start| Self(start as usize))
    }

    fn as_ptr<T>(&self, offset: u32) -> *mut T {
        assert!(offset as usize + size_of::<T>() <= MAPPED);
        std::ptr::with_exposed_provenance_mut(self.0 + offset as usize)
    }

    fn word(&self, offset: u32) -> &AtomicU32 {
        // SAFETY: it lies in the mapping, and the kernel's offsets are aligned.
        unsafe { AtomicU32::from_ptr(self.as_ptr(offset)) }
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from it any more.
        unsafe { munmap(self.as_ptr(0), MAPPED) };
    }
}

#[derive(Debug)]
pub(crate) struct Uring {
    fd: OwnedFd,
    parameters: [u32; 30],
    rings: Mapping,
    entries: Mapping,
}

impl Uring {
    /// A ring with `slots` empty places for buffers.
    pub(crate) fn new(slots: u16) -> Result<Self, Errno> {
        let mut parameters = [0u32; 30];
        // SAFETY: the array has the size of `io_uring_params`, and the descriptor is new.
        let fd = unsafe {
            OwnedFd::from_raw_fd(checked(syscall(SETUP, 1 as c_long, &raw mut parameters))? as RawFd)
        };
        let (rings, entries) = (Mapping::new(&fd, 0)?, Mapping::new(&fd, OFFSET_OF_ENTRIES)?);
        let ring = Self {
            fd,
            parameters,
            rings,
            entries,
        };
        let table = [REGISTER_SPARSE << 32 | u64::from(slots), 0, 0, 0];
        // SAFETY: that is an `io_uring_rsrc_register` without pointers.
        unsafe { ring.register(REGISTER_BUFFERS2, table) }.map(|()| ring)
    }

    /// # Safety
    /// `argument` is what `opcode` takes.
    unsafe fn register(&self, opcode: c_long, argument: [u64; 4]) -> Result<(), Errno> {
        let (fd, size) = (c_long::from(self.fd.as_raw_fd()), size_of_val(&argument));
        // SAFETY: the caller's contract.
        checked(unsafe { syscall(REGISTER, fd, opcode, &raw const argument, size) }).map(drop)
    }

    /// Pins a range in place of what `slot` held. Address and length 0 leave it empty.
    pub(crate) fn set_buffer(&mut self, slot: u16, start: usize, len: usize) -> Result<(), Errno> {
        let range = [start, len];
        let update = [slot.into(), range.as_ptr().expose_provenance() as u64, 0, 1];
        // SAFETY: that is an `io_uring_rsrc_update2` for one `iovec`. Pinning changes no byte.
        unsafe { self.register(REGISTER_BUFFERS_UPDATE, update) }
    }

    /// Moves bytes between `file` and the pages that `start` meant when `slot` was set, and returns
    /// how many.
    ///
    /// # Safety
    /// Those pages may be accessed in that direction.
    pub(crate) unsafe fn transfer(
        &mut self,
        direction: Direction,
        file: &impl AsRawFd,
        (slot, start, len): (u16, usize, usize),
    ) -> Result<usize, Errno> {
        const EINTR: Errno = 4;
        let field = |index: usize| self.rings.word(self.parameters[index]);
        let head = (file.as_raw_fd() as u64) << 32 | direction as u64;
        let entry = [head, 0, start as u64, len as u64, 0, slot.into(), 0, 0];
        // SAFETY: that is an `io_uring_sqe`, and the kernel is done with the one before.
        unsafe { self.entries.as_ptr::<[u64; 8]>(0).write(entry) };
        field(SQ_TAIL).fetch_add(1, Ordering::Release);
        let (fd, next) = (
            c_long::from(self.fd.as_raw_fd()),
            field(CQ_HEAD).load(Ordering::Relaxed),
        );
        while field(CQ_TAIL).load(Ordering::Acquire) == next {
            let (one, none): (c_long, c_long) = (1, 0);
            // SAFETY: the caller vouches for the request.
            match checked(unsafe { syscall(ENTER, fd, one, one, ENTER_GETEVENTS, none, none) }) {
                Ok(_) | Err(EINTR) => {}
                Err(code) => return Err(code),
            }
        }
        // An `io_uring_cqe` has 16 bytes, with its result at 8.
        let place =
            self.parameters[CQ_ENTRIES] + 16 * (next & field(CQ_MASK).load(Ordering::Relaxed));
        let result = self.rings.word(place + 8).load(Ordering::Relaxed) as i32;
        field(CQ_HEAD).fetch_add(1, Ordering::Release);
        usize::try_from(result).map_err(|_| -result)
    }
}
