//! Completion levels, flushes and fences: learning how far earlier operations have come.

use std::{cell::RefCell, collections::BTreeSet, mem, rc::Rc, task::Poll};

use ucrux_uct::{Error, Result};

use super::{Step, Turn};
use crate::{
    connection::{Connection, Lane, Stop, rails::Checkpoint},
    wire::{self, Question},
};

/// What a connection's flushes and fences need to know.
#[derive(Default)]
pub(crate) struct Order {
    /// How many packets of emulated accesses were sent, how many of those are known to be applied,
    /// and how many a flush has covered.
    pub(crate) emulated: u64,
    applied: u64,
    flushed: u64,
    /// Puts and gets that have started, and whose notices are not sent.
    pub(crate) unsent_notices: u32,
    /// The peer's rendezvous that are matched, and not all here.
    pub(crate) fetches: u32,
    /// Whether the peer's fence is unanswered.
    is_fenced: bool,
    /// The numbers of the unfinished puts and gets that use rails directly. They may have to start over, so
    /// no flush of the lanes covers them.
    striped: Option<Rc<RefCell<BTreeSet<u64>>>>,
    next_striped: u64,
}

/// Counts a put or get among those that flushes wait for, until it is dropped.
pub(crate) struct Unfinished(Rc<RefCell<BTreeSet<u64>>>, u64);

impl Drop for Unfinished {
    fn drop(&mut self) {
        self.0.borrow_mut().remove(&self.1);
    }
}

impl Order {
    pub(crate) fn start_striped(&mut self) -> Unfinished {
        let (striped, number) = (self.striped.get_or_insert_default(), self.next_striped);
        striped.borrow_mut().insert(number);
        self.next_striped += 1;
        Unfinished(Rc::clone(striped), number)
    }

    fn has_striped_before(&self, number: u64) -> bool {
        (self.striped.as_ref())
            .is_some_and(|it| it.borrow().first().is_some_and(|&first| first < number))
    }

    /// Whether only the peer can know the answer.
    fn must_ask(question: Question, connection: &Connection) -> bool {
        let (order, emulated) = (&connection.order, connection.emulated());
        match question {
            Question::Delivery => true,
            Question::Flush => emulated != order.flushed,
            Question::Put => emulated != order.applied,
            Question::Close => true,
            Question::Fence => emulated != order.applied || connection.sending.rendezvous > 0,
        }
    }

    /// Does a flush of the accesses on an open connection, and tells whether that is over already.
    pub(crate) fn try_flush(connection: &Connection) -> bool {
        let is_flushed = |lane: &Lane| lane.endpoint.flush(None) == Ok(Poll::Ready(()));
        !Self::must_ask(Question::Flush, connection)
            && connection
                .link
                .rails
                .as_ref()
                .is_none_or(|it| it.is_flushed())
            && connection.link.lanes().all(|(_, lane)| is_flushed(lane))
    }

    /// Whether everything that a fence orders is in the main lane, so that the lane's own fence does.
    pub(crate) fn is_in_main_lane(connection: &Connection) -> bool {
        !Self::must_ask(Question::Fence, connection)
            && connection.order.unsent_notices == 0
            && connection.link.lanes().count() == 1
    }
}

/// The last steps of an operation that completes at a higher level than `Local`: asking the peer a
/// question, flushing the lanes, or both.
pub(crate) struct Confirmation {
    unasked: Option<Question>,
    /// With how many emulated packets went before it.
    asked: Option<(Question, u64)>,
    flushes: bool,
    /// Set while rails are flushed.
    checkpoint: Option<Checkpoint>,
    /// To ask again if they lose puts meanwhile, and how many they had lost before.
    question: Option<Question>,
    replayed: Option<u64>,
}

impl Confirmation {
    pub(crate) fn new(question: Option<Question>, flushes: bool) -> Self {
        Self {
            unasked: question,
            asked: None,
            flushes,
            checkpoint: None,
            question,
            replayed: None,
        }
    }

    fn ask(&mut self, turn: &mut Turn<'_>) -> Result<(), Stop> {
        if let Some(question) = self
            .unasked
            .filter(|&it| Order::must_ask(it, turn.connection))
        {
            let query = wire::Query {
                operation: turn.wire_id(),
                question: question as u8,
            };
            turn.connection.link.send(query, &[])?;
            self.asked = Some((question, turn.connection.emulated()));
        }
        if self.unasked.take().is_some() {
            self.replayed = turn.connection.link.rails.as_ref().map(|it| it.replayed());
        }
        Ok(())
    }

    pub(crate) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        if turn.connection.link.rails.is_some() {
            return self.advance_on_rails(turn);
        }
        self.ask(turn)?;
        if self.flushes {
            let (done, link) = (turn.completion(), &turn.connection.link);
            for (id, lane) in link.lanes() {
                // Whether it is over shows in `done`.
                let _ = (lane.endpoint.flush(Some(&done))).map_err(|it| link.stop(id, it))?;
            }
            self.flushes = false;
        }
        Ok(self.asked.map_or(Step::Done, |_| Step::Wait))
    }

    fn advance_on_rails(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        self.ask(turn)?;
        let rails = turn.connection.link.rails.as_mut().expect("it has rails");
        if mem::take(&mut self.flushes) {
            self.replayed.get_or_insert(rails.replayed());
            self.checkpoint = Some(rails.flush(turn.id, turn.shared));
        }
        if self.asked.is_some() || self.checkpoint.is_some_and(|it| !rails.has_reached(it)) {
            return Ok(Step::Wait);
        }
        if self.checkpoint.take().is_some() && self.replayed != Some(rails.replayed()) {
            *self = Self::new(self.question, true);
            return self.advance_on_rails(turn);
        }
        Ok(Step::Done)
    }

    pub(crate) fn on_ack(&mut self, turn: &mut Turn<'_>) -> Result<()> {
        let (question, count) = self.asked.take().ok_or(Error::Protocol)?;
        let order = &mut turn.connection.order;
        if question != Question::Delivery {
            order.applied = order.applied.max(count);
        }
        if question == Question::Flush {
            order.flushed = order.flushed.max(count);
        }
        Ok(())
    }
}

pub(crate) struct Flush {
    kind: Kind,
    confirmation: Confirmation,
    /// How many striped puts and gets had started at its first turn.
    striped: Option<u64>,
    /// How many accesses its connection's rails had taken by its first turn.
    accesses: Option<u64>,
}

/// Which of the earlier operations a flush is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Covers {
    Everything,
    /// Puts, gets and atomics.
    Memory,
    /// Those, and the messages whose receives are posted, unless the peer has closed its endpoint. No
    /// fence may follow it.
    Matched,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Flush(Covers),
    /// It holds up later operations until it is over.
    Fence,
    /// A worker's flush of a connection whose goodbye is sent, which no packet may follow.
    AfterGoodbye,
}

impl Flush {
    pub(crate) fn new(covers: Covers, connection: &Connection) -> Self {
        let (kind, question) = match connection.holds.has_said_goodbye() {
            true => (Kind::AfterGoodbye, None),
            false if covers == Covers::Matched => (Kind::Flush(covers), Some(Question::Close)),
            false => (Kind::Flush(covers), Some(Question::Flush)),
        };
        let confirmation = Confirmation::new(question, true);
        Self {
            kind,
            confirmation,
            striped: None,
            accesses: None,
        }
    }

    pub(crate) fn fence() -> Self {
        Self {
            kind: Kind::Fence,
            confirmation: Confirmation::new(Some(Question::Fence), true),
            striped: None,
            accesses: None,
        }
    }

    pub(crate) fn is_fence(&self) -> bool {
        self.kind == Kind::Fence
    }

    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        if let Some(rails) = &turn.connection.link.rails {
            self.accesses.get_or_insert(rails.accesses());
        }
        let step = self.confirm(turn)?;
        if let (Some(rails), Step::Done, false) =
            (&mut turn.connection.link.rails, step, self.is_fence())
        {
            rails.report_lost_atomic(self.accesses.unwrap_or(0))?;
        }
        Ok(step)
    }

    fn confirm(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        let order = &turn.connection.order;
        let has_striped = order.has_striped_before(*self.striped.get_or_insert(order.next_striped));
        let awaits_messages = self.kind == Kind::Flush(Covers::Everything) && turn.has_earlier;
        if has_striped && self.is_fence() {
            return Ok(Step::Hold);
        } else if has_striped || awaits_messages {
            // Asked any later, the peer would answer with the refusals of accesses that follow.
            self.confirmation.ask(turn)?;
            return Ok(if awaits_messages {
                Step::Defer
            } else {
                Step::Watch
            });
        }
        if self.kind == Kind::Flush(Covers::Matched) {
            // A peer that has closed its endpoint may never call progress again.
            let has_left = turn.connection.holds.has_peer_closed();
            let step = self.confirmation.advance(turn)?;
            return Ok(if has_left || step == Step::Done {
                Step::Done
            } else {
                Step::Watch
            });
        }
        if !self.is_fence() {
            return self.confirmation.advance(turn);
        }
        let is_over = turn.connection.order.unsent_notices == 0
            && self.confirmation.advance(turn)? == Step::Done
            && !turn.transfers.are_running();
        Ok(if is_over { Step::Done } else { Step::Hold })
    }

    pub(super) fn on_ack(&mut self, result: Result<()>, turn: &mut Turn<'_>) -> Result<()> {
        self.confirmation.on_ack(turn).and(result)
    }

    pub(super) fn finish(self, result: Result<()>) -> Result<()> {
        match (self.kind, result) {
            // The peer closes its side only once it has read the goodbye, and so all before it.
            (Kind::AfterGoodbye, Err(Error::PeerClosed)) => Ok(()),
            // This side ends a connection in good order only once all that it sent is flushed.
            (_, Err(Error::Closed)) => Ok(()),
            _ => result,
        }
    }
}

/// The answer to a peer's `Query`. It is an operation so that it goes behind the earlier replies.
pub(crate) struct Answer {
    ack: wire::Ack,
    is_to_fence: bool,
}

impl Answer {
    pub(crate) fn new(ack: wire::Ack, question: Question, order: &mut Order) -> Result<Self> {
        let is_to_fence = matches!(question, Question::Fence | Question::Close);
        // A fence holds up its sender's next one.
        if is_to_fence && mem::replace(&mut order.is_fenced, true) {
            return Err(Error::Protocol);
        }
        Ok(Self { ack, is_to_fence })
    }

    pub(super) fn advance(&mut self, turn: &mut Turn<'_>) -> Result<Step, Stop> {
        if self.is_to_fence && turn.connection.order.fetches > 0 {
            return Ok(Step::Watch);
        }
        turn.connection.link.send(self.ack, &[])?;
        Ok(Step::Done)
    }

    pub(super) fn finish(self, connection: &mut Connection) {
        connection.order.is_fenced &= !self.is_to_fence;
    }
}
