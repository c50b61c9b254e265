//! Receives that wait for a message, in a hash table whose buckets keep the order of posting.
#![allow(unsafe_code)]

use std::{collections::BTreeMap, hint::cold_path, mem, ptr::NonNull};

use super::{Key, Shape};
use crate::{
    PeerId, Selector,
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
    /// A power of two of them.
    buckets: Box<[List<Request>]>,
    /// [`SPREAD`], which as a field is an operand of the multiplication, and needs no register.
    spread: u64,
    /// Takes a hash down to a bucket's index.
    shift: u32,
    /// How many more receives the table takes before it grows.
    room: usize,
    /// The shape of every receive that `others` does not count.
    common: Shape,
    /// The same while there are neither other shapes nor labels to keep up, and else [`Shape::NONE`].
    uniform: Shape,
    others: Vec<(Shape, usize)>,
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
    bucket: Bucket,
    place: Place,
}

/// The index of one of the table's buckets, until it grows.
#[derive(Clone, Copy)]
struct Bucket(usize);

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
        let slot = unsafe { self.queue.list_mut(self.bucket).remove(self.place) };
        self.queue.room += 1;
        match self.queue.is_uniform() {
            true => slot,
            false => {
                cold_path();
                self.queue.note_removed(slot)
            }
        }
    }
}

impl Default for PostedQueue {
    fn default() -> Self {
        Self {
            buckets: empty_buckets(FIRST_BUCKETS),
            spread: SPREAD,
            shift: u64::BITS - FIRST_BUCKETS.ilog2(),
            room: FIRST_BUCKETS,
            common: Shape::of(&Selector::tag(0)).0,
            uniform: Shape::of(&Selector::tag(0)).0,
            others: Vec::new(),
            labels: None,
        }
    }
}

fn empty_buckets(count: usize) -> Box<[List<Request>]> {
    std::iter::repeat_with(List::default).take(count).collect()
}

impl PostedQueue {
    fn len(&self) -> usize {
        self.buckets.len() - self.room
    }

    #[inline(always)]
    fn is_uniform(&self) -> bool {
        self.uniform.source_mask != Shape::NONE.source_mask
    }

    #[inline(always)]
    fn bucket_of(&self, (tag, source): Key) -> Bucket {
        // Turning the source keeps a peer's index off the bits in which tags usually differ.
        Bucket(((tag ^ source.rotate_left(20)).wrapping_mul(self.spread) >> self.shift) as usize)
    }

    #[inline(always)]
    fn list(&self, Bucket(index): Bucket) -> &List<Request> {
        // SAFETY: `shift` leaves only as many bits as the number of buckets has zeros.
        unsafe { self.buckets.get_unchecked(index) }
    }

    #[inline(always)]
    fn list_mut(&mut self, Bucket(index): Bucket) -> &mut List<Request> {
        // SAFETY: as in `list`.
        unsafe { self.buckets.get_unchecked_mut(index) }
    }

    /// Adds a receive whose serial is above all others of its selector.
    #[inline(always)]
    pub(crate) fn push(&mut self, slot: Slot) {
        let selector = slot.receive.selector;
        let is_usual = self.is_usual(&selector);
        let place = self.insert(&selector, slot);
        if !is_usual {
            self.note_added(place);
        }
    }

    /// Whether a receive with `selector` changes nothing but its bucket.
    #[inline(always)]
    pub(crate) fn is_usual(&self, selector: &Selector) -> bool {
        self.room > 1 && Shape::of(selector).0 == self.uniform
    }

    /// Like [`push`](Self::push), for a [usual](Self::is_usual) receive whose selector the caller has
    /// in registers.
    #[inline(always)]
    pub(crate) fn push_usual(&mut self, selector: &Selector, slot: Slot) {
        debug_assert!(self.is_usual(selector) && *selector == slot.receive.selector);
        self.insert(selector, slot);
    }

    #[inline(always)]
    fn insert(&mut self, selector: &Selector, slot: Slot) -> Place {
        self.room -= 1;
        let bucket = self.bucket_of(Shape::of(selector).1);
        self.list_mut(bucket).push_back(slot)
    }

    #[cold]
    fn note_added(&mut self, place: Place) {
        // SAFETY: the queue owns the node, and only growing touches it.
        let added = unsafe { place.as_ref() };
        let shape = Shape::of(&added.receive.selector).0;
        let uncommon: usize = self.others.iter().map(|&(_, count)| count).sum();
        if let Some((_, count)) = self.others.iter_mut().find(|other| other.0 == shape) {
            *count += 1;
        } else if uncommon + 1 == self.len() {
            self.common = shape;
        } else if shape != self.common {
            self.others.push((shape, 1));
        }
        self.relabel(added, Some(place));
        if self.room == 0 {
            self.grow();
        }
    }

    #[inline(never)]
    fn note_removed(&mut self, removed: Slot) -> Slot {
        let shape = Shape::of(&removed.receive.selector).0;
        self.others.retain_mut(|(other, count)| {
            *count -= usize::from(*other == shape);
            *count > 0
        });
        self.relabel(&removed, None);
        removed
    }

    /// Each new bucket is filled from one old one, so it keeps the order of posting.
    #[cold]
    fn grow(&mut self) {
        let larger = empty_buckets(2 * self.buckets.len());
        let mut old = mem::replace(&mut self.buckets, larger);
        (self.shift, self.room, self.labels) = (self.shift - 1, old.len(), None);
        for slot in old.iter_mut().flat_map(List::drain) {
            let key = Shape::of(&slot.receive.selector).1;
            self.list_mut(self.bucket_of(key)).push_back(slot);
        }
    }

    /// Notes that `request` is now at `place`, or gone.
    #[inline(always)]
    fn relabel(&mut self, request: &Request, place: Option<Place>) {
        self.labels.take_if(|labels| labels.updates_left == 0);
        self.uniform = match self.others.is_empty() && self.labels.is_none() {
            true => self.common,
            false => Shape::NONE,
        };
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

    /// [Fills](Request::fill) and removes the oldest receive that takes a message, if all receives have
    /// one shape. Otherwise use [`find`](Self::find).
    #[inline(always)]
    pub(crate) fn fill(&mut self, tag: u64, source: PeerId, bytes: &[u8]) -> Option<Slot> {
        // Without a source in its key, the lookup need not wait for the peer's.
        if self.uniform.source_mask == 0 {
            return self.fill_by((tag & self.uniform.mask, 0), bytes);
        }
        if !self.is_uniform() {
            cold_path();
            return None;
        }
        self.fill_by(self.uniform.key(tag, source), bytes)
    }

    #[inline(always)]
    fn fill_by(&mut self, key: Key, bytes: &[u8]) -> Option<Slot> {
        let slot = self.list_mut(self.bucket_of(key)).remove_first_if(
            |it| Shape::of(&it.receive.selector).1 == key,
            #[inline(always)]
            |it| it.fill(bytes),
        )?;
        self.room += 1;
        Some(slot)
    }

    #[inline(always)]
    pub(crate) fn find(&mut self, tag: u64, source: PeerId) -> Option<Match<'_>> {
        let (bucket, place) = match self.others.is_empty() {
            true => self.find_as(self.common, tag, source),
            false => self.find_among_shapes(tag, source),
        }?;
        Some(Match {
            queue: self,
            bucket,
            place,
        })
    }

    /// The oldest receive that takes the message, in the bucket where one of this shape would be.
    #[inline(always)]
    fn find_as(&self, shape: Shape, tag: u64, source: PeerId) -> Option<(Bucket, Place)> {
        let bucket = self.bucket_of(shape.key(tag, source));
        let mut receives = self.list(bucket).iter();
        let (place, _) = receives.find(|(_, it)| it.receive.selector.takes(tag, source))?;
        Some((bucket, place))
    }

    #[inline(never)]
    fn find_among_shapes(&self, tag: u64, source: PeerId) -> Option<(Bucket, Place)> {
        let shapes = self
            .others
            .iter()
            .map(|&(shape, _)| shape)
            .chain([self.common]);
        let found = shapes.filter_map(|shape| self.find_as(shape, tag, source));
        // SAFETY: the queue owns the nodes.
        found.min_by_key(|(_, place)| unsafe { place.as_ref() }.receive.serial)
    }

    /// Removes the oldest receive that has `label`.
    pub(crate) fn remove(&mut self, label: Label) -> Option<Slot> {
        let len = self.len();
        if len == 0 {
            return None;
        }
        self.uniform = Shape::NONE;
        let labels = self.labels.get_or_insert_with(|| {
            let receives = self.buckets.iter().flat_map(List::iter);
            let places = receives.flat_map(|(place, it)| labels_of(it).map(move |it| (it, place)));
            Box::new(Labels {
                places: places.collect(),
                updates_left: 0,
            })
        });
        labels.updates_left = len + self.buckets.len() / 16;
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

    /// Every receive, in no order.
    pub(crate) fn iter(&self) -> impl Iterator<Item = &Request> + Clone {
        self.buckets.iter().flat_map(List::iter).map(|(_, it)| it)
    }

    /// Every receive, oldest first.
    pub(crate) fn into_receives(mut self) -> Vec<Slot> {
        let mut all: Vec<_> = self.buckets.iter_mut().flat_map(List::drain).collect();
        all.sort_unstable_by_key(|slot| slot.receive.serial);
        all
    }
}
