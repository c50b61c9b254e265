//! All traffic with one peer, and its end.

use std::{collections::BTreeMap, fmt};

use ucrux::ucp::{Completion, Endpoint, Error, Notify, PeerId, Rejected};

use super::{Shared, access::Accesses, messages::Messages, report};
use crate::{Outcome, data::Random, ensure, protocol::Report};

/// A burst stops when so many operations with one peer are unfinished.
const MOST_UNFINISHED: usize = 96;

/// The ids of active messages.
#[derive(Clone, Copy, Debug)]
pub(super) enum Handler {
    /// The header is a sequence number.
    Data,
    /// The sender has stopped for a checkpoint, after as many messages as the payload says.
    Mark,
    /// The target has checked the pages that were put.
    PagesChecked,
}

/// What an operation is for.
#[derive(Clone, Copy, Debug)]
pub(super) enum Purpose {
    /// Nothing follows from its success.
    Send,
    /// It takes the tagged message with this sequence number.
    Receive(u64),
    /// It takes the peer's key.
    Key,
    /// The next step of the remote access waits for it.
    Access,
}

/// The endpoint, and the operations on it that have yet to complete.
pub(super) struct Wire {
    pub(super) endpoint: Endpoint,
    peer: u64,
    /// By their contexts, whose upper halves are the peer's number.
    unfinished: BTreeMap<u64, Purpose>,
    started: u32,
    /// Whether anything has failed. From then on messages may be missing, but none may be wrong.
    pub(super) is_broken: bool,
}

impl Wire {
    /// Starts an operation, which must then complete exactly once. `None` if it was refused.
    pub(super) fn start<T, E: Into<Error>>(
        &mut self,
        purpose: Purpose,
        shared: &Shared,
        operation: impl FnOnce(&Endpoint, Notify) -> Result<T, E>,
    ) -> Outcome<Option<T>> {
        self.started = self.started.wrapping_add(1);
        let context = self.peer << 32 | u64::from(self.started);
        let started = operation(&self.endpoint, shared.queue.notify(context));
        let started = self.accept(
            format_args!("starting {purpose:?}"),
            started.map_err(Into::into),
        )?;
        if started.is_some() {
            self.unfinished.insert(context, purpose);
        }
        Ok(started)
    }

    /// Sends an active message, whose completion means nothing more.
    pub(super) fn notify_peer(&mut self, to: Handler, bytes: Vec<u8>, shared: &Shared) -> Outcome {
        self.start::<_, Rejected>(Purpose::Send, shared, |endpoint, notify| {
            endpoint.am_send(to as u16, 0, bytes, notify)
        })?;
        Ok(())
    }

    /// Reports a failure to the supervisor, which knows whether the peer has really gone.
    pub(super) fn accept<T>(
        &mut self,
        what: impl fmt::Display,
        result: Result<T, Error>,
    ) -> Outcome<Option<T>> {
        if let (Err(cause), false) = (&result, self.is_broken) {
            self.is_broken = true;
            let (peer, state) = (self.peer, self.endpoint.state());
            let cause = format!("{cause} (from {what}; the endpoint is {state:?})");
            report(&Report::Lost { peer, cause })?;
        }
        Ok(result.ok())
    }

    /// Whether an `inject` call acted. If it had no room, the caller queues the operation instead.
    pub(super) fn injected(&mut self, result: Result<(), Error>) -> Outcome<bool> {
        let has_no_room = matches!(result, Err(Error::NoResource | Error::TooLong));
        Ok(!has_no_room && self.accept("an injection", result)?.is_some())
    }
}

pub(super) struct Link {
    wire: Wire,
    messages: Messages,
    accesses: Accesses,
    has_marked: bool,
    has_ended: bool,
}

impl Link {
    pub(super) fn new(
        endpoint: Endpoint,
        (own, peer): (u64, u64),
        seed: Random,
        shared: &mut Shared,
    ) -> Outcome<Self> {
        let (outgoing, incoming) = (seed.branch(own).branch(peer), seed.branch(peer).branch(own));
        let mut wire = Wire {
            endpoint,
            peer,
            unfinished: BTreeMap::new(),
            started: 0,
            is_broken: false,
        };
        Ok(Self {
            accesses: Accesses::new(outgoing.clone(), incoming.clone(), &mut wire, shared)?,
            messages: Messages::new(outgoing, incoming),
            wire,
            has_marked: false,
            has_ended: false,
        })
    }

    pub(super) fn peer(&self) -> u64 {
        self.wire.peer
    }

    pub(super) fn id(&self) -> PeerId {
        self.wire.endpoint.peer()
    }

    pub(super) fn owns(&self, completion: &Completion) -> bool {
        self.wire.unfinished.contains_key(&completion.context)
    }

    /// Whether the connection has ended, and everything on it has completed.
    pub(super) fn is_over(&self) -> bool {
        self.has_ended && self.wire.unfinished.is_empty()
    }

    /// Starts a random number of random operations. Receives lag, so some messages are unexpected.
    pub(super) fn burst(&mut self, shared: &mut Shared) -> Outcome {
        // Without the key, the peer may not know yet whose messages these are.
        if self.wire.is_broken || !self.accesses.has_key() {
            return Ok(());
        }
        let room = MOST_UNFINISHED.saturating_sub(self.wire.unfinished.len());
        for _ in 0..shared.random.pick(&[1, 4, 16, 64]).min(room) {
            match shared.random.below(3) {
                0 => self.messages.send_active(&mut self.wire, shared)?,
                _ => self.messages.send_tagged(&mut self.wire, shared)?,
            }
        }
        self.accesses.start(&mut self.wire, shared)?;
        self.messages.receive_some(&mut self.wire, shared)
    }

    /// Does what cannot wait for the next burst.
    pub(super) fn advance(&mut self, shared: &mut Shared) -> Outcome {
        if self.has_ended {
            self.messages.receive_leftovers(&mut self.wire, shared)?;
        }
        self.accesses.check_pages(&mut self.wire, shared)
    }

    /// Works towards a checkpoint, and says whether everything has arrived and completed.
    pub(super) fn settle(&mut self, shared: &mut Shared) -> Outcome<bool> {
        if self.wire.is_broken || !self.accesses.has_key() {
            return Ok(false);
        }
        if !self.has_marked && self.accesses.is_idle() {
            self.messages.mark(&mut self.wire, shared)?;
            self.has_marked = true;
        }
        let has_all = self.messages.receive_rest(&mut self.wire, shared)?;
        Ok(has_all && self.has_marked && self.wire.unfinished.is_empty())
    }

    pub(super) fn pass_checkpoint(&mut self) {
        self.has_marked = false;
        self.messages.forget_mark();
    }

    pub(super) fn on_message(
        &mut self,
        handler: Handler,
        header: u64,
        bytes: &[u8],
        shared: &mut Shared,
    ) -> Outcome {
        match handler {
            Handler::Data => self.messages.on_active(header, bytes, shared),
            Handler::Mark => self.messages.on_mark(bytes),
            Handler::PagesChecked => self.accesses.on_pages_checked(&mut self.wire, shared),
        }
    }

    pub(super) fn on_completion(&mut self, done: Completion, shared: &mut Shared) -> Outcome {
        let wire = &mut self.wire;
        let purpose = wire.unfinished.remove(&done.context).expect("it is owned");
        let is_receive = matches!(purpose, Purpose::Receive(_));
        let was_withdrawn = is_receive && done.result == Err(Error::Canceled);
        let what = format_args!("{:?} for {purpose:?}", done.operation);
        if was_withdrawn || wire.accept(what, done.result)?.is_none() {
            return Ok(());
        }
        match purpose {
            Purpose::Send => Ok(()),
            Purpose::Receive(number) => self.messages.on_tagged(number, done, wire, shared),
            Purpose::Key => self.accesses.on_key(done, wire),
            Purpose::Access => self.accesses.on_step(done, wire, shared),
        }
    }

    pub(super) fn on_end(&mut self, cause: Error) -> Outcome {
        ensure!(!self.has_ended, "member {} ended twice", self.peer());
        self.has_ended = true;
        self.wire.accept::<()>("its end", Err(cause)).map(drop)
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (wire, messages) = (&self.wire, &self.messages);
        write!(f, "member {}, {:?}: ", wire.peer, wire.endpoint.state())?;
        write!(f, "{messages:?}, unfinished {:?}", wire.unfinished.values())
    }
}
