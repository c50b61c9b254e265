//! Files that others hold too, and that are safe to map all the same.

use std::os::fd::BorrowedFd;

use rustix::fs::{self, SealFlags};

/// Checks that `file` has `len` bytes from `offset`, and that nobody can make touching them raise
/// SIGBUS. The error completes "the file ...".
pub fn check_sealed(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<(), &'static str> {
    if !fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SealFlags::SHRINK)) {
        return Err("is not sealed against shrinking");
    }
    let size = fs::fstat(file).map_or(0, |status| status.st_size as u64);
    if offset.checked_add(len as u64).is_none_or(|end| end > size) {
        return Err("is too short");
    }
    // Touching a huge page that was punched out raises SIGBUS if no other is free.
    if fs::fstatfs(file).is_ok_and(|system| system.f_type as u32 == libc::HUGETLBFS_MAGIC as u32) {
        return Err("is made of huge pages");
    }
    Ok(())
}
