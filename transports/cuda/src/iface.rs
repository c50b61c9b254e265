//! The interface of both transports. They differ only in their [`Peers`].
#![allow(unsafe_code)]

use std::{
    iter,
    mem::MaybeUninit,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_uct::{
    Access, Counters, Error, Iov, Piece, Remote, Result, SetupError, Span,
    transport::{
        EndpointId, Host, IfaceDriver, Inbox, Operation, Packer, Reader, Readiness, Ticket,
    },
};

use crate::{
    domain::Domain,
    driver::Runtime,
    memory::address_of,
    peers::{Peers, Reached},
    queue::{Place, Queue, Transfer},
};

/// The driver has no descriptor for a finished copy, so a sleeper looks this often.
const COPY_NAP: Duration = Duration::from_micros(50);
/// How often peers, mappings and retired memory are looked at, awake or asleep.
const UPKEEP: Duration = Duration::from_millis(25);

/// Who is told when a copy is over.
enum Finish {
    Nobody,
    Operation(Operation),
    /// A short get, whose bytes are in the queue's buffer.
    Reply(Operation, Span<'static>),
    /// A buffered get: from the queue's buffer, to memory that the operation holds.
    Unpack(Operation, Span<'static>, Span<'static>),
}

struct Job<H> {
    endpoint: EndpointId,
    finish: Finish,
    flushes: Vec<Operation>,
    canceled: bool,
    _hold: H,
}

pub(crate) struct Driver<P: Peers> {
    /// Dropped first, since it waits for copies that use the peers' mappings.
    queue: Queue<Job<P::Hold>>,
    peers: P,
    runtime: &'static Runtime,
    host: Host,
    next_upkeep: Instant,
}

/// An operation's remote side, once it is checked.
struct Route<H> {
    endpoint: EndpointId,
    right: Access,
    gpu: usize,
    far: Reached<H>,
}

impl<P: Peers> Driver<P> {
    pub(crate) fn new(domain: &Domain, peers: P, host: Host) -> Self {
        Self {
            queue: Queue::new(domain),
            peers,
            runtime: domain.runtime,
            host,
            next_upkeep: Instant::now(),
        }
    }

    fn route(
        &mut self,
        endpoint: EndpointId,
        remote: Remote<'_>,
        right: Access,
        gpu: Option<usize>,
    ) -> Result<Route<P::Hold>> {
        if !self.queue.begin() {
            return Err(Error::NoResource);
        }
        let far = self.peers.reach(endpoint, remote, right, gpu)?;
        let gpu = gpu.or(far.place.gpu());
        Ok(Route {
            endpoint,
            right,
            gpu: gpu.unwrap_or_else(|| self.runtime.default_gpu()),
            far,
        })
    }

    /// Starts the copies of `pieces`, whose local offsets count from `base`, and whose remote ones
    /// end at `extent`. Each comes with the place of its local bytes.
    ///
    /// # Safety
    ///
    /// The local bytes must be the queue's buffer, or be held by the operation that `finish` opens.
    unsafe fn start(
        &mut self,
        route: Route<P::Hold>,
        addressable: bool,
        (base, extent): (u64, usize),
        pieces: impl ExactSizeIterator<Item = (Piece, Place)>,
        finish: impl FnOnce() -> Finish,
    ) -> Result<Poll<()>> {
        let Route {
            endpoint,
            right,
            gpu,
            far,
        } = route;
        if extent > far.room {
            return Err(Error::OutOfRange);
        } else if extent == 0 {
            return Ok(Poll::Ready(()));
        }
        let addressable = addressable && far.place.is_addressable_by(gpu);
        let copies = pieces.map(|(Piece { local, remote, len }, place)| {
            let near = (base + local as u64, place);
            let far = (far.address + remote as u64, far.place);
            let [(to, target), (from, source)] = match right == Access::WRITE {
                true => [far, near],
                false => [near, far],
            };
            (Transfer { to, from, len }, [target, source])
        });
        let job = || Job {
            endpoint,
            finish: finish(),
            flushes: Vec::new(),
            canceled: false,
            _hold: far.hold,
        };
        // SAFETY: the job holds the remote bytes, and the caller vouches for the local ones.
        unsafe { self.queue.start(gpu, addressable, copies, job) }?;
        Ok(Poll::Pending)
    }

    /// Copies between the remote place and the queue's buffer. `fill` gets `room` bytes of it, and
    /// returns how many take part.
    fn buffered(
        &mut self,
        route: Route<P::Hold>,
        room: usize,
        fill: impl FnOnce(&mut [MaybeUninit<u8>]) -> Result<usize>,
        finish: impl FnOnce(Span<'static>) -> Finish,
    ) -> Result<(usize, Poll<()>)> {
        let buffer = self.queue.buffer(route.gpu, room)?;
        let len = fill(buffer)?;
        let start = buffer.as_mut_ptr().cast::<u8>();
        let (local, remote) = (0, 0);
        let whole = iter::once((Piece { local, remote, len }, Place::Pinned));
        // SAFETY: the bytes are the queue's buffer. The span is used only as the job is retired.
        let started = unsafe {
            let finish = || finish(Span::from_raw(start, len));
            self.start(route, true, (address_of(start), len), whole, finish)
        };
        Ok((len, started?))
    }

    fn zero_copy(
        &mut self,
        endpoint: EndpointId,
        right: Access,
        pieces: &[Iov<'_>],
        remote: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let used = pieces.iter().filter(|piece| !piece.is_empty());
        let mut places = used.map(|piece| Place::from_bits(piece.local_key()));
        let route = self.route(endpoint, remote, right, places.clone().find_map(Place::gpu))?;
        let addressable = places.all(|place| place.is_addressable_by(route.gpu));
        let total = pieces.iter().map(Iov::len).sum();
        let mut end = 0;
        let pieces = pieces.iter().map(|piece| {
            let (local, remote, len) = (address_of(piece.as_ptr()) as usize, end, piece.len());
            end += len;
            (
                Piece { local, remote, len },
                Place::from_bits(piece.local_key()),
            )
        });
        let finish = || Finish::Operation(ticket.accept());
        // SAFETY: the ticket holds the pieces' regions.
        unsafe { self.start(route, addressable, (0, total), pieces, finish) }
    }

    /// Lets `ticket` finish with the endpoint's last copy, if there is one.
    fn after_copies(&mut self, endpoint: EndpointId, ticket: Option<Ticket<'_>>) -> Poll<()> {
        let Some(last) = self.queue.jobs().rfind(|job| job.endpoint == endpoint) else {
            return Poll::Ready(());
        };
        last.flushes.extend(ticket.map(Ticket::accept));
        Poll::Pending
    }

    fn retire(&self, job: Job<P::Hold>, copied: Result<()>) {
        let host = &self.host;
        let result = if job.canceled {
            Err(Error::Canceled)
        } else {
            copied
        };
        match (job.finish, result) {
            (Finish::Nobody, _) => {}
            (Finish::Reply(operation, buffer), Ok(())) => {
                // SAFETY: the copy has filled the buffer, and nothing else uses it yet.
                let bytes = unsafe { std::slice::from_raw_parts(buffer.as_ptr(), buffer.len()) };
                host.complete_with_bytes(operation, bytes);
            }
            (Finish::Unpack(operation, buffer, into), Ok(())) => {
                host.complete(operation, into.copy_from(buffer));
            }
            (Finish::Operation(operation) | Finish::Reply(operation, _), _)
            | (Finish::Unpack(operation, ..), _) => host.complete(operation, result),
        }
        for flush in job.flushes {
            host.complete(flush, result);
        }
        if let Err(cause) = copied {
            host.failed(job.endpoint, cause);
        }
    }
}

// SAFETY: an operation is reported once its event has passed, and dropping the queue waits for all.
unsafe impl<P: Peers> IfaceDriver for Driver<P> {
    fn pack_address(&self, address: &mut Vec<u8>) {
        self.peers.pack_address(address);
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        self.peers.check_reachable(peer)
    }

    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        self.peers.connect(endpoint, peer).map(Poll::Ready)
    }

    fn disconnect(&mut self, endpoint: EndpointId) {
        self.peers.disconnect(endpoint);
    }

    fn put_short(&mut self, endpoint: EndpointId, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        let route = self.route(endpoint, to, Access::WRITE, None)?;
        let fill = |buffer: &mut [MaybeUninit<u8>]| Ok(buffer.write_copy_of_slice(bytes).len());
        self.buffered(route, bytes.len(), fill, |_| Finish::Nobody)
            .map(drop)
    }

    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        packer: Packer<'_>,
        to: Remote<'_>,
    ) -> Result<usize> {
        let route = self.route(endpoint, to, Access::WRITE, None)?;
        let room = packer.limit();
        let started = self.buffered(route, room, |to| packer.pack_uninit(to), |_| Finish::Nobody);
        started.map(|(len, _)| len)
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.zero_copy(endpoint, Access::WRITE, pieces, to, ticket)
    }

    fn get_short(
        &mut self,
        endpoint: EndpointId,
        into: &mut [u8],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let route = self.route(endpoint, from, Access::READ, None)?;
        let finish = |buffer| Finish::Reply(ticket.accept(), buffer);
        let started = self.buffered(route, into.len(), |buffer| Ok(buffer.len()), finish);
        started.map(|(_, poll)| poll)
    }

    fn get_bcopy(
        &mut self,
        endpoint: EndpointId,
        into: Span<'_>,
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let route = self.route(endpoint, from, Access::READ, None)?;
        // SAFETY: the ticket keeps the bytes valid until the operation is complete.
        let into = unsafe { Span::from_raw(into.as_ptr(), into.len()) };
        let finish = |buffer| Finish::Unpack(ticket.accept(), buffer, into);
        let started = self.buffered(route, into.len(), |buffer| Ok(buffer.len()), finish);
        started.map(|(_, poll)| poll)
    }

    fn get_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.zero_copy(endpoint, Access::READ, pieces, from, ticket)
    }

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
        let place = Place::from_bits(local.local_key());
        let route = self.route(endpoint, remote, right, place.gpu())?;
        let addressable = place.is_addressable_by(route.gpu);
        let bounds = (address_of(local.as_ptr()), extent);
        let finish = || Finish::Operation(ticket.accept());
        let pieces = pieces.iter().map(|&piece| (piece, place));
        // SAFETY: the ticket holds the region, and the core has checked that the pieces lie in it.
        unsafe { self.start(route, addressable, bounds, pieces, finish) }
    }

    fn flush(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        Ok(self.after_copies(endpoint, Some(ticket).filter(Ticket::is_watched)))
    }

    fn flush_iface(&mut self) -> Result<Poll<()>> {
        Ok(if self.queue.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        })
    }

    fn cancel(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<()> {
        let jobs = self.queue.jobs().filter(|job| job.endpoint == endpoint);
        jobs.for_each(|job| job.canceled = true);
        let _ = self.after_copies(endpoint, Some(ticket));
        Ok(())
    }

    fn check(&mut self, _: EndpointId) -> Result<()> {
        self.peers.upkeep(Instant::now(), &self.host);
        Ok(())
    }

    fn readiness(&mut self, _: EndpointId) -> Readiness {
        if self.queue.begin() {
            Readiness::Ready
        } else {
            Readiness::IfaceBusy
        }
    }

    fn poll(&mut self, _: &mut Inbox) -> usize {
        let mut count = 0;
        while let Some((job, copied)) = self.queue.finished() {
            self.retire(job, copied);
            count += 1;
        }
        if count == 0 && self.queue.is_empty() {
            self.host.rest(u32::MAX);
        }
        count
    }

    fn tick(&mut self, now: Instant) -> usize {
        if now < self.next_upkeep {
            return 0;
        }
        self.next_upkeep = now + UPKEEP;
        self.runtime.retired.release_unclaimed();
        self.peers.upkeep(now, &self.host)
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        if !self.queue.is_empty() {
            return Ok(Some(Instant::now() + COPY_NAP));
        }
        let wanted = self.peers.needs_upkeep() || !self.runtime.retired.is_empty();
        Ok(wanted.then_some(self.next_upkeep))
    }

    fn counters(&self, endpoint: Option<EndpointId>, counters: &mut Counters) {
        if endpoint.is_none() {
            self.queue.counters(counters);
            self.peers.counters(counters);
        }
    }
}
