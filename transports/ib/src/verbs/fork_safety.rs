//! What a fork does to registered pages.

use ucrux_config::Ternary;
use ucrux_rdma_core_sys::{IBV_FORK_UNNEEDED, Verbs};
use ucrux_ucs::sys::{page_size, unmaps::is_whole_area};
use ucrux_uct::SetupError;

use super::check;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ForkSafety {
    /// The kernel gives the child copies.
    Copied,
    /// After `ibv_fork_init` the child lacks them, with whatever else lies in them.
    Hidden,
    /// The parent's next write moves it to other pages, which the card does not follow.
    Absent,
}

impl ForkSafety {
    /// Calls `ibv_fork_init` if that is wished for. With `Try` it is a last resort.
    pub(super) fn prepare(verbs: &Verbs, wish: Ternary) -> Result<(), SetupError> {
        // SAFETY: it takes no arguments.
        let initialize = || unsafe { (verbs.fork_init)() };
        match wish {
            Ternary::Yes => return check("prepare for fork, as IB_FORK_INIT asks", initialize()),
            Ternary::Try if !is_copying(&release(), verbs) => _ = initialize(),
            Ternary::Try | Ternary::No => {}
        }
        Ok(())
    }

    /// What holds from now on, since `ibv_fork_init` comes too late after this.
    pub(crate) fn of(verbs: &Verbs) -> Self {
        Self::on(&release(), verbs)
    }

    fn on(release: &str, verbs: &Verbs) -> Self {
        match (is_hiding(verbs), is_copying(release, verbs)) {
            (true, _) => Self::Hidden,
            (false, true) => Self::Copied,
            (false, false) => Self::Absent,
        }
    }
}

/// Tries it on a page, which the kernel then makes an area of its own. `ibv_is_fork_initialized` may
/// say "unneeded" although somebody has called `ibv_fork_init`.
fn is_hiding(verbs: &Verbs) -> bool {
    let len = page_size();
    let mut scratch = Vec::<u8>::with_capacity(2 * len);
    let page = (scratch.as_mut_ptr()).map_addr(|it| it.next_multiple_of(len));
    // SAFETY: the page is the vector's, which nothing reads, and is given back as it was.
    unsafe {
        if (verbs.dontfork_range)(page.cast(), len) != 0 {
            return true;
        }
        let is_hidden = is_whole_area(page.addr()..page.addr() + len);
        (verbs.dofork_range)(page.cast(), len);
        is_hidden
    }
}

fn release() -> String {
    std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default()
}

/// The library knows of kernels that had the copying ported back, but needs netlink to ask.
fn is_copying(release: &str, verbs: &Verbs) -> bool {
    let mut numbers = release.split(['.', '-']).map(str::parse::<u32>);
    let is_new = match (numbers.next(), numbers.next()) {
        (Some(Ok(major)), Some(Ok(minor))) => (major, minor) >= (5, 12),
        _ => true,
    };
    // SAFETY: it takes no arguments.
    is_new || unsafe { (verbs.is_fork_initialized)() } == IBV_FORK_UNNEEDED
}

#[cfg(test)]
mod tests {
    use std::ffi::c_void;

    use ucrux_rdma_core_sys::{IBV_FORK_DISABLED, IBV_FORK_ENABLED};

    use super::{ForkSafety::*, *};

    const OLD: &str = "4.18.0-553.el8_10.x86_64";
    const NEW: &str = "5.12.0";

    fn library<const STATUS: u32, const IS_INITIALIZED: bool>() -> Verbs {
        extern "C" fn status<const STATUS: u32>() -> u32 {
            STATUS
        }
        extern "C" fn advise<const IS_ON: bool, const ADVICE: i32>(
            at: *mut c_void,
            len: usize,
        ) -> i32 {
            if IS_ON {
                // SAFETY: this advice matters only to a child.
                unsafe { libc::madvise(at, len, ADVICE) }
            } else {
                0
            }
        }
        Verbs {
            is_fork_initialized: status::<STATUS>,
            dontfork_range: advise::<IS_INITIALIZED, { libc::MADV_DONTFORK }>,
            dofork_range: advise::<IS_INITIALIZED, { libc::MADV_DOFORK }>,
            ..ucrux_softnic::VERBS
        }
    }

    #[test]
    fn what_the_library_does_comes_before_what_it_says_and_the_kernels_release() {
        for (release, verbs, expected) in [
            (NEW, library::<IBV_FORK_UNNEEDED, true>(), Hidden),
            (OLD, library::<IBV_FORK_ENABLED, true>(), Hidden),
            (OLD, library::<IBV_FORK_UNNEEDED, false>(), Copied),
            (NEW, library::<IBV_FORK_DISABLED, false>(), Copied),
            (OLD, library::<IBV_FORK_DISABLED, false>(), Absent),
        ] {
            assert_eq!(ForkSafety::on(release, &verbs), expected, "{release}");
        }
    }
}
