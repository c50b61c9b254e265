//! What keeps a cached registration from outliving its pages.

use std::ops::Range;

use ucrux_config::{AllowList, Ternary};
use ucrux_ucs::sys::unmaps::{
    Unwatchable, Watch, are_all_unmaps_reported, is_private_and_anonymous,
};

use crate::verbs::kernel_copies_pinned_pages;

const USERFAULTFD: &str = "userfaultfd";
const NOTICES: &str = "notices";
const ODP: &str = "odp";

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
        }
    }
}

/// The kinds of invalidation that the settings and the system allow a transport.
pub(crate) struct Methods {
    userfaultfd: bool,
    notices: bool,
    pub(super) on_demand: bool,
    /// Whether a fork leaves pinned pages to the parent, with the kernel's care or `ibv_fork_init`'s.
    /// The latter hides them from the child, and so will not do for a heap that is in use again.
    fork_spares_all: bool,
    fork_spares_own: bool,
}

impl Methods {
    pub(crate) fn new(allowed: &AllowList, fork_init: Ternary, has_odp: bool) -> Self {
        let fork_spares_all = kernel_copies_pinned_pages();
        Self {
            userfaultfd: allowed.allows(USERFAULTFD),
            notices: allowed.allows(NOTICES),
            on_demand: has_odp && allowed.allows(ODP),
            fork_spares_all,
            fork_spares_own: fork_spares_all || fork_init != Ternary::No,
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
        if is_reported && self.fork_spares_own {
            return Ok(Invalidation::Reported);
        }
        if !self.fork_spares_all {
            let why = "before Linux 5.12 a fork can take their pages away";
            return Err(Refusal::AllMemory(why.into()));
        }
        let why = match self.userfaultfd.then(|| Watch::new(bytes.clone())) {
            Some(Ok(watch)) => return Ok(Invalidation::Watched(watch)),
            Some(Err(Unwatchable::Memory)) => return Err(Refusal::ThisMemory),
            Some(Err(Unwatchable::Anything(why))) => why,
            None => "RCACHE_INVALIDATION leaves it out",
        };
        if !(self.notices && are_all_unmaps_reported()) {
            let why = format!("userfaultfd cannot tell when they are unmapped ({why})");
            return Err(Refusal::AllMemory(why));
        }
        (is_private_and_anonymous(bytes).then_some(Invalidation::Reported))
            .ok_or(Refusal::ThisMemory)
    }
}
