//! Who keeps a connection open.
//!
//! Two workers that connect to each other's addresses share one connection, and each *holds* it
//! while it has an endpoint. The first to close only releases its hold, once its operations are
//! over; the second says goodbye. If two releases cross, both say goodbye.

use std::mem;

use ucrux_uct::Result;

use super::{
    Engine, Phase,
    lane::Packet,
    request::{Request, RequestId, Step},
};
use crate::{Buffer, Notify, Operation, wire};

#[derive(Default)]
pub(super) struct Holds {
    /// How often each side has taken or released its hold: odd while it has one. The counts only
    /// grow, so a late `HELLO` cannot undo a release.
    pub(super) ours: u32,
    theirs: u32,
    /// Closes that wait for operations, and the number of those.
    closes: Vec<RequestId>,
    awaited: u32,
}

impl Holds {
    pub(super) fn by_peer(&self) -> bool {
        self.theirs % 2 == 1
    }

    fn by_us(&self) -> bool {
        self.ours % 2 == 1
    }

    /// Whether this close waits for operations. An earlier one does not wait for a later one's.
    pub(super) fn delays(&self, close: RequestId) -> bool {
        self.closes.contains(&close)
    }

    pub(super) fn hear(&mut self, theirs: u32) {
        self.theirs = self.theirs.max(theirs);
    }
}

impl Engine {
    pub(super) fn hold(&mut self, index: usize) {
        let peer = &mut self.peers[index];
        if peer.holds.by_us() {
            return;
        }
        peer.holds.ours += 1;
        // Otherwise every `HELLO` is still to be sent, and will say it.
        if peer.phase != Phase::Idle {
            let packet = Packet::new(wire::HOLD, peer.holds.ours, []);
            self.tell(index, packet);
        }
    }

    pub(super) fn on_hold(&mut self, index: usize, theirs: u32) -> Result<()> {
        let peer = &mut self.peers[index];
        peer.holds.hear(theirs);
        let is_unused = !peer.holds.by_peer() && !peer.holds.by_us() && peer.owners == 0;
        if is_unused && !peer.closing {
            self.close_for_good(index, Notify::none());
        } else {
            self.kick(index);
        }
        Ok(())
    }

    /// Closes the last endpoint of a connection that the peer holds.
    pub(super) fn start_release(&mut self, index: usize, notify: Notify) {
        let request = Request::new(Operation::Close, Step::Release, Buffer::default(), notify);
        let slot = self.enter(index, request);
        if !self.await_operations(slot) {
            self.peers[index].ordered.push_back(self.requests[slot].id);
            self.kick(index);
        }
    }

    /// Sets a close aside until the operations accepted so far are over, if there are any. It holds
    /// up nothing meanwhile, since the peer's messages may need answers.
    pub(super) fn await_operations(&mut self, close: usize) -> bool {
        let peer = &mut self.peers[self.requests[close].peer];
        for &slot in &peer.requests {
            let request = &mut self.requests[slot];
            if request.counted && !mem::replace(&mut request.precedes_close, true) {
                peer.holds.awaited += 1;
            }
        }
        let waits = peer.holds.awaited > 0;
        if waits {
            self.requests[close].step = Step::Done;
            peer.holds.closes.push(self.requests[close].id);
        }
        waits
    }

    /// Notes the end of an operation that a close waits for.
    pub(super) fn end_awaited(&mut self, index: usize) {
        let holds = &mut self.peers[index].holds;
        holds.awaited -= 1;
        if holds.awaited > 0 {
            return;
        }
        for id in mem::take(&mut holds.closes) {
            let Some(slot) = self.slot_of(index, id) else {
                continue;
            };
            if let Phase::Ended(cause) = self.peers[index].phase {
                self.fail(slot, cause);
            } else {
                self.requests[slot].step = Step::Release;
                self.peers[index].ordered.push_back(id);
                self.wake(index);
            }
        }
    }

    /// Gives up the hold, unless a new endpoint has it. If the peer has too, says goodbye instead.
    pub(super) fn release(&mut self, slot: usize) -> Result<()> {
        let request = &mut self.requests[slot];
        let peer = &mut self.peers[request.peer];
        if peer.owners == 0 && !peer.closing && peer.holds.awaited == 0 {
            if !peer.holds.by_peer() {
                (peer.closing, request.barrier, request.step) = (true, true, Step::Goodbye);
                return Ok(());
            }
            if peer.holds.by_us() {
                let packet = Packet::new(wire::HOLD, peer.holds.ours + 1, []);
                packet.send(&peer.lanes[0], peer.remote_id)?;
                peer.holds.ours += 1;
            }
        }
        request.step = Step::Flush;
        Ok(())
    }
}
