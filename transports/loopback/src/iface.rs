//! The interface of `self`. Messages are queued like on any other transport, so that handlers run
//! only in progress.
#![allow(unsafe_code)]

use std::{mem::MaybeUninit, ptr, task::Poll, time::Instant};

use ucrux_ucs::sys::random_secret;
use ucrux_uct::{
    Access, AmId, Error, Iov, Remote, Result, SetupError, Span,
    transport::{
        EndpointId, Grant, Host, IfaceDriver, Inbox, MappedMemory, MappedRegion, Packer, Reader,
        Readiness, SendWindow, Ticket, gather, gather_short,
    },
};

use crate::batch::{self, Batch};

pub(crate) struct Driver {
    /// Sends fill one batch while handlers read the other.
    filling: Batch,
    lent: Batch,
    /// That of the last endpoint to send, on the rest of `filling`, whose length is stale meanwhile.
    window: Option<SendWindow>,
    max_message: usize,
    identity: u64,
    host: Host,
}

impl Driver {
    pub(crate) fn new(host: Host, max_message: usize) -> Result<Self, SetupError> {
        host.use_send_windows();
        Ok(Self {
            filling: Batch::new(max_message),
            lent: Batch::new(max_message),
            window: None,
            max_message,
            identity: random_secret()?,
            host,
        })
    }

    /// The batch being filled, brought up to date with what the core has written in the window.
    #[inline]
    fn filling(&mut self) -> &mut Batch {
        // SAFETY: the window was opened on the batch's rest, and the core writes whole records.
        unsafe {
            self.filling
                .extend(self.window.as_ref().map_or(0, SendWindow::close))
        };
        &mut self.filling
    }

    /// A poll that has messages. It is apart so that an idle one saves no registers.
    #[inline(never)]
    fn lend(&mut self, inbox: &mut Inbox) -> usize {
        if self.lent.is_delivered() {
            self.filling();
            std::mem::swap(&mut self.filling, &mut self.lent);
            self.filling.clear();
            self.open_window();
        }
        // SAFETY: nothing changes `lent` until a later poll swaps it back.
        unsafe { self.lent.lend(inbox) };
        0
    }

    #[inline]
    fn open_window(&mut self) {
        let rest = self.filling().rest();
        // SAFETY: `commit` is for the rest. Every other use of it, and dropping it, closes the window first.
        self.window
            .iter()
            .for_each(|window| unsafe { window.open(rest, batch::commit, ptr::null()) });
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.window = None;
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

    fn am_short(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        let len = size_of::<u64>() + payload.len();
        let write = |to: &mut [MaybeUninit<u8>]| gather_short(header, payload, to);
        // SAFETY: `write` initializes all `len` bytes.
        unsafe { self.filling().append(id, len, write) }?;
        self.window = Some(self.host.send_window(endpoint));
        self.open_window();
        Ok(())
    }

    fn am_bcopy(&mut self, _: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        let room = packer.limit();
        // SAFETY: a packer returns how many bytes it initialized.
        unsafe { self.filling().append(id, room, |to| packer.pack_uninit(to)) }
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
            self.filling()
                .append(id, room, |to| gather(header, pieces, to))
        }?;
        Ok(Poll::Ready(()))
    }

    fn mapped_memory(&mut self) -> Option<&mut dyn MappedMemory> {
        Some(self)
    }

    fn readiness(&mut self, _: EndpointId) -> Readiness {
        let longest = self.max_message;
        if self.filling().fits(longest) {
            Readiness::Ready
        } else {
            Readiness::IfaceBusy
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        let is_idle = self.lent.is_delivered()
            && self.filling.is_delivered()
            && self.window.iter().all(SendWindow::is_unused);
        if !is_idle {
            return self.lend(inbox);
        }
        // Without a window, every message comes through a call.
        if self.window.is_none() {
            self.host.rest(u32::MAX);
        }
        0
    }

    fn needs_finish_poll(&self) -> bool {
        false
    }

    fn tick(&mut self, _: Instant) -> usize {
        self.filling();
        self.window = None;
        0
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        let idle = self.filling().is_delivered() && self.lent.is_delivered();
        idle.then_some(None).ok_or(Error::Busy)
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

    fn map(&mut self, _: EndpointId, remote: Remote<'_>) -> Result<MappedRegion, SetupError> {
        let grant: &Grant = remote.key_attachment().ok_or(Error::InvalidKey)?;
        Ok(grant.with(Access::READ, |region| {
            let start = region.as_ptr().expose_provenance();
            let (bytes, mapping) = (start..start + region.len(), None);
            Ok(MappedRegion { bytes, mapping })
        })?)
    }
}
