//! Pinning host memory, so that a GPU reaches it directly.
#![allow(unsafe_code)]

use std::{
    collections::BTreeMap,
    sync::{PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard},
};

use ucrux_uct::Memory;

use crate::{
    driver::{
        Context, Entered, Runtime,
        api::{HOST_PORTABLE_AND_MAPPED, MEMORY_HOST, Status},
    },
    memory::address_of,
};

/// The ranges that this process has pinned. The driver refuses to pin a byte twice, so regions
/// that overlap share ranges.
#[derive(Default)]
pub(crate) struct Pins(RwLock<Ranges>);

#[derive(Default)]
pub(crate) struct Ranges {
    by_start: BTreeMap<u64, Range>,
    /// Those that ranges were pinned in.
    contexts: Vec<Context>,
    /// Whether a range was added while the process had no context.
    some_wait: bool,
    /// How many ranges are `out_of_reach`.
    out_of_reach: usize,
}

struct Range {
    end: u64,
    users: usize,
    /// Where it was pinned, if it was.
    context: Option<Context>,
    /// Pinning it late failed, after its users were told that kernels reach it.
    out_of_reach: bool,
}

impl Pins {
    /// Nothing is pinned or unpinned while the result lives.
    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Ranges> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// Pins the ranges that waited for a context, or lost theirs to a reset. Returns whether
    /// kernels reach every pin that was called addressable.
    pub(crate) fn renew(&self, runtime: &Runtime, entered: &Entered) -> bool {
        let is_alive = |&context: &Context| context == entered.context || runtime.is_alive(context);
        let pins = self.read();
        if !pins.some_wait && pins.contexts.iter().all(is_alive) {
            return pins.out_of_reach == 0;
        }
        drop(pins);
        let pins = &mut *self.write();
        pins.contexts.retain(is_alive);
        for (&start, range) in &mut pins.by_start {
            if range.context.is_some_and(|it| pins.contexts.contains(&it)) {
                continue;
            }
            let pinned = pin_range(runtime, start, range.end, entered);
            let pinned = pinned.map_err(|status| runtime.report("pin host memory", status));
            range.context = (pinned == Ok(true)).then_some(entered.context);
            range.out_of_reach = pinned.is_err() || !runtime.is_addressable(start, entered);
        }
        pins.note(entered.context);
        pins.some_wait = false;
        pins.out_of_reach = pins.by_start.values().filter(|it| it.out_of_reach).count();
        pins.out_of_reach == 0
    }

    fn write(&self) -> RwLockWriteGuard<'_, Ranges> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// Pins a range that outlives its pin. Returns false if the program has pinned it itself.
fn pin_range(runtime: &Runtime, start: u64, end: u64, _: &Entered) -> Result<bool, Status> {
    let (facts, len) = (runtime.facts(start)?, (end - start) as usize);
    if facts.memory_type == MEMORY_HOST && facts.covers(start, len) {
        return Ok(false);
    }
    // SAFETY: the range is host memory that a `Pin` is for, which is dropped before it.
    let status = unsafe { (runtime.api.register_host)(start, len, HOST_PORTABLE_AND_MAPPED) };
    status.ok().map(|()| true)
}

impl Ranges {
    fn note(&mut self, context: Context) {
        if !self.contexts.contains(&context) {
            self.contexts.push(context);
        }
    }

    /// The start and end of the range that holds `address`.
    fn around(&self, address: u64) -> Option<(u64, u64)> {
        let (&start, range) = self.by_start.range(..=address).next_back()?;
        (address < range.end).then_some((start, range.end))
    }

    /// How far it is from `address` to where a range next ends or starts.
    pub(crate) fn to_edge(&self, address: u64) -> u64 {
        let next_start = || {
            self.by_start
                .range(address..)
                .next()
                .map(|(&start, _)| start)
        };
        let edge = self.around(address).map(|(_, end)| end).or_else(next_start);
        edge.map_or(u64::MAX, |edge| edge - address)
    }
}

/// Keeps host memory pinned. Drop it before the memory.
///
/// Pinning needs a context. If the process has none, it may not have chosen its GPU yet, so the
/// pinning is left to the first copy.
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
        let entered = runtime
            .active_gpu()
            .map(|gpu| runtime.enter(gpu))
            .transpose()?;
        if let Some(entered) = &entered {
            runtime.pins.renew(runtime, entered);
        }
        let mut pins = runtime.pins.write();
        let mut next = address_of(memory.as_ptr());
        let last = next + memory.len() as u64;
        while next < last {
            let len = pins.to_edge(next).min(last - next);
            let (end, known) = (next + len, pins.around(next));
            if let Some((start, _)) = known {
                pins.by_start
                    .entry(start)
                    .and_modify(|range| range.users += 1);
                pin.ranges.push(start);
            } else if entered
                .as_ref()
                .map_or(Ok(true), |it| pin_range(runtime, next, end, it))?
            {
                let context = entered.as_ref().map(|it| it.context);
                match context {
                    Some(context) => pins.note(context),
                    None => pins.some_wait = true,
                }
                let range = Range {
                    end,
                    users: 1,
                    context,
                    out_of_reach: false,
                };
                pins.by_start.insert(next, range);
                pin.ranges.push(next);
            }
            pin.addressable &= entered
                .as_ref()
                .is_none_or(|it| runtime.is_addressable(next, it));
            next = end;
        }
        Ok(pin)
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let pins = &mut *self.runtime.pins.write();
        for start in &self.ranges {
            let range = pins
                .by_start
                .get_mut(start)
                .expect("a pin's range is listed");
            range.users -= 1;
            if range.users > 0 {
                continue;
            }
            if let Some(_entered) = range.context.and_then(|it| self.runtime.reenter(it)) {
                // SAFETY: kernels in flight hold a pin, so there are none. A plain copy need not, but the
                // call waits for those.
                let _ = unsafe { (self.runtime.api.unregister_host)(*start) };
            }
            pins.out_of_reach -= usize::from(range.out_of_reach);
            pins.by_start.remove(start);
        }
    }
}
