//! One peer: its connection, and the operations that take turns on it as far as its lanes have room.

use std::mem;

use ucrux_uct::{self as uct, Error, Result};

use super::{
    OperationId, Origin, Piece, Shared,
    operations::{self, Operations, Queue},
};
use crate::{
    Level, MessageInfo, Operation, PeerId,
    connection::UnsentAbort,
    connection::{Connection, LaneId, State, Stop},
    headroom::Headroom,
    protocol::{
        Order, Protocol, Step, Turn,
        close::Close,
        flush::Flush,
        gather::Gathered,
        incoming::Incoming,
        rendezvous::{Fetch, Rts},
        rma::Target,
        stream::{Stream, Unit},
    },
    quota::{GROWTH_PER_OPERATION, MAX_QUEUE},
    request::{Landing, Requests, Slot},
    wire::{self, WireId},
};

/// Rounds in one turn. It bounds how long a large transfer keeps a call, or other peers, waiting.
const ROUNDS: usize = 8;
/// More answers than a peer's send queue can be waiting for.
const MAX_BACKLOG: usize = 4 * MAX_QUEUE;

pub(crate) struct Peer {
    pub(crate) connection: Connection,
    pub(crate) operations: Operations,
    pub(crate) gathered: Gathered,
    pub(crate) incoming: Option<Box<Incoming>>,
    pub(crate) stream: Stream,
    pub(crate) target: Target,
    /// Queued in the transport while a lane has no room.
    pending: Option<uct::Pending>,
    backlog_headroom: Headroom,
    /// The worker and ordinal under which an address leads to it.
    pub(super) listing: Option<(u64, u32)>,
    /// The one that was listed there before, if this one had to wait for it.
    pub(super) predecessor: Option<PeerId>,
    /// The alias that leads to it.
    pub(super) listed_alias: Option<WireId>,
    /// Whether it is [kept](super::Peers::linger) for early packets.
    pub(super) lingers: bool,
    /// Set on one that was made only for those. Its end concerns the user once a packet has come.
    pub(super) is_unreported: bool,
}

impl Peer {
    pub(super) fn new(connection: Connection) -> Self {
        Self {
            connection,
            operations: Operations::default(),
            gathered: Gathered::default(),
            incoming: None,
            stream: Stream::default(),
            target: Target::default(),
            pending: None,
            backlog_headroom: Headroom::default(),
            listing: None,
            predecessor: None,
            listed_alias: None,
            lingers: false,
            is_unreported: false,
        }
    }

    /// Whether a new operation may go out without waiting in line.
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        let connection = &self.connection;
        connection.link.state == State::Open
            && !connection.is_closing()
            && self.operations.none_waits()
    }

    /// Whether a worker's flush concerns it.
    pub(crate) fn has_traffic(&self) -> bool {
        self.connection.link.ensure_alive().is_ok() && !self.connection.is_unused()
    }

    /// Whether a send may be waiting for the peer's receive.
    pub(crate) fn awaits_match(&self) -> bool {
        let is_synchronous = |it: &operations::Operation| it.request.level == Some(Level::Matched);
        self.connection.sending.rendezvous > 0
            || self.operations.has_synchronous()
            || !self.operations.ids(is_synchronous).is_empty()
    }

    /// Whether the peer has an endpoint, and ending the connection would cancel nothing here.
    pub(crate) fn is_only_of_use_to_peer(&self) -> bool {
        self.connection.holds.by_peer() && self.is_clear() && self.operations.len() == 0
    }

    /// Whether a flush would be over at once.
    pub(crate) fn try_flush(&self) -> bool {
        self.is_clear() && self.operations.len() == 0 && Order::try_flush(&self.connection)
    }

    /// Starts an operation of this side, behind its earlier ones.
    pub(crate) fn start(
        &mut self,
        origin: Origin,
        request: Slot,
        protocol: Protocol,
        shared: &mut Shared,
    ) {
        if origin == Origin::User {
            shared.requests.sends.take();
        }
        if let Protocol::Transfer(_) | Protocol::Atomic(_) = protocol {
            self.connection.tallies.accesses.add(request.completion.len);
        }
        let id = self.operations.insert(origin, request, protocol);
        self.operations.enqueue(id, Queue::Ordered);
        self.send_queued(shared);
    }

    /// Sends a short tagged message at the level `Matched` now, or gives its request back.
    #[inline(always)]
    pub(crate) fn send_synchronous(
        &mut self,
        tag: u64,
        request: Slot,
        shared: &mut Shared,
    ) -> Option<Slot> {
        let (connection, buffer) = (&mut self.connection, &request.completion.buffer);
        let (tag, operation) = (
            tag.into(),
            self.operations.next_synchronous().to_bits().into(),
        );
        let packet = wire::Synchronous { tag, operation };
        let is_sent = buffer.as_slice().is_some_and(|bytes| {
            self.operations.none_waits()
                && bytes.len() < connection.thresholds.short_below
                && connection.sending.covers(bytes.len())
                && connection.link.try_send(packet, bytes).is_ok()
        });
        if !is_sent {
            return Some(request);
        }
        connection.sending.spend(buffer.len());
        shared.requests.sends.take();
        self.operations.add_synchronous(request);
        None
    }

    pub(super) fn on_ack(&mut self, ack: wire::Ack, shared: &mut Shared) -> Result<()> {
        match self.take_matched(ack, shared) {
            Some(request) => shared.requests.complete_send(request),
            None => {
                let id = OperationId::from_bits(ack.operation.get());
                // No receiver refuses a message that it has whole.
                if self.operations.is_synchronous(id) {
                    return Err(Error::Protocol);
                }
                self.on_event(id, shared, |it, turn| it.on_ack(ack, turn))?;
            }
        }
        Ok(())
    }

    /// The short synchronous send that `ack` ends, for the caller to report.
    #[inline(always)]
    pub(super) fn take_matched(&mut self, ack: wire::Ack, shared: &mut Shared) -> Option<Slot> {
        ack.status.result().ok()?;
        let request =
            (self.operations).take_synchronous(OperationId::from_bits(ack.operation.get()))?;
        shared.requests.sends.give_back();
        Some(request)
    }

    /// Queues what the peer has asked for, behind the earlier replies.
    pub(super) fn reply(&mut self, protocol: Protocol, shared: &mut Shared) {
        if self.connection.link.ensure_alive().is_ok() {
            let request = shared.requests.acquire_internal(Operation::Get);
            self.enqueue_reply(request, protocol);
        }
    }

    fn enqueue_reply(&mut self, request: Slot, protocol: Protocol) {
        let id = self.operations.insert(Origin::Peer, request, protocol);
        self.operations.enqueue(id, Queue::Replies);
    }

    /// Fails if the peer asks for more answers than it can be waiting for, or than memory holds.
    pub(super) fn check_backlog(&mut self) -> Result<()> {
        let answers = self.operations.of_peer() + self.connection.link.control_backlog();
        self.backlog_headroom
            .ensure(answers * GROWTH_PER_OPERATION)?;
        (answers < MAX_BACKLOG).then_some(()).ok_or(Error::Protocol)
    }

    /// Starts to move the bytes of a rendezvous into the receive that has matched it.
    pub(crate) fn fetch(
        &mut self,
        mut receive: Slot,
        message: MessageInfo,
        rts: Rts,
        shared: &mut Shared,
    ) {
        let ended = match self.connection.link.ensure_alive() {
            Err(Error::Closed) => Some(Error::ConnectionReset),
            // The peer takes its buffer back when it reads the goodbye.
            Ok(()) if self.connection.holds.has_said_goodbye() => Some(Error::ConnectionReset),
            state => state.err(),
        };
        if let Some(cause) = ended {
            return (shared.requests).complete_receive(receive, Some(message), Err(cause));
        }
        let fitted = receive.buffer().fit(message.len);
        let len = message.len.min(receive.buffer().len());
        receive.completion.message = Some(message);
        let fetch = Protocol::Fetch(Fetch::of_message(rts, len, &mut self.connection));
        let id = self.operations.insert(Origin::Peer, receive, fetch);
        match fitted {
            Ok(()) => self.operations.enqueue(id, Queue::Replies),
            Err(error) => self.conclude(id, Err(error), shared),
        }
        self.send_queued(shared);
    }

    pub(crate) fn on_stream_rts(&mut self, rts: Rts, shared: &mut Shared) -> Result<()> {
        self.stream.on_rts(rts, &mut self.connection, shared)?;
        self.serve_stream(shared);
        self.send_queued(shared);
        Ok(())
    }

    pub(crate) fn on_stream_end(&mut self, shared: &mut Shared) {
        self.stream.has_ended = true;
        self.serve_stream(shared);
    }

    #[inline(always)]
    pub(crate) fn receive_stream(&mut self, receive: Slot, unit: Unit, shared: &mut Shared) {
        let only_waits =
            !receive.completion.buffer.is_empty() && self.stream.is_dry(&self.connection);
        self.stream.post(receive, unit, shared);
        if !only_waits {
            self.serve_stream(shared);
            self.send_queued(shared);
        }
    }

    fn serve_stream(&mut self, shared: &mut Shared) {
        if let Some((receive, fetch)) = self.stream.serve(&mut self.connection, shared) {
            self.enqueue_reply(receive, Protocol::Fetch(fetch));
        }
    }

    pub(crate) fn fence(&mut self, shared: &mut Shared) -> Result<()> {
        if let (true, Some(main)) = (self.is_clear(), self.connection.link.main())
            && Order::is_in_main_lane(&self.connection)
        {
            return main.endpoint.fence();
        }
        // Fences take no place in the send queue, so a run of them must not pile up.
        if !matches!(self.operations.last_in_line(), Some(Protocol::Flush(it)) if it.is_fence()) {
            let request = shared.requests.acquire_internal(Operation::Flush);
            self.start(
                Origin::Worker,
                request,
                Protocol::Flush(Flush::fence()),
                shared,
            );
        }
        Ok(())
    }

    pub(crate) fn barrier(&mut self, shared: &mut Shared) {
        if !matches!(self.operations.last_in_line(), Some(Protocol::Barrier)) {
            let request = shared.requests.acquire_internal(Operation::Flush);
            self.start(Origin::Worker, request, Protocol::Barrier, shared);
        }
    }

    /// Gives up this side's endpoint.
    pub(crate) fn close(&mut self, request: Slot, shared: &mut Shared) {
        if self.connection.holds.leave_to_others() {
            return shared.requests.complete(request);
        }
        self.stream.cancel(shared);
        let close = Protocol::Close(Close::new(&mut self.connection));
        self.serve_stream(shared);
        let id = self.operations.insert(Origin::Worker, request, close);
        self.operations.watch(id);
        if self.connection.is_unused() {
            self.connection.drain(Error::Closed, shared);
        }
        self.connection.wake(shared);
        self.send_queued(shared);
    }

    /// Goes on after its connection has taken a `Hello`.
    pub(super) fn on_hello(&mut self, shared: &mut Shared) {
        // Both sides have withdrawn, and each has taken the other's `Hello` for a new connection's.
        if self.connection.link.is_established() && self.connection.holds.were_never_taken() {
            self.close_unheld(shared);
        }
        self.send_queued(shared);
    }

    pub(super) fn on_hold(&mut self, count: u32, shared: &mut Shared) {
        self.connection.holds.hear(count);
        self.serve_stream(shared);
        if self.connection.holds.are_both_released() {
            self.close_unheld(shared);
        }
    }

    fn close_unheld(&mut self, shared: &mut Shared) {
        if !self.connection.is_closing() {
            let request = shared.requests.acquire_internal(Operation::Close);
            self.close(request, shared);
        }
    }

    /// Lends `action` an operation and its turn, unless the operation is over.
    #[inline]
    fn with_turn<R>(
        &mut self,
        id: OperationId,
        shared: &mut Shared,
        action: impl FnOnce(&mut Protocol, &mut Turn<'_>) -> R,
    ) -> Option<R> {
        let is_receiving = self.incoming.as_ref().is_some_and(|it| it.is_for_receive());
        let has_others = is_receiving || self.operations.has_any_but_closes();
        let has_earlier = self.operations.has_earlier(id);
        let operation = self.operations.get_mut(id)?;
        let awaits_stream =
            self.stream.is_canceling() && matches!(operation.protocol, Protocol::Close(_));
        let mut turn = Turn {
            id,
            request: &mut operation.request,
            transfers: &mut operation.transfers,
            connection: &mut self.connection,
            shared,
            has_earlier: has_earlier || awaits_stream,
            has_others,
        };
        (operation.result.is_none()).then(|| action(&mut operation.protocol, &mut turn))
    }

    /// Gives an operation a packet. It fails if the peer must not have sent that.
    #[inline(never)]
    pub(super) fn on_event(
        &mut self,
        id: OperationId,
        shared: &mut Shared,
        event: impl FnOnce(&mut Protocol, &mut Turn<'_>) -> Result<()>,
    ) -> Result<()> {
        match self.with_turn(id, shared, event) {
            Some(Err(Error::Protocol)) => return Err(Error::Protocol),
            Some(Err(error)) => self.conclude(id, Err(error), shared),
            Some(Ok(())) => self.resume(id, shared),
            None => {}
        }
        Ok(())
    }

    /// Lets an operation that was waiting go on. It needs no turn in a queue to finish, so a full
    /// lane does not delay that.
    fn resume(&mut self, id: OperationId, shared: &mut Shared) {
        if self.operations.get_mut(id).is_none_or(|it| it.gets_turns) {
            return;
        }
        match self.step(id, shared) {
            Ok(Step::Wait) => {}
            Ok(Step::Done) => self.conclude(id, Ok(()), shared),
            _ => {
                // A get may wait for the peer's replies, and so must not hold up ours.
                let is_transfer =
                    |it: &mut operations::Operation| matches!(it.protocol, Protocol::Transfer(_));
                let is_transfer = self.operations.get_mut(id).is_some_and(is_transfer);
                (self.operations).enqueue(
                    id,
                    if is_transfer {
                        Queue::Notices
                    } else {
                        Queue::Replies
                    },
                );
            }
        }
    }

    /// Has the rails do what they can now, after a tick if that `is_due`.
    pub(super) fn serve_rails(&mut self, is_due: bool, shared: &mut Shared) {
        self.advance_rails(is_due, shared);
        self.send_queued(shared);
    }

    fn advance_rails(&mut self, is_due: bool, shared: &mut Shared) {
        self.gathered.push(&self.connection, shared);
        self.connection.serve_rails(is_due, shared);
        while let Some(id) = self
            .connection
            .link
            .rails
            .as_mut()
            .and_then(|it| it.take_flushed())
        {
            self.resume(id, shared);
        }
    }

    fn on_piece(&mut self, id: OperationId, piece: Piece, result: Result<()>, shared: &mut Shared) {
        if let Some(rails) = &mut self.connection.link.rails {
            rails.set.end_piece(piece.rail, piece.len, result.is_ok());
        }
        let taken = self.with_turn(id, shared, |it, turn| it.on_piece(&piece, result, turn));
        shared.transfers.recycle_counter(piece.counter);
        match taken {
            Some(Ok(())) => self.resume(id, shared),
            Some(Err(error)) => self.conclude(id, Err(error), shared),
            None => self.try_finish(id, shared),
        }
        self.send_queued(shared);
    }

    /// Everything that an operation had started in the transports is over.
    pub(super) fn on_transferred(
        &mut self,
        id: OperationId,
        result: Result<()>,
        shared: &mut Shared,
    ) {
        let Some(operation) = self.operations.get_mut(id) else {
            return;
        };
        if let Some(piece) = operation.transfers.take_finished_piece() {
            return self.on_piece(id, piece, result, shared);
        }
        let result = result.map_err(|error| operation.protocol.explain(error, &self.connection));
        // One that has already succeeded was waiting only for this, and still needs to hear it.
        let earlier = operation.result.take_if(|earlier| earlier.is_ok());
        let taken = result.and_then(|()| {
            (self.with_turn(id, shared, Protocol::on_transferred)).unwrap_or(Ok(()))
        });
        match (taken, earlier) {
            (Err(_), _) | (_, Some(_)) => self.conclude(id, taken, shared),
            _ => {
                self.try_finish(id, shared);
                self.resume(id, shared);
            }
        }
        self.send_queued(shared);
    }

    /// Gives an operation a turn. One that fails in it is `Done`.
    fn step(&mut self, id: OperationId, shared: &mut Shared) -> Result<Step, Stop> {
        match self.with_turn(id, shared, Protocol::advance) {
            Some(Err(Stop::Failed(error))) => {
                self.operations.get_mut(id).expect("it had a turn").result = Some(Err(error));
                Ok(Step::Done)
            }
            step => step.unwrap_or(Ok(Step::Done)),
        }
    }

    /// Gives an operation no more turns or packets. Its first error stands.
    fn conclude(&mut self, id: OperationId, result: Result<()>, shared: &mut Shared) {
        if let Some(operation) = self.operations.get_mut(id) {
            operation.result = Some(operation.result.unwrap_or(Ok(())).and(result));
            self.try_finish(id, shared);
        }
    }

    /// Completes an operation that is concluded, if nothing can touch its buffer any more.
    fn try_finish(&mut self, id: OperationId, shared: &mut Shared) {
        let operation = self.operations.get_mut(id);
        let Some(operation) = operation.filter(|it| !it.transfers.are_running()) else {
            return;
        };
        let Some(result) = operation.result else {
            return;
        };
        if !operation.protocol.try_revoke() && !shared.is_closed {
            return shared.deferred.retry_revoke(self.connection.peer());
        }
        if let (Protocol::Transfer(transfer), Ok(())) = (&mut operation.protocol, result)
            && let Some(notice) = transfer.take_notice()
        {
            (operation.protocol, operation.result) = (Protocol::Send(notice), None);
            return self.operations.enqueue(id, Queue::Notices);
        }
        let operation = self.operations.remove(id);
        let (mut request, protocol) = (operation.request, operation.protocol);
        shared.transfers.recycle(operation.transfers);
        let fetched = match &protocol {
            Protocol::Fetch(fetch) => Some((fetch.len(), fetch.is_for_stream)),
            _ => None,
        };
        let result = protocol.finish(result, &mut self.connection, shared);
        request.buffer().reclaim();
        match fetched {
            Some((len, true)) => {
                let moved = result.map(|()| len);
                self.stream
                    .resume(request, moved, &mut self.connection, shared);
                self.serve_stream(shared);
            }
            Some((len, false)) => shared
                .requests
                .complete_transfer(request, result.map(|()| len)),
            None => {
                if operation.origin == Origin::User {
                    shared.requests.sends.give_back();
                }
                let completion = &mut request.completion;
                (completion.result, completion.len) =
                    (result, result.map_or(0, |()| completion.len));
                shared.requests.complete(request);
            }
        }
    }

    /// Gives the operations their turns, unless they are waiting for room. Every call into the peer
    /// that may let one go on ends with this.
    pub(crate) fn send_queued(&mut self, shared: &mut Shared) {
        self.gathered.push(&self.connection, shared);
        if let State::Ended(_) = self.connection.link.state {
            while self.serve_watchers(shared).unwrap_or(false) {}
            return self.connection.wake(shared);
        }
        let has_work = self.operations.want_turns() || self.connection.link.control_backlog() > 0;
        if has_work && !self.pending.as_ref().is_some_and(uct::Pending::is_queued) {
            match self.take_turns(shared) {
                Ok(true) => self.connection.wake(shared),
                Err(full) if self.connection.link.rails.is_none() => {
                    self.wait_for_room(full, shared)
                }
                _ => {}
            }
        }
        self.wait_for_rails(shared);
    }

    /// Any number of rails may have been found full, and each has a pending request of its own.
    fn wait_for_rails(&mut self, shared: &mut Shared) {
        if self
            .connection
            .link
            .rails
            .as_mut()
            .is_some_and(|it| it.await_room(shared))
        {
            self.connection.wake(shared);
        }
    }

    fn on_room_in_rail(
        &mut self,
        lane: &uct::EndpointRef,
        shared: &mut Shared,
    ) -> Option<uct::Step> {
        let table = &mut self.connection.link.rails.as_mut()?.set.table;
        let id = table.rail_of(lane)?;
        table[id].is_full = false;
        self.advance_rails(false, shared);
        let has_more = self.take_turns(shared) == Ok(true);
        self.wait_for_rails(shared);
        let table = &self.connection.link.rails.as_ref()?.set.table;
        let is_full = table.rail_of(lane).is_some_and(|id| table[id].is_full);
        Some(match (is_full, has_more) {
            (true, _) => uct::Step::Blocked,
            (false, true) => uct::Step::Again,
            (false, false) => uct::Step::Done,
        })
    }

    fn wait_for_room(&mut self, lane: LaneId, shared: &mut Shared) {
        let connection = &mut self.connection;
        let pending =
            (self.pending).get_or_insert_with(|| shared.transfers.pending(connection.peer()));
        match connection.link.lane(lane).endpoint.pending_add(pending) {
            Ok(()) => {}
            Err(Error::Busy) => connection.wake(shared),
            Err(cause) => connection.drain(cause, shared),
        }
    }

    /// The turn of the pending request, in which `lane` has room.
    pub(super) fn on_room(&mut self, lane: &uct::EndpointRef, shared: &mut Shared) -> uct::Step {
        if self.connection.link.rails.is_some() {
            return self
                .on_room_in_rail(lane, shared)
                .unwrap_or(uct::Step::Done);
        }
        match self.take_turns(shared) {
            Ok(false) => uct::Step::Done,
            Ok(true) => uct::Step::Again,
            Err(full) if self.connection.link.lane(full).endpoint == *lane => uct::Step::Blocked,
            Err(_) => {
                self.connection.wake(shared);
                uct::Step::Done
            }
        }
    }

    /// Tells whether more may be possible, or gives the lane that is full.
    fn take_turns(&mut self, shared: &mut Shared) -> Result<bool, LaneId> {
        for _ in 0..ROUNDS {
            match self.round(shared) {
                // One such copy takes as long as many rounds of packets.
                Ok(true) if mem::take(&mut self.connection.has_copied) => break,
                Ok(true) => {}
                Ok(false) => return Ok(false),
                Err(Stop::Full(lane)) => return Err(lane),
                Err(Stop::Broken(cause) | Stop::Failed(cause)) => {
                    self.connection.drain(cause, shared)
                }
            }
        }
        Ok(true)
    }

    /// Sends the control packets, and gives each queue a turn. Tells whether any got anywhere.
    fn round(&mut self, shared: &mut Shared) -> Result<bool, Stop> {
        if self.connection.link.state != State::Open {
            return Ok(false);
        }
        self.connection.link.flush_control()?;
        let mut has_advanced = self.connection.is_in_message && self.overtake(shared)?;
        for queue in Queue::ALL {
            let Some(id) = self.operations.front(queue) else {
                continue;
            };
            let step = match (self.step(id, shared)?, queue) {
                (Step::Defer, Queue::Flushes) => Step::Hold,
                (step, _) => step,
            };
            if !matches!(step, Step::Again | Step::Hold) {
                self.operations.dequeue_at(queue, 0);
            }
            match step {
                Step::Defer => self.operations.enqueue(id, Queue::Flushes),
                Step::Watch => self.operations.watch(id),
                Step::Done => self.conclude(id, Ok(()), shared),
                _ => {}
            }
            has_advanced |= step != Step::Hold;
        }
        // A goodbye must be the last packet.
        self.connection.link.flush_control()?;
        has_advanced |= self.serve_watchers(shared)?;
        Ok(has_advanced && self.operations.want_turns())
    }

    /// Sends the short messages that stand right behind one in mid-transfer. Tells whether there were any.
    #[cold]
    fn overtake(&mut self, shared: &mut Shared) -> Result<bool, Stop> {
        let mut has_sent = false;
        while let Some(id) = self.operations.overtaker()
            && self.step(id, shared)? == Step::Done
        {
            self.operations.dequeue_at(Queue::Ordered, 1);
            self.conclude(id, Ok(()), shared);
            has_sent = true;
        }
        Ok(has_sent)
    }

    /// Tells whether any watcher has finished.
    fn serve_watchers(&mut self, shared: &mut Shared) -> Result<bool, Stop> {
        let mut has_finished = false;
        let mut index = 0;
        while let Some(&id) = self.operations.watchers.get(index) {
            if self.step(id, shared)? == Step::Done {
                self.conclude(id, Ok(()), shared);
            }
            match self.operations.watchers.get(index) == Some(&id) {
                true => index += 1,
                false => has_finished = true,
            }
        }
        Ok(has_finished)
    }

    /// The turn that [`Connection::wake`] asked for. Tells whether the peer can be forgotten.
    pub(super) fn wake_up(&mut self, shared: &mut Shared) -> bool {
        self.target.write_batch(shared);
        if !matches!(self.connection.link.state, State::Ended(_)) {
            self.connection.is_woken = false;
            self.serve_rails(false, shared);
            return false;
        }
        self.send_queued(shared);
        self.connection.is_woken = false;
        if self.connection.is_closing() {
            self.stream.discard(&mut self.connection, shared);
        }
        let is_needed =
            self.connection.holds.is_owned() || self.connection.is_unmet() || self.lingers;
        !is_needed && self.operations.len() == 0 && !self.stream.has_bytes()
    }

    /// Tries again whatever no event will bring about: a `Hello` that found no room, taking a buffer
    /// back, and lifting a throttle. Tells whether an operation has finished.
    pub(super) fn retry(&mut self, shared: &mut Shared) -> bool {
        let could_close = self.connection.may_close();
        self.connection.wire_up(shared);
        if self.connection.receiving.is_throttled() {
            self.connection.review_credit(shared);
        }
        let mut has_finished = false;
        for id in self.operations.ids(|it| it.result.is_some()) {
            self.try_finish(id, shared);
            has_finished |= self.operations.get_mut(id).is_none();
        }
        if has_finished || self.connection.may_close() != could_close {
            self.send_queued(shared);
        }
        has_finished
    }

    /// Ends the connection, and fails the operations in the order of their starts, the closes last.
    pub(super) fn end(&mut self, cause: Error, shared: &mut Shared) -> Option<UnsentAbort> {
        self.gathered.push(&self.connection, shared);
        if !(self.operations.iter_mut()).any(|it| it.transfers.are_running()) {
            self.connection.try_to_withdraw();
        }
        let unsent = self.connection.end(cause, shared);
        self.operations.clear_queues();
        self.operations.absorb_synchronous();
        Incoming::fail(&mut self.incoming, cause, shared);
        let is_unfinished = |it: &operations::Operation| {
            // One that only waits to take its buffer back has its result.
            let is_over = it.result.is_some() && !it.transfers.are_running();
            !is_over && !matches!(it.protocol, Protocol::Close(_))
        };
        for id in self.operations.ids(is_unfinished) {
            self.conclude(id, Err(cause), shared);
        }
        self.serve_stream(shared);
        self.send_queued(shared);
        unsent
    }

    /// Parts the receive with this serial from a message that is still on its way from this peer,
    /// and gives the message and where its bytes will be.
    pub(super) fn abandon(
        &mut self,
        serial: u64,
        requests: &mut Requests,
    ) -> Option<(MessageInfo, Landing)> {
        let (arriving, unexpected) = self.incoming.as_mut().map_or((None, None), |it| it.parts());
        let is_fetch = |it: &Protocol| matches!(it, Protocol::Fetch(fetch) if !fetch.is_for_stream);
        let fetching = self
            .operations
            .iter_mut()
            .filter(|it| is_fetch(&it.protocol));
        let mut receives = fetching.map(|it| &mut it.request).chain(arriving);
        (unexpected.and_then(|landing| landing.abandon(serial, requests)))
            .or_else(|| receives.find_map(|receive| receive.abandon(serial, requests)))
    }
}
