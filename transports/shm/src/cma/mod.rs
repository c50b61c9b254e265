//! Cross-memory attach (CMA): single copies between two processes' private memory.
//!
//! The kernel's copies take a process id and an address, and check nothing else. So no address
//! travels in a message. The lender publishes each loan in a [`Table`] in its own memory, whose
//! address its handshake gave, and the borrower reads the loan's record before every copy. A
//! [`Guard`] lets the lender take a loan back from a peer that is paused.
#![allow(unsafe_code)]

mod guard;
mod pages;
mod process;
mod table;
#[cfg(test)]
mod tests;

use std::{io, ptr, rc::Rc};

use guard::{BEGUN, ENDED, Guard, gate};
pub(crate) use process::Process;
pub(crate) use table::Table;
use table::{RIGHT, Record, SLOTS};
use ucrux_uct::{Access, Error, LoanKey, Memory, SetupError, Span, transport::Lent};

/// The most bytes in one copy. It bounds how long the other side waits to take a loan back.
const MAX_COPY: usize = 4 << 20;

/// An interface's name, and the address of its [`Table`].
#[derive(Clone, Copy)]
pub(crate) struct Party {
    pub(crate) name: u64,
    pub(crate) table: u64,
}

/// One endpoint's loans to its peer, and its use of the peer's.
pub(crate) struct Cma {
    own_name: u64,
    own_table: Rc<Table>,
    peer: Party,
    process: Process,
    /// That of new loans. It is replaced once a loan has had to shut it.
    guard: Option<Rc<Guard>>,
}

/// An error for a system that does not let two processes copy, for the reason `why`.
pub(crate) fn refused(why: impl std::fmt::Display) -> SetupError {
    let message = format!(
        "a single copy is impossible, since {why}; run both processes as one user in one pid \
         namespace and let them trace each other, or set SHM_SINGLE_COPY=n"
    );
    SetupError::new(Error::Unsupported, message)
}

fn failed(error: io::Error) -> SetupError {
    match error.raw_os_error() {
        // The loan was taken back, or the peer is gone.
        Some(libc::EFAULT | libc::ESRCH) => Error::InvalidKey.into(),
        _ => refused(format_args!("the system refuses it ({error})")),
    }
}

fn bytes_of<T>(value: *const T) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(value.cast_mut().cast(), size_of::<T>())
}

impl Cma {
    pub(crate) fn new(
        (own_name, own_table): (u64, Rc<Table>),
        peer: Party,
        process: Process,
    ) -> Result<Self, SetupError> {
        if peer.table == 0 {
            return Err(refused("the peer has turned it off"));
        }
        if process.is_current() && !Table::is_of_this_process(peer.table) {
            return Err(refused("the peer's interface is closed"));
        }
        Ok(Self {
            own_name,
            own_table,
            peer,
            process,
            guard: None,
        })
    }

    pub(crate) fn lend(
        &mut self,
        memory: Memory,
        right: Access,
    ) -> Result<Box<dyn Lent>, SetupError> {
        let guard = match self.guard.take().filter(|guard| !guard.is_shut()) {
            Some(guard) => guard,
            None => Rc::new(Guard::open(self.process.clone())?),
        };
        self.guard = Some(Rc::clone(&guard));
        let loan = (self.own_table).lend(memory, right, self.peer.name, guard)?;
        Ok(Box::new(loan))
    }

    /// Reads the peer's loan into `local` or writes it from there, and returns how many bytes.
    pub(crate) fn copy(
        &mut self,
        right: Access,
        local: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError> {
        let (record_at, record) = self.look_up(key, right)?;
        let end = (offset as u64).checked_add(local.len() as u64);
        if end.is_none_or(|end| end > record.len) {
            return Err(Error::InvalidKey.into());
        }
        let len = local.len().min(MAX_COPY);
        let bytes = (
            ptr::slice_from_raw_parts_mut(local.as_ptr(), len),
            record.address.wrapping_add(offset as u64),
        );
        let in_guard = |offset| record.guard.wrapping_add(offset);
        if right == Access::READ {
            let mut serial = 0u64;
            // SAFETY: a span may be written without a reference, and `serial` is ours.
            let read =
                unsafe { (self.process).read([bytes, (bytes_of(&raw mut serial), record_at)]) };
            read.map_err(failed)?;
            let stood = serial == record.serial;
            return stood.then_some(len).ok_or_else(|| Error::InvalidKey.into());
        }
        let number = self.own_table.next_serial();
        let [begun, gate, ended] =
            [BEGUN, gate(), ENDED].map(|at| (bytes_of(&raw const number), in_guard(at)));
        let is_last = (offset + len) as u64 == record.len;
        let left = if is_last { 0 } else { record.right };
        let right = (bytes_of(&raw const left), record_at + RIGHT as u64);
        // SAFETY: the record lends these bytes. The lender takes them back only once the right is
        // cleared, which follows the last write, or after it has shut the gate.
        unsafe {
            let written = self.process.write([begun, gate, bytes, right, ended]);
            // The lender may be waiting for a write that its gate cut short.
            written.inspect_err(|_| drop(self.process.write([ended])))
        }
        .map_or_else(|error| Err(failed(error)), |()| Ok(len))
    }

    /// The address and contents of the record that `key` names, if that grants `right` to this side.
    fn look_up(&self, [slot, serial]: LoanKey, right: Access) -> Result<(u64, Record), SetupError> {
        if slot >= SLOTS as u64 || serial == 0 {
            return Err(Error::InvalidKey.into());
        }
        let at = (self.peer.table).wrapping_add(slot * size_of::<Record>() as u64);
        let (mut before, mut record, mut after) = (0u64, Record::default(), 0u64);
        // The serial is read on both sides of the record, in case the slot changes meanwhile.
        let pieces = [
            bytes_of(&raw mut before),
            bytes_of(&raw mut record),
            bytes_of(&raw mut after),
        ];
        // SAFETY: the three are ours, and any bytes are valid for them.
        unsafe { self.process.read(pieces.map(|piece| (piece, at))) }.map_err(failed)?;
        let is_granted = [before, after] == [serial; 2]
            && record.borrower == self.own_name
            && record.right & u64::from(right.bits()) != 0;
        (is_granted.then_some((at, record))).ok_or_else(|| Error::InvalidKey.into())
    }
}
