//! How the engine and the transports reach a buffer's bytes.

use std::{mem, ops::Range, ptr::NonNull, sync::Arc};

use ucrux_uct::{
    self as uct, Error, Memory, MemoryType, Result, Span, Writer, transport::Allocation,
};

use super::{Buffer, Owner};
use crate::Context;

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
            Owner::Caller | Owner::Deferred(_) => Owner::Caller,
            Owner::Lent(memory) | Owner::Memory(memory) => Owner::Memory(Arc::clone(memory)),
            Owner::Region(region) => Owner::Region(Arc::clone(region)),
            Owner::Vec(_) | Owner::List(_) => unreachable!("lent, and contiguous"),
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
}

/// Copies as much of `bytes` as fits to the start of `to`, without a call if that is little.
#[inline(always)]
pub(crate) fn copy_start(bytes: &[u8], to: &mut [u8]) {
    // SAFETY: no more is copied than `to` holds.
    unsafe { ucrux_ucs::copy_short(&bytes[..bytes.len().min(to.len())], to.as_mut_ptr()) };
}
