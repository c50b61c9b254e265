//! Messages that wait for a receive.

use std::collections::VecDeque;

use slab::Slab;

use super::{Key, Shape};
use crate::{MessageInfo, Selector, fifo::Fifo};

/// More shapes than this start the index afresh, so that adding a message stays cheap.
const MAX_VIEWS: usize = 32;

pub(crate) struct UnexpectedQueue<T> {
    /// Older than everything in `recent`, each with its place in the order of arrival.
    passed: Slab<(u64, MessageInfo, T)>,
    /// For each shape that was asked for, every passed message. Taking one leaves stale references
    /// in the other views, which its serial exposes.
    views: Vec<(Shape, Buckets<(usize, u64)>)>,
    stale: usize,
    serial: u64,
    recent: Fifo<(MessageInfo, T)>,
}

/// Where [`UnexpectedQueue::find`] found a message.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Front,
    Passed(usize),
}

impl<T> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            passed: Slab::new(),
            views: Vec::new(),
            stale: 0,
            serial: 0,
            recent: Fifo::default(),
        }
    }
}

impl<T> UnexpectedQueue<T> {
    #[inline]
    pub(crate) fn push(&mut self, message: MessageInfo, body: T) {
        self.recent.push_back((message, body));
    }

    #[inline(always)]
    pub(crate) fn push_with(&mut self, build: impl FnOnce() -> (MessageInfo, T)) -> &mut T {
        &mut self.recent.push_with(build).1
    }

    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.passed.is_empty() && self.recent.is_empty()
    }

    /// Every message, oldest first, unless some were passed over.
    #[inline(always)]
    pub(crate) fn in_order(&mut self) -> Option<&mut Fifo<(MessageInfo, T)>> {
        self.passed.is_empty().then_some(&mut self.recent)
    }

    /// The oldest message that `selector` takes.
    #[inline]
    pub(crate) fn find(&mut self, selector: &Selector) -> Option<Place> {
        if self.passed.is_empty() && selector.matches(&self.recent.front_mut()?.0) {
            return Some(Place::Front);
        }
        self.search(selector)
    }

    #[inline(never)]
    fn search(&mut self, selector: &Selector) -> Option<Place> {
        if !self.passed.is_empty() {
            let (shape, key) = Shape::of(selector);
            let at = self.view(shape);
            let buckets = &mut self.views[at].1;
            while let Some(&(slot, serial)) = buckets.front(&key) {
                if self.passed.get(slot).is_some_and(|entry| entry.0 == serial) {
                    return Some(Place::Passed(slot));
                }
                buckets.pop(&key);
            }
        }
        while let Some((message, body)) = self.recent.pop_front_if(|it| !selector.matches(&it.0)) {
            self.serial += 1;
            let slot = self.passed.insert((self.serial, message, body));
            for (shape, buckets) in &mut self.views {
                buckets.push(shape.key(&message), (slot, self.serial));
            }
        }
        (!self.recent.is_empty()).then_some(Place::Front)
    }

    fn view(&mut self, shape: Shape) -> usize {
        if let Some(at) = self.views.iter().position(|(known, _)| *known == shape) {
            return at;
        }
        if self.views.len() == MAX_VIEWS {
            self.views.clear();
        }
        let mut entries: Vec<_> = self.passed.iter().collect();
        entries.sort_unstable_by_key(|(_, entry)| entry.0);
        let mut buckets = Buckets::new();
        for (slot, (serial, message, _)) in entries {
            buckets.push(shape.key(message), (slot, *serial));
        }
        self.views.push((shape, buckets));
        self.views.len() - 1
    }

    pub(crate) fn get(&mut self, place: Place) -> (MessageInfo, &T) {
        match place {
            Place::Front => {
                let (message, body) = self.recent.front_mut().expect("just found");
                (*message, body)
            }
            Place::Passed(slot) => (self.passed[slot].1, &self.passed[slot].2),
        }
    }

    #[inline]
    pub(crate) fn take(&mut self, place: Place) -> (MessageInfo, T) {
        match place {
            Place::Front => self.recent.pop_front().expect("just found"),
            Place::Passed(slot) => self.take_passed(slot),
        }
    }

    fn take_passed(&mut self, slot: usize) -> (MessageInfo, T) {
        let (_, message, body) = self.passed.remove(slot);
        self.stale += 1;
        // Rebuilding costs as much as the slab is large, which this many removals have paid for.
        if self.stale > self.passed.capacity() + 256 {
            self.views.clear();
            self.stale = 0;
        }
        (message, body)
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

    fn pop(&mut self, key: &Key) -> Option<T> {
        let (first, rest) = self.0.get_mut(key)?;
        match rest.pop_front() {
            Some(next) => Some(std::mem::replace(first, next)),
            None => self.0.remove(key).map(|(first, _)| first),
        }
    }
}
