//! Receives that wait for a message, in a hash table whose buckets keep the order of posting.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, mem, ptr::NonNull};

use super::{Key, Shape};
use crate::{
    MessageInfo, PeerId,
    request::{List, Node, Request, Slot},
};

const FIRST_BUCKETS: usize = 256;
/// The golden ratio's fraction, which spreads consecutive keys evenly.
const SPREAD: u64 = 0x9e37_79b9_7f4a_7c15;

/// A receive that is in the table.
type Place = NonNull<Node<Request>>;

/// What a receive is withdrawn by.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Label {
    Serial(u64),
    Context(u64),
    Source(PeerId),
}

pub(crate) struct PostedQueue {
    /// A power of two of them, and at least `len`.
    buckets: Box<[List<Request>]>,
    /// Takes a hash down to a bucket's index.
    shift: u32,
    len: usize,
    /// Each shape, and how many receives have it. One that none has is kept for the next.
    shapes: Vec<(Shape, usize)>,
    labels: Option<Box<Labels>>,
}

/// Every receive by label and serial. Matching alone never pays for it: a withdrawal builds it, and
/// it is dropped once keeping it up has cost as much as building it.
struct Labels {
    places: BTreeMap<(Label, u64), Place>,
    updates_left: usize,
}

fn labels_of(request: &Request) -> impl Iterator<Item = (Label, u64)> + use<> {
    let (serial, source) = (request.receive.serial, request.receive.selector.source);
    let always = [
        Label::Serial(serial),
        Label::Context(request.completion.context),
    ];
    let labels = always.into_iter().chain(source.map(Label::Source));
    labels.map(move |label| (label, serial))
}

/// The oldest receive that takes some message.
pub(crate) struct Match<'a> {
    queue: &'a mut PostedQueue,
    bucket: usize,
    place: Place,
}

impl Match<'_> {
    /// Its selector, serial and context must stay as they are.
    #[inline(always)]
    pub(crate) fn request(&mut self) -> &mut Request {
        // SAFETY: the queue owns the node, and is borrowed.
        unsafe { self.place.as_mut() }
    }

    #[inline(always)]
    pub(crate) fn take(self) -> Slot {
        // SAFETY: the receive was found in this bucket, and the queue has been borrowed since.
        let slot = unsafe { self.queue.buckets[self.bucket].remove(self.place) };
        self.queue.len -= 1;
        self.queue.shapes[slot.receive.shape].1 -= 1;
        if self.queue.labels.is_some() {
            self.queue.relabel(&slot, None);
        }
        slot
    }
}

impl Default for PostedQueue {
    fn default() -> Self {
        Self {
            buckets: empty_buckets(FIRST_BUCKETS),
            shift: u64::BITS - FIRST_BUCKETS.ilog2(),
            len: 0,
            shapes: Vec::new(),
            labels: None,
        }
    }
}

fn empty_buckets(count: usize) -> Box<[List<Request>]> {
    std::iter::repeat_with(List::default).take(count).collect()
}

impl PostedQueue {
    #[inline(always)]
    fn bucket_of(&self, (tag, source): Key) -> usize {
        // Turning the source keeps a peer's index off the bits in which tags usually differ.
        ((tag ^ source.rotate_left(20)).wrapping_mul(SPREAD) >> self.shift) as usize
    }

    /// Adds a receive whose serial is above all others.
    #[inline(always)]
    pub(crate) fn push(&mut self, mut slot: Slot) {
        let (shape, key) = Shape::of(&slot.receive.selector);
        let known = (self.shapes.iter_mut().enumerate()).find(|(_, known)| known.0 == shape);
        slot.receive.shape = match known {
            Some((index, (_, count))) => {
                *count += 1;
                index
            }
            None => self.add_shape(shape),
        };
        let place = self.buckets[self.bucket_of(key)].push_back(slot);
        self.len += 1;
        if self.len > self.buckets.len() || self.labels.is_some() {
            self.keep_up(place);
        }
    }

    #[cold]
    fn add_shape(&mut self, shape: Shape) -> usize {
        while self.shapes.pop_if(|(_, count)| *count == 0).is_some() {}
        let Some(unused) = self.shapes.iter().position(|&(_, count)| count == 0) else {
            self.shapes.push((shape, 1));
            return self.shapes.len() - 1;
        };
        self.shapes[unused] = (shape, 1);
        unused
    }

    /// Labels the receive that was just added, and grows the table if it is full.
    #[cold]
    fn keep_up(&mut self, added: Place) {
        // SAFETY: the queue owns the node, and labelling does not touch it.
        self.relabel(unsafe { added.as_ref() }, Some(added));
        if self.len > self.buckets.len() {
            // Each new bucket is filled from one old one, so it keeps the order of posting.
            let larger = empty_buckets(2 * self.buckets.len());
            let mut old = mem::replace(&mut self.buckets, larger);
            (self.shift, self.labels) = (self.shift - 1, None);
            for slot in old.iter_mut().flat_map(List::drain) {
                self.buckets[self.bucket_of(Shape::of(&slot.receive.selector).1)].push_back(slot);
            }
        }
    }

    /// Notes that `request` is now at `place`, or gone.
    #[cold]
    fn relabel(&mut self, request: &Request, place: Option<Place>) {
        self.labels.take_if(|labels| labels.updates_left == 0);
        if let Some(labels) = &mut self.labels {
            labels.updates_left -= 1;
            for label in labels_of(request) {
                match place {
                    Some(place) => labels.places.insert(label, place),
                    None => labels.places.remove(&label),
                };
            }
        }
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, message: &MessageInfo) -> Option<Match<'_>> {
        let in_bucket = |shape: Shape| {
            let bucket = self.bucket_of(shape.key(message));
            let mut receives = self.buckets[bucket].iter();
            let (place, request) = receives.find(|(_, it)| it.receive.selector.matches(message))?;
            Some((bucket, place, request))
        };
        let (bucket, place, _) = match self.shapes[..] {
            [(only, _)] => in_bucket(only),
            _ => (self.shapes.iter().filter(|&&(_, count)| count > 0))
                .filter_map(|&(shape, _)| in_bucket(shape))
                .min_by_key(|(.., request)| request.receive.serial),
        }?;
        Some(Match {
            queue: self,
            bucket,
            place,
        })
    }

    /// Removes the oldest receive that has `label`.
    pub(crate) fn remove(&mut self, label: Label) -> Option<Slot> {
        if self.len == 0 {
            return None;
        }
        let labels = self.labels.get_or_insert_with(|| {
            let receives = self.buckets.iter().flat_map(List::iter);
            let places = receives.flat_map(|(place, it)| labels_of(it).map(move |it| (it, place)));
            Box::new(Labels {
                places: places.collect(),
                updates_left: 0,
            })
        });
        labels.updates_left = self.len + self.buckets.len() / 16;
        let (_, &place) = labels.places.range((label, 0)..=(label, u64::MAX)).next()?;
        // SAFETY: the labels name only receives that are in the table.
        let bucket = self.bucket_of(Shape::of(unsafe { &place.as_ref().receive.selector }).1);
        let queue = self;
        Some(
            Match {
                queue,
                bucket,
                place,
            }
            .take(),
        )
    }

    /// Every receive, oldest first.
    pub(crate) fn into_receives(mut self) -> Vec<Slot> {
        let mut all: Vec<_> = self.buckets.iter_mut().flat_map(List::drain).collect();
        all.sort_unstable_by_key(|slot| slot.receive.serial);
        all
    }
}
