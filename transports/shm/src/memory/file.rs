//! Memory files that cannot shrink, so that a peer cannot cause SIGBUS by truncating one.

use std::{
    ffi::CStr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    process::{Resource, getrlimit},
};
use ucrux_ucs::sys::Mapping;
use ucrux_uct::{Error, SetupError};

/// A zeroed file of `len` bytes. `name` shows in `/proc`.
pub(crate) fn create(name: &CStr, len: usize) -> Result<OwnedFd, SetupError> {
    let failed = |error| SetupError::os("create a sealed memory file (memfd_create)", error);
    let file = fs::memfd_create(name, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING);
    let file = file.map_err(failed)?;
    fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::SEAL).map_err(failed)?;
    grow(file.as_fd(), len as u64)?;
    Ok(file)
}

pub(super) fn grow(file: BorrowedFd<'_>, len: u64) -> Result<(), SetupError> {
    // Going past the limit would raise SIGXFSZ.
    if getrlimit(Resource::Fsize)
        .current
        .is_some_and(|limit| len > limit)
    {
        let message = format!(
            "shared memory needs a file of {len} bytes, above the file-size limit (RLIMIT_FSIZE); \
             raise it with `ulimit -f`"
        );
        return Err(SetupError::new(Error::LimitReached, message));
    }
    fs::ftruncate(file, len).map_err(|error| SetupError::os("size a memory file", error))
}

/// Maps part of a file that may come from a peer, if it is sealed and long enough.
pub(super) fn map(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Mapping, SetupError> {
    let sealed = fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK));
    let size = fs::fstat(file).map_or(0, |status| status.st_size as u64);
    if !sealed || offset.checked_add(len as u64).is_none_or(|end| end > size) {
        let message = "the peer's memory file is not sealed, or is too short";
        return Err(SetupError::new(Error::Protocol, message));
    }
    // Touching a huge page that its owner has punched out raises SIGBUS if no other is free.
    if fs::fstatfs(file).is_ok_and(|system| system.f_type as u32 == libc::HUGETLBFS_MAGIC as u32) {
        let message = "the peer's memory file is made of huge pages";
        return Err(SetupError::new(Error::Protocol, message));
    }
    Mapping::shared(file, offset, len).map_err(|error| SetupError::os("map shared memory", error))
}
