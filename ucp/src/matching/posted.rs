//! Receives that wait for a message.

use std::collections::{BTreeMap, hash_map::Entry};

use ahash::AHashMap;
use slab::Slab;

use super::{Key, Shape};
use crate::{MessageInfo, PeerId, Selector, fifo::Fifo};

pub(crate) struct Posted<T> {
    pub(crate) selector: Selector,
    /// Rises in the order of posting.
    pub(crate) serial: u64,
    pub(crate) receive: T,
}

pub(crate) trait HasContext {
    fn context(&self) -> u64;
}

/// What a receive is withdrawn by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Label {
    Serial(u64),
    Context(u64),
    Source(PeerId),
}

pub(crate) struct PostedQueue<T> {
    recent: Fifo<Posted<T>>,
    /// Older than everything in `recent`.
    passed: Slab<Node<T>>,
    /// No shape's chains are empty.
    index: Vec<(Shape, Chains)>,
    /// Emptied chains, kept for their memory.
    spare: Option<Chains>,
    /// The slots of all passed receives by label and serial, from the first withdrawal until none
    /// is left. Matching alone never pays for it.
    labels: Option<BTreeMap<(Label, u64), usize>>,
}

/// For each key, the slots of the oldest and the newest receive that has it.
type Chains = AHashMap<Key, (usize, usize)>;

struct Node<T> {
    posted: Posted<T>,
    older: Option<usize>,
    newer: Option<usize>,
}

/// Where [`PostedQueue::find`] found a receive.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Front,
    Passed(usize),
}

impl<T: HasContext> Posted<T> {
    fn labels(&self) -> impl Iterator<Item = (Label, u64)> + use<T> {
        let serial = self.serial;
        let always = [
            Label::Serial(serial),
            Label::Context(self.receive.context()),
        ];
        let labels = always
            .into_iter()
            .chain(self.selector.source.map(Label::Source));
        labels.map(move |label| (label, serial))
    }
}

impl<T> Default for PostedQueue<T> {
    fn default() -> Self {
        Self {
            recent: Fifo::default(),
            passed: Slab::new(),
            index: Vec::new(),
            spare: None,
            labels: None,
        }
    }
}

impl<T: HasContext> PostedQueue<T> {
    #[inline(always)]
    pub(crate) fn push(&mut self, posted: Posted<T>) {
        self.recent.push_back(posted);
    }

    /// Undoes the [`push`](Self::push) just before it.
    #[inline]
    pub(crate) fn take_back(&mut self) -> Posted<T> {
        self.recent.pop_back().expect("just pushed")
    }

    /// Every receive, oldest first, unless some were passed over.
    #[inline(always)]
    pub(crate) fn in_order(&mut self) -> Option<&mut Fifo<Posted<T>>> {
        self.index.is_empty().then_some(&mut self.recent)
    }

    /// The oldest receive that takes `message`.
    #[inline]
    pub(crate) fn find(&mut self, message: &MessageInfo) -> Option<Place> {
        if self.index.is_empty() && self.recent.front_mut()?.selector.matches(message) {
            return Some(Place::Front);
        }
        self.search(message)
    }

    #[inline(never)]
    fn search(&mut self, message: &MessageInfo) -> Option<Place> {
        let heads = (self.index.iter())
            .filter_map(|(shape, chains)| Some(chains.get(&shape.key(message))?.0));
        if let Some(slot) = heads.min_by_key(|&slot| self.passed[slot].posted.serial) {
            return Some(Place::Passed(slot));
        }
        while let Some(posted) = (self.recent).pop_front_if(|it| !it.selector.matches(message)) {
            self.pass(posted);
        }
        (!self.recent.is_empty()).then_some(Place::Front)
    }

    fn pass(&mut self, posted: Posted<T>) {
        let ((shape, key), slot) = (Shape::of(&posted.selector), self.passed.vacant_key());
        let at = self.position_of(shape).unwrap_or_else(|| {
            self.index
                .push((shape, self.spare.take().unwrap_or_default()));
            self.index.len() - 1
        });
        let (_, newest) = self.index[at].1.entry(key).or_insert((slot, slot));
        let older = Some(std::mem::replace(newest, slot)).filter(|&older| older != slot);
        if let Some(older) = older {
            self.passed[older].newer = Some(slot);
        }
        if let Some(labels) = &mut self.labels {
            labels.extend(posted.labels().map(|label| (label, slot)));
        }
        let newer = None;
        self.passed.insert(Node {
            posted,
            older,
            newer,
        });
    }

    fn position_of(&self, shape: Shape) -> Option<usize> {
        self.index.iter().position(|(known, _)| *known == shape)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, place: Place) -> &mut T {
        match place {
            Place::Front => &mut self.recent.front_mut().expect("just found").receive,
            Place::Passed(slot) => &mut self.passed[slot].posted.receive,
        }
    }

    #[inline]
    pub(crate) fn take(&mut self, place: Place) -> T {
        match place {
            Place::Front => self.recent.pop_front().expect("just found").receive,
            Place::Passed(slot) => self.take_passed(slot),
        }
    }

    #[inline(never)]
    fn take_passed(&mut self, slot: usize) -> T {
        let Node {
            posted,
            older,
            newer,
        } = self.passed.remove(slot);
        let (shape, key) = Shape::of(&posted.selector);
        let at = self.position_of(shape).expect("it was indexed");
        let Entry::Occupied(mut chain) = self.index[at].1.entry(key) else {
            unreachable!("it was indexed");
        };
        match (older, newer) {
            (None, None) => drop(chain.remove()),
            (None, Some(newer)) => chain.get_mut().0 = newer,
            (Some(older), None) => chain.get_mut().1 = older,
            (Some(_), Some(_)) => {}
        }
        if let Some(older) = older {
            self.passed[older].newer = newer;
        }
        if let Some(newer) = newer {
            self.passed[newer].older = older;
        }
        if self.index[at].1.is_empty() {
            self.spare = Some(self.index.swap_remove(at).1);
        }
        if self.passed.is_empty() {
            // Labelling walks every slot, so the slots must not outlast their use.
            self.passed.clear();
            self.labels = None;
        } else if let Some(labels) = &mut self.labels {
            posted.labels().for_each(|label| _ = labels.remove(&label));
        }
        posted.receive
    }

    /// Removes the oldest receive that has `label`.
    pub(crate) fn remove(&mut self, label: Label) -> Option<T> {
        if !self.passed.is_empty() {
            let labels = self.labels.get_or_insert_with(|| {
                let of = |(slot, node): (usize, &Node<T>)| {
                    node.posted.labels().map(move |it| (it, slot))
                };
                self.passed.iter().flat_map(of).collect()
            });
            if let Some((_, &slot)) = labels.range((label, 0)..=(label, u64::MAX)).next() {
                return Some(self.take_passed(slot));
            }
        }
        while let Some(posted) = self.recent.pop_front() {
            if posted.labels().any(|(its, _)| its == label) {
                return Some(posted.receive);
            }
            self.pass(posted);
        }
        None
    }

    /// Every receive, oldest first.
    pub(crate) fn into_receives(mut self) -> impl Iterator<Item = T> {
        let mut all: Vec<_> = self.passed.drain().map(|node| node.posted).collect();
        all.sort_unstable_by_key(|posted| posted.serial);
        all.extend(self.recent.drain());
        all.into_iter().map(|posted| posted.receive)
    }
}
