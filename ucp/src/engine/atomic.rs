//! Atomics on a peer's memory.

use std::task::Poll;

use ucrux_uct::{self as uct, Access, AtomicOp, Capabilities, Error, Result, transport::Atomic};

use super::{
    Engine,
    request::{Awaits, Request, Step},
};
use crate::{
    Buffer, Notify, Operation, PeerId, Remote, RemoteKey, key::Route, settings::AtomicMode, wire,
};

pub(super) struct AtomicJob {
    atomic: Atomic,
    key: Option<RemoteKey>,
    region: u64,
    offset: u64,
}

impl AtomicJob {
    pub(super) fn fetched(&self, done: &uct::Completion) -> u64 {
        match self.atomic.width() {
            4 => done.fetched::<u32>().into(),
            _ => done.fetched(),
        }
    }
}

fn narrow(atomic: Atomic) -> Result<AtomicOp<u32>> {
    let (argument, operands) = wire::pack_atomic(atomic.op(), 4)?;
    wire::unpack_atomic(argument, operands.map(|operand| operand as u32))
}

impl Engine {
    #[inline]
    pub(crate) fn check_atomic(&self, id: PeerId, atomic: Atomic, at: Remote<'_>) -> Result<()> {
        self.check_remote(id, at, Access::ATOMIC, atomic.width())
    }

    pub(crate) fn start_atomic(
        &mut self,
        index: usize,
        atomic: Atomic,
        at: Remote<'_>,
        notify: Notify,
    ) {
        let mut request = Request::new(Operation::Atomic, Step::Atomic, Buffer::default(), notify);
        request.len = atomic.width();
        request.atomic = Some(AtomicJob {
            atomic,
            key: at.key.cloned(),
            region: at.region,
            offset: at.offset,
        });
        self.start(index, request);
    }

    #[inline]
    pub(crate) fn atomic_inject(
        &mut self,
        id: PeerId,
        atomic: Atomic,
        at: Remote<'_>,
    ) -> Result<()> {
        self.check_atomic(id, atomic, at)?;
        let index = self.clear(id)?;
        let Some((route, place)) = self.direct_atomic(index, atomic, at)? else {
            return self.emulate_atomic(index, atomic, at, 0);
        };
        let endpoint = &self.peers[index].lanes[route.lane].endpoint;
        match atomic.width() {
            4 => endpoint.atomic(narrow(atomic)?, place),
            _ => endpoint.atomic(atomic.op(), place),
        }
    }

    pub(super) fn apply_atomic(&mut self, slot: usize) -> Result<()> {
        let job = self.requests[slot]
            .atomic
            .take()
            .expect("set with the step");
        let at = Remote {
            key: job.key.as_ref(),
            region: job.region,
            offset: job.offset,
        };
        let outcome = self.fetch_atomic(slot, job.atomic, at);
        let request = &mut self.requests[slot];
        request.atomic = Some(job);
        outcome.map(|()| request.step = Step::Done)
    }

    fn fetch_atomic(&mut self, slot: usize, atomic: Atomic, at: Remote<'_>) -> Result<()> {
        let (index, id) = (self.requests[slot].peer, self.requests[slot].id);
        let Some((route, place)) = self.direct_atomic(index, atomic, at)? else {
            self.emulate_atomic(index, atomic, at, id.0)?;
            self.requests[slot].awaits = Awaits::Ack;
            return Ok(());
        };
        let done = self.native(slot);
        self.blocked_lane = route.lane;
        let endpoint = &self.peers[index].lanes[route.lane].endpoint;
        let fetched = match atomic.width() {
            4 => (endpoint.atomic_fetch(narrow(atomic)?, place, &done)?).map(u64::from),
            _ => endpoint.atomic_fetch(atomic.op(), place, &done)?,
        };
        if let Poll::Ready(old) = fetched {
            self.requests[slot].fetched = old;
        }
        Ok(())
    }

    /// The way by which the transport can apply `atomic`, if there is one that the settings allow.
    #[inline]
    fn direct_atomic<'k>(
        &mut self,
        index: usize,
        atomic: Atomic,
        at: Remote<'k>,
    ) -> Result<Option<(&'k Route, uct::Remote<'k>)>> {
        let Some((key, route)) = at
            .key
            .and_then(|key| Some((key, self.route(index, &key.0)?)))
        else {
            return Ok(None);
        };
        let needs = match atomic.width() {
            4 => narrow(atomic)?.capability(),
            _ => atomic.op().capability(),
        };
        let is_direct =
            route.key.capabilities().contains(needs) && self.trusts_atomics(index, route);
        Ok(is_direct.then(|| (route, route.key.at((at.offset - key.origin()) as usize))))
    }

    pub(super) fn trusts_atomics(&self, index: usize, route: &Route) -> bool {
        let resource = &self.context.0.resources[self.peers[index].lanes[route.lane].local];
        resource.has(Capabilities::CPU_ATOMICS)
            || self.context.0.settings.atomic_mode == AtomicMode::Device
    }

    fn emulate_atomic(
        &mut self,
        index: usize,
        atomic: Atomic,
        at: Remote<'_>,
        request: u64,
    ) -> Result<(), Error> {
        let (argument, [value, expected]) = wire::pack_atomic(atomic.op(), atomic.width())?;
        let words = [at.region, at.offset, value, expected, request];
        self.emulate(index, at.key.is_some(), |lane, header| {
            lane.send(
                wire::ATOMIC,
                header | wire::header(0, argument),
                &words,
                &[],
            )
        })
    }
}
