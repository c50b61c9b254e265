//! The block sizes.

use std::fmt;

/// One of the pool's block sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum SizeClass {
    /// 8 KiB.
    Small,
    /// 64 KiB.
    Medium,
    /// 2 MiB.
    Large,
}

impl SizeClass {
    pub(super) const ALL: [Self; 3] = [Self::Small, Self::Medium, Self::Large];

    /// The smallest class that holds `size` bytes. There is none for 0 or above 2 MiB.
    #[inline]
    pub fn fitting(size: usize) -> Option<Self> {
        let fits = |class: &Self| (1..=class.size()).contains(&size);
        Self::ALL.into_iter().find(fits)
    }

    /// The length of a block in bytes.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Small => 8 << 10,
            Self::Medium => 64 << 10,
            Self::Large => 2 << 20,
        }
    }

    /// How many blocks move between a cache and a bucket at once. A cache holds twice as many.
    #[inline]
    pub(super) const fn batch(self) -> usize {
        match self {
            Self::Small => 64,
            Self::Medium => 32,
            Self::Large => 8,
        }
    }
}

impl fmt::Display for SizeClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Small => "8 KiB",
            Self::Medium => "64 KiB",
            Self::Large => "2 MiB",
        })
    }
}
