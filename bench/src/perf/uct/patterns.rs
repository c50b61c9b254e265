//! The loops. Their traffic is that of `ucx_perftest`, so that the figures can be compared.

use std::{cell::Cell, task::Poll};

use ucrux::uct::Error;

use super::link::Link;
use crate::{
    Result,
    perf::{
        recorder::Recorder,
        session::{Engine, Role},
    },
};

/// A sender that is never held up still makes progress this often.
const SENDS_PER_PROGRESS: u64 = 16;

/// Tries once to start the operation with a sequence number, given the local bytes.
pub(super) trait Operation: FnMut(&mut [u8], u64) -> Result<Poll<()>, Error> {}

impl<F: FnMut(&mut [u8], u64) -> Result<Poll<()>, Error>> Operation for F {}

/// Starts operations, waiting for resources and for room among the outstanding ones.
pub(super) struct Sender<'a, O> {
    pub(super) link: &'a Link<'a>,
    pub(super) bytes: &'a mut [u8],
    pub(super) operation: &'a mut O,
    pub(super) max_outstanding: usize,
}

impl<O: Operation> Sender<'_, O> {
    #[inline(always)]
    fn send(&mut self, number: u64) -> Result<()> {
        match (self.operation)(self.bytes, number) {
            Ok(Poll::Ready(())) => {
                if number.is_multiple_of(SENDS_PER_PROGRESS) {
                    self.link.progress();
                }
                Ok(())
            }
            unfinished => self.retry_or_wait(number, unfinished),
        }
    }

    /// Out of line, so that the loops keep their state in registers.
    #[inline(never)]
    fn retry_or_wait(&mut self, number: u64, mut outcome: Result<Poll<()>, Error>) -> Result<()> {
        let (link, mut idle) = (self.link, 0);
        while outcome == Err(Error::NoResource) {
            link.session.count_idle(link, link.progress(), &mut idle)?;
            outcome = (self.operation)(self.bytes, number);
        }
        match outcome {
            Ok(Poll::Ready(())) => Ok(()),
            Ok(Poll::Pending) => link.wait(|| link.done.outstanding() < self.max_outstanding),
            Err(error) => Err(link.explain(error)),
        }
    }
}

/// The order in which the two sides send and wait.
pub(super) trait Pattern {
    fn run(&self, sender: Sender<'_, impl Operation>, recorder: &mut Recorder<'_>) -> Result<()>;
}

/// Each side waits for the other's operation, then answers it. The function tells whether the one
/// with a sequence number has arrived.
pub(super) struct PingPong<F>(pub(super) F);

impl<F: Fn(u64) -> bool> Pattern for PingPong<F> {
    #[inline(never)]
    fn run(
        &self,
        mut sender: Sender<'_, impl Operation>,
        recorder: &mut Recorder<'_>,
    ) -> Result<()> {
        // The answer paces the sender, which need not wait for completions as well.
        sender.max_outstanding = usize::MAX;
        let (link, sequence) = (sender.link, recorder.sequence.clone());
        let lead = u64::from(link.session.role != Role::Server);
        if lead == 1 {
            sender.send(sequence.start)?;
        }
        // An iteration ends with a send, so the clock is read while that is under way.
        recorder.repeat(
            #[inline(always)]
            |number| {
                link.wait(|| (self.0)(number))?;
                match number + lead {
                    next if next < sequence.end => sender.send(next),
                    _ => Ok(()),
                }
            },
        )
    }
}

/// The client works on the server's memory, and the server only makes progress.
pub(super) struct OneSided;

impl Pattern for OneSided {
    #[inline(never)]
    fn run(
        &self,
        mut sender: Sender<'_, impl Operation>,
        recorder: &mut Recorder<'_>,
    ) -> Result<()> {
        if sender.link.session.role == Role::Server {
            return Ok(());
        }
        recorder.repeat(
            #[inline(always)]
            |number| sender.send(number),
        )
    }
}

/// What the handler of active messages has seen.
#[derive(Default)]
pub(super) struct Arrivals {
    pub(super) count: Cell<u64>,
    /// The sequence number in the latest message.
    pub(super) latest: Cell<u64>,
}

/// The client sends up to a window of messages ahead of the server's acknowledgement, which is a
/// message of the same size and comes every half window. In loopback, each message is its own.
pub(super) struct Windowed<'a>(pub(super) &'a Arrivals);

impl Pattern for Windowed<'_> {
    fn run(&self, sender: Sender<'_, impl Operation>, recorder: &mut Recorder<'_>) -> Result<()> {
        let session = sender.link.session;
        let window = u64::from(session.params.window);
        match session.role {
            Role::Server => self.acknowledge(sender, recorder, window),
            Role::Client => stream(sender, recorder, window, &self.0.latest),
            Role::Loopback => stream(sender, recorder, window, &self.0.count),
        }
    }
}

#[inline(never)]
fn stream(
    mut sender: Sender<'_, impl Operation>,
    recorder: &mut Recorder<'_>,
    window: u64,
    acknowledged: &Cell<u64>,
) -> Result<()> {
    let link = sender.link;
    // The last number that the window was known to allow.
    let mut allowed = 0;
    recorder.repeat(
        #[inline(always)]
        |number| {
            if number > allowed {
                allowed = wait_for(link, acknowledged, number.saturating_sub(window))?
                    .saturating_add(window);
            }
            sender.send(number)
        },
    )?;
    let last = recorder.sequence.end - 1;
    wait_for(link, acknowledged, last).map(drop)
}

/// Waits until `counter` is at least `wanted`, and gives its value.
#[inline(never)]
fn wait_for(link: &Link<'_>, counter: &Cell<u64>, wanted: u64) -> Result<u64> {
    if counter.get() < wanted {
        link.wait(|| counter.get() >= wanted)?;
    }
    Ok(counter.get())
}

impl Windowed<'_> {
    /// It acknowledges a count, so the client finishes only if every message reached the handler.
    #[inline(never)]
    fn acknowledge(
        &self,
        mut sender: Sender<'_, impl Operation>,
        recorder: &Recorder<'_>,
        window: u64,
    ) -> Result<()> {
        let (mut acknowledged, last) = (recorder.sequence.start - 1, recorder.sequence.end - 1);
        while acknowledged < last {
            let due = last.min(acknowledged + window / 2 + 1);
            acknowledged = wait_for(sender.link, &self.0.count, due)?;
            sender.send(acknowledged)?;
        }
        Ok(())
    }
}
