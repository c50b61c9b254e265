//! The lender's side: the table in which an interface publishes its loans.

use std::{
    cell::{Cell, RefCell},
    mem::{self, offset_of},
    rc::Rc,
    sync::{
        Mutex,
        atomic::{AtomicU64, Ordering, fence},
    },
    thread,
    time::Duration,
};

use slab::Slab;
use ucrux_ucs::{lock, sys::random_secret};
use ucrux_uct::{Access, Error, LoanKey, Memory, SetupError, transport::Lent};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::{Guard, pages::Pages};

/// How many loans an interface can have at once.
pub(super) const SLOTS: usize = 1 << 17;
/// A dropped loan waits this many times for a write to end, and then leaks its memory.
const DROP_WAITS: u32 = 20_000;
const DROP_WAIT: Duration = Duration::from_micros(50);

/// The addresses of this process's tables. Within one process, an address that a handshake gave is
/// believed only if it is here, since safe code could have forged the handshake.
static TABLES: Mutex<Vec<u64>> = Mutex::new(Vec::new());

/// One slot of the table.
#[derive(Clone, Copy, Default, FromBytes, Immutable, IntoBytes)]
#[repr(C)]
pub(super) struct Record {
    /// The second half of the key, or zero while the slot is free.
    pub(super) serial: u64,
    /// The name of the one interface that may use it.
    pub(super) borrower: u64,
    /// The borrower's last write clears it.
    pub(super) right: u64,
    pub(super) address: u64,
    pub(super) len: u64,
    pub(super) guard: u64,
}

pub(super) const RIGHT: usize = offset_of!(Record, right);

pub(crate) struct Table {
    pages: Pages,
    slots: RefCell<Slab<()>>,
    last_serial: Cell<u64>,
}

impl Table {
    pub(crate) fn open() -> Result<Rc<Self>, SetupError> {
        let table = Rc::new(Self {
            pages: Pages::map(SLOTS * size_of::<Record>())?,
            slots: RefCell::default(),
            last_serial: Cell::new(random_secret()? >> 1),
        });
        lock(&TABLES).push(table.address());
        Ok(table)
    }

    pub(crate) fn address(&self) -> u64 {
        self.pages.address()
    }

    pub(super) fn is_of_this_process(address: u64) -> bool {
        lock(&TABLES).contains(&address)
    }

    /// A number that this interface has not used for a loan or a write. It is never zero.
    pub(super) fn next_serial(&self) -> u64 {
        self.last_serial.update(|serial| serial + 1);
        self.last_serial.get()
    }

    fn word(&self, slot: usize, offset: usize) -> &AtomicU64 {
        self.pages.word(slot * size_of::<Record>() + offset)
    }

    pub(super) fn lend(
        self: &Rc<Self>,
        memory: Memory,
        right: Access,
        borrower: u64,
        guard: Rc<Guard>,
    ) -> Result<Loan, SetupError> {
        if self.slots.borrow().len() == SLOTS {
            let message = format!("{SLOTS} long messages of one worker are under way already");
            return Err(SetupError::new(Error::LimitReached, message));
        }
        let slot = self.slots.borrow_mut().insert(());
        let record = Record {
            serial: self.next_serial(),
            borrower,
            right: right.bits().into(),
            address: memory.as_ptr().expose_provenance() as u64,
            len: memory.len() as u64,
            guard: guard.pages.address(),
        };
        // The serial comes last, so that a borrower who sees it sees the rest.
        let words: [u64; 6] = zerocopy::transmute!(record);
        for (index, word) in words.into_iter().enumerate().rev() {
            (self.word(slot, index * size_of::<u64>())).store(word, Ordering::Release);
        }
        Ok(Loan {
            table: Rc::clone(self),
            slot,
            serial: record.serial,
            guard,
            memory: Some(memory),
        })
    }
}

impl Drop for Table {
    fn drop(&mut self) {
        lock(&TABLES).retain(|&address| address != self.address());
    }
}

pub(super) struct Loan {
    table: Rc<Table>,
    slot: usize,
    serial: u64,
    guard: Rc<Guard>,
    /// `None` once the loan has ended.
    memory: Option<Memory>,
}

impl Lent for Loan {
    fn key(&self) -> LoanKey {
        [self.slot as u64, self.serial]
    }

    fn try_end(&mut self) -> bool {
        if self.memory.is_none() {
            return true;
        }
        // A read checks the serial after its bytes, and so learns that it came too late.
        self.table.word(self.slot, 0).store(0, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        let right = self.table.word(self.slot, RIGHT).load(Ordering::Acquire);
        if right & u64::from(Access::WRITE.bits()) != 0 && !self.guard.shut() {
            return false;
        }
        self.table.slots.borrow_mut().remove(self.slot);
        self.memory = None;
        true
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        if self.memory.is_none() || self.table.pages.is_inherited() {
            return;
        }
        for _ in 0..DROP_WAITS {
            if self.try_end() {
                return;
            }
            thread::sleep(DROP_WAIT);
        }
        tracing::warn!("a peer is stuck in a cross-process write, so its buffer is never freed");
        mem::forget(self.memory.take());
    }
}
