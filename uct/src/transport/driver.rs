//! A transport's side of an interface.
#![allow(unsafe_code)]

use std::{
    any::Any,
    ops::Range,
    os::fd::BorrowedFd,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_ucs::sys::Mapping;

use super::{
    Atomic, CrossMemory, EndpointId, Inbox, Packer, Polled, Reader, Ticket, am_short_joined,
};
use crate::{
    Access, AmId, Capabilities, Counters, Error, Iov, Piece, Remote, Result, SetupError, Span,
};

/// Whether an endpoint's pending requests can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// Any operation would be accepted now.
    Ready,
    /// This endpoint must wait. The driver calls [`Host::writable`](super::Host::writable) when
    /// that may have changed.
    EndpointBusy,
    /// Every endpoint must wait. The core asks again at each progress call, and refuses direct
    /// sends on the whole interface until then.
    IfaceBusy,
}

/// One interface and its endpoints.
///
/// The core calls an operation only on an endpoint that has not ended, and only within the
/// [`Attributes`](crate::Attributes). An operation either refuses and leaves no trace, or finishes
/// at once, or [accepts](Ticket::accept) its ticket and returns `Poll::Pending`. Operations never
/// wait and never poll. Remote places lie within their key's bounds and rights, but keys can be
/// forged, so the target must check again.
///
/// A send that has finished must arrive without further calls, even if the process blocks or exits.
/// A driver that cannot hand it over refuses it, or keeps its ticket until it has.
///
/// Dropping the driver closes the interface in good order: messages already accepted should still
/// reach their peers, and peers should not see a failure. The core then cancels open operations.
///
/// # Safety
///
/// Once an operation is reported complete, or the driver is dropped, nothing touches the
/// operation's memory any more. A driver that cannot stop its device calls
/// [`Host::leak_operations`](super::Host::leak_operations).
///
/// A shared worker calls it from any thread, one at a time. So what it holds that is not `Send`, such as
/// an `Rc`, it may share only with the same worker's other parts, and never with a thread-local.
#[allow(unused_variables)]
pub unsafe trait IfaceDriver: Any {
    /// Appends the transport's part of the interface's address.
    fn pack_address(&self, address: &mut Vec<u8>);

    /// Like [`pack_address`](Self::pack_address), keeping only the best way in where there are
    /// several.
    fn pack_short_address(&self, address: &mut Vec<u8>) {
        self.pack_address(address);
    }

    /// Fails, with the reason, if the interface at `peer` is out of reach. It sends nothing.
    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError>;

    /// Whether traffic to the interface at `peer` would never leave this host, although it could.
    fn stays_in_host(&self, peer: Reader<'_>) -> bool {
        false
    }

    /// Connects a new endpoint to the interface at `peer`, without blocking. After
    /// `Poll::Pending`, the driver later calls [`Host::connected`](super::Host::connected) or
    /// [`Host::failed`](super::Host::failed).
    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        Err(Error::Unsupported.into())
    }

    /// Like [`connect`](Self::connect), without a detour through another device.
    #[doc(hidden)]
    fn connect_on_own_device(
        &mut self,
        endpoint: EndpointId,
        peer: Reader<'_>,
    ) -> Result<Poll<()>, SetupError> {
        self.connect(endpoint, peer)
    }

    /// The device that the endpoint's traffic takes, if that is not the interface's own.
    #[doc(hidden)]
    fn detour(&self, endpoint: EndpointId) -> Option<String> {
        None
    }

    /// What the endpoint is waiting for, in words, if that is unusual.
    fn explain(&self, endpoint: EndpointId) -> Option<String> {
        None
    }

    /// Whether the peer's host has answered yet, which its state does not tell on every transport.
    #[doc(hidden)]
    fn is_answered(&self, endpoint: EndpointId) -> bool {
        true
    }

    /// Whether the peer's host is known to have all that was sent, whatever its process has done with that.
    #[doc(hidden)]
    fn is_delivered(&self, endpoint: EndpointId) -> bool {
        false
    }

    /// Whether what is unsent waits for the peer's process to make room, while its host answers.
    #[doc(hidden)]
    fn is_held_up_by_peer(&self, endpoint: EndpointId) -> bool {
        false
    }

    /// Whether it can [`adopt`](Self::adopt) a socket.
    #[doc(hidden)]
    fn can_adopt(&self) -> bool {
        false
    }

    /// Takes a copy of a TCP socket whose other end the interface at `peer` adopts, as a way to it
    /// if there is no other. It writes nothing there before its next tick.
    #[doc(hidden)]
    fn adopt(&mut self, socket: BorrowedFd<'_>, peer: Reader<'_>) -> Result<(), SetupError> {
        Err(Error::Unsupported.into())
    }

    /// Creates one endpoint of a pair, and appends its address.
    fn create_endpoint(
        &mut self,
        endpoint: EndpointId,
        address: &mut Vec<u8>,
    ) -> Result<(), SetupError> {
        Err(Error::Unsupported.into())
    }

    /// Connects an endpoint from [`create_endpoint`](Self::create_endpoint) to its partner. No
    /// operation is called on it before.
    fn pair(&mut self, endpoint: EndpointId, partner: Reader<'_>) -> Result<(), SetupError> {
        Err(Error::Unsupported.into())
    }

    /// Forgets an endpoint, in whatever state. Its open operations must still be completed, at once
    /// or in later polls, and its accepted messages should still be delivered.
    fn disconnect(&mut self, endpoint: EndpointId);

    /// Fails the endpoints between this interface and the one at `peer`, on both sides. It is for a
    /// transport on which answering a peer takes resources, and must itself take none.
    #[doc(hidden)]
    fn hang_up(&mut self, peer: Reader<'_>, cause: Error) -> Result<(), SetupError> {
        Ok(())
    }

    /// Sends `header`, as eight little-endian bytes, followed by `payload`.
    fn am_short(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        Err(Error::Unsupported)
    }

    /// Like [`am_short`](Self::am_short), with a header as long as a tagged message's. The whole has
    /// at most 512 bytes.
    #[doc(hidden)]
    fn am_short_16(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: &[u8; 16],
        payload: &[u8],
    ) -> Result<()> {
        am_short_joined(self, endpoint, id, header, payload)
    }

    /// The [`Commit`](super::Commit) of the endpoint's send window has asked for this call.
    #[doc(hidden)]
    fn attend(&mut self, endpoint: EndpointId) {}

    /// The endpoint's next message is useless without the one after it, so it may wait for that, or
    /// for the next poll.
    #[doc(hidden)]
    fn expect_more(&mut self, endpoint: EndpointId) {}

    /// Whether it makes use of [`Host::may_gather`](super::Host::may_gather).
    #[doc(hidden)]
    fn can_gather(&self) -> bool {
        false
    }

    /// Hands over the endpoint's operations that were [gathered](super::Host::gathered).
    #[doc(hidden)]
    fn push(&mut self, endpoint: EndpointId) {}

    /// Sets whether a close or an exit should wait out a silent link for what was sent to the endpoint's
    /// peer. It does until this is called.
    #[doc(hidden)]
    fn set_lingering(&mut self, endpoint: EndpointId, lingers: bool) {}

    /// Sends what `packer` writes, and returns its length.
    fn am_bcopy(&mut self, endpoint: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        Err(Error::Unsupported)
    }

    /// Sends a copy of `header` followed by the pieces.
    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: &[u8],
        pieces: &[Iov<'_>],
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        Err(Error::Unsupported)
    }

    /// For a transport that reaches remote memory with the processor. The remote-memory operations
    /// below default to plain copies through it.
    fn mapped_memory(&mut self) -> Option<&mut dyn MappedMemory> {
        None
    }

    /// Writes `bytes`. If the target refuses later, the endpoint fails.
    fn put_short(&mut self, endpoint: EndpointId, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        let mut write = |target: Span<'_>| target.write(bytes);
        mapped(self)?.access(endpoint, to, Access::WRITE, &mut write)
    }

    /// Writes what `packer` writes, and returns its length. If the target refuses later, the
    /// endpoint fails.
    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        packer: Packer<'_>,
        to: Remote<'_>,
    ) -> Result<usize> {
        mapped(self)?;
        packer.put_through_stack(|bytes| self.put_short(endpoint, bytes, to))
    }

    /// Writes the pieces one after another.
    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let mut write = |target: Span<'_>| pair_up(pieces, target, |near, far| far.copy_from(near));
        mapped(self)?.access(endpoint, to, Access::WRITE, &mut write)?;
        Ok(Poll::Ready(()))
    }

    /// Fills `into` at once, or later gives as many bytes to
    /// [`Host::complete_with_bytes`](super::Host::complete_with_bytes).
    fn get_short(
        &mut self,
        endpoint: EndpointId,
        into: &mut [u8],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let mut read = |source: Span<'_>| source.read(into);
        mapped(self)?.access(endpoint, from, Access::READ, &mut read)?;
        Ok(Poll::Ready(()))
    }

    /// Fills `into`, which is not registered, and stays valid until the operation is complete.
    fn get_bcopy(
        &mut self,
        endpoint: EndpointId,
        into: Span<'_>,
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let mut read = |source: Span<'_>| into.copy_from(source.slice(..into.len())?);
        mapped(self)?.access(endpoint, from, Access::READ, &mut read)?;
        Ok(Poll::Ready(()))
    }

    /// Fills the pieces one after another.
    fn get_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let mut read = |source: Span<'_>| pair_up(pieces, source, |near, far| near.copy_from(far));
        mapped(self)?.access(endpoint, from, Access::READ, &mut read)?;
        Ok(Poll::Ready(()))
    }

    /// Copies each piece from `local` to `remote` if `right` is `WRITE`, and the other way if it is
    /// `READ`. The pieces lie within `local`, and within `extent` bytes from `remote`.
    #[allow(clippy::too_many_arguments)]
    fn copy_list(
        &mut self,
        endpoint: EndpointId,
        right: Access,
        local: Iov<'_>,
        remote: Remote<'_>,
        pieces: &[Piece],
        extent: usize,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        Err(Error::Unsupported)
    }

    /// Applies `atomic`. If the target refuses later, the endpoint fails.
    fn atomic(&mut self, endpoint: EndpointId, atomic: Atomic, at: Remote<'_>) -> Result<()> {
        let mut apply = |target: Span<'_>| target.atomic(atomic).map(drop);
        mapped(self)?.access(endpoint, at, Access::ATOMIC, &mut apply)
    }

    /// Applies `atomic`, and gives the old value at once or later to
    /// [`Host::complete_with_value`](super::Host::complete_with_value).
    fn atomic_fetch(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        at: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<u64>> {
        let mut old = 0;
        let mut apply = |target: Span<'_>| target.atomic(atomic).map(|value| old = value);
        mapped(self)?.access(endpoint, at, Access::ATOMIC, &mut apply)?;
        Ok(Poll::Ready(old))
    }

    /// Finishes when the endpoint's earlier operations have: its puts and atomics were applied,
    /// and its messages no longer depend on this process. If the ticket is not
    /// [watched](Ticket::is_watched), it may return `Poll::Pending` without accepting it.
    fn flush(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        Ok(Poll::Ready(()))
    }

    /// Whether all endpoints, disconnected ones included, are flushed. It is asked repeatedly.
    fn flush_iface(&mut self) -> Result<Poll<()>> {
        Ok(Poll::Ready(()))
    }

    /// Stops an endpoint, and completes its open operations as `Canceled` as soon as their memory
    /// is safe. Accepting the ticket makes the caller wait for other work too. It cannot be
    /// refused for lack of resources; only [`disconnect`](Self::disconnect) follows it.
    fn cancel(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<()> {
        Ok(())
    }

    /// Orders later operations after earlier ones, on one endpoint or, with `None`, on each.
    fn fence(&mut self, endpoint: Option<EndpointId>) -> Result<()> {
        std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
        Ok(())
    }

    /// Probes the peer now; a dead one is reported through [`Host::failed`](super::Host::failed).
    /// It cannot be refused for lack of resources.
    fn check(&mut self, endpoint: EndpointId) -> Result<()> {
        Ok(())
    }

    /// For a transport that has [`Capabilities::LOANS`](crate::Capabilities::LOANS).
    fn cross_memory(&mut self) -> Option<&mut dyn CrossMemory> {
        None
    }

    /// Asked before a request is queued on an empty queue, and around each turn of a queued one.
    /// After `Ready` the core may well send nothing.
    fn readiness(&mut self, endpoint: EndpointId) -> Readiness;

    /// The endpoint's last pending request finished or was purged, so whatever was set aside for
    /// it can go to others.
    fn pending_drained(&mut self, endpoint: EndpointId) {}

    /// Puts arrived messages in `inbox`, reports what finished, and returns how many other things
    /// it did. This runs at every progress call, so an idle one must be cheap.
    fn poll(&mut self, inbox: &mut Inbox) -> usize;

    /// Ends a progress call in which anything happened: the inbox's messages are no longer needed,
    /// and the callbacks have made their sends.
    fn finish_poll(&mut self) {}

    /// Whether it has [`poll_one`](Self::poll_one). It is asked once. Such a driver is polled in every
    /// progress call, so it never rests and is never watched, and it has no `finish_poll`.
    #[doc(hidden)]
    fn has_poll_one(&self) -> bool {
        false
    }

    /// Does a [`poll`](Self::poll)'s work if that brings at most one message. The message must stay
    /// valid as for [`Inbox::push`].
    #[doc(hidden)]
    fn poll_one(&mut self) -> Polled {
        Polled::NEEDS_POLL
    }

    /// Whether [`finish_poll`](Self::finish_poll) does anything. It is asked once, and false
    /// spares most of those calls.
    #[doc(hidden)]
    fn needs_finish_poll(&self) -> bool {
        true
    }

    /// Slow work: accepting, liveness, timers, undoing [`arm`](Self::arm). It runs before a poll,
    /// every few milliseconds and after each sleep. Returns how many things it did.
    fn tick(&mut self, now: Instant) -> usize {
        0
    }

    /// How long it can go without a tick while the worker is awake. It is asked once; zero means
    /// as often as the scheduler ticks.
    fn tick_period(&self) -> Duration {
        Duration::ZERO
    }

    /// A descriptor that becomes readable, after [`arm`](Self::arm), when there is work. It is the
    /// same one for the driver's life.
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }

    /// Prepares for sleep, and returns when it next needs a [`tick`](Self::tick). The sleeper must
    /// be woken by a message, a completion, a failure, and by resources returning after any
    /// `NoResource`. Gives `Busy` if a poll would find work.
    fn arm(&mut self) -> Result<Option<Instant>>;

    /// Adds the interface's counters or, given an endpoint, that one's.
    fn counters(&self, endpoint: Option<EndpointId>, counters: &mut Counters) {}
}

/// Remote memory that is mapped into this process.
pub trait MappedMemory {
    /// Checks the key against the target's own record of the region, and that `right` is granted.
    /// Then lends `action` the bytes from `remote` to the region's true end.
    fn access(
        &mut self,
        endpoint: EndpointId,
        remote: Remote<'_>,
        right: Access,
        action: &mut dyn FnMut(Span<'_>) -> Result<()>,
    ) -> Result<()>;

    /// The operations that work on the registered region at `remote` through this endpoint, beyond
    /// those that work through any; or why the system refuses them.
    #[allow(unused_variables)]
    fn reach(
        &mut self,
        endpoint: EndpointId,
        remote: Remote<'_>,
    ) -> Result<Capabilities, SetupError> {
        Ok(Capabilities::empty())
    }

    /// The region at `remote`, for its key to keep, if accesses to it need nothing but its guard.
    #[allow(unused_variables)]
    fn attach(
        &mut self,
        endpoint: EndpointId,
        remote: Remote<'_>,
    ) -> Option<super::AttachedRegion> {
        None
    }

    /// Maps the whole region at `remote`, after the checks of a get.
    #[allow(unused_variables)]
    fn map(
        &mut self,
        endpoint: EndpointId,
        remote: Remote<'_>,
    ) -> Result<MappedRegion, SetupError> {
        Err(Error::Unsupported.into())
    }
}

/// A peer's region in this process.
#[derive(Debug)]
pub struct MappedRegion {
    /// Its address, whose provenance is exposed, and its length.
    pub bytes: Range<usize>,
    /// What keeps it there, unless it is this process's own.
    pub mapping: Option<Mapping>,
}

#[inline]
fn mapped<D: IfaceDriver + ?Sized>(driver: &mut D) -> Result<&mut dyn MappedMemory> {
    driver.mapped_memory().ok_or(Error::Unsupported)
}

/// Calls `copy` with each piece and its part of `remote`, once it is clear that all of them fit.
#[inline]
fn pair_up(
    pieces: &[Iov<'_>],
    remote: Span<'_>,
    copy: impl Fn(Span<'_>, Span<'_>) -> Result<()>,
) -> Result<()> {
    let total: usize = pieces.iter().map(|piece| piece.span().len()).sum();
    let mut rest = remote.slice(..total)?;
    for piece in pieces.iter().map(Iov::span) {
        copy(piece, rest.slice(..piece.len())?)?;
        rest = rest.slice(piece.len()..)?;
    }
    Ok(())
}
