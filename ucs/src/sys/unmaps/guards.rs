//! Guard regions, the one way to lose pages that neither userfaultfd nor an MPI reports.
#![allow(unsafe_code)]

const MADV_GUARD_INSTALL: libc::c_int = 102;

/// Whether this process can discard pages with `MADV_GUARD_INSTALL`, as from Linux 6.13 on.
pub fn has_guard_regions() -> bool {
    // SAFETY: the range is empty, so the kernel only checks that it knows the advice.
    unsafe { libc::madvise(std::ptr::null_mut(), 0, MADV_GUARD_INSTALL) == 0 }
}
