//! How the transports call the engine back: when an operation's transfers are over, and when a lane
//! has room.

use std::{
    cell::Cell,
    rc::{Rc, Weak},
};

use ucrux_uct as uct;

use super::{Engine, OperationId};
use crate::{PeerId, dispatch::Core};

type Owner = (PeerId, OperationId);

/// Counts what one operation has started in the transports. It takes nothing until that is needed.
#[derive(Default)]
pub(crate) struct Transfers(Option<(uct::Completion, Rc<Cell<Owner>>)>);

impl Transfers {
    pub(crate) fn are_running(&self) -> bool {
        (self.0.as_ref()).is_some_and(|(completion, _)| completion.outstanding() > 0)
    }

    pub(crate) fn completion(&mut self, owner: Owner, pool: &mut Callbacks) -> uct::Completion {
        if self.0.is_none() {
            *self = pool
                .spare
                .pop()
                .unwrap_or_else(|| pool.new_transfers(owner));
        }
        let (completion, its_owner) = self.0.as_ref().expect("just made");
        its_owner.set(owner);
        completion.clone()
    }
}

#[derive(Default)]
pub(crate) struct Callbacks {
    core: Weak<Core>,
    spare: Vec<Transfers>,
}

fn with_engine<R>(core: &Weak<Core>, action: impl FnOnce(&mut Engine) -> Option<R>) -> Option<R> {
    action(&mut core.upgrade()?.engine.borrow_mut())
}

impl Callbacks {
    pub(super) fn new(core: Weak<Core>) -> Self {
        let spare = Vec::new();
        Self { core, spare }
    }

    fn new_transfers(&self, owner: Owner) -> Transfers {
        let (core, owner) = (self.core.clone(), Rc::new(Cell::new(owner)));
        let its_owner = Rc::clone(&owner);
        let completion = uct::Completion::with_callback(move |finished| {
            let (result, (peer, id)) = (finished.result(), its_owner.get());
            finished.completion().reset();
            with_engine(&core, |Engine { peers, shared, .. }| {
                (peers.get_mut(peer)).map(|peer| peer.on_transferred(id, result, shared))
            });
        });
        Transfers(Some((completion, owner)))
    }

    pub(super) fn recycle(&mut self, transfers: Transfers) {
        if transfers.0.is_some() {
            self.spare.push(transfers);
        }
    }

    /// A request that gives the peer's operations their turns.
    pub(super) fn pending(&self, peer: PeerId) -> uct::Pending {
        let core = self.core.clone();
        uct::Pending::new(move |lane| {
            let step = with_engine(&core, |Engine { peers, shared, .. }| {
                peers.get_mut(peer).map(|peer| peer.on_room(lane, shared))
            });
            step.unwrap_or(uct::Step::Done)
        })
    }
}
