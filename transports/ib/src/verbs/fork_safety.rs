//! What a fork does to registered pages.

use ucrux_config::Ternary;
use ucrux_rdma_core_sys::{IBV_FORK_DISABLED, IBV_FORK_ENABLED, IBV_FORK_UNNEEDED, Verbs};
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
            Ternary::Try if Self::of(verbs, wish) == Self::Absent => _ = initialize(),
            Ternary::Try | Ternary::No => {}
        }
        Ok(())
    }

    /// What holds after [`prepare`](Self::prepare) with this `wish`.
    pub(crate) fn of(verbs: &Verbs, wish: Ternary) -> Self {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap_or_default();
        Self::on(&release, verbs, wish)
    }

    /// The library knows of kernels that had the copying ported back, and whether the program has
    /// called `ibv_fork_init`, or ucrux too late. But it needs netlink to ask the kernel.
    fn on(release: &str, verbs: &Verbs, wish: Ternary) -> Self {
        let mut numbers = release.split(['.', '-']).map(str::parse::<u32>);
        let is_copying = match (numbers.next(), numbers.next()) {
            (Some(Ok(major)), Some(Ok(minor))) => (major, minor) >= (5, 12),
            _ => true,
        };
        // SAFETY: neither takes arguments.
        let (status, initialize) =
            unsafe { ((verbs.is_fork_initialized)(), || (verbs.fork_init)() == 0) };
        match status {
            IBV_FORK_UNNEEDED => Self::Copied,
            IBV_FORK_ENABLED => Self::Hidden,
            IBV_FORK_DISABLED if is_copying => Self::Copied,
            IBV_FORK_DISABLED => Self::Absent,
            // An older library cannot tell, but a second `ibv_fork_init` succeeds if the first did.
            _ => match wish {
                Ternary::Try | Ternary::No if is_copying => Self::Copied,
                Ternary::Try | Ternary::Yes if initialize() => Self::Hidden,
                _ => Self::Absent,
            },
        }
    }
}

#[cfg(test)]
mod tests {
    use super::{ForkSafety::*, *};

    const OLD: &str = "4.18.0-553.el8_10.x86_64";
    const NEW: &str = "5.12.0";
    const UNKNOWN: u32 = u32::MAX;

    fn library<const STATUS: u32, const INIT_ERROR: i32>() -> Verbs {
        extern "C" fn status<const STATUS: u32>() -> u32 {
            STATUS
        }
        extern "C" fn initialize<const ERROR: i32>() -> i32 {
            ERROR
        }
        Verbs {
            is_fork_initialized: status::<STATUS>,
            fork_init: initialize::<INIT_ERROR>,
            ..ucrux_softnic::VERBS
        }
    }

    #[test]
    fn the_librarys_word_comes_before_the_kernels_release() {
        for (release, verbs, wish, expected) in [
            (OLD, library::<IBV_FORK_UNNEEDED, 0>(), Ternary::Try, Copied),
            (NEW, library::<IBV_FORK_ENABLED, 0>(), Ternary::No, Hidden),
            (NEW, library::<IBV_FORK_DISABLED, 0>(), Ternary::Try, Copied),
            (
                OLD,
                library::<IBV_FORK_DISABLED, 22>(),
                Ternary::Try,
                Absent,
            ),
            (NEW, library::<UNKNOWN, 0>(), Ternary::Try, Copied),
            (NEW, library::<UNKNOWN, 0>(), Ternary::Yes, Hidden),
            (OLD, library::<UNKNOWN, 0>(), Ternary::Try, Hidden),
            (OLD, library::<UNKNOWN, 22>(), Ternary::Try, Absent),
            (OLD, library::<UNKNOWN, 0>(), Ternary::No, Absent),
        ] {
            assert_eq!(
                ForkSafety::on(release, &verbs, wish),
                expected,
                "{release}, {wish:?}"
            );
        }
    }
}
