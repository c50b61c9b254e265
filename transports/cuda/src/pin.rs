//! Pinning host memory, so that a GPU reaches it directly.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use ucrux_uct::Memory;

use crate::{
    driver::{
        Runtime,
        api::{HOST_PORTABLE_AND_MAPPED, MEMORY_HOST, Status},
    },
    memory::address_of,
};

/// The ranges that this process has pinned. The driver refuses to pin a byte twice, so regions
/// that overlap share ranges.
#[derive(Default)]
pub(crate) struct Pins(RwLock<Ranges>);

/// By their start.
#[derive(Default)]
pub(crate) struct Ranges(BTreeMap<u64, Range>);

struct Range {
    end: u64,
    users: usize,
    gpu: usize,
}

impl Pins {
    /// Nothing is pinned or unpinned while the result lives.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Ranges> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Ranges> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ranges {
    /// The start and end of the range that holds `address`.
    fn around(&self, address: u64) -> Option<(u64, u64)> {
        let (&start, range) = self.0.range(..=address).next_back()?;
        (address < range.end).then_some((start, range.end))
    }

    /// How far it is from `address` to where a range next ends or starts.
    pub(crate) fn to_edge(&self, address: u64) -> u64 {
        let next_start = || self.0.range(address..).next().map(|(&start, _)| start);
        let edge = self.around(address).map(|(_, end)| end).or_else(next_start);
        edge.map_or(u64::MAX, |edge| edge - address)
    }
}

/// Keeps host memory pinned. Drop it before the memory.
pub(crate) struct Pin {
    runtime: &'static Runtime,
    /// The starts of the ranges that it uses. What the program has pinned itself is in none.
    ranges: Vec<u64>,
    /// Whether kernels see the memory at its host address.
    pub(crate) addressable: bool,
}

impl Pin {
    pub(crate) fn new(runtime: &'static Runtime, memory: &Memory) -> Result<Self, Status> {
        // Made before the lock is taken, since dropping it after a failure takes the lock too.
        let mut pin = Self {
            runtime,
            ranges: Vec::new(),
            addressable: true,
        };
        let gpu = runtime.default_gpu();
        let entered = runtime.enter(gpu)?;
        let mut pins = runtime.pins.write();
        let mut next = address_of(memory.as_ptr());
        let last = next + memory.len() as u64;
        while next < last {
            let len = pins.to_edge(next).min(last - next);
            let (end, known) = (next + len, pins.around(next));
            let facts = runtime.facts(next)?;
            if let Some((start, _)) = known {
                pins.0.entry(start).and_modify(|range| range.users += 1);
                pin.ranges.push(start);
            } else if facts.memory_type != MEMORY_HOST || !facts.covers(next, len as usize) {
                let flags = HOST_PORTABLE_AND_MAPPED;
                // SAFETY: the range is host memory, which outlives the pin.
                unsafe { (runtime.api.register_host)(next, len as usize, flags) }.ok()?;
                pins.0.insert(next, Range { end, users: 1, gpu });
                pin.ranges.push(next);
            }
            pin.addressable &= runtime.is_addressable(next, &entered);
            next = end;
        }
        Ok(pin)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut pins = self.runtime.pins.write();
        for start in &self.ranges {
            let range = pins.0.get_mut(start).expect("a pin's range is listed");
            range.users -= 1;
            if range.users > 0 {
                continue;
            }
            if let Ok(_entered) = self.runtime.enter(range.gpu) {
                // SAFETY: operations in flight hold a pin, so there are none.
                let _ = unsafe { (self.runtime.api.unregister_host)(*start) };
            }
            pins.0.remove(start);
        }
    }
}
