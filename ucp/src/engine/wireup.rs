//! Connecting two workers.
//!
//! Both sides run the same steps, whoever starts. Each picks its best candidate and sends `HELLO` on
//! it as a numbered *attempt*; the lane is good once the peer's `HELLO` has echoed that number. No
//! other packet leaves before then, so moving on to the next candidate loses and reorders nothing.
//!
//! While there is no such lane to try, because the peer's address is only compact or because the
//! best candidate is a pair of endpoints that are not connected yet, `HELLO` takes any *carrier*.

use std::time::Instant;

use ucrux_uct::{self as uct, Error, Result, SetupError};

use super::{
    Engine, Phase,
    flow::Inflow,
    hello::{Hello, Limits},
    lane::Lane,
    pair::Pair,
    select::Candidate,
};
use crate::{
    PeerId, WorkerAddress,
    wire::{self, Reader},
};

pub(super) struct Wireup {
    pub(super) address: WorkerAddress,
    candidates: Vec<Candidate>,
    /// Our resources that reached the peer in theory only.
    pub(super) failures: Vec<(usize, SetupError)>,
    pub(super) fell_back: bool,
    trial: Option<Lane>,
    carrier: Option<Lane>,
    pub(super) pairs: Vec<Pair>,
    attempt: u64,
    heard: u64,
    /// Whether our state has changed since it was last sent.
    pub(super) owes_hello: bool,
    /// The peer's, once it has answered.
    pub(super) limits: Option<Limits>,
    is_started: bool,
}

impl Wireup {
    /// The candidates that have not failed, best first.
    pub(super) fn remaining(&self) -> impl Iterator<Item = Candidate> {
        let has_failed = |it: &Candidate| self.failures.iter().any(|(local, _)| *local == it.local);
        self.candidates
            .iter()
            .copied()
            .filter(move |it| !has_failed(it))
    }

    /// Closes every endpoint, and keeps what explains the choice of path.
    pub(super) fn disconnect(&mut self) {
        (self.trial, self.carrier) = (None, None);
        self.pairs.clear();
    }

    pub(super) fn give_up(&mut self, local: usize, error: SetupError) {
        tracing::debug!("a path to a peer failed: {error}");
        self.trial.take_if(|lane| lane.local == local);
        self.carrier.take_if(|lane| lane.local == local);
        if self.remaining().any(|it| it.local == local) {
            self.failures.push((local, error));
        }
        self.owes_hello = true;
    }
}

impl Engine {
    /// The peer at `address`, which an endpoint now owns.
    pub(crate) fn connect(
        &mut self,
        address: &WorkerAddress,
        lazily: bool,
    ) -> Result<PeerId, SetupError> {
        let known = self.by_worker.get(&address.worker).map(|id| id.index());
        let index = match known.filter(|&index| !self.peers[index].closing) {
            Some(index) => index,
            None => {
                let index = self.add_peer()?;
                if let Err(error) = self.locate(index, address.clone()) {
                    self.peers.remove(index);
                    return Err(error);
                }
                self.by_worker.insert(address.worker, self.peers[index].id);
                index
            }
        };
        self.peers[index].owners += 1;
        if address.worker != self.address.worker {
            self.hold(index);
        }
        if !lazily && self.peers[index].phase == Phase::Idle {
            self.wire_up(index);
        }
        Ok(self.peers[index].id)
    }

    pub(super) fn add_peer(&mut self) -> Result<usize> {
        if self.closed {
            return Err(Error::Closed);
        }
        let index = self.peers.add()?;
        let peer = &mut self.peers[index];
        peer.use_device_rdma = self.use_device_rdma;
        peer.inflow = Inflow::new(self.context.0.settings.eager_window.0);
        Ok(index)
    }

    /// Tells a peer's wire-up where the peer is.
    pub(super) fn locate(
        &mut self,
        index: usize,
        address: WorkerAddress,
    ) -> Result<(), SetupError> {
        // A compact address need not hold the path by which a worker reaches itself.
        let address = if address.worker == self.address.worker {
            self.address.clone()
        } else {
            address
        };
        let candidates = self.candidates(&address);
        if !candidates
            .iter()
            .any(|it| self.resource(it.local).introduces())
        {
            return Err(self.unreachable(&address));
        }
        match &mut self.peers[index].wireup {
            Some(wireup) => (wireup.address, wireup.candidates) = (address, candidates),
            none => {
                *none = Some(Box::new(Wireup {
                    address,
                    candidates,
                    failures: Vec::new(),
                    fell_back: false,
                    trial: None,
                    carrier: None,
                    pairs: Vec::new(),
                    attempt: 0,
                    heard: 0,
                    owes_hello: true,
                    limits: None,
                    is_started: false,
                }));
            }
        }
        Ok(())
    }

    pub(super) fn wireup(&mut self, index: usize) -> &mut Wireup {
        self.peers[index]
            .wireup
            .as_mut()
            .expect("the peer was located")
    }

    /// When a peer that is greeted now must have answered.
    pub(super) fn answer_deadline(&self) -> Option<Instant> {
        Instant::now().checked_add(self.context.0.settings.connect_timeout.value()?)
    }

    /// Whether nothing has come from a peer that was greeted. One that has answered has a path, and
    /// from then on may be as slow as it likes.
    pub(super) fn is_silent(&self, index: usize) -> bool {
        let peer = &self.peers[index];
        peer.phase == Phase::Wiring && peer.wireup.as_ref().is_some_and(|it| it.limits.is_none())
    }

    /// Does whatever the peer's wire-up can do now.
    #[cold]
    pub(super) fn wire_up(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if peer.phase == Phase::Idle {
            peer.phase = Phase::Wiring;
        }
        if let (id, Some(wireup)) = (peer.id, &mut peer.wireup)
            && !std::mem::replace(&mut wireup.is_started, true)
            && let Some(deadline) = self.answer_deadline()
        {
            self.chores.await_answer(id, deadline);
        }
        while self.peers[index].wireup.is_some() && self.peers[index].ensure_alive().is_ok() {
            let outcome = match self.peers[index].phase {
                Phase::Wiring => self
                    .choose_lane(index)
                    .and_then(|()| self.send_hello(index)),
                _ => self.send_hello(index),
            };
            match outcome {
                Ok(()) => return,
                Err((Some(local), error)) if self.peers[index].phase == Phase::Wiring => {
                    self.wireup(index).give_up(local, error);
                }
                Err((_, error)) => {
                    tracing::debug!("cannot connect to a peer: {error}");
                    return self.drain(index, error.kind());
                }
            }
        }
    }

    /// Sees that there is a lane for `HELLO`. An error names the resource to give up, if any is left.
    fn choose_lane(&mut self, index: usize) -> Result<(), (Option<usize>, SetupError)> {
        let wireup = self.peers[index]
            .wireup
            .as_deref()
            .expect("the peer was located");
        if wireup.trial.is_some() {
            return Ok(());
        }
        let exhausted = || {
            let last = wireup.failures.last().map(|(_, error)| error.clone());
            (
                None,
                last.unwrap_or_else(|| self.unreachable(&wireup.address)),
            )
        };
        let best = wireup
            .remaining()
            .find(|it| it.is_allowed && self.resource(it.local).carries_messages());
        let carrier = wireup
            .remaining()
            .find(|it| self.resource(it.local).introduces());
        let carrier = carrier.ok_or_else(exhausted);
        let trial = match best {
            None if wireup.address.is_full() => return Err(exhausted()),
            None => None,
            Some(way) if self.resource(way.local).introduces() => {
                Some(self.connect_lane(index, way))
            }
            Some(way) => self.paired_lane(index, way.ends()).transpose(),
        };
        if let (Some(trial), Some(way)) = (trial, best) {
            let wireup = self.wireup(index);
            wireup.trial = Some(trial.map_err(|error| (Some(way.local), error))?);
            (wireup.attempt, wireup.owes_hello) = (wireup.attempt + 1, true);
        } else if self.wireup(index).carrier.is_none() {
            let way = carrier?;
            let lane = self
                .connect_lane(index, way)
                .map_err(|error| (Some(way.local), error))?;
            self.wireup(index).carrier = Some(lane);
        }
        Ok(())
    }

    fn send_hello(&mut self, index: usize) -> Result<(), (Option<usize>, SetupError)> {
        let peer = &mut self.peers[index];
        let wireup = peer.wireup.as_deref_mut().expect("the peer was located");
        if !wireup.owes_hello {
            return Ok(());
        }
        let (lane, attempt) = match (
            peer.lanes.first().or(wireup.trial.as_ref()),
            &wireup.carrier,
        ) {
            (Some(lane), _) => (lane, wireup.attempt),
            (None, carrier) => (carrier.as_ref().expect("a lane was chosen"), 0),
        };
        let settings = &self.context.0.settings;
        let hello = Hello {
            wire_id: peer.wire_id,
            attempt,
            heard: wireup.heard,
            holds: peer.holds.ours,
            limits: Limits {
                window: settings.eager_window.0,
                am_max_size: settings.am_max_size.0,
                max_unmatched: settings.max_unmatched,
            },
            address: self.address.clone(),
            pairs: wireup.pairs.iter().map(Pair::state).collect(),
        };
        let header = wire::header(peer.remote_id, wire::VERSION.into());
        match lane.send(wire::HELLO, header, &[], &hello.to_bytes()) {
            Ok(()) => wireup.owes_hello = false,
            Err(Error::NoResource) => self.chores.retry_hello(peer.id),
            Err(error) => return Err((Some(lane.local), error.into())),
        }
        Ok(())
    }

    pub(super) fn on_hello(&mut self, mut body: Reader<'_>) {
        let header = body.word().unwrap_or(0);
        let hello = match (header >> 32 == u64::from(wire::VERSION)).then(|| Hello::read(body)) {
            Some(Ok(hello)) => hello,
            _ => return self.tallies.dropped += 1,
        };
        let Some(index) = self.sender_of(header as u32, &hello) else {
            return self.tallies.dropped += 1;
        };
        let worker = hello.address.worker;
        if let Err(error) = self.learn(index, hello) {
            tracing::warn!("cannot answer a peer: {error}");
            // The peer was never located, so only this knows its worker.
            if self.by_worker.get(&worker) == Some(&self.peers[index].id) {
                self.by_worker.remove(&worker);
            }
            self.end(index, error.kind());
        }
    }

    /// The peer that a `HELLO` continues, or else a new one.
    fn sender_of(&mut self, wire_id: u32, hello: &Hello<'_>) -> Option<usize> {
        let fits =
            |peer: &super::peer::Peer| peer.remote_id == 0 || peer.remote_id == hello.wire_id;
        if wire_id != 0 {
            let index = self.peers.by_wire_id(wire_id)?;
            let peer = &self.peers[index];
            return (fits(peer) && peer.ensure_alive().is_ok()).then_some(index);
        }
        let known = self
            .by_worker
            .get(&hello.address.worker)
            .map(|id| id.index());
        known.filter(|&index| fits(&self.peers[index])).or_else(|| {
            let index = self.add_peer().ok()?;
            self.by_worker
                .insert(hello.address.worker, self.peers[index].id);
            Some(index)
        })
    }

    fn learn(&mut self, index: usize, hello: Hello<'_>) -> Result<(), SetupError> {
        let peer = &mut self.peers[index];
        peer.remote_id = hello.wire_id;
        peer.holds.hear(hello.holds);
        if !peer.wireup.as_ref().is_some_and(|it| it.address.is_full()) {
            self.locate(index, hello.address)?;
        }
        let wireup = self.wireup(index);
        wireup.owes_hello |= hello.attempt > wireup.heard || wireup.limits.is_none();
        wireup.heard = wireup.heard.max(hello.attempt);
        wireup.limits = Some(hello.limits);
        for pair in hello.pairs {
            let (remote, local) = pair.ends;
            self.learn_pair(index, (local, remote), pair.is_connected, pair.address);
        }
        let wireup = self.wireup(index);
        let attempt = wireup.attempt;
        let lane = wireup.trial.take_if(|_| hello.heard == attempt);
        match lane {
            Some(lane) => self.open(index, lane),
            None => self.wire_up(index),
        }
        Ok(())
    }

    fn open(&mut self, index: usize, lane: Lane) {
        let peer = &mut self.peers[index];
        let wireup = peer.wireup.as_deref_mut().expect("the peer was located");
        let mut better = wireup
            .candidates
            .iter()
            .take_while(|it| it.local != lane.local);
        wireup.fell_back = better
            .any(|it| it.is_allowed && wireup.failures.iter().any(|(local, _)| *local == it.local));
        wireup.carrier = None;
        let limits = wireup.limits.expect("the peer has answered");
        let (window, fell_back) = (limits.window, wireup.fell_back);
        peer.outflow.max_announced = limits.max_unmatched;
        if let (true, Some((_, error))) = (fell_back, wireup.failures.first()) {
            self.tallies.fallbacks += 1;
            tracing::warn!("taking a slower path to a peer: {error}");
        }
        (peer.phase, peer.outflow.credit) = (Phase::Open, window);
        peer.lanes.push(lane);
        self.peers[index].rendezvous_from = self.choose_threshold(index, window);
        if fell_back && self.context.0.strict {
            return self.cut_off(index, Error::Unsupported);
        }
        self.wire_up(index);
        self.kick(index);
    }

    /// Handles the end of any transport endpoint.
    pub(crate) fn on_lane_ended(&mut self, endpoint: &uct::EndpointRef, cause: Error) {
        let Some(Ok(index)) = PeerId::from_bits(endpoint.user_data()).map(|id| self.peers.find(id))
        else {
            return;
        };
        let peer = &mut self.peers[index];
        if peer.lanes.iter().any(|lane| lane.endpoint == *endpoint) {
            return self.drain(index, cause);
        }
        let (Phase::Wiring, Some(wireup)) = (peer.phase, peer.wireup.as_deref_mut()) else {
            return;
        };
        let lanes = wireup.trial.iter().chain(&wireup.carrier);
        let mut local = lanes
            .filter(|it| it.endpoint == *endpoint)
            .map(|it| it.local)
            .next();
        for pair in &mut wireup.pairs {
            if pair.endpoint.take_if(|(it, _)| **it == *endpoint).is_some() {
                local = Some(pair.ends.0);
            }
        }
        if let Some(local) = local {
            wireup.give_up(local, cause.into());
            self.wire_up(index);
        }
    }
}
