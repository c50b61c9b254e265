//! Puts, gets and atomics on a peer's memory.

use std::{ops::RangeBounds, task::Poll};

use crate::{
    Access, AtomicOp, AtomicWord, Capabilities, Completion, EndpointRef, Error, Iov, MAX_GET_SHORT,
    Memory, Piece, Remote, Result, Writer,
    transport::{Atomic, Holds},
};

/// An access that the key rules out is refused at once: `OutOfRange`, `AccessDenied`,
/// `Misaligned` or `Unsupported`. One that only the target can refuse, as with a revoked key,
/// changes no byte either. It gives an error at once where the transport can tell, and otherwise
/// fails the endpoint.
impl EndpointRef {
    /// Writes a copy of `bytes` to the peer. A [`flush`](Self::flush) tells when they are there.
    #[inline]
    pub fn put_short(&self, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        let limit = self.iface.md.attributes().put.max_short;
        self.check_remote(Capabilities::PUT_SHORT, to, bytes.len(), limit)?;
        self.submit(&self.iface.counters.puts, |driver| {
            driver.put_short(self.id, bytes, to)
        })
    }

    /// Writes what `pack` writes, and returns its length. The writer has room up to the region's
    /// end, and `pack` runs as for [`am_bcopy`](Self::am_bcopy).
    pub fn put_bcopy(&self, pack: impl FnOnce(&mut Writer<'_>), to: Remote<'_>) -> Result<usize> {
        let limit = self.iface.md.attributes().put.max_bcopy;
        self.check_remote(Capabilities::PUT_BCOPY, to, 0, limit)?;
        let limit = limit.min(to.room());
        self.submit_packed(&self.iface.counters.puts, limit, pack, |driver, packer| {
            driver.put_bcopy(self.id, packer, to)
        })
    }

    /// Writes `pieces`, one after another, from where they are. When it completes they may be
    /// changed again. They must be of this interface's memory domain.
    pub fn put_zcopy(
        &self,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        let md = &self.iface.md;
        let len = self.measure(Capabilities::PUT_ZCOPY, &md.attributes().put, 0, pieces)?;
        to.check(md, Capabilities::PUT_ZCOPY, len)?;
        let ticket = self.ticket(done, Holds::Regions(pieces));
        self.submit(&self.iface.counters.puts, |driver| {
            driver.put_zcopy(self.id, pieces, to, ticket)
        })
    }

    /// Reads `into.len()` bytes, at most [`MAX_GET_SHORT`]. After `Poll::Ready` they are in `into`.
    /// After `Poll::Pending` they will be in [`Completion::reply`].
    #[inline]
    pub fn get_short(
        &self,
        into: &mut [u8],
        from: Remote<'_>,
        done: &Completion,
    ) -> Result<Poll<()>> {
        let limit = self.iface.md.attributes().get.max_short.min(MAX_GET_SHORT);
        self.check_remote(Capabilities::GET_SHORT, from, into.len(), limit)?;
        let ticket = self.ticket(Some(done), Holds::Nothing);
        self.submit(&self.iface.counters.gets, |driver| {
            driver.get_short(self.id, into, from, ticket)
        })
    }

    /// Fills `range` of `into`, which need not be registered.
    pub fn get_bcopy(
        &self,
        into: &Memory,
        range: impl RangeBounds<usize>,
        from: Remote<'_>,
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        let span = into.span(range)?;
        let limit = self.iface.md.attributes().get.max_bcopy;
        self.check_remote(Capabilities::GET_BCOPY, from, span.len(), limit)?;
        let ticket = self.ticket(done, Holds::Memory(into));
        self.submit(&self.iface.counters.gets, |driver| {
            driver.get_bcopy(self.id, span, from, ticket)
        })
    }

    /// Fills `pieces`, one after another, in place. They must be of this interface's memory domain.
    pub fn get_zcopy(
        &self,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        let md = &self.iface.md;
        let len = self.measure(Capabilities::GET_ZCOPY, &md.attributes().get, 0, pieces)?;
        from.check(md, Capabilities::GET_ZCOPY, len)?;
        let ticket = self.ticket(done, Holds::Regions(pieces));
        self.submit(&self.iface.counters.gets, |driver| {
            driver.get_zcopy(self.id, pieces, from, ticket)
        })
    }

    /// Writes pieces that are scattered on both sides, as one operation. They are copied in no
    /// particular order. Needs [`Capabilities::LISTS`].
    pub fn put_list(
        &self,
        from: Iov<'_>,
        to: Remote<'_>,
        pieces: &[Piece],
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        self.copy_list(Access::WRITE, from, to, pieces, done)
    }

    /// Like [`put_list`](Self::put_list), the other way.
    pub fn get_list(
        &self,
        into: Iov<'_>,
        from: Remote<'_>,
        pieces: &[Piece],
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        self.copy_list(Access::READ, into, from, pieces, done)
    }

    fn copy_list(
        &self,
        right: Access,
        local: Iov<'_>,
        remote: Remote<'_>,
        pieces: &[Piece],
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        let (md, counters) = (&self.iface.md, &self.iface.counters);
        let (operation, counter) = match right {
            Access::WRITE => (Capabilities::PUT_ZCOPY, &counters.puts),
            _ => (Capabilities::GET_ZCOPY, &counters.gets),
        };
        if pieces.len().max(1) > md.attributes().max_list {
            return Err(self.iface.beyond_limits(Capabilities::LISTS));
        }
        if !local.belongs_to(md) {
            return Err(Error::InvalidArgument);
        }
        let (local_extent, extent) = pieces.iter().fold((0, 0), |(near, far), piece| {
            let end = |offset: usize| offset.saturating_add(piece.len);
            (end(piece.local).max(near), end(piece.remote).max(far))
        });
        if local_extent > local.len() {
            return Err(Error::OutOfRange);
        }
        remote.check(md, operation, extent)?;
        let held = [local];
        let ticket = self.ticket(done, Holds::Regions(&held));
        self.submit(counter, |driver| {
            driver.copy_list(self.id, right, local, remote, pieces, extent, ticket)
        })
    }

    /// Applies `op` to a word of the peer. A [`flush`](Self::flush) tells when it was applied.
    #[inline]
    pub fn atomic<T: AtomicWord>(&self, op: AtomicOp<T>, at: Remote<'_>) -> Result<()> {
        let atomic = self.check_atomic(op.into(), at)?;
        self.submit(&self.iface.counters.atomics, |driver| {
            driver.atomic(self.id, atomic, at)
        })
    }

    /// Applies `op` to a word of the peer, and gives its old value: in `Poll::Ready`, or after
    /// `Poll::Pending` in [`Completion::fetched`].
    #[inline]
    pub fn atomic_fetch<T: AtomicWord>(
        &self,
        op: AtomicOp<T>,
        at: Remote<'_>,
        done: &Completion,
    ) -> Result<Poll<T>> {
        let atomic = self.check_atomic(op.into(), at)?;
        let ticket = self.ticket(Some(done), Holds::Nothing);
        let old = self.submit(&self.iface.counters.atomics, |driver| {
            driver.atomic_fetch(self.id, atomic, at, ticket)
        })?;
        Ok(old.map(T::narrow))
    }

    #[inline]
    fn check_remote(
        &self,
        operation: Capabilities,
        remote: Remote<'_>,
        len: usize,
        limit: usize,
    ) -> Result<()> {
        if len > limit {
            return Err(self.iface.beyond_limits(operation));
        }
        remote.check(&self.iface.md, operation, len)
    }

    #[inline]
    fn check_atomic(&self, atomic: Atomic, at: Remote<'_>) -> Result<Atomic> {
        at.check(&self.iface.md, atomic.capability(), atomic.width())?;
        if !at.address().is_multiple_of(atomic.width() as u64) {
            return Err(Error::Misaligned);
        }
        Ok(atomic)
    }
}
