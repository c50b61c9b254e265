//! Which memory the card may access with PCIe's relaxed ordering.

use ucrux_config::{Auto, Ternary};
use ucrux_rdma_core_sys::{
    IBV_ACCESS_RELAXED_ORDERING, IBV_ACCESS_REMOTE_ATOMIC, IBV_ACCESS_REMOTE_WRITE,
};

#[derive(Clone, Copy)]
pub(super) struct PciOrdering {
    is_relaxed: bool,
}

impl PciOrdering {
    pub(super) fn new(wish: Auto<Ternary>) -> Self {
        let is_relaxed = wish.value().map_or_else(is_amd_zen, |it| it != Ternary::No);
        Self { is_relaxed }
    }

    /// The access flag to add for a region with these `rights`. A completion never overtakes the
    /// data before it. But puts and atomics make none at their target, and a fence must order them.
    pub(super) fn flag(self, rights: u32) -> u32 {
        let peers_write = rights & (IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC) != 0;
        if self.is_relaxed && !peers_write {
            IBV_ACCESS_RELAXED_ORDERING
        } else {
            0
        }
    }
}

/// These are the processors for which UCX relaxes the order.
#[cfg(target_arch = "x86_64")]
fn is_amd_zen() -> bool {
    // SAFETY: every x86-64 processor has both leaves.
    #[allow(unused_unsafe, reason = "newer compilers know that")]
    let [vendor, version] = [0, 1].map(|leaf| unsafe { std::arch::x86_64::__cpuid(leaf) });
    let name = [vendor.ebx, vendor.edx, vendor.ecx].map(u32::to_le_bytes);
    let family = (version.eax >> 8 & 0xf) + (version.eax >> 20 & 0xff);
    name.as_flattened() == b"AuthenticAMD" && family >= 0x17
}

#[cfg(not(target_arch = "x86_64"))]
fn is_amd_zen() -> bool {
    false
}
