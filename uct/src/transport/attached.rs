//! A peer's region that a key keeps mapped, so that an access needs no call to the driver.
#![allow(unsafe_code)]

use std::{
    any::Any,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Acquire},
    },
};

use crate::{Access, Span};

/// What [`MappedMemory::attach`](super::MappedMemory::attach) gives. The default grants nothing.
#[derive(Debug, Default)]
pub struct AttachedRegion {
    /// Addresses, whose provenance is exposed.
    start: usize,
    guard: usize,
    secret: u64,
    len: usize,
    access: Access,
    _mapping: Option<Arc<dyn Any + Send + Sync>>,
}

impl AttachedRegion {
    /// The region's owner grants `access` for as long as `guard` holds `secret`.
    ///
    /// # Safety
    ///
    /// `bytes` and `guard` must stay valid while `mapping` lives, also after a revocation.
    pub unsafe fn new(
        bytes: Span<'_>,
        access: Access,
        guard: &AtomicU64,
        secret: u64,
        mapping: Arc<dyn Any + Send + Sync>,
    ) -> Self {
        Self {
            start: bytes.as_ptr().expose_provenance(),
            guard: ptr::from_ref(guard).expose_provenance(),
            secret,
            len: bytes.len(),
            access,
            _mapping: Some(mapping),
        }
    }

    /// Keeps only what the key claims too.
    pub(crate) fn within(mut self, access: Access, len: usize) -> Self {
        (self.access, self.len) = (self.access & access, self.len.min(len));
        self
    }

    #[inline(always)]
    pub(crate) fn bytes(&self, right: Access, offset: usize, len: usize) -> Option<Span<'_>> {
        if right.is_empty() || !self.access.contains(right) || offset.checked_add(len)? > self.len {
            return None;
        }
        // SAFETY: only `new` grants a right, and its caller has vouched for the guard and the bytes.
        unsafe {
            let guard = &*ptr::with_exposed_provenance::<AtomicU64>(self.guard);
            let start = ptr::with_exposed_provenance_mut(self.start + offset);
            (guard.load(Acquire) == self.secret).then(|| Span::from_raw(start, len))
        }
    }
}
