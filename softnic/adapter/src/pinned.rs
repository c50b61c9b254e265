//! Pages that stay with their region, whatever the program maps at their addresses later.
//!
//! They may have no address any more, so their bytes pass through a socket pair.

#![allow(unsafe_code)]

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Mutex};

use crate::lock;
use crate::os::{self, ENOMEM, Errno};
use crate::uring::{Direction, Uring};

/// The most buffers that the kernel lets a ring have.
const SLOTS: u16 = 1 << 14;
/// Few enough bytes that an empty socket takes them at once.
const CHUNK: usize = 16 << 10;
const RELIABLE: &str = "the kernel copies between pinned pages and a socket pair";

/// One card's pinned ranges.
#[derive(Debug)]
pub(crate) struct PinTable {
    ring: Uring,
    free: Vec<u16>,
    ring_end: UnixStream,
    own_end: UnixStream,
}

impl PinTable {
    pub(crate) fn new() -> Result<Arc<Mutex<Self>>, Errno> {
        let (ring_end, own_end) = UnixStream::pair().map_err(os::errno_of)?;
        let (ring, free) = (Uring::new(SLOTS)?, (0..SLOTS).collect());
        Ok(Arc::new(Mutex::new(Self {
            ring,
            free,
            ring_end,
            own_end,
        })))
    }
}

/// The pages of one region, which are pinned until this is dropped.
#[derive(Debug)]
pub(crate) struct Pinned {
    table: Arc<Mutex<PinTable>>,
    slot: u16,
}

impl Pinned {
    /// # Safety
    /// The pages may be accessed as the region's key allows, while this lives.
    pub(crate) unsafe fn new(
        table: &Arc<Mutex<PinTable>>,
        start: usize,
        len: usize,
    ) -> Result<Self, Errno> {
        let mut locked = lock(table);
        let slot = *locked.free.last().ok_or(ENOMEM)?;
        locked.ring.set_buffer(slot, start, len)?;
        locked.free.pop();
        Ok(Self {
            table: table.clone(),
            slot,
        })
    }

    /// `start` is an address as of the pinning.
    pub(crate) fn read(&self, start: usize, bytes: &mut [u8]) {
        let table = &mut *lock(&self.table);
        for (at, chunk) in (start..).step_by(CHUNK).zip(bytes.chunks_mut(CHUNK)) {
            self.transfer(table, Direction::OutOfBuffer, at, chunk.len());
            table.own_end.read_exact(chunk).expect(RELIABLE);
        }
    }

    /// `start` is an address as of the pinning.
    pub(crate) fn write(&self, start: usize, bytes: &[u8]) {
        let table = &mut *lock(&self.table);
        for (at, chunk) in (start..).step_by(CHUNK).zip(bytes.chunks(CHUNK)) {
            table.own_end.write_all(chunk).expect(RELIABLE);
            self.transfer(table, Direction::IntoBuffer, at, chunk.len());
        }
    }

    fn transfer(&self, table: &mut PinTable, direction: Direction, start: usize, len: usize) {
        // SAFETY: the contract of `new`. The kernel keeps the range within the slot's.
        let moved = unsafe {
            table
                .ring
                .transfer(direction, &table.ring_end, (self.slot, start, len))
        };
        assert_eq!(moved, Ok(len), "{RELIABLE}");
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        let mut table = lock(&self.table);
        // If this fails, the slot's next use lets the pages go.
        let _ = table.ring.set_buffer(self.slot, 0, 0);
        table.free.push(self.slot);
    }
}
