//! Connecting two workers.
//!
//! Both sides run the same steps, whoever starts. Each picks its best candidate and sends `Hello` on
//! it as a numbered *attempt*; the lane is good once the peer's `Hello` has echoed that number. No
//! other packet leaves before then, so moving on to the next candidate loses and reorders nothing.
//!
//! While there is no such lane to try, because the peer's address is only compact or because the
//! best candidate is a pair of endpoints that are not connected yet, `Hello` takes an *auxiliary*
//! lane, which is any that reaches the peer.
//!
//! When both sides connect at once, each takes the other's first `Hello` for its own connection's. If
//! one side has closed or aborted and connected again meanwhile, that may be the wrong connection.
//! The peer then refuses the answer, and the wire-up starts over under a new wire id.

use ucrux_uct::{self as uct, Error, SetupError};

use super::{
    link::{Lane, Link, State},
    pairs::Pairs,
    select::Candidates,
};
use crate::{
    context::ResourceId,
    engine::Shared,
    wire::{Hello, Limits},
};

/// How often a wire-up starts over, so that a peer which refuses every one is not tried for ever.
const MAX_RESTARTS: u8 = 16;

pub(crate) struct Wireup {
    pub(crate) candidates: Candidates,
    /// Which of the two workers' connections this is.
    pub(crate) ordinal: u32,
    trial: Option<Lane>,
    auxiliary: Option<Lane>,
    pairs: Pairs,
    attempt: u32,
    /// The peer's last attempt.
    heard: u32,
    /// Whether our state has changed since it was last sent.
    owes_hello: bool,
    /// The peer's, once it has answered.
    pub(super) limits: Option<Limits>,
    pub(super) restarts_left: u8,
}

/// A step that failed, and the resource to give up for that, if another may do.
type Failure = (Option<ResourceId>, SetupError);

impl Wireup {
    pub(super) fn new(candidates: Candidates, ordinal: u32) -> Self {
        Self {
            candidates,
            ordinal,
            trial: None,
            auxiliary: None,
            pairs: Pairs::default(),
            attempt: 0,
            heard: 0,
            owes_hello: true,
            limits: None,
            restarts_left: MAX_RESTARTS,
        }
    }

    pub(super) fn restart(self) -> Self {
        Self {
            restarts_left: self.restarts_left - 1,
            ..Self::new(self.candidates, self.ordinal)
        }
    }

    /// Does whatever can be done now. Returns whether a `Hello` found no room.
    pub(super) fn advance(
        &mut self,
        link: &Link,
        holds: u32,
        shared: &Shared,
    ) -> Result<bool, SetupError> {
        let is_wiring = link.state == State::Wiring;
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

    fn give_up(&mut self, local: ResourceId, error: SetupError) {
        tracing::debug!("a path to a peer failed: {error}");
        self.trial.take_if(|lane| lane.ends.local == local);
        self.auxiliary.take_if(|lane| lane.ends.local == local);
        if self.candidates.remaining().any(|it| it.ends.local == local) {
            self.candidates.failures.push((local, error));
        }
        self.owes_hello = true;
    }

    /// Sees that there is a lane for `Hello`.
    fn choose_lane(&mut self, link: &Link, shared: &Shared) -> Result<(), Failure> {
        let candidates = &self.candidates;
        let exhausted = || (None, candidates.unreachable(shared));
        let allowed = candidates.remaining().filter(|it| it.is_allowed);
        let mut carriers = allowed.map(|it| it.ends);
        match carriers.find(|it| shared.resource(it.local).carries_messages()) {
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
        if self.trial.is_some() {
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
            attempt,
            heard: self.heard,
            holds,
            limits: shared.limits(),
            address: shared.address.clone(),
            pairs: self.pairs.states(),
        };
        let bytes = hello.to_bytes();
        let (head, rest) = bytes.split_at(size_of::<u64>());
        match lane.endpoint.am_copy(Hello::ID, head, rest) {
            Ok(()) => self.owes_hello = false,
            Err(Error::NoResource) => {}
            Err(error) => return Err((Some(lane.ends.local), error.into())),
        }
        Ok(())
    }

    /// Takes a `Hello` that arrived on `resource`. Gives the main lane, if that is now proved.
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
        for pair in &hello.pairs {
            if let Err(error) = self.pairs.learn(pair, link.peer, shared) {
                self.give_up(pair.receiver, error);
            }
        }
        let main = self.trial.take_if(|_| hello.heard == self.attempt);
        main.inspect(|_| self.auxiliary = None)
    }

    /// Gives up the way that `endpoint` was for, and tells whether it was one of the wire-up's.
    pub(super) fn on_lane_ended(&mut self, endpoint: &uct::EndpointRef, cause: Error) -> bool {
        let mut lanes = self.trial.iter().chain(&self.auxiliary);
        let own = lanes.find(|it| it.endpoint == *endpoint);
        let local = self.pairs.fail(endpoint).or(own.map(|it| it.ends.local));
        local.map(|it| self.give_up(it, cause.into())).is_some()
    }

    /// Closes every endpoint, and keeps what explains the choice of path.
    pub(super) fn disconnect(&mut self) {
        (self.trial, self.auxiliary, self.pairs) = Default::default();
    }
}
