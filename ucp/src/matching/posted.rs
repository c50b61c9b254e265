//! Receives that wait for a message.

use super::{Buckets, Key, Shape};
use crate::{MessageInfo, Selector, fifo::Fifo};

pub(crate) struct Posted<T> {
    pub(crate) selector: Selector,
    /// Rises in the order of posting.
    pub(crate) serial: u64,
    pub(crate) receive: T,
}

pub(crate) struct PostedQueue<T> {
    /// Older than everything in `recent`. No shape's buckets are empty.
    index: Vec<(Shape, Buckets<Posted<T>>)>,
    recent: Fifo<Posted<T>>,
    /// Emptied buckets, kept for their memory.
    spare: Option<Buckets<Posted<T>>>,
}

/// Where [`PostedQueue::find`] found a receive.
#[derive(Clone, Copy)]
pub(crate) enum Place {
    Front,
    Indexed(usize, Key),
}

impl<T> Default for PostedQueue<T> {
    fn default() -> Self {
        Self {
            index: Vec::new(),
            recent: Fifo::default(),
            spare: None,
        }
    }
}

impl<T> PostedQueue<T> {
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
        let heads = (self.index.iter().enumerate()).filter_map(|(at, (shape, buckets))| {
            let key = shape.key(message);
            Some((buckets.front(&key)?.serial, Place::Indexed(at, key)))
        });
        if let Some((_, place)) = heads.min_by_key(|(serial, _)| *serial) {
            return Some(place);
        }
        while let Some(passed) = (self.recent).pop_front_if(|it| !it.selector.matches(message)) {
            let (shape, key) = Shape::of(&passed.selector);
            let at = self.index.iter().position(|(known, _)| *known == shape);
            let at = at.unwrap_or_else(|| {
                let buckets = self.spare.take().unwrap_or_else(Buckets::new);
                self.index.push((shape, buckets));
                self.index.len() - 1
            });
            self.index[at].1.push(key, passed);
        }
        (!self.recent.is_empty()).then_some(Place::Front)
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, place: Place) -> &mut T {
        let posted = match place {
            Place::Front => self.recent.front_mut(),
            Place::Indexed(at, key) => self.index[at].1.front_mut(&key),
        };
        &mut posted.expect("just found").receive
    }

    #[inline]
    pub(crate) fn take(&mut self, place: Place) -> T {
        let posted = match place {
            Place::Front => self.recent.pop_front(),
            Place::Indexed(at, key) => self.take_indexed(at, key),
        };
        posted.expect("just found").receive
    }

    fn take_indexed(&mut self, at: usize, key: Key) -> Option<Posted<T>> {
        let posted = self.index[at].1.pop(&key);
        if self.index[at].1.0.is_empty() {
            self.spare = Some(self.index.swap_remove(at).1);
        }
        posted
    }

    /// Removes the oldest `limit` receives that are `wanted`. It visits every receive.
    pub(crate) fn remove(&mut self, limit: usize, wanted: impl Fn(&Posted<T>) -> bool) -> Vec<T> {
        let buckets = self.index.drain(..).flat_map(|(_, buckets)| buckets.0);
        let mut all: Vec<_> = buckets
            .flat_map(|(_, (first, rest))| rest.into_iter().chain([first]))
            .collect();
        all.sort_unstable_by_key(|posted| posted.serial);
        all.extend(self.recent.drain());
        let mut removed = Vec::new();
        for posted in all {
            match removed.len() < limit && wanted(&posted) {
                true => removed.push(posted.receive),
                false => self.recent.push_back(posted),
            }
        }
        removed
    }
}
