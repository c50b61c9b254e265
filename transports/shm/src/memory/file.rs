//! Memory files that cannot shrink, so that a peer cannot cause SIGBUS by truncating one.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    process::{Resource, getrlimit},
};
use ucrux_ucs::sys::{Mapping, check_sealed};
use ucrux_uct::{Error, SetupError};

/// A zeroed file of `len` bytes. `name` shows in `/proc`.
pub(crate) fn create(name: impl AsRef<str>, len: usize) -> Result<OwnedFd, SetupError> {
    let failed = |error| SetupError::os("create a sealed memory file (memfd_create)", error);
    let file = fs::memfd_create(
        name.as_ref(),
        MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING,
    );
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
    check_sealed(file, offset, len).map_err(|problem| {
        SetupError::new(
            Error::Protocol,
            format_args!("the peer's memory file {problem}"),
        )
    })?;
    Mapping::shared(file, offset, len).map_err(|error| SetupError::os("map shared memory", error))
}
