//! Cross-memory attach (CMA): single copies between two processes' private memory.
//!
//! The kernel's copies take a process id and an address, and check nothing else. So no address
//! travels in a message or a key. The owner publishes each loan and each registered region in a
//! [`Table`] in its own memory, where the peer looks it up. The [`gate`] lets the owner take either
//! back from a peer that is paused.
#![allow(unsafe_code)]

mod gate;
mod pages;
mod process;
mod table;
#[cfg(test)]
mod tests;
pub(crate) mod yama;

use std::{io, ptr};

use ahash::AHashMap;
use process::{Piece, Process};
use rustix::thread::gettid;
pub(crate) use table::Table;
use table::{ANYBODY, GATE, MARKS, RIGHT, Record};
use ucrux_uct::{Access, Error, LoanKey, SetupError, Span};

/// The most bytes in one system call. It bounds how long the owner waits to take them back.
const MAX_COPY: usize = 4 << 20;
/// The kernel takes 1,024, and a write needs a few for itself.
const MAX_PIECES: usize = 1000;
/// How many of a peer's regions are remembered. Beyond that, all are looked up anew.
const MAX_REGIONS: usize = 4096;

/// One endpoint's use of its peer's loans and registered regions.
pub(crate) struct Cma {
    own_name: u64,
    process: Process,
    /// The addresses of the peer's table, and of its gate at the last look-up.
    table: u64,
    gate: u64,
    /// They stand for as long as that gate does.
    regions: AHashMap<LoanKey, Record>,
    /// The bytes of the next system call.
    pieces: Vec<Piece>,
    /// The thread that wrote last, and the mark that it set.
    writer: (u32, u8),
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
        // The bytes were taken back, or the peer is gone.
        Some(libc::EFAULT | libc::ESRCH) => Error::InvalidKey.into(),
        _ => refused(format_args!("the system refuses it ({error})")),
    }
}

fn bytes_of<T>(value: *const T) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(value.cast_mut().cast(), size_of::<T>())
}

impl Cma {
    /// For the process `pid`, whose table is at `table`.
    pub(crate) fn new(own_name: u64, pid: u32, table: u64) -> Result<Self, SetupError> {
        if table == 0 {
            return Err(refused("the peer has turned it off"));
        }
        if pid == std::process::id() && !Table::is_of_this_process(table) {
            return Err(refused("the peer's interface is closed"));
        }
        Ok(Self {
            own_name,
            process: Process::new(pid),
            table,
            gate: 0,
            regions: AHashMap::new(),
            pieces: Vec::new(),
            writer: (0, 0),
        })
    }

    /// Reads the peer's loan into `local` or writes it from there, and returns how many bytes.
    pub(crate) fn copy_loan(
        &mut self,
        right: Access,
        local: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError> {
        let record = self.look_up(key, self.own_name)?;
        let end = offset.saturating_add(local.len());
        record.check(right, end).map_err(|_| Error::InvalidKey)?;
        let len = local.len().min(MAX_COPY);
        let near = ptr::slice_from_raw_parts_mut(local.as_ptr(), len);
        self.pieces.clear();
        self.pieces.push((near, record.address + offset as u64));
        if right == Access::WRITE && (offset + len) as u64 == record.len {
            let at = self.record_at(key)? + RIGHT as u64;
            self.pieces.push((bytes_of(&0u64), at));
        }
        // SAFETY: a span may be written without a reference, and the record lends the far bytes.
        unsafe { self.transfer(right, key, record) }.map(|()| len)
    }

    /// Fails unless the system lets this process both read and write the region of `key`.
    pub(crate) fn probe(&mut self, key: LoanKey) -> Result<(), SetupError> {
        let (record, mut byte) = (self.region(key)?, 0u8);
        let first = (record.len > 0).then_some((bytes_of(&raw mut byte), record.address));
        // SAFETY: the byte is ours.
        let read = unsafe { self.process.read(first) };
        read.map_err(|error| refused(format_args!("the kernel cannot read the region ({error})")))?;
        self.pieces.clear();
        // SAFETY: there are no pieces.
        unsafe { self.transfer(Access::WRITE, key, record) }
    }

    /// Copies between each of `pieces` and its offset in the registered region of `key`.
    ///
    /// # Safety
    ///
    /// The pieces must end by `extent` in the region. To `READ`, they must be writable.
    pub(crate) unsafe fn copy_region(
        &mut self,
        right: Access,
        (key, extent): (LoanKey, usize),
        pieces: impl Iterator<Item = (*mut [u8], usize)>,
    ) -> Result<(), SetupError> {
        let record = self.region(key)?;
        record.check(right, extent)?;
        self.pieces.clear();
        let mut total = 0;
        for (near, offset) in pieces {
            for done in (0..near.len()).step_by(MAX_COPY) {
                let len = (near.len() - done).min(MAX_COPY);
                if total + len > MAX_COPY || self.pieces.len() == MAX_PIECES {
                    // SAFETY: the caller vouches for the near bytes, and the record for the far.
                    unsafe { self.transfer(right, key, record) }?;
                    self.pieces.clear();
                    total = 0;
                }
                let part = ptr::slice_from_raw_parts_mut(near.cast::<u8>().wrapping_add(done), len);
                (self.pieces).push((part, record.address + (offset + done) as u64));
                total += len;
            }
        }
        // SAFETY: as above.
        unsafe { self.transfer(right, key, record) }
    }

    fn region(&mut self, key: LoanKey) -> Result<Record, SetupError> {
        if let Some(&record) = self.regions.get(&key) {
            return Ok(record);
        }
        let record = self.look_up(key, ANYBODY)?;
        if self.regions.len() == MAX_REGIONS {
            self.regions.clear();
        }
        self.regions.insert(key, record);
        Ok(record)
    }

    fn record_at(&self, [slot, _]: LoanKey) -> Result<u64, Error> {
        let offset = table::offset_of_slot(slot).ok_or(Error::InvalidKey)?;
        Ok(self.table.wrapping_add(offset as u64))
    }

    /// The record that `key` names, if it is for `borrower`.
    fn look_up(&mut self, key @ [_, serial]: LoanKey, borrower: u64) -> Result<Record, SetupError> {
        let (at, mut record) = (self.record_at(key)?, Record::default());
        let (mut gate, mut after) = (0u64, 0u64);
        // The gate comes first, so that any later revocation shuts it. The serial is read again
        // last, in case the slot changes meanwhile.
        let pieces = [
            (
                bytes_of(&raw mut gate),
                self.table.wrapping_add(GATE as u64),
            ),
            (bytes_of(&raw mut record), at),
            (bytes_of(&raw mut after), at),
        ];
        // SAFETY: the three are ours, and any bytes are valid for them.
        unsafe { self.process.read(pieces) }.map_err(failed)?;
        if std::mem::replace(&mut self.gate, gate) != gate {
            self.regions.clear();
        }
        let is_granted = serial != 0
            && [record.serial, after] == [serial; 2]
            && record.borrower == borrower
            && record.address.checked_add(record.len).is_some();
        (is_granted.then_some(record)).ok_or_else(|| Error::InvalidKey.into())
    }

    /// Copies the pieces, unless `record` is taken back first.
    ///
    /// # Safety
    ///
    /// The record must cover their far bytes. To `READ`, the near ones must be writable.
    unsafe fn transfer(
        &mut self,
        right: Access,
        key: LoanKey,
        record: Record,
    ) -> Result<(), SetupError> {
        loop {
            let gate = self.gate;
            // SAFETY: the caller vouches for the pieces, and the record was read after this gate.
            let copied = unsafe {
                match right {
                    Access::READ => self.read(self.record_at(key)?, record.serial),
                    _ => self.write(),
                }
            };
            let Err(error) = copied else {
                return Ok(());
            };
            // The gate may have been shut for the sake of another record.
            self.look_up(key, record.borrower)?;
            if self.gate == gate {
                return Err(failed(error));
            }
        }
    }

    /// A read that the end of its loan overtakes learns that from the serial at `serial_at`.
    unsafe fn read(&mut self, serial_at: u64, serial: u64) -> io::Result<()> {
        let (mut byte, mut found) = (0u8, 0u64);
        let pieces = [(bytes_of(&raw mut byte), self.gate)]
            .into_iter()
            .chain(self.pieces.iter().copied())
            .chain([(bytes_of(&raw mut found), serial_at)]);
        // SAFETY: the two are ours, and the caller vouches for the rest.
        unsafe { self.process.read(pieces) }?;
        match found == serial {
            true => Ok(()),
            false => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        }
    }

    unsafe fn write(&mut self) -> io::Result<()> {
        let (thread, mark) = (gettid().as_raw_pid() as u32, self.writer.1 % u8::MAX + 1);
        let in_marks = |offset| self.table.wrapping_add((MARKS + offset) as u64);
        let [flag_at, mark_at] = gate::offsets_for(thread).map(in_marks);
        let [gate, flag, set] =
            [self.gate, flag_at, mark_at].map(|at| (bytes_of(&raw const mark), at));
        let clear = (bytes_of(&0u8), mark_at);
        // The first touch of the gate keeps a write that comes too late from leaving its mark.
        let pieces = [gate]
            .into_iter()
            .chain((thread != self.writer.0).then_some(flag))
            .chain([set, gate])
            .chain(self.pieces.iter().copied())
            .chain([clear]);
        // SAFETY: the caller vouches for the pieces. The owner takes them back only after it has shut
        // the gate and seen the mark change, or once a last piece has cleared the right.
        unsafe {
            // The owner may be waiting for a write that was cut short.
            (self.process.write(pieces)).inspect_err(|_| drop(self.process.write([clear])))?;
        }
        self.writer = (thread, mark);
        Ok(())
    }
}
