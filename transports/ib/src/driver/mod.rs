//! The driver of every transport here. This file has the operations, and `progress` the rest.
#![allow(unsafe_code)]

mod progress;
mod scheme;

use std::{
    mem::MaybeUninit,
    os::fd::BorrowedFd,
    task::Poll,
    time::{Duration, Instant},
};

use progress::PollState;
pub(crate) use scheme::{Permit, Resources, Scheme, Traffic};
use ucrux_uct::{
    AmId, Counters, Error, Iov, Remote, Result, SetupError, Span,
    transport::{
        Atomic, EndpointId, IfaceDriver, Inbox, Packer, Polled, Reader, Readiness, Ticket,
        am_short_joined,
    },
};

use crate::{
    queue::{Adapter, Payload, Record, Reply, Request, Segment},
    settings::FenceMode,
};

/// Nothing here is due more often by default than the probes of peers on this host.
const TICK_PERIOD: Duration = Duration::from_millis(50);

pub(crate) struct Driver<S: Scheme> {
    pub(crate) scheme: S,
    poll_state: PollState,
    /// Lets a test keep the time, and run the device while the interface closes.
    #[cfg(feature = "testing")]
    pub(crate) stepper: Option<Box<dyn FnMut() -> bool>>,
}

impl<S: Scheme> Driver<S> {
    pub(crate) fn new(scheme: S) -> Self {
        Self {
            poll_state: PollState::new(scheme.shared().0),
            scheme,
            #[cfg(feature = "testing")]
            stepper: None,
        }
    }

    fn resources(&mut self) -> &mut Resources {
        self.scheme.shared_mut().0
    }

    #[inline(always)]
    fn send_small(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        if self
            .scheme
            .send_at_once(endpoint, id, &header.to_le_bytes(), payload)
        {
            return Ok(());
        }
        self.send_short(endpoint, id, header, payload)
    }

    #[inline(never)]
    fn send_with_payload(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        self.send_small(endpoint, id, header, payload)
    }

    #[inline(never)]
    fn send_joined(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: &[u8; 16],
        payload: &[u8],
    ) -> Result<()> {
        am_short_joined(self, endpoint, id, header, payload)
    }

    #[inline(never)]
    fn send_short(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        let mut permit = self.claim(endpoint, Traffic::Message)?;
        let (tag, payload) = (
            permit.next_tag(id),
            Payload {
                word: Some(header),
                ..Payload::inline(payload)
            },
        );
        permit.post(Request::Send(tag, payload), None);
        Ok(())
    }

    #[inline(always)]
    fn claim(&mut self, endpoint: EndpointId, traffic: Traffic) -> Result<S::Permit<'_>> {
        if !self.scheme.can_post_now(endpoint, traffic) {
            self.scheme.prepare_post(endpoint, traffic)?;
        }
        Ok(self.scheme.permit(endpoint))
    }

    /// Starts a get of `len` bytes into a buffer.
    fn get_buffered(
        &mut self,
        endpoint: EndpointId,
        (len, reply): (usize, Reply),
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let mut permit = self.claim(endpoint, Traffic::Memory)?;
        let (segment, mut record) = await_reply(permit.resources(), len, reply, ticket)?;
        record.charge_read(len, permit.resources());
        permit.post(
            Request::Read(from.into(), Payload::buffer(segment)),
            Some(record),
        );
        Ok(Poll::Pending)
    }
}

/// Has `packer` fill a send buffer.
fn pack(resources: &mut Resources, packer: Packer<'_>) -> Result<(Segment, Record)> {
    let size = resources.buffers.size();
    let start = resources.buffers.next()?.as_ptr().cast::<MaybeUninit<u8>>();
    // SAFETY: the buffer is free, and the packer cannot call back in.
    let len = packer.pack_uninit(unsafe { std::slice::from_raw_parts_mut(start, size) })?;
    let buffer = resources.buffers.take()?;
    Ok((
        buffer.segment(len),
        Record {
            buffer: Some(buffer),
            ..Record::default()
        },
    ))
}

/// Sets a buffer aside for a reply of `len` bytes.
fn await_reply(
    resources: &mut Resources,
    len: usize,
    reply: Reply,
    ticket: Ticket<'_>,
) -> Result<(Segment, Record)> {
    assert!(len <= resources.buffers.size());
    let buffer = resources.buffers.take()?;
    let (segment, buffer) = (buffer.segment(len), Some(buffer));
    Ok((
        segment,
        Record {
            buffer,
            reply,
            ..Record::of(ticket.accept())
        },
    ))
}

// SAFETY: an operation is completed only by its work request's completion, or after its queue pair
// was reset. Dropping destroys the queue pairs, and `Resources` leaks the memory if that fails.
unsafe impl<S: Scheme> IfaceDriver for Driver<S> {
    fn pack_address(&self, address: &mut Vec<u8>) {
        self.scheme.pack_address(address);
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        self.scheme.check_reachable(peer)
    }

    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        self.prepare_to_connect()?;
        self.scheme.connect(endpoint, peer).map(Poll::Ready)
    }

    fn create_endpoint(
        &mut self,
        endpoint: EndpointId,
        address: &mut Vec<u8>,
    ) -> Result<(), SetupError> {
        self.prepare_to_connect()?;
        self.scheme.create_endpoint(endpoint, address)
    }

    fn pair(&mut self, endpoint: EndpointId, partner: Reader<'_>) -> Result<(), SetupError> {
        self.scheme.pair(endpoint, partner)
    }

    fn disconnect(&mut self, endpoint: EndpointId) {
        self.scheme.disconnect(endpoint);
    }

    fn am_short(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        // A bare header's lengths are all constants, so it gets a copy of the code to itself.
        if !payload.is_empty() {
            return self.send_with_payload(endpoint, id, header, payload);
        }
        self.send_small(endpoint, id, header, &[])
    }

    fn am_short_16(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: &[u8; 16],
        payload: &[u8],
    ) -> Result<()> {
        if self.scheme.send_at_once(endpoint, id, header, payload) {
            return Ok(());
        }
        self.send_joined(endpoint, id, header, payload)
    }

    fn am_bcopy(&mut self, endpoint: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        let mut permit = self.claim(endpoint, Traffic::Message)?;
        let (segment, record) = pack(permit.resources(), packer)?;
        let tag = permit.next_tag(id);
        permit.post(Request::Send(tag, Payload::buffer(segment)), Some(record));
        Ok(segment.len as usize)
    }

    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: &[u8],
        pieces: &[Iov<'_>],
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let mut permit = self.claim(endpoint, Traffic::Message)?;
        let (mut payload, mut buffer) = (Payload::pieces(pieces), None);
        if S::Adapter::MIXES_INLINE || header.is_empty() {
            payload.inline = header;
        } else {
            let copy = buffer.insert(permit.resources().buffers.take()?);
            // SAFETY: the buffer is free, and no header is longer than the shortest buffer.
            unsafe { (copy.as_ptr()).copy_from_nonoverlapping(header.as_ptr(), header.len()) };
            payload.buffer = Some(copy.segment(header.len()));
        }
        let record = Record {
            buffer,
            ..Record::of(ticket.accept())
        };
        let tag = permit.next_tag(id);
        permit.post(Request::Send(tag, payload), Some(record));
        Ok(Poll::Pending)
    }

    fn put_short(&mut self, endpoint: EndpointId, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        let permit = self.claim(endpoint, Traffic::Memory)?;
        permit.post(Request::Write(to.into(), Payload::inline(bytes)), None);
        Ok(())
    }

    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        packer: Packer<'_>,
        to: Remote<'_>,
    ) -> Result<usize> {
        let mut permit = self.claim(endpoint, Traffic::Memory)?;
        let (segment, record) = pack(permit.resources(), packer)?;
        permit.post(
            Request::Write(to.into(), Payload::buffer(segment)),
            Some(record),
        );
        Ok(segment.len as usize)
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let permit = self.claim(endpoint, Traffic::Memory)?;
        let record = Record::of(ticket.accept());
        permit.post(
            Request::Write(to.into(), Payload::pieces(pieces)),
            Some(record),
        );
        Ok(Poll::Pending)
    }

    fn get_short(
        &mut self,
        endpoint: EndpointId,
        into: &mut [u8],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.get_buffered(
            endpoint,
            (into.len(), Reply::Bytes(into.len())),
            from,
            ticket,
        )
    }

    fn get_bcopy(
        &mut self,
        endpoint: EndpointId,
        into: Span<'_>,
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let reply = Reply::Copy(into.as_ptr(), into.len());
        self.get_buffered(endpoint, (into.len(), reply), from, ticket)
    }

    fn get_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let len = pieces.iter().map(Iov::len).sum();
        crate::gpu_direct::check_get(pieces, len)?;
        let mut permit = self.claim(endpoint, Traffic::Memory)?;
        let mut record = Record::of(ticket.accept());
        record.charge_read(len, permit.resources());
        permit.post(
            Request::Read(from.into(), Payload::pieces(pieces)),
            Some(record),
        );
        Ok(Poll::Pending)
    }

    fn atomic(&mut self, endpoint: EndpointId, atomic: Atomic, at: Remote<'_>) -> Result<()> {
        let mut permit = self.claim(endpoint, Traffic::Memory)?;
        let sink = permit.resources().sink.segment(atomic.width());
        permit.post(Request::Atomic(at.into(), atomic, sink), None);
        Ok(())
    }

    fn atomic_fetch(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        at: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<u64>> {
        let (mut permit, width) = (self.claim(endpoint, Traffic::Memory)?, atomic.width());
        let (segment, record) = await_reply(permit.resources(), width, Reply::Word(width), ticket)?;
        permit.post(Request::Atomic(at.into(), atomic, segment), Some(record));
        Ok(Poll::Pending)
    }

    fn flush(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        if !self.resources().may_send() {
            return Err(Error::NoResource);
        }
        self.scheme.flush(endpoint, ticket)
    }

    fn flush_iface(&mut self) -> Result<Poll<()>> {
        Ok(if self.scheme.is_flushed() {
            Poll::Ready(())
        } else {
            Poll::Pending
        })
    }

    fn cancel(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<()> {
        self.scheme.cancel(endpoint, ticket);
        Ok(())
    }

    fn fence(&mut self, endpoint: Option<EndpointId>) -> Result<()> {
        match (self.resources().path.reliable.fence, endpoint) {
            (FenceMode::None, _) => {}
            (_, Some(endpoint)) => self.scheme.fence(endpoint),
            (_, None) => self.resources().fence_beat += 1,
        }
        Ok(())
    }

    fn check(&mut self, endpoint: EndpointId) -> Result<()> {
        self.scheme.check(endpoint);
        Ok(())
    }

    fn explain(&self, endpoint: EndpointId) -> Option<String> {
        self.scheme.explain(endpoint).map(Into::into)
    }

    fn is_answered(&self, endpoint: EndpointId) -> bool {
        self.scheme.is_answered(endpoint)
    }

    fn readiness(&mut self, endpoint: EndpointId) -> Readiness {
        let resources = self.resources();
        if resources.may_send() && resources.buffers.has_spare() {
            self.scheme.readiness(endpoint)
        } else {
            Readiness::IfaceBusy
        }
    }

    fn pending_drained(&mut self, endpoint: EndpointId) {
        self.scheme.pending_drained(endpoint);
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        self.poll_into(Some(inbox))
    }

    fn has_poll_one(&self) -> bool {
        S::Adapter::TAKES_LONE_MESSAGES
    }

    fn poll_one(&mut self) -> Polled {
        self.poll_at_most_one()
    }

    fn needs_finish_poll(&self) -> bool {
        false
    }

    fn tick(&mut self, now: Instant) -> usize {
        #[cfg(feature = "testing")]
        if self.stepper.is_some() {
            return 0;
        }
        self.advance_to(now);
        0
    }

    fn tick_period(&self) -> Duration {
        let local = self
            .scheme
            .shared()
            .0
            .path
            .reliable
            .local_keepalive_interval;
        local.unwrap_or(TICK_PERIOD).min(TICK_PERIOD)
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.scheme.shared().1.descriptor())
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        self.prepare_to_sleep()
    }

    fn counters(&self, endpoint: Option<EndpointId>, counters: &mut Counters) {
        if endpoint.is_none() {
            let resources = self.scheme.shared().0;
            counters.push("rx_dropped", resources.rx_dropped);
            counters.push("tx_buffers", resources.buffers.lent().into());
        }
        self.scheme.counters(endpoint, counters);
    }
}
