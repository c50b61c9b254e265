//! Puts, gets and atomics on a peer's memory.

use smallvec::smallvec;
use ucrux_uct::{Access, AtomicOp, AtomicWord, Error, Result, SetupError};

use crate::{
    Buffer, EndpointRef, Envelope, Notify, Operation, Path, Rejected, Remote, RemoteKey,
    engine::{Engine, Pages},
};

/// One piece of a list that is put or got.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Its offset in the buffer.
    pub local: usize,
    /// Its offset from the remote place.
    pub remote: u64,
    /// Its length in bytes.
    pub len: usize,
}

impl Page {
    /// A page with the given values.
    #[inline]
    pub const fn new(local: usize, remote: u64, len: usize) -> Self {
        Self { local, remote, len }
    }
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
        RemoteKey::unpack((self.core.engine.borrow().address.worker, self.peer), bytes)
    }

    /// The path of a `Put`, a `Get` or a 64-bit `Atomic` add on the region, once connected.
    pub fn path_to(&self, key: &RemoteKey, operation: Operation) -> Option<Path> {
        (self.core.engine.borrow_mut()).path_to(self.peer, key, operation)
    }

    /// The path of a long message from `memory`, once connected. For device memory it says whether
    /// the peer can fetch it directly, and if not, why.
    pub fn path_from(&self, memory: &crate::Memory) -> Option<Path> {
        self.core.engine.borrow().path_from(self.peer, memory)
    }

    /// Writes a copy of `bytes` now, or not at all, as [`inject`](Self::inject) sends. A
    /// [`flush`](Self::flush) tells when they are there.
    #[inline]
    pub fn put_inject(&self, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        (self.core.engine.borrow_mut()).put_inject(self.peer, bytes, to)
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
            notice,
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
            notice,
            buffer.into(),
            notify,
        )
    }

    /// Applies `op` to an aligned word of the peer now, or not at all. A [`flush`](Self::flush)
    /// tells when it was applied.
    #[inline]
    pub fn atomic_inject<T: AtomicWord>(&self, op: AtomicOp<T>, at: Remote<'_>) -> Result<()> {
        (self.core.engine.borrow_mut()).atomic_inject(self.peer, op.into(), at)
    }

    /// Applies `op` to an aligned word of the peer. The completion's `fetched` is its old value.
    pub fn atomic<T: AtomicWord>(
        &self,
        op: AtomicOp<T>,
        at: Remote<'_>,
        notify: Notify,
    ) -> Result<()> {
        let check = |engine: &Engine, _: &Buffer| engine.check_atomic(self.peer, op.into(), at);
        let start =
            |engine: &mut Engine, peer, _, notify| engine.start_atomic(peer, op.into(), at, notify);
        Ok(self.submit(Buffer::default(), notify, check, start)?)
    }

    fn transfer(
        &self,
        (operation, remote, mut pages): (Operation, Remote<'_>, Pages),
        notice: Option<Envelope>,
        buffer: Buffer,
        notify: Notify,
    ) -> Result<(), Rejected> {
        let right = if operation == Operation::Put {
            Access::WRITE
        } else {
            Access::READ
        };
        let engine = self.core.engine.borrow();
        let checked = pages.iter_mut().try_for_each(|page| {
            let is_inside = page
                .local
                .checked_add(page.len)
                .is_some_and(|end| end <= buffer.len());
            let offset = remote.offset.checked_add(page.remote).filter(|_| is_inside);
            page.remote = offset.ok_or(Error::OutOfRange)?;
            engine.check_remote(
                self.peer,
                Remote {
                    offset: page.remote,
                    ..remote
                },
                right,
                page.len,
            )
        });
        drop(engine);
        self.submit(
            buffer,
            notify,
            |_, _| checked,
            |engine, peer, buffer, notify| {
                engine.start_transfer(peer, (operation, remote, pages), notice, buffer, notify);
            },
        )
    }
}
