//! Tag matching with MPI's ordering: the oldest receive takes a message, and the oldest message
//! goes to a receive.
//!
//! Both sides keep new entries in a plain queue, and look at its front first, so that traffic which
//! matches in order never computes a hash. An entry that is passed over moves, once, into a hash
//! index. That index is keyed by *shape*, which is a mask and whether a source is named, so a lookup
//! costs one probe per shape in use, however many entries there are.

mod posted;
mod unexpected;

pub(crate) use posted::{HasContext, Label, Posted, PostedQueue};
pub(crate) use unexpected::UnexpectedQueue;

use crate::{MessageInfo, PeerId, Selector};

#[derive(Clone, Copy, PartialEq, Eq)]
struct Shape {
    mask: u64,
    directed: bool,
}

/// What is left of a selector, or of a message, under one shape.
type Key = (u64, Option<PeerId>);

impl Shape {
    fn of(selector: &Selector) -> (Self, Key) {
        let (mask, directed) = (selector.mask, selector.source.is_some());
        (Self { mask, directed }, (selector.tag, selector.source))
    }

    fn key(self, message: &MessageInfo) -> Key {
        let source = self.directed.then_some(message.source);
        (message.envelope.tag & self.mask, source)
    }
}
