//! Tag matching with MPI's ordering: the oldest receive takes a message, and the oldest message
//! goes to a receive.
//!
//! Both sides keep new entries in a plain queue, and look at its front first, so that traffic which
//! matches in order never computes a hash. An entry that is passed over moves, once, into a hash
//! index. That index is keyed by *shape*, which is a mask and whether a source is named, so a lookup
//! costs one probe per shape in use, however many entries there are.

mod posted;
mod unexpected;

use std::collections::VecDeque;

pub(crate) use posted::{Posted, PostedQueue};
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

/// Queues by key. One that holds a single entry allocates nothing.
struct Buckets<T>(ahash::AHashMap<Key, (T, VecDeque<T>)>);

impl<T> Buckets<T> {
    fn new() -> Self {
        Self(ahash::AHashMap::new())
    }

    fn push(&mut self, key: Key, entry: T) {
        use std::collections::hash_map::Entry::{Occupied, Vacant};
        match self.0.entry(key) {
            Occupied(bucket) => bucket.into_mut().1.push_back(entry),
            Vacant(slot) => drop(slot.insert((entry, VecDeque::new()))),
        }
    }

    fn front(&self, key: &Key) -> Option<&T> {
        self.0.get(key).map(|(first, _)| first)
    }

    fn front_mut(&mut self, key: &Key) -> Option<&mut T> {
        self.0.get_mut(key).map(|(first, _)| first)
    }

    fn pop(&mut self, key: &Key) -> Option<T> {
        let (first, rest) = self.0.get_mut(key)?;
        match rest.pop_front() {
            Some(next) => Some(std::mem::replace(first, next)),
            None => self.0.remove(key).map(|(first, _)| first),
        }
    }
}
