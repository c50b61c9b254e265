//! Polling, sleeping and closing.

use std::{
    ptr::NonNull,
    time::{Duration, Instant},
};

use ucrux_uct::{
    Error, Result, SetupError,
    transport::{Inbox, Polled},
};

use super::{Driver, Resources, Scheme};
use crate::queue::{Adapter, Arrival, Completed, Fault, Lone};

/// Arrivals, and completions, that one poll takes at most.
const BATCH: usize = 64;
/// How often the device's own events are read, which takes a system call.
const HEALTH_PERIOD: Duration = Duration::from_millis(100);
/// How long a closing interface spins before it naps.
const SPIN: Duration = Duration::from_micros(500);

const LONGEST_NAP: Duration = Duration::from_millis(10);
/// How long goodbyes may take, unless `RC_LINGER` is set.
const LINGER: Duration = Duration::from_secs(1);

/// A failure that is reported only after the arrivals before it, since one of those may be the
/// peer's last message or its goodbye.
#[derive(Clone, Copy)]
enum Deferred {
    Completion(Completed),
    /// The processes of some peers have exited.
    Deaths,
}

/// What the driver remembers between polls.
pub(super) struct PollState {
    /// Set when the next poll has more to do than look at the two queues.
    unfinished: bool,
    /// Skipping the send completion queue gets a message to its handler sooner. This says whether a
    /// poll ever does, which it does not before the interface is in use.
    skips_completions: bool,
    /// No two polls in a row skip it.
    may_skip_completions: bool,
    deferred: Option<Deferred>,
    /// The most polls for which `deferred` still waits. By then every earlier arrival has been
    /// read, even if new ones never stop coming.
    polls_left: u32,
    next_health_check: Instant,
    /// Whether the receive queue has been filled, which waits for the first traffic.
    is_in_use: bool,
    dead: bool,
}

impl PollState {
    pub(super) fn new(resources: &Resources) -> Self {
        Self {
            unfinished: false,
            skips_completions: false,
            may_skip_completions: false,
            deferred: None,
            polls_left: 0,
            next_health_check: resources.now,
            is_in_use: false,
            dead: false,
        }
    }

    fn ensure_alive(&self) -> Result<(), SetupError> {
        let message = "the RDMA device has failed; see the kernel's log, and open it again";
        if self.dead {
            Err(SetupError::new(Error::Io, message))
        } else {
            Ok(())
        }
    }
}

impl<S: Scheme> Driver<S> {
    #[inline(always)]
    fn adapter(&mut self) -> &mut S::Adapter {
        self.scheme.shared_mut().1
    }

    /// Fills the receive queue. Until then an interface locks little memory.
    #[cold]
    fn enter_use(&mut self) {
        self.poll_state.is_in_use = true;
        let skips = !self.resources().path.reliable.tx_poll_always;
        (
            self.poll_state.skips_completions,
            self.poll_state.may_skip_completions,
        ) = (skips, skips);
        let (resources, adapter) = self.scheme.shared_mut();
        let buffers = (resources.buffers).take_many(adapter.missing_receive_buffers());
        adapter.add_receive_buffers(buffers);
    }

    /// Tells of a receive queue that could not be filled, which is an error in strict mode.
    fn report_short_queue(&self) -> Result<(), SetupError> {
        let (resources, adapter) = self.scheme.shared();
        if adapter.missing_receive_buffers() == 0 {
            return Ok(());
        }
        let port = &resources.path.port.name;
        resources.path.setup.fall_back(&format!(
            "the receive queue of {port} is short, since it may lock at most an eighth of `ulimit -l`, \
             so its senders may have to wait; set `ulimit -l unlimited` or lower IB_RX_QUEUE_LEN"
        ))
    }

    pub(super) fn prepare_to_connect(&mut self) -> Result<(), SetupError> {
        self.poll_state.ensure_alive()?;
        if !self.poll_state.is_in_use {
            self.enter_use();
        }
        self.report_short_queue()
    }

    /// Without an inbox, messages are dropped.
    #[inline(always)]
    pub(super) fn poll_into(&mut self, inbox: Option<&mut Inbox>) -> usize {
        if self.poll_state.unfinished || self.adapter().has_arrival() {
            return self.receive_and_reap(inbox);
        }
        self.reap()
    }

    /// A poll that finds no arrival, or one plain message and nothing unusual.
    #[inline(always)]
    pub(super) fn poll_at_most_one(&mut self) -> Polled {
        if self.poll_state.unfinished {
            return self.poll_after_batch();
        }
        if self.poll_state.may_skip_completions {
            const ONLY_SHORT: bool = true;
            match self.adapter().take_lone_message::<ONLY_SHORT>() {
                Lone::Nothing => {}
                Lone::Message(arrival, must_recycle) => return self.pass_on(arrival, must_recycle),
                Lone::Other => return self.receive_one(),
            }
        } else if self.adapter().has_arrival() {
            return Polled::NEEDS_POLL;
        } else {
            self.poll_state.may_skip_completions = self.poll_state.skips_completions;
        }
        match self.scheme.reap_one() {
            (work, false) => Polled::work(work),
            (work, true) => self.reap_more(work),
        }
    }

    /// Spares a full poll if that would only give back the buffers of the last arrivals.
    #[cold]
    #[inline(never)]
    fn poll_after_batch(&mut self) -> Polled {
        if self.poll_state.dead || self.poll_state.deferred.is_some() {
            return Polled::NEEDS_POLL;
        }
        self.adapter().recycle();
        self.poll_state.unfinished = false;
        self.poll_at_most_one()
    }

    #[inline(never)]
    fn reap_more(&mut self, work: usize) -> Polled {
        Polled::work(work + self.reap())
    }

    #[inline(never)]
    fn receive_one(&mut self) -> Polled {
        match self.adapter().take_lone_message::<false>() {
            Lone::Message(arrival, must_recycle) => self.pass_on(arrival, must_recycle),
            Lone::Nothing | Lone::Other => Polled::NEEDS_POLL,
        }
    }

    #[inline(always)]
    fn pass_on(&mut self, arrival: Arrival, must_recycle: bool) -> Polled {
        self.poll_state.may_skip_completions = false;
        self.poll_state.unfinished = must_recycle;
        self.scheme.on_arrival(arrival.qpn);
        let id = arrival.tag.as_message().expect("it is a plain message");
        // SAFETY: the bytes are in one of the adapter's buffers or entries.
        Polled::message(id, unsafe {
            NonNull::new_unchecked(arrival.bytes.cast_mut())
        })
    }

    #[inline(always)]
    fn reap(&mut self) -> usize {
        match self.scheme.reap_at_once() {
            (work, false) => work,
            (work, true) => self.reap_the_rest(work),
        }
    }

    #[inline(never)]
    fn receive_and_reap(&mut self, mut inbox: Option<&mut Inbox>) -> usize {
        if self.poll_state.dead {
            return 0;
        }
        if !self.poll_state.is_in_use && inbox.is_some() {
            self.enter_use();
            // In strict mode the next connection fails instead.
            let _ = self.report_short_queue();
        }
        self.adapter().recycle();
        let (mut arrivals, mut work) = (0, 0);
        while arrivals < BATCH
            && let Some(arrival) = self.adapter().next_arrival()
        {
            arrivals += 1;
            self.scheme.on_arrival(arrival.qpn);
            if !arrival.tag.is_plain() {
                // SAFETY: the bytes stay until the next poll.
                let body = unsafe { &*arrival.bytes };
                self.scheme.on_control(arrival.tag, arrival.qpn, body);
                work += 1;
            }
            if let (Some(id), Some(inbox)) = (arrival.tag.as_message(), &mut inbox) {
                // SAFETY: the bytes stay until the next poll or `arm`, and the core arms only once
                // the inbox is empty.
                unsafe { inbox.push(id, arrival.bytes) };
            }
        }
        self.poll_state.unfinished = arrivals > 0;

        if let Some(failure) = self.poll_state.deferred {
            self.poll_state.polls_left -= 1;
            if arrivals == BATCH && self.poll_state.polls_left > 0 {
                return work;
            }
            self.report_deferred(failure);
            work += 1;
        }
        let skips = self.poll_state.may_skip_completions && arrivals > work;
        self.poll_state.may_skip_completions = self.poll_state.skips_completions && !skips;
        work + if skips {
            self.scheme.serve()
        } else {
            self.reap()
        }
    }

    #[inline(never)]
    fn reap_the_rest(&mut self, mut work: usize) -> usize {
        while let Some(done) = self.adapter().next_completion() {
            if done.fault.is_some() {
                work += 1;
                if self.defer_failure(done) {
                    break;
                }
            } else {
                work += usize::from(self.scheme.on_completion(done));
            }
            if work >= BATCH {
                break;
            }
        }
        work + self.scheme.serve()
    }

    /// Defers a failed completion, and returns true, unless it is only a flush after another
    /// failure.
    #[cold]
    #[inline(never)]
    fn defer_failure(&mut self, failure: Completed) -> bool {
        if failure.fault == Some(Fault::Flushed) {
            self.scheme.on_completion(failure);
            return false;
        }
        self.defer(Deferred::Completion(failure));
        true
    }

    fn defer(&mut self, failure: Deferred) {
        self.poll_state.polls_left = self.resources().path.ib.receive_buffers() / BATCH as u32 + 2;
        (self.poll_state.deferred, self.poll_state.unfinished) = (Some(failure), true);
    }

    #[cold]
    #[inline(never)]
    fn report_deferred(&mut self, failure: Deferred) {
        self.poll_state.deferred = None;
        match failure {
            Deferred::Completion(failure) => _ = self.scheme.on_completion(failure),
            Deferred::Deaths => {
                let dead = self.resources().keepalive.local_peers.take_dead();
                dead.into_iter().for_each(|peer| self.scheme.on_death(peer));
            }
        }
    }

    pub(crate) fn advance_to(&mut self, now: Instant) {
        if self.poll_state.dead {
            return;
        }
        if now >= self.poll_state.next_health_check {
            self.poll_state.next_health_check = now + HEALTH_PERIOD;
            if self.resources().path.port.has_failed() {
                return self.abort();
            }
            self.resources().path.port.shared.cache.tidy();
        }
        self.resources().now = now;
        self.resources().keepalive.tick(now);
        self.scheme.tick();
        if self.poll_state.deferred.is_none() && self.resources().keepalive.check_local_peers(now) {
            self.defer(Deferred::Deaths);
        }
    }

    pub(crate) fn abort(&mut self) {
        (self.poll_state.dead, self.poll_state.unfinished) = (true, true);
        self.scheme.abort();
    }

    pub(super) fn prepare_to_sleep(&mut self) -> Result<Option<Instant>> {
        if self.poll_state.dead {
            // This takes the events that would keep the descriptor readable.
            let _ = self.adapter().arm();
            return Ok(None);
        }
        if self.poll_state.deferred.is_some() || self.scheme.serve() > 0 {
            return Err(Error::Busy);
        }
        self.adapter().arm()?;
        let keepalive = self.resources().keepalive.deadline(Instant::now());
        Ok(keepalive.into_iter().chain(self.scheme.deadline()).min())
    }

    /// Gives the device time, and tells how much has passed since `start`.
    fn pause(&mut self, start: Instant) -> Duration {
        #[cfg(feature = "testing")]
        if let Some(step) = &mut self.stepper {
            return if step() {
                Duration::ZERO
            } else {
                Duration::MAX
            };
        }
        let elapsed = start.elapsed();
        if elapsed < SPIN {
            std::thread::yield_now();
        } else {
            std::thread::sleep((elapsed / 16).clamp(SPIN / 4, LONGEST_NAP));
        }
        elapsed
    }
}

/// Lingers, so that accepted messages arrive and peers hear a goodbye. It keeps receiving, or two
/// interfaces that close at once could wait for each other's buffers.
impl<S: Scheme> Drop for Driver<S> {
    fn drop(&mut self) {
        let stated = self.resources().path.reliable.linger.value();
        let linger = stated.unwrap_or(LINGER);
        let (start, mut elapsed) = (Instant::now(), Duration::ZERO);
        let (mut delivered_at, mut silent_peers) = (Duration::ZERO, self.scheme.silent_peers());
        while elapsed.saturating_sub(delivered_at) < linger && !self.poll_state.dead {
            let work = self.poll_into(None);
            let has_arrival = self.adapter().has_arrival();
            // The time that dead peers cost is not taken from the goodbyes to live ones.
            let was_held_up =
                std::mem::replace(&mut silent_peers, self.scheme.silent_peers()) != silent_peers;
            // A receiver with no free buffer may take any time. The device ends the wait for one
            // that is dead.
            if stated.is_none() && (was_held_up || self.scheme.is_delivering()) {
                delivered_at = elapsed;
            }
            let hurry = elapsed.saturating_sub(delivered_at) > linger / 2;
            if self.scheme.advance_close(hurry) && !has_arrival {
                return;
            }
            if elapsed > linger && self.resources().path.port.has_failed() {
                return;
            }
            elapsed = if work == 0 {
                self.pause(start)
            } else {
                start.elapsed()
            };
        }
    }
}
