//! Counts unfinished operations, as `ucx_perftest` does: a callback takes each one off.

use std::{
    cell::{Cell, OnceCell},
    rc::Rc,
};

use ucrux::ucp::{Callback, Completion, Error, Notify};

use super::Link;
use crate::{Failure, Result};

/// The operations of one direction.
pub(super) struct Outstanding<'a> {
    link: &'a Link<'a>,
    state: Rc<State>,
    callback: Callback,
}

#[derive(Default)]
struct State {
    count: Cell<usize>,
    /// The first operation that failed, or that completed with the wrong data.
    fault: OnceCell<Fault>,
}

enum Fault {
    Error(Error),
    Data(Failure),
}

impl<'a> Outstanding<'a> {
    /// `check` judges each successful completion.
    pub(super) fn new(
        link: &'a Link<'a>,
        check: impl Fn(Completion) -> Result<()> + 'static,
    ) -> Self {
        let state = Rc::<State>::default();
        let own = Rc::clone(&state);
        let callback = Callback::new(
            #[inline(always)]
            move |completion| {
                own.count.set(own.count.get() - 1);
                let result = completion.result.map_err(Fault::Error);
                if let Err(fault) = result.and_then(|()| check(completion).map_err(Fault::Data)) {
                    let _ = own.fault.set(fault);
                }
            },
        );
        Self {
            link,
            state,
            callback,
        }
    }

    /// Starts the operation with this sequence number.
    #[inline(always)]
    pub(super) fn start<E: Into<Error>>(
        &self,
        number: u64,
        operation: impl FnOnce(Notify) -> Result<(), E>,
    ) -> Result<()> {
        self.state.count.set(self.state.count.get() + 1);
        operation(self.callback.notify(number)).map_err(|error| self.link.explain(error))
    }

    /// Waits until at most `limit` are unfinished.
    #[inline(always)]
    pub(super) fn wait(&self, limit: usize) -> Result<()> {
        if self.state.count.get() > limit {
            self.link.wait(|| self.state.count.get() <= limit)?;
        }
        match self.state.fault.get() {
            None => Ok(()),
            Some(Fault::Error(error)) => Err(self.link.explain(*error)),
            Some(Fault::Data(failure)) => Err(failure.clone()),
        }
    }
}
