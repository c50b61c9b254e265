//! What every test shares: the exchange of addresses, waiting, the warm-up and the phases.

use std::{
    cell::{Cell, RefCell},
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use ucrux::uct::Context;

use super::{
    Observer, Params, Test,
    control::{Channel, Frame},
    recorder::{Pace, Recorder},
};
use crate::{Failure, Result};

/// How long the peer may take over one step of the set-up.
const SETUP_TIMEOUT: Duration = Duration::from_secs(60);
/// How long the transport has to report a dead peer after the control connection has.
const TRANSPORT_GRACE: Duration = Duration::from_millis(50);
/// How long to wait for the explanation of a peer that has left.
const FAILURE_REASON_TIMEOUT: Duration = Duration::from_millis(20);
/// As in `ucx_perftest`, the warm-up ends early once it has taken this long.
const MAX_WARMUP: Duration = Duration::from_millis(100);
/// An application does not time each message, so its tests read the clock about this often.
const APPLICATION_LAP_SECONDS: f64 = 1e-4;
/// The seconds that a message is expected to take, until the warm-up has told.
const GUESSED_LATENCY: f64 = 1e-6;
/// More iterations than any run reaches, with room above for the sums of sequence numbers.
const ENDLESS: u64 = 1 << 62;

/// The bounds of how many idle progress calls go before a yield.
const MIN_IDLE_POLLS: u32 = 32;
const MAX_IDLE_POLLS: u32 = 4096;
/// A yield that takes longer than this has let another thread run.
const CONTENDED_YIELD: Duration = Duration::from_micros(5);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Role {
    Client,
    Server,
    Loopback,
}

/// The layer under test, as far as waiting goes.
pub(super) trait Engine {
    /// Makes progress, and returns how much happened.
    fn progress(&self) -> usize;

    /// Fails if the error handler has run.
    fn check(&self) -> Result<()>;

    /// Asks the transport to find out now whether the peer is alive.
    fn probe(&self);

    /// The paths that it has chosen, if it chooses any.
    fn path(&self) -> Option<String> {
        None
    }
}

/// One side's part in a test.
pub(super) trait Workload {
    /// Runs the recorder's iterations, and flushes.
    fn run(&mut self, recorder: &mut Recorder<'_>) -> Result<()>;

    /// Checks what the iterations up to `last` left behind. The client has flushed them.
    fn confirm(&mut self, last: u64) -> Result<()>;
}

pub(super) struct Session<'a> {
    pub(super) context: &'a Context,
    pub(super) params: &'a Params,
    pub(super) test: &'static Test,
    pub(super) role: Role,
    /// Absent in loopback.
    channel: Option<Channel>,
    /// A frame that arrived during a wait.
    received_frame: RefCell<Option<Frame>>,
    disconnected_at: Cell<Option<Instant>>,
    polls_before_yield: Cell<u32>,
}

impl<'a> Session<'a> {
    pub(super) fn new(
        context: &'a Context,
        params: &'a Params,
        role: Role,
        channel: Option<Channel>,
    ) -> Result<Self> {
        Ok(Self {
            context,
            params,
            test: params.validate()?,
            role,
            channel,
            received_frame: RefCell::new(None),
            disconnected_at: Cell::new(None),
            polls_before_yield: Cell::new(MAX_IDLE_POLLS),
        })
    }

    /// Runs the test. If either side fails, both give the reason.
    pub(super) fn run(&self, observer: Observer<'_>) -> Result<()> {
        let outcome = self.test.run(self, observer);
        let (Err(failure), Some(channel)) = (&outcome, &self.channel) else {
            return outcome;
        };
        if !failure.is_lost_peer() {
            let _ = channel.send(&Frame::Failed(failure.to_string()));
            return outcome;
        }
        match channel.receive(FAILURE_REASON_TIMEOUT) {
            Err(reason) if !reason.is_lost_peer() => Err(reason),
            _ => outcome,
        }
    }

    /// The value of `-O`.
    pub(super) fn max_outstanding(&self) -> usize {
        match self.params.outstanding {
            0 => self.test.outstanding,
            chosen => chosen,
        }
    }

    /// Trades an address or a key for the peer's. In loopback that is the same one.
    pub(super) fn exchange(&self, ours: &[u8]) -> Result<Vec<u8>> {
        let Some(channel) = &self.channel else {
            return Ok(ours.into());
        };
        channel.send(&Frame::Bytes(ours.into()))?;
        match channel.receive(SETUP_TIMEOUT)? {
            Frame::Bytes(theirs) => Ok(theirs),
            _ => Err(out_of_step()),
        }
    }

    /// Makes progress, at least once, until `is_done`.
    #[inline(always)]
    pub(super) fn wait(
        &self,
        engine: &impl Engine,
        mut is_done: impl FnMut() -> bool,
    ) -> Result<()> {
        let mut idle = 0;
        loop {
            let work = engine.progress();
            if is_done() {
                return Ok(());
            }
            self.count_idle(engine, work, &mut idle)?;
        }
    }

    /// Counts a progress call of a wait. Any failure leads to a run of idle calls, so only such a
    /// run checks for one.
    #[inline(always)]
    pub(super) fn count_idle(
        &self,
        engine: &impl Engine,
        work: usize,
        idle: &mut u32,
    ) -> Result<()> {
        *idle += u32::from(work == 0);
        if *idle < self.polls_before_yield.get() {
            return Ok(());
        }
        *idle = 0;
        self.rest(engine)
    }

    /// Yields, and does so sooner next time if another thread wanted this processor.
    #[cold]
    fn rest(&self, engine: &dyn Engine) -> Result<()> {
        engine.check()?;
        self.poll_control(engine)?;
        let before = Instant::now();
        thread::yield_now();
        let polls_before_yield = match before.elapsed() > CONTENDED_YIELD {
            true => self.polls_before_yield.get() / 2,
            false => self.polls_before_yield.get() * 2,
        };
        self.polls_before_yield
            .set(polls_before_yield.clamp(MIN_IDLE_POLLS, MAX_IDLE_POLLS));
        Ok(())
    }

    fn poll_control(&self, engine: &dyn Engine) -> Result<()> {
        let received_frame = &mut *self.received_frame.borrow_mut();
        let (None, Some(channel)) = (&received_frame, &self.channel) else {
            return Ok(());
        };
        match (channel.try_receive(), self.disconnected_at.get()) {
            (Ok(frame), _) => *received_frame = frame,
            (Err(failure), None) if failure.is_lost_peer() => {
                self.disconnected_at.set(Some(Instant::now()));
                engine.probe();
            }
            (Err(_), Some(since)) if since.elapsed() < TRANSPORT_GRACE => {}
            (Err(failure), _) => return Err(failure),
        }
        Ok(())
    }

    /// The next frame. The peer may need this side's progress before it can send it.
    fn receive(&self, engine: &impl Engine) -> Result<Frame> {
        self.wait(engine, || self.received_frame.borrow().is_some())?;
        self.received_frame.take().ok_or_else(out_of_step)
    }

    fn send(&self, frame: &Frame) -> Result<()> {
        let channel = self.channel.as_ref();
        channel.map_or(Ok(()), |channel| channel.send(frame))
    }

    /// Warms up and measures, or follows a client that does.
    pub(super) fn measure(
        &self,
        engine: &impl Engine,
        workload: &mut dyn Workload,
        observer: Observer<'_>,
    ) -> Result<()> {
        if self.role == Role::Server {
            return self.follow(engine, workload);
        }
        let (mut next, mut latency) = (1, GUESSED_LATENCY);
        let started = Instant::now();
        // Phases double in length, so that a slow transport's warm-up can be cut short.
        while next <= self.params.warmup && started.elapsed() < MAX_WARMUP {
            let end = next + next.min(self.params.warmup - (next - 1));
            self.lead(engine, workload, next..end, latency, &mut |report| {
                latency = report.overall.latency;
                Ok(())
            })?;
            next = end;
        }
        let count = match self.params.iterations {
            0 => ENDLESS,
            count => count.min(ENDLESS),
        };
        self.lead(
            engine,
            workload,
            next..next + count,
            latency,
            &mut |report| {
                let mut report = report.clone();
                report.path = report.is_final.then(|| engine.path()).flatten();
                observer(&report)
            },
        )?;
        self.send(&Frame::Finished)?;
        // The server is still watching the transport, and must not see this side close first.
        if let Some(channel) = &self.channel {
            let _ = channel.receive(SETUP_TIMEOUT);
        }
        Ok(())
    }

    /// One phase of the side that keeps the time. It expects a message to take `latency` seconds.
    fn lead(
        &self,
        engine: &impl Engine,
        workload: &mut dyn Workload,
        sequence: Range<u64>,
        latency: f64,
        observer: Observer<'_>,
    ) -> Result<()> {
        let agree_on = |frame: Frame| {
            self.send(&frame)?;
            match self.role == Role::Loopback || matches!(self.receive(engine)?, Frame::Agreed) {
                true => Ok(()),
                false => Err(out_of_step()),
            }
        };
        let (count, last) = (sequence.end - sequence.start, sequence.end - 1);
        let pace = self.pace(count, latency);
        agree_on(Frame::Start(count))?;
        let mut recorder = Recorder::start(sequence, pace, observer);
        workload.run(&mut recorder)?;
        recorder.finish(|| {
            agree_on(Frame::Stop)?;
            workload.confirm(last)
        })
    }

    fn follow(&self, engine: &impl Engine, workload: &mut dyn Workload) -> Result<()> {
        let mut next = 1;
        loop {
            let end = match self.receive(engine)? {
                Frame::Start(count @ 1..=ENDLESS) if next < ENDLESS => next + count,
                Frame::Finished => return Ok(()),
                _ => return Err(out_of_step()),
            };
            self.send(&Frame::Agreed)?;
            let pace = self.pace(end - next, GUESSED_LATENCY);
            workload.run(&mut Recorder::start(next..end, pace, &mut |_| Ok(())))?;
            let Frame::Stop = self.receive(engine)? else {
                return Err(out_of_step());
            };
            workload.confirm(end - 1)?;
            self.send(&Frame::Agreed)?;
            next = end;
        }
    }

    /// `ucx_perftest` reads the clock after every iteration, and so do the tests that it has.
    fn pace(&self, count: u64, latency: f64) -> Pace {
        let size = self.params.size();
        let messages = self.test.messages_per_iteration(size);
        let lap = match self.test.is_application() {
            true => (APPLICATION_LAP_SECONDS / (latency * messages as f64)) as u64,
            false => 1,
        };
        Pace {
            messages,
            size,
            lap: lap.clamp(1, count),
        }
    }
}

fn out_of_step() -> Failure {
    Failure::new("the peer sent a control message out of turn")
}
