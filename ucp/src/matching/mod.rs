//! Tag matching with MPI's ordering: the oldest receive takes a message, and the oldest message
//! goes to a receive.
//!
//! Both queues are indexed by *shape*, which is a mask and whether a source is named. So a lookup
//! costs one hash probe for each shape in use, however many entries there are.

mod posted;
mod unexpected;

pub(crate) use posted::{Label, PostedQueue};
pub(crate) use unexpected::{Place, UnexpectedQueue};

use crate::{PeerId, Selector};

#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    mask: u64,
    /// All ones if a source is named, and otherwise zero.
    source_mask: u64,
}

/// What is left of a selector's, or a message's, tag and source under one shape.
type Key = (u64, u64);

impl Shape {
    /// That of no selector.
    const NONE: Self = Self {
        mask: 0,
        source_mask: 1,
    };

    #[inline(always)]
    fn of(selector: &Selector) -> (Self, Key) {
        let source = selector.source.map_or(0, PeerId::to_bits);
        let shape = Self {
            mask: selector.mask,
            source_mask: if source == 0 { 0 } else { u64::MAX },
        };
        (shape, (selector.tag, source))
    }

    #[inline(always)]
    fn key(self, tag: u64, source: PeerId) -> Key {
        (tag & self.mask, source.to_bits() & self.source_mask)
    }
}
