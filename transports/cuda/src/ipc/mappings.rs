//! The importer's cache of peers' allocations. Mapping one takes about a millisecond.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    rc::Rc,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use ucrux_uct::{Counters, Error, Remote, Result};

use super::ledger::{Claim, Export, Ledger, Pass, Subject};
use crate::driver::{
    Context, Runtime,
    api::{IPC_LAZY_PEER_ACCESS, Status, output},
};

/// Lives as long as an unpacked key.
#[derive(Default)]
pub(super) struct KeyLife(Arc<()>);

/// A peer's allocation in one GPU's context. The cache and the copies in flight share it.
pub(super) struct Mapped {
    runtime: &'static Runtime,
    context: Context,
    pub(super) base: u64,
    pub(super) size: u64,
    _claim: Claim,
}

impl Drop for Mapped {
    fn drop(&mut self) {
        if let Some(_entered) = self.runtime.reenter(self.context) {
            // SAFETY: copies in flight hold the mapping, so there are none.
            let _ = unsafe { (self.runtime.api.close_import)(self.base) };
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Id {
    ledger: u64,
    buffer: u64,
    gpu: usize,
}

struct Entry {
    /// `None` if the driver refused, as it does between GPUs that cannot reach each other.
    mapped: Option<Rc<Mapped>>,
    ledger: Rc<Ledger>,
    /// The keys through which it was used.
    keys: HashMap<Pass, Weak<()>>,
    keyless_since: Option<Instant>,
    last_use: u64,
}

pub(super) struct Mappings {
    runtime: &'static Runtime,
    entries: HashMap<Id, Entry>,
    limit: usize,
    linger: Duration,
    uses: u64,
    opened: u64,
}

impl Mappings {
    pub(super) fn new(runtime: &'static Runtime, limit: usize, linger: Duration) -> Self {
        Self {
            runtime,
            entries: HashMap::new(),
            limit,
            linger,
            uses: 0,
            opened: 0,
        }
    }

    /// The allocation of `export`, which `remote` opens in the ledger called `name`.
    pub(super) fn get(
        &mut self,
        (name, ledger): (u64, &Rc<Ledger>),
        export: &Export,
        gpu: usize,
        remote: Remote<'_>,
    ) -> Result<Rc<Mapped>> {
        let id = Id {
            ledger: name,
            buffer: export.buffer,
            gpu,
        };
        let is_alive = |mapped: &Rc<Mapped>| self.runtime.is_alive(mapped.context);
        let known = self.entries.get(&id);
        if !known.is_some_and(|entry| entry.mapped.as_ref().is_none_or(is_alive)) {
            self.entries.remove(&id);
            let mapped = match self.map(ledger, export, gpu) {
                Err(Error::Unsupported) => None,
                mapped => Some(Rc::new(mapped?)),
            };
            let entry = Entry {
                mapped,
                ledger: Rc::clone(ledger),
                keys: HashMap::new(),
                keyless_since: None,
                last_use: 0,
            };
            self.entries.insert(id, entry);
        }
        let entry = self.entries.get_mut(&id).expect("just inserted");
        self.uses += 1;
        (entry.last_use, entry.keyless_since) = (self.uses, None);
        if let Some(KeyLife(life)) = remote.key_attachment() {
            entry.keys.insert(remote.key_words(), Arc::downgrade(life));
        }
        entry.mapped.clone().ok_or(Error::Unsupported)
    }

    #[cold]
    fn map(&mut self, ledger: &Rc<Ledger>, export: &Export, gpu: usize) -> Result<Mapped> {
        if self.entries.len() >= self.limit {
            let oldest = self.entries.iter().min_by_key(|(_, entry)| entry.last_use);
            let oldest = *oldest.expect("the limit is not zero").0;
            self.entries.remove(&oldest);
        }
        let runtime = self.runtime;
        let failed = |status| match runtime.report("map a peer's device memory", status) {
            Error::Io => Error::Unsupported,
            other => other,
        };
        let claim = ledger.claim(Subject::Buffer(export.buffer))?;
        let entered = runtime.enter(gpu).map_err(failed)?;
        let import = || {
            // SAFETY: the call stores one address, and the driver checks the handle.
            output(|base| unsafe {
                (runtime.api.import)(base, export.handle, IPC_LAZY_PEER_ACCESS)
            })
        };
        let base = import().or_else(|status| match status {
            // The peer may have freed memory of its own allocator, and reused the address.
            Status::ALREADY_MAPPED | Status::OUT_OF_MEMORY => {
                self.entries.clear();
                import()
            }
            _ => Err(status),
        });
        let base = base.map_err(failed)?;
        self.opened += 1;
        let end = runtime.facts(base).map(|facts| facts.base + facts.size);
        let mapped = Mapped {
            runtime,
            context: entered.context,
            base,
            size: end.unwrap_or(0).saturating_sub(base),
            _claim: claim,
        };
        // Without its size no access could be checked, so the protocol layer stages them.
        (mapped.size > 0)
            .then_some(mapped)
            .ok_or(Error::Unsupported)
    }

    pub(super) fn forget_peer(&mut self, name: u64) {
        self.entries.retain(|id, _| id.ledger != name);
    }

    /// Drops the mappings that no usable key has needed for a while.
    pub(super) fn expire(&mut self, now: Instant) {
        self.entries.retain(|_, entry| {
            let ledger = &entry.ledger;
            (entry.keys).retain(|&pass, life| life.strong_count() > 0 && ledger.is_valid(pass));
            !entry.keys.is_empty() || now - *entry.keyless_since.get_or_insert(now) < self.linger
        });
    }

    pub(super) fn counters(&self, counters: &mut Counters) {
        let mapped = self.entries.values().filter(|entry| entry.mapped.is_some());
        counters.push("mappings", mapped.count() as u64);
        counters.push("mappings_opened", self.opened);
    }
}
