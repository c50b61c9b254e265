//! How drivers name their endpoints and find their state.

use std::{
    num::NonZeroU32,
    ops::{Index, IndexMut},
};

/// An endpoint of one interface: a small index, reused after a close, and a generation that tells
/// the index's users apart. Fit for the wire, since a stale or forged one matches nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[repr(C, align(4))]
pub struct EndpointId {
    pub(crate) index: u32,
    pub(crate) generation: NonZeroU32,
}

impl EndpointId {
    /// The index, which is below the most endpoints that the interface has had at once.
    #[inline]
    pub fn index(self) -> u32 {
        self.index
    }

    /// The id as one number.
    #[inline]
    pub fn to_bits(self) -> u64 {
        u64::from(self.generation.get()) << 32 | u64::from(self.index)
    }

    /// Reads what [`to_bits`](Self::to_bits) gave.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        Some(Self {
            index: bits as u32,
            generation: NonZeroU32::new((bits >> 32) as u32)?,
        })
    }
}

/// A driver's state for each endpoint, in one array.
///
/// Indexing panics for an endpoint that is not in the map, so it suits ids that the core passes
/// in. Use [`get_mut`](Self::get_mut) for ids that were stored or received.
#[derive(Debug)]
pub struct EndpointMap<T>(Vec<Slot<T>>);

/// The generation is `None` exactly if the state is, so a lookup compares only that.
#[derive(Debug)]
struct Slot<T> {
    generation: Option<NonZeroU32>,
    state: Option<T>,
}

impl<T> Slot<T> {
    const VACANT: Self = Self {
        generation: None,
        state: None,
    };

    #[inline(always)]
    #[allow(unsafe_code)]
    fn is_of(&self, id: EndpointId) -> bool {
        let matches = self.generation == Some(id.generation);
        // SAFETY: the two fields are only ever set together.
        unsafe { std::hint::assert_unchecked(!matches || self.state.is_some()) };
        matches
    }
}

impl<T> Default for EndpointMap<T> {
    fn default() -> Self {
        Self(Vec::new())
    }
}

impl<T> EndpointMap<T> {
    /// Stores the state of a new endpoint.
    pub fn insert(&mut self, id: EndpointId, state: T) {
        let index = id.index as usize;
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || Slot::VACANT);
        }
        let (generation, state) = (Some(id.generation), Some(state));
        self.0[index] = Slot { generation, state };
    }

    /// Takes an endpoint's state out.
    pub fn remove(&mut self, id: EndpointId) -> Option<T> {
        let slot = self
            .0
            .get_mut(id.index as usize)
            .filter(|it| it.is_of(id))?;
        std::mem::replace(slot, Slot::VACANT).state
    }

    /// An endpoint's state, unless it was removed.
    #[inline]
    pub fn get(&self, id: EndpointId) -> Option<&T> {
        let slot = self.0.get(id.index as usize)?;
        slot.is_of(id).then_some(&slot.state)?.as_ref()
    }

    /// An endpoint's state, unless it was removed.
    #[inline]
    pub fn get_mut(&mut self, id: EndpointId) -> Option<&mut T> {
        let slot = self.0.get_mut(id.index as usize)?;
        slot.is_of(id).then_some(&mut slot.state)?.as_mut()
    }

    /// The endpoint that has `index` now.
    #[inline]
    pub fn id_at(&self, index: u32) -> Option<EndpointId> {
        let generation = self.0.get(index as usize)?.generation?;
        Some(EndpointId { index, generation })
    }

    /// Every endpoint's state.
    pub fn values(&self) -> impl Iterator<Item = &T> {
        self.0.iter().filter_map(|slot| slot.state.as_ref())
    }

    /// Every endpoint, with its state.
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (EndpointId, &mut T)> {
        (0..).zip(&mut self.0).filter_map(|(index, slot)| {
            let (generation, state) = (slot.generation?, slot.state.as_mut()?);
            Some((EndpointId { index, generation }, state))
        })
    }
}

impl<T> Index<EndpointId> for EndpointMap<T> {
    type Output = T;

    #[inline]
    fn index(&self, id: EndpointId) -> &T {
        self.get(id).expect("the endpoint is in the map")
    }
}

impl<T> IndexMut<EndpointId> for EndpointMap<T> {
    #[inline]
    fn index_mut(&mut self, id: EndpointId) -> &mut T {
        self.get_mut(id).expect("the endpoint is in the map")
    }
}
