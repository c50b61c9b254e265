//! Waits that are bounded, and kind to a busy machine.

use std::{
    env,
    rc::Rc,
    sync::LazyLock,
    task::Poll,
    thread,
    time::{Duration, Instant},
};

use ucrux::uct::{Completion, EndpointRef, EndpointState, Error, Result, Worker};

use crate::{Entity, Pair};

/// Idle rounds after which a wait naps instead of yielding.
const YIELDS_BEFORE_NAP: u32 = 100;
const NAP: Duration = Duration::from_micros(200);
/// Several of a worker's slow ticks.
const SETTLING: Duration = Duration::from_millis(25);

/// How long any one wait may take: 30 seconds, or as many as `GTEST_DEADLINE` says.
pub fn deadline() -> Duration {
    static SECONDS: LazyLock<u64> = LazyLock::new(|| match env::var("GTEST_DEADLINE") {
        Ok(seconds) => seconds
            .parse()
            .expect("GTEST_DEADLINE is a number of seconds"),
        Err(_) => 30,
    });
    Duration::from_secs(*SECONDS)
}

/// Whatever a wait should drive: a worker, an entity, a pair, a tuple or slice of them, or `()`.
pub trait Progress {
    /// Progresses each worker once, and returns how many things happened.
    fn progress(&self) -> usize;

    /// Passes the time after `rounds` progress calls in a row that found nothing.
    fn rest(&self, rounds: u32) {
        if rounds < YIELDS_BEFORE_NAP {
            thread::yield_now();
        } else {
            thread::sleep(NAP);
        }
    }

    /// Progresses until `poll` gives a value.
    #[track_caller]
    fn wait_for<T>(&self, mut poll: impl FnMut() -> Option<T>) -> T {
        let (end, mut idle) = (Instant::now() + deadline(), 0);
        loop {
            if let Some(value) = poll() {
                return value;
            }
            assert!(Instant::now() < end, "still waiting after {:?}", deadline());
            if idle > 0 {
                self.rest(idle);
            }
            idle = if self.progress() == 0 { idle + 1 } else { 0 };
        }
    }

    /// Progresses until `condition` holds.
    #[track_caller]
    fn wait_until(&self, mut condition: impl FnMut() -> bool) {
        self.wait_for(|| condition().then_some(()));
    }

    /// Progresses until `endpoint` is connected.
    #[track_caller]
    fn wait_connected(&self, endpoint: &EndpointRef) {
        self.wait_until(|| endpoint.state() != EndpointState::Connecting);
        assert_eq!(endpoint.state(), EndpointState::Connected);
    }

    /// Progresses for a few slow ticks: the time in which something that must not happen would.
    fn settle(&self) {
        let (end, mut rounds) = (Instant::now() + SETTLING, 0);
        self.wait_until(|| {
            rounds += 1;
            rounds > 10 && Instant::now() > end
        });
    }

    /// Repeats `operation` while it gives `NoResource`.
    #[track_caller]
    fn retry<T>(&self, mut operation: impl FnMut() -> Result<T>) -> Result<T> {
        self.wait_for(|| match operation() {
            Err(Error::NoResource) => None,
            outcome => Some(outcome),
        })
    }

    /// Progresses until nothing is outstanding on `done`, and gives its result.
    #[track_caller]
    fn finish(&self, done: &Completion) -> Result<()> {
        self.wait_for(|| match done.status() {
            Poll::Ready(result) => Some(result),
            Poll::Pending => None,
        })
    }

    /// Retries `operation` and waits for its end, checking that it uses its completion if and only
    /// if it says so.
    #[track_caller]
    fn complete(&self, mut operation: impl FnMut(&Completion) -> Result<Poll<()>>) -> Result<()> {
        let done = Completion::new();
        let started = self.retry(|| operation(&done));
        let expected = usize::from(started == Ok(Poll::Pending));
        assert_eq!(done.outstanding(), expected, "after {started:?}");
        started.and_then(|_| self.finish(&done))
    }

    /// Flushes `endpoint`, and waits for the end of that.
    #[track_caller]
    fn flush(&self, endpoint: &EndpointRef) -> Result<()> {
        self.complete(|done| endpoint.flush(Some(done)))
    }
}

impl Progress for () {
    fn progress(&self) -> usize {
        0
    }
}

impl Progress for Worker {
    fn progress(&self) -> usize {
        Self::progress(self)
    }
}

impl Progress for Entity {
    fn progress(&self) -> usize {
        self.worker.progress()
    }
}

impl Progress for Pair {
    fn progress(&self) -> usize {
        self.sender.progress() + self.receiver.progress()
    }
}

impl<P: Progress + ?Sized> Progress for &P {
    fn progress(&self) -> usize {
        P::progress(self)
    }

    fn rest(&self, rounds: u32) {
        P::rest(self, rounds);
    }
}

impl<P: Progress> Progress for Rc<P> {
    fn progress(&self) -> usize {
        P::progress(self)
    }
}

impl<P: Progress> Progress for Option<P> {
    fn progress(&self) -> usize {
        self.as_slice().progress()
    }
}

impl<P: Progress> Progress for [P] {
    fn progress(&self) -> usize {
        self.iter().map(P::progress).sum()
    }
}

impl<A: Progress, B: Progress> Progress for (A, B) {
    fn progress(&self) -> usize {
        self.0.progress() + self.1.progress()
    }
}
