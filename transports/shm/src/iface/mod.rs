//! The interface's driver, and its data path.
#![allow(unsafe_code)]

mod deferred;

use std::{
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd},
    rc::Rc,
    sync::atomic::{Ordering, fence},
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_ucs::sys::Poller;
use ucrux_uct::{
    Access, AmId, Counters, Error, Iov, LoanKey, Memory, Remote, Result, SetupError, Span,
    transport::{
        CrossMemory, EndpointId, EndpointMap, Host, IfaceDriver, Inbox, Lent, MappedMemory, Packer,
        Reader, Readiness, Ticket, gather_short, gather_streaming,
    },
};

use crate::{
    cma::{Cma, Table},
    domain::Domain,
    handshake::{Hello, IfaceAddress, Listener, Token},
    inbound::{Inbound, Sleep},
    outbound::{Callee, End, Outbound},
    ring::{LARGE, Signal},
};

/// The longest sleep while something must be retried that no descriptor announces.
const RETRY: Duration = Duration::from_millis(5);

pub(crate) struct Driver {
    endpoints: EndpointMap<Outbound>,
    /// Endpoints that were found busy, and must be told when they no longer are.
    waiting: Vec<EndpointId>,
    /// Endpoints that must call again, or whose end has yet to be reported.
    unsettled: Vec<EndpointId>,
    listener: Listener,
    inbound: Inbound,
    next_poll_sweep: Instant,
    next_ring_sweep: Instant,
    /// Whether a ring may have grown since the last sweep.
    rings_need_sweep: bool,
    address: IfaceAddress,
    /// `None` if single copies are turned off.
    loans: Option<Rc<Table>>,
    poller: Rc<Poller>,
    domain: Domain,
    host: Host,
}

impl Driver {
    pub(crate) fn open(domain: Domain, host: Host) -> Result<Self, SetupError> {
        host.use_send_windows();
        let poller = Rc::new(Poller::new()?);
        let address = IfaceAddress::generate(&domain.locale)?;
        let loans = domain.single_copy.then(Table::open).transpose()?;
        let loan_table = loans.as_ref().map_or(0, |table| table.address());
        Ok(Self {
            endpoints: EndpointMap::default(),
            waiting: Vec::new(),
            unsettled: Vec::new(),
            inbound: Inbound::new(&domain, loan_table, Rc::clone(&poller), host.clone())?,
            listener: Listener::open(&domain.locale, &address, &poller)?,
            next_poll_sweep: Instant::now(),
            next_ring_sweep: Instant::now(),
            rings_need_sweep: false,
            address,
            loans,
            poller,
            domain,
            host,
        })
    }

    /// # Safety
    ///
    /// `write` must return how many bytes it initialized.
    #[inline]
    unsafe fn send_with(
        &mut self,
        id: EndpointId,
        am: AmId,
        room: usize,
        write: impl FnOnce(&mut [MaybeUninit<u8>], bool) -> Result<usize>,
    ) -> Result<usize> {
        // SAFETY: the caller vouches for `write`.
        match unsafe { self.endpoints[id].send_with(am, room, write) } {
            Ok((len, signal)) => {
                self.after_send(id, signal);
                Ok(len)
            }
            Err(Error::NoResource) => Err(self.busy(id)),
            Err(error) => Err(error),
        }
    }

    /// Sends a message of the short layout that is too long for the send window to pay.
    #[inline(never)]
    fn am_long(&mut self, id: EndpointId, am: AmId, header: u64, payload: &[u8]) -> Result<()> {
        let len = size_of::<u64>() + payload.len();
        let write = |to: &mut [MaybeUninit<u8>], _| gather_short(header, payload, to);
        // SAFETY: `write` initializes all `len` bytes.
        unsafe { self.send_with(id, am, len, write) }.map(drop)
    }

    /// Does what follows each send through the driver.
    #[inline]
    fn after_send(&mut self, id: EndpointId, signal: Signal) {
        // A sweep closes the send windows, so the first send after it comes this way.
        if !self.rings_need_sweep {
            self.rings_need_sweep = true;
        }
        if signal == Signal::Wanted {
            self.attend(id);
        }
    }

    #[cold]
    fn busy(&mut self, id: EndpointId) -> Error {
        if !std::mem::replace(&mut self.endpoints[id].waiting, true) {
            self.waiting.push(id);
        }
        Error::NoResource
    }

    /// Runs something that may move a connection along, and passes on what came of it.
    fn step(&mut self, id: EndpointId, action: impl FnOnce(&mut Outbound)) {
        let Some(outbound) = self.endpoints.get_mut(id) else {
            return;
        };
        let (was_welcomed, had_ended) = (outbound.is_welcomed(), outbound.end.is_some());
        action(outbound);
        if outbound.is_welcomed() && !was_welcomed {
            self.host.connected(id);
        }
        if outbound.end.is_some() && !had_ended {
            self.unsettled.push(id);
        }
    }

    fn cma(&mut self, id: EndpointId) -> Result<&mut Cma, SetupError> {
        self.step(id, Outbound::fetch_welcome);
        let table = self.loans.as_ref().ok_or(Error::Unsupported)?;
        self.endpoints[id].cma((self.address.name, table))
    }

    #[inline(never)]
    fn wake_waiting(&mut self) {
        self.waiting.retain(|&id| {
            let outbound = &mut self.endpoints[id];
            outbound.waiting = !outbound.is_ready();
            if !outbound.waiting {
                self.host.writable(id);
            }
            outbound.waiting
        });
    }
}

// SAFETY: every operation finishes inside its call.
unsafe impl IfaceDriver for Driver {
    fn pack_address(&self, address: &mut Vec<u8>) {
        self.address.pack(address);
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        let peer = IfaceAddress::unpack(peer)?;
        self.domain.locale.route_to(&peer).map(drop)
    }

    fn connect(&mut self, id: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        let peer = IfaceAddress::unpack(peer)?;
        let callee = Callee {
            name: peer.name,
            route: self.domain.locale.route_to(&peer)?,
            user: self.domain.locale.listener_of(&peer),
        };
        let hello = Hello {
            secret: peer.secret,
            sender: self.address.name,
            geometry: self.domain.geometry,
            obeys_barrier: self.domain.barrier.is_some(),
        };
        let local = (id.index(), self.host.send_window(id));
        let outbound = Outbound::open(local, &self.poller, callee, hello, self.domain.patience)?;
        if outbound.is_calling() {
            self.unsettled.push(id);
        }
        self.endpoints.insert(id, outbound);
        self.inbound.learn_way_back(peer.name, id);
        self.waiting.reserve(id.index() as usize + 1);
        Ok(Poll::Pending)
    }

    fn disconnect(&mut self, id: EndpointId) {
        if let Some(outbound) = self.endpoints.remove(id) {
            self.inbound.forget_way_back(outbound.peer_name);
            if outbound.waiting {
                self.waiting.retain(|&waiting| waiting != id);
            }
        }
    }

    fn hang_up(&mut self, peer: Reader<'_>, cause: Error) -> Result<(), SetupError> {
        let name = IfaceAddress::unpack(peer)?.name;
        self.inbound.hang_up_on(name);
        let to_peer = self
            .endpoints
            .iter_mut()
            .filter(|(_, it)| it.peer_name == name);
        for id in to_peer.map(|(id, _)| id).collect::<Vec<_>>() {
            self.step(id, |outbound| outbound.finish(End::Refused(cause)));
        }
        Ok(())
    }

    fn am_short(&mut self, id: EndpointId, am: AmId, header: u64, payload: &[u8]) -> Result<()> {
        if payload.len() >= LARGE {
            return self.am_long(id, am, header, payload);
        }
        let Some(signal) = self.endpoints[id].send_short(am, header, payload) else {
            return Err(self.busy(id));
        };
        self.after_send(id, signal);
        Ok(())
    }

    #[inline(never)]
    fn attend(&mut self, id: EndpointId) {
        self.step(id, Outbound::attend);
    }

    fn am_bcopy(&mut self, id: EndpointId, am: AmId, packer: Packer<'_>) -> Result<usize> {
        // SAFETY: a packer returns how many bytes it initialized.
        unsafe {
            self.send_with(id, am, packer.limit(), |to, streams| {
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
            self.send_with(id, am, len, |to, streams| {
                gather_streaming(header, pieces, to, streams)
            })
        }?;
        Ok(Poll::Ready(()))
    }

    fn mapped_memory(&mut self) -> Option<&mut dyn MappedMemory> {
        Some(self)
    }

    fn flush(&mut self, _: EndpointId, _: Ticket<'_>) -> Result<Poll<()>> {
        self.flush_iface()
    }

    fn flush_iface(&mut self) -> Result<Poll<()>> {
        // Puts may still be in this processor's store buffer.
        fence(Ordering::SeqCst);
        Ok(Poll::Ready(()))
    }

    fn check(&mut self, _: EndpointId) -> Result<()> {
        self.serve_sockets(Instant::now());
        self.settle();
        Ok(())
    }

    fn cross_memory(&mut self) -> Option<&mut dyn CrossMemory> {
        self.loans.is_some().then_some(self)
    }

    fn readiness(&mut self, id: EndpointId) -> Readiness {
        if self.endpoints[id].is_ready() {
            return Readiness::Ready;
        }
        self.busy(id);
        Readiness::EndpointBusy
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        if !self.waiting.is_empty() {
            self.wake_waiting();
        }
        self.inbound.poll(inbox);
        if self.waiting.is_empty() {
            self.inbound.watch();
        }
        0
    }

    fn needs_finish_poll(&self) -> bool {
        false
    }

    fn tick(&mut self, now: Instant) -> usize {
        self.inbound.wake_up();
        let served = self.serve_sockets(now);
        self.listener.run_timers(&self.poller, now);
        self.settle();
        self.sweep(now);
        served
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        if !self.waiting.iter().all(|&id| self.endpoints[id].arm()) {
            return Err(Error::Busy);
        }
        let must_retry = match self.inbound.arm() {
            Sleep::No => return Err(Error::Busy),
            Sleep::Briefly => true,
            Sleep::Soundly => !self.unsettled.is_empty(),
        };
        let deadlines = [
            must_retry.then(|| Instant::now() + RETRY),
            self.inbound.needs_sweep().then_some(self.next_poll_sweep),
            self.rings_need_sweep.then_some(self.next_ring_sweep),
            self.listener.deadline(),
        ];
        Ok(deadlines.into_iter().flatten().min())
    }

    fn counters(&self, endpoint: Option<EndpointId>, counters: &mut Counters) {
        if endpoint.is_none() {
            self.inbound.counters(counters);
            self.listener.counters(counters);
        }
    }
}

impl MappedMemory for Driver {
    #[inline]
    fn access(
        &mut self,
        id: EndpointId,
        remote: Remote<'_>,
        right: Access,
        action: &mut dyn FnMut(Span<'_>) -> Result<()>,
    ) -> Result<()> {
        if !self.endpoints[id].is_welcomed() {
            self.step(id, Outbound::fetch_welcome);
        }
        match self.endpoints[id].windows() {
            Some(windows) => action(
                windows
                    .open(remote.key_words(), right)?
                    .slice(remote.offset()..)?,
            ),
            None => Err(self.busy(id)),
        }
    }
}

// SAFETY: `Cma` checks each copy against the record that the loan's owner has published.
unsafe impl CrossMemory for Driver {
    fn check_loans(&mut self, id: EndpointId) -> Result<(), SetupError> {
        self.cma(id).map(drop)
    }

    fn lend(
        &mut self,
        id: EndpointId,
        memory: Memory,
        right: Access,
    ) -> Result<Box<dyn Lent>, SetupError> {
        self.cma(id)?.lend(memory, right)
    }

    fn copy(
        &mut self,
        id: EndpointId,
        right: Access,
        local: Span<'_>,
        key: LoanKey,
        offset: usize,
    ) -> Result<usize, SetupError> {
        self.cma(id)?.copy(right, local, key, offset)
    }
}

impl Drop for Driver {
    /// Takes the calls that still wait, so that those peers too learn that this is no failure.
    fn drop(&mut self) {
        self.listener.stop();
        self.serve_socket(Token::Listener, Instant::now());
    }
}
