//! The interface of `self`. Messages are queued like on any other transport, so that handlers run
//! only in progress.
#![allow(unsafe_code)]

use std::{task::Poll, time::Instant};

use ucrux_ucs::sys::random_secret;
use ucrux_uct::{
    Access, AmId, Error, Iov, Remote, Result, SetupError, Span,
    transport::{
        EndpointId, Grant, IfaceDriver, Inbox, MappedMemory, Packer, Reader, Readiness, Ticket,
        gather,
    },
};

use crate::batch::Batch;

pub(crate) struct Driver {
    /// Sends fill one batch while handlers read the other.
    filling: Box<Batch>,
    lent: Box<Batch>,
    max_message: usize,
    identity: u64,
}

impl Driver {
    pub(crate) fn new(max_message: usize) -> Result<Self, SetupError> {
        Ok(Self {
            filling: Batch::new(max_message),
            lent: Batch::new(max_message),
            max_message,
            identity: random_secret()?,
        })
    }
}

// SAFETY: every operation finishes inside its call.
unsafe impl IfaceDriver for Driver {
    fn pack_address(&self, address: &mut Vec<u8>) {
        address.extend(self.identity.to_le_bytes());
    }

    fn check_reachable(&self, mut peer: Reader<'_>) -> Result<(), SetupError> {
        let identity = peer.u64()?;
        peer.finish()?;
        if identity != self.identity {
            let message = "`self` reaches only the interface itself; use `shm` for any other";
            return Err(SetupError::new(Error::Unreachable, message));
        }
        Ok(())
    }

    fn connect(&mut self, _: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        self.check_reachable(peer).map(Poll::Ready)
    }

    fn disconnect(&mut self, _: EndpointId) {}

    fn am_short(&mut self, _: EndpointId, id: AmId, header: u64, payload: &[u8]) -> Result<()> {
        self.filling.append_short(id, header, payload)
    }

    fn am_bcopy(&mut self, _: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        let room = packer.limit();
        // SAFETY: a packer returns how many bytes it initialized.
        unsafe { self.filling.append(id, room, |to| packer.pack_uninit(to)) }
    }

    fn am_zcopy(
        &mut self,
        _: EndpointId,
        id: AmId,
        header: &[u8],
        pieces: &[Iov<'_>],
        _: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let room = self.max_message;
        // SAFETY: `gather` returns how many bytes it initialized.
        unsafe {
            self.filling
                .append(id, room, |to| gather(header, pieces, to))
        }?;
        Ok(Poll::Ready(()))
    }

    fn mapped_memory(&mut self) -> Option<&mut dyn MappedMemory> {
        Some(self)
    }

    fn readiness(&mut self, _: EndpointId) -> Readiness {
        if self.filling.fits(self.max_message) {
            Readiness::Ready
        } else {
            Readiness::IfaceBusy
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        if !self.filling.is_empty() {
            std::mem::swap(&mut self.filling, &mut self.lent);
            // SAFETY: nothing touches `lent` until the next poll swaps it back.
            unsafe { self.lent.lend(inbox) };
        }
        0
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        self.filling.is_empty().then_some(None).ok_or(Error::Busy)
    }
}

impl MappedMemory for Driver {
    #[inline]
    fn access(
        &mut self,
        _: EndpointId,
        remote: Remote<'_>,
        right: Access,
        action: &mut dyn FnMut(Span<'_>) -> Result<()>,
    ) -> Result<()> {
        let grant: &Grant = remote.key_attachment().ok_or(Error::InvalidKey)?;
        grant.with(right, |region| action(region.slice(remote.offset()..)?))
    }
}
