//! The CMA guard: two private pages with which a lender stops a peer's writes at any moment.
//!
//! The kernel works through a copy's pieces in order, and stops at the first fault. So each write
//! touches the guard's second page, the gate, before its bytes. Once the gate is shut, a late write
//! changes nothing.
//!
//! A write also stores its number in the first page, before the gate and after its bytes, so that
//! the lender can tell whether one is under way. Both stores are in the write's one system call, so
//! a paused peer does not keep the lender waiting.

use std::{
    cell::Cell,
    sync::atomic::{Ordering, fence},
};

use ucrux_ucs::sys::page_size;
use ucrux_uct::SetupError;

use super::{Process, pages::Pages};

/// Where a write stores its number, before and after its bytes.
pub(super) const BEGUN: u64 = 0;
pub(super) const ENDED: u64 = 8;

/// The offset of the gate.
pub(super) fn gate() -> u64 {
    page_size() as u64
}

#[derive(Debug)]
pub(super) struct Guard {
    pub(super) pages: Pages,
    /// Once shut, the number of the last write that may have passed the gate.
    last_write: Cell<Option<u64>>,
    peer: Process,
}

impl Guard {
    pub(super) fn open(peer: Process) -> Result<Self, SetupError> {
        Ok(Self {
            pages: Pages::map(2 * page_size())?,
            last_write: Cell::new(None),
            peer,
        })
    }

    pub(super) fn is_shut(&self) -> bool {
        self.last_write.get().is_some()
    }

    /// Makes every write fail that has not passed the gate, and tells whether all others are over.
    pub(super) fn shut(&self) -> bool {
        let load = |offset| self.pages.word(offset as usize).load(Ordering::Acquire);
        let last = self.last_write.get().unwrap_or_else(|| {
            self.pages.seal_last();
            fence(Ordering::SeqCst);
            load(BEGUN)
        });
        self.last_write.set(Some(last));
        // A later write cannot pass the gate, and shows that the peer has finished this one.
        load(BEGUN) != last || load(ENDED) == last || self.peer.has_exited()
    }
}
