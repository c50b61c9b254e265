//! How the transports call the engine back: when an operation's transfers are over, and when a lane
//! has room.

use std::{
    cell::Cell,
    rc::{Rc, Weak},
};

use ucrux_uct as uct;

use super::{Engine, OperationId};
use crate::{PeerId, connection::rails::RailId, datatype::Cursor, dispatch::Core};

type Owner = (PeerId, OperationId);

/// A completion that calls the engine back for the operation that it now serves.
pub(crate) struct Counter {
    pub(crate) done: uct::Completion,
    owner: Rc<Cell<Owner>>,
}

/// A part of a put or get that one rail has in flight.
pub(crate) struct Piece {
    pub(crate) counter: Counter,
    pub(crate) rail: RailId,
    pub(crate) len: usize,
    /// Where its pages' cursor was before it.
    pub(crate) start: Cursor,
}

/// Counts what one operation has started in the transports. It takes nothing until that is needed.
#[derive(Default)]
pub(crate) struct Transfers {
    whole: Option<Counter>,
    /// On rails each piece ends apart, and may be lost alone.
    pub(crate) pieces: Vec<Piece>,
}

impl Transfers {
    pub(crate) fn are_running(&self) -> bool {
        !self.pieces.is_empty()
            || self
                .whole
                .as_ref()
                .is_some_and(|it| it.done.outstanding() > 0)
    }

    pub(crate) fn completion(&mut self, owner: Owner, pool: &mut Callbacks) -> uct::Completion {
        self.whole
            .get_or_insert_with(|| pool.counter(owner))
            .done
            .clone()
    }

    pub(super) fn take_finished_piece(&mut self) -> Option<Piece> {
        let index = self
            .pieces
            .iter()
            .position(|it| it.counter.done.outstanding() == 0)?;
        Some(self.pieces.remove(index))
    }
}

#[derive(Default)]
pub(crate) struct Callbacks {
    core: Weak<Core>,
    spare: Vec<Counter>,
}

fn with_engine<R>(core: &Weak<Core>, action: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
    action(&mut core.upgrade()?.engine.borrow_mut())
}

impl Callbacks {
    pub(super) fn new(core: Weak<Core>) -> Self {
        let spare = Vec::new();
        Self { core, spare }
    }

    pub(crate) fn counter(&mut self, owner: Owner) -> Counter {
        if let Some(counter) = self.spare.pop() {
            counter.owner.set(owner);
            return counter;
        }
        let (core, owner) = (self.core.clone(), Rc::new(Cell::new(owner)));
        let its_owner = Rc::clone(&owner);
        let done = uct::Completion::with_callback(move |finished| {
            let (result, (peer, id)) = (finished.result(), its_owner.get());
            finished.completion().reset();
            with_engine(&core, |Engine { peers, shared, .. }| {
                (peers.get_mut(peer)).map(|peer| peer.on_transferred(id, result, shared))
            });
        });
        Counter { done, owner }
    }

    pub(super) fn recycle(&mut self, transfers: Transfers) {
        self.spare.extend(transfers.whole);
    }

    pub(crate) fn recycle_counter(&mut self, counter: Counter) {
        self.spare.push(counter);
    }

    /// A completion that has the peer's rails served.
    pub(crate) fn for_rails(&self, peer: PeerId) -> uct::Completion {
        let core = self.core.clone();
        uct::Completion::with_callback(move |_| {
            with_engine(&core, |Engine { peers, shared, .. }| {
                peers
                    .get_mut(peer)
                    .map(|peer| peer.serve_rails(false, shared))
            });
        })
    }

    /// A request that gives the peer's operations their turns.
    pub(crate) fn pending(&self, peer: PeerId) -> uct::Pending {
        let core = self.core.clone();
        uct::Pending::new(move |lane| {
            let step = with_engine(&core, |Engine { peers, shared, .. }| {
                peers.get_mut(peer).map(|peer| peer.on_room(lane, shared))
            });
            step.unwrap_or(uct::Step::Done)
        })
    }
}
