//! Putting the packets of several rails back in order, each exactly once.

use std::collections::{BTreeMap, btree_map::Entry};

use ucrux_uct::{Error, Result};

use crate::wire::{Kind, MAX_RETAINED};

/// What a waiting packet takes beside its bytes.
const OVERHEAD: usize = 16;

#[derive(Default)]
pub(crate) struct Reorder {
    next: u64,
    /// The packets that have overtaken an earlier one.
    waiting: BTreeMap<u64, (Kind, Vec<u8>)>,
    size: usize,
}

impl Reorder {
    /// How many packets have come in order.
    pub(super) fn received(&self) -> u64 {
        self.next
    }

    pub(super) fn has_gap(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Tells whether a packet is the next. Any other is kept, or dropped if it is a repeat.
    pub(super) fn admit(&mut self, sequence: u64, kind: Kind, body: &[u8]) -> Result<bool> {
        if sequence == self.next && !self.waiting.contains_key(&sequence) {
            self.next += 1;
            return Ok(true);
        }
        if let (true, Entry::Vacant(place)) = (sequence > self.next, self.waiting.entry(sequence)) {
            // Its sender retains all of these, and may pass its limit by the puts of a lost rail.
            self.size += body.len() + OVERHEAD;
            if self.size > 4 * MAX_RETAINED {
                return Err(Error::Protocol);
            }
            let mut copy = Vec::new();
            (copy.try_reserve_exact(body.len())).map_err(|_| Error::OutOfMemory)?;
            copy.extend_from_slice(body);
            place.insert((kind, copy));
        }
        Ok(false)
    }

    /// The next packet, if it has come already.
    pub(crate) fn take_next(&mut self) -> Option<(Kind, Vec<u8>)> {
        let (kind, body) = self.waiting.remove(&self.next)?;
        (self.next, self.size) = (self.next + 1, self.size - body.len() - OVERHEAD);
        Some((kind, body))
    }
}
