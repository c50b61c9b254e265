//! An interface. Each operation waits in its endpoint's send queue, and takes effect in a later
//! poll. An endpoint keeps its order, and different endpoints overtake each other.
#![allow(unsafe_code)]

use std::{collections::VecDeque, mem, task::Poll, time::Instant};

use ucrux_uct::{
    Access, AmId, Error, Iov, Remote, Result, SetupError, Span,
    transport::{
        Atomic, CrossMemory, EndpointId, Host, IfaceDriver, Inbox, Operation, Packer, Reader,
        Readiness, Ticket,
    },
};

use super::{Condition, Network, Packet, Port, domain::Simulated};

/// The most packets that one poll delivers.
const MAX_BATCH: usize = 8;

pub(crate) struct Driver {
    network: Network,
    port: Port,
    link: usize,
    host: Host,
    queues: Vec<SendQueue>,
    /// The packets of the last poll.
    lent: Vec<Packet>,
}

struct SendQueue {
    endpoint: EndpointId,
    peer: Port,

    /// How often its link had broken when it was made.
    breaks: u32,
    /// For one of a pair, its own half, and the peer's once it is connected.
    halves: Option<(usize, Option<usize>)>,
    /// False once its endpoint is gone. What it holds is still sent.
    is_connected: bool,
    entries: VecDeque<Entry>,
}

struct Entry {
    due: u32,
    operation: Option<Operation>,
    work: Work,
}

enum Work {
    Send(Packet),
    /// It gives an atomic's old value.
    Access(Box<dyn FnOnce() -> Result<Option<u64>>>),
    Flush,
}

impl Work {
    fn perform(self, network: &Network, link: usize, peer: Port) -> Result<Option<u64>> {
        match self {
            Self::Send(packet) => network.deliver_on(link, peer, packet),
            Self::Access(access) => return access(),
            Self::Flush => {}
        }
        Ok(None)
    }
}

impl SendQueue {
    /// Performs the entries that are due, and returns how many.
    fn advance(&mut self, network: &Network, (own, link): (Port, usize), host: &Host) -> usize {
        let (now, mut done) = (network.state().ticks, 0);
        // A port's packets to itself cross no link.
        let (condition, breaks) = match self.peer == own {
            true => (Condition::Works, self.breaks),
            false => network.state().links[link],
        };
        if network.profile.is_connectionless() && self.entries.is_empty() {
            self.breaks = breaks;
            return 0;
        }
        // A flush sends nothing, so it needs no partner.
        let only_flushes = self.entries.iter().all(|it| matches!(it.work, Work::Flush));
        let partner = self.halves.map_or(Some(true), |(_, it)| {
            it.map_or(Some(false), |it| network.state().halves[it])
        });
        if condition == Condition::Broken
            || breaks != self.breaks
            || (partner.is_none() && !only_flushes)
        {
            // Some may have taken effect, and only their acknowledgements were lost.
            let arrived = network.state().rng.usize(..=self.entries.len());
            let has_worked = breaks != self.breaks && partner == Some(true);
            for entry in self.entries.iter_mut().take(arrived).filter(|_| has_worked) {
                let _ =
                    mem::replace(&mut entry.work, Work::Flush).perform(network, link, self.peer);
            }
            self.end(Error::TimedOut, host);
            return 1;
        }
        let works = condition == Condition::Works && partner != Some(false);
        while let Some(entry) = self.entries.pop_front_if(|it| works && it.due <= now) {
            let result = entry.work.perform(network, link, self.peer);
            match (entry.operation, result) {
                (Some(operation), Ok(Some(old))) => host.complete_with_value(operation, old),
                (Some(operation), _) => host.complete(operation, result.map(drop)),
                (None, _) => {}
            }
            match result {
                Ok(_) => host.writable(self.endpoint),
                Err(cause) => self.end(cause, host),
            }
            done += 1;
        }
        done
    }

    fn discard(&mut self, cause: Error, host: &Host) {
        for operation in self.entries.drain(..).filter_map(|it| it.operation) {
            host.complete(operation, Err(cause));
        }
    }

    fn end(&mut self, cause: Error, host: &Host) {
        self.discard(cause, host);
        self.is_connected = false;
        match cause {
            Error::PeerClosed => host.peer_closed(self.endpoint),
            _ => host.failed(self.endpoint, cause),
        }
    }
}

impl Driver {
    pub(crate) fn new(
        Simulated {
            network,
            port,
            link,
        }: Simulated,
        host: Host,
    ) -> Self {
        Self {
            network,
            port,
            link,
            host,
            queues: Vec::new(),
            lent: Vec::new(),
        }
    }

    fn port_at(&self, mut address: Reader<'_>) -> Result<Port, SetupError> {
        let (index, link) = (address.u32()? as usize, address.u32()? as usize);
        address.finish()?;
        let exists = index < self.network.state().ports.len() && link == self.link;
        Ok(exists.then_some(Port(index)).ok_or(Error::Unreachable)?)
    }

    fn add_queue(&mut self, endpoint: EndpointId, peer: Port, half: Option<usize>) {
        self.queues.push(SendQueue {
            endpoint,
            peer,

            breaks: self.network.state().links[self.link].1,
            halves: half.map(|own| (own, None)),
            is_connected: true,
            entries: VecDeque::new(),
        });
    }

    fn queue(&mut self, endpoint: EndpointId) -> Option<&mut SendQueue> {
        self.queues.iter_mut().find(|it| it.endpoint == endpoint)
    }

    fn admit(&mut self, endpoint: EndpointId) -> Result<()> {
        let has_room = self.readiness(endpoint) == Readiness::Ready;
        has_room.then_some(()).ok_or(Error::NoResource)
    }

    fn submit<T>(
        &mut self,
        endpoint: EndpointId,
        ticket: Option<Ticket<'_>>,
        work: Work,
    ) -> Result<Poll<T>> {
        self.admit(endpoint)?;
        let entry = Entry {
            due: self.network.some_time_later(),
            operation: ticket.map(Ticket::accept),
            work,
        };
        let queue = self.queue(endpoint).expect("the endpoint has not ended");
        queue.entries.push_back(entry);
        self.network.state().ports[self.port.0].unsent[self.link] += 1;
        Ok(Poll::Pending)
    }

    /// The work of lending `action` the bytes from `remote` on.
    fn access(
        &self,
        remote: Remote<'_>,
        right: Access,
        action: impl FnOnce(Span<'_>) -> Result<Option<u64>> + 'static,
    ) -> Work {
        let (keys, words) = (self.network.keys.clone(), remote.key_words());
        let offset = remote.offset();
        Work::Access(Box::new(move || {
            (keys.find(words)?).with(right, |region| action(region.slice(offset..)?))
        }))
    }

    /// The work of a put or a get, which must be submitted with its ticket.
    fn copy(&self, piece: &Iov<'_>, remote: Remote<'_>, right: Access) -> Work {
        // SAFETY: the core keeps an accepted operation's memory alive until it is complete.
        let near = unsafe { Span::from_raw(piece.span().as_ptr(), piece.span().len()) };
        self.access(remote, right, move |far| {
            let far = far.slice(..near.len())?;
            let copied = match right {
                Access::READ => near.copy_from(far),
                _ => far.copy_from(near),
            };
            copied.map(|()| None)
        })
    }

    fn receive(&mut self, inbox: &mut Inbox) {
        let state = &mut *self.network.state();
        let arrived = &mut state.ports[self.port.0].arrived[self.link];
        let count = state.rng.usize(1..=MAX_BATCH).min(arrived.len());
        self.lent = arrived.drain(..count).collect();
        for packet in &self.lent {
            let start = &packet.bytes[..packet.bytes.len().min(48)];
            tracing::trace!("{:?} gets packet {}: {start:x?}", self.port, packet.id);
            // SAFETY: `lent` keeps the bytes until the next poll.
            unsafe { inbox.push(AmId::new(packet.id), &raw const packet.bytes[..]) };
        }
    }
}

fn pack(packer: Packer<'_>) -> Result<Vec<u8>> {
    let mut bytes = vec![0; packer.limit()];
    let len = packer.pack(&mut bytes)?;
    bytes.truncate(len);
    Ok(bytes)
}

impl Drop for Driver {
    fn drop(&mut self) {
        let end = self.network.state().ports[self.port.0].end;
        let is_killed = end.is_some_and(|(cause, _)| cause != Error::PeerClosed);
        for queue in self.queues.drain(..).filter(|_| !is_killed) {
            for entry in queue.entries {
                match (entry.work, entry.operation) {
                    (Work::Send(packet), _) => {
                        self.network.deliver_on(self.link, queue.peer, packet)
                    }
                    (Work::Access(access), None) => _ = access(),
                    _ => {}
                }
            }
        }
        self.network.end(self.port, Error::PeerClosed);
    }
}

// SAFETY: an operation is completed only after its work has run or was dropped.
unsafe impl IfaceDriver for Driver {
    fn pack_address(&self, address: &mut Vec<u8>) {
        address.extend(
            [self.port.0, self.link]
                .into_iter()
                .flat_map(|it| (it as u32).to_le_bytes()),
        );
    }

    fn check_reachable(&self, peer: Reader<'_>) -> Result<(), SetupError> {
        self.port_at(peer).map(drop)
    }

    fn connect(&mut self, endpoint: EndpointId, peer: Reader<'_>) -> Result<Poll<()>, SetupError> {
        self.add_queue(endpoint, self.port_at(peer)?, None);
        Ok(Poll::Ready(()))
    }

    fn create_endpoint(
        &mut self,
        endpoint: EndpointId,
        address: &mut Vec<u8>,
    ) -> Result<(), SetupError> {
        let half = self.network.state().halves.len();
        self.network.state().halves.push(Some(false));
        self.add_queue(endpoint, self.port, Some(half));
        address.extend(
            [self.port.0, half]
                .into_iter()
                .flat_map(|it| (it as u32).to_le_bytes()),
        );
        Ok(())
    }

    fn pair(&mut self, endpoint: EndpointId, mut partner: Reader<'_>) -> Result<(), SetupError> {
        let (port, half) = (partner.u32()? as usize, partner.u32()? as usize);
        let queue = self.queue(endpoint).expect("the endpoint has not ended");
        let (own, _) = queue.halves.expect("it is of a pair");
        (queue.peer, queue.halves) = (Port(port), Some((own, Some(half))));
        self.network.state().halves[own] = Some(true);
        Ok(())
    }

    fn disconnect(&mut self, endpoint: EndpointId) {
        if let Some(queue) = self.queue(endpoint) {
            queue.is_connected = false;
        }
    }

    fn am_bcopy(&mut self, endpoint: EndpointId, id: AmId, packer: Packer<'_>) -> Result<usize> {
        self.admit(endpoint)?;
        let (id, bytes) = (id.get(), pack(packer)?);
        let len = bytes.len();
        let work = Work::Send(Packet { id, bytes });
        self.submit::<()>(endpoint, None, work).map(|_| len)
    }

    fn put_bcopy(
        &mut self,
        endpoint: EndpointId,
        packer: Packer<'_>,
        to: Remote<'_>,
    ) -> Result<usize> {
        self.admit(endpoint)?;
        let bytes = pack(packer)?;
        let len = bytes.len();
        let work = self.access(to, Access::WRITE, move |far| {
            far.write(&bytes).map(|()| None)
        });
        self.submit::<()>(endpoint, None, work).map(|_| len)
    }

    fn put_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        to: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let work = self.copy(&pieces[0], to, Access::WRITE);
        self.submit(endpoint, Some(ticket), work)
    }

    fn get_zcopy(
        &mut self,
        endpoint: EndpointId,
        pieces: &[Iov<'_>],
        from: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<()>> {
        let work = self.copy(&pieces[0], from, Access::READ);
        self.submit(endpoint, Some(ticket), work)
    }

    fn atomic(&mut self, endpoint: EndpointId, atomic: Atomic, at: Remote<'_>) -> Result<()> {
        let work = self.access(at, Access::ATOMIC, move |it| it.atomic(atomic).map(Some));
        self.submit::<()>(endpoint, None, work).map(drop)
    }

    fn atomic_fetch(
        &mut self,
        endpoint: EndpointId,
        atomic: Atomic,
        at: Remote<'_>,
        ticket: Ticket<'_>,
    ) -> Result<Poll<u64>> {
        let work = self.access(at, Access::ATOMIC, move |it| it.atomic(atomic).map(Some));
        self.submit(endpoint, Some(ticket), work)
    }

    fn flush(&mut self, endpoint: EndpointId, ticket: Ticket<'_>) -> Result<Poll<()>> {
        if self.queue(endpoint).is_none_or(|it| it.entries.is_empty()) {
            Ok(Poll::Ready(()))
        } else if ticket.is_watched() {
            self.submit(endpoint, Some(ticket), Work::Flush)
        } else {
            Ok(Poll::Pending)
        }
    }

    fn cancel(&mut self, endpoint: EndpointId, _: Ticket<'_>) -> Result<()> {
        for queue in self.queues.iter_mut().filter(|it| it.endpoint == endpoint) {
            queue.discard(Error::Canceled, &self.host);
        }
        Ok(())
    }

    fn cross_memory(&mut self) -> Option<&mut dyn CrossMemory> {
        Some(&mut self.network)
    }

    fn readiness(&mut self, endpoint: EndpointId) -> Readiness {
        let limit = self.network.profile.send_queue;
        match self.queue(endpoint) {
            Some(queue) if queue.entries.len() >= limit => Readiness::EndpointBusy,
            _ => Readiness::Ready,
        }
    }

    fn poll(&mut self, inbox: &mut Inbox) -> usize {
        self.receive(inbox);
        let mut done = 0;
        for queue in &mut self.queues {
            let state = self.network.state();
            let (end, now) = (state.ports[queue.peer.0].end, state.ticks);
            // Between hosts the report may overtake packets that have arrived, as a transport's timer
            // would. Shared memory delivers them first.
            let may_report = self.network.profile.is_inter_host
                || (self.lent.is_empty() && state.ports[self.port.0].arrived[0].is_empty());
            drop(state);
            match end {
                None => done += queue.advance(&self.network, (self.port, self.link), &self.host),
                Some((cause, noticed)) if noticed <= now && may_report => {
                    queue.end(cause, &self.host);
                    done += 1;
                }
                Some(_) => {}
            }
        }
        for gone in (self.queues).extract_if(.., |it| !it.is_connected && it.entries.is_empty()) {
            gone.halves
                .inspect(|(own, _)| self.network.state().halves[*own] = None);
        }
        let unsent = self.queues.iter().map(|it| it.entries.len()).sum();
        self.network.state().ports[self.port.0].unsent[self.link] = unsent;
        done
    }

    fn arm(&mut self) -> Result<Option<Instant>> {
        Err(Error::Busy)
    }
}
