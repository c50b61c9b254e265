//! Messages that wait for a receive.
//!
//! New ones are in a plain queue, whose front is looked at first, so traffic that is received in
//! order computes no hash. A message that is passed over moves, once, into the index.

use std::{
    collections::{VecDeque, hash_map::Entry},
    mem,
};

use ahash::AHashMap;
use slab::Slab;

use super::{Key, Shape};
use crate::{
    MessageInfo, Selector,
    request::{List, Node, Pool},
};

/// More shapes than this start the index afresh, so that adding a message stays cheap.
const MAX_VIEWS: usize = 32;

/// A message and what is kept of it. It is filled and read where it lies, since moving it would cost
/// more than all else that is done with it.
type Kept<T> = Box<Node<Waiting<T>>>;

struct Waiting<T>(MessageInfo, T);

impl<T: Default> Default for Waiting<T> {
    fn default() -> Self {
        Self(MessageInfo::NONE, T::default())
    }
}

pub(crate) struct UnexpectedQueue<T> {
    len: usize,
    recent: List<Waiting<T>>,
    /// Older than everything in `recent`.
    passed: Slab<Kept<T>>,
    free: Pool<Waiting<T>>,
    /// For each shape that was asked for, every passed message. Taking one leaves stale references
    /// in the other views, which its serial exposes.
    views: Vec<(Shape, View)>,
    stale: usize,
    is_draining: bool,
}

/// Where [`UnexpectedQueue::find`] found a message.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Front,
    Passed(usize),
}

impl<T: Default> Default for UnexpectedQueue<T> {
    fn default() -> Self {
        Self {
            len: 0,
            recent: List::default(),
            free: Pool::default(),
            passed: Slab::new(),
            views: Vec::new(),
            stale: 0,
            is_draining: false,
        }
    }
}

impl<T: Default> UnexpectedQueue<T> {
    #[inline(always)]
    pub(crate) fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Every message, in no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &MessageInfo> + Clone {
        let passed = self.passed.iter().map(|(_, it)| &it.0);
        passed.chain(self.recent.iter().map(|(_, it)| &it.0))
    }

    /// Whether a message has been removed since this was last asked, and others still wait.
    #[inline(always)]
    pub(crate) fn take_draining(&mut self) -> bool {
        mem::take(&mut self.is_draining)
    }

    /// Adds a message that came after all the others, and gives what is kept of it to fill in. That is
    /// the default, or as [`remove`](Self::remove) found it.
    #[inline(always)]
    pub(crate) fn push(&mut self, message: MessageInfo) -> &mut T {
        self.len += 1;
        let mut kept = self.free.take_next();
        kept.0 = message;
        &mut self.recent.push_back_mut(kept).1
    }

    /// Adds a message at the place that its time of arrival gives it.
    pub(crate) fn insert(&mut self, message: MessageInfo, body: T) {
        while let Some(older) = self.recent.pop_front_if(|it| it.0.serial < message.serial) {
            self.pass(older);
        }
        self.len += 1;
        let mut kept = self.free.take_next();
        **kept = Waiting(message, body);
        self.pass(kept);
    }

    fn pass(&mut self, kept: Kept<T>) {
        let (message, slot) = (kept.0, self.passed.insert(kept));
        for (shape, view) in &mut self.views {
            view.insert(
                shape.key(message.envelope.tag, message.source),
                (message.serial, slot),
            );
        }
    }

    /// The oldest message that `selector` takes.
    #[inline(always)]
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
            let view = &mut self.views[at].1;
            while let Some((serial, slot)) = view.first(key) {
                if self
                    .passed
                    .get(slot)
                    .is_some_and(|it| it.0.serial == serial)
                {
                    return Some(Place::Passed(slot));
                }
                view.remove_first(key);
            }
        }
        while let Some(other) = self.recent.pop_front_if(|it| !selector.matches(&it.0)) {
            self.pass(other);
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
        let mut entries: Vec<_> = self.passed.iter().map(|(slot, it)| (&it.0, slot)).collect();
        entries.sort_unstable_by_key(|(message, _)| message.serial);
        let mut view = View::default();
        for (message, slot) in entries {
            view.insert(
                shape.key(message.envelope.tag, message.source),
                (message.serial, slot),
            );
        }
        self.views.push((shape, view));
        self.views.len() - 1
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, place: Place) -> (&MessageInfo, &mut T) {
        let Waiting(message, body) = match place {
            Place::Front => self.recent.front_mut().expect("just found"),
            Place::Passed(slot) => &mut self.passed[slot],
        };
        (message, body)
    }

    pub(crate) fn take(&mut self, place: Place) -> (MessageInfo, T) {
        let (message, body) = self.get(place);
        let taken = (*message, mem::take(body));
        self.remove(place);
        taken
    }

    /// What is kept of the message must own nothing any more.
    #[inline(always)]
    pub(crate) fn remove(&mut self, place: Place) {
        self.len -= 1;
        self.is_draining = self.len > 0;
        let kept = match place {
            Place::Front => self.recent.pop_front().expect("just found"),
            Place::Passed(slot) => self.take_passed(slot),
        };
        self.free.put(kept);
    }

    #[inline(never)]
    fn take_passed(&mut self, slot: usize) -> Kept<T> {
        self.stale += 1;
        // Rebuilding costs as much as the slab is large, which this many removals have paid for.
        if self.stale > self.passed.capacity() + 256 {
            self.views.clear();
            self.stale = 0;
        }
        self.passed.remove(slot)
    }
}

/// A passed message's serial and slot.
type Reference = (u64, usize);

/// References by key, oldest first. A key that has only one allocates nothing.
#[derive(Default)]
struct View(AHashMap<Key, (Reference, VecDeque<Reference>)>);

impl View {
    fn insert(&mut self, key: Key, mut reference: Reference) {
        match self.0.entry(key) {
            Entry::Vacant(entry) => drop(entry.insert((reference, VecDeque::new()))),
            Entry::Occupied(entry) => {
                let (first, rest) = entry.into_mut();
                if reference < *first {
                    mem::swap(first, &mut reference);
                }
                match rest.back().is_none_or(|&last| last < reference) {
                    true => rest.push_back(reference),
                    false => rest.insert(rest.partition_point(|&it| it < reference), reference),
                }
            }
        }
    }

    fn first(&self, key: Key) -> Option<Reference> {
        self.0.get(&key).map(|&(first, _)| first)
    }

    fn remove_first(&mut self, key: Key) {
        if let Entry::Occupied(mut entry) = self.0.entry(key) {
            match entry.get_mut().1.pop_front() {
                Some(next) => entry.get_mut().0 = next,
                None => drop(entry.remove()),
            }
        }
    }
}
