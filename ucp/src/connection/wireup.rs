//! Connecting two workers.
//!
//! Both sides run the same steps, whoever starts. Each picks its best candidate and sends `Hello` on
//! it as a numbered *attempt*; the lane is good once the peer's `Hello` has echoed that number. No
//! other packet leaves before then, so moving on to the next candidate loses and reorders nothing.
//!
//! A lane within the host that has connected at once needs no such proof. An operation then opens the
//! connection *early*, and its packets carry an alias, which `Hello` has announced, for the wire id
//! that is not known yet.
//!
//! While there is no such lane to try, because the peer's address is only compact or because the
//! best candidate is a pair of endpoints that are not connected yet, `Hello` takes an *auxiliary*
//! lane, which is any that reaches the peer.

use ucrux_uct::{self as uct, Capabilities, EndpointState, Error, SetupError};

use super::{
    abort::{UnsentAbort, send_abort},
    link::{Lane, Link, State},
    meeting::Meeting,
    pairs::Pairs,
    rails::{RailSet, Rails, plan::plan},
    select::{Candidates, Ends},
    silence::Silence,
};
use crate::{
    PeerId,
    context::ResourceId,
    engine::{Shared, aborts::Retry},
    wire::{Abort, AbortReason, Hello, Limits, WireId},
};

/// How often a wire-up starts over, so that a peer which refuses every one is not tried for ever.
const MAX_RESTARTS: u8 = 16;

pub(crate) struct Wireup {
    pub(crate) candidates: Candidates,
    /// Which of the two workers' connections this is.
    pub(crate) ordinal: u32,
    pub(super) trial: Option<Lane>,
    pub(super) meeting: Meeting,
    auxiliary: Option<Lane>,
    pairs: Pairs,
    attempt: u32,
    /// The peer's last attempt.
    pub(super) heard: u32,
    /// Whether our state has changed since it was last sent.
    owes_hello: bool,
    /// The peer's, once it has answered.
    pub(super) limits: Option<Limits>,
    /// As in the peer's `Hello`, which has more once that knows this side's full address.
    peers_rails: u32,
    pub(super) restarts_left: u8,
    /// Present if another device may reach the peer.
    silence: Option<Silence>,
}

/// A lane that the wire-up hands over.
pub(super) struct WiredLane {
    pub(super) lane: Lane,
    /// False for half of a pair, until the other half is known to be connected.
    pub(super) is_usable: bool,
}

/// A step that failed, and the resource to give up for that, if another may do.
type Failure = (Option<ResourceId>, SetupError);

/// Why `endpoint` has failed with `cause`.
fn explain(endpoint: &uct::EndpointRef, cause: Error) -> SetupError {
    SetupError::new(
        cause,
        endpoint.explain().unwrap_or_else(|| match cause {
            Error::Unreachable => {
                "nothing answers at its address; it has exited, or a link is down".into()
            }
            _ => cause.to_string(),
        }),
    )
}

impl Wireup {
    pub(super) fn new(candidates: Candidates, ordinal: u32) -> Self {
        Self {
            candidates,
            ordinal,
            trial: None,
            meeting: Meeting::default(),
            auxiliary: None,
            pairs: Pairs::default(),
            attempt: 0,
            heard: 0,
            owes_hello: true,
            limits: None,
            peers_rails: 0,
            restarts_left: MAX_RESTARTS,
            silence: None,
        }
    }

    pub(super) fn restart(self) -> Self {
        Self {
            restarts_left: self.restarts_left - 1,
            ..Self::new(self.candidates, self.ordinal)
        }
    }

    /// Has the next `Hello` go out before any early packet, if the peer's has come.
    pub(super) fn repeat_hello(&mut self) {
        self.owes_hello |= self.meeting.alias.is_some() && self.limits.is_some();
    }

    /// Does whatever can be done now. Returns whether a `Hello` found no room.
    pub(super) fn advance(
        &mut self,
        link: &Link,
        holds: u32,
        shared: &Shared,
    ) -> Result<bool, SetupError> {
        let is_wiring = link.state == State::Wiring;
        if is_wiring && self.candidates.count_rails(shared) > 1 && !shared.is_strict() {
            let new = || Silence::new(shared.deferred.ticks.request());
            self.silence.get_or_insert_with(new).ask_for_tick(link.peer);
        }
        loop {
            let chosen = match is_wiring && self.trial.is_none() {
                true => self.choose_lane(link, shared),
                false => Ok(()),
            };
            match chosen.and_then(|()| self.send_hello(link, holds, shared)) {
                Ok(()) => return Ok(self.owes_hello),
                Err((Some(local), error)) if is_wiring => self.give_up(local, error),
                Err((_, error)) => return Err(error),
            }
        }
    }

    /// Lets a tick pass, and tells whether that has given up a silent link.
    pub(super) fn tick(&mut self, peer: PeerId, shared: &Shared) -> bool {
        let Some(silence) = &mut self.silence else {
            return false;
        };
        let lane = self.trial.as_ref().or(self.auxiliary.as_ref());
        let is_silent = silence.tick(lane.map(|it| &it.endpoint), peer);
        let Some(lane) = lane.filter(|_| is_silent) else {
            return false;
        };
        let (local, why) = (lane.ends.local, lane.endpoint.explain());
        let error = SetupError::new(
            Error::TimedOut,
            why.as_deref().unwrap_or("its link is silent"),
        );
        let mut passes = self.candidates.pass_over(local, &error, shared);
        // If all were silent, it goes round again. A pair cannot be used twice, though, so the last stays.
        if !passes && lane.is_owned() && silence.next_round() {
            self.candidates.restore_passed_over();
            passes = self.candidates.pass_over(local, &error, shared);
        }
        if !passes {
            return false;
        }
        // Otherwise the worker's close would wait out the link for that `Hello`.
        for lane in [self.trial.take(), self.auxiliary.take()]
            .into_iter()
            .flatten()
        {
            lane.endpoint.set_lingering(false);
            let _ = lane.endpoint.cancel(None);
            self.pairs.fail(&lane.endpoint);
        }
        self.owes_hello = true;
        true
    }

    fn give_up(&mut self, local: ResourceId, error: SetupError) {
        tracing::debug!("a path to {} has failed: {error}", self.candidates.address);
        if (self.trial.take_if(|lane| lane.ends.local == local)).is_some() {
            self.meeting.give_up();
        }
        self.auxiliary.take_if(|lane| lane.ends.local == local);
        if self.candidates.remaining().any(|it| it.ends.local == local) {
            self.candidates.fail(local, error);
        }
        self.owes_hello = true;
    }

    /// Sees that there is a lane for `Hello`.
    fn choose_lane(&mut self, link: &Link, shared: &Shared) -> Result<(), Failure> {
        let candidates = &self.candidates;
        let exhausted = || (None, candidates.unreachable(shared));
        let allowed = candidates.remaining().filter(|it| it.is_allowed);
        let mut ways = allowed.map(|it| it.ends);
        match ways.find(|it| shared.resource(it.local).carries_messages()) {
            None if candidates.address.is_full() => return Err(exhausted()),
            None => {}
            Some(best) => {
                let trial = match shared.resource(best.local).introduces() {
                    true => candidates.connect(best, link.peer, shared).map(Some),
                    false => self.pairs.lane(best, link.peer, shared),
                };
                self.trial = trial.map_err(|error| (Some(best.local), error))?;
            }
        }
        if let Some(trial) = &self.trial {
            tracing::debug!(
                "trying {} to {}",
                shared.resource(trial.ends.local),
                candidates.address
            );
            if !(shared.resource(trial.ends.local)).has(Capabilities::INTER_HOST) {
                self.meeting.begin().map_err(|error| (None, error))?;
            }
            (self.attempt, self.owes_hello) = (self.attempt + 1, true);
        } else if self.auxiliary.is_none() {
            let ends = candidates.introducer(shared).ok_or_else(exhausted)?;
            let lane = candidates.connect(ends, link.peer, shared);
            self.auxiliary = Some(lane.map_err(|error| (Some(ends.local), error))?);
        }
        Ok(())
    }

    fn send_hello(&mut self, link: &Link, holds: u32, shared: &Shared) -> Result<(), Failure> {
        self.owes_hello |= std::mem::take(&mut self.pairs.have_changed);
        if !self.owes_hello {
            return Ok(());
        }
        let (lane, attempt) = match link.main().or(self.trial.as_ref()) {
            Some(lane) => (lane, self.attempt),
            None => (self.auxiliary.as_ref().expect("a lane was chosen"), 0),
        };
        let hello = Hello {
            ordinal: self.ordinal,
            to: link.remote_id(),
            from: link.own_id,
            alias: self.meeting.alias,
            attempt,
            heard: self.heard,
            holds,
            limits: shared.limits(),
            rails: self.candidates.count_rails(shared),
            address: shared.address.clone(),
            pairs: self.pairs.states(),
        };
        let bytes = hello.to_bytes();
        let (head, rest) = bytes.split_at(size_of::<u64>());
        match lane.endpoint.am_copy(Hello::ID, head, rest) {
            Ok(()) => self.owes_hello = false,
            Err(Error::NoResource) => return Ok(()),
            Err(error) => return Err((Some(lane.ends.local), explain(&lane.endpoint, error))),
        }
        self.meeting.note_hello(link.remote_id().is_some());
        Ok(())
    }

    /// Gives the trial lane and the alias, if that lane needs no proof.
    pub(super) fn take_sure_lane(&mut self, shared: &Shared) -> Option<(Lane, WireId)> {
        let alias = (self.meeting.alias)
            .filter(|_| !self.owes_hello && self.candidates.failures.is_empty())?;
        let main = self.trial.take_if(|lane| {
            shared.resource(lane.ends.local).introduces()
                && lane.endpoint.state() == EndpointState::Connected
        })?;
        self.auxiliary = None;
        Some((main, alias))
    }

    /// Whether `hello` proves the lane of the last attempt.
    pub(super) fn is_proved_by(&self, hello: &Hello<'_>) -> bool {
        hello.heard == self.attempt
    }

    /// Takes a `Hello` that arrived on `resource`. Gives the trial lane, if that is now proved.
    pub(super) fn learn(
        &mut self,
        hello: &Hello<'_>,
        resource: ResourceId,
        link: &mut Link,
        shared: &Shared,
    ) -> Option<Lane> {
        if hello.attempt > self.heard {
            (self.heard, self.owes_hello) = (hello.attempt, true);
            link.expect_on(resource);
        }
        self.owes_hello |= self.limits.is_none();
        self.limits.get_or_insert(hello.limits);
        self.peers_rails = self.peers_rails.max(hello.rails);
        for pair in &hello.pairs {
            if let Err(error) = self.pairs.learn(pair, link.peer, shared) {
                self.give_up(pair.receiver, error);
            }
        }
        let is_proved = self.is_proved_by(hello);
        let main = self.trial.take_if(|_| is_proved);
        main.inspect(|_| self.auxiliary = None)
    }

    /// Gives up the way that `endpoint` was for, and tells whether it was one of the wire-up's.
    pub(super) fn on_lane_ended(&mut self, endpoint: &uct::EndpointRef, cause: Error) -> bool {
        let mut lanes = self.trial.iter().chain(&self.auxiliary);
        let own = lanes.find(|it| it.endpoint == *endpoint);
        let local = self.pairs.fail(endpoint).or(own.map(|it| it.ends.local));
        local
            .map(|it| self.give_up(it, explain(endpoint, cause)))
            .is_some()
    }

    /// Tells what it has tried, and what it is waiting for.
    pub(crate) fn describe(&self, link: &Link, shared: &Shared) -> impl Iterator<Item = String> {
        let lane = link
            .main()
            .or(self.trial.as_ref())
            .or(self.auxiliary.as_ref());
        let waiting = lane.map(|lane| {
            let silent = "the peer does not call progress, or has no path back";
            format!(
                "{}: {}",
                lane.name(shared),
                lane.endpoint.explain().as_deref().unwrap_or(silent)
            )
        });
        self.candidates.describe_failures(shared).chain(waiting)
    }

    /// Whether the connection has rails, once the peer has answered. Both sides decide alike.
    pub(super) fn has_rails(&self, shared: &Shared) -> bool {
        let counts = [self.candidates.count_rails(shared), self.peers_rails];
        counts.iter().all(|&it| it > 0) && counts.iter().any(|&it| it > 1)
    }

    /// Hands its lanes and the link's to rails, once the peer has answered. Gives the ends of the best.
    pub(super) fn open_rails(&mut self, link: &mut Link, to: WireId, shared: &Shared) -> Ends {
        let main = link.take_main();
        let proved = main.as_ref().map(|it| it.ends);
        let peer = (&self.candidates.address, self.peers_rails);
        let plan = plan(self.candidates.rails(shared), peer, proved, shared);
        let best = (proved.or(plan.first().map(|it| it.ends))).expect("it has rails");
        let set = RailSet::new((link, to), plan, self.take_lanes(main), proved, shared);
        link.open_on(Rails::new(set, shared));
        link.expect_on(best.local);
        link.address_to(to);
        best
    }

    /// Gives up its lanes and `main`.
    fn take_lanes(&mut self, main: Option<Lane>) -> Vec<WiredLane> {
        let own = [main, self.trial.take()]
            .into_iter()
            .flatten()
            .filter(Lane::is_owned);
        let lanes = own
            .map(|lane| WiredLane {
                lane,
                is_usable: true,
            })
            .chain(self.pairs.take_connected())
            .collect();
        self.disconnect();
        lanes
    }

    /// Whether it has greeted a live peer on this host, and nothing with its wire id has come back.
    pub(super) fn is_unmet(&self, link: &Link) -> bool {
        let lane = link.main().or(self.trial.as_ref());
        self.meeting.awaits_answer() && lane.is_some_and(|it| it.endpoint.state().is_alive())
    }

    /// Refuses a peer on this host that has greeted, and would otherwise never be met.
    pub(super) fn refuse_if_unanswered(&mut self, link: &Link, shared: &mut Shared) {
        let (Some(to), Some(_)) = (link.remote_id(), link.alias) else {
            return;
        };
        // The end of the connection cancels what its lane has in flight.
        let may_be_lost = link.main().is_some_and(|it| it.endpoint.in_flight() > 0);
        if !std::mem::replace(&mut self.meeting.has_answered, true) || may_be_lost {
            let refusal = Abort::new(link.own_id, AbortReason::Refused);
            // On its own lane, the refusal follows all that was sent.
            match (link.main().or(self.trial.as_ref())).filter(|_| self.is_unmet(link)) {
                Some(lane) => shared.deferred.abort(lane.share(), to, refusal),
                None => drop(send_abort(
                    &self.candidates,
                    None,
                    (to, refusal, None),
                    shared,
                )),
            }
        }
    }

    /// Ends `link`. Unless the peer knows already, it is told on a new lane, since its own path may be
    /// fine. After a time-out, that waits until it can be reached again.
    pub(super) fn end(
        &mut self,
        link: &mut Link,
        cause: Error,
        shared: &mut Shared,
    ) -> Option<UnsentAbort> {
        use Error::{Closed, ConnectionReset, PeerClosed, TimedOut};
        let main = link.main().map(|lane| lane.ends);
        let only_way = main.filter(|_| link.rails.is_none());
        // While it is unmet, its lane tells whether the peer lives.
        let is_unmet = self.is_unmet(link) && !shared.is_closed;
        let early = is_unmet.then(|| link.take_main()).flatten();
        link.end(cause);
        let peer_knows = matches!(cause, Closed | PeerClosed | ConnectionReset);
        let is_silent = peer_knows || shared.is_closed || self.meeting.is_withdrawn;
        let to = link.remote_id().filter(|_| !is_silent);
        let packet = Abort::new(link.own_id, AbortReason::Ended);
        if is_unmet {
            let lane = early.or(self.trial.take()).expect("it has greeted");
            let lane = self.trial.insert(lane);
            if let Some(to) = to.filter(|_| cause != TimedOut) {
                shared.deferred.abort(lane.share(), to, packet);
            }
            return None;
        }
        let unsent = to.and_then(|to| {
            let retry = Retry::new(self.candidates.connectionless(only_way, shared), to, packet);
            if cause == TimedOut {
                shared.deferred.abort_later(retry?);
                return None;
            }
            send_abort(&self.candidates, main, (to, packet, retry), shared)
        });
        self.disconnect();
        unsent
    }

    /// Closes every endpoint, and keeps what explains the choice of path.
    fn disconnect(&mut self) {
        (self.trial, self.auxiliary, self.pairs, self.silence) = Default::default();
    }
}
