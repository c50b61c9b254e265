//! How the engine and the transports reach a buffer's bytes.

use std::{mem, ops::Range, os::fd::OwnedFd, ptr::NonNull, sync::Arc};

use ucrux_uct::{
    self as uct, Access, Error, Md, Memory, MemoryType, Result, SetupError, Span,
    transport::Allocation,
};

use super::{Buffer, Owner, generic::guarded, zeroed};
use crate::{Context, context::ResourceId};

impl Buffer {
    /// The [`Memory`] that it was made from.
    pub(crate) fn whole_memory(&self) -> Option<&Memory> {
        match &*self.owner {
            Owner::Memory(memory) => Some(memory),
            _ => None,
        }
    }

    /// The shared memory behind it, and its offset there.
    pub(super) fn memory(&self) -> Option<(&Memory, usize)> {
        let memory = match &*self.owner {
            Owner::Lent(memory) | Owner::Memory(memory) => memory,
            Owner::Region(region) => &region.memory,
            _ => return None,
        };
        Some((memory, self.start.addr() - memory.as_ptr().addr()))
    }

    /// The contiguous part that holds the byte at `offset`, and the offset within that part.
    pub(crate) fn part_at(&mut self, offset: usize) -> (&mut Self, usize) {
        if !matches!(*self.owner, Owner::List(_)) {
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
        if !part.is_plain() && !part.is_in_place() {
            return Err(Error::Unsupported);
        }
        // SAFETY: the owner keeps the host bytes valid, and only `write` writes through the span.
        let whole = unsafe { Span::from_raw(part.start, part.len) };
        whole.slice(offset..part.len.min(offset + len))
    }

    /// Fills the start of `into` from `offset`, both of which must be inside, and returns how many
    /// bytes that was: one or more.
    pub(crate) fn read(&mut self, offset: usize, into: &mut [u8]) -> Result<usize> {
        let (part, offset) = self.part_at(offset);
        let len = into.len().min(part.len - offset);
        let into = &mut into[..len];
        if let Owner::Generic(datatype) = &mut *part.owner {
            let packed = guarded(|| datatype.pack(offset, into))?;
            return (1..=len)
                .contains(&packed)
                .then_some(packed)
                .ok_or(Error::InvalidArgument);
        }
        match part.memory() {
            Some((memory, start)) => memory.read(start + offset, into),
            None => part.span(offset, len)?.read(into),
        }
        .map(|()| len)
    }

    /// A host copy of the first `len` bytes, wherever they live.
    pub(crate) fn read_start(&mut self, len: usize) -> Result<Vec<u8>> {
        let (mut copy, mut offset) = (zeroed(len)?, 0);
        while offset < len {
            offset += self.read(offset, &mut copy[offset..])?;
        }
        Ok(copy)
    }

    /// Takes a whole message, or as much of it as fits, and returns how much that was.
    #[doc(hidden)]
    #[inline(always)]
    pub fn store(&mut self, bytes: &[u8]) -> Result<usize> {
        let len = bytes.len().min(self.len);
        match self.store_plain(&bytes[..len]) {
            true => Ok(len),
            false => self.store_elsewhere(bytes),
        }
    }

    /// Copies `bytes` to the start, if the buffer is plain and they fit.
    #[inline(always)]
    pub(crate) fn store_plain(&mut self, bytes: &[u8]) -> bool {
        let fits = self.is_plain() && bytes.len() <= self.len;
        if fits {
            // SAFETY: the bytes fit, and a plain buffer is ours alone.
            unsafe { ucrux_ucs::copy_short(bytes, self.start) };
        }
        fits
    }

    #[inline(never)]
    fn store_elsewhere(&mut self, bytes: &[u8]) -> Result<usize> {
        self.check_writable()?;
        self.fit(bytes.len())?;
        self.write(0, bytes).map(|()| bytes.len().min(self.len))
    }

    /// Like [`store`](Self::store). An unallocated buffer takes the vector itself.
    pub(crate) fn adopt(&mut self, mut bytes: Vec<u8>) -> Result<usize> {
        let Owner::UpTo(limit) = *self.owner else {
            return self.store(&bytes);
        };
        bytes.truncate(limit);
        *self = bytes.into();
        Ok(self.len)
    }

    /// Copies as much of `bytes` to `offset` as fits.
    pub(crate) fn write(&mut self, mut offset: usize, bytes: &[u8]) -> Result<()> {
        let mut bytes = &bytes[..bytes.len().min(self.len.saturating_sub(offset))];
        while !bytes.is_empty() {
            let (part, inside) = self.part_at(offset);
            let (now, later) = bytes.split_at(bytes.len().min(part.len - inside));
            if let Owner::Generic(datatype) = &mut *part.owner {
                guarded(|| datatype.unpack(inside, now))?;
            } else if let Some((memory, start)) = part.memory() {
                memory.write(start + inside, now)?;
            } else {
                part.span(inside, now.len())?.write(now)?;
            }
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
        assert!(self.is_contiguous() && range.start <= range.end && range.end <= self.len);
        self.lend();
        let start = NonNull::new(self.start.wrapping_add(range.start)).expect("never null");
        let bytes = NonNull::slice_from_raw_parts(start, range.len());
        if let Owner::ReadOnly(whole) = &*self.owner {
            let offset = self.start.addr() - whole.as_ptr().addr();
            // SAFETY: no operation that writes its buffer accepts this one.
            return unsafe { whole.share(offset + range.start..offset + range.end) };
        }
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

    /// Registers all of a contiguous buffer for one transfer, or finds it in the transport's cache.
    pub(crate) fn register(&mut self, md: &Md, access: Access) -> Result<uct::Region, SetupError> {
        let memory = self.share(0..self.len);
        // A vector is the program's again after the transfer, and may be freed unseen.
        let owner = self
            .memory()
            .filter(|_| !matches!(*self.owner, Owner::Lent(_)));
        md.register_cached(memory, access, owner.map(|(whole, _)| whole))
    }

    /// Makes lent vectors plain again, where nothing else holds them.
    pub(crate) fn reclaim(&mut self) {
        if self.is_plain() {
            return;
        }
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
        resource: ResourceId,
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
            Owner::Caller | Owner::UpTo(_) => Owner::Caller,
            Owner::Lent(memory) | Owner::Memory(memory) => Owner::Memory(Arc::clone(memory)),
            Owner::Region(region) => Owner::Region(Arc::clone(region)),
            Owner::Vec(_) | Owner::ReadOnly(_) | Owner::List(_) | Owner::Generic(_) => {
                unreachable!("lent, writable and contiguous")
            }
        };
        let (start, len) = (self.start, len.min(self.len));
        (self.start, self.len) = (start.wrapping_add(len), self.len - len);
        Self::new(start, len, owner)
    }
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

    fn export_dma_buf(&self, range: Range<usize>) -> Result<(OwnedFd, u64), SetupError> {
        let start = self.range.start;
        (self.whole).export_dma_buf(start + range.start..start + range.end)
    }
}

/// Copies as much of `bytes` as fits to the start of `to`, without a call if that is little.
#[inline(always)]
pub(crate) fn copy_start(bytes: &[u8], to: &mut [u8]) {
    // SAFETY: no more is copied than `to` holds.
    unsafe { ucrux_ucs::copy_short(&bytes[..bytes.len().min(to.len())], to.as_mut_ptr()) };
}
