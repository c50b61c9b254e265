//! The interface as the core sees it.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd},
    sync::Arc,
    task::Poll,
    time::{Duration, Instant},
};

use ucrux_ucs::sys::Poller;
use ucrux_uct::{
    AmId, Counters, Error, Iov, Remote, Result, Routing, SetupError, Span,
    transport::{Atomic, EndpointId, Host, IfaceDriver, Inbox, Packer, Reader, Readiness, Ticket},
};

use super::{Token, close::close, connector::Connector, traffic::Traffic};
use crate::{
    Domain,
    buffer::Buffers,
    net::{Health, Linger},
    session::{
        COPY_BELOW, Destination, MAX_COPIED_FRAME, Session, Shared, total_len, until_complete,
    },
    wire::{
        address::IfaceAddress,
        frame::{Frame, HEADER, MAX_CONTROL, PUT_LEN, Place},
    },
};

const SWEEP_PERIOD: Duration = Duration::from_millis(50);

pub(crate) struct Driver {
    pub(crate) traffic: Traffic,
    connector: Connector,
    endpoint_count: usize,
    last_sweep: Instant,
}

#[inline]
fn place(endpoint: EndpointId, remote: Remote<'_>, size: usize) -> Place {
    Place {
        endpoint: endpoint.to_bits(),
        key: remote.key_words(),
        offset: remote.offset(),
        size,
    }
}

#[inline]
fn copy_of(bytes: &[u8]) -> impl FnOnce(&mut [u8]) -> Result<usize> {
    |room| {
        room.copy_from_slice(bytes);
        Ok(bytes.len())
    }
}

#[inline]
fn atomic_frame(endpoint: EndpointId, atomic: Atomic, at: Remote<'_>, fetch: bool) -> Frame<'_> {
    let place = place(endpoint, at, atomic.width());
    Frame::Atomic {
        place,
        atomic,
        fetch,
    }
}

impl Driver {
    pub(crate) fn open(domain: Domain, host: Host) -> Result<Self, SetupError> {
        let shared = Shared {
            host,
            keys: domain.keys.clone(),
            buffers: Buffers::new(Arc::clone(&domain.pool)),
            refusals: 0,
        };
        let traffic = Traffic::new(shared, domain.settings.clone(), Poller::new()?);
        let connector = Connector::open(domain, &traffic.poller)?;
        Linger::new(&connector.domain.settings).apply_at_exit();
        Ok(Self {
            traffic,
            connector,
            endpoint_count: 0,
            last_sweep: Instant::now(),
        })
    }

    fn connect_endpoint(
        &mut self,
        endpoint: EndpointId,
        peer: Reader<'_>,
        routing: Routing,
    ) -> Result<Poll<()>, SetupError> {
        let (traffic, peer) = (&mut self.traffic, &IfaceAddress::decode(peer)?);
        let connected = (self.connector).connect_endpoint(traffic, endpoint, peer, routing)?;
        self.endpoint_count += 1;
        Ok(connected)
    }

    #[inline(never)]
    fn poll_sockets(&mut self, inbox: &mut Inbox) -> usize {
        let sockets = self.traffic.connections.len() + self.connector.handshakes.all.len();
        let mut work = self.traffic.poll_known(inbox);
        self.connector.fill_vacancies(&mut self.traffic);
        if self.traffic.poll_policy.asks_epoll(sockets) {
            work += self.poll_all(inbox);
        }
        self.traffic.note_poll(work);
        work
    }

    #[inline(never)]
    fn poll_all(&mut self, inbox: &mut Inbox) -> usize {
        let (connector, traffic) = (&mut self.connector, &mut self.traffic);
        let ready = traffic.poller.ready();
        ready
            .map(|ready| match Token::from_bits(ready.token) {
                Token::Listener => connector.accept(traffic),
                Token::Handshake(key) => connector.continue_handshake(traffic, key),
                Token::Connection(key) => {
                    let work = traffic.serve(key, ready.readable, ready.writable, inbox);
                    connector.fill_vacancies(traffic);
                    work
                }
            })
            .sum()
    }

    fn next_sweep(&self) -> Option<Instant> {
        (self.traffic.needs_sweep).then(|| self.last_sweep + SWEEP_PERIOD)
    }

    /// Runs the timers: dialling further routes, flushes that the kernel's acknowledgements settle,
    /// and timeouts.
    fn sweep_if_due(&mut self, now: Instant) {
        if self.next_sweep().is_none_or(|due| now < due) {
            return;
        }
        let (connector, traffic) = (&mut self.connector, &mut self.traffic);
        (self.last_sweep, traffic.needs_sweep) = (now, false);
        let mut again = connector.sweep_listener(traffic, now);
        connector.sweep_adopted(traffic);
        for key in 0..traffic.connections.capacity() {
            again |= traffic.sweep(key, now) | connector.sweep_dial(traffic, key, now);
        }
        traffic.needs_sweep |= again;
    }

    /// Sends a request that is answered with `size` bytes.
    fn read_remote<T>(
        &mut self,
        endpoint: EndpointId,
        request: Frame<'_>,
        size: usize,
        into: Destination,
        ticket: Ticket<'_>,
    ) -> Result<Poll<T>> {
        self.traffic.submit(endpoint, |session, shared| {
            session.request(request, shared);
            session.expect(endpoint, size, into, Some(ticket.accept()));
            Ok(Poll::Pending)
        })
    }

    /// The spans must be those that `ticket` holds.
    fn get_into<'a>(
        &mut self,
        endpoint: EndpointId,
        spans: impl Iterator<Item = Span<'a>> + Clone,
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let size = spans.clone().map(Span::len).sum();
        // SAFETY: a read gives up its destination when it completes its operation.
        let into = Destination::Pieces(spans.map(|it| unsafe { until_complete(it) }).collect());
        let request = Frame::Get(place(endpoint, from, size));
        self.read_remote(endpoint, request, size, into, ticket)
    }

    /// Removes `endpoint` from connection `key`. The key may be stale; a newer connection under it
    /// does not have the endpoint, and ignores the call.
    fn detach(&mut self, key: usize, endpoint: EndpointId) {
        if self.traffic.connections.contains(key) {
            self.traffic.transmit(key);
            let connection = &mut self.traffic.connections[key];
            if connection.socket.is_some()
                && connection.session.endpoints().any(|it| it == endpoint)
            {
                connection.lingering.note_departure(endpoint);
            }
            (connection.session).detach(endpoint, Error::Canceled, &self.traffic.shared);
        }
    }

    /// Sends the `head_len` bytes that `head` adds, and then `pieces`.
    #[inline]
    fn send_pieces(
        &mut self,
        endpoint: EndpointId,
        head_len: usize,
        head: impl FnOnce(&mut Session, &mut Shared) -> Result<usize>,
        pieces: &[Iov<'_>],
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let operation = |session: &mut Session, shared: &mut Shared| {
            head(session, shared)?;
            session.payload(endpoint, pieces, ticket, shared)
        };
        match total_len(pieces) {
            len @ ..=COPY_BELOW => self
                .traffic
                .submit_copy(endpoint, head_len + len, operation),
            _ => self.traffic.submit(endpoint, operation),
        }
    }

    fn flush_connection(
        &mut self,
        key: usize,
        waiter: Option<(EndpointId, Ticket<'_>)>,
    ) -> Poll<()> {
        let flushed =
            (self.traffic.connections[key].session).flush(waiter, &mut self.traffic.shared);
        self.traffic.needs_sweep |= flushed.is_pending();
        self.traffic.transmit(key);
        flushed
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        close(&mut self.connector, &mut self.traffic);
    }
}

// SAFETY: only sessions touch an operation's memory, inside this driver's calls, and they drop or
// replace their spans before the next such call once they have completed the operation.
unsafe impl IfaceDriver for Driver {
    fn pack_address(&self, address: &mut Vec<u8>) {
        self.connector.address.encode(address);
    }

    fn pack_short_address(&self, address: &mut Vec<u8>) {
        let mut short = self.connector.address.clone();
        short.candidates.truncate(1);
        short.encode(address);
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        let peer = IfaceAddress::decode(peer)?;
        if !self.traffic.peers.contains_key(&peer.identity)
            && self.connector.handshakes.adopted(peer.identity).is_none()
        {
            self.connector
                .domain
                .network
                .paths_to(&peer, Routing::Any)?;
        }
        Ok(())
    }

    fn stays_in_host(&self, peer: Reader<'_>) -> bool {
        IfaceAddress::decode(peer).is_ok_and(|peer| peer.stack == self.connector.address.stack)
    }

    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        self.connect_endpoint(endpoint, peer, Routing::Any)
    }

    fn connect_on_own_device(
        &mut self,
        endpoint: EndpointId,
        peer: Reader<'_>,
    ) -> Result<Poll<()>, SetupError> {
        self.connect_endpoint(endpoint, peer, Routing::OwnDevice)
    }

    fn detour(&self, endpoint: EndpointId) -> Option<String> {
        let socket = self.traffic.connection_of(endpoint).socket.as_ref()?;
        let source = (socket.local_address()).filter(|_| !socket.status().is_local())?;
        self.connector
            .domain
            .network
            .other_owner(source.ip())
            .map(Into::into)
    }

    fn explain(&self, endpoint: EndpointId) -> Option<String> {
        let connection = self.traffic.connection_of(endpoint);
        let Some(socket) = &connection.socket else {
            return connection
                .dial
                .as_ref()?
                .explain(&self.connector.handshakes);
        };
        match socket.status().health() {
            Health::Full => Some(
                "the peer's socket is full; its process is slow, or does not call progress".into(),
            ),
            Health::Awaited(silence) if silence.as_secs() > 0 => Some(format!(
                "the peer's host has not answered for {} s; the link or the host is down",
                silence.as_secs()
            )),
            _ => None,
        }
    }

    fn is_answered(&self, endpoint: EndpointId) -> bool {
        let connection = self.traffic.connection_of(endpoint);
        let mut attempts = self.connector.handshakes.with(connection.peer);
        connection.socket.is_some() || attempts.any(|(_, it)| it.is_answered())
    }

    fn is_held_up_by_peer(&self, endpoint: EndpointId) -> bool {
        let socket = self.traffic.connection_of(endpoint).socket.as_ref();
        socket.is_some_and(|it| !it.status().awaits_answer())
    }

    fn is_delivered(&self, endpoint: EndpointId) -> bool {
        let connection = self.traffic.connection_of(endpoint);
        let socket = connection.socket.as_ref();
        !connection.session.has_output()
            && socket.is_some_and(|it| it.status().unacknowledged() == Some(0))
    }

    fn can_adopt(&self) -> bool {
        true
    }

    fn adopt(&mut self, socket: BorrowedFd<'_>, peer: Reader<'_>) -> Result<(), SetupError> {
        self.connector.adopt_socket(
            &mut self.traffic,
            socket,
            IfaceAddress::decode(peer)?.identity,
        )
    }

    fn disconnect(&mut self, endpoint: EndpointId) {
        if let Some(key) = self.traffic.endpoints.remove(endpoint) {
            self.endpoint_count -= 1;
            self.detach(key, endpoint);
        }
    }

    fn am_short(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        let len = HEADER + size_of::<u64>() + payload.len();
        self.traffic.submit_copy(endpoint, len, |session, shared| {
            session.message_short(id, header, payload, shared)
        })
    }

    fn expect_more(&mut self, endpoint: EndpointId) {
        self.traffic
            .agenda
            .due
            .insert(self.traffic.endpoints[endpoint]);
    }

    fn set_lingering(&mut self, endpoint: EndpointId, lingers: bool) {
        let connection = &mut self.traffic.connections[self.traffic.endpoints[endpoint]];
        let is_alone = connection.session.endpoints().eq([endpoint]);
        match &connection.socket {
            Some(socket) if lingers => connection.lingering.restore(socket),
            Some(socket) if is_alone => connection.lingering.waive(endpoint, socket),
            _ => {}
        }
    }

    fn can_gather(&self) -> bool {
        true
    }

    fn push(&mut self, endpoint: EndpointId) {
        self.traffic.transmit(self.traffic.endpoints[endpoint]);
    }

    fn am_bcopy(&mut self, endpoint: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        self.traffic
            .submit_copy(endpoint, HEADER + packer.limit(), |session, shared| {
                session.message(id, packer.limit(), 0, |room| packer.pack(room), shared)
            })
    }

    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: &[u8],
        pieces: &[Iov<'_>],
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let head = |session: &mut Session, shared: &mut Shared| {
            session.message(id, header.len(), total_len(pieces), copy_of(header), shared)
        };
        self.send_pieces(endpoint, HEADER + header.len(), head, pieces, ticket)
    }

    fn put_short(&mut self, endpoint: EndpointId, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        self.traffic
            .submit_copy(endpoint, PUT_LEN + bytes.len(), |session, shared| {
                let put = session.put(place(endpoint, to, 0), bytes.len(), copy_of(bytes), shared);
                put.map(drop)
            })
    }

    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        packer: Packer<'_>,
        to: Remote<'_>,
    ) -> Result<usize> {
        self.traffic
            .submit_copy(endpoint, PUT_LEN + packer.limit(), |session, shared| {
                let place = place(endpoint, to, 0);
                session.put(place, packer.limit(), |room| packer.pack(room), shared)
            })
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let head = |session: &mut Session, shared: &mut Shared| {
            session.put(place(endpoint, to, total_len(pieces)), 0, |_| Ok(0), shared)
        };
        self.send_pieces(endpoint, PUT_LEN, head, pieces, ticket)
    }

    fn get_short(
        &mut self,
        endpoint: EndpointId,
        into: &mut [u8],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let request = Frame::Get(place(endpoint, from, into.len()));
        self.read_remote(endpoint, request, into.len(), Destination::Bytes, ticket)
    }

    fn get_bcopy(
        &mut self,
        endpoint: EndpointId,
        into: Span<'_>,
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.get_into(endpoint, [into].into_iter(), from, ticket)
    }

    fn get_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.get_into(endpoint, pieces.iter().map(Iov::span), from, ticket)
    }

    fn atomic(&mut self, endpoint: EndpointId, atomic: Atomic, at: Remote<'_>) -> Result<()> {
        self.traffic
            .submit_copy(endpoint, MAX_CONTROL, |session, shared| {
                session.request(atomic_frame(endpoint, atomic, at, false), shared);
                Ok(())
            })
    }

    fn atomic_fetch(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        at: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<u64>> {
        let (request, size) = (atomic_frame(endpoint, atomic, at, true), atomic.width());
        self.read_remote(endpoint, request, size, Destination::Number, ticket)
    }

    fn flush(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        Ok(self.flush_connection(self.traffic.endpoints[endpoint], Some((endpoint, ticket))))
    }

    fn flush_iface(&mut self) -> Result<Poll<()>> {
        let mut flushed = Poll::Ready(());
        for key in 0..self.traffic.connections.capacity() {
            if self.traffic.connections.contains(key)
                && self.flush_connection(key, None).is_pending()
            {
                flushed = Poll::Pending;
            }
        }
        Ok(flushed)
    }

    fn cancel(&mut self, endpoint: EndpointId, _: Ticket<'_>) -> Result<()> {
        self.detach(self.traffic.endpoints[endpoint], endpoint);
        Ok(())
    }

    fn fence(&mut self, endpoint: Option<EndpointId>) -> Result<()> {
        match endpoint {
            Some(endpoint) => self.traffic.connections[self.traffic.endpoints[endpoint]]
                .session
                .fence(),
            None => (self.traffic.connections.iter_mut()).for_each(|(_, it)| it.session.fence()),
        }
        Ok(())
    }

    fn check(&mut self, endpoint: EndpointId) -> Result<()> {
        self.traffic.probe(self.traffic.endpoints[endpoint]);
        Ok(())
    }

    fn readiness(&mut self, endpoint: EndpointId) -> Readiness {
        match self
            .traffic
            .admits_copy(self.traffic.endpoints[endpoint], MAX_COPIED_FRAME)
        {
            true => Readiness::Ready,
            false => Readiness::EndpointBusy,
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        if !self.traffic.agenda.due.is_empty() || self.traffic.is_deferring {
            self.finish_poll();
        }
        let work = self.poll_sockets(inbox);
        self.traffic.is_deferring = work > 0 || inbox.room() < Inbox::CAPACITY;
        if !self.traffic.is_deferring && self.traffic.agenda.due.is_empty() {
            (self.traffic.shared.host).rest(self.traffic.poll_policy.rest(self.endpoint_count > 0));
        }
        work
    }

    #[inline]
    fn finish_poll(&mut self) {
        self.traffic.transmit_due();
        self.traffic.shared.buffers.recycle();
        self.traffic.is_deferring = false;
    }

    fn tick(&mut self, now: Instant) -> usize {
        self.traffic.poll_policy.tick();
        self.traffic.acknowledge();
        self.sweep_if_due(now);
        0
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.traffic.poller.as_fd())
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        self.traffic.transmit_due();
        self.traffic.end_streams(true);
        if !self.traffic.agenda.backlog.is_empty() {
            return Err(Error::Busy);
        }
        self.traffic.acknowledge();
        self.traffic.poll_policy.break_streak();
        self.traffic.set_hot(None);
        self.connector.fill_vacancies(&mut self.traffic);
        Ok(self.next_sweep())
    }

    fn counters(&self, endpoint: Option<EndpointId>, counters: &mut Counters) {
        if endpoint.is_some() {
            return;
        }
        let (connector, buffers) = (&self.connector, &self.traffic.shared.buffers);
        for (name, value) in [
            ("connections", self.traffic.connections.len() as u64),
            ("handshakes", connector.handshakes.all.len() as u64),
            ("buffers_in_use", buffers.in_use),
            ("buffers_unpooled", buffers.unpooled),
            ("writes", self.traffic.writes),
            ("accesses_refused", self.traffic.shared.refusals),
            ("strangers_dropped", connector.strangers_dropped),
            (
                "version_mismatches",
                connector.handshakes.version_mismatches,
            ),
            ("accept_failures", connector.acceptor.failures),
        ] {
            counters.push(name, value);
        }
    }
}
