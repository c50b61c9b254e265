//! Memory that a memory domain knows.

use std::{
    fmt,
    mem::ManuallyDrop,
    ops::{Deref, RangeBounds},
    sync::Arc,
};

use crate::{
    Access, Md, Memory, MemoryType, Result, Span,
    memory::{key, span},
    transport::Registration,
};

/// [`Memory`] registered with an [`Md`]: a source or destination of zero-copy operations and, with
/// its key, a target for peers. It dereferences to the memory.
///
/// Dropping it revokes the key once the operations that use it have finished.
pub struct Region(pub(crate) Arc<Registered>);

/// What operations in flight hold on to.
pub(crate) struct Registered {
    /// `None` once revoked.
    registration: Option<Box<dyn Registration>>,
    memory: Memory,
    local_key: u64,
    access: Access,
    allocated: bool,
    md: Md,
}

impl Registered {
    fn revoke(&mut self) -> Result<()> {
        if self.md.is_inherited() {
            // The key and the bytes are a parent process's to release.
            std::mem::forget((self.registration.take(), self.memory.clone()));
        } else if let Some(registration) = &mut self.registration {
            registration.revoke()?;
        }
        self.registration = None;
        Ok(())
    }
}

impl Drop for Registered {
    fn drop(&mut self) {
        let Some(registration) = self.registration.take() else {
            return;
        };
        let mut registration = ManuallyDrop::new(registration);
        if !self.md.is_inherited() && registration.abandon().is_ok() {
            drop(ManuallyDrop::into_inner(registration));
        } else {
            // A device may still reach the bytes, or they are a parent process's to release.
            std::mem::forget(self.memory.clone());
        }
    }
}

/// A registration without remote access, which its memory holds.
pub(crate) struct Kept {
    registration: Option<Box<dyn Registration>>,
    md: Md,
}

impl Kept {
    pub(crate) fn new(md: &Md, registration: Box<dyn Registration>) -> Self {
        let (md, registration) = (md.clone(), Some(registration));
        Self { registration, md }
    }
}

impl Drop for Kept {
    fn drop(&mut self) {
        let is_stuck =
            |it: &mut Box<dyn Registration>| self.md.is_inherited() || it.abandon().is_err();
        std::mem::forget(self.registration.take_if(is_stuck));
    }
}

impl Region {
    pub(crate) fn new(
        md: &Md,
        (memory, registration): (Memory, Box<dyn Registration>),
        access: Access,
        allocated: bool,
    ) -> Self {
        Self(Arc::new(Registered {
            local_key: registration.local_key(),
            registration: Some(registration),
            memory,
            access,
            allocated,
            md: md.clone(),
        }))
    }

    /// What peers may do with it.
    pub fn access(&self) -> Access {
        self.0.access
    }

    /// The key to send to peers, for their [`Md::unpack_key`].
    pub fn pack_key(&self) -> Vec<u8> {
        key::pack(&self.0.md, self, self.0.allocated, self.registration())
    }

    /// Whether [`Md::register_cached`] found it in the cache.
    #[doc(hidden)]
    pub fn is_reused(&self) -> bool {
        self.registration().is_reused()
    }

    pub(crate) fn registration(&self) -> &dyn Registration {
        (self.0.registration.as_deref()).expect("a revoked region is consumed")
    }

    /// The bytes in `range`, for a zero-copy operation; `OutOfRange` if it is not inside.
    #[inline]
    pub fn iov(&self, range: impl RangeBounds<usize>) -> Result<Iov<'_>> {
        let (from, to) = span::resolve(range, self.len())?;
        let span = match self.memory_type() {
            MemoryType::Host => self.span(from..to)?,
            _ => Span::empty_at(self.as_ptr().wrapping_add(from)),
        };
        let (region, len) = (self, to - from);
        Ok(Iov { region, span, len })
    }

    /// The bytes as a slice, if nothing else can reach them: no remote access, no operation in
    /// flight, no clone of the memory.
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        let region = Arc::get_mut(&mut self.0).filter(|region| region.access.is_empty())?;
        region.memory.as_mut_slice()
    }

    /// Revokes the key and returns the memory, which from then on no peer or device touches
    /// through this registration. Revoke an allocated region after any other registration of its
    /// memory, since it may move to other pages.
    ///
    /// # Errors
    ///
    /// Gives the region back while an operation of this process uses it (progress, then retry), or
    /// if the device refuses.
    pub fn revoke(mut self) -> Result<Memory, Self> {
        match Arc::get_mut(&mut self.0).map(Registered::revoke) {
            Some(Ok(())) => Ok(self.0.memory.clone()),
            _ => Err(self),
        }
    }
}

impl Deref for Region {
    type Target = Memory;

    #[inline]
    fn deref(&self) -> &Memory {
        &self.0.memory
    }
}

impl fmt::Debug for Region {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Region")
            .field("memory", &self.0.memory)
            .field("access", &self.0.access)
            .finish()
    }
}

/// One piece of a zero-copy operation: a range of a [`Region`].
///
/// The operation keeps the region alive until it finishes. Bytes changed before then may or may
/// not be sent.
#[derive(Clone, Copy, Debug)]
pub struct Iov<'a> {
    pub(crate) region: &'a Region,
    span: Span<'a>,
    len: usize,
}

impl<'a> Iov<'a> {
    /// The bytes that the processor can reach: all of host memory, and none of a device's.
    #[inline]
    pub fn span(&self) -> Span<'a> {
        self.span
    }

    /// The first byte's address, which may be a device's.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.span.as_ptr()
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Where the bytes live.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.region.memory_type()
    }

    /// What the transport's [`Registration::local_key`] returned for the region.
    #[inline]
    pub fn local_key(&self) -> u64 {
        self.region.0.local_key
    }

    #[inline]
    pub(crate) fn belongs_to(&self, md: &Md) -> bool {
        self.region.0.md.is(md)
    }
}

/// One copy of a list: see [`put_list`](crate::EndpointRef::put_list). Like a range, it will
/// never have more fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Piece {
    /// Its offset in the local bytes.
    pub local: usize,
    /// Its offset from the remote place.
    pub remote: usize,
    /// Its length in bytes.
    pub len: usize,
}
