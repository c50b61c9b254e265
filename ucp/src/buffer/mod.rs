//! The bytes that an operation owns until it completes.
#![allow(unsafe_code)]

mod access;
mod generic;
mod read_only;

use std::{
    any::Any,
    fmt,
    mem::{self, ManuallyDrop},
    ops::{Range, RangeBounds},
    ptr,
    sync::Arc,
};

pub(crate) use access::copy_start;
pub use generic::Datatype;
use read_only::ReadOnly;
use ucrux_uct::{Error, Memory, MemoryType, Result};
use zerocopy::FromZeros;

use crate::{Completion, Operation, region::Registered};

/// The source or destination of an operation, which owns it until its completion gives it back.
///
/// A `Vec<u8>`, [`Memory`] or [`Region`](crate::Region) becomes one without being copied. A receive
/// or get fills at most the buffer's length, and never changes that length.
///
/// So does `bytes::Bytes`, an `Arc<[u8]>` or a static slice. Such a buffer is read-only: a receive or
/// get refuses it as `InvalidArgument`.
pub struct Buffer {
    /// Meaningless unless it is contiguous.
    start: *mut u8,
    len: usize,
    /// Dropped by hand, so that a buffer without one costs no call.
    owner: ManuallyDrop<Owner>,
}

/// The plain ones come first, so that one comparison tells them from the rest. A whole word for the tag
/// has it moved in aligned words, which the processor forwards from store to load.
#[repr(usize)]
enum Owner {
    /// The caller of `from_raw`; or nobody, for an empty buffer.
    Caller,
    Vec(Vec<u8>),
    ReadOnly(ReadOnly),
    /// A vector that a transport may hold too, for now.
    Lent(Arc<Memory>),
    Memory(Arc<Memory>),
    Region(Arc<Registered>),
    List(Box<List>),
    Generic(Box<dyn Datatype>),
    /// No bytes yet; a receive makes it a vector of at most this many.
    UpTo(usize),
}

struct List {
    /// None is a list itself.
    parts: Vec<Buffer>,
    /// The offset after each part.
    ends: Vec<usize>,
}

// SAFETY: every owner is `Send`, and `from_raw` passes the duty on to its caller.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer is only read, and a datatype is used only through `&mut`.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(owner: Owner) {
            drop(owner);
        }
        if !self.is_raw() {
            release(self.take_owner());
        }
    }
}

impl Buffer {
    /// Whether the caller of `from_raw` owns its bytes.
    #[inline(always)]
    pub(crate) fn is_raw(&self) -> bool {
        matches!(*self.owner, Owner::Caller)
    }

    /// # Safety
    ///
    /// It must be [raw](Self::is_raw), and its bytes must from now on be used only through the copy.
    #[inline(always)]
    pub(crate) unsafe fn copy_raw(&self) -> Self {
        Self::new(self.start, self.len, Owner::Caller)
    }

    #[inline(always)]
    fn new(start: *mut u8, len: usize, owner: Owner) -> Self {
        let owner = ManuallyDrop::new(owner);
        Self { start, len, owner }
    }

    /// The bytes stay valid only for as long as the result is kept.
    #[inline(always)]
    fn take_owner(&mut self) -> Owner {
        mem::replace(&mut self.owner, Owner::Caller)
    }

    /// Host memory that the caller owns. Making it allocates nothing.
    ///
    /// # Safety
    ///
    /// Until the buffer is dropped, or the operation that owns it completes, the bytes must stay
    /// valid from any thread. Nothing may write them while they are sent, or touch them while they
    /// are received into. Only the latter needs them to be writable. `start` may be null if `len`
    /// is zero.
    #[inline]
    pub unsafe fn from_raw(start: *mut u8, len: usize) -> Self {
        let start = if start.is_null() {
            ptr::dangling_mut()
        } else {
            start
        };
        Self::new(start, len, Owner::Caller)
    }

    /// For a message of unknown length: no bytes until a receive matches, and then a new vector of
    /// the message's length. One of more than `limit` bytes is truncated.
    pub fn up_to(limit: usize) -> Self {
        Self::new(ptr::dangling_mut(), 0, Owner::UpTo(limit))
    }

    #[inline(always)]
    pub(crate) fn is_unallocated(&self) -> bool {
        matches!(*self.owner, Owner::UpTo(_))
    }

    /// Gives an unallocated buffer its bytes, for a message of `len`.
    pub(crate) fn fit(&mut self, len: usize) -> Result<()> {
        if let Owner::UpTo(limit) = *self.owner {
            *self = zeroed(len.min(limit))?.into();
        }
        Ok(())
    }

    /// The bytes that `datatype` packs for a send or a put, or unpacks for a receive or a get. They
    /// are copied on each side, in pieces of up to 64 KiB if the message is long.
    pub fn generic(datatype: impl Datatype) -> Self {
        let len = datatype.packed_len();
        Self::new(ptr::dangling_mut(), len, Owner::Generic(Box::new(datatype)))
    }

    /// The value that a [generic](Self::generic) buffer was made from, if that is a `T`.
    pub fn into_datatype<T: Datatype>(mut self) -> Result<T, Self> {
        match self.take_owner() {
            Owner::Generic(it) if (&*it as &dyn Any).is::<T>() => {
                Ok(*(it as Box<dyn Any>).downcast().expect("just checked"))
            }
            owner => {
                *self.owner = owner;
                Err(self)
            }
        }
    }

    /// A scatter list: `parts`, one after another. Lists among them are flattened.
    pub fn list(parts: impl IntoIterator<Item = Buffer>) -> Self {
        let parts: Vec<_> = parts.into_iter().flat_map(Self::into_parts).collect();
        let mut len = 0usize;
        let end_of = |part: &Buffer| {
            len = len.checked_add(part.len).expect("lengths fit in memory");
            len
        };
        let ends = parts.iter().map(end_of).collect();
        let owner = Owner::List(Box::new(List { parts, ends }));
        Self::new(ptr::dangling_mut(), len, owner)
    }

    pub(crate) fn of_region(region: &Arc<Registered>) -> Self {
        let owner = Owner::Region(Arc::clone(region));
        Self::new(region.memory.as_ptr(), region.memory.len(), owner)
    }

    /// The part in `range`; `OutOfRange` if that is not inside, and `Unsupported` for a list or a
    /// generic buffer.
    pub fn slice(mut self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve(range, self.len)?;
        if !self.is_contiguous() {
            return Err(Error::Unsupported);
        }
        (self.start, self.len) = (self.start.wrapping_add(start), end - start);
        Ok(self)
    }

    /// The length in bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether there are no bytes.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The first byte's address; for a list, that of its first part; for a generic buffer, null.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        match &*self.owner {
            Owner::List(list) => list.parts.first().map_or(self.start, Self::as_ptr),
            Owner::Generic(_) => ptr::null_mut(),
            _ => self.start,
        }
    }

    /// The bytes, if nothing else can write them: the buffer is a vector, read-only, or raw.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        let is_still = matches!(
            *self.owner,
            Owner::Caller | Owner::Vec(_) | Owner::ReadOnly(_)
        );
        // SAFETY: nothing else writes an owner's bytes, and the caller of `from_raw` vouches for raw ones.
        is_still.then(|| unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }

    /// Where the bytes live. A list is on a device if any part is.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        match &*self.owner {
            Owner::Memory(memory) => memory.memory_type(),
            Owner::Region(region) => region.memory.memory_type(),
            Owner::List(list) => list.memory_type(),
            _ => MemoryType::Host,
        }
    }

    /// The bytes as a vector: the one that the buffer was made from, or else a copy.
    ///
    /// # Errors
    ///
    /// If a copy needs more memory than there is, or a device or a datatype fails to make it.
    #[inline]
    pub fn try_into_vec(self) -> Result<Vec<u8>> {
        self.into_bytes(usize::MAX)
    }

    /// Like [`try_into_vec`](Self::try_into_vec), for a buffer that was made from a vector.
    ///
    /// # Panics
    ///
    /// If it is of another kind, and copying it fails.
    #[inline]
    pub fn into_vec(self) -> Vec<u8> {
        (self.try_into_vec()).unwrap_or_else(|error| panic!("cannot copy a buffer: {error}"))
    }

    /// The first `len` bytes: in the vector that the buffer was made from, or else in a copy.
    #[inline(always)]
    pub(crate) fn into_bytes(self, len: usize) -> Result<Vec<u8>> {
        // With the caller's own result type, the usual result too would pass through memory.
        #[cold]
        #[inline(never)]
        fn copy(start: *mut u8, whole: usize, owner: Owner, len: usize) -> Result<Box<[u8]>> {
            Buffer::new(start, whole, owner)
                .read_start(len)
                .map(Vec::into)
        }
        let mut parts = ManuallyDrop::new(self);
        let len = len.min(parts.len);
        match parts.take_owner() {
            Owner::Vec(mut vec) if vec.as_ptr() == parts.start => {
                vec.truncate(len);
                Ok(vec)
            }
            owner => Ok(copy(parts.start, parts.len, owner, len)?.into_vec()),
        }
    }

    /// The parts of a list, or else the buffer itself.
    pub fn into_parts(mut self) -> Vec<Buffer> {
        match &mut *self.owner {
            Owner::List(list) => mem::take(&mut list.parts),
            _ => vec![self],
        }
    }

    #[inline(always)]
    pub(crate) fn is_plain(&self) -> bool {
        matches!(*self.owner, Owner::Caller | Owner::Vec(_))
    }

    /// Fails if any part is read-only.
    pub(crate) fn check_writable(&self) -> Result<()> {
        match &*self.owner {
            Owner::ReadOnly(_) => Err(Error::InvalidArgument),
            Owner::List(list) => list.parts.iter().try_for_each(Self::check_writable),
            _ => Ok(()),
        }
    }

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.memory_type() != MemoryType::Host
    }

    #[inline]
    pub(crate) fn is_contiguous(&self) -> bool {
        !matches!(*self.owner, Owner::List(_) | Owner::Generic(_))
    }

    /// Whether the processor can reach all of its bytes where they are.
    #[inline]
    pub(crate) fn is_in_place(&self) -> bool {
        match &*self.owner {
            Owner::List(list) => list.parts.iter().all(Self::is_in_place),
            Owner::Generic(_) => false,
            _ => !self.is_on_device(),
        }
    }
}

/// Large vectors come untouched from the system, so this takes no time in proportion to `len`.
fn zeroed(len: usize) -> Result<Vec<u8>> {
    u8::new_vec_zeroed(len).map_err(|_| Error::OutOfMemory)
}

impl List {
    fn locate(&self, offset: usize) -> (usize, usize) {
        let index = self.ends.partition_point(|&end| end <= offset);
        (index, offset - (self.ends[index] - self.parts[index].len))
    }

    fn memory_type(&self) -> MemoryType {
        let mut kinds = self.parts.iter().map(Buffer::memory_type);
        kinds
            .find(|&kind| kind != MemoryType::Host)
            .unwrap_or_default()
    }
}

fn resolve(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    use std::ops::Bound::{Excluded, Included, Unbounded};
    let start = match range.start_bound() {
        Included(&start) => start,
        Excluded(&before) => before.saturating_add(1),
        Unbounded => 0,
    };
    let end = match range.end_bound() {
        Included(&last) => last.saturating_add(1),
        Excluded(&end) => end,
        Unbounded => len,
    };
    (start <= end && end <= len)
        .then_some(start..end)
        .ok_or(Error::OutOfRange)
}

/// No bytes.
impl Default for Buffer {
    #[inline]
    fn default() -> Self {
        // SAFETY: there are no bytes to vouch for.
        unsafe { Self::from_raw(ptr::null_mut(), 0) }
    }
}

impl From<Vec<u8>> for Buffer {
    #[inline]
    fn from(mut vec: Vec<u8>) -> Self {
        Self::new(vec.as_mut_ptr(), vec.len(), Owner::Vec(vec))
    }
}

impl From<String> for Buffer {
    fn from(text: String) -> Self {
        text.into_bytes().into()
    }
}

impl From<Memory> for Buffer {
    fn from(memory: Memory) -> Self {
        Self::new(
            memory.as_ptr(),
            memory.len(),
            Owner::Memory(Arc::new(memory)),
        )
    }
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Buffer").field("len", &self.len).finish()
    }
}

/// An operation that was not started. It has left no trace, and will have no completion.
#[derive(Debug)]
#[non_exhaustive]
pub struct Rejected {
    /// Why. After `NoResource`, progress, read completions, and try again.
    pub error: Error,
    /// The operation's buffer.
    pub buffer: Buffer,
}

impl Rejected {
    /// The completion of an `operation` that has failed in this way, for a caller that reports every
    /// outcome as one.
    pub fn into_completion(self, operation: Operation) -> Completion {
        let mut completion = Completion::new(operation, self.buffer);
        completion.result = Err(self.error);
        completion
    }
}

/// The refusal of an operation that has no buffer.
impl From<Error> for Rejected {
    fn from(error: Error) -> Self {
        let buffer = Buffer::default();
        Self { error, buffer }
    }
}

impl fmt::Display for Rejected {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.error.fmt(f)
    }
}

impl std::error::Error for Rejected {}

impl From<Rejected> for Error {
    #[inline]
    fn from(rejected: Rejected) -> Self {
        rejected.error
    }
}
