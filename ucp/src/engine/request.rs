//! Operations that outlive the call that started them.

use std::rc::Rc;

use ucrux_uct::{self as uct, Error, MemoryType, Result};

use super::{
    Engine, atomic::AtomicJob, device::OnDevice, lane::Packet, single_copy::Part,
    transfer::Transfer,
};
use crate::{
    Buffer, Completion, Envelope, Level, MessageInfo, Notify, Operation, PeerId, wire::Reader,
};

/// A slot of the request table under a serial number, which exposes a stale id. It is never zero.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct RequestId(pub(super) u64);

impl RequestId {
    fn slot(self) -> usize {
        self.0 as u32 as usize
    }

    /// It is never zero either.
    pub(super) fn serial(self) -> u32 {
        (self.0 >> 32) as u32
    }
}

/// What a request does at its next turn.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Step {
    /// Sends a message's first packet.
    Announce,
    /// Sends an active message's first packet.
    Activate,
    /// Sends the next fragment of either.
    More,
    /// Sends the next fragment of a rendezvous.
    Stream,
    /// Puts or gets the next piece.
    Transfer,
    /// Copies the next piece of a rendezvous out of the peer's process, or into it.
    Read,
    Write,
    /// Answers an emulated get with the next fragment.
    Serve,
    Atomic,
    /// Asks for word that the emulated accesses so far are over, if there were any; then flushes.
    Settle,
    /// Asks for word that the peer has everything so far.
    Ping,
    Flush,
    /// Gives up this side's hold on the connection.
    Release,
    Goodbye,
    Done,
}

/// What a request needs from the peer before it can complete.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Awaits {
    Nothing,
    Ack,
    /// An `ACK` that covers this many emulated accesses.
    Settled(u64),
    /// An `ACK` after the peer fetched the bytes, or a `CLEAR` to send them.
    Match,
    Data,
    /// The peer's word that it has stopped writing into the buffer.
    Written,
}

pub(super) struct Request {
    pub(super) id: RequestId,
    pub(super) peer: usize,
    /// Its place among the peer's requests.
    place: u32,
    pub(super) operation: Operation,
    pub(super) step: Step,
    pub(super) awaits: Awaits,
    pub(super) level: Level,
    pub(super) result: Result<()>,
    /// Whether it takes a place in the send queue.
    pub(super) counted: bool,
    /// Whether later operations wait until it has completed.
    pub(super) barrier: bool,
    /// Whether it is among the peer's announced sends, its owed notices, and the operations that a
    /// close waits for.
    pub(super) is_announced: bool,
    pub(super) owes_notice: bool,
    pub(super) precedes_close: bool,
    pub(super) buffer: Buffer,
    pub(super) notify: Notify,
    /// How many bytes are to move, and have.
    pub(super) len: usize,
    pub(super) moved: usize,
    /// Of a send. An active message keeps its header as the tag, and its id as the data.
    pub(super) envelope: Envelope,
    /// The request on the other side that this one streams to, or acknowledges at its end.
    pub(super) partner: u64,
    pub(super) fetched: u64,
    /// Of a receive.
    pub(super) message: Option<MessageInfo>,
    pub(super) multi: Option<Rc<usize>>,
    pub(super) transfer: Option<Transfer>,
    pub(super) part: Option<Part>,
    pub(super) atomic: Option<AtomicJob>,
    /// The buffer, as offered for the receiver to fetch.
    pub(super) exposed: Option<uct::Region>,
    /// A message to send once the transfer is over.
    pub(super) notice: Option<Envelope>,
    pub(super) device: Option<Box<OnDevice>>,
}

impl Request {
    pub(super) fn new(operation: Operation, step: Step, buffer: Buffer, notify: Notify) -> Self {
        Self {
            id: RequestId(0),
            peer: 0,
            place: 0,
            operation,
            step,
            awaits: Awaits::Nothing,
            level: Level::Local,
            result: Ok(()),
            counted: false,
            barrier: false,
            is_announced: false,
            owes_notice: false,
            precedes_close: false,
            len: buffer.len(),
            moved: 0,
            buffer,
            notify,
            envelope: Envelope::default(),
            partner: 0,
            fetched: 0,
            message: None,
            multi: None,
            transfer: None,
            part: None,
            atomic: None,
            exposed: None,
            notice: None,
            device: None,
        }
    }

    /// Whether it is a send that was announced, and whose bytes the receiver may ask for. A notice
    /// has none, whatever the length of its pages.
    pub(super) fn awaits_match(&self) -> bool {
        self.awaits == Awaits::Match && self.operation == Operation::Send
    }

    /// Whether it is the close that ends the connection.
    pub(super) fn is_goodbye(&self) -> bool {
        self.operation == Operation::Close && self.barrier
    }
}

impl Engine {
    /// Checks that an operation of the user's can be accepted, and finds its peer.
    #[inline]
    pub(crate) fn admit(&mut self, id: PeerId, buffer: &Buffer, notify: &Notify) -> Result<usize> {
        let peer = self.usable(id)?;
        self.check_memory(buffer)?;
        if self.sends.used >= self.sends.limit {
            return Err(Error::NoResource);
        }
        notify.ensure_room().map(|()| peer)
    }

    #[inline]
    pub(super) fn check_memory(&self, buffer: &Buffer) -> Result<()> {
        match buffer.memory_type() {
            MemoryType::Host => Ok(()),
            other => self.check_device_memory(other),
        }
    }

    /// Enters `request` in the table, and returns its slot.
    pub(super) fn enter(&mut self, peer: usize, mut request: Request) -> usize {
        self.request_serial = self.request_serial.checked_add(1).unwrap_or(1);
        let slot = self.requests.vacant_key();
        request.id = RequestId(u64::from(self.request_serial) << 32 | slot as u64);
        (request.peer, request.place) = (peer, self.peers[peer].requests.len() as u32);
        let peer = &mut self.peers[peer];
        peer.requests.push(slot);
        peer.order.receiving += u32::from(request.operation == Operation::Receive);
        self.requests.insert(request)
    }

    /// Starts an operation of the user's, behind its earlier ones.
    pub(super) fn start(&mut self, peer: usize, mut request: Request) {
        request.level = request.notify.level.unwrap_or(self.default_level);
        request.counted = true;
        self.sends.used += 1;
        if request.buffer.is_on_device() {
            self.copy_to_host(&mut request);
        }
        self.enqueue(peer, request);
    }

    pub(super) fn enqueue(&mut self, peer: usize, request: Request) {
        let slot = self.enter(peer, request);
        self.peers[peer].ordered.push_back(self.requests[slot].id);
        self.kick(peer);
    }

    /// The slot of a request of `peer` that has not completed.
    #[inline]
    pub(super) fn slot_of(&self, peer: usize, id: RequestId) -> Option<usize> {
        let request = self.requests.get(id.slot())?;
        (request.id == id && request.peer == peer).then_some(id.slot())
    }

    /// What counts the operations that the request in `slot` starts in the transport layer.
    pub(super) fn native(&mut self, slot: usize) -> uct::Completion {
        while self.natives.len() <= slot {
            let (core, slot) = (self.core.clone(), self.natives.len());
            self.natives
                .push(uct::Completion::with_callback(move |finished| {
                    let result = finished.result();
                    finished.completion().reset();
                    if let Some(core) = core.upgrade() {
                        core.engine.borrow_mut().on_native_done(slot, result);
                    }
                }));
        }
        self.natives[slot].clone()
    }

    fn on_native_done(&mut self, slot: usize, result: Result<()>) {
        let (request, native) = (&mut self.requests[slot], &self.natives[slot]);
        let result = result.and_then(|()| match (&mut request.transfer, &request.atomic) {
            (Some(transfer), _) => transfer.take_short_reply(&mut request.buffer, native),
            (_, Some(atomic)) => {
                request.fetched = atomic.fetched(native);
                Ok(())
            }
            _ => Ok(()),
        });
        match result {
            Ok(()) => self.try_finish(slot),
            Err(error) => self.fail(slot, error),
        }
    }

    pub(super) fn on_ack(&mut self, peer: usize, status: u32, mut body: Reader<'_>) -> Result<()> {
        let [id, value] = body.words()?;
        let Some(slot) = self.slot_of(peer, RequestId(id)) else {
            return Ok(());
        };
        let request = &mut self.requests[slot];
        let result = crate::wire::result(status);
        match std::mem::replace(&mut request.awaits, Awaits::Nothing) {
            Awaits::Settled(count) => {
                let by_flush = request.operation == Operation::Flush && !request.barrier;
                self.peers[peer].order.note_settled(count, by_flush);
            }
            Awaits::Data | Awaits::Written if result.is_ok() => return Err(Error::Protocol),
            _ => request.fetched = value,
        }
        match result {
            Ok(()) => self.try_finish(slot),
            Err(error) => self.fail(slot, error),
        }
        Ok(())
    }

    /// Stops a request. It completes as soon as no transport can touch its buffer.
    pub(super) fn fail(&mut self, slot: usize, error: Error) {
        let request = &mut self.requests[slot];
        request.result = request.result.and(Err(error));
        (request.step, request.awaits) = (Step::Done, Awaits::Nothing);
        self.try_finish(slot);
    }

    /// Completes the request if it has nothing left to do or to wait for.
    pub(super) fn try_finish(&mut self, slot: usize) {
        let request = &mut self.requests[slot];
        let peer = &mut self.peers[request.peer];
        if request.step != Step::Done
            || request.awaits != Awaits::Nothing
            || (self.natives.get(slot)).is_some_and(|native| native.outstanding() > 0)
            || (request.is_goodbye() && peer.requests.len() > 1)
            || (request.operation == Operation::Close && peer.holds.delays(request.id))
        {
            return;
        }
        if let Some(Err(region)) = request.exposed.take().map(uct::Region::revoke)
            && !self.closed
        {
            request.exposed = Some(region);
            return self.chores.retry_finish(request.peer, request.id);
        }
        if request.is_goodbye() && peer.ensure_alive().is_ok() {
            let peer = request.peer;
            return self.end(peer, Error::Closed);
        }
        if request.notice.is_some() && self.queue_notice(slot) {
            return;
        }
        let request = self.requests.remove(slot);
        let slots = &mut self.peers[request.peer].requests;
        slots.swap_remove(request.place as usize);
        if let Some(&moved) = slots.get(request.place as usize) {
            self.requests[moved].place = request.place;
        }
        self.finish(request);
    }

    fn finish(&mut self, mut request: Request) {
        let index = request.peer;
        let has_fetched = request.transfer.take().is_some() || request.part.is_some();
        if has_fetched && request.operation == Operation::Receive {
            self.tell(index, Packet::ack(request.partner, request.result, 0));
        }
        if let Some(device) = request.device.take() {
            device.release(&mut request.buffer);
        }
        request.buffer.reclaim();
        self.sends.used -= usize::from(request.counted);
        let Request {
            operation,
            result,
            buffer,
            notify,
            multi,
            ..
        } = request;
        match request.message {
            Some(message) => {
                let receive = super::Receive {
                    buffer,
                    notify,
                    multi,
                };
                self.complete_receive(receive, Some(message), result);
            }
            None => {
                let result = match (operation, result) {
                    (Operation::Close, Err(Error::Closed | Error::PeerClosed)) => Ok(()),
                    // It came after the goodbye, to which this is the answer.
                    (Operation::Flush, Err(Error::PeerClosed)) if !request.counted => Ok(()),
                    _ => result,
                };
                let len = if result.is_ok() { request.len } else { 0 };
                let mut completion = Completion::new(operation, result, len, buffer);
                completion.fetched = request.fetched;
                self.complete(notify, completion);
            }
        }
        match operation {
            Operation::Receive => self.end_receiving(index),
            Operation::Get if !request.counted => self.end_get(index),
            _ if request.is_announced => self.end_announcement(index),
            _ => {}
        }
        if request.precedes_close {
            self.end_awaited(index);
        }
        let peer = &self.peers[index];
        if request.barrier || peer.closing || peer.ensure_alive().is_err() {
            self.wake(index);
        }
    }
}
