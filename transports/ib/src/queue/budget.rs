//! How much of the locked-memory limit goes to buffers that an interface can work without.
//!
//! A posted receive buffer cannot be taken back. So busy interfaces must stop well short of the
//! limit, or they would leave no room for later workers, connections and the program's memory.

use std::sync::{Arc, atomic::Ordering::SeqCst};

use crate::verbs::{Device, Port};

/// All of the process's extra buffers take at most one part in this many of the limit.
const PARTS: usize = 4;
/// Even beyond that, an interface may have this much for receives, and as much for sends. With one
/// receive buffer, nearly every message would wait for the sender's retry timer.
pub(super) const LEAST_SHARE: usize = 256 << 10;

/// Bytes of the budget, which return to it on drop.
pub(super) struct Claim {
    /// `None` where nothing limits locking.
    device: Option<Arc<Device>>,
    bytes: usize,
}

impl Claim {
    /// Up to `wanted` bytes for a use that `holds` some already. In all it gets at most half of what
    /// the other uses have left, so that later interfaces get some.
    pub(super) fn new(port: &Port, wanted: usize, holds: usize) -> Self {
        let Some(limit) = port.lockable_memory() else {
            let (device, bytes) = (None, wanted);
            return Self { device, bytes };
        };
        let devices = Device::all();
        let claimed = || -> usize { devices.iter().map(|it| it.extra_buffers.load(SeqCst)).sum() };
        loop {
            let share = (limit / PARTS + holds).saturating_sub(claimed()) / 2;
            let bytes = wanted.min(share.max(LEAST_SHARE).saturating_sub(holds));
            port.shared.extra_buffers.fetch_add(bytes, SeqCst);
            let device = Some(Arc::clone(&port.shared));
            let claim = Self { device, bytes };
            // Other threads may have claimed the same room meanwhile.
            if share <= LEAST_SHARE || bytes == 0 || claimed() <= limit / PARTS {
                return claim;
            }
        }
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    /// Gives back all but `bytes`.
    pub(super) fn shrink_to(&mut self, bytes: usize) {
        let surplus = self.bytes - bytes;
        self.bytes = bytes;
        if let Some(device) = &self.device {
            device.extra_buffers.fetch_sub(surplus, SeqCst);
        }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.shrink_to(0);
    }
}
