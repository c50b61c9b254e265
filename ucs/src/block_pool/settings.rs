//! The pool's settings and their bounds.

use ucrux_config::{Bytes, Config};

use super::SizeClass;
use super::cache::CACHES;

pub(super) const MAX_REGIONS: usize = 16;

/// Keeps a block's index within 32 bits.
const MAX_REGION_BYTES: u64 = 1 << 40;

ucrux_config::settings! {
    /// Registered block pool
    pub struct BlockPoolSettings in ["BLOCK_POOL_"] {
        /// Size of a pool's first region, which serves the 8 KiB blocks.
        initial_size: Bytes = "4m", check = check_initial_size;
        /// Size of each region that is added when a size class runs dry.
        growth_size: Bytes = "16m", check = check_growth_size;
        /// Most regions in a pool, the first included. Each size class in use needs one.
        max_regions: usize = "16", check = check_max_regions;
        /// Shared free lists behind the threads' caches. More of them mean less contention.
        buckets: usize = "4", check = check_buckets;
    }
}

type Verdict = Result<(), &'static str>;

fn holds(size: &Bytes, class: SizeClass) -> bool {
    size.0 >= class.size() && size.0 as u64 <= MAX_REGION_BYTES
}

fn check_initial_size(size: &Bytes) -> Verdict {
    holds(size, SizeClass::Small)
        .then_some(())
        .ok_or("8k to 1t")
}

fn check_growth_size(size: &Bytes) -> Verdict {
    holds(size, SizeClass::Large)
        .then_some(())
        .ok_or("2m to 1t")
}

fn check_max_regions(count: &usize) -> Verdict {
    (1..=MAX_REGIONS)
        .contains(count)
        .then_some(())
        .ok_or("1 to 16")
}

fn check_buckets(count: &usize) -> Verdict {
    (1..=CACHES).contains(count).then_some(()).ok_or("1 to 64")
}

impl BlockPoolSettings {
    /// Fields that a program assigned have not been through the checks.
    pub(super) fn check(&self) -> Verdict {
        check_initial_size(&self.initial_size)?;
        check_growth_size(&self.growth_size)?;
        check_max_regions(&self.max_regions)?;
        check_buckets(&self.buckets)
    }
}

impl Default for BlockPoolSettings {
    fn default() -> Self {
        Config::default().read().expect("the defaults are valid")
    }
}
