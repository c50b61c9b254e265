//! Shared ownership of bytes that others may touch.
#![allow(unsafe_code)]

use std::{
    any::Any,
    fmt,
    num::NonZeroUsize,
    ops::{Range, RangeBounds},
    os::fd::{BorrowedFd, OwnedFd},
    ptr::NonNull,
    sync::{Arc, OnceLock},
};

use ucrux_ucs::sys::{Mapping, unmaps::report_unmap};

use super::{file::FileMapping, region::Kept};
use crate::{AtomicOp, AtomicWord, Error, Result, SetupError, Span};

/// Where memory lives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryType {
    /// The host's ordinary memory.
    #[default]
    Host,
    /// An NVIDIA GPU's memory, which the processor cannot touch.
    Cuda,
}

impl fmt::Display for MemoryType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Host => "host",
            Self::Cuda => "cuda",
        })
    }
}

/// Owns the bytes behind a [`Memory`].
///
/// # Safety
///
/// [`bytes`](Self::bytes) must always return the same initialized, readable and writable range,
/// which stays valid until the value is dropped. While [`is_exposed`](Self::is_exposed) is false,
/// nothing may touch the range except through the `Memory`. Unless the
/// [`memory_type`](Self::memory_type) is `Host`, the range is a device's, and is never dereferenced.
#[allow(unused_variables)]
pub unsafe trait Allocation: Any + Send + Sync {
    /// The range.
    fn bytes(&self) -> NonNull<[u8]>;

    /// Whether another process or a device may reach the bytes by its own means.
    fn is_exposed(&self) -> bool {
        false
    }

    /// Where the range lives. It never changes.
    fn memory_type(&self) -> MemoryType {
        MemoryType::Host
    }

    /// The file that the range is a shared mapping of, and the offset of its first byte there.
    fn file(&self) -> Option<(BorrowedFd<'_>, u64)> {
        None
    }

    /// For device memory: fills `into` from `offset` and waits for that, or gives `OutOfRange`.
    fn read_device(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// For device memory: copies `bytes` to `offset` and waits for that, or gives `OutOfRange`.
    fn write_device(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// For device memory: a dma-buf with the bytes in `range`, which is inside and not empty, and the
    /// offset of the first one there. The dma-buf starts at a page boundary.
    #[doc(hidden)]
    fn export_dma_buf(&self, range: Range<usize>) -> Result<(OwnedFd, u64), SetupError> {
        Err(Error::Unsupported.into())
    }
}

// SAFETY: a mapping owns its range. A shared one reports itself as exposed.
unsafe impl Allocation for Mapping {
    fn bytes(&self) -> NonNull<[u8]> {
        NonNull::slice_from_raw_parts(self.start(), self.size())
    }

    fn is_exposed(&self) -> bool {
        self.is_shared()
    }
}

/// A vector whose contents are reached only through the pointer.
struct Heap {
    owner: Vec<u8>,
    bytes: Foreign,
}

// SAFETY: the vector is neither used nor resized until it is taken back out.
unsafe impl Allocation for Heap {
    fn bytes(&self) -> NonNull<[u8]> {
        self.bytes.0
    }
}

/// Bytes that somebody else owns.
#[derive(Clone, Copy)]
struct Foreign(NonNull<[u8]>);

// SAFETY: the pointer is only used for accesses that tolerate races, or under exclusive ownership.
unsafe impl Send for Foreign {}
// SAFETY: as above.
unsafe impl Sync for Foreign {}

// SAFETY: `Memory::from_raw` passes the duty on to its caller.
unsafe impl Allocation for Foreign {
    fn bytes(&self) -> NonNull<[u8]> {
        self.0
    }

    fn is_exposed(&self) -> bool {
        true
    }
}

/// Bytes that peers, devices and other threads may touch at any moment.
///
/// For that reason it lends no slice while anything else can reach it; copy in and out with
/// [`read`](Self::read) and [`write`](Self::write). A race gives unspecified bytes, never undefined
/// behaviour. Clones share the bytes, and every operation in flight holds one, so no order of drops
/// frees memory under a transfer.
///
/// Device memory has no [`span`](Self::span), slice or [`atomic`](Self::atomic). Its `read` and
/// `write` go through the device's driver, and block for some microseconds.
#[derive(Clone)]
pub struct Memory {
    bytes: Foreign,
    memory_type: MemoryType,
    owner: Arc<Owner<dyn Allocation>>,
}

struct Owner<A: ?Sized> {
    /// Dropped before the bytes are.
    kept: OnceLock<Kept>,
    /// So is this.
    release: OnceLock<Release>,
    allocation: A,
}

/// Tells the registration caches, when it is dropped, that these addresses are given up.
struct Release(Range<usize>);

impl Drop for Release {
    fn drop(&mut self) {
        report_unmap(self.0.clone());
    }
}

impl Memory {
    /// `len` zeroed, page-aligned bytes of host memory.
    pub fn new(len: usize) -> Result<Self, SetupError> {
        if len == 0 {
            return Ok(Vec::new().into());
        }
        Mapping::anonymous(len)
            .map(Self::from_allocation)
            .map_err(|error| SetupError::os(format_args!("allocate {len} bytes"), error))
    }

    /// Like [`new`](Self::new), at `address`.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless `address` is page-aligned and there are bytes, and `Busy` if
    /// something is mapped in the range.
    pub fn new_at(address: NonZeroUsize, len: usize) -> Result<Self, SetupError> {
        Mapping::anonymous_at(Some(address), len)
            .map(Self::from_allocation)
            .map_err(|error| Mapping::explain_failure_at(address, len, error))
    }

    /// Memory owned by `allocation`, which is dropped with the last clone.
    pub fn from_allocation(allocation: impl Allocation) -> Self {
        let owner = Arc::new(Owner {
            kept: OnceLock::new(),
            release: OnceLock::new(),
            allocation,
        });
        Self {
            bytes: Foreign(owner.allocation.bytes()),
            memory_type: owner.allocation.memory_type(),
            owner,
        }
    }

    /// Host memory that the caller owns.
    ///
    /// # Safety
    ///
    /// `bytes` must stay valid for each access made through the result and its clones, operations
    /// in flight and peers with a key included, and no Rust reference may alias bytes being written.
    pub unsafe fn from_raw(bytes: NonNull<[u8]>) -> Self {
        Self::from_allocation(Foreign(bytes))
    }

    /// Maps `len` bytes of `file` from `offset`, shared with its other users. Once they are
    /// registered, peers on this host map them too, and reach them as fast as allocated memory.
    ///
    /// # Errors
    ///
    /// `InvalidArgument` unless it is a memory file (`memfd_create`) with those bytes, sealed
    /// against shrinking and not made of huge pages. Touching any other file may raise SIGBUS.
    pub fn map_file(file: BorrowedFd<'_>, offset: u64, len: usize) -> Result<Self, SetupError> {
        FileMapping::new(file, offset, len).map(Self::from_allocation)
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.bytes.0.len()
    }

    /// Whether there are no bytes.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The first byte's address.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        self.bytes.0.as_ptr().cast()
    }

    /// Where the bytes live.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        self.memory_type
    }

    /// For transports: what [`Allocation::file`] gives.
    pub fn file(&self) -> Option<(BorrowedFd<'_>, u64)> {
        self.owner.allocation.file()
    }

    /// For transports: what [`Allocation::export_dma_buf`] gives.
    #[doc(hidden)]
    pub fn export_dma_buf(&self, range: Range<usize>) -> Result<(OwnedFd, u64), SetupError> {
        if range.is_empty() || range.end > self.len() {
            return Err(Error::OutOfRange.into());
        }
        self.owner.allocation.export_dma_buf(range)
    }

    /// The bytes in `range`; `OutOfRange` if it is not inside, and `Unsupported` on a device.
    #[inline]
    pub fn span(&self, range: impl RangeBounds<usize>) -> Result<Span<'_>> {
        if self.memory_type != MemoryType::Host {
            return Err(Error::Unsupported);
        }
        // SAFETY: the bytes are valid while `self` is borrowed, and no slice is lent meanwhile.
        unsafe { Span::from_raw(self.as_ptr(), self.len()) }.slice(range)
    }

    /// Fills `into` from `offset`; `OutOfRange` if that runs past the end.
    #[inline]
    pub fn read(&self, offset: usize, into: &mut [u8]) -> Result<()> {
        match self.memory_type {
            MemoryType::Host => self.span(offset..)?.read(into),
            _ => self.owner.allocation.read_device(offset, into),
        }
    }

    /// Copies `bytes` to `offset`; `OutOfRange` if that runs past the end.
    #[inline]
    pub fn write(&self, offset: usize, bytes: &[u8]) -> Result<()> {
        match self.memory_type {
            MemoryType::Host => self.span(offset..)?.write(bytes),
            _ => self.owner.allocation.write_device(offset, bytes),
        }
    }

    /// Applies `op` to the aligned word at `offset`, and returns its old value.
    #[inline]
    pub fn atomic<T: AtomicWord>(&self, offset: usize, op: AtomicOp<T>) -> Result<T> {
        self.span(offset..)?.atomic(op.into()).map(T::narrow)
    }

    /// The bytes as a slice, if nothing else can reach them: no clone, no registration, no
    /// operation in flight.
    pub fn as_mut_slice(&mut self) -> Option<&mut [u8]> {
        let on_host = self.memory_type == MemoryType::Host;
        Arc::get_mut(&mut self.owner).filter(|owner| on_host && !owner.allocation.is_exposed())?;
        // SAFETY: this is the only handle, it is borrowed mutably, and the bytes are not exposed.
        Some(unsafe { self.bytes.0.as_mut() })
    }

    /// The vector that this memory was made from, if nothing else can reach it.
    pub fn into_vec(mut self) -> Result<Vec<u8>, Self> {
        let Some(owner) = Arc::get_mut(&mut self.owner) else {
            return Err(self);
        };
        let Some(heap) = (&mut owner.allocation as &mut dyn Any).downcast_mut::<Heap>() else {
            return Err(self);
        };
        owner.kept.take();
        Ok(std::mem::take(&mut heap.owner))
    }

    /// For transports: the addresses of its bytes.
    #[doc(hidden)]
    pub fn addresses(&self) -> Range<usize> {
        self.as_ptr().addr()..self.as_ptr().addr() + self.len()
    }

    /// Whether the pages are this memory's alone, and stay put.
    fn owns_pages(&self) -> bool {
        !self.owner.allocation.is_exposed() && self.memory_type == MemoryType::Host
    }

    /// The place for a lasting registration, if it owns its pages.
    pub(crate) fn kept(&self) -> Option<&OnceLock<Kept>> {
        self.owns_pages().then_some(&self.owner.kept)
    }

    /// Arranges for its release to be reported, if it owns the pages of `part`.
    pub(crate) fn report_release_of(&self, part: &Self) -> bool {
        let (whole, part) = (self.addresses(), part.addresses());
        let owns = self.owns_pages() && whole.start <= part.start && part.end <= whole.end;
        if owns {
            self.owner.release.get_or_init(|| Release(whole));
        }
        owns
    }
}

/// Takes the vector over without copying it.
impl From<Vec<u8>> for Memory {
    fn from(mut owner: Vec<u8>) -> Self {
        let start = NonNull::new(owner.as_mut_ptr()).expect("a vector's pointer is never null");
        let bytes = Foreign(NonNull::slice_from_raw_parts(start, owner.len()));
        Self::from_allocation(Heap { owner, bytes })
    }
}

impl fmt::Debug for Memory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Memory").field(&self.bytes.0).finish()
    }
}
