//! Bytes that others may read too, and that can therefore only be sent.
#![allow(unsafe_code)]

use std::{
    ops::{Deref, Range},
    ptr::NonNull,
    sync::Arc,
};

use bytes::Bytes;
use ucrux_uct::{Memory, transport::Allocation};

use super::{Buffer, Owner};

/// Its bytes stay where they are when it moves.
pub(super) enum ReadOnly {
    Bytes(Bytes),
    /// Making `Bytes` of it would allocate.
    Arc(Arc<[u8]>),
}

impl ReadOnly {
    /// The `range` of its bytes, for a transport to read.
    ///
    /// # Safety
    ///
    /// Nothing may write the result.
    pub(super) unsafe fn share(&self, range: Range<usize>) -> Memory {
        let whole = match self {
            Self::Bytes(bytes) => bytes.clone(),
            Self::Arc(bytes) => Bytes::from_owner(Arc::clone(bytes)),
        };
        Memory::from_allocation(Source(whole.slice(range)))
    }
}

impl Deref for ReadOnly {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Arc(bytes) => bytes,
        }
    }
}

struct Source(Bytes);

// SAFETY: `Bytes` keeps the range valid. It is not writable, but the caller of `share` vouches that
// nothing writes it, and exposed memory gives out no `&mut`.
unsafe impl Allocation for Source {
    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::from(&*self.0)
    }

    fn is_exposed(&self) -> bool {
        true
    }
}

impl From<ReadOnly> for Buffer {
    #[inline]
    fn from(bytes: ReadOnly) -> Self {
        Self::new(
            bytes.as_ptr().cast_mut(),
            bytes.len(),
            Owner::ReadOnly(bytes),
        )
    }
}

impl From<Bytes> for Buffer {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        ReadOnly::Bytes(bytes).into()
    }
}

impl From<Arc<[u8]>> for Buffer {
    #[inline]
    fn from(bytes: Arc<[u8]>) -> Self {
        ReadOnly::Arc(bytes).into()
    }
}

impl From<&'static [u8]> for Buffer {
    #[inline]
    fn from(bytes: &'static [u8]) -> Self {
        Bytes::from_static(bytes).into()
    }
}

impl<const LEN: usize> From<&'static [u8; LEN]> for Buffer {
    #[inline]
    fn from(bytes: &'static [u8; LEN]) -> Self {
        bytes.as_slice().into()
    }
}

impl From<&'static str> for Buffer {
    #[inline]
    fn from(text: &'static str) -> Self {
        text.as_bytes().into()
    }
}
