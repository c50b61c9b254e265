//! Injections to a peer that is over its budget for unexpected messages.
//!
//! An MPI repeats an injection until it is accepted, even in `MPI_Isend`, and the peer may need a later
//! message before it receives any. So the message is copied, and waits here for its receive. Each copy
//! takes a round trip first, so that a peer which is only slow or away still holds the caller back.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    mem,
    rc::Rc,
};

use ucrux::ucp::{
    self, Buffer, EndpointRef, EndpointState, Envelope, Error, Level, Notify, PeerId, Selector,
    Worker,
};

/// The active messages that ask a peer whether it throttles, and say that it does. They take no credit.
const QUESTION: u16 = 3;
const THROTTLES: u16 = 4;

#[derive(Default)]
struct Exchange {
    is_asking: bool,
    may_copy: bool,
}

#[derive(Default)]
pub(super) struct Throttled {
    peers: RefCell<HashMap<PeerId, Exchange>>,
    /// How many copies wait for their receives.
    copies: Cell<usize>,
}

impl Throttled {
    pub(super) fn new(worker: &Worker) -> Rc<Self> {
        worker.set_am_handler(QUESTION, |question| {
            let link = question.endpoint();
            if link.worker().counters().get("throttled") > Some(0) {
                // If it is refused, the question comes again.
                let _ = link.am_inject(THROTTLES, 0, &[]);
            }
        });
        let this = Rc::<Self>::default();
        let answered = Rc::clone(&this);
        worker.set_am_handler(THROTTLES, move |answer| {
            let may_copy = has_no_credit(&answer.endpoint());
            answered.update(answer.source(), |it| it.may_copy = may_copy);
        });
        this
    }

    /// Takes an injection that got `NoResource`, or refuses it likewise.
    #[cold]
    pub(super) fn inject(
        self: &Rc<Self>,
        link: &EndpointRef,
        envelope: Envelope,
        bytes: &[u8],
    ) -> ucp::Result<()> {
        if !(has_no_credit(link) && self.may_copy(link)?) {
            return Err(Error::NoResource);
        }
        let mut copy = Vec::new();
        (copy.try_reserve_exact(bytes.len())).or(Err(Error::OutOfMemory))?;
        copy.extend_from_slice(bytes);
        let this = Rc::clone(self);
        let notify = Notify::once(move |_| this.copies.update(|it| it - 1));
        link.send(envelope, copy, notify)?;
        self.copies.update(|it| it + 1);
        Ok(())
    }

    /// Gives true once for each answer, and otherwise asks for one.
    fn may_copy(self: &Rc<Self>, link: &EndpointRef) -> ucp::Result<bool> {
        let (mut peers, peer) = (self.peers.borrow_mut(), link.peer());
        peers.try_reserve(1).or(Err(Error::OutOfMemory))?;
        let exchange = peers.entry(peer).or_default();
        if !exchange.may_copy && !exchange.is_asking {
            let this = Rc::clone(self);
            let notify = Notify::once(move |_| this.update(peer, |it| it.is_asking = false));
            link.am_send(QUESTION, 0, Buffer::default(), notify.at(Level::Delivered))?;
            exchange.is_asking = true;
        }
        Ok(mem::take(&mut exchange.may_copy))
    }

    fn update(&self, peer: PeerId, change: impl FnOnce(&mut Exchange)) {
        self.peers.borrow_mut().get_mut(&peer).map(change);
    }

    /// Whether a closing endpoint still has copies to deliver. If so it discards what it has not
    /// received, since its peers may be waiting for it in the same way.
    pub(super) fn delays_close(&self, worker: &Worker) -> bool {
        if self.copies.get() == 0 {
            return false;
        }
        for any in [Selector::masked(0, 0), Selector::untagged()] {
            while worker.claim(any).is_some() {}
        }
        true
    }
}

fn has_no_credit(link: &EndpointRef) -> bool {
    matches!(link.credit(), Some((0, _))) && link.state() == EndpointState::Connected
}
