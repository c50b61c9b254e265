//! An interface's pipe. Its write end is the one descriptor that a peer keeps, and does three jobs:
//!
//! - A byte written there wakes the interface.
//! - It reports an error once the interface is gone, since nobody else has the read end.
//! - It reports room to write whenever the interface has filled the pipe and emptied it again. That
//!   wakes every sender that waits for room, although the interface holds nothing of theirs.
#![allow(unsafe_code)]

use std::{
    mem::{self, MaybeUninit},
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    ptr,
};

use rustix::{
    io::{self, Errno},
    pipe::{self, PipeFlags},
};
use ucrux_ucs::sys::{Descriptor, page_size};
use ucrux_uct::SetupError;

const CHUNK: usize = 16 << 10;

pub(crate) struct Pipe {
    read_end: Descriptor,
    write_end: OwnedFd,
}

impl Pipe {
    pub(crate) fn new() -> Result<Self, SetupError> {
        let mut write_end = None;
        let read_end = Descriptor::open(|| {
            let ends = pipe::pipe_with(PipeFlags::CLOEXEC | PipeFlags::NONBLOCK)?;
            write_end = Some(ends.1);
            Ok(ends.0)
        });
        let read_end = read_end.map_err(|error| SetupError::os("create a pipe", error))?;
        // A pipe of one page is full with one byte, so every wake-up would announce room.
        let _ = pipe::fcntl_setpipe_size(&read_end, 2 * page_size());
        Ok(Self {
            read_end,
            write_end: write_end.expect("it came with the read end"),
        })
    }

    pub(crate) fn read_end(&self) -> BorrowedFd<'_> {
        self.read_end.as_fd()
    }

    pub(crate) fn write_end(&self) -> BorrowedFd<'_> {
        self.write_end.as_fd()
    }

    pub(crate) fn take_wake_ups(&self) {
        let mut buffer = [MaybeUninit::uninit(); CHUNK];
        while io::read(&self.read_end, &mut buffer).is_ok_and(|(_, rest)| rest.is_empty()) {}
    }

    pub(crate) fn announce_room(&self) {
        static ZEROS: [u8; CHUNK] = [0; _];
        while io::write(&self.write_end, &ZEROS) == Ok(CHUNK) {}
        self.take_wake_ups();
    }
}

/// Wakes the interface whose pipe has this `write_end`. If that fails, it is awake already, or gone.
pub(crate) fn wake(write_end: BorrowedFd<'_>) {
    // SAFETY: the sets are plain data, and the calls change only this thread's mask, which is put back.
    unsafe {
        let [mut only_pipe, mut before]: [libc::sigset_t; 2] = mem::zeroed();
        libc::sigaddset(&mut only_pipe, libc::SIGPIPE);
        // A write to a dead peer raises SIGPIPE, and a pipe has no flag against that.
        libc::pthread_sigmask(libc::SIG_BLOCK, &only_pipe, &mut before);
        if io::write(write_end, &[0]) == Err(Errno::PIPE) {
            libc::sigtimedwait(&only_pipe, ptr::null_mut(), &mem::zeroed());
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, ptr::null_mut());
    }
}
