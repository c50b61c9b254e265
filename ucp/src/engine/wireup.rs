//! Connecting two workers.
//!
//! Both sides run the same steps, whoever starts. Each picks its best candidate and sends `HELLO` on
//! it as a numbered *attempt*; the lane is good once the peer's `HELLO` has echoed that number. No
//! other packet leaves before then, so moving on to the next candidate loses and reorders nothing.
//!
//! While there is no such lane to try, because the peer's address is only compact or because the
//! best candidate is a pair of endpoints that are not connected yet, `HELLO` takes any *carrier*.
//!
//! A `HELLO` holds the sender's whole state, which only grows, so repeats and overtaking do no harm.
//! Argument: the wire version. Words: the sender's wire id for the receiver, its attempt, the last
//! attempt that it heard, its window, its longest active message. Payload: its address, then for
//! each pair its own resource, the receiver's, whether it is connected, and the endpoint's address,
//! which is empty if the pair has failed.

use ucrux_uct::{self as uct, Address, Error, Result, SetupError};

use super::{Engine, Phase, flow::Inflow, lane::Lane, select::Candidate};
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
    pairs: Vec<Pair>,
    attempt: u64,
    heard: u64,
    /// Whether our state has changed since it was last sent.
    owes_hello: bool,
    window: usize,
    pub(super) am_max_size: usize,
}

struct Pair {
    ends: (usize, usize),
    /// `None` if it failed.
    endpoint: Option<(uct::Endpoint, Address)>,
    is_connected: bool,
    peer_is_connected: bool,
}

struct Hello<'a> {
    wire_id: u32,
    attempt: u64,
    heard: u64,
    window: usize,
    am_max_size: usize,
    address: WorkerAddress,
    pairs: Reader<'a>,
}

impl<'a> Hello<'a> {
    fn read(mut body: Reader<'a>) -> Result<Self> {
        let [wire_id, attempt, heard, window, am_max_size] = body.words()?;
        let address = WorkerAddress::from_bytes(body.field()?).map_err(|error| error.kind())?;
        if wire_id as u32 == 0 || !address.is_full() || window < wire::MIN_WINDOW as u64 {
            return Err(Error::Protocol);
        }
        Ok(Self {
            wire_id: wire_id as u32,
            attempt,
            heard,
            window: window as usize,
            am_max_size: am_max_size as usize,
            address,
            pairs: body,
        })
    }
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

    fn give_up(&mut self, local: usize, error: SetupError) {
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
        let known = self
            .by_worker
            .get(&address.worker)
            .map(|&id| self.peers.find(id));
        let index = match known {
            Some(index) => index?,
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
                    window: 0,
                    am_max_size: 0,
                }));
            }
        }
        Ok(())
    }

    fn wireup(&mut self, index: usize) -> &mut Wireup {
        self.peers[index]
            .wireup
            .as_mut()
            .expect("the peer was located")
    }

    /// Does whatever the peer's wire-up can do now.
    #[cold]
    pub(super) fn wire_up(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if peer.phase == Phase::Idle {
            peer.phase = Phase::Wiring;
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

    /// The lane of a pair, once both of its endpoints are connected.
    fn paired_lane(
        &mut self,
        index: usize,
        ends: (usize, usize),
    ) -> Result<Option<Lane>, SetupError> {
        let pair = self.pair(index, ends)?;
        let Some((endpoint, _)) = &pair.endpoint else {
            let message = "one of the two sides could not connect its endpoint; see its log";
            return Err(SetupError::new(Error::Unreachable, message));
        };
        let handle = (pair.is_connected && pair.peer_is_connected).then(|| endpoint.handle());
        Ok(handle.map(|handle| Lane::new(handle, None, &self.ifaces[ends.0], ends)))
    }

    /// Finds or makes a pair. It fails only the first time, and leaves a failed pair behind.
    fn pair(&mut self, index: usize, ends: (usize, usize)) -> Result<&mut Pair, SetupError> {
        let peer = &mut self.peers[index];
        let wireup = peer.wireup.as_mut().expect("the peer was located");
        if let Some(at) = wireup.pairs.iter().position(|pair| pair.ends == ends) {
            return Ok(&mut wireup.pairs[at]);
        }
        wireup.owes_hello = true;
        let pair = wireup.pairs.push_mut(Pair {
            ends,
            endpoint: None,
            is_connected: false,
            peer_is_connected: false,
        });
        let (endpoint, address) = self
            .ifaces
            .get(ends.0)
            .ok_or(Error::Protocol)?
            .create_endpoint()?;
        endpoint.set_user_data(peer.id.to_bits());
        pair.endpoint = Some((endpoint, address));
        Ok(pair)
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
        let mut payload = Vec::new();
        wire::put_field(&mut payload, self.address.as_bytes());
        for pair in &wireup.pairs {
            payload.extend([
                pair.ends.0 as u8,
                pair.ends.1 as u8,
                pair.is_connected.into(),
            ]);
            wire::put_field(
                &mut payload,
                pair.endpoint.as_ref().map_or(&[], |(_, it)| it.as_bytes()),
            );
        }
        let settings = &self.context.0.settings;
        let (window, am_max_size) = (
            settings.eager_window.0 as u64,
            settings.am_max_size.0 as u64,
        );
        let words = [
            peer.wire_id.into(),
            attempt,
            wireup.heard,
            window,
            am_max_size,
        ];
        let header = wire::header(peer.remote_id, wire::VERSION.into());
        match lane.send(wire::HELLO, header, &words, &payload) {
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
        if let Err(error) = self.learn(index, hello) {
            tracing::warn!("cannot answer a peer: {error}");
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

    fn learn(&mut self, index: usize, mut hello: Hello<'_>) -> Result<(), SetupError> {
        let peer = &mut self.peers[index];
        peer.remote_id = hello.wire_id;
        if !peer.wireup.as_ref().is_some_and(|it| it.address.is_full()) {
            self.locate(index, hello.address)?;
        }
        let wireup = self.wireup(index);
        wireup.owes_hello |= hello.attempt > wireup.heard || wireup.window == 0;
        wireup.heard = wireup.heard.max(hello.attempt);
        (wireup.window, wireup.am_max_size) = (hello.window, hello.am_max_size);
        while !hello.pairs.0.is_empty() {
            let (remote, local, is_connected) = (
                hello.pairs.byte()?,
                hello.pairs.byte()?,
                hello.pairs.byte()?,
            );
            let ends = (local.into(), remote.into());
            self.learn_pair(index, ends, is_connected != 0, hello.pairs.field()?);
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

    fn learn_pair(
        &mut self,
        index: usize,
        ends: (usize, usize),
        is_connected: bool,
        address: &[u8],
    ) {
        let changed = self.pair(index, ends).and_then(|pair| {
            pair.peer_is_connected |= is_connected;
            let (Some((endpoint, _)), false) =
                (&pair.endpoint, pair.is_connected && !address.is_empty())
            else {
                return Ok(false);
            };
            let connected = Address::from_bytes(address).and_then(|it| endpoint.connect_to(&it));
            pair.is_connected = connected.is_ok();
            pair.endpoint.take_if(|_| connected.is_err());
            connected.map(|()| true)
        });
        match changed {
            Ok(changed) => self.wireup(index).owes_hello |= changed,
            Err(error) => self.wireup(index).give_up(ends.0, error),
        }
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
        let (window, fell_back) = (wireup.window, wireup.fell_back);
        if let (true, Some((_, error))) = (fell_back, wireup.failures.first()) {
            self.tallies.fallbacks += 1;
            tracing::warn!("taking a slower path to a peer: {error}");
        }
        (peer.phase, peer.outflow.credit) = (Phase::Open, window);
        peer.lanes.push(lane);
        self.peers[index].rendezvous_from = self.choose_threshold(index, window);
        if fell_back && self.context.0.strict {
            return self.end(index, Error::Unsupported);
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
