//! Puts finished requests back in the order of their send queue.
//!
//! A DCI's stream channels finish in any order, but a completion frees all blocks before its own.

use std::collections::BTreeMap;

use super::wqe::Control;

/// A request whose completion is yet to be written.
#[derive(Debug)]
pub(super) struct Finished {
    pub(super) control: Control,
    pub(super) len: u32,
    pub(super) fault: Option<u8>,
    /// A reply that goes in the completion.
    pub(super) scattered: Vec<u8>,
}

#[derive(Debug, Default)]
pub(super) struct ReorderBuffer(BTreeMap<u16, Finished>);

impl ReorderBuffer {
    pub(super) fn add(&mut self, finished: Finished) {
        self.0.insert(finished.control.position, finished);
    }

    /// The request at block `position`, if it has finished.
    pub(super) fn take(&mut self, position: u16) -> Option<Finished> {
        self.0.remove(&position)
    }
}
