//! Pinning host memory, so that a GPU reaches it directly.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, sync::Mutex};

use ucrux_uct::Memory;

use crate::{
    driver::{
        Runtime,
        api::{HOST_PORTABLE_AND_MAPPED, MEMORY_HOST, Status},
        lock,
    },
    memory::address_of,
};

/// The ranges that this process has pinned, by their start. The driver refuses to pin one twice.
#[derive(Default)]
pub(crate) struct Pins(Mutex<BTreeMap<u64, Range>>);

struct Range {
    end: u64,
    users: usize,
    gpu: usize,
}

/// Keeps host memory pinned. Drop it before the memory.
pub(crate) struct Pin {
    runtime: &'static Runtime,
    /// `None` for memory that the program has pinned itself.
    range: Option<u64>,
    /// Whether kernels see the memory at its host address.
    pub(crate) addressable: bool,
}

impl Pin {
    pub(crate) fn new(runtime: &'static Runtime, memory: &Memory) -> Result<Self, Status> {
        let start = address_of(memory.as_ptr());
        let end = start + memory.len() as u64;
        let gpu = runtime.default_gpu();
        let _entered = runtime.enter(gpu)?;
        let mut pins = lock(&runtime.pins.0);
        let facts = runtime.facts(start)?;
        let range = match pins.range_mut(..=start).next_back() {
            Some((&first, range)) if end <= range.end => {
                range.users += 1;
                Some(first)
            }
            _ if facts.memory_type == MEMORY_HOST && facts.covers(start, memory.len()) => None,
            _ => {
                let flags = HOST_PORTABLE_AND_MAPPED;
                // SAFETY: the range is host memory, which outlives the pin.
                unsafe { (runtime.api.register_host)(start, memory.len(), flags) }.ok()?;
                pins.insert(start, Range { end, users: 1, gpu });
                Some(start)
            }
        };
        let seen_at = runtime.facts(start).map(|facts| facts.device_address);
        Ok(Self {
            runtime,
            range,
            addressable: seen_at == Ok(start),
        })
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let Some(start) = self.range else { return };
        let mut pins = lock(&self.runtime.pins.0);
        let range = pins.get_mut(&start).expect("a pin's range is listed");
        range.users -= 1;
        if range.users == 0 {
            if let Ok(_entered) = self.runtime.enter(range.gpu) {
                // SAFETY: operations in flight hold a pin, so there are none.
                let _ = unsafe { (self.runtime.api.unregister_host)(start) };
            }
            pins.remove(&start);
        }
    }
}
