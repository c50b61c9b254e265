//! Sending active messages.

use std::task::Poll;

use crate::{AmId, Capabilities, Completion, EndpointRef, Iov, Result, Writer, transport::Holds};

impl EndpointRef {
    /// Sends `header` and a copy of `payload` to the peer's handler `id`. This is the fastest way
    /// for small messages: it allocates nothing and takes no lock.
    #[inline(always)]
    pub fn am_short(&self, id: AmId, header: u64, payload: &[u8]) -> Result<()> {
        let iface = &*self.iface;
        if size_of::<u64>() + payload.len() > iface.am_limits.max_short {
            return Err(iface.beyond_limits(Capabilities::AM_SHORT));
        }
        let Some(wants_attention) = iface.express.send(self.id, id, header, payload) else {
            return self.am_short_by_driver(id, header, payload);
        };
        iface.tallies.am_sent.add(1);
        if wants_attention {
            self.attend();
        }
        Ok(())
    }

    #[inline]
    fn am_short_by_driver(&self, id: AmId, header: u64, payload: &[u8]) -> Result<()> {
        self.submit(&self.iface.tallies.am_sent, |driver| {
            driver.am_short(self.id, id, header, payload)
        })
    }

    #[cold]
    fn attend(&self) {
        if let Ok(mut driver) = self.iface.driver() {
            driver.attend(self.id);
        }
    }

    /// A hint that the next message is useless without the one after it. A transport that pays for
    /// each hand-over may then keep it until the next progress call.
    #[doc(hidden)]
    pub fn expect_more(&self) {
        let _ = self.control(|driver| {
            driver.expect_more(self.id);
            Ok(())
        });
    }

    /// Whether a short message that was accepted now would be out of this process after the next
    /// progress call, whatever the peer does.
    #[doc(hidden)]
    pub fn has_headroom(&self) -> bool {
        let mut has_headroom = true;
        let _ = self.control(|driver| {
            has_headroom = driver.has_headroom(self.id);
            Ok(())
        });
        has_headroom
    }

    /// Sends what `pack` writes into the transport's buffer, and returns its length.
    ///
    /// `pack` runs only if there are resources. Inside it, operations on this interface give
    /// `NoResource` and progress does nothing. If it panics, nothing is sent.
    #[inline]
    pub fn am_bcopy(&self, id: AmId, pack: impl FnOnce(&mut Writer<'_>)) -> Result<usize> {
        let iface = &*self.iface;
        let limit = iface.am_limits.max_bcopy;
        self.submit_packed(&iface.tallies.am_sent, limit, pack, |driver, packer| {
            driver.am_bcopy(self.id, id, packer)
        })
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
        self.submit(&iface.tallies.am_sent, |driver| {
            driver.am_zcopy(self.id, id, header, pieces, ticket)
        })
    }
}
