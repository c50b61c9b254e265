//! The queue, and the operations that wait in it.
#![allow(unsafe_code)]

use std::{collections::VecDeque, task::Poll, time::Instant};

use ucrux::uct::{
    Access, AmId, Error, Iov, Remote, Result, SetupError, Span,
    transport::{
        Atomic, EndpointId, Host, IfaceDriver, Inbox, KeyTable, Operation, Packer, Reader,
        Readiness, Ticket,
    },
};

/// How many operations may wait: of one endpoint, and of all.
pub(crate) const ENDPOINT_WINDOW: usize = 12;
pub(crate) const IFACE_WINDOW: usize = 30;
const PER_POLL: usize = 5;

enum Effect {
    Nothing,
    Connected,
    Message(AmId, Vec<u8>),
    Reply(Vec<u8>),
}

struct Work {
    endpoint: EndpointId,
    operation: Option<Operation>,
    perform: Box<dyn FnOnce() -> Result<Effect>>,
}

pub(crate) struct Driver {
    pub(crate) host: Host,
    /// While this is set, polls do nothing.
    pub(crate) frozen: bool,
    identity: u64,
    keys: KeyTable,
    queue: VecDeque<Work>,
    lent: Vec<Vec<u8>>,
}

/// # Safety
///
/// The result may be used only until its operation is complete.
unsafe fn keep(span: Span<'_>) -> Span<'static> {
    // SAFETY: the core keeps an accepted operation's memory alive.
    unsafe { Span::from_raw(span.as_ptr(), span.len()) }
}

fn read(spans: &[Span<'_>]) -> Vec<u8> {
    let mut bytes = vec![0; spans.iter().map(|span| span.len()).sum()];
    let mut rest = &mut bytes[..];
    for span in spans {
        span.read(rest.split_off_mut(..span.len()).unwrap())
            .unwrap();
    }
    bytes
}

fn pack(packer: Packer<'_>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; packer.limit()];
    let len = packer.pack(&mut bytes)?;
    bytes.truncate(len);
    Ok(bytes)
}

impl Driver {
    pub(crate) fn new(host: Host, keys: KeyTable) -> Result<Self, SetupError> {
        let identity = ucrux_ucs::sys::random_secret()?;
        Ok(Self {
            host,
            frozen: false,
            identity,
            keys,
            queue: VecDeque::new(),
            lent: Vec::new(),
        })
    }

    /// Breaks an endpoint, as a dead peer would.
    pub(crate) fn fail(&mut self, endpoint: EndpointId, cause: Error) {
        self.discard(endpoint, cause);
        self.host.failed(endpoint, cause);
    }

    fn discard(&mut self, endpoint: EndpointId, cause: Error) {
        let (lost, left) = self
            .queue
            .drain(..)
            .partition(|work| work.endpoint == endpoint);
        self.queue = left;
        for operation in lost.into_iter().filter_map(|work| work.operation) {
            self.host.complete(operation, Err(cause));
        }
    }

    fn admit(&mut self, endpoint: EndpointId) -> Result<()> {
        (self.readiness(endpoint) == Readiness::Ready)
            .then_some(())
            .ok_or(Error::NoResource)
    }

    fn submit<T>(
        &mut self,
        endpoint: EndpointId,
        ticket: Option<Ticket<'_>>,
        perform: impl FnOnce() -> Result<Effect> + 'static,
    ) -> Result<Poll<T>> {
        self.admit(endpoint)?;
        let (operation, perform) = (ticket.map(Ticket::accept), Box::new(perform));
        self.queue.push_back(Work {
            endpoint,
            operation,
            perform,
        });
        Ok(Poll::Pending)
    }

    /// Like [`submit`](Self::submit), for work on the bytes from `remote` on.
    fn access<T>(
        &mut self,
        endpoint: EndpointId,
        ticket: Option<Ticket<'_>>,
        (remote, right): (Remote<'_>, Access),
        perform: impl FnOnce(Span<'_>) -> Result<Effect> + 'static,
    ) -> Result<Poll<T>> {
        let (keys, words, offset) = (self.keys.clone(), remote.key_words(), remote.offset());
        self.submit(endpoint, ticket, move || {
            keys.find(words)?
                .with(right, |region| perform(region.slice(offset..)?))
        })
    }

    fn send(&mut self, endpoint: EndpointId, id: AmId, bytes: Vec<u8>) -> Result<usize> {
        let len = bytes.len();
        self.submit::<()>(endpoint, None, move || Ok(Effect::Message(id, bytes)))
            .map(|_| len)
    }

    fn get(
        &mut self,
        endpoint: EndpointId,
        spans: Vec<Span<'static>>,
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.access(
            endpoint,
            Some(ticket),
            (from, Access::READ),
            move |source| {
                let mut rest =
                    source.slice(..spans.iter().map(|span| span.len()).sum::<usize>())?;
                for span in spans {
                    span.copy_from(rest.slice(..span.len())?)?;
                    rest = rest.slice(span.len()..)?;
                }
                Ok(Effect::Nothing)
            },
        )
    }
}

fn spans(pieces: &[Iov<'_>]) -> Vec<Span<'static>> {
    // SAFETY: they go into the work of their own operation, and nowhere else.
    pieces
        .iter()
        .map(|piece| unsafe { keep(piece.span()) })
        .collect()
}

// SAFETY: an operation is completed only after its work has run or was dropped.
unsafe impl IfaceDriver for Driver {
    fn pack_address(&self, address: &mut Vec<u8>) {
        address.extend(self.identity.to_le_bytes());
    }

    fn check_reachable(&self, mut peer: Reader<'_>) -> Result<(), SetupError> {
        let identity = peer.u64()?;
        peer.finish()?;
        (identity == self.identity)
            .then_some(())
            .ok_or(Error::Unreachable.into())
    }

    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        let reached = self.check_reachable(peer).map_err(|error| error.kind());
        let perform = Box::new(move || reached.map(|()| Effect::Connected));
        self.queue.push_back(Work {
            endpoint,
            operation: None,
            perform,
        });
        Ok(Poll::Pending)
    }

    fn create_endpoint(&mut self, _: EndpointId, address: &mut Vec<u8>) -> Result<(), SetupError> {
        self.pack_address(address);
        Ok(())
    }

    fn pair(&mut self, _: EndpointId, partner: Reader<'_>) -> Result<(), SetupError> {
        self.check_reachable(partner)
    }

    fn disconnect(&mut self, _: EndpointId) {}

    fn am_short(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: u64,
        payload: &[u8],
    ) -> Result<()> {
        self.send(endpoint, id, [&header.to_le_bytes(), payload].concat())
            .map(drop)
    }

    fn am_bcopy(&mut self, endpoint: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        self.admit(endpoint)?;
        self.send(endpoint, id, pack(packer)?)
    }

    fn am_zcopy(
        &mut self,
        endpoint: EndpointId,
        id: AmId,
        header: &[u8],
        pieces: &[Iov<'_>],
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let (header, spans) = (header.to_vec(), spans(pieces));
        self.submit(endpoint, Some(ticket), move || {
            Ok(Effect::Message(id, [header, read(&spans)].concat()))
        })
    }

    fn put_short(&mut self, endpoint: EndpointId, bytes: &[u8], to: Remote<'_>) -> Result<()> {
        let bytes = bytes.to_vec();
        let write = move |target: Span<'_>| target.write(&bytes).map(|()| Effect::Nothing);
        self.access::<()>(endpoint, None, (to, Access::WRITE), write)
            .map(drop)
    }

    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        packer: Packer<'_>,
        to: Remote<'_>,
    ) -> Result<usize> {
        self.admit(endpoint)?;
        let bytes = pack(packer)?;
        self.put_short(endpoint, &bytes, to).map(|()| bytes.len())
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let spans = spans(pieces);
        let write = move |target: Span<'_>| target.write(&read(&spans)).map(|()| Effect::Nothing);
        self.access(endpoint, Some(ticket), (to, Access::WRITE), write)
    }

    fn get_short(
        &mut self,
        endpoint: EndpointId,
        into: &mut [u8],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let len = into.len();
        let reply = move |source: Span<'_>| Ok(Effect::Reply(read(&[source.slice(..len)?])));
        self.access(endpoint, Some(ticket), (from, Access::READ), reply)
    }

    fn get_bcopy(
        &mut self,
        endpoint: EndpointId,
        into: Span<'_>,
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        // SAFETY: it goes into the work of its own operation.
        self.get(endpoint, vec![unsafe { keep(into) }], from, ticket)
    }

    fn get_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        self.get(endpoint, spans(pieces), from, ticket)
    }

    fn atomic(&mut self, endpoint: EndpointId, atomic: Atomic, at: Remote<'_>) -> Result<()> {
        let apply = move |word: Span<'_>| word.atomic(atomic).map(|_| Effect::Nothing);
        self.access::<()>(endpoint, None, (at, Access::ATOMIC), apply)
            .map(drop)
    }

    fn atomic_fetch(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        at: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<u64>> {
        let apply =
            move |word: Span<'_>| Ok(Effect::Reply(word.atomic(atomic)?.to_ne_bytes().into()));
        self.access(endpoint, Some(ticket), (at, Access::ATOMIC), apply)
    }

    fn flush(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        if !self.queue.iter().any(|work| work.endpoint == endpoint) {
            Ok(Poll::Ready(()))
        } else if ticket.is_watched() {
            self.submit(endpoint, Some(ticket), || Ok(Effect::Nothing))
        } else {
            Ok(Poll::Pending)
        }
    }

    fn flush_iface(&mut self) -> Result<Poll<()>> {
        Ok(if self.queue.is_empty() {
            Poll::Ready(())
        } else {
            Poll::Pending
        })
    }

    fn cancel(&mut self, endpoint: EndpointId, _: Ticket<'_>) -> Result<()> {
        self.discard(endpoint, Error::Canceled);
        Ok(())
    }

    fn readiness(&mut self, endpoint: EndpointId) -> Readiness {
        if self
            .queue
            .iter()
            .filter(|work| work.endpoint == endpoint)
            .count()
            >= ENDPOINT_WINDOW
        {
            Readiness::EndpointBusy
        } else if self.queue.len() >= IFACE_WINDOW {
            Readiness::IfaceBusy
        } else {
            Readiness::Ready
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        self.lent.clear();
        let mut done = 0;
        while !self.frozen
            && done < PER_POLL
            && let Some(work) = self.queue.pop_front()
        {
            let effect = (work.perform)();
            match (work.operation, &effect) {
                (Some(operation), Ok(Effect::Reply(bytes))) => {
                    self.host.complete_with_bytes(operation, bytes)
                }
                (Some(operation), effect) => self
                    .host
                    .complete(operation, effect.as_ref().map(drop).map_err(|cause| *cause)),
                (None, _) => {}
            }
            match effect {
                Ok(Effect::Nothing | Effect::Reply(_)) => {}
                Ok(Effect::Connected) => self.host.connected(work.endpoint),
                Ok(Effect::Message(id, bytes)) => {
                    self.lent.push(bytes);
                    // SAFETY: `lent` keeps the bytes until the next poll.
                    unsafe { inbox.push(id, &raw const self.lent[self.lent.len() - 1][..]) };
                }
                Err(cause) => self.fail(work.endpoint, cause),
            }
            self.host.writable(work.endpoint);
            done += 1;
        }
        done
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        (self.frozen || self.queue.is_empty())
            .then_some(None)
            .ok_or(Error::Busy)
    }
}
