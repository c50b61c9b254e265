//! The owner's side: the table in which a domain publishes its loans and its registered regions.
#![allow(unsafe_code)]

use std::{
    mem::{self, offset_of},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering, fence},
    },
};

use slab::Slab;
use ucrux_ucs::{
    lock,
    sys::{page_size, random_secret},
};
use ucrux_uct::{
    Access, Error, LoanKey, Memory, Result, SetupError,
    transport::{Lent, Registration},
};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{
    gate::{MARKS_LEN, Writes},
    pages::Pages,
};
use crate::{key::Key, revocation::wait_for_peers};

const SLOTS: usize = 1 << 17;
/// The offsets of the gate's address, the records, and the [marks](super::gate) of writes.
pub(super) const GATE: usize = 0;
const RECORDS: usize = 64;
pub(super) const MARKS: usize = RECORDS + SLOTS * size_of::<Record>();
/// The offset of the right in a record.
pub(super) const RIGHT: usize = offset_of!(Record, right);
/// The borrower of a registered region. No interface has this name.
pub(super) const ANYBODY: u64 = u64::MAX;

/// The addresses of this process's tables. Within one process, an address that a segment gave is
/// believed only if it is here, since safe code could have forged the segment.
static TABLES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// One slot of the table.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Record {
    /// The second half of the key, or zero while the slot is free.
    pub(super) serial: u64,
    /// The name of the one interface that may use it.
    pub(super) borrower: u64,
    /// A loan's last write clears it.
    right: u64,
    pub(super) address: u64,
    pub(super) len: u64,
}

impl Record {
    pub(super) fn check(&self, right: Access, extent: usize) -> Result<()> {
        if self.right & u64::from(right.bits()) == 0 {
            return Err(Error::AccessDenied);
        }
        (extent as u64 <= self.len)
            .then_some(())
            .ok_or(Error::OutOfRange)
    }
}

pub(super) fn offset_of_slot(slot: u64) -> Option<usize> {
    (slot < SLOTS as u64).then(|| RECORDS + slot as usize * size_of::<Record>())
}

pub(crate) struct Table {
    pages: Pages,
    slots: Mutex<Slab<()>>,
    next_serial: AtomicU64,
    gate: Mutex<Option<Pages>>,
}

impl Table {
    pub(crate) fn open() -> Result<Arc<Self>, SetupError> {
        let table = Arc::new(Self {
            pages: Pages::map(MARKS + MARKS_LEN)?,
            slots: Mutex::default(),
            next_serial: AtomicU64::new(random_secret()? >> 1 | 1),
            gate: Mutex::default(),
        });
        table.replace_gate()?;
        lock(&TABLES).push(table.address());
        Ok(table)
    }

    pub(crate) fn address(&self) -> u64 {
        self.pages.address()
    }

    pub(super) fn is_of_this_process(address: u64) -> bool {
        lock(&TABLES).contains(&address)
    }

    fn words_from(&self, offset: usize) -> &[AtomicU64] {
        &self.pages.words()[offset / size_of::<u64>()..]
    }

    fn record(&self, slot: usize) -> &[AtomicU64] {
        let words = self.words_from(offset_of_slot(slot as u64).expect("it is this table's"));
        &words[..size_of::<Record>() / size_of::<u64>()]
    }

    /// Clears the marks of writers that were killed, before other threads get their ids.
    pub(crate) fn forget_dead_writers(&self) {
        let marks = self.words_from(MARKS);
        Writes::under_way(marks).are_over(marks);
    }

    /// The old one is shut even if this fails.
    fn replace_gate(&self) -> Result<(), SetupError> {
        let mut gate = lock(&self.gate);
        let new = Pages::map(page_size()).or_else(|_| {
            // At the limit on mappings, the old one makes room.
            *gate = None;
            Pages::map(page_size())
        })?;
        self.words_from(GATE)[0].store(new.address(), Ordering::Release);
        *gate = Some(new);
        Ok(())
    }

    pub(crate) fn lend(
        self: &Arc<Self>,
        memory: Memory,
        right: Access,
        borrower: u64,
    ) -> Result<Loan, SetupError> {
        let serial = self.next_serial.fetch_add(1, Ordering::Relaxed);
        self.publish(memory, right, borrower, serial)
            .ok_or_else(|| {
                let message =
                    format!("{SLOTS} long messages and regions are open to peers already");
                SetupError::new(Error::LimitReached, message)
            })
    }

    /// Lends `memory` to whoever has its key. `None` if the table is full.
    pub(crate) fn register(
        self: &Arc<Self>,
        memory: &Memory,
        access: Access,
    ) -> Result<Option<Loan>, SetupError> {
        Ok(self.publish(memory.clone(), access, ANYBODY, random_secret()?))
    }

    fn publish(
        self: &Arc<Self>,
        memory: Memory,
        right: Access,
        borrower: u64,
        serial: u64,
    ) -> Option<Loan> {
        let mut slots = lock(&self.slots);
        let slot = (slots.len() < SLOTS).then(|| slots.insert(()))?;
        let words: [u64; 5] = zerocopy::transmute!(Record {
            serial,
            borrower,
            right: right.bits().into(),
            address: memory.as_ptr().expose_provenance() as u64,
            len: memory.len() as u64,
        });
        // The serial comes last, so that a borrower who sees it sees the rest.
        let places = self.record(slot).iter().zip(words);
        (places.rev()).for_each(|(to, word)| to.store(word, Ordering::Release));
        Some(Loan {
            table: Arc::clone(self),
            slot,
            serial,
            is_region: borrower == ANYBODY,
            last_writes: None,
            memory: Some(memory),
        })
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        lock(&TABLES).retain(|&address| address != self.address());
    }
}

pub(crate) struct Loan {
    table: Arc<Table>,
    slot: usize,
    serial: u64,
    is_region: bool,
    /// `Some` once it is withdrawn.
    last_writes: Option<Writes>,
    /// `None` once it has ended.
    memory: Option<Memory>,
}

impl Loan {
    fn withdraw(&self) -> Writes {
        let record = self.table.record(self.slot);
        record[0].store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let right = record[RIGHT / size_of::<u64>()].load(Ordering::Acquire);
        let is_writable = right & u64::from(Access::WRITE.bits()) != 0;
        // Peers remember a region's record, but look a loan's up for each copy.
        if (is_writable || self.is_region)
            && let Err(error) = self.table.replace_gate()
        {
            tracing::warn!("peers' single copies fail for now: {error}");
        }
        match is_writable {
            true => Writes::under_way(self.table.words_from(MARKS)),
            false => Writes::default(),
        }
    }
}

impl Lent for Loan {
    fn key(&self) -> LoanKey {
        [self.slot as u64, self.serial]
    }

    fn try_end(&mut self) -> bool {
        if self.memory.is_none() {
            return true;
        }
        let mut writes = self.last_writes.take().unwrap_or_else(|| self.withdraw());
        if !writes.are_over(self.table.words_from(MARKS)) {
            self.last_writes = Some(writes);
            return false;
        }
        lock(&self.table.slots).remove(self.slot);
        self.memory = None;
        true
    }
}

// SAFETY: peers keep to the record's rights, and the memory is held until their last write is over.
unsafe impl Registration for Loan {
    fn pack_key(&self, key: &mut Vec<u8>) {
        Key::Private(self.key()).pack(key);
    }

    fn revoke(&mut self) -> Result<()> {
        wait_for_peers(|| self.try_end())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if !self.table.pages.is_inherited() && self.revoke().is_err() {
            tracing::warn!(
                "a peer is stuck in a cross-process write, so its buffer is never freed"
            );
            mem::forget(self.memory.take());
        }
    }
}
