//! What a fork does to registered pages.

use std::ptr;

use ucrux_config::Ternary;
use ucrux_rdma_core_sys::{IBV_FORK_UNNEEDED, Verbs};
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
        // `ibv_is_fork_initialized` may say "unneeded" although somebody has called `ibv_fork_init`.
        // Only then does the library try to hide a range, which fails for one that is not mapped.
        // The first page would not do: the library's count for it is wrong after a failure.
        let unmapped = ptr::without_provenance_mut(usize::MAX / 2);
        // SAFETY: no process can map that address, so nothing changes.
        let is_hiding = unsafe { (verbs.dontfork_range)(unmapped, 1) } != 0;
        match (is_hiding, is_copying(release, verbs)) {
            (true, _) => Self::Hidden,
            (false, true) => Self::Copied,
            (false, false) => Self::Absent,
        }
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
        extern "C" fn hide<const IS_INITIALIZED: bool>(_: *mut c_void, _: usize) -> i32 {
            -i32::from(IS_INITIALIZED)
        }
        Verbs {
            is_fork_initialized: status::<STATUS>,
            dontfork_range: hide::<IS_INITIALIZED>,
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
