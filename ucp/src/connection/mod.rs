//! One connection between two workers: its wire-up, lanes, credit and end. Every protocol borrows it.

mod abort;
mod link;
mod meeting;
mod pairs;
pub(crate) mod paths;
pub(crate) mod rails;
mod route;
mod select;
mod silence;
mod thresholds;
mod wireup;

pub(crate) use abort::UnsentAbort;
pub(crate) use abort::answer_stray_probe;
use abort::send_abort;
pub(crate) use link::{Lane, LaneId, Link, State, Stop};

use std::fmt;

use select::Candidates;
pub(crate) use select::Ends;
use thresholds::Thresholds;
use ucrux_uct::{self as uct, EndpointState, Error, Result, SetupError};
use wireup::Wireup;

use crate::{
    PeerId, WorkerAddress,
    context::ResourceId,
    credit::{Charge, ReceiveCredit, SendCredit},
    engine::{Shared, aborts::Retry},
    protocol::{Holds, Order},
    report::{self, Tally},
    wire::{self, AbortReason, Header, Hello, Kind, WireId},
};

/// Answers a `Hello` for a connection that has ended, or has another peer. Its sender would
/// otherwise wait for ever.
pub(crate) fn refuse(hello: Hello<'_>, shared: &mut Shared) -> Option<UnsentAbort> {
    let packet = wire::Abort::new(hello.to?, AbortReason::Refused);
    let candidates = Candidates::new(hello.address, shared).ok()?;
    let retry = Retry::new(candidates.connectionless(None, shared), hello.from, packet);
    send_abort(&candidates, None, (hello.from, packet, retry), shared)
}

/// What a connection has moved, beside the messages that its credit counts.
#[derive(Default)]
pub(crate) struct Tallies {
    pub(crate) sent: Tally,
    pub(crate) received: Tally,
    pub(crate) accesses: Tally,
}

/// Says who could not be reached, before why.
fn cannot_connect(to: &WorkerAddress, error: &SetupError) -> SetupError {
    SetupError::new(
        error.kind(),
        format_args!("cannot connect to {to}: {error}"),
    )
}

pub(crate) struct Connection {
    pub(crate) link: Link,
    /// Set while its last endpoint is closed and the peer has none, so that it takes no operations.
    is_closing: bool,
    /// Set from a message's first packet to its last. No other message may come between them.
    pub(crate) is_in_message: bool,
    /// Whether this turn has made a single copy.
    pub(crate) has_copied: bool,
    /// Whether it is among the peers that the next progress call looks at.
    pub(crate) is_woken: bool,
    /// Whether it has opened, or an operation was tried on it.
    is_in_use: bool,
    /// Whether it must not greet yet, since an earlier connection to the same peer is unmet.
    pub(crate) is_held_back: bool,
    /// `AccessDenied` while the peer's emulated accesses are refused.
    pub(crate) trust: Result<()>,
    pub(crate) use_device_rdma: bool,
    pub(crate) thresholds: Thresholds,
    pub(crate) sending: SendCredit,
    pub(crate) receiving: ReceiveCredit,
    pub(crate) order: Order,
    pub(crate) holds: Holds,
    /// Why single copies failed, although the transport has them.
    pub(crate) loan_refusal: Option<SetupError>,
    /// Why the peer's registered memory was last found to need emulation, although the transport can
    /// do without.
    pub(crate) key_refusal: Option<SetupError>,
    pub(crate) tallies: Tallies,
    /// What is known of why it ends, beyond the error.
    pub(crate) failure: Option<SetupError>,
    /// `None` until the peer's address is known.
    pub(crate) wireup: Option<Box<Wireup>>,
}

impl Connection {
    pub(crate) fn new(peer: PeerId, shared: &Shared) -> Result<Self, SetupError> {
        Ok(Self {
            link: Link::new(peer, WireId::random(peer.index())?),
            is_closing: false,
            is_in_message: false,
            has_copied: false,
            is_woken: false,
            is_in_use: false,
            is_held_back: false,
            trust: (!shared.guards_memory)
                .then_some(())
                .ok_or(Error::AccessDenied),
            use_device_rdma: shared.use_device_rdma,
            thresholds: Thresholds::default(),
            sending: SendCredit::default(),
            receiving: ReceiveCredit::default(),
            order: Order::default(),
            holds: Holds::default(),
            loan_refusal: None,
            key_refusal: None,
            tallies: Tallies::default(),
            failure: None,
            wireup: None,
        })
    }

    #[inline(always)]
    pub(crate) fn peer(&self) -> PeerId {
        self.link.peer
    }

    pub(crate) fn address(&self) -> Option<&WorkerAddress> {
        self.wireup.as_ref().map(|it| &it.candidates.address)
    }

    /// Names its peer in the log.
    pub(crate) fn name(&self) -> impl fmt::Display {
        fmt::from_fn(|f| match self.address() {
            Some(address) => write!(f, "{address}"),
            None => write!(f, "a listener"),
        })
    }

    fn log_opening(&self, shared: &Shared) {
        let reasons = || {
            report::fallbacks(self, shared)
                .into_iter()
                .map(|it| format!("; {it}"))
        };
        tracing::info!(
            "connected to {} over {}{}",
            self.name(),
            self.link.describe(shared),
            reasons().collect::<String>()
        );
    }

    /// Notes why it is about to fail with `cause`, and gives the whole story.
    pub(crate) fn explain_failure(&mut self, cause: Error, shared: &Shared) -> SetupError {
        let story = self.failure.take().unwrap_or_else(|| {
            let (name, lanes) = (self.name(), self.link.describe(shared));
            SetupError::new(
                cause,
                match lanes.is_empty() {
                    true => format!("cannot connect to {name}: {cause}"),
                    false => format!("the connection to {name} over {lanes} has failed: {cause}"),
                },
            )
        });
        self.failure.insert(story).clone()
    }

    #[inline(always)]
    pub(crate) fn is_closing(&self) -> bool {
        self.is_closing
    }

    pub(crate) fn set_closing(&mut self, is_closing: bool) {
        self.is_closing = is_closing;
        match is_closing {
            true => self.thresholds.forbid_short(),
            false => self.thresholds.allow_short(&self.link),
        }
    }

    pub(crate) fn endpoint_state(&self) -> EndpointState {
        match self.link.ensure_alive() {
            Err(Error::Canceled) => EndpointState::Canceled,
            Err(Error::Closed) => EndpointState::Closed,
            _ if self.is_closing => EndpointState::Closed,
            Err(Error::PeerClosed) => EndpointState::PeerClosed,
            Err(cause) => EndpointState::Failed(cause),
            Ok(()) if self.link.is_established() => EndpointState::Connected,
            Ok(()) => EndpointState::Connecting,
        }
    }

    /// Whether it has ended, or a lane has. A transport fails a lane's operations before it reports
    /// the lane.
    pub(crate) fn is_broken(&self) -> bool {
        let has_ended = |(_, lane): (_, &Lane)| !lane.endpoint.state().is_alive();
        self.link.ensure_alive().is_err() || self.link.lanes().any(has_ended)
    }

    /// Checks that it takes a new operation, and starts its wire-up if that was put off.
    #[inline]
    pub(crate) fn ensure_usable(&mut self, shared: &mut Shared) -> Result<()> {
        if !std::mem::replace(&mut self.is_in_use, true) {
            self.open_early(shared);
        }
        self.ensure_started(shared)
    }

    /// The same for a receive that names its peer.
    #[inline]
    pub(crate) fn ensure_started(&mut self, shared: &mut Shared) -> Result<()> {
        if self.link.state == State::Idle {
            self.wire_up(shared);
        }
        match self.is_closing {
            true => Err(Error::Closed),
            false => self.link.ensure_alive(),
        }
    }

    /// Tells the wire-up where the peer is, and which of the two workers' connections this is.
    pub(crate) fn locate(
        &mut self,
        mut address: WorkerAddress,
        ordinal: u32,
        shared: &Shared,
    ) -> Result<(), SetupError> {
        // A compact address need not hold the path by which a worker reaches itself.
        if address.worker == shared.address.worker {
            address = shared.address.clone();
        }
        let candidates = Candidates::new(address.clone(), shared);
        let mut candidates = candidates.map_err(|error| cannot_connect(&address, &error))?;
        match &mut self.wireup {
            Some(wireup) => {
                candidates.failures = std::mem::take(&mut wireup.candidates.failures);
                wireup.candidates = candidates;
            }
            none => *none = Some(Box::new(Wireup::new(candidates, ordinal))),
        }
        Ok(())
    }

    /// Whether its peer is known to be elsewhere than at `address`, although both have one worker id. A
    /// stranger may state any id.
    pub(crate) fn contradicts(&self, address: &WorkerAddress) -> bool {
        (self.address())
            .is_some_and(|known| known.is_full() && address.is_full() && known != address)
    }

    /// Whether its wire-up was put off, and nothing has started it since.
    pub(crate) fn is_unused(&self) -> bool {
        self.link.state == State::Idle && self.wireup.is_some()
    }

    /// Whether nothing has come from a peer that was greeted. One that has answered has a path, and
    /// from then on may be as slow as it likes.
    pub(crate) fn is_unanswered(&self) -> bool {
        let is_silent = self.wireup.as_ref().is_some_and(|it| it.limits.is_none());
        self.is_wiring() && is_silent
    }

    /// Whether its wire-up has started, and its lane is not proved yet.
    pub(crate) fn is_wiring(&self) -> bool {
        matches!(self.link.state, State::Wiring | State::Open) && !self.link.is_established()
    }

    /// Whether it has greeted a live peer on this host, and nothing with its wire id has come back.
    /// That holds even if it has ended.
    pub(crate) fn is_unmet(&self) -> bool {
        (self.wireup.as_ref()).is_some_and(|it| it.is_unmet(&self.link))
    }

    /// Whether it has ended, and waits for the next connection to take it over.
    pub(crate) fn is_withdrawn(&self) -> bool {
        self.is_unmet()
            && self
                .wireup
                .as_ref()
                .is_some_and(|it| it.meeting.is_withdrawn)
    }

    /// Withdraws a connection that is about to end, if nothing but its `Hello` has passed.
    pub(crate) fn try_to_withdraw(&mut self) {
        let is_unused = self.is_unmet() && self.holds.by_us() && !self.link.has_sent();
        if let Some(wireup) = &mut self.wireup {
            wireup.meeting.is_withdrawn = is_unused && wireup.limits.is_none();
        }
    }

    /// Goes on where `withdrawn` has stopped, so that the peer sees no change.
    pub(crate) fn take_over(&mut self, withdrawn: &mut Self) {
        self.link = Link::new(self.peer(), withdrawn.link.own_id);
        (withdrawn.link.remote_id().into_iter()).for_each(|id| self.link.learn_remote_id(id));
        let mut wireup = withdrawn.wireup.take().expect("it has greeted");
        wireup.meeting.is_withdrawn = false;
        let lane = wireup.trial.as_ref().expect("it is unmet");
        lane.endpoint.set_user_data(self.peer().to_bits());
        self.wireup = Some(wireup);
    }

    /// Tells a peer that has answered without an endpoint that this side has none either.
    pub(crate) fn send_withdrawal(&mut self, to: WireId, shared: &mut Shared) {
        self.link.learn_remote_id(to);
        let lane = self.wireup.as_ref().and_then(|it| it.trial.as_ref());
        let packet = wire::Abort::new(self.link.own_id, AbortReason::Withdrawn);
        (shared.deferred).abort(lane.expect("it is unmet").share(), to, packet);
    }

    /// Tells a peer that may have ended its side that this one now has an endpoint.
    pub(crate) fn repeat_hello(&mut self, shared: &mut Shared) {
        if let (State::Wiring, Some(wireup)) = (self.link.state, &mut self.wireup) {
            wireup.repeat_hello();
            self.wire_up(shared);
        }
    }

    /// Whether it failed before it could answer a peer that may still send early packets.
    pub(crate) fn strands_peer(&self, cause: Error) -> bool {
        let is_ours = !matches!(
            cause,
            Error::Closed | Error::PeerClosed | Error::ConnectionReset
        );
        let link = &self.link;
        is_ours && link.alias.is_some() && link.inbound().is_some() && link.main().is_none()
    }

    /// Makes a new connection one that has ended, and only takes the packets that come on `resource`.
    pub(crate) fn receive_only(&mut self, resource: ResourceId) {
        self.link.end(Error::ConnectionReset);
        self.link.expect_on(resource);
    }

    /// Whether it is established, and has met a peer on this host that waits for that.
    pub(crate) fn may_close(&self) -> bool {
        let has_answered = self
            .wireup
            .as_ref()
            .is_none_or(|it| it.meeting.has_answered);
        self.link.is_established() && (has_answered || self.link.alias.is_none())
    }

    /// Whether the next connection to the same peer must wait for it.
    pub(crate) fn holds_back_next(&self) -> bool {
        let is_due = (self.wireup.as_ref()).is_some_and(|it| it.meeting.owes_greeting());
        self.is_unmet() || (self.is_wiring() && (self.is_held_back || is_due))
    }

    /// Notes that a `Hello` or an `Abort` with its wire id has come from the connection `from`.
    pub(crate) fn meet(&mut self, from: WireId, shared: &mut Shared) {
        if let Some(wireup) = &mut self.wireup
            && wireup.meeting.meet()
            && let State::Ended(_) = self.link.state
        {
            if let Some(lane) = wireup.trial.take() {
                let refusal = wire::Abort::new(self.link.own_id, AbortReason::Refused);
                shared.deferred.abort(lane, from, refusal);
            }
            self.wake(shared);
        }
    }

    fn refuse_if_unanswered(&mut self, shared: &mut Shared) {
        if let Some(wireup) = &mut self.wireup {
            wireup.refuse_if_unanswered(&self.link, shared);
        }
    }

    /// Does whatever the wire-up can do now.
    #[cold]
    pub(crate) fn wire_up(&mut self, shared: &mut Shared) {
        let (Some(wireup), Ok(()), None) =
            (&mut self.wireup, self.link.ensure_alive(), &self.link.rails)
        else {
            return;
        };
        if self.link.state == State::Idle {
            self.link.state = State::Wiring;
            shared.deferred.await_answer(self.link.peer);
        }
        let advanced = match self.is_held_back {
            true => Ok(true),
            false => wireup.advance(&self.link, self.holds.ours(), shared),
        };
        match advanced {
            Ok(false) if self.is_in_use => self.open_early(shared),
            Ok(false) => {}
            Ok(true) => shared.deferred.retry_hello(self.peer()),
            Err(error) => {
                self.failure = Some(cannot_connect(&wireup.candidates.address, &error));
                self.drain(error.kind(), shared);
            }
        }
    }

    #[cold]
    fn open_early(&mut self, shared: &mut Shared) {
        // A peer that was told of a withdrawal may be closing its side.
        let is_in_doubt = self.link.remote_id().is_some() && self.is_unanswered();
        let may_open = self.link.state == State::Wiring && !(is_in_doubt && self.holds.by_us());
        let wireup = self.wireup.as_mut().filter(|_| may_open);
        if let Some((main, alias)) = wireup.and_then(|it| it.take_sure_lane(shared)) {
            self.open(main, alias, wire::Limits::LEAST, shared);
            self.wake(shared);
        }
    }

    /// Takes a `Hello` of this connection's peer. An error ends the connection.
    pub(crate) fn on_hello(
        &mut self,
        hello: Hello<'_>,
        resource: ResourceId,
        shared: &mut Shared,
    ) -> Result<(), SetupError> {
        self.link.learn_remote_id(hello.from);
        self.is_held_back = false;
        // The hold in a first `Hello` is gone if that connection was withdrawn and taken over.
        let is_latest = (self.wireup.as_ref()).is_some_and(|it| hello.attempt >= it.heard);
        if hello.alias.is_some() && self.is_wiring() && is_latest {
            self.holds.forget_peer();
        }
        self.holds.hear(hello.holds);
        if self.link.ensure_alive().is_err() {
            self.turn_down(resource, shared);
            return Ok(());
        }
        if self.link.rails.is_some() {
            return Ok(());
        }
        if !self.address().is_some_and(WorkerAddress::is_full) {
            let located = self.locate(hello.address.clone(), hello.ordinal, shared);
            if let (Err(error), Some(_)) = (&located, hello.alias) {
                self.failure = Some(error.clone());
                self.drain(error.kind(), shared);
                self.turn_down(resource, shared);
                return Ok(());
            }
            located?;
        }
        let was_established = self.link.is_established();
        let wireup = self.wireup.as_mut().expect("just located");
        let proved = wireup.learn(&hello, resource, &mut self.link, shared);
        let has_rails = proved.is_some() && wireup.has_rails(shared);
        if let Some(main) = proved {
            let fallback = wireup.candidates.fallback_to(main.ends.local).cloned();
            self.open(main, hello.from, hello.limits, shared);
            if let Some(error) = fallback {
                shared.counters.fallbacks += 1;
                shared.warn(format_args!(
                    "taking a slower path to {}: {error}",
                    self.name()
                ));
                if shared.is_strict() {
                    let error =
                        SetupError::new(Error::Unsupported, "STRICT=y forbids slower paths");
                    return Err(cannot_connect(&hello.address, &error));
                }
            }
        } else if self.link.is_early() && wireup.is_proved_by(&hello) {
            self.link.address_to(hello.from);
            self.sending.widen(hello.limits);
            self.obey(hello.limits, self.link.lane(LaneId::MAIN).ends, shared);
        }
        if let Some(wireup) = self.wireup.as_mut().filter(|_| has_rails) {
            // If this last `Hello` does not leave, the rails' first probe does its job.
            let _ = wireup.advance(&self.link, self.holds.ours(), shared);
            self.open_rails(shared);
        } else if !was_established && self.link.is_established() {
            self.log_opening(shared);
        }
        self.wire_up(shared);
        Ok(())
    }

    /// Hands the wire-up's lanes to rails, before any packet is sent.
    fn open_rails(&mut self, shared: &mut Shared) {
        let (Some(wireup), Some(to)) = (&mut self.wireup, self.link.remote_id()) else {
            return;
        };
        let limits = wireup.limits.expect("the peer has answered");
        let best = wireup.open_rails(&mut self.link, to, shared);
        self.sending.open(limits);
        self.obey(limits, best, shared);
        self.log_opening(shared);
        self.is_in_use = true;
        self.wake(shared);
    }

    /// Takes a packet of the rails. Gives the packet inside it, if that is the peer's next.
    pub(crate) fn on_rails_packet<'a>(
        &mut self,
        arrival: (Kind, ResourceId),
        body: &'a [u8],
        shared: &mut Shared,
    ) -> Result<Option<(Kind, &'a [u8])>> {
        // The peer is open, so it has heard this side, and its last `Hello` was lost or is late.
        let may_open = |it: &Wireup| it.limits.is_some() && it.candidates.count_rails(shared) > 0;
        if self.link.state == State::Wiring && self.wireup.as_deref().is_some_and(may_open) {
            self.open_rails(shared);
        }
        match (&mut self.link.rails, &self.wireup) {
            (Some(rails), Some(wireup)) => rails.receive(arrival, body, &wireup.candidates, shared),
            _ => Ok(None),
        }
    }

    /// Has its rails do what they can now, after a tick if that `is_due`. Until it has them, a tick is its
    /// wire-up's.
    pub(crate) fn serve_rails(&mut self, is_due: bool, shared: &mut Shared) {
        let wireup = self
            .wireup
            .as_mut()
            .filter(|_| is_due && self.link.state == State::Wiring);
        if wireup.is_some_and(|it| it.tick(self.link.peer, shared)) {
            self.wire_up(shared);
        }
        if let (Some(rails), Some(wireup), State::Open) =
            (&mut self.link.rails, &self.wireup, self.link.state)
        {
            let ticked = if is_due { rails.tick() } else { Ok(()) };
            if let Err(cause) = ticked.and_then(|()| rails.serve(&wireup.candidates, shared)) {
                self.drain(cause, shared);
            }
        }
    }

    /// How many packets of emulated accesses it has sent.
    pub(crate) fn emulated(&self) -> u64 {
        self.order.emulated + self.link.rails.as_ref().map_or(0, |it| it.replayed())
    }

    /// Refuses a `Hello` that came on `resource`. While it drains, it still takes the early packets.
    fn turn_down(&mut self, resource: ResourceId, shared: &mut Shared) {
        if let State::Draining(_) = self.link.state {
            self.link.expect_on(resource);
        }
        self.refuse_if_unanswered(shared);
    }

    /// Packets will carry `to`.
    fn open(&mut self, main: Lane, to: WireId, limits: wire::Limits, shared: &Shared) {
        let ends = main.ends;
        let max_packet = shared.resource(ends.local).md.attributes().am.max_bcopy;
        self.link.open(main, max_packet);
        self.link.address_to(to);
        self.sending.open(limits);
        self.obey(limits, ends, shared);
        self.is_in_use = true;
    }

    fn obey(&mut self, limits: wire::Limits, main: Ends, shared: &Shared) {
        self.thresholds = Thresholds::new(limits, main.local, shared);
        self.set_closing(self.is_closing);
    }

    /// Takes an `Abort` with this connection's wire id. One that a listener made `is_unique`: no
    /// other can take its place.
    pub(crate) fn on_abort(&mut self, abort: wire::Abort, is_unique: bool, shared: &mut Shared) {
        let from = WireId::from_bits(abort.from.get());
        let is_untried = self.link.state == State::Wiring && !self.link.has_received();
        // Neither side can start over once early packets have passed.
        let is_committed = self.is_wiring() && (self.link.is_early() || self.link.peer_was_early);
        if let Some(from) = from {
            self.meet(from, shared);
            self.link.learn_remote_id(from);
        }
        if self.link.remote_id() != from {
            return shared.counters.dropped += 1;
        }
        let hang_up = match abort.reason() {
            AbortReason::Withdrawn => return self.on_withdrawal(shared),
            // Only the word that the goodbye has arrived was missing.
            AbortReason::Closed if self.holds.has_said_goodbye() => {
                return self.drain(Error::Closed, shared);
            }
            AbortReason::Closed => Some(Error::PeerClosed),
            AbortReason::Unknown => Some(Error::ConnectionReset),
            AbortReason::Ended | AbortReason::Refused => None,
        };
        // The peer's last packets may be on another rail.
        if let (Some(cause), Some(rails)) = (hang_up, &mut self.link.rails) {
            return rails.set.note_hang_up(cause);
        }
        self.refuse_if_unanswered(shared);
        if abort.reason() == AbortReason::Ended || is_committed || (is_unique && is_untried) {
            self.drain(Error::ConnectionReset, shared);
        } else if is_untried {
            self.on_refusal(shared);
        }
    }

    /// Agrees by refusing, unless this side has an endpoint: its `Hello` then keeps the connection.
    fn on_withdrawal(&mut self, shared: &mut Shared) {
        if let (Some(wireup), false) = (&mut self.wireup, self.holds.was_ever_owned()) {
            wireup.meeting.has_answered = false;
            self.refuse_if_unanswered(shared);
            self.drain(Error::Closed, shared);
        }
    }

    /// The `Hello` that this side has answered was that of a connection which has ended since, or has
    /// met another. Nothing else has passed either way, so an endpoint can start over.
    fn on_refusal(&mut self, shared: &mut Shared) {
        if !self.holds.was_ever_owned() {
            return self.drain(Error::Closed, shared);
        }
        let id = WireId::random(self.peer().index());
        if let Ok(id) = id
            && let Some(wireup) = self.wireup.take_if(|it| it.restarts_left > 0)
        {
            self.link = Link::new(self.peer(), id);
            self.wireup = Some(Box::new(wireup.restart()));
            self.holds.forget_peer();
            self.wire_up(shared);
        } else {
            self.drain(Error::ConnectionReset, shared);
        }
    }

    /// Handles the end of any of its transport endpoints.
    pub(crate) fn on_lane_ended(
        &mut self,
        endpoint: &uct::EndpointRef,
        cause: Error,
        shared: &mut Shared,
    ) {
        if let Some(rails) = &mut self.link.rails
            && let Some(id) = rails.set.table.rail_of(endpoint)
        {
            rails.set.fail(id, cause);
            self.serve_rails(false, shared);
            self.wake(shared);
        } else if self.link.lanes().any(|(_, it)| it.endpoint == *endpoint) {
            self.drain(cause, shared);
        } else if let (State::Wiring, Some(wireup)) = (self.link.state, &mut self.wireup)
            && wireup.on_lane_ended(endpoint, cause)
        {
            self.wire_up(shared);
        } else if let State::Ended(_) = self.link.state {
            self.wake(shared);
        }
    }

    /// Stops sending. The engine ends the connection once what the peer had sent has been read.
    #[cold]
    pub(crate) fn drain(&mut self, mut cause: Error, shared: &mut Shared) {
        if self.link.ensure_alive().is_ok() {
            let is_gone = matches!(
                cause,
                Error::Unreachable | Error::ConnectionReset | Error::TimedOut
            );
            // A peer that closes tells only those that it has met.
            if is_gone && shared.receives_outlast_close && !self.is_in_use {
                let name = self.name();
                shared.warn(format_args!(
                    "a receive waits for a peer that has left, or is out of reach: {name}: {cause}"
                ));
                cause = Error::PeerClosed;
            }
            tracing::debug!("the connection to {} sends no more: {cause}", self.name());
            self.link.state = State::Draining(cause);
            self.thresholds.forbid_short();
            shared.deferred.drain(self.peer());
        }
    }

    /// Closes the lanes, and sees that the peer hears of it.
    pub(crate) fn end(&mut self, cause: Error, shared: &mut Shared) -> Option<UnsentAbort> {
        self.thresholds.forbid_short();
        let Some(wireup) = &mut self.wireup else {
            self.link.end(cause);
            return None;
        };
        wireup.end(&mut self.link, cause, shared)
    }

    /// Has the next progress call give the peer's operations a turn.
    pub(crate) fn wake(&mut self, shared: &mut Shared) {
        if !std::mem::replace(&mut self.is_woken, true) {
            shared.deferred.wake(self.peer());
        }
    }

    /// Leaves the packets behind the one that is being handled for the next progress call.
    #[inline(never)]
    pub(crate) fn pause_delivery(&self, shared: &Shared) {
        if let Some(Ok(iface)) = self.link.inbound().map(|it| shared.iface(it)) {
            iface.pause_delivery();
        }
    }

    /// Sends a small packet, now or ahead of everything that waits.
    #[inline]
    pub(crate) fn send_control<H: Header>(&mut self, header: H, shared: &mut Shared) {
        if self.link.send_control(header) {
            self.wake(shared);
        }
    }

    /// Notes that the peer has spent credit on `len` bytes. It fails if the peer had none.
    #[inline(always)]
    pub(crate) fn take_credit(&mut self, len: usize, shared: &mut Shared) -> Result<()> {
        match self.receiving.spend(len) {
            true => self.answer_spending(shared),
            false => Ok(()),
        }
    }

    #[cold]
    fn answer_spending(&mut self, shared: &mut Shared) -> Result<()> {
        if self.receiving.is_overdrawn(&shared.budget) {
            return Err(Error::Protocol);
        }
        self.review_credit(shared);
        Ok(())
    }

    /// Tells the peer what it may have by now, if that is news.
    pub(crate) fn review_credit(&mut self, shared: &mut Shared) {
        let was_throttled = self.receiving.is_throttled();
        if let Some(credit) = self.receiving.review(&shared.budget) {
            if self.receiving.is_throttled() && !was_throttled {
                shared.counters.throttled += 1;
                if shared.counters.throttled == 1 {
                    tracing::warn!(
                        "{} bytes of messages wait for receives, so the sends of {} now wait \
                         for theirs; if it needs them buffered, raise UNEXPECTED_BUDGET",
                        shared.budget.used(),
                        self.name()
                    );
                }
                shared.deferred.throttle(self.peer());
            }
            self.send_control(credit, shared);
        }
    }

    /// Notes that a message of the peer's no longer waits.
    pub(crate) fn discharge(&mut self, charge: Charge, shared: &mut Shared) {
        shared.budget.remove(charge.cost);
        if self.receiving.discharge(charge) {
            self.review_credit(shared);
        }
    }
}
