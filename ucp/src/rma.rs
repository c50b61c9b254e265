//! Puts, gets and atomics on a peer's memory.

use smallvec::{SmallVec, smallvec};
use ucrux_uct::{Access, AtomicOp, AtomicWord, Error, Result, SetupError, Span, transport};

use crate::{
    AmProtocol, Buffer, EndpointRef, Envelope, Notify, Operation, Page, Path, Rejected, Remote,
    RemoteKey,
    connection::paths,
    datatype::Pages,
    engine::{Engine, Shared},
    protocol::{Protocol, eager::Channel, rma, send::Send},
};

fn as_message(notice: Envelope) -> Box<Send> {
    Send::notice(Channel::Matched(notice), &[])
}

/// These work on any [`Region`](crate::Region). Where the path lacks an operation, or lacks it on
/// that memory, the peer's worker applies it in its progress; [`path_to`](Self::path_to) says which.
///
/// An access that the key rules out is refused at once. One that only the target can refuse changes
/// no byte either. If it was emulated, the operation fails; a put that does not wait for delivery has
/// completed by then, so the next flush fails instead. Otherwise the transport may fail the whole
/// connection.
impl EndpointRef {
    /// Reads what the peer's [`Region::pack_key`](crate::Region::pack_key) gave, for use with this
    /// connection.
    ///
    /// # Errors
    ///
    /// `InvalidKey` if the bytes are malformed. A stale key unpacks, and fails when it is used.
    pub fn unpack_key(&self, bytes: &[u8]) -> Result<RemoteKey, SetupError> {
        RemoteKey::unpack(self.holder(&self.core.engine.borrow().shared), bytes)
    }

    /// The peer's region itself, mapped into this process for as long as `key` or a clone lives. The
    /// peer must be on this host, and the region [allocated](crate::Context::allocate) or
    /// [a file's](crate::Memory::map_file), with the right `READ`.
    ///
    /// # Errors
    ///
    /// `Unsupported` if it cannot be mapped, and `NoResource` while the peer's answer is needed.
    ///
    /// # Safety
    ///
    /// Nothing checks accesses through the pointer. They must keep to the region's rights, end
    /// before its owner revokes or drops it, and allow for other processes' accesses.
    #[allow(unsafe_code)]
    pub unsafe fn key_pointer(&self, key: &RemoteKey) -> Result<*mut [u8], SetupError> {
        let Engine { peers, shared, .. } = &mut *self.core.engine.borrow_mut();
        key.check_holder(shared.address.worker, self.peer)?;
        let connection = &mut peers.usable(self.peer, shared)?.connection;
        connection.link.main().ok_or(Error::NoResource)?;
        let has_rails = connection.link.rails.is_some();
        let route = connection
            .route(key, shared)
            .filter(|_| !has_rails)
            .ok_or_else(|| {
                let message =
                    "no transport maps the peer's region; have a peer on this host allocate it";
                SetupError::new(Error::Unsupported, message)
            })?;
        // SAFETY: the caller vouches for the accesses, and the key keeps its route.
        unsafe {
            connection
                .link
                .lane(route.lane)
                .endpoint
                .key_pointer(&route.key)
        }
    }

    /// Whom a key must have been unpacked for.
    #[inline]
    fn holder(&self, shared: &Shared) -> (u64, crate::PeerId) {
        (shared.address.worker, self.peer)
    }

    /// The path of a `Put`, a `Get` or a 64-bit `Atomic` add on the region, once connected.
    pub fn path_to(&self, key: &RemoteKey, operation: Operation) -> Option<Path> {
        self.inspect(|connection, shared| paths::path_to(key, operation, connection, shared))?
    }

    /// The path of a long message from `memory`, once connected. For device memory it says whether
    /// the peer can fetch it directly, and if not, why.
    pub fn path_from(&self, memory: &crate::Memory) -> Option<Path> {
        self.inspect(|connection, shared| paths::path_from(memory, connection, shared))?
    }

    /// The `len` bytes at `at`, if they are mapped here, and no operation waits that an access to them
    /// would overtake.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn attached<'k>(&self, at: Remote<'k>, right: Access, len: usize) -> Option<Span<'k>> {
        let (key, engine) = (at.key?, self.core.engine.borrow_mut());
        (key.check_holder(engine.shared.address.worker, self.peer)).ok()?;
        engine.peers.get(self.peer).filter(|it| it.is_clear())?;
        let offset = at.offset.wrapping_sub(key.origin()) as usize;
        // SAFETY: each caller makes one access with that right, at once.
        unsafe { key.known_route()?.key.at(offset).attached(right, len) }
    }

    /// Does a [`put`](Self::put) at the level `Local` within this call, or returns false. That takes a
    /// region that a peer on this host has allocated, and a key that was used before.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_put(&self, bytes: &[u8], to: Remote<'_>) -> bool {
        (self.attached(to, Access::WRITE, bytes.len())).is_some_and(|it| it.write(bytes).is_ok())
    }

    /// Like [`try_put`](Self::try_put), for a [`get`](Self::get).
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_get(&self, into: &mut [u8], from: Remote<'_>) -> bool {
        (self.attached(from, Access::READ, into.len())).is_some_and(|it| it.read(into).is_ok())
    }

    /// Like [`try_put`](Self::try_put), for an [`atomic`](Self::atomic). Gives the old value.
    #[doc(hidden)]
    #[inline(always)]
    pub fn try_atomic<T: AtomicWord>(&self, op: AtomicOp<T>, at: Remote<'_>) -> Option<u64> {
        let word = self.attached(at, Access::ATOMIC, size_of::<T>())?;
        word.atomic(op.into()).ok()
    }

    /// Writes a copy of `bytes` now, or not at all, as [`inject`](Self::inject) sends. A
    /// [`flush`](Self::flush) tells when they are there.
    #[inline]
    pub fn put_inject(&self, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        self.inject_with(bytes.len(), |connection, shared| {
            to.check(self.holder(shared), Access::WRITE, bytes.len())?;
            rma::put_now(bytes, to, connection, shared)
                .inspect(|()| connection.tallies.accesses.add(bytes.len()))
        })
    }

    /// Writes `buffer` to the peer. At [`Level::Delivered`](crate::Level::Delivered) it completes
    /// when the bytes are there.
    pub fn put(
        &self,
        buffer: impl Into<Buffer>,
        to: Remote<'_>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let buffer = buffer.into();
        let pages = smallvec![Page::new(0, 0, buffer.len())];
        self.transfer((Operation::Put, to, pages), None, buffer, notify)
    }

    /// Like [`put`](Self::put). Once the bytes are in the peer's memory, its handler `id` gets `word`,
    /// and their number as eight little-endian header bytes; after a failure it does not.
    #[doc(hidden)]
    pub fn put_with_am(
        &self,
        buffer: Buffer,
        to: Remote<'_>,
        (id, word): (u16, u64),
        notify: Notify,
    ) -> Result<(), Rejected> {
        let channel = Channel::Active {
            handler: id,
            word,
            protocol: AmProtocol::Eager,
        };
        let notice = Send::notice(channel, &(buffer.len() as u64).to_le_bytes());
        let pages = smallvec![Page::new(0, 0, buffer.len())];
        self.transfer((Operation::Put, to, pages), Some(notice), buffer, notify)
    }

    /// Fills `buffer` from the peer.
    pub fn get(
        &self,
        buffer: impl Into<Buffer>,
        from: Remote<'_>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let buffer = buffer.into();
        let pages = smallvec![Page::new(0, 0, buffer.len())];
        self.transfer((Operation::Get, from, pages), None, buffer, notify)
    }

    /// Writes each of `pages`, with one completion for all. Once all are in the peer's memory it
    /// sends `notice`, if there is one, as a message without bytes; after a failure it does not.
    pub fn put_pages(
        &self,
        buffer: impl Into<Buffer>,
        to: Remote<'_>,
        pages: impl Into<Vec<Page>>,
        notice: Option<Envelope>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        self.transfer(
            (Operation::Put, to, pages.into().into()),
            notice.map(as_message),
            buffer.into(),
            notify,
        )
    }

    /// Reads each of `pages`, and then sends `notice`, as [`put_pages`](Self::put_pages) does.
    pub fn get_pages(
        &self,
        buffer: impl Into<Buffer>,
        from: Remote<'_>,
        pages: impl Into<Vec<Page>>,
        notice: Option<Envelope>,
        notify: Notify,
    ) -> Result<(), Rejected> {
        self.transfer(
            (Operation::Get, from, pages.into().into()),
            notice.map(as_message),
            buffer.into(),
            notify,
        )
    }

    /// Applies `op` to an aligned word of the peer now, or not at all. A [`flush`](Self::flush)
    /// tells when it was applied.
    #[inline]
    pub fn atomic_inject<T: AtomicWord>(&self, op: AtomicOp<T>, at: Remote<'_>) -> Result<()> {
        if self.try_atomic(op, at).is_some() {
            return Ok(());
        }
        self.inject_with(0, |connection, shared| {
            at.check(self.holder(shared), Access::ATOMIC, size_of::<T>())?;
            rma::Atomic::apply_now(op.into(), at, connection, shared)
                .inspect(|()| connection.tallies.accesses.add(size_of::<T>()))
        })
    }

    /// Applies `op` to an aligned word of the peer. The completion's `fetched` is its old value.
    pub fn atomic<T: AtomicWord>(
        &self,
        op: AtomicOp<T>,
        at: Remote<'_>,
        notify: Notify,
    ) -> Result<()> {
        let op = transport::Atomic::from(op);
        let mut slot = self
            .core
            .acquire(Operation::Atomic, Buffer::default(), notify);
        slot.completion.len = op.width();
        Ok(self.start(slot, |_, shared| {
            at.check(self.holder(shared), Access::ATOMIC, op.width())?;
            Ok(Protocol::Atomic(rma::Atomic::new(op, at.to_place())))
        })?)
    }

    fn transfer(
        &self,
        (operation, remote, mut pages): (Operation, Remote<'_>, SmallVec<[Page; 1]>),
        notice: Option<Box<Send>>,
        buffer: Buffer,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let right = match operation {
            Operation::Put => Access::WRITE,
            _ => Access::READ,
        };
        let room = buffer.len();
        let mut slot = self.core.acquire(operation, buffer, notify);
        slot.completion.len = (pages.iter()).fold(0, |sum, page| sum.saturating_add(page.len));
        self.start(slot, |_, shared| {
            for page in &mut pages {
                let is_inside = page
                    .local
                    .checked_add(page.len)
                    .is_some_and(|end| end <= room);
                let offset = remote.offset.checked_add(page.remote).filter(|_| is_inside);
                page.remote = offset.ok_or(Error::OutOfRange)?;
                let offset = page.remote;
                Remote { offset, ..remote }.check(self.holder(shared), right, page.len)?;
            }

            let transfer = rma::Transfer::new(right, remote.to_place(), Pages::new(pages), notice);
            Ok(Protocol::Transfer(transfer))
        })
    }
}
