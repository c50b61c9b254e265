//! Registered memory: keys, rights and bounds.

use std::collections::BTreeMap;

use ucrux_rdma_core_sys::{IBV_ACCESS_LOCAL_WRITE, IBV_ACCESS_MW_BIND};

use super::Owner;
use crate::memory::{BigEndian, Dma};
use crate::random::Random;
use crate::report::{Violation, ensure};

/// A data segment: a range of local memory, and the key that it is reached with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Buffer {
    pub(crate) len: u32,
    pub(crate) key: u32,
    pub(crate) address: u64,
}

impl Buffer {
    pub(crate) fn decode(segment: &[u8]) -> Self {
        Self {
            len: segment.be32(0),
            key: segment.be32(4),
            address: segment.be64(8),
        }
    }

    pub(crate) fn encode(&self) -> [u8; 16] {
        let mut segment = [0; 16];
        segment.set_be32(0, self.len);
        segment.set_be32(4, self.key);
        segment.set_be64(8, self.address);
        segment
    }

    pub(crate) fn total_len(buffers: &[Self]) -> u64 {
        buffers.iter().map(|buffer| u64::from(buffer.len)).sum()
    }
}

#[derive(Debug)]
pub(crate) struct Region {
    pub(crate) owner: Owner,
    pub(crate) domain: u32,
    /// The address by which work requests name the first byte.
    pub(crate) base: u64,
    pub(crate) memory: Dma,
    pub(crate) rights: u32,
}

#[derive(Debug)]
struct Window {
    owner: Owner,
    /// Bindings that the card has not reached, by their keys. `None` unbinds.
    posted: BTreeMap<u32, Option<Region>>,
}

/// The keys that differ from `key` only in the low byte. A window has them all in turn.
fn variants(key: u32) -> std::ops::RangeInclusive<u32> {
    key & !0xff..=key | 0xff
}

#[derive(Debug, Default)]
pub(crate) struct Keys {
    /// What a bound window opens is among them.
    regions: BTreeMap<u32, Region>,
    /// By their keys without the low byte.
    windows: BTreeMap<u32, Window>,
}

impl Keys {
    /// Keys are random, so that a stale or guessed one finds nothing.
    fn unused_key(&self, random: &mut Random) -> u32 {
        loop {
            let key = random.next() as u32;
            if (0x1000..0xffff_0000).contains(&key)
                && self.regions.range(variants(key)).next().is_none()
                && !self.windows.contains_key(&(key >> 8))
            {
                return key;
            }
        }
    }

    pub(crate) fn insert(&mut self, region: Region, random: &mut Random) -> u32 {
        let key = self.unused_key(random);
        self.regions.insert(key, region);
        key
    }

    pub(crate) fn add_window(&mut self, owner: Owner, random: &mut Random) -> u32 {
        let (key, posted) = (self.unused_key(random), BTreeMap::new());
        self.windows.insert(key >> 8, Window { owner, posted });
        key
    }

    /// Records what a window will open once [`bind`](Self::bind) gives it this `key`.
    pub(crate) fn prepare_binding(&mut self, key: u32, region: Option<Region>) {
        if let Some(window) = self.windows.get_mut(&(key >> 8)) {
            window.posted.insert(key, region);
        }
    }

    pub(super) fn bind(&mut self, key: u32) {
        let window = self.windows.get_mut(&(key >> 8));
        if let Some(region) = window.and_then(|it| it.posted.remove(&key)) {
            self.close(key);
            self.regions.extend(region.map(|it| (key, it)));
        }
    }

    /// Ends whichever variant of `key` works.
    fn close(&mut self, key: u32) {
        if let Some((&current, _)) = self.regions.range(variants(key)).next() {
            self.regions.remove(&current);
        }
    }

    /// Removes a region or a window.
    pub(crate) fn remove(&mut self, key: u32) {
        self.close(key);
        self.windows.remove(&(key >> 8));
    }

    /// How many regions have this access flag.
    #[cfg(feature = "testing")]
    pub(crate) fn count_with(&self, flag: u32) -> usize {
        self.regions
            .values()
            .filter(|it| it.rights & flag != 0)
            .count()
    }

    pub(super) fn remove_owner(&mut self, owner: Owner) {
        self.regions.retain(|_, region| region.owner != owner);
        self.windows.retain(|_, window| window.owner != owner);
    }

    pub(crate) fn resolve(
        &self,
        domain: u32,
        buffer: Buffer,
        rights: u32,
    ) -> Result<Dma, Violation> {
        let Buffer { len, key, address } = buffer;
        let unknown = || Violation::new("key", format!("{key:#x} is not registered"));
        let region = self.regions.get(&key).ok_or_else(unknown)?;
        let is_local = rights & !(IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND) == 0;
        ensure!(
            !is_local || !self.windows.contains_key(&(key >> 8)),
            "key",
            "{key:#x} is a window's, which only peers may use"
        );
        ensure!(
            region.domain == domain,
            "key",
            "{key:#x} is of another protection domain"
        );
        ensure!(
            region.rights & rights == rights,
            "key",
            "{key:#x} lacks access flag {rights:#x}"
        );
        let offset = address.checked_sub(region.base);
        offset
            .and_then(|offset| region.memory.part(offset, len as usize))
            .ok_or_else(|| {
                let (base, size) = (region.base, region.memory.len());
                let rule =
                    format!("{len} bytes at {address:#x} leave the region of {size} at {base:#x}");
                Violation::new("address", rule)
            })
    }

    /// The memory behind bytes `offset..offset + len` of a list of buffers.
    pub(super) fn resolve_list(
        &self,
        domain: u32,
        buffers: &[Buffer],
        (mut offset, mut len): (u32, u32),
        rights: u32,
    ) -> Result<Vec<Dma>, Violation> {
        let mut parts = Vec::new();
        for buffer in buffers {
            let skipped = offset.min(buffer.len);
            let taken = len.min(buffer.len - skipped);
            (offset, len) = (offset - skipped, len - taken);
            if taken > 0 {
                let address = buffer.address.wrapping_add(skipped.into());
                let part = Buffer {
                    len: taken,
                    key: buffer.key,
                    address,
                };
                parts.push(self.resolve(domain, part, rights)?);
            }
        }
        Ok(parts)
    }
}

/// Spreads `bytes` over `parts`, which have room for no more.
pub(crate) fn scatter(parts: &[Dma], mut bytes: &[u8]) {
    for part in parts {
        let (now, later) = bytes.split_at(part.len());
        part.write(now);
        bytes = later;
    }
}
