//! Sending active messages.

use std::task::Poll;

use crate::{
    AmId, Capabilities, Completion, EndpointRef, Iov, Result, Writer,
    transport::{Holds, MAX_JOINED, am_short_joined},
};

impl EndpointRef {
    /// Sends `header` and a copy of `payload` to the peer's handler `id`. This is the fastest way
    /// for small messages: it allocates nothing and takes no lock.
    #[inline(always)]
    pub fn am_short(&self, id: AmId, header: u64, payload: &[u8]) -> Result<()> {
        if self.try_am_copy(id, &header.to_le_bytes(), payload) {
            return Ok(());
        }
        if size_of::<u64>() + payload.len() > self.iface.am_limits.max_short {
            return Err(self.iface.beyond_limits(Capabilities::AM_SHORT));
        }
        self.am_short_by_driver(id, header, payload)
    }

    /// Sends a copy of `head` and `payload` as one message, in the short layout if it fits and
    /// otherwise buffered. It is as fast as [`am_short`](Self::am_short) if the length of `head` is
    /// a constant.
    #[inline(always)]
    pub fn am_copy(&self, id: AmId, head: &[u8], payload: &[u8]) -> Result<()> {
        if self.try_am_copy(id, head, payload) {
            return Ok(());
        }
        match head.try_into() {
            Ok(header) if self.fits_short(head, payload) => self
                .submit(&self.iface.counters.am_sent, |driver| {
                    driver.am_short_16(self.id, id, header, payload)
                }),
            _ => self.am_copy_by_driver(id, head, payload),
        }
    }

    #[inline(always)]
    fn fits_short(&self, head: &[u8], payload: &[u8]) -> bool {
        let len = head.len() + payload.len();
        head.len() >= size_of::<u64>() && len <= self.iface.am_limits.max_short && len <= MAX_JOINED
    }

    /// Does [`am_copy`](Self::am_copy) if that needs no call to the driver, and tells whether it did.
    #[inline(always)]
    #[doc(hidden)]
    pub fn try_am_copy(&self, id: AmId, head: &[u8], payload: &[u8]) -> bool {
        let iface = &*self.iface;
        if !iface.windows.admit(head.len() + payload.len()) {
            return false;
        }
        let wants_attention = (self.window).send(id, head, payload, &iface.counters.am_sent);
        if wants_attention == Some(true) {
            self.attend();
        }
        wants_attention.is_some()
    }

    #[inline]
    fn am_short_by_driver(&self, id: AmId, header: u64, payload: &[u8]) -> Result<()> {
        self.submit(&self.iface.counters.am_sent, |driver| {
            driver.am_short(self.id, id, header, payload)
        })
    }

    #[inline(never)]
    fn am_copy_by_driver(&self, id: AmId, head: &[u8], payload: &[u8]) -> Result<()> {
        if self.fits_short(head, payload) {
            return self.submit(&self.iface.counters.am_sent, |driver| {
                am_short_joined(driver, self.id, id, head, payload)
            });
        }
        let pack = |writer: &mut Writer<'_>| {
            writer.put(head);
            writer.put(payload);
        };
        let limit = (head.len() + payload.len()).min(self.iface.am_limits.max_bcopy);
        self.am_packed(id, limit, pack).map(drop)
    }

    #[cold]
    fn attend(&self) {
        if let Ok(mut driver) = self.iface.driver() {
            driver.attend(self.id);
        }
    }

    /// Sends what `pack` writes into the transport's buffer, and returns its length.
    ///
    /// `pack` runs only if there are resources. Inside it, operations on this interface give
    /// `NoResource` and progress does nothing. If it panics, nothing is sent.
    #[inline]
    pub fn am_bcopy(&self, id: AmId, pack: impl FnOnce(&mut Writer<'_>)) -> Result<usize> {
        self.am_packed(id, self.iface.am_limits.max_bcopy, pack)
    }

    /// The transport needs room for `limit` bytes.
    #[inline]
    fn am_packed(
        &self,
        id: AmId,
        limit: usize,
        pack: impl FnOnce(&mut Writer<'_>),
    ) -> Result<usize> {
        self.submit_packed(
            &self.iface.counters.am_sent,
            limit,
            pack,
            |driver, packer| driver.am_bcopy(self.id, id, packer),
        )
    }

    /// Sends a copy of `header`, followed by `pieces` from where they are. The handler gets them
    /// as one message. The pieces must be of this interface's memory domain.
    pub fn am_zcopy(
        &self,
        id: AmId,
        header: &[u8],
        pieces: &[Iov<'_>],
        done: Option<&Completion>,
    ) -> Result<Poll<()>> {
        let iface = &*self.iface;
        self.measure(
            Capabilities::AM_ZCOPY,
            &iface.am_limits,
            header.len(),
            pieces,
        )?;
        if header.len() > iface.md.attributes().max_am_header {
            return Err(iface.beyond_limits(Capabilities::AM_ZCOPY));
        }
        let ticket = self.ticket(done, Holds::Regions(pieces));
        self.submit(&iface.counters.am_sent, |driver| {
            driver.am_zcopy(self.id, id, header, pieces, ticket)
        })
    }
}
