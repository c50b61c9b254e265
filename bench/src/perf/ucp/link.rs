//! One side's connection to the other.

use std::{cell::OnceCell, time::Duration};

use ucrux::ucp::{
    CompletionQueue, Context, Endpoint, Error, Hints, Operation, RemoteKey, Worker, WorkerAddress,
};

use crate::{
    Failure, Result,
    perf::session::{Engine, Session},
};

pub(in crate::perf) struct Link<'a> {
    pub(super) session: &'a Session<'a>,
    pub(in crate::perf) endpoint: Endpoint,
    pub(in crate::perf) worker: Worker,
    sleeps: bool,
    /// The peer's region and what is done to it, in a test of remote memory.
    pub(super) accessed: OnceCell<(RemoteKey, Operation)>,
}

impl<'a> Link<'a> {
    pub(in crate::perf) fn connect(session: &'a Session<'a>) -> Result<Self> {
        let (mut hints, types) = (Hints::default(), super::memory_types(session.params));
        hints.memory_types = vec![types.send, types.receive];
        let worker = Worker::new(&Context::with_hints(session.context, &hints)?)?;
        // The endpoint's state tells the story.
        worker.set_error_handler(|_, _| {});
        let theirs = session.exchange(worker.address().as_bytes())?;
        Ok(Self {
            session,
            endpoint: worker.connect(&WorkerAddress::from_bytes(&theirs)?)?,
            worker,
            sleeps: session.params.sleep,
            accessed: OnceCell::new(),
        })
    }

    /// Makes progress, at least once, until `is_done`.
    #[inline(always)]
    pub(super) fn wait(&self, mut is_done: impl FnMut() -> bool) -> Result<()> {
        match self.sleeps {
            true => self.sleep_until(&mut is_done),
            false => self.session.wait(self, is_done),
        }
    }

    fn sleep_until(&self, is_done: &mut dyn FnMut() -> bool) -> Result<()> {
        loop {
            let work = self.progress();
            if is_done() {
                return Ok(());
            }
            if work == 0 {
                self.check()?;
                let slept = self.worker.wait(Some(Duration::from_secs(1)));
                slept.map_err(|error| self.explain(error))?;
            }
        }
    }

    /// Repeats `operation` while it gives `NoResource`.
    #[inline(always)]
    pub(super) fn retry(&self, mut operation: impl FnMut() -> Result<(), Error>) -> Result<()> {
        match operation() {
            Ok(()) => Ok(()),
            refused => self.retry_slowly(refused, &mut operation),
        }
    }

    #[inline(never)]
    fn retry_slowly(
        &self,
        mut outcome: Result<(), Error>,
        operation: &mut dyn FnMut() -> Result<(), Error>,
    ) -> Result<()> {
        if outcome == Err(Error::NoResource) {
            self.wait(|| {
                outcome = operation();
                outcome != Err(Error::NoResource)
            })?;
        }
        outcome.map_err(|error| self.explain(error))
    }

    pub(super) fn flush(&self) -> Result<()> {
        let done = CompletionQueue::new(1);
        self.retry(|| self.endpoint.flush(done.notify(0)))?;
        loop {
            match done.pop() {
                Some(flush) => return flush.result.map_err(|error| self.explain(error)),
                None => self.wait(|| !done.is_empty())?,
            }
        }
    }

    /// The story behind an operation's `error`.
    #[cold]
    pub(in crate::perf) fn explain(&self, error: impl Into<Error>) -> Failure {
        let failed = || Failure::new(format_args!("an operation failed: {}", error.into()));
        self.check().err().unwrap_or_else(failed)
    }
}

impl Engine for Link<'_> {
    #[inline(always)]
    fn progress(&self) -> usize {
        self.worker.progress()
    }

    fn check(&self) -> Result<()> {
        let cause = match self.endpoint.state() {
            state if state.is_alive() => return Ok(()),
            _ => self.endpoint.failure().unwrap_or(Error::PeerClosed.into()),
        };
        Err(Failure::lost_peer(format_args!(
            "the endpoint reports that {cause}"
        )))
    }

    /// Every path watches its peer anyway.
    fn probe(&self) {}

    fn path(&self) -> Option<String> {
        if let Some((key, operation)) = self.accessed.get() {
            return (self.endpoint.path_to(key, *operation))
                .map(|it| format!("remote memory: {it}"));
        }
        let mut paths = self.endpoint.paths();
        paths.unused.clear();
        Some(paths.to_string())
    }
}
