//! The interface's driver.
#![allow(unsafe_code)]

use std::{
    iter,
    os::fd::{AsFd, BorrowedFd},
    ptr,
    rc::Rc,
    sync::atomic::{Ordering, fence},
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_ucs::sys::{Poller, Ready};
use ucrux_uct::{
    Access, AmId, Counters, Error, Iov, Piece, Remote, Result, SetupError, Span,
    transport::{
        CrossMemory, EndpointId, Host, IfaceDriver, Inbox, MappedMemory, Packer, Reader, Readiness,
        Ticket, gather_streaming,
    },
};

use crate::{
    crowding::Crowding,
    domain::Domain,
    handshake::{IfaceAddress, Listener},
    inbound::{Inbound, Sleep},
    outbound::{End, Endpoints, Local, copy_pieces},
    token::Token,
};

/// The longest sleep while something must be retried that no descriptor announces.
const RETRY: Duration = Duration::from_millis(5);
/// How often silent rings stop being polled. Each time may interrupt every processor that runs a
/// peer, so it is rare.
const POLL_SWEEP: Duration = Duration::from_millis(100);
/// How often silent rings are given back, and dead senders' cells. A new ring costs a fault per page.
const SWEEP: Duration = Duration::from_secs(1);
/// Batches of events per tick.
const MAX_EVENT_BATCHES: usize = 64;

pub(crate) struct Driver {
    endpoints: Endpoints,
    inbound: Inbound,
    crowding: Crowding,
    listener: Listener,
    next_poll_sweep: Instant,
    next_sweep: Instant,
    address: IfaceAddress,
    local: Rc<Local>,
}

fn bytes_of(span: Span<'_>) -> *mut [u8] {
    ptr::slice_from_raw_parts_mut(span.as_ptr(), span.len())
}

impl Driver {
    pub(crate) fn open(domain: Domain, host: Host) -> Result<Self, SetupError> {
        host.use_send_windows();
        let poller = Rc::new(Poller::new()?);
        let (inbound, address) = Inbound::open(&domain, &poller)?;
        let (name, now) = (address.name, Instant::now());
        let local = Rc::new(Local {
            name,
            domain,
            poller,
            host,
        });
        Ok(Self {
            endpoints: Endpoints::new(Rc::clone(&local)),
            crowding: Crowding::new(local.domain.locale.pid_namespace, inbound.segment.place()),
            inbound,
            listener: Listener::open(&local.domain.locale, &address, &local.poller)?,
            next_poll_sweep: now + POLL_SWEEP,
            next_sweep: now + SWEEP,
            address,
            local,
        })
    }

    fn find(&self, peer: Reader<'_>) -> Result<IfaceAddress, SetupError> {
        let locale = &self.local.domain.locale;
        let peer = locale.resolve(peer)?;
        locale.route_to(&peer).map(|_| peer)
    }

    /// Handles whatever the descriptors have to say, and returns how many did.
    fn serve_descriptors(&mut self, now: Instant) -> usize {
        (self.inbound).retry_welcomes(|socket, reason| self.listener.refuse(socket, reason));
        let mut served = 0;
        for _ in 0..MAX_EVENT_BATCHES {
            let batch = self.local.poller.ready();
            let exhausted = batch.len() < Poller::BATCH;
            served += batch.len();
            let lost: Vec<_> = batch.filter_map(|ready| self.serve(ready, now)).collect();
            self.endpoints.lose_peers(&lost);
            if let Some(table) = self
                .local
                .domain
                .loans
                .as_ref()
                .filter(|_| !lost.is_empty())
            {
                table.forget_dead_writers();
            }
            if exhausted {
                break;
            }
        }
        for peer in self.listener.hang_ups.drain(..) {
            self.endpoints.finish_to(peer, End::PeerDied);
        }
        served
    }

    /// Gives the name of a peer that is gone.
    fn serve(&mut self, ready: Ready, now: Instant) -> Option<u64> {
        let (admit, poller) = (&mut |caller| self.inbound.admit(caller), &self.local.poller);
        match Token::from_bits(ready.token) {
            Token::Pipe => self.inbound.pipe.take_wake_ups(),
            Token::Listener => self.listener.accept(poller, now, admit),
            Token::Stranger(serial) => self.listener.hear(serial, poller, now, admit),
            Token::Ring(key) => self.inbound.rings.socket_ready(key as usize),
            Token::Call(index) => self.endpoints.call_ready(index),
            // A write end counts as readable only once it is broken.
            Token::Peer(name) if ready.readable => return Some(name),
            Token::Peer(name) => self.endpoints.hear_of_room(name),
        }
        None
    }

    /// Gives the processor up now and then, while polls find nothing.
    #[inline(never)]
    fn share_processor(&mut self, inbox: &Inbox) {
        match inbox.room() {
            Inbox::CAPACITY => self.crowding.idle(1 + self.endpoints.waiting()),
            _ => self.crowding.end_idling(),
        }
    }

    /// Copies one stretch.
    ///
    /// # Safety
    ///
    /// To `READ`, `near` must be writable.
    #[inline(always)]
    unsafe fn copy(
        &mut self,
        id: EndpointId,
        right: Access,
        near: *mut [u8],
        remote: Remote<'_>,
    ) -> Result<()> {
        let endpoint = self.endpoints.connected(id)?;
        // SAFETY: the caller vouches for the one piece.
        unsafe { copy_pieces(endpoint, remote, right, near.len(), iter::once((near, 0))) }
    }

    /// Copies `pieces`, which lie end to end in the peer's region.
    #[inline]
    fn copy_iov(
        &mut self,
        id: EndpointId,
        right: Access,
        pieces: &[Iov<'_>],
        remote: Remote<'_>,
    ) -> Result<Poll<()>> {
        let extent = pieces.iter().map(|piece| piece.span().len()).sum();
        let pieces = pieces.iter().scan(0, |offset, piece| {
            let near = bytes_of(piece.span());
            Some((near, std::mem::replace(offset, *offset + near.len())))
        });
        // SAFETY: spans may be read and written, and their lengths add up to the extent.
        unsafe { copy_pieces(self.endpoints.connected(id)?, remote, right, extent, pieces) }
            .map(Poll::Ready)
    }
}

// SAFETY: every operation finishes inside its call.
unsafe impl IfaceDriver for Driver {
    fn pack_address(&self, address: &mut Vec<u8>) {
        self.address.pack(address);
    }

    fn pack_short_address(&self, address: &mut Vec<u8>) {
        self.address.pack_short(address);
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        self.find(peer).map(drop)
    }

    fn connect(&mut self, id: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        let peer = self.find(peer)?;
        let progress = match self.endpoints.connect(id, peer) {
            // This may be the answer to a sender that has exited since. Failing it now would have the
            // caller drop the rest of that sender's messages.
            Err(error) if error.kind() == Error::Unreachable && self.inbound.is_delivering() => {
                self.endpoints.connect_to_absent(id, peer.name);
                Poll::Pending
            }
            connected => connected?,
        };
        self.inbound.rings.learn_way_back(peer.name, id);
        self.endpoints
            .place_of(id)
            .into_iter()
            .for_each(|it| self.crowding.add_peer(it));
        Ok(progress)
    }

    fn disconnect(&mut self, id: EndpointId) {
        if let Some(peer) = self.endpoints.disconnect(id) {
            self.inbound.rings.forget_way_back(peer);
        }
    }

    fn hang_up(&mut self, peer: Reader<'_>, cause: Error) -> Result<(), SetupError> {
        let peer = self.find(peer)?;
        self.endpoints.finish_to(peer.name, End::Refused(cause));
        self.listener
            .with_spare(|| self.endpoints.hang_up_on(&peer));
        Ok(())
    }

    fn am_short(&mut self, id: EndpointId, am: AmId, header: u64, payload: &[u8]) -> Result<()> {
        self.endpoints.send_short(id, am, header, payload)
    }

    fn attend(&mut self, id: EndpointId) {
        self.endpoints.attend(id);
    }

    fn am_bcopy(&mut self, id: EndpointId, am: AmId, packer: Packer<'_>) -> Result<usize> {
        // SAFETY: a packer returns how many bytes it initialized.
        unsafe {
            (self.endpoints).send_with(id, am, packer.limit(), |to, streams| {
                packer.pack_streaming(to, streams)
            })
        }
    }

    fn am_zcopy(
        &mut self,
        id: EndpointId,
        am: AmId,
        header: &[u8],
        pieces: &[Iov<'_>],
        _: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let len = header.len() + pieces.iter().map(|piece| piece.span().len()).sum::<usize>();
        // SAFETY: gathering returns how many bytes it initialized.
        unsafe {
            (self.endpoints).send_with(id, am, len, |to, streams| {
                gather_streaming(header, pieces, to, streams)
            })
        }?;
        Ok(Poll::Ready(()))
    }

    fn mapped_memory(&mut self) -> Option<&mut dyn MappedMemory> {
        Some(&mut self.endpoints)
    }

    fn put_short(&mut self, id: EndpointId, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        // SAFETY: the bytes are only read.
        unsafe { self.copy(id, Access::WRITE, ptr::from_ref(bytes).cast_mut(), to) }
    }

    fn put_zcopy(
        &mut self,
        id: EndpointId,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        _: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.copy_iov(id, Access::WRITE, pieces, to)
    }

    fn get_short(
        &mut self,
        id: EndpointId,
        into: &mut [u8],
        from: Remote<'_>,
        _: Ticket<'_>,
    ) -> Result<Poll<()>> {
        // SAFETY: the bytes are writable.
        unsafe { self.copy(id, Access::READ, into, from) }.map(Poll::Ready)
    }

    fn get_bcopy(
        &mut self,
        id: EndpointId,
        into: Span<'_>,
        from: Remote<'_>,
        _: Ticket<'_>,
    ) -> Result<Poll<()>> {
        // SAFETY: a span is writable.
        unsafe { self.copy(id, Access::READ, bytes_of(into), from) }.map(Poll::Ready)
    }

    fn get_zcopy(
        &mut self,
        id: EndpointId,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        _: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.copy_iov(id, Access::READ, pieces, from)
    }

    fn copy_list(
        &mut self,
        id: EndpointId,
        right: Access,
        local: Iov<'_>,
        remote: Remote<'_>,
        pieces: &[Piece],
        extent: usize,
        _: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let near = |piece: &Piece| {
            ptr::slice_from_raw_parts_mut(
                local.span().as_ptr().wrapping_add(piece.local),
                piece.len,
            )
        };
        let pieces = pieces.iter().map(|piece| (near(piece), piece.remote));
        // SAFETY: the core has checked that the pieces lie within the span and the extent.
        unsafe { copy_pieces(self.endpoints.connected(id)?, remote, right, extent, pieces) }
            .map(Poll::Ready)
    }

    fn flush(&mut self, _: EndpointId, _: Ticket<'_>) -> Result<Poll<()>> {
        self.flush_iface()
    }

    fn flush_iface(&mut self) -> Result<Poll<()>> {
        // Puts may still be in this processor's store buffer.
        fence(Ordering::SeqCst);
        Ok(Poll::Ready(()))
    }

    fn check(&mut self, id: EndpointId) -> Result<()> {
        self.serve_descriptors(Instant::now());
        self.endpoints.check(id);
        self.endpoints.settle(&mut self.inbound);
        Ok(())
    }

    fn cross_memory(&mut self) -> Option<&mut dyn CrossMemory> {
        self.local
            .domain
            .loans
            .is_some()
            .then_some(&mut self.endpoints)
    }

    fn readiness(&mut self, id: EndpointId) -> Readiness {
        match self.endpoints.is_ready(id) {
            true => Readiness::Ready,
            false => Readiness::EndpointBusy,
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        if self.endpoints.waiting() > 0 {
            self.endpoints.wake_waiting();
        }
        let is_fifo_busy = self.inbound.poll(inbox);
        if self.crowding.is_crowded() {
            self.share_processor(inbox);
        } else if !is_fifo_busy && self.endpoints.waiting() == 0 {
            self.inbound.watch(&self.local.host);
        }
        0
    }

    fn needs_finish_poll(&self) -> bool {
        false
    }

    fn tick(&mut self, now: Instant) -> usize {
        self.inbound.wake_up();
        let served = self.serve_descriptors(now);
        self.listener.run_timers(&self.local.poller, now);
        if now >= self.next_poll_sweep {
            self.next_poll_sweep = now + POLL_SWEEP;
            self.inbound.stop_polling_silent_rings();
        }
        if now >= self.next_sweep {
            self.next_sweep = now + SWEEP;
            self.inbound.reclaim();
            self.endpoints.sweep();
        }
        self.endpoints.settle(&mut self.inbound);
        (self.crowding).review(now, self.inbound.segment.place(), self.endpoints.places());
        served
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.local.poller.as_fd())
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        self.crowding.end_idling();
        if !self.endpoints.arm() {
            return Err(Error::Busy);
        }
        let sleep = self.inbound.arm();
        if sleep == Sleep::No {
            return Err(Error::Busy);
        }
        let must_retry = sleep == Sleep::Briefly || self.endpoints.are_unsettled();
        let must_sweep = sleep == Sleep::UntilReclaim || self.endpoints.needs_sweep();
        let deadlines = [
            must_retry.then(|| Instant::now() + RETRY),
            must_sweep.then_some(self.next_sweep),
            self.listener.deadline(),
        ];
        Ok(deadlines.into_iter().flatten().min())
    }

    fn counters(&self, endpoint: Option<EndpointId>, counters: &mut Counters) {
        if endpoint.is_none() {
            self.endpoints.counters(counters);
            self.inbound.counters(counters);
            self.listener.counters(counters);
            counters.push("yields", self.crowding.yields);
        }
    }
}

impl Drop for Driver {
    /// Takes the calls that still wait, so that those peers too learn that this is no failure.
    fn drop(&mut self) {
        self.listener.stop();
        let admit = &mut |caller| self.inbound.admit(caller);
        self.listener
            .accept(&self.local.poller, Instant::now(), admit);
    }
}
