//! The bytes that an operation owns until it completes.
#![allow(unsafe_code)]

use std::{
    fmt,
    mem::{self, ManuallyDrop},
    ops::{Range, RangeBounds},
    ptr::{self, NonNull},
    sync::Arc,
};

use ucrux_uct::{
    self as uct, Error, Memory, MemoryType, Result, Span, Writer, transport::Allocation,
};

use crate::{Context, region::Registered};

/// The source or destination of an operation, which owns it until its completion gives it back.
///
/// A `Vec<u8>`, [`Memory`] or [`Region`](crate::Region) becomes one without being copied. A receive
/// or get fills at most the buffer's length, and never changes that length.
pub struct Buffer {
    /// Meaningless for a list.
    start: *mut u8,
    len: usize,
    /// Dropped by hand, so that a buffer without one costs no call.
    owner: ManuallyDrop<Owner>,
}

enum Owner {
    /// The caller of `from_raw`; or nobody, for an empty buffer.
    Caller,
    Vec(Vec<u8>),
    /// A vector that a transport may hold too, for now.
    Lent(Arc<Memory>),
    Memory(Arc<Memory>),
    Region(Arc<Registered>),
    List(Box<List>),
}

struct List {
    /// None is a list itself.
    parts: Vec<Buffer>,
    /// The offset after each part.
    ends: Vec<usize>,
}

// SAFETY: every owner is `Send + Sync`, and `from_raw` passes the duty on to its caller.
unsafe impl Send for Buffer {}
// SAFETY: a shared buffer is only read.
unsafe impl Sync for Buffer {}

impl Drop for Buffer {
    #[inline(always)]
    fn drop(&mut self) {
        #[inline(never)]
        fn release(_: Owner) {}

        if !matches!(*self.owner, Owner::Caller) {
            release(self.take_owner());
        }
    }
}

impl Buffer {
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

    /// The part in `range`; `OutOfRange` if that is not inside, and `Unsupported` for a list.
    pub fn slice(mut self, range: impl RangeBounds<usize>) -> Result<Self> {
        let Range { start, end } = resolve(range, self.len)?;
        if self.is_list() {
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

    /// The first byte's address; for a list, that of its first part.
    #[inline]
    pub fn as_ptr(&self) -> *mut u8 {
        match &*self.owner {
            Owner::List(list) => list.parts.first().map_or(self.start, |part| part.start),
            _ => self.start,
        }
    }

    /// The bytes, if nothing else can reach them: the buffer is a vector, or raw.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        // SAFETY: a vector is ours alone, and the caller of `from_raw` vouches for raw bytes.
        (self.is_plain()).then(|| unsafe { std::slice::from_raw_parts(self.start, self.len) })
    }

    /// Where the bytes live. A list is on a device if any part is.
    #[inline]
    pub fn memory_type(&self) -> MemoryType {
        match &*self.owner {
            Owner::Caller | Owner::Vec(_) | Owner::Lent(_) => MemoryType::Host,
            Owner::Memory(memory) => memory.memory_type(),
            Owner::Region(region) => region.memory.memory_type(),
            Owner::List(list) => list.memory_type(),
        }
    }

    /// The bytes as a vector: the one that the buffer was made from, or else a copy.
    pub fn into_vec(mut self) -> Vec<u8> {
        match &mut *self.owner {
            Owner::Vec(vec) if vec.as_ptr() == self.start => {
                vec.truncate(self.len);
                mem::take(vec)
            }
            Owner::List(list) => list.parts.drain(..).flat_map(Self::into_vec).collect(),
            _ => self.read_all().unwrap_or_default(),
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

    #[inline]
    pub(crate) fn is_on_device(&self) -> bool {
        self.memory_type() != MemoryType::Host
    }

    /// A host copy of all its bytes, wherever they live.
    pub(crate) fn read_all(&self) -> Result<Vec<u8>> {
        let mut copy = Vec::new();
        copy.try_reserve_exact(self.len)
            .map_err(|_| Error::OutOfMemory)?;
        let parts = match &*self.owner {
            Owner::List(list) => &list.parts[..],
            _ => std::slice::from_ref(self),
        };
        for part in parts.iter().filter(|part| !part.is_empty()) {
            let start = copy.len();
            copy.resize(start + part.len, 0);
            match part.memory() {
                Some((memory, offset)) => memory.read(offset, &mut copy[start..]),
                None => part.span(0, part.len)?.read(&mut copy[start..]),
            }?;
        }
        Ok(copy)
    }

    pub(crate) fn is_list(&self) -> bool {
        matches!(*self.owner, Owner::List(_))
    }

    /// The [`Memory`] that it was made from.
    pub(crate) fn whole_memory(&self) -> Option<&Memory> {
        match &*self.owner {
            Owner::Memory(memory) => Some(memory),
            _ => None,
        }
    }

    /// The shared memory behind it, and its offset there.
    fn memory(&self) -> Option<(&Memory, usize)> {
        let memory = match &*self.owner {
            Owner::Lent(memory) | Owner::Memory(memory) => memory,
            Owner::Region(region) => &region.memory,
            _ => return None,
        };
        Some((memory, self.start.addr() - memory.as_ptr().addr()))
    }

    /// The contiguous part that holds the byte at `offset`, and the offset within that part.
    pub(crate) fn part_at(&mut self, offset: usize) -> (&mut Self, usize) {
        if !self.is_list() {
            return (self, offset);
        }
        let Owner::List(list) = &mut *self.owner else {
            unreachable!("a list");
        };
        let (index, offset) = list.locate(offset);
        (&mut list.parts[index], offset)
    }

    /// From one to `len` of the bytes at `offset`, which must be inside. Every copy by the
    /// processor goes through here.
    #[inline]
    pub(crate) fn span(&self, offset: usize, len: usize) -> Result<Span<'_>> {
        let (part, offset) = match &*self.owner {
            Owner::List(list) => {
                let (index, offset) = list.locate(offset);
                (&list.parts[index], offset)
            }
            _ => (self, offset),
        };
        if !part.is_plain() && part.memory_type() != MemoryType::Host {
            return Err(Error::Unsupported);
        }
        // SAFETY: the owner keeps the host bytes valid, and only `write` writes through the span.
        let whole = unsafe { Span::from_raw(part.start, part.len) };
        whole.slice(offset..part.len.min(offset + len))
    }

    /// Appends the bytes in `range`, which must be inside and in host memory.
    #[inline]
    pub(crate) fn pack(&self, mut range: Range<usize>, writer: &mut Writer<'_>) {
        while !range.is_empty() {
            let span = self.span(range.start, range.len());
            let span = span.expect("checked when the operation was accepted");
            writer.put_span(span);
            range.start += span.len();
        }
    }

    /// Copies as much of `bytes` to `offset` as fits.
    #[inline(always)]
    pub(crate) fn write(&mut self, offset: usize, bytes: &[u8]) -> Result<()> {
        let bytes = &bytes[..bytes.len().min(self.len.saturating_sub(offset))];
        if !self.is_plain() {
            return self.write_scattered(offset, bytes);
        }
        // SAFETY: the bytes fit, or there are none; and a plain buffer is ours alone.
        unsafe { ucrux_ucs::copy_short(bytes, self.start.wrapping_add(offset)) };
        Ok(())
    }

    #[inline(never)]
    fn write_scattered(&mut self, mut offset: usize, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let (part, inside) = self.part_at(offset);
            let (now, later) = bytes.split_at(bytes.len().min(part.len - inside));
            match part.memory() {
                Some((memory, start)) => memory.write(start + inside, now),
                None => part.span(inside, now.len())?.write(now),
            }?;
            (offset, bytes) = (offset + now.len(), later);
        }
        Ok(())
    }

    /// Lets others keep a vector alive too, until [`reclaim`](Self::reclaim).
    fn lend(&mut self) {
        if let Owner::Vec(vec) = &mut *self.owner {
            *self.owner = Owner::Lent(Arc::new(mem::take(vec).into()));
        }
    }

    /// Exactly the bytes in `range` of a contiguous buffer, in a form that keeps them alive for a
    /// transport whatever happens to the buffer.
    pub(crate) fn share(&mut self, range: Range<usize>) -> Memory {
        assert!(!self.is_list() && range.start <= range.end && range.end <= self.len);
        self.lend();
        let start = NonNull::new(self.start.wrapping_add(range.start)).expect("never null");
        let bytes = NonNull::slice_from_raw_parts(start, range.len());
        match self.memory() {
            Some((memory, _)) if memory.len() == range.len() => memory.clone(),
            Some((memory, offset)) => Memory::from_allocation(Part {
                whole: memory.clone(),
                range: offset + range.start..offset + range.end,
            }),
            // SAFETY: the operation completes only once the transport has let go of the bytes.
            None => unsafe { Memory::from_raw(bytes) },
        }
    }

    /// Makes lent vectors plain again, where nothing else holds them.
    pub(crate) fn reclaim(&mut self) {
        match self.take_owner() {
            Owner::Lent(memory) => {
                *self.owner = match Arc::try_unwrap(memory).map(Memory::into_vec) {
                    Ok(Ok(vec)) => Owner::Vec(vec),
                    Ok(Err(memory)) => Owner::Lent(Arc::new(memory)),
                    Err(memory) => Owner::Lent(memory),
                };
            }
            Owner::List(mut list) => {
                list.parts.iter_mut().for_each(Self::reclaim);
                *self.owner = Owner::List(list);
            }
            owner => *self.owner = owner,
        }
    }

    /// Its registration with one of `context`'s resources, and its offset there.
    pub(crate) fn registration(
        &self,
        context: &Context,
        resource: usize,
    ) -> Option<(&uct::Region, usize)> {
        let Owner::Region(region) = &*self.owner else {
            return None;
        };
        Some((region.with(context, resource)?, self.memory()?.1))
    }

    /// Takes up to `len` bytes off the front of a contiguous buffer.
    pub(crate) fn split_front(&mut self, len: usize) -> Self {
        self.lend();
        let owner = match &*self.owner {
            Owner::Caller => Owner::Caller,
            Owner::Lent(memory) | Owner::Memory(memory) => Owner::Memory(Arc::clone(memory)),
            Owner::Region(region) => Owner::Region(Arc::clone(region)),
            Owner::Vec(_) | Owner::List(_) => unreachable!("lent, and contiguous"),
        };
        let (start, len) = (self.start, len.min(self.len));
        (self.start, self.len) = (start.wrapping_add(len), self.len - len);
        Self::new(start, len, owner)
    }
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

/// A range of other memory, so that a key to it opens nothing else.
struct Part {
    whole: Memory,
    range: Range<usize>,
}

// SAFETY: the range lies in memory that this keeps alive, and it reports itself as exposed.
unsafe impl Allocation for Part {
    fn bytes(&self) -> NonNull<[u8]> {
        let start = NonNull::new(self.whole.as_ptr().wrapping_add(self.range.start));
        NonNull::slice_from_raw_parts(start.expect("never null"), self.range.len())
    }

    fn is_exposed(&self) -> bool {
        true
    }

    fn memory_type(&self) -> MemoryType {
        self.whole.memory_type()
    }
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

/// Copies as much of `bytes` as fits to the start of `to`, without a call if that is little.
#[inline(always)]
pub(crate) fn copy_start(bytes: &[u8], to: &mut [u8]) {
    // SAFETY: no more is copied than `to` holds.
    unsafe { ucrux_ucs::copy_short(&bytes[..bytes.len().min(to.len())], to.as_mut_ptr()) };
}
