//! Pending requests: each endpoint's queue, and their turns.

use std::rc::Rc;

use ucrux_ucs::arbiter::Verdict;

use super::{IfaceCore, state::Event};
use crate::{
    Error, Pending, Result, Step,
    pending::Queued,
    transport::{EndpointId, Readiness},
};

/// Turns per progress call. Without a bound, a long transfer to a fast peer would starve receiving.
const TURNS: usize = 1024;

impl IfaceCore {
    #[inline]
    pub(crate) fn queued_on(&self, id: EndpointId) -> u32 {
        self.inspect(id, |slot| slot.queued).unwrap_or(0)
    }

    #[inline]
    pub(super) fn schedule(&self, id: EndpointId) {
        if self.queued_on(id) > 0 {
            self.arbiter.schedule(id.index);
            self.note_deferred_work();
        }
    }

    /// Also counts as progress, so that a caller who retries by itself does not go to sleep.
    #[inline]
    pub(crate) fn wake(&self, id: EndpointId) {
        self.news.set(1);
        self.note_deferred_work();
        self.schedule(id);
    }

    fn readiness(&self, id: EndpointId) -> Readiness {
        match self.inspect(id, |slot| (slot.state.is_alive(), slot.paired)) {
            Some((true, true)) => match self.driver() {
                Ok(mut driver) => driver.readiness(id),
                Err(_) => Readiness::IfaceBusy,
            },
            Some((true, false)) => Readiness::EndpointBusy,
            _ => Readiness::Ready,
        }
    }

    pub(crate) fn pending_add(&self, id: EndpointId, request: &Pending) -> Result<()> {
        self.state_of(id).ensure_alive()?;
        if request.is_queued() {
            return Err(Error::InvalidArgument);
        }
        // Behind another request, this one inherits its place in the arbiter or its wait.
        let wants_turn = self.queued_on(id) == 0
            && match self.readiness(id) {
                Readiness::Ready if !self.is_stalled() => return Err(Error::Busy),
                Readiness::EndpointBusy => false,
                Readiness::Ready | Readiness::IfaceBusy => {
                    self.set_stalled(true);
                    true
                }
            };
        self.update(id, |slot| slot.queued += 1);
        self.arbiter.push(id.index, Queued::new(request));
        // Asking the driver may have revealed a failure.
        if wants_turn || !self.state_of(id).is_alive() {
            self.schedule(id);
        }
        self.counters.pending_added.add(1);
        Ok(())
    }

    pub(crate) fn pending_purge(&self, id: EndpointId, mut each: impl FnMut(Pending)) {
        if self.queued_on(id) == 0 {
            return;
        }
        let detached = std::cell::RefCell::new(self.arbiter.purge(id.index));
        let next = || {
            let request = detached.borrow_mut().next()?;
            self.update(id, |slot| slot.queued -= 1);
            Some(request.release())
        };
        let _settle = scopeguard::guard((), |()| {
            while next().is_some() {}
            // `each` may have queued requests behind the purged ones, which had the turn.
            self.schedule(id);
            self.report_if_drained(id);
            if self.arbiter.is_idle() {
                self.set_stalled(false);
            }
        });
        std::iter::from_fn(next).for_each(&mut each);
    }

    pub(super) fn report_if_drained(&self, id: EndpointId) {
        let drained = self.inspect(id, |slot| {
            slot.queued == 0 && slot.paired && slot.state.is_alive()
        });
        if drained == Some(true) {
            match self.driver() {
                Ok(mut driver) => driver.pending_drained(id),
                Err(_) => self.post(Event::PendingDrained(id)),
            }
        }
    }

    /// Whether a dispatch would run a request.
    pub(super) fn has_runnable_request(&self) -> bool {
        let first = self.arbiter.first_group().map(|index| self.id_at(index));
        first.is_some_and(|id| self.readiness(id) != Readiness::IfaceBusy)
    }

    /// Gives the scheduled endpoints their turns, and returns how many requests got anywhere.
    pub(super) fn dispatch(self: &Rc<Self>) -> usize {
        let mut advanced = 0;
        self.set_stalled(false);
        self.arbiter.dispatch(TURNS, |index, request| {
            let id = self.id_at(index);
            if let Some(verdict) = self.must_wait(id) {
                return verdict;
            }
            match self.run_request(id, request) {
                Step::Blocked if self.state_of(id).is_alive() => {
                    self.must_wait(id).unwrap_or(Verdict::Reschedule)
                }
                step => {
                    advanced += 1;
                    if step == Step::Done {
                        Verdict::Remove
                    } else {
                        Verdict::NextGroup
                    }
                }
            }
        });
        advanced
    }

    /// The requests of an endpoint that has ended need no resources, so they must not wait in the
    /// arbiter behind one that does. They keep their place there in case one of them panics.
    pub(super) fn grant_last_turns(&self, id: EndpointId) {
        if self.queued_on(id) > 0 {
            self.arbiter.schedule(id.index);
            self.post(Event::LastTurns(id));
        }
    }

    pub(super) fn run_last_turns(self: &Rc<Self>, id: EndpointId) {
        while self.queued_on(id) > 0
            && let Some(request) = self.arbiter.pop(id.index)
        {
            self.run_request(id, &request);
        }
        if self.arbiter.is_idle() {
            self.set_stalled(false);
        }
    }

    fn must_wait(&self, id: EndpointId) -> Option<Verdict> {
        match self.readiness(id) {
            Readiness::Ready => None,
            // Asking the driver may have revealed a failure.
            _ if !self.state_of(id).is_alive() => None,
            Readiness::EndpointBusy => Some(Verdict::Deschedule),
            Readiness::IfaceBusy => {
                self.set_stalled(true);
                Some(Verdict::Stop)
            }
        }
    }

    fn run_request(self: &Rc<Self>, id: EndpointId, request: &Queued) -> Step {
        let last_turn = !self.state_of(id).is_alive();
        let leave_queue = scopeguard::guard((), |()| {
            drop(request.release());
            self.update(id, |slot| slot.queued -= 1);
            self.report_if_drained(id);
        });
        self.running.set(Some(id));
        let _not_running = scopeguard::guard((), |()| self.running.set(None));
        let step = request.run(&self.view(id));
        if last_turn || step == Step::Done {
            return Step::Done;
        }
        scopeguard::ScopeGuard::into_inner(leave_queue);
        step
    }
}
