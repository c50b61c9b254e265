//! The interface as the core sees it.
#![allow(unsafe_code)]

use std::{
    os::fd::{AsFd, BorrowedFd},
    task::Poll,
    time::Instant,
};

use ucrux_uct::{
    AmId, Counters, Error, Iov, Remote, Result, Routing, SetupError, Span,
    transport::{Atomic, EndpointId, IfaceDriver, Inbox, Packer, Reader, Readiness, Ticket},
};

use super::{Driver, handshake::Stage};
use crate::{
    net::Health,
    session::{
        COPY_BELOW, Destination, MAX_COPIED_FRAME, Session, Shared, total_len, until_complete,
    },
    wire::{
        address::IfaceAddress,
        frame::{Frame, HEADER, MAX_CONTROL, PUT_LEN, Place},
    },
};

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
    /// Sends a request that is answered with `size` bytes.
    fn read_remote<T>(
        &mut self,
        endpoint: EndpointId,
        request: Frame<'_>,
        size: usize,
        into: Destination,
        ticket: Ticket<'_>,
    ) -> Result<Poll<T>> {
        self.submit(endpoint, |session, shared| {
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
        if self.connections.contains(key) {
            self.transmit(key);
            let connection = &mut self.connections[key];
            if connection.socket.is_some()
                && connection.session.endpoints().any(|it| it == endpoint)
            {
                connection.lingering.note_departure(endpoint);
            }
            (connection.session).detach(endpoint, Error::Canceled, &self.shared);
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
            len @ ..=COPY_BELOW => self.submit_copy(endpoint, head_len + len, operation),
            _ => self.submit(endpoint, operation),
        }
    }

    fn flush_connection(
        &mut self,
        key: usize,
        waiter: Option<(EndpointId, Ticket<'_>)>,
    ) -> Poll<()> {
        let flushed = (self.connections[key].session).flush(waiter, &mut self.shared);
        self.needs_sweep |= flushed.is_pending();
        self.transmit(key);
        flushed
    }
}

// SAFETY: only sessions touch an operation's memory, inside this driver's calls, and they drop or
// replace their spans before the next such call once they have completed the operation.
unsafe impl IfaceDriver for Driver {
    fn pack_address(&self, address: &mut Vec<u8>) {
        self.address.encode(address);
    }

    fn pack_short_address(&self, address: &mut Vec<u8>) {
        let mut short = self.address.clone();
        short.candidates.truncate(1);
        short.encode(address);
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        let peer = IfaceAddress::decode(peer)?;
        if !self.peers.contains_key(&peer.identity) && self.adopted(peer.identity).is_none() {
            self.domain.network.paths_to(&peer, Routing::Any)?;
        }
        Ok(())
    }

    fn stays_in_host(&self, peer: Reader<'_>) -> bool {
        IfaceAddress::decode(peer).is_ok_and(|peer| peer.stack == self.address.stack)
    }

    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        self.connect_endpoint(endpoint, &IfaceAddress::decode(peer)?, Routing::Any)
    }

    fn connect_on_own_device(
        &mut self,
        endpoint: EndpointId,
        peer: Reader<'_>,
    ) -> Result<Poll<()>, SetupError> {
        self.connect_endpoint(endpoint, &IfaceAddress::decode(peer)?, Routing::OwnDevice)
    }

    fn detour(&self, endpoint: EndpointId) -> Option<String> {
        let socket = self.connections[self.endpoints[endpoint]].socket.as_ref()?;
        let source = (socket.local_address()).filter(|_| !socket.status().is_local())?;
        self.domain.network.other_owner(source.ip()).map(Into::into)
    }

    fn explain(&self, endpoint: EndpointId) -> Option<String> {
        let key = self.endpoints[endpoint];
        let Some(socket) = &self.connections[key].socket else {
            return self.explain_dial(key);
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
        let connection = &self.connections[self.endpoints[endpoint]];
        let mut attempts = self.handshakes_with(connection.peer);
        connection.socket.is_some()
            || attempts.any(|(_, it)| !matches!(it.stage, Stage::Connecting(_)))
    }

    fn is_delivered(&self, endpoint: EndpointId) -> bool {
        let connection = &self.connections[self.endpoints[endpoint]];
        let socket = connection.socket.as_ref();
        !connection.session.has_output()
            && socket.is_some_and(|it| it.status().unacknowledged() == Some(0))
    }

    fn can_adopt(&self) -> bool {
        true
    }

    fn adopt(&mut self, socket: BorrowedFd<'_>, peer: Reader<'_>) -> Result<(), SetupError> {
        self.adopt_socket(socket, IfaceAddress::decode(peer)?.identity)
    }

    fn disconnect(&mut self, endpoint: EndpointId) {
        if let Some(key) = self.endpoints.remove(endpoint) {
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
        self.submit_copy(endpoint, len, |session, shared| {
            session.message_short(id, header, payload, shared)
        })
    }

    fn expect_more(&mut self, endpoint: EndpointId) {
        self.agenda.due.insert(self.endpoints[endpoint]);
    }

    fn set_lingering(&mut self, endpoint: EndpointId, lingers: bool) {
        let connection = &mut self.connections[self.endpoints[endpoint]];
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
        self.transmit(self.endpoints[endpoint]);
    }

    fn am_bcopy(&mut self, endpoint: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        self.submit_copy(endpoint, HEADER + packer.limit(), |session, shared| {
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
        self.submit_copy(endpoint, PUT_LEN + bytes.len(), |session, shared| {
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
        self.submit_copy(endpoint, PUT_LEN + packer.limit(), |session, shared| {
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
        self.submit_copy(endpoint, MAX_CONTROL, |session, shared| {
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
        Ok(self.flush_connection(self.endpoints[endpoint], Some((endpoint, ticket))))
    }

    fn flush_iface(&mut self) -> Result<Poll<()>> {
        let mut flushed = Poll::Ready(());
        for key in 0..self.connections.capacity() {
            if self.connections.contains(key) && self.flush_connection(key, None).is_pending() {
                flushed = Poll::Pending;
            }
        }
        Ok(flushed)
    }

    fn cancel(&mut self, endpoint: EndpointId, _: Ticket<'_>) -> Result<()> {
        self.detach(self.endpoints[endpoint], endpoint);
        Ok(())
    }

    fn fence(&mut self, endpoint: Option<EndpointId>) -> Result<()> {
        match endpoint {
            Some(endpoint) => self.connections[self.endpoints[endpoint]].session.fence(),
            None => (self.connections.iter_mut()).for_each(|(_, it)| it.session.fence()),
        }
        Ok(())
    }

    fn check(&mut self, endpoint: EndpointId) -> Result<()> {
        self.probe(self.endpoints[endpoint]);
        Ok(())
    }

    fn readiness(&mut self, endpoint: EndpointId) -> Readiness {
        match self.admits_copy(self.endpoints[endpoint], MAX_COPIED_FRAME) {
            true => Readiness::Ready,
            false => Readiness::EndpointBusy,
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        if !self.agenda.due.is_empty() || self.is_deferring {
            self.finish_poll();
        }
        let work = self.poll_sockets(inbox);
        self.is_deferring = work > 0 || inbox.room() < Inbox::CAPACITY;
        if !self.is_deferring && self.agenda.due.is_empty() {
            (self.shared.host).rest(self.poll_policy.rest(self.endpoint_count > 0));
        }
        work
    }

    #[inline]
    fn finish_poll(&mut self) {
        self.transmit_due();
        self.shared.buffers.recycle();
        self.is_deferring = false;
    }

    fn tick(&mut self, now: Instant) -> usize {
        self.poll_policy.tick();
        self.acknowledge();
        self.sweep_if_due(now);
        0
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        self.transmit_due();
        self.end_streams(true);
        if !self.agenda.backlog.is_empty() {
            return Err(Error::Busy);
        }
        self.acknowledge();
        self.poll_policy.break_streak();
        self.set_hot(None);
        Ok(self.next_sweep())
    }

    fn counters(&self, endpoint: Option<EndpointId>, counters: &mut Counters) {
        if endpoint.is_some() {
            return;
        }
        let (own, buffers) = (&self.counters, &self.shared.buffers);
        for (name, value) in [
            ("connections", self.connections.len() as u64),
            ("handshakes", self.handshakes.len() as u64),
            ("buffers_in_use", buffers.in_use),
            ("buffers_unpooled", buffers.unpooled),
            ("writes", own.writes),
            ("accesses_refused", self.shared.refusals),
            ("strangers_dropped", own.strangers_dropped),
            ("version_mismatches", own.version_mismatches),
            ("accept_failures", own.accept_failures),
        ] {
            counters.push(name, value);
        }
    }
}
