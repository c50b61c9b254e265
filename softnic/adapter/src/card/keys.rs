//! Registered memory: keys, rights and bounds.

use std::collections::BTreeMap;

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

#[derive(Debug, Default)]
pub(crate) struct Keys(BTreeMap<u32, Region>);

impl Keys {
    /// Keys are random, so that a stale or guessed one finds nothing.
    pub(crate) fn insert(&mut self, region: Region, random: &mut Random) -> u32 {
        loop {
            let key = random.next() as u32;
            if (0x1000..0xffff_0000).contains(&key) && !self.0.contains_key(&key) {
                self.0.insert(key, region);
                return key;
            }
        }
    }

    pub(crate) fn remove(&mut self, key: u32) {
        self.0.remove(&key);
    }

    /// How many regions have this access flag.
    #[cfg(feature = "testing")]
    pub(crate) fn count_with(&self, flag: u32) -> usize {
        self.0.values().filter(|it| it.rights & flag != 0).count()
    }

    pub(super) fn remove_owner(&mut self, owner: Owner) {
        self.0.retain(|_, region| region.owner != owner);
    }

    pub(super) fn resolve(
        &self,
        domain: u32,
        buffer: Buffer,
        rights: u32,
    ) -> Result<Dma, Violation> {
        let Buffer { len, key, address } = buffer;
        let unknown = || Violation::new("key", format!("{key:#x} is not registered"));
        let region = self.0.get(&key).ok_or_else(unknown)?;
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
