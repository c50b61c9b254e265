//! Opening a peer's files through its links in `/proc`, which takes no help from the peer.
//!
//! The process and the descriptor may by now be somebody else's, so each link is checked before it is
//! opened, and the file again afterwards.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use rustix::{
    fs::{self, Mode, OFlags, Stat},
    io::{Errno, Result},
    process::geteuid,
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::handshake::VERSION;

/// The name of a segment's file. It lets one `readlink` tell that the file is that of the interface
/// `name`, in this version and this pid namespace.
pub(super) fn segment_name(pid_namespace: u64, name: u64) -> String {
    format!("{}{name:016x}", segment_prefix(pid_namespace))
}

fn segment_prefix(pid_namespace: u64) -> String {
    format!("ucrux-shm{VERSION}-{pid_namespace:x}-")
}

fn link(pid: u32, descriptor: u32) -> String {
    format!("/proc/{pid}/fd/{descriptor}")
}

fn open(link: &str, access: OFlags) -> Result<OwnedFd> {
    let flags = OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    fs::open(link, access | flags, Mode::empty())
}

/// Opens what `pid` has as `descriptor`, if that is a segment of this user and pid namespace, and
/// `is_wanted` takes its interface's name.
pub(crate) fn open_segment(
    (pid, descriptor): (u32, u32),
    pid_namespace: u64,
    is_wanted: impl FnOnce(u64) -> bool,
) -> Result<OwnedFd> {
    let link = link(pid, descriptor);
    let target = fs::readlink(&link, Vec::new())?;
    let name = (target.to_str().ok())
        .and_then(|it| it.strip_prefix("/memfd:")?.strip_suffix(" (deleted)"))
        .and_then(|it| it.strip_prefix(&segment_prefix(pid_namespace)))
        .and_then(|it| u64::from_str_radix(it, 16).ok());
    if !name.is_some_and(is_wanted) {
        return Err(Errno::NOENT);
    }
    let file = open(&link, OFlags::RDWR)?;
    // Anybody can see a name and give it to a file of their own, which a privileged process could open.
    match fs::fstat(&file)?.st_uid == geteuid().as_raw() {
        true => Ok(file),
        false => Err(Errno::ACCESS),
    }
}

/// Opens a file of this process again, with locks of its own.
pub(super) fn reopen(file: BorrowedFd<'_>) -> Result<OwnedFd> {
    let link = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
    open(&link, OFlags::RDWR)
}

/// One of a process's open files.
#[derive(Clone, Copy, Default, PartialEq, Eq, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(crate) struct FileRef {
    descriptor: u64,
    device: u64,
    inode: u64,
}

impl FileRef {
    pub(crate) fn to(file: impl AsFd) -> Result<Self> {
        let file = file.as_fd();
        Ok(Self::new(file.as_raw_fd() as u64, fs::fstat(file)?))
    }

    fn new(descriptor: u64, status: Stat) -> Self {
        Self {
            descriptor,
            device: status.st_dev,
            inode: status.st_ino,
        }
    }

    fn check(self, status: Stat) -> Result<()> {
        (Self::new(self.descriptor, status) == self)
            .then_some(())
            .ok_or(Errno::NOENT)
    }

    /// `ENOENT` if the process `pid` no longer has it.
    pub(crate) fn open(self, pid: u32, access: OFlags) -> Result<OwnedFd> {
        self.check(fs::stat(link(pid, self.descriptor as u32))?)?;
        self.open_beside_segment(pid, access)
    }

    /// The same for a file that lives as long as a segment which was just opened, so that its link
    /// needs no check of its own.
    pub(crate) fn open_beside_segment(self, pid: u32, access: OFlags) -> Result<OwnedFd> {
        let file = open(&link(pid, self.descriptor as u32), access)?;
        self.check(fs::fstat(&file)?).map(|()| file)
    }
}
