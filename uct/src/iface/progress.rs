//! One interface's share of a progress call, and of going to sleep.

use std::{cell::Cell, rc::Rc, time::Instant};

use scopeguard::ScopeGuard;

use super::{IfaceCore, state::Event};
use crate::{
    AmId, EndpointState, Error, Message, Result,
    transport::{EndpointId, Inbox, LoneMessage, Polled},
};

impl IfaceCore {
    #[inline(never)]
    pub(crate) fn deliver_one(&self, id: AmId, message: Message<'_>) {
        if self.am_handler(id).with(|it| it.one(message)).is_none() {
            self.count_unhandled(id);
        }
    }

    /// Takes `calls` off its rest, and tells whether that covered them.
    #[inline(always)]
    pub(crate) fn rests_for(&self, calls: u32) -> bool {
        let left = self.rest.get().checked_sub(calls);
        self.rest.set(left.unwrap_or(0));
        left.is_some()
    }

    /// Like [`poll`](Self::poll), if that brings at most one message, which `handle` gets.
    ///
    /// # Safety
    ///
    /// It [polls one](Self::polls_one), and the worker is busy.
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(crate) unsafe fn poll_one(
        self: &Rc<Self>,
        handle: impl FnOnce(LoneMessage<'_>),
    ) -> Option<usize> {
        let polled = (self.borrow_driver()).map_or(Polled::NEEDS_POLL, |mut it| it.poll_one());
        // SAFETY: the worker is busy.
        let work = unsafe { polled.deliver(self, handle) }?;
        Some(match self.has_deferred_work() {
            true => self.do_deferred_work(work),
            false => work,
        })
    }

    /// A [`poll`](Self::poll) in a worker that never rests, after which it may poll one again.
    #[inline(never)]
    pub(crate) fn poll_batch(self: &Rc<Self>) -> usize {
        let work = self.poll();
        (self.polls_one).set(self.is_restless.get() && self.inbox.borrow().is_empty());
        work
    }

    /// Messages come first, so that what a peer sent is delivered before its failure. Pending
    /// requests come last, so that they find the resources that completions freed.
    #[inline(always)]
    pub(crate) fn poll(self: &Rc<Self>) -> usize {
        let inbox = &mut *self.inbox.borrow_mut();
        let mut work = 0;
        // A handler that paused or panicked may have left its batch unfinished.
        if inbox.is_empty() {
            // The worker's own rest is over already.
            self.worker.watch.end(self);
            self.rest.set(0);
            work += self
                .borrow_driver()
                .map_or(0, |mut driver| driver.poll(inbox));
        }
        if !inbox.is_empty() {
            // What is left of the batch must come before anything else that the driver has.
            self.polls_one.set(false);
            let if_unfinished = scopeguard::guard((), |()| self.end_rest());
            work += self.deliver(inbox);
            if !inbox.is_empty() {
                return work;
            }
            ScopeGuard::into_inner(if_unfinished);
        }
        if self.has_deferred_work() {
            return self.do_deferred_work(work);
        }
        if work > 0 && self.needs_finish_poll.get() {
            self.finish_poll();
        }
        work
    }

    #[inline(never)]
    fn do_deferred_work(self: &Rc<Self>, mut work: usize) -> usize {
        work += self.run_events();
        if !self.arbiter.is_idle() {
            work += self.dispatch();
        }
        // A request that stalled the interface during this dispatch may have had its turn in it.
        if self.is_stalled() && self.arbiter.is_idle() {
            self.set_stalled(false);
        }
        if work + self.news.get() > 0 {
            self.finish_poll();
        }
        let left = !self.events.borrow().is_empty() || !self.arbiter.is_idle();
        self.has_deferred_work.set(left);
        self.end_rest();
        work + self.news.take()
    }

    #[inline]
    fn finish_poll(&self) {
        if let Ok(mut driver) = self.driver() {
            driver.finish_poll();
        }
    }

    #[inline(always)]
    fn deliver(&self, inbox: &mut Inbox) -> usize {
        self.is_paused.set(false);
        while let Some(id) = inbox.next_id() {
            if self.is_paused.get() && !self.needs_finish_poll.get() && !self.has_deferred_work() {
                break;
            }
            self.ends_run.set(false);
            let slot = self.am_handler(id);
            if slot.with(|it| it.run(inbox, &self.ends_run)).is_none() {
                inbox.deliver_run(&Cell::new(true), &mut |_| {});
                self.count_unhandled(id);
            }
        }
        let delivered = inbox.settle();
        self.counters.am_received.add(delivered);
        delivered
    }

    #[cold]
    fn count_unhandled(&self, id: AmId) {
        // Logging at powers of two keeps a flood of such messages from flooding the log.
        self.counters.am_unhandled.add(1);
        let count = self.counters.am_unhandled.get();
        if count.is_power_of_two() && !self.is_closed() {
            tracing::warn!(
                id = id.get(),
                count,
                "dropped an active message that has no handler"
            );
        }
    }

    /// Events that the callbacks cause wait for the next call, so that this one ends.
    fn run_events(self: &Rc<Self>) -> usize {
        let count = self.events.borrow().len();
        for _ in 0..count {
            let event = self.events.borrow_mut().pop_front();
            match event.expect("only this loop removes events") {
                Event::Completed(key, result) => self.finish_operation(key, result),
                Event::Ended(id) => self.announce_end(id),
                Event::Drained(id, done) => done.finish(&self.view(id), Ok(())),
                Event::LastTurns(id) => self.run_last_turns(id),
                Event::Disconnect(id) => self.disconnect(id),
                Event::PendingDrained(id) => self.report_if_drained(id),
            }
        }
        count
    }

    /// An endpoint that its owner has closed meanwhile is of no interest any more.
    #[cold]
    fn announce_end(self: &Rc<Self>, id: EndpointId) {
        let endpoint = self.view(id);
        match self.state_of(id) {
            EndpointState::Failed(cause) => {
                self.counters.endpoints_failed.add(1);
                let handled = self.on_error.with(|handler| handler(&endpoint, cause));
                if handled.is_none() {
                    tracing::warn!(
                        transport = self.md.transport(),
                        "an endpoint failed: {cause}"
                    );
                }
            }
            EndpointState::PeerClosed => {
                self.on_peer_closed.with(|handler| handler(&endpoint));
            }
            _ => {}
        }
    }

    pub(crate) fn tick(&self, now: Instant) -> usize {
        // The driver may move or free what it lent, so the rest of a batch goes first.
        let (inbox, mut work) = (&mut *self.inbox.borrow_mut(), 0);
        while !inbox.is_empty() {
            work += self.deliver(inbox);
        }
        work + self.driver().map_or(0, |mut driver| driver.tick(now))
    }

    pub(crate) fn arm(&self) -> Result<Option<Instant>> {
        let has_work = || {
            self.news.get() > 0
                || !self.events.borrow().is_empty()
                || !self.inbox.borrow().is_empty()
                || self.has_runnable_request()
        };
        if has_work() {
            return Err(Error::Busy);
        }
        let mut driver = self.driver()?;
        // Joining two epoll sets slows every event, so a worker that never sleeps is spared it.
        if let (false, Some(descriptor)) = (self.watched.get(), driver.descriptor()) {
            self.worker.alarm.watch(descriptor)?;
            self.watched.set(true);
        }
        let deadline = driver.arm()?;
        drop(driver);
        if has_work() {
            Err(Error::Busy)
        } else {
            Ok(deadline)
        }
    }
}
