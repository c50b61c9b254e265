//! What messages are matched by.

use std::num::NonZeroU64;

/// How a worker knows one of its peers. A new connection to the same worker gets a new id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct PeerId(pub(crate) NonZeroU64);

impl PeerId {
    /// The first id that has this index.
    pub(crate) fn first_at(index: usize) -> Self {
        Self(NonZeroU64::new(1 << 32 | index as u64).expect("the generation is not zero"))
    }

    /// The next id that has the same index.
    pub(crate) fn successor(self) -> Self {
        (self.0.checked_add(1 << 32)).map_or_else(|| Self::first_at(self.index()), Self)
    }

    /// A small number that none of the worker's other live peers has, to index tables with.
    #[inline]
    pub fn index(self) -> usize {
        self.0.get() as u32 as usize
    }

    /// The id as a number, which is never zero.
    #[inline]
    pub fn to_bits(self) -> u64 {
        self.0.get()
    }

    /// Undoes [`to_bits`](Self::to_bits). Any other number is the id of no peer.
    #[inline]
    pub fn from_bits(bits: u64) -> Option<Self> {
        NonZeroU64::new(bits).map(Self)
    }
}

/// What a message carries beside its bytes. A `u64` converts to a tagged envelope.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Envelope {
    pub(crate) tag: u64,
    pub(crate) data: u64,
    pub(crate) flags: u32,
}

impl Envelope {
    pub(crate) const TAGGED: u32 = 1;
    const HAS_DATA: u32 = 2;

    /// For a message that tagged receives match.
    #[inline]
    pub const fn tagged(tag: u64) -> Self {
        let (data, flags) = (0, Self::TAGGED);
        Self { tag, data, flags }
    }

    /// For a message that untagged receives take, in order.
    #[inline]
    pub const fn untagged() -> Self {
        let (tag, data, flags) = (0, 0, 0);
        Self { tag, data, flags }
    }

    /// Adds a word that the receive's completion shows, and that matching ignores.
    #[inline]
    #[must_use]
    pub const fn with_data(self, data: u64) -> Self {
        let flags = self.flags | Self::HAS_DATA;
        Self {
            data,
            flags,
            ..self
        }
    }

    /// The tag; zero if untagged.
    #[inline]
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The word from [`with_data`](Self::with_data).
    #[inline]
    pub fn data(&self) -> Option<u64> {
        (self.flags & Self::HAS_DATA != 0).then_some(self.data)
    }

    /// Whether it has a tag.
    #[inline]
    pub fn is_tagged(&self) -> bool {
        self.flags & Self::TAGGED != 0
    }
}

impl From<u64> for Envelope {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tagged(tag)
    }
}

/// Which messages a receive takes. A `u64` converts to that exact tag from any peer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    /// Zero outside the mask.
    pub(crate) tag: u64,
    pub(crate) mask: u64,
    pub(crate) source: Option<PeerId>,
    pub(crate) tagged: bool,
}

impl Selector {
    /// Messages with exactly this tag.
    #[inline]
    pub const fn tag(tag: u64) -> Self {
        Self::masked(tag, u64::MAX)
    }

    /// Messages whose tag equals `tag` in the bits that are set in `mask`.
    #[inline]
    pub const fn masked(tag: u64, mask: u64) -> Self {
        Self {
            tag: tag & mask,
            mask,
            source: None,
            tagged: true,
        }
    }

    /// Messages without a tag.
    #[inline]
    pub const fn untagged() -> Self {
        let tagged = false;
        Self {
            tagged,
            ..Self::masked(0, 0)
        }
    }

    /// Narrows it to one peer, or with `None` widens it to all. A receive from one peer fails when
    /// that peer does.
    #[inline]
    #[must_use]
    pub fn source(self, source: impl Into<Option<PeerId>>) -> Self {
        let source = source.into();
        Self { source, ..self }
    }

    #[inline(always)]
    pub(crate) fn matches(&self, message: &MessageInfo) -> bool {
        self.takes(message.envelope.tag, message.source)
    }

    #[inline(always)]
    pub(crate) fn takes(&self, tag: u64, source: PeerId) -> bool {
        tag & self.mask == self.tag && self.source.is_none_or(|named| named == source)
    }
}

impl From<u64> for Selector {
    #[inline]
    fn from(tag: u64) -> Self {
        Self::tag(tag)
    }
}

/// A message that has arrived.
#[derive(Clone, Copy, Debug, Eq)]
#[non_exhaustive]
pub struct MessageInfo {
    /// Its tag and data.
    pub envelope: Envelope,
    /// Its length as sent, also when it was truncated.
    pub len: usize,
    /// Who sent it.
    pub source: PeerId,
    /// Rises in the order of arrival.
    pub(crate) serial: u64,
}

impl MessageInfo {
    /// The serial of a message that takes no part in matching.
    pub(crate) const UNMATCHED: u64 = 0;

    /// Fills a place that has no message.
    pub(crate) const NONE: Self = Self {
        envelope: Envelope::untagged(),
        len: 0,
        source: PeerId(NonZeroU64::MAX),
        serial: Self::UNMATCHED,
    };
}

/// Two messages are equal if they look the same, whenever they came.
impl PartialEq for MessageInfo {
    fn eq(&self, other: &Self) -> bool {
        (self.envelope, self.len, self.source) == (other.envelope, other.len, other.source)
    }
}
