//! Giving a peer's queues their turns, as far as the transport has room.

use ucrux_uct::{self as uct, Error, Pending, Result};

use super::{
    Engine, Phase,
    lane::Packet,
    peer::Job,
    request::{Awaits, RequestId, Step},
};
use crate::PeerId;

/// Rounds in one turn. It bounds how long a large transfer keeps a call, or other peers, waiting.
const ROUNDS: usize = 8;

/// What became of a step that had the resources it needed.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Turn {
    Advanced,
    /// It needs word from the peer, or the end of other requests, which will wake the peer.
    Waits,
}

enum Outcome {
    Idle,
    Again,
    Blocked,
}

impl Engine {
    /// Has the next progress call look at the peer.
    pub(super) fn wake(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if !std::mem::replace(&mut peer.woken, true) {
            self.chores.wake(peer.id);
        }
    }

    /// Sends a small packet ahead of everything that waits.
    pub(super) fn tell(&mut self, index: usize, packet: Packet) {
        let peer = &mut self.peers[index];
        let is_next = peer.phase == Phase::Open && peer.control.is_empty();
        if (is_next && packet.send(&peer.lanes[0], peer.remote_id).is_ok())
            || peer.ensure_alive().is_err()
        {
            return;
        }
        peer.control.push_back(packet);
        self.wake(index);
    }

    /// Queues a reply behind the earlier ones. Not for use inside a step.
    pub(super) fn reply(&mut self, index: usize, job: Job) {
        if self.peers[index].ensure_alive().is_ok() {
            self.peers[index].replies.push_back(job);
            self.kick(index);
        }
    }

    /// Gives the peer a turn now, unless it is waiting for one. Not for use inside a step.
    pub(super) fn kick(&mut self, index: usize) {
        if (self.peers[index].pending.as_ref()).is_some_and(Pending::is_queued) {
            return;
        }
        match self.pump(index) {
            Outcome::Idle => {}
            Outcome::Again => self.wake(index),
            Outcome::Blocked => self.wait_for_room(index),
        }
    }

    fn wait_for_room(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        let (core, id) = (&self.core, peer.id);
        let pending = peer.pending.get_or_insert_with(|| {
            let core = core.clone();
            Pending::new(move |lane| match core.upgrade() {
                Some(core) => core.engine.borrow_mut().on_room(id, lane),
                None => uct::Step::Done,
            })
        });
        match peer.lanes[self.blocked_lane].endpoint.pending_add(pending) {
            Ok(()) => {}
            Err(Error::Busy) => self.wake(index),
            Err(cause) => self.drain(index, cause),
        }
    }

    fn on_room(&mut self, id: PeerId, lane: &uct::EndpointRef) -> uct::Step {
        let Ok(index) = self.peers.find(id) else {
            return uct::Step::Done;
        };
        match self.pump(index) {
            Outcome::Idle => uct::Step::Done,
            Outcome::Again => uct::Step::Again,
            Outcome::Blocked if self.peers[index].lanes[self.blocked_lane].endpoint == *lane => {
                uct::Step::Blocked
            }
            Outcome::Blocked => {
                self.wake(index);
                uct::Step::Done
            }
        }
    }

    fn pump(&mut self, index: usize) -> Outcome {
        for _ in 0..ROUNDS {
            match self.round(index) {
                Ok(true) => {}
                Ok(false) => return Outcome::Idle,
                Err(Error::NoResource) => return Outcome::Blocked,
                Err(cause) => {
                    self.drain(index, cause);
                    return Outcome::Idle;
                }
            }
        }
        Outcome::Again
    }

    /// Sends the control packets, and gives each queue a step. Returns whether more may be possible.
    fn round(&mut self, index: usize) -> Result<bool> {
        self.blocked_lane = 0;
        let peer = &mut self.peers[index];
        if peer.phase != Phase::Open {
            return Ok(false);
        }
        while let Some(packet) = peer.control.front() {
            packet.send(&peer.lanes[0], peer.remote_id)?;
            peer.control.pop_front();
        }
        let mut more = false;
        if let Some(job) = peer.replies.front() {
            let left = match *job {
                Job::Packet(packet) => packet.send(&peer.lanes[0], peer.remote_id).map(|()| None),
                Job::Request(id) => self.take_turn(index, id),
            }?;
            if left.is_none() {
                self.peers[index].replies.pop_front();
            }
            more = !self.peers[index].replies.is_empty();
        }
        if let Some(&id) = self.peers[index].notices.front()
            && !self.is_in_message(index)
        {
            let turn = self.take_turn(index, id)?;
            if turn.is_none() {
                self.peers[index].notices.pop_front();
            }
            more |= turn != Some(Turn::Waits);
        }
        if let Some(&id) = self.peers[index].ordered.front() {
            let turn = self.take_turn(index, id)?;
            if turn.is_none() {
                self.peers[index].ordered.pop_front();
            }
            let peer = &self.peers[index];
            more |=
                turn != Some(Turn::Waits) && !(peer.ordered.is_empty() && peer.notices.is_empty());
        }
        Ok(more)
    }

    /// Lets a request take a step. Returns `None` if it should leave its queue.
    fn take_turn(&mut self, index: usize, id: RequestId) -> Result<Option<Turn>> {
        let Some(slot) = self.slot_of(index, id) else {
            return Ok(None);
        };
        self.blocked_lane = 0;
        let turn = self.step(slot).or_else(|error| {
            let lanes = &self.peers[index].lanes;
            if error == Error::NoResource || lanes.iter().any(|it| !it.endpoint.state().is_alive())
            {
                return Err(error);
            }
            let request = &mut self.requests[slot];
            request.result = request.result.and(Err(error));
            (request.step, request.awaits) = (Step::Done, Awaits::Nothing);
            Ok(Turn::Advanced)
        })?;
        let request = &self.requests[slot];
        if request.step != Step::Done {
            return Ok(Some(turn));
        }
        let barrier = request.barrier;
        self.try_finish(slot);
        Ok((barrier && self.slot_of(index, id).is_some()).then_some(Turn::Waits))
    }

    fn step(&mut self, slot: usize) -> Result<Turn> {
        match self.requests[slot].step {
            Step::Announce => return self.announce(slot),
            Step::Goodbye => return self.say_goodbye(slot),
            Step::Release => self.release(slot)?,
            Step::Activate => self.activate(slot)?,
            Step::More | Step::Stream => self.send_fragment(slot)?,
            Step::Transfer => return self.transfer_in_order(slot),
            Step::Read => self.read_piece(slot),
            Step::Write => self.write_piece(slot),
            Step::Serve => self.serve(slot)?,
            Step::Atomic => self.apply_atomic(slot)?,
            Step::Settle => return self.settle(slot),
            Step::Ping => self.ping(slot)?,
            Step::Flush => self.flush_lanes(slot)?,
            Step::Done => {}
        }
        Ok(Turn::Advanced)
    }

    /// Whether the peer is in the middle of a message's fragments, which no other may come between.
    fn is_in_message(&self, index: usize) -> bool {
        let head = self.peers[index].ordered.front();
        (head.and_then(|&id| self.slot_of(index, id)))
            .is_some_and(|slot| self.requests[slot].step == Step::More)
    }
}
