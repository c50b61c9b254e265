//! What keeps a cached registration from outliving its pages.

use std::ops::Range;

use ucrux_config::AllowList;
use ucrux_ucs::sys::unmaps::{
    Unwatchable, Watch, are_all_unmaps_reported, check_private_and_anonymous, has_guard_regions,
};

use crate::verbs::ForkSafety;

const USERFAULTFD: &str = "userfaultfd";
const NOTICES: &str = "notices";
const ODP: &str = "odp";

const MISSES_GUARDS: &str = "it misses MADV_GUARD_INSTALL; for a program that puts that on no buffer, \
    set RCACHE_INVALIDATION=userfaultfd";

/// The check of the setting `RCACHE_INVALIDATION`.
pub(crate) fn check_methods(list: &AllowList) -> Result<(), &'static str> {
    let is_known = |name: &str| {
        ([USERFAULTFD, NOTICES, ODP, "none"].iter()).any(|it| it.eq_ignore_ascii_case(name))
    };
    (list.names().all(is_known).then_some(())).ok_or("userfaultfd, notices, odp or none")
}

pub(super) enum Invalidation {
    /// Whoever releases the memory reports that first.
    Reported,
    /// The kernel reports it.
    Watched(Watch),
    /// The card pins nothing, and follows the page tables.
    OnDemand,
}

impl Invalidation {
    /// Whether the registration is good, unless an unmapping is reported after this call.
    pub(super) fn holds(&self) -> bool {
        match self {
            Self::Watched(watch) => watch.holds(),
            Self::Reported | Self::OnDemand => true,
        }
    }
}

/// Why some memory cannot be cached.
pub(super) enum Refusal {
    /// No memory of the program's can, for this reason.
    AllMemory(String),
    ThisMemory,
    /// The kernel cannot be asked what kind of memory it is.
    MapsUnreadable,
}

impl Refusal {
    pub(super) fn explain(&self) -> String {
        match self {
            Self::AllMemory(why) => format!(
                "the program's buffers are registered anew for each long transfer, since {why}; \
                 register those that you reuse, or set RCACHE_ENABLE=n to accept that"
            ),
            Self::ThisMemory => "a buffer in shared or file-backed memory is registered anew for \
                each long transfer; register it once, or use private memory"
                .into(),
            Self::MapsUnreadable => "a buffer is registered anew for each long transfer, since \
                /proc/self/maps cannot be opened; raise `ulimit -n`, or mount /proc"
                .into(),
        }
    }
}

impl From<Unwatchable> for Refusal {
    fn from(why: Unwatchable) -> Self {
        match why {
            Unwatchable::Anything(why) => Self::AllMemory(format!(
                "userfaultfd cannot tell when they are unmapped ({why})"
            )),
            Unwatchable::Memory => Self::ThisMemory,
            Unwatchable::MapsUnreadable => Self::MapsUnreadable,
        }
    }
}

/// The kinds of invalidation that the settings and the system allow a transport.
pub(crate) struct Methods {
    /// Or why not.
    userfaultfd: Result<(), &'static str>,
    notices: bool,
    pub(super) on_demand: bool,
    fork: ForkSafety,
}

impl Methods {
    pub(crate) fn new(allowed: &AllowList, fork: ForkSafety, has_odp: bool) -> Self {
        // Both ways miss a guard region, so where a program can make one, its user must name them.
        let may_use = |name| match allowed.allows(name) {
            false => Err("RCACHE_INVALIDATION leaves it out"),
            true if has_guard_regions() && !allowed.requests(name) => Err(MISSES_GUARDS),
            true => Ok(()),
        };
        Self {
            userfaultfd: may_use(USERFAULTFD),
            notices: may_use(NOTICES).is_ok(),
            on_demand: has_odp && allowed.allows(ODP),
            fork,
        }
    }

    /// Paging on demand comes last, since a card takes long over a fault.
    pub(super) fn choose(
        &self,
        bytes: Range<usize>,
        is_reported: bool,
    ) -> Result<Invalidation, Refusal> {
        match self.for_pinned(bytes, is_reported) {
            Err(_) if self.on_demand => Ok(Invalidation::OnDemand),
            chosen => chosen,
        }
    }

    fn for_pinned(&self, bytes: Range<usize>, is_reported: bool) -> Result<Invalidation, Refusal> {
        let refuse = |why: &str| Err(Refusal::AllMemory(why.into()));
        match self.fork {
            ForkSafety::Absent => return refuse("on this kernel a fork can take their pages away"),
            _ if is_reported => return Ok(Invalidation::Reported),
            // A freed buffer's pages may be the heap's again while they are still cached.
            ForkSafety::Hidden => {
                return refuse("ibv_fork_init would hide them from a forked child");
            }
            ForkSafety::Copied => {}
        }
        let allowed = self.userfaultfd.map_err(Unwatchable::Anything);
        match allowed.and_then(|()| Watch::new(bytes.clone())) {
            Err(Unwatchable::Anything(_)) if self.notices && are_all_unmaps_reported() => {
                check_private_and_anonymous(bytes)?;
                Ok(Invalidation::Reported)
            }
            watch => Ok(Invalidation::Watched(watch?)),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn nothing_stays_pinned_that_a_fork_would_harm() {
        let caches = |fork, is_own| {
            let methods = Methods {
                userfaultfd: Ok(()),
                notices: true,
                on_demand: false,
                fork,
            };
            let buffer = [0_u8; 64];
            let start = buffer.as_ptr().addr();
            methods.choose(start..start + buffer.len(), is_own).is_ok()
        };
        assert!(caches(ForkSafety::Copied, true) && caches(ForkSafety::Hidden, true));
        assert!(!caches(ForkSafety::Hidden, false));
        assert!(!caches(ForkSafety::Absent, true) && !caches(ForkSafety::Absent, false));
    }
}
